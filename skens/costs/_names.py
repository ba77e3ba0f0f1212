"""Validate and look up the labels of a matrix's rows and columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
from scipy import sparse

from skens._utils._checks import ID_NAME, is_number, preview, suggestion
from skens._utils._checks import is_pandas_frame as is_frame
from skens._utils._typing import ArrayLike, Labels, MatrixLike
from skens.transport._arrays import to_numpy
from skens.transport._inputs import as_numbers, check_room


def is_group(value: object) -> TypeGuard[Iterable[Any]]:
    """Return whether `value` is a collection of labels rather than a single label."""
    return np.iterable(value) and not isinstance(value, str | bytes)


def is_missing(value: object) -> bool:
    """Return whether `value` is None or a missing value of NumPy or pandas."""
    return value is None or not isinstance(same := value == value, bool | np.bool_) or not same


def as_label_list(name: str, value: object) -> list[Hashable]:
    """Return one label or a collection of labels as a list, without missing values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    given = _check_hashable(name, list(value) if is_group(value) else [value])
    return [each for each in given if not is_missing(each)]


def _check_hashable(name: str, labels: list[Hashable]) -> list[Hashable]:
    if bad := [label for label in labels if not isinstance(label, Hashable)]:
        raise TypeError(f"{name} holds {bad[0]!r:.60} in place of a label. Give text or numbers.")
    return labels


