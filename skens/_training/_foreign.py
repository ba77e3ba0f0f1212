"""Members that are trained by their own `fit`: estimators other than nets, and some subclasses."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter
from skorch import NeuralNet

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._training._skorch import is_skens_net, overridden
from skens._utils._seeds import seeded
from skens._utils._tensors import float_type
from skens._utils._typing import Array


class OnRows(ABC):
    """An estimator of ours that is no net, and reads the table that the members have encoded."""

    @abstractmethod
    def _fit_rows(
        self, data: Data, train: np.ndarray, valid: np.ndarray | None, deadline: float
    ) -> float:
        """Fit, and return the fraction of the training that was done by the `deadline`."""

    @abstractmethod
    def _predict_rows(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        """Predict probabilities or values, of shape (n_rows, n_outputs)."""


def why_foreign(estimator: BaseEstimator) -> str | None:
    """Return why an estimator must be trained by its own `fit`, or None if it need not be."""
    if not isinstance(estimator, NeuralNet):
        return f"{type(estimator).__name__} is not a skorch net"
    method = overridden(estimator, ("fit", "partial_fit", "fit_loop"))
    return method and f"the net overrides {method}"


def unfrozen(estimator: BaseEstimator) -> BaseEstimator:
    """Unwrap a FrozenEstimator. Any other estimator is returned unchanged."""
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def is_plain_net(estimator: BaseEstimator) -> bool:
    """Return whether `estimator` is a skorch net, which needs class indices and its own dtype."""
    return isinstance(estimator, NeuralNet) and not is_skens_net(estimator)


def _parts(estimator: BaseEstimator) -> list[object]:
    """An estimator and those inside it."""
    is_leaf = isinstance(estimator, NeuralNet) or not hasattr(estimator, "get_params")
    nested = () if is_leaf else estimator.get_params().values()
    return [estimator, *nested]


def _holds_plain_net(estimator: BaseEstimator) -> bool:
    return any(map(is_plain_net, _parts(estimator)))


def _is_xgboost(estimator: BaseEstimator) -> bool:
    """Return whether XGBoost is in it, which needs its classes numbered from 0 without a gap."""
    classes = (cls for part in _parts(estimator) for cls in type(part).__mro__)
    return any(cls.__module__.startswith("xgboost.") for cls in classes)


def last_plain_net(estimator: BaseEstimator) -> NeuralNet | None:
    """Return the skorch net at the end of a pipeline, if the trainer can run it."""
    last = estimator[-1] if type(estimator) is Pipeline and len(estimator) > 1 else None
    return last if is_plain_net(last) and not why_foreign(last) else None


def _declines(estimator: BaseEstimator, name: str) -> bool:
    """Return whether metadata routing says that `fit` is not to get `name`."""
    if not get_config()["enable_metadata_routing"]:
        return False
    routed = (get_routing_for_object(part) for part in _parts(estimator) if hasattr(part, "fit"))
    requests = [each.fit.requests.get(name) for each in routed if isinstance(each, MetadataRequest)]
    return False in requests and not get_routing_for_object(estimator).consumes("fit", [name])


def _takes(estimator: BaseEstimator, name: str) -> bool:
    """Return whether `fit` takes the argument `name`, itself or through metadata routing."""
    if _declines(estimator, name):
        return False
    if has_fit_parameter(estimator, name):
        return True
    if get_config()["enable_metadata_routing"]:
        return bool(get_routing_for_object(estimator).consumes("fit", [name]))
    is_search = isinstance(estimator, GridSearchCV | RandomizedSearchCV)
    return is_search and (name == "groups" or _takes(estimator.estimator, name))


def check_foreign_inputs(name: str, estimator: BaseEstimator, inputs: Inputs) -> None:
    """Raise before any training if X is in a form that only the ensemble's own steps follow."""
    if inputs.is_stream or inputs.loader is not None or inputs.training_source is not inputs.source:
        raise ValueError(
            f"Member {name!r}, a {type(estimator).__name__}, is trained by its own fit, which "
            "can't follow a DataLoader, an IterableDataset or a TrainValidDataset. Give arrays or "
            "a plain Dataset, or leave that member out."
        )


