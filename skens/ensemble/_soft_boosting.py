"""Soft gradient boosting: the members of a boosted sum train together."""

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


class _SoftBoostingPlan(BoostingPlan):
    together = True

    def loss(self, step: Step) -> torch.Tensor:
        terms = self.rate * step.scores
        after = self.fixed_sum(step) + terms.cumsum(0)
        step._prediction = step._head.output(after[-1].detach()).expand_as(step.output)
        # The later members' targets depend on the earlier ones, which learn from that too.
        return self.member_losses(step, after - terms).sum()


class _SoftBoosting(Boosting):
    def make_plan(self) -> BoostingPlan:
        return _SoftBoostingPlan(self.init_, self._rate)


@with_sections(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingClassifier(_SoftBoosting, BoostingClassifier):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step. `transform` gives the members' terms in the logits, not probabilities.
    """


@with_sections(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingRegressor(_SoftBoosting, EnsembleRegressor):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step.
    """
