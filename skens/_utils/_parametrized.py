"""Serialize modules that use `torch.nn.utils.parametrize`, which torch refuses to pickle."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import nn
from torch.nn.utils import parametrize


def parametrized_state(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of a parametrized module, without those that can't be pickled."""
    state = dict(vars(module))
    hooks = state["_load_state_dict_pre_hooks"]
    state["_load_state_dict_pre_hooks"] = type(hooks)(
        (key, wrapper)  # weight_norm's hook is a local function, for old state dicts
        for key, wrapper in hooks.items()
        if getattr(wrapper.hook, "__name__", "") != "_weight_norm_compat_hook"
    )
    state.pop("_flat_weight_refs", None)  # recurrent layers rebuild these
    return state


def revive(module: nn.Module, parametrized: list[str]) -> None:
    """Initialize a module made by `__new__`, with the names in `parametrized` parametrized."""
    if parametrized:
        nn.Module.__init__(donor := nn.Module.__new__(nn.Module))
        donor.__class__ = type(module)
        for name in parametrized:
            nn.Module.register_buffer(donor, name, torch.zeros(()))
            parametrize.register_parametrization(donor, name, nn.Identity(), unsafe=True)
        object.__setattr__(module, "__class__", type(donor))
    nn.Module.__init__(module)


def reduce_parametrized(module: nn.Module) -> tuple[Any, ...]:
    """Return a `__reduce__` value for a parametrized module. Not for long-term storage."""
    plain = parametrize.type_before_parametrizations(module)
    names = list(cast(nn.ModuleDict, module.parametrizations))
    return _blank, (plain, names), parametrized_state(module)


def _blank(cls: type, parametrized: list[str]) -> nn.Module:
    module: nn.Module = object.__new__(cls)
    revive(module, parametrized)
    return module
