"""What a module emits, and how to get from there to scores, probabilities and targets."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

_LEAST_STD = 1e-3  # the root of the least variance that GaussianNLLLoss takes


def primary(output: Any) -> Any:
    """A module's prediction. By skorch's convention it is the first of several outputs."""
    return output[0] if isinstance(output, tuple) else output


def mean_and_variance(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The normal distributions for which the two halves of an output's last axis stand."""
    mean, spread = output.chunk(2, dim=-1)
    return mean, (torch.nn.functional.softplus(spread) + _LEAST_STD).square()


class Head(NamedTuple):
    """The form of a module's output. A fitted net keeps it as a dict, in `head_`.

    *Scores* are the form that all strategies work in: a last axis of outputs that holds logits for
    a classifier, whatever the module ends in, and the module's values, or means, for a regressor.
    """

    task: str  # "multiclass", "binary" (one output), "multilabel" or "regression"
    link: str  # what the module ends in: "identity", "softmax", "log_softmax" or "sigmoid"
    flat: bool  # whether the output has the shape (n,) instead of (n, 1)
    several: bool = False  # whether the module returns a tuple
    squeezes: bool = False  # whether it drops the axis of rows from a batch of one
    normal: bool = False  # whether a regressor's means are followed by outputs for their variances

    def scores(self, output: torch.Tensor) -> torch.Tensor:
        """The scores behind an output."""
        if self.normal:
            return output[..., : output.shape[-1] // 2]
        output = output.unsqueeze(-1) if self.flat else output
        if self.link == "identity":
            return output
        limits = torch.finfo(output.dtype)
        if self.link == "sigmoid":
            return torch.logit(output, limits.eps)
        logs = output.clamp_min(limits.tiny).log() if self.link == "softmax" else output
        return logs - logs.mean(-1, keepdim=True)

    def output(self, scores: torch.Tensor) -> torch.Tensor:
        """What the module would emit for these scores."""
        if self.link == "sigmoid":
            scores = scores.sigmoid()
        elif self.link != "identity":
            scores = getattr(scores, self.link)(-1)
        return scores.squeeze(-1) if self.flat else scores

    def prediction(self, scores: torch.Tensor) -> torch.Tensor:
        """A probability for each class or label; a regressor's scores as they are."""
        if self.task == "regression":
            return scores
        if self.task == "multiclass":
            return scores.softmax(-1)
        if self.task == "binary":
            return torch.cat([-scores, scores], dim=-1).sigmoid()
        limits = torch.finfo(scores.dtype)
        return scores.sigmoid().clamp(limits.tiny, 1 - limits.eps)

    def moments(self, output: torch.Tensor) -> torch.Tensor:
        """The prediction behind an output, and after it the variances, if there are any."""
        if self.normal:
            return torch.cat(mean_and_variance(output), dim=-1)
        return self.prediction(self.scores(output))

    def target(self, y: torch.Tensor, rows: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """`y` for the criterion: in the output's shape, so that nothing is broadcast."""
        if self.task == "multiclass":
            return y
        return y.to(dtype).reshape(rows if self.flat else (*rows, -1))
