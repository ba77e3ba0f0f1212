"""Apply a scikit-learn `scoring` to predictions that are already made."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils import Tags

from skens._data._data import Data, Task
from skens._utils._checks import first_line, suggestion
from skens._utils._typing import Array, InputLike
from skens.combine._targets import stratified_folds

Scoring: TypeAlias = str | Callable[..., float] | None

_EPSILON = np.finfo(np.float64).eps  # at which scikit-learn's log loss clips probabilities
_SQUARED_ERRORS = ("r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


def check_scoring(scoring: Scoring) -> None:
    """Require None, the name of one of scikit-learn's scorers, or a scorer."""
    names = get_scorer_names()
    if getattr(scoring, "__module__", "").startswith("sklearn.metrics.") and hasattr(
        scoring, "__name__"
    ):
        raise ValueError(
            f"scoring={scoring.__name__} is a metric and not a scorer. Give a scorer's name, or "  # type: ignore[union-attr]
            "wrap it in sklearn.metrics.make_scorer."
        )
    if not (
        scoring is None or callable(scoring) or (isinstance(scoring, str) and scoring in names)
    ):
        raise ValueError(
            f"scoring={scoring!r} is not valid. Give one name from "
            "sklearn.metrics.get_scorer_names(), or one function of (estimator, X, y)."
            + suggestion(scoring, names)
        )


def scoring_or_default(scoring: Scoring, *, regression: bool) -> str | Callable[..., float]:
    """The default rewards good probabilities, which accuracy tells apart too coarsely."""
    return scoring if scoring is not None else "r2" if regression else "neg_log_loss"


def selection_rows(rows: np.ndarray, y: np.ndarray, most: int, seed: int) -> np.ndarray:
    """All `rows`, or a stratified sample of about `most` of them."""
    if (count := math.ceil(len(rows) / most)) == 1:
        return rows
    sample = stratified_folds(y, count, np.random.default_rng(seed).permutation(rows))[0]
    if y.ndim == 1:  # scorers such as the AUC need a row of each class
        sample = np.union1d(sample, rows[np.unique(y[rows], return_index=True)[1]])
    return np.sort(sample)


class Scorer:
    """Scores probabilities or predicted targets for some `rows` of `data`. Higher is better.

    The log loss and the squared errors are computed here, since selection asks for thousands of
    scores. Unlike scikit-learn's, this log loss takes rows that lack a class, and several labels.
    """

    def __init__(self, scoring: Scoring, data: Data, rows: np.ndarray) -> None:
        self._scoring = scoring_or_default(scoring, regression=data.task == "regression")
        self._data, self._y, self._labels = data, data.y[rows], data.labels[rows]
        self._weights = None if data.weights is None else data.weights[rows]
        own = _SQUARED_ERRORS if data.task == "regression" else ("neg_log_loss",)
        self._scorer = None if self._scoring in own else get_scorer(self._scoring)
        self._X = rows if isinstance(self._scoring, str) else data.inputs.subset(rows)
        shares = np.ones(len(rows)) if self._weights is None else self._weights
        self._shares = shares / shares.sum()
        if data.task == "regression":
            self._variance = self._shares @ (self._y - self._shares @ self._y) ** 2

    def __call__(self, values: np.ndarray) -> float:
        """The score of a matrix of shape (n_rows, n_outputs)."""
        return self._score(self._needed(values))

    def check(self) -> None:
        """Score the targets themselves, so that a scorer that doesn't suit them fails at once."""
        y, data = self._y, self._data
        exact = y if y.ndim > 1 else y[:, None] == np.arange(data.n_outputs)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self(exact.astype(np.float64))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"scoring={self._scoring!r} can't score this {data.task} target "
                f"({first_line(error)}). Give a scorer that suits y, and any sample_weight."
            ) from error

    def of_means(self, members: np.ndarray) -> Callable[[np.ndarray], float]:
        """The score as a function of the weights of `members`, which has their matrices."""
        needed = self._needed(members)
        flat = needed.reshape(len(needed), -1)
        return lambda weights: self._score((weights @ flat).reshape(needed.shape[1:]))

    def _needed(self, values: np.ndarray) -> np.ndarray:
        """What the score depends on: for the log loss, the probability of the true label."""
        if self._scorer is not None or self._data.task == "regression":
            return values
        if self._data.task == "multilabel":
            return np.where(self._y, values, 1 - values)
        return values[..., np.arange(len(self._y)), self._y, None]

    def _score(self, values: np.ndarray) -> float:
        if self._scorer is not None:
            task = self._data.task
            values = values.reshape(self._labels.shape) if task == "regression" else values
            weights = {} if self._weights is None else {"sample_weight": self._weights}
            estimator = Precomputed(task, self._data.classes, values)
            return float(self._scorer(estimator, self._X, self._labels, **weights))
        if self._data.task != "regression":
            return float((self._shares @ np.log(values.clip(_EPSILON))).mean())
        errors = self._shares @ (values - self._y) ** 2
        if self._scoring != "r2":
            return -float((np.sqrt(errors) if "root" in str(self._scoring) else errors).mean())
        varies = self._variance > 0
        scores = 1 - errors / np.where(varies, self._variance, 1)
        return float(np.where(varies, scores, errors == 0).mean())


class Precomputed(BaseEstimator):
    """Stands in for a fitted estimator in a scorer, and returns predictions that are already made.

    `values` are probabilities, or a regressor's predictions in the shape of y. `decided` has the
    positions of the predicted classes or the indicator matrix, if they don't follow from those.
    """

    def __init__(
        self, task: Task, classes: Array, values: np.ndarray, decided: np.ndarray | None = None
    ) -> None:
        self.task, self.classes, self.values, self.decided = task, classes, values, decided
        # With a plain list, a scorer would take two labels for two classes.
        self.classes_ = np.eye(2, dtype=int) if task == "multilabel" else classes

    def predict_proba(self, X: InputLike) -> np.ndarray:
        if (shape := getattr(X, "shape", None)) is not None and shape[0] != len(self.values):
            raise ValueError(
                "scoring asks for predictions of other rows than it was given, but they are "
                "stored. Predict all of X, and take the rows from the result."
            )
        return self.values

    def predict(self, X: InputLike) -> np.ndarray:
        values, decided = self.predict_proba(X), self.decided
        if self.task == "regression":
            return values
        if self.task == "multilabel":
            return (values > 0.5 if decided is None else decided).astype(int)
        return self.classes_[values.argmax(axis=1) if decided is None else decided]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.task == "regression" else "classifier"
        return tags
