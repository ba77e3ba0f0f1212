"""Encode an estimator as a JSON document and arrays.

The document is a list of nodes. Inside a node a value is null, a boolean, a number, a string, or
``[n]``, a reference to node n. Shared objects and reference cycles are therefore preserved.
"""

from __future__ import annotations

import collections
import copyreg
import functools
import inspect
import io
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from skorch import NeuralNet
from torch.nn.utils import parametrize

from skens._utils._checks import first_line
from skens._utils._parametrized import parametrized_state
from skens.io import _frames, _recipes, _torch
from skens.io._format import Document, Node
from skens.io._names import allowed_name, is_compiled, is_user_function, qualified_name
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
_KINDS: dict[type, str] = {cls: kind for kind, cls in (SEQUENCES | MAPPINGS).items()}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_UNSTORABLE_TYPES = (io.IOBase, types.ModuleType, torch.UntypedStorage, torch.TypedStorage)


def is_dunder(key: object, value: object) -> bool:
    """Return whether an entry could override a special method, such as `__deepcopy__`."""
    special = isinstance(key, str) and key[:2] == key[-2:] == "__" and key != "__wrapped__"
    return special and callable(value)


def can_be_bound(function: object) -> bool:
    """Return whether a file may bind `function`: it is the user's, or defined in a class."""
    in_class = inspect.isfunction(function) and "." in function.__qualname__
    return in_class or is_user_function(function)


class _LocatedError(TypeError):
    """An error whose message already has the attribute path of the value."""


def encode(estimator: object) -> tuple[Document, dict[str, torch.Tensor]]:
    """Return the document and its arrays, which share memory with the estimator."""
    encoder = _Encoder()
    try:
        root = encoder.value(estimator, "estimator")
    except _LocatedError as error:
        raise TypeError(str(error)) from error.__cause__
    return {"root": root, "nodes": encoder.nodes}, encoder.arrays


