"""The `cv` parameter."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator, check_cv

from skens._data._data import Data
from skens._data._loaders import stream_error
from skens._training._split import group_splitter
from skens._utils._checks import first_line, is_number
from skens._utils._seeds import derive, seeded
from skens.combine._targets import stratified_folds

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
    folds, rows = _split(cv, data), np.arange(len(data))
    held_out = np.concatenate([test for _, test in folds] or [rows[:0]])
    if not np.array_equal(np.sort(held_out), rows) or any(np.isin(b, a).any() for a, b in folds):
        raise ValueError(
            f"cv={cv!r:.80} does not partition the rows, so some would have no out-of-fold "
            "prediction, or several. Use a splitter that holds each row out once, such as KFold. "
            "To stop members on later rows, give the net train_split=TimeSeriesSplit() instead."
        )
    return folds


def search_folds(cv: CVLike, data: Data, seed: int) -> list[Fold]:
    """The folds of a search, which need not hold out each row. A number of folds is shuffled."""
    if data.inputs.is_stream:
        raise stream_error("holding rows out for cv", "Use a voting ensemble")
    rows = np.arange(len(data))
    if (cv is None or _is_count(cv)) and data.groups is None:
        count, order = cv or _DEFAULT_FOLDS, np.random.default_rng(seed).permutation(rows)
        if (n_rows := len(counted := data.nonzero_rows(order))) < count:  # type: ignore[operator]
            raise ValueError(
                f"cv={count} folds can't be made of n_samples={n_rows} rows with a weight. Lower "
                "cv, or give more rows."
            )
        y = data.y[:, 0] if data.task == "regression" else data.y
        tests = stratified_folds(y, count, counted)  # type: ignore[arg-type]
        tests[0] = np.r_[tests[0], np.setdiff1d(rows, counted)]
        return [(np.delete(rows, test), np.sort(test)) for test in tests]
    with seeded(seed):  # for a splitter that shuffles without a seed
        folds = _split(_DEFAULT_FOLDS if cv is None else cv, data)
    sides = [data.nonzero_rows(side) for fold in folds for side in fold]
    if not folds or not all(map(len, sides)) or any(np.isin(b, a).any() for a, b in folds):
        raise ValueError(
            f"cv={cv!r:.80} gives no folds, or one whose training and test rows overlap, or are "
            "none with a weight. Give a splitter that suits the data."
        )
    return folds


def _is_count(cv: CVLike) -> bool:
    return isinstance(cv, int | np.integer) and int(cv) > 1


def _split(cv: CVLike, data: Data) -> list[Fold]:
    stratified = data.task == "multiclass"
    is_count = _is_count(cv)
    if isinstance(cv, str) or (is_number(cv) and not is_count):
        raise ValueError(
            f"cv={cv!r} is not valid. Set cv to a number of folds of at least 2, a scikit-learn "
            "splitter, or a list of (train, test) indices. Wrap members that are already fitted "
            "in FrozenEstimator."
        )
    source, rows = data.inputs.source, np.arange(len(data))
    X = source if hasattr(source, "shape") else rows
    try:
        if is_count and data.groups is not None:
            splitter = group_splitter(cv, stratified, None)  # type: ignore[arg-type]
        else:
            cv_copy = copy.deepcopy(cv) if hasattr(cv, "split") else cv  # it may hold an RNG
            splitter = check_cv(cv_copy, data.labels, classifier=stratified)
        return [(rows[a], rows[b]) for a, b in splitter.split(X, data.labels, data.groups)]
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(
            f"cv={cv!r:.80} can't split these {len(data)} rows: {first_line(error).rstrip('.')}. "
            "Set cv to fewer folds, a splitter that suits the data, or a list of (train, test)."
        ) from error
