"""Run jobs in this thread: set the nets up, group them, and train each group."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from skorch import NeuralNet

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._training._adapter import NetAdapter, draw_generator
from skens._training._checkpoints import Checkpoint, Folder
from skens._training._foreign import OnRows, fit_foreign, last_plain_net, why_foreign
from skens._training._grouping import make_groups
from skens._training._jobs import Job, Result, Search
from skens._training._lockstep import refuse_fallback
from skens._training._loop import MakeEngine, train_group
from skens._training._memory import check_members_fit
from skens._training._monitor import Report, TrainingMonitor
from skens._training._plan import Plan
from skens._training._progress import JobProgress
from skens._training._pruning import Pruner
from skens._training._skorch import move
from skens._training._state import UNPICKLABLE
from skens._training._time_limit import OutOfTime, TimeLimit
from skens._training._workers import GENERATORS
from skens._utils._checks import first_line
from skens._utils._seeds import seeded
from skens._utils._warnings import warn


class Settings(NamedTuple):
    """What a worker needs to know besides its jobs and the data."""

    vectorize: bool | str
    reasons: Mapping[str, str | None]  # by the job's name: what rules out stacking it with others
    folder: Folder | None  # for checkpoints
    n_later: int  # jobs like these that will follow, and need memory too


def train_locally(
    jobs: Sequence[Job], data: Data, settings: Settings, report: Report | None
) -> tuple[list[Result], KeyboardInterrupt | None]:
    """The jobs' results, and the Ctrl-C that cut them short, if any did."""
    for job in jobs:
        _move_to_device(job)
    net_jobs = [job for job in jobs if not why_foreign(job.estimator)]
    members: list[NetAdapter] = []
    results = {job: Result(job.estimator) for job in jobs}
    limit, interrupt = TimeLimit(jobs[0].search or Search(), jobs), None
    try:
        with GENERATORS if net_jobs else contextlib.nullcontext():
            # Every net is set up, and so checked, before any is trained.
            _set_up(net_jobs, data, settings, members)
            groups = make_groups(members, settings.vectorize) if members else []
            reasons = [member.fallback_reason for member in members]
            if settings.vectorize is True and any(reasons):
                raise refuse_fallback(next(filter(None, reasons)))
            TrainingMonitor(members, report).report()
            # The others go first, since only their own fit can tell what they refuse.
            seconds = 0.0  # that the next is expected to take, if it can't be stopped
            for job in (job for job in jobs if why_foreign(job.estimator)):
                if limit.begin([job], seconds):
                    results[job] = _train_foreign(job, data, settings, limit.end)
                    seconds = 0.0 if isinstance(job.estimator, OnRows) else results[job].seconds
                if report is not None:
                    report({job.name: JobProgress(1.0)})
            pruner = jobs[0].search and Pruner(members)
            for group, make_engine in groups:
                folder, file = settings.folder, group[0].job.file
                checkpoint = folder and Checkpoint(folder, file, group)
                monitor = TrainingMonitor(group, report, checkpoint or None, pruner or None, limit)
                if limit.begin([member.job for member in group]):
                    _train_timed(group, make_engine, monitor)
    except KeyboardInterrupt as caught:
        interrupt = caught
        for member in members:
            member.end_interrupted()
    except Exception as error:
        if jobs[0].search is None:
            raise
        return [Result(job.estimator, error=error) for job in jobs], None
    for member in members:
        samples, snapshots = _samples(member.job, member.training.drawn), tuple(member.snapshots)
        results[member.job] = Result(
            *(member.net, samples, snapshots, member.fallback_reason),
            *(member.fraction_done, member.status, member.seconds),
        )
    return list(results.values()), interrupt


def _train_timed(
    group: Sequence[NetAdapter], make_engine: MakeEngine, monitor: TrainingMonitor
) -> None:
    """Train a group until it ends or its time is up, and share its time out by the steps."""
    start = time.perf_counter()
    try:
        train_group(group, make_engine, monitor)
    except OutOfTime:
        for member in group:
            member.status = "stopped" if member.active else member.status
            member.end_interrupted()
    finally:
        per_step = (time.perf_counter() - start) / max(1, sum(member.step for member in group))
        for member in group:
            member.seconds = per_step * member.step


