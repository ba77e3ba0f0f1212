"""The combiners of a report: which they are, and their predictions for rows they have not seen."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from skens._compare._members import MemberPredictions
from skens._compare._metrics import Labelled
from skens._compare._source import Prediction, predicted
from skens._compare._stacker import dealt, stack
from skens._data._data import Data
from skens._data._inputs import rows_of
from skens._utils._checks import is_number
from skens._utils._warnings import warn
from skens.combine import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
    WassersteinCombiner,
)
from skens.combine._base import BaseCombiner
from skens.combine._table import as_table
from skens.ensemble._folds import Fold, make_folds
from skens.ensemble._templates import is_member_list

BASELINE = "arithmetic"
OWN = "ensemble"
_MOST_COEFFICIENTS = 2**17  # of the default stacker, which is left out beyond that


def read_combiners(combiners: Any) -> dict[str, Any]:
    """The user's combiners by name, without the plain arithmetic mean."""
    if hasattr(combiners, "fit"):
        combiners = [combiners]
    if isinstance(combiners, Mapping):
        pairs = [(str(name), each) for name, each in combiners.items()]
    elif is_member_list(combiners):
        pairs = [(name, each) for name, each in combiners]
    elif isinstance(combiners, list | tuple):
        pairs = [(_name_of(each), each) for each in combiners]
    else:
        pairs = [("", combiners)]
    named: dict[str, Any] = {}
    for name, each in pairs:
        if isinstance(each, type) or not hasattr(each, "fit"):
            raise TypeError(
                f"combiners holds {each!r:.60}, which is not an estimator. Give a list or dict of "
                "instances, such as [GeometricCombiner(), WassersteinCombiner(tune=True)]."
            )
        if (name, repr(each)) != (BASELINE, "ArithmeticCombiner()"):
            named[_unused(name, [BASELINE, OWN, *named])] = each
    return named


def _unused(name: str, taken: list[str]) -> str:
    """`name`, with a number if it is taken."""
    options = [name, *(f"{name} {number}" for number in range(2, len(taken) + 2))]
    return next(option for option in options if option not in taken)


def _name_of(combiner: Any) -> str:
    if isinstance(combiner, FrozenEstimator):
        return f"frozen {_name_of(combiner.estimator)}"
    name = type(combiner).__name__
    if not isinstance(combiner, BaseCombiner):
        return name
    return "tuned " * bool(combiner.tune) + name.removesuffix("Combiner").lower()


