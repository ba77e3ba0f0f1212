"""What "auto" means for NetClassifier and NetRegressor. `benchmarks/tables.py` measures it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor

from skens._utils._checks import is_number
from skens._utils._tensors import tensors_in
from skens._utils._typing import TensorTree
from skens._utils._warnings import warn
from skens.nets._modules import MLP, SoftTree

HIDDEN_SIZES_ON_TABLES = (128, 64)
BETAS = (0.9, 0.95)
_MAX_NOISE_OUTPUTS = 32  # classes or targets from which the noise is estimated


def batch_size(n_rows: int, builtin: bool) -> int:
    """Return a power of two from 32 to 1,024, near 4 √rows, or 2 √rows for a `builtin` module."""
    return int(np.clip(2 ** round(math.log2((2 if builtin else 4) * math.sqrt(n_rows))), 32, 1024))


def steps(n_rows: int, builtin: bool, *, regression: bool) -> float:
    """Return the number of training steps, or its limit under early stopping."""
    if not builtin:
        return max(300, 30 * math.sqrt(n_rows))
    few_rows = 10 + n_rows**2 / 100  # a net soon overfits a small table
    return min(max(1000 if regression else 720, 12 * math.sqrt(n_rows)), few_rows, 4800)


def epochs(n_steps: float, n_rows: int, batch_rows: int) -> int:
    """Return enough epochs for `n_steps`, and at least five."""
    return max(5, math.ceil(n_steps / math.ceil(n_rows / batch_rows)))


def warm_up_and_decay(n_steps: int) -> np.ndarray:
    """Return learning rate factors that rise for 5% of the steps, and then fall linearly to 0."""
    done = np.arange(n_steps) / max(n_steps, 1)
    return (1 - done) * np.minimum(1, (done + 1 / max(n_steps, 1)) / 0.05)


def max_bins(n_rows: int) -> int:
    """Return the maximum number of bins in the piecewise-linear embedding of a column."""
    return int(np.clip(math.sqrt(n_rows) / 2.3, 16, 64))


def embedding_gain(optimizer: Callable, lr: float) -> float:
    """Return the factor on the embedding's learning rate: under Adam up to 10, or a rate of 0.1."""
    adaptive = optimizer in (torch.optim.Adam, torch.optim.AdamW)
    return float(np.clip(0.1 / lr, 1, 10)) if adaptive and is_number(lr) and lr > 0 else 1.0


def scale_penalty(n_rows: int, *, regression: bool) -> float:
    """Return the L1 penalty on an embedding's scales. Like a prior, it fades with more rows."""
    return (0.5 if regression else 2.4) / max(n_rows, 500)


def light_weight_decay(n_rows: int, *, regression: bool) -> float:
    """Return the weight decay for early stopping or small tables. Longer training needs less."""
    return min(0.08 if regression else 0.2, 150 / steps(n_rows, True, regression=regression))


def weight_decay(n_rows: int, noise: float, *, regression: bool) -> float:
    """Return a weight decay that grows with the targets' `noise`, and falls with more rows."""
    if regression:  # the squared error goes on rewarding a fit to noise, so it needs more
        return 110 * noise * (1 + noise) / math.sqrt(max(n_rows, 200))
    return 110 * noise / math.sqrt(max(n_rows, 400))


def hidden_units(module: type, params: dict[str, Any]) -> int:
    """Return the number of an MLP's hidden units or a SoftTree's leaves, given its arguments."""
    if issubclass(module, SoftTree):
        depth = params.get("depth", 5)
        return 2 ** min(depth, 16) if is_number(depth, integer=True) else 0
    widths = np.ravel(params.get("hidden_sizes", (128, 128)))
    return int(widths.sum()) if widths.dtype.kind == "i" else 0


def decay_factor_for_variances(n_inputs: int, units: int) -> float:
    """Return the factor on the weight decay of an MLP that also predicts variances.

    Decay flattens the variance, so there is less of it where a net has little room to overfit.
    """
    return math.sqrt(min(n_inputs, 16) * min(max(units, 1), 512) / 1000)


def variance_factor(n_rows: int, n_inputs: int, units: int, decay: float) -> float:
    """Estimate the ratio of a net's squared error on new rows to that on its training rows.

    It has the form of Akaike's final prediction error, 1 + 2p/n, with rules of thumb for 2p, twice
    the effective number of weights. A small net's is fixed. A large net's grows with its steps.
    """
    small = 40 * n_inputs / (1 + decay / 3)
    large = (
        5 * (min(n_inputs, 16) - 1) * math.sqrt(n_rows) * min(units / 256, 1) / (1 + decay / 1.5)
    )
    return min(3.0, 1 + max(small, large) / n_rows)


def noise_share(sample: TensorTree, y: np.ndarray) -> float:
    """Estimate the fraction of the targets' variance that is noise, with a small forest.

    A validation set for the weight decay would cost rows and a second training.
    """
    X = np.hstack([part.reshape(len(y), -1).float().numpy() for part in tensors_in(sample)])
    if y.ndim == 1:
        y = (y[:, None] == np.unique(y)[:_MAX_NOISE_OUTPUTS]).astype(np.float64)
    else:
        y = y[:, :_MAX_NOISE_OUTPUTS] - y[0, :_MAX_NOISE_OUTPUTS]  # a constant is now exactly 0
        y = ((y - y.mean(axis=0)) / np.where(y.any(axis=0), y.std(axis=0), 1)).round(3)
    # A sample of very wide rows, or of the few rows that have a weight, may be short.
    if len(y) < 20 or not y.var(axis=0).any() or np.isinf(X).any():
        return 0.5
    held_out = np.random.default_rng(0).permutation(len(y)) % 4 == 0
    n_features = min(X.shape[1], max(16, math.isqrt(X.shape[1])))
    forest = ExtraTreesRegressor(16, max_features=n_features, min_samples_leaf=2, random_state=0)
    predicted = forest.fit(X[~held_out], y[~held_out].squeeze()).predict(X[held_out])
    error = np.square(predicted.reshape(-1, y.shape[1]) - y[held_out]).mean(axis=0).sum()
    # In steps of √2, since it is no more exact than that, and should not turn on a rounding error.
    return 2 ** (round(2 * math.log2(np.clip(error / y.var(axis=0).sum(), 1e-4, 1))) / 2)


def learning_rate(module: object, params: dict[str, Any]) -> float:
    """Return the tuned learning rate of a built-in module, or a cautious one for any other."""
    if module is SoftTree:
        return 0.03
    if module is MLP:
        widths = np.ravel(params.get("hidden_sizes", 128))
        widest = widths.max(initial=128) if widths.dtype.kind == "i" else 128
        return 0.01 * 128 / int(widest)
    return 0.003


def input_scaling(sample: TensorTree) -> list[np.ndarray] | None:
    """Return the shift and scale of each feature, or None if all are near unit scale."""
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
    varies = scale > 1e-14 * shift.abs()
    if (too_fine := varies & (scale < 1e-5 * shift.abs())).any():
        feature = int(too_fine.nonzero()[0])
        warn(
            f"Feature {feature} of X varies by {scale[feature]:.2g} around {shift[feature]:.2g}, "
            "which float32 can't resolve. Put a StandardScaler before the net."
        )
    scale = torch.where(scale > 1e-7 * shift.abs(), scale, shift.abs().clamp_min(1))
    return [shift.numpy(), scale.numpy()]
