"""Everything that a module holds: to compare it with other modules, and to notice changes."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

IMMUTABLE = (
    *(int, float, complex, types.NoneType, types.EllipsisType, np.generic, str, bytes, range),
    *(enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SHARED_CODE = (type, types.BuiltinFunctionType, types.MethodDescriptorType, types.ModuleType)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IDLE = _BOOKKEEPING - set(_HOOKS)
_END = object()


def has_hooks(module: nn.Module) -> bool:
    """Whether hooks are registered on this module's forward or backward pass."""
    return any(getattr(module, name) for name in _HOOKS)


def has_global_hooks() -> bool:
    """Whether hooks are registered on the forward or backward pass of all modules."""
    return any(getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)


class ModuleState:
    """The objects that `roots` reach through attributes, containers and closures.

    Of the `shallow` objects only the attributes themselves are watched, not what they hold.

    Attributes
    ----------
    signature : tuple
        Equal for modules that differ at most in `numbers` and in the values of `tensors`.
    numbers : tuple
        The integer and float attributes.
    tensors : list of Tensor
        The parameters and buffers. Modules with equal signatures list them in the same order.
    constants : list of Tensor or ndarray
        All other tensors and arrays.
    layers : list of Module
        The modules, including those that are not registered as children.
    has_user_code : bool
        Whether there is a function or class from outside torch that isn't marked `_static_forward`.
    is_complete : bool
        False if some object's state can't be read. It then counts in `signature` by its identity.
    """

    def __init__(self, *roots: object, shallow: Iterable[object] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self.constants: list[Any] = []
        self.layers: list[nn.Module] = []
        self.has_user_code, self.is_complete = False, True
        self._containers: list[Any] = [vars(each) for each in shallow]
        self._cells: list[types.CellType] = []
        self._registered = {
            id(tensor)
            for root in roots
            if isinstance(root, nn.Module)
            for tensor in itertools.chain(root.parameters(), root.buffers())
        }
        signature: list[object] = []
        found: list[float] = []
        seen: dict[int, int] = {}
        waiting = deque(roots)
        while waiting:
            item = waiting.popleft()
            if type(item) in (int, float):
                found.append(item)  # type: ignore[arg-type]
                signature.append(float)
            elif isinstance(item, IMMUTABLE + _SHARED_CODE):
                signature.append(item)
            elif isinstance(item, tuple):
                signature.append((type(item), len(item)))
                waiting += item
            elif id(item) in seen:  # as for tied weights, or a closure over the module
                signature.append(("seen", seen[id(item)]))
            else:
                seen[id(item)] = len(seen)
                description, children = self._visit(item)
                signature.append(description)
                waiting += children
        self.signature, self.numbers = tuple(signature), tuple(found)
        self.save()

    def _visit(self, item: Any) -> tuple[object, Iterable[object]]:
        """Take note of an object, and return its part of the signature and what it holds."""
        if isinstance(item, nn.Module):
            cls, attributes = type_before_parametrizations(item), vars(item)
            known = cls.__module__.startswith("torch.nn.") or "_static_forward" in vars(cls)
            self.has_user_code |= not known
            self.layers.append(item)
            self._containers += [attributes, *(attributes[name] for name in _HOOKS)]
            names = sorted(attributes.keys() - _BOOKKEEPING)
            return (cls, *names), map(attributes.get, names)
        if id(item) in self._registered:
            self.tensors.append(item)
            return (type(item), item.shape, item.dtype, item.device, item.requires_grad), ()
        if (values := _as_array(item)) is not None:
            self.constants.append(item)
            return (item.dtype, item.shape, values.tobytes()), ()
        if isinstance(item, dict | list | set | deque):
            self._containers.append(item)
            children = [*item, *item.values()] if isinstance(item, dict) else item
            return (type(item), len(item)), children
        if isinstance(item, weakref.ref):  # as a recurrent layer has to its weights
            return weakref.ref, (item(),)
        if isinstance(item, slice):
            return slice, (item.start, item.stop, item.step)
        if isinstance(item, types.FunctionType):
            self.has_user_code |= not str(item.__module__).startswith("torch.")
            self._cells += (cells := item.__closure__ or ())
            defaults = item.__defaults__, tuple((item.__kwdefaults__ or {}).values())
            return (item.__code__, id(item.__globals__)), (*map(_contents, cells), *defaults)
        self.has_user_code = True
        if isinstance(item, types.MethodType):
            return types.MethodType, (item.__func__, item.__self__)
        if isinstance(item, functools.partial):
            return functools.partial, (item.func, item.args, item.keywords)
        if isinstance(item, types.SimpleNamespace) or _is_plain_object(item):
            return type(item), [vars(item)]
        self.is_complete = False
        return id(item), ()

    def save(self) -> None:
        """Remember the attributes as they are now. The values of tensors are not included."""
        self._copies = [(each, each.copy()) for each in self._containers if each]
        self._empty = [each for each in self._containers if not each]
        # Most attributes of a layer are torch's bookkeeping, so the others are looked up by name.
        self._attributes = list(map(vars, self.layers))
        watched = [(each, name) for each in self._attributes for name in each.keys() - _IDLE]
        self._holders, self._names = [each for each, _ in watched], [name for _, name in watched]
        by_name = set(map(id, self._attributes))
        others = [each for each, _ in self._copies if id(each) not in by_name]
        self._views = [each.values() if isinstance(each, dict) else each for each in others]
        self._items, self._sizes = list(self._current_items()), list(map(len, self._attributes))
        self._arrays = [(a, a.tobytes()) for a in self.constants if isinstance(a, np.ndarray)]

    def _current_items(self) -> Iterator[object]:
        """What the cells, layers and containers hold, and then a mark, so that a length shows."""
        attributes = map(dict.get, self._holders, self._names, itertools.repeat(_END))
        return itertools.chain(map(_contents, self._cells), attributes, *self._views, [_END])

    def is_unchanged(self) -> bool:
        """Whether all attributes but `training` are still those that were saved."""
        return (
            not any(self._empty)
            and list(map(len, self._attributes)) == self._sizes
            and all(map(operator.is_, self._current_items(), self._items))
            and all(array.tobytes() == saved for array, saved in self._arrays)
        )

    def take_back_assignments(self) -> list[tuple[dict[str, Any], str, object]]:
        """Undo what was assigned to attributes and dicts since `save`, and list the new values."""
        assignments = []
        for container, saved in self._copies:
            for key, value in list(container.items()) if isinstance(container, dict) else ():
                if key != "training" and (key not in saved or value is not saved[key]):
                    assignments.append((container, key, value))
                    if key in saved:
                        container[key] = saved[key]
                    else:
                        del container[key]
        return assignments

    def restore(self) -> None:
        """Put the saved attributes back."""
        for container in self._empty:
            container.clear()
        for container, saved in self._copies:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for cell, contents in zip(self._cells, self._items, strict=False):
            cell.cell_contents = contents
        for array, saved in self._arrays:
            if array.tobytes() != saved:
                array[...] = np.frombuffer(saved, array.dtype).reshape(array.shape)


@contextmanager
def restored_on_error(states: Sequence[ModuleState]) -> Iterator[None]:
    """If the block raises, put back the attributes and the tensors' values that it began with."""
    tensors: list[torch.Tensor] = []
    for state in states:
        state.save()
        tensors += filter(torch.is_tensor, state.constants)
        tensors += (each for layer in state.layers for each in layer.buffers(recurse=False))
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except BaseException:
        for state in states:
            state.restore()
        for tensor, values in zip(tensors, saved, strict=True):
            if tensor.layout == torch.strided and not torch.equal(tensor, values):
                tensor.detach().copy_(values)
        raise


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound
        return None


def _as_array(item: object) -> np.ndarray | None:
    """The values of a dense tensor or array of numbers, or None for anything else."""
    if isinstance(item, torch.Tensor) and item.layout == torch.strided and not item.is_meta:
        return item.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return item if isinstance(item, np.ndarray) and not item.dtype.hasobject else None


def _is_plain_object(item: object) -> bool:
    """Whether all of an object's state lies in its `__dict__`."""
    cls = type(item)
    plain = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    return plain and hasattr(item, "__dict__") and not getattr(cls, "__slots__", ())
