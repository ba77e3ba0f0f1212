"""Convert a fitted estimator to a sequence of torch modules, by its type."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from torch import nn

from skens._export._calibration import calibrator_module
from skens._export._nets import SkorchNet, check_net, encodings, group_key, nets_module
from skens._export._parts import (
    Formula,
    SideBySide,
    check_not_overridden,
    first_column,
    mean_of_blocks,
    refusal,
)
from skens._export._sklearn import linear_module
from skens._export._transformers import (
    columns_module,
    inverse_module,
    positions,
    transformer_module,
)
from skens._training._foreign import is_plain_net, unfrozen

Steps = list[nn.Module]


@runtime_checkable
class _Exportable(Protocol):
    """An ensemble or a combiner, which converts its own "transform" or "predict"."""

    def _torch_steps(self, method: str) -> Steps: ...


def predict_steps(estimator: BaseEstimator, *, as_member: bool = False) -> Steps:
    """Modules that compute a classifier's `predict_proba`, or a regressor's `predict`."""
    estimator = _unwrapped(estimator)
    classify = is_classifier(estimator)
    method = "predict_proba" if classify else "predict"
    if isinstance(estimator, Pipeline):
        return _pipeline_steps(estimator, method, as_member=as_member)
    if isinstance(estimator, _Exportable):
        return estimator._torch_steps("predict")
    if is_plain_net(estimator):
        check_net(estimator, [method])
        return [SkorchNet(estimator, as_member=as_member and classify)]
    if isinstance(estimator, NeuralNet):
        check_is_fitted(estimator, "head_")
        check_net(estimator, [method])
        flat = not classify and estimator._flat_target
        return [nets_module([estimator], scores=False), *[Formula(first_column)] * flat]
    if type(estimator) is TransformedTargetRegressor:
        return [*predict_steps(estimator.regressor_), inverse_module(estimator.transformer_)]
    if type(estimator) is CalibratedClassifierCV:
        folds = [
            nn.Sequential(*predict_steps(fold.estimator), calibrator_module(estimator, fold))
            for fold in estimator.calibrated_classifiers_
        ]
        return [_side_by_side(estimator, folds), Formula(mean_of_blocks, len(folds))]
    if (module := linear_module(estimator)) is None:
        raise refusal(
            estimator,
            "it is no net, ensemble, combiner or linear model, nor a pipeline that ends in one",
            "Use one of those, or export the rest apart from it: a combiner's module takes any "
            "model's probabilities",
        )
    return [module]


def members_module(
    ensemble: BaseEstimator, named: Sequence[tuple[str, BaseEstimator]], *, multiclass: bool
) -> nn.Module:
    """The predictions of an ensemble's estimators side by side. Their names are for errors."""
    method = "predict_proba" if is_classifier(ensemble) else "predict"
    parts: Steps = []
    for key, group in itertools.groupby(named, lambda pair: group_key(unfrozen(pair[1]))):
        nets = []
        for name, estimator in group:
            with _error_context(name):
                if key is not None:
                    nets.append(unfrozen(estimator))
                    check_net(nets[-1], [method, "forward", "forward_iter"])
                    continue
                parts.append(part := nn.Sequential(*predict_steps(estimator, as_member=True)))
            if multiclass and not isinstance(estimator, FrozenEstimator | NeuralNet):
                known, classes = estimator.classes_, ensemble.classes_
                if len(known) < len(classes):  # those that its training rows lacked get zero
                    part.append(Formula(torch.mm, mat2=known[:, None] == classes))
        if nets:
            parts.append(nets_module(nets, scores=False))
    return _side_by_side(ensemble, parts)


def _unwrapped(estimator: BaseEstimator) -> BaseEstimator:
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
def _error_context(place: str) -> Iterator[None]:
    """Prefix a TypeError with the place in the estimator that can't be exported."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"In {place}: {error}") from error.__cause__


def _pipeline_steps(pipeline: Pipeline, method: str, *, as_member: bool = False) -> Steps:
    """All steps transform, except that the last one runs `method`."""
    check_not_overridden(pipeline, [method])
    named = [pair for pair in pipeline.steps if pair[1] not in (None, "passthrough")]
    steps: Steps = []
    for name, step in named:
        with _error_context(f"step {name!r}"):
            if method != "transform" and name == named[-1][0]:
                modules = predict_steps(step, as_member=as_member)
            else:
                modules = _transform_steps(step)
            if steps and encodings(nn.Sequential(*modules)) != {None}:
                raise refusal(
                    step,
                    "it encodes categories, dates or text, which the steps before it can't pass on "
                    "in a tensor",
                    "Export it without them, and give it its encoder_'s matrix",
                )
            steps += modules
    return steps


def _side_by_side(estimator: BaseEstimator, parts: Sequence[nn.Module]) -> nn.Module:
    """The parts side by side, which must all take the same matrix for a table."""
    if len(set().union(*map(encodings, parts))) > 1:
        raise refusal(
            estimator,
            "its parts encode the table's categories, dates or text in different ways",
            "Export them one by one, or encode those columns before it",
        )
    return SideBySide(parts)


def _transform_steps(step: BaseEstimator) -> Steps:
    if type(step) is FrozenEstimator:
        return _transform_steps(step.estimator)
    if isinstance(step, Pipeline):
        return _pipeline_steps(step, "transform")
    if isinstance(step, _Exportable):
        return _unwrapped(step)._torch_steps("transform")
    if type(step) is ColumnTransformer:
        return [SideBySide(_branches(_unwrapped(step)))]
    return [transformer_module(_unwrapped(step))]


def _branches(step: ColumnTransformer) -> Iterator[nn.Module]:
    for name, part, columns in step.transformers_:
        if (span := step.output_indices_[name]).stop > span.start:
            steps: Steps = [columns_module(step.n_features_in_, positions(step, columns))]
            with _error_context(f"transformer {name!r}"):
                steps += _transform_steps(part)
                if encodings(nn.Sequential(*steps)) != {None}:
                    why = "it encodes categories, dates or text inside a ColumnTransformer"
                    raise refusal(part, why, "Export it alone, and give it its encoder_'s matrix")
            if (weight := (step.transformer_weights or {}).get(name)) is not None:
                steps.append(Formula(torch.mul, other=[float(weight)]))
            yield nn.Sequential(*steps)
