"""The last step of tuning: correct the result for labels that a member tends to confuse.

A temperature and a bias can't say "when this member says 4, suspect 9". A ridge regression from the
members' probabilities to the result's logits can, at the price of many parameters. So its strength
is chosen by cross-validation, with no correction at all as one of the choices.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, softmax

from skens.combine._table import Rows
from skens.transport._arrays import Array, as_type, backend_of

_SPREADS = (0.1, 0.25, 0.6, 1.5, 4.0, 10.0)  # of the prior, in logits per unit of probability
_DECISIVE = 4.0  # nats of held-out loss: a spread that is this far behind the best ends the search
_MOST_COLUMNS, _MOST_ENTRIES = 2048, 2**18  # beyond these, no correction is tried
_SOLVER = {"method": "L-BFGS-B", "jac": True, "options": {"maxiter": 40, "ftol": 1e-4}}


def features(members: Any, weights: Array, means: np.ndarray) -> Array:
    """The members side by side, less their means. One that has no say on a row is zero there."""
    sizes = [member.shape[1] for member in members]
    present = (weights > 0)[:, np.repeat(np.arange(len(sizes)), sizes)]
    table = backend_of(weights).concatenate(list(members), axis=1)
    return (table - as_type(means, table)) * present


def fit_confusions(rows: Rows, logits: np.ndarray, truth: np.ndarray) -> tuple[Any, Any]:
    """The columns' means and the matrix of corrections, or None twice.

    `truth` has the shape of `logits`, and holds the softened labels.
    """
    n_columns = sum(member.shape[1] for member in rows.members)
    folds = [fold for fold in rows.truth.folds() if len(fold) < len(logits)]
    if not folds or n_columns > _MOST_COLUMNS or n_columns * logits.shape[1] > _MOST_ENTRIES:
        return None, None
    counts = rows.truth.weights[:, None] * (rows.weights > 0)
    means = np.concatenate(
        [
            own @ member / max(own.sum(), 1e-300)
            for member, own in zip(rows.members, counts.T, strict=True)
        ]
    )
    ridge = _Ridge(
        features(rows.members, rows.weights, means), logits, truth, rows.truth.y.ndim == 1
    )
    weights = rows.truth.weights
    held_out = [weights * np.isin(np.arange(len(weights)), fold) for fold in folds]
    whole = np.zeros((n_columns, logits.shape[1]))
    fits, wholes, losses = [whole] * len(folds), [whole], [ridge.loss(whole, weights)[0]]
    for spread in _SPREADS:
        fits = [
            ridge.fit(fit, weights - out, spread) for fit, out in zip(fits, held_out, strict=True)
        ]
        losses.append(sum(ridge.loss(fit, out)[0] for fit, out in zip(fits, held_out, strict=True)))
        wholes.append(ridge.fit(wholes[-1], weights, spread))
        if losses[-1] > min(losses) + _DECISIVE:
            break
    # Each choice counts by its held-out likelihood, which is steadier than taking the best.
    # Beforehand, no correction is as likely as all the spreads together.
    losses[0] -= np.log(len(_SPREADS))
    return means, ridge.basis @ np.tensordot(softmax(-np.array(losses)), wholes, axes=1)


class _Ridge:
    """Logistic regression on top of given logits, in the features' principal axes."""

    def __init__(
        self, table: np.ndarray, logits: np.ndarray, truth: np.ndarray, exclusive: bool
    ) -> None:
        variances, self.basis = np.linalg.eigh(table.T @ table)
        self.table, self.logits, self.truth = table @ self.basis, logits, truth
        self.exclusive = exclusive
        proba = np.exp(self._log_proba(logits))
        self.curvature = variances.clip(min=0)[:, None] * max(np.mean(proba * (1 - proba)), 1e-4)

    def _log_proba(self, logits: np.ndarray) -> np.ndarray:
        return log_softmax(logits, axis=1) if self.exclusive else log_expit(logits)

    def loss(self, matrix: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted log loss, and its gradient."""
        logits = self.logits + self.table @ matrix
        log_proba = self._log_proba(logits)
        fits = self.truth * log_proba if self.exclusive else log_proba - (1 - self.truth) * logits
        errors = (np.exp(log_proba) - self.truth) * weights[:, None]
        return -float(weights @ fits.sum(axis=1)), self.table.T @ errors

    def fit(self, start: np.ndarray, weights: np.ndarray, spread: float) -> np.ndarray:
        """The most probable matrix."""
        unit = (self.curvature * weights.mean() + spread**-2) ** -0.5  # evens out the curvature

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            matrix = point.reshape(start.shape) * unit
            loss, gradient = self.loss(matrix, weights)
            penalty = float(np.sum(matrix**2)) / (2 * spread**2)
            return loss + penalty, ((gradient + matrix / spread**2) * unit).ravel()

        return minimize(objective, (start / unit).ravel(), **_SOLVER).x.reshape(start.shape) * unit
