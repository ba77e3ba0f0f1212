"""Decode an estimator from a document and its arrays.

Objects are first created empty, and get their state only after everything is built, in three
phases. Allowlisted `__setstate__` methods that inspect their state, as torch's do, run first. Every
estimator, net and partial that they could reach is still empty then, so a file can't get one called
during loading. Plain states follow. The user's own `__setstate__` runs last, on complete parts.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet
from skorch.callbacks import Callback

from skens._utils._checks import device_if_present
from skens._utils._parametrized import revive
from skens.io._encode import MAPPINGS, PLAIN, RECIPES, SEQUENCES, can_be_bound, is_dunder
from skens.io._format import Node, Value
from skens.io._names import is_compiled, is_user_function

_NO_STATE = object()
_LIBRARY, _PLAIN, _USER = range(3)  # the phases, in order


class Decoder:
    """Build the objects of one document.

    `read` returns the bytes of an array by name. `allowed` and `trusted` map the document's names
    to the classes and functions from the allowlist and from the user.
    """

    def __init__(
        self,
        nodes: list[Node],
        read: Callable[[str], torch.Tensor],
        allowed: dict[str, Any],
        trusted: dict[str, Any],
    ) -> None:
        self.missing_devices: set[str] = set()
        self._nodes, self._read, self._named = nodes, read, allowed | trusted
        self._trusted = {id(value) for value in trusted.values()}
        self._built: dict[int, Any] = {}
        self._pending: list[tuple[int, Callable[[], object]]] = []
        self._has_device = functools.cache(lambda device: device_if_present(device) is not None)
        self._defaults = functools.cache(_defaults)

    def decode(self, root: Value) -> Any:
        """Return the object that `root` refers to, with all states applied."""
        value = self._value(root)
        self._apply_states()
        for built in self._built.values() if self.missing_devices else ():
            if issubclass(type(built), torch.optim.Optimizer):
                _disable_capturable(built)
        return value

    def _apply_states(self) -> None:
        steps, self._pending = sorted(self._pending, key=lambda pair: pair[0]), []
        for _, step in steps:
            step()

    def _value(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        (index,) = value
        if index not in self._built:
            # In a cycle through an immutable value, the inner visit finishes first and wins.
            self._built.setdefault(index, self._build(index, self._nodes[index]))
        return self._built[index]

    def _items(self, values: Iterable[Value]) -> list:
        return [each if type(each) in PLAIN else self._value(each) for each in values]

    def _keys(self, values: Iterable[Value]) -> list:
        keys = self._items(values)
        if any(map(_hash_needs_state, keys)):
            self._apply_states()
        return keys

    def _entries(self, keys: Iterable, values: Iterable[Value]) -> dict:
        entries = dict(zip(keys, self._items(values), strict=True))
        for key, value in entries.items():
            if type(value) not in PLAIN and is_dunder(key, value):
                raise ValueError(f"it would replace the method {key}")
        return entries

    def _build(self, index: int, node: Node) -> Any:
        kind = node["kind"]
        if kind == "list":
            self._built[index] = []
            self._built[index] += self._items(node["items"])
            return self._built[index]
        if kind in SEQUENCES:
            return SEQUENCES[kind]((self._items if kind == "tuple" else self._keys)(node["items"]))
        if kind in MAPPINGS:
            self._built[index] = mapping = MAPPINGS[kind]()
            mapping.update(self._entries(self._keys(node["keys"]), node["values"]))
            if isinstance(mapping, collections.defaultdict):
                mapping.default_factory = self._value(node["factory"])
            return mapping
        if kind == "name" and not node["type"].startswith("joblib."):
            return self._named[node["type"]]
        if kind == "memory":
            return self._memory(node["array"], node["device"])
        if kind in ("object", "call"):
            return self._object(index, node)
        parts = self._entries(node["parts"], node["parts"].values())
        if kind == "partial":
            state = (parts["func"], parts["args"], parts["keywords"], parts["attributes"])
            partial: Any = functools.partial(_unfinished_partial)
            self._pending.append((_PLAIN, lambda: partial.__setstate__(state)))
            return partial
        if kind == "method" and can_be_bound(parts["func"]):
            return types.MethodType(parts["func"], parts["of"])
        if kind == "own method":
            return self._user_method(**parts)
        return RECIPES[kind].join(**parts)

    def _memory(self, array: str, device: str | None) -> torch.Tensor:
        if device is None:
            return self._read(array)
        # Copy to get torch's usual alignment, which can affect the last digit of results.
        return self._read(array).to(self._available_device(device), copy=True)

    def _available_device(self, device: Any) -> Any:
        """Return `device`, or the CPU if this machine doesn't have it."""
        if isinstance(device, list | tuple):
            kept = [each for each in device if self._available_device(each) == each]
            return device if len(kept) == len(device) else kept or "cpu"
        try:
            if not isinstance(device, str | int | torch.device) or self._has_device(device):
                return device
        except ValueError:  # an invalid name, which `fit` will reject
            return device
        self.missing_devices.add(str(device))
        return "cpu"

    def _user_method(self, of: Any, name: str) -> Callable:
        cls = of if issubclass(type(of), type) else type(of)
        method = inspect.getattr_static(cls, name)
        if not is_user_function(getattr(method, "__func__", method)) or name.startswith("__"):
            raise ValueError(f"it asks for the method {name} of {cls.__name__}")
        return method.__get__(None if of is cls else of, cls)

    def _object(self, index: int, node: Node) -> Any:
        constructor = self._named[node["type"]]
        trusted = id(constructor) in self._trusted
        arguments = self._items(node.get("arguments", []))
        if index in self._built:
            return self._built[index]
        if trusted and arguments and not hasattr(constructor, "_fields"):  # unless a named tuple
            self._apply_states()
        if node["kind"] == "object":
            obj = constructor.__new__(constructor, *arguments)
            if issubclass(constructor, torch.nn.Module):
                revive(obj, node.get("parametrized", []))
        elif trusted or is_compiled(constructor):
            obj = constructor(*arguments)
        else:
            raise ValueError(f"it would call {node['type']}")
        self._built[index] = obj

        state = self._value(node["state"]) if "state" in node else _NO_STATE
        if "attributes" in node:
            state = self._entries(node["attributes"], node["attributes"].values())
            self._update_state(type(obj), state)
        items = self._items(node.get("items", []))
        entries = self._entries(self._keys(node.get("keys", [])), node.get("values", []))
        is_net = issubclass(type(obj), NeuralNet)  # whose `__setstate__` would unpickle
        setstate = None if is_net else getattr(type(obj), "__setstate__", None)
        phase = _PLAIN if setstate in (None, BaseEstimator.__setstate__) else _LIBRARY
        step = functools.partial(_set_state, obj, setstate, state, items, entries)
        self._pending.append((_USER if is_user_function(setstate) else phase, step))
        return obj

    def _update_state(self, cls: type, state: dict[str, object]) -> None:
        """Add the defaults of parameters that are new in `cls`, and replace a missing device."""
        is_net = issubclass(cls, NeuralNet)
        skens_bases = [base for base in cls.__mro__ if base.__module__.startswith("skens.")]
        known = skens_bases[:1] if id(cls) in self._trusted else [cls]
        for each in known + [NeuralNet] * is_net:
            for name in self._defaults(each).keys() - state.keys():
                if not hasattr(cls, name):
                    state[name] = copy.deepcopy(self._defaults(each)[name])
        if (is_net or skens_bases) and "device" in state:
            state["device"] = self._available_device(state["device"])


