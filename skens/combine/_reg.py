"""The rule behind ``reg="auto"``."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def auto_reg(costs: Sequence[np.ndarray | int], n_targets: int) -> float:
    """A `reg` that is free of the costs' scale and doesn't blur: g / (ln M + 12).

    g is the median, over all rows, of the gap between a row's smallest cost and its next. All other
    targets together then get at most exp(-12) of the similarity of the nearest. An integer stands
    for that many rows of the default cost, whose gap is 1.
    """
    gaps = np.concatenate([np.ones(c) if isinstance(c, int) else _gaps(c) for c in costs])
    return (float(np.median(gaps)) if len(gaps) else 1.0) / (math.log(n_targets) + 12)


def _gaps(cost: np.ndarray) -> np.ndarray:
    above = cost - cost.min(axis=1, keepdims=True)
    # Costs that differ by rounding alone, as computed distances do, are ties.
    noise = 4 * np.finfo(np.float32).eps * np.abs(cost.min(axis=1, keepdims=True))
    gaps = np.where(above > noise, above, np.inf).min(axis=1)
    return gaps[gaps < np.inf]
