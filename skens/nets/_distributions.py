"""The settings and the losses of a `NetRegressor` that predicts a distribution."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

from skens._training._head import Head, mean_and_quantiles, mean_and_variance
from skens._utils._checks import check_option, check_positive
from skens._utils._quantiles import check_levels

_MEAN_WEIGHT = 0.05  # of the squared error in a quantile net's loss


def check_distribution(net: NeuralNet) -> None:
    """Raise if `distribution` or a parameter that goes with it is not valid."""
    kind = net.distribution
    check_option("distribution", kind, [None, "normal", "quantile"])
    check_positive("variance_factor", net.variance_factor, also=["auto"])
    if net.variance_factor != "auto" and kind != "normal":
        raise ValueError(
            f"variance_factor={net.variance_factor!r} has no variance to act on. Set "
            "distribution='normal', or leave it out."
        )
    levels = () if net.levels is None else tuple(np.sort(check_levels(net.levels)))
    if levels and (kind != "quantile" or not 2 <= len(set(levels)) == len(levels)):
        raise ValueError(
            f"levels={net.levels!r:.60} is not valid with distribution={kind!r}. Give at least two "
            "different levels and distribution='quantile', or leave it out."
        )
    if kind == "quantile" and (net.criterion != "auto" or net.get_params_for("criterion")):
        raise ValueError(
            "distribution='quantile' trains by the pinball loss, but a criterion is set. Leave "
            "criterion and its parameters out."
        )
    if hasattr(net, "head_"):
        head = Head(**net.head_)
        fitted = "quantile" if head.levels else "normal" if head.normal else None
        if kind != fitted or levels not in ((), head.levels):
            raise ValueError(
                f"distribution={kind!r} has changed since fit, or its levels have, so the fitted "
                "module can't train further. Set it back, or fit anew."
            )
    if kind and callable(net.predict_nonlinearity):
        raise ValueError(
            f"predict_nonlinearity would change the means of distribution={kind!r} and not their "
            "spread. Leave it out, and move it into the module."
        )


def normal_loss(criterion: Callable[..., Tensor], output: Tensor, y: Tensor) -> Tensor:
    """The criterion of the means, the targets and the variances."""
    mean, variance = mean_and_variance(output)
    if type(criterion) is nn.GaussianNLLLoss:
        # The likelihood's gradient neglects the rows that are fitted worst. So each row's is
        # scaled by a power of its variance (β-NLL; Seitzer et al., 2022), and the loss is not.
        mean = mean.detach().lerp(mean, variance.detach() ** 0.5)
        variance = variance.detach().lerp(variance, variance.detach() ** 0.25)
    return criterion(mean, y, variance)


def quantile_loss(l1_loss: nn.Module, output: Tensor, y: Tensor, levels: Sequence[float]) -> Tensor:
    """Twice the mean pinball loss, and a small squared error of the mean.

    The terms pass through torch's `L1Loss`, so that row weights and stacks work as for any net.
    """
    mean, quantiles = mean_and_quantiles(output, len(levels))
    errors = y.unsqueeze(-1) - quantiles
    pinball = errors.abs() + errors * errors.new_tensor([2 * level - 1 for level in levels])
    # The pinball loss's gradient keeps its size as the errors shrink. So must that of the mean,
    # which is therefore divided by the predicted spread.
    spread = (quantiles[..., -1] - quantiles[..., 0]).detach() / 4 + 1e-3
    mean = mean.detach() + (mean - mean.detach()) * (0.2 / _MEAN_WEIGHT / spread)
    terms = pinball.mean(-1) + _MEAN_WEIGHT * (mean - y).square()
    return l1_loss(terms, torch.zeros_like(terms))
