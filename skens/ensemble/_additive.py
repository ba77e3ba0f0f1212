"""What fusion and boosting share: their members are the terms of a sum of scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from skorch import NeuralNet

from skens._data._inputs import Inputs
from skens._training._head import Head, primary
from skens._training._step import Step
from skens.ensemble._base import BaseEnsemble, no_parameter
from skens.ensemble._members import Rows
from skens.nets._predict import in_target_units, predict_scores


@dataclass(eq=False, repr=False, kw_only=True)
class AdditiveEnsemble(BaseEnsemble):
    """An ensemble whose members don't predict by themselves, and so need no folds or combiner."""

    cv: None = no_parameter()
    refit: bool = no_parameter()
    combiner: None = no_parameter()

    _sums_scores = True


class FixedMembers:
    """Trained members whose sum enters the loss of others. Their scores are cached where possible.

    `rows` are those that the members in training may see; by default all.
    """

    def __init__(self, nets: Sequence[NeuralNet], inputs: Inputs, rows: Rows = None) -> None:
        self.nets, self._inputs, self._rows = list(nets), inputs, rows
        self._total, self._n_summed = torch.zeros(()).double(), 0

    def total(self, step: Step) -> torch.Tensor:
        """The sum of their logits, or values in y's units, for the step's rows, in float64."""
        device = step.output.device
        if not self.nets:
            return torch.zeros((), dtype=torch.float64, device=device)
        if step._rows is None:  # the inputs may be augmented, or come from elsewhere
            return torch.stack([_scores(net, step) for net in self.nets]).sum(0)
        for net in self.nets[self._n_summed :]:
            self._total = self._total.to(device) + self._all_scores(net).to(device)
            self._n_summed += 1
        return self._total[torch.from_numpy(step._rows).to(device)]

    def _all_scores(self, net: NeuralNet) -> torch.Tensor:
        scores = predict_scores(net, self._inputs, self._rows)
        if self._rows is None:
            return scores
        padded = scores.new_zeros(len(self._inputs), scores.shape[1])
        return padded.index_copy_(0, torch.from_numpy(self._rows), scores)


@torch.no_grad()
def _scores(net: NeuralNet, step: Step) -> torch.Tensor:
    net.module_.eval()
    return in_target_units(net, Head(**net.head_).scores(primary(net.infer(step.X)).double()))
