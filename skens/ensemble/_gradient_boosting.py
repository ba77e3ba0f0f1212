"""Gradient boosting: the members train in sequence."""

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


class _OneStage(Boost):
    def loss(self, step: Step) -> torch.Tensor:
        before = self.start(step)
        step.prediction = step.head.output(before + self.rate * step.scores.detach())
        return self.member_losses(step, before)


class _GradientBoosting(Boosting):
    def _stages(
        self, crew: Crew, kept: Finished, count: int, job: Callable[[int, Plan], Job]
    ) -> Iterator[NeuralNet]:
        plan = _OneStage(self.init_, self._rate, kept)
        for index in range(len(kept.nets), count):
            lone, later = "each member needs those before it", [None] * (count - index - 1)
            (trained,) = crew.train([job(index, plan)], lone, later)
            plan.finished.nets.append(trained.estimator)
            yield trained.estimator


@leaf(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class GradientBoostingClassifier(_GradientBoosting, BoostingClassifier):
    """A sum of logits from nets that train in sequence, each on the errors before it.

    A member is fitted by mean squared error to the negative gradient of the net's criterion at the
    sum so far, F: for the cross-entropy, ``onehot(y) - softmax(F)`` (Friedman, 2001). `transform`
    gives the members' terms in the sum, which are not probabilities.
    """


@leaf(PARAMETERS, ATTRIBUTES)
@dataclass(eq=False, repr=False)
class GradientBoostingRegressor(_GradientBoosting, Regressor):
    """A sum of nets that train in sequence, each on the errors before it.

    A member is fitted by mean squared error to the negative gradient of the net's criterion at the
    sum so far, F: for the squared error, ``y - F`` (Friedman, 2001).
    """
