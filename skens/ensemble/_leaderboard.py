"""The results of a search: a record of every setting, and the models that may still be chosen."""

from __future__ import annotations

import contextlib
import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from skens._data._data import Data
from skens._training._jobs import Result
from skens.combine._scoring import Scorer, Scoring, selection_rows
from skens.combine._selection import select
from skens.ensemble._folds import Fold
from skens.ensemble._search_space import Setting

_MAX_CANDIDATES = 32
_MAX_SELECTION_ROWS = 30_000


@dataclass
class Trial:
    """What is recorded of one setting. The arrays have a value for each fold."""

    setting: Setting
    status: str
    scores: np.ndarray
    fit_times: np.ndarray
    score_times: np.ndarray
    elapsed: float = math.nan  # since the search began, when it was recorded
    error: str | None = None


class Candidate(NamedTuple):
    """A setting that may be chosen."""

    trial: Trial
    results: list[Result]  # of each fold
    predictions: np.ndarray  # for the folds' test rows, one fold after another


class Leaderboard:
    """Scores settings on the folds' test rows, and keeps the models of a bounded number."""

    def __init__(
        self, data: Data, folds: list[Fold], scoring: Scoring, max_members: int | None, seed: int
    ) -> None:
        self.trials: list[Trial] = []
        self.candidates: list[Candidate] = []
        self._data, self._max_members = data, max_members
        self._rows = rows = np.concatenate([test for _, test in folds])
        counted = np.ones(len(rows), bool) if data.weights is None else data.weights[rows] > 0
        fold_of = np.repeat(np.arange(len(folds)), [len(test) for _, test in folds])
        self._of_folds = [np.flatnonzero(counted & (fold_of == k)) for k in range(len(folds))]
        self._fold_scorers = [Scorer(scoring, data, rows[places]) for places in self._of_folds]
        self._sample = selection_rows(
            np.flatnonzero(counted), data.y[rows], _MAX_SELECTION_ROWS, seed
        )
        self._scorer = Scorer(scoring, data, rows[self._sample])
        self._scorer.check()

    def fold_scores(self, predictions: np.ndarray) -> np.ndarray:
        """The score in each fold. It is NaN where it is not defined, as in a fold of one class."""
        scores = np.full(len(self._of_folds), math.nan)
        for fold, places in enumerate(self._of_folds):
            with warnings.catch_warnings(), contextlib.suppress(ValueError):
                warnings.simplefilter("ignore")
                scores[fold] = self._fold_scorers[fold](predictions[places])
        return scores

    def add(self, candidate: Candidate) -> None:
        """Score a setting. If there are too many now, drop the worst that is not selected."""
        candidate.trial.scores = self.fold_scores(candidate.predictions)
        self.candidates.append(candidate)
        if len(self.candidates) > max(_MAX_CANDIDATES, self._max_members or 0):
            weights = self.select()
            means = [
                np.nan_to_num(mean_score(c.trial.scores), nan=-np.inf) for c in self.candidates
            ]
            # Several go at a time, since selection takes a while. The best one always stays.
            order = [place for place in np.lexsort((means, weights)) if place != np.argmax(means)]
            dropped = set(order[: _MAX_CANDIDATES // 4])
            self.candidates = [c for place, c in enumerate(self.candidates) if place not in dropped]

    def select(self, deadline: float = math.inf) -> np.ndarray:
        """A weight for each of `candidates`."""
        members = np.stack([each.predictions[self._sample] for each in self.candidates])
        score, n_rows = self._scorer.of_means(members), len(self._sample)
        with warnings.catch_warnings():  # such as that of a precision without positives
            warnings.simplefilter("ignore")
            return select(score, len(members), n_rows, self._max_members, deadline)

    def by_row(self, predictions: np.ndarray) -> np.ndarray:
        """Predictions in the order of X: the mean over the folds that hold a row out, or NaN."""
        total = np.zeros((len(self._data), predictions.shape[1]))
        np.add.at(total, self._rows, predictions)
        counts = np.bincount(self._rows, minlength=len(total))
        return total / np.where(counts > 0, counts, np.nan)[:, None]

    def cv_results(self, weights: dict[int, float]) -> dict[str, Any]:
        """The trials in the form of scikit-learn's searches. `weights` are by setting number."""
        trials = sorted(self.trials, key=lambda trial: trial.setting.number)
        params = [trial.setting.params for trial in trials]
        results: dict[str, Any] = {}
        for name in ("fit_time", "score_time"):
            times = np.array([getattr(trial, f"{name}s") for trial in trials])
            results |= {f"mean_{name}": times.mean(axis=1), f"std_{name}": times.std(axis=1)}
        for name in dict.fromkeys(name for each in params for name in each):
            results[f"param_{name}"] = column = np.ma.masked_all(len(params), dtype=object)
            for place in (place for place, each in enumerate(params) if name in each):
                column.data[place], column.mask[place] = params[place][name], False
        results["params"] = params
        scores = np.array([trial.scores for trial in trials])
        results |= {f"split{fold}_test_score": column for fold, column in enumerate(scores.T)}
        means = np.array(list(map(mean_score, scores)))
        ranks = rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(np.int32)
        return results | {
            "mean_test_score": means,
            "std_test_score": np.sqrt(list(map(mean_score, (scores - means[:, None]) ** 2))),
            "rank_test_score": ranks,
            "name": np.array([trial.setting.name for trial in trials], dtype=object),
            "status": np.array([trial.status for trial in trials], dtype=object),
            "error": np.array([trial.error for trial in trials], dtype=object),
            "weight": np.array([weights.get(trial.setting.number, 0.0) for trial in trials]),
            "elapsed_time": np.array([trial.elapsed for trial in trials]),
        }


def mean_score(scores: np.ndarray) -> float:
    """The mean over the folds in which the score is defined."""
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if len(defined) else math.nan
