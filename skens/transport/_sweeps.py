"""One sweep of the barycenter iteration, in plain arithmetic and in the log domain.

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
from typing import Any

import numpy as np
import torch

from skens.transport._arrays import (
    LOG_ZERO_MASS,
    Array,
    amax,
    amin,
    backend_of,
    finfo,
    logsumexp,
    safe_log,
    to_numpy,
)
from skens.transport._kernels import Kernel


@dataclass
class Block:
    """The members that share one kernel."""

    kernel: Kernel
    mass: Array  # (N, members, rows)
    weights: Array  # (members, rows), or (members, 1) when all rows share them

    def take(self, rows: np.ndarray) -> Block:
        """The same members on some of the rows."""
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, rows]
        return Block(self.kernel, take_rows(self.mass, rows), weights)

    def weighted_sum(self, values: Array) -> Array:
        """Σ w · values over the members."""
        if self.weights.shape[1] == 1 and isinstance(values, np.ndarray):
            return self.weights[:, 0] @ values
        return (values * self.weights).sum(1)

    def weighted_log(self, values: Array) -> Array:
        """Σ w · log(values) over the members."""
        # Without AVX-512, NumPy's logarithms are half of a sweep. Members of equal weight need only
        # that of their product, taken over as many at a time as stay in the range of floats.
        if isinstance(values, np.ndarray) and self.equal_weights:
            reach = max(-np.log(values.min()), np.log(values.max()), 1.0)
            if (room := -np.log(finfo(values).tiny) / reach) >= 2:
                starts = range(0, values.shape[1], int(room))
                logs = [np.log(values[:, at : at + int(room)].prod(axis=1)) for at in starts]
                return self.weights[0, 0] * sum(logs[1:], logs[0])
        return self.weighted_sum(backend_of(values).log(values))

    @cached_property
    def equal_weights(self) -> bool:
        """Whether there are several members, with one weight for all of them on all rows."""
        several = self.weights.shape[0] > 1 and self.weights.shape[1] == 1
        return several and bool((self.weights == self.weights[0]).all())


def take_rows(values: Array, rows: np.ndarray) -> Array:
    """``values[..., rows]``, with the rows still contiguous, which NumPy's indexing undoes."""
    if len(rows) == values.shape[-1]:  # rows are always in order
        return values
    return values.take(rows, axis=-1) if isinstance(values, np.ndarray) else values[..., rows]


def _product(apply: Callable[[Array], Array], values: Array) -> Array:
    labels, members, rows = values.shape
    return apply(values.reshape(labels, members * rows)).reshape(-1, members, rows)


class Sweeps(ABC):
    """The state of the iteration for a chunk of rows. `exponent` is f, or None if balanced."""

    blocks: list[Block]
    v: list[Array]
    q: list[Array]
    previous_v: list[Array]
    p: Array

    def __init__(self, blocks: list[Block], exponent: Any, start: float) -> None:
        self.nx = backend_of(blocks[0].mass)
        self.blocks, self.exponent = blocks, exponent
        self.v = [
            self.nx.full((b.kernel.shape[1], *b.mass.shape[1:]), start, type_as=b.mass)
            for b in blocks
        ]

    @abstractmethod
    def sweep(self, *, checked: bool) -> None:
        """Run one sweep. `checked` says that `trusted` will be asked after it."""

    @abstractmethod
    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        """The barycenters of `rows`, of shape (M, rows)."""

    @abstractmethod
    def marginals(self, member: int) -> tuple[Array, Array]:
        """A block's marginals on the targets before and after the last update of v, in scale."""

    def log(self, values: Array) -> Array:
        """The logarithm of one of this state's arrays."""
        return values

    def trusted(self) -> np.ndarray:
        """For each row, whether the arithmetic has lost nothing that matters."""
        return np.ones(self.p.shape[-1], dtype=bool)

    def error(self) -> np.ndarray:
        """For each row, the largest share of its mass that the last sweep moved in a marginal.

        The change in p would not do: at small `reg` it stands still long before it is right.
        """
        errors = []
        for index, block in enumerate(self.blocks):
            before, after = self.marginals(index)
            moved = self.nx.abs(before - after).sum(0) / self.nx.maximum(before, after).sum(0)
            errors.append(to_numpy(self.nx.where(block.weights > 0, moved, 0.0)))
        return np.concatenate(errors).max(axis=0)

    def keep(self, rows: np.ndarray) -> None:
        """Go on with some of the rows only."""
        self.blocks = [block.take(rows) for block in self.blocks]
        self.v = [take_rows(v, rows) for v in self.v]


