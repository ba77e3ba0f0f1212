"""Stacking: an estimator learns to combine the members from their out-of-fold predictions."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn.base import BaseEstimator

from skens.ensemble._base import BaseEnsemble, no_parameter
from skens.ensemble._docs import with_sections
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor

_PARAMETERS = """
final_estimator : estimator or combiner, optional
    Fitted on the members' out-of-fold predictions, from 5 folds unless `cv` is set. By default a
    logistic regression, or a linear regression with non-negative weights. Later calls to
    `partial_fit` don't refit it.
"""
_ATTRIBUTES = """
final_estimator_ : estimator
    The fitted final estimator.
"""


@dataclass(eq=False, repr=False, kw_only=True)
class _Stacking(BaseEnsemble):
    final_estimator: BaseEstimator | None = None
    combiner: None = no_parameter()

    _takes_any_estimator = _takes_lists = True


@with_sections(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class StackingClassifier(_Stacking, EnsembleClassifier):
    """A classifier that learns from its members' out-of-fold probabilities (Wolpert, 1992)."""


@with_sections(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class StackingRegressor(_Stacking, EnsembleRegressor):
    """A regressor that learns from its members' out-of-fold predictions (Wolpert, 1992)."""
