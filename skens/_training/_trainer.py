"""The `Trainer`, which runs all trainings of one call to `fit`."""

from __future__ import annotations

import copy
import functools
import os
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from skens._data._data import Data
from skens._training._channel import WorkerReporter, listening
from skens._training._checkpoints import Folder
from skens._training._foreign import why_foreign
from skens._training._grouping import group_by
from skens._training._jobs import Job, Result
from skens._training._local import Settings, train_locally
from skens._training._lockstep import refuse_fallback
from skens._training._monitor import Report
from skens._training._pickling import dumps
from skens._training._progress import JobProgress, Progress
from skens._training._workers import Workers
from skens._utils._typing import Device


@dataclass(eq=False)
class Trainer:
    """Trains estimators on one dataset. As a context manager, it closes its progress bar.

    `results` lists every job that has had any training, including those that Ctrl-C cut short.
    """

    data: Data
    vectorize: bool | str = False
    n_jobs: int | None = None
    devices: Sequence[Device] = ()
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
        if not jobs:
            return []
        folder = self.folder
        if folder is not None:
            folder = folder._replace(prefix=f"{folder.prefix}{self._n_calls}-")
        if self.progress is not None:
            self.progress.begin([job.name for job in jobs], later)
        counts = Counter(job.kind for job in jobs)
        reasons = {job.name: fallback_reason or self._reason(job, counts) for job in jobs}
        if self.vectorize is True and any(reasons.values()):
            raise refuse_fallback(next(filter(None, reasons.values())))
        settings = Settings(self.vectorize, reasons, folder, later.count(None))
        by_name, interrupt = self._run(*self._cut(jobs, folder), settings)
        results = [by_name.get(job.name) or Result(job.estimator) for job in jobs]
        self.results += [pair for pair in zip(jobs, results, strict=True) if pair[1].fraction_done]
        if interrupt is not None:
            raise interrupt
        return results

    @property
    def n_workers(self) -> int:
        """The number of tasks that can run at a time."""
        return self._workers().count

    def train_tasks(
        self, tasks: Sequence[list[Job]], n_later: int
    ) -> tuple[list[list[Result]], KeyboardInterrupt | None]:
        """Run a search's tasks, each whole in one worker. `n_later` jobs are yet to come.

        Returns each task's results, which the trainer doesn't keep, and any Ctrl-C that came.
        """
        jobs = [job for task in tasks for job in task]
        if self.progress is not None:
            self.progress.begin([job.name for job in jobs], [None] * n_later)
        counts = Counter(job.kind for job in jobs)
        reasons = {job.name: self._reason(job, counts) for job in jobs}
        # A search's jobs have names of their own, so any workers find their checkpoints.
        folder = self.folder and self.folder._replace(prefix="0-")
        settings = Settings(self.vectorize, reasons, folder or None, 0)
        by_name, interrupt = self._run(list(tasks), self._workers(), settings)
        found = [[by_name.get(job.name) or Result(job.estimator) for job in t] for t in tasks]
        return found, interrupt

    def _workers(self) -> Workers:
        return Workers(self.n_jobs, default=max(1, len(self.devices)))

    def _reason(self, job: Job, counts: Counter[str]) -> str | None:
        """What rules out stacking a job with others, as far as that shows before it is set up."""
        if self.vectorize is False:
            return "vectorize=False; set it to 'auto'"
        if reason := why_foreign(job.estimator):
            return f"{reason}, so it is trained by its own fit; only nets with skorch's are stacked"
        if counts[job.kind] == 1 and len(counts) > 1:
            return "the members have different modules; give each module to at least two of them"
        if counts[job.kind] == 1 and self.vectorize == "auto":
            return "there is only one network to train at a time; use voting with several members"
        return None

    def _cut(
        self, jobs: Sequence[Job], folder: Folder | None
    ) -> tuple[list[list[Job]], Workers | None]:
        """Cut independent jobs into one task for each worker or device."""
        workers, n_tasks = None, 1
        if len(jobs) > 1 and not jobs[0].plan.together:
            workers = self._workers()
            n_tasks = min(len(jobs), max(workers.count, len(self.devices)))
            if folder is not None:  # a resumed fit makes the same stacks on any workers
                n_tasks = folder.read("shares") or n_tasks
                folder.write("shares", n_tasks)
        ordered = [job for alike in group_by(jobs, lambda job: job.kind) for job in alike]
        parts = np.array_split(np.arange(len(ordered)), n_tasks)
        return [[ordered[i] for i in part] for part in parts], workers

    def _run(
        self, tasks: list[list[Job]], workers: Workers | None, settings: Settings
    ) -> tuple[dict[str, Result], KeyboardInterrupt | None]:
        """Run the tasks, and return the results by the jobs' names."""
        tasks = [self._on_device(task, number) for number, task in enumerate(tasks)]
        report = None if self.progress is None else self.progress.update
        results: list[Result] = []
        if workers is not None and workers.elsewhere:
            results, interrupt = self._in_workers(workers, tasks, settings, report)
        else:
            for task in tasks:
                done, interrupt = train_locally(task, self.data, settings, report)
                results += done
                if interrupt is not None:
                    break
        names = (job.name for task in tasks for job in task)
        return dict(zip(names, results, strict=False)), interrupt

    def _on_device(self, jobs: list[Job], task: int) -> list[Job]:
        """The jobs of a task, on its device."""
        if not self.devices:
            return jobs
        plans = {id(job.plan): job.plan for job in jobs}
        if len(self.devices) > 1:  # a plan may keep tensors on the device that it runs on
            plans = copy.deepcopy(plans)
        device = self.devices[task % len(self.devices)]
        return [replace(job, device=device, plan=plans[id(job.plan)]) for job in jobs]

    def _in_workers(
        self, workers: Workers, tasks: list[list[Job]], settings: Settings, report: Report | None
    ) -> tuple[list[Result], KeyboardInterrupt | None]:
        with workers.channel() as channel:

            def poll() -> None:
                if report is not None:
                    sent = [channel.get(task[0].file) or {} for task in tasks]
                    report({name: JobProgress(*v) for each in sent for name, v in each.items()})

            wanted = report is not None
            reporter = functools.partial(WorkerReporter, channel, caller=os.getpid(), wanted=wanted)
            function = functools.partial(_train_in_worker, settings, reporter)
            with listening(channel, poll) as interrupts:
                pickles = workers.map(function, list(map(dumps, tasks)), self.data)
            poll()
        done = list(map(pickle.loads, pickles))
        interrupts += [interrupt for _, interrupt in done if interrupt]
        return [result for results, _ in done for result in results], next(iter(interrupts), None)


def _train_in_worker(
    settings: Settings, make_reporter: Callable[[str], Report], task: bytes, data: Data
) -> bytes:
    jobs = pickle.loads(task)
    return dumps(train_locally(jobs, data, settings, make_reporter(jobs[0].file)))
