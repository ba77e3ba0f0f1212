"""Make clones of an unfitted ensemble pickle alike, so that `Pipeline(memory=...)` finds them.

torch pickles a tensor with the address of its memory. Here tensors are pickled by value, through
public functions of torch alone.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

import torch
from sklearn.frozen import FrozenEstimator
from torch.utils.data import Dataset

from skens._training._objects import CODE, contents, walk

_SHARED = (*CODE, FrozenEstimator, Dataset)  # neither searched for tensors nor copied


class _Reduced:
    """An object that is pickled as the call ``function(*arguments)``."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = (function, arguments)

    def __reduce__(self) -> tuple:
        return self.reduced


def with_tensors_by_value(state: dict[str, object]) -> dict[str, object]:
    """A copy of `state` that is good for pickling only; or `state` itself, if it has no tensors."""
    leaves = (torch.Tensor, *_SHARED)
    found = list(walk(state, lambda value: [] if isinstance(value, leaves) else contents(value)))
    tensors = [x for x in found if type(x) is torch.Tensor or type(x) is torch.nn.Parameter]
    dense = {id(x): _by_value(x) for x in tensors if x.layout == torch.strided and not x.is_meta}
    shared = {id(value): value for value in found if isinstance(value, _SHARED)}
    return copy.deepcopy(state, shared | dense) if dense else state


def _by_value(tensor: torch.Tensor) -> _Reduced:
    values = tensor.detach().cpu().contiguous()
    values = values.float() if values.dtype == torch.bfloat16 else values  # which NumPy lacks
    make = functools.partial(torch.tensor, dtype=tensor.dtype, device=str(tensor.device))
    data = _Reduced(make, values.numpy())
    if isinstance(tensor, torch.nn.Parameter):
        return _Reduced(torch.nn.Parameter, data, tensor.requires_grad)
    return data
