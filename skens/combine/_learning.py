"""Estimate from labelled rows how each member's labels relate to the targets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skens._utils._memory import check_fits
from skens.combine._links import Link
from skens.combine._targets import FOLDS, LabelledRows
from skens.costs import AttributeTable, Similarity

_PRIOR_ROWS = 10.0  # pseudo-counts per label that follow the given cost
_SPREAD_ROWS = 0.3  # pseudo-counts that are spread evenly, so that no target is ruled out
_EM_STEPS = 50
_MAX_ENTRIES = 2**25
_COPIES = 6  # of a kernel, while it is estimated


def check_memory(priors: Sequence[Link], *, tune: bool) -> None:
    """Refuse kernels that are too large to learn. Tuning holds a set of them for each fold too."""
    advice = "Build a sparse cost with skens.costs, and fit its reg with tune=True."
    shapes = [prior.relation.shape for prior in priors]
    sizes = [n_labels * n_targets for n_labels, n_targets in shapes]
    index = int(np.argmax(sizes))
    what = f"{shapes[index][0]:,} x {shapes[index][1]:,} entries for member {index}"
    if sizes[index] > _MAX_ENTRIES:
        raise ValueError(f"learn_cost=True would estimate {what}. {advice}")
    held = (1 + FOLDS * tune) * sum(sizes) + _COPIES * sizes[index]
    check_fits(8 * held, None, f"learn_cost=True, with {what},", advice)


def learn_links(rows: LabelledRows, priors: Sequence[Link]) -> list[Link]:
    """A link for each member: the kernel under which it best predicts y, near its prior."""
    links = []
    for index, prior in enumerate(priors):
        values, y = rows.members[index], rows.y_true.values
        weights = rows.y_true.weights * (rows.weights[:, index] > 0)
        if y.ndim == 1 and rows.reader.kinds[index] == "independent":
            links.append(Link(_attribute_table(values, y, weights, prior)))
        else:
            links.append(Link(Similarity(_kernel(values, y, weights, prior.dense()))))
    return links


def link_raw_scores(rows: LabelledRows, n_classes: int) -> Link:
    """Relate each column of a single member to the classes, by its mean in each class."""
    weights = np.eye(n_classes)[rows.y_true.values] * rows.y_true.weights[:, None]
    mass = (rows.members[0].T @ weights) / weights.sum(axis=0).clip(min=1e-300) + 1e-9
    return Link(Similarity(mass / mass.sum(axis=1, keepdims=True)))


def _kernel(
    values: np.ndarray, y: np.ndarray, weights: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """The K for which ``values @ K`` is most likely to give y, by expectation-maximisation.

    Counting ``values.T @ y`` instead would blur a calibrated member by its own doubt a second time.
    Here each true label is shared among the member's labels that could have led to it.
    """
    n_targets = prior.shape[1]
    totals = prior.sum(axis=1, keepdims=True)
    prior = np.divide(prior, totals, out=np.zeros_like(prior), where=totals > 0)
    informative = np.ptp(prior, axis=1, keepdims=True) > 0
    counts = _PRIOR_ROWS * informative * prior + _SPREAD_ROWS / n_targets
    row, target = (np.arange(len(y)), y) if y.ndim == 1 else np.nonzero(y)
    order = np.argsort(target, kind="stable")
    present, starts = np.unique(target[order], return_index=True)
    row, target = row[order], target[order]
    given, exposure = values[row], (weights @ values + counts.sum(axis=1))[:, None]
    kernel = (counts / counts.sum(axis=1, keepdims=True) + 1 / n_targets) / 2
    for _ in range(_EM_STEPS):
        shares = given * kernel.T[target]
        shares *= (weights[row] / shares.sum(axis=1).clip(min=1e-300))[:, None]
        kernel = counts.copy()
        kernel[:, present] += np.add.reduceat(shares, starts).T if len(row) else 0
        kernel /= kernel.sum(axis=1, keepdims=True) if y.ndim == 1 else exposure
    return kernel


def _attribute_table(
    values: np.ndarray, y: np.ndarray, weights: np.ndarray, prior: Link
) -> AttributeTable:
    """Each class's mean scores, for a member that scores its labels independently."""
    if isinstance(prior.relation, AttributeTable):
        table, likelihood = prior.relation.to_numpy(), prior.relation.likelihood
    else:
        table, likelihood = prior.dense(), True
        table = table / table.max(axis=0).clip(min=1e-300)
    strength = _PRIOR_ROWS / 5 if np.ptp(table) > 0 else 0.0
    sums = np.zeros(table.shape[::-1])
    np.add.at(sums, y, values * weights[:, None])
    counts = np.bincount(y, weights, minlength=table.shape[1])
    table = (sums.T + strength * table + _SPREAD_ROWS / 2) / (counts + strength + _SPREAD_ROWS)
    return AttributeTable(table.clip(max=1.0), likelihood=likelihood)
