"""`Stack`: several modules as one callable with a member axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from skens._stack._execute import Executor
from skens._stack._kernels import BranchingKernel, Kernel, ProgramKernel
from skens._stack._program import NotStackableError, Program, WrongBranchError, merge
from skens._stack._recorder import Recorder
from skens._stack._state import has_global_hooks, has_hooks
from skens._utils._seeds import generator_states, set_generator_states
from skens._utils._tensors import map_tensors, tensors_in
from skens._utils._typing import TensorTree

Result = TypeVar("Result")

_MAX_KERNELS = 256
_MAX_ATTEMPTS = 32  # at one step; each learns which way one more branch goes


class Stack:
    """Modules with equal signatures, whose parameters and buffers are copied into stacked tensors.

    No module's code ever sees a stacked tensor. Its `forward` is recorded on placeholders, and the
    recorded operations are then run for all members. Whatever can't be run so raises a
    `NotStackableError`; after a failed `attempt`, the modules can take the same step one by one.
    """

    def __init__(self, recorders: Sequence[Recorder]) -> None:
        self._members = [recorder.state.tensors for recorder in recorders]
        self.tensors = [
            torch.stack([tensor.detach() for tensor in same]).requires_grad_(same[0].requires_grad)
            for same in zip(*self._members, strict=True)
        ]
        # Modules that are equal in all their attributes run the same operations, so the first of
        # them is recorded for all.
        firsts = {recorder.state.numbers: recorder for recorder in reversed(recorders)}
        self._firsts = [firsts[recorder.state.numbers] for recorder in recorders]
        self._variants, self._recorders = list(firsts.values()), recorders
        for recorder in recorders:
            recorder.state.save()
        self._kernels: dict[tuple[Program, ...], Kernel] = {}
        self._blocks: dict[tuple[object, ...], list[tuple[slice, Kernel]]] = {}
        self._executor_of = functools.lru_cache(_MAX_KERNELS)(Executor)
        self._saved: dict[int, Tensor] = {}
        self._branches = False  # whether a module branches on a tensor's values
        self._changing = {i for i, tensor in enumerate(self.tensors) if tensor.requires_grad}

    def record(self, X: TensorTree, *, training: bool) -> Kernel:
        """What runs the modules on the batch `X`, whose tensors have a member axis."""
        programs = self._programs(X, training)
        kernel = self._kernels.get(tuple(programs)) or self._new_kernel(programs)
        for index in kernel.written:
            if index not in self._saved:
                self._saved[index] = self.tensors[index].detach().clone()
        return kernel

    def record_blocks(self, X: TensorTree, size: int) -> list[tuple[slice, Kernel]]:
        """What predicts the batch `X`, for each block of up to `size` members."""
        programs = self._programs(X, training=False)
        if (blocks := self._blocks.get(key := (size, *programs))) is None:
            if len(self._blocks) >= _MAX_KERNELS:
                self._blocks.clear()
            parts = [slice(start, start + size) for start in range(0, len(self), size)]
            blocks = self._blocks[key] = [
                (part, self._kernel(programs[part], [t.detach()[part] for t in self.tensors]))
                for part in parts
            ]
        if self.is_stateful or any(kernel.written for _, kernel in blocks):
            raise NotStackableError("the module changes its state when it predicts")
        return blocks

    def _programs(self, X: TensorTree, training: bool) -> list[Program]:
        recorded = {recorder: recorder.record(X, training) for recorder in self._variants}
        if self.is_stateful:
            return [recorded.get(r) or r.record(X, training) for r in self._recorders]
        if self.varies:  # as with a branch on a random number, which each member draws for itself
            return [
                recorded.pop(r) if r in recorded else r.record(X, training) for r in self._firsts
            ]
        return [recorded[recorder] for recorder in self._firsts]

    def _kernel(self, programs: list[Program], tensors: list[Tensor]) -> Kernel:
        if program := merge(programs):
            return ProgramKernel(program, tensors, self._executor_of)
        return BranchingKernel(programs, tensors, self._executor_of)

    def _new_kernel(self, programs: list[Program]) -> Kernel:
        if len(self._kernels) >= _MAX_KERNELS:
            self._kernels.clear()
        kernel = self._kernel(programs, self.tensors)
        if any(len({id(m[i]) for m in self._members}) < len(self) for i in kernel.written):
            raise NotStackableError("the members change a tensor that they share")
        self._changing.update(kernel.written)
        self._kernels[tuple(programs)] = kernel
        return kernel

    @property
    def varies(self) -> bool:
        """Whether a module may run other operations on the same input next time."""
        return any(recorder.varies or recorder.is_stateful for recorder in self._variants)

    @property
    def is_stateful(self) -> bool:
        """Whether the modules change their plain attributes, so that each must run for itself."""
        return any(recorder.is_stateful for recorder in self._variants)

    def __len__(self) -> int:
        return len(self._members)

    def attempt(self, step: Callable[[], Result], *, keep: bool = True) -> Result:
        """Call `step`, which records and runs kernels, again as long as they take a wrong branch.

        What its forward passes change, such as running statistics, is taken back if it fails, or
        without `keep`.
        """
        self._saved.clear()
        for recorder in self._recorders if self.is_stateful else ():
            recorder.state.save()
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            # A branch may depend on a random number, which the next attempt must draw again.
            states = generator_states(self.tensors[0].device) if self._branches else None
            try:
                result = step()
            except BaseException as error:
                self._undo()
                if not (isinstance(error, WrongBranchError) and attempts_left):
                    raise
            else:
                break
            self._branches = True
            for recorder in self._recorders:
                recorder.expect_other_programs()
            if states is not None:
                set_generator_states(states, self.tensors[0].device)
        if not keep:
            self._undo()
        return result

    @torch.no_grad()
    def _undo(self) -> None:
        for index, values in self._saved.items():
            self.tensors[index].copy_(values)
        for recorder in self._recorders if self.is_stateful else ():
            recorder.state.restore()

    @torch.no_grad()
    def store(self) -> None:
        """Copy the stacked tensors back into the modules."""
        for index in self._changing:
            for member, values in zip(self._members, self.tensors[index], strict=True):
                member[index].copy_(values)

    @torch.no_grad()
    def load(self, *, buffers: bool = False) -> None:
        """Copy the modules' trainable parameters, or all their tensors, into the stacked ones."""
        for index, stacked in enumerate(self.tensors):
            if stacked.requires_grad or buffers:
                torch.stack([member[index] for member in self._members], out=stacked)


