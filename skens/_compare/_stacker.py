"""The baseline that a tuned combiner has to beat: a linear model on the members' predictions."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
from scipy.special import logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression

from skens._compare._metrics import Samples
from skens.combine._targets import stratified_folds

_C_GRID = np.logspace(-2, 3, 6)  # from the strongest penalty on
_FOLDS = 3
_FLOOR = 1e-4

Scale = Callable[[np.ndarray], np.ndarray]


def stacker_predict(
    train: np.ndarray, samples: Samples, test: np.ndarray, task: str, rng: np.random.RandomState
) -> np.ndarray:
    """Fit on `train`, of shape (n_samples, n_members, n_outputs), and predict for `test`."""
    train, test = _filled(train), _filled(test)
    if task == "multiclass":
        return _logistic(train, samples, test, lambda p: np.log(p + _FLOOR), rng)
    columns = []
    for at, y in enumerate(samples.y.T):
        X, X_test = train[..., at], test[..., at]
        if task == "regression":
            model = LinearRegression(positive=True).fit(X, y, samples.weights)
            columns.append(model.predict(X_test))
        else:
            X, X_test = (np.stack([1 - p, p], axis=2) for p in (X, X_test))
            label = samples._replace(y=y.astype(int))
            proba = _logistic(X, label, X_test, lambda p: logit(p.clip(_FLOOR, 1 - _FLOOR)), rng)
            columns.append(proba[:, 1])
    return np.stack(columns, axis=1)


def _filled(members: np.ndarray) -> np.ndarray:
    """The members, with the others' mean where one abstains."""
    return np.where(np.isnan(members), np.nanmean(members, axis=1, keepdims=True), members)


def _logistic(
    train: np.ndarray, samples: Samples, test: np.ndarray, log: Scale, rng: np.random.RandomState
) -> np.ndarray:
    """Inner folds choose the penalty, and between the probabilities and their logarithms."""
    rows = np.arange(len(train))
    folds = stratified_folds(samples.y, _FOLDS, rng.permutation(len(rows)))
    parts = [np.isin(rows, fold) for fold in folds]
    if (np.bincount(samples.groups) > 1).any():
        fold_of_row = np.unique(samples.groups, return_inverse=True)[1] % _FOLDS
        parts = [fold_of_row == fold for fold in np.unique(fold_of_row)]
    best: tuple[float, Scale, float] = np.inf, log, 1.0
    for scale in (log, np.asarray) if len(parts) > 1 else ():
        models, previous = [LogisticRegression(warm_start=True) for _ in parts], np.inf
        for C in _C_GRID:
            loss = 0.0
            for model, held in zip(models, parts, strict=True):
                model.C = C
                proba = _fit_predict(model, scale, train[~held], samples.take(~held), train[held])
                likelihood = np.take_along_axis(proba, samples.y[held, None], axis=1)[:, 0]
                loss -= samples.weights[held] @ np.log(likelihood.clip(samples.eps))
            if loss >= previous:
                break
            best, previous = (loss, scale, C) if loss < best[0] else best, loss
    return _fit_predict(LogisticRegression(C=best[2], max_iter=300), best[1], train, samples, test)


def _fit_predict(
    model: LogisticRegression, scale: Scale, train: np.ndarray, samples: Samples, test: np.ndarray
) -> np.ndarray:
    mean, seen = test.mean(axis=1), np.unique(samples.y)
    if len(seen) < 2:
        return mean
    X, X_test = (scale(part).reshape(len(part), -1) for part in (train, test))
    centre = X.mean(axis=0)  # which only speeds the solver up
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", UserWarning)  # of many labels in few rows
        model.fit(X - centre, samples.y, samples.weights)
    # Labels that these rows lack keep what the arithmetic mean gives them.
    mean[:, seen] = model.predict_proba(X_test - centre) * mean[:, seen].sum(axis=1, keepdims=True)
    return mean
