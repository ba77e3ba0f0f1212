"""The transport plans of one row, as labelled tables."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from skens._utils._checks import is_number
from skens._utils._typing import Array
from skens.combine._links import Link
from skens.transport._arrays import LOG_ZERO_MASS, as_float, safe_log, to_numpy, widen

_MAX_ENTRIES = 2**22


def check_row(row: int, n_rows: int) -> None:
    """Require the position of one of the rows, which may count from the end."""
    if not (is_number(row, integer=True) and -n_rows <= row < n_rows):
        raise ValueError(f"row={row!r:.30} is not valid. Set row to 0 up to {n_rows - 1}.")


def plans_for_row(
    combiner: BaseEstimator, row: Array, top: int | None
) -> dict[Hashable, pd.DataFrame]:
    """Each member's plan ``diag(u) K diag(v)``; see `BaseCombiner.transport_plans`."""
    reader, pooling = combiner._reader()._replace(device=None), combiner._pooling()
    _, members, weights = next(reader.chunks(widen(to_numpy(as_float(row[None])))))
    members, classes = pooling.prepare(members, weights), combiner.classes_
    if pooling.solver is None:
        scalings = [(safe_log(p[0], LOG_ZERO_MASS), np.zeros(len(classes))) for p in members]
    else:
        scalings = pooling.solver.scalings(pooling.kernels, members, weights)
    plans = {}
    for index in np.flatnonzero(weights[0]).tolist():
        (log_u, log_v), name = scalings[index], combiner.member_names_[index]
        labels = combiner._targets if index in combiner._arrived else combiner.member_labels_[index]
        if top is None and len(labels) * len(classes) > _MAX_ENTRIES:
            raise ValueError(
                f"A whole plan has {len(labels):,} x {len(classes):,} entries. Ask for the largest "
                "flows, as with top=15."
            )
        rows = np.arange(len(labels))
        kernel = pooling.kernels[index] or Link.selection(rows, len(rows))
        if top is not None:
            rows = _largest(log_u + kernel.log_apply(log_v[:, None])[:, 0], top)
        with np.errstate(under="ignore"):
            plan = np.exp(log_u[rows, None] + kernel._log_rows(rows) + log_v)
        plan = plan if pooling.order is None else plan[:, pooling.order]
        columns = np.arange(len(classes)) if top is None else _largest(plan.sum(axis=0), top)
        frame = pd.DataFrame(plan[:, columns], index=labels[rows], columns=classes[columns])
        plans[index if name is None else name] = frame
    return plans


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:count]
