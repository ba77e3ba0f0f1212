"""`TrainingMonitor`: checkpoints and progress reports for one group of members."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

from skens._training._adapter import NetAdapter
from skens._training._checkpoints import Checkpoint
from skens._training._progress import JobProgress

Report = Callable[[Mapping[str, JobProgress]], None]
_REPORT_SECONDS = 0.1


class TrainingMonitor:
    """Writes checkpoints and reports progress. The epoch loop calls its hooks."""

    def __init__(
        self,
        members: Sequence[NetAdapter],
        report: Report | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._members, self._report, self._checkpoint = members, report, checkpoint
        self._restored = [0.0] * len(members)
        self._reported = -math.inf

    def on_train_begin(self) -> None:
        """Restore the checkpoint, if there is one. Call this after seeding the generators."""
        if self._checkpoint is not None:
            self._checkpoint.restore()
            self._restored = [member.fraction_done for member in self._members]
        self.report()

    def on_batch_end(self) -> None:
        """Report progress, at most ten times a second."""
        if self._report is not None and time.monotonic() - self._reported > _REPORT_SECONDS:
            self.report()

    def on_epoch_end(self, store: Callable[[], None]) -> None:
        """Write the checkpoint, after `store` has brought the nets up to date."""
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
