"""The Wasserstein barycenter as a combiner."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skens._checks import check_device, check_positive
from skens._docs import documented
from skens.combine._alignment import Link, selection
from skens.combine._base import BaseCombiner
from skens.combine._docs import PARTS
from skens.combine._reg import auto_reg
from skens.transport import Kernel, SparseKernel
from skens.transport._arrays import Array, as_type, to_numpy, to_tensor, widen
from skens.transport._barycenter import kernel_of_cost
from skens.transport._kernels import as_cost, as_kernel
from skens.transport._solver import Solver, exponent_of, not_converged

_KERNEL_REG = 0.3  # with reg_m and a kernel, there is no cost to take a scale from
_MOST_DENSE_TARGETS = 128  # beyond these, the default cost is faster as a sparse kernel


@documented(PARTS)
class WassersteinCombiner(BaseCombiner):
    """The Wasserstein barycenter of the members' probabilities, over a cost between labels.

    The result is the distribution over the targets that is cheapest to reach, on average, from all
    members (Dognin et al., ICLR 2019). The members need not share their labels. On members that
    do, it is seldom better than `GeometricCombiner`.

    Parameters
    ----------
    {parameters}
    reg : float or "auto", default="auto"
        The entropic regularisation, in the cost's units. Larger values blur the result. "auto" is
        g / (ln M + 12) for M targets, where g is the median over the costs' rows of the gap
        between the smallest value and the next. With a `kernel` it matters only beside `reg_m`,
        and "auto" is 0.3.
    reg_m : float, optional
        The penalty on creating or destroying mass. None solves the balanced problem.
    max_iter : int, default=5
        The most sweeps that a row gets. Five are not the converged barycenter: they lie between it
        and the geometric mean.
    tol : float, optional
        Stop each row once a sweep moves at most this share of any member's marginal, and warn of
        rows that don't get there. None runs exactly `max_iter` sweeps.
    device : str or torch.device, optional
        Where to compute, such as "cuda". By default, where `X` is.

    Attributes
    ----------
    {attributes}
    reg_ : float or None
        The regularisation in use; None for a balanced problem with a `kernel`.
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

    def __init__(
        self,
        *,
        weights: Any = None,
        cost: Any = None,
        kernel: Any = None,
        classes: Any = None,
        member_sizes: Any = None,
        reg: float | str = "auto",
        reg_m: float | None = None,
        max_iter: int = 5,
        tol: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(
            weights=weights, cost=cost, kernel=kernel, classes=classes, member_sizes=member_sizes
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

    def _make_kernels(self, links: list[Link], *, are_costs: bool) -> list[Kernel | None]:
        distinct = {id(link): link for link in links}
        costs = {
            key: widen(to_numpy(as_cost(link.matrix)))
            for key, link in distinct.items()
            if are_costs and link.matrix is not None
        }
        self.reg_ = self._choose_reg(links, costs)
        self.n_iter_ = self.max_iter
        self._exponent = exponent_of(self.reg_, self.reg_m)
        made: dict[int, Kernel] = {}
        for key, link in distinct.items():
            if link.positions is not None:
                made[key] = self._default_kernel(link.positions)
            elif are_costs:
                made[key] = kernel_of_cost(costs[key], self.reg_, balanced=self.reg_m is None)
            else:
                made[key] = as_kernel(link.matrix)
        return [made[id(link)] for link in links]

    def _choose_reg(self, links: list[Link], costs: dict[int, np.ndarray]) -> float | None:
        scales: list[np.ndarray | int] = [costs[id(link)] for link in links if id(link) in costs]
        scales += [len(link.positions) for link in links if link.positions is not None]
        if not scales and self.reg_m is None:
            if self.reg != "auto":
                warnings.warn(
                    f"reg={self.reg} has no effect on a balanced problem with a kernel. Leave reg "
                    "out, or give a cost.",
                    stacklevel=6,
                )
            return None
        if self.reg != "auto":
            return float(self.reg)
        return auto_reg(scales, len(self.classes_)) if scales else _KERNEL_REG

    def _default_kernel(self, positions: np.ndarray) -> Kernel:
        same = selection(positions, len(self.classes_))
        floor = math.exp(-1 / self.reg_) if self.reg_ else 0.0
        if len(self.classes_) > _MOST_DENSE_TARGETS and floor > 1e-300:
            return SparseKernel(same * (1 - floor), floor=floor)
        return kernel_of_cost(1 - same.toarray(), self.reg_, balanced=True)

    def _fill(self, result: Array, chunks: Any) -> None:
        converged = np.ones(len(result), dtype=bool)
        for chunk in chunks:
            combined, converged[chunk.rows] = self._solve(chunk.members, chunk.weights)
            self._store(result, chunk, combined)
        if not converged.all():
            message = not_converged(converged, self.max_iter, self.tol)
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _combine(self, members: list[Array], weights: Array) -> Array:
        return self._solve(members, weights)[0]

    def _solve(self, members: list[Array], weights: Array) -> tuple[Array, np.ndarray]:
        like = weights
        if self.device is not None:
            members = [to_tensor(member).to(self.device) for member in members]
            weights = as_type(weights, members[0])
        kernels = [kernel for kernel in self.kernels_ if kernel is not None]
        solver = Solver(kernels, self._exponent, self.max_iter, self.tol, normalize=True)
        result, converged = solver.solve(members, weights)
        return as_type(result, like), converged
