"""Keep the number of rows open while a user's module is recorded as a graph.

Python's `len` can only return an int, which fixes the batch at the example's size, and the ONNX
exporters let that pass. So while it is recorded, the module finds a `len` that reads the shape.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import symbolic_shapes

from skens._export._parts import is_recorded
from skens._training._head import primary
from skens._utils._tensors import call, tensors_in
from skens._utils._warnings import warn

# The ONNX exporter only narrows the range of a size, which an older torch does not look at.
_is_fixed = getattr(symbolic_shapes, "has_static_value", symbolic_shapes.is_concrete_int)


def output_of(module: nn.Module, X: Any) -> torch.Tensor:
    """What a member's module makes of X."""
    if torch.compiler.is_dynamo_compiling() or not is_recorded():  # dynamo has its own `len`
        return primary(call(module, X))
    rows = tensors_in(X)[0].shape[0]
    was_open = isinstance(rows, torch.SymInt) and not _is_fixed(rows)
    with _open_len(module):
        output = primary(call(module, X))
    if was_open and _is_fixed(rows):
        warn(
            f"{type(module).__name__}.forward fixes the number of rows at the example's, so "
            "the graph takes no other. Count rows by x.shape[0], and neither loop over them nor "
            "turn the count into an int or float."
        )
    return output


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


@contextmanager
def _open_len(module: nn.Module) -> Iterator[None]:
    owners = {owner for layer in module.modules() for owner in (layer, *type(layer).__mro__)}
    functions = [f for owner in owners for f in vars(owner).values() if inspect.isfunction(f)]
    spaces = [
        space
        for space in (getattr(inspect.unwrap(f), "__globals__", {}) for f in functions)
        if "len" not in space and not space.get("__name__", "").startswith("torch.")
    ]
    for space in spaces:
        space["len"] = _len
    try:
        yield
    finally:
        for space in spaces:
            space.pop("len", None)
