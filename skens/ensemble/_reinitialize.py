"""The `reinitialize` parameter: which of a module's weights each member draws anew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet
from skorch.callbacks import LoadInitState
from torch import nn

from skens._training._skorch import has_callback
from skens._utils._checks import preview
from skens._utils._warnings import warn

Reinitialize: TypeAlias = bool | str | Sequence[str] | None


def _why_same_weights(estimator: BaseEstimator | None) -> str | None:
    """Why copies of an estimator start from the same weights, or None if they don't."""
    if not isinstance(estimator, NeuralNet):
        return None
    # Given arguments, skorch builds a new module from an instance's class.
    parts = {f"module__{k}": v for k, v in estimator.get_params_for("module").items()}
    for name, part in (parts or {"module": estimator.module}).items():
        if isinstance(part, nn.Module) and (weights := list(part.parameters())):
            lazy = any(map(nn.parameter.is_lazy, weights))
            return None if lazy else f"The {name} is an instance"
    if has_callback(estimator, LoadInitState):
        return "The net has a LoadInitState callback"
    return None


def warn_if_alike(estimator: BaseEstimator | None) -> None:
    """Warn that copies of a net start from the same weights, if they do."""
    if cause := _why_same_weights(estimator):
        warn(
            f"{cause}, so all members start from the same weights. Set reinitialize=True to draw "
            "new ones for each, a list of name patterns to draw those of some layers, or False to "
            "keep pretrained weights without this warning."
        )


@dataclass(frozen=True)
class Reinitializer:
    """Resets the layers whose name, or whose weights' names, match a pattern."""

    patterns: tuple[str, ...]
    shared: bool  # whether the weights that stay are the same in all members

    @classmethod
    def of(
        cls, reinitialize: Reinitialize, estimator: BaseEstimator | None = None
    ) -> Reinitializer | None:
        """Validate the parameter, and return the reset that it asks for, or None."""
        if reinitialize is None or reinitialize is False:
            return None
        given = "*" if reinitialize is True else reinitialize
        patterns = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
            raise ValueError(
                f"reinitialize={reinitialize!r} is not valid. Set it to True, False, None or a "
                "list of patterns for the names of layers, such as ['fc', 'head.*']."
            )
        return cls(patterns, shared=_why_same_weights(estimator) is not None)

    def __call__(self, module: nn.Module) -> None:
        """Reset the matching weights of `module`, and leave the others as they are."""
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        tensors = {name: t for name, t in tensors.items() if not nn.parameter.is_lazy(t)}
        chosen: set[str] = set()
        for pattern in self.patterns:
            matched = {
                n for n in tensors if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")
            }
            if not matched and pattern != "*":
                raise ValueError(
                    f"reinitialize holds {pattern!r}, which matches no layer with weights. The "
                    f"module's weights are {preview(list(tensors), 12)}."
                )
            chosen |= matched
        before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        for layer in reversed(list(module.modules())):  # a parent may reset its children
            reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
            if callable(reset):
                reset()
        with torch.no_grad():
            for name in tensors.keys() - chosen:
                tensors[name].copy_(before[name])
        drawn = {name: weights for name, weights in module.named_parameters() if name in chosen}
        frozen = [name for name, weights in drawn.items() if not weights.requires_grad]
        same = [name for name, weights in drawn.items() if torch.equal(weights, before[name])]
        unchanged = [name for name in same if before[name].unique().numel() > 1]  # not constants
        if frozen and self.shared:
            warn(
                f"reinitialize draws new values for {preview(frozen)}, which are frozen and so "
                "stay random. To keep them, set reinitialize to the layers that train."
            )
        if unchanged and self.shared:
            warn(
                f"reinitialize can't reset {preview(unchanged)}, so all members start with the "
                "same values there. Give the module as a class, or give it a reset_parameters "
                "method."
            )
