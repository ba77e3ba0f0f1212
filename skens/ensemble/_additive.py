"""What fusion and boosting share: their members are the terms of a sum of scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from skorch import NeuralNet
from torch import nn

from skens._data._inputs import Inputs
from skens._export._nets import scores_module
from skens._export._parts import Formula
from skens._training._head import Head, primary
from skens._training._probe import distribution_of
from skens._training._step import Step
from skens._utils._tensors import send, widest_float
from skens.ensemble._aggregation import Aggregation
from skens.ensemble._base import BaseEnsemble, no_parameter
from skens.ensemble._devices import check_one_device
from skens.ensemble._members import Members, Outputs, Rows
from skens.ensemble._stacked import Form
from skens.nets._predict import Overrides, in_target_units, predict_scores


@dataclass(eq=False, repr=False, kw_only=True)
class AdditiveEnsemble(BaseEnsemble):
    """An ensemble whose members don't predict by themselves, and so need no folds or combiner."""

    cv: None = no_parameter()
    refit: bool = no_parameter()
    combiner: None = no_parameter()

    _sums_scores = True

    def _check_params(self) -> None:
        super()._check_params()
        check_one_device(self, "needs the other members' outputs in each member's loss")
        if kind := distribution_of(self.estimator):
            raise ValueError(
                f"The net has distribution={kind!r}, but a member of {type(self).__name__} is a "
                "term in a sum, and has no variance of its own. Leave distribution out, or use an "
                "ensemble whose members stand alone, such as VotingRegressor."
            )


class ScoreSum(Aggregation):
    """``offset + factor * sum(scores)``, where scores are logits or regression outputs.

    For a classifier, the softmax or sigmoid of that sum gives the probabilities.
    """

    def __init__(self, members: Members, factor: float, offset: np.ndarray | None = None) -> None:
        super().__init__(members)
        self.head, self.factor = Head(**members.estimators[0].head_), float(factor)
        self.offset = torch.zeros(1).double() if offset is None else as_scores(offset, self.head)

    def scores(self, inputs: Inputs, rows: Rows) -> Outputs:
        """Each member's logits, or for regression its predictions."""

        def alone(net: NeuralNet, inputs: Inputs, rows: Rows) -> np.ndarray:
            return predict_scores(net, inputs, rows, self.members.overrides).numpy()

        return self.members.outputs(inputs, rows, alone, Form(scores=True))

    def predict(self, inputs: Inputs, rows: Rows) -> np.ndarray:
        total = torch.from_numpy(np.sum(self.scores(inputs, rows), axis=0))
        return self.head.prediction(self.offset.to(total) + self.factor * total).numpy()

    def predict_held_out(self, inputs: Inputs) -> np.ndarray:
        values = np.full((len(inputs), self.members.n_outputs), np.nan)
        rows = self.members.estimators[0].held_out_rows_  # the same for all members
        values[rows] = self.predict(inputs, rows)
        return values

    def predict_steps(self) -> list[nn.Module]:
        nets = self.members.estimators
        link = Formula(_predict_sum, len(nets), self.head, factor=[self.factor], offset=self.offset)
        return [scores_module(nets), link]


def _predict_sum(
    table: torch.Tensor, count: int, head: Head, factor: torch.Tensor, offset: torch.Tensor
) -> torch.Tensor:
    return head.prediction(offset + factor * table.reshape(table.shape[0], count, -1).sum(1))


def as_scores(values: np.ndarray, head: Head) -> torch.Tensor:
    """One value for each class or target, reduced to one logit if that is all the net emits."""
    return torch.tensor(values[1:] - values[:1] if head.task == "binary" else values)


class FixedMembers:
    """Trained members whose sum enters the loss of others. Their scores are cached where possible.

    `rows` are those that the members in training may see; by default all.
    """

    def __init__(self, nets: Sequence[NeuralNet], inputs: Inputs, rows: Rows = None) -> None:
        self.nets, self._inputs, self._rows = list(nets), inputs, rows
        self._total, self._n_summed = torch.zeros(()), 0

    def total(self, step: Step) -> torch.Tensor:
        """The sum of their logits, or values in y's units, for the step's rows."""
        device = step.output.device
        # Targets that a net scales may be too large for its own type.
        dtype = (
            widest_float(device) if hasattr(step._nets[0], "target_scale_") else step.output.dtype
        )
        if not self.nets:
            return torch.zeros((), dtype=dtype, device=device)
        if step._rows is None:  # the inputs may be augmented, or come from elsewhere
            return torch.stack([_scores(net, step, dtype) for net in self.nets]).sum(0)
        for net in self.nets[self._n_summed :]:
            self._total = self._total.to(device, dtype) + self._all_scores(net).to(device, dtype)
            self._n_summed += 1
        return self._total[send(torch.from_numpy(step._rows).long(), device)]

    def _all_scores(self, net: NeuralNet) -> torch.Tensor:
        # What is trained must not depend on the net's predict_dtype.
        scores = predict_scores(net, self._inputs, self._rows, Overrides(dtype="auto"))
        if self._rows is None:
            return scores
        padded = scores.new_zeros(len(self._inputs), scores.shape[1])
        return padded.index_copy_(0, torch.from_numpy(self._rows).long(), scores)


@torch.no_grad()
def _scores(net: NeuralNet, step: Step, dtype: torch.dtype) -> torch.Tensor:
    net.module_.eval()
    return in_target_units(net, Head(**net.head_).scores(primary(net.infer(step.X)).to(dtype)))
