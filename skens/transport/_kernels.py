"""Kernels: all that the solver knows of a cost. The dense one is here too."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse

from skens._checks import check_device, check_positive
from skens.transport._arrays import (
    LOG_ZERO_KERNEL,
    LOG_ZERO_MASS,
    Array,
    amin,
    as_float,
    as_type,
    backend_of,
    exp_or_zero,
    logsumexp,
    safe_log,
    to_numpy,
    to_tensor,
)

LOG_BLOCK = 2**18  # elements in one temporary of a log-domain product


class Kernel(ABC):
    """The similarity K between a member's N labels (rows) and M target labels (columns).

    The solver uses only the four products below, so a subclass may hold K in any form. Each takes
    a 2-D array or tensor with one problem per column, and answers with a new one of the same type.
    """

    _least_columns = 1024  # a product with fewer does not reach its full speed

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

    def _log_rows(self, rows: np.ndarray) -> np.ndarray:
        """The logarithms of some rows of K, in float64."""
        picks = np.where(np.arange(self.shape[0])[:, None] == rows, 0.0, LOG_ZERO_MASS)
        return self.log_apply_transposed(picks).T

    def _tensors(self) -> list[torch.Tensor]:
        """The tensors behind K, which tell the solver its device and whether gradients flow."""
        return []

    def _prepared(self, like: Array) -> Kernel:
        """A kernel for many plain products with arrays of `like`'s type."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"


class CachingKernel(Kernel):
    """A kernel that keeps its values in each dtype and on each device that it has met."""

    _for_one_solve = False

    def _learning(self) -> bool:
        return not self._for_one_solve and any(t.requires_grad for t in self._tensors())

    def _prepared(self, like: Array) -> Kernel:
        if not self._learning():
            return self
        twin = copy.copy(self)
        twin._for_one_solve = True
        return twin

    def _cached(self, name: str, like: Array, make: Callable[[], Any]) -> Any:
        if self._learning():
            return make()  # the values may change, and a graph can be walked only once
        cache = vars(self).setdefault("_cache", {})
        key = (name, like.dtype, like.device if isinstance(like, torch.Tensor) else None)
        if key not in cache:
            with torch.inference_mode(False):  # or a later call could not record gradients
                cache[key] = make()
        return cache[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}


class DenseKernel(CachingKernel):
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
        check_similarities(to_numpy(self._values))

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
        return cls._of(as_cost(cost), as_reg(reg))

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

    def _log_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._of(to_numpy(self._values)[rows], self._reg)._make_log(np.empty(0))

    def _make_log(self, like: Array) -> Array:
        values = as_type(self._values, like)
        if self._reg is None:
            return safe_log(values, LOG_ZERO_KERNEL)
        nx = backend_of(values)
        allowed = values < math.inf
        log = nx.where(allowed, values, 0.0) / -as_type(self._reg, like)
        return nx.where(allowed, log, LOG_ZERO_KERNEL + amin(log.reshape(-1), 0))

    def _plain(self, like: Array) -> Array:
        return self._cached("plain", like, lambda: self._make_plain(like))

    def _make_plain(self, like: Array) -> Array:
        if self._reg is None:
            return as_type(self._values, like)
        return exp_or_zero(self._make_log(like))

    def _smallest(self) -> float:
        def smallest() -> float:
            values = to_numpy(self._values)
            if self._reg is None:
                return float(values.min())
            return math.exp(min(0.0, -float(values.max()) / float(to_numpy(self._reg))))

        return self._cached("smallest", self._values, smallest)

    def _tensors(self) -> list[torch.Tensor]:
        return [held for held in (self._values, self._reg) if isinstance(held, torch.Tensor)]


def as_matrix(name: str, matrix: Any) -> Array:
    """`matrix` as a dense 2-D float array or tensor."""
    if hasattr(matrix, "to_kernel"):
        raise TypeError(
            f"{name} is a {type(matrix).__name__} from skens.costs, whose labels only a combiner "
            "can align. Pass what its to_kernel method returns as kernel=."
        )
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


def as_reg(reg: Any) -> Any:
    """`reg` as a positive float, or as the scalar tensor that it is."""
    check_positive("reg", reg.item() if isinstance(reg, torch.Tensor) else reg)
    return reg if isinstance(reg, torch.Tensor) else float(reg)


def check_similarities(values: np.ndarray) -> None:
    """Refuse what can't be a kernel's entries."""
    valid = (values >= 0) & (values < math.inf)
    if not valid.all():
        raise ValueError(
            f"kernel holds {values[~valid][0]}, but similarities are finite and not negative. "
            "If the matrix holds costs, pass it as cost=."
        )


def _log_product(log_matrix: Array, log_x: Array) -> Array:
    """``log(exp(log_matrix).T @ exp(log_x))``, a few outputs at a time to bound the memory."""
    step = max(1, LOG_BLOCK // math.prod(log_x.shape))
    pieces = [
        logsumexp(log_matrix[:, start : start + step, None] + log_x[:, None, :])
        for start in range(0, log_matrix.shape[1], step)
    ]
    return backend_of(log_x).concatenate(pieces, axis=0)
