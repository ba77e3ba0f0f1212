"""Quantiles, intervals and sets from a model inside pipelines and other wrappers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skens._utils._quantiles import check_levels, interval_levels
from skens._utils._typing import Array, ArrayLike, InputLike


def predict_quantiles(estimator: BaseEstimator, X: InputLike, levels: ArrayLike) -> Array:
    """Call `predict_quantiles` through pipelines, searches and a `TransformedTargetRegressor`.

    Parameters
    ----------
    estimator : fitted regressor
        An ensemble, a net or a `RegressionCombiner`, in any of those wrappers. A transformer of
        the target must be monotonic.
    X : array-like
        What `estimator.predict` takes.
    levels : array-like of shape (n_levels,)
        Numbers between 0 and 1.

    Returns
    -------
    ndarray of shape (n_samples, n_levels) or (n_samples, n_targets, n_levels)
        In the units of `y`.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.compose import TransformedTargetRegressor
    >>> from sklearn.datasets import load_diabetes
    >>> import skens
    >>> X, y = load_diabetes(return_X_y=True)
    >>> ensemble = skens.VotingRegressor(n_estimators=2, random_state=0)
    >>> model = TransformedTargetRegressor(ensemble, func=np.log, inverse_func=np.exp).fit(X, y)
    >>> skens.predict_quantiles(model, X, [0.1, 0.5, 0.9]).shape
    (442, 3)
    """
    return _quantiles(estimator, X, check_levels(levels))[0]


def predict_interval(
    estimator: BaseEstimator, X: InputLike, confidence_level: float = 0.9
) -> Array:
    """Call `predict_interval` through the wrappers that :func:`~skens.predict_quantiles` takes.

    Returns
    -------
    ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> import skens
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = make_pipeline(StandardScaler(), skens.VotingRegressor(n_estimators=2)).fit(X, y)
    >>> skens.predict_interval(model, X, confidence_level=0.8).shape
    (442, 2)
    """
    return predict_quantiles(estimator, X, interval_levels(confidence_level))


def predict_set(
    estimator: BaseEstimator, X: InputLike, confidence_level: float = 0.9
) -> np.ndarray:
    """Call an ensemble's `predict_set` through pipelines and searches.

    Returns
    -------
    ndarray of bool, of shape (n_samples, n_classes)

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> import skens
    >>> X, y = load_wine(return_X_y=True)
    >>> model = make_pipeline(StandardScaler(), skens.VotingClassifier(n_estimators=2)).fit(X, y)
    >>> skens.predict_set(model, X).shape
    (178, 3)
    """
    model, X = _innermost(estimator, X)
    return _method(model, "predict_set")(X, confidence_level)


def _innermost(model: BaseEstimator, X: InputLike) -> tuple[BaseEstimator, InputLike]:
    """The model that predicts, and X after the steps before it."""
    if isinstance(model, FrozenEstimator):
        return _innermost(model.estimator, X)
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            if not (isinstance(step, str | None) or hasattr(step, "fit_resample")):
                X = step.transform(X)
        return _innermost(model[-1], X)
    if hasattr(model, "best_estimator_"):
        return _innermost(model.best_estimator_, X)
    return model, X


def _method(model: BaseEstimator, name: str) -> Callable[..., Array]:
    if not hasattr(model, name):
        raise TypeError(
            f"estimator ends in a {type(model).__name__}, which has no {name}. End it in a fitted "
            "ensemble whose members stand alone, such as voting; give that any combiner as "
            "combiner=."
        )
    return getattr(model, name)


def _quantiles(model: BaseEstimator, X: InputLike, levels: np.ndarray) -> tuple[Array, Array]:
    """The quantiles, and each target's lowest value in training, or None if that is not known."""
    model, X = _innermost(model, X)
    if not isinstance(model, TransformedTargetRegressor):
        quantiles = _method(model, "predict_quantiles")(X, levels)
        return quantiles, (getattr(model, "_conformal", None) or {}).get("lowest")
    check_is_fitted(model)
    # A falling transformer turns the level p into 1 - p. The result shows whether it falls.
    both = np.r_[levels, 1 - levels, 0.25, 0.75]
    inner, lowest = _quantiles(model.regressor_, X, both)
    by_level = inner.reshape(len(inner), -1, len(both)).transpose(2, 0, 1)

    def inverse(values: np.ndarray) -> np.ndarray:
        return np.asarray(model.transformer_.inverse_transform(values)).reshape(values.shape)

    found = np.stack(list(map(inverse, by_level)), axis=-1)
    rises = (found[..., -1] < found[..., -2]).sum(axis=0) == 0
    found = np.where(rises[:, None], found[..., : len(levels)], found[..., len(levels) : -2])
    if lowest is not None:
        lowest = np.where(rises, inverse(lowest[None])[0], -np.inf)
        rounding = 1e-9 * np.nanmax(np.abs(found), axis=(0, 2))
        found = np.maximum(found, np.where(lowest >= -rounding, 0, -np.inf)[:, None])
    if np.isnan(found).any():
        raise ValueError(
            f"The inverse of the target's {type(model.transformer_).__name__} gives NaN for some "
            "quantiles. Choose less extreme levels, or a transformer whose inverse takes any value."
        )
    return (found[:, 0] if found.shape[1] == 1 else found), lowest
