"""The validation rows and loss of boosting's early stopping."""

from __future__ import annotations

import numpy as np
import torch
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit, StratifiedShuffleSplit
from skorch import NeuralNet

from skens._data._data import Data


def uses_absolute_error(net: NeuralNet) -> bool:
    """Whether a net's criterion is the mean absolute error."""
    return net.criterion is torch.nn.L1Loss or isinstance(net.criterion, torch.nn.L1Loss)


def validation_split(data: Data, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows. Groups are kept whole, or else classes are stratified."""
    rows = np.arange(len(data)) if data.weights is None else np.flatnonzero(data.weights)
    groups = None if data.groups is None else data.groups[rows]
    splitter = ShuffleSplit if groups is None else GroupShuffleSplit
    if groups is None and data.task == "multiclass":
        counts = np.unique(data.y[rows], return_counts=True)[1]
        if counts.min() > 1 and min(fraction, 1 - fraction) * len(rows) >= len(counts):
            splitter = StratifiedShuffleSplit
    splits = splitter(1, test_size=fraction, random_state=seed).split(rows, data.y[rows], groups)
    try:
        sides = next(splits)
    except ValueError as error:
        raise ValueError(
            f"validation_fraction={fraction} leaves no {'row' if groups is None else 'group'} to "
            "train on. Lower it, or set n_iter_no_change=None."
        ) from error
    return np.sort(rows[sides[0]]), np.sort(rows[sides[1]])


def validation_loss(predictions: np.ndarray, data: Data, rows: np.ndarray, net: NeuralNet) -> float:
    """The log loss, or the squared or absolute error, of the predictions for `rows`."""
    y = data.y[rows]
    if data.task == "regression":
        losses = np.abs(predictions - y) ** (1 if uses_absolute_error(net) else 2)
    else:
        if data.task == "multilabel":
            likelihood = np.where(y == 1, predictions, 1 - predictions)
        else:
            likelihood = np.take_along_axis(predictions, y[:, None], axis=1)
        losses = -np.log(likelihood.clip(np.finfo(np.float64).tiny))
    weights = None if data.weights is None else data.weights[rows]
    return float(np.average(losses.mean(axis=1), weights=weights))
