"""Turn an estimator into a JSON document and arrays.

The document is a list of nodes. Inside a node a value is null, a boolean, a number, a text, or
``[n]``, which stands for node n. So whatever is shared, or refers to itself, stays that way.
"""

from __future__ import annotations

import collections
import copyreg
import functools
import inspect
import io
import types
from typing import Any

import torch
from skorch import NeuralNet
from torch.nn.utils import parametrize

from skens._utils._checks import first_line
from skens._utils._parametrized import parametrized_state
from skens.io import _frames, _recipes, _torch
from skens.io._names import is_compiled, is_own_code, own_name, stock_name
from skens.io._recipes import Memory, Unstorable

RECIPES = {**_recipes.RECIPES, **_frames.RECIPES, **_torch.RECIPES}
PLAIN = {types.NoneType, bool, int, float, str}
SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "Counter": collections.Counter,
}
_KINDS: dict[Any, str] = {cls: kind for kind, cls in (SEQUENCES | MAPPINGS).items()}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_NO_VALUES = (io.IOBase, types.ModuleType, torch.UntypedStorage, torch.TypedStorage)


def is_special(key: Any, value: Any) -> bool:
    """Whether this entry could stand in for a method that Python calls, as in `copy.deepcopy`."""
    special = isinstance(key, str) and key[:2] == key[-2:] == "__" and key != "__wrapped__"
    return special and callable(value)


def is_method(function: Any) -> bool:
    """Whether a function may be bound to an object: the user's, or one written in a class."""
    return is_own_code(function) or (inspect.isfunction(function) and "." in function.__qualname__)


class _Refused(TypeError):
    """An error that already says where the value lies."""


