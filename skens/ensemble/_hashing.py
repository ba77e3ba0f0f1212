"""Make clones of an unfitted ensemble pickle alike, so that `Pipeline(memory=...)` finds them.

torch pickles a tensor with the address of its memory. Here tensors are pickled by value, through
public functions of torch alone.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from sklearn.frozen import FrozenEstimator
from torch.utils.data import Dataset

_BY_VALUE = (torch.Tensor, torch.nn.Parameter)
_SHARED = (type, types.ModuleType, types.FunctionType, FrozenEstimator, Dataset)


class _Reduced:
    """An object that is pickled as the call ``function(*arguments)``."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = (function, arguments)

    def __reduce__(self) -> tuple:
        return self.reduced


class _TensorFinder(pickle.Pickler):
    """Collects the tensors that pickle comes to, and the objects that must not be copied."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[torch.Tensor] = []
        self.shared: list[object] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _BY_VALUE and value.layout == torch.strided and not value.is_meta:
            self.tensors.append(value)
        elif isinstance(value, _SHARED):
            self.shared.append(value)
        elif not isinstance(value, torch.Tensor):
            return None
        return 0


def with_tensors_by_value(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` that is good for pickling only; or `state` itself, if it has no tensors."""
    finder = _TensorFinder()
    # If this fails, the caller's pickler reports why, or copes with it as cloudpickle may.
    with contextlib.suppress(Exception):
        finder.dump(state)
    if not finder.tensors:
        return state
    memo = {id(value): value for value in finder.shared}
    return copy.deepcopy(state, memo | {id(x): _by_value(x) for x in finder.tensors})


def _by_value(tensor: torch.Tensor) -> _Reduced:
    values = tensor.detach().cpu().contiguous()
    values = values.float() if values.dtype == torch.bfloat16 else values  # which NumPy lacks
    make = functools.partial(torch.tensor, dtype=tensor.dtype, device=str(tensor.device))
    data = _Reduced(make, values.numpy())
    if isinstance(tensor, torch.nn.Parameter):
        return _Reduced(torch.nn.Parameter, data, tensor.requires_grad)
    return data
