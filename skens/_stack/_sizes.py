"""Notice a `forward` that takes another course for another number of rows."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from skens._utils._tensors import call, map_tensors, tensors_in

_MOST_ROWS = 512
_SIZE_QUERIES = {"size", "numel", "__len__", "__get__"}  # the last stands for x.shape


def branches_on_rows(module: nn.Module, X: Any, counts: Iterable[int]) -> bool:
    """Whether the module calls other functions for one of `counts` rows than for the rows `X`.

    A folded stack shows it all members' rows at once, and a chain was traced at one size. Only
    vmap is right for a module with a guard such as ``if len(x) > 1``.
    """
    expected = _calls(module, X)
    if not any(function.__name__ in _SIZE_QUERIES for function in expected):
        return False
    given = len(tensors_in(X)[0])
    for count in {min(count, _MOST_ROWS) for count in counts} - {given}:
        other = map_tensors(operator.itemgetter(torch.arange(count) % given), X)
        with contextlib.suppress(ValueError):  # a batch norm refuses to train on one row
            if _calls(module, other) != expected:
                return True
    return False


def _calls(module: nn.Module, X: Any) -> list[Any]:
    X = map_tensors(torch.clone, X)
    with torch.no_grad(), _Recorder() as recorder:
        call(module, X)
    return recorder.calls


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(func)
        return func(*args, **(kwargs or {}))