def check_foreign(name: str, estimator: BaseEstimator, data: Data) -> None:
    """Raise before any training if `data` has sample weights that this member can't take."""
    if data.weights is None or _declines(estimator, "sample_weight"):
        return
    if not _takes(estimator, "sample_weight"):
        raise ValueError(
            f"Member {name!r}, a {type(estimator).__name__}, takes no sample_weight. Leave "
            "sample_weight and class_weight out, or use a member that takes them. For a pipeline, "
            "enable scikit-learn's metadata routing, and call set_fit_request on its steps."
        )


def fit_foreign(
    estimator: BaseEstimator, data: Data, rows: np.ndarray, seed: int, *, partial: bool
) -> None:
    """Fit an estimator on some rows of X and y, in the form that the user gave them."""
    all_rows = np.array_equal(rows, np.arange(len(data)))
    X, y = data.inputs.subset(None if all_rows else rows), data.labels[rows]
    classes = data.classes
    if _holds_plain_net(estimator):
        X, y = _as_floats(X, torch.get_default_dtype(), estimator), data.y[rows]
        y = y if data.task == "multiclass" else _as_floats(y, torch.get_default_dtype())
        classes = classes if is_plain_net(estimator) else np.arange(data.n_outputs)
    elif data.task == "multiclass" and _is_xgboost(estimator):
        known, y = np.unique(data.y[rows], return_inverse=True)
        if len(known) < data.n_outputs:
            estimator.numbered_classes_ = np.asarray(classes)[known]
    options: dict[str, object] = {}
    if data.weights is not None and _takes(estimator, "sample_weight"):
        options["sample_weight"] = data.weights[rows]
    if data.groups is not None and _takes(estimator, "groups"):
        options["groups"] = data.groups[rows]
    if partial and is_classifier(estimator):
        options["classes"] = classes
    with seeded(seed):
        (estimator.partial_fit if partial else estimator.fit)(X, y, **options)


def labels_of_columns(estimator: BaseEstimator) -> np.ndarray:
    """Return the labels of a classifier's columns, even if it was trained on their numbers."""
    return getattr(estimator, "numbered_classes_", estimator.classes_)


def predict_foreign(
    estimator: BaseEstimator, inputs: Inputs, rows: np.ndarray | None, *, classify: bool
) -> np.ndarray:
    """Return an estimator's probabilities or predictions, of shape (n_rows, n_outputs)."""
    if isinstance(estimator, OnRows):
        return estimator._predict_rows(inputs, rows)
    X = inputs.subset(rows)
    if is_plain_net(estimator):
        X = _as_floats(X, float_type(estimator.module_))
    elif _holds_plain_net(estimator):
        X = _as_floats(X, torch.get_default_dtype(), estimator)
    if not classify:
        values = np.asarray(estimator.predict(X), dtype=np.float64)
        return values.reshape(len(values), -1)
    if not hasattr(estimator, "predict_proba"):  # one-hot encode its labels
        labels = np.asarray(estimator.predict(X))
        return (labels[:, None] == estimator.classes_ if labels.ndim == 1 else labels) * 1.0
    values = estimator.predict_proba(X)
    if isinstance(values, list):  # a matrix for each label of a multi-label y
        per_label = zip(values, estimator.classes_, strict=True)
        return np.column_stack([proba @ (classes == 1) for proba, classes in per_label])
    values = np.asarray(values, dtype=np.float64)
    if _holds_plain_net(estimator):
        # skorch lays sigmoids out as (n, 2, labels), and passes log-probabilities on as they are.
        if values.ndim == 3:
            values = values[:, :, 0] if values.shape[2] == 1 else values[:, 1]
        values = np.exp(values) if values.max() <= 0 else values
    return values


def _as_floats(X: Array, dtype: torch.dtype, reader: BaseEstimator | None = None) -> Array:
    """Convert floating-point arrays and data frames to `dtype`, and leave other inputs alone.

    So is a data frame for a `reader` that is no net, since that may need the columns' names.
    """
    if hasattr(X, "columns") and not (reader is None or is_plain_net(reader)):
        return X
    if isinstance(X, dict):
        return {key: _as_floats(part, dtype) for key, part in X.items()}
    X = X.to_numpy() if hasattr(X, "columns") else X
    if getattr(getattr(X, "dtype", None), "kind", None) != "f":
        return X
    return X.astype(np.float64 if dtype == torch.float64 else np.float32, copy=False)
