"""Helpers for a module's input: a tensor, or nested dicts, lists and tuples of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from skens._utils._typing import Device, TensorTree

_MAX_PINNED_BYTES = 2**26  # torch never releases pinned memory
_WITHOUT_FLOAT64 = ("mps",)


def map_tensors(function: Callable[[torch.Tensor], TensorTree], X: TensorTree) -> TensorTree:
    """Apply `function` to each tensor of `X`. Dicts are visited in sorted key order."""
    if isinstance(X, torch.Tensor):
        return function(X)
    if isinstance(X, PackedSequence):
        return PackedSequence(function(X.data), *X[1:])
    if isinstance(X, Mapping):
        mapped = {key: map_tensors(function, X[key]) for key in sorted(X, key=str)}
        return {key: mapped[key] for key in X}
    if isinstance(X, list | tuple):
        items = [map_tensors(function, item) for item in X]
        return type(X)(*items) if hasattr(X, "_fields") else type(X)(items)
    return X


def tensors_in(X: TensorTree) -> list[torch.Tensor]:
    """List the tensors of `X`, in the order of `map_tensors`."""
    found: list[torch.Tensor] = []
    map_tensors(found.append, X)
    return found


def with_tensors(X: TensorTree, tensors: Sequence[torch.Tensor]) -> TensorTree:
    """Replace the tensors of `X`, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), X)


def call(module: Callable[..., TensorTree], X: TensorTree) -> TensorTree:
    """Call a module as skorch does: a dict gives keyword arguments."""
    return module(**X) if isinstance(X, Mapping) else module(X)


def float_type(module: torch.nn.Module) -> torch.dtype:
    """Return the dtype of a module's floating-point parameters, or torch's default."""
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    return next(floats, torch.get_default_dtype())


def widest_float(device: Device | None) -> torch.dtype:
    """Return float64, or float32 for a device that has nothing wider."""
    lacks_float64 = torch.device(device or "cpu").type in _WITHOUT_FLOAT64
    return torch.float32 if lacks_float64 else torch.float64


def on_host(tensor: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """Move a tensor to the CPU, and only then convert it, since its device may lack `dtype`."""
    return tensor.detach().cpu().to(dtype)


def send(tensor: torch.Tensor, device: Device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like ``tensor.to(device, dtype)``, but a copy to a GPU doesn't block."""
    to_gpu = tensor.is_cpu and torch.device(device).type == "cuda"
    small = to_gpu and tensor.layout == torch.strided and tensor.nbytes <= _MAX_PINNED_BYTES
    # A CUDA graph would outlive `staged`.
    if small and not torch.cuda.is_current_stream_capturing():
        staged = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return tensor.to(device, dtype)


class Cast(NamedTuple):
    """The dtypes and the device that a module expects. By default the dtypes are left alone."""

    kinds: tuple[str, ...] | None = None  # "float", "int64" or "bool" for each tensor
    float_type: torch.dtype = torch.float32
    device: Device = "cpu"

    def one(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """Convert the input's tensor at position `index`."""
        if self.kinds is None:
            return send(tensor, self.device)
        if index >= len(self.kinds):
            raise ValueError(
                f"X has more parts than the {len(self.kinds)} seen in fit. Give it the same keys."
            )
        kind = self.kinds[index]
        if kind != "float" and tensor.is_floating_point() and not is_whole(tensor):
            raise ValueError("X holds fractions where the module needs integers. Give integers.")
        dtype = self.float_type if kind == "float" else getattr(torch, kind)
        return send(tensor, self.device, dtype)

    def __call__(self, X: TensorTree) -> TensorTree:
        """Convert all tensors of an input."""
        return with_tensors(X, [self.one(*numbered) for numbered in enumerate(tensors_in(X))])


def is_whole(tensor: torch.Tensor) -> bool:
    """Return whether a floating-point tensor holds only integer values."""
    return bool((tensor == tensor.round()).all())
