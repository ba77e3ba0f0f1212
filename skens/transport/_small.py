"""The balanced iteration for a row or a few, where calls cost more than arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from skens.transport._kernels import DenseKernel, Kernel

_MOST_VALUES = 2**12
_LEAST_ENTRY = 1e-30  # of a kernel, and 1 / the largest v: no product then leaves float64's range
_FLOAT64 = np.empty(0)


def solve_small(
    kernels: Sequence[Kernel], histograms: Any, weights: Any, sweeps: int
) -> np.ndarray | None:
    """The normalised barycenters of stacked members with one dense kernel; None for other work."""
    kernel = kernels[0]
    if not (
        isinstance(histograms, np.ndarray)
        and histograms.size <= _MOST_VALUES
        and len(weights) == 1
        and type(kernel) is DenseKernel
        and kernel.shape[1] * len(histograms) * histograms.shape[1] <= _MOST_VALUES
        and kernels.count(kernel) == len(kernels)
        and not kernel._tensors()
        and kernel._smallest() >= _LEAST_ENTRY
    ):
        return None
    matrix = kernel._plain(_FLOAT64)
    n_members, n_rows, n_labels = histograms.shape
    mass, shares = histograms.reshape(-1, n_labels), weights[0].astype(np.float64)
    v = np.ones((len(mass), matrix.shape[1]))
    with np.errstate(all="ignore"):
        for _ in range(sweeps):
            q = ((mass / (v @ matrix.T)) @ matrix).reshape(n_members, -1)
            p = np.exp(shares @ np.log(q))
            v = (p / q).reshape(v.shape)
    if not (v.max() < 1 / _LEAST_ENTRY and v.min() > _LEAST_ENTRY):
        return None
    p = p.reshape(n_rows, -1)
    return (p / p.sum(axis=1, keepdims=True)).astype(histograms.dtype, copy=False)
