"""Fast geometric ensembles: one trained net, kept at each trough of a cyclic learning rate."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from skorch.callbacks import EarlyStopping, LRScheduler

from skens._training._jobs import Job
from skens._training._plan import Plan, Schedule
from skens._utils._checks import check_positive
from skens.ensemble._context import FitContext
from skens.ensemble._docs import with_sections
from skens.ensemble._one_net import OneNet
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor

_PARAMETERS = """
cycle : int, default=4
    The number of epochs in a cycle. At the fraction s of a cycle, the learning rate is
    ``lr_min + (lr_max - lr_min) * |1 - 2 s|``.
lr_max : float, optional
    The highest rate. By default the net's own. Parameter groups keep their ratio to that.
lr_min : float, optional
    The lowest rate. By default a hundredth of `lr_max`.
"""


class _PretrainingPlan(Plan):
    _hold_out = None  # the cycles would go on from its best epoch, and undo the stop


@dataclass
class _CyclicPlan(Plan):
    count: int
    cycle: int
    lr_max: float | None
    lr_min: float | None

    _hold_out = None
    _paused_callbacks = (LRScheduler, EarlyStopping)  # these act on the pretraining only

    def rates(self, lr: float) -> tuple[float, float]:
        high = lr if self.lr_max is None else self.lr_max
        low = high / 100 if self.lr_min is None else self.lr_min
        if not low <= high or not lr > 0:
            raise ValueError(
                f"lr_min={low}, lr_max={high} and the net's lr={lr} don't fit together. Set lr_min "
                "no higher than lr_max, and lr above zero."
            )
        return low, high

    def schedule(self, batches: int, epochs: int, lr: float) -> Schedule:
        low, high = self.rates(lr)
        length = self.cycle * batches
        rates = low + (high - low) * np.abs(1 - 2 * np.arange(1, length + 1) / length)
        troughs = range(math.ceil(length / 2), length * self.count + 1, length)
        return Schedule(np.tile(rates / lr, self.count)[: troughs[-1]], keep=troughs)


@dataclass(eq=False, repr=False, kw_only=True)
class _FastGeometric(OneNet):
    cycle: int = 4
    lr_max: float | None = None
    lr_min: float | None = None

    def _check_params(self) -> None:
        super()._check_params()
        check_positive("cycle", self.cycle, integer=True)
        check_positive("lr_max", self.lr_max, also=[None])
        check_positive("lr_min", self.lr_min, also=[None, 0, 0.0])

    def _cycle_plan(self, count: int) -> _CyclicPlan:
        return _CyclicPlan(count, self.cycle, self.lr_max, self.lr_min)

    def _first_jobs(self, fit: FitContext, folds: list[int | None], plan: Plan) -> list[Job]:
        net = fit.templates[0].estimator
        # Check the rates and the net before the pretraining takes its time.
        self._cycle_plan(1).rates(net.get_params_for("optimizer").get("lr", net.lr))
        fit.check_plan(net, plan)
        jobs = super()._first_jobs(fit, folds, _PretrainingPlan())
        later = [self.cycle * (self.n_estimators - 0.5)] * len(folds)
        pretrained = zip(fit.trainer.train(jobs, later=later), folds, strict=True)
        return [fit.resume_job(result.estimator, 0, plan, fold) for result, fold in pretrained]


@with_sections(_PARAMETERS)
@dataclass(eq=False, repr=False)
class FastGeometricClassifier(_FastGeometric, EnsembleClassifier):
    """A vote of copies of one net, taken as it travels between optima (Garipov et al., 2018).

    The net is first trained with its own settings. Then its learning rate goes down and up in
    cycles, and a member is kept at each trough. `LRScheduler` and `EarlyStopping` callbacks act on
    the first training only.
    """


@with_sections(_PARAMETERS)
@dataclass(eq=False, repr=False)
class FastGeometricRegressor(_FastGeometric, EnsembleRegressor):
    """The mean of copies of one net, taken as it travels between optima (Garipov et al., 2018).

    The net is first trained with its own settings. Then its learning rate goes down and up in
    cycles, and a member is kept at each trough. `LRScheduler` and `EarlyStopping` callbacks act on
    the first training only.
    """
