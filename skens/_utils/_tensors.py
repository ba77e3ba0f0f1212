"""Work on a module's input, which is a tensor or any nesting of dicts, lists and tuples of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

_MOST_PINNED_BYTES = 2**26  # torch keeps pinned memory for good


def map_tensors(function: Callable[[torch.Tensor], Any], X: Any) -> Any:
    """`X` with `function` applied to each tensor. Dicts are walked in the order of their keys."""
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


def tensors_in(X: Any) -> list[torch.Tensor]:
    """The tensors of `X`, in the order of `map_tensors`."""
    found: list[torch.Tensor] = []
    map_tensors(found.append, X)
    return found


def with_tensors(X: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """`X` with its tensors replaced, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), X)


def call(module: Callable[..., Any], X: Any) -> Any:
    """Call a module as skorch does: a dict gives keyword arguments."""
    return module(**X) if isinstance(X, Mapping) else module(X)


def float_type(module: torch.nn.Module) -> torch.dtype:
    """The floating-point type that a module computes in."""
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    return next(floats, torch.get_default_dtype())


def send(tensor: torch.Tensor, device: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`tensor.to(device, dtype)`, without waiting until a GPU has done its earlier work."""
    to_gpu = tensor.is_cpu and torch.device(device).type == "cuda"
    small = to_gpu and tensor.layout == torch.strided and tensor.nbytes <= _MOST_PINNED_BYTES
    if small and not torch.cuda.is_current_stream_capturing():  # a graph would outlive `staged`
        staged = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return tensor.to(device, dtype)


class Cast(NamedTuple):
    """The types and device in which a module wants its input."""

    kinds: tuple[str, ...] | None  # "float", "int64" or "bool" per tensor; None changes nothing
    float_type: torch.dtype
    device: Any

    def one(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """The input's tensor number `index`, as the module wants it."""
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

    def __call__(self, X: Any) -> Any:
        """The whole input, as the module wants it."""
        return with_tensors(X, [self.one(*numbered) for numbered in enumerate(tensors_in(X))])


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether a floating-point tensor holds whole numbers only."""
    return bool((tensor == tensor.round()).all())
