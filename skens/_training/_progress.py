"""One bar for all trainings of a fit."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from skens._utils._bar import make_bar

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


class JobProgress(NamedTuple):
    """How far one job has come."""

    fraction: float
    epochs: float | None = None  # in all; None for an estimator that trains by its own fit
    loss: float | None = None  # of the last epoch, if the job is still training
    restored: float = 0.0  # the fraction that a checkpoint gave


class Progress:
    """Counts epochs. A job that has not told its number is taken to be like the others."""

    def __init__(self, name: str) -> None:
        self._name, self._bar = name, None
        self._done: list[JobProgress] = []
        self._now: dict[str, JobProgress] = {}
        self._later: list[JobProgress] = []
        self._lock = threading.Lock()

    def begin(self, names: Sequence[str], later: Sequence[float | None]) -> None:
        """These jobs are next. `later` has the epochs of those to follow them, where known."""
        self._done += self._now.values()
        self._now = dict.fromkeys(names, JobProgress(0.0))
        self._later = [JobProgress(0.0, epochs) for epochs in later]

    def update(self, progress: Mapping[str, JobProgress]) -> None:
        """Take in some jobs' progress, and show the whole."""
        with self._lock:
            self._now.update(progress)
            started = [*self._done, *self._now.values()]
            usual = statistics.fmean([each.epochs for each in started if each.epochs] or [1.0])
            jobs = [(each, each.epochs or usual) for each in (*started, *self._later)]
            total = sum(epochs for _, epochs in jobs) or 1.0
            bar = self._open()
            # What a checkpoint gave took no time, and must not count toward the speed.
            bar.initial = sum(each.restored * epochs for each, epochs in jobs) / total
            losses = [each.loss for each in self._now.values() if each.loss is not None]
            if losses:
                bar.set_postfix_str(f"loss {statistics.fmean(losses):.4g}", refresh=False)
            fraction = sum(each.fraction * epochs for each, epochs in jobs) / total
            bar.update(max(0.0, min(fraction, 0.99) - bar.n))

    def _open(self) -> Any:
        if self._bar is None:
            self._bar = make_bar(self._name, 1.0, bar_format=_FORMAT, smoothing=0, miniters=0)
        return self._bar

    def close(self, *, complete: bool) -> None:
        """End the bar, full or where it stands."""
        if complete:
            self._open().n = 1.0
        if self._bar is not None:
            self._bar.close()
