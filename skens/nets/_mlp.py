"""The default module."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from skens._stack._state import has_hooks
from skens._utils._checks import check_positive, is_number


class TabularModule(nn.Module):
    """A module over flat rows of numbers, which NetClassifier and NetRegressor size from data."""

    input_shift: torch.Tensor
    input_scale: torch.Tensor

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        check_positive("n_inputs", n_inputs, integer=True)
        check_positive("n_outputs", n_outputs, integer=True)
        self.register_buffer("input_shift", torch.zeros(n_inputs))
        self.register_buffer("input_scale", torch.ones(n_inputs))

    def _features(self, X: torch.Tensor | None, parts: dict[str, torch.Tensor]) -> torch.Tensor:
        parts = parts if X is None else {**parts, "X": X}
        columns = [parts[key].reshape(parts[key].shape[0], -1) for key in sorted(parts)]
        features = columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)
        features = features.to(self.input_shift.dtype)
        if (embedding := getattr(self, "input_embedding", None)) is not None:
            return embedding(features)
        return (features - self.input_shift) / self.input_scale


class MLP(TabularModule):
    """A multi-layer perceptron that returns logits, or a regressor's values.

    Rows of any shape are flattened, and the parts of a dict are joined.

    Parameters
    ----------
    n_inputs, n_outputs : int
        The sizes of a row and of its output. `NetClassifier` and `NetRegressor` take them from the
        data.
    hidden_sizes : sequence of int, default=(128, 128)
        The width of each hidden layer.
    activation : callable, default=torch.nn.ReLU
        Makes the layer that follows each hidden one.
    dropout : float, default=0.0
        The share of hidden units that are dropped in training.

    Attributes
    ----------
    input_embedding : TableEmbedding
        Only in a net that was fitted on a table: what turns a row into the `n_inputs` features.
    input_shift, input_scale : tensor of shape (n_inputs,)
        Without that, the first layer sees ``(X - input_shift) / input_scale``. `NetClassifier` and
        `NetRegressor` set these to standardise dense features that are far from unit scale.

    Examples
    --------
    >>> import torch
    >>> from skens.nets import MLP
    >>> MLP(4, 3, hidden_sizes=(16,))(torch.zeros(5, 4)).shape
    torch.Size([5, 3])
    """

    _static_forward = True

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        hidden_sizes: Sequence[int] = (128, 128),
        activation: Callable[[], nn.Module] = nn.ReLU,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(n_inputs, n_outputs)
        widths: Any = [hidden_sizes] if is_number(hidden_sizes) else hidden_sizes
        if isinstance(widths, str) or not all(is_number(w, integer=True) and w > 0 for w in widths):
            raise ValueError(
                f"hidden_sizes={hidden_sizes!r} is not valid. Give a positive integer for each "
                "hidden layer, such as (128, 128)."
            )
        if not (is_number(dropout) and 0 <= dropout < 1):
            raise ValueError(f"dropout={dropout!r} is not valid. Set it to a number in [0, 1).")
        if not callable(activation) or isinstance(activation, nn.Module):
            raise ValueError(
                f"activation={activation!r} is not valid. Give a class, such as torch.nn.ReLU."
            )
        sizes = [n_inputs, *widths]
        layers: list[nn.Module] = []
        for n_in, n_out in itertools.pairwise(sizes):
            layers += [nn.Linear(n_in, n_out), activation(), *[nn.Dropout(dropout)] * (dropout > 0)]
        self.layers = nn.Sequential(*layers, nn.Linear(sizes[-1], n_outputs))

    def forward(self, X: torch.Tensor | None = None, **parts: torch.Tensor) -> torch.Tensor:
        """The output for a batch, of shape (n_samples, n_outputs)."""
        return self.layers(self._features(X, parts))

    def _for_stacking(self) -> MLP:
        """The same module with dropout layers even if `dropout=0`, so that it matches others."""
        if type(self.layers) is not nn.Sequential or has_hooks(self.layers):
            return self
        layers: list[nn.Module] = []
        for layer in self.layers:
            if layers and type(layer) is nn.Linear and type(layers[-1]) is not nn.Dropout:
                layers.append(nn.Dropout(0.0))
            layers.append(layer)
        twin = copy.copy(self)
        twin._modules = {**self._modules, "layers": nn.Sequential(*layers)}
        return twin
