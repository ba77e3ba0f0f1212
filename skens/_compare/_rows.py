"""The labels, weights and groups of the rows that are scored."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from skens._compare._members import MemberPredictions
from skens._compare._metrics import Samples
from skens._data._data import Data, read_data
from skens._utils._typing import ArrayLike, InputLike, MatrixLike
from skens.combine._table import Table
from skens.combine._targets import read_targets


def labels_of(X: InputLike, y: MatrixLike | None, *, classify: bool, whom: str) -> Any:
    """`y`, or else the targets in a Dataset."""
    if y is not None:
        return y
    if not isinstance(X, Dataset):
        raise TypeError(f"y is missing. Call {whom}(estimator, X, y), with the rows' targets.")
    return read_data(X, None, classify=classify, whom=whom).labels


def read_rows(
    predictions: MemberPredictions,
    y: MatrixLike,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None = None,
    *,
    whom: str,
) -> tuple[Data, Samples]:
    """Validate the arguments. Return them as `Data` for splitting, and as `Samples` for scoring."""
    n_rows, _, n_outputs = predictions.members.shape
    rows, regress = np.zeros((n_rows, 1)), predictions.task == "regression"
    data = read_data(rows, y if regress else rows, sample_weight, groups, classify=False, whom=whom)
    if not regress and (found := read_targets(y, None, Table(rows, None, None), whom)):
        task = "multilabel" if found.is_indicator else "multiclass"
        data = replace(data, task=task, labels=found.values, y=found.values)  # type: ignore[arg-type]
    if data.task != predictions.task or data.y.shape[1:] not in ((), (n_outputs,)):
        raise ValueError(
            f"y has shape {data.labels.shape}, but the members predict a {predictions.task} target "
            f"with {n_outputs} outputs. Give y in the form that they were fitted on."
        )
    targets = (
        predictions.codes(data.y, "y holds") if data.y.ndim == 1 else data.y.astype(np.float64)
    )
    weights = np.ones(n_rows) if data.weights is None else data.weights
    codes = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    precision = np.float64 if predictions.mean is None else predictions.values.dtype
    eps = float(np.finfo(precision).eps)
    return data, Samples(targets, weights / weights[weights > 0].mean(), codes, eps)