def encode(estimator: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The document and its arrays, which are not copies."""
    encoder = _Encoder()
    try:
        root = encoder.value(estimator, "estimator")
    except _Refused as error:
        raise TypeError(str(error)) from error.__cause__
    return {"root": root, "nodes": encoder.nodes}, encoder.arrays


class _Encoder:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.arrays: dict[str, torch.Tensor] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # it holds each, so that no id comes twice
        self._names: dict[int, str] = {}
        self._named: dict[str, Any] = {}
        self._stock: set[str] = set()
        self._recipe_for = functools.cache(_recipe_for)

    def value(self, value: Any, path: str) -> Any:
        """What stands for a value inside a node."""
        if type(value) in PLAIN:
            return value
        value = _torch.uncompiled(value)
        identity = value.owner if type(value) is Memory and value.owner is not None else value
        if id(identity) not in self._seen:
            self._seen[id(identity)] = len(self.nodes), identity
            self.nodes.append(node := {})
            try:
                node.update(self._node(value, path))
            except (_Refused, MemoryError):
                raise
            except Unstorable as error:
                raise _Refused(f"Can't save {path}: it is {error}.") from None
            except Exception as error:
                raise _Refused(
                    f"Can't save {path}: the state of a {type(value).__name__} can't be read "
                    f"({first_line(error)}). Take it out of the estimator first."
                ) from error
        return [self._seen[id(identity)][0]]

    def _node(self, value: Any, path: str) -> dict[str, Any]:
        cls: Any = type(value)
        if cls in _KINDS:
            if not isinstance(value, dict):
                return {"kind": _KINDS[cls], "items": self._items(value, path)}
            node = {"kind": _KINDS[cls], **self._entries(value, path)}
            if cls is collections.defaultdict:
                node["factory"] = self.value(value.default_factory, f"{path}.default_factory")  # type: ignore[attr-defined]
            return node
        if cls is Memory:
            return self._memory(value, path)
        if (kind := self._recipe_for(cls)) is not None:
            return {"kind": kind, "parts": self._attributes(RECIPES[kind].split(value), path)}
        if cls is functools.partial:
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
            parts["attributes"] = vars(value) or None
            return {"kind": "partial", "parts": self._attributes(parts, path)}
        if cls is types.MethodType:
            return self._method(value, path)
        if isinstance(value, type) or inspect.isfunction(value) or _is_builtin(value):
            if self._name(value).startswith("joblib."):
                raise Unstorable("a class of joblib's. Give an instance")
            return {"kind": "name", "type": self._name(value)}
        if isinstance(value, _NO_VALUES):
            what = "an open file" if isinstance(value, io.IOBase) else f"a {cls.__name__}"
            raise Unstorable(f"{what}. Take it out of the estimator first")
        return self._object(value, path)

    def _items(self, values: Any, path: str) -> list[Any]:
        return [
            each if type(each) in PLAIN else self.value(each, f"{path}[{index}]")
            for index, each in enumerate(values)
        ]

    def _entries(self, mapping: Any, path: str) -> dict[str, Any]:
        head, _, table = path.rpartition(".")
        values = []
        for index, (key, each) in enumerate(mapping.items()):
            if type(each) not in PLAIN:
                place = f"{key!r:.60}" if type(key) in PLAIN else index
                inner = f"{head}.{key}" if table in _MODULE_TABLES else f"{path}[{place}]"
                each = self._entry(key, each, inner)
            values.append(each)
        return {"keys": self._items(mapping, f"{path}.keys()"), "values": values}

    def _attributes(self, state: dict[str, Any], path: str) -> dict[str, Any]:
        return {
            name: each if type(each) in PLAIN else self._entry(name, each, f"{path}.{name}")
            for name, each in state.items()
        }

    def _entry(self, key: Any, value: Any, path: str) -> Any:
        if is_special(key, value):
            raise Unstorable(f"given its own {key}, which a file may not set. Remove that")
        return self.value(value, path)

    def _memory(self, memory: Memory, path: str) -> dict[str, Any]:
        name = path.removeprefix("estimator.").removesuffix(".memory")
        name = name.encode(errors="backslashreplace").decode()
        name = f"{name}#{len(self.arrays)}" if name in self.arrays or name[:2] == "__" else name
        self.arrays[name] = memory.values
        device = None if memory.owner is None else str(memory.values.device)
        return {"kind": "memory", "array": name, "device": device}

    def _method(self, method: types.MethodType, path: str) -> dict[str, Any]:
        owner, function = method.__self__, method.__func__
        cls = owner if isinstance(owner, type) else type(owner)
        name = getattr(function, "__name__", "")
        if is_own_code(function) and getattr(cls, name, None) in (function, method):
            if name.startswith("__"):
                raise Unstorable(f"the special method {name}. Wrap it in a function, with def")
            return {"kind": "own method", "parts": {"of": self.value(owner, path), "name": name}}
        if not is_method(function):
            raise Unstorable("a function bound by hand. Use functools.partial")
        return {"kind": "method", "parts": self._attributes({"func": function, "of": owner}, path)}

    def _name(self, thing: Any) -> str:
        if id(thing) not in self._names:
            known = stock_name(thing)
            name = known or own_name(thing)
            if "<lambda>" in name:
                raise Unstorable("a lambda, which has no name. Write it as a function, with def")
            if name.startswith("skens._export."):
                raise Unstorable(
                    "a module from to_torch. Save the estimator that it came from, or ship the "
                    "module with torch.export.save"
                )
            if not known and name.startswith("skens."):
                raise Unstorable(f"{name}, which is not part of a public estimator")
            if self._named.setdefault(name, thing) is not thing:
                raise Unstorable(
                    f"the second class or function called {name}, and a file tells them apart by "
                    "name. Rename one; or if it was defined again since fit, fit again"
                )
            self._names[id(thing)] = name
            self._stock.update([name] if known else [])
        return self._names[id(thing)]

    def _object(self, value: Any, path: str) -> dict[str, Any]:
        reduced = _reduce(value)
        if isinstance(reduced, str):  # a global, such as a ufunc
            return {"kind": "name", "type": self._name(value)}
        make, arguments, *rest = reduced
        state, items, entries, setter = rest + [None] * (4 - len(rest))
        if make is getattr or setter is not None:
            raise Unstorable(f"{value!r:.80}, which has no name. Wrap it in a function, with def")
        node: dict[str, Any] = {"kind": "call"}
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            node["kind"], make, arguments = "object", arguments[0], arguments[1:]
        node["type"] = self._name(make)
        if node["kind"] == "call" and node["type"] in self._stock and not is_compiled(make):
            raise Unstorable(f"a {type(value).__name__}, which only pickle can restore")
        if arguments:
            node["arguments"] = self._items(arguments, path)
        if isinstance(value, torch.nn.Module) and isinstance(state, dict):
            state = _torch.without_idle_tables(state)
            if parametrize.is_parametrized(value):
                node["parametrized"] = list(value.parametrizations)  # type: ignore[arg-type]
        if type(state) is dict and all(type(name) is str for name in state):
            node["attributes"] = self._attributes(state, path)
        elif state is not None:
            node["state"] = self.value(state, path)
        if items is not None:
            node["items"] = self._items(list(items), path)
        if entries is not None:
            node |= self._entries(dict(entries), path)
        return node


def _recipe_for(cls: type) -> str | None:
    for kind, recipe in RECIPES.items():
        listed = recipe.types if isinstance(recipe.types, tuple) else (recipe.types,)
        if issubclass(cls, listed) if recipe.subclasses else cls in listed:
            return kind
    return None


def _is_builtin(value: Any) -> bool:
    """Whether this is a compiled function that is bound to no object."""
    if isinstance(value, types.MethodDescriptorType):
        return True
    return inspect.isbuiltin(value) and isinstance(value.__self__, types.ModuleType | None)


def _reduce(value: Any) -> Any:
    """The object as pickle would take it apart, with the steps that suit only pickle left out."""
    cls, new = type(value), copyreg.__newobj__  # type: ignore[attr-defined]
    if isinstance(value, NeuralNet):  # its own state holds a pickle
        return new, (cls,), dict(vars(value))
    if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
        cls = parametrize.type_before_parametrizations(value)
        return new, (cls,), parametrized_state(value)
    if isinstance(value, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise Unstorable("a scripted or traced module, which is code. Save the module it came from")
    if getattr(cls.__reduce_ex__, "__module__", "").startswith("skens."):
        return object.__reduce_ex__(value, 4)
    registered = copyreg.dispatch_table.get(cls)
    reduced: Any = registered(value) if registered else value.__reduce_ex__(4)
    maker = "" if isinstance(reduced, str) else getattr(reduced[0], "__name__", "")
    if maker == "newObj" and is_compiled(cls):
        return new, (cls,), *reduced[2:]
    if maker.startswith("__pyx_unpickle") and is_compiled(cls):  # as Cython writes them
        return new, (cls,), reduced[2] if len(reduced) > 2 else reduced[1][2]
    return reduced
