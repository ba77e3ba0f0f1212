"""A `Kernel` runs the recorded programs of one batch on the members' stacked tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from skens._stack._chain import Chain
from skens._stack._execute import Executor
from skens._stack._program import NotStackableError, Program
from skens._utils._tensors import send, tensors_in, with_tensors
from skens._utils._typing import TensorTree

MakeExecutor = Callable[[Program], Executor]


class Kernel(ABC):
    """Maps inputs of shape (members, rows, ...) to an output of such a shape."""

    chain: Chain | None = None  # the same without autograd, if there is such a form

    def __init__(
        self, programs: Sequence[Program], tensors: list[Tensor], make: MakeExecutor
    ) -> None:
        self._programs, self._tensors, self._executor_of = programs, tensors, make
        # A CUDA graph would freeze whatever is computed on the host, such as a random number.
        self.is_on_gpu = all(x.is_cuda for each in programs for x in each.placeholders)
        self.written = {i for each in programs for i in each.written if i < len(tensors)}

    @property
    def has_rules_only(self) -> bool:
        """Whether every operation runs by a rule."""
        return all(self._executor_of(program).has_rules_only for program in self._programs)

    def __call__(self, X: TensorTree) -> Tensor:
        """The modules' first output, in the fastest way."""
        return self.with_autograd(X)[0] if self.chain is None else self.chain(tensors_in(X)[0])

    def all_outputs(self, X: TensorTree) -> TensorTree:
        """All that the modules return, with a member axis on each tensor."""
        return with_tensors(self._programs[0].returned, self.with_autograd(X))

    def forward(self, X: TensorTree) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The output as (members, outputs, rows), and the backward pass from its gradient."""
        if self.chain is not None:
            return self.chain.forward(tensors_in(X)[0])
        output = self.with_autograd(X)[0].flatten(2).mT
        return output.detach(), output.backward

    @abstractmethod
    def with_autograd(self, X: TensorTree) -> list[Tensor]:
        """The output tensors, with every operation known to autograd."""


class ProgramKernel(Kernel):
    """One program for all members."""

    def __init__(self, program: Program, tensors: list[Tensor], make: MakeExecutor) -> None:
        super().__init__([program], tensors, make)
        self._program, self.chain = program, Chain.of(program, tensors)

    def with_autograd(self, X: TensorTree) -> list[Tensor]:
        """The outputs. An input that the program changes is copied, since members may share it."""
        written = self._program.written
        inputs = [
            x.clone(memory_format=torch.contiguous_format) if index in written else x
            for index, x in enumerate(tensors_in(X), len(self._tensors))
        ]
        return self._executor_of(self._program)([*self._tensors, *inputs])


class BranchingKernel(Kernel):
    """A program for each member. Each distinct one runs on the tensors of its members only."""

    def __init__(
        self, programs: Sequence[Program], tensors: list[Tensor], make: MakeExecutor
    ) -> None:
        super().__init__(programs, tensors, make)
        members: dict[Program, list[int]] = {}
        for member, program in enumerate(programs):
            members.setdefault(program, []).append(member)
        self._members = {
            program: send(torch.tensor(each), tensors[0].device)
            for program, each in members.items()
        }
        self._positions = torch.cat(list(self._members.values())).argsort()
        self._checked = False

    def with_autograd(self, X: TensorTree) -> list[Tensor]:
        """The outputs of each branch, in the order of the members."""
        outputs, forms = [], set()
        for program, index in self._members.items():
            values = [each.index_select(0, index) for each in (*self._tensors, *tensors_in(X))]
            outputs.append(self._executor_of(program)(values))
            if not self._checked:
                forms.add(tuple((x.shape[1:], x.dtype, _reached(values, x)) for x in outputs[-1]))
            with torch.no_grad():
                for position in self.written & program.written:
                    self._tensors[position].index_copy_(0, index, values[position])
        # An optimizer skips a weight without a gradient, but a stacked weight has one for all.
        if len(forms) > 1:
            raise NotStackableError(
                "the members take branches that use different weights; multiply by a random "
                "mask from torch instead"
            )
        self._checked = True
        return [torch.cat(same)[self._positions] for same in zip(*outputs, strict=True)]


def _reached(values: list[Tensor], output: Tensor) -> tuple[int, ...]:
    """The indices of the `values` that a backward pass from `output` reaches."""
    trainable = {index: value for index, value in enumerate(values) if value.requires_grad}
    if not output.requires_grad:
        return ()
    gradients = torch.autograd.grad(
        output.sum(), list(trainable.values()), retain_graph=True, allow_unused=True
    )
    return tuple(
        index for index, each in zip(trainable, gradients, strict=True) if each is not None
    )
