"""Fusion: the members train together, on the loss of their mean output."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from skens._training._plan import Plan
from skens._training._step import Step
from skens.ensemble._additive import AdditiveEnsemble, FixedMembers, ScoreSum
from skens.ensemble._context import FitContext
from skens.ensemble._docs import with_sections
from skens.ensemble._members import ByFold, Members
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor


@dataclass
class _FusionPlan(Plan):
    fixed: FixedMembers | None = None  # those that a warm start keeps

    together = True

    def loss(self, step: Step) -> torch.Tensor:
        total, count = step.scores.sum(0), len(step.output)
        if self.fixed is not None and (kept := len(self.fixed.nets)):
            total = total + kept * step._to_scores(self.fixed.total(step) / kept).to(total)
            count += kept
        step._prediction = step._head.output(total / count).expand_as(step.output)
        return step.loss(step._prediction).mean()


class _Fusion(AdditiveEnsemble):
    def make_plan(self) -> Plan:
        return _FusionPlan()

    def _add_members(self, fit: FitContext, fitted: ByFold) -> None:
        kept = [result.estimator for result in fitted[None].values()]
        fit.add_members(fitted, _FusionPlan(FixedMembers(kept, fit.data.inputs)))

    def _aggregation(self) -> ScoreSum:
        members = Members(self)
        return ScoreSum(members, 1 / len(members.estimators))


@with_sections()
@dataclass(eq=False, repr=False)
class FusionClassifier(_Fusion, EnsembleClassifier):
    """Members that train together on the loss of their mean logits, and predict by that mean."""


@with_sections()
@dataclass(eq=False, repr=False)
class FusionRegressor(_Fusion, EnsembleRegressor):
    """Members that train together on the loss of their mean, and predict by that mean."""
