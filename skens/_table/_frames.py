"""The columns and rows of a table from pandas, polars, Arrow or NumPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw
import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def is_frame(X: Any) -> bool:
    """Whether X is a data frame of any library."""
    return hasattr(type(X), "columns")


def column_names(X: Any) -> list[Any] | None:
    """The names of a data frame's columns, or None for anything else."""
    if not is_frame(X):
        return None
    return list(X.columns) if hasattr(X, "iloc") else nw.from_native(X).columns


def check_eager(X: Any) -> None:
    """Refuse a data frame whose rows are yet to be computed."""
    foreign = is_frame(X) and not hasattr(X, "iloc")
    if foreign and isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise TypeError(f"X is a {type(X).__name__}, which holds no rows yet. Give X.collect().")


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """Some rows of a data frame, in its own library."""
    return X.iloc[rows] if hasattr(X, "iloc") else nw.from_native(X)[rows].to_native()


def columns(X: Any) -> Iterator[pd.Series]:
    """The columns of a data frame or a 2-D array, one at a time."""
    import pandas as pd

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
    import pandas as pd

    if values.dtype.kind in "OSUT":
        return pd.Series(values.astype(object), dtype=object)
    return pd.Series(values.astype(values.dtype.newbyteorder("="), copy=False))


def from_records(X: Any, names: Sequence[str] | None) -> Any:
    """A dict, a list of dicts or a frame's row as a data frame with the columns `names` first.

    Any other X is returned as it is.
    """
    is_list = isinstance(X, list) and len(X) > 0 and isinstance(X[0], Mapping)
    is_row = hasattr(X, "iloc") and X.ndim == 1 and X.index.dtype.kind not in "iu"
    if names is None or not (is_list or is_row or isinstance(X, Mapping)):
        return X
    import pandas as pd

    if is_row or (not is_list and not any(map(np.ndim, X.values()))):
        X = [dict(X)]
    frame = pd.DataFrame(X, dtype=object if isinstance(X, list) else None)
    same = set(frame.columns) == set(names)  # if not, the check of the names says what differs
    return frame[list(names)] if same and list(frame.columns) != list(names) else frame