def in_sorted_order(labels: Iterable[Hashable]) -> list[Hashable]:
    """Sort labels, with numbers before strings."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def not_numeric(frame: pd.DataFrame) -> list[Hashable]:
    """Return the names of a DataFrame's columns that can't be converted to numbers."""
    invalid = []
    for i, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            try:
                as_numbers("", frame.iloc[:, i].dropna())
            except ValueError:
                invalid.append(frame.columns[i])
    return invalid


def file_hint(frame: pd.DataFrame) -> str:
    """A sentence on the option of `read_csv` that a frame seems to have lacked, or nothing."""
    names = [*map(str, frame.columns), *map(str, filter(None, frame.index.names))]
    cells = [str(cell).strip() for cell in frame.iloc[:20].to_numpy(object).ravel()[:2000]]
    for sep in ("\t", ";", "|", ","):
        if frame.shape[1] <= 1 and any(sep in name for name in names):
            return (
                f" The header is one field, so the file seems to need read_csv(..., sep={sep!r})."
            )
    unnamed = sum("Unnamed: " in name for name in names)
    if unnamed >= max(2, len(not_numeric(frame)) - 1) or (
        frame.shape[1] == 1 < frame.index.nlevels
    ):
        return " If a title stands above the header, skip it with read_csv(..., skiprows=1)."
    if any(re.fullmatch(r"-?\d*,\d+(e-?\d+)?", cell, re.IGNORECASE) for cell in cells):
        return " The numbers have decimal commas; read them with read_csv(..., decimal=',')."
    if any(re.fullmatch(r"[\d.,]+ ?%", cell) for cell in cells):
        return " The numbers are percentages; strip the signs, and divide them by 100."
    return ""


def check_no_empty_column(name: str, frame: pd.DataFrame) -> None:
    """Reject the column that a separator at the end of each line leaves."""
    for place, column in enumerate(frame.columns):
        if "Unnamed: " in str(column) and frame.iloc[:, place].isna().all():
            raise ValueError(
                f"The column {column!r} of {name} is empty, as a separator at the end of each line "
                "leaves it. Drop it, with frame.dropna(axis=1, how='all')."
            )


def check_frame(name: str, frame: pd.DataFrame) -> None:
    """Reject a DataFrame that has row labels or ids in a column instead of its index."""
    if not frame.shape[1]:
        raise ValueError(f"{name} has no columns. Give it one for each target.{file_hint(frame)}")
    if any(map(is_missing, frame.index)):
        raise ValueError(
            f"There is a missing label in the index of {name}. Give each row a label, and drop "
            f"empty rows.{file_hint(frame)}"
        )
    check_no_empty_column(name, frame)
    # read_csv turns the second of two equal names into "name.1".
    names = set(map(str, frame.columns))
    repeated = [
        n for n in names if f"{n}.1" in names - set(map(str, frame.index)) and not n.isdigit()
    ]
    if repeated:
        raise ValueError(f"The columns {preview(repeated)} stand twice in {name}. Give each once.")
    invalid = not_numeric(frame)
    for i, column in enumerate(frame.columns):
        if (
            isinstance(column, str)
            and ID_NAME.fullmatch(column)
            and column not in [*invalid, *frame.index]
        ):
            values = frame.iloc[:, i]
            if len(values) > 2 and values.is_unique and (values.astype(float) % 1 == 0).all():
                invalid.append(column)
    if invalid:
        raise ValueError(
            f"The columns {preview(invalid)} of {name} hold labels or ids, and not values. Drop "
            "such a column or make it the index, as pd.read_csv(..., index_col=0) does."
            + file_hint(frame)
        )


def check_ordered(name: str, labels: object) -> None:
    """Reject a set where the order of the labels matters."""
    if isinstance(labels, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order. Give a list.")


def as_labels(name: str, labels: Labels, count: int | None = None) -> np.ndarray:
    """Validate distinct labels, and return them as an array that preserves their types."""
    given = labels.tolist() if hasattr(labels, "tolist") else labels
    if not (given := _check_hashable(name, list(given)) if is_group(given) else []):
        raise TypeError(f"{name}={labels!r:.60} is not valid. Give a list of labels.")
    if count is not None:
        check_ordered(name, labels)
    given = [label.item() if isinstance(label, np.generic) else label for label in given]
    if count is not None and len(given) != count:
        raise ValueError(f"{name} has {len(given)} labels, but {count} are needed. Give one each.")
    if any(map(is_missing, given)):
        raise ValueError(f"{name} holds a missing value. Give each a label.")
    if len(set(given)) < len(given):
        duplicates = [label for label, times in Counter(given).items() if times > 1]
        raise ValueError(f"The labels {preview(duplicates)} stand twice in {name}. Give each once.")
    if len(set(map(type, given))) == 1 and isinstance(given[0], str | int | float):
        return np.array(given)
    return np.fromiter(given, dtype=object, count=len(given))


def in_natural_order(labels: Iterable[Hashable]) -> list[Hashable]:
    """Deduplicate labels in order of appearance. Integers are sorted, since they are positions."""
    labels = list(dict.fromkeys(labels))
    return in_sorted_order(labels) if all(is_number(x, integer=True) for x in labels) else labels


def locate(
    wanted: Iterable[Hashable], labels: Iterable[Hashable], name: str, where: str
) -> np.ndarray:
    """Return the position of each of `wanted` in `labels`. `name` and `where` are for errors."""
    wanted, index = list(wanted), {label: i for i, label in enumerate(labels)}
    if unknown := list(dict.fromkeys(label for label in wanted if label not in index)):
        raise ValueError(
            f"{name} holds {preview(unknown)}, which are not among {where}, {preview(index)}. "
            f"Spell them alike in both.{suggestion(unknown[0], list(index))}"
        )
    return np.array([index[label] for label in wanted], dtype=np.intp)


def labelled_rows(
    name: str, table: MatrixLike | Mapping[Any, ArrayLike], labels: Labels | None, labels_name: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a finite matrix and its row labels, from an array, DataFrame or dict of rows."""
    index = None
    if is_frame(table):
        check_frame(name, table)
        index = table.index
    elif hasattr(table, "items") and not sparse.issparse(table):
        index, table = list(dict(table.items())), [as_dense(name, row) for _, row in table.items()]
    values = as_dense(name, table)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} has shape {values.shape}. Give a matrix with a row per label.")
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise ValueError(f"Row {np.argmin(finite)} of {name} holds NaN or infinity. Fill it in.")
    return values, pick_labels(index, labels, labels_name, len(values))


def pick_labels(
    index: Labels | None, given: Labels | None, name: str, count: int
) -> np.ndarray | None:
    """Return an axis's labels, from the table or from `given`. None if it has only positions."""
    if index is not None and list(index) == list(range(count)):
        index = None
    if index is not None and given is not None and list(index) != list(as_labels(name, given)):
        raise ValueError(
            f"{name}={preview(given)}, but the table has the labels {preview(index)}. "
            f"Leave {name} out, and select or rename in the table."
        )
    labels = given if index is None else index
    return None if labels is None else as_labels(name, labels, count)


def as_dense(name: str, values: MatrixLike) -> np.ndarray:
    """Convert dense or sparse numbers to a float array."""
    if isinstance(values, sparse.sparray | sparse.spmatrix):
        if len(values.shape) == 2:
            check_room(values.shape, 8, name)
        values = values.toarray()
    return to_numpy(as_numbers(name, values))
