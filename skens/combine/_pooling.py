"""The computation of a fitted combiner, on NumPy arrays or torch tensors.

Prediction, tuning and export all run a `Pooling`. Tuning substitutes trial values for some of its
fields, and export a module's buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from skens._utils._checks import first_line
from skens._utils._typing import Array
from skens.combine import _calibration
from skens.combine._confusions import centered_table
from skens.combine._links import Link, for_each
from skens.combine._table import Blocks, Kind
from skens.costs import Cost
from skens.transport import Kernel
from skens.transport._arrays import (
    LOG_ZERO_MASS,
    as_type,
    backend_of,
    normalize_rows,
    safe_log,
    softmax,
    widen,
)
from skens.transport._kernels import CachingKernel
from skens.transport._solver import Progress, Solver

PoolFunction: TypeAlias = Callable[[Array, Array], Array]

_EPS = 1e-7  # an attribute's score is kept this far from 0 and 1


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

    def scores(self, members: Blocks, weights: Array, progress: Progress = None) -> Combined:
        """The final scores, with columns in the order of `classes_`."""
        if self.calibration is None:
            scores, converged = self.combine(self.prepare(members, weights), weights, progress)
        else:
            logits, converged = self.logits(members, weights, progress)
            scores = _calibration.from_logits(logits, exclusive=self.exclusive)
        return Combined(scores if self.order is None else scores[:, self.order], converged)

    def logits(self, members: Blocks, weights: Array, progress: Progress = None) -> Combined:
        """The calibrated scores before the softmax or sigmoid, in the kernels' column order."""
        assert self.calibration is not None
        scores, converged = self.combine(self.prepare(members, weights), weights, progress)
        logits = _calibration.calibrate_result(scores, self.calibration, exclusive=self.exclusive)
        if (confusions := self.calibration.get("confusions")) is not None:
            table = centered_table(members, weights, self.calibration["means"])
            logits = logits + table @ as_type(confusions, table)
        return Combined(logits, converged)

    def prepare(self, members: Blocks, weights: Array) -> Blocks:
        """Calibrate the members, turn attribute scores into classes, and fill in missing labels."""
        if self.calibration is not None:
            members = _calibration.calibrate_members(members, self.calibration, self.kinds)
        if self.attribute_tables:
            members = list(members)
            for index, table in self.attribute_tables.items():
                members[index] = _class_posterior(members[index], table)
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

    def scalings(self, members: Blocks, weights: Array) -> list[tuple[np.ndarray, np.ndarray]]:
        """For a single row, each member's log u and log v. Its plan is diag(u) K diag(v)."""
        members = self.prepare(members, weights)
        if self.solver is not None:
            return self.solver.scalings(self.kernels, members, weights)
        log_v = np.zeros(self.carry(members).shape[2])
        return [(safe_log(member[0], LOG_ZERO_MASS), log_v) for member in members]

    def scale_reg(self, links: Sequence[Link], factor: Array) -> Pooling:
        """A copy with `reg` multiplied by `factor`. `links` are those that gave the kernels."""
        if self.solver is None or self.solver.reg is None:
            return self
        reg = self.solver.reg * factor
        current = dict(zip(map(id, links), self.kernels, strict=True))

        def rescaled(link: Link) -> Kernel | None:
            kernel = current[id(link)]
            if isinstance(link.relation, Cost) and isinstance(kernel, CachingKernel):
                return kernel._with_reg(reg)
            return kernel

        return self._replace(
            kernels=for_each(links, rescaled), solver=replace(self.solver, reg=reg)
        )


def check_pool(pooling: Pooling, n_targets: int, name: str, *, tune: bool) -> None:
    """Try a user's `pool`, since a result of the wrong shape could be broadcast unnoticed."""
    if pooling.pool is None or pooling.pool.__module__.startswith("skens."):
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


def _class_posterior(scores: Array, table: Array) -> Array:
    """Class probabilities from independent attribute scores, by the Bernoulli likelihood."""
    nx, has = backend_of(scores), as_type(table, scores)
    present, absent = (nx.log(x.clip(min=_EPS)) for x in (scores, 1 - scores))
    return softmax(present @ has + absent @ (1 - has))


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
