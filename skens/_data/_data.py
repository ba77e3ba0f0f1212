"""Validated training data: inputs, encoded targets, sample weights and groups."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, column_or_1d
from torch.utils.data import DataLoader, IterableDataset

from skens._data._columns import warn_of_id_or_target_columns, warn_of_similar_labels
from skens._data._inputs import Inputs, unwrap
from skens._data._loaders import open_loader, stream_error, stream_targets
from skens._data._targets import (
    check_same_rows,
    check_same_targets,
    dataset_targets,
    no_targets_error,
)
from skens._table._encoder import TableEncoder
from skens._table._frames import is_frame, take_rows
from skens._utils._checks import check_row_weights, first_line, preview
from skens._utils._seeds import seeded
from skens._utils._typing import ArrayLike, InputLike

Task = Literal["multiclass", "multilabel", "regression"]
_FEW_INPUTS = 5  # an X this short may be skorch's list of several inputs, which we reject


@dataclass(frozen=True)
class Data:
    """The validated arguments of `fit`."""

    inputs: Inputs
    task: Task
    labels: np.ndarray  # y as given
    y: np.ndarray  # class indices (n_samples,), or floats (n_samples, n_outputs)
    classes: np.ndarray | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    sample_weights: np.ndarray | None = None  # `weights` as given, without the class weights

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def n_outputs(self) -> int:
        """The number of classes, labels or targets."""
        return self.y.shape[1] if self.classes is None else len(self.classes)

    def nonzero_rows(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return those of `rows`, by default of all rows, whose sample weight is above zero."""
        rows = np.arange(len(self)) if rows is None else rows
        return rows if self.weights is None else rows[self.weights[rows] > 0]

    def spaced_rows(self, count: int) -> np.ndarray:
        """Return up to `count` evenly spaced rows of non-zero weight."""
        rows = self.nonzero_rows()
        return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]

    def digests(self) -> tuple[int, int]:
        """Return checksums of y, and of a few rows of X if it is an array or a table."""
        X, x_digest = self.inputs.source, 0
        if isinstance(X, np.ndarray) or is_frame(X):
            rows = np.asarray(take_rows(X, np.linspace(0, len(X) - 1, 16).astype(int)))
            x_digest = zlib.crc32(
                str(rows.tolist()).encode() if rows.dtype.hasobject else rows.tobytes()
            )
        return zlib.crc32(np.ascontiguousarray(self.y).data), x_digest

    def table_encoder(self) -> TableEncoder:
        """Return the column encoder, which is fitted once, on the rows of non-zero weight."""
        if self.inputs.encoder is None:
            rows = self.nonzero_rows()
            X = self.inputs.subset(rows if len(rows) < len(self) else None)
            self.inputs.encoder = TableEncoder().fit(X)
        return self.inputs.encoder

    def with_classes(self, classes: ArrayLike | None) -> Data:
        """Return the same data with `y` encoded as indices into `classes`, if that is given."""
        if classes is None or self.classes is None:
            return self
        classes = np.unique(np.asarray(classes))
        if len(unknown := self.classes[~np.isin(self.classes, classes)]):
            raise ValueError(
                f"y holds the labels {preview(unknown)}, which are not among the classes "
                f"{preview(classes)}. List all labels in classes= when training begins."
            )
        return replace(self, classes=classes, y=np.searchsorted(classes, self.classes)[self.y])

    def weighted_by_class(self, class_weight: str | dict | list[dict] | None) -> Data:
        """Return the same data with the sample weights multiplied by the class weights."""
        if class_weight is None:
            return self
        if self.inputs.is_stream:
            raise stream_error("class_weight", "Set the net's criterion__weight instead")
        balanced = isinstance(class_weight, str) and class_weight == "balanced"
        if self.task == "multilabel" and (balanced or isinstance(class_weight, list)):
            factors = compute_sample_weight(class_weight, self.labels)
        elif self.task == "multiclass" and balanced:
            totals = np.bincount(self.y, self.weights)
            factors = (totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf))[self.y]
        elif self.task == "multiclass" and isinstance(class_weight, dict):
            known = dict.fromkeys(np.asarray(self.classes).tolist())
            if unknown := [label for label in class_weight if label not in known]:
                raise ValueError(
                    f"class_weight has the keys {preview(unknown)}, but the labels are "
                    f"{preview(known)}. Use those."
                )
            factors = np.array([class_weight.get(label, 1.0) for label in known])[self.y]
        else:
            raise ValueError(
                f"class_weight={class_weight!r} is not valid. Set it to 'balanced' or a dict from "
                "label to weight; for multi-label y, to 'balanced' or a list of such dicts."
            )
        weights = check_row_weights("class_weight", factors, len(self))
        if self.weights is not None:
            weights = check_row_weights("class_weight", self.weights * weights, len(self))
        return replace(self, weights=weights)


