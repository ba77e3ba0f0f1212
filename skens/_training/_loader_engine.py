"""`LoaderEngine`: one data loader feeds a stack, or all members that share their batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.nn.utils.rnn import PackedSequence

from skens._stack._program import NotStackableError
from skens._training._adapter import NetAdapter
from skens._training._batches import Batch
from skens._training._engine import Engine, Given, SkorchEngine
from skens._training._loading import LoaderBatches, load_steps
from skens._training._lockstep import refuse_fallback
from skens._training._loop import MakeEngine
from skens._utils._interrupt import stoppable_by_callbacks
from skens._utils._tensors import map_tensors
from skens._utils._typing import TensorTree

_Step = dict[NetAdapter, Batch | None]  # None for a member whose sampler has no more batches


class LoaderEngine(Engine):
    """Loads each step's batches, and gives them to the engine of each of `groups` in turn.

    If the batches of a stack's members turn out to differ in shape, the members take that step and
    all later ones alone; with `must_stack` that is an error.
    """

    def __init__(
        self,
        members: Sequence[NetAdapter],
        *,
        groups: Sequence[tuple[Sequence[NetAdapter], MakeEngine]],
        must_stack: bool,
    ) -> None:
        super().__init__(members)
        parts = (([each for each in group if each in members], make) for group, make in groups)
        self._engines = [make_engine(part) for part, make_engine in parts if part]
        self._must_stack = must_stack
        self._stopped: set[Engine] = set()  # by a callback, inside an epoch

    def run_pass(
        self, after_batch: Callable[[], None], batches: Given = None, *, training: bool
    ) -> None:
        """Run an epoch's training or validation batches, which this engine always loads itself."""
        sides = [member.batches(training=training) for member in self.members]
        if not isinstance(sides[0], LoaderBatches):
            for engine in self._running(training):
                engine.run_pass(after_batch, training=training)
            return
        steps = (dict(zip(self.members, each, strict=True)) for each in load_steps(sides))
        left_over: list[_Step] = []
        while self._running(training):
            if (step := left_over.pop() if left_over else next(steps, None)) is None:
                break
            for engine, batch in self._batches(step, training):
                # An engine that is alone runs on, so that it needn't wait for a GPU in each step.
                more = _stackable(engine, steps, left_over) if len(self._engines) == 1 else ()
                with stoppable_by_callbacks() as stops:
                    engine.run_pass(after_batch, itertools.chain([batch], more), training=training)
                self._stopped.update([engine] * len(stops))
        prefix = "train" if training else "valid"
        for history in (member.net.history for member in self.members):
            count = sum(f"{prefix}_batch_size" in record for record in history[-1]["batches"])
            history.record(f"{prefix}_batch_count", count)

    def _running(self, training: bool) -> list[Engine]:
        return [
            engine
            for engine in self._engines
            if engine not in self._stopped and not (training and engine.members[0].steps_left == 0)
        ]

    def _batches(self, step: _Step, training: bool) -> list[tuple[Engine, Batch]]:
        """Each engine's batch. A stack that can't take its own is dissolved first."""
        batches = []
        for engine in self._running(training):
            try:
                batch = _batch_for(engine, step, copy=len(self._engines) > 1)
            except NotStackableError as error:
                self._dissolve(engine, str(error))
                return self._batches(step, training)
            if batch is not None:
                batches.append((engine, batch))
        return batches

    def _dissolve(self, engine: Engine, reason: str) -> None:
        engine.store()
        engine.close()
        if self._must_stack:
            raise refuse_fallback(reason)
        position = self._engines.index(engine)
        self._engines[position : position + 1] = (SkorchEngine([each]) for each in engine.members)
        for member in engine.members:
            member.stacked, member.fallback_reason = False, member.fallback_reason or reason

    def store(self) -> None:
        """Bring the nets' weights and optimizers up to date."""
        for engine in self._engines:
            engine.store()

    def close(self) -> None:
        """Release what must not outlive the training."""
        for engine in self._engines:
            engine.close()

    def begin_validation(self) -> None:
        """Load the weights that are to be validated."""
        for engine in self._running(training=False):
            engine.begin_validation()

    def end_epoch(self) -> list[bool]:
        """End each member's epoch, and return whether it continues."""
        continuing: dict[NetAdapter, bool] = {}
        for engine in self._running(training=False):
            continuing.update(zip(engine.members, engine.end_epoch(), strict=True))
        return [continuing.get(member, False) for member in self.members]


def _stackable(engine: Engine, steps: Iterator[_Step], left_over: list[_Step]) -> Iterator[Batch]:
    """Yield the engine's batches up to a step that it can't take, which goes into `left_over`."""
    for step in steps:
        try:
            batch = _batch_for(engine, step, copy=False)
        except NotStackableError:
            left_over.append(step)
            return
        if batch is not None:
            yield batch


def _batch_for(engine: Engine, step: _Step, *, copy: bool) -> Batch | None:
    """The batch as the engine takes it. A `copy` may be changed in place."""
    batches = [step[member] for member in engine.members]
    if len(batches) == 1:
        return map_tensors(torch.clone, batches[0]) if copy else batches[0]
    return _stacked(batches)


def _stacked(parts: Sequence[TensorTree]) -> TensorTree:
    """Give the members' tensors a member axis. A tensor that all share is not copied."""
    first = parts[0]
    if not isinstance(first, torch.Tensor | Mapping | list | tuple | None):
        raise NotStackableError(
            f"the batches hold a {type(first).__name__}; make the Dataset or collate_fn return "
            "only tensors"
        )
    if isinstance(first, PackedSequence):
        raise NotStackableError(
            "the batches are packed sequences; pad them, and pick each one's last output by its "
            "length"
        )
    if any(_outline(part) != _outline(first) for part in parts if part is not first):
        raise NotStackableError(
            "the members' batches differ in shape, as with a sampler or with padding to the "
            "longest row; pad to one length, or set share_batches=True"
        )
    if isinstance(first, torch.Tensor):
        shared = all(part is first for part in parts)
        return first.expand(len(parts), *first.shape) if shared else torch.stack(list(parts))
    if isinstance(first, Mapping):
        return {key: _stacked([part[key] for part in parts]) for key in first}
    if first is None:
        return None
    items = [_stacked(same) for same in zip(*parts, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def _outline(part: TensorTree) -> object:
    if isinstance(part, torch.Tensor):
        return part.shape, part.dtype
    if isinstance(part, Mapping):
        return set(part)
    return len(part) if isinstance(part, list | tuple) else type(part)
