"""The computation of a fitted combiner, on NumPy arrays or torch tensors.

Prediction, tuning and export all run a `Pooling`. Tuning substitutes trial values for some of its
fields, and export a module's buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from skens._utils._checks import first_line
from skens._utils._typing import Array
from skens.combine._specialists import complete
from skens.combine._table import Blocks, Kind
from skens.transport import Kernel
from skens.transport._arrays import as_type, backend_of, finfo, normalize_rows, softmax, widen
from skens.transport._solver import Progress, Solver

PoolFunction: TypeAlias = Callable[[Array, Array], Array]

_EPS = 1e-7  # an attribute's score is kept this far from 0 and 1
_SOFT_ONE = 1e-3  # width of the smooth step by which a score's odds keep growing past 1


class Combined(NamedTuple):
    """The result for a batch of rows."""

    scores: Array  # (n_samples, n_targets)
    converged: np.ndarray | bool = True  # one flag per row, or one for all


class Pooling(NamedTuple):
    """A fitted combiner as an immutable value.

    `scores` runs three stages: `prepare` each member, `combine` the members, and calibrate the
    result. The methods take `members` and `weights` as a `Chunk` holds them.
    """

    kinds: Sequence[Kind]
    exclusive: bool  # whether each row has exactly one label
    kernels: Sequence[Any]  # each member's `Kernel`; in a mean, None stands for the identity
    pool: PoolFunction | None  # `BaseCombiner.pool`; None keeps the barycenter
    calibration: Mapping[str, Array] | None
    attribute_tables: Mapping[int, Array]  # by member, for those that are read as a likelihood
    fill_columns: Mapping[int, Array]  # by member: its column for each target, or -1
    order: Array | None  # the permutation from the kernels' columns to `classes_`
    wide: bool = False  # whether the kernels' products need float64
    solver: Solver | None = None
    override: Callable[[Pooling, Blocks, Array], Combined] | None = None  # replaces `combine`
    covers: Mapping[int, Array] = {}  # with specialists: each member's `coverage` of the targets
    specialists: Sequence[int] = ()

    @property
    def only_pools(self) -> bool:
        """Whether the members are distributions over `classes_` that go straight to `pool`."""
        stages = (self.calibration, self.order, self.solver, self.override, *self.kernels)
        return (
            self.exclusive
            and not (self.attribute_tables or self.fill_columns or self.covers)
            and all(stage is None for stage in stages)
        )

    def scores(self, members: Blocks, weights: Array, progress: Progress = None) -> Combined:
        """The final scores, with columns in the order of `classes_`."""
        if self.calibration is None:
            scores, converged = self.combine(self.prepare(members, weights), weights, progress)
        else:
            logits, converged = self.logits(members, weights, progress)
            scores = from_logits(logits, exclusive=self.exclusive)
        return Combined(scores if self.order is None else scores[:, self.order], converged)

    def logits(self, members: Blocks, weights: Array, progress: Progress = None) -> Combined:
        """The calibrated scores before the softmax or sigmoid, in the kernels' column order."""
        assert self.calibration is not None
        scores, converged = self.combine(self.prepare(members, weights), weights, progress)
        logits = _calibrate_result(scores, self.calibration, exclusive=self.exclusive)
        if (confusions := self.calibration.get("confusions")) is not None:
            table = centered_table(members, weights, self.calibration["means"])
            logits = logits + table @ as_type(confusions, table)
        return Combined(logits, converged)

    def prepare(self, members: Blocks, weights: Array) -> Blocks:
        """Calibrate the members, turn attribute scores into classes, and fill in missing labels."""
        if self.calibration is not None:
            members = calibrate_members(members, self.calibration, self.kinds)
        if self.attribute_tables:
            members = list(members)
            for index, table in self.attribute_tables.items():
                members[index] = _class_posterior(members[index], table)
        if self.covers:
            return complete(members, weights, self.covers, self.specialists)
        return _fill_missing(members, weights, self.fill_columns) if self.fill_columns else members

    def combine(self, members: Blocks, weights: Array, progress: Progress = None) -> Combined:
        """Reduce prepared members to one row of scores each, which sums to 1 if `exclusive`."""
        if self.override is not None:
            combined = self.override(self._replace(override=None), members, weights)
        elif self.solver is None:
            combined = Combined(self._pooled(self.carry(members), weights))
        else:  # the solver reports its progress in smaller steps
            scores, converged = self.solver.solve(self.kernels, members, weights, progress)
            if self.pool is not None:
                scores = self._pooled(scores[:, None], weights.sum(1)[:, None])
            return Combined(scores, converged)
        if progress is not None:
            progress(len(combined.scores))
        return combined

    def carry(self, members: Blocks) -> Array:
        """Map each member to the targets as ``K.T @ p``: (n_samples, n_members, n_targets)."""
        first = self.kernels[0]
        shared = not isinstance(members, list) and all(kernel is first for kernel in self.kernels)
        if shared and first is None:
            return members.swapaxes(0, 1)
        if shared and first is not None and isinstance(members, torch.Tensor):
            rows = members.swapaxes(0, 1).flatten(0, 1)  # one product makes a smaller graph
            return self._apply(first, rows).reshape(-1, len(self.kernels), first.shape[1])
        carried = list(map(self._apply, self.kernels, members))
        return backend_of(carried[0]).stack(carried).swapaxes(0, 1)

    def _apply(self, kernel: Kernel | None, proba: Array) -> Array:
        proba = widen(proba) if self.wide else proba
        return proba if kernel is None else kernel.apply_transposed(proba.T).T

    def _pooled(self, proba: Array, weights: Array) -> Array:
        assert self.pool is not None
        scores = self.pool(proba, weights[:, :, None])
        return normalize_rows(scores) if self.exclusive else scores


