"""Score predictions on labelled rows. Each metric is the weighted mean of a term for each row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats
from torch.utils.data import Dataset

from skens._compare._members import MemberPredictions
from skens._compare._source import Prediction
from skens._data._data import Data, read_data
from skens._utils._quantiles import pinball
from skens._utils._typing import ArrayLike, InputLike, MatrixLike
from skens.combine._targets import read_targets

_BINS = 15


class Samples(NamedTuple):
    """The targets, weights and groups of the rows that predictions are scored on."""

    y: np.ndarray  # positions among the classes; or a matrix of indicators or numbers
    weights: np.ndarray
    groups: np.ndarray  # rows with the same number are not independent
    eps: float = float(np.finfo(np.float64).eps)  # the smallest probability in the log loss
    levels: np.ndarray | None = None  # of the quantiles: those scored, then an interval's two ends

    def take(self, rows: np.ndarray) -> Samples:
        """The given rows."""
        return self._replace(y=self.y[rows], weights=self.weights[rows], groups=self.groups[rows])

    def mean(self, terms: np.ndarray) -> float:
        """The weighted mean over the rows."""
        return float(self.weights @ terms / self.weights.sum())


def labels_of(X: InputLike, y: MatrixLike | None, *, classify: bool, whom: str) -> MatrixLike:
    """`y`, or else the targets in a Dataset."""
    if y is not None:
        return y
    if not isinstance(X, Dataset):
        raise TypeError(f"y is missing. Call {whom}(estimator, X, y), with the rows' targets.")
    return read_data(X, None, classify=classify, whom=whom).labels


def read_rows(
    predictions: MemberPredictions,
    y: MatrixLike,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None = None,
    *,
    whom: str,
) -> tuple[Data, Samples]:
    """Validate the arguments. Return them as `Data` for splitting, and as `Samples` for scoring."""
    n_rows, _, n_outputs = predictions.members.shape
    rows, regress = np.zeros((n_rows, 1)), predictions.task == "regression"
    data = read_data(rows, y if regress else rows, sample_weight, groups, classify=False, whom=whom)
    if not regress and (found := read_targets(y, None, n_rows, whom)):
        task = "multilabel" if found.is_indicator else "multiclass"
        data = replace(data, task=task, labels=found.values, y=found.values)  # type: ignore[arg-type]
    if data.task != predictions.task or data.y.shape[1:] not in ((), (n_outputs,)):
        raise ValueError(
            f"y has shape {data.labels.shape}, but the members predict a {predictions.task} target "
            f"with {n_outputs} outputs. Give y in the form that they were fitted on."
        )
    targets = (
        predictions.codes(data.y, "y holds") if data.y.ndim == 1 else data.y.astype(np.float64)
    )
    weights = np.ones(n_rows) if data.weights is None else data.weights
    codes = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    precision = np.float64 if predictions.mean is None else predictions.values.dtype
    eps = float(np.finfo(precision).eps)
    return data, Samples(targets, weights / weights[weights > 0].mean(), codes, eps)


def answered(prediction: Prediction, samples: Samples) -> np.ndarray:
    """A mask of the rows that have positive weight, and on which the model does not abstain."""
    present = prediction.decided is not None or ~np.isnan(prediction.values).all(axis=1)
    return (samples.weights > 0) & present


def _accuracy(prediction: Prediction, samples: Samples) -> np.ndarray:
    right = prediction.decisions(multilabel=samples.y.ndim == 2) == samples.y
    return 1.0 * (right.all(axis=1) if right.ndim == 2 else right)


def _log_loss(prediction: Prediction, samples: Samples) -> np.ndarray:
    if samples.y.ndim == 2:
        likelihood = np.where(samples.y == 1, prediction.values, 1 - prediction.values)
    else:
        likelihood = np.take_along_axis(prediction.values, samples.y[:, None], axis=1)
    return -np.log(likelihood.clip(samples.eps, 1 - samples.eps)).mean(axis=1)


def _brier_score(prediction: Prediction, samples: Samples) -> np.ndarray:
    if samples.y.ndim == 2:
        return _squared_error(prediction, samples)
    count = prediction.values.shape[1]
    total = ((prediction.values - (samples.y[:, None] == np.arange(count))) ** 2).sum(axis=1)
    return total / 2 if count == 2 else total  # as scikit-learn scales it


def _calibration_error(prediction: Prediction, samples: Samples) -> np.ndarray:
    """Each row's gap between outcome and confidence, with the sign that its bin's gap has."""
    confidence, outcome = prediction.values, samples.y
    if np.isnan(confidence).any():
        return np.full(len(outcome), np.nan)
    if outcome.ndim == 1:
        outcome = (confidence.argmax(axis=1) == outcome)[:, None]
        confidence = confidence.max(axis=1, keepdims=True)
    # A vote's shares lie on the bins' edges, where rounding must not separate equal ones.
    bins = np.ceil(confidence * _BINS - 1e-9).clip(1, _BINS).astype(int) - 1
    bins += _BINS * np.arange(bins.shape[1])
    gaps = outcome - confidence
    totals = np.bincount(bins.ravel(), (gaps * samples.weights[:, None]).ravel())
    return (np.where(totals < 0, -1, 1)[bins] * gaps).mean(axis=1)


def _squared_error(prediction: Prediction, samples: Samples) -> np.ndarray:
    return ((prediction.values - samples.y) ** 2).mean(axis=1)


def _absolute_error(prediction: Prediction, samples: Samples) -> np.ndarray:
    return np.abs(prediction.values - samples.y).mean(axis=1)


def _root_squared_error(prediction: Prediction, samples: Samples) -> np.ndarray:
    """The terms of the root's first-order expansion."""
    errors = (prediction.values - samples.y) ** 2
    root = np.sqrt(samples.weights @ errors / samples.weights.sum())
    return ((root + errors / np.where(root > 0, root, 1)) / 2).mean(axis=1)


