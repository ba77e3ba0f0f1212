"""scikit-learn's histogram gradient boosting on a raw table, as a member beside the nets."""

from __future__ import annotations

import copy
import math
import time
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skens._data._data import Data, read_data
from skens._data._hold_out import Fold, split_off
from skens._data._inputs import Inputs
from skens._export._parts import refusal
from skens._training._foreign import OnRows
from skens._utils._checks import check_positive, fresh_fit
from skens._utils._docs import documented
from skens._utils._seeds import draw_seeds
from skens._utils._typing import ArrayLike, MatrixLike, RandomStateLike

Self = TypeVar("Self", bound="_TableBoosting")

_FIRST_ITERATIONS, _GROWTH = 8, 1.4  # the numbers of iterations at which the loss is validated
_MIN_GAIN = 1e-3  # relative, from one validation to the next
_UNVALIDATED_ITERATIONS = 100
_ENCODING_FOLDS, _PRIOR_COUNT, _MAX_ENCODED_OUTPUTS = 5, 10, 8

_PARTS = {
    "parameters": """
learning_rate, max_leaf_nodes, min_samples_leaf, l2_regularization, max_features, max_bins
    As in scikit-learn's `HistGradientBoostingRegressor`.
max_iter : int, default=1000
    The most iterations. A tenth of the rows is held out, and training stops when the loss on those
    no longer falls. With under 100 rows, it runs for at most 100 iterations instead.
random_state : int or RandomState, optional
    Seeds the split, the target encoding and the choice of features.
""",
    "attributes": """
models_ : list
    One fitted scikit-learn model, or one for each label or target.
n_iter_ : int
    The number of iterations that were kept.
held_out_rows_ : ndarray
    The positions in `X` of the validation rows, if there are any.
encoder_ : TableEncoder
    The fitted encoder.
""",
}


