"""What makes an ensemble a classifier or a regressor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Bunch, Tags, get_tags
from sklearn.utils.metaestimators import available_if

from skens._data._targets import targets_and_predictions
from skens._utils._checks import check_option
from skens._utils._quantiles import check_confidence, check_levels, interval_levels
from skens._utils._typing import ArrayLike, InputLike
from skens.combine._base import BaseCombiner
from skens.ensemble import _uncertainty
from skens.ensemble._aggregation import pools_predictions
from skens.ensemble._base import TASK_CLASSES, BaseEnsemble
from skens.ensemble._conformal import Conformal
from skens.ensemble._members import Members
from skens.ensemble._templates import other_estimators

Self = TypeVar("Self", bound=BaseEnsemble)


def _members_have_partial_fit(ensemble: BaseEnsemble) -> bool:
    for member in other_estimators(ensemble.estimator):
        if not (isinstance(member, FrozenEstimator) or hasattr(member, "partial_fit")):
            raise AttributeError(f"A member, {type(member).__name__}, has no partial_fit.")
    return True


def _predict(ensemble: BaseEnsemble, X: InputLike) -> np.ndarray:
    predict = ensemble._aggregation().predict
    return ensemble._in_chunks(lambda inputs, rows: ensemble._decide(predict(inputs, rows)), X)


def _quantiles(
    ensemble: BaseEnsemble, X: InputLike, levels: np.ndarray, method: str, argument: str
) -> np.ndarray:
    conformal = Conformal.of(ensemble, method)
    conformal.check_enough(min(levels.min(), 1 - levels.max()), argument)
    compute = partial(conformal.quantiles, Members(ensemble), conformal.thresholds(levels))
    quantiles = ensemble._in_chunks(compute, X)
    return quantiles[:, 0] if quantiles.shape[1] == 1 else quantiles


@dataclass(eq=False, repr=False, kw_only=True)
class EnsembleClassifier(ClassifierMixin, BaseEnsemble):
    """An ensemble that predicts labels."""

    combiner: BaseEstimator | None = None
    class_weight: dict | list[dict] | str | None = None

    @available_if(_members_have_partial_fit)
    def partial_fit(
        self: Self,
        X: InputLike,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train the members further. The first call makes them, and takes all labels in `classes`.

        Each net trains for its `max_epochs`, or for one epoch if that is "auto".
        """
        return self._partial_fit((X, y, sample_weight, groups), classes)

    def predict_proba(self, X: InputLike) -> np.ndarray:
        """The probabilities, of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._in_chunks(self._aggregation().predict, X)

    def predict(self, X: InputLike) -> np.ndarray:
        """The most probable label; for multi-label `y`, whether each is more likely than not.

        A combiner's `threshold` takes the place of one half.
        """
        return _predict(self, X)

    def score(
        self, X: InputLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """The accuracy. A Dataset or DataLoader of (x, y) pairs needs no `y`."""
        y, predicted = targets_and_predictions(self.predict, X, y)
        return accuracy_score(y, predicted, sample_weight=sample_weight)

    @available_if(pools_predictions)
    def predict_uncertainty(self, X: InputLike) -> Bunch:
        """Split the predictive entropy of each row, in nats, into its two sources.

        Members count by the combiner's weights, and go through its cost or kernel if it has one.
        For multi-label `y`, the labels' entropies are added up.

        Returns
        -------
        Bunch of ndarray of shape (n_samples,)
            `total` is the entropy of the members' mean probabilities, and the sum of the other
            two. `aleatoric` is the mean of their own entropies: the classes overlap. `epistemic`
            is the mutual information between label and member: the members disagree.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from skens import VotingClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> ensemble = VotingClassifier(n_estimators=3, random_state=0).fit(X, y)
        >>> parts = ensemble.predict_uncertainty(X)
        >>> bool(parts.total[y == 0].mean() < parts.total[y == 1].mean())  # setosa stands apart
        True
        """
        return _uncertainty.entropies(self, X)

    @available_if(pools_predictions)
    def predict_set(self, X: InputLike, confidence_level: float = 0.9) -> np.ndarray:
        """The labels that can't be ruled out: the true one is among them in this share of rows.

        A label is in the set if its probability reaches a threshold, which is calibrated on rows
        that the members did not train on. A set may be empty. For multi-label `y`, it holds all of
        a row's true labels in this share of rows.

        Returns
        -------
        ndarray of bool, of shape (n_samples, n_classes)
            In the order of `classes_`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from skens import VotingClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> ensemble = VotingClassifier(random_state=0).fit(X, y)
        >>> ensemble.predict_set(X[:1], confidence_level=0.95)
        array([[ True, False, False]])
        """
        check_confidence(confidence_level)
        conformal, name = Conformal.of(self, "predict_set"), f"{confidence_level=}"
        conformal.check_enough(1 - confidence_level, name)
        threshold = -conformal.thresholds(np.array([confidence_level]), middle=0).item()
        return self.predict_proba(X) >= threshold

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        members = [get_tags(member).classifier_tags for member in other_estimators(self.estimator)]
        able = all(each is not None and each.multi_label for each in members)
        combiner = getattr(self, "combiner", None)
        tags.classifier_tags.multi_label = able and (
            combiner is None or isinstance(combiner, BaseCombiner)
        )
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class EnsembleRegressor(RegressorMixin, BaseEnsemble):
    """An ensemble that predicts numbers."""

    combiner: BaseEstimator | None = None

    @available_if(_members_have_partial_fit)
    def partial_fit(
        self: Self,
        X: InputLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train the members further. The first call makes them.

        Each net trains for its `max_epochs`, or for one epoch if that is "auto".
        """
        return self._partial_fit((X, y, sample_weight, groups))

    def predict(
        self, X: InputLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictions, in the shape and units of the `y` given to `fit`.

        With `return_std`, a pair of them and their standard deviations. These are the root of the
        `total` of `predict_uncertainty`; in stacking, those of the final estimator. Fusion and
        boosting have none.
        """
        check_option("return_std", return_std, [False, True])
        if not return_std:
            return _predict(self, X)
        mean, parts = _uncertainty.variances(self, X)
        return mean, np.sqrt(parts.total)

    def score(
        self, X: InputLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """The R² of the predictions. A Dataset or DataLoader of (x, y) pairs needs no `y`."""
        y, predicted = targets_and_predictions(self.predict, X, y)
        return r2_score(y, predicted, sample_weight=sample_weight)

    @available_if(pools_predictions)
    def predict_quantiles(self, X: InputLike, levels: ArrayLike) -> np.ndarray:
        """Quantiles of the target, calibrated on rows that the members did not train on.

        They never cross, and are not negative for a target that never was.

        Returns
        -------
        ndarray of shape (n_samples, n_levels) or (n_samples, n_targets, n_levels)
        """
        return _quantiles(self, X, check_levels(levels), "predict_quantiles", f"{levels=!r:.60}")

    @available_if(pools_predictions)
    def predict_interval(self, X: InputLike, confidence_level: float = 0.9) -> np.ndarray:
        """An interval that holds the target in this share of rows, and misses evenly on both sides.

        Returns
        -------
        ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and the upper bound, from `predict_quantiles`.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> from skens import VotingRegressor
        >>> X, y = load_diabetes(return_X_y=True)
        >>> ensemble = VotingRegressor(random_state=0).fit(X[:300], y[:300])
        >>> low, high = ensemble.predict_interval(X[300:]).T
        >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.8)
        True
        """
        levels = interval_levels(confidence_level)
        return _quantiles(self, X, levels, "predict_interval", f"{confidence_level=}")

    @available_if(pools_predictions)
    def predict_uncertainty(self, X: InputLike) -> Bunch:
        """Split the predictive variance of each row, in squared units of `y`, into its sources.

        A member gives a variance if it is a `NetRegressor` with a `distribution`, or if its
        `predict` takes `return_std`. Errors on rows that the members did not train on calibrate
        those variances, or stand in for them. With neither, a warning says that the noise is left
        out.

        Returns
        -------
        Bunch of ndarray, each of the shape of `predict`'s result
            `total` is the sum of the other two. `aleatoric` is the variance of the noise.
            `epistemic` is the variance of the members' means.

        Examples
        --------
        >>> import numpy as np
        >>> from skens import NetRegressor, VotingRegressor
        >>> X = np.linspace(0, 1, 500)[:, None]
        >>> y = np.random.default_rng(0).normal(scale=0.1 + X[:, 0])
        >>> ensemble = VotingRegressor(NetRegressor(distribution="normal"), 3, random_state=0)
        >>> calm, noisy = ensemble.fit(X, y).predict_uncertainty([[0.1], [0.9]]).aleatoric
        >>> bool(noisy > 5 * calm)
        True
        """
        return _uncertainty.variances(self, X)[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        members = [get_tags(member).target_tags for member in other_estimators(self.estimator)]
        tags.target_tags.multi_output = all(each.multi_output for each in members)
        return tags


TASK_CLASSES.update({ClassifierMixin: EnsembleClassifier, RegressorMixin: EnsembleRegressor})
