"""The `reinitialize` parameter: which of a module's weights each member draws anew."""

from __future__ import annotations

import warnings
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from skorch import NeuralNet
from torch import nn

from skens._checks import preview


def check_reinitialize(reinitialize: Any) -> None:
    """Require None, a boolean or name patterns."""
    patterns = [reinitialize] if isinstance(reinitialize, str) else reinitialize
    listed = isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)
    if not (reinitialize is None or isinstance(reinitialize, bool) or (listed and patterns)):
        raise ValueError(
            f"reinitialize={reinitialize!r} is not valid. Set it to True, False, None or a list of "
            "patterns for the names of layers, such as ['fc', 'head.*']."
        )


def warn_if_alike(estimator: Any) -> None:
    """Warn that copies of a net start from the same weights, if they do."""
    module = getattr(estimator, "module", None) if isinstance(estimator, NeuralNet) else None
    if not isinstance(module, nn.Module) or estimator.get_params_for("module"):
        return  # skorch builds a new module from its class
    if not any(nn.parameter.is_lazy(weights) for weights in module.parameters()):
        warnings.warn(
            "The module is an instance, so all members start from the same weights. Set "
            "reinitialize=True to draw new ones for each, a list of name patterns to draw those "
            "of some layers, or False to keep pretrained weights without this warning.",
            stacklevel=6,
        )


class Restart(NamedTuple):
    """Reset the layers whose name, or whose weights' names, match a pattern."""

    patterns: tuple[str, ...]

    @classmethod
    def of(cls, reinitialize: Any) -> Restart | None:
        """The restart that a value of `reinitialize` asks for."""
        if not reinitialize:
            return None
        if reinitialize is True:
            return cls(("*",))
        return cls((reinitialize,) if isinstance(reinitialize, str) else tuple(reinitialize))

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
        for layer in reversed(list(module.modules())):  # a parent may have rules for its children
            reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
            if callable(reset):
                reset()
        with torch.no_grad():
            for name in tensors.keys() - chosen:
                tensors[name].copy_(before[name])
        stuck = [
            name
            for name, weights in module.named_parameters()
            if name in chosen
            and torch.equal(weights, before[name])
            and weights.unique().numel() > 1
        ]
        if stuck:
            warnings.warn(
                f"reinitialize can't reset {preview(stuck)}, so all members start with the same "
                "values there. Give the module that holds them a reset_parameters method.",
                stacklevel=2,
            )
