"""Labels for the rows and columns of a matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from scipy import sparse

from skens._checks import is_number, preview, suggestion
from skens.transport._arrays import as_float, to_numpy


def is_frame(value: Any) -> bool:
    """Whether `value` is a table with labelled rows and columns."""
    return all(hasattr(value, name) for name in ("index", "columns", "to_numpy"))


def is_group(value: Any) -> bool:
    """Whether `value` holds several labels, as opposed to being one."""
    return np.iterable(value) and not isinstance(value, str | bytes)


def is_missing(value: Any) -> bool:
    """Whether `value` is None, or a NaN of NumPy or pandas."""
    return value is None or not isinstance(same := value == value, bool | np.bool_) or not same


def several(value: Any) -> list[Any]:
    """One label or many as a list, without missing values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [each for each in (value if is_group(value) else [value]) if not is_missing(each)]


def as_labels(name: str, labels: Any, count: int | None = None) -> np.ndarray:
    """Distinct labels, as an array that keeps their types."""
    if not is_group(labels):
        raise TypeError(f"{name}={labels!r:.60} is not valid. Give a list of labels.")
    given = labels.tolist() if hasattr(labels, "tolist") else list(labels)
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
        own, table = table.index, table.to_numpy()
    elif hasattr(table, "items") and not sparse.issparse(table):
        own, table = list(dict(table)), [_as_array(row) for _, row in table.items()]
    try:
        values = _as_array(table)
        values = values.astype(np.float32 if values.dtype == np.float32 else np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a matrix of numbers, but: {error}. If a column holds the labels, make "
            "it the index."
        ) from error
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} has shape {values.shape}. Give a matrix with a row per label.")
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise ValueError(f"Row {np.argmin(finite)} of {name} holds NaN or infinity. Fill it in.")
    return values, pick_labels(own, labels, labels_name, len(values))


def pick_labels(own: Any, given: Any, name: str, count: int) -> Any:
    """An axis's labels: the table's own or the given ones, and None if it only has positions."""
    if own is not None and list(own) == list(range(count)):
        own = None
    if own is not None and given is not None and list(own) != list(given):
        raise ValueError(
            f"{name}={preview(given)}, but the table has the labels {preview(own)}. Leave {name} "
            "out, and select or rename in the table."
        )
    labels = given if own is None else own
    return None if labels is None else as_labels(name, labels, count)


def _as_array(values: Any) -> np.ndarray:
    if sparse.issparse(values):
        return values.toarray()
    return to_numpy(as_float(values) if torch.is_tensor(values) else values)
