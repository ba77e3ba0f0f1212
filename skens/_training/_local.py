"""Train any members, nets or not, in this thread."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from skorch import NeuralNet

from skens._data._data import Data
from skens._training._checkpoints import Checkpoint, Folder
from skens._training._foreign import fit_foreign, why_foreign
from skens._training._groups import check_members_fit
from skens._training._jobs import Job, Result
from skens._training._oversight import Oversight, Report, standing
from skens._training._paths import Task, choose_path
from skens._training._plan import Plan
from skens._training._progress import Standing
from skens._training._run import Run, draw_generator
from skens._training._skorch import move
from skens._training._state import UNPICKLABLE
from skens._training._workers import GENERATORS
from skens._utils._checks import first_line
from skens._utils._warnings import warn


class Results(NamedTuple):
    """The results of some jobs, and the Ctrl-C that cut them short, if any did."""

    trained: list[Result]
    interrupt: KeyboardInterrupt | None


class Settings(NamedTuple):
    """How jobs are to be trained."""

    vectorize: bool | str = False
    n_jobs: int | None = None
    devices: Sequence[Any] = ()
    reason: str | None = None
    folder: Folder | None = None
    n_later: int = 0


def kind_of(job: Job) -> Any:
    """What jobs must share to be stacked."""
    return job.kind


def insist_on_stack(reason: str | None) -> None:
    """Raise if there is a reason why members that must be stacked are not."""
    if reason is not None:
        raise ValueError(
            f"vectorize=True, but the members can't be trained in one stack: {reason}. Set "
            "vectorize='auto' to train them one by one."
        )


def train_here(
    jobs: Sequence[Job],
    data: Data,
    reasons: dict[Any, Any],
    settings: Settings,
    report: Report | None,
) -> Results:
    """Run the jobs in this thread. `reasons` has, for each kind of them, one for not stacking."""
    for job in jobs:
        _move_to_device(job)
    reasons = dict(reasons)
    nets = {job.name: job for job in jobs if not why_foreign(job.estimator)}
    runs: dict[str, Run] = {}
    others: dict[str, Result] = {}
    interrupt = None
    try:
        with GENERATORS if nets else contextlib.nullcontext():
            # Every net is set up, and so checked, before any is trained.
            unchecked = Counter(kind_of(job) for job in nets.values())
            for name, job in nets.items():
                runs[name] = _run(job, data, jobs)
                if (count := unchecked.pop(kind_of(job), 0)) and not job.partial:
                    check_members_fit(runs[name], count + settings.n_later)
            tasks = _tasks(runs, nets, reasons, settings)
            if report is not None:
                report({name: standing(run) for name, run in runs.items()})
            # The others go first, since only their own fit can tell what they refuse.
            for job in (job for job in jobs if job.name not in nets):
                others[job.name] = _train_other(job, data, reasons[kind_of(job)], settings.folder)
                if report is not None:
                    report({job.name: Standing(1.0)})
            for members, task in tasks:
                folder, file = settings.folder, nets[members[0].name].file
                checkpoint = None if folder is None else Checkpoint(folder, file, members)
                task(Oversight(members, report, checkpoint))
    except KeyboardInterrupt as caught:
        interrupt = caught
        for run in runs.values():
            run.abandon()

    def result(job: Job) -> Result:
        if (run := runs.get(job.name)) is None:
            return others.get(job.name) or Result(job.estimator)
        samples = _drawn(job, run.training.rows)
        return Result(job.estimator, samples, tuple(run.kept), reasons[kind_of(job)], run.share)

    return Results(list(map(result, jobs)), interrupt)


def _tasks(
    runs: dict[str, Run], jobs: dict[str, Job], reasons: dict[Any, Any], settings: Settings
) -> list[Task]:
    """The trainings for the runs. Notes in `reasons` why each kind of them is not stacked."""
    kinds: dict[Any, list[Run]] = {}
    for name, run in runs.items():
        kinds.setdefault(kind_of(jobs[name]), []).append(run)
    tasks: list[Task] = []
    insist, stack_alone = settings.vectorize is True, settings.vectorize == "auto"
    for kind, alike in kinds.items():
        own, reasons[kind] = choose_path(
            alike, reasons[kind], insist=insist, stack_alone=stack_alone
        )
        tasks += own
        if insist:
            insist_on_stack(reasons[kind])
    return tasks


def _train_other(job: Job, data: Data, reason: str | None, folder: Folder | None) -> Result:
    """Train an estimator by its own `fit`. Its checkpoint is the fitted estimator."""
    rows = np.arange(len(data)) if job.rows is None else job.rows
    rows = job.plan.rows(rows, draw_generator(job.seed))
    estimator = None if folder is None else folder.read(job.file)
    if estimator is None:
        fit_foreign(estimator := job.estimator, data, rows, job.seed, partial=job.partial)
        if folder is not None:
            try:
                folder.write(job.file, estimator)
            except UNPICKLABLE as error:
                warn(
                    f"checkpoint_dir can't hold {job.name} ({first_line(error)}), so a resumed "
                    "fit trains it again. Make it picklable."
                )
    return Result(estimator, _drawn(job, rows), (), reason, 1.0)


def _drawn(job: Job, rows: np.ndarray) -> np.ndarray | None:
    return None if type(job.plan).rows is Plan.rows else rows


def _move_to_device(job: Job) -> None:
    if job.device is None or not isinstance(job.estimator, NeuralNet):
        return
    if job.resume:
        move(job.estimator, job.device)
    else:
        job.estimator.device = job.device


def _run(job: Job, data: Data, jobs: Sequence[Job]) -> Run:
    return Run(
        job.estimator,
        data,
        seed=job.seed,
        name=job.name,
        plan=job.plan,
        rows=job.rows,
        resume=job.resume,
        partial=job.partial,
        restart=job.reinitialize,
        split_seed=jobs[0].seed if job.plan.together else None,
        fold=job.hold_out,
        precision=job.precision,
    )
