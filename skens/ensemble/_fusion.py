"""Fusion: the members train together, on the loss of their mean output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from skens._data._inputs import Inputs
from skens._training._head import Head
from skens._training._plan import Plan
from skens._training._step import Step
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._crew import Crew
from skens.ensemble._devices import check_one_device
from skens.ensemble._docs import leaf
from skens.ensemble._finished import Finished
from skens.ensemble._tasks import Classifier, Regressor


@dataclass
class _LossOfMean(Plan):
    finished: Finished  # the members that a warm start keeps

    together = True

    def loss(self, step: Step) -> torch.Tensor:
        total, count = step.scores.sum(0), len(step.output)
        if kept := len(self.finished.nets):
            total = total + kept * step.to_scores(self.finished.total(step) / kept).to(total)
        step.prediction = step.head.output(total / (count + kept)).expand_as(step.output)
        return step.loss(step.prediction).mean()


class _Fusion(BaseEnsemble):
    def _check_params(self) -> None:
        super()._check_params()
        check_one_device(self, "trains them all in one step, by one loss")

    def _fit_members(self, crew: Crew, earlier: Any) -> None:
        kept = earlier.estimators_ if earlier else []
        plan = _LossOfMean(Finished(kept, crew.data.inputs))
        jobs = [crew.new(index, plan) for index in range(len(kept), self.n_estimators)]
        self.estimators_ = [*kept, *(trained.estimator for trained in crew.train(jobs))]

    def _train_further(self, crew: Crew) -> None:
        plan = _LossOfMean(Finished([], crew.data.inputs))
        crew.train([crew.resumed(net, index, plan) for index, net in enumerate(self.estimators_)])

    def _predict(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        mean = torch.from_numpy(np.mean(self._outputs(inputs, rows, scores=True), axis=0))
        return Head(**self.estimators_[0].head_).prediction(mean).numpy()


@leaf()
@dataclass(eq=False, repr=False)
class FusionClassifier(_Fusion, Classifier):
    """Members that train together on the loss of their mean logits, and predict by that mean."""


@leaf()
@dataclass(eq=False, repr=False)
class FusionRegressor(_Fusion, Regressor):
    """Members that train together on the loss of their mean, and predict by that mean."""
