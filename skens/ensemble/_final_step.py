"""Check, fit and apply an ensemble's final step: its `combiner` or its `final_estimator`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from skorch import NeuralNet
from torch import nn

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._export._estimators import members_module
from skens._export._transformers import columns_module
from skens._training._foreign import (
    check_foreign,
    labels_of_columns,
    predict_foreign,
    unfrozen,
    why_foreign,
)
from skens._training._jobs import Job
from skens._training._trainer import Trainer
from skens._utils._checks import preview
from skens._utils._seeds import derive
from skens.combine import ArithmeticCombiner, MajorityCombiner, RegressionCombiner
from skens.combine._base import BaseCombiner
from skens.combine._fitting import fit_members
from skens.combine._forecast_table import ForecastLayout
from skens.combine._label_matching import columns_among
from skens.combine._links import MissingCostError
from skens.combine._targets import Targets
from skens.ensemble._aggregation import Aggregation, side_by_side
from skens.ensemble._members import Members, Outputs, Rows, expand_to_classes
from skens.ensemble._stacked import Form
from skens.ensemble._templates import listed_members
from skens.nets._predict import predict
from skens.transport._inputs import is_list_of_matrices


class FinalStep(Aggregation):
    """Applies the fitted step that came from the parameter `name` to the members' predictions."""

    def __init__(self, members: Members, name: str) -> None:
        super().__init__(members)
        self.name, self.step = name, getattr(members.ensemble, f"{name}_")

    @property
    def weights(self) -> np.ndarray:
        names, combiner = self.members.names, unfrozen(self.step)
        is_ours = isinstance(combiner, BaseCombiner | RegressionCombiner)
        if not (is_ours and hasattr(combiner, "weights_")):
            return super().weights
        known = list(combiner.member_names_)
        if set(known) != set(names):
            return combiner.weights_
        return combiner.weights_[[known.index(name) for name in names]]  # if frozen, in any order

    def predict(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        members = self.members
        if not self._is_plain_mean():
            outputs = self._needed_outputs(inputs, rows)
        else:  # a stack can take the mean as it goes, and its probabilities need no checks
            form = Form(weights=self.step.weights_ / self.step.weights_.sum())
            outputs = members.outputs(inputs, rows, members.predict_one, form)
            if isinstance(outputs, np.ndarray):
                if not math.isnan(outputs.sum()):
                    return outputs[0]
                outputs = members.outputs(inputs, rows, members.predict_one)  # one abstains
            members.warn_of_nan(outputs)
        table = side_by_side(outputs)
        result = self.combine(table)
        return result.astype(np.float32, copy=False) if table.dtype == np.float32 else result

    def _needed_outputs(self, inputs: Inputs, rows: Rows) -> Outputs:
        """The members' outputs, with NaN for those to which the combiner gives no weight."""
        members, used = self.members, np.flatnonzero(self.weights).tolist()
        votes = isinstance(unfrozen(self.step), MajorityCombiner)
        if len(used) == len(members.names):
            return members.predict(inputs, rows, votes=votes)
        found = dict(zip(used, members.only(used).predict(inputs, rows, votes=votes), strict=True))
        like = found[used[0]]
        return [
            found[index]
            if index in found
            else np.full((len(like), len(labels)), np.nan, like.dtype)
            for index, labels in enumerate(members.labels)
        ]

    def _is_plain_mean(self) -> bool:
        """Whether the prediction is nothing but the weighted mean of the estimators'."""
        step, members = self.step, self.members
        return (
            type(step) is ArithmeticCombiner
            and not (members.folds or members.ensemble._unmet or step.verbose)
            and step.weights_.all()
            and step._pooling().only_pools
        )

    def combine(self, table: np.ndarray) -> np.ndarray:
        step = self.step
        takes_nan = isinstance(unfrozen(step), BaseCombiner | RegressionCombiner)
        if self.name == "combiner" and not takes_nan and np.isnan(table).any():
            return super().combine(table)  # out-of-bag predictions
        return self.apply(table)

    def apply(self, table: np.ndarray) -> np.ndarray:
        """The step's prediction, with a column for each of the ensemble's outputs."""
        step, members = self.step, self.members
        if (columns := self._columns()) is not None:
            step, table = step.estimator, table[:, columns]
        if _is_standard_combiner(step) and type(step).predict_proba is BaseCombiner.predict_proba:
            return step._probabilities(table)
        inputs = Inputs(table, type(step).__name__)
        if isinstance(step, NeuralNet) and not why_foreign(step):
            return predict(step, inputs)
        values = predict_foreign(step, inputs, None, classify=members.task != "regression")
        if values.shape[1] == members.n_outputs:
            return values
        return expand_to_classes(values, labels_of_columns(step), members.ensemble.classes_)

    def predict_steps(self) -> list[nn.Module]:
        steps, multiclass = self.transform_steps(), self.members.task == "multiclass"
        if (columns := self._columns()) is not None:
            steps.append(columns_module(None, columns))
        named = [(self.name, self.step)]
        return [*steps, members_module(self.members.ensemble, named, multiclass=multiclass)]

    def _columns(self) -> np.ndarray | None:
        """The order in which a frozen combiner takes the columns. Raises if a cost is missing."""
        ensemble = self.members.ensemble
        if ensemble._unmet is not None:
            raise ValueError(ensemble._unmet)
        return ensemble._step_columns if _is_frozen_combiner(self.step) else None


def _is_standard_combiner(step: BaseEstimator) -> bool:
    """Whether `step` is a combiner that does not override `fit`."""
    return isinstance(step, BaseCombiner) and type(step).fit is BaseCombiner.fit


def _merges_forecasts(step: BaseEstimator) -> bool:
    """Whether `step` is a `RegressionCombiner` that does not override `fit`."""
    return isinstance(step, RegressionCombiner) and type(step).fit is RegressionCombiner.fit


def _is_frozen_combiner(step: BaseEstimator) -> bool:
    """Whether `step` is such a combiner inside a `FrozenEstimator`."""
    return isinstance(step, FrozenEstimator) and _is_standard_combiner(step.estimator)


def final_step_name(ensemble: BaseEstimator) -> str:
    """The parameter that gives the final step, or "" if the ensemble has none."""
    if hasattr(ensemble, "final_estimator"):
        return "final_estimator"
    return "combiner" if hasattr(ensemble, "combiner") else ""


def prepare_final_step(ensemble: BaseEstimator, data: Data) -> bool:
    """Check and store a clone of the final step, and return whether `fit_final_step` must follow.

    A combiner that learns nothing from `y` is fitted at once.
    """
    if not (name := final_step_name(ensemble)):
        return False
    step = getattr(ensemble, name)
    return _set_step(ensemble, _default_step(name, data) if step is None else step, data)


def fit_final_step(ensemble: BaseEstimator, data: Data, table: np.ndarray) -> None:
    """Fit the final step on the members' out-of-fold predictions."""
    step = getattr(ensemble, f"{final_step_name(ensemble)}_")
    if _is_standard_combiner(step) or _merges_forecasts(step):
        _fit_combiner(ensemble, step, data, table)
        return
    seed = derive(ensemble._seed)
    unseeded = [k for k, v in step.get_params().items() if k.endswith("random_state") and v is None]
    step.set_params(**dict.fromkeys(unseeded, seed))
    data = replace(data, inputs=Inputs(table, type(step).__name__))
    Trainer(data).train([Job("The last step", step, seed)])


def use_untrained_final_step(ensemble: BaseEstimator, data: Data) -> str:
    """After Ctrl-C, store a final step that needs no training. Returns a note for the warning."""
    name = final_step_name(ensemble)
    with contextlib.suppress(ValueError):  # its weights or costs may be for the missing members
        if not prepare_final_step(ensemble, data):
            return ""
        if _is_standard_combiner(step := getattr(ensemble, name)) or _merges_forecasts(step):
            untuned = dict.fromkeys({"tune", "learn_cost"} & step.get_params().keys(), False)
            _set_step(ensemble, clone(step).set_params(**untuned), data)
            return f" Its {name} has learned nothing from y."
    _set_step(ensemble, ArithmeticCombiner() if is_classifier(ensemble) else None, data)
    return f" The members' mean stands in for its {name}."


def _default_step(name: str, data: Data) -> BaseEstimator | None:
    if name == "combiner":
        return ArithmeticCombiner() if data.task == "multiclass" else None
    if data.task == "regression":
        return LinearRegression(positive=True)  # scale-free, and stable for correlated members
    logistic = LogisticRegression(max_iter=1000)
    if data.task == "multiclass":
        return logistic
    # The first copes with a label that never occurs, and the second takes weights.
    return (OneVsRestClassifier if data.weights is None else MultiOutputClassifier)(logistic)


def _set_step(ensemble: BaseEstimator, step: BaseEstimator | None, data: Data) -> bool:
    name, classify = final_step_name(ensemble), is_classifier(ensemble)
    ensemble._unmet = None  # the error that `predict` raises if the combiner lacks a cost
    ensemble._threshold = 0.5  # for multi-label predictions
    if step is None:
        setattr(ensemble, f"{name}_", None)
        return False
    if isinstance(step, type) or not hasattr(step, "fit") or is_classifier(step) != classify:
        kind = "a combiner or a classifier" if classify else "RegressionCombiner or a regressor"
        raise TypeError(f"{name}={step!r:.80} is not valid. Give an instance of {kind}.")
    setattr(ensemble, f"{name}_", step := clone(step))
    if _is_standard_combiner(step) or _merges_forecasts(step):
        leave_out_dropped(step, listed_members(ensemble.estimator))
    if _is_frozen_combiner(step):
        labels = dict(zip(ensemble._names, map(list, ensemble._labels), strict=True))
        ensemble._step_columns = columns_among(step.estimator, labels)
        ensemble._threshold = step.estimator._threshold
        if len(step.classes_) != len(ensemble.classes_):
            raise ValueError(
                f"The frozen {name} predicts {preview(step.classes_)}, but y holds "
                f"{preview(ensemble.classes_)}. Give one that was fitted for those."
            )
        return False
    if _merges_forecasts(step):
        _fit_combiner(ensemble, step, data, None)
        return step.tune
    if not _is_standard_combiner(step):
        if why_foreign(step):
            check_foreign(name, step, data)
            _check_sklearn_params(step)
        return True
    if step.multilabel and data.task != "multilabel":
        raise ValueError(
            f"{name} has multilabel=True, but y has one label per row. Leave multilabel out."
        )
    try:
        _fit_combiner(ensemble, step, data, None)
    except MissingCostError as error:  # a later step of a pipeline may hold the cost
        if step._learns:
            raise
        ensemble._unmet = f"{error} Pass that combiner as {name}=."
    return step._learns


def leave_out_dropped(step: BaseEstimator, listed: dict[str, BaseEstimator]) -> None:
    """Remove the entries of members that are "drop" from a combiner's settings per member."""
    dropped = [isinstance(member, str) for member in listed.values()]
    for name in ("weights", "cost", "kernel", "member_sizes") if any(dropped) else ():
        given: Any = getattr(step, name, None)
        if isinstance(given, Mapping | pd.Series) and set(given.keys()) & set(listed):
            kept = {k: v for k, v in given.items() if not isinstance(listed.get(k), str)}
            setattr(step, name, kept)
            continue
        is_list = is_list_of_matrices(given) if name in ("cost", "kernel") else np.iterable(given)
        if is_list and len(each := list(given)) == len(listed):
            setattr(step, name, [x for x, out in zip(each, dropped, strict=True) if not out])


def _fit_combiner(
    ensemble: BaseEstimator, step: BaseEstimator, data: Data, table: np.ndarray | None
) -> None:
    if isinstance(step, RegressionCombiner):
        step._check_params()
        if step.levels is not None:
            raise ValueError(f"The combiner has levels={step.levels!r}, for a table. Leave it out.")
        columns = np.arange(len(ensemble._names) * data.n_outputs).reshape(-1, data.n_outputs)
        step._fit_layout(ForecastLayout(list(ensemble._names), list(columns), None), data, table)
        return
    y = data.y if data.task == "multilabel" else ensemble.classes_[data.y]
    targets = Targets(y, np.ones(len(y)) if data.weights is None else data.weights)
    labels = dict(zip(ensemble._names, ensemble._labels, strict=True))
    fit_members(step, labels, ensemble.classes_, targets, table)
    ensemble._threshold = step._threshold


def _check_sklearn_params(step: BaseEstimator) -> None:
    """Report an invalid parameter of a scikit-learn estimator before the members are trained.

    scikit-learn has no public method for this. Should the private one go, `fit` reports it later.
    """
    cls, needed = type(step), ("_parameter_constraints", "_validate_params")
    if cls.__module__.startswith("sklearn.") and all(hasattr(cls, name) for name in needed):
        step._validate_params()
