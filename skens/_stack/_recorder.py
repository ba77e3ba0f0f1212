"""Record the operations of a module's `forward`, without computing them.

The forward pass runs on placeholders with one member's shapes, so it takes the branches that the
member would take alone. Whatever would need a tensor's values is refused.
"""

from __future__ import annotations

import gc
import pickle
import random
import weakref
from collections.abc import Hashable

import numpy as np
import torch
from torch import nn

from skens._stack._program import (
    NotStackableError,
    Program,
    Value,
    make_placeholder,
    map_arguments,
    value_at,
)
from skens._stack._recording import Node, Recording, UnknownBranch, autocast_state
from skens._stack._state import IMMUTABLE, ModuleState
from skens._utils._tensors import call, tensors_in, with_tensors
from skens._utils._typing import TensorTree

_MAX_INPUT_FORMS = 256  # of which the recordings are kept


class Recorder:
    """Turns calls of one module into programs, and leaves its tensors as they are.

    A module's class may define `_for_stacking`, which returns an equivalent module with the same
    tensors, and `_static_forward`, which promises that `forward` does nothing but call torch.
    """

    def __init__(self, module: nn.Module) -> None:
        substitute = vars(type(module)).get("_for_stacking")
        self.module: nn.Module = substitute(module) if substitute else module
        self.state = ModuleState(self.module)
        self._overrides_train = any(
            getattr(layer.train, "__func__", None) is not nn.Module.train
            for layer in self.state.layers
        )
        # In eval mode, such a TransformerEncoder drops padded positions, unless it is recorded.
        self._differs_in_eval = any(
            getattr(layer, "use_nested_tensor", False) and not getattr(layer, "mask_check", True)
            for layer in self.state.layers
        )
        self._training: bool | None = None
        self._roots: dict[Hashable, Node] = {}  # by the form of the input
        self._programs: dict[Hashable, Program] = {}  # the first that each form has given
        self.varies = False  # whether two calls on the same input may run different operations
        self.is_stateful = False  # whether a call has changed a plain attribute, such as a counter

    def record(self, X: TensorTree, training: bool) -> Program:
        """The program for one member's part of `X`, whose tensors have a member axis.

        The user's code runs again for every batch, since it may take another branch each time.
        """
        tensors = tensors_in(X)
        form = (
            *(training, torch.is_grad_enabled(), autocast_state()),
            *(X if isinstance(X, dict) else ()),
            *[(x.shape[1:], x.dtype, x.requires_grad) for x in tensors],
        )
        if (first := self._programs.get(form)) is not None:
            if not self.state.has_user_code:
                return first
            program = self._record(self._roots[form], X, training)
            self.varies |= program is not first
            return program
        if self._differs_in_eval and not training:
            raise NotStackableError("the module has a TransformerEncoder with mask_check=False")
        if len(self._roots) >= _MAX_INPUT_FORMS:
            self._roots.clear()
            self._programs.clear()
        if form not in self._roots:
            self._roots[form] = Node([make_placeholder(x[0]) for x in tensors])
        before = _random_states()
        self._programs[form] = self._record(self._roots[form], X, training)
        self.varies |= _random_states() != before
        return self._programs[form]

    def expect_other_programs(self) -> None:
        """Take note that a branch on a tensor's values now goes the other way."""
        self._programs.clear()

    def _record(self, root: Node, X: TensorTree, training: bool, *, again: bool = False) -> Program:
        recording = Recording(root, self.state)
        output = self._forward(recording, X, training)
        programs, key = recording.node.programs, output if type(output) is Value else repr(output)
        if key not in programs:
            if again:
                raise NotStackableError("the module makes tensors outside of torch's functions")
            programs[key] = self._new_program(recording, output)
            # A tensor from elsewhere is a constant only if the next call finds the same one.
            # Otherwise it was computed out of sight, as by TorchScript or torch.from_numpy.
            if recording.has_foreign_constants:
                if self.is_stateful:
                    raise NotStackableError("the module's forward can't be run twice on a batch")
                return self._record(root, X, training, again=True)
        return programs[key]

    def _forward(self, recording: Recording, X: TensorTree, training: bool) -> TensorTree:
        """Run the module under `recording`. Returns its output, with a `Value` for each tensor."""
        module = self.module
        if not (self._overrides_train or training == module.training == self._training):
            module.train(training)
        self._training = training
        try:
            with recording:
                if self._overrides_train:  # skorch calls it in every step
                    module.train(training)
                output = call(module, with_tensors(X, recording.inputs))
            if recording.error is None and not self.state.is_unchanged():
                self._follow_assignments(recording)
        except UnknownBranch:  # the program ends here, and its last operation raises
            self.state.restore()
            return value_at(recording.operations[-1].reads[0])
        except BaseException:
            self.state.restore()
            if recording.error is None:
                raise
        if recording.error is not None:  # whatever the module has made of it
            self.state.restore()
            raise recording.error
        return map_arguments(
            recording.as_output, tuple(output) if isinstance(output, tuple) else output
        )

    def _follow_assignments(self, recording: Recording) -> None:
        """Keep what `forward` assigned: a plain value as it is, and a buffer as a copy in place."""
        assignments = self.state.take_back_assignments()
        plain = [each for each in assignments if isinstance(each[2], IMMUTABLE)]
        buffers = [(where.get(key), new) for where, key, new in assignments if torch.is_tensor(new)]
        if not (
            self.state.is_unchanged()
            and len(plain) + len(buffers) == len(assignments)
            and all(isinstance(where.get(key), IMMUTABLE) for where, key, _ in plain)
            and recording.replace_buffers(buffers)
        ):
            raise NotStackableError(
                "the module's forward changes attributes that are neither numbers nor buffers; "
                "return such tensors as further outputs instead"
            )
        for where, key, value in plain:
            where[key] = value
        self.is_stateful |= bool(plain)

    def _new_program(self, recording: Recording, output: TensorTree) -> Program:
        """The recorded program, unless the module did more with the placeholders than it shows."""
        if any(tensor.grad_fn is not None for tensor in recording.tensors):
            raise NotStackableError(
                "the module uses a torch.autograd.Function of its own; write it with torch's "
                "functions, such as x + (f(x) - x).detach()"
            )
        placeholders = list(map(make_placeholder, recording.tensors))
        alive = weakref.WeakSet(recording.temporary)
        recording.release()
        if alive:
            gc.collect()
        if alive:
            raise NotStackableError(
                "the module keeps a tensor after its forward pass; return it instead"
            )
        first = output[0] if isinstance(output, tuple) else output
        if type(first) is not Value:
            raise NotStackableError("the module's output does not come from torch's functions")
        indices: dict[int, int] = {id(each): index for index, each in enumerate(placeholders)}
        returned = map_arguments(lambda x: placeholders[x.index] if type(x) is Value else x, output)
        outputs = tuple(indices[id(each)] for each in tensors_in(returned))
        return Program(
            recording.operations, outputs, returned, len(self.state.tensors), placeholders
        )


def _random_states() -> bytes:
    """The states of the global generators of Python and NumPy, whose draws torch can't see."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