class PlainSweeps(Sweeps):
    """Sweeps by matrix products, which notice the rows that underflow would change.

    An entry of K, or a term of K x, below the smallest normal number `tiny` is lost. The product
    is then off by at most tiny · n · (1 + max x), which is harmless while it stays under the
    rounding error of the product's smallest entry. `margin` tracks that ratio for each row.
    """

    def __init__(self, blocks: list[Block], exponent: Any, *, differentiable: bool) -> None:
        like = blocks[0].mass
        limits = finfo(like)
        size = max(max(block.kernel.shape) for block in blocks)
        # The backward pass divides by these values up to three times over.
        tiny = float(limits.tiny) ** (1 / 3 if differentiable else 1)
        self.least_margin = tiny * size / float(limits.eps)
        # A kernel far from underflow bounds every ratio, so only the scale can go wrong, and that
        # is still there to see when the sweeps end.
        self.watchful = min(b.kernel._smallest() for b in blocks) < self.least_margin**0.5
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
        """Run one sweep."""
        nx, f, watch = self.nx, self.exponent, checked or self.watchful
        # An array that nothing will look at again takes the quotient, and so stays in the cache.
        divide = _divide_over if self.in_place and not checked else operator.truediv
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
        """The logarithm of one of this state's arrays."""
        return safe_log(values, LOG_ZERO_MASS)

    def _watch(self, factor: Array, product: Array) -> None:
        ratio = amin(product, 0) / (1 + amax(factor, 0))
        self.margin = self.nx.minimum(self.margin, amin(ratio, 0))

    def trusted(self) -> np.ndarray:
        """The rows that have neither underflowed nor overflowed. NaN fails both tests."""
        return to_numpy((self.margin >= self.least_margin) & (self.p.sum(0) < np.inf))

    def result(self, rows: np.ndarray, *, normalize: bool) -> Array:
        """The barycenters of `rows`."""
        p = take_rows(self.p, rows)
        return p / p.sum(0) if normalize else p

    def marginals(self, member: int) -> tuple[Array, Array]:
        """The marginals v · q, with the old v and the new."""
        return self.previous_v[member] * self.q[member], self.v[member] * self.q[member]

    def keep(self, rows: np.ndarray) -> None:
        """Go on with some of the rows only."""
        super().keep(rows)
        self.margin = self.margin[rows]


class LogSweeps(Sweeps):
    """Sweeps on logarithms: slow, and right for any `reg`. Every array here is a logarithm."""

    def __init__(self, blocks: list[Block], exponent: Any) -> None:
        blocks = [Block(b.kernel, safe_log(b.mass, LOG_ZERO_MASS), b.weights) for b in blocks]
        super().__init__(blocks, exponent, start=0.0)

    def sweep(self, *, checked: bool) -> None:
        """Run one sweep."""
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
        """The barycenters of `rows`."""
        p = take_rows(self.p, rows)
        if not normalize:
            return self.nx.exp(p)
        p = self.nx.exp(p - amax(p, 0))
        return p / p.sum(0)

    def marginals(self, member: int) -> tuple[Array, Array]:
        """The marginals v · q, with the old v and the new, over their largest entry."""
        before, after = self.previous_v[member] + self.q[member], self.v[member] + self.q[member]
        top = self.nx.maximum(amax(before, 0), amax(after, 0))
        # A member without mass has nothing to settle.
        before = self.nx.where(amax(self.blocks[member].mass, 0) > LOG_ZERO_MASS, before, after)
        after, before = self.nx.exp(after - top), self.nx.exp(before - top)
        return before + 1e-300, after + 1e-300


def _divide_over(dividend: Array, divisor: Array) -> Array:
    """The quotient, written over the divisor."""
    divide: Any = np.divide if isinstance(divisor, np.ndarray) else torch.div
    return divide(dividend, divisor, out=divisor)


def _power(values: Array, exponent: Any) -> Array:
    """``values ** exponent``, with a zero gradient at 0 in place of an infinite one."""
    nx = backend_of(values)
    positive = values > 0
    return nx.where(positive, nx.where(positive, values, 1.0) ** exponent, 0.0)
