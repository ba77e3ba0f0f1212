"""One progress bar for all jobs of a fit."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tqdm import tqdm

from skens._utils._bar import make_bar

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


class JobProgress(NamedTuple):
    """The progress of one job."""

    fraction: float
    epochs: float | None = None  # in total; None for an estimator that is trained by its own fit
    loss: float | None = None  # of the last epoch, if the job is still training
    restored: float = 0.0  # the fraction that was restored from a checkpoint


class Progress:
    """A bar over the epochs of all jobs. A job of unknown length counts as an average one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bar: tqdm | None = None
        self._done: list[JobProgress] = []
        self._now: dict[str, JobProgress] = {}
        self._later: list[JobProgress] = []
        self._lock = threading.Lock()

    def begin(self, names: Sequence[str], later: Sequence[float | None]) -> None:
        """Start the jobs `names`. `later` has the epochs of those that follow, where known."""
        self._done += self._now.values()
        self._now = dict.fromkeys(names, JobProgress(0.0))
        self._later = [JobProgress(0.0, epochs) for epochs in later]

    def update(self, progress: Mapping[str, JobProgress]) -> None:
        """Record the progress of some jobs, and redraw the bar."""
        with self._lock:
            self._now.update(progress)
            started = [*self._done, *self._now.values()]
            average = statistics.fmean([each.epochs for each in started if each.epochs] or [1.0])
            jobs = [(each, each.epochs or average) for each in (*started, *self._later)]
            total = sum(epochs for _, epochs in jobs) or 1.0
            bar = self._open()
            # Restored epochs took no time, and must not count toward the speed.
            bar.initial = sum(each.restored * epochs for each, epochs in jobs) / total
            losses = [each.loss for each in self._now.values() if each.loss is not None]
            if losses:
                bar.set_postfix_str(f"loss {statistics.fmean(losses):.4g}", refresh=False)
            fraction = sum(each.fraction * epochs for each, epochs in jobs) / total
            bar.update(max(0.0, min(fraction, 0.99) - bar.n))

    def _open(self) -> tqdm:
        if self._bar is None:
            self._bar = make_bar(self._name, 1.0, bar_format=_FORMAT, smoothing=0, miniters=0)
        return self._bar

    def close(self, *, complete: bool) -> None:
        """Close the bar, and fill it first if the fit is `complete`."""
        if complete:
            self._open().n = 1.0
        if self._bar is not None:
            self._bar.close()
