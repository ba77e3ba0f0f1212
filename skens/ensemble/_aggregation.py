"""`Aggregation`: how the members' outputs become a prediction, in NumPy and as torch modules."""

from __future__ import annotations

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import nn

from skens._data._inputs import Inputs
from skens._export._estimators import members_module
from skens._export._parts import Formula, mean_of_blocks
from skens.ensemble._members import Members, Outputs, Rows


class Aggregation:
    """The mean of the members' predictions. Subclasses aggregate in other ways.

    A strategy returns one from `_aggregation`. Prediction, export, uncertainty and the report all
    go through it.
    """

    def __init__(self, members: Members) -> None:
        self.members = members

    @property
    def weights(self) -> np.ndarray:
        """How much each member counts, relative to the others."""
        return np.ones(len(self.members.names))

    def member_outputs(self, inputs: Inputs, rows: Rows) -> Outputs:
        """Each member's columns of `transform`."""
        return self.members.predict(inputs, rows)

    def transform(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        """The members' outputs side by side."""
        return side_by_side(self.member_outputs(inputs, rows))

    def combine(self, table: np.ndarray) -> np.ndarray:
        """The prediction from the members' predictions side by side. NaN means abstention."""
        return np.nanmean(table.reshape(len(table), len(self.members.names), -1), axis=1)

    def predict(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        """The ensemble's probabilities or predicted targets, of shape (n_rows, n_outputs)."""
        return self.combine(self.transform(inputs, rows))

    def predict_held_out(self, inputs: Inputs) -> np.ndarray:
        """Predictions for the rows that members held out for early stopping; NaN for the others."""
        held_out = [(net, net.held_out_rows_) for net in self.members.estimators]
        return self.members.mean_on_rows(inputs, held_out)

    def transform_steps(self) -> list[nn.Module]:
        """`transform` as a sequence of torch modules."""
        members = self.members
        named = [
            (f"member {name!r}", members.estimators[position])
            for name, positions in zip(members.names, members.positions, strict=True)
            for position in positions
        ]
        steps = [members_module(members.ensemble, named, multiclass=members.task == "multiclass")]
        if members.folds:
            columns = _columns_by_fold(members, len(members.folds))
            steps.append(Formula(_mean_of_folds, columns=columns))
        return steps

    def predict_steps(self) -> list[nn.Module]:
        """`predict` as a sequence of torch modules."""
        return [*self.transform_steps(), Formula(mean_of_blocks, len(self.members.names))]


class WeightedMean(Aggregation):
    """The mean of the members' predictions by weights that sum to 1."""

    def __init__(self, members: Members, weights: np.ndarray) -> None:
        super().__init__(members)
        self._weights = weights

    @property
    def weights(self) -> np.ndarray:
        return self._weights

    def combine(self, table: np.ndarray) -> np.ndarray:
        blocks = table.reshape(len(table), len(self._weights), -1)
        return (blocks * self._weights[:, None].astype(table.dtype)).sum(axis=1)

    def predict_steps(self) -> list[nn.Module]:
        return [*self.transform_steps(), Formula(_weighted_blocks, weights=self._weights[:, None])]


def _weighted_blocks(table: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (table.reshape(table.shape[0], weights.shape[0], -1) * weights).sum(1)


def pools_predictions(ensemble: BaseEstimator) -> bool:
    """Whether the ensemble averages its members' predictions, so that their spread is its own."""
    return not ensemble._sums_scores and not hasattr(ensemble, "final_estimator")


def side_by_side(outputs: Outputs) -> np.ndarray:
    """The members' outputs as one table. Those of one stack need no copy."""
    if isinstance(outputs, np.ndarray):
        return outputs.swapaxes(0, 1).reshape(outputs.shape[1], -1)
    return np.concatenate(outputs, axis=1)


def _columns_by_fold(members: Members, n_folds: int) -> np.ndarray:
    """For each fold, the columns of its estimators. All folds share those of a frozen member."""
    blocks, start = [], 0
    for positions, labels in zip(members.positions, members.labels, strict=True):
        columns = start + np.arange(len(positions) * len(labels)).reshape(len(positions), -1)
        blocks.append(np.broadcast_to(columns, (n_folds, len(labels))))
        start += columns.size
    return np.hstack(blocks)


def _mean_of_folds(table: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return table.index_select(1, columns.flatten()).reshape(-1, *columns.shape).mean(1)
