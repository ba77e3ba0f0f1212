"""The candidate combiners of a report, and their out-of-fold predictions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from skens._compare._members import MemberPredictions, with_warnings
from skens._compare._metrics import Samples
from skens._compare._source import Prediction, prediction_of
from skens._compare._stacker import stacker_predict
from skens._data._data import Data
from skens._data._inputs import rows_of
from skens._utils._typing import MatrixLike
from skens._utils._warnings import warn
from skens.combine import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
    RegressionCombiner,
    WassersteinCombiner,
)
from skens.combine._base import BaseCombiner
from skens.combine._table import as_table
from skens.combine._targets import stratified_folds
from skens.ensemble._folds import CVLike, Fold, make_folds
from skens.ensemble._templates import is_member_list

BASELINE = "arithmetic"
ENSEMBLE = "ensemble"
Combiners: TypeAlias = BaseEstimator | Sequence[BaseEstimator] | Mapping[str, BaseEstimator]
_PLAIN_MEANS = ((BASELINE, "ArithmeticCombiner()"), ("mean", "RegressionCombiner()"))
_MAX_COEFFICIENTS = 2**17  # of the default stacker, which is left out beyond that


def read_combiners(combiners: Combiners) -> dict[str, BaseEstimator]:
    """The user's combiners by name, without the plain arithmetic mean."""
    if hasattr(combiners, "fit"):
        combiners = [combiners]
    if isinstance(combiners, Mapping):
        pairs = [(str(name), combiner) for name, combiner in combiners.items()]
    elif is_member_list(combiners):
        pairs = [(name, combiner) for name, combiner in combiners]
    elif isinstance(combiners, list | tuple):
        pairs = [(_name_of(combiner), combiner) for combiner in combiners]
    else:
        pairs = [("", combiners)]
    named: dict[str, BaseEstimator] = {}
    for name, combiner in pairs:
        if isinstance(combiner, type) or not hasattr(combiner, "fit"):
            raise TypeError(
                f"combiners holds {combiner!r:.60}, which is not an estimator. Give a list or dict "
                "of instances, such as [GeometricCombiner(), WassersteinCombiner(tune=True)]."
            )
        if (name, repr(combiner)) not in _PLAIN_MEANS:
            named[_unique_name(name, [BASELINE, ENSEMBLE, *named])] = combiner
    return named


def _unique_name(name: str, taken: list[str]) -> str:
    """`name`, with a number if it is taken."""
    options = [name, *(f"{name} {number}" for number in range(2, len(taken) + 2))]
    return next(option for option in options if option not in taken)


def _name_of(combiner: BaseEstimator) -> str:
    if isinstance(combiner, FrozenEstimator):
        return f"frozen {_name_of(combiner.estimator)}"
    if type(combiner) is RegressionCombiner:
        return "tuned " * bool(combiner.tune) + str(combiner.method)
    name = type(combiner).__name__
    if not isinstance(combiner, BaseCombiner):
        return name
    return "tuned " * bool(combiner.tune) + name.removesuffix("Combiner").lower()


