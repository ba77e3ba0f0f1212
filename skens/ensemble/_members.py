"""`Members`: a view of an ensemble's fitted members, and their predictions."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet

from skens._data._inputs import Inputs
from skens._training._foreign import (
    is_plain_net,
    labels_of_columns,
    last_plain_net,
    predict_foreign,
    unfrozen,
)
from skens._training._jobs import Result
from skens._training._skorch import overridden
from skens._utils._checks import preview
from skens._utils._warnings import warn
from skens.combine import _labels
from skens.ensemble._devices import available_device
from skens.ensemble._folds import Fold
from skens.ensemble._stacked import Form, stacked_outputs
from skens.ensemble._templates import Template
from skens.nets._predict import Overrides, batch_size, check_predict_dtype, predict

#: Indices into the rows of `X`, or None for all rows.
Rows: TypeAlias = np.ndarray | None

#: A matrix for each member. It is one array if they all come from one stack.
Outputs: TypeAlias = list[np.ndarray] | np.ndarray

#: Trained estimators by fold (None if trained on all rows), and then by the index of the member.
ByFold: TypeAlias = dict[int | None, dict[int, Result]]

_PREDICTIONS = Form()


class Members:
    """The fitted members of an ensemble.

    This is a view of the ensemble's attributes, and is never stored. With ``refit=False``, a member
    consists of one estimator for each fold, and predicts their mean.

    Attributes
    ----------
    estimators : list of estimators
        `estimators_`, ordered by member and then by fold.
    names : list of str
        The name of each member.
    labels : list of ndarray
        The labels of each member's output columns.
    positions : list of list of int
        For each member, the indices of its estimators in `estimators`.
    samples : list of ndarray or None
        For each estimator, the training rows that its plan drew.
    folds : list of (train, test), or None
        The folds whose estimators were kept, with ``refit=False``.
    """

    def __init__(self, ensemble: BaseEstimator) -> None:
        state = vars(ensemble)
        if "estimators_" not in state:  # check_is_fitted builds all the tags, which is slow
            check_is_fitted(ensemble, "estimators_")
        self.ensemble, self.task, self.n_outputs = ensemble, ensemble._task, ensemble._n_outputs
        self.estimators: list[BaseEstimator] = ensemble.estimators_
        self.names: list[str] = ensemble._names
        # Stored fusion and boosting ensembles may lack the other attributes.
        count = len(self.estimators)
        self.labels: list[np.ndarray] = state.get("_labels") or [_output_labels(ensemble)] * count
        self.positions: list[list[int]] = state.get("_nets_of") or [[i] for i in range(count)]
        self.samples: list[Rows] = state.get("_samples") or [None] * count
        self.folds: list[Fold] | None = state.get("_kept_folds")
        self.overrides = overrides_of(ensemble)

    @staticmethod
    def declare(ensemble: BaseEstimator, templates: Sequence[Template]) -> None:
        """Store the members' names and labels, which are known before training."""
        ensemble._names = [template.name for template in templates]
        ensemble._labels = [_output_labels(ensemble, template.estimator) for template in templates]

    @staticmethod
    def store(ensemble: BaseEstimator, fitted: ByFold) -> None:
        """Store the trained estimators. A frozen member is stored once for all folds."""
        folds = list(fitted.values())
        estimators: list[BaseEstimator] = []
        samples, positions = [], []
        for index, first in sorted(folds[0].items()):
            frozen = isinstance(first.estimator, FrozenEstimator)
            results = [first] if frozen else [fold[index] for fold in folds]
            positions.append(list(range(len(estimators), len(estimators) + len(results))))
            estimators += [result.estimator for result in results]
            samples += [result.samples for result in results]
        ensemble.estimators_, ensemble._samples, ensemble._nets_of = estimators, samples, positions
        # Boosting may stop before it has trained all the declared members.
        ensemble._names = ensemble._names[: len(positions)]
        ensemble._labels = Members(ensemble).labels[: len(positions)]

    @property
    def combiner(self) -> BaseEstimator | None:
        """The ensemble's fitted combiner, if it has one, without any `FrozenEstimator`."""
        return unfrozen(getattr(self.ensemble, "combiner_", None))

    def by_fold(self) -> ByFold:
        """The estimators in the form that `store` takes."""
        results = [Result(*pair) for pair in zip(self.estimators, self.samples, strict=True)]
        members = [[results[position] for position in member] for member in self.positions]
        folds: Sequence[int | None] = range(len(self.folds)) if self.folds else [None]
        return {
            fold: {index: member[(fold or 0) % len(member)] for index, member in enumerate(members)}
            for fold in folds
        }

    def by_name(self) -> Bunch:
        """Each member's estimator, or with ``refit=False`` the list of its folds' estimators."""
        members = self.estimators
        if self.folds:
            members = [[members[position] for position in member] for member in self.positions]
        return Bunch(**dict(zip(self.names, members, strict=True)))

    def estimator_weights(self, weights: np.ndarray) -> np.ndarray:
        """The members' `weights` shared among their estimators. They sum to 1."""
        counts = list(map(len, self.positions))
        return np.repeat(weights / weights.sum() / counts, counts)

    def columns(self) -> list[tuple[str, object]]:
        """The (member name, label) of each column of `transform`."""
        members = zip(self.names, self.labels, strict=True)
        return [(name, label) for name, labels in members for label in labels]

    def common_batch_size(self, inputs: Inputs) -> int:
        """The smallest number of rows that is a whole number of batches for each of the nets."""
        models = (unfrozen(self.estimators[member[0]]) for member in self.positions)
        nets = [model for model in models if hasattr(model, "head_")]
        return math.lcm(*(batch_size(net, inputs) or 1 for net in nets))

    def outputs(
        self,
        inputs: Inputs,
        rows: Rows,
        alone: Callable[[BaseEstimator, Inputs, Rows], np.ndarray],
        form: Form = _PREDICTIONS,
    ) -> Outputs:
        """Each estimator's output from `stacked_outputs` in this `form`, or else `alone`."""
        estimators, ensemble = self.estimators, self.ensemble
        if ensemble.vectorize is False:
            return [alone(each, inputs, rows) for each in estimators]
        stacked = stacked_outputs(ensemble, estimators, inputs, rows, self.overrides, form)
        if isinstance(stacked, np.ndarray):
            return stacked
        pairs = zip(estimators, stacked, strict=True)
        return [alone(each, inputs, rows) if output is None else output for each, output in pairs]

    def predict(self, inputs: Inputs, rows: Rows, *, votes: bool = False) -> Outputs:
        """Each member's probabilities or predictions, averaged over its folds.

        With `votes`, a member that is no net gives its own `predict`, which may have a threshold.
        """
        outputs = self.outputs(inputs, rows, self._vote if votes else self.predict_one)
        if self.folds:
            outputs = [np.mean([outputs[i] for i in member], axis=0) for member in self.positions]
        self.warn_of_nan(outputs)
        return outputs

    def warn_of_nan(self, outputs: Outputs) -> None:
        """Name the members whose `outputs` have NaN, which the ensemble reads as abstaining."""
        if math.isnan(
            outputs.sum() if isinstance(outputs, np.ndarray) else sum(map(np.sum, outputs))
        ):
            names = [n for n, each in zip(self.names, outputs, strict=True) if np.isnan(each).any()]
            warn(
                f"The members {preview(names)} give NaN for some rows, where the ensemble leaves "
                "them out. Unless they mean to abstain, fit them again, or check those rows of X."
            )

    def only(self, indices: Sequence[int]) -> Members:
        """A view of some of the members."""
        view, kept = copy.copy(self), [self.positions[index] for index in indices]
        places = itertools.count()
        view.estimators = [self.estimators[position] for member in kept for position in member]
        view.positions = [[next(places) for _ in member] for member in kept]
        view.names, view.labels = ([each[i] for i in indices] for each in (self.names, self.labels))  # type: ignore[assignment]
        return view

    def _vote(self, estimator: BaseEstimator, inputs: Inputs, rows: Rows) -> np.ndarray:
        proba, model = self.predict_one(estimator, inputs, rows), unfrozen(estimator)
        if isinstance(model, NeuralNet) or last_plain_net(model) or np.isnan(proba).any():
            return proba
        decided = np.asarray(model.predict(inputs.subset(rows)))
        if self.task == "multilabel":
            return decided.astype(proba.dtype)
        votes = (decided.reshape(-1, 1) == model.classes_).astype(proba.dtype)
        if votes.shape == proba.shape:
            return votes
        return expand_to_classes(votes, labels_of_columns(model), self.ensemble.classes_)

    def predict_one(self, estimator: BaseEstimator, inputs: Inputs, rows: Rows) -> np.ndarray:
        """One estimator's probabilities or predictions, of shape (n_rows, n_labels)."""
        return predict_estimator(self.ensemble, estimator, inputs, rows)

    def predict_out_of_fold(self, inputs: Inputs, fitted: ByFold, folds: list[Fold]) -> np.ndarray:
        """The members' predictions side by side, each row from the fold that held it out."""
        table = np.empty((len(inputs), sum(map(len, self.labels))))
        for fold, (_, rows) in enumerate(folds):
            if len(rows):
                estimators = [result.estimator for _, result in sorted(fitted[fold].items())]
                table[rows] = np.hstack([self.predict_one(e, inputs, rows) for e in estimators])
        return table

    def mean_on_rows(
        self, inputs: Inputs, pairs: Iterable[tuple[BaseEstimator, np.ndarray]]
    ) -> np.ndarray:
        """The mean prediction for each row, where each estimator predicts only its paired rows.

        Rows that no estimator predicts are NaN.
        """
        total, counts = np.zeros((len(inputs), self.n_outputs)), np.zeros((len(inputs), 1))
        for estimator, rows in pairs:
            if len(rows):
                total[rows] += self.predict_one(estimator, inputs, rows)
                counts[rows] += 1
        return total / np.where(counts > 0, counts, np.nan)

    def align(self, index: int, proba: np.ndarray, advice: str) -> np.ndarray:
        """Member `index`'s probabilities as columns of `classes_`. `advice` ends the error."""
        if self.task != "multiclass":
            return proba
        labels, classes = self.labels[index], self.ensemble.classes_
        if np.array_equal(labels, classes):
            return proba
        if unknown := _labels.missing(list(labels), list(classes)):
            raise ValueError(
                f"Member {self.names[index]!r} predicts {preview(unknown)}, which are not among "
                f"classes_, so {advice}."
            )
        return expand_to_classes(proba, labels, classes)


