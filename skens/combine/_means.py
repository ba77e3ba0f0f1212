"""Combiners that carry each member to the target labels, and then pool label by label."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from ot.backend import get_backend

from skens._docs import documented
from skens.combine._alignment import Link, selection
from skens.combine._base import BaseCombiner
from skens.combine._docs import PARTS
from skens.combine._reg import auto_reg
from skens.transport import DenseKernel, Kernel, SparseKernel
from skens.transport._arrays import Array, amax, as_type, to_numpy, widen
from skens.transport._kernels import as_cost, as_kernel

_FLOOR = float(np.finfo(np.float32).tiny)


class _Mean(BaseCombiner):
    @abstractmethod
    def _term(self, proba: Array, *, carried: bool) -> Array:
        """What a member adds to the weighted sum, from its probabilities over the targets."""

    def _finish(self, total: Array) -> Array:
        """Scores in proportion to the result, from the weighted sum."""
        return total

    def _make_kernels(self, links: list[Link], *, are_costs: bool) -> list[Kernel | None]:
        n_targets = len(self.classes_)
        distinct = {id(link): link for link in links}
        made = {key: _carrier(link, n_targets, are_costs) for key, link in distinct.items()}
        return [made[id(link)] for link in links]

    def _combine(self, members: list[Array], weights: Array) -> Array:
        total = 0
        for index, (proba, kernel) in enumerate(zip(members, self.kernels_, strict=True)):
            carried = proba if kernel is None else kernel.apply_transposed(proba.T).T
            total += weights[:, index, None] * self._term(carried, carried=kernel is not None)
        scores = self._finish(total)
        # A kernel with an empty row can lose all of a row's mass, which leaves no preference.
        scores = scores + (scores.sum(1) == 0)[:, None]
        return scores / scores.sum(1)[:, None]


def _carrier(link: Link, n_targets: int, are_costs: bool) -> Kernel | None:
    if link.positions is not None:
        same = np.array_equal(link.positions, np.arange(n_targets))
        return None if same else SparseKernel(selection(link.positions, n_targets))
    if not are_costs:
        return as_kernel(link.matrix)
    cost = widen(to_numpy(as_cost(link.matrix)))
    with np.errstate(under="ignore"):
        kernel = np.exp((cost.min(axis=1, keepdims=True) - cost) / auto_reg([cost], n_targets))
    return DenseKernel(kernel / kernel.sum(axis=1, keepdims=True))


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
        nx = get_backend(proba)
        return nx.log(nx.where(proba > _FLOOR, proba, _FLOOR))

    def _finish(self, total: Array) -> Array:
        return get_backend(total).exp(total - amax(total, 1)[:, None])


@documented(PARTS)
class MajorityCombiner(_Mean):
    """A hard vote: the weighted share of the members that put each label first.

    Of labels that tie in the vote, `predict` takes the first in `classes_`. A member that is
    carried to the targets, as in `ArithmeticCombiner`, splits its vote among its best ones.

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

    def _term(self, proba: Array, *, carried: bool) -> Array:
        found = to_numpy(proba)
        if carried:
            best = found >= found.max(axis=1, keepdims=True) * (1 - 1e-6)
        else:
            best = np.arange(found.shape[1]) == found.argmax(axis=1)[:, None]
        return as_type(best / best.sum(axis=1, keepdims=True), proba)

    def _finish(self, total: Array) -> Array:
        # Votes that tie must not be told apart by rounding: 0.1 + 0.2 is not 0.3.
        top = amax(total, 1)[:, None]
        return get_backend(total).where(total >= top * (1 - 1e-6), top, total)
