"""Find the ensemble and the combiner in a pipeline or search, and get the members' table."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils.validation import check_is_fitted

from skens._utils._typing import InputLike, MatrixLike
from skens.combine import RegressionCombiner
from skens.combine._base import BaseCombiner
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._boosting import Boosting
from skens.ensemble._members import Members


class Prediction(NamedTuple):
    """One model's prediction for all rows."""

    values: np.ndarray  # (rows, outputs): probabilities or numbers; NaN where it has none
    decided: np.ndarray | None = None  # what `predict` gives, if that may not follow from them
    classes: np.ndarray | None = None  # of the columns, if they may not be the report's
    quantiles: np.ndarray | None = None  # a regressor's, as (rows, outputs, `Samples.levels`)

    def take(self, rows: np.ndarray) -> Prediction:
        """The given rows."""
        decided = None if self.decided is None else self.decided[rows]
        quantiles = None if self.quantiles is None else self.quantiles[rows]
        return Prediction(self.values[rows], decided, self.classes, quantiles)

    def decisions(self, *, multilabel: bool) -> np.ndarray:
        """The predicted labels: an indicator matrix, or else positions among the classes."""
        if self.decided is not None:
            return self.decided
        return self.values > 0.5 if multilabel else self.values.argmax(axis=1)


class Source(NamedTuple):
    """A fitted estimator, split into the steps before and after its members' table."""

    before: list[BaseEstimator]  # the steps that lead to the ensemble, or else to the table
    ensemble: BaseEstimator  # None if the table is made in some other way
    after: list[BaseEstimator]  # the steps from the table on; none if the ensemble predicts
    wrapper: BaseEstimator | None = None  # the estimator, if it changes what those steps predict
    targets: tuple[BaseEstimator, ...] = ()  # the transformers that y went through, innermost first

    @property
    def staged(self) -> bool:
        """Whether the members are the terms of a sum, and predict nothing alone."""
        return isinstance(self.ensemble, Boosting)

    @property
    def classifies(self) -> bool:
        """Whether the members predict labels."""
        return is_classifier(self.after[0] if self.ensemble is None else self.ensemble)

    @property
    def combiner(self) -> BaseCombiner | None:
        """The skens combiner that reads the table, or None."""
        if self.after:
            step = self.after[0]
        elif getattr(self.ensemble, "_unmet", None) is None:
            fitted = vars(self.ensemble)
            step = _steps_of(fitted.get("combiner_", fitted.get("final_estimator_")))[0]
        else:
            return None
        return step if isinstance(step, BaseCombiner) else None

    def inputs(self, X: InputLike) -> InputLike:
        """X after the steps that precede the ensemble."""
        for step in self.before:
            X = X if hasattr(step, "fit_resample") else step.transform(X)  # samplers only train
        return X

    def in_target_units(self, values: np.ndarray) -> np.ndarray:
        """Regressors' predictions, of shape (rows, members, outputs), in the units of y."""
        flat = values.reshape(-1, values.shape[2])
        for step in self.targets:
            flat = np.asarray(step.inverse_transform(flat))
        return flat.reshape(*values.shape[:2], -1)

    def named(self, values: np.ndarray) -> pd.DataFrame:
        """The ensemble's table with (member, label) columns, in the order of its combiner."""
        ensemble, combiner = self.ensemble, self.combiner
        members = zip(ensemble._names, Members(ensemble).labels, strict=True)
        pairs = [(name, label) for name, labels in members for label in labels.tolist()]
        if combiner is not None and not self.after and hasattr(ensemble, "_step_columns"):
            order = ensemble._step_columns  # a frozen combiner has an order of its own
            values, pairs = values[:, order], [pairs[column] for column in order]
        if combiner is not None:  # its costs are aligned by the labels that it was fitted with
            for columns, labels in zip(combiner._columns, combiner.member_labels_, strict=True):
                if hasattr(combiner, "costs_") or labels.tolist() != list(range(len(labels))):
                    for column, label in zip(columns, labels.tolist(), strict=True):
                        pairs[column] = pairs[column][0], label
        return pd.DataFrame(values, columns=pd.MultiIndex.from_tuples(pairs))

    def predict(self, X: InputLike, inputs: InputLike, table: MatrixLike) -> Prediction | None:
        """The estimator's own prediction, if it makes one, from the table where it can."""
        ensemble = self.ensemble
        if self.wrapper is not None:
            return prediction_of(self.wrapper, X)
        if self.after:
            last = self.after[0] if len(self.after) == 1 else make_pipeline(*self.after)
            return prediction_of(last, table) if hasattr(last, "predict") else None
        if getattr(ensemble, "_unmet", None) is not None:
            return None
        if not ensemble._sums_scores:
            values = ensemble._aggregation().combine(np.asarray(table))
        else:
            values = ensemble._in_chunks(ensemble._aggregation().predict, inputs)
        if not is_classifier(ensemble):
            return Prediction(values)
        return Prediction(values, ensemble._decide(values), ensemble.classes_)


