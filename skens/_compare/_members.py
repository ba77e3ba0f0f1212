"""The members' predictions in one array, whatever they come from and whichever labels they know."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator

from skens._compare._source import Prediction, Source
from skens._data._data import Task
from skens._utils._checks import preview
from skens._utils._typing import Array, InputLike, MatrixLike
from skens._utils._warnings import warn
from skens.combine import ArithmeticCombiner, RegressionCombiner, _labels
from skens.combine._base import BaseCombiner
from skens.combine._forecast_table import name_pairs
from skens.combine._links import MissingCostError
from skens.combine._table import as_table
from skens.combine._targets import in_order_of
from skens.transport._arrays import as_float, normalize_rows, to_numpy

T = TypeVar("T")
#: Values of a combiner's parameters, by name.
Params: TypeAlias = dict[str, Any]

_SAMPLED_LABELS = 64
_MOST_CLASSES = 20  # in y, beyond the table's number of columns


@dataclass
class MemberPredictions:
    """The members' predictions, with the parameters by which a combiner reads their table."""

    names: list[str]
    task: Task
    classes: Array  # None for a regressor
    table: MatrixLike | None = None  # as a combiner takes it; None for boosting
    stacked: np.ndarray | None = None  # `members`, if they need no label matching
    mean: BaseEstimator = None  # a fitted arithmetic mean that reads the table
    settings: Params = field(default_factory=dict)  # with which any combiner reads it
    ensemble: Prediction | None = None  # what the estimator itself predicts
    forecasts: RegressionCombiner | None = None  # which reads the table, if it is of forecasts

    @cached_property
    def values(self) -> np.ndarray:
        """The table as a matrix."""
        return as_float(as_table(self.table, self.mean or self.forecasts).values)

    @cached_property
    def members(self) -> np.ndarray:
        """Of shape (rows, members, outputs), on the target labels; NaN where a member abstains.

        For boosting, a "member" is the sum up to it.
        """
        if self.stacked is not None:
            return self.stacked
        mean, values = self.mean, self.values.astype(np.float64, copy=False)
        members = np.empty((len(values), len(self.names), len(self.classes)))
        kernels = [
            k and (None if _on_targets(mean, at) else k) for at, k in enumerate(mean.kernels_)
        ]
        pooling = mean._pooling()._replace(kernels=kernels)
        for rows, blocks, weights in mean._reader().chunks(values, members[0].size):
            carried = pooling.carry(pooling.prepare(blocks, weights))
            carried = normalize_rows(carried) if pooling.exclusive else carried
            members[rows] = np.where(weights[:, :, None] > 0, carried, np.nan)
        return (members if mean._order is None else members[..., mean._order]).clip(max=1.0)

    @property
    def mean_settings(self) -> Params:
        """`settings` for a mean: without a cost that only says how alike shared labels are."""
        return {name: getattr(self.mean, name) for name in self.settings}

    def aligned(self, prediction: Prediction) -> Prediction:
        """A prediction with a column for each class, and its decisions as their positions."""
        values, decided, classes, _ = prediction
        if self.task == "regression":
            return prediction
        if not values.shape[1]:
            values, classes = np.full((len(values), len(self.classes)), np.nan), None
        if self.task == "multilabel":
            return Prediction(values, decided)
        if classes is not None:
            spread = np.zeros((len(values), len(self.classes)))
            spread[:, self.codes(classes, "The estimator predicts")] = values
            values = spread
        return Prediction(values, None if decided is None else self.codes(decided, "It predicts"))

    def codes(self, labels: np.ndarray, subject: str) -> np.ndarray:
        """The position of each of `labels` among the classes."""
        seen, inverse = np.unique(labels, return_inverse=True)
        if unknown := _labels.missing(seen, self.classes):
            raise ValueError(
                f"{subject} the labels {preview(unknown)}, which are not among the classes "
                f"{preview(self.classes)}. Give rows with the labels that the estimator was fitted "
                f"for.{_labels.near_misses(unknown, self.classes)}"
            )
        return _labels.positions(seen, self.classes)[inverse]


