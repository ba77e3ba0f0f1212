"""An `Engine` runs the batches of an epoch. `SkorchEngine` does so for one net."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from skens._training._adapter import NetAdapter
from skens._training._batches import Batch
from skens._training._optimizer import fusable_groups, fused
from skens._training._plan import Plan
from skens._training._precision import mixing
from skens._training._skorch import temporarily
from skens._training._step import Step, split_output, takes_one_output
from skens._utils._typing import TensorTree

Given = Iterable[Batch] | None


class Engine(ABC):
    """The part of training that differs between one net and several."""

    def __init__(self, members: Sequence[NetAdapter]) -> None:
        self.members = members

    @abstractmethod
    def run_pass(
        self, after_batch: Callable[[], None], batches: Given = None, *, training: bool
    ) -> None:
        """Run an epoch's training or validation batches, and record them in the histories.

        The caller may load the `batches` itself, and give them in several calls.
        """

    def store(self) -> None:  # noqa: B027
        """Bring the nets' weights and optimizers up to date."""

    def close(self) -> None:  # noqa: B027
        """Release what must not outlive the training."""

    def begin_validation(self) -> None:
        """Load the weights that are to be validated."""
        for member in self.members:
            member.begin_validation()

    def end_epoch(self) -> list[bool]:
        """End each member's epoch, and return whether it continues."""
        return [member.end_epoch() for member in self.members]


class SkorchEngine(Engine):
    """One net, through skorch's own `run_single_epoch` and `train_step` and all its callbacks.

    With `fuse`, Adam takes its fused step, which needs gradients as autograd lays them out.
    """

    def __init__(self, members: Sequence[NetAdapter], *, fuse: bool = False) -> None:
        super().__init__(members)
        self._fuse = fuse

    def run_pass(
        self, after_batch: Callable[[], None], batches: Given = None, *, training: bool
    ) -> None:
        """Run an epoch's training or validation batches."""
        (member,) = self.members
        net, source = member.net, member.batches(training=training) if batches is None else batches
        take_step = net.train_step if training else net.validation_step
        groups = fusable_groups(net.optimizer_) if self._fuse and training else []
        current: list[Any] = []  # the batch, and the input that the module gets

        def pairs() -> Iterator[tuple[TensorTree, TensorTree]]:
            for batch in itertools.islice(source, member.steps_left if training else None):
                current[:] = member.prepare(batch, training=training)
                if training:
                    member.set_rates(member.rate_factor())
                yield current[1], current[0].y
                if training and member.count_step():
                    member.take_snapshot()
                after_batch()

        def step(pair: tuple[TensorTree, TensorTree], **fit_params: Any) -> dict[str, Any]:
            plain = type(member.plan).loss is Plan.loss and current[0].weights is None
            with mixing(net, member.precision), fused(groups):
                if plain and not (member.head.several and takes_one_output(net)):
                    return take_step(pair, **fit_params)
                action = functools.partial(take_step, pair, **fit_params)
                return _step_with_plan(member, action, current[0], current[1], training)

        with member.active_callbacks():
            prefix = "train" if training else "valid"
            net.run_single_epoch(pairs(), training=training, prefix=prefix, step_fn=step)


def _step_with_plan(
    member: NetAdapter,
    take_step: Callable[[], dict[str, Any]],
    batch: Batch,
    module_input: TensorTree,
    training: bool,
) -> dict[str, Any]:
    """Take the net's own step, with the plan's loss standing in for its `get_loss`."""
    net, steps = member.net, []

    def get_loss(y_pred: Any, y_true: Any, X: Any = None, *_: Any, **__: Any) -> torch.Tensor:
        seen = batch._replace(y=y_true)
        if X is not None and X is not module_input:  # the net's own step has changed the input
            seen = seen._replace(X=X, rows=None)
        step = Step(
            [net],
            member.head,
            seen,
            split_output(y_pred),
            lambda X: split_output(net.infer(X)),
            training=training,
        )
        steps.append(step)
        return member.plan.loss(step)

    with temporarily(net, get_loss=get_loss):
        result = take_step()
    if not steps:
        raise ValueError(
            f"The step of {type(net).__name__} does not call self.get_loss, so neither the "
            "strategy's loss nor sample_weight can reach it. Compute the loss with get_loss."
        )
    changed = steps[0]._prediction is not steps[0].output
    return {**result, "y_pred": steps[0]._prediction} if changed else result