@dataclass
class Evaluation:
    """Makes the combiners' predictions. Those that learn get the same folds."""

    predictions: MemberPredictions
    data: Data
    samples: Samples
    y: MatrixLike  # as combiners take it
    cv: CVLike
    seed: int
    n_jobs: int | None

    def run(self, combiners: dict[str, BaseEstimator] | None) -> dict[str, Prediction]:
        """The predictions of the arithmetic mean, and of the given or the default combiners."""
        members, task = self.predictions.members, self.predictions.task
        if not (isinstance(self.cv, int | np.integer) and self.cv > 1):
            self.folds  # noqa: B018 (refused before any work, even if nothing learns)
        mean = RegressionCombiner() if task == "regression" else ArithmeticCombiner()
        results = {BASELINE: self._predict(BASELINE, mean)}
        if combiners is not None:
            return results | {name: self._predict(name, each) for name, each in combiners.items()}
        if task == "regression":
            methods = ["median", *["pool"] * self._has_quantiles]
            for each in (*map(RegressionCombiner, methods), RegressionCombiner(tune=True)):
                results[_name_of(each)] = self._predict(_name_of(each), each)
            if self._has_quantiles or np.isnan(members).any():
                return results
            return results | {"linear stacker": self._cross_val_predict(self._stacker)}
        kinds = ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
        plain = [GeometricCombiner(), MajorityCombiner(), WassersteinCombiner()]
        for combiner in [*plain, *(kind(tune=True) for kind in kinds)]:
            results[_name_of(combiner)] = self._predict(_name_of(combiner), combiner)
        if task == "multilabel" or members[0].size * members.shape[2] <= _MAX_COEFFICIENTS:
            results["logistic stacker"] = self._cross_val_predict(self._stacker)
        return results

    @property
    def _has_quantiles(self) -> bool:
        return getattr(self.predictions.forecasts, "levels_", None) is not None

    @cached_property
    def folds(self) -> list[Fold]:
        """The training and test rows of each fold."""
        cv, rows = self.cv, np.arange(len(self.data))
        if isinstance(cv, int | np.integer) and cv > 1:
            if (count := self.samples.groups.max() + 1) < cv:
                what = "rows" if self.data.groups is None else "groups"
                raise ValueError(
                    f"cv={cv} folds can't be made of {count} {what}. Lower cv, or list only "
                    "combiners that don't learn."
                )
            if self.data.groups is not None:
                cv = GroupKFold(cv, shuffle=True, random_state=self.seed)
            else:
                order = np.random.RandomState(self.seed).permutation(len(rows))
                tests = stratified_folds(self.samples.y, int(cv), order)
                cv = [(np.setdiff1d(rows, test), np.sort(test)) for test in tests]
        positive = self.samples.weights > 0
        return [(a[positive[a]], b) for a, b in make_folds(cv, self.data) if len(b)]

    def _predict(self, name: str, combiner: BaseEstimator) -> Prediction:
        regress = self.predictions.task == "regression"
        if not (is_regressor if regress else is_classifier)(combiner):
            raise TypeError(
                f"{name!r} in combiners is not a {'regressor' if regress else 'classifier'}, as "
                f"the members are. Try {'Ridge' if regress else 'GeometricCombiner'}()."
            )
        model, table = self._configure(combiner), self._table_for(combiner)
        if isinstance(model, FrozenEstimator):
            return self._predict_fitted(model, table)
        if isinstance(model, BaseCombiner | RegressionCombiner) and not model._learns:
            return self._predict_fitted(model.fit(table, self.y), table)
        weighted = self.data.weights is not None
        if weighted and not has_fit_parameter(model, "sample_weight"):
            weighted = False
            warn(
                f"{name!r} in combiners takes no sample_weight, so it is fitted without weights, "
                "and scored with them."
            )

        def fit_predict(train: np.ndarray, test: np.ndarray) -> Prediction:
            weights = {"sample_weight": self.samples.weights[train]} if weighted else {}
            fitted = clone(model).fit(rows_of(table, train), rows_of(self.y, train), **weights)
            return self._predict_fitted(fitted, rows_of(table, test))

        return self._cross_val_predict(fit_predict)

    def _predict_fitted(self, model: BaseEstimator, table: MatrixLike) -> Prediction:
        if self._has_quantiles and hasattr(model, "predict_quantiles"):
            quantiles = model.predict_quantiles(table, self.samples.levels)[:, None]
            return prediction_of(model, table)._replace(quantiles=quantiles)
        if not isinstance(model, BaseCombiner):
            return self.predictions.aligned(prediction_of(model, table))
        values = model.predict_proba(table)
        return self.predictions.aligned(Prediction(values, model._decide(values), model.classes_))

    def _configure(self, combiner: BaseEstimator) -> BaseEstimator:
        """A clone that is seeded, with the report's settings in place of those it leaves unset."""
        model = clone(combiner)
        if isinstance(model, FrozenEstimator):
            return model
        params, reader = model.get_params(), self.predictions.forecasts
        if isinstance(model, RegressionCombiner) and model.levels is None and reader is not None:
            return model.set_params(levels=reader.levels)
        if not isinstance(model, BaseCombiner):
            seeds = [
                name for name in params if name.endswith("random_state") and params[name] is None
            ]
            return model.set_params(**dict.fromkeys(seeds, self.seed))
        model.input_type = "auto"  # the table is decoded
        uses_cost = isinstance(model, WassersteinCombiner)
        settings = self.predictions.settings if uses_cost else self.predictions.mean_settings
        offered = set(settings) & set(params)  # a subclass may not take them all
        unset = {name for name in offered if params[name] is None or params[name] is False}
        if not {"cost", "kernel"} <= unset:
            unset -= {"cost", "kernel"}
        return model.set_params(**{name: settings[name] for name in unset})

    def _table_for(self, combiner: BaseEstimator) -> MatrixLike:
        """The table in float64, with whatever names the combiner can take."""
        table = as_table(self.predictions.table, combiner)
        values = self.predictions.values.astype(np.float64, copy=False)
        frozen = isinstance(combiner, FrozenEstimator)
        if table.names is None or (frozen and not hasattr(combiner, "feature_names_in_")):
            return values
        if isinstance(combiner, BaseCombiner | RegressionCombiner):
            return pd.DataFrame(values, columns=pd.Index(table.names))
        names = pd.Index(table.flat_names)
        return pd.DataFrame(values, columns=names) if frozen or names.is_unique else values

    def _stacker(self, train: np.ndarray, test: np.ndarray) -> Prediction:
        members, rng = self.predictions.members, np.random.RandomState(self.seed)
        samples = self.samples.take(train)
        return Prediction(
            stacker_predict(members[train], samples, members[test], self.predictions.task, rng)
        )

    def _cross_val_predict(
        self, fit_predict: Callable[[np.ndarray, np.ndarray], Prediction]
    ) -> Prediction:
        """Each row's prediction from the fold that held it out."""
        folds = self.folds
        results = Parallel(self.n_jobs)(
            delayed(with_warnings)(fit_predict, *fold) for fold in folds
        )
        parts = [part for part, _ in results]
        _reissue([warning for _, caught in results for warning in caught], len(folds))
        order = np.argsort(np.concatenate([test for _, test in folds]))
        fields = zip(*parts, strict=True)
        return Prediction(*(None if f[0] is None else np.concatenate(f)[order] for f in fields))  # type: ignore[arg-type]


def _reissue(caught: list[Warning], n_folds: int) -> None:
    """Repeat the folds' warnings once; a UserWarning only if every fold gave it."""
    keys = [re.sub(r"\d+", "", str(warning)) for warning in caught]
    counts = Counter(keys)
    for key, warning in dict(zip(keys, caught, strict=True)).items():
        if type(warning) is not UserWarning or counts[key] >= n_folds:
            warn(warning)
