"""Programs that are one chain of dense layers, which run without autograd.

Much of a small network's step is overhead, and most of that is autograd's.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skens._stack import _links
from skens._stack._program import Operation, Program, Value
from skens._stack._rules import RESHAPES


class _Step(NamedTuple):
    link: _links.Link
    arguments: dict[str, Any]  # all but the input
    needs_gradient: bool  # whether it, or a step before it, has weights that train


class Chain:
    """A program whose every operation has a link, and takes the output of the one before it."""

    def __init__(self, steps: list[_Step], output_shape: torch.Size) -> None:
        self._steps, self._output_shape = steps, output_shape

    @classmethod
    def of(cls, program: Program, tensors: Sequence[Tensor]) -> Chain | None:
        """The program as a chain over the modules' stacked `tensors`, or None if it isn't one."""
        current, placeholders = program.n_tensors, program.placeholders
        first = placeholders[current]
        if first.ndim < 2 or first.requires_grad or not first.is_floating_point():
            return None
        steps: list[_Step] = []
        for operation in program.operations:
            x, function = placeholders[current], operation.function
            if operation.has_constants or operation.grad_enabled != torch.is_grad_enabled():
                return None
            if _counts_batches(operation, program):
                operation = operation._replace(args=(Value(current), *operation.args))
                link: _links.Link | None = _links.count
            elif operation.args[:1] == (Value(current),) and len(operation.outputs) == 1:
                (current,) = operation.outputs
                y, link = placeholders[current], _links.LINKS.get(function)
                if (y.shape[:1], y.dtype, y.device) != (first.shape[:1], first.dtype, first.device):
                    return None
                if function in RESHAPES or function is Tensor.contiguous:
                    continue  # a link sees each row as flat
            else:
                return None
            if link is None or (step := _step(link, operation, x, tensors, steps)) is None:
                return None
            steps.append(step)
        return cls(steps, placeholders[current].shape) if current == program.outputs[0] else None

    @torch.no_grad()
    def forward(self, X: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The output as (members, outputs, rows), and the backward pass from its gradient."""
        x, backwards = X.flatten(2).mT, []
        for link, arguments, needs_gradient in self._steps:
            x, backward = link(x, **arguments)
            if needs_gradient:
                backwards.append(backward)

        def backward_pass(gradient: Tensor) -> None:
            with torch.no_grad():
                while backwards:
                    backward = backwards.pop()
                    gradient = backward(gradient, bool(backwards))

        return x, backward_pass

    def __call__(self, X: Tensor) -> Tensor:
        """The output as (members, rows, ...), for a loss that autograd differentiates."""
        output, backward = self.forward(X)
        if torch.is_grad_enabled():
            output = output.detach().requires_grad_()
            output.register_post_accumulate_grad_hook(lambda leaf: backward(leaf.grad))
        return output.mT.reshape(len(output), *self._output_shape)


def _counts_batches(operation: Operation, program: Program) -> bool:
    """Whether it adds a number to a buffer of integers, such as `num_batches_tracked`."""
    if operation.function is not Tensor.add_ or len(operation.reads) > 1:
        return False
    (index,) = operation.reads
    return index < program.n_tensors and not program.placeholders[index].is_floating_point()


def _step(
    link: _links.Link,
    operation: Operation,
    x: Tensor,
    tensors: Sequence[Tensor],
    before: list[_Step],
) -> _Step | None:
    """The operation as a step after those `before` it, if the link does what it did to `x`."""
    try:
        arguments = inspect.signature(link).bind(*operation.args, **operation.kwargs).arguments
    except TypeError:  # an option that the link lacks
        return None
    del arguments["x"]
    arguments |= arguments.pop("tensors", {})
    indices = {name: each.index for name, each in arguments.items() if type(each) is Value}
    if len(indices) < len(operation.reads) - 1 or any(i >= len(tensors) for i in indices.values()):
        return None
    arguments |= {name: tensors[index] for name, index in indices.items()}
    after_weights = bool(before) and before[-1].needs_gradient
    if not _links.suits(link, x, arguments) or (after_weights and link in _links.FIRST_LAYERS):
        return None
    if link is _links.relu:  # the backward passes of these two don't read their outputs
        arguments["inplace"] = bool(before) and before[-1].link in (
            _links.linear,
            _links.batch_norm,
        )
    trains = any(tensors[index].requires_grad for index in indices.values())
    return _Step(link, arguments, after_weights or trains)
