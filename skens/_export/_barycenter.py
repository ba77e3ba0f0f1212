"""The Sinkhorn iteration as a module that can be exported as a graph.

The solver tries plain arithmetic and redoes the rows that underflow. A graph must choose in
advance: plain arithmetic where the kernels make it safe for any row, and else the log domain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from skens._export._kernels import GraphKernel
from skens._export._parts import Part, contiguous_copy, is_recorded
from skens._utils._typing import Array
from skens.transport import Kernel
from skens.transport._arrays import LOG_ZERO_MASS, safe_log, softmax
from skens.transport._sinkhorn import Block, LogSinkhorn, PlainSinkhorn, Sinkhorn
from skens.transport._solver import _CHECK_EVERY, Solver, members_by_kernel

_MAX_UNROLLED = 10  # iterations; a graph holds more as a loop
_MIN_WITH_GRADIENT = 1e-30  # towards zero, a mass's true gradient outgrows every float


class BarycenterModule(Part):
    """Runs a `Solver`'s iteration without branching on values."""

    def __init__(self, solver: Solver, kernels: Sequence[Kernel | None]) -> None:
        # 1 - f is held, since `.float()` could round f itself to 1.
        super().__init__(
            exponent_gap=None if solver.exponent is None else [[1 - float(solver.exponent)]]
        )
        self.max_iter, self.normalize = int(solver.max_iter), solver.normalize
        self.tol = None if solver.tol is None else float(solver.tol)
        self.needs_float64 = not solver._float32_will_do(differentiable=False)
        self.groups = members_by_kernel(kernels)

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
            shares = contiguous_copy((weights if whole else weights[:, group]).T)
            blocks.append(Block(kernel, mass if plain else safe_log(mass, LOG_ZERO_MASS), shares))
        f = None if self.exponent_gap is None else 1 - self.widened(self.exponent_gap)

        def advance(v: Sequence[Array]) -> Sinkhorn:
            sinkhorn = (PlainSinkhorn if plain else LogSinkhorn)(blocks, f, v)
            sinkhorn.step(checked=True)
            return sinkhorn

        start = torch.ones_like if plain else torch.zeros_like
        v = [start(b.mass[:1]).repeat(b.kernel.shape[1], 1, 1) for b in blocks]
        if self.tol is None and self.max_iter <= _MAX_UNROLLED:
            for _ in range(self.max_iter):
                sinkhorn = advance(v)
                p, v = sinkhorn.p, sinkhorn.v
        else:
            p = self._iterate(advance, v)
        log_p = p.T.log() if plain else p.T
        return softmax(log_p) if self.normalize else log_p.exp(), True

    def _iterate(self, advance: Callable[..., Sinkhorn], v: list[Array]) -> torch.Tensor:
        """Each row's p, from the iteration at which the solver would stop that row."""
        max_iter, tol = self.max_iter, self.tol

        def unfinished(count: Array, done: Array, *_: Array) -> Array:
            return (count < max_iter) & ~done.all()

        def step(count: Array, done: Array, p: Array, *v: Array) -> tuple[Array, ...]:
            sinkhorn = advance(v)
            count, p = count + 1, torch.where(done, p, sinkhorn.p)
            if tol is None:
                return count, done.clone(), p, *sinkhorn.v
            stops = sinkhorn.converged(tol) & (count % _CHECK_EVERY == 0)
            return count, done | stops, p, *sinkhorn.v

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
