"""One Sinkhorn iteration of the barycenter problem, in plain arithmetic and in the log domain.

With f = 1 for a balanced problem and reg_m / (reg_m + reg) otherwise, for each member l:

    u = (mass / K v) ** f
    q = K.T u
    p = exp Σ w log q            if balanced (Benamou et al. 2015)
        (Σ w q**(1-f))**(1/(1-f))  if not (Chizat et al. 2018)
    v = (p / q) ** f

Arrays are laid out (label, member, row). Members that share a kernel then need one matrix product
between them, and every other operation runs along the long, contiguous axis of rows.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np
import torch

from skens._utils._typing import Array
from skens.transport._arrays import (
    LOG_ZERO_MASS,
    amax,
    amin,
    backend_of,
    finfo,
    logsumexp,
    safe_log,
    softmax,
    to_numpy,
)
from skens.transport._kernels import DenseKernel, Kernel

Exponent: TypeAlias = Array | None  # f, as a float or a scalar tensor; None if balanced

_SMALL_VALUES = 2**12  # up to this size, Python's overhead outweighs the arithmetic
_SMALL_MIN_ENTRY = 1e-30  # bounds K and 1 / v from below, so that every product fits float64
_LIKE_FLOAT64 = np.empty(0)


@dataclass
class Block:
    """The members that share one kernel."""

    kernel: Kernel
    mass: Array  # (N, members, rows)
    weights: Array  # (members, rows), or (members, 1) when all rows share them

    def take(self, rows: np.ndarray) -> Block:
        """Return the same members restricted to `rows`."""
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, rows]
        return Block(self.kernel, take_rows(self.mass, rows), weights)

    def weighted_sum(self, values: Array) -> Array:
        """Compute Σ w · values over the members."""
        if isinstance(values, np.ndarray) and self.weights.shape[1] == 1:
            return self.weights[:, 0] @ values
        return (values * self.weights).sum(1)

    def weighted_log(self, values: Array) -> Array:
        """Compute Σ w · log(values) over the members."""
        # Logarithms would take a third to a half of an iteration. With equal weights, take that of
        # the members' product instead, over fewer members at a time once it over- or underflows.
        while isinstance(values, np.ndarray) and (size := self.n_factors) > 1:
            starts = range(0, values.shape[1], size)
            try:
                with np.errstate(over="raise", under="raise"):
                    products = [values[:, start : start + size].prod(axis=1) for start in starts]
            except FloatingPointError:
                self.n_factors = (size + 1) // 2
            else:
                return self.weights[0, 0] * reduce(operator.iadd, map(np.log, products))
        return self.weighted_sum(backend_of(values).log(values))

    @cached_property
    def n_factors(self) -> int:
        """How many members share a logarithm: at first all, if they have one weight on all rows."""
        equal = self.weights.shape[1] == 1 and (self.weights == self.weights[0]).all()
        return len(self.weights) if equal else 1


def take_rows(values: Array, rows: np.ndarray) -> Array:
    """Like ``values[..., rows]``, but keeps the rows contiguous, unlike NumPy's indexing."""
    if len(rows) == values.shape[-1]:  # `rows` is sorted and unique
        return values
    return values.take(rows, axis=-1) if isinstance(values, np.ndarray) else values[..., rows]


def _product(apply: Callable[[Array], Array], values: Array) -> Array:
    labels, members, rows = values.shape
    return apply(values.reshape(labels, members * rows)).reshape(-1, members, rows)


class Sinkhorn(ABC):
    """The state of the iteration for a chunk of rows, with the scalings `v` of each block."""

    q: list[Array]
    previous_v: list[Array]
    p: Array

    def __init__(self, blocks: list[Block], exponent: Exponent, v: Sequence[Array]) -> None:
        self.blocks, self.exponent, self.v = blocks, exponent, list(v)

    @abstractmethod
    def step(self, *, checked: bool) -> None:
        """Run one iteration. `checked` says whether `accurate` and `converged` follow it."""

    @abstractmethod
    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        """Return the barycenters of `rows`, of shape (M, n_rows)."""

    @abstractmethod
    def marginals(self, block: int) -> tuple[Array, Array]:
        """Return a block's target marginals v · q, before and after the last update of v."""

    def log(self, values: Array) -> Array:
        """Return the logarithm of one of the state's arrays."""
        return values

    def accurate(self) -> np.ndarray:
        """Return a mask of the rows that neither underflow nor overflow has affected."""
        return np.ones(self.p.shape[-1], dtype=bool)

    def converged(self, tol: float) -> Array:
        """Return a mask of the rows on which no marginal has changed by more than `tol`.

        The change in p is no criterion: at small `reg`, p stalls long before it has converged.
        """
        nx, flags = backend_of(self.p), []
        for index, block in enumerate(self.blocks):
            before, after = self.marginals(index)
            change = abs(before - after).sum(0) / nx.maximum(before, after).sum(0)
            flags.append((change <= tol) | (block.weights <= 0))
        return nx.concatenate(flags).all(0)

    def keep(self, rows: np.ndarray) -> None:
        """Drop all rows but `rows`."""
        self.blocks = [block.take(rows) for block in self.blocks]
        self.v = [take_rows(v, rows) for v in self.v]


