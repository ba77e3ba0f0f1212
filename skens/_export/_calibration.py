"""What `CalibratedClassifierCV` does to a classifier's probabilities, as a module."""

from __future__ import annotations

import copy

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from torch import Tensor

from skens._export._parts import Formula, refusal

_FLOOR = 1e-12  # that scikit-learn adds before it takes a probability's logarithm
_FIX = "Export the classifier alone; or calibrate with combiner=GeometricCombiner(tune=True)"


class _Passthrough(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose `predict_proba` returns its input."""

    def __init__(self, classes: np.ndarray) -> None:
        self.classes = self.classes_ = classes

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return X


def calibrator_module(calibrated: CalibratedClassifierCV, fold: BaseEstimator) -> Formula:
    """One of the `calibrated_classifiers_`, without its classifier."""
    count, parts = len(calibrated.classes_), fold.calibrators
    if hasattr(fold.estimator, "decision_function"):
        raise refusal(calibrated, "it calibrates a decision_function", _FIX)
    if len(fold.estimator.classes_) != count:
        raise refusal(calibrated, "the rows of one of its folds lack a class", _FIX)
    if calibrated.method == "temperature":
        module = Formula(_tempered, beta=[float(parts[0].beta_)], floor=[_FLOOR])
    elif calibrated.method == "sigmoid":
        module = Formula(_sigmoids, a=[part.a_ for part in parts], b=[part.b_ for part in parts])
    else:
        size = max(len(part.X_thresholds_) for part in parts) + 1
        x = np.array([_pad(part.X_thresholds_, size) for part in parts])
        y = np.array([_pad(part.y_thresholds_, size) for part in parts])
        widths = np.where(np.diff(x) > 0, np.diff(x), 1.0)
        module = Formula(
            _isotonic, lowest=y[:, 0], starts=x[:, :-1], widths=widths, rises=np.diff(y)
        )
    # The calibrators are private to scikit-learn, so check the module against their output.
    table = np.random.default_rng(0).dirichlet(np.full(count, 0.5), 20)
    probe = copy.copy(fold)
    probe.estimator = _Passthrough(calibrated.classes_)
    if not np.allclose(module(torch.tensor(table)).numpy(), probe.predict_proba(table), atol=1e-4):
        raise refusal(calibrated, "this release of scikit-learn calibrates in an unknown way", _FIX)
    return module


def _pad(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values.astype(np.float64), (0, size - len(values)), "edge")


def _tempered(proba: Tensor, beta: Tensor, floor: Tensor) -> Tensor:
    return (beta * (proba + floor).log()).softmax(1)


def _sigmoids(proba: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _normalize((-a * proba[:, -a.shape[0] :] - b).sigmoid())


def _isotonic(
    proba: Tensor, lowest: Tensor, starts: Tensor, widths: Tensor, rises: Tensor
) -> Tensor:
    along = (proba[:, -lowest.shape[0] :, None] - starts) / widths
    return _normalize(lowest + (along.clamp(0.0, 1.0) * rises).sum(2))


def _normalize(scores: Tensor) -> Tensor:
    """Probabilities from a score for each class, or for the second of two."""
    if scores.shape[1] == 1:
        return torch.cat([1 - scores, scores], dim=1)
    scores = torch.where(scores.sum(1, keepdim=True) > 0, scores, 1.0)
    return scores / scores.sum(1, keepdim=True)
