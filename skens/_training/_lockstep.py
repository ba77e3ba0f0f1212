"""Train members side by side, a batch at a time, while each keeps its own history and callbacks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from sklearn.metrics import accuracy_score
from skorch import NeuralNet
from skorch.callbacks import Callback, EpochScoring, LRScheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from skens._stack._program import NotStackableError
from skens._training._adapter import NetAdapter
from skens._training._batches import Batch, stacked_batches
from skens._training._engine import Engine, Given
from skens._training._skorch import temporarily
from skens._training._steps import LoopedSteps, Outcome, StackedSteps, Steps
from skens._utils._typing import ArrayLike, InputLike


def refuse_fallback(reason: str) -> ValueError:
    """The error for members that must be stacked, and can't be."""
    return ValueError(
        f"vectorize=True, but the members can't be trained in one stack: {reason}. Set "
        "vectorize='auto' to train them one by one."
    )


class LockstepEngine(Engine):
    """Members that take each step at the same time: as one stack, or each with its own module.

    If a stack can't take a training step, the members' own modules take that step and all later
    ones; with `must_stack` that is an error. If it can't validate, they do only that.
    Up to `max_replayed` members may run from CUDA graphs.
    """

    def __init__(
        self, members: Sequence[NetAdapter], *, must_stack: bool = False, max_replayed: int = 0
    ) -> None:
        super().__init__(members)
        self._must_stack, stacked = must_stack, members[0].stacked
        replay = len(members) <= max_replayed
        self._steps: Steps = StackedSteps(members, replay) if stacked else LoopedSteps(members)
        self._looped_validation: Steps | None = None
        self._callbacks = [callback for member in members for _, callback in member.callbacks]
        schedulers = [
            callback
            for callback in self._callbacks
            if isinstance(callback, LRScheduler) and callback.step_every != "epoch"
        ]
        # Where no callback acts on single batches, their events are skipped.
        self._notifies_batches = not stacked or bool(schedulers)
        self._reads_losses = not stacked or any(map(_may_read_losses, schedulers))

    def run_pass(
        self, after_batch: Callable[[], None], batches: Given = None, *, training: bool
    ) -> None:
        """Run an epoch's batches. Results stay on the device until the last is done."""
        members, lead = self.members, self.members[0]
        step = self._notified_step if self._notifies_batches else self._step
        scored = not self._notifies_batches and any(
            isinstance(callback, EpochScoring) and callback.on_train == training
            for callback in self._callbacks
        )
        losses, sizes, seen = [], [], []
        self._steps.begin_pass(training)
        if self._looped_validation is not None and not training:
            self._steps.store_weights()
        batches = self._batches(training) if batches is None else batches
        batches = itertools.islice(batches, lead.steps_left if training else None)
        with torch.set_grad_enabled(training):
            for batch in batches:
                outcome = step(batch)
                losses.append(outcome.losses)
                sizes.append(outcome.prediction.shape[1])
                if scored:
                    seen.append((self._steps.for_each_member(batch.y), outcome.prediction))
                if training and any([member.count_step() for member in members]):  # noqa: C419
                    self.store()
                    for member in members:
                        member.take_snapshot()
                after_batch()
        if self._looped_validation is not None and not training:
            self._steps.load_weights(buffers=True)
        self._record(torch.stack(losses, dim=1).tolist(), sizes)
        if scored:
            self._show_to_scorers(*(torch.cat(parts, 1).cpu() for parts in zip(*seen, strict=True)))

    def _batches(self, training: bool) -> Iterator[Batch]:
        sources = [member.batches(training=training) for member in self.members]
        return iter(sources[0]) if self._steps.shared else stacked_batches(sources)  # type: ignore[arg-type]

    def _step(self, batch: Batch) -> Outcome:
        training = self._steps.training
        try:
            return ((not training and self._looped_validation) or self._steps).step(batch)
        except NotStackableError as error:
            reason = str(error)
        self._steps.store()
        looped = LoopedSteps(self.members)
        looped.begin_pass(training)
        outcome = looped.step(batch)  # which raises if the fault is not the stack's
        if not training:
            self._looped_validation = looped
            return outcome
        self._steps.close()
        self._steps = looped
        if self._must_stack:
            raise refuse_fallback(reason)
        for member in self.members:
            member.stacked, member.fallback_reason = False, member.fallback_reason or reason
        return outcome

    def _key(self, name: str) -> str:
        return f"{'train' if self._steps.training else 'valid'}_{name}"

    def _notified_step(self, batch: Batch) -> Outcome:
        """A step with all the events and records of skorch's own loop."""
        members, training = self.members, self._steps.training
        pairs = [self._steps.of_member(batch[:2], index) for index in range(len(members))]
        for member, pair in zip(members, pairs, strict=True):
            member.notify("on_batch_begin", batch=pair, training=training)
        outcome = self._step(batch)
        if self._reads_losses:
            for member, value in zip(members, outcome.losses.tolist(), strict=True):
                member.net.history.record_batch(self._key("loss"), value)
        for member, pair, loss, y_pred in zip(members, pairs, *outcome, strict=True):
            member.net.history.record_batch(self._key("batch_size"), len(y_pred))
            member.notify("on_batch_end", batch=pair, training=training, loss=loss, y_pred=y_pred)
        self._steps.settings_may_differ = True
        return outcome

    def _record(self, losses: list[list[float]], sizes: list[int]) -> None:
        """Write into the histories what the steps have not."""
        loss_key, size_key = self._key("loss"), self._key("batch_size")
        for member, values in zip(self.members, losses, strict=True):
            records = member.net.history[-1]["batches"]
            if self._notifies_batches:
                for record, loss in zip(records[-len(values) :], values, strict=True):
                    record.setdefault(loss_key, loss)
            else:
                records += [{loss_key: x, size_key: n} for x, n in zip(values, sizes, strict=True)]
            member.net.history.record(self._key("batch_count"), len(values))

    def _show_to_scorers(self, ys: torch.Tensor, predictions: torch.Tensor) -> None:
        """Show the scoring callbacks the whole pass as one batch."""
        training = self._steps.training
        for member, y, y_pred in zip(self.members, ys, predictions, strict=True):
            for _, callback in member.callbacks:
                if isinstance(callback, EpochScoring):
                    callback.on_batch_end(member.net, (None, y), y_pred, training=training)

    def store(self) -> None:
        """Bring the nets' weights and optimizers up to date."""
        self._steps.store()

    def close(self) -> None:
        """Release the stack's CUDA graphs."""
        self._steps.close()

    def begin_validation(self) -> None:
        """Load the weights that are to be validated, also into the stack."""
        if self.members[0].stopping is not None:
            self._steps.store_weights()
            super().begin_validation()
            self._steps.load_weights()

    def end_epoch(self) -> list[bool]:
        """End each member's epoch, with its weights up to date if a callback will look at them."""
        averaged = self.members[0].stopping is not None
        if not averaged and any(map(_reads_weights, self._callbacks)):
            self._steps.store_weights()
        with contextlib.ExitStack() as patches:
            # scikit-learn's checks in skorch's default score can outlast a member's epoch.
            multiclass = self.members[0].head.task == "multiclass"
            for callback in self._callbacks if multiclass and self.members[0].stacked else ():
                if type(callback) is EpochScoring and callback.scoring_ == "accuracy":
                    patches.enter_context(temporarily(callback, scoring_=_accuracy))
            continuing = super().end_epoch()
        if averaged:
            self._steps.load_weights()
        return continuing


def _accuracy(net: NeuralNet, X: InputLike, y: ArrayLike) -> float:
    predicted, y = net.predict(X), np.asarray(y)
    same_shape = predicted.shape == y.shape
    return float(np.mean(predicted == y) if same_shape else accuracy_score(y, predicted))


def _may_read_losses(scheduler: LRScheduler) -> bool:
    policy = scheduler.policy_
    return not isinstance(policy, type) or issubclass(policy, ReduceLROnPlateau)


def _reads_weights(callback: Callback) -> bool:
    if isinstance(callback, LRScheduler):
        return callable(callback.monitor)
    return isinstance(callback, EpochScoring) or getattr(callback, "load_best", False)
