"""`TrainingMonitor`: all that watches one group of members while it trains."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

from skens._training._adapter import NetAdapter
from skens._training._checkpoints import Checkpoint
from skens._training._progress import JobProgress
from skens._training._pruning import Pruner
from skens._training._time_limit import TimeLimit

Report = Callable[[Mapping[str, JobProgress]], None]
_REPORT_SECONDS = 0.1


class TrainingMonitor:
    """Writes checkpoints, reports progress, and in a search prunes and keeps the time limit.

    The epoch loop calls its hooks.
    """

    def __init__(
        self,
        members: Sequence[NetAdapter],
        report: Report | None = None,
        checkpoint: Checkpoint | None = None,
        pruner: Pruner | None = None,
        time_limit: TimeLimit | None = None,
    ) -> None:
        self._pruner, self._time_limit = pruner, time_limit
        self._members, self._report, self._checkpoint = members, report, checkpoint
        self._restored = [0.0] * len(members)
        self._reported = -math.inf

    def on_train_begin(self) -> None:
        """Restore the checkpoint, if there is one. Call this after seeding the generators."""
        if self._checkpoint is not None:
            self._checkpoint.restore()
            self._restored = [member.fraction_done for member in self._members]
        if self._pruner is not None:  # as it did just before that checkpoint was written
            self._pruner.prune(self._members)
        self.report()

    def on_batch_end(self) -> None:
        """Check the time limit, and report progress at most ten times a second."""
        if self._time_limit is not None:
            self._time_limit.on_batch_end(self._members)
        if self._report is not None and time.monotonic() - self._reported > _REPORT_SECONDS:
            self.report()

    def on_epoch_end(self, store: Callable[[], None]) -> None:
        """Prune, and write the checkpoint after `store` has brought the nets up to date."""
        if self._pruner is not None:
            self._pruner.prune(self._members)
        if self._checkpoint is not None:
            store()
            self._checkpoint.save()
        if not any(member.active for member in self._members):
            self.report()

    def report(self) -> None:
        """Report each member's progress."""
        if self._report is not None:
            pairs = zip(self._members, self._restored, strict=True)
            self._report({member.name: _progress(member, restored) for member, restored in pairs})
            self._reported = time.monotonic()


def _progress(member: NetAdapter, restored: float) -> JobProgress:
    epochs = reversed(member.net.history[-2:] if member.step else [])
    loss = next((float(epoch["train_loss"]) for epoch in epochs if "train_loss" in epoch), None)
    return JobProgress(member.fraction_done, member.n_steps / len(member.training), loss, restored)