def find_obstacle(recorder: Recorder) -> str | None:
    """Why a module can't be stacked, where a recording of it could not show that."""
    state = recorder.state
    if has_global_hooks():
        return "hooks are registered for all modules; remove them"
    for layer in state.layers:
        name = type(layer).__name__
        if has_hooks(layer):
            return f"the module has hooks on its {name}; move their work into forward"
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in state.tensors):
        return "the module has hooks on its weights; remove them"
    spans = sorted(filter(None, map(_span, state.tensors)))
    others = {_address(each) for each in state.constants if isinstance(each, Tensor)} - {0}
    overlap = any(first[1] > second[0] for first, second in itertools.pairwise(spans))
    if overlap or not others.isdisjoint(map(_address, state.tensors)):
        return "the module's weights share memory with other tensors; tie them as one Parameter"
    return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _span(tensor: Tensor) -> tuple[int, int] | None:
    """Where a tensor's memory starts and ends. cuDNN puts a layer's weights into one storage."""
    if not (_address(tensor) and tensor.numel()):
        return None
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Trial(NamedTuple):
    """What a trial step has shown of a stack's cost."""

    bytes_per_row: int  # that one member keeps for the backward pass
    has_rules_only: bool


def try_training(recorders: Sequence[Recorder], X: TensorTree) -> Trial:
    """Take a step on a few rows `X`, so that a stack fails early if it must."""
    weights = [_span(t) for each in recorders for t in each.state.tensors if t.requires_grad]
    if len(set(weights) - {None}) < len(weights) - weights.count(None):
        raise NotStackableError("the members share weights; give each a module of its own")
    variants = list({recorder.state.numbers: recorder for recorder in recorders}.values())
    stack, n_rows = Stack(variants), len(tensors_in(X)[0])
    X = map_tensors(lambda x: x.expand(len(stack), *x.shape).clone(), X)
    saved = dict.fromkeys(map(_address, stack.tensors), 0)

    def count(tensor: Tensor) -> Tensor:
        saved.setdefault(_address(tensor), tensor.nbytes)
        return tensor.detach()

    def step() -> Trial:
        kernel = stack.record(X, training=True)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            output = kernel.with_autograd(X)[0]
        if not output.requires_grad:
            raise NotStackableError("the module has no weights to train")
        output.sum().backward()
        return Trial(sum(saved.values()) // (len(stack) * n_rows), kernel.has_rules_only)

    return stack.attempt(step, keep=False)