class _Encoder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arrays: dict[str, torch.Tensor] = {}
        # Keeps each object alive, so that its id isn't reused.
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: dict[int, str] = {}
        self._by_name: dict[str, object] = {}
        self._allowed: set[str] = set()
        self._recipe_for = functools.cache(_recipe_for)

    def value(self, value: object, path: str) -> object:
        """Return a plain value unchanged, and a reference to its node for any other."""
        if type(value) in PLAIN:
            return value
        value = _torch.uncompiled(value)
        identity = value.owner if type(value) is Memory and value.owner is not None else value
        if id(identity) not in self._seen:
            self._seen[id(identity)] = len(self.nodes), identity
            self.nodes.append(node := {})
            try:
                node.update(self._node(value, path))
            except (_LocatedError, MemoryError):
                raise
            except Unstorable as error:
                raise _LocatedError(f"Can't save {path}: it is {error}.") from None
            except Exception as error:
                raise _LocatedError(
                    f"Can't save {path}: the state of a {type(value).__name__} can't be read "
                    f"({first_line(error)}). Take it out of the estimator first."
                ) from error
        return [self._seen[id(identity)][0]]

    def _node(self, value: Any, path: str) -> Node:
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
        if isinstance(value, _UNSTORABLE_TYPES):
            what = "an open file" if isinstance(value, io.IOBase) else f"a {cls.__name__}"
            raise Unstorable(f"{what}. Take it out of the estimator first")
        return self._object(value, path)

    def _items(self, values: Iterable[object], path: str) -> list[object]:
        return [
            each if type(each) in PLAIN else self.value(each, f"{path}[{index}]")
            for index, each in enumerate(values)
        ]

    def _entries(self, mapping: Mapping, path: str) -> Node:
        head, _, table = path.rpartition(".")
        values = []
        for index, (key, each) in enumerate(mapping.items()):
            if type(each) not in PLAIN:
                label = f"{key!r:.60}" if type(key) in PLAIN else index
                inner = f"{head}.{key}" if table in _MODULE_TABLES else f"{path}[{label}]"
                each = self._entry(key, each, inner)
            values.append(each)
        return {"keys": self._items(mapping, f"{path}.keys()"), "values": values}

    def _attributes(self, state: Mapping[str, object], path: str) -> Node:
        return {
            name: each if type(each) in PLAIN else self._entry(name, each, f"{path}.{name}")
            for name, each in state.items()
        }

    def _entry(self, key: object, value: object, path: str) -> object:
        if is_dunder(key, value):
            raise Unstorable(f"given its own {key}, which a file may not set. Remove that")
        return self.value(value, path)

    def _memory(self, memory: Memory, path: str) -> Node:
        name = path.removeprefix("estimator.").removesuffix(".memory")
        name = name.encode(errors="backslashreplace").decode()
        name = f"{name}#{len(self.arrays)}" if name in self.arrays or name[:2] == "__" else name
        self.arrays[name] = memory.values
        device = None if memory.owner is None else str(memory.values.device)
        return {"kind": "memory", "array": name, "device": device}

    def _method(self, method: types.MethodType, path: str) -> Node:
        owner, function = method.__self__, method.__func__
        cls = owner if isinstance(owner, type) else type(owner)
        name = getattr(function, "__name__", "")
        if is_user_function(function) and getattr(cls, name, None) in (function, method):
            if name.startswith("__"):
                raise Unstorable(f"the special method {name}. Wrap it in a function, with def")
            return {"kind": "own method", "parts": {"of": self.value(owner, path), "name": name}}
        if not can_be_bound(function):
            raise Unstorable("a function bound by hand. Use functools.partial")
        return {"kind": "method", "parts": self._attributes({"func": function, "of": owner}, path)}

    def _name(self, obj: object) -> str:
        if id(obj) not in self._names:
            known = allowed_name(obj)
            name = known or qualified_name(obj)
            if "<lambda>" in name:
                raise Unstorable("a lambda, which has no name. Write it as a function, with def")
            if name.startswith("skens._export."):
                raise Unstorable(
                    "a module from to_torch. Save the estimator that it came from, or ship the "
                    "module with torch.export.save"
                )
            if not known and name.startswith("skens."):
                raise Unstorable(f"{name}, which is not part of a public estimator")
            if self._by_name.setdefault(name, obj) is not obj:
                raise Unstorable(
                    f"the second class or function called {name}, and a file tells them apart by "
                    "name. Rename one; or if it was defined again since fit, fit again"
                )
            self._names[id(obj)] = name
            self._allowed.update([name] if known else [])
        return self._names[id(obj)]

    def _object(self, value: Any, path: str) -> Node:
        reduced = _reduce(value)
        if isinstance(reduced, str):  # a global, such as a ufunc
            return {"kind": "name", "type": self._name(value)}
        factory, arguments, *rest = reduced
        state, items, entries, setter = rest + [None] * (4 - len(rest))
        if factory is getattr or setter is not None:
            raise Unstorable(f"{value!r:.80}, which has no name. Wrap it in a function, with def")
        node: Node = {"kind": "call"}
        if factory is copyreg.__newobj__:  # type: ignore[attr-defined]
            node["kind"], factory, arguments = "object", arguments[0], arguments[1:]
        node["type"] = self._name(factory)
        if node["kind"] == "call" and node["type"] in self._allowed and not is_compiled(factory):
            raise Unstorable(f"a {type(value).__name__}, which only pickle can restore")
        if arguments:
            node["arguments"] = self._items(arguments, path)
        if isinstance(value, torch.nn.Module) and isinstance(state, dict):
            state = _torch.without_default_state(state)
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


def _is_builtin(value: object) -> bool:
    """Return whether `value` is a compiled function that is not bound to an object."""
    if isinstance(value, types.MethodDescriptorType):
        return True
    return inspect.isbuiltin(value) and isinstance(value.__self__, types.ModuleType | None)


def _reduce(value: Any) -> Any:
    """Like `__reduce_ex__`, but without the steps that only pickle could undo."""
    cls, new = type(value), copyreg.__newobj__  # type: ignore[attr-defined]
    if isinstance(value, NeuralNet):  # its `__getstate__` would pickle the module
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
    constructor_name = "" if isinstance(reduced, str) else getattr(reduced[0], "__name__", "")
    if constructor_name == "newObj" and is_compiled(cls):
        return new, (cls,), *reduced[2:]
    if constructor_name.startswith("__pyx_unpickle") and is_compiled(cls):  # as Cython writes them
        return new, (cls,), reduced[2] if len(reduced) > 2 else reduced[1][2]
    return reduced
