"""Snapshot ensembles: one net, kept at the end of each cycle of its learning rate."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler

from skens._training._plan import Plan, Schedule, cosine
from skens.ensemble._context import FitContext
from skens.ensemble._docs import with_sections
from skens.ensemble._members import ByFold
from skens.ensemble._one_net import OneNet
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor


@dataclass
class _SnapshotPlan(Plan):
    count: int
    cycles_in_budget: int  # how many cycles the net's max_epochs are divided into

    _hold_out = None

    def _check(self, net: NeuralNet) -> None:
        schedulers = (LRScheduler, EarlyStopping)
        found = [
            f"the callback {type(c).__name__}"
            for _, c in net.callbacks_
            if isinstance(c, schedulers)
        ]
        if getattr(net, "lr_schedule", "auto") != "auto":
            found.append(f"lr_schedule={net.lr_schedule!r}")
        if found:
            raise ValueError(
                f"The net has {found[0]}, but a snapshot ensemble sets the learning rate itself, "
                "and runs every cycle in full. Remove it, or use a voting ensemble."
            )

    def schedule(self, batches: int, epochs: int, lr: float) -> Schedule:
        length = max(1, math.ceil(batches * epochs / self.cycles_in_budget))
        ends = range(length, length * self.count + 1, length)
        return Schedule(np.tile(cosine(length), self.count), keep=ends)


class _Snapshot(OneNet):
    def _add_members(self, fit: FitContext, fitted: ByFold) -> None:
        if fit.earlier is None:  # a warm start adds cycles of the same length
            self._cycles_in_budget = self.n_estimators
        super()._add_members(fit, fitted)

    def _cycle_plan(self, count: int) -> Plan:
        return _SnapshotPlan(count, self._cycles_in_budget)


@with_sections()
@dataclass(eq=False, repr=False)
class SnapshotEnsembleClassifier(_Snapshot, EnsembleClassifier):
    """A vote of copies of one net, for the cost of training one (Huang et al., 2017).

    The net's `max_epochs` are divided into `n_estimators` cycles. In each, the learning rate falls
    from the net's own to zero along a cosine, and a member is kept at its end.
    """


@with_sections()
@dataclass(eq=False, repr=False)
class SnapshotEnsembleRegressor(_Snapshot, EnsembleRegressor):
    """The mean of copies of one net, for the cost of training one (Huang et al., 2017).

    The net's `max_epochs` are divided into `n_estimators` cycles. In each, the learning rate falls
    from the net's own to zero along a cosine, and a member is kept at its end.
    """
