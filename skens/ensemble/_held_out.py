"""Predictions for the rows that the members did not train on, from which an ensemble calibrates."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skens._data._data import Data
from skens.ensemble._distributions import Distribution, distribution_of, predict_alone
from skens.ensemble._folds import Fold
from skens.ensemble._members import ByFold, Members

_MAX_ROWS, _MIN_ROWS, _MAX_VALUES = 10_000, 1000, 2**20
_DISAGREEMENT_ROWS = 500


class HeldOut(NamedTuple):
    """An estimator, and rows that it did not train on."""

    member: int
    estimator: BaseEstimator
    rows: np.ndarray


def of_folds(fitted: ByFold, folds: list[Fold]) -> list[HeldOut]:
    """Each fold's estimators, with its test rows."""
    return [
        HeldOut(member, result.estimator, test)
        for fold, (_, test) in enumerate(folds)
        for member, result in fitted[fold].items()
    ]


def of_members(members: Members, data: Data) -> list[HeldOut]:
    """The rows that each member did not draw, or stopped early on. Empty if a member has none."""
    found = []
    for member, (estimator, drawn) in enumerate(
        zip(members.estimators, members.samples, strict=True)
    ):
        rows = getattr(estimator, "held_out_rows_", ())
        if drawn is not None and data.groups is None:  # a draw of rows splits the groups
            rows = np.setdiff1d(np.arange(len(data)), drawn)
        found.append(HeldOut(member, estimator, np.asarray(rows, np.intp)))
    return found if all(len(each.rows) for each in found) else []


def sample_rows(members: Members, held_out: list[HeldOut], data: Data) -> np.ndarray:
    """A bounded number of the rows that some member with a weight has held out."""
    weights, covered = members.ensemble._aggregation().weights, np.zeros(len(data), bool)
    for each in held_out:
        covered[each.rows] |= weights[each.member] > 0
    rows = data.nonzero_rows(np.flatnonzero(covered))
    size = np.clip(_MAX_VALUES // sum(map(len, members.labels)), _MIN_ROWS, _MAX_ROWS)
    return np.sort(np.random.default_rng(0).permutation(rows)[:size])


def predict_held_out(
    members: Members, held_out: list[HeldOut], data: Data, rows: np.ndarray
) -> list[Distribution]:
    """Each member's prediction for `rows`, which is NaN where it has trained on a row."""
    predictions = []
    for member, labels in enumerate(members.labels):
        totals, counts = [np.zeros((len(rows), len(labels)))], np.zeros(len(rows))
        for each in (each for each in held_out if each.member == member):
            if not (places := np.isin(rows, each.rows)).any():
                continue
            output = predict_alone(members, each.estimator, data.inputs, rows[places])
            parts = [
                p for p in distribution_of(each.estimator, output, len(labels)) if p is not None
            ]
            totals += [np.zeros((len(rows), *part.shape[1:])) for part in parts[len(totals) :]]
            for total, part in zip(totals, parts, strict=True):
                total[places] += part
            counts += places
        counts[counts == 0] = np.nan
        predictions.append(Distribution(*((total.T / counts).T for total in totals)))
    return predictions


def optimism(members: Members, held_out: list[HeldOut], n_rows: int) -> float:
    """The share by which choices made on the held-out rows have lowered their squared error.

    As in Akaike's criterion, it is 2 / n for each choice made on n rows: a member's number of
    epochs, and each free weight of the members.
    """
    stopped = [(getattr(each.estimator, "held_out_rows_", ()), each.rows) for each in held_out]
    shares = [2 / max(len(rows), len(own)) if len(own) else 0.0 for own, rows in stopped]
    ensemble = members.ensemble
    learns = hasattr(ensemble, "weights_") or getattr(members.combiner, "tune", False)
    return float(np.mean(shares)) + learns * 2 * (len(members.names) - 1) / n_rows


def excess_errors(
    members: Members, held_out: list[HeldOut], data: Data, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By how much the few estimators that hold a row out differ from the whole ensemble.

    That difference adds to their squared error. It can't be measured on their own rows, which the
    others know, so it is measured between estimators that have all trained on a row. They agree
    more there than on a new row, which errs toward wide intervals.

    Returns some places in `rows`, the squared difference there, and the estimators' variance.
    """
    places = np.unique(np.linspace(0, len(rows) - 1, _DISAGREEMENT_ROWS).astype(int))
    outputs = np.stack(list(members.outputs(data.inputs, rows[places], members.predict_one)))
    by_id = {id(each.estimator): each.rows for each in held_out}
    held = np.array([np.isin(rows[places], by_id.get(id(e), ())) for e in members.estimators])
    weights = members.estimator_weights(members.ensemble._aggregation().weights)[:, None]
    others = np.random.default_rng(0).permutation(held, axis=1)  # who holds out another row

    def mean(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        total = (weights * mask).sum(axis=0)
        return np.einsum("en,enk->nk", weights * mask / np.where(total, total, np.nan), values)

    center = mean(outputs, ~held)
    difference = mean(outputs, others & ~held) - center
    return places, difference**2, mean((outputs - center) ** 2, ~held)
