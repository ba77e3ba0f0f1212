"""Fit the weights, the calibration and the regularisation to labelled rows.

The objective is the rows' log loss plus a Gaussian prior that is centred on the untuned combiner.
The prior doesn't grow with the rows, so few labels change little and many decide alone.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from sklearn.utils import Bunch

from skens._utils._memory import check_fits
from skens.combine._calibration import from_logits
from skens.combine._confusions import fit_confusions
from skens.combine._links import Link, dense_costs
from skens.combine._pooling import Pooling
from skens.combine._table import Chunk, Rows
from skens.combine._targets import Targets
from skens.transport._arrays import to_numpy, to_tensor
from skens.transport._inputs import GO_SPARSE

# The priors' standard deviations, on a logarithmic scale. A setting of the members is the sum of a
# part that all share, which few rows pin down, and a part of each one's own.
_SPREADS = {
    "weights": (0.0, 1.5),
    "temperatures": (0.5, 0.5),
    "floors": (2.0, 2.0),
    "offsets": (0.5, 0.5),
    "temperature": (0.7, 0.0),
    "bias": (0.0, 0.4),
    "reg": (0.5, 0.0),
}
_FLOOR = 3e-3  # the mass that is spread over a member's labels, before tuning
_MOST_SPREADS = 6.0  # from the centre, which keeps every trial step finite
_STOPPING = {"maxiter": 60, "maxfun": 120, "ftol": 1e-6, "gtol": 1e-4}
_GRAPH_VALUES = 2**22  # in one array of every sweep of a backward pass
# Arrays in float64 that are held at once: of the table's size, the result's, and a dense cost's.
_TABLES, _RESULTS, _KERNELS = 3, 6, 8

Part = tuple[Pooling, list[Link], np.ndarray]  # an untuned combiner, its links, and some rows


class _Batch(NamedTuple):
    """Some rows, with the untuned combiner and the links that are used on them."""

    combiner: Pooling
    links: list[Link]
    rows: np.ndarray
    chunk: Chunk


def check_tuning_fits(n_rows: int, links: Sequence[Link], combiner: Any, device: Any) -> None:
    """Refuse to learn from more rows, or to tune through larger `links`, than can be held."""
    width, n_targets = sum(combiner.member_sizes_), len(combiner.classes_)
    table = 8 * n_rows * (_TABLES * width + _RESULTS * n_targets)
    what = f"Learning from {n_rows:,} rows of {width:,} columns"
    check_fits(table, None, what, "Fit on a sample of the rows; a few thousand are enough.")
    if entries := sum(map(math.prod, dense_costs(links))) * hasattr(combiner, "reg"):
        what = f"Tuning reg through dense costs of {entries:,} entries"
        check_fits(8 * _KERNELS * entries + table, device, what, GO_SPARSE)


def tune(
    combiner: Pooling, rows: Rows, parts: Sequence[Part], device: Any
) -> tuple[np.ndarray, Bunch, float]:
    """Factors for the weights, a calibration, and a factor for `reg`.

    `parts` divides the rows, and gives the combiner to use on each part.
    """
    device = "cpu" if device is None else device  # whatever torch's default is
    with torch.inference_mode(False), torch.enable_grad():
        objective = _Objective(combiner, rows, parts, device)
        start = np.zeros(sum(objective.sizes))
        bounds = [(-_MOST_SPREADS, _MOST_SPREADS)] * len(start)
        best = minimize(objective, start, jac=True, bounds=bounds, options=_STOPPING).x
        settings = objective.settings(torch.tensor(best, device=device))
        logits = objective.logits(settings)
    found = Bunch(**{name: to_numpy(values) for name, values in settings.items()})
    found.temperature = found.temperature.item()
    found.means, found.confusions = fit_confusions(rows, logits, objective.truth)
    return found.pop("weights"), found, found.pop("reg").item()


def _logits(batch: _Batch, settings: dict[str, torch.Tensor]) -> torch.Tensor:
    trial = copy.copy(batch.combiner)
    trial.calibration_ = settings
    trial._scale_reg(batch.links, settings["reg"])
    weights = batch.chunk.weights * settings["weights"]
    return trial._logits(batch.chunk._replace(weights=weights / weights.sum(1, True))).scores


def _softened(truth: Targets, untuned: np.ndarray) -> np.ndarray:
    """The labels as probabilities, which give way a little, much as in Platt scaling.

    Rows on which no member errs would else raise the confidence without end. So one row's worth
    goes to what the untuned combiner says, and up to 0.4 of a row to all targets alike.
    """
    count, n_targets = truth.weights.sum(), untuned.shape[1]
    labels = truth.y if truth.is_indicator else truth.y[:, None] == np.arange(n_targets)
    doubt, even = 0.4 / (count + 30), 1 / (2 if truth.is_indicator else n_targets)
    return (1 - doubt) * (count * labels + untuned) / (count + 1) + doubt * even


class _Objective:
    """The penalised log loss and its gradient, of settings in units of their priors' spreads."""

    def __init__(self, combiner: Pooling, rows: Rows, parts: Sequence[Part], device: Any) -> None:
        n_members, n_targets = len(rows.members), len(combiner.classes_)
        counts = {"temperature": 0, "reg": 0, "bias": n_targets}
        self.sizes = [1 + counts.get(name, n_members) for name in _SPREADS]
        self.weights = rows.truth.weights
        self.exclusive, self.device = combiner._exclusive, device
        self.batches = []
        for untuned, links, own in parts:
            per_row = sum(max(link.relation.shape) for link in links)
            count = math.ceil(len(own) * per_row * getattr(untuned, "n_iter_", 1) / _GRAPH_VALUES)
            for some in np.array_split(own, min(count, len(own))):
                members, weights, _ = rows.take(some)
                chunk = Chunk(slice(None), self._placed(members), self._placed(weights))
                self.batches.append(_Batch(untuned, links, some, chunk))
        centre = self.settings(torch.zeros(sum(self.sizes), dtype=torch.float64, device=device))
        self.truth = _softened(
            rows.truth, from_logits(self.logits(centre), exclusive=self.exclusive)
        )

    def logits(self, settings: dict[str, torch.Tensor]) -> np.ndarray:
        order = np.argsort(np.concatenate([batch.rows for batch in self.batches]))
        return np.concatenate([to_numpy(_logits(b, settings)) for b in self.batches])[order]

    def _placed(self, values: Any) -> Any:
        if isinstance(values, list):
            return list(map(self._placed, values))
        return to_tensor(values).to(self.device)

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
        for batch in self.batches:
            logits, truth = (
                _logits(batch, self.settings(point)),
                self._placed(self.truth[batch.rows]),
            )
            if self.exclusive:
                losses = F.cross_entropy(logits, truth, reduction="none")
            else:
                losses = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(1)
            part = losses @ self._placed(self.weights[batch.rows])
            part.backward(inputs=[point])  # and not into a kernel that the user is learning
            loss += part.item()
        gradient = to_numpy(point.grad) + values
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return 1e30, np.zeros_like(values)  # the line search backs off
        scale = max(1.0, math.sqrt(self.weights.sum()))
        return loss / scale, gradient / scale
