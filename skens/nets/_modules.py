"""The built-in modules, which a net sizes from the data, and how they add penalties."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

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
        The fraction of hidden units that are dropped in training.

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
        """Compute the output for a batch, of shape (n_samples, n_outputs)."""
        return self.layers(self._features(X, parts))

    def _for_stacking(self) -> MLP:
        """Return a view with dropout layers even if `dropout=0`, to stack with other rates."""
        if type(self.layers) is not nn.Sequential or has_hooks(self.layers):
            return self
        layers: list[nn.Module] = []
        for layer in self.layers:
            if layers and type(layer) is nn.Linear and type(layers[-1]) is not nn.Dropout:
                layers.append(nn.Dropout(0.0))
            layers.append(layer)
        view = copy.copy(self)
        view._modules = {**self._modules, "layers": nn.Sequential(*layers)}
        return view


class SoftTree(TabularModule):
    """A soft decision tree (Frosst and Hinton, 2017). A vote of them is a neural forest.

    Each inner node sends a row to its right with the probability ``sigmoid(w @ x + b)``. The output
    is the mean of the leaves' values, by the probability of reaching each: logits, or a regressor's
    values.

    In training mode the backward pass adds the gradient of `balance_penalty`, so the tree needs no
    special loss and works in any skorch net. The recorded loss leaves the penalty out.

    Parameters
    ----------
    n_inputs, n_outputs : int
        The sizes of a row and of its output. `NetClassifier` and `NetRegressor` take them from the
        data.
    depth : int, default=5
        The number of decisions on the way to each of the ``2**depth`` leaves.
    penalty : float, default=1e-3
        The strength of the balance penalty at the root. It halves with each level.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import VotingClassifier
    >>> from skens.nets import SoftTree
    >>> X, y = load_wine(return_X_y=True)
    >>> VotingClassifier(SoftTree, n_estimators=5, random_state=0).fit(X, y).score(X, y)
    1.0
    """

    _static_forward = True

    def __init__(
        self, n_inputs: int, n_outputs: int, depth: int = 5, penalty: float = 1e-3
    ) -> None:
        super().__init__(n_inputs, n_outputs)
        check_positive("depth", depth, integer=True)
        check_positive("penalty", penalty, also=[0, 0.0])
        self.depth, self.penalty = depth, penalty
        self.weight = nn.Parameter(torch.empty(n_inputs, 2**depth - 1))  # level by level
        self.bias = nn.Parameter(torch.empty(2**depth - 1))
        self.leaves = nn.Parameter(torch.empty(2**depth, n_outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new decisions and leaves."""
        nn.init.normal_(self.weight, std=1 / math.sqrt(len(self.weight)))
        nn.init.zeros_(self.bias)
        nn.init.normal_(self.leaves, std=0.1)

    def forward(self, X: torch.Tensor | None = None, **parts: torch.Tensor) -> torch.Tensor:
        """Compute the output for a batch, of shape (n_samples, n_outputs)."""
        levels = self._reach(self._features(X, parts))
        output = levels[-1] @ self.leaves
        if self.training and self.penalty and torch.is_grad_enabled():
            return with_penalty(output, self._imbalance(levels))
        return output

    def balance_penalty(self, X: torch.Tensor) -> torch.Tensor:
        """``-penalty * Σ 2**-level * (log a + log(1 - a)) / 2`` over the inner nodes.

        `a` is the share of the batch's mass at a node that goes right. The penalty is least when
        every node uses both of its subtrees alike.
        """
        return self._imbalance(self._reach(self._features(X, {})))

    def _reach(self, features: torch.Tensor) -> list[torch.Tensor]:
        """Return the probability of reaching each node, as a matrix per level below the root."""
        right = torch.sigmoid(features @ self.weight + self.bias)
        levels = [torch.ones_like(right[:, :1])]
        for turns in right.split([2**level for level in range(self.depth)], dim=1):
            to_right = levels[-1] * turns
            levels.append(torch.stack([levels[-1] - to_right, to_right], dim=2).flatten(1))
        return levels[1:]

    def _imbalance(self, levels: list[torch.Tensor]) -> torch.Tensor:
        terms = []
        for level, reach in enumerate(levels):
            mass = reach.sum(0).reshape(-1, 2) + 1e-8
            terms.append((mass / mass.sum(1, keepdim=True)).log().sum() / 2 ** (level + 1))
        return -self.penalty * torch.stack(terms).sum()


def is_builtin(module: object) -> bool:
    """Return whether a net's `module` is one of the classes for which the defaults are tuned."""
    return module is MLP or module is SoftTree


def with_penalty(output: torch.Tensor, penalty: torch.Tensor) -> torch.Tensor:
    """Return `output`, and give `penalty` the gradient that it would get as a term of the loss."""
    if has_torch_function((output,)) and not torch.compiler.is_compiling():
        return handle_torch_function(with_penalty, (output,), output, penalty)
    return _WithPenalty.apply(output, penalty)


class _WithPenalty(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output: torch.Tensor, penalty: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: object, inputs: tuple, output: torch.Tensor) -> None:
        """Nothing is kept for the backward pass."""

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_ones(())
