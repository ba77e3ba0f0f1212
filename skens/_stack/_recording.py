"""The `TorchFunctionMode` under which a `Recorder` runs a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from skens._stack._program import (
    Branch,
    Constant,
    NotStackableError,
    Operation,
    Program,
    Value,
    expect,
    make_placeholder,
    map_arguments,
    value_at,
    view_bases,
)
from skens._stack._recurrent import scattered_weights
from skens._stack._state import IMMUTABLE, ModuleState
from skens._utils._checks import first_line

_MAX_BRANCHES = 16  # at one point of a forward pass
_PLAIN_ARGUMENTS = (*IMMUTABLE, torch.Size, type, Branch)
_PROPERTIES = "shape ndim dtype device layout is_cuda is_cpu is_nested is_sparse requires_grad"
# What a placeholder answers as the real tensor would.
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_complex, torch.numel),
    *(Tensor.is_floating_point, torch.is_floating_point, torch.is_complex),
}
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, vars(Tensor.__base__)["requires_grad"].__set__)
# They update running statistics, without counting that as a change in place.
_NORMS = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


def autocast_state() -> tuple[bool, bool]:
    """Whether autocast is on, for the CPU and for CUDA."""
    return torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


@dataclass(eq=False)
class Node:
    """One call in the tree of all forward passes that were recorded for one form of input."""

    placeholders: list[Tensor]  # for the call's new tensors; at the root, for the inputs
    call: tuple[Any, ...] = ()  # the first four fields of an Operation
    operation: Operation | None = None  # None if the call has no effect
    result: Any = None  # a Value, a sequence of them, or None
    children: list[Node] = field(default_factory=list)
    programs: dict[object, Program] = field(default_factory=dict)  # that end here, by their output
    branch: Branch = field(default_factory=Branch)  # if the next call asks for a tensor's truth


class UnknownBranch(BaseException):
    """Ends a forward pass at a new branch, whose condition must first be computed.

    It is no `Exception`, so that the user's code doesn't catch it.
    """


class Recording(TorchFunctionMode):
    """One forward pass. It follows the tree from `root`, and adds the calls that are new.

    A new call is run once on zeros, to learn its output's shape and what it changes in place.
    """

    def __init__(self, root: Node, state: ModuleState) -> None:
        super().__init__()
        self.node, self._state, self._autocast = root, state, autocast_state()
        self.operations: list[Operation] = []
        self.tensors = list(state.tensors)  # by their index in the program
        self.values = {id(tensor): value_at(index) for index, tensor in enumerate(self.tensors)}
        self.temporary: list[Tensor] = []  # placeholders that only this pass has been given
        self.error: Exception | None = None
        self.has_foreign_constants = False
        self.inputs = self._add(root.placeholders, is_new=not root.children)

    def release(self) -> None:
        """Drop all references to placeholders."""
        self.tensors, self.temporary, self.inputs = [], [], []

    def replace_buffers(self, pairs: Sequence[tuple[Any, Tensor]]) -> bool:
        """Record a copy of each new tensor into the buffer that it replaces, if they match."""
        bases, owners = view_bases(self.operations), set()
        n_state = len(self._state.tensors)
        for old, new in pairs:
            buffer, value = self.values.get(id(old)), self.values.get(id(new))
            if buffer is None or value is None or old.requires_grad or new.requires_grad:
                return False
            owner = bases.get(value.index, value.index)
            if (
                (old.shape, old.dtype) != (new.shape, new.dtype)
                or owner < n_state
                or owner in owners
            ):
                return False
            owners.add(owner)
        with self:
            for old, new in pairs:
                old.copy_(new)
        return self.error is None

    def as_output(self, leaf: object) -> object:
        """The `Value` for a tensor that the module returns; a number or None as it is."""
        if id(leaf) not in self.values and not isinstance(leaf, IMMUTABLE):
            raise NotStackableError(
                f"the module returns a {type(leaf).__name__} that does not come from torch's "
                "functions; return a tensor or a tuple of them"
            )
        return self.values.get(id(leaf), leaf)

    def _add(self, placeholders: list[Tensor], *, is_new: bool) -> list[Tensor]:
        if is_new:
            placeholders = list(map(make_placeholder, placeholders))
            self.temporary += placeholders
        for tensor in placeholders:
            self.values[id(tensor)] = value_at(len(self.tensors))
            self.tensors.append(tensor)
        return placeholders

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUERIES:
            return func(*args, **(kwargs or {}))
        try:
            if func is Tensor.__bool__ and id(args[0]) in self.values and args[0].numel() == 1:
                return self._branch(args[0])
            return self._call(func, args, kwargs or {})
        except NotStackableError as error:
            self.error = error
            raise
        except Exception as error:  # a true fault shows again when the members run one by one
            self.error = NotStackableError(f"the module fails in a stack ({first_line(error)})")
            raise self.error from error

    def _branch(self, condition: Tensor) -> bool:
        """Go the way that the members last went here, and record a check that they still do."""
        branch = self.node.branch
        self._call(expect, (condition, branch.taken, branch), {})
        if branch.taken is None:
            raise UnknownBranch
        return branch.taken

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.dropout and not kwargs["training"]:
            return args[0]
        if func is torch._pack_padded_sequence:
            raise NotStackableError(
                "the module makes a packed sequence, whose shape differs by member; pad the "
                "sequences, and pick each one's last output by its length"
            )
        if func in (torch.multinomial, Tensor.multinomial):  # on zeros it would break CUDA for good
            raise NotStackableError(
                "the module draws with multinomial; use F.gumbel_softmax with hard=True instead"
            )
        if autocast_state() != self._autocast:
            raise NotStackableError("the module's forward switches autocast")
        arguments = tuple(map(self._encode, args)), kwargs and self._encode(kwargs)
        call = func, *arguments, torch.is_grad_enabled()
        for node in self.node.children:
            if node.call == call:
                self._add(node.placeholders, is_new=False)
                break
        else:
            operation = _with_reads(Operation(*call))
            if func in _SET_REQUIRES_GRAD:
                if args[0].requires_grad != [*args[1:], *kwargs.values(), True][0]:
                    raise NotStackableError("the module changes which tensors require gradients")
                return args[0]
            if func is expect:
                node = Node([], call, operation)
            else:
                clones, result = self._try(operation)
                if not (clones or isinstance(result, Tensor | tuple | list)):
                    return result  # it has nothing to do with tensors, as torch.no_grad
                node = self._new_node(operation, clones, result)
            if len(self.node.children) >= _MAX_BRANCHES:
                raise NotStackableError(
                    "the module's operations change from step to step; keep numbers that change "
                    "in a buffer, and draw random numbers with torch"
                )
            self.node.children.append(node)
            self._add(node.placeholders, is_new=True)
        self.node = node
        if node.operation is not None:
            self.operations.append(node.operation)
        if type(node.result) is Value:
            return self.tensors[node.result.index]
        return node.result and type(node.result)([v and self.tensors[v.index] for v in node.result])

    def _encode(self, argument: Any) -> Any:
        if (value := self.values.get(id(argument))) is not None:
            return value
        if isinstance(argument, _PLAIN_ARGUMENTS):
            return argument
        if type(argument) in (tuple, list, dict, slice):
            return map_arguments(self._encode, argument)
        if not isinstance(argument, Tensor | np.ndarray):
            raise NotStackableError(f"the module passes a {type(argument).__name__} to torch")
        if getattr(argument, "requires_grad", False):
            raise NotStackableError(
                "the module uses weights that are not among its parameters; keep its layers in "
                "attributes or an nn.ModuleList"
            )
        for position, constant in enumerate(self._state.constants):
            if constant is argument:
                return Constant(position, argument)
        self.has_foreign_constants = True
        return Constant((id(argument),), argument)

    def _try(self, operation: Operation) -> tuple[list[tuple[Value | Constant, Tensor]], Any]:
        """Run a call on clones of its tensors. Returns the clones and the result."""
        values = {index: self.tensors[index].clone() for index in operation.reads}
        clones: list[Any] = [(value_at(index), clone) for index, clone in values.items()]

        def resolve(leaf: Any) -> Any:
            if type(leaf) is Constant and isinstance(leaf.value, Tensor):
                clones.append((leaf, leaf.value.clone()))
                return clones[-1][1]
            return leaf

        args, kwargs = map_arguments(resolve, (operation.args, operation.kwargs))
        args, kwargs = operation._replace(args=args, kwargs=kwargs).bind(values)
        device = self.inputs[0].device
        gpus = [device] * (device.type == "cuda")
        with torch.random.fork_rng(gpus), scattered_weights(operation.function):
            return clones, operation.function(*args, **kwargs)

    def _new_node(
        self, operation: Operation, clones: list[tuple[Value | Constant, Tensor]], result: Any
    ) -> Node:
        """Describe a call by what it did to the `clones` of its arguments."""
        func, node = operation.function, Node([], operation[:4])
        written = [source for source, clone in clones if clone._version]
        if operation.kwargs.get(_NORMS.get(func, "")):
            statistics = map(operation.kwargs.get, ("running_mean", "running_var"))
            written += filter(None, [*operation.args[1:3], *statistics])
        writes = tuple(source.index for source in written if isinstance(source, Value))
        if len(writes) < len(written):
            raise NotStackableError(
                "the module changes a tensor that is not a buffer; register it with register_buffer"
            )
        results = list(result) if isinstance(result, tuple | list) else [result]
        if not (writes or any(isinstance(each, Tensor) for each in results)):
            raise NotStackableError(
                f"the module calls {func.__name__} on a tensor, which needs its values or sets a "
                "hook; compute with torch's functions instead"
            )
        # Only these two can give back their argument for one batch or member, and not for another.
        always_same = func not in (Tensor.contiguous, F.dropout)
        outputs, views = [], []
        for position, tensor in enumerate(results):
            if tensor is None:
                continue
            shared = [
                (source, clone)
                for source, clone in clones
                if isinstance(source, Value) and _shares_memory(clone, tensor)
            ]
            if shared and shared[0][1] is tensor and (always_same or writes):
                results[position] = shared[0][0]
            else:
                results[position] = value_at(len(self.tensors) + len(node.placeholders))
                node.placeholders.append(make_placeholder(tensor))
                views += [(results[position].index, source.index) for source, _ in shared]
            outputs.append(results[position].index)
        node.result = type(result)(results) if isinstance(result, tuple | list) else results[0]
        if writes or node.placeholders:
            node.operation = operation._replace(
                writes=writes, outputs=tuple(outputs), views=tuple(views)
            )
        return node


def _with_reads(operation: Operation) -> Operation:
    leaves: list[Any] = []
    map_arguments(leaves.append, (operation.args, operation.kwargs))
    reads = tuple(dict.fromkeys(leaf.index for leaf in leaves if type(leaf) is Value))
    return operation._replace(reads=reads, has_constants=Constant in map(type, leaves))


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    address = first.untyped_storage().data_ptr()
    return first is second or 0 != address == second.untyped_storage().data_ptr()
