"""Run the Sinkhorn iteration on many rows: in chunks, with a stopping test per row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from skens._utils._typing import Array
from skens.transport._arrays import (
    LOG_ZERO_MASS,
    as_type,
    backend_of,
    finfo,
    full_precision,
    logsumexp,
    needs_grad,
    safe_log,
    to_numpy,
    widen,
)
from skens.transport._kernels import Kernel
from skens.transport._small import solve_small
from skens.transport._sweeps import Block, Exponent, LogSweeps, PlainSweeps, Sweeps
from skens.transport._threads import run_in_threads

_CACHE_BYTES = 2**21  # per array of a chunk, so that an iteration stays in the CPU cache
_DEVICE_BYTES = 2**26  # the same for a GPU, which needs few, large kernel launches
_MAX_THREADED_LABELS = 512  # with more, matrix products dominate, and BLAS threads those well
_BALANCED_BELOW = 1e-10  # reg / reg_m; below this, the balanced limit is more accurate
_CHECK_EVERY = 5  # iterations between convergence checks


class _Rows(NamedTuple):
    """The finished rows of a chunk."""

    where: np.ndarray
    values: Array  # (M, rows)
    converged: np.ndarray


@dataclass(frozen=True)
class Solver:
    """A barycenter solver for validated arguments."""

    kernels: Sequence[Kernel]
    exponent: Exponent
    max_iter: int
    tol: float | None
    normalize: bool

    def solve(
        self, histograms: Array, weights: Array, advance: Callable[[int], object] | None = None
    ) -> tuple[Array, np.ndarray]:
        """Return the barycenters, of shape (n_rows, M), and a mask of the converged rows.

        `histograms` has one (n_rows, N) array per member, in a list or stacked. `weights` has shape
        (n_rows, n_members) or (1, n_members). All share one dtype and library. `advance` is called
        with the number of rows in each finished chunk.
        """
        if self.exponent is None and self.tol is None and self.normalize:
            small = solve_small(self.kernels, histograms, weights, self.max_iter)
            if small is not None:
                if advance:
                    advance(len(small))
                return small, np.ones(len(small), dtype=bool)
        like = histograms[0]
        nx = backend_of(like)
        params = [tensor for kernel in self.kernels for tensor in kernel._tensors()]
        differentiable = any(map(needs_grad, [*histograms, weights, self.exponent, *params]))
        members_by_kernel: dict[int, list[int]] = {}
        for member, kernel in enumerate(self.kernels):
            members_by_kernel.setdefault(id(kernel), []).append(member)

        result = nx.zeros((len(like), self.kernels[0].shape[1]), type_as=like)
        converged = np.ones(len(like), dtype=bool)
        step = self._chunk_rows(like, min(map(len, members_by_kernel.values())))

        def solve_from(start: int) -> None:
            rows = slice(start, start + step)
            chunk_weights = weights if len(weights) == 1 else weights[rows]
            blocks = [
                Block(
                    self.kernels[members[0]],
                    _rows_last(_select(histograms, members, rows)),
                    chunk_weights[:, members].T,
                )
                for members in members_by_kernel.values()
            ]
            # Rows that overflow are detected and solved again.
            with np.errstate(all="ignore"), full_precision(like):
                for done in self._solve_chunk(blocks, differentiable):
                    whole = len(done.where) == blocks[0].mass.shape[-1]
                    where = rows if whole else start + done.where
                    result[where], converged[where] = as_type(done.values.T, like), done.converged
            if advance:
                advance(blocks[0].mass.shape[-1])

        starts = range(0, len(like), step)
        if isinstance(like, np.ndarray) and result.shape[1] <= _MAX_THREADED_LABELS:
            run_in_threads(solve_from, starts)
        else:
            for start in starts:
                solve_from(start)
        return result, converged

    def scalings(
        self, histograms: Sequence[np.ndarray], weights: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each member's (log u, log v) for one row. Its plan is diag(u) K diag(v)."""
        blocks = [
            Block(kernel, _rows_last([histogram]), weights[:, index, None])
            for index, (kernel, histogram) in enumerate(zip(self.kernels, histograms, strict=True))
        ]
        sweeps: Sweeps = PlainSweeps(blocks, self.exponent, differentiable=False)
        with np.errstate(all="ignore"):
            if len(self._iterate(sweeps)[1]):
                self._iterate(sweeps := LogSweeps(blocks, self.exponent))
            total = logsumexp(sweeps.log(sweeps.p))[0] if self.normalize else 0.0
            found = []
            for block, before, v in zip(blocks, sweeps.previous_v, sweeps.v, strict=True):
                log_kv = block.kernel.log_apply(sweeps.log(before[:, 0]))
                log_u = (self.exponent or 1) * (safe_log(block.mass[:, 0], LOG_ZERO_MASS) - log_kv)
                found.append((log_u[:, 0] - total, sweeps.log(v[:, 0, 0])))
        return found

    def _chunk_rows(self, like: Array, min_block_size: int) -> int:
        on_device = isinstance(like, torch.Tensor) and like.device.type != "cpu"
        row_bytes = sum(max(kernel.shape) for kernel in self.kernels) * like.dtype.itemsize
        fitting = (_DEVICE_BYTES if on_device else _CACHE_BYTES) // row_bytes
        columns = max(kernel._min_columns for kernel in self.kernels)
        return max(1, fitting, min(columns // min_block_size, _DEVICE_BYTES // row_bytes))

    def _solve_chunk(self, blocks: list[Block], differentiable: bool) -> list[_Rows]:
        """Solve in the input's dtype, then the failed rows in float64, then in the log domain."""
        finished: list[_Rows] = []
        pending = np.arange(blocks[0].mass.shape[-1])
        is_float32 = finfo(blocks[0].mass).bits < 64
        try_float32 = is_float32 and self._float32_will_do(differentiable)
        for use_float64 in (False, True) if try_float32 else (True,):
            if use_float64 and is_float32:  # the weights must sum to 1 in their new precision too
                total = sum(widen(block.weights).sum(0) for block in blocks)
                blocks = [Block(b.kernel, widen(b.mass), widen(b.weights) / total) for b in blocks]
            done, failed = self._iterate(
                PlainSweeps(blocks, self.exponent, differentiable=differentiable)
            )
            if differentiable and 0 < len(failed) < len(pending):
                # The failed rows' NaN would spread to the gradients of shared parameters.
                good = np.setdiff1d(np.arange(len(pending)), failed)
                again = self._solve_chunk([b.take(good) for b in blocks], differentiable)
                done = [rows._replace(where=good[rows.where]) for rows in again]
            finished += [rows._replace(where=pending[rows.where]) for rows in done]
            if not len(failed):
                return finished
            pending, blocks = pending[failed], [block.take(failed) for block in blocks]
        done, _ = self._iterate(LogSweeps(blocks, self.exponent))
        return finished + [rows._replace(where=pending[rows.where]) for rows in done]

    def _float32_will_do(self, differentiable: bool) -> bool:
        # The power 1 / (1 - f) amplifies rounding errors, `tol` must be well above them, and
        # gradients need three times the exponent range of the values.
        stable = self.exponent is None or float(to_numpy(self.exponent)) < 0.99
        return stable and (self.tol is None or self.tol >= 1e-5) and not differentiable

    def _iterate(self, sweeps: Sweeps) -> tuple[list[_Rows], np.ndarray]:
        """Return the finished rows, and the indices of those that need more precision."""
        finished, failed = [], []
        active = np.arange(sweeps.v[0].shape[-1])
        for count in range(1, self.max_iter + 1):
            last = count == self.max_iter
            checked = last or (self.tol is not None and count % _CHECK_EVERY == 0)
            sweeps.sweep(checked=checked)
            if not checked:
                continue
            trusted = sweeps.trusted()
            converged = trusted if self.tol is None else sweeps.error() <= self.tol
            done = trusted & (converged | last)
            failed.append(active[~trusted])
            if done.any():
                values = sweeps.result(np.flatnonzero(done), normalize=self.normalize)
                finished.append(_Rows(active[done], values, converged[done]))
            remaining = np.flatnonzero(trusted & ~done)
            if not len(remaining):
                break
            if len(remaining) < len(active):
                sweeps.keep(remaining)
                active = active[remaining]
        return finished, np.concatenate(failed)


def _select(histograms: Array, members: list[int], rows: slice) -> Array:
    if not isinstance(histograms, Sequence) and len(members) == len(histograms):
        return histograms[:, rows]
    return [histograms[member][rows] for member in members]


def _rows_last(histograms: Array) -> Array:
    """Stack the members' (n_rows, N) arrays into a contiguous (N, n_members, n_rows) array."""
    if isinstance(histograms, list):
        histograms = backend_of(histograms[0]).stack(histograms)
    mass = histograms.swapaxes(0, 2).swapaxes(1, 2)
    if isinstance(mass, np.ndarray):
        return np.ascontiguousarray(mass)
    if needs_grad(mass):  # near zero, the true gradient overflows
        mass = torch.where(mass > finfo(mass).tiny, mass, mass.detach())
    return mass.contiguous()


def exponent_of(reg: Array, reg_m: Array | None) -> Exponent:
    """Return the exponent f of an unbalanced iteration, or None for a balanced one."""
    if reg_m is None:
        return None
    reg, reg_m = (widen(x) if isinstance(x, torch.Tensor) else float(x) for x in (reg, reg_m))
    return None if reg < _BALANCED_BELOW * reg_m else reg_m / (reg_m + reg)


def not_converged(converged: np.ndarray, max_iter: int, tol: float | None) -> str:
    """Return the text of the warning for rows that reached `max_iter`."""
    return (
        f"{np.sum(~converged)} of {len(converged)} rows (the first is row {np.argmin(converged)}) "
        f"did not reach tol={tol} in max_iter={max_iter} iterations. Raise max_iter, tol or reg, "
        "or set tol=None to run a fixed number of iterations."
    )
