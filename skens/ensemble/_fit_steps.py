"""What every ensemble's `fit` does before and after training."""

from __future__ import annotations

import copy

from sklearn.base import BaseEstimator, is_classifier

from skens._data._data import Data, read_data
from skens._utils._typing import ArrayLike, InputLike
from skens._utils._warnings import warn
from skens.ensemble._context import FitContext
from skens.ensemble._frozen import placeholder_targets
from skens.ensemble._templates import Template, declared_classes

FitArguments = tuple[InputLike, ArrayLike | None, ArrayLike | None, ArrayLike | None]


def warm_start_copy(ensemble: BaseEstimator) -> BaseEstimator | None:
    """A shallow copy that keeps the fitted state through `fit`, if this is a warm start."""
    warm = ensemble.warm_start is True and hasattr(ensemble, "estimators_")
    return copy.copy(ensemble) if warm else None


def read_arguments(
    ensemble: BaseEstimator,
    arguments: FitArguments,
    classes: ArrayLike | None,
    templates: list[Template],
) -> Data:
    """The arguments of `fit` as data, with the members' classes and the class weights."""
    classify, owner = is_classifier(ensemble), type(ensemble).__name__
    X, y, *rest = arguments
    if y is None and (placeholder := placeholder_targets(ensemble, templates, X)):
        y, classes = placeholder
    data = read_data(X, y, *rest, classify=classify, classes=classes, whom=owner)
    if classes is None and data.task == "multiclass":
        data = data.with_classes(declared_classes(templates, data.labels))
    return data.weighted_by_class(getattr(ensemble, "class_weight", None))


def check_same_problem(ensemble: BaseEstimator, data: Data) -> None:
    """Check that further training has the features and the task of the first."""
    data.inputs.check_features(ensemble, reset=False)
    if (data.task, data.n_outputs) != (ensemble._task, ensemble._n_outputs):
        raise ValueError(
            f"y is a {data.task} target with {data.n_outputs} outputs, but the members were "
            f"trained on a {ensemble._task} one with {ensemble._n_outputs}. Fit a new ensemble."
        )


def check_warm_start(ensemble: BaseEstimator, templates: list[Template], data: Data) -> None:
    """Check that a warm start can keep the fitted members."""
    check_same_problem(ensemble, data)
    names = [template.name for template in templates]
    if names[: len(ensemble._names)] != ensemble._names:
        raise ValueError(
            f"With warm_start=True the {len(ensemble._names)} fitted members must stay, but "
            f"n_estimators={ensemble.n_estimators} or the list in estimator leaves some out. Add "
            "members, or set warm_start=False."
        )
    if names == ensemble._names:
        warn(
            f"With warm_start=True and n_estimators still {len(names)}, fit adds no member. "
            "Raise n_estimators, or call partial_fit to train the members further."
        )


def record_fallback(ensemble: BaseEstimator, fit: FitContext) -> None:
    """Set `vectorized_` and `fallback_reason_`."""
    reasons = [result.fallback_reason for _, result in fit.trainer.results]
    if not reasons:
        reasons = ["no member was trained" if fit.earlier is None else fit.earlier.fallback_reason_]
    ensemble.fallback_reason_ = "; ".join(dict.fromkeys(filter(None, reasons))) or None
    ensemble.vectorized_ = ensemble.fallback_reason_ is None
