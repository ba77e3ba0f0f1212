"""Find the columns that are no member's: an id, the labels, a CSV file's index, or rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from skens._utils._checks import preview
from skens._utils._warnings import warn
from skens.combine._layout import SUM_TOLERANCE, row_totals
from skens.combine._table import Table

_STEADY = 0.9  # the share of rows that must add up
_USUAL_MEMBERS = 20


def check_strays(sample: np.ndarray, names: Sequence[Any] | None, *, independent: bool) -> None:
    """Refuse a table that can't be read as it is, but could be without some columns."""
    if len(sample) < 2:
        return
    whole = _holds_whole_numbers(sample)
    large = whole & (np.abs(sample) > 1).any(axis=0)
    varying = whole & (sample != sample[0]).any(axis=0) & ~np.isnan(sample).all(axis=0)
    odd_names = _lacks_member(names, len(whole))
    # Labels of 0 and 1 look like hard votes, so try the first and last column before all such.
    ends = [large | (varying & (np.arange(len(whole)) == at)) for at in (0, len(whole) - 1)]
    for stray in [large] if independent else [odd_names, large, *ends, large | varying]:
        rest = sample[:, ~stray]
        if not stray.any() or rest.shape[1] < 2 or ((rest < 0) | (rest > 1 + SUM_TOLERANCE)).any():
            continue
        if independent or (_adds_up(rest) and not _adds_up(sample)):
            raise _error(stray, names)


def check_named_scores(sample: np.ndarray, names: Sequence[Any] | None) -> None:
    """Refuse ids and labels among named independent scores, where no sum would give them away."""
    odd, whole = _lacks_member(names, sample.shape[1]), _holds_whole_numbers(sample)
    if odd.any() and whole[odd].all() and not whole.all():
        raise _error(odd, names)


def warn_of_members_first(table: Table) -> None:
    """Warn of a 3-D table that has as many members as tables have rows, and as few rows."""
    n_rows, n_members = len(table.values), table.values.shape[1] // (table.depth or 1)
    if table.depth and 1 < n_rows <= _USUAL_MEMBERS < n_members:
        warn(
            f"X is read as {n_rows} rows of {n_members} members. If it holds {n_rows} members, "
            "stack them with np.stack(..., axis=1)."
        )


def _holds_whole_numbers(sample: np.ndarray) -> np.ndarray:
    return ((sample == sample.round()) & ~np.isinf(sample) | np.isnan(sample)).all(axis=0)


def _lacks_member(names: Sequence[Any] | None, width: int) -> np.ndarray:
    """Which names are not of the form member__label, if at least half are."""
    odd = np.array(
        [n[-1] == "" if isinstance(n, tuple) else "__" not in str(n) for n in names or ()]
    )
    return odd if names and odd.mean() <= 0.5 else np.zeros(width, dtype=bool)


def _adds_up(sample: np.ndarray) -> bool:
    totals = row_totals(sample)
    count = round(float(np.median(totals))) if len(totals) else 0
    return count > 0 and np.mean(np.abs(totals - count) <= SUM_TOLERANCE) > _STEADY


def _error(stray: np.ndarray, names: Sequence[Any] | None) -> ValueError:
    found = [at if names is None else names[at] for at in np.flatnonzero(stray).tolist()]
    return ValueError(
        f"The columns {preview(found)} of X look like an id or the labels, and not like a member's "
        "probabilities. Drop them, or make them the index, as pd.read_csv(..., index_col=0) does."
    )
