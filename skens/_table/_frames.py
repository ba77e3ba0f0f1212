"""Column and row access for tables from pandas, polars, Arrow or NumPy."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

# A data frame of any library, or a 2-D array. They have no common base class.
Table: TypeAlias = Any


def is_frame(X: object) -> bool:
    """Return whether X is a data frame of any library."""
    return hasattr(type(X), "columns")


def is_numeric_array(X: object) -> bool:
    """Return whether X is a dense array of numbers."""
    return isinstance(X, np.ndarray) and X.dtype.kind in "biuf"


def column_names(X: Table) -> list[Hashable] | None:
    """Return a data frame's column names, or None for anything else."""
    if not is_frame(X):
        return None
    return list(X.columns) if hasattr(X, "iloc") else nw.from_native(X).columns


def check_eager(X: Table) -> None:
    """Reject a lazy data frame."""
    foreign = is_frame(X) and not hasattr(X, "iloc")
    if foreign and isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise TypeError(f"X is a {type(X).__name__}, which holds no rows yet. Give X.collect().")


def take_rows(X: Table, rows: np.ndarray) -> Table:
    """Return the given rows of a data frame, Series or array, in the same type."""
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    return nw.from_native(X)[rows].to_native() if is_frame(X) else X[rows]


def columns(X: Table) -> Iterator[pd.Series]:
    """Yield each column of a data frame or 2-D array as a pandas Series."""
    if hasattr(X, "iloc"):
        yield from (column for _, column in X.items())
    elif is_frame(X):
        for column in nw.from_native(X).iter_columns():
            if column.dtype in (nw.Categorical, nw.Enum):
                yield pd.Series(column.cast(nw.String).to_numpy(), dtype="category")
            else:
                yield _series(column.to_numpy())
    else:
        yield from map(_series, X.T)


def _series(values: np.ndarray) -> pd.Series:
    if values.dtype.kind in "OSUT":
        return pd.Series(values.astype(object), dtype=object)
    return pd.Series(values.astype(values.dtype.newbyteorder("="), copy=False))


def from_records(X: Table, names: Sequence[str] | None) -> Table:
    """Convert a dict, a list of dicts or one row of a frame to a frame ordered like `names`.

    Any other X is returned unchanged.
    """
    is_list = isinstance(X, list) and len(X) > 0 and isinstance(X[0], Mapping)
    is_row = hasattr(X, "iloc") and X.ndim == 1 and X.index.dtype.kind not in "iu"
    if names is None or not (is_list or is_row or isinstance(X, Mapping)):
        return X
    if is_row or (not is_list and not any(map(np.ndim, X.values()))):
        X = [dict(X)]
    frame = pd.DataFrame(X, dtype=object if isinstance(X, list) else None)
    same = set(frame.columns) == set(names)  # otherwise `check_features` reports the difference
    return frame[list(names)] if same and list(frame.columns) != list(names) else frame
