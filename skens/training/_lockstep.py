"""Train members side by side, a batch at a time, while each keeps its own history and callbacks."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from skorch.callbacks import EpochScoring

from skens.nets._batches import Batch
from skens.nets._run import Run, unless_stopped
from skens.nets._seeds import seeded
from skens.nets._step import Step
from skens.nets._tensors import map_tensors
from skens.training._engines import Engine

_GATHERED_VALUES = 2**19


def train_in_lockstep(runs: Sequence[Run], make_engine: Callable[[Sequence[Run]], Engine]) -> None:
    """Train until every member has ended. One that stops early leaves the others to go on."""
    _keep_freed_memory()
    with seeded(runs[0].noise_seed, runs[0].net.device):
        active = [run for run in runs if not run.finished]
        while active:
            engine = make_engine(active)
            while all(going := _epoch(engine)):
                pass
            engine.store(whole=True)
            active = [] if engine.shared else list(itertools.compress(active, going))
        for run in runs:
            run.end()


def _keep_freed_memory() -> None:
    """Spare each step some hundred page faults, which are a large part of its time.

    glibc hands freed memory back to the system, unless it has seen a larger block freed before (of
    up to 32 MiB). This block is never touched, so it costs nothing here or elsewhere.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)


def _epoch(engine: Engine) -> list[bool]:
    """Run one epoch, and say for each member whether it goes on."""

    def passes() -> None:
        for run in engine.runs:
            run.begin_epoch()
        engine.read_settings()
        _Pass(engine, training=True).run()
        if engine.runs[0].validation is not None:
            with torch.no_grad():
                _Pass(engine, training=False).run()

    if not unless_stopped(passes):
        return [False] * len(engine.runs)
    engine.store(whole=False)
    return [run.end_epoch() for run in engine.runs]


class _Pass:
    """The training or the validation part of an epoch."""

    def __init__(self, engine: Engine, *, training: bool) -> None:
        self.engine, self.training = engine, training
        self.runs, self.lead = engine.runs, engine.runs[0]
        self.nets = [run.net for run in self.runs]
        self.prefix = "train" if training else "valid"
        self.scored = any(
            isinstance(callback, EpochScoring) and callback.on_train == training
            for _, callback in self.lead.listeners
        )

    def run(self) -> None:
        self.engine.set_mode(self.training)
        results = []
        limit = self.lead.steps_left if self.training else None
        for batch in itertools.islice(self._batches(), limit):
            batch = self.lead.prepared(batch, training=self.training)
            if self.engine.per_batch:
                results.append(self._announced_step(batch))
            else:
                step, losses = self._step(batch)
                seen = (step.y, step.prediction.detach()) if self.scored else None
                results.append((losses, step.output.shape[1], seen))
            if self.training and any([run.count_step() for run in self.runs]):  # noqa: C419
                self.engine.store(whole=True)
                for run in self.runs:
                    run.keep()
        if not self.engine.per_batch:
            self._record(results)
        for net in self.nets:
            net.history.record(f"{self.prefix}_batch_count", len(results))

    def _batches(self) -> Iterator[Batch]:
        own: list[Any] = [run.training if self.training else run.validation for run in self.runs]
        if self.engine.shared:
            yield from own[0]
            return
        orders = np.stack([batches.order() for batches in own])
        scales = np.array([[batches.weight_scale] for batches in own])
        # Small batches of one size are gathered several at a time, as (batch, member, row).
        row_size = len(own) * own[0].data.inputs.row_size
        for size, equal in itertools.groupby(own[0].bounds, key=lambda ends: ends[1] - ends[0]):
            starts = [start for start, _ in equal]
            count = max(1, _GATHERED_VALUES // (size * row_size))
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

    def _step(self, batch: Batch) -> tuple[Step, torch.Tensor]:
        """Take a step, and give each member's loss."""
        engine, evaluations = self.engine, []

        def evaluate() -> torch.Tensor:
            step = Step(
                self.nets,
                self.lead.head,
                batch,
                engine.forward(batch.X),
                engine.forward,
                training=self.training,
                stacked=True,
                shared=engine.shared,
            )
            losses = self.lead.plan.loss(step)
            evaluations.append((step, losses.detach().expand(len(self.nets))))
            if self.training:
                losses.backward(torch.ones_like(losses))
            return losses

        if self.training:
            engine.step(evaluate, (batch.X, batch.y), self.lead.factor())
        else:
            evaluate()
        return evaluations[0]

    def _announced_step(self, batch: Batch) -> Any:
        """A step with all the events and records of skorch's own loop."""
        pairs = [self._own((batch.X, batch.y), index) for index in range(len(self.runs))]
        for run, pair in zip(self.runs, pairs, strict=True):
            run.tell("on_batch_begin", batch=pair, training=self.training)
        step, losses = self._step(batch)
        own = zip(self.runs, pairs, losses, step.prediction.detach(), strict=True)
        for run, pair, loss, y_pred in own:
            run.net.history.record_batch(f"{self.prefix}_loss", loss.item())
            run.net.history.record_batch(f"{self.prefix}_batch_size", len(y_pred))
            run.tell("on_batch_end", batch=pair, training=self.training, loss=loss, y_pred=y_pred)
        self.engine.read_settings()

    def _own(self, values: Any, index: int) -> Any:
        return values if self.engine.shared else map_tensors(lambda x: x[index], values)

    def _record(self, results: list[Any]) -> None:
        """Write the whole pass into the histories, and show it to scorers as one batch."""
        losses, sizes, seen = zip(*results, strict=True)
        loss_key, size_key = f"{self.prefix}_loss", f"{self.prefix}_batch_size"
        for net, own in zip(self.nets, torch.stack(losses, dim=1).tolist(), strict=True):
            records = [{loss_key: loss, size_key: n} for loss, n in zip(own, sizes, strict=True)]
            net.history[-1]["batches"] += records
        if not self.scored:
            return
        ys, predictions = (torch.cat(parts, dim=1) for parts in zip(*seen, strict=True))
        for run, y, y_pred in zip(self.runs, ys, predictions, strict=True):
            for _, callback in run.listeners:
                if isinstance(callback, EpochScoring):
                    callback.on_batch_end(run.net, (None, y), y_pred, training=self.training)
