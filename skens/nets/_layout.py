"""The statistics of a table's columns from which a `TableEmbedding` is made. None uses y."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from skens._table._encoder import TableEncoder
from skens._utils._checks import preview
from skens._utils._warnings import warn
from skens.nets import _defaults

Layout = dict[str, np.ndarray]

_LEAST_BINS = 4
_BINS_IN_ALL = 1536  # over all columns; a wider table gets fewer for each, and then none
_MOST_INDICATORS = 32  # for each category
_SAMPLE_VALUES, _LEAST_SAMPLE_ROWS = 2**21, 512
_TRUSTED_COUNT = 10  # of a level's rows, at which its embedding has half its full size


def find_layout(
    matrix: np.ndarray, rows: np.ndarray, encoder: TableEncoder, *, more_to_come: bool
) -> Layout:
    """The layout for some rows of an encoded table.

    With `more_to_come` they are the start of a stream, in which a constant column may yet vary.
    """
    layout: Layout = {}
    is_categorical, names = encoder._is_categorical, encoder._output_labels
    if len(numbers := np.flatnonzero(~is_categorical)):
        size = min(len(rows), max(_LEAST_SAMPLE_ROWS, _SAMPLE_VALUES // len(numbers)))
        picked = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
        sample = np.asarray(matrix[np.ix_(picked, numbers)], np.float64)
        most_bins = _defaults.most_bins(len(rows))
        layout |= _numbers(sample.T, [names[i] for i in numbers], most_bins, more_to_come)
        layout["number_columns"] = numbers
    counts = {
        column: np.bincount(matrix[rows, column].astype(np.intp) + 1)
        for column in np.flatnonzero(is_categorical).tolist()
    }
    layout |= _indicators(counts) | _levels(counts)
    if not (layout := {name: values for name, values in layout.items() if values.size}):
        raise ValueError(
            f"No value repeats in the text columns {preview(names)} of X, and it has no others, so "
            "there is nothing to learn from. If X comes from a file, check read_csv's sep=."
        )
    return layout


def _numbers(
    columns: np.ndarray, names: Sequence[Any], most_bins: int, more_to_come: bool
) -> Layout:
    present = [np.sort(column[~np.isnan(column)]) for column in columns]
    center, factor = np.array(
        [_scaling(*pair, more_to_come) for pair in zip(present, names, strict=True)]
    ).T
    flagged = np.flatnonzero([0 < len(values) < columns.shape[1] for values in present])
    binned = np.flatnonzero([np.count_nonzero(np.diff(values)) > 1 for values in present])
    layout = {"number_scaling": np.stack([center, factor]), "flagged": flagged}
    n_bins = min(most_bins, _BINS_IN_ALL // max(1, len(binned)))
    if n_bins >= _LEAST_BINS and len(binned):
        bins = [_bins((present[i] - center[i]) * factor[i], n_bins) for i in binned]
        most = max(each.shape[1] for each in bins)
        padded = [np.pad(each, ((0, 0), (0, most - each.shape[1]))) for each in bins]
        layout |= {"binned": binned, "bins": np.stack(padded, axis=1)}
    return layout


def _scaling(values: np.ndarray, name: Any, more_to_come: bool) -> tuple[float, float]:
    """The center of some sorted values, and the factor that brings them to unit scale."""
    if not len(values):
        return 0.0, float(more_to_come)
    least, low, center, high, most = values[np.linspace(0, len(values) - 1, 5).round().astype(int)]
    if most - least <= max(1e-14 * abs(center), 1e-30):
        return center, more_to_come / max(abs(center), 1)
    if np.count_nonzero(np.diff(values)) == 1:
        center, spread = values.mean(), most - least
    elif high > low:
        spread = high - low
    else:
        spread = 2 * values.std()
    if spread < 1e-5 * abs(center):
        warn(
            f"Feature {name!r} of X varies by {spread:.2g} around {center:.2g}, which float32 "
            "can't resolve. Subtract that value, or put a StandardScaler before the net."
        )
    return center, 1 / max(spread, 1e-7 * abs(center), 1e-30)


def _bins(values: np.ndarray, n_bins: int) -> np.ndarray:
    """The slope, offset and mean of each bin's ramp, for sorted values.

    The edges are quantiles, in which a value that many rows share counts for less. Otherwise a
    column that is mostly zero would get hardly any bins.
    """
    distinct, counts = np.unique(values.clip(-1e9, 1e9).round(4), return_counts=True)
    mass = np.cumsum(np.sqrt(counts))
    edges = distinct
    if len(distinct) > n_bins + 1:
        places = np.searchsorted(mass, np.linspace(0, mass[-1], n_bins + 1))
        edges = np.unique(distinct[places.clip(max=len(distinct) - 1)])
    slope = 1 / np.diff(edges)
    offset = -edges[:-1] * slope
    mean = counts @ np.clip(distinct[:, None] * slope + offset, 0, 1) / len(values)
    return np.stack([slope, offset, mean])


def _indicators(counts: dict[int, np.ndarray]) -> Layout:
    """`counts` has for each column the rows of its unknown levels, and then of each level."""
    found = [
        (column, level, rows[level + 1] / rows.sum())
        for column, rows in counts.items()
        for level in range(min(len(rows) - 1, _MOST_INDICATORS))
    ]
    table = np.array(found).reshape(-1, 3)
    return {"indicators": table[:, :2].T.astype(np.int64), "indicator_means": table[:, 2]}


def _levels(counts: dict[int, np.ndarray]) -> Layout:
    places, tables, first_row = [], [], 0
    for column, rows in counts.items():
        if len(rows) - 1 <= _MOST_INDICATORS:
            continue
        own = np.r_[1, rows[1:]].clip(1)  # an unknown level is taken to have one row
        logs = np.log(own) - np.average(np.log(own), weights=rows)
        spread = np.sqrt(np.average(logs**2, weights=rows))
        trust = np.r_[0, own[1:] / (own[1:] + _TRUSTED_COUNT)]
        tables.append(np.column_stack([0.3 * logs / max(spread, 0.3), trust]))
        places.append((column, first_row, len(rows) - 1))
        first_row += len(rows)
    if not places:
        return {}
    return {"level_columns": np.array(places).T, "level_counts": np.vstack(tables)}
