"""One step of several members: forward pass, the plan's loss, backward pass and optimizer."""

from __future__ import annotations

import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from skens._stack._kernels import Kernel
from skens._stack._links import cross_entropy
from skens._stack._program import NotStackableError
from skens._stack._stack import Stack
from skens._stack._state import ModuleState, restored_on_error
from skens._training._adapter import NetAdapter
from skens._training._batches import Batch
from skens._training._graphs import GraphRunner
from skens._training._optimizer import StackedOptimizer
from skens._training._plan import Plan
from skens._training._precision import autocast, mixed
from skens._training._step import (
    Outputs,
    Step,
    has_stock_criterion,
    have_same_loss,
    member_copy,
    split_output,
    takes_one_output,
)
from skens._utils._checks import first_line
from skens._utils._tensors import map_tensors
from skens._utils._typing import TensorTree


class Outcome(NamedTuple):
    """The result of a step, detached and with a member axis."""

    losses: torch.Tensor
    prediction: torch.Tensor


class Steps(ABC):
    """Takes the steps of some members. The methods that store and load matter only to a stack."""

    def __init__(self, members: Sequence[NetAdapter]) -> None:
        self.members, self.lead = members, members[0]
        self.nets = [member.net for member in members]
        self.shared = self.lead.plan.together or len(members) == 1  # batches have no member axis
        self.training = self.settings_may_differ = True
        self._same_loss = have_same_loss(self.nets)

    def begin_pass(self, training: bool) -> None:
        """Switch between training and validation."""
        self.training, self.settings_may_differ = training, True
        for net in self.nets:
            if isinstance(net.criterion_, nn.Module):
                net.criterion_.train(training)

    @abstractmethod
    def step(self, batch: Batch) -> Outcome:
        """Compute the loss on a batch, and in training update the weights."""

    def store(self) -> None:  # noqa: B027
        """Bring the nets' modules and optimizers up to date."""

    def store_weights(self) -> None:  # noqa: B027
        """Bring the nets' modules up to date."""

    def load_weights(self, *, buffers: bool = False) -> None:  # noqa: B027
        """Continue from the weights in the nets' modules."""

    def close(self) -> None:  # noqa: B027
        """Release what must not outlive the training."""

    def for_each_member(self, part: TensorTree) -> TensorTree:
        """A part of a batch, with a member axis."""
        if not self.shared:
            return part
        return map_tensors(lambda x: x.expand(len(self.members), *x.shape), part)

    def of_member(self, part: TensorTree, index: int) -> TensorTree:
        """One member's share of a part of a batch."""
        return part if self.shared else map_tensors(operator.itemgetter(index), part)

    def _loss(
        self, batch: Batch, outputs: Outputs, forward: Callable[[TensorTree], Outputs]
    ) -> tuple[torch.Tensor, Outcome]:
        """The plan's loss, and the outcome of the step."""
        step = Step(
            *(self.nets, self.lead.head, batch, outputs, forward),
            training=self.training,
            stacked=True,
            shared=self.shared,
            same_loss=self._same_loss,
        )
        loss = self.lead.plan.loss(step)
        return loss, Outcome(loss.detach().expand(len(self.nets)), step._prediction.detach())


