"""Share the time that a search has left among the jobs of one task."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from skens._training._adapter import NetAdapter
from skens._training._jobs import Job, Search


class OutOfTime(KeyboardInterrupt):
    """Ends a group's training as Ctrl-C does, and leaves the other groups to go on."""


class TimeLimit:
    """Gives each setting's folds equal shares of the time, since a setting needs them all.

    Nets that are too slow for their share run through their learning rate schedule by the clock,
    so they still end at a low rate.
    """

    def __init__(self, search: Search, jobs: Sequence[Job]) -> None:
        self._search, self._waiting = search, list(jobs)
        self._required = jobs[0].index if search.needs_result else None
        self._owed = self._reserve = 0.0  # seconds for predictions: of earlier groups, and this one
        self._first_step: tuple[float, int] | None = None
        self.end = math.inf  # of the current jobs

    def begin(self, jobs: Sequence[Job], seconds_each: float = 0.0) -> bool:
        """Set `end` for the next jobs, and return whether there is time to start them."""
        settings, now = {job.index for job in jobs}, time.time()
        n_left = sum(job.index in settings for job in self._waiting)
        self._waiting = [job for job in self._waiting if job not in jobs]
        self._owed, self._reserve, self._first_step = self._owed + self._reserve, 0.0, None
        left = self._search.deadline - self._owed - now
        self.end = now + left * len(jobs) / n_left
        return left > seconds_each * n_left or self._required in settings

    def on_batch_end(self, group: Sequence[NetAdapter]) -> None:
        """Raise `OutOfTime` when just enough is left to predict the group's validation rows."""
        if self.end == math.inf:
            return
        now, lead = time.time(), max(group, key=lambda member: member.step)
        self._first_step = self._first_step or (now, lead.step)
        start, first = self._first_step
        if lead.step > first:  # predicting a row in float64 takes about as long as training on it
            epoch_seconds = (now - start) / (lead.step - first) * len(lead.training)
            self._reserve = epoch_seconds * self._search.prediction_share
        if now >= self.end - self._reserve:
            raise OutOfTime
        for member in group:
            member.time_fraction = (now - start) / (self.end - self._reserve - start)
