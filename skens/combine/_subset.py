"""Tune a combiner on a subset of its members, or for another score than the log loss."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._utils._typing import Array
from skens.combine import _tuning
from skens.combine._pooling import Pooling, calibrate_members
from skens.combine._scoring import Scorer, selection_rows
from skens.combine._selection import select
from skens.combine._table import Blocks
from skens.combine._targets import LabelledRows
from skens.transport._arrays import to_numpy

_MAX_ROWS = 10_000


class Tuned(NamedTuple):
    """What tuning finds."""

    factors: np.ndarray  # on the members' weights
    calibration: Bunch | None = None
    reg: float = 1.0  # a factor too


def tune_subset(
    combiner: BaseEstimator,
    values: Array,
    rows: LabelledRows,
    folds: Sequence[_tuning.Fold],
    untuned: _tuning.Fold,
) -> Tuned:
    """The best by `scoring` of a few subsets, each tuned by log loss, and of plain selection.

    One selection is of the members as they are, and one of the calibrated members, since an
    overconfident one may still be worth having. A third subset has the largest tuned weights.
    """
    y_true, most = rows.y_true, combiner.max_members
    order = np.argsort(combiner._order) if combiner._order is not None else None
    y = y_true.values if y_true.is_indicator or order is None else order[y_true.values]
    sample = selection_rows(np.flatnonzero(y_true.weights > 0), y, _MAX_ROWS, 0)
    data = Data(
        Inputs(to_numpy(values), type(combiner).__name__),
        "multilabel" if y_true.is_indicator else "multiclass",
        y.astype(int) if y_true.is_indicator else combiner.classes_[y],
        *(y, combiner.classes_, None if np.ptp(y_true.weights) == 0 else y_true.weights),
    )
    scorer, some = Scorer(combiner.scoring, data, sample), rows.take(sample)
    scorer.check()
    usable = np.eye(len(combiner.weights_))[combiner.weights_ > 0]

    def score(pooling: Pooling, members: Blocks, factors: np.ndarray) -> float:
        weights, covered = _weights(some, factors)
        proba = pooling.scores(members, weights).scores.clip(max=1.0)
        return scorer(np.where(covered[:, None], proba, 1 / proba.shape[1]))

    def selected(members: Blocks) -> np.ndarray:
        def of_weights(weights: np.ndarray) -> float:
            return score(untuned.pooling, members, weights @ usable)

        return select(of_weights, len(usable), len(sample), most) @ usable

    def tuned(chosen: Sequence[bool]) -> Tuned:
        weights, covered = _weights(rows, np.array(chosen))
        counted = y_true._replace(weights=y_true.weights * covered)
        subset = rows._replace(weights=weights, y_true=counted)
        factors, calibration, reg = _tuning.tune(subset, folds, rows.reader.device)
        return Tuned(factors * chosen, calibration, reg)

    def of_option(option: Tuned) -> float:
        pooling = untuned.scale_reg(option.reg)._replace(calibration=option.calibration)
        return np.nan_to_num(score(pooling, some.members, option.factors), nan=-np.inf)

    whole = tuned([True] * usable.shape[1])
    with warnings.catch_warnings():  # such as that of a precision without positives
        warnings.simplefilter("ignore")
        calibrated = calibrate_members(some.members, whole.calibration, untuned.pooling.kinds)  # type: ignore[arg-type]
        plain = selected(some.members)
        heaviest = whole.factors * combiner.weights_
        heaviest[np.argsort(-heaviest, kind="stable")[most or len(usable) :]] = 0
        subsets = dict.fromkeys(tuple(each > 0) for each in (plain, selected(calibrated), heaviest))
        options = [whole if sum(each) == len(usable) else tuned(each) for each in subsets]
        if combiner.scoring not in (None, "neg_log_loss"):
            options.append(Tuned(plain))
        return max(options, key=of_option)


def _weights(rows: LabelledRows, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The members' weights in each row, and the rows on which one with a factor answers."""
    weights = rows.weights * factors
    covered = weights.any(axis=1)
    weights = np.where(covered[:, None], weights, rows.weights)
    return weights / weights.sum(axis=1, keepdims=True), covered
