"""Adversarial training: every member also learns from inputs that are moved to fool it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from skens._training._plan import Plan
from skens._training._step import Step
from skens._utils._checks import is_number
from skens._utils._tensors import tensors_in, with_tensors
from skens._utils._warnings import warn
from skens.ensemble._combining import CombiningClassifier
from skens.ensemble._crew import Crew
from skens.ensemble._docs import leaf
from skens.ensemble._standalone import Standalone
from skens.ensemble._tasks import Regressor

_PARAMETERS = """
epsilon : float, default=0.01
    How far each feature is moved, as a share of its range in the training data. Integers that the
    module needs, such as indices, are not moved; nor are a table's categories and missing values.
clip : bool or (low, high), default=False
    Bounds for the moved inputs. True keeps each feature within its training range.
"""
Bounds = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _Attack(Plan):
    epsilon: float
    clip: Any
    bounds: dict[int, Bounds] = field(default_factory=dict)  # by the number of the input's tensor

    input_gradients = True

    def observe(self, all_inputs: Callable[[], Iterator[Any]]) -> None:
        if self.bounds:  # an earlier member has seen them
            return
        for X in all_inputs():
            for index, x in enumerate(tensors_in(X)):
                if x.is_floating_point():
                    self.bounds[index] = _widened(self.bounds.get(index), x)
        if not self.bounds:
            raise ValueError(
                "The module takes only integers, which have no gradient to follow. Use a voting "
                "ensemble, or give the module features that are floats."
            )
        if isinstance(self.clip, list | tuple):
            least = min(float(low.min()) for low, _ in self.bounds.values())
            most = max(float(high.max()) for _, high in self.bounds.values())
            slack = 1e-6 * max(abs(least), abs(most))  # for the cast to the module's type
            if least < self.clip[0] - slack or most > self.clip[1] + slack:
                warn(
                    f"clip={self.clip!r}, but X runs from {least:.4g} to {most:.4g}, so clipping "
                    "moves some inputs further than epsilon. Widen clip, or set it to True."
                )

    def loss(self, step: Step) -> torch.Tensor:
        clean = step.loss(step.output)
        if not step.training:
            return clean
        parts = tensors_in(step.X)
        movable = [parts[index] for index in self.bounds]
        slopes = torch.autograd.grad(
            clean.sum(), movable, retain_graph=True, materialize_grads=True
        )
        for (index, (low, high)), slope in zip(self.bounds.items(), slopes, strict=True):
            moved = parts[index].detach() + self.epsilon * (high - low).clamp(min=0) * slope.sign()
            limits = (low, high) if self.clip is True else self.clip
            parts[index] = torch.where(slope != 0, moved.clamp(*limits), moved) if limits else moved
        return clean + step.loss(step.forward(with_tensors(step.X, parts)))


def _widened(bounds: Bounds | None, x: torch.Tensor) -> Bounds:
    """Each feature's least and greatest value, with the batch `x` taken in."""
    # A missing value has no gradient, and so never moves.
    least, most = torch.where(x.isnan(), torch.inf, x), torch.where(x.isnan(), -torch.inf, x)
    if bounds is None:
        return least.amin(0), most.amax(0)
    low, high = bounds
    # Along an axis whose length differs by batch, as in padded series, the features are the same.
    ragged = [axis for axis, size in enumerate(low.shape) if size != x.shape[axis + 1]]
    if ragged:
        low, high = low.amin(ragged, keepdim=True), high.amax(ragged, keepdim=True)
    axes = [0, *(axis + 1 for axis in ragged)]
    return low.minimum(least.amin(axes, True)[0]), high.maximum(most.amax(axes, True)[0])


@dataclass(eq=False, repr=False, kw_only=True)
class _Adversarial(Standalone):
    epsilon: float = 0.01
    clip: Any = False

    def _check_params(self) -> None:
        super()._check_params()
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

    def _plan(self, crew: Crew) -> Plan:
        return _Attack(self.epsilon, self.clip)


@leaf(_PARAMETERS)
@dataclass(eq=False, repr=False)
class AdversarialTrainingClassifier(_Adversarial, CombiningClassifier):
    """A vote of members that also train on inputs moved to fool them.

    Each minimises ``L(x) + L(x + ε sign ∇L(x))`` (Lakshminarayanan et al., 2017).
    """


@leaf(_PARAMETERS)
@dataclass(eq=False, repr=False)
class AdversarialTrainingRegressor(_Adversarial, Regressor):
    """The mean of members that also train on inputs moved to fool them.

    Each minimises ``L(x) + L(x + ε sign ∇L(x))`` (Lakshminarayanan et al., 2017).
    """
