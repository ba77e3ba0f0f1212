"""A kernel that is constant except for a few entries in each row."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from skens._utils._checks import check_device, is_number
from skens._utils._typing import Array, ArrayLike, Device, MatrixLike
from skens.transport._arrays import (
    LOG_ZERO_KERNEL,
    as_type,
    exp_or_zero,
    needs_grad,
    to_numpy,
    to_tensor,
)
from skens.transport._inputs import as_matrix, as_numbers, as_reg, check_similarities
from skens.transport._kernels import LOG_BLOCK, CachingKernel

ENTRY_BYTES = 48  # per stored entry of a cost, including the copies made while building it
_MAX_SCIPY_COLUMNS = 2  # up to this many, SciPy's product beats torch's even in float32


class _Entries(NamedTuple):
    """The CSR entries above the floor, and the floor, either as values or as logarithms."""

    starts: torch.Tensor
    columns: torch.Tensor
    values: torch.Tensor
    floor: torch.Tensor  # shape (1, 1), or (N, 1) for one floor per row


class SparseKernel(CachingKernel):
    """The kernel ``matrix + floor``, whose products take time linear in the stored entries.

    Parameters
    ----------
    matrix : SciPy sparse matrix or array of shape (N, M)
        Finite, non-negative similarities, which are added to the floor.
    floor : float or array-like of shape (N,), default=0.0
        The base similarity of all labels, or of each label, to every target. If it is positive,
        mass can reach any target.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy import sparse
    >>> from skens.transport import SparseKernel
    >>> SparseKernel(sparse.identity(3), floor=0.1).apply(np.array([[1.0], [0.0], [0.0]])).ravel()
    array([1.1, 0.1, 0.1])
    """

    _min_columns = 160  # with more, the gathered rows no longer fit the CPU cache

    def __init__(self, matrix: MatrixLike, floor: ArrayLike = 0.0) -> None:
        self._matrix = as_csr("kernel", matrix)
        self._matrix.eliminate_zeros()
        self._floor = as_floor(floor, self.shape[0])
        check_similarities(self._matrix.data, self._floor.max())
        self._reg = None  # if not None, the matrix and the floor are costs
        self._anchor: list[torch.Tensor] = []  # an empty tensor on the device given to `to`

    @classmethod
    def from_cost(
        cls,
        cost: sparse.sparray | sparse.spmatrix,
        reg: float | torch.Tensor,
        fill: float = math.inf,
    ) -> SparseKernel:
        """Build the kernel ``exp(-cost / reg)``. It stores the cost, so any `reg` is accurate.

        Parameters
        ----------
        cost : SciPy sparse matrix or array of shape (N, M)
            The costs of the stored moves. An explicit zero is a free move.
        reg : float or scalar tensor
            The entropic regularisation, in the cost's units.
        fill : float, default=inf
            The cost of all other moves, which must exceed the stored ones. ``inf`` forbids them.
        """
        kernel = cls.__new__(cls)
        kernel._matrix, kernel._floor = as_sparse_cost(cost, fill), np.array([float(fill)])
        kernel._reg, kernel._anchor = as_reg(reg), []
        return kernel

    @property
    def shape(self) -> tuple[int, int]:
        """``(N, M)``."""
        return self._matrix.shape

    def to(self, device: Device) -> SparseKernel:
        """Return the same kernel, with its products computed on a torch device."""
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
        entries = self._entries(x, transposed=transposed, log=False)
        plain = x.device.type == "cpu" and not (needs_grad(x) or needs_grad(entries.values))
        if plain and (x.dtype == torch.float64 or x.shape[1] <= _MAX_SCIPY_COLUMNS):
            arrays = tuple(map(to_numpy, (entries.values, entries.columns, entries.starts)))
            shape = (len(entries.starts) - 1, len(x))
            matrix = self._cached(f"csr {transposed}", x, lambda: sparse.csr_array(arrays, shape))
            product = torch.from_numpy(matrix @ to_numpy(x))
        else:  # a weighted embedding bag is a CSR product with sparse gradients
            product = torch.nn.functional.embedding_bag(
                entries.columns,
                x.contiguous(),
                entries.starts,
                mode="sum",
                per_sample_weights=entries.values,
                include_last_offset=True,
            )
        if transposed and len(entries.floor) > 1:
            product += entries.floor.T @ x
        elif self._floor.any() if self._reg is None else self._floor[0] < math.inf:
            product += entries.floor * x.sum(0)
        return product if torch.is_tensor(values) else to_numpy(product)

    def _log_product(self, log_x: Array, *, transposed: bool) -> Array:
        x = to_tensor(log_x)
        entries = self._entries(x, transposed=transposed, log=True)
        floor = entries.floor
        row = torch.repeat_interleave(entries.starts.diff().long(), output_size=len(entries.values))
        pieces = []
        for part in x.split(max(1, LOG_BLOCK // max(1, len(row))), dim=1):
            terms = entries.values[:, None] + part[entries.columns]
            base = (floor + part).logsumexp(0) if transposed else floor + part.logsumexp(0)
            base = base.expand(len(entries.starts) - 1, -1)
            top = base.scatter_reduce(0, row[:, None].expand_as(terms), terms, "amax").detach()
            total = (base - top).exp().index_add(0, row, (terms - top[row]).exp())
            pieces.append(total.log() + top)
        return as_type(torch.cat(pieces, dim=1), log_x)

    def _smallest(self) -> float:
        if self._reg is None:
            return float(self._floor.min())
        return math.exp(min(0.0, -self._floor[0] / float(to_numpy(self._reg))))

    def _tensors(self) -> list[torch.Tensor]:
        return [value for value in (*self._anchor, self._reg) if isinstance(value, torch.Tensor)]


def as_csr(name: str, matrix: MatrixLike) -> sparse.csr_array:
    """Return a float64 copy in canonical CSR form, which SciPy won't modify in place later."""
    if not isinstance(matrix, sparse.sparray | sparse.spmatrix):
        matrix = to_numpy(as_matrix(name, matrix))
    elif len(matrix.shape) != 2 or 0 in matrix.shape or matrix.dtype.kind == "c":
        raise ValueError(
            f"{name} has shape {matrix.shape} and type {matrix.dtype}. Give a matrix of real "
            "numbers, with a row and a column at least."
        )
    csr = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    csr.sum_duplicates()
    return csr


def as_floor(floor: ArrayLike, n_rows: int | None) -> np.ndarray:
    """Validate a scalar floor, or one floor for each of `n_rows` rows."""
    values = to_numpy(as_numbers("floor", floor))
    fits = not isinstance(floor, bool) and values.shape in ((), (n_rows,))
    if not (fits and ((values >= 0) & (values < math.inf)).all()):
        raise ValueError(f"floor={floor!r:.60} is not valid. Set floor to 0 or a positive number.")
    return values.astype(np.float64).reshape(-1)


def as_sparse_cost(cost: sparse.sparray | sparse.spmatrix, fill: float) -> sparse.csr_array:
    """Return a validated CSR copy of a cost, in which every row allows some move."""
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
