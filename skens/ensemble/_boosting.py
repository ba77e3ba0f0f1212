"""What both kinds of boosting share: a sum of members, each fitted to the descent before it."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._training._head import Head
from skens._training._jobs import Job
from skens._training._plan import Plan
from skens._training._step import Step
from skens._utils._checks import check_positive, is_number
from skens._utils._warnings import warn
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._crew import Crew
from skens.ensemble._devices import check_one_device
from skens.ensemble._finished import Finished
from skens.ensemble._stopping import Watch, hold_out, uses_absolute_error
from skens.ensemble._tasks import Classifier
from skens.nets import NetRegressor
from skens.nets._predict import predict_scores

PARAMETERS = """
shrinkage_rate : float, default=1.0
    The factor, in (0, 1], on each member in the sum.
n_iter_no_change : int, optional
    Stop once this many members in a row fail to lower the loss on held-out rows, and keep those up
    to the best. By default no row is held out.
validation_fraction : float, default=0.1
    The share of rows, or of groups, that `n_iter_no_change` holds out.
tol : float, default=1e-4
    The share by which a member must lower that loss.
"""
ATTRIBUTES = """
init_ : ndarray of shape (n_outputs,)
    F₀, the constant that the sum starts from.
n_estimators_ : int
    The number of members that were kept.
validation_loss_ : list of float
    With `n_iter_no_change`: the held-out loss after each member that was trained. It is the log
    loss, or the mean squared error, or the mean absolute error under `L1Loss`.
"""


@dataclass
class Boost(Plan):
    """A member's loss: its squared error to the negative gradient of the sum before it."""

    init: np.ndarray
    rate: float
    finished: Finished

    hold_out = "same"  # on any other rows, the members before it have fitted the noise

    def start(self, step: Step) -> torch.Tensor:
        """F₀ plus the finished members, as the step's scores."""
        init = _for_head(self.init, step.head).to(step.output.device)
        total = step.to_scores(init + self.rate * self.finished.total(step))
        return total.expand(step.scores.shape)

    def member_losses(self, step: Step, before: torch.Tensor) -> torch.Tensor:
        """The loss of each member, given the sum before it."""
        return step.squared_error(step.scores, step.descent(before)) + step.penalties()


def _for_head(init: np.ndarray, head: Head) -> torch.Tensor:
    return torch.tensor(init[1:] - init[:1] if head.task == "binary" else init)


def _best_constant(data: Data, net: NeuralNet, partial: bool) -> np.ndarray:
    weights = np.ones(len(data)) if data.weights is None else data.weights
    if data.task == "regression":
        if not uses_absolute_error(net):
            return np.average(data.y, axis=0, weights=weights)
        order = np.argsort(data.y, axis=0)
        middle = (np.cumsum(weights[order], axis=0) >= weights.sum() / 2).argmax(axis=0)
        return np.take_along_axis(data.y, order, axis=0)[middle, np.arange(data.n_outputs)]
    if partial:  # the first rows of a stream may lack whole classes
        return np.zeros(data.n_outputs)
    least = 0.5 / len(data)  # for a label that no row has
    if data.task == "multilabel":
        shares = np.average(data.y, axis=0, weights=weights).clip(least, 1 - least)
        return np.log(shares / (1 - shares))
    return np.log((np.bincount(data.y, weights, data.n_outputs) / weights.sum()).clip(least))


