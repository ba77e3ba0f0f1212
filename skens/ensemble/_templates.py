"""Read the `estimator` parameter: what the members are made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet, NeuralNetBinaryClassifier
from torch import nn

from skens._utils._checks import preview
from skens._utils._memory import check_fits
from skens._utils._warnings import warn
from skens.ensemble._reinitialize import warn_if_alike
from skens.nets import NetClassifier, NetRegressor
from skens.nets._settings import check_net

MemberLike: TypeAlias = BaseEstimator | NeuralNet | nn.Module | type[nn.Module] | None
EstimatorLike: TypeAlias = MemberLike | Sequence[tuple[str, MemberLike | str]]

DEFAULT_COUNT = 10
_MIN_NET_BYTES, _MIN_BYTES = 50_000, 2_000  # of a fitted member's Python objects alone


class Template(NamedTuple):
    """What one member is made from. Copies share one `estimator`."""

    name: str
    estimator: BaseEstimator
    listed: bool  # whether it comes from a list of (name, estimator)

    @property
    def frozen(self) -> bool:
        """Whether the member is used as it is."""
        return isinstance(self.estimator, FrozenEstimator)


def is_member_list(estimator: object) -> TypeGuard[Sequence[tuple[str, BaseEstimator]]]:
    """Whether `estimator` is a well-formed list of (name, estimator)."""
    return isinstance(estimator, list | tuple) and all(
        isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
        for item in estimator
    )


def listed_members(estimator: EstimatorLike) -> dict[str, BaseEstimator]:
    """The members by name if `estimator` is a list of them, and else an empty dict."""
    return dict(estimator) if is_member_list(estimator) else {}


def other_estimators(estimator: EstimatorLike) -> list[BaseEstimator]:
    """The estimators in the parameter that are neither nets nor modules."""
    given = list(listed_members(estimator).values()) or [estimator]
    return [e for e in given if hasattr(e, "fit") and not isinstance(e, NeuralNet | type)]


def read_templates(ensemble: BaseEstimator) -> list[Template]:
    """A template for each member of an ensemble."""
    given, owner = ensemble.estimator, type(ensemble).__name__
    if not isinstance(given, list | tuple | FrozenEstimator):
        estimator = _as_estimator("estimator", given, ensemble)
        n_bytes = _MIN_NET_BYTES if isinstance(estimator, NeuralNet) else _MIN_BYTES
        count = int(getattr(ensemble, "n_estimators", 1))
        check_fits(count * n_bytes, None, f"n_estimators={count:,}", "Lower it.")
        return [Template(f"member{i}", estimator, False) for i in range(count)]
    if not ensemble._takes_lists:
        raise ValueError(
            f"estimator is a {type(given).__name__}, but {owner} trains copies of one estimator. "
            "Give one, or use a voting or stacking ensemble."
        )
    pairs = [("member0", given)] if isinstance(given, FrozenEstimator) else given
    if not pairs or not is_member_list(pairs):
        raise ValueError(
            f"estimator={given!r:.80} is not valid. Give a list of (name, estimator) pairs."
        )
    names = [name for name, _ in pairs]
    parameters = ensemble.get_params(deep=False)
    counts = Counter(names)
    if bad := [n for n in names if "__" in n or counts[n] > 1 or n in parameters]:
        raise ValueError(
            f"The member names {preview(bad)} are not valid. Give each member a name of its own, "
            f"without '__', that is not a parameter of {owner}."
        )
    if getattr(ensemble, "n_estimators", DEFAULT_COUNT) not in (DEFAULT_COUNT, len(pairs)):
        warn(
            f"n_estimators={ensemble.n_estimators} has no effect, since each of the {len(pairs)} "
            "given members is used once. Leave n_estimators out."
        )
    pairs = [(name, each) for name, each in pairs if not (isinstance(each, str) and each == "drop")]
    if not pairs:
        raise ValueError("All members of estimator are 'drop'. Keep at least one.")
    made = {id(each): _as_estimator(f"Member {name!r}", each, ensemble) for name, each in pairs}
    return [Template(name, made[id(each)], True) for name, each in pairs]


def _as_estimator(who: str, given: MemberLike, ensemble: BaseEstimator) -> BaseEstimator:
    classify, owner = is_classifier(ensemble), type(ensemble).__name__
    net = NetClassifier if classify else NetRegressor
    if given is None:
        return net()
    if isinstance(given, nn.Module) or (isinstance(given, type) and issubclass(given, nn.Module)):
        given = net(given)
    if isinstance(given, NeuralNet):
        check_net(given)
        wrong = isinstance(given, RegressorMixin if classify else ClassifierMixin)
    elif isinstance(given, type) or not hasattr(given, "fit") or not ensemble._takes_any_estimator:
        others = ", a scikit-learn estimator" * ensemble._takes_any_estimator
        raise TypeError(
            f"{who} is {given!r:.80}, which {owner} can't train. Give a skorch net{others}, a "
            "torch module or None."
        )
    elif isinstance(given, FrozenEstimator) and isinstance(given.estimator, NeuralNet):
        wrong = isinstance(given.estimator, RegressorMixin if classify else ClassifierMixin)
    else:
        wrong = not (is_classifier(given) if classify else is_regressor(given))
    if wrong:
        kind = "classifier" if classify else "regressor"
        raise TypeError(f"{who} is a {type(given).__name__}, but {owner} needs a {kind}. Give one.")
    if isinstance(given, FrozenEstimator):
        check_is_fitted(given.estimator)
    return given


def warn_of_settings(templates: list[Template], ensemble: BaseEstimator) -> None:
    """Warn if members would start from the same weights, or ignore a setting of their net."""
    copies = Counter(id(template.estimator) for template in templates)
    for key, net in {id(each.estimator): each.estimator for each in templates}.items():
        if isinstance(net, NeuralNet):
            if ensemble.reinitialize is None and not ensemble._one_net and copies[key] > 1:
                warn_if_alike(net)
            _warn_of_unused_settings(net, ensemble)


def _warn_of_unused_settings(net: NeuralNet, ensemble: BaseEstimator) -> None:
    keeps_weights = net.warm_start or ensemble.reinitialize not in (None, True)
    if keeps_weights and net.initialized_ and net.module_ is not net.module:
        warn(
            "The net is fitted, but the members are made from its parameters, without its weights. "
            "To start from them, set module=net.module_; to keep them, use a FrozenEstimator."
        )
    if isinstance(net, NeuralNetBinaryClassifier) and net.threshold != 0.5:
        warn(
            f"The net's threshold={net.threshold} has no effect on the ensemble's predict. Wrap "
            "the ensemble in scikit-learn's FixedThresholdClassifier."
        )
    if ensemble._sums_scores and callable(net.predict_nonlinearity):
        warn(
            f"The net's predict_nonlinearity has no effect on {type(ensemble).__name__}, which "
            "adds up the modules' raw outputs. Move it into the module."
        )


def declared_classes(templates: list[Template], y: np.ndarray) -> np.ndarray | None:
    """The labels that nets list in `classes`, so that a rare one may be missing from `y`."""
    for template in templates:
        classes = getattr(template.estimator, "classes", None)
        if not isinstance(template.estimator, NeuralNet) or classes is None:
            continue
        # A plain skorch net may list names for the class numbers that it is trained on.
        if isinstance(template.estimator, NetClassifier) or np.isin(y, classes).all():
            return np.unique(classes)
    return None
