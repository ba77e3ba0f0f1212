"""`SearchRun`: trains a search's settings on its folds, a few tasks at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import FitFailedWarning
from skorch.dataset import ValidSplit

from skens._data._data import Data
from skens._training._foreign import OnRows, why_foreign
from skens._training._jobs import Job, Result, Search
from skens._training._plan import Plan
from skens._training._skorch import overridden
from skens._training._trainer import Trainer
from skens._utils._checks import first_line
from skens._utils._seeds import derive
from skens._utils._warnings import warn
from skens.ensemble._context import FitContext
from skens.ensemble._folds import Fold
from skens.ensemble._leaderboard import Candidate, Leaderboard, Trial
from skens.ensemble._members import predict_estimator
from skens.ensemble._search_space import Setting, into_tasks
from skens.ensemble._templates import Template
from skens.nets._settings import check_net

_LARGE_TABLE = 10_000  # rows, from which the first setting trains alone and shows what one costs
_MAX_PADDING = 1.25  # folds whose sizes differ by more train in stacks of their own
_TASKS_PER_WORKER = 2
_CAUTION = 1.3  # the factor on the time that a setting is expected to take


class SearchRun:
    """The state of one search.

    Attributes
    ----------
    board : Leaderboard
        All results so far.
    fallback_reasons : dict
        As keys, why some members were not stacked.
    """

    def __init__(
        self, ensemble: BaseEstimator, data: Data, folds: list[Fold], start: float
    ) -> None:
        self._ensemble, self._data, self._folds, self._start = ensemble, data, folds, start
        self.deadline = start + (ensemble.time_limit or math.inf)
        seed = derive(ensemble._seed, 1)
        self.board = Leaderboard(data, folds, ensemble.scoring, ensemble.max_members, seed)
        self.fallback_reasons: dict[str | None, None] = {}
        self._sides = _equal_sides(data, folds, np.random.default_rng(seed))
        self._first_error: Exception | None = None
        self._seconds: dict[str, float] = {}  # by estimator: what a setting took in its last task

    def run(self, settings: Iterator[Setting], count: int, trainer: Trainer) -> None:
        """Try the `count` settings, or as many as there is time for. Raises if none has a score."""
        n_folds = len(self._folds)
        first = list(itertools.islice(settings, int(len(self._data) > _LARGE_TABLE)))
        coming, waiting = into_tasks(settings, n_folds), deque([first] if first else [])
        with trainer:
            size = 1 if trainer.n_workers == 1 else trainer.n_workers * _TASKS_PER_WORKER
            while not self.board.candidates or time.time() < self.deadline:
                waiting.extend(itertools.islice(coming, max(0, size - len(waiting))))
                if not waiting:
                    break
                tasks = [self._affordable(waiting) for _ in range(min(size, len(waiting)))]
                n_later = count - len(self.board.trials) - sum(map(len, tasks))
                waiting.extendleft(reversed(self._train(trainer, tasks, n_later * n_folds)))
            self._report_failures()

    def _affordable(self, waiting: deque[list[Setting]]) -> list[Setting]:
        """The part of the next task that there is time for, rather than all of it cut short."""
        task = waiting.popleft()
        template, left = task[0].template, self.deadline - time.time()
        seconds = _CAUTION * self._seconds.get(template.name, 0.0)
        if seconds * len(task) <= left or not self.board.candidates:
            return task
        if why_foreign(template.estimator) and not isinstance(template.estimator, OnRows):
            return []  # its fit can't be stopped
        count = max(1, int(left / max(seconds, 1e-3)))
        waiting.extendleft([task[count:]] if task[count:] else [])
        return task[:count]

    def _train(
        self, trainer: Trainer, tasks: list[list[Setting]], n_later: int
    ) -> list[list[Setting]]:
        """Train and record the tasks. Returns the settings that must be tried again, each alone."""
        sizes = [sum(len(side) for side in sides) for sides in zip(*self._folds, strict=True)]
        share = sizes[1] / sizes[0] * min(len(tasks), trainer.n_workers)
        search = Search(self.deadline, not self.board.candidates, share)
        made, again = [], []
        for task in filter(None, tasks):
            try:
                made.append((task, self._jobs(task, search)))
                search = search._replace(needs_result=False)
            except (TypeError, ValueError) as error:
                again += self._after_error(task, error)
        if not made:
            return again
        results, interrupt = trainer.train_tasks([jobs for _, jobs in made], n_later)
        for (task, _), found in zip(made, results, strict=True):
            if found[0].error is not None:
                again += self._after_error(task, found[0].error)
                continue
            for place, setting in enumerate(task):
                self._record(setting, found[place * len(self._folds) :][: len(self._folds)])
            if done := sum(result.fraction_done for result in found) / len(self._folds):
                self._seconds[task[0].template.name] = sum(each.seconds for each in found) / done
        if interrupt is not None:
            raise interrupt
        return again

    def _jobs(self, task: list[Setting], search: Search) -> list[Job]:
        templates = [Template(each.name, each.estimator(), False) for each in task]
        for net in (each.estimator for each in templates if not why_foreign(each.estimator)):
            check_net(net)
        seed = derive(self._ensemble._seed, 2, task[0].number)
        fit = FitContext(self._ensemble, templates, self._data, partial=False, seed=seed)
        jobs, plan = [], Plan()
        for place, setting in enumerate(task):
            for fold, (train, _) in enumerate(self._folds):
                job = fit.new_job(place, plan, fold)
                job.index, job.search, job.loss = setting.number, search, setting.loss
                if _validates_on_fold(job.estimator):
                    job.split = self._sides[fold]
                else:
                    job.rows = train
                jobs.append(job)
        return jobs

    def _after_error(self, task: list[Setting], error: Exception) -> list[list[Setting]]:
        """Record a setting that has failed. Of several, each is tried alone."""
        if len(task) > 1:
            return [[setting] for setting in task]
        self._first_error = self._first_error or error
        self._new_trial(task[0], "failed").error = f"{type(error).__name__}: {first_line(error)}"
        return []

    def _new_trial(self, setting: Setting, status: str) -> Trial:
        scores, fit_times, score_times = np.zeros((3, len(self._folds)))
        elapsed = time.time() - self._start
        trial = Trial(setting, status, scores * np.nan, fit_times, score_times, elapsed)
        self.board.trials.append(trial)
        return trial

    def _record(self, setting: Setting, results: list[Result]) -> None:
        """Score a setting, if each of its folds has had some training."""
        if not any(result.fraction_done for result in results):
            return
        statuses = {result.status or "stopped" for result in results if _ended_early(result)}
        trial = self._new_trial(setting, min(statuses, default="complete"))
        trial.fit_times = np.array([result.seconds for result in results])
        self.fallback_reasons |= dict.fromkeys(
            result.fallback_reason for result in results if not isinstance(result.estimator, OnRows)
        )
        late = self.board.candidates and time.time() > self.deadline + self.grace
        if trial.status == "diverged" or late or not all(map(_is_trained, results)):
            return
        parts = []
        for fold, (result, (_, test)) in enumerate(zip(results, self._folds, strict=True)):
            start = time.perf_counter()
            parts.append(
                predict_estimator(self._ensemble, result.estimator, self._data.inputs, test)
            )
            trial.score_times[fold] = time.perf_counter() - start
        if np.isfinite(predictions := np.concatenate(parts, dtype=np.float64)).all():
            self.board.add(Candidate(trial, results, predictions))
        else:
            trial.status = "diverged"

    @property
    def grace(self) -> float:
        """Seconds after the deadline in which settings that are trained are still scored."""
        return 0.5 + 0.03 * (self.deadline - self._start)

    def _report_failures(self) -> None:
        trials, error = self.board.trials, self._first_error
        if not self.board.candidates:
            raise error or ValueError(
                f"All {len(trials)} settings diverged. Try lower values of lr, scale X and y, or "
                "add a GradientNormClipping callback."
            )
        if failed := [trial for trial in trials if trial.status == "failed"]:
            warn(
                f"{len(failed)} of {len(trials)} settings failed, and are left out. The first is "
                f"{failed[0].setting.params}, with {failed[0].error} For the others, see "
                "cv_results_['error'].",
                FitFailedWarning,
            )


def _ended_early(result: Result) -> bool:
    return result.status is not None or result.fraction_done < 1


def _is_trained(result: Result) -> bool:
    """A fold that was pruned before its turn counts as done, but has taken no step."""
    return bool(result.estimator.history if result.status == "pruned" else result.fraction_done)


def _validates_on_fold(estimator: BaseEstimator) -> bool:
    """Whether a fold's test rows are an estimator's validation rows, since it has no others.

    skorch's default split counts as none, or it would hold out a fifth of the rest for nothing.
    """
    if why_foreign(estimator):
        return isinstance(estimator, OnRows)
    split = estimator.train_split
    default = type(split) is ValidSplit and (split.cv, split.random_state) == (5, None)
    return (default or not split) and not overridden(estimator, ["get_split_datasets"])


def _equal_sides(data: Data, folds: Iterable[Fold], rng: np.random.Generator) -> list[Fold]:
    """The folds' rows of non-zero weight. A few are repeated, since a stack needs equal sizes."""
    sides = []
    for side in zip(*folds, strict=True):
        parts = list(map(data.nonzero_rows, side))
        size = max(map(len, parts))
        missing = [size - len(p) if size <= _MAX_PADDING * len(p) + 1 else 0 for p in parts]
        sides.append([np.r_[p, rng.choice(p, n)] for p, n in zip(parts, missing, strict=True)])
    return list(zip(*sides, strict=True))
