"""Gradient boosting, whose members train in sequence or, in its soft form, together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from skens._training._step import Step
from skens._utils._typing import InputLike
from skens.ensemble._boosting import Boosting, BoostingPlan
from skens.ensemble._docs import with_sections
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor

_PARAMETERS = """
shrinkage_rate : float, default=1.0
    The factor, in (0, 1], on each member in the sum.
n_iter_no_change : int, optional
    Stop once this many members in a row fail to lower the loss on held-out rows, and keep those up
    to the best. By default no row is held out.
validation_fraction : float, default=0.1
    The fraction of rows, or of groups, that `n_iter_no_change` holds out.
tol : float, default=1e-4
    The minimum relative decrease of that loss that counts as an improvement.
"""
_ATTRIBUTES = """
init_ : ndarray of shape (n_outputs,)
    F₀, the constant that the sum starts from.
n_estimators_ : int
    The number of members that were kept.
validation_loss_ : list of float
    With `n_iter_no_change`: the held-out loss after each member that was trained. It is the log
    loss, or the mean squared error, or the mean absolute error under `L1Loss`.
"""


class _BoostingClassifier(Boosting, EnsembleClassifier):
    """A boosted classifier. Its members' outputs are their terms in the logits."""

    def staged_predict_proba(self, X: InputLike) -> Iterator[np.ndarray]:
        """The result of `predict_proba` after each member in turn."""
        return self._staged(X)


class _BoostingStagePlan(BoostingPlan):
    def loss(self, step: Step) -> torch.Tensor:
        before = self.fixed_sum(step)
        step._prediction = step._head.output(before + self.rate * step.scores.detach())
        return self.member_losses(step, before)


class _GradientBoosting(Boosting):
    def _check_params(self) -> None:
        super()._check_params()
        if self.share_batches:
            raise ValueError(
                f"share_batches=True, but the members of {type(self).__name__} train one after "
                "another. Leave it out, or use soft gradient boosting, whose members share them."
            )

    def make_plan(self) -> BoostingPlan:
        return _BoostingStagePlan(self.init_, self._rate)


@with_sections(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class GradientBoostingClassifier(_GradientBoosting, _BoostingClassifier):
    """A sum of logits from nets that train in sequence, each on the errors before it.

    A member is fitted by mean squared error to the negative gradient of the net's criterion at the
    sum so far, F: for the cross-entropy, ``onehot(y) - softmax(F)`` (Friedman, 2001). `transform`
    gives the members' terms in the sum, which are not probabilities.
    """


@with_sections(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class GradientBoostingRegressor(_GradientBoosting, EnsembleRegressor):
    """A sum of nets that train in sequence, each on the errors before it.

    A member is fitted by mean squared error to the negative gradient of the net's criterion at the
    sum so far, F: for the squared error, ``y - F`` (Friedman, 2001).
    """


class _SoftBoostingPlan(BoostingPlan):
    together = True

    def loss(self, step: Step) -> torch.Tensor:
        terms = self.rate * step.scores
        # No term is subtracted again: under L1Loss, rounding would give the median's row a sign.
        sums = torch.cat([self.fixed_sum(step)[:1], terms]).cumsum(0)
        step._prediction = step._head.output(sums[-1].detach()).expand_as(step.output)
        # The later members' targets depend on the earlier ones, which learn from that too.
        return self.member_losses(step, sums[:-1]).sum()


class _SoftBoosting(Boosting):
    def make_plan(self) -> BoostingPlan:
        return _SoftBoostingPlan(self.init_, self._rate)


@with_sections(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingClassifier(_SoftBoosting, _BoostingClassifier):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step. `transform` gives the members' terms in the logits, not probabilities.
    """


@with_sections(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class SoftGradientBoostingRegressor(_SoftBoosting, EnsembleRegressor):
    """Gradient boosting whose members train together, in one stacked pass (Feng et al., 2020).

    The loss is the sum of the members' boosting losses, each against the members before it as they
    are at that step.
    """
