"""The rule by which a net stops by itself, and the weights that it then keeps."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

# A net stops after this many epochs without a lower loss: a share of the limit, but at least three,
# plus a share of the epochs for which it has been improving.
_PATIENCE, _LEAST_PATIENCE, _PATIENCE_GROWTH = 0.08, 3, 0.5
# A later epoch has had a lower rate, and the least of many noisy losses is too low. So a later
# epoch is preferred if its loss is within this share of the least.
_TOLERANCE = 0.01
_AVERAGED_SHARE = 0.2  # about this share of the latest epochs makes up the running average


class Stopping:
    """Validates a running average of a module's weights, and keeps that of the best epoch.

    While the rate is high the weights jitter, and their average predicts better than they do.
    """

    def __init__(self, max_epochs: int) -> None:
        self._patience = max(_LEAST_PATIENCE, math.ceil(_PATIENCE * max_epochs))
        self.best_epoch = self._n_averaged = 0
        self._least_loss, self._last_improvement = math.inf, 0
        # Each is a list with a tensor for each of the module's parameters, once there is one.
        self._average: list[torch.Tensor] = []
        self._trained: list[torch.Tensor] = []
        self._best: list[torch.Tensor] = []

    def begin_validation(self, module: nn.Module) -> None:
        """Take the module's weights into the average, and give it the average in their place."""
        self._trained = [weights.detach().clone() for weights in module.parameters()]
        share = 1 / (1 + _AVERAGED_SHARE * self._n_averaged)
        pairs = zip(self._average or self._trained, self._trained, strict=True)
        self._average = [average.lerp(weights, share) for average, weights in pairs]
        self._n_averaged += 1
        _load(module, self._average)

    def end_validation(self, module: nn.Module, history: Any) -> bool:
        """Give the module its own weights back, and say whether another epoch is worth its time."""
        records = [record for record in history[-1]["batches"] if "valid_loss" in record]
        loss = sum(record["valid_loss"] * record["valid_batch_size"] for record in records)
        if loss < self._least_loss:
            self._least_loss, self._last_improvement = loss, len(history)
        if loss <= self._least_loss + _TOLERANCE * abs(self._least_loss) or not self._best:
            self.best_epoch, self._best = len(history), self._average
        _load(module, self._trained)
        self._trained = []
        patience = self._patience + _PATIENCE_GROWTH * self._last_improvement
        return len(history) - self._last_improvement < patience

    def restore_best(self, module: nn.Module) -> None:
        """Give the module the weights of its best epoch, if one has ended."""
        if self._best:
            _load(module, self._best)


@torch.no_grad()
def _load(module: nn.Module, values: list[torch.Tensor]) -> None:
    for weights, value in zip(module.parameters(), values, strict=True):
        weights.copy_(value)
