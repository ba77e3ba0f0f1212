"""Adversarial training: every member also learns from adversarially perturbed inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from skens._training._plan import Plan
from skens._training._step import Step
from skens._utils._checks import is_number
from skens._utils._tensors import tensors_in, with_tensors
from skens._utils._typing import TensorTree
from skens._utils._warnings import warn
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._docs import with_sections
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor

_PARAMETERS = """
epsilon : float, default=0.01
    The size of the perturbation, as a fraction of each feature's range in the training data.
    Integer inputs, such as indices, are not perturbed; nor are categories and missing values.
clip : bool or (low, high), default=False
    Bounds for the perturbed inputs. True keeps each feature within its training range.
"""
Bounds = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _AdversarialPlan(Plan):
    epsilon: float
    clip: bool | tuple[float, float]
    bounds: dict[int, Bounds] = field(default_factory=dict)  # by index of the input tensor

    _input_gradients = True

    def _observe(self, all_inputs: Callable[[], Iterator[TensorTree]]) -> None:
        if self.bounds:  # an earlier member has seen them
            return
        for X in all_inputs():
            for index, x in enumerate(tensors_in(X)):
                if x.is_floating_point():
                    self.bounds[index] = _update_bounds(self.bounds.get(index), x)
        if not self.bounds:
            raise ValueError(
                "The module takes only integers, which have no gradient to follow. Use a voting "
                "ensemble, or give the module features that are floats."
            )
        if isinstance(self.clip, list | tuple):
            lowest = min(float(low.min()) for low, _ in self.bounds.values())
            highest = max(float(high.max()) for _, high in self.bounds.values())
            slack = 1e-6 * max(abs(lowest), abs(highest))  # for the cast to the module's type
            if lowest < self.clip[0] - slack or highest > self.clip[1] + slack:
                warn(
                    f"clip={self.clip!r}, but X runs from {lowest:.4g} to {highest:.4g}, so "
                    "clipping moves some inputs further than epsilon. Widen clip, or set it to "
                    "True."
                )

    def loss(self, step: Step) -> torch.Tensor:
        clean = step.loss(step.output)
        if not step.training:
            return clean
        parts = tensors_in(step.X)
        movable = [parts[index] for index in self.bounds]
        gradients = torch.autograd.grad(
            clean.sum(), movable, retain_graph=True, materialize_grads=True
        )
        for (index, (low, high)), grad in zip(self.bounds.items(), gradients, strict=True):
            moved = parts[index].detach() + self.epsilon * (high - low).clamp(min=0) * grad.sign()
            limits = (low, high) if self.clip is True else self.clip
            parts[index] = torch.where(grad != 0, moved.clamp(*limits), moved) if limits else moved
        return clean + step.loss(step.forward(with_tensors(step.X, parts)))


def _update_bounds(bounds: Bounds | None, x: torch.Tensor) -> Bounds:
    """Each feature's minimum and maximum, updated with the batch `x`."""
    # A missing value has no gradient, and so never moves.
    lowest, highest = torch.where(x.isnan(), torch.inf, x), torch.where(x.isnan(), -torch.inf, x)
    if bounds is None:
        return lowest.amin(0), highest.amax(0)
    low, high = bounds
    # Along an axis whose length differs by batch, as in padded series, the features are the same.
    ragged = [axis for axis, size in enumerate(low.shape) if size != x.shape[axis + 1]]
    if ragged:
        low, high = low.amin(ragged, keepdim=True), high.amax(ragged, keepdim=True)
    axes = [0, *(axis + 1 for axis in ragged)]
    return low.minimum(lowest.amin(axes, True)[0]), high.maximum(highest.amax(axes, True)[0])


@dataclass(eq=False, repr=False, kw_only=True)
class _Adversarial(BaseEnsemble):
    epsilon: float = 0.01
    clip: bool | tuple[float, float] = False

    def make_plan(self) -> Plan:
        if not (is_number(self.epsilon) and 0 <= self.epsilon <= 1):
            raise ValueError(
                f"epsilon={self.epsilon!r} is not valid. Set it to a share of each feature's "
                "range, from 0 to 1, such as 8 / 255."
            )
        clip = self.clip
        pair = isinstance(clip, list | tuple) and len(clip) == 2 and all(map(is_number, clip))
        if not (clip is None or isinstance(clip, bool) or (pair and clip[0] < clip[1])):
            raise ValueError(
                f"clip={clip!r} is not valid. Set it to False, to True for each feature's training "
                "range, or to (low, high)."
            )
        return _AdversarialPlan(self.epsilon, clip)


@with_sections(_PARAMETERS)
@dataclass(eq=False, repr=False)
class AdversarialTrainingClassifier(_Adversarial, EnsembleClassifier):
    """A vote of members that also train on adversarially perturbed inputs.

    Each minimises ``L(x) + L(x + ε sign ∇L(x))`` (Lakshminarayanan et al., 2017).
    """


@with_sections(_PARAMETERS)
@dataclass(eq=False, repr=False)
class AdversarialTrainingRegressor(_Adversarial, EnsembleRegressor):
    """The mean of members that also train on adversarially perturbed inputs.

    Each minimises ``L(x) + L(x + ε sign ∇L(x))`` (Lakshminarayanan et al., 2017).
    """
