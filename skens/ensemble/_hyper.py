"""Hyper-ensembles: a hyperparameter search, of whose models a weighted selection predicts."""

from __future__ import annotations

import time
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from skens._data._data import Data
from skens._utils._checks import check_option, check_positive, fresh_fit, preview
from skens._utils._docs import documented
from skens._utils._interrupt import PartlyFitted
from skens._utils._seeds import derive
from skens._utils._typing import ArrayLike, InputLike
from skens._utils._warnings import warn
from skens.combine._scoring import Scoring, check_scoring, scoring_or_default
from skens.ensemble._aggregation import Aggregation, WeightedMean
from skens.ensemble._base import BaseEnsemble, no_parameter
from skens.ensemble._conformal import calibrate
from skens.ensemble._context import FitContext
from skens.ensemble._docs import SEARCH_PARTS
from skens.ensemble._fit_steps import FitArguments
from skens.ensemble._folds import CVLike, search_folds
from skens.ensemble._held_out import of_folds
from skens.ensemble._leaderboard import mean_score
from skens.ensemble._members import Members
from skens.ensemble._portfolio import Portfolio
from skens.ensemble._search import SearchRun
from skens.ensemble._search_space import Distributions, SearchSpace, Setting
from skens.ensemble._tasks import EnsembleClassifier, EnsembleRegressor
from skens.ensemble._templates import Template, read_templates


class _NoPartialFit:
    def __get__(self, instance: object, owner: type) -> None:
        raise AttributeError(f"{owner.__name__} has no partial_fit: a search needs all rows.")


@dataclass(eq=False, repr=False)
class _HyperEnsemble(BaseEnsemble):
    n_estimators: int = no_parameter()
    param_distributions: Distributions = None
    _: KW_ONLY
    n_iter: int | str = "auto"
    cv: CVLike = 5
    scoring: Scoring = None
    max_members: int | None = None
    time_limit: float | None = None
    include_trees: bool = True
    combiner: None = no_parameter()
    refit: bool = field(default=False, init=False)
    share_batches: bool = field(default=False, init=False)
    warm_start: bool = field(default=False, init=False)

    partial_fit = _NoPartialFit()
    _takes_any_estimator = _takes_lists = True

    def _check_params(self) -> None:
        super()._check_params()
        check_positive("n_iter", self.n_iter, integer=True, also=["auto"])
        check_positive("max_members", self.max_members, integer=True, also=[None])
        check_positive("time_limit", self.time_limit, also=[None])
        check_option("include_trees", self.include_trees, [True, False])
        check_scoring(self.scoring)

    def fit_transform(
        self,
        X: InputLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Run the search, and return the chosen members' predictions for `X` side by side.

        These are not out of fold. To fit a further model on the search, give it to scikit-learn's
        `cross_val_predict` or to a stacking ensemble.
        """
        return self.fit(X, y, sample_weight, groups).transform(X)

    @fresh_fit
    def _fit(self, arguments: FitArguments, *_: object, **__: object) -> None:
        start = time.time()
        self._check_params()
        templates = read_templates(self)
        if frozen := [template.name for template in templates if template.frozen]:
            raise ValueError(
                f"The estimators {preview(frozen)} are frozen, and may have seen the rows that "
                "would score them. Give unfitted ones, or merge them in a voting ensemble."
            )
        space: SearchSpace | Portfolio | None = None
        if self.estimator is not None or self.param_distributions is not None:
            space = SearchSpace(templates, self.param_distributions, self.n_iter)
        data, folder = self._begin_fit(templates, arguments)
        space = space or Portfolio(data, self.n_iter, include_trees=self.include_trees)
        run = SearchRun(self, data, folds := search_folds(self.cv, data, self._seed), start)
        self._kept_folds, self.n_splits_ = folds, len(folds)
        drawn = enumerate(space.draw(derive(self._seed, 3)))
        settings = (Setting(number, *pair) for number, pair in drawn)
        trainer = FitContext(self, templates, data, partial=False, folder=folder).trainer
        try:
            run.run(settings, space.count, trainer)
        except KeyboardInterrupt as interrupt:
            if not run.board.candidates:
                raise
            self._store_selection(run, data)
            raise PartlyFitted(
                f"The search was interrupted after {len(run.board.trials)} of its {space.count} "
                "settings. The ensemble is chosen from those, and can predict."
            ) from interrupt
        self._store_selection(run, data)
        if all(each.trial.status == "stopped" for each in run.board.candidates):
            warn(
                f"time_limit={self.time_limit} ended the search before any setting was fully "
                "trained. The ensemble can predict, but will gain from a higher limit."
            )

    def _store_selection(self, run: SearchRun, data: Data) -> None:
        board = run.board
        pairs = zip(board.candidates, board.select(run.deadline + run.grace), strict=True)
        chosen = sorted(((c, w) for c, w in pairs if w), key=lambda p: p[0].trial.setting.number)
        self.weights_ = np.array([weight for _, weight in chosen])
        members = [candidate for candidate, _ in chosen]
        named = [Template(m.trial.setting.name, m.results[0].estimator, True) for m in members]
        Members.declare(self, named)
        by_fold = zip(*(member.results for member in members), strict=True)
        Members.store(self, {fold: dict(enumerate(each)) for fold, each in enumerate(by_fold)})
        self.cv_results_ = board.cv_results({c.trial.setting.number: w for c, w in chosen})
        self.best_index_ = int(self.cv_results_["rank_test_score"].argmin())
        self.best_params_ = self.cv_results_["params"][self.best_index_]
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        predictions = np.tensordot(self.weights_, [each.predictions for each in members], 1)
        self.validation_score_ = mean_score(board.fold_scores(predictions))
        scoring = scoring_or_default(self.scoring, regression=data.task == "regression")
        self._scoring_name = getattr(scoring, "__name__", str(scoring))
        self._store_scores("oof", board.by_row(predictions), data)
        held_out = of_folds(Members(self).by_fold(), self._kept_folds or [])
        self._conformal = calibrate(self, data, held_out)
        self.fallback_reason_ = "; ".join(filter(None, run.fallback_reasons)) or None
        self.vectorized_ = self.fallback_reason_ is None

    def _aggregation(self) -> Aggregation:
        members = Members(self)  # which checks that it is fitted
        return WeightedMean(members, self.weights_)


@documented(SEARCH_PARTS)
@dataclass(eq=False, repr=False, kw_only=True)
class HyperEnsembleClassifier(_HyperEnsemble, EnsembleClassifier):
    """A hyperparameter search whose settings train in stacks, and an ensemble of the best.

    {summary}

    Parameters
    ----------
    {search}
    {class_weight}
    {common}

    Attributes
    ----------
    {results}
    {classes}

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import HyperEnsembleClassifier, NetClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> settings = {"lr": [1e-6, 0.01], "module__dropout": [0.0, 0.2]}
    >>> search = HyperEnsembleClassifier(NetClassifier(), settings, cv=3, random_state=0)
    >>> search.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    >>> search.best_params_["lr"]
    0.01
    """


@documented(SEARCH_PARTS)
@dataclass(eq=False, repr=False, kw_only=True)
class HyperEnsembleRegressor(_HyperEnsemble, EnsembleRegressor):
    """A hyperparameter search whose settings train in stacks, and an ensemble of the best.

    {summary}

    Parameters
    ----------
    {search}
    {common}

    Attributes
    ----------
    {results}
    {values}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skens import HyperEnsembleRegressor
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> search = HyperEnsembleRegressor(n_iter=3, random_state=0).fit(X[::2], y[::2])
    >>> search.score(X[1::2], y[1::2]) > 0.3
    True
    """
