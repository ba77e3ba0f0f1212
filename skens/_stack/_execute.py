"""Run a program on all members' tensors at once."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skens._stack._program import NotStackableError, Operation, Program, Value
from skens._stack._rules import LIGHT, RESHAPES, RULES, embedding_under_vmap
from skens._utils._checks import first_line


class Executor:
    """Runs each operation by its rule if it has one, and the others under `torch.vmap`.

    Either way an operation never mixes members. Gradients are left to autograd.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._has_run = program, False
        self._segments: list[tuple[bool, list[Operation], int]] = []  # each with its end
        self.uses_vmap = False
        for end, operation in enumerate(program.operations, 1):
            # Entering vmap again costs more than a light operation saves by staying out of it.
            in_vmap = bool(self._segments) and not self._segments[-1][0]
            by_rule = self._has_rule(operation) and not (in_vmap and operation.function in LIGHT)
            before = self._segments.pop()[1] if in_vmap and not by_rule else []
            self._segments.append((by_rule, [*before, operation], end))
            self.uses_vmap |= not by_rule

    def _has_rule(self, operation: Operation) -> bool:
        # A rule may copy where torch returns a view, which would lose a change made in place.
        if operation.has_constants or not operation.reads or self._program.writes_through_views:
            return False
        return operation.function in RULES or self._is_reshape(operation)

    def _is_reshape(self, operation: Operation) -> bool:
        """Whether `reshape` can stand in. Rules leave layouts of which `view` can't be taken."""
        if operation.function not in RESHAPES or self._program.writes_through_views:
            return False
        x, placeholders = operation.args[0], self._program.placeholders
        return type(x) is Value and placeholders[x.index].dtype == self._example(operation).dtype

    def _example(self, operation: Operation) -> Tensor:
        return self._program.placeholders[operation.outputs[0]]

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """The output, given the modules' stacked tensors and then the inputs."""
        values, last_reads = dict(enumerate(tensors)), self._program.last_reads
        try:
            with contextlib.nullcontext() if self._has_run else _refusing_slow_vmap():
                for by_rule, operations, end in self._segments:
                    if not (by_rule and self._by_rule(operations[0], values)):
                        self._by_vmap(operations, values, end, tensors[-1])
                    for index in (index for each in operations for index in each.reads):
                        if last_reads[index] < end:
                            values.pop(index, None)
        except NotStackableError:
            raise
        except Exception as error:  # a true fault shows again when the members run one by one
            missing = re.search(r"batching rule for (\S+?)\.?\s", f"{error} ", re.IGNORECASE)
            cause = f"it has no rule for {missing[1]}" if missing else first_line(error)
            raise NotStackableError(f"torch.func can't stack the module ({cause})") from error
        self._has_run = True
        return values[self._program.output]

    def _by_rule(self, operation: Operation, values: dict[int, Tensor]) -> bool:
        """Run an operation, unless its rule declines."""
        args, kwargs = operation.bind(values)
        with torch.set_grad_enabled(operation.grad_enabled):
            if operation.function in RESHAPES:
                result = args[0].reshape(len(args[0]), *self._example(operation).shape)
            else:
                result = RULES[operation.function](*args, **kwargs)
        if result is NotImplemented:
            return False
        self._store(operation, result, values, n_member_axes=1)
        return True

    def _by_vmap(
        self, operations: list[Operation], values: dict[int, Tensor], end: int, x: Tensor
    ) -> None:
        """Run consecutive operations, of which the last has the position `end` - 1."""
        inputs = {i: values[i] for each in operations for i in each.reads if i in values}
        produced = {index for each in operations for index in each.outputs} - inputs.keys()
        needed = [index for index in produced if self._program.last_reads.get(index, -1) >= end]

        def one_member(local: dict[int, Tensor], _: Tensor) -> list[Tensor]:
            for operation in operations:
                args, kwargs = operation.bind(local)
                with torch.set_grad_enabled(operation.grad_enabled):
                    if self._is_reshape(operation):
                        result = args[0].reshape(self._example(operation).shape)
                    elif operation.function is F.embedding:
                        result = embedding_under_vmap(*args, **kwargs)
                    else:
                        result = operation.function(*args, **kwargs)
                self._store(operation, result, local, n_member_axes=0)
            return [*(local[index] for index in needed), _]

        # `x` gives the number of members, and an output, even if the operations have neither.
        outputs = torch.vmap(one_member, randomness="different")(inputs, x.detach())
        values.update(zip(needed, outputs, strict=False))

    def _store(
        self, operation: Operation, result: Any, values: dict[int, Tensor], n_member_axes: int
    ) -> None:
        results = [result] if isinstance(result, Tensor) else filter(torch.is_tensor, result or ())
        for index, tensor in zip(operation.outputs, results, strict=True):
            if tensor.shape[n_member_axes:] != self._program.placeholders[index].shape:
                raise NotStackableError(
                    f"the shape of {operation.function.__name__}'s result depends on the data"
                )
            values[index] = tensor


@contextlib.contextmanager
def _refusing_slow_vmap() -> Iterator[None]:
    """Where vmap has no rule for an operation, it warns and then loops over the members."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop")
        yield