def _weighted_interval_score(prediction: Prediction, samples: Samples) -> np.ndarray:
    if prediction.quantiles is None or samples.levels is None:
        return np.full(len(samples.y), np.nan)
    errors = samples.y[..., None] - prediction.quantiles[..., :-2]
    return pinball(errors, samples.levels[:-2]).mean(axis=1)


def _coverage(prediction: Prediction, samples: Samples) -> np.ndarray:
    if prediction.quantiles is None:
        return np.full(len(samples.y), np.nan)
    low, high = prediction.quantiles[..., -2], prediction.quantiles[..., -1]
    return ((low <= samples.y) & (samples.y <= high)).mean(axis=1)


def _r2(prediction: Prediction, samples: Samples) -> np.ndarray:
    """R² is a ratio of two means; these are the terms of its first-order expansion."""
    shares = samples.weights / samples.weights.sum()
    errors, deviations = (prediction.values - samples.y) ** 2, (samples.y - shares @ samples.y) ** 2
    variance = np.where(np.ptp(samples.y, axis=0) > 0, shares @ deviations, np.nan)
    ratio = shares @ errors / variance
    return (1 - ratio - (errors - ratio * deviations) / variance).mean(axis=1)


Metric = Callable[[Prediction, Samples], np.ndarray]


def metrics_for(task: str, *, quantiles: bool = False) -> dict[str, Metric]:
    """A task's metrics by name. The first is what an estimator's `score` gives."""
    if quantiles:
        further = {"weighted_interval_score": _weighted_interval_score, "coverage": _coverage}
        return metrics_for(task) | further
    if task == "regression":
        return {
            "r2": _r2,
            "mean_squared_error": _squared_error,
            "mean_absolute_error": _absolute_error,
            "root_mean_squared_error": _root_squared_error,
        }
    return {
        "accuracy": _accuracy,
        "log_loss": _log_loss,
        "brier_score": _brier_score,
        "calibration_error": _calibration_error,
    }


def interval(
    differences: np.ndarray, samples: Samples, level: float, *, counts: bool
) -> tuple[float, float]:
    """A confidence interval for the mean of the rows' paired differences.

    Student's interval is too short where a few rows make most of the difference. So it is extended
    on the side of the skew, to the means that a t-test accepts if the variance moves with the mean
    at the rate of the third moment, as in Wilson's interval for a share. With `counts`, for
    differences in accuracy, one unseen row on which the models differ is added to the variance.
    """
    centre, shares = samples.mean(differences), samples.weights / samples.weights.sum()
    size = 1 / (np.bincount(samples.groups, shares) ** 2).sum()  # the effective number of groups
    if size <= 1 + 1e-9:
        return np.nan, np.nan
    parts = np.bincount(samples.groups, shares * (differences - centre))
    variance = parts @ parts * size / (size - 1) + counts * (shares @ shares) / len(shares)
    if not variance:
        return centre, centre
    quantile = stats.t.ppf((1 + level) / 2, size - 1)
    half = quantile * np.sqrt(variance)
    shift = quantile**2 * (parts**3).sum() / (2 * variance)
    skewed = np.hypot(half, shift)
    return centre + min(-half, shift - skewed), centre + max(half, shift + skewed)
