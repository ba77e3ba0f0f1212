"""The step from the members' table to the prediction: a combiner, or an estimator that learns."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from skorch import NeuralNet

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._training._foreign import check_foreign, predict_foreign, why_foreign
from skens._training._jobs import Job
from skens._training._trainer import Trainer
from skens._utils._checks import preview
from skens._utils._seeds import derive
from skens.combine import ArithmeticCombiner
from skens.combine._base import BaseCombiner
from skens.combine._links import MissingCostError
from skens.combine._targets import Targets
from skens.ensemble._crew import Crew
from skens.ensemble._standalone import Standalone
from skens.ensemble._tasks import Classifier
from skens.nets._predict import predict


class Combining(Standalone):
    """An ensemble with a last step after its members."""

    _last_step: ClassVar[str]  # the parameter that gives it; with "_", the attribute that holds it

    @abstractmethod
    def _default_step(self, data: Data) -> Any:
        """The last step where none is given."""

    def _prepare_combining(self, crew: Crew) -> bool:
        step = getattr(self, self._last_step)
        return self._set_last_step(self._default_step(crew.data) if step is None else step, crew)

    def _learn_combining(self, crew: Crew, table: np.ndarray) -> None:
        self._learn_last_step(self._fitted_step, crew, table)

    @property
    def _fitted_step(self) -> Any:
        return getattr(self, f"{self._last_step}_")

    def _combine_unlearned(self, crew: Crew) -> str:
        name, step = self._last_step, getattr(self, self._last_step)
        with contextlib.suppress(ValueError):  # its weights or costs are those of all members
            if not self._prepare_combining(crew):
                return ""
            if _is_ours(step):
                self._set_last_step(clone(step).set_params(tune=False, learn_cost=False), crew)
                return f" Its {name} has learned nothing from y."
        if is_classifier(self):
            self._set_last_step(ArithmeticCombiner(), crew)
        else:
            count, ones = len(self._names), np.eye(self._n_outputs)
            mean = LinearRegression(fit_intercept=False)
            mean.fit(np.eye(count * len(ones)), np.tile(ones, (count, 1)) / count)
            setattr(self, f"{name}_", mean)
        return f" The members' mean stands in for its {name}."

    def _set_last_step(self, step: Any, crew: Crew) -> bool:
        """Keep a copy of `step`, fitted if it needs no labels, and say whether it needs them."""
        self._unmet: str | None = None
        self._threshold: Any = 0.5
        step, learns = (None, False) if step is None else self._started(step, crew)
        setattr(self, f"{self._last_step}_", step)
        return learns

    def _started(self, step: Any, crew: Crew) -> tuple[Any, bool]:
        name, classify = self._last_step, is_classifier(self)
        if isinstance(step, type) or not hasattr(step, "fit") or is_classifier(step) != classify:
            kind = "a combiner or a classifier" if classify else "a regressor"
            raise TypeError(f"{name}={step!r:.80} is not valid. Give an instance of {kind}.")
        step = clone(step)
        if isinstance(step, FrozenEstimator) and _is_ours(step.estimator):
            labels = dict(zip(self._names, map(list, self._labels), strict=True))
            self._step_columns = step.estimator._columns_among(labels)
            self._threshold = step.estimator._threshold
            if len(step.classes_) != len(self.classes_):
                raise ValueError(
                    f"The frozen {name} predicts {preview(step.classes_)}, but y holds "
                    f"{preview(self.classes_)}. Give one that was fitted for those."
                )
            return step, False
        if not _is_ours(step):
            if why_foreign(step):
                check_foreign(name, step, crew.data)
                _check_parameters(step)
            return step, True
        if step.multilabel and self._task != "multilabel":
            raise ValueError(
                f"{name} has multilabel=True, but y has one label per row. Leave multilabel out."
            )
        try:
            self._fit_combiner(step, crew, None)
        except MissingCostError as error:  # a later step of a pipeline may hold the cost
            if step._learns:
                raise
            self._unmet = f"{error} Pass that combiner as {name}=."
        return step, step._learns

    def _fit_combiner(self, step: BaseCombiner, crew: Crew, table: np.ndarray | None) -> None:
        data = crew.data
        y = data.y if self._task == "multilabel" else self.classes_[data.y]
        truth = Targets(y, np.ones(len(y)) if data.weights is None else data.weights)
        labels = dict(zip(self._names, self._labels, strict=True))
        self._threshold = step._fit_known(labels, self.classes_, truth, table)._threshold

    def _learn_last_step(self, step: Any, crew: Crew, table: np.ndarray) -> None:
        if _is_ours(step):
            self._fit_combiner(step, crew, table)
            return
        data = replace(crew.data, inputs=Inputs(table, type(step).__name__))
        seed = derive(self._seed)
        unseeded = [
            k for k, v in step.get_params().items() if k.endswith("random_state") and v is None
        ]
        step.set_params(**dict.fromkeys(unseeded, seed))
        Trainer(data).train([Job("The last step", step, seed)])

    def _apply_last_step(self, step: Any, table: np.ndarray) -> np.ndarray:
        if self._unmet is not None:
            raise ValueError(self._unmet)
        if isinstance(step, FrozenEstimator) and _is_ours(step.estimator):
            step, table = step.estimator, table[:, self._step_columns]
        if _is_ours(step) and type(step).predict_proba is BaseCombiner.predict_proba:
            return step._probabilities(table)
        inputs = Inputs(table, type(step).__name__)
        if isinstance(step, NeuralNet) and not why_foreign(step):
            return predict(step, inputs)
        values = predict_foreign(step, inputs, None, classify=is_classifier(self))
        if values.shape[1] == self._n_outputs:
            return values
        complete = np.zeros((len(values), self._n_outputs))  # y lacked some of the classes
        complete[:, np.searchsorted(self.classes_, step.classes_)] = values
        return complete


def _check_parameters(step: Any) -> None:
    """Have one of scikit-learn's estimators check its parameters, which its `fit` does first."""
    if not type(step).__module__.startswith("sklearn.") or isinstance(step, FrozenEstimator):
        return
    try:
        clone(step).fit(np.empty((0, 1)), np.empty(0))
    except Exception as error:
        if isinstance(error, ValueError) and isinstance(error, TypeError):  # as only that error is
            raise


def _is_ours(step: Any) -> bool:
    return isinstance(step, BaseCombiner) and type(step).fit is BaseCombiner.fit


@dataclass(eq=False, repr=False, kw_only=True)
class CombiningClassifier(Classifier, Combining):
    """A classifier whose members' probabilities go through `combiner`."""

    combiner: Any = None

    _last_step = "combiner"

    def _default_step(self, data: Data) -> Any:
        return None if data.task == "multilabel" else ArithmeticCombiner()

    def _combine(self, table: np.ndarray) -> np.ndarray:
        step = self._fitted_step
        # Only our combiners know what to do where a member abstains.
        if not isinstance(step, BaseCombiner) and (step is None or np.isnan(table).any()):
            return super()._combine(table)
        return self._apply_last_step(step, table)
