"""Run a program on all members' tensors at once."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skens._stack import _attention  # noqa: F401  (it registers its rules)
from skens._stack._program import NotStackableError, Operation, Program, Value
from skens._stack._recurrent import scattered_weights
from skens._stack._rules import (
    LIGHT,
    RESHAPES,
    RULES,
    SAME_VIEWS,
    TAKE_CONSTANTS,
    embedding_under_vmap,
)
from skens._utils._checks import first_line

Values = dict[int, Tensor]


class _Way(enum.Enum):
    """The ways to run an operation for all members, from the fastest."""

    RULE, VMAP, LOOP = range(3)


class Executor:
    """Runs each operation by its rule, or else under `torch.vmap`, or else for each member in turn.

    In none of these ways can an operation mix members. Gradients are left to autograd.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._mixes_devices = len({each.device for each in program.placeholders}) > 1
        self._segments: list[tuple[_Way, list[Operation], int]] = []  # each with its end
        for end, operation in enumerate(program.operations, 1):
            in_vmap = bool(self._segments) and self._segments[-1][0] is _Way.VMAP
            # Entering vmap again costs more than a light operation saves by staying out of it.
            by_rule = self._has_rule(operation) and not (in_vmap and operation.function in LIGHT)
            way = _Way.RULE if by_rule else self._way_without_rule(operation)
            before = self._segments.pop()[1] if in_vmap and way is _Way.VMAP else []
            self._segments.append((way, [*before, operation], end))

    @property
    def has_rules_only(self) -> bool:
        """Whether every operation runs by a rule."""
        return all(way is _Way.RULE for way, *_ in self._segments)

    def _has_rule(self, operation: Operation) -> bool:
        if not operation.reads or (
            operation.has_constants and operation.function not in TAKE_CONSTANTS
        ):
            return False
        # A rule may copy where torch returns a view, which would lose a change made in place.
        if self._program.touches_aliases(operation):
            return operation.function in SAME_VIEWS
        return operation.function in RULES or self._is_reshape(operation)

    def _is_reshape(self, operation: Operation) -> bool:
        """Whether `reshape` can stand in. Rules leave layouts of which `view` can't be taken."""
        if operation.function not in RESHAPES or self._program.touches_aliases(operation):
            return False
        x, placeholders = operation.args[0], self._program.placeholders
        return type(x) is Value and placeholders[x.index].dtype == self._example(operation).dtype

    def _example(self, operation: Operation) -> Tensor:
        return self._program.placeholders[operation.outputs[0]]

    def _way_without_rule(self, operation: Operation) -> _Way:
        """Try vmap on two members' zeros. Where it has no batching rule, it warns."""
        examples = self._program.placeholders
        values = {i: torch.stack([examples[i]] * 2) for i in operation.reads}
        device = examples[self._program.n_tensors].device
        with warnings.catch_warnings(), torch.random.fork_rng([device] * (device.type == "cuda")):
            warnings.filterwarnings("error", message=".*performance drop")
            try:
                self._by_vmap([operation], values, 0, torch.zeros(2))
            except (RuntimeError, UserWarning):
                return _Way.LOOP
        return _Way.VMAP

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, given the modules' stacked tensors and then the inputs."""
        values, last_reads = dict(enumerate(tensors)), self._program.last_reads
        try:
            for position, (way, operations, end) in enumerate(self._segments):
                if way is _Way.RULE and not self._by_rule(operations[0], values):
                    way = self._way_without_rule(operations[0])
                    self._segments[position] = way, operations, end
                if way is _Way.VMAP:
                    self._by_vmap(operations, values, end, tensors[-1])
                elif way is _Way.LOOP:
                    self._by_loop(operations[0], values, len(tensors[-1]))
                for index in (index for each in operations for index in each.reads):
                    if last_reads[index] < end:
                        values.pop(index, None)
        except NotStackableError:
            raise
        except Exception as error:  # a true fault shows again when the members run one by one
            raise NotStackableError(f"the module fails in a stack ({first_line(error)})") from error
        return [values[index] for index in self._program.outputs]

    def _bind(self, operation: Operation, values: Values, n_members: int = 0) -> tuple[Any, Any]:
        """The arguments. A scalar may be on the CPU, but not once it has a member axis."""
        if self._mixes_devices and (results := operation.outputs + operation.writes):
            examples = self._program.placeholders
            scalars = (index for index in operation.reads if not examples[index].ndim)
            values = values | {i: values[i].to(examples[results[0]].device) for i in scalars}
        return operation.bind(values, n_members)

    def _by_rule(self, operation: Operation, values: Values) -> bool:
        """Run an operation, unless its rule declines."""
        args, kwargs = self._bind(operation, values, n_members=len(values[operation.reads[0]]))
        with torch.set_grad_enabled(operation.grad_enabled):
            if operation.function in RESHAPES:
                result = args[0].reshape(len(args[0]), *self._example(operation).shape)
            else:
                result = RULES[operation.function](*args, **kwargs)
        if result is NotImplemented:
            return False
        self._store(operation, result, values, n_member_axes=1)
        return True

    def _by_vmap(self, operations: list[Operation], values: Values, end: int, x: Tensor) -> None:
        """Run consecutive operations, of which the last has the position `end` - 1."""
        inputs = {i: values[i] for each in operations for i in each.reads if i in values}
        produced = {index for each in operations for index in each.outputs} - inputs.keys()
        needed = [index for index in produced if self._program.last_reads.get(index, -1) >= end]

        def one_member(local: Values, _: Tensor) -> list[Tensor]:
            for operation in operations:
                self._for_one_member(operation, local)
            return [*(local[index] for index in needed), _]

        # `x` gives the number of members, and an output, even if the operations have neither.
        outputs = torch.vmap(one_member, randomness="different")(inputs, x.detach())
        values.update(zip(needed, outputs, strict=False))

    def _by_loop(self, operation: Operation, values: Values, n_members: int) -> None:
        if operation.views and self._program.touches_aliases(operation):
            raise NotStackableError(
                f"the module writes to the result of {operation.function.__name__}"
            )
        # The parts from `unbind` have the faster backward pass, but can't be changed in place.
        with torch.set_grad_enabled(operation.grad_enabled), scattered_weights(operation.function):
            parts = {
                i: values[i] if operation.writes else values[i].unbind() for i in operation.reads
            }
            members = [{i: parts[i][member] for i in parts} for member in range(n_members)]
            for local in members:
                self._for_one_member(operation, local)
            for index in set(operation.outputs) - parts.keys():
                values[index] = torch.stack([local[index] for local in members])

    def _for_one_member(self, operation: Operation, values: Values) -> None:
        args, kwargs = self._bind(operation, values)
        with torch.set_grad_enabled(operation.grad_enabled):
            if self._is_reshape(operation):
                result = args[0].reshape(self._example(operation).shape)
            elif operation.function is F.embedding:
                result = embedding_under_vmap(*args, **kwargs)
            else:
                result = operation.function(*args, **kwargs)
        self._store(operation, result, values, n_member_axes=0)

    def _store(self, operation: Operation, result: Any, values: Values, n_member_axes: int) -> None:
        results = [result] if isinstance(result, Tensor) else filter(torch.is_tensor, result or ())
        for index, tensor in zip(operation.outputs, results, strict=True):
            if tensor.shape[n_member_axes:] != self._program.placeholders[index].shape:
                raise NotStackableError(
                    f"the shape of {operation.function.__name__}'s result depends on the data"
                )
            values[index] = tensor
