"""What follows the jobs of one process while they train: checkpoints, and reports of progress."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skens._training._board import STOP, Board
from skens._training._checkpoints import Checkpoint
from skens._training._course import Overseer
from skens._training._progress import Standing
from skens._training._run import Run

Report = Callable[[Mapping[str, Standing]], None]
_REPORT_SECONDS = 0.1


class Oversight(Overseer):
    """Follows the runs of one training."""

    def __init__(
        self, runs: Sequence[Run], report: Report | None, checkpoint: Checkpoint | None
    ) -> None:
        self._runs, self._report, self._checkpoint = runs, report, checkpoint
        self._restored = [0.0] * len(runs)
        self._reported = -math.inf

    def begin(self) -> None:
        """Go on from the checkpoint, if there is one."""
        if self._checkpoint is not None:
            self._checkpoint.restore()
            self._restored = [run.share for run in self._runs]
        self.report()

    def step(self) -> None:
        """Report, unless that was done just now."""
        if self._report is not None and time.monotonic() - self._reported > _REPORT_SECONDS:
            self.report()

    def epoch(self, store: Callable[[], None] | None = None) -> None:
        """Write the checkpoint."""
        if self._checkpoint is not None:
            if store is not None:
                store()
            self._checkpoint.save()
        if not any(run.going for run in self._runs):
            self.report()

    def report(self) -> None:
        """Tell how far each run has come."""
        if self._report is not None:
            pairs = zip(self._runs, self._restored, strict=True)
            self._report({run.name: standing(run, restored) for run, restored in pairs})
            self._reported = time.monotonic()


def standing(run: Run, restored: float = 0.0) -> Standing:
    """How far a run has come."""
    epochs = reversed(run.net.history[-2:] if run.step else [])
    loss = next((float(epoch["train_loss"]) for epoch in epochs if "train_loss" in epoch), None)
    return Standing(run.share, run.n_steps / len(run.training), loss, restored)


class Posting:
    """A worker's reports, which go to a board. There it also hears of Ctrl-C.

    `caller` is the id of the process that has sent the work.
    """

    def __init__(self, board: Board, name: str, *, caller: int, wanted: bool) -> None:
        self._parent = caller if os.getppid() == caller else None
        if self._parent and threading.current_thread() is threading.main_thread():
            # For good, since a terminal's Ctrl-C would end this worker once it is idle, and with
            # it the pool and the others' results. The caller ends its workers when it must.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._board, self._name, self._wanted = board, name, wanted
        self._standings: dict[str, Any] = {}

    def __call__(self, standings: Mapping[str, Standing]) -> None:
        """Post the standings of some of the worker's jobs."""
        if self._wanted:
            self._standings.update(standings)
            self._board.put(self._name, {name: list(s) for name, s in self._standings.items()})
        orphaned = self._parent not in (None, os.getppid())
        if orphaned or self._board.get(STOP):
            raise KeyboardInterrupt
