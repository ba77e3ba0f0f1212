"""Train any members, nets or not, here or in workers."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from skorch import NeuralNet

from skens.nets._data import Data
from skens.nets._plan import Plan
from skens.nets._run import Run, draw_generator
from skens.nets._skorch import from_state, move
from skens.training._foreign import fit_foreign, why_foreign
from skens.training._paths import Task, choose_path
from skens.training._workers import GENERATORS, Workers


@dataclass
class Job:
    """One estimator to train, in place."""

    name: str
    estimator: Any
    kind: Any  # equal for copies of one net, which may then be stacked
    seed: int
    plan: Plan = field(default_factory=Plan)
    rows: np.ndarray | None = None  # those that it may see; by default all
    resume: bool = False
    partial: bool = False
    restart: Any = None  # what resets a new module's weights
    precision: str | None = None
    device: Any = None  # where a net trains; by default, on its own device


class Trained(NamedTuple):
    """The result of a job."""

    estimator: Any
    samples: np.ndarray | None  # the rows that it was trained on, if the strategy drew them
    kept: list[NeuralNet]  # the copies that its schedule kept
    reason: str | None  # why it was not stacked


def train(
    jobs: Sequence[Job],
    data: Data,
    *,
    vectorize: bool | str,
    n_jobs: int | None,
    verbose: int,
    reason: str | None = None,
    devices: Sequence[Any] = (),
) -> list[Trained]:
    """Run the jobs, with like nets stacked unless `vectorize`, the nets or a `reason` forbid it.

    Jobs that are independent are cut into shares, one for each worker and at least one for each of
    `devices`. A share's like nets are stacked.
    """
    kinds: dict[Any, list[int]] = {}
    for index, job in enumerate(jobs):
        kinds.setdefault(job.kind, []).append(index)
    reasons = {
        kind: reason or _ruled_out(jobs[own[0]], len(own), len(kinds), vectorize)
        for kind, own in kinds.items()
    }
    if vectorize is True:
        _insist(next(filter(None, reasons.values()), None))
    settings: dict[str, Any] = {"reasons": reasons, "vectorize": vectorize, "verbose": verbose}
    if len(jobs) <= 1 or jobs[0].plan.together:
        return _train_here(_placed(jobs, devices, 0), data, **settings)
    workers = Workers(n_jobs, default=max(1, len(devices)))
    order = [index for own in kinds.values() for index in own]
    parts = np.array_split(order, min(len(jobs), max(workers.count, len(devices))))
    shares = [_placed([jobs[i] for i in part], devices, n) for n, part in enumerate(parts)]
    if workers.elsewhere:
        packed = [[replace(j, estimator=_Packed.pack(j.estimator)) for j in own] for own in shares]
        done = workers.map(functools.partial(_train_in_worker, **settings), packed, data)
        results = [_map_nets(trained, _Packed.unpack) for own in done for trained in own]
    else:
        results = [trained for share in shares for trained in _train_here(share, data, **settings)]
    return [results[position] for position in np.argsort(order)]


def _placed(jobs: Sequence[Job], devices: Sequence[Any], share: int) -> Sequence[Job]:
    """The jobs of a share, on its device."""
    if not devices:
        return jobs
    plans = {id(job.plan): job.plan for job in jobs}
    if len(devices) > 1:  # a plan may keep tensors on the device that it runs on
        plans = copy.deepcopy(plans)
    device = devices[share % len(devices)]
    return [replace(job, device=device, plan=plans[id(job.plan)]) for job in jobs]


def _ruled_out(job: Job, n_alike: int, n_kinds: int, vectorize: bool | str) -> str | None:
    if vectorize is False:
        return "vectorize=False"
    if reason := why_foreign(job.estimator):
        return reason
    if n_alike == 1 and n_kinds > 1:
        return "the members are not copies of one net"
    if n_alike == 1 and vectorize == "auto":
        return "there is only one network to train at a time"
    return None


def _insist(reason: str | None) -> None:
    if reason is not None:
        raise ValueError(
            f"vectorize=True, but the members can't be trained in one stack: {reason}. Set "
            "vectorize='auto' to train them one by one."
        )


def _train_here(
    jobs: Sequence[Job], data: Data, reasons: dict[Any, Any], vectorize: bool | str, verbose: int
) -> list[Trained]:
    for job in jobs:
        _move_to_device(job)
    reasons = dict(reasons)
    nets = {i: job for i, job in enumerate(jobs) if not why_foreign(job.estimator)}
    with GENERATORS if nets else contextlib.nullcontext():
        # Every net is set up, and so checked, before any is trained.
        runs = {index: _run(job, data, jobs) for index, job in nets.items()}
        kinds: dict[Any, list[Run]] = {}
        for index, run in runs.items():
            kinds.setdefault(jobs[index].kind, []).append(run)
        tasks: list[Task] = []
        for kind, alike in kinds.items():
            own, reasons[kind] = choose_path(
                alike, reasons[kind], insist=vectorize is True, stack_alone=vectorize == "auto"
            )
            tasks += own
            if vectorize is True:
                _insist(reasons[kind])
        for members, task in tasks:
            start = time.perf_counter()
            task()
            _report(verbose, [run.name for run in members], start)

    results = []
    for index, job in enumerate(jobs):
        if index in runs:
            rows, kept = runs[index].training.rows, runs[index].kept
        else:
            start = time.perf_counter()
            rows, kept = np.arange(len(data)) if job.rows is None else job.rows, []
            rows = job.plan.rows(rows, draw_generator(job.seed))
            fit_foreign(job.estimator, data, rows, job.seed, partial=job.partial)
            _report(verbose, [job.name], start)
        drawn = type(job.plan).rows is not Plan.rows
        results.append(Trained(job.estimator, rows if drawn else None, kept, reasons[job.kind]))
    return results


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
        restart=job.restart,
        split_seed=jobs[0].seed if job.plan.together else None,
        precision=job.precision,
    )


def _report(verbose: int, names: list[str], start: float) -> None:
    if verbose:
        who = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        print(f"Trained {who} in {time.perf_counter() - start:.1f} s", flush=True)  # noqa: T201


class _Packed(NamedTuple):
    """A net on its way to or from a worker. skorch's pickling fails on a class in a notebook."""

    cls: type
    state: dict[str, Any]

    @staticmethod
    def pack(estimator: Any) -> Any:
        is_net = isinstance(estimator, NeuralNet)
        return _Packed(type(estimator), vars(estimator)) if is_net else estimator

    @staticmethod
    def unpack(packed: Any) -> Any:
        return from_state(*packed) if isinstance(packed, _Packed) else packed


def _map_nets(trained: Trained, function: Callable[[Any], Any]) -> Trained:
    kept = [function(net) for net in trained.kept]
    return trained._replace(estimator=function(trained.estimator), kept=kept)


def _train_in_worker(jobs: Sequence[Job], data: Data, **settings: Any) -> list[Trained]:
    for job in jobs:
        job.estimator = _Packed.unpack(job.estimator)
    return [_map_nets(trained, _Packed.pack) for trained in _train_here(jobs, data, **settings)]
