"""A fast path for tiny balanced problems, where Python overhead outweighs the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from skens._utils._typing import Array
from skens.transport._kernels import DenseKernel, Kernel

_MAX_VALUES = 2**12
_MIN_ENTRY = 1e-30  # bounds K and 1 / v from below, so that every product fits float64
_LIKE_FLOAT64 = np.empty(0)


def solve_small(
    kernels: Sequence[Kernel], histograms: Array | Sequence[Array], weights: Array, n_iter: int
) -> np.ndarray | None:
    """Return the normalized barycenters, or None if the problem doesn't suit this path."""
    kernel = kernels[0]
    if not (
        isinstance(histograms, np.ndarray)
        and histograms.size <= _MAX_VALUES
        and len(weights) == 1
        and type(kernel) is DenseKernel
        and kernel.shape[1] * len(histograms) * histograms.shape[1] <= _MAX_VALUES
        and kernels.count(kernel) == len(kernels)
        and not kernel._tensors()
        and kernel._smallest() >= _MIN_ENTRY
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
    if not (v.max() < 1 / _MIN_ENTRY and v.min() > _MIN_ENTRY):
        return None
    p = p.reshape(n_rows, -1)
    return (p / p.sum(axis=1, keepdims=True)).astype(histograms.dtype, copy=False)
