"""Cut jobs into shares, and train those here or in workers."""

from __future__ import annotations

import copy
import copyreg
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from skorch import NeuralNet
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from skens._data._data import Data
from skens._training._board import attending
from skens._training._foreign import why_foreign
from skens._training._jobs import Job, Result
from skens._training._local import Results, Settings, insist_on_stack, kind_of, train_here
from skens._training._oversight import Posting, Report
from skens._training._progress import Standing
from skens._training._skorch import from_state
from skens._training._workers import Workers
from skens._utils._parametrized import reduce_parametrized


def train(
    jobs: Sequence[Job], data: Data, settings: Settings, report: Report | None = None
) -> Results:
    """Run the jobs, with like nets stacked unless the settings or the nets forbid it.

    Jobs that are independent are cut into shares, one for each worker and at least one for each
    device. A share's like nets are stacked.
    """
    kinds: dict[Any, list[int]] = {}
    for index, job in enumerate(jobs):
        kinds.setdefault(kind_of(job), []).append(index)
    reasons = {
        kind: settings.reason or _ruled_out(jobs[own[0]], len(own), len(kinds), settings.vectorize)
        for kind, own in kinds.items()
    }
    if settings.vectorize is True:
        insist_on_stack(next(filter(None, reasons.values()), None))
    devices = settings.devices
    if len(jobs) <= 1 or jobs[0].plan.together:
        return train_here(_placed(jobs, devices, 0), data, reasons, settings, report)
    workers = Workers(settings.n_jobs, default=max(1, len(devices)))
    order = [index for own in kinds.values() for index in own]
    n_shares = min(len(jobs), max(workers.count, len(devices)))
    if settings.folder is not None:  # a resumed fit makes the same stacks on any number of workers
        n_shares = settings.folder.read("shares") or n_shares
        settings.folder.write("shares", n_shares)
    parts = enumerate(np.array_split(order, n_shares))
    shares = [_placed([jobs[i] for i in part], devices, number) for number, part in parts]
    if workers.elsewhere:
        results, interrupt = _train_elsewhere(workers, shares, data, reasons, settings, report)
    else:
        results, interrupt = [], None
        for share in shares:
            own: list[Result] = [Result(job.estimator) for job in share]
            if interrupt is None:
                own, interrupt = train_here(share, data, reasons, settings, report)
            results += own
    return Results([results[position] for position in np.argsort(order)], interrupt)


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


class _Packed(NamedTuple):
    """A net on its way to or from a worker. skorch's pickling fails on a class in a notebook."""

    cls: type
    state: dict[str, Any]

    @staticmethod
    def pack(estimator: Any) -> Any:
        if not isinstance(estimator, NeuralNet):
            return estimator
        modules = [part for part in vars(estimator).values() if isinstance(part, nn.Module)]
        for layer in (layer for module in modules for layer in module.modules()):
            if is_parametrized(layer):  # it has a class of its own
                copyreg.pickle(type(layer), reduce_parametrized)
        return _Packed(type(estimator), vars(estimator))

    @staticmethod
    def unpack(packed: Any) -> Any:
        return from_state(*packed) if isinstance(packed, _Packed) else packed


def _map_nets(trained: Result, function: Callable[[Any], Any]) -> Result:
    kept = [function(net) for net in trained.snapshots]
    return trained._replace(estimator=function(trained.estimator), snapshots=tuple(kept))


def _train_elsewhere(
    workers: Workers,
    shares: Sequence[Sequence[Job]],
    data: Data,
    reasons: dict[Any, Any],
    settings: Settings,
    report: Report | None,
) -> Results:
    packed = [[replace(j, estimator=_Packed.pack(j.estimator)) for j in own] for own in shares]
    with workers.board() as board:

        def poll() -> None:
            if report is not None:
                posts = [board.get(share[0].file) or {} for share in shares]
                report({name: Standing(*values) for post in posts for name, values in post.items()})

        posting = functools.partial(Posting, board, caller=os.getpid(), wanted=report is not None)
        function = functools.partial(_train_in_worker, reasons, settings, posting)
        with attending(board, poll) as interrupts:
            done = workers.map(function, packed, data)
        poll()
    interrupts += [own.interrupt for own in done if own.interrupt]
    results = [_map_nets(each, _Packed.unpack) for own in done for each in own.trained]
    return Results(results, next(iter(interrupts), None))


def _train_in_worker(
    reasons: dict[Any, Any],
    settings: Settings,
    posting: Callable[[str], Report],
    jobs: Sequence[Job],
    data: Data,
) -> Results:
    for job in jobs:
        job.estimator = _Packed.unpack(job.estimator)
    results, interrupt = train_here(jobs, data, reasons, settings, posting(jobs[0].file))
    return Results([_map_nets(trained, _Packed.pack) for trained in results], interrupt)
