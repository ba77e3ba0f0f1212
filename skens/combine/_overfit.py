"""Notice when a combiner is about to learn from the rows that its members were trained on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from skens._utils._warnings import warn
from skens.combine._layout import title
from skens.combine._links import Link, for_each
from skens.combine._table import Kind, Rows

_LEAST_ROWS = 30  # with fewer, good members are often right on all
_ALMOST_NONE = 0.005  # of the rows
_SEVERAL = 8  # errors of the median member, beside which none at all is no luck


def warn_of_training_rows(
    rows: Rows, links: Sequence[Link], names: Sequence[Any], kinds: Sequence[Kind]
) -> None:
    """Warn if all members make almost no errors, or one makes none where the others do.

    That is all that can be seen from predictions alone, so silence is no proof of held-out rows.
    """
    errors = {}
    for index, carrier in enumerate(for_each(links, Link.carrier)):
        present = (rows.weights[:, index] > 0) & (rows.truth.weights > 0)
        values, y = rows.members[index][present], rows.truth.y[present]
        attributes = kinds[index] == "independent" and links[index].positions is None
        if len(y) >= _LEAST_ROWS and not attributes:
            values = values if carrier is None else carrier.apply_transposed(values.T).T
            if (count := _count_errors(values, y)) is not None:
                errors[index] = count
    direct = [index for index in errors if links[index].positions is not None]
    perfect = [index for index in direct if errors[index] == 0]
    if errors and max(errors.values()) <= _ALMOST_NONE * len(rows.truth.y):
        sign = "The members are right on all or nearly all"
    elif perfect and np.median([errors[index] for index in direct]) >= _SEVERAL:
        sign = f"Unlike the others, {title(perfect[0], names[perfect[0]])} is right on all"
    else:
        return
    warn(
        f"{sign} of the {len(rows.truth.y)} rows of X, as if they were training rows. What is "
        "learned from those is overconfident on new ones. Give held-out or out-of-fold "
        "predictions: set cv= on an ensemble in a pipeline, or give it the combiner as combiner=."
    )


def _count_errors(values: np.ndarray, y: np.ndarray) -> int | None:
    """The rows on which the truth is not among the best targets; None if all targets tie."""
    if y.ndim == 2:
        return int(((values > 0.5) != y).any(axis=1).sum())
    best = values >= values.max(axis=1, keepdims=True) * (1 - 1e-6)
    return None if best.all(axis=1).mean() > 0.5 else int((~best[np.arange(len(y)), y]).sum())