def _initial_v(blocks: list[Block], value: float) -> list[Array]:
    nx = backend_of(blocks[0].mass)
    return [nx.full((b.kernel.shape[1], *b.mass.shape[1:]), value, type_as=b.mass) for b in blocks]


class PlainSinkhorn(Sinkhorn):
    """The iteration by matrix products. After `start`, it detects the rows affected by underflow.

    An entry of K, or a term of K x, below the smallest normal number `tiny` is lost. The product is
    then off by at most tiny · n · (1 + max x), which is harmless while it stays under the rounding
    error of the product's smallest entry. `margin` tracks that ratio for each row.
    """

    margin: Array = None
    min_margin = 0.0
    in_place = tracks_every_step = False

    def __init__(self, blocks: list[Block], exponent: Exponent, v: Sequence[Array]) -> None:
        super().__init__(blocks, exponent, v)
        self.products = [block.kernel._products(block.mass) for block in blocks]

    @classmethod
    def start(cls, blocks: list[Block], f: Exponent, *, differentiable: bool) -> PlainSinkhorn:
        """Return the state before the first iteration."""
        like = blocks[0].mass
        if f is not None:
            blocks = [Block(b.kernel, _power(b.mass, f), b.weights) for b in blocks]
        state, limits = cls(blocks, f, _initial_v(blocks, 1.0)), finfo(like)
        size = max(max(block.kernel.shape) for block in blocks)
        # The backward pass divides by these values up to three times over.
        tiny = float(limits.tiny) ** (1 / 3 if differentiable else 1)
        state.min_margin = tiny * size / float(limits.eps)
        # A kernel far from underflow bounds every ratio. Then only the overall scale can go wrong,
        # and one check after the last iteration finds that.
        state.tracks_every_step = min(b.kernel._smallest() for b in blocks) < state.min_margin**0.5
        state.in_place = not differentiable
        state.margin = backend_of(like).ones((like.shape[-1],), type_as=like)
        return state

    def step(self, *, checked: bool) -> None:
        f, track = self.exponent, self.margin is not None and (checked or self.tracks_every_step)
        # Overwriting a divisor that isn't needed again keeps the data in the CPU cache.
        divide = _divide_in_place if self.in_place and not checked else operator.truediv
        self.previous_v = list(self.v) if checked else []
        self.q, terms = [], []
        for block, (apply, apply_transposed) in zip(self.blocks, self.products, strict=True):
            kv = _product(apply, v := self.v.pop(0))
            if track:
                self._track_margin(v, kv)
            del v  # so that q reuses its memory
            u = divide(block.mass, kv if f is None else kv**f)
            q = _product(apply_transposed, u)
            if track:
                self._track_margin(u, q)
            self.q.append(q)
            terms.append(block.weighted_log(q) if f is None else block.weighted_sum(q ** (1 - f)))
        total = sum(terms[1:], terms[0])
        self.p = backend_of(total).exp(total) if f is None else total ** (1 / (1 - f))
        ratios = [divide(self.p[:, None, :], q) for q in self.q]
        self.v = ratios if f is None else [ratio**f for ratio in ratios]

    def _track_margin(self, factor: Array, product: Array) -> None:
        ratio = amin(product, 0) / (1 + amax(factor, 0))
        self.margin = backend_of(ratio).minimum(self.margin, amin(ratio, 0))

    def log(self, values: Array) -> Array:
        return safe_log(values, LOG_ZERO_MASS)

    def accurate(self) -> np.ndarray:
        # NaN fails both tests.
        return to_numpy((self.margin >= self.min_margin) & (self.p.sum(0) < np.inf))

    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        p = take_rows(self.p, rows)
        return p / p.sum(0) if normalize else p

    def marginals(self, block: int) -> tuple[Array, Array]:
        return self.previous_v[block] * self.q[block], self.v[block] * self.q[block]

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self.margin = self.margin[rows]


