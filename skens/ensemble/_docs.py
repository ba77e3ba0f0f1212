"""The parts of their docstrings that ensembles share."""

from __future__ import annotations

import dataclasses
import inspect
import re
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
    "regression_combiner": """
combiner : RegressionCombiner or regressor, optional
    Combines the members' predictions; by default, their mean. One that learns is fitted on
    out-of-fold predictions, from 5 folds unless `cv` says otherwise.
""",
    "folds": """
cv : int, splitter or list of (train, test), optional
    Folds that partition the rows. When set, `fit_transform` returns out-of-fold predictions, from
    which a later step of a pipeline can learn. They also calibrate intervals and sets.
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
    The fitted combiner. By default None for a regressor and for multi-label `y`: the plain mean.
""",
}


def _without(part: str, *names: str) -> str:
    """The entries of a part, except those of `names`."""
    entries = re.split(r"^(?=\w)", _PARTS[part], flags=re.MULTILINE)
    return "".join(entry for entry in entries if entry.partition(" ")[0] not in names)


SEARCH_PARTS = {
    "summary": """
Each setting trains on every fold. Greedy selection with replacement (Caruana et al., 2004) then
weighs the settings by their out-of-fold predictions, as in hyper-deep ensembles (Wenzel et al.,
2020). A member is one setting, and predicts the mean of its folds' models; nothing is refitted.
""",
    "search": """
estimator : skorch net, torch module, scikit-learn estimator or list of (name, estimator), optional
    What the settings are applied to. Without it and `param_distributions`, the search runs a
    built-in portfolio of MLPs and boosted trees, which takes a raw table.
param_distributions : dict or list of dict, optional
    As in `RandomizedSearchCV`: a list or a distribution for each parameter of `estimator`, such as
    `lr` or `module__dropout`. With a list of estimators, a key is ``name__param``. By default a
    single net is tried as it is and at other learning rates, and under AdamW with weight decays
    unless it has one. Other estimators are tried as they are.
n_iter : int or "auto", default="auto"
    The most settings to try. Listed estimators take turns. "auto" is 32, or the size of the
    portfolio. A higher number adds random settings to the portfolio.
cv : int, splitter or list of (train, test), default=5
    The folds. A number makes shuffled, stratified folds, or folds of whole `groups`. A fold's test
    rows are also a net's validation rows, unless you have set its `train_split`.
scoring : str or callable, optional
    A scikit-learn scorer, by which settings are ranked and selected. By default the negative log
    loss, or R². It does not change `score`.
max_members : int, optional
    The most settings to keep.
time_limit : float, optional
    Seconds after which `fit` ends with the best ensemble so far. An estimator that is trained by
    its own `fit` can be stopped only between folds.
include_trees : bool, default=True
    Whether the portfolio has its boosted trees. They need a dense table and at most 32 classes or
    targets, and `to_torch` can't export them.
""",
    "class_weight": _PARTS["class_weight"],
    "common": _without("common", "share_batches", "warm_start"),
    "results": """
cv_results_ : dict of arrays
    An entry for each setting, as in `RandomizedSearchCV`. Its further keys are the `name` as a
    member, the `weight`, the `elapsed_time` of the search, any `error`, and the `status`:
    "complete", "pruned", "diverged", "failed", or "stopped" by the time limit or Ctrl-C.
best_index_, best_params_, best_score_
    The place, the values and the mean score of the best single setting.
validation_score_ : float
    The ensemble's mean score on the folds. Like all scores here it is optimistic, since those rows
    chose the epochs and the members. Only new rows give a test score.
weights_ : ndarray of shape (n_members,)
    The weights of the chosen settings, in the order of `named_estimators_`. They sum to 1.
estimators_ : list
    The fitted models of the chosen settings, member by member, with one for each fold.
n_splits_ : int
    The number of folds.
oof_score_ : float
    The accuracy or R² of the out-of-fold predictions.
"""
    + _without("attributes", "estimators_", "oof_score_").lstrip("\n"),
    "classes": _PARTS["classes"],
    "values": _PARTS["values"],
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
        combiner = "combiner" if classifies else "regression_combiner"
        optional = {"combiner": combiner, "cv": "folds", "class_weight": "class_weight"}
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
