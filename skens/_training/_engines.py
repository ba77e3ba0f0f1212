"""Ways to run members side by side: as one stack, or each by its own net."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import accuracy_score
from skorch import NeuralNet
from skorch.callbacks import EpochScoring, GradientNormClipping, LRScheduler
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from skens._stack._chain import ChainStack
from skens._stack._links import cross_entropy
from skens._stack._stack import Stack
from skens._stack._verify import has_hooks
from skens._training._batches import Batch
from skens._training._graphs import Replayed
from skens._training._optimizer import StackedOptimizer
from skens._training._plan import Plan
from skens._training._precision import mixed
from skens._training._run import Run
from skens._training._step import Outputs, Step, split_output
from skens._utils._tensors import map_tensors


class Outcome(NamedTuple):
    """What a batch gave, outside any graph and with a first axis of members."""

    losses: torch.Tensor
    prediction: torch.Tensor


class Engine(ABC):
    """The forward pass and the optimizer step for the nets of some `runs`."""

    per_batch = True  # whether callbacks must hear of each batch as it happens
    losses_are_read = True  # whether they may then look at its loss

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.lead = runs, runs[0]
        self.nets = [run.net for run in runs]
        self.shared = self.lead.plan.together or len(runs) == 1  # a batch has no axis of members
        self.training = True

    def set_mode(self, training: bool) -> None:
        """Switch between training and evaluation."""
        self.training = training

    @abstractmethod
    def step(self, batch: Batch) -> Outcome:
        """Judge a batch, and in training take a step on it."""

    def read_settings(self) -> None:  # noqa: B027
        """Take over what callbacks have changed in the nets' optimizers."""

    def store(self) -> None:  # noqa: B027
        """Bring the nets' weights and optimizers up to date."""

    def begin_validation(self) -> None:
        """Give the members the weights that are to be validated."""
        for run in self.runs:
            run.begin_validation()

    def end_epoch(self) -> list[bool]:
        """End each member's epoch, and say whether it goes on."""
        return [run.end_epoch() for run in self.runs]

    def for_each_member(self, tensors: Any) -> Any:
        """A part of a batch, with a first axis of members."""
        if not self.shared:
            return tensors
        return map_tensors(lambda x: x.expand(len(self.runs), *x.shape), tensors)

    @abstractmethod
    def _forward(self, X: Any) -> Outputs:
        """The members' outputs, with a first axis of members."""

    def _evaluate(self, batch: Batch) -> Outcome:
        """Compute the plan's loss, and in training leave its gradients on the weights."""
        batch, X = self.lead.prepared(batch, training=self.training)
        step = Step(
            self.nets,
            self.lead.head,
            batch,
            self._forward(X),
            self._forward,
            training=self.training,
            stacked=True,
            shared=self.shared,
        )
        losses = self.lead.plan.loss(step)
        if self.training:
            losses.backward(torch.ones_like(losses))
        return Outcome(losses.detach().expand(len(self.nets)), step.prediction.detach())


class StackedEngine(Engine):
    """One stack and one optimizer for all members.

    With `replay`, the stack is on a GPU, and its passes may be replayed from CUDA graphs.
    """

    def __init__(
        self, runs: Sequence[Run], make_stack: Callable[[list[nn.Module]], Stack], *, replay: bool
    ) -> None:
        super().__init__(runs)
        self._stack = make_stack([net.module_ for net in self.nets])
        self._module = mixed(self._stack, self.lead.precision, self.lead.net.device)
        self._optimizer = StackedOptimizer(
            [net.optimizer_ for net in self.nets],
            [dict(net.module_.named_parameters()) for net in self.nets],
            self._stack.slots,
            self.lead.step,
        )
        callbacks = [callback for _, callback in self.lead.listeners]
        self._clips = [
            (callback.gradient_clip_value, float(callback.gradient_clip_norm_type))
            for callback in callbacks
            if isinstance(callback, GradientNormClipping)
            and callback.gradient_clip_value is not None
        ]
        stepwise = [c for c in callbacks if isinstance(c, LRScheduler) and c.step_every != "epoch"]
        self.per_batch = bool(stepwise)
        self.losses_are_read = any(map(_may_read_losses, stepwise))
        self._weights_are_read = any(map(_reads_weights, callbacks))
        self._by_hand = isinstance(self._stack, ChainStack) and _is_plain_cross_entropy(self.lead)
        weights = [slot.tensor for slot in self._stack.slots.values() if slot.tensor.requires_grad]
        self._replayed = Replayed(weights) if replay else None

    def set_mode(self, training: bool) -> None:
        """Switch between training and evaluation."""
        super().set_mode(training)
        self._stack.train(training)
        self.lead.net.criterion_.train(training)

    def step(self, batch: Batch) -> Outcome:
        """Judge a batch, and in training take a step on it."""
        if self._replayed is None:
            outcome = self._passes(batch)
        else:
            outcome = self._replayed.run(self._passes, batch, self.training)
        if self.training:
            self._optimizer.step(self.lead.factor())
        return outcome

    def _passes(self, batch: Batch) -> Outcome:
        """All of a step but the optimizer's part, whose settings may change from step to step."""
        self._optimizer.zero_grad()
        outcome = self._evaluate_by_hand(batch) if self._by_hand else self._evaluate(batch)
        for clip in self._clips if self.training else ():
            self._optimizer.clip(*clip)
        return outcome

    def _forward(self, X: Any) -> Outputs:
        if self.shared:  # each member gets a copy, since a module may change its input in place
            X = map_tensors(torch.Tensor.contiguous, self.for_each_member(X))
        output = self._module(X)
        return output.reshape(len(output), -1) if self.lead.head.flat else output, ()

    @torch.no_grad()
    def _evaluate_by_hand(self, batch: Batch) -> Outcome:
        assert isinstance(self._stack, ChainStack)
        X, y, weights = self.for_each_member(batch[:3])
        logits, backward = self._stack.run(X)
        losses, gradient = cross_entropy(logits, y, weights)
        if self.training:
            backward(gradient)
        return Outcome(losses, logits.mT)

    def read_settings(self) -> None:
        """Take over the nets' learning rates."""
        self._optimizer.read_settings()

    def store(self) -> None:
        """Copy the stack and its optimizer into the nets."""
        self._stack.store()
        self._optimizer.store()

    def begin_validation(self) -> None:
        """Give the members, and so the stack, the weights that are to be validated."""
        if self.lead.stopping is not None:
            self._stack.store()
            super().begin_validation()
            self._stack.load()

    def end_epoch(self) -> list[bool]:
        """End each member's epoch, with its weights up to date if a callback will look at them."""
        averaged = self.lead.stopping is not None
        if self._weights_are_read and not averaged:
            self._stack.store()
        with _quick_accuracy(self.runs):
            going = super().end_epoch()
        if averaged:
            self._stack.load()
        return going


