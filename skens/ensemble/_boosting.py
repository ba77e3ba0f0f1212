"""What both kinds of boosting share: each member is fitted to the residuals of those before it."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import logit
from skorch import NeuralNet
from torch import nn

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._export._nets import scores_module
from skens._export._parts import Formula
from skens._training._head import Head
from skens._training._jobs import Job, Result
from skens._training._plan import Plan
from skens._training._probe import inverse_link
from skens._training._step import Step
from skens._utils._checks import check_positive, is_number
from skens._utils._tensors import send
from skens._utils._typing import InputLike
from skens._utils._warnings import warn
from skens.ensemble._additive import AdditiveEnsemble, FixedMembers, ScoreSum, as_scores
from skens.ensemble._context import FitContext
from skens.ensemble._members import ByFold, Members, Outputs, Rows, overrides_of
from skens.ensemble._stopping import uses_absolute_error, validation_loss, validation_split
from skens.nets import NetRegressor
from skens.nets._predict import Overrides, predict_scores


@dataclass
class BoostingPlan(Plan):
    """A member's loss: its squared error to the negative gradient of the sum before it."""

    init: np.ndarray
    rate: float
    fixed: FixedMembers = field(init=False)  # set before training
    _init_on_device: torch.Tensor | None = field(init=False, default=None)

    _hold_out = "same"  # on any other rows, the members before it have fitted the noise

    @property
    def _replayable(self) -> bool:
        return not self.fixed.nets  # whose scores are looked up by rows that only the host knows

    def fixed_sum(self, step: Step) -> torch.Tensor:
        """F₀ plus the fixed members, as the step's scores."""
        total = self.fixed.total(step)
        if self._init_on_device is None:
            self._init_on_device = send(as_scores(self.init, step._head), total.device, total.dtype)
        return step._to_scores(self._init_on_device + self.rate * total).expand(step.scores.shape)

    def member_losses(self, step: Step, before: torch.Tensor) -> torch.Tensor:
        """The loss of each member, given the sum before it."""
        return step.squared_error(step.scores, step._negative_gradient(before)) + step._penalties()


class BoostedSum(ScoreSum):
    """A sum whose terms predict nothing by themselves, so that `transform` gives their scores."""

    def member_outputs(self, inputs: Inputs, rows: Rows) -> Outputs:
        scores = self.scores(inputs, rows)
        if self.head.task == "binary":  # a single logit z stands for the two logits (0, z)
            return [np.hstack([np.zeros_like(logit), logit]) for logit in scores]
        return scores

    def transform_steps(self) -> list[nn.Module]:
        padding = [Formula(_two_logits)] if self.head.task == "binary" else []
        return [scores_module(self.members.estimators), *padding]


