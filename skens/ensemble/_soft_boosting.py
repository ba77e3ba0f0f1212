"""Soft gradient boosting: the members of a boosted sum train together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from skorch import NeuralNet

from skens._docs import documented
from skens.ensemble._boosting import PARTS as _PARTS
from skens.ensemble._boosting import Boost, Boosting, BoostingClassifier
from skens.ensemble._crew import Crew
from skens.ensemble._finished import Finished
from skens.ensemble._tasks import Regressor
from skens.nets._plan import Plan
from skens.nets._step import Step
from skens.training._jobs import Job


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


@documented(_PARTS)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingClassifier(_SoftBoosting, BoostingClassifier):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step. `transform` gives the members' terms in the logits, not probabilities.

    Parameters
    ----------
    {net}
    {boosting}
    {class_weight}
    {common}

    Attributes
    ----------
    {attributes}
    {classes}
    {sum}

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import SoftGradientBoostingClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> ensemble = SoftGradientBoostingClassifier(n_estimators=3, random_state=0)
    >>> ensemble.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """


@documented(_PARTS)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingRegressor(_SoftBoosting, Regressor):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step.

    Parameters
    ----------
    {net}
    {boosting}
    {common}

    Attributes
    ----------
    {attributes}
    {sum}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skens import SoftGradientBoostingRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> ensemble = SoftGradientBoostingRegressor(n_estimators=3, random_state=0)
    >>> ensemble.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.3
    True
    """
