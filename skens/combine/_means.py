"""Combiners that carry each member to the target labels, and then pool label by label."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from skens._utils._docs import documented
from skens.combine._base import BaseCombiner
from skens.combine._docs import PARTS
from skens.combine._links import Link, for_each
from skens.combine._pooling import Combined
from skens.transport import Kernel
from skens.transport._arrays import LOG_ZERO_MASS, Array, amax, as_type, backend_of, safe_log, widen

_FLOOR = float(np.finfo(np.float32).tiny)
_REACH = 1e20  # of a kernel's row sums, and 1 / that: float32 carries probabilities within it


class _Mean(BaseCombiner):
    _wide = False  # whether a kernel needs float64

    @abstractmethod
    def _term(self, proba: Array, *, carried: bool) -> Array:
        """What a member adds to the weighted sum, from its probabilities over the targets."""

    def _finish(self, total: Array) -> Array:
        """Scores from the weighted sum; for exclusive targets, in any scale."""
        return total

    def _make_kernels(self, links: list[Link]) -> list[Kernel | None]:
        kernels = for_each(links, Link.carrier)
        self._wide = False
        for kernel in filter(None, {id(kernel): kernel for kernel in kernels}.values()):
            sums = kernel.apply(np.ones((kernel.shape[1], 1)))
            if ((sums > _REACH) | ((sums > 0) & (sums < 1 / _REACH))).any():
                self._wide = True
        return kernels

    def _combine(self, members: Any, weights: Array) -> Combined:
        if len(weights) == 1 and not (isinstance(members, list) or any(self.kernels_)):
            total = weights[0] @ self._term(members, carried=False).swapaxes(0, 1)
        else:
            total = 0
            for index, (proba, kernel) in enumerate(zip(members, self.kernels_, strict=True)):
                proba = widen(proba) if self._wide else proba
                carried = proba if kernel is None else kernel.apply_transposed(proba.T).T
                total += weights[:, index, None] * self._term(carried, carried=kernel is not None)
        scores = self._finish(total)
        if not self._exclusive:
            return Combined(scores)
        # A kernel with an empty row can lose all of a row's mass, which leaves no preference.
        scores = scores + (scores.sum(1) == 0)[:, None]
        return Combined(scores / scores.sum(1)[:, None])

    def _scalings(self, members: Any, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(safe_log(own[0], LOG_ZERO_MASS), np.zeros(len(self.classes_))) for own in members]


@documented(PARTS)
class ArithmeticCombiner(_Mean):
    """The weighted mean of the members' probabilities: a soft vote.

    A member with a `kernel` K is first carried to the targets as ``K.T @ p``. With a `cost`, each
    label's mass is shared among its cheapest targets.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from skens import ArithmeticCombiner
    >>> ArithmeticCombiner().fit_transform([[0.9, 0.1, 0.5, 0.5]])
    array([[0.7, 0.3]])
    """

    def _term(self, proba: Array, *, carried: bool) -> Array:
        return proba


@documented(PARTS)
class GeometricCombiner(_Mean):
    """The weighted geometric mean of the members' probabilities, scaled to sum to 1.

    It is sharper than the arithmetic mean, and one member can all but veto a label. An exact zero
    counts as 1e-38, so members that veto every label between them still give a result. Members
    are carried to the targets as in `ArithmeticCombiner`.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from skens import GeometricCombiner
    >>> GeometricCombiner().fit_transform([[0.9, 0.1, 0.5, 0.5]])
    array([[0.75, 0.25]])
    """

    def _term(self, proba: Array, *, carried: bool) -> Array:
        return backend_of(proba).log(proba.clip(min=_FLOOR))

    def _finish(self, total: Array) -> Array:
        return backend_of(total).exp(total - amax(total, 1)[:, None] if self._exclusive else total)


@documented(PARTS)
class MajorityCombiner(_Mean):
    """A hard vote: the weighted share of the members that put each label first.

    Of labels that tie in the vote, `predict` takes the first in `classes_`. A member with
    several best labels splits its vote among them, as a coarse one does once it is carried to the
    targets as in `ArithmeticCombiner`. On multi-label scores, a member votes for each label that
    it puts above 0.5. It can't be tuned.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from skens import MajorityCombiner
    >>> MajorityCombiner().fit_transform([[0.9, 0.1, 0.4, 0.6, 0.4, 0.6, 0.3, 0.7]])
    array([[0.25, 0.75]])
    """

    def _check_params(self) -> None:
        super()._check_params()
        if self.tune:
            raise ValueError(
                "tune=True fits a combiner by log loss, which a vote has no use for. Set "
                "tune=False, or use ArithmeticCombiner."
            )

    def _term(self, proba: Array, *, carried: bool) -> Array:
        if not self._exclusive:
            return as_type(proba > 0.5, proba)
        # Carrying a member rounds its ties apart.
        votes = as_type(proba >= amax(proba, -1)[..., None] * (1 - 1e-6 * carried), proba)
        return votes / votes.sum(-1)[..., None]

    def _finish(self, total: Array) -> Array:
        # Votes that tie must not be told apart by rounding: 0.1 + 0.2 is not 0.3.
        top = amax(total, 1)[:, None] if self._exclusive else 0.5
        return backend_of(total).where(abs(total - top) <= top * 1e-6, top, total)
