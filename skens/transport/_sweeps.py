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
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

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
    to_numpy,
)
from skens.transport._kernels import Kernel

Exponent: TypeAlias = Array | None  # f, as a float or a scalar tensor; None if balanced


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
        if self.weights.shape[1] == 1 and isinstance(values, np.ndarray):
            return self.weights[:, 0] @ values
        return (values * self.weights).sum(1)

    def weighted_log(self, values: Array) -> Array:
        """Compute Σ w · log(values) over the members."""
        # Without AVX-512, NumPy's log takes half of an iteration. With equal weights, take the log
        # of the members' product instead, over as many members at a time as can't overflow.
        if isinstance(values, np.ndarray) and self.equal_weights:
            max_log = max(-np.log(values.min()), np.log(values.max()), 1.0)
            if (n_factors := -np.log(finfo(values).tiny) / max_log) >= 2:
                starts = range(0, values.shape[1], int(n_factors))
                logs = [np.log(values[:, i : i + int(n_factors)].prod(axis=1)) for i in starts]
                return self.weights[0, 0] * sum(logs[1:], logs[0])
        return self.weighted_sum(backend_of(values).log(values))

    @cached_property
    def equal_weights(self) -> bool:
        """Whether there are several members, all with the same weight on every row."""
        several = self.weights.shape[0] > 1 and self.weights.shape[1] == 1
        return several and bool((self.weights == self.weights[0]).all())


def take_rows(values: Array, rows: np.ndarray) -> Array:
    """Like ``values[..., rows]``, but keeps the rows contiguous, unlike NumPy's indexing."""
    if len(rows) == values.shape[-1]:  # `rows` is sorted and unique
        return values
    return values.take(rows, axis=-1) if isinstance(values, np.ndarray) else values[..., rows]


def _product(apply: Callable[[Array], Array], values: Array) -> Array:
    labels, members, rows = values.shape
    return apply(values.reshape(labels, members * rows)).reshape(-1, members, rows)


class Sweeps(ABC):
    """The state of the Sinkhorn iteration for a chunk of rows."""

    blocks: list[Block]
    v: list[Array]
    q: list[Array]
    previous_v: list[Array]
    p: Array

    def __init__(self, blocks: list[Block], exponent: Exponent, start: float) -> None:
        self.nx = backend_of(blocks[0].mass)
        self.blocks, self.exponent = blocks, exponent
        self.v = [
            self.nx.full((b.kernel.shape[1], *b.mass.shape[1:]), start, type_as=b.mass)
            for b in blocks
        ]

    @abstractmethod
    def sweep(self, *, checked: bool) -> None:
        """Run one iteration. `checked` says whether `trusted` and `error` are called after it."""

    @abstractmethod
    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        """Return the barycenters of `rows`, of shape (M, n_rows)."""

    @abstractmethod
    def marginals(self, member: int) -> tuple[Array, Array]:
        """Return a block's target marginals before and after the last update of v."""

    def log(self, values: Array) -> Array:
        """Return the logarithm of one of the state's arrays."""
        return values

    def trusted(self) -> np.ndarray:
        """Return a mask of the rows that neither underflow nor overflow has affected."""
        return np.ones(self.p.shape[-1], dtype=bool)

    def error(self) -> np.ndarray:
        """Return, for each row, the largest relative change of a marginal in the last iteration.

        The change in p is no criterion: at small `reg`, p stalls long before it has converged.
        """
        errors = []
        for index, block in enumerate(self.blocks):
            before, after = self.marginals(index)
            moved = self.nx.abs(before - after).sum(0) / self.nx.maximum(before, after).sum(0)
            errors.append(to_numpy(self.nx.where(block.weights > 0, moved, 0.0)))
        return np.concatenate(errors).max(axis=0)

    def keep(self, rows: np.ndarray) -> None:
        """Drop all rows but `rows`."""
        self.blocks = [block.take(rows) for block in self.blocks]
        self.v = [take_rows(v, rows) for v in self.v]


