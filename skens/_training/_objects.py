"""Traverse the objects that an estimator holds."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from skorch import NeuralNet

SCALARS = (types.NoneType, int, float, complex, str, bytes, np.generic)
CODE = (type, types.FunctionType, types.ModuleType)


def walk(root: object, children: Callable[[object], Iterable[object]]) -> Iterator[object]:
    """Yield `root` and then, depth first, all that `children` leads to.

    An object is yielded wherever it is referred to, but entered only once. Dicts, lists and tuples
    are entered each time, except within themselves, so it doesn't matter whether they are shared.
    """
    entered: dict[int, object] = {}  # keeps each object alive, so that its id isn't reused

    def visit(value: object) -> Iterator[object]:
        yield value
        if not isinstance(value, SCALARS) and id(value) not in entered:
            entered[id(value)] = value
            for child in children(value):
                yield from visit(child)
            if isinstance(value, dict | list | tuple):
                del entered[id(value)]

    return visit(root)


def contents(value: object) -> list[object]:
    """What a container or any other object holds. Nothing, if pickle can't read it either."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if is_plain(value):
        return [attribute for _, attribute in sorted(attributes(value).items())]
    with contextlib.suppress(Exception):
        reduced = value.__reduce_ex__(4)
        return [reduced] if isinstance(reduced, str) else list(reduced[1:3])
    return []


def is_plain(value: object) -> bool:
    """Whether an object is pickled by its attributes."""
    return type(value).__reduce__ is object.__reduce__ and hasattr(value, "__dict__")


def attributes(value: object) -> dict[str, object]:
    """An object's attributes, without those that it keeps out of a pickle."""
    state = None
    if not isinstance(value, NeuralNet):  # whose `__getstate__` would pickle the module
        with contextlib.suppress(Exception):  # a parametrized module raises
            state = value.__getstate__()
    kept = state if isinstance(state, dict) else vars(value)
    return {name: attribute for name, attribute in vars(value).items() if name in kept}
