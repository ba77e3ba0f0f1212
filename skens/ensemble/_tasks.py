"""What makes an ensemble a classifier or a regressor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from skens.combine._base import BaseCombiner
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

    def predict(self, X: Any) -> np.ndarray:
        """The predictions, in the shape and units of the `y` given to `fit`."""
        return self._in_chunks(self._decided, X)

    def _decide(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._y_form[0] == 1 else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        members = [get_tags(member).target_tags for member in self._other_estimators()]
        tags.target_tags.multi_output = all(own.multi_output for own in members)
        return tags
