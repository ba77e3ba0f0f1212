"""L-BFGS with a preconditioner (Nocedal and Wright 2006, chapter 7), which SciPy's doesn't take.

With a good estimate of the curvature, the number of steps doesn't grow with the problem.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Preconditioner: TypeAlias = Callable[[np.ndarray], np.ndarray]

_HISTORY = 4  # steps that correct the preconditioner
_MIN_DECREASE = 1e-4  # of the decrease that the slope predicts, for a step to be accepted


class Evaluation(NamedTuple):
    """A loss with its derivatives at one point."""

    loss: float
    gradient: np.ndarray
    precondition: Preconditioner  # multiplies by an estimate of the inverse Hessian

    @classmethod
    def rejected(cls, point: np.ndarray) -> Evaluation:
        """The evaluation of a point where the loss or its derivatives are not finite."""
        return cls(np.inf, np.zeros_like(point), np.copy)


def minimize(
    objective: Callable[[np.ndarray], Evaluation], start: np.ndarray, *, tol: float, max_calls: int
) -> np.ndarray:
    """Descend from `start` until the next step would gain less than `tol` times the loss."""
    point, current = start, objective(start)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY)
    step = _newton_step(current, history)
    for _ in range(max_calls - 1):
        slope = float(np.vdot(current.gradient, step))
        if not -slope > tol * max(current.loss, 1.0):
            break
        trial = objective(point + step)
        if not (change := trial.loss - current.loss) <= _MIN_DECREASE * slope:
            # Go back to the minimum of the parabola through both points.
            step = step * max(0.1, slope / (2 * (slope - change)))
            continue
        if np.vdot(step, difference := trial.gradient - current.gradient) > 0:
            history.append((step, difference))
        point, current = point + step, trial
        step = _newton_step(current, history)
    return point


def _newton_step(at: Evaluation, history: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The two-loop recursion, over past steps `s` and the changes `y` of the gradient."""
    step, factors = -at.gradient, []
    for s, y in reversed(history):
        curvature = np.vdot(s, y)
        factors.append((alpha := np.vdot(s, step) / curvature, curvature))
        step -= alpha * y
    step = at.precondition(step)
    if history:
        s, y = history[-1]
        step *= np.vdot(s, y) / np.vdot(y, at.precondition(y))
    for (s, y), (alpha, curvature) in zip(history, reversed(factors), strict=True):
        step += (alpha - np.vdot(y, step) / curvature) * s
    return step
