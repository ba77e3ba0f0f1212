"""Recipes for pandas objects. They store none of pandas' internals."""

from __future__ import annotations

from collections.abc import Hashable
from datetime import tzinfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from skens.io._recipes import Parts, Recipe, Unstorable, by_attributes


def _values(column: pd.Series | pd.Index) -> np.ndarray | ExtensionArray:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _split_frame(frame: pd.DataFrame) -> Parts:
    types = set(frame.dtypes)
    if len(types) == 1 and isinstance(types.pop(), np.dtype):
        values = frame.to_numpy()
    else:
        values = [_values(column) for _, column in frame.items()]
    return {"values": values, "index": frame.index, "columns": frame.columns, "attrs": frame.attrs}


def _join_frame(
    values: np.ndarray | list, index: pd.Index, columns: pd.Index, attrs: dict
) -> pd.DataFrame:
    if isinstance(values, np.ndarray):
        frame = pd.DataFrame(values, dtype=values.dtype, copy=False)
    else:
        series = {i: pd.Series(each, dtype=each.dtype) for i, each in enumerate(values)}
        frame = pd.DataFrame(series, index=range(len(index)))
    frame.index, frame.columns, frame.attrs = index, columns, attrs
    return frame


def _split_index(index: pd.Index) -> Parts:
    step = index.freqstr if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    return {"values": _values(index), "name": index.name, "step": step}


def _join_index(values: np.ndarray | ExtensionArray, name: Hashable, step: str | None) -> pd.Index:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return index if step is None else type(index)(index, freq=step)


def _split_dtype(dtype: ExtensionDtype) -> Parts:
    try:
        known = type(pd.api.types.pandas_dtype(str(dtype))) is type(dtype)
    except (TypeError, NotImplementedError):
        known = False
    if not known:
        raise Unstorable(f"of the pandas type {dtype}. Convert it to a NumPy type")
    return {"name": str(dtype)}


def _join_timestamp(moment: np.datetime64, zone: tzinfo | None) -> pd.Timestamp:
    stamp = pd.Timestamp(moment)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(zone)


RECIPES = {
    "frame": Recipe(pd.DataFrame, _split_frame, _join_frame),
    "series": Recipe(
        pd.Series,
        lambda series: {"values": _values(series), "index": series.index, "name": series.name},
        lambda values, index, name: pd.Series(values, index, values.dtype, name),
    ),
    "range index": Recipe(
        pd.RangeIndex,
        lambda index: {"span": range(index.start, index.stop, index.step), "name": index.name},
        lambda span, name: pd.RangeIndex.from_range(span, name),
    ),
    "multi-index": Recipe(
        pd.MultiIndex,
        lambda index: {part: list(getattr(index, part)) for part in ("levels", "codes", "names")},
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "index": Recipe(pd.Index, _split_index, _join_index, subclasses=True),
    "categorical": by_attributes(
        pd.Categorical, "codes categories ordered", pd.Categorical.from_codes
    ),
    "categories": by_attributes(pd.CategoricalDtype, "categories ordered"),
    "pandas array": Recipe(
        ExtensionArray,
        lambda array: {"items": list(array), "dtype": array.dtype},
        lambda items, dtype: pd.array(items, dtype),
        subclasses=True,
    ),
    "pandas dtype": Recipe(
        ExtensionDtype, _split_dtype, lambda name: pd.api.types.pandas_dtype(name), subclasses=True
    ),
    "NA": by_attributes(type(pd.NA), "", lambda: pd.NA),
    "NaT": by_attributes(type(pd.NaT), "", lambda: pd.NaT),
    "timestamp": by_attributes(pd.Timestamp, "asm8 tz", _join_timestamp),
    "duration": by_attributes(pd.Timedelta, "asm8"),
    "period": by_attributes(
        pd.Period, "ordinal freqstr", lambda ordinal, step: pd.Period(ordinal=ordinal, freq=step)
    ),
    "interval": by_attributes(pd.Interval, "left right closed"),
}
