"""The base of ensembles whose members are snapshots of one net during its training."""

from __future__ import annotations

from abc import abstractmethod

from skens._training._jobs import Job, Result
from skens._training._plan import Plan
from skens._training._skorch import fitted_copy, move
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._context import FitContext
from skens.ensemble._devices import check_one_device
from skens.ensemble._members import ByFold


class OneNet(BaseEnsemble):
    """Trains one net for each fold, by a plan whose schedule takes the snapshots."""

    _one_net = True

    @abstractmethod
    def _cycle_plan(self, count: int) -> Plan:
        """The plan that takes `count` snapshots."""

    def _first_jobs(self, fit: FitContext, folds: list[int | None], plan: Plan) -> list[Job]:
        """The jobs that run `plan` for folds that have no members yet."""
        return [fit.new_job(0, plan, fold) for fold in folds]

    def _add_members(self, fit: FitContext, fitted: ByFold) -> None:
        if len(fitted) == 1:
            check_one_device(self, "without folds takes them all from one net")
        for count in sorted(set(map(len, fitted.values())) - {self.n_estimators}):
            folds = [fold for fold, members in fitted.items() if len(members) == count]
            plan = self._cycle_plan(self.n_estimators - count)
            if count:  # a warm start continues from the last member
                nets = {fold: fitted_copy(fitted[fold][count - 1].estimator) for fold in folds}
                jobs = [fit.resume_job(net, 0, plan, fold) for fold, net in nets.items()]
            else:
                jobs = self._first_jobs(fit, folds, plan)
            for fold, result in zip(folds, fit.trainer.train(jobs), strict=True):
                fitted[fold].update(enumerate(map(Result, result.snapshots), count))
                if len(fitted[fold]) < self.n_estimators:
                    raise ValueError(
                        f"A callback stopped the training after {len(fitted[fold])} of "
                        f"n_estimators={self.n_estimators} cycles. Remove the callback that stops."
                    )

    def _after_training(self, fit: FitContext) -> None:
        for net in self.estimators_:
            move(net, "cpu")