def prediction_of(model: BaseEstimator, X: InputLike) -> Prediction:
    """A fitted model's prediction. One without probabilities gives its labels alone."""
    decided = np.asarray(model.predict(X))
    if not is_classifier(model):
        return Prediction(decided.reshape(len(decided), -1))
    if not hasattr(model, "predict_proba"):
        return Prediction(np.empty((len(decided), 0)), decided)
    values = model.predict_proba(X)
    if isinstance(values, list):  # a matrix for each label, with a column for each value it saw
        pairs = zip(values, model.classes_, strict=True)
        return Prediction(np.stack([p @ (seen == 1) for p, seen in pairs], axis=1), decided)
    return Prediction(np.asarray(values), decided, model.classes_)


def take_apart(estimator: BaseEstimator) -> Source:
    """The parts of a fitted ensemble or combiner, or of a pipeline or search that holds one."""
    if not isinstance(estimator, BaseEstimator):
        raise TypeError(
            f"estimator={estimator!r:.60} is not valid. Give a fitted skens ensemble or combiner, "
            "or a pipeline or search that holds one. For a table of stored predictions, give "
            "ArithmeticCombiner().fit(table), and the table as X."
        )
    steps = _steps_of(estimator)
    for kind in (BaseEnsemble, BaseCombiner, RegressionCombiner):
        if found := [at for at, step in enumerate(steps) if isinstance(step, kind)]:
            at = found[0]
            check_is_fitted(steps[at])
            if kind is not BaseEnsemble:
                return Source(steps[:at], None, steps[at:])
            return Source(steps[:at], steps[at], steps[at + 1 :])
    check_is_fitted(estimator)
    if steps and isinstance(steps[-1], CalibratedClassifierCV | TransformedTargetRegressor):
        inner = _take_apart_wrapped(steps[-1])
        return inner._replace(before=[*steps[:-1], *inner.before], wrapper=estimator)
    if getattr(estimator, "refit", True) is False:
        raise ValueError("The search has refit=False, so it keeps no model. Set refit=True.")
    raise TypeError(
        f"estimator is a {type(estimator).__name__} that holds no skens ensemble or combiner as a "
        "step. Give one. For other models, wrap each in a FrozenEstimator and list them in a "
        "VotingClassifier, or lay their probabilities side by side for a combiner."
    )


def _take_apart_wrapped(wrapper: CalibratedClassifierCV | TransformedTargetRegressor) -> Source:
    if isinstance(wrapper, TransformedTargetRegressor):
        inner = take_apart(wrapper.regressor_)
        return inner._replace(targets=(*inner.targets, wrapper.transformer_))
    if (count := len(wrapper.calibrated_classifiers_)) > 1:
        raise ValueError(
            f"The CalibratedClassifierCV holds {count} models, one for each fold, and so no one "
            "set of members. Fit it with ensemble=False, or around a FrozenEstimator."
        )
    return take_apart(wrapper.calibrated_classifiers_[0].estimator)


def _steps_of(estimator: BaseEstimator) -> list[BaseEstimator]:
    """The steps that X goes through, without the pipelines, searches and freezing around them."""
    if isinstance(estimator, FrozenEstimator):
        return _steps_of(estimator.estimator)
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if not isinstance(step, str | None)]
        return [inner for step in steps for inner in _steps_of(step)]
    if hasattr(estimator, "best_estimator_"):
        return _steps_of(estimator.best_estimator_)
    return [estimator]
