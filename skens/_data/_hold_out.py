"""The rows that a net holds out by itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skens._data._data import Data
from skens._utils._seeds import derive

N_FOLDS = 10
LEAST_ROWS = 100  # with fewer, a fold's loss is too noisy to choose an epoch by


class Fold(NamedTuple):
    """Which rows a net holds out. Nets with one `seed` and other `number`s hold out other rows."""

    seed: int
    number: int = 0


def split_off(data: Data, rows: np.ndarray, fold: Fold) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows to train on and those to stop on, or None if there are too few of `rows`."""
    rows = rows if data.weights is None else rows[data.weights[rows] > 0]
    if len(rows) < LEAST_ROWS:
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
    """A mask of one row in ten, in the order of the targets, so that a fold is like the whole.

    All folds have one size, which a stack needs; so a few rows are in two of them.
    """
    y = data.y[rows] if data.y.ndim == 1 else data.y[rows, 0]
    order = rng.permutation(len(rows))
    if data.task == "multiclass":  # the only row of a class must be trained on
        order = order[np.bincount(y)[y[order]] > 1]
    rest, order = np.split(order, [len(order) % N_FOLDS])
    tens = rng.permuted(order[np.argsort(y[order], kind="stable")].reshape(-1, N_FOLDS), axis=1)
    held_out = np.zeros(len(rows), bool)
    held_out[tens[:, number]] = True
    if len(rest) and len(tens):  # a fold that gets none of the rest shares a row of its neighbour
        held_out[rest[number] if number < len(rest) else tens[len(tens) // 2, number - 1]] = True
    return held_out


def _by_groups(groups: np.ndarray, number: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of whole groups. The largest go first, each to the fold that has the fewest rows."""
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = rng.permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    order = order[2 * sizes[order] < len(groups)]  # a group with half of all rows is trained on
    folds, totals = np.full(len(sizes), -1), [0] * max(1, min(N_FOLDS, len(order)))
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        folds[group] = emptiest = totals.index(min(totals))
        totals[emptiest] += size
    return folds[codes] == number % len(totals)