def from_estimator(
    source: Source, X: InputLike, y: MatrixLike | None = None, **params: object
) -> MemberPredictions:
    """The members of a fitted estimator, from one pass over X."""
    ensemble, inputs = source.ensemble, source.inputs(X)
    if source.staged or not source.classifies:
        if params:
            raise ValueError(
                f"{next(iter(params))} says how to read a table of probabilities, which the "
                "members of a regressor or of boosting don't give. Leave it out."
            )
        if ensemble is not None:
            return _from_raw_outputs(source, X, inputs)
        predictions = from_forecasts(source.after[0], inputs)
        predictions.ensemble = source.predict(X, inputs, inputs)
        return predictions
    table = given = inputs if ensemble is None else ensemble.transform(inputs)
    if ensemble is None:
        table = _as_probabilities(source.after[0], table)
    else:
        table = source.named(np.asarray(given))
    settings = {} if source.combiner is None else _settings_of(source.combiner)
    if source.combiner is None and ensemble._task == "multiclass":
        settings["classes"] = ensemble.classes_
    elif source.combiner is None:
        settings["multilabel"] = True
    if {"cost", "kernel"} & set(params):
        settings.update(cost=None, kernel=None)
    if settings.get("multilabel") and y is not None and np.ndim(y) == 2:
        classes = _labels.keys(settings.get("classes", ()))
        if classes == _labels.keys(range(len(classes))):
            settings.pop("classes", None)  # y may name them
    predictions = from_table(table, y, **{**settings, **params})
    predictions.ensemble = source.predict(X, inputs, given)
    return predictions


def _from_raw_outputs(source: Source, X: InputLike, inputs: InputLike) -> MemberPredictions:
    """For regressors and boosting, whose members give no table of probabilities."""
    ensemble = source.ensemble
    predictions = MemberPredictions(
        list(ensemble._names), ensemble._task, getattr(ensemble, "classes_", None)
    )
    if source.staged:
        stages = list(ensemble._staged(inputs))
        predictions.stacked = source.in_target_units(np.stack(stages, axis=1))
        predictions.ensemble = Prediction(predictions.stacked[:, -1])
        if source.after or source.wrapper is not None:
            predictions.ensemble = source.predict(X, inputs, ensemble.transform(inputs))
        return predictions
    given = ensemble.transform(inputs)
    predictions.ensemble = source.predict(X, inputs, given)
    members = np.asarray(given).reshape(len(given), len(predictions.names), -1)
    predictions.stacked = source.in_target_units(members)
    predictions.table = source.named(predictions.stacked.reshape(len(given), -1))
    return predictions


def from_forecasts(combiner: RegressionCombiner, table: MatrixLike) -> MemberPredictions:
    """The members of a table of forecasts, as this fitted combiner reads it."""
    table = to_numpy(as_float(table)) if isinstance(table, torch.Tensor) else table
    means = combiner._layout.members(as_float(combiner._checked(table)), None)
    names = [f"member{i}" if n is None else str(n) for i, n in enumerate(combiner.member_names_)]
    return MemberPredictions(names, "regression", None, table, means, forecasts=combiner)


def holds_forecasts(table: MatrixLike, y: MatrixLike) -> bool:
    """Whether a table is of regressors: it names levels, or y has more values than classes can."""
    if (numbers := np.asarray(y)).dtype.kind not in "fiu":
        return False
    numbers, width = numbers[np.isfinite(numbers)], math.prod(np.shape(table)[1:])
    with suppress(ValueError):  # such as the names of classes
        pairs = name_pairs(list(getattr(table, "columns", ()))) or []
        if any(0 < float(str(level).replace(",", ".")) < 1 for _, level in pairs):
            return True
    return bool((numbers % 1).any()) or len(np.unique(numbers)) > max(width, _MOST_CLASSES)


def _settings_of(combiner: BaseCombiner) -> Params:
    """The parameters with which another combiner reads the table as this fitted one does."""
    learned = getattr(combiner, "costs_", None)
    return {
        "cost": combiner.cost if learned is None else learned,
        "kernel": combiner.kernel if learned is None else None,
        "classes": combiner._targets,
        "member_sizes": combiner.member_sizes_,
        "missing_labels": combiner.missing_labels,
        "multilabel": combiner.multilabel or not combiner._exclusive,
    }