class StackedSteps(Steps):
    """One `Stack` and one optimizer for all members. With `replay`, from CUDA graphs if it can."""

    def __init__(self, members: Sequence[NetAdapter], replay: bool) -> None:
        super().__init__(members)
        self._stack = Stack([member.recorder for member in members])
        self._optimizer = StackedOptimizer(members, self._stack.tensors)
        self._loss_by_hand = self._same_loss and _is_plain_cross_entropy(self.lead)
        self._needs_all_outputs = self.lead.head.several and not all(
            map(takes_one_output, self.nets)
        )
        # A criterion of the user's may count its calls, and a step that fails is taken again.
        self._criteria = [
            ModuleState(net.criterion_) for net in self.nets if not has_stock_criterion(net)
        ]
        weights = [tensor for tensor in self._stack.tensors if tensor.requires_grad]
        self._graphs = GraphRunner(weights) if replay else None

    def step(self, batch: Batch) -> Outcome:
        """Take a step; or raise `NotStackableError`, and leave all as it was before."""
        if self.training and self.settings_may_differ:
            self._optimizer.read_settings()
            self.settings_may_differ = False
        outcome = self._stack.attempt(functools.partial(self._passes, batch))
        if self.training:
            self._optimizer.step(self.lead.rate_factor())
        return outcome

    def _passes(self, batch: Batch) -> Outcome:
        kernel = self._record(self.lead.prepare(batch, training=self.training)[0].X)
        if self._graphs is None or self._stack.varies or not kernel.is_on_gpu:
            with restored_on_error(self._criteria):
                return self._compute_gradients(kernel, batch)
        return self._graphs.run(
            functools.partial(self._compute_gradients, kernel), batch, key=kernel
        )

    def _record(self, X: TensorTree) -> Kernel:
        with autocast(self.lead.precision, self.lead.device):
            return self._stack.record(self.for_each_member(X), training=self.training)

    def _forward(self, X: TensorTree, kernel: Kernel | None = None) -> Outputs:
        kernel, head = kernel or self._record(X), self.lead.head
        forward = kernel.all_outputs if self._needs_all_outputs else kernel
        output = mixed(forward, self.lead.precision, self.lead.device)(self.for_each_member(X))
        first, (others,) = split_output(output)
        extras = [] if others is None else [member_copy(others, i) for i in range(len(first))]
        return first.reshape(len(first), -1) if head.flat else first, extras

    def _compute_gradients(self, kernel: Kernel, batch: Batch) -> Outcome:
        """All of a step but the optimizer's part, whose settings may change from step to step."""
        self._optimizer.zero_grad()
        if self._loss_by_hand and not batch.y.is_floating_point():  # mixed labels are floats
            X, y, weights = self.for_each_member(batch[:3])
            logits, backward = kernel.forward(X)
            losses, gradient = cross_entropy(logits, y, weights)
            outcome = Outcome(losses, logits.mT)
        else:
            batch, X = self.lead.prepare(batch, training=self.training)
            loss, outcome = self._loss(batch, self._forward(X, kernel), self._forward)
            backward, gradient = loss.backward, torch.ones_like(loss)
        try:
            if self.training:
                backward(gradient)
        except RuntimeError as error:  # a true fault shows again when they run one by one
            raise NotStackableError(
                f"the backward pass fails in a stack ({first_line(error)}); avoid in-place "
                "operations in the module and the criterion"
            ) from error
        if self.training:
            self._optimizer.clip_gradients()
        return outcome

    def store(self) -> None:
        """Copy the stack and its optimizer's state into the nets."""
        self._stack.store()
        self._optimizer.store()

    def store_weights(self) -> None:
        """Copy the stack into the nets' modules."""
        self._stack.store()

    def load_weights(self, *, buffers: bool = False) -> None:
        """Copy the modules' weights into the stack."""
        self._stack.load(buffers=buffers)

    def close(self) -> None:
        """Release the CUDA graphs, and the gradients that lie in their memory."""
        self._optimizer.zero_grad()
        if self._graphs is not None:
            self._graphs.close()


def _is_plain_cross_entropy(member: NetAdapter) -> bool:
    criterion = member.net.criterion_
    return (
        type(member.plan).loss is Plan.loss
        and type(criterion) is nn.CrossEntropyLoss
        and member.precision is None
        and member.head.task == "multiclass"
        and (criterion.weight, criterion.reduction, criterion.label_smoothing) == (None, "mean", 0)
        and criterion.ignore_index < 0
    )


class LoopedSteps(Steps):
    """Each net's own module, optimizer and callbacks, one after another."""

    def __init__(self, members: Sequence[NetAdapter]) -> None:
        super().__init__(members)
        self._infers = [mixed(m.net.infer, m.precision, m.device) for m in members]
        self._optimizers = [optimizer for member in members for optimizer in member.optimizers]
        step = inspect.signature(type(self._optimizers[0]).step).parameters.get("closure")
        self._needs_closure = step is not None and step.default is step.empty

    def _forward(self, X: TensorTree) -> Outputs:
        outputs = [
            split_output(infer(map_tensors(torch.clone, self.of_member(X, index))))
            for index, infer in enumerate(self._infers)
        ]
        return torch.stack([first for first, _ in outputs]), [rest[0] for _, rest in outputs]

    def _compute_loss(self, batch: Batch) -> tuple[torch.Tensor, Outcome]:
        for net in self.nets:
            for name, part in vars(net).items():
                if name.endswith("_") and isinstance(part, nn.Module):
                    part.train(self.training)
        batch, X = self.lead.prepare(batch, training=self.training)
        return self._loss(batch, self._forward(X), self._forward)

    def step(self, batch: Batch) -> Outcome:
        """Take a step. An optimizer such as L-BFGS takes its own, with the others held still."""
        if not self.training:
            return self._compute_loss(batch)[1]
        outcomes = []

        def closure() -> torch.Tensor:
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            loss, outcome = self._compute_loss(batch)
            loss.backward(torch.ones_like(loss))
            outcomes.append(outcome)
            for index, member in enumerate(self.members):
                member.notify(
                    "on_grad_computed",
                    named_parameters=list(member.net.get_all_learnable_params()),
                    batch=self.of_member(batch[:2], index),
                    training=True,
                )
            return outcome.losses[0]

        for member in self.members:
            member.set_rates(self.lead.rate_factor())
        if not self._needs_closure:
            closure()
        for optimizer in self._optimizers:
            optimizer.step(*[closure] * self._needs_closure)  # type: ignore[arg-type]
        return outcomes[0]