@dataclass(eq=False, repr=False, kw_only=True)
class _TableBoosting(OnRows, BaseEstimator):
    learning_rate: float = 0.1
    max_leaf_nodes: int = 31
    min_samples_leaf: int = 20
    l2_regularization: float = 0.0
    max_features: float = 1.0
    max_bins: int = 255
    max_iter: int = 1000
    random_state: RandomStateLike = None

    @fresh_fit
    def fit(
        self: Self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train on a data frame or a dense matrix. The rows of a group are held out together."""
        whom = type(self).__name__
        data = read_data(X, y, sample_weight, groups, classify=is_classifier(self), whom=whom)
        rows = data.nonzero_rows()
        train, valid = split_off(data, rows, Fold(*draw_seeds(self.random_state, 1))) or (
            rows,
            None,
        )
        self._fit_rows(data, train, valid, math.inf)
        return self

    def _fit_rows(
        self, data: Data, train: np.ndarray, valid: np.ndarray | None, deadline: float
    ) -> float:
        check_positive("max_iter", self.max_iter, integer=True)
        self._check_table(data.inputs).check_features(self, reset=True)
        self.encoder_, self._task = data.table_encoder(), data.task
        self._y_form = data.labels.ndim, data.labels.dtype
        if data.classes is not None:
            self.classes_ = data.classes
        (seed,) = draw_seeds(self.random_state, 1)
        weights = None if data.weights is None else data.weights[train] / data.weights[train].mean()
        X = self._fit_features(data, train, weights, np.random.default_rng(seed))
        targets = list(data.y[train].reshape(len(train), -1).T)
        models = [self._model(y, seed) for y in targets]
        if valid is not None:
            self.held_out_rows_ = np.unique(valid)
        X_valid = None if valid is None else self._features(data.inputs, valid)
        lowest, n_iter, waited = math.inf, 0, 0
        most = self.max_iter if valid is not None else min(self.max_iter, _UNVALIDATED_ITERATIONS)
        # Under a deadline, one iteration shows what the others cost.
        affordable = math.inf if deadline == math.inf else 1.0
        while n_iter < most and waited < 2:
            if affordable < 1:
                return n_iter / most
            start, added = time.time(), _next_validation(n_iter) - n_iter
            n_iter += (added := int(min(added, most - n_iter, affordable)))
            for model, y in zip(models, targets, strict=True):
                if not isinstance(model, DummyClassifier):
                    model.set_params(max_iter=n_iter)
                model.fit(X, y, sample_weight=weights)
            loss = -n_iter if valid is None else _loss(self._outputs(models, X_valid), data, valid)
            waited = 0 if loss < lowest - _MIN_GAIN * abs(loss) else waited + 1
            if loss < lowest:
                lowest, self.n_iter_, self.models_ = loss, n_iter, copy.deepcopy(models)
            now = time.time()
            affordable = min(most, (deadline - now) / max(now - start, 1e-3) * added)
        return 1.0

    def _model(self, y: np.ndarray, seed: int) -> BaseEstimator:
        if self._task != "regression" and y.min() == y.max():
            return DummyClassifier()
        regression = self._task == "regression"
        cls = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
        settings = self.get_params() | {"random_state": seed}
        return cls(**settings, early_stopping=False, warm_start=True)

    def _check_table(self, inputs: Inputs) -> Inputs:
        if not inputs.is_table:
            raise ValueError(
                f"{type(self).__name__} takes a data frame or a dense 2-D array, and no sparse "
                f"matrix, but X is a {type(inputs.source).__name__} of another form. Reshape your "
                "data, or convert it."
            )
        return inputs

    def _fit_features(
        self, data: Data, rows: np.ndarray, weights: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Learn each category's mean target. The training rows get those of the other folds."""
        matrix, y = data.inputs.for_net(self).source[rows], data.y[rows]
        if self._task == "multiclass":  # with two classes, the second says nothing more
            count = 1 if data.n_outputs == 2 else _MAX_ENCODED_OUTPUTS
            y = y[:, None] == np.argsort(-np.bincount(y), kind="stable")[:count]
        y = y[:, :_MAX_ENCODED_OUTPUTS].astype(np.float64)
        y = y - np.average(y, axis=0, weights=weights)
        weights = np.ones(len(rows)) if weights is None else weights
        values = np.column_stack([weights, y * weights[:, None]])
        folds = rng.permutation(len(rows)) % _ENCODING_FOLDS
        self._columns = np.flatnonzero(~np.isnan(matrix).all(axis=0) | np.isnan(matrix).all())
        self._means: dict[int, np.ndarray] = {}
        parts = [matrix[:, self._columns]]
        for column in np.flatnonzero(self.encoder_._is_categorical).tolist():
            levels = matrix[:, column].astype(np.intp) + 1
            # The last row is for levels that these rows lack.
            sums = np.zeros((_ENCODING_FOLDS, levels.max() + 2, values.shape[1]))
            np.add.at(sums, (folds, levels), values)
            self._means[column] = _shrunk_means(sums.sum(axis=0))
            parts.append(_shrunk_means(sums.sum(axis=0) - sums)[folds, levels])
        return np.hstack(parts, dtype=np.float64)

    def _features(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        """The encoded columns, in which a category is its rank by frequency, and the means."""
        matrix = inputs.for_net(self).source
        matrix = matrix if rows is None else matrix[rows]
        means = [
            table.take(matrix[:, column].astype(np.intp) + 1, axis=0, mode="clip")
            for column, table in self._means.items()
        ]
        return np.hstack([matrix[:, self._columns], *means], dtype=np.float64)

    def _outputs(self, models: list[BaseEstimator], X: np.ndarray | None) -> np.ndarray:
        if self._task == "regression":
            return np.column_stack([model.predict(X) for model in models])
        if self._task == "multilabel":
            return np.column_stack([each.predict_proba(X) @ each.classes_ for each in models])
        proba = models[0].predict_proba(X)
        expanded = np.zeros((len(proba), len(self.classes_)))
        expanded[:, models[0].classes_] = proba
        return expanded

    def _predict_rows(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        return self._outputs(self.models_, self._features(self._check_table(inputs), rows))

    def _predict(self, X: MatrixLike) -> np.ndarray:
        check_is_fitted(self)
        return self._predict_rows(Inputs.for_fitted(X, self), None)

    def _torch_steps(self, method: str) -> NoReturn:
        fix = "Fit the ensemble without them; a hyper-ensemble has include_trees=False for that"
        raise refusal(self, "its trees have no form in torch", fix)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _next_validation(n_iter: int) -> int:
    count = _FIRST_ITERATIONS
    while count <= n_iter:
        count = round(count * _GROWTH)
    return count


def _shrunk_means(sums: np.ndarray) -> np.ndarray:
    """Means of centered targets, from the sums of the weights and then of the weighted targets."""
    return sums[..., 1:] / (sums[..., :1] + _PRIOR_COUNT)


def _loss(values: np.ndarray, data: Data, rows: np.ndarray) -> float:
    y = data.y[rows]
    if data.task == "regression":
        losses = (values - y) ** 2 / np.where(y.var(axis=0) > 0, y.var(axis=0), 1)
    elif data.task == "multilabel":
        losses = -np.log(np.where(y, values, 1 - values).clip(1e-7))
    else:
        losses = -np.log(np.take_along_axis(values, y[:, None], axis=1).clip(1e-7))
    weights = None if data.weights is None else data.weights[rows]
    return float(np.average(losses.mean(axis=1), weights=weights))


@documented(_PARTS)
class TableBoostingClassifier(ClassifierMixin, _TableBoosting):
    """scikit-learn's `HistGradientBoostingClassifier`, for a raw table and for multi-label `y`.

    These are the trees in the portfolio of :class:`~skens.HyperEnsembleClassifier`. Columns are
    read by a `TableEncoder`, and categories are target-encoded with cross-fitting.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import pandas as pd
    >>> from skens.ensemble import TableBoostingClassifier
    >>> X = pd.DataFrame({"town": ["Oslo", "Rome", "Bern"] * 50})
    >>> trees = TableBoostingClassifier(random_state=0).fit(X, X["town"] == "Rome")
    >>> trees.predict([{"town": "Rome"}, {"town": "Oslo"}])
    array([ True, False])
    """

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """The probabilities, of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._predict(X)

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The most probable label; for multi-label `y`, whether each is more likely than not."""
        proba = self._predict(X)
        if self._task == "multilabel":
            return (proba > 0.5).astype(self._y_form[1])
        return self.classes_[proba.argmax(axis=1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@documented(_PARTS)
class TableBoostingRegressor(RegressorMixin, _TableBoosting):
    """scikit-learn's `HistGradientBoostingRegressor`, for a raw table and for several targets.

    These are the trees in the portfolio of :class:`~skens.HyperEnsembleRegressor`. Columns are
    read by a `TableEncoder`, and categories are target-encoded with cross-fitting.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import pandas as pd
    >>> from skens.ensemble import TableBoostingRegressor
    >>> X = pd.DataFrame({"town": ["Oslo", "Rome"] * 100})
    >>> trees = TableBoostingRegressor(random_state=0).fit(X, [900, 700] * 100)
    >>> trees.predict({"town": "Rome"}).round()
    array([700.])
    """

    def predict(self, X: MatrixLike) -> np.ndarray:
        """The predictions, in the shape of the `y` given to `fit`."""
        values = self._predict(X)
        return values[:, 0] if self._y_form[0] == 1 else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
