"""A digest of a setting or of data that is the same in every process."""

from __future__ import annotations

import contextlib
import hashlib
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from skorch.callbacks import Callback
from torch.utils.data import Dataset

from skens._utils._seeds import seeded

IDLE = ("n_jobs", "verbose", "history", "history_", "_history")  # they change no result
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CHUNK_VALUES = 2**20
_ITEMS_READ = 16  # of a Dataset


def fingerprint(value: Any) -> str:
    """The digest of `value`.

    A class or a named function counts without its code, which may be mended before a resume.
    """
    digest = hashlib.sha256()
    for part in _Reader().parts(value):
        digest.update(part.data if isinstance(part, np.ndarray) else f"{part!r};".encode())
    return digest.hexdigest()[:32]


class _Reader:
    def __init__(self) -> None:
        self._open: dict[int, Any] = {}  # the values that hold the one being read

    def parts(self, value: Any) -> Iterator[Any]:
        """Scalars, and arrays of bytes."""
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, _SCALARS):
            yield value
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from _array_parts(value)
        elif id(value) not in self._open:
            self._open[id(value)] = value
            held = self._held(value)
            yield len(held)
            for each in held:
                yield from self.parts(each)
            del self._open[id(value)]

    def _held(self, value: Any) -> list[Any]:
        """What stands for a value."""
        kind = type(value).__name__
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: fingerprint(item[0]))
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint, value))
        if isinstance(value, np.ndarray):
            return [value.shape, *value.flat]
        if isinstance(value, torch.Tensor):
            return _tensor_parts(value)
        if sparse.issparse(value):
            rows = value.tocsr()
            return [rows.shape, rows.data, rows.indices.astype(int), rows.indptr.astype(int)]
        if hasattr(value, "to_numpy") and not isinstance(value, type):
            return [[list(axis) for axis in getattr(value, "axes", ())], value.to_numpy()]
        if isinstance(value, Dataset):
            return _dataset_parts(value)
        if isinstance(value, types.FunctionType):
            return _function_parts(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, type | types.ModuleType) or hasattr(value, "__qualname__"):
            return [value.__name__]
        if type(value).__reduce__ is object.__reduce__ and hasattr(value, "__dict__"):
            return [kind, {k: own for k, own in vars(value).items() if self._counts(value, k)}]
        with contextlib.suppress(Exception):
            return [kind, list(value.__reduce_ex__(4)[1:3])]
        return [kind]

    def _counts(self, holder: Any, name: str) -> bool:
        if isinstance(holder, torch.nn.Module):  # hooks stand under running numbers
            return not (name.startswith("_") and "hook" in name)
        if not isinstance(holder, BaseEstimator | Callback):
            return True
        frozen = any(isinstance(each, FrozenEstimator) for each in self._open.values())
        return name not in IDLE and (frozen or not (name.startswith("_") or name.endswith("_")))


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Its name, and the plain values that it was made with. A lambda is all in its code."""
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            held.append(cell.cell_contents)
    own: Any = function.__name__
    if own == "<lambda>":
        own = function.__code__
        held += [
            function.__globals__[name] for name in own.co_names if name in function.__globals__
        ]
    return [own, [each for each in held if isinstance(each, (*_SCALARS, np.generic))]]


def _array_parts(values: np.ndarray) -> Iterator[Any]:
    yield f"{values.dtype}{values.shape}"
    values = np.atleast_1d(values)
    size = max(1, _CHUNK_VALUES * len(values) // max(1, values.size))
    for start in range(0, len(values), size):  # a memory map is never read whole
        yield np.ascontiguousarray(values[start : start + size]).reshape(-1).view(np.uint8)


def _tensor_parts(tensor: torch.Tensor) -> list[Any]:
    if torch.nn.parameter.is_lazy(tensor):
        return []
    form = [str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad]
    if tensor.is_meta or not tensor.numel():
        return form
    flat = tensor.detach().to_dense().cpu().reshape(-1).contiguous()
    return [*form, flat.view(torch.uint8).numpy()]


def _dataset_parts(dataset: Any) -> list[Any]:
    """Its length and a few items; or the data that it holds, if items differ at each reading."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _ITEMS_READ).astype(int)).tolist()
    readings = []
    for _ in range(2):
        with seeded(0):
            readings.append([fingerprint(dataset[row]) for row in rows])
    if readings[0] == readings[1]:
        return [len(dataset), readings[0]]
    kinds, held = (Dataset, list, tuple, str, os.PathLike), getattr(dataset, "__dict__", {})
    return [len(dataset), [x for x in held.values() if isinstance(x, kinds) or hasattr(x, "shape")]]
