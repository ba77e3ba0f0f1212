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
from sklearn.utils import Bunch

from skens._utils._memory import check_fits
from skens._utils._typing import Array, Device
from skens.combine._confusions import fit_confusions
from skens.combine._lbfgs import Evaluation, Preconditioner, minimize
from skens.combine._links import Link, dense_costs
from skens.combine._pooling import Pooling, from_logits
from skens.combine._specialists import ITERATIONS
from skens.combine._table import Blocks
from skens.combine._targets import LabelledRows, Targets
from skens.costs import Cost
from skens.transport._arrays import to_numpy, to_tensor
from skens.transport._inputs import GO_SPARSE, map_distinct

# The priors' standard deviations, on a logarithmic scale. A setting of the members is the sum of a
# shared part, which few rows pin down, and a part for each member. The last two are those that
# can't be shifted row by row.
_PRIOR_SCALES = {
    "weights": (0.0, 1.5),
    "temperatures": (0.5, 0.5),
    "floors": (2.0, 2.0),
    "offsets": (0.5, 0.5),
    "temperature": (0.7, 0.0),
    "reg": (0.5, 0.0),
    "bias": (0.0, 0.4),
}
_FLOOR = 3e-3  # the mass that is spread over a member's labels, before tuning
_BOUND = 6.0  # in standard deviations; settings level off past it, so that a trial stays finite
_TOL, _MAX_PASSES = 1e-5, 120
_REG_STEP = 1e-3  # of a finite difference, in log reg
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
        calibration = {**settings, "temperature": settings["temperature"].reshape(-1, 1)}
        pooling = self.fold.scale_reg(settings["reg"])._replace(calibration=calibration)
        weights = self.weights * settings["weights"].t()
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
        best = minimize(objective, start, tol=_TOL, max_calls=_MAX_PASSES)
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
    """The penalised log loss and its derivatives, with settings in units of their priors' scales.

    The weights and temperatures nearly stand in for each other, and more so with more targets. So
    the optimizer needs their joint curvature, which the empirical Fisher matrix estimates: the sum
    of the outer products of the rows' gradients. The backward pass gives those as the gradient of
    a shift of zero for each row.
    """

    def __init__(self, rows: LabelledRows, folds: Sequence[Fold], device: Device) -> None:
        counts = {"temperature": 0, "reg": 0, "bias": folds[0].links[0].relation.shape[1]}
        self.sizes = [1 + counts.get(name, len(rows.members)) for name in _PRIOR_SCALES]
        self.weights = rows.y_true.weights
        self.exclusive, self.device = folds[0].pooling.exclusive, device
        self.batches = []
        for fold in folds:
            n_iter = fold.pooling.solver.max_iter if fold.pooling.solver else 1
            n_iter += ITERATIONS * bool(fold.pooling.covers)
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

    def settings(
        self, point: torch.Tensor, shifts: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """The settings at `point`. `shifts` move its first entries, with a column for each row."""
        parts = _bounded(point).split(self.sizes)
        if shifts is not None:
            shifted = _bounded(point[: len(shifts), None] + shifts)
            parts = shifted.split(self.sizes[:-2]) + parts[-2:]
        logs = {}
        for name, part in zip(_PRIOR_SCALES, parts, strict=True):
            shared, each = _PRIOR_SCALES[name]
            logs[name] = shared * part[0] + each * part[1:] if len(part) > 1 else shared * part[0]
        logs["floors"] = logs["floors"] + math.log(_FLOOR)
        return {k: v if k in ("offsets", "bias") else v.exp() for k, v in logs.items()}

    def _losses(self, logits: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        y = self._to_device(self.y_smooth[rows])
        if self.exclusive:
            return F.cross_entropy(logits, y, reduction="none")
        return F.binary_cross_entropy_with_logits(logits, y, reduction="none").sum(1)

    def _reg_slopes(
        self, batch: _Batch, settings: dict[str, torch.Tensor], losses: torch.Tensor
    ) -> torch.Tensor:
        """Each row's derivative by `reg`. The rows share a kernel, so autograd gives only a sum."""
        if (solver := batch.fold.pooling.solver) is None or solver.reg is None:
            return torch.zeros_like(losses)
        with torch.no_grad():
            logits = batch.logits({**settings, "reg": settings["reg"] * math.exp(_REG_STEP)})
            change = self._losses(logits, batch.fold.rows) - losses
        return change * _PRIOR_SCALES["reg"][0] / _REG_STEP

    def __call__(self, values: np.ndarray) -> Evaluation:
        point = torch.tensor(values, device=self.device, requires_grad=True)
        size = sum(self.sizes[:-2])
        loss = float(values @ values) / 2
        fisher, variances = np.zeros((size + 1, size + 1)), np.zeros(self.y_smooth.shape[1])
        for batch in self.batches:
            weights = self.weights[batch.fold.rows]
            shifts = point.new_zeros((size, len(weights)), requires_grad=True)
            logits = batch.logits(settings := self.settings(point, shifts))
            losses = self._losses(logits, batch.fold.rows)
            part = losses @ self._to_device(weights)
            part.backward(inputs=[point, shifts])  # and not into a kernel that the user is learning
            assert shifts.grad is not None
            if not (part.isfinite() and shifts.grad.isfinite().all()):
                return Evaluation.rejected(values)
            loss += part.item()
            slopes = np.vstack(
                [
                    to_numpy(shifts.grad) / np.where(weights > 0, weights, 1),
                    to_numpy(self._reg_slopes(batch, settings, losses)),
                ]
            )
            fisher += (slopes * weights) @ slopes.T
            proba = from_logits(to_numpy(logits), exclusive=self.exclusive)
            variances += weights @ (proba * (1 - proba))
        assert point.grad is not None
        if not (point.grad.isfinite().all() and np.isfinite(fisher).all()):
            return Evaluation.rejected(values)
        return Evaluation(loss, to_numpy(point.grad) + values, _preconditioner(fisher, variances))


def _bounded(point: torch.Tensor) -> torch.Tensor:
    inside = point.clamp(-_BOUND, _BOUND)
    return inside + (point - inside).tanh()


def _preconditioner(fisher: np.ndarray, variances: np.ndarray) -> Preconditioner:
    """Invert the curvature: `fisher`, then a diagonal for the bias. The prior adds 1."""
    eigenvalues, axes = np.linalg.eigh(fisher)
    inverse = (axes / (1 + eigenvalues.clip(min=0))) @ axes.T
    diagonal, size = 1 + _PRIOR_SCALES["bias"][1] ** 2 * np.r_[0, variances], len(fisher)
    return lambda vector: np.r_[inverse @ vector[:size], vector[size:] / diagonal]
