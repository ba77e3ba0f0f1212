"""Fit the weights, the calibration and the regularisation to labelled rows.

The objective is the rows' log loss plus a Gaussian prior that is centred on the untuned combiner.
The prior doesn't grow with the rows, so few labels change little and many decide alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from sklearn.utils import Bunch

from skens._utils._memory import check_fits
from skens._utils._typing import Array, Device
from skens.combine._confusions import fit_confusions
from skens.combine._links import Link, dense_costs
from skens.combine._pooling import Pooling, from_logits
from skens.combine._table import Blocks
from skens.combine._targets import LabelledRows, Targets
from skens.costs import Cost
from skens.transport._arrays import to_numpy, to_tensor
from skens.transport._inputs import GO_SPARSE, map_distinct

# The priors' standard deviations, on a logarithmic scale. A setting of the members is the sum of a
# shared part, which few rows pin down, and a part for each member.
_PRIOR_SCALES = {
    "weights": (0.0, 1.5),
    "temperatures": (0.5, 0.5),
    "floors": (2.0, 2.0),
    "offsets": (0.5, 0.5),
    "temperature": (0.7, 0.0),
    "bias": (0.0, 0.4),
    "reg": (0.5, 0.0),
}
_FLOOR = 3e-3  # the mass that is spread over a member's labels, before tuning
_BOUND = 6.0  # in standard deviations, which keeps every trial step finite
_STOPPING = {"maxiter": 60, "maxfun": 120, "ftol": 1e-6, "gtol": 1e-4}
_GRAPH_VALUES = 2**22  # in one array of every iteration of a backward pass
# Arrays in float64 that are held at once: of the table's size, the result's, and a dense cost's.
_TABLES, _RESULTS, _KERNELS = 3, 6, 8


class Fold(NamedTuple):
    """Some rows, with the untuned pooling to score them by and the links that gave its kernels."""

    pooling: Pooling
    links: list[Link]
    rows: np.ndarray

    def scale_reg(self, factor: Array) -> Pooling:
        """The pooling with any `reg` multiplied by `factor`. It acts on costs, not on kernels."""
        if (solver := self.pooling.solver) is None or solver.reg is None:
            return self.pooling
        reg, kernels = solver.reg * factor, self.pooling.kernels
        pairs = zip(kernels, self.links, strict=True)
        of_costs = {id(kernel) for kernel, link in pairs if isinstance(link.relation, Cost)}
        kernels = map_distinct(lambda k: k._with_reg(reg) if id(k) in of_costs else k, kernels)
        return self.pooling._replace(kernels=kernels, solver=replace(solver, reg=reg))


class _Batch(NamedTuple):
    """Rows of one fold as tensors, few enough for one backward pass."""

    fold: Fold
    members: Blocks
    weights: torch.Tensor

    def logits(self, settings: dict[str, torch.Tensor]) -> torch.Tensor:
        pooling = self.fold.scale_reg(settings["reg"])._replace(calibration=settings)
        weights = self.weights * settings["weights"]
        return pooling.logits(self.members, weights / weights.sum(1, keepdim=True)).scores


def check_memory(
    shape: tuple[int, int], n_targets: int, links: Sequence[Link], device: Device | None
) -> None:
    """Refuse a table of this shape, or gradients through `links`, if they can't be held."""
    n_rows, width = shape
    table = 8 * n_rows * (_TABLES * width + _RESULTS * n_targets)
    what = f"Learning from {n_rows:,} rows of {width:,} columns"
    check_fits(table, None, what, "Fit on a sample of the rows; a few thousand are enough.")
    if entries := sum(map(math.prod, dense_costs(links))):
        what = f"Tuning reg through dense costs of {entries:,} entries"
        check_fits(8 * _KERNELS * entries + table, device, what, GO_SPARSE)


def tune(
    rows: LabelledRows, folds: Sequence[Fold], device: Device | None
) -> tuple[np.ndarray, Bunch, float]:
    """Return factors for the weights, a calibration, and a factor for `reg`."""
    device = "cpu" if device is None else device  # whatever torch's default is
    with torch.inference_mode(False), torch.enable_grad():
        objective = _Objective(rows, folds, device)
        start = np.zeros(sum(objective.sizes))
        bounds = [(-_BOUND, _BOUND)] * len(start)
        best = minimize(objective, start, jac=True, bounds=bounds, options=_STOPPING).x
        settings = objective.settings(torch.tensor(best, device=device))
        logits = objective.logits(settings)
    found = Bunch(**{name: to_numpy(values) for name, values in settings.items()})
    found.temperature = found.temperature.item()
    found.means, found.confusions = fit_confusions(rows, logits, objective.y_smooth)
    return found.pop("weights"), found, found.pop("reg").item()


