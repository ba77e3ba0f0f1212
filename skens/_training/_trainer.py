"""The `Trainer`, which runs all trainings of one call to `fit`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from skens._data._data import Data
from skens._training._checkpoints import Folder
from skens._training._jobs import Job, Result
from skens._training._local import Settings
from skens._training._progress import Progress
from skens._training._shares import train


@dataclass(eq=False)
class Trainer:
    """Trains estimators on one dataset. As a context manager, it closes its progress bar.

    `results` lists every job that has had any training, including those that Ctrl-C cut short.
    """

    data: Data
    vectorize: bool | str = False
    n_jobs: int | None = None
    devices: Sequence[str | torch.device] = ()
    folder: Folder | None = None  # for checkpoints
    progress: Progress | None = None
    results: list[tuple[Job, Result]] = field(default_factory=list, init=False)
    _n_calls: int = field(default=0, init=False)

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self.progress is not None:
            self.progress.close(complete=error is None)

    def train(
        self,
        jobs: Sequence[Job],
        fallback_reason: str | None = None,
        later: Sequence[float | None] = (),
    ) -> list[Result]:
        """Run the jobs, and return their results in the same order.

        Parameters
        ----------
        jobs : list of Job
            If their plan trains them together, they must be all the members that its loss joins.
        fallback_reason : str, optional
            The strategy's reason why the members can't be stacked.
        later : list of float or None
            For each job that will follow: its number of epochs, or None if it is like these.
        """
        self._n_calls += 1
        folder, progress = self.folder, self.progress
        if folder is not None:
            folder = folder._replace(prefix=f"{folder.prefix}{self._n_calls}-")
        settings = Settings(
            self.vectorize, self.n_jobs, self.devices, fallback_reason, folder, later.count(None)
        )
        if progress is not None:
            progress.begin([job.name for job in jobs], later)
        results, interrupt = train(jobs, self.data, settings, progress and progress.update)
        self.results += [pair for pair in zip(jobs, results, strict=True) if pair[1].fraction_done]
        if interrupt is not None:
            raise interrupt
        return results