def _set_up(jobs: list[Job], data: Data, settings: Settings, members: list[NetAdapter]) -> None:
    """Add an adapter for each job to `members`. Memory is checked after the first of each size."""
    sizes = list(map(_module_size, jobs))
    unchecked = Counter(sizes)
    for job, size in zip(jobs, sizes, strict=True):
        members.append(NetAdapter(job, data, jobs[0].seed if job.plan.together else None))
        members[-1].fallback_reason = settings.reasons[job.name]
        if (count := unchecked.pop(size, 0)) and not job.partial:
            check_members_fit(members[-1], count + settings.n_later)


def _module_size(job: Job) -> Hashable:
    """What tells modules of different sizes apart before they are built."""
    parts = {"": job.estimator.module, **vars(job.estimator)}
    shown = (name for name in parts if not name or name.startswith("module__"))
    return job.kind, *(repr(parts[name]).partition(" at 0x")[0] for name in sorted(shown))


def _train_foreign(job: Job, data: Data, settings: Settings, deadline: float) -> Result:
    """Train an estimator by its own `fit`. Its checkpoint is the fitted estimator."""
    rows, folder = np.arange(len(data)) if job.rows is None else job.rows, settings.folder
    if type(job.plan).rows is not Plan.rows:
        rows = _draw(job, data, data.nonzero_rows(rows))
    estimator = None if folder is None else folder.read(job.file)
    start, done = time.perf_counter(), 1.0
    if estimator is None:
        estimator = job.estimator
        if job.split is not None:
            done = estimator._fit_rows(data, *job.split, deadline)
        elif last_plain_net(estimator) and data.weights is None and not job.partial:
            _fit_pipeline(job, data, rows)
        else:
            fit_foreign(estimator, data, rows, job.seed, partial=job.partial)
        if folder is not None and done == 1:
            try:
                folder.write(job.file, estimator)
            except UNPICKLABLE as error:
                warn(
                    f"checkpoint_dir can't hold {job.name} ({first_line(error)}), so a resumed "
                    "fit trains it again. Make it picklable."
                )
    return Result(
        *(estimator, _samples(job, rows), (), settings.reasons[job.name], done),
        status=None if done == 1 else "stopped",
        seconds=time.perf_counter() - start,
    )


def _draw(job: Job, data: Data, rows: np.ndarray) -> np.ndarray:
    """The plan's rows. A draw of one class, which few estimators take, gets a row of each other."""
    drawn = job.plan.rows(rows, rng := draw_generator(job.seed))
    if data.task != "multiclass" or np.ptp(data.y[drawn]):
        return drawn
    others = rng.permutation(rows[data.y[rows] != data.y[drawn[0]]])
    return np.r_[drawn, others[np.unique(data.y[others], return_index=True)[1]]]


def _fit_pipeline(job: Job, data: Data, rows: np.ndarray) -> None:
    """Fit a pipeline's transformers, and train its skorch net with the types and shapes needed."""
    pipeline, labels = job.estimator, data.labels[rows]
    with seeded(job.seed):
        X = (head := pipeline[:-1]).fit_transform(data.inputs.subset(rows), labels)
    pipeline.steps[:-1] = head.steps  # which a pipeline with a memory has replaced
    groups = None if data.groups is None else data.groups[rows]
    part = replace(data, inputs=Inputs(X, job.name), labels=labels, y=data.y[rows], groups=groups)
    with GENERATORS:
        train_group([NetAdapter(Job(job.name, pipeline[-1], job.seed), part)])


def _samples(job: Job, rows: np.ndarray) -> np.ndarray | None:
    return None if type(job.plan).rows is Plan.rows else rows


def _move_to_device(job: Job) -> None:
    if job.device is None or not isinstance(job.estimator, NeuralNet):
        return
    if job.resume:
        move(job.estimator, job.device)
    else:
        job.estimator.device = job.device
