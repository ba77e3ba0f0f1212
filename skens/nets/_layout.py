"""Compute the column statistics of a `TableEmbedding`. None of them depends on y."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from skens._table._encoder import TableEncoder
from skens._utils._checks import preview
from skens._utils._warnings import warn

Layout = dict[str, np.ndarray]

_MIN_BINS = 4
_TOTAL_BINS = 1536  # over all columns; a wider table gets fewer for each, and then none
_MAX_ONE_HOT = 32  # levels of each categorical column
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 2**21, 512
_PRIOR_COUNT = 10  # a level with this many rows has its embedding shrunk by half


def find_layout(
    matrix: np.ndarray, rows: np.ndarray, encoder: TableEncoder, max_bins: int, *, partial: bool
) -> Layout:
    """Compute the statistics of some rows of an encoded table.

    With `partial` more rows will follow, so a constant column may still vary.
    """
    layout: Layout = {}
    is_categorical, names = encoder._is_categorical, encoder._output_labels
    if len(numbers := np.flatnonzero(~is_categorical)):
        size = min(len(rows), max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // len(numbers)))
        picked = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
        sample = np.asarray(matrix[np.ix_(picked, numbers)], np.float64)
        layout |= _numbers(sample.T, [names[i] for i in numbers], max_bins, partial)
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


def _numbers(columns: np.ndarray, names: list[Hashable], max_bins: int, partial: bool) -> Layout:
    present = [np.sort(column[~np.isnan(column)]) for column in columns]
    scalings = [_scaling(*pair, partial) for pair in zip(present, names, strict=True)]
    center, factor = np.transpose(scalings)
    flagged = np.flatnonzero([0 < len(values) < columns.shape[1] for values in present])
    binned = np.flatnonzero([np.count_nonzero(np.diff(values)) > 1 for values in present])
    layout = {"number_scaling": np.stack([center, factor]), "flagged": flagged}
    n_bins = min(max_bins, _TOTAL_BINS // max(1, len(binned)))
    if n_bins >= min(max_bins, _MIN_BINS) > 0 and len(binned):
        bins = [_bins((present[i] - center[i]) * factor[i], n_bins) for i in binned]
        width = max(each.shape[1] for each in bins)
        padded = [np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in bins]
        layout |= {"binned": binned, "bins": np.stack(padded, axis=1)}
    return layout


def _scaling(values: np.ndarray, name: Hashable, partial: bool) -> tuple[float, float]:
    """Return the center of sorted values, and the factor that brings them to unit scale."""
    if not len(values):
        return 0.0, float(partial)
    low, q1, center, q3, high = values[np.linspace(0, len(values) - 1, 5).round().astype(int)]
    if high - low <= max(1e-14 * abs(center), 1e-30):
        return center, partial / max(abs(center), 1)
    if np.count_nonzero(np.diff(values)) == 1:
        center, spread = values.mean(), high - low
    elif q3 > q1:
        spread = q3 - q1
    else:
        spread = 2 * values.std()
    if spread < 1e-5 * abs(center):
        warn(
            f"Feature {name!r} of X varies by {spread:.2g} around {center:.2g}, which float32 "
            "can't resolve. Subtract that value, or put a StandardScaler before the net."
        )
    return center, 1 / max(spread, 1e-7 * abs(center), 1e-30)


def _bins(values: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the slope, offset and mean of each bin's ramp, for sorted values.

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
    """Lay out the one-hot features. `counts` has each column's unknown levels first."""
    found = [
        (column, level, rows[level + 1] / rows.sum())
        for column, rows in counts.items()
        for level in range(min(len(rows) - 1, _MAX_ONE_HOT))
    ]
    table = np.array(found).reshape(-1, 3)
    return {"indicators": table[:, :2].T.astype(np.int64), "indicator_means": table[:, 2]}


def _levels(counts: dict[int, np.ndarray]) -> Layout:
    places, tables, first_row = [], [], 0
    for column, rows in counts.items():
        if len(rows) - 1 <= _MAX_ONE_HOT:
            continue
        sizes = np.r_[1, rows[1:]].clip(1)  # an unknown level is taken to have one row
        logs = np.log(sizes) - np.average(np.log(sizes), weights=rows)
        spread = np.sqrt(np.average(logs**2, weights=rows))
        shrinkage = np.r_[0, sizes[1:] / (sizes[1:] + _PRIOR_COUNT)]
        tables.append(np.column_stack([0.3 * logs / max(spread, 0.3), shrinkage]))
        places.append((column, first_row, len(rows) - 1))
        first_row += len(rows)
    if not places:
        return {}
    return {"level_columns": np.array(places).T, "level_counts": np.vstack(tables)}