def predict_estimator(
    ensemble: BaseEstimator, estimator: BaseEstimator, inputs: Inputs, rows: Rows
) -> np.ndarray:
    """The predictions of an estimator that an ensemble has trained, whether or not it keeps it."""
    task, overrides = ensemble._task, overrides_of(ensemble)
    frozen, classify = isinstance(estimator, FrozenEstimator), task != "regression"
    model = estimator.estimator if frozen else estimator
    if hasattr(net := last_plain_net(model), "head_"):
        inputs = Inputs(model[:-1].transform(inputs.subset(rows)), inputs.whom)
        model, rows = net, None
    methods = ("predict_proba" if classify else "predict", "forward", "forward_iter")
    if ensemble._sums_scores or (
        isinstance(model, NeuralNet)
        and hasattr(model, "head_")
        and (not frozen or is_plain_net(model))  # a frozen skens net validates its features
        and not overridden(model, methods)
    ):
        return predict(model, inputs, rows, overrides)
    values = predict_foreign(model, inputs, rows, classify=classify)
    if classify and overrides.dtype:
        values = values.astype(overrides.dtype, copy=False)
    labels = _output_labels(ensemble, estimator)
    if task == "multiclass" and not frozen and values.shape[1] < len(labels):
        return expand_to_classes(values, labels_of_columns(model), labels)  # its rows lacked some
    if values.shape[1] != len(labels):
        raise ValueError(
            f"A {type(model).__name__} gives {values.shape[1]} outputs a row, but "
            f"{len(labels)} are needed. Give members that predict the same targets as y holds."
        )
    return values


def overrides_of(ensemble: BaseEstimator) -> Overrides:
    """The settings with which an ensemble's nets predict, where they are not the nets' own."""
    check_predict_dtype(dtype := ensemble.predict_dtype)
    return Overrides(available_device(ensemble.device), None if dtype == "auto" else dtype)


def expand_to_classes(proba: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Probabilities of some `labels` as columns of all `classes`, with zero for the others."""
    expanded = np.zeros((len(proba), len(classes)), proba.dtype)
    expanded[:, _labels.positions(list(labels), list(classes))] = proba
    return expanded


def _output_labels(ensemble: BaseEstimator, estimator: BaseEstimator | None = None) -> np.ndarray:
    """The labels of an estimator's columns: the ensemble's, unless it is a frozen classifier."""
    if ensemble._task == "multiclass" and isinstance(estimator, FrozenEstimator):
        return np.asarray(estimator.classes_)
    return getattr(ensemble, "classes_", np.arange(ensemble._n_outputs))
