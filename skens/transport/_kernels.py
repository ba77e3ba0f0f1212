"""Kernels: all that the solver knows of a cost."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ot.backend import get_backend
from scipy import sparse

from skens._checks import check_device, check_positive, is_number
from skens.transport._arrays import (
    LOG_ZERO_KERNEL,
    Array,
    as_float,
    as_type,
    finfo,
    logsumexp,
    safe_log,
    to_numpy,
    to_tensor,
)

_LOG_BLOCK = 2**18  # elements in one temporary of a log-domain product


class Kernel(ABC):
    """The similarity K between a member's N labels (rows) and M target labels (columns).

    The solver uses only the four products below, so a subclass may hold K in any form. Each takes
    a 2-D array or tensor with one problem per column, and answers in the same type.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """``(N, M)``."""

    @abstractmethod
    def apply(self, v: Array) -> Array:
        """``K @ v``, from shape ``(M, k)`` to ``(N, k)``."""

    @abstractmethod
    def apply_transposed(self, u: Array) -> Array:
        """``K.T @ u``, from shape ``(N, k)`` to ``(M, k)``."""

    @abstractmethod
    def log_apply(self, log_v: Array) -> Array:
        """``log(K @ exp(log_v))``, finite and without underflow."""

    @abstractmethod
    def log_apply_transposed(self, log_u: Array) -> Array:
        """``log(K.T @ exp(log_u))``, finite and without underflow."""

    @abstractmethod
    def to(self, device: Any) -> Kernel:
        """The same kernel, held on a torch device."""

    def _smallest(self) -> float:
        """A lower bound on K's entries. A high one spares the solver checks for underflow."""
        return 0.0

    def _tensors(self) -> list[torch.Tensor]:
        """The tensors behind K, which tell the solver its device and whether gradients flow."""
        return []

    def _prepared(self, like: Array) -> Kernel:
        """A kernel for many plain products with arrays of `like`'s type."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"


class _CachingKernel(Kernel):
    """A kernel that keeps its values in each dtype and on each device that it has met."""

    def _cached(self, name: str, like: Array, make: Callable[[], Any]) -> Any:
        if any(tensor.requires_grad for tensor in self._tensors()):
            return make()  # the values may be learning, and a graph can be walked only once
        cache = vars(self).setdefault("_cache", {})
        key = (name, like.dtype, like.device if isinstance(like, torch.Tensor) else None)
        if key not in cache:
            with torch.inference_mode(False):  # or a later call could not record gradients
                cache[key] = make()
        return cache[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}


class DenseKernel(_CachingKernel):
    """A kernel held as a full matrix.

    Parameters
    ----------
    matrix : array-like or tensor of shape (N, M)
        Similarities, finite and not negative.

    Examples
    --------
    >>> import numpy as np
    >>> from skens.transport import DenseKernel
    >>> kernel = DenseKernel.from_cost([[0.0, 1.0, 2.0], [2.0, 1.0, 0.0]], reg=1.0)
    >>> kernel.apply_transposed(np.array([[1.0], [0.0]])).round(2).ravel()
    array([1.  , 0.37, 0.14])
    """

    def __init__(self, matrix: Any) -> None:
        self._values = as_matrix("kernel", matrix)
        self._reg: Any = None  # when set, the values are a cost
        _check_similarities(to_numpy(self._values))

    @classmethod
    def from_cost(cls, cost: Any, reg: Any) -> DenseKernel:
        """The kernel ``exp(-cost / reg)``. It keeps the cost, so small `reg` loses nothing.

        Parameters
        ----------
        cost : array-like or tensor of shape (N, M)
            The cost of moving mass from each label to each target. ``inf`` forbids a move.
        reg : float or scalar tensor
            The entropic regularisation, in the cost's units.
        """
        check_positive("reg", reg.item() if isinstance(reg, torch.Tensor) else reg)
        return cls._of(as_cost(cost), reg if isinstance(reg, torch.Tensor) else float(reg))

    @classmethod
    def _of(cls, values: Array, reg: Any) -> DenseKernel:
        kernel = cls.__new__(cls)
        kernel._values, kernel._reg = values, reg
        return kernel

    @property
    def shape(self) -> tuple[int, int]:
        """``(N, M)``."""
        return (self._values.shape[0], self._values.shape[1])

    def apply(self, v: Array) -> Array:
        """``K @ v``."""
        return self._plain(v) @ v

    def apply_transposed(self, u: Array) -> Array:
        """``K.T @ u``."""
        return self._plain(u).T @ u

    def log_apply(self, log_v: Array) -> Array:
        """``log(K @ exp(log_v))``."""
        return _log_product(self._log(log_v).T, log_v)

    def log_apply_transposed(self, log_u: Array) -> Array:
        """``log(K.T @ exp(log_u))``."""
        return _log_product(self._log(log_u), log_u)

    def to(self, device: Any) -> DenseKernel:
        """The same kernel, held on a torch device."""
        check_device(device)
        return self._of(to_tensor(self._values).to(device), self._reg)

    def _log(self, like: Array) -> Array:
        return self._cached("log", like, lambda: self._make_log(like))

    def _make_log(self, like: Array) -> Array:
        values = as_type(self._values, like)
        if self._reg is None:
            return safe_log(values, LOG_ZERO_KERNEL)
        nx = get_backend(values)
        allowed = values < math.inf
        log = nx.where(allowed, values, 0.0) / -as_type(self._reg, like)
        return nx.where(allowed, log, LOG_ZERO_KERNEL + float(to_numpy(log).min()))

    def _plain(self, like: Array) -> Array:
        return self._cached("plain", like, lambda: self._make_plain(like))

    def _make_plain(self, like: Array) -> Array:
        if self._reg is None:
            return as_type(self._values, like)
        nx = get_backend(like)
        with np.errstate(over="ignore", under="ignore"):
            values = nx.exp(self._make_log(like))
        return nx.where(values < finfo(like).tiny, 0.0, values)  # subnormals slow products down

    def _smallest(self) -> float:
        def smallest() -> float:
            values = to_numpy(self._values)
            if self._reg is None:
                return float(values.min())
            return math.exp(min(0.0, -float(values.max()) / float(to_numpy(self._reg))))

        return self._cached("smallest", self._values, smallest)

    def _tensors(self) -> list[torch.Tensor]:
        return [held for held in (self._values, self._reg) if isinstance(held, torch.Tensor)]

    def _prepared(self, like: Array) -> Kernel:
        learning = any(tensor.requires_grad for tensor in self._tensors())
        return self._of(self._plain(like), None) if learning else self


class SparseKernel(_CachingKernel):
    """The kernel ``matrix + floor``, whose products take time linear in the stored entries.

    Parameters
    ----------
    matrix : SciPy sparse matrix or array of shape (N, M)
        Similarities above the floor, finite and not negative.
    floor : float, default=0.0
        The similarity that every pair of labels has. Above zero, it lets mass reach any target.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy import sparse
    >>> from skens.transport import SparseKernel
    >>> SparseKernel(sparse.identity(3), floor=0.1).apply(np.array([[1.0], [0.0], [0.0]])).ravel()
    array([1.1, 0.1, 0.1])
    """

    def __init__(self, matrix: Any, floor: float = 0.0) -> None:
        if not (is_number(floor) and 0 <= floor < math.inf):
            raise ValueError(f"floor={floor!r} is not valid. Set floor to 0 or a positive number.")
        self._matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        self._matrix.sum_duplicates()
        self._matrix.eliminate_zeros()
        _check_similarities(self._matrix.data)
        self._floor = float(floor)
        self._anchor: list[torch.Tensor] = []  # an empty tensor on the device given to `to`

    @property
    def shape(self) -> tuple[int, int]:
        """``(N, M)``."""
        return self._matrix.shape

    def apply(self, v: Array) -> Array:
        """``K @ v``."""
        return self._plain(v, transposed=False) @ v + self._floor * v.sum(0)

    def apply_transposed(self, u: Array) -> Array:
        """``K.T @ u``."""
        return self._plain(u, transposed=True) @ u + self._floor * u.sum(0)

    def log_apply(self, log_v: Array) -> Array:
        """``log(K @ exp(log_v))``."""
        return self._log_product(log_v, transposed=False)

    def log_apply_transposed(self, log_u: Array) -> Array:
        """``log(K.T @ exp(log_u))``."""
        return self._log_product(log_u, transposed=True)

    def to(self, device: Any) -> SparseKernel:
        """The same kernel, with its products on a torch device."""
        check_device(device)
        moved = copy.copy(self)
        moved._anchor = [torch.empty(0, device=device)]
        return moved

    def _plain(self, like: Array, *, transposed: bool) -> Any:
        def make() -> Any:
            matrix = self._matrix.T.tocsr() if transposed else self._matrix
            if not isinstance(like, torch.Tensor):
                return matrix.astype(like.dtype)
            entries = matrix.tocoo()
            index = torch.from_numpy(np.stack([entries.row, entries.col]).astype(np.int64))
            values = as_type(entries.data, like)
            return torch.sparse_coo_tensor(
                index.to(like.device), values, matrix.shape, check_invariants=False
            ).coalesce()

        return self._cached(f"plain {transposed}", like, make)

    def _log_product(self, log_x: Array, *, transposed: bool) -> Array:
        x = to_tensor(log_x)
        matrix = self._plain(x, transposed=transposed)
        (row, column), log_entries = matrix.indices(), matrix.values().log()[:, None]
        log_floor = math.log(self._floor) if self._floor else LOG_ZERO_KERNEL
        pieces = []
        for part in x.split(max(1, _LOG_BLOCK // max(1, len(row))), dim=1):
            terms = log_entries + part[column]
            base = (log_floor + part.logsumexp(0)).expand(matrix.shape[0], -1)
            top = base.scatter_reduce(0, row[:, None].expand_as(terms), terms, "amax").detach()
            total = (base - top).exp().index_add(0, row, (terms - top[row]).exp())
            pieces.append(total.log() + top)
        return as_type(torch.cat(pieces, dim=1), log_x)

    def _smallest(self) -> float:
        return self._floor

    def _tensors(self) -> list[torch.Tensor]:
        return self._anchor


def as_kernel(kernel: Any) -> Kernel:
    """A prepared kernel from a dense or sparse matrix of similarities."""
    if isinstance(kernel, Kernel):
        return kernel
    return SparseKernel(kernel) if sparse.issparse(kernel) else DenseKernel(kernel)


def as_matrix(name: str, matrix: Any) -> Array:
    """`matrix` as a dense 2-D float array or tensor."""
    if sparse.issparse(matrix) or isinstance(matrix, Kernel):
        raise TypeError(
            f"{name} is a {type(matrix).__name__}, but it must be a dense matrix. "
            "Pass sparse similarities or a prepared kernel as kernel=."
        )
    try:
        values = as_float(matrix)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a matrix of numbers, but: {error}") from error
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Give a matrix with a row for each of a "
            "member's labels and a column for each target label."
        )
    return values


def as_cost(cost: Any) -> Array:
    """`cost` as a matrix in which every label can move somewhere."""
    values = as_matrix("cost", cost)
    best = to_numpy(values).min(axis=1)
    if not np.isfinite(best).all():
        row = int(np.argmin(np.isfinite(best)))
        raise ValueError(
            f"Row {row} of cost has {best[row]} as its smallest value. Give each row at least one "
            "finite cost, and no NaN; inf forbids a single move."
        )
    return values


def _check_similarities(values: np.ndarray) -> None:
    valid = (values >= 0) & (values < math.inf)
    if not valid.all():
        raise ValueError(
            f"kernel holds {values[~valid][0]}, but similarities are finite and not negative. "
            "If the matrix holds costs, pass it as cost=."
        )


def _log_product(log_matrix: Array, log_x: Array) -> Array:
    """``log(exp(log_matrix).T @ exp(log_x))``, a few outputs at a time to bound the memory."""
    step = max(1, _LOG_BLOCK // math.prod(log_x.shape))
    pieces = [
        logsumexp(log_matrix[:, start : start + step, None] + log_x[:, None, :])
        for start in range(0, log_matrix.shape[1], step)
    ]
    return get_backend(log_x).concatenate(pieces, axis=0)
