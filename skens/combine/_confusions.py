"""The last step of tuning: correct the result for labels that a member tends to confuse.

A temperature and a bias can't say "when this member says 4, suspect 9". A ridge regression from the
members' probabilities to the result's logits can, at the price of many parameters. So its strength
is chosen by cross-validation, with no correction at all as one of the choices.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, softmax

from skens.combine._pooling import centered_table
from skens.combine._targets import LabelledRows

_PRIOR_SCALES = (0.1, 0.25, 0.6, 1.5, 4.0, 10.0)  # the prior's std, in logits per unit probability
_STOP_MARGIN = 4.0  # nats of held-out loss: a scale this far behind the best ends the search
_MAX_COLUMNS, _MAX_ENTRIES = 2048, 2**18  # beyond these, no correction is tried
_SOLVER = {"method": "L-BFGS-B", "jac": True, "options": {"maxiter": 40, "ftol": 1e-4}}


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
    ridge = _Ridge(
        centered_table(rows.members, rows.weights, means),
        logits,
        y_smooth,
        not rows.y_true.is_indicator,
    )
    weights = rows.y_true.weights
    held_out = [weights * np.isin(np.arange(len(weights)), fold) for fold in folds]
    zero = np.zeros((n_columns, logits.shape[1]))
    fits, full_fits, losses = [zero] * len(folds), [zero], [ridge.loss(zero, weights)[0]]
    for scale in _PRIOR_SCALES:
        fits = [
            ridge.fit(fit, weights - out, scale) for fit, out in zip(fits, held_out, strict=True)
        ]
        losses.append(sum(ridge.loss(fit, out)[0] for fit, out in zip(fits, held_out, strict=True)))
        full_fits.append(ridge.fit(full_fits[-1], weights, scale))
        if losses[-1] > min(losses) + _STOP_MARGIN:
            break
    # Each choice counts by its held-out likelihood, which is steadier than taking the best.
    # Beforehand, no correction is as likely as all the scales together.
    losses[0] -= np.log(len(_PRIOR_SCALES))
    return means, ridge.basis @ np.tensordot(softmax(-np.array(losses)), full_fits, axes=1)


class _Ridge:
    """Logistic regression on top of given logits, in the features' principal axes."""

    def __init__(
        self, table: np.ndarray, logits: np.ndarray, y_smooth: np.ndarray, exclusive: bool
    ) -> None:
        variances, self.basis = np.linalg.eigh(table.T @ table)
        self.table, self.logits, self.y_smooth = table @ self.basis, logits, y_smooth
        self.exclusive = exclusive
        proba = np.exp(self._log_proba(logits))
        self.curvature = variances.clip(min=0)[:, None] * max(np.mean(proba * (1 - proba)), 1e-4)

    def _log_proba(self, logits: np.ndarray) -> np.ndarray:
        return log_softmax(logits, axis=1) if self.exclusive else log_expit(logits)

    def loss(self, matrix: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted log loss, and its gradient."""
        logits = self.logits + self.table @ matrix
        log_proba = self._log_proba(logits)
        fits = (
            self.y_smooth * log_proba
            if self.exclusive
            else log_proba - (1 - self.y_smooth) * logits
        )
        errors = (np.exp(log_proba) - self.y_smooth) * weights[:, None]
        return -float(weights @ fits.sum(axis=1)), self.table.T @ errors

    def fit(self, start: np.ndarray, weights: np.ndarray, scale: float) -> np.ndarray:
        """The MAP estimate of the correction, under a Gaussian prior with this `scale`."""
        unit = (self.curvature * weights.mean() + scale**-2) ** -0.5  # evens out the curvature

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            matrix = point.reshape(start.shape) * unit
            loss, gradient = self.loss(matrix, weights)
            penalty = float(np.sum(matrix**2)) / (2 * scale**2)
            return loss + penalty, ((gradient + matrix / scale**2) * unit).ravel()

        return minimize(objective, (start / unit).ravel(), **_SOLVER).x.reshape(start.shape) * unit