def _two_logits(logits: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(1)


def _best_constant(data: Data, net: NeuralNet, partial: bool) -> np.ndarray:
    weights = np.ones(len(data)) if data.weights is None else data.weights
    if data.task == "regression":
        if not uses_absolute_error(net):
            mean = np.average(data.y, axis=0, weights=weights)
            if (link := inverse_link(net)) is None:
                return mean
            return np.log(mean.clip(1e-6)) if link == "exp" else logit(mean.clip(1e-6, 1 - 1e-6))
        order = np.argsort(data.y, axis=0)
        middle = (np.cumsum(weights[order], axis=0) >= weights.sum() / 2).argmax(axis=0)
        return np.take_along_axis(data.y, order, axis=0)[middle, np.arange(data.n_outputs)]
    if partial:  # the first rows of a stream may lack whole classes
        return np.zeros(data.n_outputs)
    floor = 0.5 / len(data)  # for a label that no row has
    if data.task == "multilabel":
        priors = np.average(data.y, axis=0, weights=weights).clip(floor, 1 - floor)
        return np.log(priors / (1 - priors))
    return np.log((np.bincount(data.y, weights, data.n_outputs) / weights.sum()).clip(floor))


@dataclass(eq=False, repr=False, kw_only=True)
class Boosting(AdditiveEnsemble):
    """F = F₀ + shrinkage_rate · Σ members. A strategy says in which order they train."""

    shrinkage_rate: float = 1.0
    n_iter_no_change: int | None = None
    validation_fraction: float = 0.1
    tol: float = 1e-4

    @abstractmethod
    def make_plan(self) -> BoostingPlan:
        """The plan of one member, or of all if it trains them together."""

    def _check_params(self) -> None:
        super()._check_params()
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

    def _add_members(self, fit: FitContext, fitted: ByFold) -> None:
        data, earlier, net = fit.data, fit.earlier, fit.templates[0].estimator
        if earlier is not None and earlier._rate != self.shrinkage_rate:
            raise ValueError(
                f"shrinkage_rate={self.shrinkage_rate}, but the members that warm_start keeps were "
                f"trained with {earlier._rate}. Set it back, or set warm_start=False."
            )
        self.init_ = _best_constant(data, net, fit.partial) if earlier is None else earlier.init_
        self._rate = self.shrinkage_rate

        def new_job(index: int, plan: Plan) -> Job:
            job = fit.new_job(index, plan)
            if isinstance(job.estimator, NetRegressor):
                job.estimator._uncentered = True
                # Later residuals are mostly noise, so their members get more weight decay.
                job.estimator._decay_factor = 1.5 if plan.together else 1.0 + index
            return job

        kept = [result.estimator for result in fitted[None].values()]
        nets: Iterable[NeuralNet] = self._train_stages(fit, kept, self.n_estimators, new_job)
        if self.n_iter_no_change is not None:
            fit.rows[None], rows = validation_split(data, self.validation_fraction, self._seed)
            nets, validated = itertools.tee(nets)
            losses: list[float] = []
            best = 1
            overrides = overrides_of(self)._replace(dtype="auto")  # predict_dtype has no say here
            stages = self._predict_stages(validated, data.inputs, rows, overrides)
            for count, values in enumerate(stages, 1):
                losses.append(validation_loss(values, data, rows, net))
                if losses[-1] < losses[best - 1] * (1 - self.tol):
                    best = count
                if count - best >= self.n_iter_no_change and count >= len(kept):
                    break
            self.validation_loss_ = losses
            nets = itertools.islice(nets, max(len(kept), best))
        fitted[None] = dict(enumerate(map(Result, nets)))

    def _train_further(self, fit: FitContext, fitted: ByFold) -> None:
        def resume_job(index: int, plan: Plan) -> Job:
            return fit.resume_job(self.estimators_[index], index, plan)

        nets = self._train_stages(fit, [], len(self.estimators_), resume_job)
        fitted[None] = dict(enumerate(map(Result, nets)))

    def _train_stages(
        self, fit: FitContext, kept: list[NeuralNet], count: int, job: Callable[[int, Plan], Job]
    ) -> Iterator[NeuralNet]:
        """Yield `kept` and then new members, up to `count`. Each is trained when it is needed."""
        yield from kept
        plan, indices = self.make_plan(), range(len(kept), count)
        plan.fixed = FixedMembers(kept, fit.data.inputs, fit.rows.get(None))
        if plan.together:
            results = fit.trainer.train([job(index, plan) for index in indices])
            yield from (result.estimator for result in results)
            return
        for index in indices:
            reason = "each member needs those before it; soft gradient boosting trains all at once"
            later = [None] * (count - index - 1)
            (result,) = fit.trainer.train([job(index, plan)], reason, later)
            plan.fixed.nets.append(result.estimator)
            yield result.estimator

    def _after_training(self, fit: FitContext) -> None:
        self.n_estimators_ = len(self.estimators_)

    def _aggregation(self) -> BoostedSum:
        return BoostedSum(Members(self), self._rate, self.init_)

    def _predict_stages(
        self, nets: Iterable[NeuralNet], inputs: Inputs, rows: Rows, overrides: Overrides
    ) -> Iterator[np.ndarray]:
        """The prediction after each of `nets`, which may still be in training."""
        total = torch.zeros(())
        for net in nets:
            head, total = Head(**net.head_), total + predict_scores(net, inputs, rows, overrides)
            yield head.prediction(
                as_scores(self.init_, head).to(total) + self._rate * total
            ).numpy()

    def _staged(self, X: InputLike) -> Iterator[np.ndarray]:
        """The probabilities or targets after each member, as matrices."""
        members, inputs = Members(self), Inputs.for_fitted(X, self)
        return self._predict_stages(members.estimators, inputs, None, members.overrides)

    def staged_predict(self, X: InputLike) -> Iterator[np.ndarray]:
        """The result of `predict` after each member in turn."""
        return map(self._decide, self._staged(X))
