"""Soft gradient boosting: the members of a boosted sum train together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from skorch import NeuralNet

from skens._training._jobs import Job
from skens._training._plan import Plan
from skens._training._step import Step
from skens.ensemble._boosting import ATTRIBUTES, PARAMETERS, Boost, Boosting, BoostingClassifier
from skens.ensemble._crew import Crew
from skens.ensemble._docs import leaf
from skens.ensemble._finished import Finished
from skens.ensemble._tasks import Regressor


class _AllStages(Boost):
    together = True

    def loss(self, step: Step) -> torch.Tensor:
        terms = self.rate * step.scores
        after = self.start(step) + terms.cumsum(0)
        step.prediction = step.head.output(after[-1].detach()).expand_as(step.output)
        # The later members' targets depend on the earlier ones, which learn from that too.
        return self.member_losses(step, after - terms).sum()


class _SoftBoosting(Boosting):
    def _stages(
        self, crew: Crew, kept: Finished, count: int, job: Callable[[int, Plan], Job]
    ) -> Iterator[NeuralNet]:
        plan = _AllStages(self.init_, self._rate, kept)
        jobs = [job(index, plan) for index in range(len(kept.nets), count)]
        return (trained.estimator for trained in crew.train(jobs))


@leaf(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingClassifier(_SoftBoosting, BoostingClassifier):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step. `transform` gives the members' terms in the logits, not probabilities.
    """


@leaf(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingRegressor(_SoftBoosting, Regressor):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step.
    """
