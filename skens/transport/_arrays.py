"""Array operations for both NumPy and torch that POT's backend lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from ot.backend import Backend, NumpyBackend, TorchBackend, get_available_backend_implementations

from skens._utils._typing import Array, ArrayLike

# Finite substitutes for log 0 keep NaN out of the log domain and its gradients. A zero in a kernel
# becomes a very costly move, used only if there is no other. Zero mass is never used.
LOG_ZERO_KERNEL = -1e6
LOG_ZERO_MASS = -1e15


class _TorchBackend(TorchBackend):
    def __init__(self) -> None:
        """Skip POT's constructor, whose CUDA initialization takes memory and breaks forking."""


_NUMPY = NumpyBackend()
_TORCH = _TorchBackend() if TorchBackend in get_available_backend_implementations() else None


def backend_of(values: Array) -> Backend:
    """Return POT's backend for `values`, much faster than `ot.backend.get_backend`."""
    if not isinstance(values, torch.Tensor):
        return _NUMPY
    if _TORCH is None:
        raise RuntimeError(
            "Tensors and tune=True need POT's torch backend, which is switched off. Unset the "
            "environment variable POT_BACKEND_DISABLE_PYTORCH."
        )
    return _TORCH


def full_precision(like: Array) -> contextlib.AbstractContextManager[object]:
    """Return a context that disables autocast, since 16 bits are too few for Sinkhorn."""
    kind = like.device.type if isinstance(like, torch.Tensor) else None
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def as_float(values: Array) -> Array:
    """Convert to float32 if the dtype is a float of at most 32 bits, and else to float64."""
    if isinstance(values, torch.Tensor):
        narrow = values.is_floating_point() and values.dtype != torch.float64
        return values.to(torch.float32 if narrow else torch.float64)
    values = np.asarray(values)
    narrow = values.dtype in (np.float16, np.float32)
    return values.astype(np.float32 if narrow else np.float64, copy=False)


def as_type(values: Array, like: Array) -> Array:
    """Convert `values` to the library, dtype and device of `like`, copying only if needed."""
    if not isinstance(like, torch.Tensor):
        return to_numpy(values).astype(like.dtype, copy=False)
    return to_tensor(values).to(device=like.device, dtype=like.dtype)


def to_numpy(values: ArrayLike | torch.Tensor) -> np.ndarray:
    """Convert to a NumPy array. A tensor is detached and moved to the CPU."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()


def to_tensor(values: ArrayLike | torch.Tensor) -> torch.Tensor:
    """Convert to a tensor, copying only if torch can't share the memory."""
    if isinstance(values, torch.Tensor):
        return values
    values = np.asarray(values)
    if values.dtype.kind == "u" and values.itemsize > 1:  # torch barely supports these
        values = values.astype(np.int64)
    native = None if values.dtype.isnative else values.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(values, native, requirements=["C", "W"]))


def to_one_type(arrays: list[Array], others: Sequence[object] = ()) -> list[Array]:
    """Convert `arrays` to their widest dtype, and to tensors if they or `others` include one."""
    like = max(arrays, key=lambda array: array.dtype.itemsize)[:0]
    tensors = [value for value in [*arrays, *others] if isinstance(value, torch.Tensor)]
    if tensors:
        like = to_tensor(like).to(tensors[0].device)
    return [as_type(array, like) for array in arrays]


def empty(shape: tuple[int, ...], like: Array) -> Array:
    """Allocate an uninitialized array with the library, dtype and device of `like`."""
    return like.new_empty(shape) if isinstance(like, torch.Tensor) else np.empty(shape, like.dtype)


def widen(values: Array) -> Array:
    """Convert to float64."""
    if isinstance(values, torch.Tensor):
        return values.double()
    return values.astype(np.float64, copy=False)


def finfo(values: Array) -> torch.finfo | np.finfo:
    """Return the floating-point limits of the dtype of `values`."""
    return torch.finfo(values.dtype) if isinstance(values, torch.Tensor) else np.finfo(values.dtype)


def needs_grad(values: object) -> bool:
    """Return whether autograd is recording operations on `values`."""
    return getattr(values, "requires_grad", False) and torch.is_grad_enabled()


def amax(values: Array, axis: int) -> Array:
    """Return the detached maximum along an axis. POT's `max` also computes the slow argmax."""
    if isinstance(values, torch.Tensor):
        return values.detach().amax(axis)
    return _reduce(np.maximum, values, axis)


def amin(values: Array, axis: int) -> Array:
    """Return the detached minimum along an axis."""
    if isinstance(values, torch.Tensor):
        return values.detach().amin(axis)
    return _reduce(np.minimum, values, axis)


def _reduce(function: np.ufunc, values: np.ndarray, axis: int) -> np.ndarray:
    if axis == 0 and len(values) > 256 and 1 < values[0].size < 16:  # NumPy is slow on short rows
        return function.reduce(np.moveaxis(values, 0, -1).copy(), -1)
    return function.reduce(values, axis)


def safe_log(values: Array, log_zero: float) -> Array:
    """Compute the logarithm, with the value `log_zero` and a zero gradient where `values` is 0."""
    nx = backend_of(values)
    positive = values > 0
    return nx.where(positive, nx.log(nx.where(positive, values, 1.0)), log_zero)


def exp_or_zero(values: Array) -> Array:
    """Compute the exponential, and flush subnormal results, which slow down products, to 0."""
    nx = backend_of(values)
    with np.errstate(over="ignore", under="ignore"):
        values = nx.exp(values)
    return nx.where(values < finfo(values).tiny, 0.0, values)


def normalize_rows(values: Array) -> Array:
    """Scale the last axis to sum to 1. A row of zeros becomes uniform."""
    totals = values.sum(-1)[..., None]
    if isinstance(totals, np.ndarray) and totals.all():
        return values / totals
    values = backend_of(values).where(totals == 0, 1.0, values)
    return values / values.sum(-1)[..., None]


def softmax(values: Array) -> Array:
    """Compute the softmax along the last axis."""
    values = backend_of(values).exp(values - amax(values, -1)[..., None])
    return values / values.sum(-1)[..., None]


def logsumexp(values: Array) -> Array:
    """Compute log Σ exp of finite values along the first axis, much faster than SciPy."""
    nx = backend_of(values)
    top = amax(values, 0)
    return nx.log(nx.sum(nx.exp(values - top), axis=0)) + top