@contextmanager
def _quick_accuracy(runs: Sequence[Run]) -> Iterator[None]:
    """Spare skorch's default score scikit-learn's checks, which can outlast a member's epoch."""
    scorers = [
        callback
        for run in runs
        for _, callback in run.listeners
        if isinstance(callback, EpochScoring)
        and callback.scoring_ == "accuracy"
        and run.head.task == "multiclass"
    ]
    for callback in scorers:
        callback.scoring_ = _accuracy
    try:
        yield
    finally:
        for callback in scorers:
            callback.scoring_ = "accuracy"


def _accuracy(net: NeuralNet, X: Any, y: Any) -> float:
    predicted, y = net.predict(X), np.asarray(y)
    return float(
        np.mean(predicted == y) if predicted.shape == y.shape else accuracy_score(y, predicted)
    )


def _may_read_losses(scheduler: LRScheduler) -> bool:
    policy = scheduler.policy_
    return not isinstance(policy, type) or issubclass(policy, ReduceLROnPlateau)


def _reads_weights(callback: Any) -> bool:
    if isinstance(callback, LRScheduler):
        return callable(callback.monitor)
    return isinstance(callback, EpochScoring) or getattr(callback, "load_best", False)


def _is_plain_cross_entropy(run: Run) -> bool:
    criterion = run.net.criterion_
    return (
        type(run.plan).loss is Plan.loss
        and type(criterion) is nn.CrossEntropyLoss
        and run.head.task == "multiclass"
        and (criterion.weight, criterion.reduction, criterion.label_smoothing) == (None, "mean", 0)
        and criterion.ignore_index < 0
        and not has_hooks(criterion)
    )


class LoopedEngine(Engine):
    """Each net's own module, optimizer and callbacks, for members that one loss joins."""

    def __init__(self, runs: Sequence[Run]) -> None:
        super().__init__(runs)
        self._infers = [mixed(run.net.infer, run.precision, run.net.device) for run in runs]
        self._optimizers = [optimizer for run in runs for optimizer in run.optimizers]
        step = inspect.signature(type(self._optimizers[0]).step).parameters.get("closure")
        self._needs_closure = step is not None and step.default is step.empty

    def set_mode(self, training: bool) -> None:
        """Switch between training and evaluation."""
        super().set_mode(training)
        for net in self.nets:
            for name, part in vars(net).items():
                if name.endswith("_") and isinstance(part, nn.Module):
                    part.train(training)

    def _forward(self, X: Any) -> Outputs:
        outputs = [split_output(infer(map_tensors(torch.clone, X))) for infer in self._infers]
        return torch.stack([first for first, _ in outputs]), [rest[0] for _, rest in outputs]

    def step(self, batch: Batch) -> Outcome:
        """Take one step. An optimizer such as L-BFGS takes its own, with the others held still."""
        if not self.training:
            return self._evaluate(batch)
        outcomes = []

        def closure() -> torch.Tensor:
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            outcomes.append(self._evaluate(batch))
            for run in self.runs:
                weights = list(run.net.get_all_learnable_params())
                run.tell(
                    "on_grad_computed", named_parameters=weights, batch=batch[:2], training=True
                )
            return outcomes[-1].losses[0]

        for run in self.runs:
            run.apply_rates(self.lead.factor())
        if not self._needs_closure:
            closure()
        for optimizer in self._optimizers:
            optimizer.step(*[closure] * self._needs_closure)  # type: ignore[arg-type]
        return outcomes[0]