@dataclass
class Trial:
    """Makes the combiners' predictions. Those that learn get the same folds."""

    panel: MemberPredictions
    data: Data
    truth: Labelled
    y: Any  # as combiners take it
    cv: Any
    seed: int
    n_jobs: int | None

    def run(self, combiners: dict[str, Any] | None) -> dict[str, Prediction]:
        """The predictions of the arithmetic mean, and of the given or the default combiners."""
        members, task = self.panel.members, self.panel.task
        if not (is_number(self.cv, integer=True) and self.cv > 1):
            self.folds  # noqa: B018 (refused before any work, even if nothing learns)
        if task == "regression":
            found = {BASELINE: Prediction(members.mean(axis=1))}
        else:
            found = {BASELINE: self._predict(BASELINE, ArithmeticCombiner())}
        if combiners is not None:
            return found | {name: self._predict(name, each) for name, each in combiners.items()}
        if task == "regression":
            median = Prediction(np.median(members, axis=1))
            return found | {"median": median, "linear stacker": self._crossed(self._stacked)}
        kinds = ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
        plain = [GeometricCombiner(), MajorityCombiner(), WassersteinCombiner()]
        for each in [*plain, *(kind(tune=True) for kind in kinds)]:
            found[_name_of(each)] = self._predict(_name_of(each), each)
        if task == "multilabel" or members[0].size * members.shape[2] <= _MOST_COEFFICIENTS:
            found["logistic stacker"] = self._crossed(self._stacked)
        return found

    @cached_property
    def folds(self) -> list[Fold]:
        """The rows to learn from, and those to predict."""
        cv, rows = self.cv, np.arange(len(self.data))
        if is_number(cv, integer=True) and cv > 1:
            count, what = (
                self.truth.units.max() + 1,
                "rows" if self.data.groups is None else "groups",
            )
            if count < cv:
                raise ValueError(
                    f"cv={cv} folds can't be made of {count} {what}. Lower cv, or list only "
                    "combiners that don't learn."
                )
            if self.data.groups is not None:
                cv = GroupKFold(cv, shuffle=True, random_state=self.seed)
            else:
                folds = dealt(self.truth.y, cv, np.random.RandomState(self.seed))
                cv = [(rows[folds != fold], rows[folds == fold]) for fold in range(cv)]
        weighty = self.truth.weights > 0
        return [(a[weighty[a]], b) for a, b in make_folds(cv, self.data) if len(b)]

    def _predict(self, name: str, combiner: Any) -> Prediction:
        regress = self.panel.task == "regression"
        if not (is_regressor if regress else is_classifier)(combiner):
            raise TypeError(
                f"{name!r} in combiners is not a {'regressor' if regress else 'classifier'}, as "
                f"the members are. Try {'Ridge' if regress else 'GeometricCombiner'}()."
            )
        model, table = self._prepared(combiner), self._table_for(combiner)
        if isinstance(model, FrozenEstimator):
            return self.panel.aligned(predicted(model, table))
        if isinstance(model, BaseCombiner) and not model._learns:
            return self._applied(model.fit(table, self.y), table)
        weighted = self.data.weights is not None
        if weighted and not has_fit_parameter(model, "sample_weight"):
            weighted = False
            warn(
                f"{name!r} in combiners takes no sample_weight, so it is fitted without weights, "
                "and scored with them."
            )

        def fit_predict(train: np.ndarray, test: np.ndarray) -> Prediction:
            weights = {"sample_weight": self.truth.weights[train]} if weighted else {}
            fitted = clone(model).fit(rows_of(table, train), rows_of(self.y, train), **weights)
            return self._applied(fitted, rows_of(table, test))

        return self._crossed(fit_predict)

    def _applied(self, model: Any, table: Any) -> Prediction:
        if not isinstance(model, BaseCombiner):
            return self.panel.aligned(predicted(model, table))
        values = model.predict_proba(table)
        return self.panel.aligned(Prediction(values, model._decide(values), model.classes_))

    def _prepared(self, combiner: Any) -> Any:
        """A copy that is seeded, and knows what the report knows of the table."""
        model = clone(combiner)
        if isinstance(model, FrozenEstimator):
            return model
        own = model.get_params()
        if not isinstance(model, BaseCombiner):
            seeds = [name for name in own if name.endswith("random_state") and own[name] is None]
            return model.set_params(**dict.fromkeys(seeds, self.seed))
        moves_mass = isinstance(model, WassersteinCombiner)
        settings = self.panel.settings if moves_mass else self.panel.mean_settings
        unset = {name for name in settings if own.get(name, ...) is None or own.get(name) is False}
        if not {"cost", "kernel"} <= unset:
            unset -= {"cost", "kernel"}
        return model.set_params(**{name: settings[name] for name in unset})

    def _table_for(self, combiner: Any) -> Any:
        """The table in float64, with whatever names the combiner can take."""
        table = as_table(self.panel.table, combiner)
        values = self.panel.values.astype(np.float64, copy=False)
        frozen = isinstance(combiner, FrozenEstimator)
        if table.names is None or (frozen and not hasattr(combiner, "feature_names_in_")):
            return values
        if isinstance(combiner, BaseCombiner):
            return pd.DataFrame(values, columns=pd.Index(table.names))
        names = pd.Index(table.flat_names)
        return pd.DataFrame(values, columns=names) if frozen or names.is_unique else values

    def _stacked(self, train: np.ndarray, test: np.ndarray) -> Prediction:
        members, rng = self.panel.members, np.random.RandomState(self.seed)
        truth = self.truth.take(train)
        return Prediction(stack(members[train], truth, members[test], self.panel.task, rng))

    def _crossed(self, fit_predict: Callable[[np.ndarray, np.ndarray], Prediction]) -> Prediction:
        """Each row's prediction from the fold that held it out."""
        folds = self.folds
        results = Parallel(self.n_jobs)(delayed(_recorded)(fit_predict, *fold) for fold in folds)
        parts = [part for part, _ in results]
        _repeat([warning for _, caught in results for warning in caught], len(folds))
        order = np.argsort(np.concatenate([test for _, test in folds]))
        values = np.concatenate([part.values for part in parts])[order]
        if parts[0].decided is None:
            return Prediction(values)
        return Prediction(values, np.concatenate([part.decided for part in parts])[order])


def _recorded(function: Callable[..., Prediction], *args: Any) -> tuple[Prediction, list[Any]]:
    """The result and its warnings, which a worker would keep to itself."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*args), [warning.message for warning in caught]


def _repeat(caught: list[Warning], n_folds: int) -> None:
    """Pass on the folds' warnings. A doubt about the rows is chance unless every fold has it."""
    keys = [re.sub(r"\d+", "", str(warning)) for warning in caught]
    counts = Counter(keys)
    for key, warning in dict(zip(keys, caught, strict=True)).items():
        if type(warning) is not UserWarning or counts[key] >= n_folds:
            warn(warning)
