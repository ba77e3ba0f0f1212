"""Stop the settings of a search that are far behind the others, or have diverged."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from skens._training._adapter import NetAdapter

# After each fraction of its epochs, a setting is pruned if its validation loss is above the median
# and exceeds the lowest by this share. A low learning rate or strong regularization starts slowly,
# so the first margin is wide.
_MARGINS = {0.125: 0.5, 0.25: 0.15, 0.5: 0.05}


class Pruner:
    """Median pruning among the nets of one task. A job's `index` is the number of its setting.

    Settings are compared on the folds and the fraction of the training that both have behind them,
    so they need not share a stack. All that it knows is in the nets' histories, and so in their
    checkpoints.
    """

    def __init__(self, members: Sequence[NetAdapter]) -> None:
        self._settings: dict[int, list[NetAdapter]] = {}
        for member in members:
            self._settings.setdefault(member.job.index, []).append(member)

    def prune(self, group: Sequence[NetAdapter]) -> None:
        """After an epoch of `group`: stop all folds of each setting that has no prospects."""
        hopeless = {
            member.job.index
            for member in {member.job.index: member for member in group if member.active}.values()
            for fraction, margin in _MARGINS.items()
            if member.epoch == _epochs(member, fraction)
            and self._is_behind(member, fraction, margin)
        }
        for member in group:
            if member.active and member.job.index in hopeless:
                member.status = "pruned"
        for folds in self._settings.values():
            if lost := [each.status for each in folds if each.status in ("diverged", "pruned")]:
                for member in (member for member in folds if member.active):
                    member.active, member.status = False, lost[0]

    def _is_behind(self, member: NetAdapter, fraction: float, margin: float) -> bool:
        own = self._losses(member.job.index, fraction)
        rivals = [
            self._losses(index, fraction)
            for index, (other, *_) in self._settings.items()
            if other.job.loss == member.job.loss
        ]
        means = [
            statistics.fmean(losses[fold] for fold in own)
            for losses in rivals
            if own and losses.keys() >= own.keys()
        ]
        if not means:
            return False
        loss, lowest = statistics.fmean(own.values()), min(means)
        if sum(mean < loss for mean in means) == 1:  # an ensemble gains from a runner-up
            margin = max(_MARGINS.values())
        return loss > statistics.median(means) and loss > lowest + margin * abs(lowest)

    def _losses(self, index: int, fraction: float) -> dict[int | None, float]:
        """By fold, a setting's lowest validation loss in this fraction of its epochs."""
        losses = {}
        for member in self._settings[index]:
            n_epochs = _epochs(member, fraction)
            stopped_early = not member.active and member.status is None
            if member.validation is not None and (member.epoch >= n_epochs or stopped_early):
                epochs = map(_validation_loss, member.net.history[:n_epochs])
                losses[member.job.fold] = min(filter(math.isfinite, epochs), default=math.inf)
        return losses


def _epochs(member: NetAdapter, fraction: float) -> int:
    return max(2, math.ceil(fraction * member.epochs))


def _validation_loss(epoch: dict) -> float:
    records = [record for record in epoch["batches"] if "valid_loss" in record]
    total = sum(record["valid_loss"] * record["valid_batch_size"] for record in records)
    return total / sum(record["valid_batch_size"] for record in records) if records else math.nan
