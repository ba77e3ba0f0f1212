"""Train members side by side, a batch at a time, while each keeps its own history and callbacks."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from skorch.callbacks import EpochScoring

from skens._training._batches import Batch
from skens._training._course import Overseer, unless_stopped
from skens._training._engines import Engine, Outcome
from skens._training._run import Run
from skens._utils._seeds import seeded
from skens._utils._tensors import map_tensors

_GATHERED_VALUES = 2**19  # at a time on a CPU, where they should stay in the cache
_GATHERED_DEVICE_VALUES = 2**24


def train_in_lockstep(
    runs: Sequence[Run], make_engine: Callable[[Sequence[Run]], Engine], overseer: Overseer
) -> None:
    """Train until every member has ended. One that stops early leaves the others to go on."""
    _keep_freed_memory()
    with seeded(runs[0].noise_seed, runs[0].net.device):
        overseer.begin()
        while active := [run for run in runs if run.going]:
            engine = make_engine(active)
            try:
                while all(run.going for run in active):
                    going = _epoch(engine, overseer)
                    for run, own in zip(active, going, strict=True):
                        run.going = all(going) if engine.shared else own
                    overseer.epoch(engine.store)
                engine.store()
            except KeyboardInterrupt:
                engine.store()
                raise
        for run in runs:
            run.end()


def _keep_freed_memory() -> None:
    """Spare each step some hundred page faults, which are a large part of its time.

    glibc hands freed memory back to the system, unless it has seen a larger block freed before (of
    up to 32 MiB). This block is never touched, so it costs nothing here or elsewhere.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)


def _epoch(engine: Engine, overseer: Overseer) -> list[bool]:
    """Run one epoch, and say for each member whether it goes on."""

    def passes() -> None:
        for run in engine.runs:
            run.begin_epoch()
        engine.read_settings()
        _Pass(engine, training=True).run(overseer)
        if engine.runs[0].validation is not None:
            engine.begin_validation()
            with torch.no_grad():
                _Pass(engine, training=False).run(overseer)

    if not unless_stopped(passes):
        return [False] * len(engine.runs)
    return engine.end_epoch()


class _Pass:
    """The training or the validation part of an epoch."""

    def __init__(self, engine: Engine, *, training: bool) -> None:
        self.engine, self.training = engine, training
        self.runs, self.lead = engine.runs, engine.lead
        prefix = "train" if training else "valid"
        self.loss_key, self.size_key = f"{prefix}_loss", f"{prefix}_batch_size"
        self.count_key = f"{prefix}_batch_count"
        self.scored = not engine.per_batch and any(
            isinstance(callback, EpochScoring) and callback.on_train == training
            for _, callback in self.lead.listeners
        )

    def run(self, overseer: Overseer) -> None:
        """Go through the batches. Results stay on the device until the last is done."""
        self.engine.set_mode(self.training)
        step = self._announced_step if self.engine.per_batch else self.engine.step
        losses, sizes, seen = [], [], []
        limit = self.lead.steps_left if self.training else None
        for batch in itertools.islice(self._batches(), limit):
            outcome = step(batch)
            losses.append(outcome.losses)
            sizes.append(outcome.prediction.shape[1])
            if self.scored:
                seen.append((self.engine.for_each_member(batch.y), outcome.prediction))
            if self.training and any([run.count_step() for run in self.runs]):  # noqa: C419
                self.engine.store()
                for run in self.runs:
                    run.keep()
            overseer.step()
        self._record(torch.stack(losses, dim=1).tolist(), sizes)
        if self.scored:
            self._show_to_scorers(*(torch.cat(parts, 1).cpu() for parts in zip(*seen, strict=True)))

    def _batches(self) -> Iterator[Batch]:
        own: list[Any] = [run.training if self.training else run.validation for run in self.runs]
        if self.engine.shared:
            yield from own[0]
            return
        orders = np.stack([batches.order() for batches in own])
        scales = np.array([[batches.weight_scale] for batches in own])
        # Small batches of one size are gathered several at a time, as (batch, member, row).
        row_size = len(own) * own[0].data.inputs.row_size
        most = _GATHERED_VALUES if self.lead.device.type == "cpu" else _GATHERED_DEVICE_VALUES
        for size, equal in itertools.groupby(own[0].bounds, key=lambda ends: ends[1] - ends[0]):
            starts = [start for start, _ in equal]
            count = max(1, most // (size * row_size))
            for first in range(0, len(starts), count):
                rows = np.stack([orders[:, at : at + size] for at in starts[first : first + count]])
                X, y, weights, _ = gathered = own[0].take(rows, scales)
                for index in range(len(rows)):
                    pick = operator.itemgetter(index)
                    yield Batch(
                        map_tensors(pick, X),
                        y[index],
                        None if weights is None else weights[index],
                        None if gathered.rows is None else rows[index],
                    )

    def _announced_step(self, batch: Batch) -> Outcome:
        """A step with all the events and records of skorch's own loop."""
        pairs = [self._own(batch[:2], index) for index in range(len(self.runs))]
        for run, pair in zip(self.runs, pairs, strict=True):
            run.tell("on_batch_begin", batch=pair, training=self.training)
        outcome = self.engine.step(batch)
        if self.engine.losses_are_read:
            for run, value in zip(self.runs, outcome.losses.tolist(), strict=True):
                run.net.history.record_batch(self.loss_key, value)
        for run, pair, loss, y_pred in zip(self.runs, pairs, *outcome, strict=True):
            run.net.history.record_batch(self.size_key, len(y_pred))
            run.tell("on_batch_end", batch=pair, training=self.training, loss=loss, y_pred=y_pred)
        self.engine.read_settings()
        return outcome

    def _own(self, values: Any, index: int) -> Any:
        return values if self.engine.shared else map_tensors(lambda x: x[index], values)

    def _record(self, losses: list[list[float]], sizes: list[int]) -> None:
        """Write into the histories what the steps have not."""
        loss_key, size_key = self.loss_key, self.size_key
        for run, own in zip(self.runs, losses, strict=True):
            records = run.net.history[-1]["batches"]
            if self.engine.per_batch:
                for record, loss in zip(records[-len(own) :], own, strict=True):
                    record.setdefault(loss_key, loss)
            else:
                records += [{loss_key: x, size_key: n} for x, n in zip(own, sizes, strict=True)]
            run.net.history.record(self.count_key, len(own))

    def _show_to_scorers(self, ys: torch.Tensor, predictions: torch.Tensor) -> None:
        """Show them the whole pass as one batch."""
        for run, y, y_pred in zip(self.runs, ys, predictions, strict=True):
            for _, callback in run.listeners:
                if isinstance(callback, EpochScoring):
                    callback.on_batch_end(run.net, (None, y), y_pred, training=self.training)
