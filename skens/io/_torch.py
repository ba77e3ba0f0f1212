"""Recipes for torch's values, and the part of a module that is the same in every torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from skens._utils._checks import device_if_present
from skens.io._recipes import Memory, Recipe, Unstorable, member_of

_LAZY = {"parameter": nn.UninitializedParameter, "buffer": nn.UninitializedBuffer}
_BLANK = vars(nn.Module())


def _split_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    odd = tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn or tensor.is_meta
    if odd or type(tensor) not in (torch.Tensor, nn.Parameter):
        raise Unstorable("a special kind of tensor. Only plain dense and sparse ones can be saved")
    parts = {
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
    # All of its storage is kept, once, so that tensors that share memory go on sharing it.
    storage = values.untyped_storage()
    whole = values
    if not values.is_contiguous() or values.nbytes != storage.nbytes():
        whole = values.new_empty(0).set_(storage)
    view = [list(values.shape), list(values.stride()), values.storage_offset()]
    return parts | {"dtype": values.dtype, "view": view, "memory": Memory(whole, storage)}


def _join_tensor(parameter: bool, trained: bool, attributes: Any, **parts: Any) -> torch.Tensor:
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


def _split_lazy(tensor: Any) -> dict[str, Any]:
    kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
    return {"kind": kind, "trained": tensor.requires_grad, "dtype": tensor.dtype}


def _split_generator(generator: torch.Generator) -> dict[str, Any]:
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


def uncompiled(value: Any) -> Any:
    """The module inside what `torch.compile` returned; any other value as it is."""
    if isinstance(value, nn.Module) and type(value).__name__ == "OptimizedModule":
        return next(value.children())
    return value


def without_idle_tables(state: dict[str, Any]) -> dict[str, Any]:
    """A module's state, less its empty tables: each torch has its own, which `revive` makes."""
    return {k: v for k, v in state.items() if k == "training" or k not in _BLANK or v != _BLANK[k]}
