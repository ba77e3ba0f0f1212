"""Judge whether a record of a module's tensor operations can stand in for its `forward`.

A chain and a CUDA graph both skip the module's Python code. That is right only if the code does
nothing but call torch, and the same way each time. Where that can't be seen, the answer is no.
"""

from __future__ import annotations

import builtins
import copy
import dis
import numbers
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from skens._stack._verify import MODULE_STATE
from skens._utils._seeds import seeded
from skens._utils._tensors import call, map_tensors

_TRUSTED = ("torch", "math", "skens", "operator", "_operator", "itertools")
_CONSTANTS = (types.NoneType, numbers.Number, str, slice, torch.Tensor, torch.dtype, torch.device)
_PURE_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, getattr, hasattr, int, isinstance, len, list),
    *(max, min, range, reversed, round, sorted, str, sum, super, tuple, zip),
)
_ENTRIES = ("forward", "__call__", "train")
_OUTSIDE_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "IMPORT_NAME")


def is_steady(module: nn.Module, X: Any, *, lasting: bool = False) -> bool:
    """The answer for a module that `verify` has passed, which takes the rows `X`.

    Such a module has no hooks, and neither branches on values nor changes its attributes. A
    record that is `lasting` outlives the call, so the code may not read global numbers either.
    """
    reader = _Reader(module, lasting)
    if not all(map(reader.is_pure_layer, module.modules())):
        return False
    device = next(module.parameters()).device
    if device.type == "cpu" or lasting:  # only a graph could freeze a number drawn on the host
        return True
    with seeded(0, device), torch.no_grad():  # a number drawn on the host would never change
        before = torch.get_rng_state()
        for training in (True, False):
            call(copy.deepcopy(module).train(training), map_tensors(torch.clone, X))
        return torch.equal(before, torch.get_rng_state())


class _Reader:
    """Follows the names in the code that a module's `forward` can reach."""

    def __init__(self, module: nn.Module, lasting: bool) -> None:
        self._lasting = lasting
        classes = {cls for layer in module.modules() for cls in type(layer).__mro__}
        self._classes = [cls for cls in classes if cls is not object and not _is_trusted(cls)]
        self._read: set[types.FunctionType] = set()

    def is_pure_layer(self, layer: nn.Module) -> bool:
        held = [value for name, value in vars(layer).items() if name not in MODULE_STATE]
        return self._is_pure(held, own=True) and all(map(self._is_pure_attribute, _ENTRIES))

    def _is_pure_attribute(self, name: str) -> bool:
        return all(self._is_pure(vars(cls)[name]) for cls in self._classes if name in vars(cls))

    def _is_pure(self, value: Any, *, own: bool = False) -> bool:
        """Whether `value` holds no state. Containers that are a layer's `own` are known not to."""
        if isinstance(value, tuple) or (own and isinstance(value, list | dict)):
            items = value.values() if isinstance(value, dict) else value
            return all(self._is_pure(item, own=own) for item in items)
        if isinstance(value, staticmethod | classmethod | property):
            return self._is_pure(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, _CONSTANTS) or _is_trusted(value):
            return True
        if isinstance(value, types.FunctionType):
            return self._is_pure_function(value)
        return any(value is known for known in (*_PURE_BUILTINS, *self._classes))

    def _is_pure_function(self, function: types.FunctionType) -> bool:
        if function in self._read:
            return True
        self._read.add(function)
        try:
            enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError:  # one of them is unbound
            return False
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        for step in _instructions(function.__code__):
            name = step.argval
            if step.opname in _OUTSIDE_EFFECTS or (
                step.opname == "STORE_DEREF" and name in function.__code__.co_freevars
            ):
                return False
            if step.opname == "LOAD_GLOBAL":
                found = function.__globals__.get(name, getattr(builtins, name, None))
                is_code = callable(found) or isinstance(found, types.ModuleType)
                if not self._is_pure(found) or (self._lasting and not is_code):
                    return False
            elif step.opname.endswith(("_ATTR", "_METHOD")) and not self._is_pure_attribute(name):
                return False
        return self._is_pure((enclosed, defaults))


def _is_trusted(value: Any) -> bool:
    """Whether `value` is a package that is known to be pure, or a function or class of one."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _TRUSTED
    is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return is_code and str(value.__module__).partition(".")[0] in _TRUSTED


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # of a comprehension or an inner function
            yield from _instructions(constant)
