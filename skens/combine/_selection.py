"""Greedy ensemble selection with replacement (Caruana et al., 2004)."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

Score = Callable[[np.ndarray], float]  # of weights that sum to 1; higher is better

_ROUNDS = 20
# On few rows the best member is largely the luckiest. So selection starts from the mean of the
# several best, about this many divided by the rows, if that scores nearly as well as the best.
_START_ROWS, _MAX_START, _TOLERANCE = 1000, 5, 0.03


def select(
    score: Score, n_members: int, n_rows: int, max_members: int | None, deadline: float = math.inf
) -> np.ndarray:
    """Weights that sum to 1, of which at most `max_members` are above zero.

    Each round adds the member that raises the score most, and the best round's weights are kept.
    """

    def scores_of(counts: np.ndarray) -> np.ndarray:
        scores = np.array([score(each / each.sum()) for each in counts])
        return np.where(np.isnan(scores), -math.inf, scores)

    unit = np.eye(n_members)
    most = min(_START_ROWS // n_rows, _MAX_START, n_members // 2, max_members or n_members)
    starts = unit[np.argsort(-scores_of(unit), kind="stable")[: max(1, most)]].cumsum(axis=0)
    scores = scores_of(starts)
    start = np.flatnonzero(scores >= scores[0] - _TOLERANCE * abs(scores[0]))[-1]
    best, best_score = (counts := starts[start]), scores[start]
    for _ in range(_ROUNDS):
        if time.time() > deadline:
            break
        options = counts + (unit[counts > 0] if np.count_nonzero(counts) == max_members else unit)
        scores = scores_of(options)
        counts = options[scores.argmax()]
        if scores.max() > best_score:
            best, best_score = counts, scores.max()
    return best / best.sum()
