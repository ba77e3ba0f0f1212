"""The validation split that a net makes for early stopping."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skens._data._data import Data
from skens._utils._seeds import derive

N_FOLDS = 10
MIN_ROWS = 100  # with fewer, the validation loss is too noisy for early stopping


class Fold(NamedTuple):
    """A validation fold. Folds with the same `seed` and different `number` hold out other rows."""

    seed: int
    number: int = 0


def split_off(data: Data, rows: np.ndarray, fold: Fold) -> tuple[np.ndarray, np.ndarray] | None:
    """Split `rows` into training and validation rows, or return None if they are too few."""
    rows = data.nonzero_rows(rows)
    if len(rows) < MIN_ROWS:
        return None
    repeat, number = divmod(fold.number, N_FOLDS)
    rng = np.random.default_rng(derive(fold.seed, repeat))
    if data.groups is None:
        held_out = _by_rows(data, rows, number, rng)
    else:
        held_out = _by_groups(data.groups[rows], number, rng)
    if not 0 < held_out.sum() < len(rows) / 2:
        return None
    return rows[~held_out], rows[held_out]


def _by_rows(data: Data, rows: np.ndarray, number: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of one row in ten, stratified by the target.

    Stacked training needs all folds to have the same size, so a few rows belong to two folds.
    """
    y = data.y[rows] if data.y.ndim == 1 else data.y[rows, 0]
    order = rng.permutation(len(rows))
    if data.task == "multiclass":  # the only row of a class must be trained on
        order = order[np.bincount(y)[y[order]] > 1]
    rest, order = np.split(order, [len(order) % N_FOLDS])
    strata = rng.permuted(order[np.argsort(y[order], kind="stable")].reshape(-1, N_FOLDS), axis=1)
    held_out = np.zeros(len(rows), bool)
    held_out[strata[:, number]] = True
    # A fold that gets none of the remaining rows borrows one from the previous fold.
    if len(rest) and len(strata):
        borrowed = strata[len(strata) // 2, number - 1]
        held_out[rest[number] if number < len(rest) else borrowed] = True
    return held_out


def _by_groups(groups: np.ndarray, number: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of whole groups, assigned largest first to the smallest fold."""
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = rng.permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    order = order[2 * sizes[order] < len(groups)]  # a group with half of all rows is trained on
    folds, totals = np.full(len(sizes), -1), [0] * max(1, min(N_FOLDS, len(order)))
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        folds[group] = smallest = totals.index(min(totals))
        totals[smallest] += size
    return folds[codes] == number % len(totals)
