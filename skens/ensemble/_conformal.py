"""Conformal quantiles and sets, from the scores of held-out rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._training._foreign import unfrozen
from skens._utils._quantiles import interpolation
from skens.combine import MajorityCombiner, RegressionCombiner
from skens.combine._base import BaseCombiner
from skens.ensemble import _held_out
from skens.ensemble._aggregation import pools_predictions
from skens.ensemble._distributions import (
    NORMAL_QUANTILES,
    Distribution,
    mean_of_folds,
    merged,
    predict_each,
)
from skens.ensemble._held_out import HeldOut
from skens.ensemble._members import Members, Rows

_SCORES = np.r_[NORMAL_QUANTILES[0] - 1, NORMAL_QUANTILES, NORMAL_QUANTILES[-1] + 1]
_ROWS_PER_BIN, _MAX_BINS, _PRIOR_ROWS = 150, 8, 30
_MAX_EXCESS = 0.3  # of the held-out errors' variance, that may be put down to too few members
_NORMAL_RANGE = 3.29  # between the quantiles at 0.05 and 0.95


class Conformal(NamedTuple):
    """An ensemble's calibration. It is stored as a dict, in `_conformal`."""

    scores: np.ndarray  # of shape (rows, targets), each column sorted
    ranks: np.ndarray  # of each score, where rows count by their weights, which have a mean of 1
    spreads: np.ndarray | None = None  # for each target: some predictions, and the error there
    variance_factor: np.ndarray | None = None  # on the members' variances, or on spread²
    lowest: np.ndarray | None = None  # of each target in training

    @classmethod
    def of(cls, ensemble: BaseEstimator, what: str) -> Conformal:
        """A fitted ensemble's calibration. Raises if it has none."""
        Members(ensemble)  # which checks that it is fitted
        if ensemble._conformal is not None:
            return cls(**ensemble._conformal)
        if not _has_plain_combiner(ensemble):
            raise ValueError(
                f"{what} needs errors on rows that nothing was fitted on, but the combiner "
                f"{type(ensemble.combiner_).__name__} has learned from all. Use one of skens's."
            )
        raise ValueError(
            f"{what} needs rows that the members did not train on, and this "
            f"{type(ensemble).__name__} has none. Set cv=5 and call fit. Bagging without groups "
            "needs no cv, and nor do the default nets from 100 rows on. After partial_fit, Ctrl-C "
            "or a warm start on other rows, earlier errors no longer apply."
        )

    def check_enough(self, tail: float, argument: str) -> None:
        """Raise if there are too few scores to leave the share `tail` of new rows beyond one."""
        if tail * (len(self.scores) + 1) < 1 - 1e-9:
            raise ValueError(
                f"{argument} needs at least {math.ceil(1 / tail - 1 - 1e-6)} rows that the members "
                f"did not train on, but there are {len(self.scores)}. Choose a less extreme level, "
                "or fit on more rows; with cv=5, up to 10,000 of them count."
            )

    def thresholds(self, levels: np.ndarray, middle: float = 0.5) -> np.ndarray:
        """For each target, the scores at `levels`, rounded away from the level `middle`.

        A new row's score is as likely to have any of the n + 1 ranks among the n scores and itself.
        """
        wanted, found = levels * (len(self.scores) + 1), []
        for scores, ranks in zip(self.scores.T, self.ranks.T, strict=True):
            above = np.searchsorted(ranks, wanted - 1e-9)
            below = np.searchsorted(ranks, wanted + 1e-9) - 1
            found.append(scores.take(np.where(levels < middle, below, above), mode="clip"))
        return np.array(found)

    def completed(self, predicted: Distribution) -> Distribution:
        """A distribution with a variance, which the held-out errors supply if the members don't."""
        return predicted if self.spreads is None else _with_spread(predicted.mean, self.spreads)

    def quantiles(
        self, members: Members, thresholds: np.ndarray, inputs: Inputs, rows: Rows
    ) -> np.ndarray:
        """The calibrated quantiles, of shape (rows, targets, levels)."""
        each = predict_each(members, inputs, rows)
        by_member = [mean_of_folds(each[i] for i in member) for member in members.positions]
        predicted = self.completed(merged(members, by_member))
        matrices = np.stack([interpolation(_SCORES, target) for target in thresholds])
        offsets = np.einsum("ntk,tkl->ntl", _with_tails(predicted.offsets), matrices)
        floor = np.where(np.asarray(self.lowest) >= 0, 0, -np.inf)
        return np.maximum(predicted.mean[..., None] + offsets, floor[:, None])


def _has_plain_combiner(ensemble: BaseEstimator) -> bool:
    """Whether the combiner has too few parameters to fit the held-out rows by heart."""
    combiner = Members(ensemble).combiner
    return combiner is None or isinstance(combiner, BaseCombiner | RegressionCombiner)


