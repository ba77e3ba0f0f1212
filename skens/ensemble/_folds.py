"""The `cv` parameter."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from skens._data._data import Data
from skens._training._split import group_splitter
from skens._utils._checks import first_line, is_number

Fold = tuple[np.ndarray, np.ndarray]  # the rows to train on, and those held out


def make_folds(cv: Any, data: Data) -> list[Fold]:
    """The folds, which must hold out each row exactly once."""
    stratified = data.task == "multiclass"
    if isinstance(cv, str) or (is_number(cv) and not (is_number(cv, integer=True) and cv > 1)):
        raise ValueError(
            f"cv={cv!r} is not valid. Set cv to a number of folds of at least 2, a scikit-learn "
            "splitter, or a list of (train, test) indices."
        )
    source, rows = data.inputs.source, np.arange(len(data))
    X = source if hasattr(source, "shape") else rows
    try:
        if is_number(cv) and data.groups is not None:
            splitter = group_splitter(cv, stratified, None)
        else:
            own = copy.deepcopy(cv) if hasattr(cv, "split") else cv  # which may hold a generator
            splitter = check_cv(own, data.labels, classifier=stratified)
        folds = [(rows[a], rows[b]) for a, b in splitter.split(X, data.labels, data.groups)]
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(
            f"cv={cv!r:.80} can't split these {len(data)} rows: {first_line(error).rstrip('.')}. "
            "Set cv to fewer folds, a splitter that suits the data, or a list of (train, test)."
        ) from error
    held_out = np.concatenate([test for _, test in folds] or [rows[:0]])
    if not np.array_equal(np.sort(held_out), rows) or any(np.isin(b, a).any() for a, b in folds):
        raise ValueError(
            f"cv={cv!r:.80} does not partition the rows, so some would have no out-of-fold "
            "prediction, or several. Use a splitter that holds each row out once, such as KFold. "
            "To stop members on later rows, give the net train_split=TimeSeriesSplit() instead."
        )
    return folds