class PlainSweeps(Sweeps):
    """Sinkhorn iterations by matrix products, which detect the rows affected by underflow.

    An entry of K, or a term of K x, below the smallest normal number `tiny` is lost. The product is
    then off by at most tiny · n · (1 + max x), which is harmless while it stays under the rounding
    error of the product's smallest entry. `margin` tracks that ratio for each row.
    """

    def __init__(self, blocks: list[Block], exponent: Exponent, *, differentiable: bool) -> None:
        like = blocks[0].mass
        limits = finfo(like)
        size = max(max(block.kernel.shape) for block in blocks)
        # The backward pass divides by these values up to three times over.
        tiny = float(limits.tiny) ** (1 / 3 if differentiable else 1)
        self.min_margin = tiny * size / float(limits.eps)
        # A kernel far from underflow bounds every ratio. Then only the overall scale can go wrong,
        # and one check after the last iteration finds that.
        self.watchful = min(b.kernel._smallest() for b in blocks) < self.min_margin**0.5
        blocks = [
            Block(
                block.kernel._prepared(like),
                block.mass if exponent is None else _power(block.mass, exponent),
                block.weights,
            )
            for block in blocks
        ]
        super().__init__(blocks, exponent, start=1.0)
        self.in_place = not differentiable
        self.margin = self.nx.ones((like.shape[-1],), type_as=like)

    def sweep(self, *, checked: bool) -> None:
        """Run one iteration."""
        nx, f, watch = self.nx, self.exponent, checked or self.watchful
        # Overwriting a divisor that isn't needed again keeps the data in the CPU cache.
        divide = _divide_in_place if self.in_place and not checked else operator.truediv
        self.q, terms = [], []
        for block, v in zip(self.blocks, self.v, strict=True):
            kv = _product(block.kernel.apply, v)
            if watch:
                self._watch(v, kv)
            u = divide(block.mass, kv if f is None else kv**f)
            q = _product(block.kernel.apply_transposed, u)
            if watch:
                self._watch(u, q)
            self.q.append(q)
            terms.append(block.weighted_log(q) if f is None else block.weighted_sum(q ** (1 - f)))
        total = sum(terms[1:], terms[0])
        self.p = nx.exp(total) if f is None else total ** (1 / (1 - f))
        self.previous_v = self.v if checked else []
        ratios = [divide(self.p[:, None, :], q) for q in self.q]
        self.v = ratios if f is None else [ratio**f for ratio in ratios]

    def log(self, values: Array) -> Array:
        """Return the logarithm of one of the state's arrays."""
        return safe_log(values, LOG_ZERO_MASS)

    def _watch(self, factor: Array, product: Array) -> None:
        ratio = amin(product, 0) / (1 + amax(factor, 0))
        self.margin = self.nx.minimum(self.margin, amin(ratio, 0))

    def trusted(self) -> np.ndarray:
        """Return a mask of the rows without underflow or overflow. NaN fails both tests."""
        return to_numpy((self.margin >= self.min_margin) & (self.p.sum(0) < np.inf))

    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        """Return the barycenters of `rows`."""
        p = take_rows(self.p, rows)
        return p / p.sum(0) if normalize else p

    def marginals(self, member: int) -> tuple[Array, Array]:
        """Return the marginals v · q, with the previous and the current v."""
        return self.previous_v[member] * self.q[member], self.v[member] * self.q[member]

    def keep(self, rows: np.ndarray) -> None:
        """Drop all rows but `rows`."""
        super().keep(rows)
        self.margin = self.margin[rows]


class LogSweeps(Sweeps):
    """Sinkhorn iterations in the log domain: slow, but stable at any `reg`. Arrays hold logs."""

    def __init__(self, blocks: list[Block], exponent: Exponent) -> None:
        blocks = [Block(b.kernel, safe_log(b.mass, LOG_ZERO_MASS), b.weights) for b in blocks]
        super().__init__(blocks, exponent, start=0.0)

    def sweep(self, *, checked: bool) -> None:
        """Run one iteration."""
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
            self.p = logsumexp(self.nx.concatenate(terms, axis=1).swapaxes(0, 1)) / (1 - f)
        self.previous_v = self.v
        self.v = [f * (self.p[:, None, :] - q) for q in self.q]

    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        """Return the barycenters of `rows`."""
        p = take_rows(self.p, rows)
        if not normalize:
            return self.nx.exp(p)
        p = self.nx.exp(p - amax(p, 0))
        return p / p.sum(0)

    def marginals(self, member: int) -> tuple[Array, Array]:
        """Return the marginals v · q, with the previous and the current v, scaled to at most 1."""
        before, after = self.previous_v[member] + self.q[member], self.v[member] + self.q[member]
        top = self.nx.maximum(amax(before, 0), amax(after, 0))
        # A member without mass counts as converged.
        before = self.nx.where(amax(self.blocks[member].mass, 0) > LOG_ZERO_MASS, before, after)
        after, before = self.nx.exp(after - top), self.nx.exp(before - top)
        return before + 1e-300, after + 1e-300


def _divide_in_place(dividend: Array, divisor: Array) -> Array:
    """Divide, and write the quotient into `divisor`."""
    divide: Any = np.divide if isinstance(divisor, np.ndarray) else torch.div
    return divide(dividend, divisor, out=divisor)


def _power(values: Array, exponent: Exponent) -> Array:
    """Compute ``values ** exponent``, with a gradient of 0 at 0 instead of infinity."""
    nx = backend_of(values)
    positive = values > 0
    return nx.where(positive, nx.where(positive, values, 1.0) ** exponent, 0.0)