def _defaults(cls: type) -> dict[str, object]:
    if not issubclass(cls, BaseEstimator | Callback):
        return {}
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _hash_needs_state(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return any(map(_hash_needs_state, key))
    return (
        type(key) not in PLAIN
        and is_user_function(type(key).__hash__)
        and not isinstance(key, enum.Enum)
    )


def _unfinished_partial(*args: object, **keywords: object) -> None:
    raise ValueError("it would call a function while it is loaded")


def _set_state(obj: Any, setstate: Callable | None, state: Any, items: list, entries: dict) -> None:
    for item in items:
        type(obj).append(obj, item)
    for key, value in entries.items():
        obj[key] = value
    if state is _NO_STATE:
        return
    if setstate is not None:
        setstate(obj, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        if not isinstance(getattr(type(obj), name), types.MemberDescriptorType):
            raise ValueError(f"{name} is no slot of {type(obj).__name__}")
        object.__setattr__(obj, name, value)


def _disable_capturable(optimizer: torch.optim.Optimizer) -> None:
    """Turn off `capturable`, which needs a GPU, for parameters that were moved to the CPU."""
    for group in optimizer.param_groups:
        on_cpu = all(isinstance(p, torch.Tensor) and p.is_cpu for p in group["params"])
        if on_cpu and group.get("capturable") is True:
            group["capturable"] = False
