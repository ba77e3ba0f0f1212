"""A digest of a parameter or of data that is the same in every process."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from skorch.callbacks import Callback
from torch.utils.data import Dataset

from skens._utils._seeds import seeded

IGNORED = ("n_jobs", "verbose", "history", "history_", "_history")  # they change no result
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_CHUNK_VALUES = 2**20
_DATASET_SAMPLES = 16


def fingerprint(value: object, *, fitted: bool = False) -> str:
    """The digest of `value`. The fitted attributes of estimators count only if `fitted`.

    A class or a named function counts without its code, which may be fixed before a resume.
    """
    hasher = _Hasher(fitted)
    hasher.dump(value)
    return hasher.digest.hexdigest()[:32]


class _Hasher(pickle.Pickler):
    """Lets pickle traverse an object, and hashes the scalars and arrays that it comes to.

    The pickle itself is discarded, since it depends on which equal values are the same object.
    """

    def __init__(self, fitted: bool) -> None:
        super().__init__(io.BytesIO())
        self.digest, self._fitted = hashlib.sha256(), fitted

    def persistent_id(self, value: Any) -> list | None:
        """Hash a leaf, or return the list that pickle traverses in place of `value`."""
        if isinstance(value, _SCALARS):
            self._update(value.item() if isinstance(value, np.generic) else value)
            return []
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._update(f"{value.dtype}{value.shape}")
            rows = np.atleast_1d(value)
            size = max(1, _CHUNK_VALUES * len(rows) // max(1, rows.size))
            for start in range(0, len(rows), size):  # a memory map is never read whole
                chunk = np.ascontiguousarray(rows[start : start + size])
                self.digest.update(chunk.reshape(-1).view(np.uint8).data)
            return []
        if (parts := _parts(value)) is not None:
            self._update(len(parts))
        return parts

    def reducer_override(self, value: Any) -> tuple:
        """Reduce any other object to its state. Pickle visits each once, so cycles end."""
        state: object = None
        if type(value).__reduce__ is object.__reduce__ and hasattr(value, "__dict__"):
            state = {name: x for name, x in vars(value).items() if self._counts(value, name)}
        else:
            with contextlib.suppress(Exception):  # what can't be pickled counts by its type
                state = value.__reduce_ex__(4)[1:3]
        return type(value), (), state

    def _update(self, scalar: object) -> None:
        self.digest.update(f"{scalar!r};".encode())

    def _counts(self, owner: object, name: str) -> bool:
        if isinstance(owner, torch.nn.Module):  # the keys of hooks are running numbers
            return not (name.startswith("_") and "hook" in name)
        if not isinstance(owner, BaseEstimator | Callback):
            return True
        is_parameter = not (name.startswith("_") or name.endswith("_"))
        return name not in IGNORED and (self._fitted or is_parameter)


def _parts(value: Any) -> list | None:
    """What identifies a container, a table or a function. None for any other object."""
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: fingerprint(item[0]))
    if isinstance(value, list | tuple | bytearray):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, np.ndarray):
        return [value.shape, *value.flat]
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value)
    if isinstance(value, FrozenEstimator):
        return [fingerprint(value.estimator, fitted=True)]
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
    return None


def _function_parts(function: types.FunctionType) -> list:
    """Its name, or a lambda's code, and the scalars among its defaults and free variables."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    identity: object = function.__name__
    if identity == "<lambda>":
        identity, scope = function.__code__, function.__globals__
        values += [scope[name] for name in function.__code__.co_names if name in scope]
    return [identity, [value for value in values if isinstance(value, _SCALARS)]]


def _tensor_parts(tensor: torch.Tensor) -> list:
    if torch.nn.parameter.is_lazy(tensor):
        return []
    form = [str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad]
    if tensor.is_meta or not tensor.numel():
        return form
    flat = tensor.detach().to_dense().cpu().reshape(-1).contiguous()
    return [*form, fingerprint(flat.view(torch.uint8).numpy())]


def _dataset_parts(dataset: Any) -> list:
    """Its length and a few items; or the data that it holds, if items differ at each reading."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _DATASET_SAMPLES).astype(int)).tolist()
    readings = []
    for _ in range(2):
        with seeded(0):
            readings.append([fingerprint(dataset[row]) for row in rows])
    if readings[0] == readings[1]:
        return [len(dataset), readings[0]]
    kinds, held = (Dataset, list, tuple, str, os.PathLike), getattr(dataset, "__dict__", {})
    return [len(dataset), [x for x in held.values() if isinstance(x, kinds) or hasattr(x, "shape")]]
