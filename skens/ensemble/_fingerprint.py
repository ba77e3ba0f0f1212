"""A digest of a parameter or of data that is the same in every process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import types
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from skorch.callbacks import Callback
from torch.utils.data import DataLoader, Dataset, IterableDataset

from skens._data._loaders import Collated, open_loader
from skens._training._objects import CODE, SCALARS, contents, is_plain, walk
from skens._utils._seeds import seeded

# Parameters and attributes that have no effect on training.
IGNORED = ("n_jobs", "verbose", "predict_dtype", "history", "history_", "_history")
_CHUNK_VALUES = 2**20
_DATASET_SAMPLES = 16


def fingerprint(value: object, *, fitted: bool = False) -> str:
    """The digest of `value`. The fitted attributes of estimators count only if `fitted`.

    A class or a named function counts without its code, which may be fixed before a resume.
    """
    digest, numbers = hashlib.sha256(), dict[int, int]()
    for item in walk(value, functools.partial(_children, fitted=fitted)):
        if isinstance(item, SCALARS):
            digest.update(f"{item.item() if isinstance(item, np.generic) else item!r};".encode())
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            digest.update(f"{item.dtype}{item.shape};".encode())
            rows = np.atleast_1d(item)
            size = max(1, _CHUNK_VALUES * len(rows) // max(1, rows.size))
            for start in range(0, len(rows), size):  # a memory map is never read whole
                chunk = np.ascontiguousarray(rows[start : start + size])
                digest.update(chunk.reshape(-1).view(np.uint8).data)
        elif not isinstance(item, dict | list | tuple):  # its number stands for it when it recurs
            digest.update(f"#{numbers.setdefault(id(item), len(numbers))};".encode())
    return digest.hexdigest()[:32]


def _children(value: object, *, fitted: bool) -> list:
    """The values that identify an object."""
    if isinstance(value, Mapping):
        return [len(value), *sorted(value.items(), key=lambda item: fingerprint(item[0]))]
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if isinstance(value, set | frozenset):
        return [sorted(map(fingerprint, value))]
    if isinstance(value, np.ndarray):
        return [value.shape, *value.flat] if value.dtype.hasobject else []
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value)
    if isinstance(value, FrozenEstimator):
        return [fingerprint(value.estimator, fitted=True)]
    if isinstance(value, sparse.sparray | sparse.spmatrix):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices.astype(int), rows.indptr.astype(int)]
    if isinstance(value, DataLoader):
        return list(open_loader(value))
    if isinstance(value, Dataset):
        return _dataset_parts(value)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, CODE) or hasattr(value, "__qualname__"):
        return [getattr(value, "__name__", None)]
    if hasattr(value, "to_numpy"):
        return [[list(axis) for axis in getattr(value, "axes", ())], value.to_numpy()]
    if is_plain(value):
        return [type(value), {k: v for k, v in vars(value).items() if _counts(value, k, fitted)}]
    return [type(value), contents(value)]


def _counts(owner: object, name: str, fitted: bool) -> bool:
    """Whether an attribute is part of its owner's digest."""
    if isinstance(owner, torch.nn.Module):  # the keys of hooks are running numbers
        return not (name.startswith("_") and "hook" in name)
    if isinstance(owner, BaseEstimator | Callback):
        is_parameter = not (name.startswith("_") or name.endswith("_"))
        return name not in IGNORED and (fitted or is_parameter)
    return True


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
    return [identity, [value for value in values if isinstance(value, SCALARS)]]


def _tensor_parts(tensor: torch.Tensor) -> list:
    if torch.nn.parameter.is_lazy(tensor):
        return []
    form = [str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad]
    if tensor.is_meta or not tensor.numel():
        return form
    flat = tensor.detach().to_dense().cpu().reshape(-1).contiguous()
    return [*form, fingerprint(flat.view(torch.uint8).numpy())]


def _dataset_parts(dataset: Dataset) -> list:
    """Its length and a few items; or the data that it holds, if items differ at each reading."""
    size = None if isinstance(dataset, IterableDataset) else len(dataset)  # type: ignore[arg-type]
    readings = []
    for _ in range(2):
        with seeded(0):
            readings.append(list(map(fingerprint, _some_items(dataset))))
    if readings[0] == readings[1]:
        return [size, readings[0]]
    dataset = dataset.loader.dataset if isinstance(dataset, Collated) else dataset
    kinds, held = (Dataset, list, tuple, str, os.PathLike), getattr(dataset, "__dict__", {})
    return [size, [x for x in held.values() if isinstance(x, kinds) or hasattr(x, "shape")]]


def _some_items(dataset: Dataset) -> Iterable[object]:
    if isinstance(dataset, IterableDataset):
        return itertools.islice(dataset, _DATASET_SAMPLES)
    rows = np.linspace(0, len(dataset) - 1, _DATASET_SAMPLES).astype(int)  # type: ignore[arg-type]
    return (dataset[row] for row in np.unique(rows).tolist())
