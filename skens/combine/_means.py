"""The arithmetic mean, the geometric mean and the majority vote."""

from __future__ import annotations

import numpy as np

from skens._utils._docs import documented
from skens._utils._typing import Array
from skens.combine._base import BaseCombiner
from skens.combine._docs import PARTS
from skens.transport._arrays import amax, as_type, backend_of

_FLOOR = float(np.finfo(np.float32).tiny)
_TIE = 1e-6  # relative difference below which two scores count as equal


def _weighted_sum(values: Array, weights: Array) -> Array:
    """``(weights * values).sum(1)``; for NumPy, without the temporary array."""
    if not isinstance(values, np.ndarray):  # matmul would tie a graph traced on one row to one row
        return (weights * values).sum(1)
    if values.strides[0] < values.strides[2]:
        return np.einsum("ijk,ijk->ik", weights, values)  # matmul is slow on column-major input
    return (weights.swapaxes(1, 2) @ values)[:, 0]


@documented(PARTS)
class ArithmeticCombiner(BaseCombiner):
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

    def pool(self, proba: Array, weights: Array) -> Array:
        """The weighted mean over the members; see `skens.base.BaseCombiner.pool`."""
        return _weighted_sum(proba, weights)


@documented(PARTS)
class GeometricCombiner(BaseCombiner):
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

    def pool(self, proba: Array, weights: Array) -> Array:
        """The weighted geometric mean over the members; see `skens.base.BaseCombiner.pool`."""
        proba = proba.clip(min=_FLOOR)  # a copy, which NumPy can overwrite
        logs = np.log(proba, out=proba) if isinstance(proba, np.ndarray) else proba.log()
        logs = _weighted_sum(logs, weights)
        return backend_of(logs).exp(logs - amax(logs, 1)[:, None] if self._exclusive else logs)


@documented(PARTS)
class MajorityCombiner(BaseCombiner):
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

    def pool(self, proba: Array, weights: Array) -> Array:
        """The weighted share of the votes; see `skens.base.BaseCombiner.pool`."""
        nx = backend_of(proba)
        shares = _weighted_sum(self._votes(proba), weights)
        # Rounding must not break a tie: 0.1 + 0.2 is not 0.3.
        tied = amax(shares, 1)[:, None] if self._exclusive else 0.5
        return nx.where(abs(shares - tied) <= tied * _TIE, tied, shares)

    def _votes(self, proba: Array) -> Array:
        if not self._exclusive:
            return as_type(proba > 0.5, proba)
        best, rounded = amax(proba, 2), [kernel is not None for kernel in self.kernels_]
        if any(rounded):  # a kernel's product can round a member's ties apart
            least = [best[:, index] * (1 - _TIE * flag) for index, flag in enumerate(rounded)]
            best = backend_of(proba).stack(least).T
        votes = as_type(proba >= best[..., None], proba)
        return votes / votes.sum(2)[..., None]
