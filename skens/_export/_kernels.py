"""Kernels as modules. Each holds its values as buffers, and returns a `Kernel` when called."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from skens._export._parts import Part, is_recorded, refusal
from skens._utils._typing import Device
from skens.transport import DenseKernel, Kernel, SparseKernel
from skens.transport._arrays import LOG_ZERO_MASS, amax, logsumexp

_SAFE_LOG = 50.0  # with |log K| below this, plain products are safe even in float32
_MIN_LOG = -700.0  # of a normal number in float64
_MIN_ACCURATE_LOG = -600.0  # a plain product above this has lost no term to underflow
_MAX_DENSE_ENTRIES = 2**12  # up to this size, a kernel is held densely and summed as logarithms
_MAX_CUSTOM_ENTRIES = 2**24  # of a user's kernel, which is converted to a matrix
_MAX_REDONE = 2**22  # log-domain terms at a time

_Product = Callable[[torch.Tensor, bool], torch.Tensor]


def kernel_module(kernel: Kernel, *, logs: bool) -> Part:
    """The kernel as a module. Without `logs`, only its plain products will be used."""
    size = math.prod(kernel.shape)
    kernel = copy.copy(kernel)  # which keeps what is made here out of the original's cache
    if type(kernel) is DenseKernel:
        return _Dense(kernel._make_log(np.empty(0)), logs=logs)
    if type(kernel) is SparseKernel and size > _MAX_DENSE_ENTRIES:
        return _Sparse(kernel)
    if size > _MAX_CUSTOM_ENTRIES:
        why = f"a kernel of your own is exported as a matrix, which has {size:,} entries"
        raise refusal(kernel, why, "Give a DenseKernel or a SparseKernel")
    return _Dense(Kernel._log_rows(kernel, np.arange(kernel.shape[0])), logs=logs)


class GraphKernel(Kernel):
    """A kernel for one forward pass, made of two functions ``f(x, transposed)``.

    `plain` is the matrix product, and `exact` the same in the log domain. A `bounded` kernel can't
    underflow, so its log-domain products go through `plain`, which is faster.
    """

    def __init__(
        self, size: tuple[int, int], bounded: bool, plain: _Product, exact: _Product
    ) -> None:
        self.size, self.bounded, self.plain, self.exact = size, bounded, plain, exact

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def _log(self, log_x: torch.Tensor, transposed: bool) -> torch.Tensor:
        if not self.bounded:
            return self.exact(log_x, transposed)
        top = amax(log_x, 0)
        return self.plain((log_x - top).exp(), transposed).log() + top

    def apply(self, v: torch.Tensor) -> torch.Tensor:
        return self.plain(v, False)

    def apply_transposed(self, u: torch.Tensor) -> torch.Tensor:
        return self.plain(u, True)

    def log_apply(self, log_v: torch.Tensor) -> torch.Tensor:
        return self._log(log_v, False)

    def log_apply_transposed(self, log_u: torch.Tensor) -> torch.Tensor:
        return self._log(log_u, True)

    def to(self, device: Device) -> Kernel:
        return self  # it is where its module is


class _Dense(Part):
    """Holds the matrix K, or log K if K itself would underflow."""

    def __init__(self, values: np.ndarray, *, logs: bool) -> None:
        bounded = bool(np.abs(values).max() <= _SAFE_LOG)
        with np.errstate(under="ignore"):
            super().__init__(values=values if logs and not bounded else np.exp(values))
        self.needs_float64 = self.holds_logs = logs and not bounded
        self.size = values.shape[0], values.shape[1]
        self.plain_first = values.size > _MAX_DENSE_ENTRIES and bool(values.max() <= _SAFE_LOG)

    def forward(self) -> GraphKernel:
        logs = matrix = self.widened(self.values)
        if self.holds_logs:
            matrix = torch.where(logs > _MIN_LOG, logs.exp(), 0.0)
        plain = partial(self._plain, matrix)
        return GraphKernel(self.size, not self.holds_logs, plain, partial(self._exact, plain, logs))

    def _plain(self, matrix: torch.Tensor, x: torch.Tensor, transposed: bool) -> torch.Tensor:
        return torch.mm(matrix.t() if transposed else matrix, x)

    def _exact(
        self, plain: _Product, logs: torch.Tensor, log_x: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        logs = logs if transposed else logs.t()
        if not self.plain_first:
            return logsumexp(logs[:, :, None] + log_x[:, None])
        # A plain product finds most entries. Those that it may have lost are redone as logarithms.
        top = amax(log_x, 0)
        product = plain((log_x - top).exp(), transposed)
        lost = product.detach().log() < _MIN_ACCURATE_LOG
        result = torch.where(lost, 1.0, product).log() + top
        places = lost.nonzero()
        step = max(1, _MAX_REDONE // logs.shape[0])
        for some in [places] if is_recorded() else places.split(step):
            labels, columns = some[:, 0], some[:, 1]
            terms = logs.index_select(1, labels) + log_x.index_select(1, columns)
            result = result.index_put((labels, columns), logsumexp(terms))
        return result


class _Sparse(Part):
    """The logarithms of the stored entries, by row and by column, and of the floor."""

    def __init__(self, kernel: SparseKernel) -> None:
        like = torch.empty(0, dtype=torch.float64)
        sides = [kernel._entries(like, transposed=way, log=True) for way in (False, True)]
        _, _, values, floor = (tensor.detach() for tensor in sides[0])
        super().__init__(floor=floor.numpy())
        self.sides = nn.ModuleList(
            _Rows(*(tensor.detach().numpy() for tensor in side[:3])) for side in sides
        )
        self.bounded = bool(floor.abs().max() <= _SAFE_LOG and (values <= _SAFE_LOG).all())
        self.shape, self.needs_float64 = kernel.shape, not self.bounded

    def forward(self) -> GraphKernel:
        return GraphKernel(self.shape, self.bounded, self._plain, self._exact)

    def _plain(self, x: torch.Tensor, transposed: bool) -> torch.Tensor:
        floor = self.widened(self.floor).exp()
        base = (floor * x).sum(0) if transposed else floor * x.sum(0)
        return self.sides[int(transposed)](x, False) + base

    def _exact(self, log_x: torch.Tensor, transposed: bool) -> torch.Tensor:
        floor = self.widened(self.floor)
        base = logsumexp(floor + log_x) if transposed else floor + logsumexp(log_x)
        stored = self.sides[int(transposed)](log_x, True)
        return logsumexp(torch.stack([stored, base.expand_as(stored)]))


class _Rows(Part):
    """A sparse matrix in groups of rows of like length, each padded to a dense block.

    Its products then only gather. Scatter-add is slow and non-deterministic in some runtimes.
    """

    def __init__(self, starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        lengths = np.diff(starts).clip(min=1)
        even = lengths.max() <= 2 * lengths.mean()
        sizes = np.zeros(len(lengths)) if even else np.log2(lengths.max() / lengths) // 2
        order = np.argsort(sizes, kind="stable")
        super().__init__(order=None if even else np.argsort(order))
        columns, values = np.append(columns, 0), np.append(values, LOG_ZERO_MASS)
        self.blocks: Any = nn.ModuleList()  # of Parts; ModuleList is not generic
        for size in np.unique(sizes):
            rows = np.flatnonzero(sizes == size)
            places = starts[rows] + np.arange(lengths[rows].max())[:, None]
            places = np.where(places < starts[rows + 1], places, -1)
            self.blocks.append(Part(columns=columns[places], values=values[places, None]))

    def forward(self, x: torch.Tensor, log: bool) -> torch.Tensor:
        """The product with `x`; with `log`, both are logarithms."""
        pieces = []
        for block in self.blocks:
            taken, values = nn.functional.embedding(block.columns, x), block.values.to(x.dtype)
            pieces.append(logsumexp(values + taken) if log else (values.exp() * taken).sum(0))
        return pieces[0] if self.order is None else torch.cat(pieces).index_select(0, self.order)