def calibrate(ensemble: BaseEstimator, data: Data, held_out: list[HeldOut]) -> dict | None:
    """Score the held-out rows of the folds, or else of each member. None if there are none."""
    members = Members(ensemble)
    usable = pools_predictions(ensemble) and _has_plain_combiner(ensemble) and not ensemble._unmet
    if data.inputs.is_stream or not usable:
        return None
    # One member's vote on its own held-out rows says nothing about the vote of all members.
    if not held_out and not isinstance(members.combiner, MajorityCombiner):
        held_out = _held_out.of_members(members, data)
    if not held_out or not len(rows := _held_out.sample_rows(members, held_out, data)):
        return None
    each, y = _held_out.predict_held_out(members, held_out, data, rows), data.y[rows]
    weights = np.ones(len(rows)) if data.sample_weights is None else data.sample_weights[rows]
    weights = weights / weights.mean()
    if data.task == "regression":
        return _of_errors(members, held_out, data, rows, merged(members, each), weights)._asdict()
    proba = ensemble._aggregation().combine(np.hstack([one.mean for one in each]))
    is_true = y > 0 if data.task == "multilabel" else y[:, None] == np.arange(proba.shape[1])
    scores = -np.where(is_true, proba, np.inf).min(axis=1, keepdims=True)
    return Conformal(*_ranked(scores, weights))._asdict()


def _ranked(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.sort(scores, axis=0), weights[scores.argsort(axis=0)].cumsum(axis=0)


def _of_errors(
    members: Members,
    held_out: list[HeldOut],
    data: Data,
    rows: np.ndarray,
    predicted: Distribution,
    weights: np.ndarray,
) -> Conformal:
    errors, spreads = data.y[rows] - predicted.mean, None
    if predicted.variance is None or not predicted.variance.all():
        pairs = zip(predicted.mean.T, errors.T, strict=True)
        spreads = np.stack([_fit_spread(*pair, weights) for pair in pairs])
        predicted = _with_spread(predicted.mean, spreads)
    assert predicted.variance is not None
    scores, variance = _normal_scores(errors, predicted.offsets), predicted.variance
    places, excess, epistemic = _held_out.excess_errors(members, held_out, data, rows)
    excess, epistemic = (_defined_mean(part / variance[places]) for part in (excess, epistemic))
    low, middle, high = np.quantile(scores, [0.05, 0.5, 0.95], axis=0)
    share = excess / np.maximum(((high - low) / _NORMAL_RANGE) ** 2, 1e-12)
    factor = (1 - share.clip(max=_MAX_EXCESS)) * (
        1 + _held_out.optimism(members, held_out, len(rows))
    )
    total = factor * (weights @ (errors**2 / variance)) / len(rows)
    nets = map(unfrozen, members.estimators)
    is_set = any(getattr(net, "variance_factor", "auto") != "auto" for net in nets)
    return Conformal(
        *_ranked(middle + (scores - middle) * np.sqrt(factor), weights),
        spreads,
        np.ones_like(total) if is_set else np.maximum(total - epistemic, total / 2),
        data.y[data.nonzero_rows()].min(axis=0),
    )


def _defined_mean(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def _fit_spread(mean: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Points on a line for the mean absolute error against the prediction.

    The line is fitted to bins, and is level beyond the outer ones. A curve would also learn that a
    member is most wrong where it strays from the others, which is not true of the ensemble.
    """
    n_bins = int(np.clip(len(mean) // _ROWS_PER_BIN, 1, _MAX_BINS))
    bins, sizes = np.array_split(mean.argsort(), n_bins), weights * np.abs(errors)
    prior = _PRIOR_ROWS * max(sizes.mean(), 1e-12 * np.abs(mean).max(), 1e-100)
    spreads = np.array([(sizes[b].sum() + prior) / (weights[b].sum() + _PRIOR_ROWS) for b in bins])
    centers = np.array([mean[b].mean() for b in bins])
    x = centers - centers.mean()
    line = spreads.mean() + x * (x @ (spreads - spreads.mean())) / max(x @ x, 1e-200)
    return np.array([centers, np.maximum(line, spreads.min())])


def _with_spread(mean: np.ndarray, spreads: np.ndarray) -> Distribution:
    std = np.column_stack([np.interp(m, *each) for m, each in zip(mean.T, spreads, strict=True)])
    return Distribution(mean, std**2, std[..., None] * NORMAL_QUANTILES)


def _with_tails(offsets: np.ndarray | None) -> np.ndarray:
    """The quantiles at `_SCORES`. No tail is left flat, or a score there would be huge."""
    assert offsets is not None
    slopes = np.diff(offsets) / np.diff(NORMAL_QUANTILES)
    least = np.ptp(offsets, axis=-1, keepdims=True) / np.ptp(NORMAL_QUANTILES) / 2
    below, above = np.maximum(slopes[..., :1], least), np.maximum(slopes[..., -1:], least)
    return np.concatenate([offsets[..., :1] - below, offsets, offsets[..., -1:] + above], axis=-1)


def _normal_scores(errors: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
    """Where each error lies in its own distribution, as a quantile of the standard normal."""
    knots = _with_tails(offsets)
    right = (errors[..., None] >= knots).sum(axis=-1, keepdims=True).clip(1, len(_SCORES) - 1)
    low, high = (np.take_along_axis(knots, at, axis=-1)[..., 0] for at in (right - 1, right))
    start, end = _SCORES[right[..., 0] - 1], _SCORES[right[..., 0]]
    return start + (errors - low) / np.maximum(high - low, 1e-100) * (end - start)
