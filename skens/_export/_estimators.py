"""Convert a fitted estimator to a sequence of torch modules, by its type.

Ensembles and combiners convert themselves, in a method `_torch_steps`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
from skens._export._nets import SkorchNet, check_net, encodings, nets_module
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
from skens._training._foreign import is_plain_net

Steps = list[nn.Module]


def predict_steps(estimator: BaseEstimator, *, as_member: bool = False) -> Steps:
    """Modules that compute a classifier's `predict_proba`, or a regressor's `predict`."""
    estimator = _unwrapped(estimator)
    classify = is_classifier(estimator)
    methods = ["predict_proba"] if classify else ["predict", "_decide"]
    if isinstance(estimator, Pipeline):
        return _pipeline(estimator, methods, as_member=as_member)
    if hasattr(estimator, "_torch_steps"):
        return estimator._torch_steps("predict")
    if is_plain_net(estimator):
        check_net(estimator, methods)
        return [SkorchNet(estimator, as_member=as_member and classify)]
    if isinstance(estimator, NeuralNet):
        check_is_fitted(estimator, "head_")
        check_net(estimator, [*methods, "_predict"])
        flat = not classify and estimator._flat_target
        return [nets_module([estimator], scores=False), *[Formula(first_column)] * flat]
    if type(estimator) is TransformedTargetRegressor:
        return [*predict_steps(estimator.regressor_), inverse_module(estimator.transformer_)]
    if type(estimator) is CalibratedClassifierCV:
        folds = [
            nn.Sequential(*predict_steps(fold.estimator), calibrator_module(estimator, fold))
            for fold in estimator.calibrated_classifiers_
        ]
        return [side_by_side(estimator, folds), Formula(mean_of_blocks, len(folds))]
    if (module := linear_module(estimator)) is None:
        raise refusal(
            estimator,
            "it is no net, ensemble, combiner or linear model, nor a pipeline that ends in one",
            "Use one of those, or export the rest apart from it: a combiner's module takes any "
            "model's probabilities",
        )
    return [module]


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
def error_context(place: str) -> Iterator[None]:
    """Prefix a TypeError with the place in the estimator that can't be exported."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"In {place}: {error}") from error.__cause__


def _pipeline(pipeline: Pipeline, methods: list[str], *, as_member: bool | None) -> Steps:
    """All steps transform, but the last one predicts unless `as_member` is None."""
    if type(pipeline) is not Pipeline:
        check_not_overridden(pipeline, methods)
    named = [pair for pair in pipeline.steps if pair[1] not in (None, "passthrough")]
    steps: Steps = []
    for name, step in named:
        with error_context(f"step {name!r}"):
            last = as_member is not None and name == named[-1][0]
            modules = (
                predict_steps(step, as_member=bool(as_member)) if last else _transform_steps(step)
            )
            if steps and encodings(nn.Sequential(*modules)) != {None}:
                raise refusal(
                    step,
                    "it encodes categories, dates or text, which the steps before it can't pass on "
                    "in a tensor",
                    "Export it without them, and give it its encoder_'s matrix",
                )
            steps += modules
    return steps


def side_by_side(estimator: BaseEstimator, parts: Sequence[nn.Module]) -> nn.Module:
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
        return _pipeline(step, ["transform"], as_member=None)
    if hasattr(step, "_torch_steps"):
        return _unwrapped(step)._torch_steps("transform")
    if type(step) is ColumnTransformer:
        return [SideBySide(_branches(_unwrapped(step)))]
    return [transformer_module(_unwrapped(step))]


def _branches(step: ColumnTransformer) -> Iterator[nn.Module]:
    for name, part, columns in step.transformers_:
        if (span := step.output_indices_[name]).stop > span.start:
            steps: Steps = [columns_module(step.n_features_in_, positions(step, columns))]
            with error_context(f"transformer {name!r}"):
                steps += _transform_steps(part)
                if encodings(nn.Sequential(*steps)) != {None}:
                    why = "it encodes categories, dates or text inside a ColumnTransformer"
                    raise refusal(part, why, "Export it alone, and give it its encoder_'s matrix")
            if (weight := (step.transformer_weights or {}).get(name)) is not None:
                steps.append(Formula(torch.mul, other=[float(weight)]))
            yield nn.Sequential(*steps)
