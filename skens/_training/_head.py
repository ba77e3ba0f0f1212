"""The form of a module's output, and its conversion to scores, probabilities and targets."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from skens._utils._typing import TensorTree

_MIN_STD = 1e-3  # the square root of GaussianNLLLoss's default eps
_SPAN = 3.0  # an untrained net's quantiles span about two thirds of this


def primary(output: TensorTree) -> TensorTree:
    """Return a module's prediction, which by skorch's convention is the first of a tuple."""
    return output[0] if isinstance(output, tuple) else output


def mean_and_variance(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert the two halves of an output's last axis to means and variances."""
    mean, spread = output.chunk(2, dim=-1)
    return mean, (nn.functional.softplus(spread) + _MIN_STD).square()


def mean_and_quantiles(output: torch.Tensor, n_levels: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert an output's last axis to the means, and to each target's quantiles on a new axis.

    The middle quantile is an offset from the mean. Each other one lies a positive step further out
    than its neighbour, so they can't cross.
    """
    n_targets, middle = output.shape[-1] // (1 + n_levels), n_levels // 2
    mean, raw = output[..., :n_targets], output[..., n_targets:].unflatten(-1, (n_targets, -1))
    steps = nn.functional.softplus(raw) * (_SPAN / n_levels)
    heights = torch.cat([steps[..., :middle], steps[..., middle + 1 :]], dim=-1).cumsum(-1)
    heights = nn.functional.pad(heights, (1, 0))
    center = mean.unsqueeze(-1) + raw[..., middle : middle + 1]
    return mean, center + heights - heights[..., middle : middle + 1]


class Head(NamedTuple):
    """The form of a module's output. A fitted net keeps it as a dict, in `head_`.

    *Scores* have a last axis of outputs. They are logits for a classifier, whatever its module's
    last activation is, and the predicted values or means for a regressor.
    """

    task: str  # "multiclass", "binary" (one output), "multilabel" or "regression"
    link: str  # the last activation: "identity", "softmax", "log_softmax" or "sigmoid"
    flat: bool  # whether the output has the shape (n,) instead of (n, 1)
    several: bool = False  # whether the module returns a tuple
    squeezes: bool = False  # whether it drops the batch axis of a single row
    normal: bool = False  # whether a regressor's means are followed by outputs for their variances
    levels: tuple[float, ...] = ()  # of the quantiles whose outputs follow a regressor's means
    inverse_link: str | None = None  # the torch function from a regressor's scores to its targets

    @property
    def has_spread(self) -> bool:
        """Whether a regressor predicts variances or quantiles."""
        return self.normal or bool(self.levels)

    @property
    def criterion(self) -> type[nn.Module]:
        """The class of the standard loss for this output."""
        if self.levels:  # the pinball loss is the absolute value of a weighted error
            return nn.L1Loss
        if self.task == "regression":
            return nn.GaussianNLLLoss if self.normal else nn.MSELoss
        if self.task == "multiclass":
            return nn.NLLLoss if self.link == "softmax" else nn.CrossEntropyLoss
        return nn.BCELoss if self.link == "sigmoid" else nn.BCEWithLogitsLoss

    def scores(self, output: torch.Tensor) -> torch.Tensor:
        """Convert the module's output to scores."""
        if self.has_spread:
            return output[..., : output.shape[-1] // (1 + (len(self.levels) or 1))]
        output = output.unsqueeze(-1) if self.flat else output
        if self.link == "identity":
            return output
        limits = torch.finfo(output.dtype)
        if self.link == "sigmoid":
            return torch.logit(output, limits.eps)
        logs = output.clamp_min(limits.tiny).log() if self.link == "softmax" else output
        return logs - logs.mean(-1, keepdim=True)

    def output(self, scores: torch.Tensor) -> torch.Tensor:
        """Convert scores to the form of the module's output."""
        if self.link == "sigmoid":
            scores = scores.sigmoid()
        elif self.link != "identity":
            scores = getattr(scores, self.link)(-1)
        return scores.squeeze(-1) if self.flat else scores

    def prediction(self, scores: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """Convert scores to probabilities along `dim`, or to a regressor's targets."""
        if self.task == "regression":
            return getattr(scores, self.inverse_link)() if self.inverse_link else scores
        if self.task == "multiclass":
            return scores.softmax(dim)
        if self.task == "binary":
            return torch.cat([-scores, scores], dim).sigmoid()
        limits = torch.finfo(scores.dtype)
        return scores.sigmoid().clamp(limits.tiny, 1 - limits.eps)

    def moments(self, output: torch.Tensor) -> torch.Tensor:
        """Convert the module's output to predictions, followed by any variances or quantiles."""
        if self.levels:
            mean, quantiles = mean_and_quantiles(output, len(self.levels))
            return torch.cat([mean, quantiles.flatten(-2)], dim=-1)
        if self.normal:
            return torch.cat(mean_and_variance(output), dim=-1)
        return self.prediction(self.scores(output))

    def target(self, y: torch.Tensor, rows: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Give `y` the output's shape and dtype, so that the criterion doesn't broadcast."""
        if self.task == "multiclass":
            return y
        return y.to(dtype).reshape(rows if self.flat else (*rows, -1))
