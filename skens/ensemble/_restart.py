"""The `reinitialize` parameter: which of a module's weights each member draws anew."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet
from skorch.callbacks import LoadInitState
from torch import nn

from skens._training._skorch import has_callback
from skens._utils._checks import preview
from skens._utils._warnings import warn

Reinitialize: TypeAlias = bool | str | Sequence[str] | None


def check_reinitialize(reinitialize: Reinitialize) -> None:
    """Require None, a boolean or name patterns."""
    patterns = [reinitialize] if isinstance(reinitialize, str) else reinitialize
    listed = isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)
    if not (reinitialize is None or isinstance(reinitialize, bool) or (listed and patterns)):
        raise ValueError(
            f"reinitialize={reinitialize!r} is not valid. Set it to True, False, None or a list of "
            "patterns for the names of layers, such as ['fc', 'head.*']."
        )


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


class Restart(NamedTuple):
    """Reset the layers whose name, or whose weights' names, match a pattern."""

    patterns: tuple[str, ...]
    shared: bool  # whether the weights that stay are the same in all members

    @classmethod
    def of(cls, reinitialize: Reinitialize, estimator: BaseEstimator | None) -> Restart | None:
        """The reset that a value of `reinitialize` asks for, or None."""
        if not reinitialize:
            return None
        patterns = "*" if reinitialize is True else reinitialize
        patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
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
        unchanged = [
            name
            for name, weights in module.named_parameters()
            if name in chosen
            and torch.equal(weights, before[name])
            and weights.unique().numel() > 1
        ]
        frozen = [n for n, w in module.named_parameters() if n in chosen and not w.requires_grad]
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
