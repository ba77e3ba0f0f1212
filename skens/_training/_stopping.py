"""Built-in early stopping."""

from __future__ import annotations

import math

import torch
from skorch.history import History
from torch import nn

# The patience is a fraction of max_epochs, but at least three epochs, plus a fraction of the epochs
# that it took to reach the lowest loss.
_PATIENCE, _MIN_PATIENCE, _PATIENCE_GROWTH = 0.08, 3, 0.5
# The minimum of many noisy losses is biased low, and a later epoch had a lower learning rate. So a
# later epoch is preferred if its loss is within this relative distance of the lowest.
_TOLERANCE = 0.01
_AVERAGED_FRACTION = 0.2  # the running average covers about this fraction of the epochs so far


class Stopping:
    """Validates a running average of a module's weights, and keeps that of the best epoch.

    At a high learning rate the weights are noisy, and their average predicts better.
    """

    def __init__(self, max_epochs: int) -> None:
        self._patience = max(_MIN_PATIENCE, math.ceil(_PATIENCE * max_epochs))
        self.best_epoch = self._n_averaged = 0
        self._lowest_loss, self._last_improvement = math.inf, 0
        # Each list is empty, or has a tensor for each of the module's parameters.
        self._average: list[torch.Tensor] = []
        self._trained: list[torch.Tensor] = []
        self._best: list[torch.Tensor] = []

    def begin_validation(self, module: nn.Module) -> None:
        """Update the average with the module's weights, and load it into the module."""
        self._trained = [weights.detach().clone() for weights in module.parameters()]
        step = 1 / (1 + _AVERAGED_FRACTION * self._n_averaged)
        pairs = zip(self._average or self._trained, self._trained, strict=True)
        self._average = [average.lerp(weights, step) for average, weights in pairs]
        self._n_averaged += 1
        _load(module, self._average)

    def end_validation(self, module: nn.Module, history: History) -> bool:
        """Load the trained weights again, and return whether training should continue."""
        records = [record for record in history[-1]["batches"] if "valid_loss" in record]
        loss = sum(record["valid_loss"] * record["valid_batch_size"] for record in records)
        if loss < self._lowest_loss:
            self._lowest_loss, self._last_improvement = loss, len(history)
        if loss <= self._lowest_loss + _TOLERANCE * abs(self._lowest_loss) or not self._best:
            self.best_epoch, self._best = len(history), self._average
        _load(module, self._trained)
        self._trained = []
        patience = self._patience + _PATIENCE_GROWTH * self._last_improvement
        return len(history) - self._last_improvement < patience

    def restore_best(self, module: nn.Module) -> None:
        """Load the averaged weights of the best epoch, if an epoch has ended."""
        if self._best:
            _load(module, self._best)


@torch.no_grad()
def _load(module: nn.Module, values: list[torch.Tensor]) -> None:
    for weights, value in zip(module.parameters(), values, strict=True):
        weights.copy_(value)
