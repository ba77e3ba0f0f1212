"""Check `y` and `sample_weight`, and pair them with the rows of the table."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from skens._utils._checks import check_row_weights, preview
from skens._utils._typing import Array, ArrayLike
from skens._utils._warnings import warn
from skens.combine import _labels
from skens.combine._table import Blocks, Reader
from skens.costs._names import is_missing
from skens.transport._arrays import as_float, to_numpy
from skens.transport._inputs import as_numbers

T = TypeVar("T")

FOLDS = 5


class Targets(NamedTuple):
    """A validated `y` with its sample weights."""

    values: np.ndarray  # a label for each row, or an indicator matrix
    weights: np.ndarray
    names: list[Hashable] | None = None  # of an indicator's columns

    @property
    def is_indicator(self) -> bool:
        """Whether a row may have several labels."""
        return self.values.ndim == 2

    def labels(self) -> list[Hashable]:
        """The distinct labels, or the names of the indicator columns."""
        return list(self.names or ()) if self.is_indicator else list(np.unique(self.values))

    def encode(self, targets: np.ndarray) -> Targets:
        """The same rows, with each label replaced by its position among `targets`."""
        if self.is_indicator:
            return self._replace(values=self.values.astype(np.float64))
        seen, codes = np.unique(self.values, return_inverse=True)
        return self._replace(values=_labels.positions(seen, targets)[codes])

    def folds(self) -> list[np.ndarray]:
        """The row indices of up to five stratified folds."""
        return stratified_folds(self.values, FOLDS, np.arange(len(self.values)))

    def take(self, rows: np.ndarray) -> Targets:
        """The targets of the given rows."""
        return self._replace(values=self.values[rows], weights=self.weights[rows])


class LabelledRows(NamedTuple):
    """A whole table with its encoded targets, as NumPy arrays of float64."""

    members: Blocks
    weights: np.ndarray  # the members' weights, of shape (n_samples, n_members)
    y_true: Targets
    reader: Reader

    @classmethod
    def read(cls, reader: Reader, values: Array, y_true: Targets) -> LabelledRows:
        """Read all chunks of `values`."""
        chunks = list(reader._replace(device=None).chunks(to_numpy(as_float(values))))
        members = [
            np.concatenate([chunk.members[index] for chunk in chunks], dtype=np.float64)
            for index in range(len(reader.columns))
        ]
        weights = [np.broadcast_to(c.weights, (len(c.members[0]), len(members))) for c in chunks]
        blocks = np.stack(members) if reader.uniform else members
        return cls(blocks, np.concatenate(weights, dtype=np.float64), y_true, reader)

    def take(self, rows: np.ndarray) -> LabelledRows:
        """The given rows."""
        stacked = isinstance(self.members, np.ndarray)
        members = self.members[:, rows] if stacked else [block[rows] for block in self.members]
        return LabelledRows(members, self.weights[rows], self.y_true.take(rows), self.reader)


def stratified_folds(y: np.ndarray, count: int, order: np.ndarray) -> list[np.ndarray]:
    """Deal the rows in `order` to the folds, by class, even if it has fewer rows than folds."""
    if y.ndim == 1:
        order = order[np.argsort(y[order], kind="stable")]
    return [order[fold::count] for fold in range(min(count, len(order)))]


def read_targets(
    y: Any, sample_weight: ArrayLike | None, n_rows: int | None, estimator: BaseEstimator | str
) -> Targets | None:
    """Validate `y` and `sample_weight` for a table of `n_rows`. Without `y`, return None."""
    if y is None:
        if sample_weight is not None:
            raise ValueError("sample_weight is given, but y is not. Give both, or neither.")
        return None
    names = list(y.columns) if hasattr(y, "columns") else None
    y = to_numpy(y) if isinstance(y, torch.Tensor) else y.toarray() if sparse.issparse(y) else y
    _check_labels(y)
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=estimator)
    if y.ndim == 2 and y.shape[1] > 1:
        if not (valid := np.isin(y, (0, 1))).all():
            raise ValueError(
                f"y has {y.shape[1]} columns, and holds {y[~valid].tolist()[0]!r}. Give one label "
                "per row, or a column of 0 and 1 for each label."
            )
    else:
        y = column_or_1d(y, warn=True)
        # Tiled, or it warns when there are more classes than half the rows, as with words.
        check_classification_targets(np.tile(y, 2))
    if n_rows is not None and len(y) != n_rows:
        raise ValueError(
            f"X has {n_rows} rows, but y has {len(y)}. Give a label per row. A 3-D X has the axes "
            "(samples, members, labels)."
        )
    unnamed = y.ndim == 1 or names == list(range(y.shape[1]))
    weights = np.ones(len(y))
    if sample_weight is not None:
        given = to_numpy(as_numbers("sample_weight", sample_weight))
        weights = check_row_weights("sample_weight", given, len(y))
    return Targets(y, weights, None if unnamed else names)


def _check_labels(y: object) -> None:
    """Refuse missing, mixed or nested labels, which NumPy would turn into text or fail on."""
    if getattr(getattr(y, "dtype", None), "kind", "O") != "O" and getattr(y, "shape", ()):
        return
    labels = np.asarray(y, dtype=object)
    if not labels.ndim:
        raise ValueError(f"y={y!r:.60} is not valid. Give a list with a label for each row.")
    if labels.ndim > 1 or any(isinstance(label, np.ndarray) for label in labels):
        return
    if any(isinstance(label, list | tuple | set) for label in labels):
        raise ValueError("y holds a list of labels for each row. Encode it by MultiLabelBinarizer.")
    if absent := [row for row, label in enumerate(labels) if is_missing(label)]:
        raise ValueError(f"Input y contains NaN or None in row {absent[0]}. Drop such rows.")
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError("y mixes text and numbers. Give one kind of label.")


def in_order_of(X: object, other: T, name: str = "y") -> T:
    """A pandas object with its rows in the order of X's, where both have ids as their index.

    The default index 0, 1, 2, ... may be ids or mere positions, so then there is only a warning.
    """
    rows, own = (getattr(each, "index", None) for each in (X, other))
    if not (isinstance(rows, pd.Index) and isinstance(own, pd.Index)) or rows.equals(own):
        return other
    same = len(rows) == len(own) and rows.is_unique and rows.isin(own).all()
    if any(each.equals(pd.RangeIndex(len(each))) for each in (rows, own)):
        if same:
            warn(
                f"{name} has the index of X in another order, but rows are matched by position. "
                f"Give {name}.loc[X.index]; or {name}.to_numpy(), if the positions are right."
            )
    elif same:
        return other.loc[rows]  # type: ignore[attr-defined]
    elif len(rows) != len(own):
        raise ValueError(
            f"{name} has {len(own)} rows with the ids {preview(own)}, and the table {len(rows)} "
            f"rows with the ids {preview(rows)}. Give all files the same ids, of one type."
        )
    elif rows.isin(own).any():
        raise ValueError(
            f"{name} shares only a part of its index with the other rows, or repeats some. Give "
            f"both the same ids; or {name}.to_numpy(), if the positions are right."
        )
    else:
        warn(
            f"{name} has the ids {preview(own)}, and the table {preview(rows)}, so rows are "
            f"matched by position. Give both the same ids, of one type; or {name}.to_numpy()."
        )
    return other