def read_data(
    X: InputLike,
    y: Any,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    *,
    classify: bool,
    classes: ArrayLike | None = None,
    whom: str,
    loader: dict[str, Any] | None = None,
) -> Data:
    """Validate the arguments of `fit`.

    `classes` lists all labels, in case `y` lacks some. `whom` is the estimator's name in errors.
    `loader` has the options of a DataLoader that a dataset is to be read with.
    """
    X, loader = open_loader(X) if isinstance(X, DataLoader) else (X, loader)
    if isinstance(X, IterableDataset):
        for name, value in {"y": y, "sample_weight": sample_weight, "groups": groups}.items():
            if value is not None:
                raise stream_error(name, f"Leave {name} out" + ", and yield pairs" * (name == "y"))
        with seeded(0):
            y = stream_targets(X)
        if y is None:
            raise ValueError(f"{whom} needs targets, but X yields none. Yield (x, y) pairs.")
        inputs = Inputs(X, whom, loader, len(y))
    else:
        inputs = Inputs(X, whom, loader)
        warn_of_id_or_target_columns(X, y)
        if y is None:
            y = dataset_targets(inputs) if inputs.is_dataset else unwrap(X)[1]
        elif loader is not None and inputs.is_dataset:
            check_same_targets(inputs, y)
        if classify and inputs.training_source is not inputs.source:
            check_same_rows(inputs)
    if y is None:
        raise no_targets_error(whom)
    masked = isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y)
    if masked or getattr(getattr(y, "dtype", None), "kind", None) in ("m", "M"):
        raise ValueError(
            "y holds times, or masked values. Give plain numbers or labels, such as seconds, and "
            "drop the rows that have none."
        )
    y = y.detach().cpu().numpy() if isinstance(y, torch.Tensor) else y
    y = y.toarray() if sparse.issparse(y) else y
    try:
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=whom)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"y is not valid: {first_line(error).rstrip('.')}. Give each row a label, or a row of "
            "finite numbers, and drop the rows that have none."
        ) from error
    if len(y) != len(inputs):
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {len(inputs)} and {len(y)}. Give one "
            "target per row." + " Give several inputs as a dict." * (len(inputs) < _FEW_INPUTS)
        )
    data = _classification(inputs, y, classes) if classify else _regression(inputs, y)
    if sample_weight is not None:
        given = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else sample_weight
        weights = check_row_weights("sample_weight", np.asarray(given), len(y))
        data = replace(data, weights=weights, sample_weights=weights)
    return data if groups is None else replace(data, groups=_checked_groups(groups, len(y)))


def _classification(inputs: Inputs, y: np.ndarray, classes: ArrayLike | None) -> Data:
    try:
        check_classification_targets(y)
    except (TypeError, ValueError) as error:
        kinds = sorted({type(label).__name__ for label in y.ravel().tolist()})
        found, fix = f"values of the types {kinds}", "Give labels of one type, with none missing"
        if y.dtype.kind == "f":
            found, fix = "continuous values", "Give labels, or use a regressor"
        raise ValueError(f"Unknown label type: y holds {found}. {fix}.") from error
    if y.ndim == 2 and y.shape[1] > 1:
        if type_of_target(y) != "multilabel-indicator" or not np.isin(y, (0, 1)).all():
            raise ValueError(
                f"y has shape {y.shape}, and values other than 0 and 1. Give one label per row, or "
                "an indicator matrix for multi-label classification."
            )
        return Data(inputs, "multilabel", y, y.astype(np.float32), np.arange(y.shape[1]))
    y = column_or_1d(y, warn=True)
    seen, codes = np.unique(y, return_inverse=True)
    warn_of_similar_labels(seen)
    data = Data(inputs, "multiclass", y, codes.astype(np.int64), seen).with_classes(classes)
    if data.n_outputs < 2:
        raise ValueError(
            f"y holds only one class, {preview(seen)}. Give rows of at least two classes."
        )
    return data


def _regression(inputs: Inputs, y: np.ndarray) -> Data:
    try:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    except ValueError as error:
        raise ValueError(f"y must hold finite numbers for a regressor, but: {error}") from error
    return Data(inputs, "regression", y, np.array(y.reshape(len(y), -1)))


def _checked_groups(groups: ArrayLike, n_rows: int) -> np.ndarray:
    if (groups := np.asarray(groups)).shape != (n_rows,):
        raise ValueError(
            f"groups has shape {groups.shape}, but X has {n_rows} rows. Give one group per row."
        )
    try:
        valid = all(group == group for group in np.unique(groups))
    except TypeError:
        valid = False
    if not valid:
        raise ValueError(
            f"groups={preview(groups)} has missing values, or values of several types. Give each "
            "row a group, all of one type."
        )
    return groups
