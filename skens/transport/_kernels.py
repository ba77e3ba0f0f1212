"""The kernel interface, which is all that the solver knows of a cost, and the dense kernel."""

from __future__ import annotations

import copy
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
import torch

from skens._utils._checks import check_device
from skens._utils._typing import Array, ArrayLike, Device
from skens.transport._arrays import (
    LOG_ZERO_KERNEL,
    LOG_ZERO_MASS,
    as_type,
    backend_of,
    empty,
    exp_or_zero,
    logsumexp,
    needs_grad,
    safe_log,
    to_numpy,
    to_tensor,
    widen,
)
from skens.transport._inputs import (
    as_cost,
    as_numbers,
    as_reg,
    as_similarities,
    check_room,
    warn_if_swapped,
)

T = TypeVar("T")
Products: TypeAlias = tuple[Callable[[Array], Array], Callable[[Array], Array]]

_FLOATS = (np.dtype(np.float64), np.dtype(np.float32), torch.float64, torch.float32)
LOG_BLOCK = 2**18  # maximum size of a temporary array in a log-domain product


class Kernel(ABC):
    """The similarity K between a member's N labels (rows) and M target labels (columns).

    The solver uses only the four products below, so a subclass may hold K in any form. Each takes
    a 2-D array or tensor with one problem per column, and returns a new one of the same type.
    """

    _min_columns = 1024  # a product needs this many columns to reach full speed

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
    def to(self, device: Device) -> Kernel:
        """Return the same kernel on a torch device."""

    def _smallest(self) -> float:
        """Return a lower bound on K's entries. A high one lets the solver skip underflow checks."""
        return 0.0

    def _log_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the logarithm of the given rows of K, in float64."""
        picks = np.where(np.arange(self.shape[0])[:, None] == rows, 0.0, LOG_ZERO_MASS)
        return self.log_apply_transposed(picks).T

    def _tensors(self) -> list[torch.Tensor]:
        """Return the tensors behind K, which determine its device and whether gradients flow."""
        return []

    def _products(self, like: Array) -> Products:
        """Return `apply` and `apply_transposed` for one solve, on valid operands such as `like`."""
        return self.apply, self.apply_transposed

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"


class CachingKernel(Kernel):
    """A kernel that validates its operands, and caches its values by dtype and device."""

    _for_one_solve = False
    _reg: Array | None  # if not None, the stored values are costs

    def apply(self, v: Array) -> Array:
        """``K @ v``."""
        return self._product(self._check_operand("v", v, 1), transposed=False)

    def apply_transposed(self, u: Array) -> Array:
        """``K.T @ u``."""
        return self._product(self._check_operand("u", u, 0), transposed=True)

    def log_apply(self, log_v: Array) -> Array:
        """``log(K @ exp(log_v))``."""
        return self._log_product(self._check_operand("log_v", log_v, 1), transposed=False)

    def log_apply_transposed(self, log_u: Array) -> Array:
        """``log(K.T @ exp(log_u))``."""
        return self._log_product(self._check_operand("log_u", log_u, 0), transposed=True)

    @abstractmethod
    def _product(self, values: Array, *, transposed: bool) -> Array: ...

    @abstractmethod
    def _log_product(self, log_x: Array, *, transposed: bool) -> Array: ...

    def _with_reg(self, reg: float | torch.Tensor) -> Kernel:
        """Return the kernel of the same cost with another `reg`."""
        kernel = copy.copy(self)
        kernel._reg = reg
        return kernel

    def _check_operand(self, name: str, values: Array, axis: int) -> Array:
        """Return `values` as floats, and check that its length matches the given axis of K."""
        if not (isinstance(values, np.ndarray | torch.Tensor) and values.dtype in _FLOATS):
            values = as_numbers(name, values)
        if values.ndim != 2 or values.shape[0] != self.shape[axis]:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but the kernel has {self.shape}. Give "
                f"one of shape ({self.shape[axis]}, k), with a column for each problem."
            )
        return values

    def _is_trainable(self) -> bool:
        return not self._for_one_solve and any(t.requires_grad for t in self._tensors())

    def _products(self, like: Array) -> Products:
        kernel = self
        if self._is_trainable():
            kernel = copy.copy(self)
            kernel._for_one_solve = True
        return kernel.apply, kernel.apply_transposed

    def _cached(self, name: str, like: Array, make: Callable[[], T]) -> T:
        if self._is_trainable():
            return make()  # the values may change, and a graph supports only one backward pass
        cache = vars(self).setdefault("_cache", {})
        key = (name, like.dtype, like.device if isinstance(like, torch.Tensor) else None)
        if key not in cache:
            with torch.inference_mode(False):  # so that later calls can record gradients
                cache[key] = make()
        return cache[key]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}


class DenseKernel(CachingKernel):
    """A kernel stored as a dense matrix.

    Parameters
    ----------
    matrix : array-like or tensor of shape (N, M)
        Finite, non-negative similarities. They are copied, unless they require gradients.

    Examples
    --------
    >>> import numpy as np
    >>> from skens.transport import DenseKernel
    >>> kernel = DenseKernel.from_cost([[0.0, 1.0, 2.0], [2.0, 1.0, 0.0]], reg=1.0)
    >>> kernel.apply_transposed(np.array([[1.0], [0.0]])).round(2).ravel()
    array([1.  , 0.37, 0.14])
    """

    def __init__(self, matrix: ArrayLike | torch.Tensor) -> None:
        self._values = as_similarities(matrix, copy=True)
        self._reg = None
        warn_if_swapped("kernel", self._values)

    @classmethod
    def from_cost(cls, cost: ArrayLike | torch.Tensor, reg: float | torch.Tensor) -> DenseKernel:
        """Build the kernel ``exp(-cost / reg)``. It stores the cost, so any `reg` is accurate.

        Parameters
        ----------
        cost : array-like or tensor of shape (N, M)
            The cost of moving mass from each label to each target. ``inf`` forbids a move.
        reg : float or scalar tensor
            The entropic regularisation, in the cost's units.
        """
        reg, cost = as_reg(reg), as_cost(cost, copy=True)
        warn_if_swapped("cost", cost)
        return cls._of(cost, reg)

    @classmethod
    def _of(cls, values: Array, reg: float | torch.Tensor | None) -> DenseKernel:
        kernel = cls.__new__(cls)
        kernel._values, kernel._reg = values, reg
        return kernel

    @property
    def shape(self) -> tuple[int, int]:
        """``(N, M)``."""
        return (self._values.shape[0], self._values.shape[1])

    def to(self, device: Device) -> DenseKernel:
        """Return the same kernel on a torch device."""
        check_device(device)
        if torch.empty(0, device=device).device != to_tensor(self._values[:0]).device:
            check_room(self.shape, self._values.dtype.itemsize, "kernel", device)
        return self._of(to_tensor(self._values).to(device), self._reg)

    def _products(self, like: Array) -> Products:
        if type(self) is not DenseKernel:  # which may override `apply`
            return super()._products(like)
        matrix = self._plain(like)
        return partial(operator.matmul, matrix), partial(operator.matmul, matrix.T)

    def _product(self, values: Array, *, transposed: bool) -> Array:
        matrix = self._plain(values)
        return (matrix.T if transposed else matrix) @ values

    def _log_product(self, log_x: Array, *, transposed: bool) -> Array:
        log_matrix = self._cached("log", log_x, lambda: self._make_log(log_x))
        log_matrix = log_matrix if transposed else log_matrix.T
        step = max(1, LOG_BLOCK // math.prod(log_x.shape))  # outputs at a time, to bound memory
        pieces = [
            logsumexp(log_matrix[:, start : start + step, None] + log_x[:, None, :])
            for start in range(0, log_matrix.shape[1], step)
        ]
        return backend_of(log_x).concatenate(pieces, axis=0)

    def _log_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._of(to_numpy(self._values)[rows], self._reg)._make_log(np.empty(0))

    def _make_log(self, like: Array) -> Array:
        if self._reg is None:
            return self._map_rows(lambda rows: safe_log(rows, LOG_ZERO_KERNEL), like)
        costs = to_numpy(self._values)
        max_cost = float(costs.max(where=costs < math.inf, initial=0.0))
        forbidden = LOG_ZERO_KERNEL - max_cost / float(to_numpy(self._reg))
        return self._map_rows(lambda rows: self._exponents(rows, forbidden), like)

    def _exponents(self, costs: Array, forbidden: float) -> Array:
        nx, allowed = backend_of(costs), costs < math.inf
        log = nx.where(allowed, costs, 0.0) / -as_type(self._reg, costs)
        return nx.where(allowed, log, forbidden)

    def _plain(self, like: Array) -> Array:
        return self._cached("plain", like, lambda: self._make_plain(like))

    def _make_plain(self, like: Array) -> Array:
        if self._reg is not None:
            return self._map_rows(
                lambda rows: exp_or_zero(as_type(self._exponents(rows, -math.inf), like)), like
            )
        on_host = all(str(getattr(x, "device", "cpu")) == "cpu" for x in (like, self._values))
        if on_host and like.dtype.itemsize == self._values.dtype.itemsize:
            return as_type(self._values, like)
        return self._map_rows(lambda rows: rows, like)

    def _map_rows(self, function: Callable[[Array], Array], like: Array) -> Array:
        """Apply `function` to blocks of rows in float64, and return the result like `like`."""
        check_room(self.shape, like.dtype.itemsize, "kernel", getattr(like, "device", None))
        like_float64, result = widen(like[:0]), empty(self.shape, like)
        learning = any(map(needs_grad, self._tensors()))
        step = self.shape[0] if learning else max(1, LOG_BLOCK // self.shape[1])
        with np.errstate(over="ignore", under="ignore"):
            for start in range(0, self.shape[0], step):
                rows = slice(start, start + step)
                result[rows] = as_type(function(as_type(self._values[rows], like_float64)), like)
        return result

    def _smallest(self) -> float:
        def smallest() -> float:
            values = to_numpy(self._values)
            if self._reg is None:
                return float(values.min())
            return math.exp(min(0.0, -float(values.max()) / float(to_numpy(self._reg))))

        return self._cached("smallest", self._values, smallest)

    def _tensors(self) -> list[torch.Tensor]:
        return [value for value in (self._values, self._reg) if isinstance(value, torch.Tensor)]
