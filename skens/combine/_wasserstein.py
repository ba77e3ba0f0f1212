"""The Wasserstein barycenter as a combiner."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skens._utils._checks import check_device, check_positive
from skens._utils._docs import documented
from skens._utils._warnings import warn
from skens.combine._base import BaseCombiner
from skens.combine._docs import PARTS
from skens.combine._links import Link, auto_reg, for_each, have_costs
from skens.combine._pooling import Combined
from skens.combine._table import Chunk
from skens.costs import Cost
from skens.transport import Kernel
from skens.transport._arrays import Array
from skens.transport._barycenter import warn_idle_reg
from skens.transport._solver import Solver, exponent_of, not_converged

_KERNEL_REG = 0.3  # in an unbalanced problem with kernels, there is no cost to take a scale from
_REG_M_PER_REG = 2 / _KERNEL_REG


@documented(PARTS)
class WassersteinCombiner(BaseCombiner):
    """The Wasserstein barycenter of the members' probabilities, over a cost between labels.

    The result is the distribution over the targets that is cheapest to reach, on average, from all
    members (Dognin et al., ICLR 2019). The members need not share their labels. On members that
    do, it ties with `GeometricCombiner`, unless one of them is unreliable.

    Parameters
    ----------
    {parameters}
    reg : float or "auto", default="auto"
        The entropic regularisation, in the cost's units. Larger values blur the result. "auto" is
        g / (ln M + 12) for M targets, where g is the median over the costs' rows of the gap
        between the smallest value and the next. With a `kernel` it matters only in an unbalanced
        problem, and "auto" is 0.3.
    reg_m : float, optional
        The penalty on creating or destroying mass. None solves the balanced problem, except for
        independent scores, where it stands for 20 / 3 times `reg`.
    max_iter : int, default=5
        The most sweeps that a row gets. Five are not the converged barycenter: they lie between it
        and the geometric mean.
    tol : float, optional
        Stop each row once a sweep moves at most this share of any member's marginal, and warn of
        rows that don't get there. None runs exactly `max_iter` sweeps.
    device : str or torch.device, optional
        Where to compute, such as "cuda". By default, where `X` is; and so too for a fitted
        combiner on a machine that lacks the device.

    Attributes
    ----------
    {attributes}
    reg_ : float or None
        The regularisation in use; None for a balanced problem with a `kernel`.
    reg_m_ : float or None
        The penalty in use; None for a balanced problem.
    n_iter_ : int
        The most sweeps that a row gets.

    Examples
    --------
    One member tells animals from vehicles. The other knows all four labels, but is unsure.

    >>> from skens import WassersteinCombiner
    >>> coarse_to_fine = [[0, 0, 1, 1], [1, 1, 0, 0]]
    >>> combiner = WassersteinCombiner(
    ...     cost=[coarse_to_fine, None], classes=["cat", "dog", "truck", "van"]
    ... )
    >>> X = [[0.95, 0.05, 0.3, 0.1, 0.4, 0.2]]
    >>> combiner.fit(X).predict(X)
    array(['cat'], dtype='<U5')
    """

    _advance: Callable[[int], Any] | None = None  # set on a copy that serves one call's bar
    _tol: float | None = None  # as `fit` checked it

    def __init__(
        self,
        *,
        weights: Any = None,
        cost: Any = None,
        kernel: Any = None,
        classes: Any = None,
        multilabel: bool = False,
        threshold: Any = 0.5,
        member_sizes: Any = None,
        tune: bool = False,
        learn_cost: bool = False,
        reg: float | str = "auto",
        reg_m: float | None = None,
        max_iter: int = 5,
        tol: float | None = None,
        device: Any = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            weights=weights,
            cost=cost,
            kernel=kernel,
            classes=classes,
            multilabel=multilabel,
            threshold=threshold,
            member_sizes=member_sizes,
            tune=tune,
            learn_cost=learn_cost,
            verbose=verbose,
        )
        self.reg = reg
        self.reg_m = reg_m
        self.max_iter = max_iter
        self.tol = tol
        self.device = device

    def _check_params(self) -> None:
        super()._check_params()
        check_positive("reg", self.reg, also=["auto"])
        check_positive("reg_m", self.reg_m, also=[None])
        check_positive("max_iter", self.max_iter, integer=True)
        check_positive("tol", self.tol, also=[None])
        check_device(self.device)

    def _make_kernels(self, links: list[Link]) -> list[Kernel | None]:
        balanced = self._balanced and self.reg_m is None
        self.n_iter_, self._tol, self.reg_m_ = self.max_iter, self.tol, self.reg_m
        heard = [link for link, weight in zip(links, self.weights_, strict=True) if weight]
        self.reg_: Any = self.reg
        if balanced and not have_costs(links):
            if self.reg != "auto":
                warn_idle_reg(self.reg)
            self.reg_ = None
        elif self.reg == "auto":
            self.reg_ = auto_reg(heard) if have_costs(heard) else _KERNEL_REG
        if not balanced and self.reg_m is None:
            self.reg_m_ = _REG_M_PER_REG * self.reg_
        return for_each(links, lambda link: link.kernel(self.reg_, balanced=balanced))

    def _scale_reg(self, links: list[Link], factor: Any) -> None:
        if self.reg_ is None:
            return
        self.reg_ = self.reg_ * factor
        before: dict[int, Any] = dict(zip(map(id, links), self.kernels_, strict=True))

        def rescaled(link: Link) -> Kernel | None:
            if not isinstance(link.relation, Cost):
                return before[id(link)]
            return before[id(link)]._with_reg(self.reg_)

        self.kernels_ = for_each(links, rescaled)

    def _solver(self) -> Solver:
        kernels = [kernel for kernel in self.kernels_ if kernel is not None]
        exponent = exponent_of(self.reg_, self.reg_m_)
        return Solver(kernels, exponent, self.n_iter_, self._tol, normalize=self._exclusive)

    def _combine(self, members: Any, weights: Array) -> Combined:
        return Combined(*self._solver().solve(members, weights, self._advance))

    def _reported_scores(self, chunk: Chunk, advance: Callable[[int], Any]) -> Combined:
        twin = copy.copy(self)  # a chunk may take minutes, so the solver reports its parts
        twin._advance = advance
        return twin._scores(chunk)

    def _scalings(self, members: Any, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._solver().scalings(members, weights)

    def _warn_unconverged(self, converged: np.ndarray) -> None:
        message = not_converged(converged, self.n_iter_, self._tol)
        warn(message, ConvergenceWarning)
