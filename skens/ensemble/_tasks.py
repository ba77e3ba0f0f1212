"""What makes an ensemble a classifier or a regressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Bunch, Tags, get_tags
from sklearn.utils.metaestimators import available_if

from skens._data._targets import targets_and_predictions
from skens._utils._checks import check_option
from skens._utils._typing import ArrayLike, InputLike
from skens.combine._base import BaseCombiner
from skens.ensemble import _uncertainty
from skens.ensemble._base import TASK_CLASSES, BaseEnsemble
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

    @available_if(_uncertainty.pools_predictions)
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        members = [get_tags(member).classifier_tags for member in other_estimators(self.estimator)]
        able = all(each is not None and each.multi_label for each in members)
        combiner = getattr(self, "combiner", None)
        tags.classifier_tags.multi_label = able and (
            combiner is None or isinstance(combiner, BaseCombiner)
        )
        return tags


class EnsembleRegressor(RegressorMixin, BaseEnsemble):
    """An ensemble that predicts numbers."""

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

    @available_if(_uncertainty.pools_predictions)
    def predict_uncertainty(self, X: InputLike) -> Bunch:
        """Split the predictive variance of each row, in squared units of `y`, into its sources.

        A member gives a variance if it is a ``NetRegressor(distribution="normal")``, or if its
        `predict` takes `return_std`. If none does, a warning says that the noise is left out.

        Returns
        -------
        Bunch of ndarray, each of the shape of `predict`'s result
            `total` is the sum of the other two. `aleatoric` is the mean variance of the members
            that give one: the noise. `epistemic` is the variance of the members' means.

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
