"""Gradient boosting: the members train in sequence."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from skens._training._step import Step
from skens.ensemble._boosting import (
    ATTRIBUTES,
    PARAMETERS,
    Boosting,
    BoostingClassifier,
    BoostingPlan,
)
from skens.ensemble._docs import with_sections
from skens.ensemble._tasks import EnsembleRegressor


class _BoostingStagePlan(BoostingPlan):
    def loss(self, step: Step) -> torch.Tensor:
        before = self.fixed_sum(step)
        step._prediction = step._head.output(before + self.rate * step.scores.detach())
        return self.member_losses(step, before)


class _GradientBoosting(Boosting):
    def make_plan(self) -> BoostingPlan:
        return _BoostingStagePlan(self.init_, self._rate)


@with_sections(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class GradientBoostingClassifier(_GradientBoosting, BoostingClassifier):
    """A sum of logits from nets that train in sequence, each on the errors before it.

    A member is fitted by mean squared error to the negative gradient of the net's criterion at the
    sum so far, F: for the cross-entropy, ``onehot(y) - softmax(F)`` (Friedman, 2001). `transform`
    gives the members' terms in the sum, which are not probabilities.
    """


@with_sections(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class GradientBoostingRegressor(_GradientBoosting, EnsembleRegressor):
    """A sum of nets that train in sequence, each on the errors before it.

    A member is fitted by mean squared error to the negative gradient of the net's criterion at the
    sum so far, F: for the squared error, ``y - F`` (Friedman, 2001).
    """
