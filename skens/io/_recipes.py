"""Recipes that split a value into parts and join them again, for Python, NumPy, SciPy and skorch.

A recipe uses only its library's public constructors, so it doesn't depend on the library's version.
Its key and the names of its parts belong to the file format: changing them needs a migration.
"""

from __future__ import annotations

import collections
import datetime as dt
import decimal
import enum
import fractions
import itertools
import pathlib
import re
import types
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import interpolate, sparse, stats
from skorch.history import History

Parts = dict[str, object]


class Unstorable(Exception):
    """A value that can't be saved. The message says what it is and what to do."""


class Memory(NamedTuple):
    """A part that is written as an array in the file, and read back as a tensor of bytes."""

    values: torch.Tensor  # contiguous
    owner: object = None  # parts with the same owner are written once


class Recipe(NamedTuple):
    """How to save a type: `split` returns named parts, and `join` takes them as keywords."""

    types: type | tuple[type, ...]
    split: Callable[[Any], Parts]
    join: Callable[..., object]
    subclasses: bool = False


def by_attributes(
    cls: type, names: str, join: Callable[..., object] | None = None, subclasses: bool = False
) -> Recipe:
    """Return a recipe that stores the attributes `names`, and passes them to `join` or `cls`."""
    return Recipe(
        cls,
        lambda value: {name: getattr(value, name) for name in names.split()},
        lambda **parts: (join or cls)(*(parts[name] for name in names.split())),
        subclasses,
    )


def _by_text(cls: type) -> Recipe:
    return Recipe(cls, lambda value: {"text": str(value)}, lambda text: cls(text))


def _split_array(array: np.ndarray) -> Parts:
    parts = {"dtype": array.dtype, "shape": array.shape}
    if array.dtype.hasobject:
        return {**parts, "items": array.reshape(-1).tolist()}
    order: Any = "C" if array.flags.c_contiguous or array.strides[0] != array.itemsize else "F"
    flat = np.asarray(array).ravel(order)
    flat = flat if flat.flags.writeable and flat.strides == (flat.itemsize,) else flat.copy()
    if flat.dtype.char in "efdbhilq?" and flat.dtype.isnative:
        values = torch.from_numpy(flat).reshape(array.shape[:: -1 if order == "F" else 1])
    else:
        values = torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8))
    return {**parts, "order": order, "memory": Memory(values)}


def _join_array(
    dtype: np.dtype, shape: tuple[int, ...], items: Any = None, order: Any = "C", memory: Any = None
) -> np.ndarray:
    if not np.dtype(dtype).hasobject:
        return np.ndarray(shape, np.dtype(dtype), memory.numpy(), order=order)
    array = np.empty(len(items), dtype)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def _split_scalar(value: np.generic) -> Parts:
    plain = value.dtype.char in "efdbhilqBHILQ?U"
    return {"dtype": value.dtype.str, "value": value.item() if plain else np.asarray(value)}


def _split_dtype(dtype: np.dtype) -> Parts:
    if dtype.kind == "T":
        return {"description": "T"}
    return {"description": dtype.descr if dtype.names else dtype.str}


def _split_sparse(matrix: sparse.sparray | sparse.spmatrix) -> Parts:
    kind = matrix.format + ("_array" if isinstance(matrix, sparse.sparray) else "_matrix")
    if matrix.format in ("csr", "csc"):
        arrays = (matrix.data, matrix.indices, matrix.indptr)
        return {"kind": kind, "shape": matrix.shape, "arrays": arrays}
    entries = matrix.tocoo()
    coords = (entries.row, entries.col) if entries.ndim == 2 else tuple(entries.coords)
    return {"kind": kind, "shape": matrix.shape, "arrays": (entries.data, coords)}


def _join_sparse(
    kind: str, shape: tuple[int, ...], arrays: tuple
) -> sparse.sparray | sparse.spmatrix:
    layout, container = kind.split("_")
    if layout not in ("csr", "csc"):
        entries = sparse.coo_array if container == "array" else sparse.coo_matrix
        return entries(arrays, shape=shape).asformat(layout)
    matrix = vars(sparse)[kind](arrays, shape=shape)
    matrix.check_format(full_check=True)
    return matrix


def _split_distribution(frozen: stats.distributions.rv_frozen) -> Parts:
    if type(vars(stats).get(frozen.dist.name)) is not type(frozen.dist):
        raise Unstorable("a distribution that scipy.stats does not name. Use one that it does")
    return {"name": frozen.dist.name, "args": frozen.args, "keywords": frozen.kwds}


def _join_distribution(name: str, args: tuple, keywords: dict) -> stats.distributions.rv_frozen:
    return member_of(stats, name, (stats.rv_continuous, stats.rv_discrete))(*args, **keywords)


def member_of(module: types.ModuleType, name: str, kind: type | tuple[type, ...]) -> Any:
    """Return a module's attribute `name`, after checking that it is an instance of `kind`."""
    if not isinstance(member := vars(module).get(name), kind):
        raise ValueError(f"{module.__name__} has no {name!r} of the kind needed")
    return member


def _join_bit_generator(state: dict) -> np.random.BitGenerator:
    cls = member_of(np.random, state["bit_generator"], type)
    if not issubclass(cls, np.random.BitGenerator):
        raise ValueError(f"{cls} is no bit generator")
    bits = cls()
    bits.state = state
    return bits


