"""Fit an ensemble of frozen members without `y`, since nothing in it learns."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from torch.utils.data import DataLoader, Dataset

from skens._data._inputs import Inputs, unwrap
from skens._training._foreign import predict_foreign
from skens._utils._typing import InputLike
from skens.combine import ArithmeticCombiner, RegressionCombiner
from skens.combine._base import BaseCombiner
from skens.ensemble._final_step import leave_out_dropped
from skens.ensemble._templates import Template, listed_members


def placeholder_targets(
    ensemble: BaseEstimator, templates: list[Template], X: InputLike
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """A `y` of the right form for X, and all its classes; or None if the true one is needed."""
    step = getattr(ensemble, "combiner", ...)
    is_ours = isinstance(step, BaseCombiner | RegressionCombiner)
    is_fixed = step is None or isinstance(step, FrozenEstimator) or (is_ours and not step._learns)  # type: ignore[union-attr]
    if not (is_fixed and all(each.frozen for each in templates)) or ensemble.cv is not None:
        return None
    if isinstance(X, Dataset | DataLoader) and unwrap(X)[0] is X:  # which may have targets
        return None
    inputs, first = Inputs(X, type(ensemble).__name__), templates[0].estimator.estimator
    if not is_classifier(ensemble):
        width = predict_foreign(first, inputs, np.arange(1), classify=False).shape[1]
        return np.zeros((len(inputs), width) if width > 1 else len(inputs)), None
    if isinstance(first.classes_, list) or getattr(first, "_task", None) == "multilabel":
        return np.resize([0, 1], (len(inputs), len(first.classes_))), None
    if not isinstance(step, FrozenEstimator):
        labels = {each.name: each.estimator.classes_ for each in templates}
        blocks = {name: pd.DataFrame(1 / len(own), [0], own) for name, own in labels.items()}
        step = ArithmeticCombiner() if step is None else clone(step)
        leave_out_dropped(step, listed_members(ensemble.estimator))
        with warnings.catch_warnings():  # the fit itself gives them
            warnings.simplefilter("ignore")
            step.fit(pd.concat(blocks, axis=1))
    return np.resize(step.classes_, len(inputs)), step.classes_
