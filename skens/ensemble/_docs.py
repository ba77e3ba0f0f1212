"""The parts of their docstrings that ensembles share."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import TypeVar

from sklearn.base import ClassifierMixin

from skens.ensemble._base import BaseEnsemble

Class = TypeVar("Class", bound=type[BaseEnsemble])

_NET = """
estimator : skorch net or torch module (class or instance), optional
    The base estimator of the members. By default an MLP that takes a raw table, is sized from the
    data, and uses early stopping.
"""
_COUNT = """
n_estimators : int, default=10
    The number of members.
"""

_PARTS = {
    "net": _NET + _COUNT.lstrip("\n"),
    "any_estimator": _NET + "    Any scikit-learn estimator is accepted too." + _COUNT,
    "estimators": _NET
    + """\
    Any scikit-learn estimator is accepted too, or a list of ``(name, estimator)``, each used once,
    whose parameters are reachable as ``name__param``. A `FrozenEstimator` is used as it is.
n_estimators : int, default=10
    The number of copies of a single `estimator`.
""",
    "combiner": """
combiner : combiner or classifier, optional
    Combines the members' probabilities; by default, their mean. A classifier is fitted on
    out-of-fold predictions, from 5 folds unless `cv` says otherwise.
""",
    "folds": """
cv : int, splitter or list of (train, test), optional
    Folds that partition the rows. When set, `fit_transform` returns out-of-fold predictions, from
    which a later step of a pipeline can learn.
refit : bool, default=True
    False keeps the folds' networks instead of training on all rows. Each member is then the mean
    of its folds' networks.
""",
    "class_weight": """
class_weight : dict or "balanced", optional
    The weight of each class in the loss.
""",
    "common": """
reinitialize : bool or list of str, optional
    For a module instance, which may be pretrained. True draws new weights for each member, a list
    of name patterns draws those of some layers, and False keeps all. None keeps them too, and
    warns where members would start alike.
vectorize : bool or "auto", default="auto"
    "auto" trains the members in one stacked pass where it can, and else one by one through skorch.
    True raises if it can't; False never tries, in prediction either.
share_batches : bool, default=False
    Whether each batch is loaded and augmented once for all members, which then hold out the same
    rows. A draw of rows, as in bagging, becomes a weight on each row. Members that train together
    always share their batches, and those that train in sequence can't.
warm_start : bool, default=False
    Whether `fit` keeps the fitted members, and adds to them up to `n_estimators`.
device : str, torch.device or list of those, optional
    Where the members train and predict. By default, the net's own device. Networks that train
    independently are spread over a list, in a process for each device; other strategies refuse one.
mixed_precision : bool or "bfloat16", default=False
    Whether the nets' forward passes in training run in bfloat16. Weights, losses and predictions
    keep their precision.
predict_dtype : {"auto", "float32", "float64"}, default="auto"
    The type in which the nets predict; "auto" leaves it to each net. "float32" is faster than the
    float64 in which small dense nets predict on a CPU, and gives probabilities in float32. It can
    be set after `fit`.
n_jobs : int, optional
    The number of workers that share the members, where these train independently. Under
    ``joblib.parallel_config(backend="dask")`` they are the cluster's, and by default all of them.
random_state : int or RandomState, optional
    Seeds every member. By default the net's own `random_state`, if it has one.
checkpoint_dir : str or Path, optional
    A folder in which `fit` keeps its state after each epoch. The same `fit`, called again, resumes
    from there; one with other data or settings is refused.
verbose : int, default=0
    1 shows one bar for the whole fit, and one for a long prediction. 2 prints each net's log in
    place of the fit's bar.
""",
    "attributes": """
estimators_ : list
    The members. Nets are ordinary fitted skorch nets, each with its `history`.
vectorized_ : bool
    Whether all members were trained on the stacked path.
fallback_reason_ : str or None
    Why they were not, and what would let them; or None.
encoder_ : TableEncoder
    The encoder that the members share, if they encode their input.
oof_score_ : float
    If the members use early stopping: the accuracy or R² on the rows that they held out.
n_features_in_ : int
    The length of the second axis of `X`, if it has one.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The names of its columns, if it has any.
""",
    "classes": """
classes_ : ndarray of shape (n_classes,)
    The labels, sorted. For multi-label `y`, the numbers of its columns.
oof_decision_function_ : ndarray of shape (n_samples, n_classes)
    The probabilities behind `oof_score_`, with NaN for rows that no member held out.
""",
    "values": """
oof_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
    The predictions behind `oof_score_`, with NaN for rows that no member held out.
""",
    "combiner_": """
combiner_ : estimator or None
    The fitted combiner. None for multi-label `y`, whose scores are averaged.
""",
}
_EXAMPLE = """
>>> from sklearn.datasets import load_{data}
>>> from skens import {name}
>>> X, y = load_{data}(return_X_y=True)
>>> ensemble = {name}(n_estimators=3, random_state=0)
>>> ensemble.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > {score}
True
"""


def with_sections(parameters: str = "", *attributes: str) -> Callable[[Class], Class]:
    """Add the numpydoc sections to an ensemble's docstring, given its strategy's entries."""

    def decorate(cls: Class) -> Class:
        if not cls.__doc__:  # under python -OO
            return cls
        names = {field.name for field in dataclasses.fields(cls) if field.init}
        classifies = issubclass(cls, ClassifierMixin)
        members = "any_estimator" if cls._takes_any_estimator else "net"
        optional = {"combiner": "combiner", "cv": "folds", "class_weight": "class_weight"}
        data, score = ("wine", 0.9) if classifies else ("diabetes", 0.3)
        sections = {
            "Parameters": [
                _PARTS["estimators" if cls._takes_lists else members],
                parameters,
                *(_PARTS[part] for name, part in optional.items() if name in names),
                _PARTS["common"],
            ],
            "Attributes": [
                _PARTS["attributes"],
                _PARTS["classes" if classifies else "values"],
                _PARTS["combiner_"] * ("combiner" in names),
                *attributes,
            ],
            "Examples": [_EXAMPLE.format(name=cls.__name__, data=data, score=score)],
        }
        lines = [inspect.cleandoc(cls.__doc__)]
        for title, entries in sections.items():
            lines += ["", title, "-" * len(title), *(entry.strip() for entry in entries if entry)]
        cls.__doc__ = "\n".join(lines) + "\n"
        return cls

    return decorate
