"""Boosting's early stopping."""

from __future__ import annotations

import numpy as np
import torch
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit, StratifiedShuffleSplit
from skorch import NeuralNet

from skens._data._data import Data


def uses_absolute_error(net: NeuralNet) -> bool:
    """Whether a net's criterion is the mean absolute error."""
    return net.criterion is torch.nn.L1Loss or isinstance(net.criterion, torch.nn.L1Loss)


def validation_split(data: Data, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows. Groups are kept whole, or else classes are stratified."""
    rows = np.arange(len(data)) if data.weights is None else np.flatnonzero(data.weights)
    groups = None if data.groups is None else data.groups[rows]
    splitter = ShuffleSplit if groups is None else GroupShuffleSplit
    if groups is None and data.task == "multiclass":
        counts = np.unique(data.y[rows], return_counts=True)[1]
        if counts.min() > 1 and min(share, 1 - share) * len(rows) >= len(counts):
            splitter = StratifiedShuffleSplit
    splits = splitter(1, test_size=share, random_state=seed).split(rows, data.y[rows], groups)
    try:
        sides = next(splits)
    except ValueError as error:
        raise ValueError(
            f"validation_fraction={share} leaves no {'row' if groups is None else 'group'} to "
            "train on. Lower it, or set n_iter_no_change=None."
        ) from error
    return np.sort(rows[sides[0]]), np.sort(rows[sides[1]])


class EarlyStopping:
    """Tracks the loss on the validation rows after each member."""

    def __init__(
        self, data: Data, rows: np.ndarray, net: NeuralNet, patience: int, tol: float
    ) -> None:
        self._patience, self._tol = patience, tol
        self._task, self._y = data.task, data.y[rows]
        self._weights = None if data.weights is None else data.weights[rows]
        self._power = 1 if uses_absolute_error(net) else 2
        self.losses: list[float] = []
        self.best_count = 0

    def should_stop(self, predictions: np.ndarray) -> bool:
        """Record the loss after one more member, and return whether patience has run out."""
        self.losses.append(float(np.average(self._row_losses(predictions), weights=self._weights)))
        best = self.losses[self.best_count - 1]
        if not self.best_count or self.losses[-1] < best * (1 - self._tol):
            self.best_count = len(self.losses)
        return len(self.losses) - self.best_count >= self._patience

    def _row_losses(self, predictions: np.ndarray) -> np.ndarray:
        if self._task == "regression":
            return (np.abs(predictions - self._y) ** self._power).mean(axis=1)
        if self._task == "multilabel":
            right = np.where(self._y == 1, predictions, 1 - predictions)
        else:
            right = np.take_along_axis(predictions, self._y[:, None], axis=1)
        return -np.log(right.clip(np.finfo(np.float64).tiny)).mean(axis=1)
