"""Stacking: an estimator learns to combine the members from their out-of-fold predictions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier

from skens._data._data import Data
from skens.ensemble._combining import Combining
from skens.ensemble._docs import leaf
from skens.ensemble._tasks import Classifier, Regressor

_PARAMETERS = """
final_estimator : estimator or combiner, optional
    What learns from the out-of-fold predictions, of 5 folds unless `cv` says otherwise. By default
    a logistic regression, or a linear one whose weights are not negative. Later calls to
    `partial_fit` leave it as it is.
"""
_ATTRIBUTES = """
final_estimator_ : estimator
    The fitted final estimator.
"""


@dataclass(eq=False, repr=False, kw_only=True)
class _Stacking(Combining):
    final_estimator: Any = None

    _takes_any_estimator = True
    _takes_lists = True
    _last_step = "final_estimator"

    def _default_step(self, data: Data) -> Any:
        if data.task == "regression":
            return LinearRegression(positive=True)  # free of y's scale, and steady on like members
        logistic = LogisticRegression(max_iter=1000)
        if data.task == "multiclass":
            return logistic
        # The first copes with a label that never occurs, and the second takes weights.
        return (OneVsRestClassifier if data.weights is None else MultiOutputClassifier)(logistic)

    def _combine(self, table: np.ndarray) -> np.ndarray:
        return self._apply_last_step(self._fitted_step, table)


@leaf(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class StackingClassifier(_Stacking, Classifier):
    """A classifier that learns from its members' out-of-fold probabilities (Wolpert, 1992)."""


@leaf(_PARAMETERS, _ATTRIBUTES)
@dataclass(eq=False, repr=False)
class StackingRegressor(_Stacking, Regressor):
    """A regressor that learns from its members' out-of-fold predictions (Wolpert, 1992)."""
