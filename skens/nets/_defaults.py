"""What "auto" means for NetClassifier and NetRegressor. `benchmarks/tables.py` measures it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor

from skens._utils._checks import is_number
from skens._utils._tensors import tensors_in
from skens._utils._warnings import warn
from skens.nets._mlp import MLP
from skens.nets._soft_tree import SoftTree

HIDDEN_SIZES_ON_TABLES = (128, 64)
BETAS = (0.9, 0.95)
_MOST_PILOT_OUTPUTS = 32


def batch_size(n_rows: int, ours: bool) -> int:
    """A power of two from 32 to 1,024, near 4 √rows; near 2 √rows for one of `ours`."""
    return int(np.clip(2 ** round(math.log2((2 if ours else 4) * math.sqrt(n_rows))), 32, 1024))


def steps(n_rows: int, ours: bool, *, regression: bool) -> float:
    """The length of a training, or its limit if it stops early. It grows as √rows."""
    if not ours:
        return max(300, 30 * math.sqrt(n_rows))
    few_rows = 10 + n_rows**2 / 100  # which a net soon learns by heart
    return min(max(1000 if regression else 720, 12 * math.sqrt(n_rows)), few_rows, 4800)


def epochs(n_steps: float, n_rows: int, batch_rows: int) -> int:
    """Enough for a number of steps, and at least five."""
    return max(5, math.ceil(n_steps / math.ceil(n_rows / batch_rows)))


def warm_up_and_decay(n_steps: int) -> np.ndarray:
    """Factors on the rate that rise over the first 5% of the steps, and fall in a line to 0."""
    done = np.arange(n_steps) / max(n_steps, 1)
    return (1 - done) * np.minimum(1, (done + 1 / max(n_steps, 1)) / 0.05)


def most_bins(n_rows: int) -> int:
    """For the piecewise-linear functions of a numeric column."""
    return int(np.clip(math.sqrt(n_rows) / 2.3, 16, 64))


def embedding_gain(optimizer: Any, lr: Any) -> float:
    """Under Adam, an embedding learns up to ten times as fast as the layers, and at most at 0.1."""
    adaptive = optimizer in (torch.optim.Adam, torch.optim.AdamW)
    return float(np.clip(0.1 / lr, 1, 10)) if adaptive and is_number(lr) and lr > 0 else 1.0


def scale_penalty(n_rows: int, *, regression: bool) -> float:
    """The L1 penalty on an embedding's scales. Like a prior, it counts for less with more rows."""
    return (0.5 if regression else 2.4) / max(n_rows, 500)


def light_weight_decay(n_rows: int, *, regression: bool) -> float:
    """For a net that stops by itself, or that has few steps. A longer training needs less."""
    return min(0.08 if regression else 0.2, 150 / steps(n_rows, True, regression=regression))


def weight_decay(n_rows: int, noise: float, *, regression: bool) -> float:
    """Strong where the targets are noisy and the rows few, and next to none where neither."""
    if regression:  # the squared error goes on rewarding a fit to noise, so it needs more
        return 110 * noise * (1 + noise) / math.sqrt(max(n_rows, 200))
    return 110 * noise / math.sqrt(max(n_rows, 400))


def hidden_units(module: Any, params: dict[str, Any]) -> int:
    """The number of an MLP's hidden units, or of a SoftTree's leaves, given its arguments."""
    if issubclass(module, SoftTree):
        depth = params.get("depth", 5)
        return 2 ** min(depth, 16) if is_number(depth, integer=True) else 0
    widths = np.ravel(params.get("hidden_sizes", (128, 128)))
    return int(widths.sum()) if widths.dtype.kind == "i" else 0


def decay_factor_for_variances(n_inputs: int, units: int) -> float:
    """On the decay of an MLP that also learns the noise.

    Decay flattens the variance, so there is less of it where a net has little room to overfit.
    """
    return math.sqrt(min(n_inputs, 16) * min(max(units, 1), 512) / 1000)


def variance_factor(n_rows: int, n_inputs: int, units: int, decay: float) -> float:
    """How much larger the errors on new rows are than those from which a net learns the noise.

    It has the form of Akaike's final prediction error, 1 + 2p/n, with rules of thumb for 2p, twice
    the effective number of weights. A small net's is fixed. A large net's grows with its steps.
    """
    small = 40 * n_inputs / (1 + decay / 3)
    large = (
        5 * (min(n_inputs, 16) - 1) * math.sqrt(n_rows) * min(units / 256, 1) / (1 + decay / 1.5)
    )
    return min(3.0, 1 + max(small, large) / n_rows)


def noise_share(sample: Any, y: np.ndarray) -> float:
    """The share of the targets' variance that a small forest can't predict from some rows.

    It stands in for a validation set, which would cost rows and a second training.
    """
    X = np.hstack([part.reshape(len(y), -1).float().numpy() for part in tensors_in(sample)])
    if y.ndim == 1:
        y = (y[:, None] == np.unique(y)[:_MOST_PILOT_OUTPUTS]).astype(np.float64)
    else:
        y = y[:, :_MOST_PILOT_OUTPUTS] - y[0, :_MOST_PILOT_OUTPUTS]  # a constant is now exactly 0
        y = ((y - y.mean(axis=0)) / np.where(y.any(axis=0), y.std(axis=0), 1)).round(3)
    if len(y) < 20 or not y.var(axis=0).any() or np.isinf(X).any():
        return 0.5
    held_out = np.random.default_rng(0).permutation(len(y)) % 4 == 0
    n_features = min(X.shape[1], max(16, math.isqrt(X.shape[1])))
    forest = ExtraTreesRegressor(16, max_features=n_features, min_samples_leaf=2, random_state=0)
    predicted = forest.fit(X[~held_out], y[~held_out].squeeze()).predict(X[held_out])
    error = np.square(predicted.reshape(-1, y.shape[1]) - y[held_out]).mean(axis=0).sum()
    # In steps of √2, since it is no more exact than that, and should not turn on a rounding error.
    return 2 ** (round(2 * math.log2(np.clip(error / y.var(axis=0).sum(), 1e-4, 1))) / 2)


def learning_rate(module: Any, params: dict[str, Any]) -> float:
    """Higher for our own modules, on which it was measured, than for one that we don't know."""
    if module is SoftTree:
        return 0.03
    if module is MLP:
        widths = np.ravel(params.get("hidden_sizes", 128))
        widest = widths.max(initial=128) if widths.dtype.kind == "i" else 128
        return 0.01 * 128 / int(widest)
    return 0.003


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
    varies = scale > 1e-14 * shift.abs()
    if (blurred := varies & (scale < 1e-5 * shift.abs())).any():
        feature = int(blurred.nonzero()[0])
        warn(
            f"Feature {feature} of X varies by {scale[feature]:.2g} around {shift[feature]:.2g}, "
            "which float32 can't resolve. Put a StandardScaler before the net."
        )
    return shift, torch.where(scale > 1e-7 * shift.abs(), scale, shift.abs().clamp_min(1))
