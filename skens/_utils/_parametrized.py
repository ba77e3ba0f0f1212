"""Take apart, and put together, the layers that torch has parametrized and won't pickle."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize


def parametrized_state(module: Any) -> dict[str, Any]:
    """The attributes of a module that torch has given a class of its own, and can't pickle."""
    state = dict(vars(module))
    hooks = state["_load_state_dict_pre_hooks"]
    state["_load_state_dict_pre_hooks"] = type(hooks)(
        (key, wrapper)  # less weight_norm's, a local function that reads an older layout
        for key, wrapper in hooks.items()
        if getattr(wrapper.hook, "__name__", "") != "_weight_norm_compat_hook"
    )
    state.pop("_flat_weight_refs", None)  # which a recurrent layer makes anew
    return state


def revive(module: nn.Module, parametrized: list[str]) -> None:
    """Make a blank module ready for its state."""
    if parametrized:
        nn.Module.__init__(donor := nn.Module.__new__(nn.Module))
        donor.__class__ = type(module)
        for name in parametrized:
            nn.Module.register_buffer(donor, name, torch.zeros(()))
            parametrize.register_parametrization(donor, name, nn.Identity(), unsafe=True)
        object.__setattr__(module, "__class__", type(donor))
    nn.Module.__init__(module)


def reduce_parametrized(module: Any) -> tuple[Any, ...]:
    """Such a layer for a pickle that only this version of skens will read."""
    plain = parametrize.type_before_parametrizations(module)
    return _blank, (plain, list(module.parametrizations)), parametrized_state(module)


def _blank(cls: type, parametrized: list[str]) -> nn.Module:
    module: nn.Module = object.__new__(cls)
    revive(module, parametrized)
    return module
