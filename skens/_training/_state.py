"""Capture the training state of a net as bytes, and restore it into a net that is set up alike.

The net is not pickled whole. Its objects are numbered before the training, and the state of each
is stored. So classes, functions and datasets need not be picklable, and after a restore the
optimizer, hooks and callbacks still hold the objects that they held.
"""

from __future__ import annotations

import io
import pickle
import random
import types
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback
from skorch.history import History
from torch.utils.data import Dataset

from skens._training._objects import CODE, SCALARS, attributes, contents, walk
from skens._training._pickling import reduce_net
from skens._utils._checks import first_line
from skens._utils._warnings import warn

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)
_VALUES = (*SCALARS, np.ndarray, tuple, set, deque)  # stored as part of their owners
_FIXED = (*CODE, types.MethodType, Dataset)
_PARTS = (NeuralNet, torch.nn.Module, torch.optim.Optimizer, Callback)
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda g: g.get_state(), lambda g, state: g.set_state(state)),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
}


class LiveState:
    """The objects that `root` leads to now. With `gradients`, the weights' are state too."""

    def __init__(self, root: object, *, gradients: bool) -> None:
        self._gradients = gradients
        self._changing: dict[int, object] = {}  # by id
        self._left_out: set[tuple[int, object]] = set()  # an object's id, and a key or `...`
        self._epochs: dict[int, tuple[dict, bytes]] = {}
        found = {id(x): x for x in walk(root, self._children) if not isinstance(x, _VALUES)}
        self._objects = list(found.values())
        self._numbers = {key: number for number, key in enumerate(found)}
        self.outline = [(type(each).__name__, _shape(each)) for each in self._objects]

    def _children(self, item: object) -> list[object]:
        """Note an object that has state, and return those that it holds."""
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, _VALUES) or not _may_change(item):
            return []
        self._changing[id(item)] = item
        if isinstance(item, (torch.Tensor, History, *_GENERATORS)):
            return []
        return [type(item), *contents(item)]

    def _state(self, item: object) -> object:
        if isinstance(item, torch.Tensor):
            keeps = self._gradients and item.is_leaf
            return item.detach(), item.requires_grad, item.grad if keeps else None
        if type(item) in _GENERATORS:
            return _GENERATORS[type(item)][0](item)
        if isinstance(item, list):
            return History(item) if isinstance(item, History) else list(item)
        entries = item if isinstance(item, dict) else attributes(item)
        return {key: x for key, x in entries.items() if (id(item), key) not in self._left_out}

    def capture(self) -> bytes:
        """The current state of all objects."""
        items = [item for key, item in self._changing.items() if (key, ...) not in self._left_out]
        n_left_out = len(self._left_out)
        try:
            return self.dumps([(item, self._state(item)) for item in items])
        except UNPICKLABLE:
            for item in items:
                self._leave_out_what_fails(item)
            if len(self._left_out) == n_left_out:
                raise
        return self.capture()

    def _leave_out_what_fails(self, item: object) -> None:
        state = self._state(item)
        for key, value in state.items() if type(state) is dict else [(..., state)]:
            try:
                self.dumps(value)
            except UNPICKLABLE as error:
                self._left_out.add((id(item), key))
                what = type(item).__name__ + ("" if key is ... else f".{key}")
                warn(
                    f"checkpoint_dir can't hold {what} ({first_line(error)}), so a resumed fit "
                    "goes on without it. Make it in initialize or on_train_begin, or picklable."
                )

    def restore(self, captured: bytes) -> None:
        """Give the objects the state that `capture` found in objects of the same `outline`."""
        for item, state in self.loads(captured):
            if isinstance(item, torch.Tensor):
                _restore_tensor(item, *state)
            elif type(item) in _GENERATORS:
                _GENERATORS[type(item)][1](item, state)
            elif isinstance(item, list):
                list.__init__(item, state)
            elif isinstance(item, dict):
                item.clear()
                item.update(state)
            else:
                vars(item).update(state)

    def dumps(self, value: object) -> bytes:
        """A pickle that refers to the numbered objects by their numbers."""
        stream = io.BytesIO()
        _Pickler(stream, self._numbers, self._epochs).dump(value)
        return stream.getvalue()

    def loads(self, pickled: bytes) -> Any:
        """What `dumps` was given."""
        return _Unpickler(io.BytesIO(pickled), self._objects).load()


def _shape(item: object) -> tuple | None:
    return (*item.shape, str(item.dtype)) if isinstance(item, torch.Tensor) else None


def _may_change(item: object) -> bool:
    """Whether an object has state to keep. A logger, a file or a thread belongs to its process."""
    if isinstance(item, (torch.Tensor, dict, list, *_PARTS)) or type(item) in _GENERATORS:
        return True
    if isinstance(item, _FIXED) or type(item).__reduce__ is not object.__reduce__:
        return False
    try:
        _Trial(io.BytesIO()).dump(vars(item))
    except Exception:
        return False
    return True


def _restore_tensor(
    tensor: torch.Tensor, values: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None
) -> None:
    if not tensor.is_leaf:  # it is computed anew in each step
        return
    if tensor.shape != values.shape or tensor.layout != torch.strided:
        tensor.data = values
    elif not torch.equal(tensor, values):  # an expanded tensor takes no copy, and needs none
        tensor.detach().copy_(values)
    tensor.requires_grad_(requires_grad).grad = grad


class _Trial(pickle.Pickler):
    """Pickles only what would not be numbered, to see whether that can be pickled."""

    def persistent_id(self, item: object) -> int | None:
        return 0 if isinstance(item, (*_FIXED, *_PARTS, torch.Tensor, *_GENERATORS)) else None


class _Pickler(pickle.Pickler):
    def __init__(self, stream: BinaryIO, numbers: dict[int, int], epochs: dict[int, tuple]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._numbers, self._epochs = numbers, epochs

    def persistent_id(self, item: object) -> int | None:
        return self._numbers.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and item.layout == torch.strided and item.is_contiguous():
            # torch's own way takes ten times as long for a small tensor.
            raw = item.detach().cpu().flatten().view(torch.uint8).numpy() if item.numel() else None
            return _tensor, (raw, item.dtype, item.shape, str(item.device), item.requires_grad)
        if type(item) is History:
            return _history, (list(map(self._epoch, item)),)
        return reduce_net(item)

    def _epoch(self, epoch: dict) -> bytes:
        """A finished epoch's records, which are pickled once for all checkpoints."""
        if id(epoch) not in self._epochs:
            self._epochs[id(epoch)] = epoch, pickle.dumps(epoch)
        return self._epochs[id(epoch)][1]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, objects: list[object]) -> None:
        super().__init__(stream)
        self._objects = objects

    def persistent_load(self, number: int) -> object:
        return self._objects[number]


def _tensor(
    raw: np.ndarray | None, dtype: torch.dtype, shape: torch.Size, device: str, requires_grad: bool
) -> torch.Tensor:
    flat = torch.empty(0, dtype=dtype) if raw is None else torch.tensor(raw).view(dtype)
    return flat.reshape(shape).to(device, copy=True).requires_grad_(requires_grad)


def _history(epochs: list[bytes]) -> History:
    return History(map(pickle.loads, epochs))
