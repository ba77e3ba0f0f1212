"""How the members' outputs become the ensemble's prediction, in NumPy and as torch modules.

A strategy chooses one of these classes in `_aggregation`. Prediction, export, uncertainty and the
report all go through it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet
from torch import nn

from skens._data._inputs import Inputs
from skens._training._foreign import predict_foreign, why_foreign
from skens._training._head import Head
from skens.combine._base import BaseCombiner
from skens.ensemble._devices import available_device
from skens.ensemble._members import Members, Rows, expand_to_classes
from skens.nets._predict import predict, predict_scores


class Aggregation(ABC):
    """The path from the inputs, through the members, to the prediction."""

    def __init__(self, members: Members) -> None:
        self.members = members

    def member_outputs(self, inputs: Inputs, rows: Rows) -> list[np.ndarray]:
        """Each member's columns of `transform`."""
        return self.members.predict(inputs, rows)

    def transform(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        """The members' outputs side by side."""
        return np.concatenate(self.member_outputs(inputs, rows), axis=1)

    def transform_steps(self) -> list[nn.Module]:
        """`transform` as a sequence of torch modules."""
        from skens.ensemble import _torch

        return _torch.predictions(self.members)

    @abstractmethod
    def predict(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        """The ensemble's probabilities or predicted targets, of shape (n_rows, n_outputs)."""

    @abstractmethod
    def predict_steps(self) -> list[nn.Module]:
        """`predict` as a sequence of torch modules."""

    @abstractmethod
    def predict_held_out(self, inputs: Inputs) -> np.ndarray:
        """Predictions for the rows that members held out for early stopping; NaN for the others."""


class Mean(Aggregation):
    """The mean of the members' predictions."""

    def combine(self, table: np.ndarray) -> np.ndarray:
        """The prediction from the result of `transform`, in which NaN means abstention."""
        return np.nanmean(table.reshape(len(table), len(self.members.names), -1), axis=1)

    def predict(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        return self.combine(self.transform(inputs, rows))

    def predict_steps(self) -> list[nn.Module]:
        from skens._export._parts import Formula, mean_of_blocks

        return [*self.transform_steps(), Formula(mean_of_blocks, len(self.members.names))]

    def predict_held_out(self, inputs: Inputs) -> np.ndarray:
        held_out = (net.held_out_rows_ for net in self.members.estimators)
        return self.members.mean_on_rows(inputs, dict(enumerate(held_out)))


class FinalStep(Mean):
    """A fitted combiner or final estimator, applied to the members' predictions.

    `name` is the parameter of the ensemble that it came from.
    """

    def __init__(self, members: Members, name: str) -> None:
        super().__init__(members)
        self.name, self.step = name, getattr(members.ensemble, f"{name}_")

    def combine(self, table: np.ndarray) -> np.ndarray:
        allows_nan = self.name != "combiner" or isinstance(self.step, BaseCombiner)
        if allows_nan or not np.isnan(table).any():
            return self.apply(table)
        return super().combine(table)  # out-of-bag predictions, which a classifier can't take

    def apply(self, table: np.ndarray) -> np.ndarray:
        """The step's prediction, with a column for each of the ensemble's outputs."""
        step, members = self.step, self.members
        if (columns := self._columns()) is not None:
            step, table = step.estimator, table[:, columns]
        if is_standard_combiner(step) and type(step).predict_proba is BaseCombiner.predict_proba:
            return step._probabilities(table)
        inputs = Inputs(table, type(step).__name__)
        if isinstance(step, NeuralNet) and not why_foreign(step):
            return predict(step, inputs)
        values = predict_foreign(step, inputs, None, classify=members.task != "regression")
        if values.shape[1] == members.n_outputs:
            return values
        return expand_to_classes(values, step.classes_, members.ensemble.classes_)

    def predict_steps(self) -> list[nn.Module]:
        from skens.ensemble import _torch

        steps = self.transform_steps()
        return steps + _torch.final_step(self.members, self.name, self.step, self._columns())

    def _columns(self) -> np.ndarray | None:
        """The order in which a frozen combiner takes the columns. Raises if a cost is missing."""
        ensemble = self.members.ensemble
        if ensemble._unmet is not None:
            raise ValueError(ensemble._unmet)
        return ensemble._step_columns if is_frozen_combiner(self.step) else None


def is_standard_combiner(step: BaseEstimator) -> bool:
    """Whether `step` is a combiner that does not override `fit`."""
    return isinstance(step, BaseCombiner) and type(step).fit is BaseCombiner.fit


def is_frozen_combiner(step: BaseEstimator) -> bool:
    """Whether `step` is such a combiner inside a `FrozenEstimator`."""
    return isinstance(step, FrozenEstimator) and is_standard_combiner(step.estimator)


class ScoreSum(Aggregation):
    """``offset + factor * sum(scores)``, where scores are logits or regression outputs.

    For a classifier, the softmax or sigmoid of that sum gives the probabilities.
    """

    def __init__(self, members: Members, factor: float, offset: np.ndarray | None = None) -> None:
        super().__init__(members)
        self.head, self.factor = Head(**members.estimators[0].head_), float(factor)
        self.offset = None if offset is None else as_scores(offset, self.head)

    def predict(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        total = torch.from_numpy(np.sum(self.members.scores(inputs, rows), axis=0))
        return _predict_from_sum(total, self.head, self.factor, self.offset).numpy()

    def predict_steps(self) -> list[nn.Module]:
        from skens._export._nets import scores_module
        from skens._export._parts import Formula, sum_of_blocks

        nets = self.members.estimators
        link = Formula(_predict_from_sum, self.head, factor=[self.factor], offset=self.offset)
        return [scores_module(nets), Formula(sum_of_blocks, len(nets)), link]

    def predict_held_out(self, inputs: Inputs) -> np.ndarray:
        values = np.full((len(inputs), self.members.n_outputs), np.nan)
        rows = self.members.estimators[0].held_out_rows_  # the same for all members
        values[rows] = self.predict(inputs, rows)
        return values


class BoostedSum(ScoreSum):
    """A sum whose terms predict nothing by themselves, so that `transform` gives their scores."""

    def member_outputs(self, inputs: Inputs, rows: Rows) -> list[np.ndarray]:
        scores = self.members.scores(inputs, rows)
        if self.head.task == "binary":  # a single logit z stands for the two logits (0, z)
            return [np.hstack([np.zeros_like(logit), logit]) for logit in scores]
        return scores

    def transform_steps(self) -> list[nn.Module]:
        from skens._export._nets import scores_module
        from skens._export._parts import Formula

        padding = [Formula(_two_logits)] if self.head.task == "binary" else []
        return [scores_module(self.members.estimators), *padding]


def staged_predictions(
    nets: Iterable[NeuralNet], inputs: Inputs, rows: Rows, ensemble: BaseEstimator
) -> Iterator[np.ndarray]:
    """A boosted ensemble's prediction after each of `nets`, which may still be in training."""
    total, device = torch.zeros(()), available_device(ensemble.device)
    for net in nets:
        head, total = Head(**net.head_), total + predict_scores(net, inputs, rows, device)
        offset = as_scores(ensemble.init_, head)
        yield _predict_from_sum(total, head, ensemble._rate, offset).numpy()


def as_scores(values: np.ndarray, head: Head) -> torch.Tensor:
    """One value for each class or target, reduced to one logit if that is all the net emits."""
    return torch.tensor(values[1:] - values[:1] if head.task == "binary" else values)


def _predict_from_sum(
    total: torch.Tensor, head: Head, factor: float | torch.Tensor, offset: torch.Tensor | None
) -> torch.Tensor:
    return head.prediction(factor * total if offset is None else offset + factor * total)


def _two_logits(logits: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(1)