def from_table(
    table: MatrixLike | torch.Tensor, y: MatrixLike | None, **settings: Any
) -> MemberPredictions:
    """The members of a table, read as a combiner with these parameters reads it."""
    table = to_numpy(as_float(table)) if isinstance(table, torch.Tensor) else table
    mean, caught = with_warnings(ArithmeticCombiner(**settings).fit, table, y)
    if "scores" in mean._kinds:
        raise ValueError(
            "The table does not hold probabilities. Give the members' side by side, each block "
            "summing to 1; or, for features, put a fitted ensemble first: compare(ensemble, X, y)."
        )
    for warning in caught:
        warn(warning)
    if mean._decoding is not None:
        unused = {"input_type": "proba", "member_sizes": None, "classes": mean._targets}
        return from_table(_as_probabilities(mean, table), y, **settings | unused)
    settings.pop("input_type", None)
    # Some of the rows might not show the layout, nor hold every label.
    settings = {"cost": None, "kernel": None, **settings, "member_sizes": mean.member_sizes_}
    if mean._exclusive:
        settings["classes"] = mean._targets
    if any(mean.kernels_) and all(_on_targets(mean, at) for at in range(len(mean.kernels_))):
        with suppress(MissingCostError):
            plain: Params = {**settings, "cost": None, "kernel": None}
            mean = ArithmeticCombiner(**plain).fit(table, y)
    names = [
        f"member{at}" if name is None else str(name) for at, name in enumerate(mean.member_names_)
    ]
    task: Task = "multiclass" if mean._exclusive else "multilabel"
    return MemberPredictions(names, task, mean.classes_, table, mean=mean, settings=settings)


def _as_probabilities(combiner: BaseCombiner, table: MatrixLike) -> MatrixLike:
    """A table that suits a fitted combiner, decoded and with all members."""
    found = combiner._checked_table(table)
    if combiner._decoding is None and found.values.shape[1] == math.prod(np.shape(table)[1:]):
        return table
    values = to_numpy(found.values)
    if found.names is not None:
        return pd.DataFrame(values, columns=pd.Index(found.names))
    return values.reshape(len(values), -1, found.depth) if found.depth else values


def from_members(
    members: Mapping[Hashable, MatrixLike], y: MatrixLike | None, **settings: Any
) -> MemberPredictions:
    """The members of a dict. A member with one value for each row is a binary model or a vote."""
    first = next(iter(members.values()), None)
    members = {name: in_order_of(first, each, repr(name)) for name, each in members.items()}
    if members and all(np.ndim(each) == 1 for each in members.values()):
        members = {str(name): pd.DataFrame(each) for name, each in members.items()}
    blocks = {
        n: block if isinstance(block, pd.DataFrame) else to_numpy(block)
        for n, block in members.items()
    }
    shapes = {name: block.shape for name, block in blocks.items()}
    if set(map(len, shapes.values())) != {2} or len(set(map(len, blocks.values()))) > 1:
        raise ValueError(
            f"The members' predictions have the shapes {shapes}. Give each member's "
            "predict_proba, of shape (n_samples, n_labels), for the same rows."
        )
    indexes = [block.index for block in blocks.values() if isinstance(block, pd.DataFrame)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError(
            "The members' DataFrames have different indexes, so their rows may not match. Bring "
            "them into the order of y, as with frame.loc[y.index]."
        )
    if indexes or any(isinstance(settings.get(name), dict) for name in ("cost", "kernel")):
        frames = {
            name: pd.DataFrame(block).reset_index(drop=True) for name, block in blocks.items()
        }
        return from_table(pd.concat(frames, axis=1), y, **settings)
    settings = {"member_sizes": [shape[1] for shape in shapes.values()], **settings}
    predictions = from_table(np.hstack(list(blocks.values())), y, **settings)
    if len(predictions.names) != len(blocks):
        raise ValueError("member_sizes differs from the members in the dict. Leave it out.")
    return replace(predictions, names=list(map(str, blocks)))


def with_warnings(function: Callable[..., T], *args: object) -> tuple[T, list[Warning | str]]:
    """The result of a call, and its warnings, which the caller may then filter and issue."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*args), [warning.message for warning in caught]


def _on_targets(mean: BaseCombiner, at: int) -> bool:
    """Whether a member has the target labels, and its cost ranks each label closest to itself."""
    count, kernel = len(mean.classes_), mean.kernels_[at]
    orders = _labels.keys(mean._targets), _labels.keys(range(count))
    if _labels.keys(mean.member_labels_[at]) not in orders:
        return False
    if mean._exclusive == (mean._kinds[at] == "independent"):  # it scores attributes
        return False
    if kernel is None:
        return True
    rows = np.unique(np.linspace(0, count - 1, _SAMPLED_LABELS).astype(int))
    logs = kernel._log_rows(rows)
    return bool(((logs >= logs[np.arange(len(rows)), rows, None]).sum(axis=1) == 1).all())
