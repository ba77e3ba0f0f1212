"""Members that train by their own `fit`: any scikit-learn estimator, and nets that insist."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter
from skorch import NeuralNet

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._training._skorch import own_fit
from skens._utils._seeds import seeded
from skens._utils._tensors import float_type


def why_foreign(estimator: Any) -> str | None:
    """Why an estimator has to be trained by its own `fit`, or None for a net that we can run."""
    if not isinstance(estimator, NeuralNet):
        return f"{type(estimator).__name__} is not a skorch net"
    method = own_fit(estimator)
    return method and f"the net overrides {method}"


def unfrozen(estimator: Any) -> Any:
    """The estimator inside a FrozenEstimator, and any other as it is."""
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def is_plain_net(estimator: Any) -> bool:
    """Whether an estimator is a skorch net that knows only class numbers and its own float type."""
    return isinstance(estimator, NeuralNet) and not hasattr(estimator, "_adapt_to")


def _takes(estimator: Any, name: str) -> bool:
    """Whether `fit` takes this argument, by name or by passing it on."""
    if has_fit_parameter(estimator, name):
        return True
    if get_config()["enable_metadata_routing"]:
        return bool(get_routing_for_object(estimator).consumes("fit", [name]))
    is_search = isinstance(estimator, GridSearchCV | RandomizedSearchCV)
    return is_search and (name == "groups" or _takes(estimator.estimator, name))


def check_foreign(name: str, estimator: Any, data: Data) -> None:
    """Refuse, before any member is trained, what this one can't be given."""
    who = f"Member {name!r}, a {type(estimator).__name__},"
    if data.weights is not None and not _takes(estimator, "sample_weight"):
        raise ValueError(
            f"{who} takes no sample_weight. Leave sample_weight and class_weight out, or use a "
            "member that takes them."
        )


def fit_foreign(estimator: Any, data: Data, rows: np.ndarray, seed: int, *, partial: bool) -> None:
    """Fit an estimator on some rows, in the form in which they were given."""
    whole = len(rows) == len(data) and (rows == np.arange(len(rows))).all()
    X, y = data.inputs.subset(None if whole else rows), data.labels[rows]
    if is_plain_net(estimator):
        X, y = _as_floats(X, torch.get_default_dtype()), data.y[rows]
        y = y if data.task == "multiclass" else _as_floats(y, torch.get_default_dtype())
    options: dict[str, Any] = {}
    if data.weights is not None:
        options["sample_weight"] = data.weights[rows]
    if data.groups is not None and _takes(estimator, "groups"):
        options["groups"] = data.groups[rows]
    if partial and is_classifier(estimator):
        options["classes"] = data.classes
    with seeded(seed):
        (estimator.partial_fit if partial else estimator.fit)(X, y, **options)


def predict_foreign(estimator: Any, inputs: Inputs, rows: Any, *, classify: bool) -> np.ndarray:
    """An estimator's own probabilities or predictions, as a matrix."""
    X = inputs.subset(rows)
    if is_plain_net(estimator):
        X = _as_floats(X, float_type(estimator.module_))
    if not classify:
        values = np.asarray(estimator.predict(X), dtype=np.float64)
        return values.reshape(len(values), -1)
    if not hasattr(estimator, "predict_proba"):  # its vote is all that it can give
        labels = np.asarray(estimator.predict(X))
        return (labels[:, None] == estimator.classes_ if labels.ndim == 1 else labels) * 1.0
    values = estimator.predict_proba(X)
    if isinstance(values, list):  # a matrix for each label of a multi-label y
        own = zip(values, estimator.classes_, strict=True)
        return np.column_stack([proba @ (classes == 1) for proba, classes in own])
    values = np.asarray(values, dtype=np.float64)
    if is_plain_net(estimator):
        # skorch lays sigmoids out as (n, 2, labels), and passes log-probabilities on as they are.
        if values.ndim == 3:
            values = values[:, :, 0] if values.shape[2] == 1 else values[:, 1]
        values = np.exp(values) if values.max() <= 0 else values
    return values


def _as_floats(X: Any, dtype: torch.dtype) -> Any:
    """Floating-point arrays in `dtype`, and anything else as it is."""
    if isinstance(X, dict):
        return {key: _as_floats(part, dtype) for key, part in X.items()}
    X = X.to_numpy() if hasattr(X, "columns") else X
    if getattr(getattr(X, "dtype", None), "kind", None) != "f":
        return X
    return X.astype(np.float64 if dtype == torch.float64 else np.float32, copy=False)
