"""The kernel that is constant but for a few entries in each row."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from skens._utils._checks import check_device, is_number
from skens.transport._arrays import (
    LOG_ZERO_KERNEL,
    Array,
    as_type,
    exp_or_zero,
    needs_grad,
    to_numpy,
    to_tensor,
)
from skens.transport._inputs import as_matrix, as_numbers, as_reg, check_similarities
from skens.transport._kernels import LOG_BLOCK, CachingKernel

ENTRY_BYTES = 48  # for each stored entry of a cost, with the copies made while it is built
_FEW_COLUMNS = 2  # up to these, SciPy's product is faster than torch's in float32 too


class _Entries(NamedTuple):
    """The entries above the floor in CSR order, and the floor: as they are, or as logarithms."""

    starts: torch.Tensor
    columns: torch.Tensor
    values: torch.Tensor
    floor: torch.Tensor  # of shape (1, 1), or (N, 1) where the kernel's rows have their own


class SparseKernel(CachingKernel):
    """The kernel ``matrix + floor``, whose products take time linear in the stored entries.

    Parameters
    ----------
    matrix : SciPy sparse matrix or array of shape (N, M)
        Similarities above the floor, finite and not negative.
    floor : float or array-like of shape (N,), default=0.0
        The similarity that every label, or each in turn, has to all targets. Above zero, it lets
        mass reach any of them.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy import sparse
    >>> from skens.transport import SparseKernel
    >>> SparseKernel(sparse.identity(3), floor=0.1).apply(np.array([[1.0], [0.0], [0.0]])).ravel()
    array([1.1, 0.1, 0.1])
    """

    _least_columns = 160  # more would no longer stay in the cache, from which rows are gathered

    def __init__(self, matrix: Any, floor: Any = 0.0) -> None:
        self._matrix = as_csr("kernel", matrix)
        self._matrix.eliminate_zeros()
        self._floor = as_floor(floor, self.shape[0])
        check_similarities(self._matrix.data, self._floor.max())
        self._reg = None  # when set, the matrix and the floor are costs
        self._anchor: list[torch.Tensor] = []  # an empty tensor on the device given to `to`

    @classmethod
    def from_cost(cls, cost: Any, reg: Any, fill: float = math.inf) -> SparseKernel:
        """The kernel ``exp(-cost / reg)``. It keeps the cost, so small `reg` loses nothing.

        Parameters
        ----------
        cost : SciPy sparse matrix or array of shape (N, M)
            The costs of the moves that are stored. A stored zero is a move that costs nothing.
        reg : float or scalar tensor
            The entropic regularisation, in the cost's units.
        fill : float, default=inf
            The cost of every other move, which is above the stored ones. ``inf`` forbids them.
        """
        kernel = cls.__new__(cls)
        kernel._matrix, kernel._floor = as_sparse_cost(cost, fill), np.array([float(fill)])
        kernel._reg, kernel._anchor = as_reg(reg), []
        return kernel

    @property
    def shape(self) -> tuple[int, int]:
        """``(N, M)``."""
        return self._matrix.shape

    def apply(self, v: Array) -> Array:
        """``K @ v``."""
        return self._product(self._operand("v", v, 1), transposed=False)

    def apply_transposed(self, u: Array) -> Array:
        """``K.T @ u``."""
        return self._product(self._operand("u", u, 0), transposed=True)

    def log_apply(self, log_v: Array) -> Array:
        """``log(K @ exp(log_v))``."""
        return self._log_product(self._operand("log_v", log_v, 1), transposed=False)

    def log_apply_transposed(self, log_u: Array) -> Array:
        """``log(K.T @ exp(log_u))``."""
        return self._log_product(self._operand("log_u", log_u, 0), transposed=True)

    def to(self, device: Any) -> SparseKernel:
        """The same kernel, with its products on a torch device."""
        check_device(device)
        moved = copy.copy(self)
        moved._anchor = [torch.empty(0, device=device)]
        return moved

    def _entries(self, like: torch.Tensor, *, transposed: bool, log: bool) -> _Entries:
        def make() -> _Entries:
            matrix = self._matrix.T.tocsr() if transposed else self._matrix
            values = to_tensor(np.append(matrix.data, self._floor)).to(like.device)
            if self._reg is not None:
                values = self._logs_of_costs(values).to(like.dtype)
                values = values if log else exp_or_zero(values)
            elif log:
                values = values.log().clamp(min=LOG_ZERO_KERNEL)
            starts, columns = (
                to_tensor(a).to(like.device) for a in (matrix.indptr, matrix.indices)
            )
            values, floor = values.to(like.dtype).split([matrix.nnz, len(self._floor)])
            return _Entries(starts, columns, values, floor[:, None])

        return self._cached(f"entries {transposed} {log}", like, make)

    def _logs_of_costs(self, costs: torch.Tensor) -> torch.Tensor:
        reg = as_type(self._reg, costs)
        logs = -costs[:-1] / reg
        fill = float(self._floor[0])
        if fill == math.inf:
            return torch.cat([logs, LOG_ZERO_KERNEL + logs.detach().min()[None]])
        above_floor = torch.log(-torch.expm1((costs[:-1] - fill) / reg))
        return torch.cat([logs + above_floor, -costs[-1:] / reg])

    def _product(self, values: Array, *, transposed: bool) -> Array:
        x = to_tensor(values)
        own = self._entries(x, transposed=transposed, log=False)
        plain = x.device.type == "cpu" and not (needs_grad(x) or needs_grad(own.values))
        if plain and (x.dtype == torch.float64 or x.shape[1] <= _FEW_COLUMNS):
            arrays = tuple(map(to_numpy, (own.values, own.columns, own.starts)))
            shape = (len(own.starts) - 1, len(x))
            matrix = self._cached(f"csr {transposed}", x, lambda: sparse.csr_array(arrays, shape))
            product = torch.from_numpy(matrix @ to_numpy(x))
        else:  # a weighted bag of rows is a CSR product, with gradients that stay sparse
            product = torch.nn.functional.embedding_bag(
                own.columns,
                x.contiguous(),
                own.starts,
                mode="sum",
                per_sample_weights=own.values,
                include_last_offset=True,
            )
        if transposed and len(own.floor) > 1:
            product = product + own.floor.T @ x
        elif self._floor.any() if self._reg is None else self._floor[0] < math.inf:
            product = product + own.floor * x.sum(0)
        return product if torch.is_tensor(values) else to_numpy(product)

    def _log_product(self, log_x: Array, *, transposed: bool) -> Array:
        x = to_tensor(log_x)
        own = self._entries(x, transposed=transposed, log=True)
        row = torch.repeat_interleave(own.starts.diff().long(), output_size=len(own.values))
        pieces = []
        for part in x.split(max(1, LOG_BLOCK // max(1, len(row))), dim=1):
            terms = own.values[:, None] + part[own.columns]
            base = (own.floor + part).logsumexp(0) if transposed else own.floor + part.logsumexp(0)
            base = base.expand(len(own.starts) - 1, -1)
            top = base.scatter_reduce(0, row[:, None].expand_as(terms), terms, "amax").detach()
            total = (base - top).exp().index_add(0, row, (terms - top[row]).exp())
            pieces.append(total.log() + top)
        return as_type(torch.cat(pieces, dim=1), log_x)

    def _smallest(self) -> float:
        if self._reg is None:
            return float(self._floor.min())
        return math.exp(min(0.0, -self._floor[0] / float(to_numpy(self._reg))))

    def _tensors(self) -> list[torch.Tensor]:
        return [*self._anchor, *[self._reg] * torch.is_tensor(self._reg)]


def as_csr(name: str, matrix: Any) -> Any:
    """A copy in canonical CSR form. SciPy puts a matrix in that form in place when it needs to."""
    if not sparse.issparse(matrix):
        matrix = to_numpy(as_matrix(name, matrix))
    elif len(matrix.shape) != 2 or 0 in matrix.shape or matrix.dtype.kind == "c":
        raise ValueError(
            f"{name} has shape {matrix.shape} and type {matrix.dtype}. Give a matrix of real "
            "numbers, with a row and a column at least."
        )
    matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    return matrix


def as_floor(floor: Any, n_rows: int | None) -> np.ndarray:
    """One floor for all rows, or else one for each of `n_rows`."""
    values = to_numpy(as_numbers("floor", floor))
    fits = not isinstance(floor, bool) and values.shape in ((), (n_rows,))
    if not (fits and ((values >= 0) & (values < math.inf)).all()):
        raise ValueError(f"floor={floor!r:.60} is not valid. Set floor to 0 or a positive number.")
    return values.astype(np.float64).reshape(-1)


def as_sparse_cost(cost: Any, fill: float) -> Any:
    """A checked copy in CSR form, in which every label can move somewhere."""
    if not sparse.issparse(cost):
        raise TypeError(f"cost is a {type(cost).__name__}. Give a SciPy sparse matrix.")
    if not (is_number(fill) and fill > -math.inf):
        raise ValueError(f"fill={fill!r} is not valid. Set fill to a number, or to math.inf.")
    cost = as_csr("cost", cost)
    valid = np.isfinite(cost.data) & (cost.data < fill)
    if not valid.all():
        raise ValueError(
            f"cost stores {cost.data[~valid][0]}, but fill={fill}. Store only finite costs that "
            "are below fill, which all other moves cost."
        )
    if fill == math.inf and not (counts := np.diff(cost.indptr)).all():
        raise ValueError(
            f"Row {np.argmin(counts)} of cost stores nothing, and fill=inf forbids every other "
            "move. Store a cost in each row, or set a finite fill."
        )
    return cost
