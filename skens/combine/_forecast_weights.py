"""Fit the weights of a `RegressionCombiner`."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from skens._utils._quantiles import pinball
from skens.combine._merging import Merging

_MAX_VALUES, _MAX_POOLED_VALUES = 2**22, 2**18  # of the table; more rows are sampled
_POWERS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0)


def fit_weights(
    merging: Merging,
    levels: np.ndarray | None,
    table: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Weights that lower the pinball loss at `levels`, or without any the squared error.

    Their logarithms get a standard normal prior around those of `merging`. The loss counts as the
    likelihood of as many rows as it is spread over, since a few large errors may be most of it.
    """
    rows = np.flatnonzero(counts > 0)
    most = (_MAX_POOLED_VALUES if merging.method == "pool" else _MAX_VALUES) // table.shape[1]
    if len(rows) > max(most, 200):
        rows = np.sort(np.random.default_rng(0).choice(rows, max(most, 200), replace=False))
    table, y, counts = np.asarray(table[rows], np.float64), y[rows], counts[rows]
    scale = np.where(y.std(axis=0) > 0, y.std(axis=0), 1.0)

    def losses(merged: np.ndarray) -> np.ndarray:
        errors = (y - merged) / scale
        return (errors**2).mean(-1) if levels is None else pinball(errors, levels)

    untuned = losses(merging.apply(table))
    if not (total := counts @ untuned):
        return merging.weights
    shares = counts / (counts @ untuned**2) * total  # which make the untuned loss that many rows
    used = np.flatnonzero(merging.weights)
    members = merging.layout.members(table, levels)[:, used]
    members, present = np.nan_to_num(members), ~np.isnan(members[..., 0])
    prior = np.log(merging.weights[used])

    def weights_of(shifts: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(merging.weights))
        weights[used] = softmax(prior + shifts).clip(1e-12)  # the only one present must count
        return weights / weights.sum()

    def of_mean(shifts: np.ndarray) -> tuple[float, np.ndarray]:
        weights = weights_of(shifts)[used] * present
        weights /= weights.sum(axis=1, keepdims=True)
        merged = np.einsum("nm,nml->nl", weights, members)
        errors = (y - merged) / scale
        slopes = 2 * errors if levels is None else np.sign(errors) + 2 * levels - 1
        slopes = -slopes * shares[:, None] / (scale * errors.shape[1])
        along = np.einsum("nl,nml->nm", slopes, members) - (slopes * merged).sum(1, keepdims=True)
        loss = shares @ losses(merged) + shifts @ shifts / 2
        return loss, (weights * along).sum(axis=0) + shifts

    if merging.method == "mean":
        return weights_of(minimize(of_mean, np.zeros(len(used)), jac=True, method="L-BFGS-B").x)

    def objective(shifts: np.ndarray) -> float:
        merged = merging._replace(weights=weights_of(shifts)).apply(table)
        return shares @ losses(merged) + shifts @ shifts / 2

    # A median has no useful gradient. So its weights, and the pool's, are a power of each member's
    # loss relative to the untuned result's on the same rows (after Ray et al., 2023).
    own = np.stack([losses(members[:, place]) for place in range(len(used))], axis=1)
    prior_loss = total / counts.sum()  # one more row, for a member that is seldom present
    ratios = (counts @ (own * present) + prior_loss) / ((counts * untuned) @ present + prior_loss)
    skill = np.log(ratios).mean() - np.log(ratios)
    return weights_of(min((power * skill for power in _POWERS), key=objective))
