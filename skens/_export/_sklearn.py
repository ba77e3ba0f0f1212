"""scikit-learn's linear models as modules."""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from sklearn import linear_model as linear
from sklearn.base import BaseEstimator
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from torch import Tensor

from skens._export._parts import Formula, check_width

_LOGISTIC = (linear.LogisticRegression, linear.LogisticRegressionCV)
_REGRESSORS = (
    *(linear.LinearRegression, linear.Ridge, linear.RidgeCV, linear.Lasso, linear.LassoCV),
    *(linear.ElasticNet, linear.ElasticNetCV, linear.HuberRegressor, linear.BayesianRidge),
)
_CERTAIN_LOGIT = 1e3  # the logit of a label that is always there


def linear_module(model: BaseEstimator) -> Formula | None:
    """A linear model's probabilities, one column a label, or its values; else None."""
    kind = type(model)
    if kind in _REGRESSORS:
        return affine_module("identity", *_coefficients(model))
    if kind in _LOGISTIC:
        return affine_module(*_logistic(model))
    if kind is MultiOutputRegressor and all(type(e) in _REGRESSORS for e in model.estimators_):
        link, lines = "identity", list(map(_coefficients, model.estimators_))
    elif (
        kind in (OneVsRestClassifier, MultiOutputClassifier) and type(model.estimator) in _LOGISTIC
    ):
        if kind is MultiOutputClassifier and any(list(c) != [0, 1] for c in model.classes_):
            return None
        lines = [_log_odds(each, model.n_features_in_) for each in model.estimators_]
        independent = kind is MultiOutputClassifier or model.multilabel_
        link = "sigmoid" if independent else "binary" if len(lines) == 1 else "one_vs_rest"
    else:
        return None
    coefs, biases = zip(*lines, strict=True)
    return affine_module(link, np.vstack(coefs), np.hstack(biases))


def _coefficients(model: BaseEstimator) -> tuple[np.ndarray, np.ndarray]:
    coef = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    return coef, np.atleast_1d(model.intercept_).astype(np.float64)


def _logistic(model: BaseEstimator) -> tuple[str, np.ndarray, np.ndarray]:
    coef, bias = _coefficients(model)
    setting = getattr(model, "multi_class", None)  # up to scikit-learn 1.7
    if len(coef) == 1:
        factor = 2 if setting == "multinomial" else 1
        return "binary", factor * coef, factor * bias
    link = "one_vs_rest" if setting == "ovr" or model.solver == "liblinear" else "softmax"
    return link, coef, bias


def _log_odds(model: BaseEstimator, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    if type(model) in _LOGISTIC:
        return _logistic(model)[1:]
    always = model.predict_proba(np.zeros((1, n_features)))[:, 1]  # the label never varied
    return np.zeros(n_features), _CERTAIN_LOGIT * (2.0 * always - 1)


def affine_module(link: str, coef: np.ndarray, bias: np.ndarray) -> Formula:
    """``link(x @ coef.T + bias)``."""
    return Formula(_linear_model, link, coef.ndim == 1, coef=np.atleast_2d(coef).T, bias=bias)


def _linear_model(x: Tensor, link: str, flat: bool, coef: Tensor, bias: Tensor) -> Tensor:
    check_width(x, coef.shape[0])
    values = torch.mm(x, coef) + bias
    if link == "identity":
        return values[:, 0] if flat else values
    if link == "softmax":
        return values.softmax(1)
    proba = (torch.cat([-values, values], dim=1) if link == "binary" else values).sigmoid()
    return proba / proba.sum(1, keepdim=True) if link == "one_vs_rest" else proba
