"""A `Program`: the torch operations of one call to a module's `forward`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from skens._utils._typing import TensorTree


class NotStackableError(Exception):
    """The modules can't run as a stack. The message says why, in the user's terms."""


class WrongBranchError(NotStackableError):
    """The members take another branch than was recorded. Recording again will take theirs."""


@dataclass
class Branch:
    """A place where a `forward` branches on a tensor, and the way that it last went."""

    taken: bool | None = field(default=None, compare=False)


def expect(condition: Tensor, taken: bool | None, branch: Branch) -> None:
    """The operation that stands for a branch. It raises unless all members go the recorded way."""
    found = set(condition.flatten().bool().tolist())
    if len(found) > 1:
        raise NotStackableError(
            "the module branches on a tensor's values, and the members go different ways; use "
            "torch.where instead"
        )
    if found != {taken}:
        (branch.taken,) = found
        raise WrongBranchError("the module branches on too many tensors' values")


@dataclass(frozen=True)
class Value:
    """A tensor of which each member has its own: a parameter, buffer, input or activation."""

    index: int


value_at = functools.cache(Value)  # identical objects compare fastest


class Constant:
    """A tensor or array that is the same for all members. Constants are equal if their keys are."""

    def __init__(self, key: object, value: Any) -> None:
        self.key, self.value = key, value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.key == self.key


def map_arguments(function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply `function` to each leaf of nested tuples, lists, dicts and slices."""
    cls = type(arguments)
    if cls is tuple or cls is list:
        return cls([map_arguments(function, each) for each in arguments])
    if cls is dict:
        return {key: map_arguments(function, each) for key, each in arguments.items()}
    if cls is slice:
        return slice(*map_arguments(function, (arguments.start, arguments.stop, arguments.step)))
    return function(arguments)


class Operation(NamedTuple):
    """One call of a torch function. `Value` and `Constant` stand for its tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    reads: tuple[int, ...] = ()  # the indices of the values among its arguments
    has_constants: bool = False
    writes: tuple[int, ...] = ()  # the values that it changes in place
    outputs: tuple[int, ...] = ()  # the values that it returns
    views: tuple[tuple[int, int], ...] = ()  # (output, argument) pairs that share memory

    def bind(self, values: Mapping[int, Tensor], n_members: int = 0) -> tuple[Any, Any]:
        """The arguments, with tensors from `values`. `n_members` gives constants a member axis."""

        def resolve(leaf: Any) -> Any:
            if type(leaf) is Value:
                return values[leaf.index]
            if type(leaf) is not Constant:
                return leaf
            return leaf.value.expand(n_members, *leaf.value.shape) if n_members else leaf.value

        return map_arguments(resolve, (self.args, self.kwargs))


def view_bases(operations: Sequence[Operation]) -> dict[int, int]:
    """For each view, the value that owns its memory."""
    bases: dict[int, int] = {}
    for view, source in (pair for each in operations for pair in each.views):
        bases[view] = bases.get(source, source)
    return bases


@dataclass(eq=False)
class Program:
    """The operations that a module applied to one batch.

    Values are numbered in this order: the module's `n_tensors` parameters and buffers, its
    inputs, and the outputs of the operations. `placeholders` has a tensor of one member's shape and
    type for each of them.
    """

    operations: list[Operation]
    outputs: tuple[int, ...]  # the prediction, and then the other tensors of `returned`
    returned: TensorTree  # what the module returned, with a placeholder for each tensor
    n_tensors: int
    placeholders: list[Tensor]

    @functools.cached_property
    def _bases(self) -> dict[int, int]:
        return view_bases(self.operations)

    @functools.cached_property
    def written(self) -> set[int]:
        """The values whose memory is changed in place."""
        writes = (index for operation in self.operations for index in operation.writes)
        return {self._bases.get(index, index) for index in writes}

    @functools.cached_property
    def last_reads(self) -> dict[int, int]:
        """For each value, the position of the last operation that needs it."""
        reads = {index: at for at, each in enumerate(self.operations) for index in each.reads}
        return reads | dict.fromkeys(self.outputs, len(self.operations))

    @functools.cached_property
    def aliased(self) -> set[int]:
        """The values in whose memory a change in place is later seen through another view."""
        n_values, bases, found = 0, self._bases, set()
        for position, operation in enumerate(self.operations):
            n_values = max([n_values, *operation.reads, *operation.outputs])
            for index in operation.writes:
                base = bases.get(index, index)
                aliases = {base, *(view for view in bases if bases[view] == base)}
                if any(
                    alias < self.n_tensors or self.last_reads.get(alias, -1) > position
                    for alias in aliases - {index}
                    if alias <= n_values
                ):
                    found |= aliases
        return found

    def touches_aliases(self, operation: Operation) -> bool:
        """Whether an operation must return views and write in place exactly as torch does."""
        return not self.aliased.isdisjoint(operation.outputs + operation.writes)


def merge(programs: Sequence[Program]) -> Program | None:
    """One program for all members, or None if they differ in more than dropout probabilities."""
    first, operations = programs[0], []
    if len(set(programs)) == 1:
        return first
    if len({(len(program.operations), program.outputs) for program in programs}) > 1:
        return None
    for calls in zip(*(program.operations for program in programs), strict=True):
        if all(call.function is F.dropout for call in calls):
            p = tuple(call.kwargs["p"] for call in calls)
            shared = {"p": p if len(set(p)) > 1 else p[0]}
            calls = tuple(call._replace(kwargs={**call.kwargs, **shared}) for call in calls)
        if any(call[:4] != calls[0][:4] for call in calls):
            return None
        views = {pair for call in calls for pair in call.views}
        operations.append(calls[0]._replace(views=tuple(views)))
    return replace(first, operations=operations)


def make_placeholder(like: Tensor) -> Tensor:
    """A tensor with the shape, type and device of `like`, which takes no memory."""
    zeros = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
    return zeros.detach().requires_grad_(like.requires_grad)
