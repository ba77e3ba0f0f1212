"""The Wasserstein barycenter as a combiner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from skens._utils._checks import check_device, check_positive
from skens._utils._docs import documented
from skens._utils._typing import Array, Device
from skens.combine._base import BaseCombiner
from skens.combine._docs import PARTS
from skens.combine._links import Link, auto_reg, have_costs
from skens.combine._pooling import Pooling
from skens.transport import Kernel
from skens.transport._barycenter import warn_idle_reg
from skens.transport._inputs import map_distinct
from skens.transport._solver import Solver

_KERNEL_REG = 0.3  # in an unbalanced problem with kernels, there is no cost to take a scale from
_REG_M_PER_REG = 2 / _KERNEL_REG


@documented(PARTS)
@dataclass(eq=False, repr=False, kw_only=True)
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
        Maximum number of Sinkhorn iterations per sample. Five don't reach the converged barycenter:
        the result lies between it and the geometric mean.
    tol : float, optional
        Stop each sample once an iteration moves at most this share of any member's marginal, and
        warn about samples that don't converge. None runs exactly `max_iter` iterations.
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
        Maximum number of Sinkhorn iterations per sample.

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

    reg: float | Literal["auto"] = "auto"
    reg_m: float | None = None
    max_iter: int = 5
    tol: float | None = None
    device: Device | None = None

    _has_reg = True

    def pool(self, proba: Array, weights: Array) -> Array:
        """Return the barycenter, which arrives as the only member. Override it to adjust that."""
        return proba[:, 0]

    def _check_params(self) -> None:
        super()._check_params()
        check_positive("reg", self.reg, also=["auto"])
        check_positive("reg_m", self.reg_m, also=[None])
        check_positive("max_iter", self.max_iter, integer=True)
        check_positive("tol", self.tol, also=[None])
        check_device(self.device)

    def _make_kernels(self, links: list[Link]) -> list[Kernel | None]:
        # Independent scores don't sum to 1, unless a likelihood has turned them into classes.
        same_mass = self._exclusive and all(
            kind != "independent" or index in self._tables or not self.weights_[index]
            for index, kind in enumerate(self._kinds)
        )
        balanced = same_mass and self.reg_m is None
        self.n_iter_, self._tol, self.reg_m_ = self.max_iter, self.tol, self.reg_m
        weighted = [link for link, weight in zip(links, self.weights_, strict=True) if weight]
        self.reg_: Array = self.reg
        if balanced and not have_costs(links):
            if self.reg != "auto":
                warn_idle_reg(self.reg)
            self.reg_ = None
        elif self.reg == "auto":
            self.reg_ = auto_reg(weighted) if have_costs(weighted) else _KERNEL_REG
        if not balanced and self.reg_m is None:
            self.reg_m_ = _REG_M_PER_REG * self.reg_
        return map_distinct(lambda link: link.kernel(self.reg_, balanced=balanced), links)

    def _pooling(self) -> Pooling:
        tol = getattr(self, "_tol", None)  # the earliest stored combiners lack it
        solver = Solver(self.reg_, self.reg_m_, self.n_iter_, tol, self._exclusive)
        pool = None if type(self).pool is WassersteinCombiner.pool else self.pool
        return super()._pooling()._replace(solver=solver, pool=pool)
