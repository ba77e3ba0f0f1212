"""What "auto" means for NetClassifier and NetRegressor. `benchmarks/defaults.py` measures it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from skens.nets._tensors import tensors_in

TUNE: dict = dict(b=4.0, s=40.0, wd=1.0, least=300, e=0.5)


def batch_size(n_rows: int) -> int:
    """A power of two near four times the root of the rows, from 32 to 1,024."""
    return int(np.clip(2 ** round(math.log2(TUNE["b"] * math.sqrt(n_rows))), 32, 1024))


def epochs(n_rows: int, batch_rows: int) -> int:
    """Enough for a number of steps that grows with the root of the rows, and at least five."""
    steps = max(TUNE["least"], TUNE["s"] * n_rows ** TUNE["e"])
    return max(5, math.ceil(steps / math.ceil(n_rows / batch_rows)))


def weight_decay(n_rows: int, regression: bool) -> float:
    """A fixed prior on the weights, which counts for less as the rows grow."""
    return TUNE["wd"] / n_rows


def input_scaling(sample: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The shift and scale for each feature of some rows, or None if they are near unit scale."""
    shifts, scales = [], []
    for part in tensors_in(sample):
        rows = part.double().reshape(len(part), -1)
        # The pixels of an image, or the steps of a series, keep their proportions.
        pooled = rows.reshape(-1, 1) if part.ndim > 2 else rows
        shifts.append(pooled.mean(0).expand(rows.shape[1]))
        scales.append(pooled.std(0, correction=0).expand(rows.shape[1]))
    shift, scale = torch.cat(shifts), torch.cat(scales)
    if scale.max() >= 0.2 and torch.hypot(shift, scale).max() <= 2:
        return None
    return shift, torch.where(scale > 1e-6 * shift.abs(), scale, shift.abs().clamp_min(1))
