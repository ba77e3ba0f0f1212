"""Greedy ensemble selection with replacement (Caruana et al., 2004)."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

Score = Callable[[np.ndarray], float]  # of weights that sum to 1; higher is better

_ROUNDS = 20


def select(
    score: Score,
    n_members: int,
    max_members: int | None,
    rng: np.random.Generator,
    deadline: float = math.inf,
) -> np.ndarray:
    """Weights that sum to 1, of which at most `max_members` are above zero."""
    return _greedy(score, np.arange(n_members), n_members, max_members, deadline)


def _greedy(
    score: Score, allowed: np.ndarray, n_members: int, max_members: int | None, deadline: float
) -> np.ndarray:
    """Add the member that raises the score most, again and again, and return the best prefix."""
    counts, unit = np.zeros(n_members), np.eye(n_members)
    best, best_score = unit[allowed[0]], -math.inf
    for size in range(1, _ROUNDS + 1):
        if np.count_nonzero(counts) == max_members:
            allowed = np.flatnonzero(counts)
        scores = np.array([score((counts + unit[member]) / size) for member in allowed])
        scores[np.isnan(scores)] = -math.inf
        counts[allowed[scores.argmax()]] += 1
        if scores.max() >= best_score:
            best, best_score = counts / size, scores.max()
        if time.time() > deadline:
            break
    return best
