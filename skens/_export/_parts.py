"""The building blocks of an exported module.

Three rules keep the graph right. Rows are counted by `shape[0]`, since `len` fixes the batch size.
Nothing branches on values. And a number whose last digits matter is a tensor with an axis, since
the ONNX exporter rounds Python's numbers to float32, and takes a scalar near 0 or 1 for that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from skens._training._skorch import _STOCK_MODULES
from skens._utils._tensors import float_type, map_tensors, tensors_in
from skens._utils._typing import ArrayLike, TensorTree


class Part(nn.Module):
    """A module with constants. It computes in float64, as the estimators do, until `.float()`."""

    like: torch.Tensor
    needs_float64 = False  # even after `.float()`

    def __init__(self, **arrays: ArrayLike | None) -> None:
        super().__init__()
        self.register_buffer("like", torch.zeros((), dtype=torch.float64), persistent=False)
        for name, values in arrays.items():
            self.register_buffer(name, None if values is None else _constant(values))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def widened(self, values: torch.Tensor) -> torch.Tensor:
        """`values` in the type that the part computes in."""
        wide = self.needs_float64 or self.like.dtype == torch.float64
        return values.to(torch.float64 if wide else torch.float32)


def _constant(values: ArrayLike) -> torch.Tensor:
    values = np.asarray(values)
    dtype = np.int64 if values.dtype.kind in "iu" else np.float64
    return torch.from_numpy(np.array(values, dtype, order="C"))


class Formula(Part):
    """``function(x, *settings, **arrays)``, with the arrays as buffers."""

    def __init__(
        self, function: Callable[..., torch.Tensor], *settings: object, **arrays: ArrayLike | None
    ) -> None:
        super().__init__(**arrays)
        self.function, self.settings, self.names = function, settings, tuple(arrays)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The function's result."""
        arrays = {name: getattr(self, name) for name in self.names}
        arrays = map_tensors(lambda t: self.widened(t) if t.is_floating_point() else t, arrays)
        return self.function(self.widened(x), *self.settings, **arrays)

    def extra_repr(self) -> str:
        """The function's name."""
        return self.function.__name__.strip("_")


class SideBySide(nn.ModuleList):
    """The columns of several modules, for one input."""

    def forward(self, X: TensorTree) -> torch.Tensor:
        """The outputs of all modules, concatenated along the columns."""
        blocks = [part(X) for part in self]
        return torch.cat([x[:, None] if x.ndim == 1 else x for x in blocks], dim=1)


class Exported(Part):
    """A fitted estimator's prediction, as a function of tensors."""

    def __init__(self, steps: Sequence[nn.Module]) -> None:
        super().__init__()
        self.steps = nn.Sequential(*steps)
        self.like = self.like.to(torch.promote_types(float_type(self), torch.float32))
        parts = [part for part in self.steps.modules() if isinstance(part, Part)]
        if any(part.needs_float64 for part in parts):  # what comes before must not underflow
            for part in parts:
                part.needs_float64 = True

    def forward(self, X: TensorTree = None, **parts: torch.Tensor) -> torch.Tensor:
        """The prediction for a tensor, or for a dict of them, which may be given as keywords."""
        if parts:
            X = parts if X is None else {"X": X, **parts}
        tensors = tensors_in(X)
        if not tensors:
            raise TypeError(
                f"X is a {type(X).__name__} without tensors. Give a tensor or a dict of them, "
                "such as torch.tensor(np.asarray(X))."
            )
        wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        return self.steps(X).to(torch.float64 if wide else self.like.dtype)


def mean_of_blocks(table: torch.Tensor, count: int) -> torch.Tensor:
    """The mean of `count` equally wide blocks of columns, ignoring NaN."""
    values = table.reshape(table.shape[0], count, -1)
    present = ~values.isnan()
    return torch.where(present, values, 0.0).sum(1) / present.to(values.dtype).sum(1)


def unscale(y: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Undo ``(y - shift) / scale``."""
    return y * scale + shift


def first_column(values: torch.Tensor) -> torch.Tensor:
    """The first column of a matrix, as a vector."""
    return values[:, 0]


def contiguous_copy(values: torch.Tensor) -> torch.Tensor:
    """A contiguous copy. `contiguous` skips it for one row, and so ties a graph to one row."""
    return values.clone(memory_format=torch.contiguous_format)


def is_recorded() -> bool:
    """Whether the call is being recorded as a graph, by `torch.export` or by TorchScript."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def check_width(X: TensorTree, width: int | None) -> None:
    """Refuse a tensor with other features than `fit` saw, which could be broadcast."""
    if width is None or not isinstance(X, torch.Tensor) or torch.jit.is_tracing():
        return  # TorchScript would warn of the comparison
    if X.ndim < 2 or X.shape[1] != width:
        raise ValueError(
            f"X has the shape {tuple(X.shape)}, but fit saw {width} features. Give it a first "
            f"axis of rows, and a second of {width}."
        )


def refusal(estimator: object, why: str, fix: str) -> TypeError:
    """The error for an estimator that can't be exported."""
    return TypeError(f"to_torch can't export {type(estimator).__name__}: {why}. {fix}.")


def check_not_overridden(estimator: object, methods: Iterable[str], fix: str = "") -> None:
    """Refuse an estimator whose prediction runs code that the module would leave out."""
    for name in methods:
        method = getattr(estimator, name, None)
        # The class counts too, since functools.wraps gives a method its original's module.
        owner = next((cls for cls in type(estimator).__mro__ if name in vars(cls)), method)
        homes = [getattr(each, "__module__", None) or "" for each in (method, owner)]
        stock = all(home.startswith(("skens.", "sklearn.", *_STOCK_MODULES)) for home in homes)
        if method is not None and not stock:
            fix = fix or "Export it without that, and add the change in a module of your own"
            raise refusal(estimator, f"it overrides {name}", fix)
