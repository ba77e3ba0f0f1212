"""Labels for the rows and columns of a matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from skens._utils._checks import ID_NAME, is_number, preview, suggestion
from skens.transport._arrays import to_numpy
from skens.transport._inputs import as_numbers, check_room


def is_frame(value: Any) -> bool:
    """Whether `value` is a table with labelled rows and columns."""
    return all(hasattr(value, name) for name in ("index", "columns", "to_numpy"))


def is_group(value: Any) -> bool:
    """Whether `value` holds several labels, as opposed to being one."""
    return np.iterable(value) and not isinstance(value, str | bytes)


def is_missing(value: Any) -> bool:
    """Whether `value` is None, or a NaN of NumPy or pandas."""
    return value is None or not isinstance(same := value == value, bool | np.bool_) or not same


def several(name: str, value: Any) -> list[Any]:
    """One label or many as a list, without missing values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    given = _hashable(name, list(value) if is_group(value) else [value])
    return [each for each in given if not is_missing(each)]


def _hashable(name: str, labels: list[Any]) -> list[Any]:
    if odd := [label for label in labels if not isinstance(label, Hashable)]:
        raise TypeError(f"{name} holds {odd[0]!r:.60} in place of a label. Give text or numbers.")
    return labels


def in_sorted_order(labels: Iterable[Any]) -> list[Any]:
    """Labels in their order, with numbers before text."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def not_numeric(frame: Any) -> list[Any]:
    """The names of a DataFrame's columns that hold something else than numbers."""
    odd = []
    for at, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            try:
                as_numbers("", frame.iloc[:, at].dropna())
            except ValueError:
                odd.append(frame.columns[at])
    return odd


def check_frame(name: str, frame: Any) -> None:
    """Refuse a DataFrame that has its rows' labels or ids in a column."""
    odd = not_numeric(frame)
    for at, column in enumerate(frame.columns):
        if (
            isinstance(column, str)
            and ID_NAME.fullmatch(column)
            and column not in [*odd, *frame.index]
        ):
            values = frame.iloc[:, at]
            if len(values) > 2 and values.is_unique and (values.astype(float) % 1 == 0).all():
                odd.append(column)
    if odd:
        raise ValueError(
            f"The columns {preview(odd)} of {name} hold labels or ids, and not values. Drop such a "
            "column or make it the index, as pd.read_csv(..., index_col=0) does."
        )


def check_ordered(name: str, labels: Any) -> None:
    """Refuse a set where the order of the labels counts."""
    if isinstance(labels, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order. Give a list.")


def as_labels(name: str, labels: Any, count: int | None = None) -> np.ndarray:
    """Distinct labels, as an array that keeps their types."""
    given = labels.tolist() if hasattr(labels, "tolist") else labels
    if not (given := _hashable(name, list(given)) if is_group(given) else []):
        raise TypeError(f"{name}={labels!r:.60} is not valid. Give a list of labels.")
    if count is not None:
        check_ordered(name, labels)
    given = [label.item() if isinstance(label, np.generic) else label for label in given]
    if count is not None and len(given) != count:
        raise ValueError(f"{name} has {len(given)} labels, but {count} are needed. Give one each.")
    if any(map(is_missing, given)):
        raise ValueError(f"{name} holds a missing value. Give each a label.")
    if len(set(given)) < len(given):
        twice = [label for label, times in Counter(given).items() if times > 1]
        raise ValueError(f"The labels {preview(twice)} stand twice in {name}. Give each once.")
    if len(set(map(type, given))) == 1 and isinstance(given[0], str | int | float):
        return np.array(given)
    return np.fromiter(given, dtype=object, count=len(given))


def in_natural_order(labels: Iterable[Any]) -> list[Any]:
    """Labels once each, as they first come; but integers sorted, since they are positions."""
    labels = list(dict.fromkeys(labels))
    return sorted(labels) if all(is_number(x, integer=True) for x in labels) else labels


def locate(wanted: Iterable[Any], labels: Iterable[Any], name: str, where: str) -> np.ndarray:
    """The position of each wanted label."""
    wanted, index = list(wanted), {label: at for at, label in enumerate(labels)}
    if unknown := list(dict.fromkeys(label for label in wanted if label not in index)):
        raise ValueError(
            f"{name} holds {preview(unknown)}, which are not among {where}, {preview(index)}. "
            f"Spell them alike in both.{suggestion(unknown[0], list(index))}"
        )
    return np.array([index[label] for label in wanted], dtype=np.intp)


def labelled_rows(name: str, table: Any, labels: Any, labels_name: str) -> tuple[np.ndarray, Any]:
    """A finite matrix and its rows' labels, if any, from an array, DataFrame or dict of rows."""
    own = None
    if is_frame(table):
        check_frame(name, table)
        own = table.index
    elif hasattr(table, "items") and not sparse.issparse(table):
        own, table = list(dict(table)), [as_dense(name, row) for _, row in table.items()]
    values = as_dense(name, table)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} has shape {values.shape}. Give a matrix with a row per label.")
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise ValueError(f"Row {np.argmin(finite)} of {name} holds NaN or infinity. Fill it in.")
    return values, pick_labels(own, labels, labels_name, len(values))


def pick_labels(own: Any, given: Any, name: str, count: int) -> Any:
    """An axis's labels: the table's own or the given ones, and None if it only has positions."""
    if own is not None and list(own) == list(range(count)):
        own = None
    if own is not None and given is not None and list(own) != list(as_labels(name, given)):
        raise ValueError(
            f"{name}={preview(given)}, but the table has the labels {preview(own)}. Leave {name} "
            "out, and select or rename in the table."
        )
    labels = given if own is None else own
    return None if labels is None else as_labels(name, labels, count)


def as_dense(name: str, values: Any) -> np.ndarray:
    """Numbers in any form as an array of floats."""
    if sparse.issparse(values):
        if len(values.shape) == 2:
            check_room(values.shape, 8, name)
        values = values.toarray()
    return to_numpy(as_numbers(name, values))
