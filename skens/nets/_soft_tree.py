"""A soft decision tree."""

from __future__ import annotations

import math

import torch
from torch import nn

from skens._utils._checks import check_positive
from skens.nets._mlp import TabularModule
from skens.nets._penalty import with_penalty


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
        """The output for a batch, of shape (n_samples, n_outputs)."""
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
        """For each level below the root, each row's probability of reaching each of its nodes."""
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