def _smooth_targets(y_true: Targets, untuned: np.ndarray) -> np.ndarray:
    """Smoothed one-hot targets, much as in Platt scaling.

    Without smoothing, rows on which no member errs would raise the confidence without end. So one
    row's weight goes to the untuned prediction, and up to 0.4 of a row to all targets alike.
    """
    y, count, n_targets = y_true.values, y_true.weights.sum(), untuned.shape[1]
    one_hot = y if y_true.is_indicator else y[:, None] == np.arange(n_targets)
    smoothing, uniform = 0.4 / (count + 30), 1 / (2 if y_true.is_indicator else n_targets)
    return (1 - smoothing) * (count * one_hot + untuned) / (count + 1) + smoothing * uniform


class _Objective:
    """The penalised log loss and its gradient, with settings in units of their priors' scales."""

    def __init__(self, rows: LabelledRows, folds: Sequence[Fold], device: Device) -> None:
        counts = {"temperature": 0, "reg": 0, "bias": folds[0].links[0].relation.shape[1]}
        self.sizes = [1 + counts.get(name, len(rows.members)) for name in _PRIOR_SCALES]
        self.weights = rows.y_true.weights
        self.exclusive, self.device = folds[0].pooling.exclusive, device
        self.batches = []
        for fold in folds:
            n_iter = fold.pooling.solver.max_iter if fold.pooling.solver else 1
            per_row = n_iter * sum(max(link.relation.shape) for link in fold.links)
            count = math.ceil(len(fold.rows) * per_row / _GRAPH_VALUES)
            for some in np.array_split(fold.rows, min(count, len(fold.rows))):
                members, weights = map(self._to_device, rows.take(some)[:2])
                self.batches.append(_Batch(fold._replace(rows=some), members, weights))
        centre = self.settings(torch.zeros(sum(self.sizes), dtype=torch.float64, device=device))
        untuned = from_logits(self.logits(centre), exclusive=self.exclusive)
        self.y_smooth = _smooth_targets(rows.y_true, untuned)

    def logits(self, settings: dict[str, torch.Tensor]) -> np.ndarray:
        order = np.argsort(np.concatenate([batch.fold.rows for batch in self.batches]))
        return np.concatenate([to_numpy(batch.logits(settings)) for batch in self.batches])[order]

    def _to_device(self, values: Blocks) -> Array:
        if isinstance(values, list):
            return list(map(self._to_device, values))
        return to_tensor(values).to(self.device)

    def settings(self, point: torch.Tensor) -> dict[str, torch.Tensor]:
        logs = {}
        for name, part in zip(_PRIOR_SCALES, point.split(self.sizes), strict=True):
            shared, each = _PRIOR_SCALES[name]
            logs[name] = shared * part[0] + each * part[1:] if len(part) > 1 else shared * part[0]
        logs["floors"] = logs["floors"] + math.log(_FLOOR)
        return {k: v if k in ("offsets", "bias") else v.exp() for k, v in logs.items()}

    def __call__(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, device=self.device, requires_grad=True)
        loss = float(values @ values) / 2
        for batch in self.batches:
            logits, rows = batch.logits(self.settings(point)), batch.fold.rows
            y = self._to_device(self.y_smooth[rows])
            if self.exclusive:
                losses = F.cross_entropy(logits, y, reduction="none")
            else:
                losses = F.binary_cross_entropy_with_logits(logits, y, reduction="none").sum(1)
            part = losses @ self._to_device(self.weights[rows])
            part.backward(inputs=[point])  # and not into a kernel that the user is learning
            loss += part.item()
        assert point.grad is not None
        gradient = to_numpy(point.grad) + values
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            return 1e30, np.zeros_like(values)  # the line search backs off
        scale = max(1.0, math.sqrt(self.weights.sum()))
        return loss / scale, gradient / scale