@dataclass(eq=False, repr=False, kw_only=True)
class Boosting(BaseEnsemble):
    """F = F₀ + shrinkage_rate · Σ members. A strategy says in which order they train."""

    shrinkage_rate: float = 1.0
    n_iter_no_change: int | None = None
    validation_fraction: float = 0.1
    tol: float = 1e-4

    @abstractmethod
    def _stages(
        self, crew: Crew, kept: Finished, count: int, job: Callable[[int, Plan], Job]
    ) -> Iterator[NeuralNet]:
        """Train the members after `kept` up to `count`, and give each when it is finished."""

    def _check_params(self) -> None:
        super()._check_params()
        check_one_device(self, "trains each member on the errors of those before it")
        if not (is_number(self.shrinkage_rate) and 0 < self.shrinkage_rate <= 1):
            raise ValueError(
                f"shrinkage_rate={self.shrinkage_rate!r} is not valid. Give a number in (0, 1]."
            )
        if not (is_number(self.validation_fraction) and 0 < self.validation_fraction < 1):
            raise ValueError(
                f"validation_fraction={self.validation_fraction!r} is not valid. Set it to a "
                "number between 0 and 1."
            )
        check_positive("n_iter_no_change", self.n_iter_no_change, integer=True, also=[None])
        check_positive("tol", self.tol, also=[0, 0.0])
        for name in ("validation_fraction", "tol") if self.n_iter_no_change is None else ():
            if (value := getattr(self, name)) != getattr(Boosting, name):
                warn(f"{name}={value} has no effect without early stopping. Set n_iter_no_change.")

    def _fit_members(self, crew: Crew, earlier: Any) -> None:
        data, rows, watch = crew.data, None, None
        template = crew.templates[0].estimator
        if earlier is not None and earlier._rate != self.shrinkage_rate:
            raise ValueError(
                f"shrinkage_rate={self.shrinkage_rate}, but the members that warm_start keeps were "
                f"trained with {earlier._rate}. Set it back, or set warm_start=False."
            )
        self.init_ = (
            _best_constant(data, template, crew.partial) if earlier is None else earlier.init_
        )
        self._rate = self.shrinkage_rate
        kept = earlier.estimators_ if earlier else []
        if self.n_iter_no_change is not None:
            rows, held_out = hold_out(data, self.validation_fraction, self._seed)
            watch = Watch(data, held_out, template, self.n_iter_no_change, self.tol)

        def job(index: int, plan: Plan) -> Job:
            new = crew.new(index, plan, rows)
            if isinstance(new.estimator, NetRegressor):
                new.estimator._uncentered = True
                # What the members before it leave is mostly noise. A stack needs one setting.
                new.estimator._decay_factor = 1.5 if plan.together else 1.0 + index
            return new

        members: list[NeuralNet] = []

        def trained() -> Iterator[NeuralNet]:
            stages = self._stages(crew, Finished(kept, data.inputs, rows), self.n_estimators, job)
            for net in itertools.chain(kept, stages):
                members.append(net)
                yield net

        if watch is None:
            members = list(trained())
        else:
            for values in self._staged(trained(), data.inputs, watch.rows):
                if watch.should_stop(values) and len(members) >= len(kept):
                    break
            self.validation_loss_ = watch.losses
            members = members[: max(len(kept), watch.best_count)]
        self.estimators_, self.n_estimators_ = members, len(members)
        self._names = self._names[: len(members)]

    def _salvage(self, crew: Crew, earlier: Any) -> str | None:
        note = super()._salvage(crew, earlier)
        self.n_estimators_ = len(self._names)
        return note

    def _train_further(self, crew: Crew) -> None:
        def job(index: int, plan: Plan) -> Job:
            return crew.resumed(self.estimators_[index], index, plan)

        none = Finished([], crew.data.inputs)
        self.estimators_ = list(self._stages(crew, none, len(self.estimators_), job))

    def _staged(self, nets: Any, inputs: Inputs, rows: Any = None) -> Iterator[np.ndarray]:
        total = torch.zeros(())
        for net in nets:
            total = total + predict_scores(net, inputs, rows, self._prediction_device)
            yield self._from_sum(total, Head(**net.head_))

    def _from_sum(self, total: torch.Tensor, head: Head) -> np.ndarray:
        return head.prediction(_for_head(self.init_, head) + self._rate * total).numpy()

    def _predict(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        total = torch.from_numpy(np.sum(self._outputs(inputs, rows, scores=True), axis=0))
        return self._from_sum(total, Head(**self.estimators_[0].head_))

    def _member_outputs(self, inputs: Inputs, rows: Any) -> list[np.ndarray]:
        scores = self._outputs(inputs, rows, scores=True)
        if self.estimators_[0].head_["task"] == "binary":  # one logit is the second class's lead
            return [np.hstack([np.zeros_like(own), own]) for own in scores]
        return scores

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """The result of `predict` after each member in turn."""
        inputs = self._inputs(X)
        return map(self._decide, self._staged(self.estimators_, inputs))


class BoostingClassifier(Classifier, Boosting):
    """A boosted classifier. Its members' outputs are their terms in the logits."""

    def staged_predict_proba(self, X: Any) -> Iterator[np.ndarray]:
        """The result of `predict_proba` after each member in turn."""
        inputs = self._inputs(X)
        return self._staged(self.estimators_, inputs)