def check_pool(pooling: Pooling, n_targets: int, name: str, *, tune: bool) -> None:
    """Try a user's `pool`, since a result of the wrong shape could be broadcast unnoticed."""
    if pooling.pool is None or str(pooling.pool.__module__).startswith("skens."):
        return
    n_members = len(pooling.kernels) if pooling.solver is None else 1
    n_rows = 3 if n_members == 2 else 2
    proba = np.full((n_rows, n_members, n_targets), 1 / n_targets)
    weights = np.full((1, n_members, 1), 1 / n_members)
    if (shape := np.shape(pooling.pool(proba, weights))) != (n_rows, n_targets):
        raise ValueError(
            f"{name}.pool returned the shape {shape} for proba of shape {proba.shape}. Reduce over "
            "axis 1, the members, to give (n_samples, n_classes)."
        )
    if tune:
        try:
            pooling.pool(*(torch.tensor(x, requires_grad=True) for x in (proba, weights)))
        except Exception as error:
            raise TypeError(
                f"tune=True needs gradients, but {name}.pool fails on tensors "
                f"({first_line(error)}). Write it with operators and POT's backend (ot.backend) "
                "only, or set tune=False."
            ) from error


def calibrate_members(
    members: Blocks, calibration: Mapping[str, Array], kinds: Sequence[Kind]
) -> Blocks:
    """Add each member's floor to its probabilities, and apply its temperature."""
    settings = [as_type(calibration[k], members[0]) for k in ("floors", "temperatures", "offsets")]
    settings = [each.reshape(len(kinds), -1, 1) for each in settings]  # tuning gives one per row
    if not isinstance(members, list):
        return _calibrated(members, kinds[0], *settings)
    return [_calibrated(*member) for member in zip(members, kinds, *settings, strict=True)]


def _calibrated(
    values: Array, kind: Kind, floor: Array, temperature: Array, offset: Array
) -> Array:
    nx = backend_of(values)
    if kind != "independent":
        return softmax(nx.log(values + floor / values.shape[-1]) / temperature)
    logits = nx.log(values + floor) - nx.log((1 - values).clip(min=0.0) + floor)
    return _sigmoid(logits / temperature + offset)


def _calibrate_result(scores: Array, calibration: Mapping[str, Array], *, exclusive: bool) -> Array:
    """The logits of the combined scores, divided by the temperature, plus each target's bias."""
    nx = backend_of(scores)
    logits = nx.log(scores.clip(min=float(finfo(scores).tiny)))
    if not exclusive:  # an unbalanced barycenter may exceed 1, and must keep its order there
        rest = 1 - scores
        size = nx.sqrt(rest * rest + _SOFT_ONE**2) + nx.abs(rest)
        logits = logits - nx.log(nx.where(rest > 0, size, _SOFT_ONE**2 / size) / 2)
    temperature, bias = (as_type(calibration[name], scores) for name in ("temperature", "bias"))
    return logits / temperature + bias


def from_logits(logits: Array, *, exclusive: bool) -> Array:
    """The softmax of the logits, or their sigmoid for a multi-label task."""
    return softmax(logits) if exclusive else _sigmoid(logits)


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + backend_of(logits).exp(-logits.clip(-80.0, 80.0)))


def centered_table(members: Blocks, weights: Array, means: np.ndarray) -> Array:
    """The members side by side, minus the column means; zero where a member has no weight."""
    sizes = [member.shape[1] for member in members]
    present = (weights > 0)[:, np.repeat(np.arange(len(sizes)), sizes)]
    table = backend_of(weights).concatenate(list(members), axis=1)
    return (table - as_type(means, table)) * present


def _class_posterior(scores: Array, table: Array) -> Array:
    """Class probabilities from independent attribute scores, by the Bernoulli likelihood."""
    nx, has = backend_of(scores), as_type(table, scores)
    present, absent = (nx.log(x.clip(min=_EPS)) for x in (scores, 1 - scores))
    return softmax(present @ has + absent @ (1 - has))


def fill_columns(positions: Sequence[np.ndarray | None], n_targets: int) -> dict[int, np.ndarray]:
    """Turn each member's target for each column into its column for each target, or -1."""
    columns = {}
    for index, targets in enumerate(positions):
        if targets is not None:
            columns[index] = np.full(n_targets, -1)
            columns[index][targets] = np.arange(len(targets))
    return columns


def _fill_missing(members: Blocks, weights: Array, columns: Mapping[int, Array]) -> list[Array]:
    """Give a multi-label member, for each target that it lacks, the mean of those that have it.

    A zero there would count as a vote against the label.
    """
    members = list(members)
    known = {index: as_type(where >= 0, weights) for index, where in columns.items()}
    total = mass = 0
    for index, where in columns.items():
        members[index] = members[index][:, where.clip(min=0)] * known[index]
        total = total + weights[:, index, None] * members[index]
        mass = mass + weights[:, index, None] * known[index]
    mean = total / backend_of(weights).where(mass > 0, mass, 1.0)
    for index in columns:
        members[index] = members[index] + (1 - known[index]) * mean
    return members
