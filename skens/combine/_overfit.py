"""Warn of rows that a combiner would overfit: the members' training rows, or a single class."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skens._utils._warnings import warn
from skens.combine._links import Link
from skens.combine._targets import LabelledRows
from skens.transport._inputs import map_distinct

_MIN_ROWS = 30  # with fewer, good members are often right on all
_LOW_ERROR_RATE = 0.005  # of the rows
_MANY_ERRORS = 8  # if the median member makes this many errors, a perfect one is suspect


def warn_of_overfitting(rows: LabelledRows, links: Sequence[Link], *, held_out: bool) -> None:
    """Warn of one class, or if all members make almost no errors, or one none where others do.

    Predictions alone reveal no more than that, so no warning does not prove held-out rows.
    """
    if len(np.unique(rows.y_true.values[rows.y_true.weights > 0])) == 1:
        warn(
            "y holds only one class, so what is learned from it favours that class on every row. "
            "Give rows of several classes, or leave tune and learn_cost out."
        )
    if held_out:
        return
    errors = {}
    for index, kernel in enumerate(map_distinct(Link.mean_kernel, links)):
        present = (rows.weights[:, index] > 0) & (rows.y_true.weights > 0)
        values, y = rows.members[index][present], rows.y_true.values[present]
        attributes = rows.reader.kinds[index] == "independent" and links[index].positions is None
        if len(y) >= _MIN_ROWS and not attributes:
            values = values if kernel is None else kernel.apply_transposed(values.T).T
            if (count := _count_errors(values, y)) is not None:
                errors[index] = count
    direct = [index for index in errors if links[index].positions is not None]
    perfect = [index for index in direct if errors[index] == 0]
    if errors and max(errors.values()) <= _LOW_ERROR_RATE * len(rows.y_true.values):
        sign = "The members are right on all or nearly all"
    elif perfect and np.median([errors[index] for index in direct]) >= _MANY_ERRORS:
        sign = f"Unlike the others, {rows.reader.title(perfect[0])} is right on all"
    else:
        return
    warn(
        f"{sign} of the {len(rows.weights)} rows of X, as if they were training rows. What is "
        "learned from those is overconfident on new ones. Give held-out or out-of-fold "
        "predictions: set cv= on an ensemble in a pipeline, or give it the combiner as combiner=."
    )


def _count_errors(values: np.ndarray, y: np.ndarray) -> int | None:
    """Count the rows whose true label is not among the best targets; None if all targets tie."""
    if y.ndim == 2:
        return int(((values > 0.5) != y).any(axis=1).sum())
    best = values >= values.max(axis=1, keepdims=True) * (1 - 1e-6)
    return None if best.all(axis=1).mean() > 0.5 else int((~best[np.arange(len(y)), y]).sum())
