"""Build an estimator from a document and its arrays.

An object is made blank, and gets its state only when all else is built. First come those whose
stock `__setstate__` looks at what it is given, as torch's do. At that time every estimator, net and
partial that they could reach is still blank, so a file can't have one called while it loads. The
caller's own `__setstate__` comes last, and finds its parts complete.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet
from skorch.callbacks import Callback

from skens._utils._checks import device_if_present
from skens._utils._parametrized import revive
from skens.io._encode import MAPPINGS, PLAIN, RECIPES, SEQUENCES, is_method, is_special
from skens.io._names import is_compiled, is_own_code

_NO_STATE = object()
_LOOKING, _PLAIN, _OWN = range(3)  # the turns in which objects get their state


class Decoder:
    """Builds the values of one document.

    Parameters
    ----------
    nodes : the document's.
    read : gives the bytes of an array.
    stock, trusted : the classes and functions, by their names in the document.
    """

    def __init__(
        self,
        nodes: list[dict[str, Any]],
        read: Callable[[str], torch.Tensor],
        stock: dict[str, Any],
        trusted: dict[str, Any],
    ) -> None:
        self.missing_devices: set[str] = set()
        self._nodes, self._read, self._named = nodes, read, stock | trusted
        self._trusted = {id(thing) for thing in trusted.values()}
        self._built: dict[int, Any] = {}
        self._waiting: list[tuple[int, Callable[[], Any]]] = []
        self._present = functools.cache(lambda device: device_if_present(device) is not None)
        self._defaults = functools.cache(_defaults)

    def whole(self, root: Any) -> Any:
        """The value that the document is about."""
        value = self._value(root)
        self._settle()
        for built in self._built.values() if self.missing_devices else ():
            if issubclass(type(built), torch.optim.Optimizer):
                _leave_gpu(built)
        return value

    def _settle(self) -> None:
        steps, self._waiting = sorted(self._waiting, key=lambda pair: pair[0]), []
        for _, step in steps:
            step()

    def _value(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        (index,) = value
        if index not in self._built:
            # In a cycle through a value that can't be made blank, the inner visit ends first.
            self._built.setdefault(index, self._build(index, self._nodes[index]))
        return self._built[index]

    def _items(self, values: list[Any]) -> list[Any]:
        return [each if type(each) in PLAIN else self._value(each) for each in values]

    def _keys(self, values: list[Any]) -> list[Any]:
        keys = self._items(values)
        if any(map(_hashes_its_state, keys)):
            self._settle()
        return keys

    def _entries(self, keys: Any, values: Any) -> dict[Any, Any]:
        entries = dict(zip(keys, self._items(values), strict=True))
        for key, value in entries.items():
            if type(value) not in PLAIN and is_special(key, value):
                raise ValueError(f"it would replace the method {key}")
        return entries

    def _build(self, index: int, node: dict[str, Any]) -> Any:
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
        parts = self._entries(node["parts"], list(node["parts"].values()))
        if kind == "partial":
            state = (parts["func"], parts["args"], parts["keywords"], parts["attributes"])
            partial: Any = functools.partial(_too_soon)
            self._waiting.append((_PLAIN, lambda: partial.__setstate__(state)))
            return partial
        if kind == "method" and is_method(parts["func"]):
            return types.MethodType(parts["func"], parts["of"])
        if kind == "own method":
            return self._own_method(**parts)
        return RECIPES[kind].join(**parts)

    def _memory(self, array: str, device: str | None) -> torch.Tensor:
        if device is None:
            return self._read(array)
        # The copy is aligned as torch's own tensors are, on which the last digit may depend.
        return self._read(array).to(self._at_hand(device), copy=True)

    def _at_hand(self, device: Any) -> Any:
        """The device, or the CPU on a machine without it."""
        if isinstance(device, list | tuple):
            kept = [each for each in device if self._at_hand(each) == each]
            return device if len(kept) == len(device) else kept or "cpu"
        try:
            if not isinstance(device, str | int | torch.device) or self._present(device):
                return device
        except ValueError:  # a misspelt one, which fit will refuse
            return device
        self.missing_devices.add(str(device))
        return "cpu"

    def _own_method(self, of: Any, name: str) -> Any:
        cls = of if issubclass(type(of), type) else type(of)
        method = inspect.getattr_static(cls, name)
        if not is_own_code(getattr(method, "__func__", method)) or name.startswith("__"):
            raise ValueError(f"it asks for the method {name} of {cls.__name__}")
        return method.__get__(None if of is cls else of, cls)

    def _object(self, index: int, node: dict[str, Any]) -> Any:
        make = self._named[node["type"]]
        trusted = id(make) in self._trusted
        arguments = self._items(node.get("arguments", []))
        if index in self._built:
            return self._built[index]
        if trusted and arguments and not hasattr(make, "_fields"):  # unless a named tuple
            self._settle()
        if node["kind"] == "object":
            made = make.__new__(make, *arguments)
            if issubclass(make, torch.nn.Module):
                revive(made, node.get("parametrized", []))
        elif trusted or is_compiled(make):
            made = make(*arguments)
        else:
            raise ValueError(f"it would call {node['type']}")
        self._built[index] = made

        state = self._value(node["state"]) if "state" in node else _NO_STATE
        if "attributes" in node:
            state = self._entries(node["attributes"], list(node["attributes"].values()))
            self._bring_up_to_date(type(made), state)
        items = self._items(node.get("items", []))
        entries = self._entries(self._keys(node.get("keys", [])), node.get("values", []))
        hook = (
            None if issubclass(type(made), NeuralNet) else getattr(type(made), "__setstate__", None)
        )
        turn = _PLAIN if hook in (None, BaseEstimator.__setstate__) else _LOOKING
        step = functools.partial(_fill, made, hook, state, items, entries)
        self._waiting.append((_OWN if is_own_code(hook) else turn, step))
        return made

    def _bring_up_to_date(self, cls: type, state: dict[str, Any]) -> None:
        """Give an object the parameters that its class has gained, and a device that is here."""
        is_net = issubclass(cls, NeuralNet)
        ours = [base for base in cls.__mro__ if base.__module__.startswith("skens.")]
        known = ours[:1] if id(cls) in self._trusted else [cls]
        for each in known + [NeuralNet] * is_net:
            for name in self._defaults(each).keys() - state.keys():
                if not hasattr(cls, name):
                    state[name] = copy.deepcopy(self._defaults(each)[name])
        if (is_net or ours) and "device" in state:
            state["device"] = self._at_hand(state["device"])


def _defaults(cls: type) -> dict[str, Any]:
    if not issubclass(cls, BaseEstimator | Callback):
        return {}
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _hashes_its_state(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return any(map(_hashes_its_state, key))
    return (
        type(key) not in PLAIN
        and is_own_code(type(key).__hash__)
        and not isinstance(key, enum.Enum)
    )


def _too_soon(*args: Any, **keywords: Any) -> None:
    raise ValueError("it would call a function while it is loaded")


def _fill(made: Any, hook: Any, state: Any, items: list[Any], entries: dict[Any, Any]) -> None:
    for item in items:
        type(made).append(made, item)
    for key, value in entries.items():
        made[key] = value
    if state is _NO_STATE:
        return
    if hook is not None:
        hook(made, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(made).update(attributes)
    for name, value in slots.items():
        if not isinstance(getattr(type(made), name), types.MemberDescriptorType):
            raise ValueError(f"{name} is no slot of {type(made).__name__}")
        object.__setattr__(made, name, value)


def _leave_gpu(optimizer: torch.optim.Optimizer) -> None:
    """Switch off what an optimizer can do only on a GPU, if its weights have left theirs."""
    for group in optimizer.param_groups:
        on_cpu = all(isinstance(p, torch.Tensor) and p.is_cpu for p in group["params"])
        if on_cpu and group.get("capturable") is True:
            group["capturable"] = False
