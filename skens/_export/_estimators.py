"""From an estimator to the steps of its prediction, by its family."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import nn

from skens._export._calibration import calibrator_module
from skens._export._nets import SkorchNet, check_net, design, encodings, like_nets, scores_of
from skens._export._parts import Formula, SideBySide, check_not_overridden, refusal
from skens._export._sklearn import linear_module
from skens._export._transformers import (
    columns_module,
    inverse_module,
    positions,
    transformer_module,
)
from skens._training._foreign import is_plain_net, unfrozen
from skens._training._head import Head
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._boosting import Boosting, _for_head
from skens.ensemble._combining import Combining, _is_ours
from skens.ensemble._fusion import _Fusion
from skens.ensemble._standalone import Standalone

Steps = list[nn.Module]

_TO_THE_TABLE = ("_in_chunks", "_inputs", "_outputs", "_output", "_member_outputs", "_table")
_AFTER_THE_TABLE = ("_predict", "_combine", "_apply_last_step", "_from_sum")


def predictor(estimator: Any, *, as_member: bool = False) -> Steps:
    """What a classifier's `predict_proba` gives, or a regressor's `predict`."""
    estimator = _unwrapped(estimator)
    classify = is_classifier(estimator)
    methods = ["predict_proba"] if classify else ["predict", "_decide"]
    if isinstance(estimator, Pipeline):
        return _pipeline(estimator, methods, as_member=as_member)
    if hasattr(estimator, "_torch_steps"):
        return estimator._torch_steps("predict")
    if isinstance(estimator, BaseEnsemble):
        check_not_overridden(estimator, [*methods, *_TO_THE_TABLE, *_AFTER_THE_TABLE])
        flat = not classify and estimator._y_form[0] == 1
        return [*_ensemble(estimator), *[Formula(_only_column)] * flat]
    if is_plain_net(estimator):
        check_net(estimator, methods)
        return [SkorchNet(estimator, as_member=as_member and classify)]
    if isinstance(estimator, NeuralNet):
        check_is_fitted(estimator, "head_")
        check_net(estimator, [*methods, "_predict"])
        flat = not classify and estimator._flat_target
        return [like_nets([estimator], scores=False), *[Formula(_only_column)] * flat]
    if type(estimator) is TransformedTargetRegressor:
        return [*predictor(estimator.regressor_), inverse_module(estimator.transformer_)]
    if type(estimator) is CalibratedClassifierCV:
        folds = [
            nn.Sequential(*predictor(own.estimator), calibrator_module(estimator, own))
            for own in estimator.calibrated_classifiers_
        ]
        return [_on_one_input(estimator, folds), Formula(_mean_of_members, len(folds))]
    if (module := linear_module(estimator)) is None:
        raise refusal(
            estimator,
            "it is no net, ensemble, combiner or linear model, nor a pipeline that ends in one",
            "Use one of those, or export the rest apart from it: a combiner's module takes any "
            "model's probabilities",
        )
    return [module]


def _unwrapped(estimator: Any) -> Any:
    if isinstance(estimator, type) or not hasattr(estimator, "fit"):
        raise refusal(estimator, "it is no estimator", "Give a fitted one")
    if not isinstance(estimator, Pipeline):  # whose steps answer for themselves
        check_is_fitted(estimator, "module_" if isinstance(estimator, NeuralNet) else None)
    if type(estimator) is FrozenEstimator:
        return _unwrapped(estimator.estimator)
    if type(estimator) in (GridSearchCV, RandomizedSearchCV):
        if not hasattr(estimator, "best_estimator_"):
            raise refusal(estimator, "it has kept no best estimator", "Fit it with refit=True")
        return _unwrapped(estimator.best_estimator_)
    return estimator


@contextmanager
def _within(place: str) -> Iterator[None]:
    """Say where in the estimator the part lies that is refused."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"In {place}: {error}") from error.__cause__


def _pipeline(pipeline: Pipeline, methods: list[str], *, as_member: bool | None) -> Steps:
    """All steps transform; the last predicts, unless `as_member` is None."""
    if type(pipeline) is not Pipeline:
        check_not_overridden(pipeline, methods)
    named = [pair for pair in pipeline.steps if pair[1] not in (None, "passthrough")]
    steps: Steps = []
    for name, step in named:
        with _within(f"step {name!r}"):
            last = as_member is not None and name == named[-1][0]
            own = predictor(step, as_member=bool(as_member)) if last else _transformer(step)
            if steps and encodings(nn.Sequential(*own)) != {None}:
                raise refusal(
                    step,
                    "it encodes categories, dates or text, which the steps before it can't pass on "
                    "in a tensor",
                    "Export it without them, and give it its encoder_'s matrix",
                )
            steps += own
    return steps


def _on_one_input(estimator: Any, parts: list[Any]) -> nn.Module:
    """The parts side by side, which must all take the same matrix for a table."""
    if len(set().union(*map(encodings, parts))) > 1:
        raise refusal(
            estimator,
            "its parts encode the table's categories, dates or text in different ways",
            "Export them one by one, or encode those columns before it",
        )
    return SideBySide(parts)


def _transformer(step: Any) -> Steps:
    if type(step) is FrozenEstimator:
        return _transformer(step.estimator)
    if isinstance(step, Pipeline):
        return _pipeline(step, ["transform"], as_member=None)
    if hasattr(step, "_torch_steps"):
        return _unwrapped(step)._torch_steps("transform")
    if isinstance(step, BaseEnsemble):
        check_not_overridden(_unwrapped(step), ["transform", *_TO_THE_TABLE])
        return _table(step)
    if type(step) is ColumnTransformer:
        return [SideBySide(_branches(_unwrapped(step)))]
    return [transformer_module(_unwrapped(step))]


