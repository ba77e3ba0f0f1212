"""What makes an ensemble a classifier or a regressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Bunch, get_tags
from sklearn.utils.metaestimators import available_if

from skens._utils._checks import check_option
from skens.combine._base import BaseCombiner
from skens.ensemble import _uncertainty
from skens.ensemble._base import BaseEnsemble

Self = TypeVar("Self", bound=BaseEnsemble)


def _members_train_further(ensemble: BaseEnsemble) -> bool:
    for member in ensemble._other_estimators():
        if not (isinstance(member, FrozenEstimator) or hasattr(member, "partial_fit")):
            raise AttributeError(f"A member, {type(member).__name__}, has no partial_fit.")
    return True


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, BaseEnsemble):
    """An ensemble that predicts labels."""

    class_weight: Any = None

    @available_if(_members_train_further)
    def partial_fit(
        self: Self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train the members further. The first call makes them, and takes all labels in `classes`.

        Each net trains for its `max_epochs`, or for one epoch if that is "auto".
        """
        return self._partial_fit(X, y, sample_weight, groups, classes=classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities, of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._in_chunks(self._predict, X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label; for multi-label `y`, whether each is more likely than not.

        A combiner's `threshold` takes the place of one half.
        """
        return self._in_chunks(self._decided, X)

    @available_if(_uncertainty.members_stand_alone)
    def predict_uncertainty(self, X: Any) -> Bunch:
        """How unsure the members are of each row, and why, as entropies in nats.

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

    def _decide(self, proba: np.ndarray) -> np.ndarray:
        if self._task == "multilabel":
            return (proba > getattr(self, "_threshold", 0.5)).astype(self._y_form[1])
        return self.classes_[proba.argmax(axis=1)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        members = [get_tags(member).classifier_tags for member in self._other_estimators()]
        able = all(own is not None and own.multi_label for own in members)
        combiner = getattr(self, "combiner", None)
        tags.classifier_tags.multi_label = able and (
            combiner is None or isinstance(combiner, BaseCombiner)
        )
        return tags


class Regressor(RegressorMixin, BaseEnsemble):
    """An ensemble that predicts numbers."""

    @available_if(_members_train_further)
    def partial_fit(
        self: Self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Train the members further. The first call makes them.

        Each net trains for its `max_epochs`, or for one epoch if that is "auto".
        """
        return self._partial_fit(X, y, sample_weight, groups)

    def _check_params(self) -> None:
        super()._check_params()
        _uncertainty.check_distribution(self)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictions, in the shape and units of the `y` given to `fit`.

        With `return_std`, a pair of them and their standard deviations. These are the root of the
        `total` of `predict_uncertainty`; in stacking, those of the final estimator. Fusion and
        boosting have none.
        """
        check_option("return_std", return_std, [False, True])
        if not return_std:
            return self._in_chunks(self._decided, X)
        mean, parts = _uncertainty.variances(self, X)
        return mean, np.sqrt(parts.total)

    @available_if(_uncertainty.members_stand_alone)
    def predict_uncertainty(self, X: Any) -> Bunch:
        """How unsure the members are of each row, and why, as variances in the units of `y`.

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

    def _decide(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._y_form[0] == 1 else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        members = [get_tags(member).target_tags for member in self._other_estimators()]
        tags.target_tags.multi_output = all(own.multi_output for own in members)
        return tags
