"""The Sinkhorn iteration as a module that can be exported as a graph.

The solver tries plain arithmetic and redoes the rows that underflow. A graph must choose in
advance: plain arithmetic where the kernels make it safe for any row, and else the log domain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from ot.backend import Backend

from skens._export._kernels import GraphKernel
from skens._export._parts import Part, contiguous_copy, is_recorded
from skens._utils._typing import Array
from skens.transport._arrays import LOG_ZERO_MASS, backend_of, safe_log, softmax
from skens.transport._solver import _CHECK_EVERY, Solver
from skens.transport._sweeps import Block, LogSweeps, PlainSweeps

_MAX_UNROLLED = 10  # iterations; a graph holds more as a loop
_MIN_WITH_GRADIENT = 1e-30  # towards zero, a mass's true gradient outgrows every float


class _Block(Block):
    def weighted_sum(self, values: Array) -> Array:
        return (values * self.weights).sum(1)  # without a look at the number of rows


class _Resumed:
    """Iterations that resume from the scalings `v`, on masses that are already plain or logs."""

    marginals: Callable[[int], tuple[Array, Array]]

    def __init__(
        self, blocks: list[Block], exponent: Array, v: Sequence[Array], nx: Backend
    ) -> None:
        self.blocks, self.exponent, self.v, self.nx = blocks, exponent, list(v), nx

    def converged(self, tol: float) -> torch.Tensor:
        """For each row, whether `error` is at most `tol`."""
        flags = []
        for index, block in enumerate(self.blocks):
            before, after = self.marginals(index)
            close = (before - after).abs().sum(0) / before.maximum(after).sum(0) <= tol
            flags.append(close | (block.weights <= 0))
        return torch.cat(flags).all(0)


class _Logs(_Resumed, LogSweeps):
    pass


class _Plain(_Resumed, PlainSweeps):
    in_place = watchful = False

    def _watch(self, factor: Array, product: Array) -> None:
        pass


class BarycenterModule(Part):
    """Runs a `Solver`'s iteration without branching on values."""

    def __init__(self, solver: Solver) -> None:
        # 1 - f is held, since `.float()` could round f itself to 1.
        super().__init__(
            exponent_gap=None if solver.exponent is None else [[1 - float(solver.exponent)]]
        )
        self.max_iter, self.normalize = int(solver.max_iter), solver.normalize
        self.tol = None if solver.tol is None else float(solver.tol)
        self.needs_float64 = not solver._float32_will_do(differentiable=False)
        groups: dict[int, list[int]] = {}
        for member, kernel in enumerate(solver.kernels):
            groups.setdefault(id(kernel), []).append(member)
        self.groups = list(groups.values())  # of members that share a kernel, and so its products

    def solve(
        self, kernels: Sequence[GraphKernel], members: Array, weights: torch.Tensor, progress: None
    ) -> tuple[torch.Tensor, bool]:
        """The barycenters, of shape (n_samples, n_targets). A graph can't report convergence."""
        # With masses that sum to 1, the scalings stay within a few times the kernels' range.
        plain = self.exponent_gap is None and weights.dtype == torch.float64
        plain = plain and all(kernel.bounded for kernel in kernels)
        blocks: list[Block] = []
        for group in self.groups:
            kernel, whole = kernels[group[0]], len(self.groups) == 1
            stacked = whole and not isinstance(members, list)
            mass = members if stacked else torch.stack([members[index] for index in group])
            mass = contiguous_copy(mass.permute(2, 0, 1))
            mass = torch.where(mass > _MIN_WITH_GRADIENT, mass, mass.detach())
            group_weights = contiguous_copy((weights if whole else weights[:, group]).T)
            blocks.append(
                _Block(kernel, mass if plain else safe_log(mass, LOG_ZERO_MASS), group_weights)
            )
        f, nx = (
            None if self.exponent_gap is None else 1 - self.widened(self.exponent_gap),
            backend_of(weights),
        )

        def sweep(v: Sequence[Array]) -> _Plain | _Logs:
            sweeps = (_Plain if plain else _Logs)(blocks, f, v, nx)
            sweeps.sweep(checked=True)
            return sweeps

        start = torch.ones_like if plain else torch.zeros_like
        v = [start(b.mass[:1]).repeat(b.kernel.shape[1], 1, 1) for b in blocks]
        if self.tol is None and self.max_iter <= _MAX_UNROLLED:
            for _ in range(self.max_iter):
                sweeps = sweep(v)
                p, v = sweeps.p, sweeps.v
        else:
            p = self._iterate(sweep, v)
        log_p = p.T.log() if plain else p.T
        return softmax(log_p) if self.normalize else log_p.exp(), True

    def _iterate(self, sweep: Callable[..., _Plain | _Logs], v: list[Array]) -> torch.Tensor:
        """Each row's p, from the iteration at which the solver would stop that row."""
        max_iter, tol = self.max_iter, self.tol

        def unfinished(count: Array, done: Array, *_: Array) -> Array:
            return (count < max_iter) & ~done.all()

        def step(count: Array, done: Array, p: Array, *v: Array) -> tuple[Array, ...]:
            sweeps = sweep(v)
            count, p = count + 1, torch.where(done, p, sweeps.p)
            if tol is None:
                return count, done.clone(), p, *sweeps.v
            return count, done | (sweeps.converged(tol) & (count % _CHECK_EVERY == 0)), p, *sweeps.v

        p = contiguous_copy(v[0][:, 0])
        done = torch.zeros_like(p[0], dtype=torch.bool)
        state: tuple[Array, ...] = (p.new_zeros((), dtype=torch.int64), done, p, *v)
        exporting = torch.compiler.is_compiling()
        if exporting and max_iter > _MAX_UNROLLED and hasattr(torch, "while_loop"):
            return torch.while_loop(unfinished, step, state)[2]
        for _ in range(max_iter):
            state = step(*state)
            if not (is_recorded() or unfinished(*state)):
                break
        return state[2]

    def extra_repr(self) -> str:
        """The stopping criteria."""
        return f"max_iter={self.max_iter}, tol={self.tol}"
