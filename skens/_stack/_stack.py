"""`Stack`: several modules as one callable with a member axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skens._stack._execute import Executor
from skens._stack._kernels import BranchingKernel, Kernel, ProgramKernel
from skens._stack._program import NotStackableError, Program, merge
from skens._stack._recorder import Recorder
from skens._stack._state import has_global_hooks, has_hooks
from skens._utils._tensors import map_tensors, tensors_in
from skens._utils._typing import TensorTree

_MAX_KERNELS = 256


class Stack:
    """Modules with equal signatures, whose parameters and buffers are copied into stacked tensors.

    No module's code ever sees a stacked tensor. Its `forward` is recorded on placeholders, and the
    recorded operations are then run for all members. Whatever can't be run so raises a
    `NotStackableError`; after `undo`, the modules can take the same step one by one.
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
        self._executor_of = functools.lru_cache(_MAX_KERNELS)(Executor)
        self._saved: dict[int, Tensor] = {}
        self._changing = {i for i, tensor in enumerate(self.tensors) if tensor.requires_grad}

    def record(self, X: TensorTree, *, training: bool) -> Kernel:
        """What runs the modules on the batch `X`, whose tensors have a member axis."""
        recorded = {recorder: recorder.record(X, training) for recorder in self._variants}
        if self.is_stateful:
            programs = [recorded.get(r) or r.record(X, training) for r in self._recorders]
        elif self.varies:  # as with a branch on a random number, which each member draws for itself
            programs = [
                recorded.pop(r) if r in recorded else r.record(X, training) for r in self._firsts
            ]
        else:
            programs = [recorded[recorder] for recorder in self._firsts]
        kernel = self._kernels.get(tuple(programs)) or self._new_kernel(programs)
        for index in kernel.written:
            if index not in self._saved:
                self._saved[index] = self.tensors[index].detach().clone()
        return kernel

    def _new_kernel(self, programs: list[Program]) -> Kernel:
        if len(self._kernels) >= _MAX_KERNELS:
            self._kernels.clear()
        program = merge(programs)
        kernel = (
            ProgramKernel(program, self.tensors, self._executor_of)
            if program
            else BranchingKernel(programs, self.tensors, self._executor_of)
        )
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

    def commit(self) -> None:
        """Keep what the forward passes so far have changed in place, such as running statistics."""
        self._saved.clear()
        for recorder in self._recorders if self.is_stateful else ():
            recorder.state.save()

    @torch.no_grad()
    def undo(self) -> None:
        """Take back what the forward passes have changed in place since the last `commit`."""
        for index, values in self._saved.items():
            self.tensors[index].copy_(values)
        for recorder in self._recorders:
            recorder.state.restore()

    @torch.no_grad()
    def store(self) -> None:
        """Copy the stacked tensors back into the modules."""
        for index in self._changing:
            for member, values in zip(self._members, self.tensors[index], strict=True):
                member[index].copy_(values)

    @torch.no_grad()
    def load(self) -> None:
        """Copy the modules' trainable parameters into the stacked tensors."""
        for index, stacked in enumerate(self.tensors):
            if stacked.requires_grad:
                torch.stack([member[index] for member in self._members], out=stacked)


def find_obstacle(recorder: Recorder) -> str | None:
    """Why a module can't be stacked, where a recording of it could not show that."""
    state = recorder.state
    if has_global_hooks():
        return "hooks are registered for all modules"
    for layer in state.layers:
        name = type(layer).__name__
        if isinstance(layer, nn.RNNBase | nn.EmbeddingBag):
            return f"the module has an {name} layer, which torch.func can't stack"
        if getattr(layer, "use_nested_tensor", False) and not getattr(layer, "mask_check", True):
            # In eval mode it would drop padded positions, but not while it is being recorded.
            return f"the module has a {name} with mask_check=False"
        if has_hooks(layer):
            return f"the module has hooks on its {name}"
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in state.tensors):
        return "the module has hooks on its weights"
    addresses = list(filter(None, map(_address, state.tensors)))
    others = {_address(each) for each in state.constants if isinstance(each, Tensor)}
    if len(set(addresses) - others) < len(addresses):
        return "the module's weights share memory with other tensors"
    return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class Trial(NamedTuple):
    """What a trial step has shown of a stack's cost."""

    bytes_per_row: int  # that one member keeps for the backward pass
    has_rules_only: bool


def try_training(recorders: Sequence[Recorder], X: TensorTree) -> Trial:
    """Run the modules on a few rows `X` in both modes, so that a stack fails early if it must."""
    weights = [_address(t) for each in recorders for t in each.state.tensors if t.requires_grad]
    if len(set(weights) - {0}) < len(weights) - weights.count(0):
        raise NotStackableError("the members share weights")
    variants = list({recorder.state.numbers: recorder for recorder in recorders}.values())
    stack, n_rows = Stack(variants), len(tensors_in(X)[0])
    X = map_tensors(lambda x: x.expand(len(stack), *x.shape).clone(), X)
    saved = dict.fromkeys(map(_address, stack.tensors), 0)

    def count(tensor: Tensor) -> Tensor:
        saved.setdefault(_address(tensor), tensor.nbytes)
        return tensor.detach()

    try:
        kernel = stack.record(X, training=True)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            output = kernel.with_autograd(X)
        if not output.requires_grad:
            raise NotStackableError("the module has no weights to train")
        output.sum().backward()
        with torch.no_grad():
            stack.record(X, training=False)(X)
    finally:
        stack.undo()
    return Trial(sum(saved.values()) // (len(stack) * n_rows), kernel.has_rules_only)