def _branches(step: ColumnTransformer) -> Iterator[nn.Module]:
    for name, part, columns in step.transformers_:
        if (span := step.output_indices_[name]).stop > span.start:
            steps: Steps = [columns_module(step.n_features_in_, positions(step, columns))]
            with _within(f"transformer {name!r}"):
                steps += _transformer(part)
                if encodings(nn.Sequential(*steps)) != {None}:
                    why = "it encodes categories, dates or text inside a ColumnTransformer"
                    raise refusal(part, why, "Export it alone, and give it its encoder_'s matrix")
            if (weight := (step.transformer_weights or {}).get(name)) is not None:
                steps.append(Formula(torch.mul, other=[float(weight)]))
            yield nn.Sequential(*steps)


def _ensemble(ensemble: Any) -> Steps:
    if isinstance(ensemble, Standalone):
        return [*_table(ensemble), *_last_step(ensemble)]
    if not isinstance(ensemble, Boosting | _Fusion):
        raise refusal(ensemble, "its strategy is of no known family", "Export its estimators_")
    nets = ensemble.estimators_
    head, init, rate = Head(**nets[0].head_), None, 1 / len(nets)
    if isinstance(ensemble, Boosting):
        init, rate = _for_head(ensemble.init_, head).numpy(), float(ensemble._rate)
    total = Formula(_sum_of_scores, len(nets), head, init=init, rate=[rate])
    return [SideBySide(scores_of(nets)), total]


def _table(ensemble: Any) -> Steps:
    """What the ensemble's `transform` gives."""
    members = ensemble.estimators_
    if isinstance(ensemble, Boosting):
        binary = members[0].head_["task"] == "binary"
        return [SideBySide(scores_of(members)), *[Formula(_lead_of_second_class)] * binary]
    owners = getattr(ensemble, "_nets_of", [[index] for index in range(len(members))])
    names = {i: name for name, own in zip(ensemble._names, owners, strict=True) for i in own}
    method = "predict_proba" if is_classifier(ensemble) else "predict"
    parts: list[nn.Module] = []
    for kind, run in itertools.groupby(range(len(members)), lambda i: _design(members[i])):
        models = {index: members[index] for index in run}
        for index, member in models.items():
            with _within(f"member {names[index]!r}"):
                if kind is None:
                    parts.append(nn.Sequential(*_aligned(member, ensemble)))
                else:
                    check_net(_unwrapped(member), [method, "forward", "forward_iter"])
        if kind is not None:
            parts.append(like_nets(list(map(_unwrapped, models.values())), scores=False))
    if not getattr(ensemble, "_kept_folds", None):
        return [_on_one_input(ensemble, parts)]
    return [
        _on_one_input(ensemble, parts),
        Formula(_mean_of_folds, columns=_columns_by_fold(ensemble)),
    ]


def _design(member: Any) -> Any:
    """What a member shares with those that it is exported with; None if it is no net of ours."""
    net = unfrozen(member)
    return design(net) if isinstance(net, NeuralNet) and hasattr(net, "head_") else None


def _aligned(model: Any, ensemble: Any) -> Steps:
    """A model's predictions, with zero for the classes that its rows lacked."""
    steps = predictor(model, as_member=True)
    if ensemble._task != "multiclass" or isinstance(model, FrozenEstimator | NeuralNet):
        return steps
    if len(model.classes_) == len(ensemble.classes_):
        return steps
    return [*steps, Formula(_spread, places=model.classes_[:, None] == ensemble.classes_)]


def _columns_by_fold(ensemble: Any) -> np.ndarray:
    """For each fold, the columns of its networks. A frozen member stands once for all."""
    n_folds, blocks, start = len(ensemble._kept_folds), [], 0
    for own, labels in zip(ensemble._nets_of, ensemble._labels, strict=True):
        columns = start + np.arange(len(own) * len(labels)).reshape(len(own), -1)
        blocks.append(np.broadcast_to(columns, (n_folds, len(labels))))
        start += columns.size
    return np.hstack(blocks)


def _last_step(ensemble: Any) -> Steps:
    step = ensemble._fitted_step if isinstance(ensemble, Combining) else None
    if step is None:
        return [Formula(_mean_of_members, len(ensemble._names))]
    if ensemble._unmet is not None:
        raise ValueError(ensemble._unmet)
    steps: Steps = []
    if isinstance(step, FrozenEstimator) and _is_ours(step.estimator):
        steps.append(columns_module(None, ensemble._step_columns))
    with _within(ensemble._last_step):
        if _design(step) is None or isinstance(step, FrozenEstimator):
            steps += _aligned(step, ensemble)
        else:
            check_net(step, ["predict_proba" if is_classifier(ensemble) else "predict"])
            steps.append(like_nets([step], scores=False))
    return [*steps, Formula(_as_matrix)]


def _sum_of_scores(table: torch.Tensor, count: int, head: Head, init: Any, rate: Any) -> Any:
    total = rate * table.reshape(table.shape[0], count, -1).sum(1)
    return head.prediction(total if init is None else init + total)


def _lead_of_second_class(logits: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(1)


def _mean_of_members(table: torch.Tensor, count: int) -> torch.Tensor:
    values = table.reshape(table.shape[0], count, -1)
    present = ~values.isnan()
    return torch.where(present, values, 0.0).sum(1) / present.to(values.dtype).sum(1)


def _mean_of_folds(table: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return table.index_select(1, columns.flatten()).reshape(-1, *columns.shape).mean(1)


def _spread(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return torch.mm(values, places)


def _as_matrix(values: torch.Tensor) -> torch.Tensor:
    return values[:, None] if values.ndim == 1 else values


def _only_column(values: torch.Tensor) -> torch.Tensor:
    return values[:, 0]
