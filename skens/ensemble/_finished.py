"""The sum of finished members, which a loss needs while other members train."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from skorch import NeuralNet

from skens._data._inputs import Inputs
from skens._training._head import Head, primary
from skens._training._step import Step
from skens.nets._predict import in_target_units, predict_scores


class Finished:
    """Members that no longer change. They run in evaluation mode, once per row if they can.

    `rows` are those that the members in training may see; by default all.
    """

    def __init__(
        self, nets: Sequence[NeuralNet], inputs: Inputs, rows: np.ndarray | None = None
    ) -> None:
        self.nets, self._inputs, self._rows = list(nets), inputs, rows
        self._total, self._n_summed = torch.zeros(()).double(), 0

    def total(self, step: Step) -> torch.Tensor:
        """The sum of their logits, or values in y's units, for the step's rows, in float64."""
        device = step.output.device
        if not self.nets:
            return torch.zeros((), dtype=torch.float64, device=device)
        if step.rows is None:  # the inputs may be augmented, or come from elsewhere
            return torch.stack([_scores(net, step) for net in self.nets]).sum(0)
        for net in self.nets[self._n_summed :]:
            self._total = self._total.to(device) + self._all_scores(net).to(device)
            self._n_summed += 1
        return self._total[torch.from_numpy(step.rows).to(device)]

    def _all_scores(self, net: NeuralNet) -> torch.Tensor:
        scores = predict_scores(net, self._inputs, self._rows)
        if self._rows is None:
            return scores
        spread = scores.new_zeros(len(self._inputs), scores.shape[1])
        return spread.index_copy_(0, torch.from_numpy(self._rows), scores)


@torch.no_grad()
def _scores(net: NeuralNet, step: Step) -> torch.Tensor:
    net.module_.eval()
    return in_target_units(net, Head(**net.head_).scores(primary(net.infer(step.X)).double()))
