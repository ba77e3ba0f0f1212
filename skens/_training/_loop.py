"""The epoch loop. Every net that skens trains goes through it, alone or in a group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from skens._training._adapter import NetAdapter
from skens._training._engine import Engine, SkorchEngine
from skens._training._monitor import TrainingMonitor
from skens._utils._interrupt import stoppable_by_callbacks
from skens._utils._seeds import seeded

MakeEngine = Callable[[Sequence[NetAdapter]], Engine]


def train_group(
    members: Sequence[NetAdapter],
    make_engine: MakeEngine = SkorchEngine,
    monitor: TrainingMonitor | None = None,
) -> None:
    """Train until all members have finished. When some stop early, the rest get a new engine."""
    monitor = monitor or TrainingMonitor(members)
    _keep_freed_memory()
    with seeded(members[0].noise_seed, members[0].device):
        monitor.on_train_begin()
        while active := [member for member in members if member.active]:
            engine = make_engine(active)
            try:
                while all(member.active for member in active):
                    _run_epoch(engine, monitor)
                    monitor.on_epoch_end(engine.store)
                engine.store()
            except KeyboardInterrupt:
                engine.store()
                raise
            finally:
                engine.close()
        for member in members:
            member.end()


def _run_epoch(engine: Engine, monitor: TrainingMonitor) -> None:
    members = engine.members
    with stoppable_by_callbacks() as stops:
        for member in members:
            member.begin_epoch()
        engine.run_pass(monitor.on_batch_end, training=True)
        if members[0].validation is not None:
            engine.begin_validation()
            engine.run_pass(monitor.on_batch_end, training=False)
    continuing = [False] * len(members) if stops else engine.end_epoch()
    for member, continues in zip(members, continuing, strict=True):
        member.active = all(continuing) if member.plan.together else continues


def _keep_freed_memory() -> None:
    """Spare each step some hundred page faults, which are a large part of its time.

    glibc hands freed memory back to the system, unless it has seen a larger block freed before (of
    up to 32 MiB). This block is never touched, so it costs nothing here or elsewhere.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)
