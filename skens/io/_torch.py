"""Recipes for torch objects, and the part of a module's state that is version-independent."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from skens._utils._checks import device_if_present
from skens.io._recipes import Memory, Parts, Recipe, Unstorable, member_of

_LAZY = {"parameter": nn.UninitializedParameter, "buffer": nn.UninitializedBuffer}
_EMPTY = vars(nn.Module())


def _split_tensor(tensor: torch.Tensor) -> Parts:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn or tensor.is_meta
    if special or type(tensor) not in (torch.Tensor, nn.Parameter):
        raise Unstorable("a special kind of tensor. Only plain dense and sparse ones can be saved")
    parts: Parts = {
        "parameter": type(tensor) is nn.Parameter,
        "trained": tensor.requires_grad and tensor.is_leaf,
        "attributes": vars(tensor) or None,
    }
    values = tensor.detach().resolve_conj().resolve_neg()
    if values.layout != torch.strided:
        entries = values.to_sparse().coalesce()
        return parts | {
            "sparse": (entries.indices(), entries.values(), values.shape, values.layout)
        }
    # The whole storage is saved, once, so that views still share memory after loading.
    storage = values.untyped_storage()
    buffer = values
    if not values.is_contiguous() or values.nbytes != storage.nbytes():
        buffer = values.new_empty(0).set_(storage)
    view = [list(values.shape), list(values.stride()), values.storage_offset()]
    return parts | {"dtype": values.dtype, "view": view, "memory": Memory(buffer, storage)}


def _join_tensor(
    parameter: bool, trained: bool, attributes: dict | None, **parts: Any
) -> torch.Tensor:
    if "sparse" in parts:
        *entries, layout = parts["sparse"]
        values = torch.sparse_coo_tensor(*entries, check_invariants=True).coalesce()
        values = values.to_sparse(layout=layout)
    else:
        memory, dtype = parts["memory"], parts["dtype"]
        typed = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
        values = typed.as_strided(*parts["view"]).data
    tensor = nn.Parameter(values, trained) if parameter else values.requires_grad_(trained)
    vars(tensor).update(attributes or {})
    return tensor


def _split_lazy(tensor: torch.Tensor) -> Parts:
    kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
    return {"kind": kind, "trained": tensor.requires_grad, "dtype": tensor.dtype}


def _split_generator(generator: torch.Generator) -> Parts:
    device, seed = str(generator.device), generator.initial_seed()
    return {"device": device, "seed": seed, "state": generator.get_state()}


def _join_generator(device: str, seed: int, state: torch.Tensor) -> torch.Generator:
    if device_if_present(device) is None:  # the CPU's generator has another kind of state
        return torch.Generator().manual_seed(seed)
    return torch.Generator(device).set_state(state)


_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
RECIPES = {
    "lazy tensor": Recipe(
        tuple(_LAZY.values()),
        _split_lazy,
        lambda kind, trained, dtype: _LAZY[kind](requires_grad=trained, dtype=dtype),
    ),
    "tensor": Recipe(torch.Tensor, _split_tensor, _join_tensor, subclasses=True),
    "torch constant": Recipe(
        _CONSTANTS,
        lambda constant: {"name": str(constant).removeprefix("torch.")},
        lambda name: member_of(torch, name, _CONSTANTS),
    ),
    "size": Recipe(torch.Size, lambda size: {"sizes": list(size)}, lambda sizes: torch.Size(sizes)),
    "device": Recipe(torch.device, lambda d: {"name": str(d)}, lambda name: torch.device(name)),
    "torch generator": Recipe(torch.Generator, _split_generator, _join_generator),
}


def uncompiled(value: object) -> object:
    """Unwrap a module from `torch.compile`. Any other value is returned unchanged."""
    if isinstance(value, nn.Module) and type(value).__name__ == "OptimizedModule":
        return next(value.children())
    return value


def without_default_state(state: dict[str, object]) -> dict[str, object]:
    """Drop a module's empty hook and parameter dicts. They vary by version; `revive` adds them."""
    return {k: v for k, v in state.items() if k == "training" or k not in _EMPTY or v != _EMPTY[k]}
