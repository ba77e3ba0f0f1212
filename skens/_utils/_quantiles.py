"""Quantile functions that are known at a few levels.

Between and beyond those levels a quantile function is taken to be linear in the standard normal's.
That is exact for a normal distribution, and gives any other normal tails.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from skens._utils._checks import is_number, preview
from skens._utils._typing import ArrayLike

#: The levels of a quantile net by default.
LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.975, 0.99)
_DIGITS = 12  # so that (1 - 0.9) / 2 is 0.05
_GRID = ndtri((np.arange(2000) + 0.5) / 2000)  # equally likely values, for moments
_GRID /= _GRID.std()


def check_levels(levels: ArrayLike, name: str = "levels") -> np.ndarray:
    """Return one level or a list of them as an array, in the given order."""
    given = np.atleast_1d(np.asarray(levels, dtype=object))
    if given.ndim != 1 or not len(given) or not all(map(is_number, given)):
        raise ValueError(
            f"{name}={levels!r:.60} is not valid. Give a list of numbers between 0 and 1, such as "
            "[0.05, 0.5, 0.95]."
        )
    values = given.astype(np.float64).round(_DIGITS)
    if len(outside := values[~((values > 0) & (values < 1))]):
        raise ValueError(
            f"{name} has {preview(outside)}, but a level must lie strictly between 0 and 1. "
            "Divide percentages by 100, and leave out 0 and 1."
        )
    return values


def default_levels(count: int) -> ArrayLike:
    """`count` levels that reach from 0.05 to 0.95, or further if there are enough."""
    if count == len(LEVELS):
        return LEVELS
    end = ndtri(0.95 if count < 6 else 0.99)
    return ndtr(np.linspace(-end, end, count)).round(6)


def check_confidence(level: float, name: str = "confidence_level") -> None:
    """Require a number strictly between 0 and 1."""
    if not (is_number(level) and 0 < level < 1):
        raise ValueError(
            f"{name}={level!r} is not valid. Set it to a number between 0 and 1, such as 0.9."
        )


def interval_levels(confidence_level: float) -> np.ndarray:
    """The levels of the two ends of a central interval."""
    check_confidence(confidence_level)
    return check_levels([(1 - confidence_level) / 2, (1 + confidence_level) / 2])


def interpolation(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The matrix from values at the sorted points `known` to those at `wanted`, by lines."""
    if len(known) == 1:
        return np.ones((1, len(wanted)))
    right = np.searchsorted(known, wanted).clip(1, len(known) - 1)
    share = (wanted - known[right - 1]) / (known[right] - known[right - 1])
    matrix, columns = np.zeros((len(known), len(wanted))), np.arange(len(wanted))
    matrix[right - 1, columns], matrix[right, columns] = 1 - share, share
    return matrix


def to_levels(known: ArrayLike, wanted: ArrayLike) -> np.ndarray:
    """The matrix from the quantiles at the sorted levels `known` to those at `wanted`."""
    return interpolation(ndtri(known), ndtri(wanted))


def to_mean(levels: ArrayLike) -> np.ndarray:
    """The vector whose product with the quantiles at `levels` is the mean."""
    return interpolation(ndtri(levels), _GRID).mean(axis=1)


def variance_of(quantiles: np.ndarray, levels: ArrayLike) -> np.ndarray:
    """The variance, from quantiles on the last axis."""
    matrix = interpolation(ndtri(levels), _GRID)
    centered = quantiles - (quantiles @ matrix.mean(axis=1))[..., None]
    return ((centered @ (matrix @ matrix.T / len(_GRID))) * centered).sum(axis=-1)


def pinball(errors: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Twice the pinball loss of y minus its quantiles, averaged over the levels on the last axis.

    For levels that are symmetric around the median, this is the weighted interval score.
    """
    return (abs(errors) + (2 * levels - 1) * errors).mean(-1)