def _join_random_state(state: dict) -> np.random.RandomState:
    random = np.random.RandomState(_join_bit_generator(state))
    random.set_state(state)
    return random


def _join_enum(cls: type, value: object) -> enum.Enum:
    if not issubclass(cls, enum.Enum):
        raise ValueError(f"{cls} is no enumeration")
    return cls(value)


def _split_history(history: History) -> Parts:
    """Split a history. Its batch records, which may be millions, are stored as columns."""
    records = [record for epoch in history for record in epoch.get("batches", ())]
    layouts: dict[tuple, int] = {}
    layout_ids = [layouts.setdefault(tuple(record), len(layouts)) for record in records]
    rows: list[list[dict]] = [[] for _ in layouts]
    for layout, record in zip(layout_ids, records, strict=True):
        rows[layout].append(record)
    return {
        "epochs": [{k: len(v) if k == "batches" else v for k, v in e.items()} for e in history],
        "layouts": _pack_column(layout_ids),
        "tables": [
            {key: _pack_column([record[key] for record in group]) for key in keys}
            for keys, group in zip(layouts, rows, strict=True)
        ],
    }


def _pack_column(column: list) -> list | np.ndarray:
    kinds = set(map(type, column))
    if len(column) < 64 or kinds not in ({float}, {int}):
        return column
    values = np.array(column)
    if kinds == {int} and values.dtype.kind != "i":
        return column
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32 if kinds == {float} else np.int16)
    return narrow if np.array_equal(narrow, values) else values


def _join_history(
    epochs: list[dict], layouts: list[int] | np.ndarray, tables: list[dict]
) -> History:
    def unpack(column: list | np.ndarray) -> list:
        return column.tolist() if isinstance(column, np.ndarray) else column

    rows = [zip(*map(unpack, table.values()), strict=True) for table in tables]
    records = (dict(zip(tables[i], next(rows[i], ()), strict=True)) for i in unpack(layouts))
    for epoch in epochs:
        if "batches" in epoch:
            epoch["batches"] = list(itertools.islice(records, epoch["batches"]))
    return History(epochs)


_TIME = "hour minute second microsecond tzinfo"
RECIPES = {
    "bytes": Recipe(bytes, lambda b: {"hex": b.hex()}, lambda hex: bytes.fromhex(hex)),
    "bytearray": Recipe(bytearray, lambda b: {"data": bytes(b)}, lambda data: bytearray(data)),
    "complex": by_attributes(complex, "real imag"),
    "range": by_attributes(range, "start stop step"),
    "slice": by_attributes(slice, "start stop step"),
    "ellipsis": by_attributes(types.EllipsisType, ""),
    "decimal": _by_text(decimal.Decimal),
    "fraction": _by_text(fractions.Fraction),
    "path": Recipe(
        pathlib.PurePath,
        lambda path: {"text": path.as_posix()},
        lambda text: pathlib.Path(text),
        subclasses=True,
    ),
    "pattern": by_attributes(re.Pattern, "pattern flags", re.compile),
    "enum": Recipe(enum.Enum, lambda e: {"cls": type(e), "value": e.value}, _join_enum, True),
    "deque": Recipe(
        collections.deque,
        lambda queue: {"items": list(queue), "limit": queue.maxlen},
        lambda items, limit: collections.deque(items, limit),
    ),
    "namespace": Recipe(
        types.SimpleNamespace,
        lambda space: {"of": vars(space)},
        lambda of: types.SimpleNamespace(**of),
    ),
    "date": by_attributes(dt.date, "year month day"),
    "time": by_attributes(dt.time, _TIME),
    "datetime": by_attributes(dt.datetime, f"year month day {_TIME}"),
    "timedelta": by_attributes(dt.timedelta, "days seconds microseconds"),
    "timezone": Recipe(
        dt.timezone,
        lambda zone: {"offset": zone.utcoffset(None)},
        lambda offset: dt.timezone(offset),
    ),
    "zone": by_attributes(zoneinfo.ZoneInfo, "key"),
    "array": Recipe((np.ndarray, np.memmap), _split_array, _join_array),
    "matrix": Recipe(np.matrix, lambda m: {"values": m.A}, lambda values: values.view(np.matrix)),
    "masked array": by_attributes(np.ma.MaskedArray, "data mask"),
    "scalar": Recipe(
        np.generic, _split_scalar, lambda dtype, value: np.asarray(value, dtype)[()], True
    ),
    "dtype": Recipe(
        np.dtype, _split_dtype, lambda description: np.lib.format.descr_to_dtype(description), True
    ),
    "random state": Recipe(
        np.random.RandomState, lambda r: {"state": r.get_state(legacy=False)}, _join_random_state
    ),
    "bit generator": by_attributes(np.random.BitGenerator, "state", _join_bit_generator, True),
    "generator": by_attributes(np.random.Generator, "bit_generator"),
    "sparse": Recipe((sparse.spmatrix, sparse.sparray), _split_sparse, _join_sparse, True),
    "distribution": Recipe(
        stats.distributions.rv_frozen, _split_distribution, _join_distribution, True
    ),
    "spline": by_attributes(interpolate.BSpline, "t c k extrapolate"),
    "history": Recipe(History, _split_history, _join_history),
}
