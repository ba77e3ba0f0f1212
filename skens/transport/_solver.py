"""Run the Sinkhorn iteration on many rows: in chunks, with a stopping test per row."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from skens._utils._typing import Array
from skens._utils._warnings import warn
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
from skens.transport._kernels import DenseKernel, Kernel
from skens.transport._sinkhorn import (
    Block,
    Exponent,
    LogSinkhorn,
    PlainSinkhorn,
    Sinkhorn,
    solve_small,
)

Progress: TypeAlias = Callable[[int], object] | None  # called with each number of finished rows

_CACHE_BYTES = 2**21  # per array of a chunk, so that an iteration stays in the CPU cache
_CORE_BYTES = 2**18  # the same for one core's own cache, which is several times faster
_DEVICE_BYTES = 2**26  # for a GPU, which needs few, large kernel launches
_MAX_THREADED_LABELS = 512  # with more, matrix products dominate, and BLAS threads those well
_MAX_THREADS = 8  # with more, contention for the GIL cancels the gain
_BALANCED_BELOW = 1e-10  # reg / reg_m; below this, the balanced limit is more accurate
_CHECK_EVERY = 5  # iterations between convergence checks
_blas_lock = threading.Lock()


class _Rows(NamedTuple):
    """Some finished rows."""

    where: np.ndarray
    values: Array  # (M, rows)
    converged: np.ndarray


@dataclass(frozen=True)
class Solver:
    """The validated settings of the iteration; see `barycenter`."""

    reg: Array  # a number, a scalar tensor, or None if it has no effect
    reg_m: Array | None
    max_iter: int
    tol: float | None
    normalize: bool

    @cached_property
    def exponent(self) -> Exponent:
        """The exponent f of an unbalanced iteration, or None for a balanced one."""
        if self.reg_m is None:
            return None
        reg, reg_m = (widen(x) if torch.is_tensor(x) else float(x) for x in (self.reg, self.reg_m))
        return None if reg < _BALANCED_BELOW * reg_m else reg_m / (reg_m + reg)

    def solve(
        self, kernels: Sequence[Kernel], histograms: Array, weights: Array, progress: Progress
    ) -> tuple[Array, np.ndarray]:
        """Return the barycenters, of shape (n_rows, M), and a mask of the converged rows.

        `histograms` has one (n_rows, N) array per member, in a list or stacked. `weights` has shape
        (n_rows, n_members) or (1, n_members). All share one dtype and library.
        """
        if self.exponent is None and self.tol is None and self.normalize:
            small = solve_small(kernels, histograms, weights, self.max_iter)
            if small is not None:
                if progress:
                    progress(len(small))
                return small, np.ones(len(small), dtype=bool)
        like, groups = histograms[0], members_by_kernel(kernels)
        params = [tensor for kernel in kernels for tensor in kernel._tensors()]
        differentiable = any(map(needs_grad, [*histograms, weights, self.exponent, *params]))
        result = backend_of(like).zeros((len(like), kernels[0].shape[1]), type_as=like)
        converged = np.ones(len(like), dtype=bool)
        step = self._chunk_rows(kernels, like, min(map(len, groups)))

        def solve_from(start: int) -> None:
            chunk, rows = slice(start, start + step), np.arange(start, min(start + step, len(like)))
            shares = weights if len(weights) == 1 else weights[chunk]
            blocks = [
                Block(kernels[group[0]], _rows_last(histograms, group, chunk), shares[:, group].T)
                for group in groups
            ]
            # Rows that overflow are detected and solved again.
            with np.errstate(all="ignore"), full_precision(like):
                for done in self._solve_chunk(blocks, rows, differentiable):
                    where = chunk if len(done.where) == len(rows) else done.where
                    result[where], converged[where] = as_type(done.values.T, like), done.converged
            if progress:
                progress(len(rows))

        starts = range(0, len(like), step)
        if isinstance(like, np.ndarray) and result.shape[1] <= _MAX_THREADED_LABELS:
            _run_in_threads(solve_from, starts)
        else:
            for start in starts:
                solve_from(start)
        return result, converged

    def scalings(
        self, kernels: Sequence[Kernel], histograms: Sequence[np.ndarray], weights: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each member's (log u, log v) for one row. Its plan is diag(u) K diag(v)."""
        blocks = [
            Block(kernel, histogram.T[:, None], weights[:, index, None])
            for index, (kernel, histogram) in enumerate(zip(kernels, histograms, strict=True))
        ]
        state: Sinkhorn = PlainSinkhorn.start(blocks, self.exponent, differentiable=False)
        with np.errstate(all="ignore"):
            if len(self._iterate(state, np.arange(1))[1]):
                self._iterate(state := LogSinkhorn.start(blocks, self.exponent), np.arange(1))
            total = logsumexp(state.log(state.p))[0] if self.normalize else 0.0
            found = []
            for block, before, v in zip(blocks, state.previous_v, state.v, strict=True):
                log_kv = block.kernel.log_apply(state.log(before[:, 0]))
                log_u = (self.exponent or 1) * (safe_log(block.mass[:, 0], LOG_ZERO_MASS) - log_kv)
                found.append((log_u[:, 0] - total, state.log(v[:, 0, 0])))
        return found

    def warn_unless(self, converged: np.ndarray, category: type[Warning]) -> None:
        """Warn if any row has not converged."""
        if not converged.all():
            warn(
                f"{np.sum(~converged)} of {len(converged)} rows (the first is row "
                f"{np.argmin(converged)}) did not reach tol={self.tol} in max_iter={self.max_iter} "
                "iterations. Raise max_iter, tol or reg, or set tol=None to run a fixed number of "
                "iterations.",
                category,
            )

    def _chunk_rows(self, kernels: Sequence[Kernel], like: Array, min_block_size: int) -> int:
        on_device = isinstance(like, torch.Tensor) and like.device.type != "cpu"
        row_bytes = sum(max(kernel.shape) for kernel in kernels) * like.dtype.itemsize
        most = _DEVICE_BYTES if on_device else _CACHE_BYTES
        # Small chunks make more calls. Those cost too much in torch, which sparse kernels use too,
        # and with `tol`, where the last iterations of each chunk run on a few rows.
        dense = all(isinstance(kernel, DenseKernel) for kernel in kernels)
        if dense and isinstance(like, np.ndarray) and self.tol is None:
            most = min(most, _CORE_BYTES)
        fitting = most // row_bytes
        columns = max(kernel._min_columns for kernel in kernels)
        return max(1, fitting, min(columns // min_block_size, _DEVICE_BYTES // row_bytes))

    def _solve_chunk(
        self, blocks: list[Block], rows: np.ndarray, differentiable: bool
    ) -> list[_Rows]:
        """Solve in the input's dtype, then the failed rows in float64, then in the log domain."""
        finished: list[_Rows] = []
        is_float32 = finfo(blocks[0].mass).bits < 64
        try_float32 = is_float32 and self._float32_will_do(differentiable)
        for use_float64 in (False, True) if try_float32 else (True,):
            if use_float64 and is_float32:  # the weights must sum to 1 in their new precision too
                total = sum(widen(block.weights).sum(0) for block in blocks)
                blocks = [Block(b.kernel, widen(b.mass), widen(b.weights) / total) for b in blocks]
            done, failed = self._iterate(
                PlainSinkhorn.start(blocks, self.exponent, differentiable=differentiable), rows
            )
            if differentiable and 0 < len(failed) < len(rows):
                # The failed rows' NaN would spread to the gradients of shared parameters.
                good = np.setdiff1d(np.arange(len(rows)), failed)
                done = self._solve_chunk([b.take(good) for b in blocks], rows[good], differentiable)
            finished += done
            if not len(failed):
                return finished
            rows, blocks = rows[failed], [block.take(failed) for block in blocks]
        return finished + self._iterate(LogSinkhorn.start(blocks, self.exponent), rows)[0]

    def _float32_will_do(self, differentiable: bool) -> bool:
        # The power 1 / (1 - f) amplifies rounding errors, `tol` must be well above them, and
        # gradients need three times the exponent range of the values.
        stable = self.exponent is None or float(to_numpy(self.exponent)) < 0.99
        return stable and (self.tol is None or self.tol >= 1e-5) and not differentiable

    def _iterate(self, state: Sinkhorn, rows: np.ndarray) -> tuple[list[_Rows], np.ndarray]:
        """Return the finished `rows`, and the positions of those that need more precision."""
        finished, failed = [], []
        active = np.arange(len(rows))
        for count in range(1, self.max_iter + 1):
            last = count == self.max_iter
            checked = last or (self.tol is not None and count % _CHECK_EVERY == 0)
            state.step(checked=checked)
            if not checked:
                continue
            accurate = state.accurate()
            converged = accurate if self.tol is None else to_numpy(state.converged(self.tol))
            done = accurate & (converged | last)
            failed.append(active[~accurate])
            if done.any():
                values = state.result(np.flatnonzero(done), normalize=self.normalize)
                finished.append(_Rows(rows[active[done]], values, converged[done]))
            remaining = np.flatnonzero(accurate & ~done)
            if not len(remaining):
                break
            if len(remaining) < len(active):
                state.keep(remaining)
                active = active[remaining]
        return finished, np.sort(np.concatenate(failed))


def members_by_kernel(kernels: Sequence[Kernel | None]) -> list[list[int]]:
    """Group the members that share a kernel, and so its matrix products."""
    groups: dict[int, list[int]] = {}
    for member, kernel in enumerate(kernels):
        groups.setdefault(id(kernel), []).append(member)
    return list(groups.values())


def _rows_last(histograms: Array, members: list[int], rows: slice) -> Array:
    """Return these members and rows as a contiguous (N, n_members, n_rows) array."""
    if isinstance(histograms, Sequence) or len(members) < len(histograms):
        histograms = backend_of(histograms[0]).stack([histograms[each][rows] for each in members])
    else:
        histograms = histograms[:, rows]
    mass = histograms.swapaxes(0, 2).swapaxes(1, 2)
    if isinstance(mass, np.ndarray):
        return np.ascontiguousarray(mass)
    if needs_grad(mass):  # near zero, the true gradient overflows
        mass = torch.where(mass > finfo(mass).tiny, mass, mass.detach())
    return mass.contiguous()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _run_in_threads(work: Callable[[int], None], items: Sequence[int]) -> None:
    """Call `work` on each item, in parallel where possible.

    BLAS parallelizes only matrix products, and small ones poorly. One thread per chunk, with
    single-threaded BLAS, also parallelizes the divisions and logarithms. The BLAS limit is global,
    so only one caller at a time may set it; concurrent callers run sequentially.
    """
    if len(items) > 1 and _blas_lock.acquire(blocking=False):
        try:
            allowed = min((pool["num_threads"] for pool in _blas().info()), default=1)
            if allowed > 1:
                with (
                    _blas().limit(limits=1),
                    ThreadPoolExecutor(min(allowed, _MAX_THREADS)) as pool,
                ):
                    list(pool.map(work, items))
                return
        finally:
            _blas_lock.release()
    for item in items:
        work(item)
