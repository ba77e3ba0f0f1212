"""Detect a user's module that fixes the batch size while it is recorded as a graph.

Python's `len` must return an int, so only a strict export, which reads the code, can keep `len(x)`
symbolic. The ONNX exporter would silently accept the example's size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from skens._training._head import primary
from skens._utils._tensors import call, tensors_in
from skens._utils._typing import TensorTree
from skens._utils._warnings import warn


def call_module(module: nn.Module, X: TensorTree) -> torch.Tensor:
    """The primary output of a member's module, with a warning if it fixes the batch size."""
    if torch.compiler.is_dynamo_compiling() or not _is_dynamic(rows := tensors_in(X)[0].shape[0]):
        return primary(call(module, X))
    message = (
        f"{type(module).__name__}.forward fixes the number of rows at the example's, so the graph "
        "takes no other. Count rows by x.shape[0] instead of len(x), and neither loop over them "
        "nor turn the count into an int or float. To keep len(x), export with strict=True."
    )
    with _RefuseLen(message) if torch.onnx.is_in_onnx_export() else contextlib.nullcontext():
        output = primary(call(module, X))
    if not _is_dynamic(rows):
        warn(message)
    return output


def _is_dynamic(size: int | torch.SymInt) -> bool:
    if not isinstance(size, torch.SymInt):
        return False
    from torch.fx.experimental import symbolic_shapes  # which imports SymPy, and is slow

    # The ONNX exporter only narrows the range of a size, which an older torch does not look at.
    return not getattr(symbolic_shapes, "has_static_value", symbolic_shapes.is_concrete_int)(size)


class _RefuseLen(TorchFunctionMode):
    """Raises at `len` of a dynamic axis. The ONNX exporter then tries a strict export."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def __torch_function__(
        self, func: Callable[..., Any], types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.Tensor.__len__ and args[0].ndim and _is_dynamic(args[0].shape[0]):
            raise RuntimeError(self.message)
        return func(*args, **(kwargs or {}))
