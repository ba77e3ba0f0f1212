"""The `cv` parameter."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator, check_cv

from skens._data._data import Data
from skens._training._split import group_splitter
from skens._utils._checks import first_line, is_number
from skens._utils._seeds import derive, seeded

Fold = tuple[np.ndarray, np.ndarray]  # training rows and test rows
CVLike: TypeAlias = int | BaseCrossValidator | Iterable[Fold] | None

_DEFAULT_FOLDS = 5


def choose_folds(
    ensemble: BaseEstimator, earlier: BaseEstimator | None, data: Data, *, required: bool
) -> list[Fold]:
    """The folds of a fit, if it has any. They are `required` if the final step learns from `y`."""
    cv, refit = getattr(ensemble, "cv", None), getattr(ensemble, "refit", True)
    kept = getattr(earlier, "_kept_folds", None)
    other_rows = kept and sum(len(test) for _, test in kept) != len(data)
    if earlier is not None and (refit == bool(kept) or other_rows):
        raise ValueError(
            "With warm_start=True the fitted members keep their folds, so refit can't change, "
            "and with refit=False neither can the rows. Set warm_start=False."
        )
    if cv is None and not required:
        if not refit:
            raise ValueError(
                "refit=False keeps the networks of the folds, but cv=None makes none. Set cv, "
                "such as cv=5."
            )
        return []
    with seeded(derive(ensemble._seed)):  # for a splitter that shuffles without a seed
        return kept or make_folds(_DEFAULT_FOLDS if cv is None else cv, data)


def make_folds(cv: CVLike, data: Data) -> list[Fold]:
    """The folds, which must hold out each row exactly once."""
    stratified = data.task == "multiclass"
    is_count = isinstance(cv, int | np.integer) and cv > 1
    if isinstance(cv, str) or (is_number(cv) and not is_count):
        raise ValueError(
            f"cv={cv!r} is not valid. Set cv to a number of folds of at least 2, a scikit-learn "
            "splitter, or a list of (train, test) indices."
        )
    source, rows = data.inputs.source, np.arange(len(data))
    X = source if hasattr(source, "shape") else rows
    try:
        if is_count and data.groups is not None:
            splitter = group_splitter(cv, stratified, None)  # type: ignore[arg-type]
        else:
            cv_copy = copy.deepcopy(cv) if hasattr(cv, "split") else cv  # it may hold an RNG
            splitter = check_cv(cv_copy, data.labels, classifier=stratified)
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