class LogSinkhorn(Sinkhorn):
    """The iteration in the log domain: slow, but stable at any `reg`. All arrays hold logs."""

    @classmethod
    def start(cls, blocks: list[Block], f: Exponent) -> LogSinkhorn:
        """Return the state before the first iteration, for blocks of plain masses."""
        blocks = [Block(b.kernel, safe_log(b.mass, LOG_ZERO_MASS), b.weights) for b in blocks]
        return cls(blocks, f, _initial_v(blocks, 0.0))

    def step(self, *, checked: bool) -> None:
        f = 1.0 if self.exponent is None else self.exponent
        self.q = []
        for block, v in zip(self.blocks, self.v, strict=True):
            u = f * (block.mass - _product(block.kernel.log_apply, v))
            self.q.append(_product(block.kernel.log_apply_transposed, u))
        pairs = zip(self.blocks, self.q, strict=True)
        if self.exponent is None:
            self.p = sum(block.weighted_sum(q) for block, q in pairs)
        else:
            terms = [safe_log(block.weights, LOG_ZERO_MASS) + (1 - f) * q for block, q in pairs]
            self.p = logsumexp(backend_of(u).concatenate(terms, axis=1).swapaxes(0, 1)) / (1 - f)
        self.previous_v = self.v
        self.v = [f * (self.p[:, None, :] - q) for q in self.q]

    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        p = take_rows(self.p, rows)
        return softmax(p.T).T if normalize else backend_of(p).exp(p)

    def marginals(self, block: int) -> tuple[Array, Array]:
        nx = backend_of(self.p)
        before, after = self.previous_v[block] + self.q[block], self.v[block] + self.q[block]
        top = nx.maximum(amax(before, 0), amax(after, 0))  # only their ratio matters
        # A member without mass counts as converged.
        before = nx.where(amax(self.blocks[block].mass, 0) > LOG_ZERO_MASS, before, after)
        return nx.exp(before - top) + 1e-300, nx.exp(after - top) + 1e-300


def solve_small(
    kernels: Sequence[Kernel], histograms: Array | Sequence[Array], weights: Array, n_iter: int
) -> np.ndarray | None:
    """Return the normalized barycenters of a tiny balanced problem, and None for any other."""
    kernel = kernels[0]
    if not (
        isinstance(histograms, np.ndarray)
        and histograms.size <= _SMALL_VALUES
        and len(weights) == 1
        and type(kernel) is DenseKernel
        and kernel.shape[1] * len(histograms) * histograms.shape[1] <= _SMALL_VALUES
        and kernels.count(kernel) == len(kernels)
        and not kernel._tensors()
        and kernel._smallest() >= _SMALL_MIN_ENTRY
    ):
        return None
    matrix = kernel._plain(_LIKE_FLOAT64)
    n_members, n_rows, n_labels = histograms.shape
    mass, member_weights = histograms.reshape(-1, n_labels), weights[0].astype(np.float64)
    v = np.ones((len(mass), matrix.shape[1]))
    with np.errstate(all="ignore"):
        for _ in range(n_iter):
            q = ((mass / (v @ matrix.T)) @ matrix).reshape(n_members, -1)
            p = np.exp(member_weights @ np.log(q))
            v = (p / q).reshape(v.shape)
    if not (v.max() < 1 / _SMALL_MIN_ENTRY and v.min() > _SMALL_MIN_ENTRY):
        return None
    p = p.reshape(n_rows, -1)
    return (p / p.sum(axis=1, keepdims=True)).astype(histograms.dtype, copy=False)


def _divide_in_place(dividend: Array, divisor: Array) -> Array:
    """Divide, and write the quotient into `divisor`."""
    divide: Callable[..., Array] = np.divide if isinstance(divisor, np.ndarray) else torch.div
    return divide(dividend, divisor, out=divisor)


def _power(values: Array, exponent: Exponent) -> Array:
    """Compute ``values ** exponent``, with a gradient of 0 at 0 instead of infinity."""
    nx = backend_of(values)
    positive = values > 0
    return nx.where(positive, nx.where(positive, values, 1.0) ** exponent, 0.0)
