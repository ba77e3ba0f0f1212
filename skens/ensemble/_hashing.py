"""Make clones of an unfitted ensemble pickle alike, so that `Pipeline(memory=...)` finds them.

torch pickles a tensor with the address of its memory. Here tensors are pickled by value, through
public functions of torch alone.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from sklearn.frozen import FrozenEstimator
from torch.utils.data import Dataset

_BY_VALUE = (torch.Tensor, torch.nn.Parameter)
_OPAQUE = (type, types.ModuleType, types.FunctionType, FrozenEstimator, Dataset)


class _Reduced:
    """An object that is pickled as the call ``function(*arguments)``."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.reduced = (function, arguments)

    def __reduce__(self) -> Any:
        return self.reduced


def with_tensors_by_value(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` that is good for pickling only; or `state` itself, if it has no tensors."""
    memo: dict[int, Any] = {}
    for item in _reachable(state):
        if type(item) in _BY_VALUE and item.layout == torch.strided and not item.is_meta:
            memo[id(item)] = _by_value(item)
        elif isinstance(item, _OPAQUE):
            memo[id(item)] = item
    if not any(isinstance(stand_in, _Reduced) for stand_in in memo.values()):
        return state
    return copy.deepcopy(state, memo)


def _by_value(tensor: torch.Tensor) -> _Reduced:
    values = tensor.detach().cpu().contiguous()
    values = values.float() if values.dtype == torch.bfloat16 else values  # which NumPy lacks
    make = functools.partial(torch.tensor, dtype=tensor.dtype, device=str(tensor.device))
    data = _Reduced(make, values.numpy())
    if isinstance(tensor, torch.nn.Parameter):
        return _Reduced(torch.nn.Parameter, data, tensor.requires_grad)
    return data


def _reachable(root: Any) -> Iterator[Any]:
    seen, waiting = set(), [root]
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple | set):
            waiting += item
        elif not isinstance(item, (*_OPAQUE, torch.Tensor)):
            waiting += getattr(item, "__dict__", {}).values()
