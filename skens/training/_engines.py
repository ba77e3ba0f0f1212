"""Two ways to run members side by side: as one stack, or each by its own net."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from skorch.callbacks import EpochScoring, GradientNormClipping, LRScheduler

from skens.nets._precision import mixed
from skens.nets._run import Run
from skens.nets._step import Outputs, split_output
from skens.nets._tensors import map_tensors
from skens.training._optimizer import StackedOptimizer
from skens.training._stack import Stack


class Engine(ABC):
    """The forward pass and the optimizer step for the nets of some `runs`."""

    per_batch: bool  # whether callbacks must hear of each batch as it happens

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.shared = runs[0].plan.together  # whether X lacks the axis of members

    @abstractmethod
    def set_mode(self, training: bool) -> None:
        """Switch between training and evaluation."""

    @abstractmethod
    def forward(self, X: Any) -> Outputs:
        """The members' outputs, with a first axis of members."""

    @abstractmethod
    def step(self, backward: Callable[[], Any], pair: Any, factor: float | None) -> None:
        """Take one step on the gradients that `backward` leaves, for the batch `pair`."""

    def read_settings(self) -> None:  # noqa: B027
        """Take over what callbacks have changed in the nets' optimizers."""

    def store(self, *, whole: bool) -> None:  # noqa: B027
        """Bring the nets' weights up to date; if `whole`, their optimizers too."""


class StackedEngine(Engine):
    """One stack and one optimizer for all members."""

    def __init__(self, runs: Sequence[Run], kind: type[Stack]) -> None:
        super().__init__(runs)
        nets = [run.net for run in runs]
        self._stack = kind([net.module_ for net in nets])
        self._forward = mixed(self._stack, runs[0].precision, nets[0].device)
        self._optimizer = StackedOptimizer(
            [net.optimizer_ for net in nets],
            [dict(net.module_.named_parameters()) for net in nets],
            self._stack.slots,
        )
        callbacks = [callback for _, callback in runs[0].listeners]
        self._clips = [
            (callback.gradient_clip_value, float(callback.gradient_clip_norm_type))
            for callback in callbacks
            if isinstance(callback, GradientNormClipping)
            and callback.gradient_clip_value is not None
        ]
        self.per_batch = any(
            isinstance(c, LRScheduler) and c.step_every != "epoch" for c in callbacks
        )
        self._weights_are_read = any(map(_reads_weights, callbacks))

    def set_mode(self, training: bool) -> None:
        """Switch between training and evaluation."""
        self._stack.train(training)
        self.runs[0].net.criterion_.train(training)

    def forward(self, X: Any) -> Outputs:
        """The members' outputs."""
        if self.shared:
            X = map_tensors(lambda x: x.expand(len(self.runs), *x.shape), X)
        output = self._forward(X)
        return output.flatten(1) if self.runs[0].head.flat else output, ()

    def step(self, backward: Callable[[], Any], pair: Any, factor: float | None) -> None:
        """Take one step."""
        self._optimizer.zero_grad()
        backward()
        for clip in self._clips:
            self._optimizer.clip(*clip)
        self._optimizer.step(factor)

    def read_settings(self) -> None:
        """Take over the nets' learning rates."""
        self._optimizer.read_settings()

    def store(self, *, whole: bool) -> None:
        """Copy the stack into the nets, as far as anything will look at it."""
        if whole or self._weights_are_read:
            self._stack.store()
        if whole:
            self._optimizer.store()


def _reads_weights(callback: Any) -> bool:
    if isinstance(callback, LRScheduler):
        return callable(callback.monitor)
    return isinstance(callback, EpochScoring) or getattr(callback, "load_best", False)


class LoopedEngine(Engine):
    """Each net's own module, optimizer and callbacks, for members that one loss joins."""

    per_batch = True

    def __init__(self, runs: Sequence[Run]) -> None:
        super().__init__(runs)
        self._infers = [mixed(run.net.infer, run.precision, run.net.device) for run in runs]
        self._optimizers = [optimizer for run in runs for optimizer in run.optimizers]
        step = inspect.signature(type(self._optimizers[0]).step).parameters.get("closure")
        self._needs_closure = step is not None and step.default is step.empty

    def set_mode(self, training: bool) -> None:
        """Switch between training and evaluation."""
        for run in self.runs:
            for name, part in vars(run.net).items():
                if name.endswith("_") and isinstance(part, torch.nn.Module):
                    part.train(training)

    def forward(self, X: Any) -> Outputs:
        """The members' outputs."""
        outputs = [split_output(infer(X)) for infer in self._infers]
        return torch.stack([first for first, _ in outputs]), [rest[0] for _, rest in outputs]

    def step(self, backward: Callable[[], Any], pair: Any, factor: float | None) -> None:
        """Take one step. An optimizer such as L-BFGS takes its own, with the others held still."""

        def closure() -> torch.Tensor:
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            loss = backward()
            for run in self.runs:
                weights = list(run.net.get_all_learnable_params())
                run.tell("on_grad_computed", named_parameters=weights, batch=pair, training=True)
            return loss

        for run in self.runs:
            run.apply_rates(factor)
        if not self._needs_closure:
            closure()
        for optimizer in self._optimizers:
            optimizer.step(*[closure] * self._needs_closure)  # type: ignore[arg-type]
