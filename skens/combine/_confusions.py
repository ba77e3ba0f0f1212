"""The last step of tuning: correct the result for labels that a member tends to confuse.

A temperature and a bias can't say "when this member says 4, suspect 9". A ridge regression from the
members' probabilities to the result's logits can, at the price of many parameters. So its strength
is chosen by cross-validation, with no correction at all as one of the choices.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from skens.combine._lbfgs import Evaluation, minimize
from skens.combine._pooling import centered_table
from skens.combine._targets import LabelledRows

_PRIOR_SCALES = (0.1, 0.25, 0.6, 1.5, 4.0, 10.0)  # the prior's std, in logits per unit probability
_STOP_MARGIN = 4.0  # nats of held-out loss: a scale this far behind the best ends the search
_MAX_COLUMNS, _MAX_ENTRIES = 2048, 2**18  # beyond these, no correction is tried
_MIN_SHARE = 1e-4  # a scale that counts for less is not fitted to all rows
_MIN_VARIANCE = 1e-9  # of a principal axis, relative to the first
_TOL, _MAX_PASSES = 1e-4, 50


def fit_confusions(
    rows: LabelledRows, logits: np.ndarray, y_smooth: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """The columns' means and the matrix of corrections, or None twice.

    `y_smooth` has the shape of `logits`, and holds the smoothed one-hot targets.
    """
    n_columns = sum(member.shape[1] for member in rows.members)
    folds = [fold for fold in rows.y_true.folds() if len(fold) < len(logits)]
    if not folds or n_columns > _MAX_COLUMNS or n_columns * logits.shape[1] > _MAX_ENTRIES:
        return None, None
    counts = rows.y_true.weights[:, None] * (rows.weights > 0)
    means = np.concatenate(
        [
            count @ member / max(count.sum(), 1e-300)
            for member, count in zip(rows.members, counts.T, strict=True)
        ]
    )
    table = centered_table(rows.members, rows.weights, means)
    basis, variances = _principal_axes(table)
    # The products with the table take time quadratic in the labels, and float32 halves it.
    arrays = (table @ basis, logits, y_smooth, rows.y_true.weights)
    whole = _Ridge(not rows.y_true.is_indicator, *(x.astype(np.float32) for x in arrays))
    proba = whole.score(whole.logits)[1]
    variance = max(float(np.mean(proba * (1 - proba))), 1e-4) * rows.y_true.weights.mean()
    curvature = (variances[:, None] * variance).astype(np.float32)

    zero = np.zeros((len(variances), logits.shape[1]), dtype=np.float32)
    fits, starts, losses = [zero] * len(folds), [zero], [whole.loss(zero)]
    for scale in _PRIOR_SCALES:
        losses.append(0.0)
        for index, fold in enumerate(folds):
            train = whole.take(np.delete(np.arange(len(logits)), fold))
            fits[index] = train.fit(fits[index], curvature * (1 - len(fold) / len(logits)), scale)
            losses[-1] += whole.take(fold).loss(fits[index])
        starts.append(np.mean(fits, axis=0))
        if losses[-1] > min(losses) + _STOP_MARGIN:
            break
    # Each choice counts by its held-out likelihood, which is steadier than taking the best.
    # Beforehand, no correction is as likely as all the scales together.
    losses[0] -= np.log(len(_PRIOR_SCALES))
    correction = np.zeros(zero.shape)
    choices = zip(softmax(-np.array(losses))[1:], starts[1:], _PRIOR_SCALES, strict=False)
    for share, start, scale in choices:
        correction += share * (whole.fit(start, curvature, scale) if share > _MIN_SHARE else start)
    return means, basis @ correction


def _principal_axes(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes that the rows span, as columns, and the sum of squares along each."""
    wide = len(table) < table.shape[1]
    variances, axes = np.linalg.eigh(table @ table.T if wide else table.T @ table)
    kept = variances > _MIN_VARIANCE * abs(variances[-1])
    variances, axes = variances[kept], axes[:, kept]
    return table.T @ axes / np.sqrt(variances) if wide else axes, variances


class _Ridge(NamedTuple):
    """Logistic regression on top of given logits, with features along their principal axes."""

    exclusive: bool
    table: np.ndarray
    logits: np.ndarray
    y_smooth: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> _Ridge:
        arrays = (self.table, self.logits, self.y_smooth, self.weights)
        return _Ridge(self.exclusive, *(x[rows] for x in arrays))

    def score(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted log loss of these logits, and their probabilities."""
        if self.exclusive:
            logits = logits - logits.max(axis=1, keepdims=True)
            proba = np.exp(logits)
            totals = proba.sum(axis=1, keepdims=True)
            proba /= totals
            losses = np.log(totals[:, 0]) - np.einsum("ij,ij->i", self.y_smooth, logits)
        else:
            softplus = logits.clip(min=0) + np.log1p(np.exp(-np.abs(logits)))
            proba = np.exp(logits - softplus)
            losses = (softplus - self.y_smooth * logits).sum(axis=1)
        return float(self.weights @ losses.astype(np.float64)), proba

    def loss(self, matrix: np.ndarray) -> float:
        """The weighted log loss under this correction."""
        return self.score(self.logits + self.table @ matrix)[0]

    def fit(self, start: np.ndarray, curvature: np.ndarray, scale: float) -> np.ndarray:
        """The MAP estimate of the correction, under a Gaussian prior with this `scale`."""
        inverse = 1 / (curvature + scale**-2)

        def objective(matrix: np.ndarray) -> Evaluation:
            loss, proba = self.score(self.logits + self.table @ matrix)
            errors = (proba - self.y_smooth) * self.weights[:, None]
            penalty = float(np.vdot(matrix, matrix)) / (2 * scale**2)
            gradient = self.table.T @ errors + matrix / scale**2
            return Evaluation(loss + penalty, gradient, lambda vector: vector * inverse)

        return minimize(objective, start, tol=_TOL, max_calls=_MAX_PASSES)
