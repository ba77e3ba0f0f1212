"""All that changes in a net while it trains, as bytes, and the way back into a net set up alike.

The net is not pickled whole. Its objects are numbered before the training, and each is stored as
its contents. So classes, functions and datasets need not be picklable, and after a restore the
optimizer, hooks and callbacks still hold the objects that they held.
"""

from __future__ import annotations

import io
import pickle
import random
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback
from skorch.history import History
from torch.utils.data import Dataset

from skens._training._pickling import reduce_net
from skens._utils._checks import first_line
from skens._utils._warnings import warn

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)
_VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.ndarray, set, deque)
_FIXED = (type, types.FunctionType, types.MethodType, types.ModuleType, Dataset)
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
    """The objects that `roots` reach now. With `gradients`, those of the weights are state too."""

    def __init__(self, *roots: Any, gradients: bool) -> None:
        self._gradients = gradients
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._changing: list[int] = []
        self._left_out: set[tuple[int, Any]] = set()
        self._epochs: dict[int, tuple[Any, bytes]] = {}
        waiting = deque(roots)
        while waiting:
            waiting += self._enter(waiting.popleft())
        self.outline = [(type(each).__name__, _shape(each)) for each in self._objects]

    def _enter(self, item: Any) -> list[Any]:
        """Number an object, and return those that it holds."""
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, _VALUES) or id(item) in self._numbers:
            return []
        self._numbers[id(item)] = len(self._objects)
        self._objects.append(item)
        if not _may_change(item):
            return []
        self._changing.append(self._numbers[id(item)])
        if isinstance(item, torch.Tensor | History) or type(item) in _GENERATORS:
            return []
        if isinstance(item, dict | list):
            return list(item.values() if isinstance(item, dict) else item)
        return [type(item), *(value for _, value in sorted(_attributes(item).items()))]

    def _contents(self, number: int) -> Any:
        item = self._objects[number]
        if isinstance(item, torch.Tensor):
            keeps = self._gradients and item.is_leaf
            return item.detach(), item.requires_grad, item.grad if keeps else None
        if type(item) in _GENERATORS:
            return _GENERATORS[type(item)][0](item)
        if isinstance(item, list):
            return History(item) if isinstance(item, History) else list(item)
        entries = item if isinstance(item, dict) else _attributes(item)
        return {key: value for key, value in entries.items() if (number, key) not in self._left_out}

    def capture(self) -> bytes:
        """The contents of all objects, as they are now."""
        numbers = [number for number in self._changing if (number, ...) not in self._left_out]
        try:
            return self.dumps({number: self._contents(number) for number in numbers})
        except UNPICKLABLE:
            if not any([self._leave_out_what_fails(number) for number in numbers]):  # noqa: C419
                raise
        return self.capture()

    def _leave_out_what_fails(self, number: int) -> bool:
        contents, before = self._contents(number), len(self._left_out)
        for key, value in contents.items() if type(contents) is dict else [(..., contents)]:
            try:
                self.dumps(value)
            except UNPICKLABLE as error:
                self._left_out.add((number, key))
                what = type(self._objects[number]).__name__ + ("" if key is ... else f".{key}")
                warn(
                    f"checkpoint_dir can't hold {what} ({first_line(error)}), so a resumed fit "
                    "goes on without it. Make it in initialize or on_train_begin, or picklable."
                )
        return len(self._left_out) > before

    def restore(self, captured: bytes) -> None:
        """Give the objects the contents that `capture` found in objects of the same `outline`."""
        for number, contents in self.loads(captured).items():
            item = self._objects[number]
            if isinstance(item, torch.Tensor):
                _restore_tensor(item, *contents)
            elif type(item) in _GENERATORS:
                _GENERATORS[type(item)][1](item, contents)
            elif isinstance(item, list):
                list.__init__(item, contents)
            elif isinstance(item, dict):
                item.clear()
                item.update(contents)
            else:
                vars(item).update(contents)

    def dumps(self, value: Any) -> bytes:
        """A pickle that refers to the numbered objects by their numbers."""
        stream = io.BytesIO()
        _Pickler(stream, self._numbers, self._epochs).dump(value)
        return stream.getvalue()

    def loads(self, pickled: bytes) -> Any:
        """What `dumps` was given."""
        return _Unpickler(io.BytesIO(pickled), self._objects).load()


def _shape(item: Any) -> Any:
    return (*item.shape, str(item.dtype)) if isinstance(item, torch.Tensor) else None


def _may_change(item: Any) -> bool:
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


def _attributes(item: Any) -> dict[str, Any]:
    """An object's attributes, without those that it keeps from a pickle."""
    own = vars(item)
    if isinstance(item, NeuralNet) or not hasattr(item, "__getstate__"):
        return own
    try:
        state = item.__getstate__()
    except (RuntimeError, TypeError):  # as a parametrized module does
        return own
    return {name: own[name] for name in own if name in state} if isinstance(state, dict) else own


def _restore_tensor(tensor: torch.Tensor, values: torch.Tensor, trains: bool, grad: Any) -> None:
    if not tensor.is_leaf:  # it is computed anew in each step
        return
    if tensor.shape != values.shape or tensor.layout != torch.strided:
        tensor.data = values
    elif not torch.equal(tensor, values):  # an expanded tensor takes no copy, and needs none
        tensor.detach().copy_(values)
    tensor.requires_grad_(trains).grad = grad


class _Trial(pickle.Pickler):
    def persistent_id(self, item: Any) -> Any:
        return 0 if isinstance(item, (*_FIXED, *_PARTS, torch.Tensor, *_GENERATORS)) else None


class _Pickler(pickle.Pickler):
    def __init__(self, stream: Any, numbers: dict[int, int], epochs: dict[int, Any]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._numbers, self._epochs = numbers, epochs

    def persistent_id(self, item: Any) -> Any:
        return self._numbers.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and item.layout == torch.strided and item.is_contiguous():
            # torch's own way takes ten times as long for a small tensor.
            raw = item.detach().cpu().flatten().view(torch.uint8).numpy() if item.numel() else None
            return _tensor, (raw, item.dtype, item.shape, str(item.device), item.requires_grad)
        if type(item) is History:
            return _history, ([self._epoch(epoch) for epoch in item],)
        return reduce_net(item)

    def _epoch(self, epoch: dict[str, Any]) -> bytes:
        """A finished epoch's records, which are pickled once for all checkpoints."""
        if id(epoch) not in self._epochs:
            self._epochs[id(epoch)] = epoch, pickle.dumps(epoch)
        return self._epochs[id(epoch)][1]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any, objects: list[Any]) -> None:
        super().__init__(stream)
        self._objects = objects

    def persistent_load(self, number: int) -> Any:
        return self._objects[number]


def _tensor(raw: Any, dtype: torch.dtype, shape: Any, device: str, trains: bool) -> torch.Tensor:
    flat = torch.empty(0, dtype=dtype) if raw is None else torch.tensor(raw).view(dtype)
    return flat.reshape(shape).to(device, copy=True).requires_grad_(trains)


def _history(epochs: list[bytes]) -> History:
    return History(map(pickle.loads, epochs))
