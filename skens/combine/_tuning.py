"""Fit the weights, the calibration and the regularisation to labelled rows.

The objective is the rows' log loss plus a Gaussian prior that is centred on the untuned combiner.
The prior doesn't grow with the rows, so few labels change little and many decide alone.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.utils import Bunch

from skens.combine._links import Link
from skens.combine._pooling import Pooling
from skens.combine._table import Chunk, Rows
from skens.transport._arrays import to_numpy, to_tensor

# The priors' standard deviations, on a logarithmic scale. A setting of the members is the sum of a
# part that all share, which few rows pin down, and a part of each one's own.
_SPREADS = {
    "weights": (0.0, 1.0),
    "temperatures": (0.5, 0.5),
    "floors": (2.0, 2.0),
    "offsets": (0.5, 0.5),
    "temperature": (0.7, 0.0),
    "bias": (0.0, 0.3),
    "reg": (0.5, 0.0),
}
_FLOOR = 1e-3  # the mass that is spread over a member's labels, before tuning
_DOUBT = 1.0
_MOST_SPREADS = 6.0  # from the centre, which keeps every trial step finite
_MOST_STEPS = 60
_GRAPH_VALUES = 2**22  # in one array of every sweep of a backward pass


class _Batch(NamedTuple):
    chunk: Chunk
    y: torch.Tensor
    weights: torch.Tensor


def tune(
    combiner: Pooling, parts: Sequence[tuple[list[Link], Rows]], device: Any
) -> tuple[np.ndarray, Bunch, float]:
    """Factors for the weights, a calibration, and a factor for `reg`.

    Each of `parts` is some rows, with the links to use on them.
    """
    with torch.inference_mode(False), torch.enable_grad():
        objective = _Objective(combiner, parts, device)
        start = np.zeros(sum(objective.sizes))
        bounds = [(-_MOST_SPREADS, _MOST_SPREADS)] * len(start)
        options = {"maxiter": _MOST_STEPS, "maxfun": 2 * _MOST_STEPS, "ftol": 1e-6, "gtol": 1e-4}
        best = minimize(objective, start, jac=True, bounds=bounds, options=options).x
        found = {k: to_numpy(v) for k, v in objective.settings(torch.tensor(best)).items()}
    weights, reg = found.pop("weights"), found.pop("reg")
    found["temperature"] = found["temperature"].item()
    return weights, Bunch(**found), reg.item()


class _Objective:
    """The penalised log loss and its gradient, of settings in units of their priors' spreads."""

    def __init__(
        self, combiner: Pooling, parts: Sequence[tuple[list[Link], Rows]], device: Any
    ) -> None:
        self.exclusive, self.device = combiner._exclusive, device
        n_members, n_targets = len(combiner._kinds), len(combiner.classes_)
        counts = {"temperature": 0, "reg": 0, "bias": n_targets}
        self.sizes = [1 + counts.get(name, n_members) for name in _SPREADS]
        self.total = sum(float(rows.truth.weights.sum()) for _, rows in parts)
        self.parts = []
        for links, rows in parts:
            trial = copy.copy(combiner)
            links = trial._set_links(links)
            per_row = sum(max(link.relation.shape) for link in links)
            step = max(1, _GRAPH_VALUES // (per_row * getattr(combiner, "n_iter_", 1)))
            self.parts.append((trial, links, list(self._batches(rows, step))))

    def _batches(self, rows: Rows, step: int) -> Iterator[_Batch]:
        def placed(values: np.ndarray) -> torch.Tensor:
            return to_tensor(values).to(self.device)

        for start in range(0, len(rows.truth.y), step):
            members, weights, truth = rows.take(slice(start, start + step))
            own = placed(members) if isinstance(members, np.ndarray) else list(map(placed, members))
            yield _Batch(
                Chunk(slice(None), own, placed(weights)), placed(truth.y), placed(truth.weights)
            )

    def settings(self, point: torch.Tensor) -> dict[str, torch.Tensor]:
        logs = {}
        for name, part in zip(_SPREADS, point.split(self.sizes), strict=True):
            shared, own = _SPREADS[name]
            logs[name] = shared * part[0] + own * part[1:] if len(part) > 1 else shared * part[0]
        logs["floors"] = logs["floors"] + math.log(_FLOOR)
        return {k: v if k in ("offsets", "bias") else v.exp() for k, v in logs.items()}

    def __call__(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, device=self.device, requires_grad=True)
        loss = float(values @ values) / 2
        for combiner, links, batches in self.parts:
            for batch in batches:
                part = self._loss(copy.copy(combiner), links, batch, self.settings(point))
                part.backward()
                loss += part.item()
        gradient = to_numpy(point.grad) + values
        scale = max(1.0, math.sqrt(self.total))
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return 1e30, np.zeros_like(values)  # the line search backs off
        return loss / scale, gradient / scale

    def _loss(
        self, trial: Pooling, links: list[Link], batch: _Batch, settings: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        trial.calibration_ = settings
        trial._scale_reg(links, settings["reg"])
        weights = batch.chunk.weights * settings["weights"]
        chunk = batch.chunk._replace(weights=weights / weights.sum(1, keepdim=True))
        logits = trial._logits(chunk).scores
        # As in Platt scaling, the labels are softened by a row or so in all. Otherwise rows on
        # which no member errs would drive the confidence up without end.
        doubt = _DOUBT / (self.total + 2 * _DOUBT)
        if self.exclusive:
            losses = torch.nn.functional.cross_entropy(
                logits, batch.y, reduction="none", label_smoothing=doubt
            )
        else:
            losses = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, batch.y * (1 - doubt) + doubt / 2, reduction="none"
            ).sum(1)
        return losses @ batch.weights
