"""A fitted combiner as a module."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from skens._export._barycenter import Barycenter
from skens._export._kernels import hold
from skens._export._parts import Part, check_not_overridden, check_width, laid_out, refusal
from skens._utils._checks import first_line
from skens.combine import WassersteinCombiner
from skens.combine._base import BaseCombiner
from skens.combine._means import _Mean
from skens.combine._pooling import Combined, Pooling
from skens.combine._table import _MOST_INDEPENDENT, _MOST_OFF, Chunk, Kind
from skens.transport._arrays import backend_of

_AROUND_COMBINE = (
    *("transform", "_transform", "_probabilities", "_checked", "_reader", "_collect"),
    *("_scores", "_logits", "_prepared"),
)
_ON_THE_BACKEND = "Make the change in _combine, with operators and POT's backend (ot.backend) only"


class _Arrays(Part):
    """A dict of arrays as buffers, with as much of a dict's interface as `Pooling` uses."""

    def __init__(self, arrays: dict[Any, Any]) -> None:
        super().__init__(**{str(key): values for key, values in arrays.items()})
        self.keys = tuple(arrays)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, str(key))

    def get(self, key: Any) -> Any:
        return self[key] if key in self.keys else None

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, self[key]) for key in self.keys]


class Combiner(Part):
    """From the members' table to a combiner's scores. A row that it would refuse gives NaN.

    It stands in for the combiner in `Pooling`'s own methods, which calibrate around `_combine`.
    """

    _prepared, _logits, _scores = Pooling._prepared, Pooling._logits, Pooling._scores
    _known = ()  # `_combine` fills in what a member lacks

    def __init__(self, combiner: Any, *, probabilities: bool) -> None:
        methods = [*_AROUND_COMBINE, *["predict_proba"] * probabilities]
        check_not_overridden(combiner, methods, _ON_THE_BACKEND)
        columns = np.concatenate(combiner._columns)
        super().__init__(
            weights=combiner.weights_,
            columns=columns if (columns != np.arange(len(columns))).any() else None,
            order=combiner._order,
            places=_places(combiner),
        )
        self.name, self.sizes = type(combiner).__name__, list(map(int, combiner.member_sizes_))
        self._kinds, self._exclusive = list(combiner._kinds), combiner._exclusive
        self.uniform = len(set(self.sizes)) == len(set(self._kinds)) == 1
        self.cuts = probabilities and not self._exclusive
        self.filled = [index for index, own in enumerate(combiner._known) if own is not None]
        self._tables = _Arrays(combiner._tables) if combiner._tables else None
        self.calibration_ = combiner.calibration_ and _Arrays(dict(combiner.calibration_))
        if self.calibration_ is not None and not self.uniform:  # else each would be a scalar
            self.calibration_.floors = self.calibration_.floors[:, None]

        pooling = type(combiner)._combine
        self.is_mean = pooling is _Mean._combine
        solves = isinstance(combiner, WassersteinCombiner)
        self.barycenter = Barycenter(combiner._solver()) if solves else None
        self.is_barycenter = pooling is WassersteinCombiner._combine
        kernels = list({id(k): k for k in combiner.kernels_ if k is not None}.values())
        self.kernels = nn.ModuleList(hold(kernel, logs=not self.is_mean) for kernel in kernels)
        self.sharing = [[i for i, k in enumerate(combiner.kernels_) if k is own] for own in kernels]
        self.formulas = None if self.is_barycenter else _without_matrices(combiner)
        backend_of(self.weights)  # POT makes its backend once, which must not be under a tracer

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        """The scores, for a table of shape (rows, columns) or (rows, members, labels)."""
        if table.ndim == 3 and set(self.sizes) == {table.shape[2]}:
            table = table.flatten(1)
        check_width(table, sum(self.sizes))
        table = self.widened(table if self.columns is None else table.index_select(1, self.columns))
        members: Any
        if self.uniform:
            blocks = table.reshape(-1, len(self.sizes), self.sizes[0])
            members, present, valid = _read(blocks, self._kinds[0])
            members = members.transpose(0, 1)
        else:
            read = list(map(_read, table[:, None].split(self.sizes, dim=2), self._kinds))
            members = [own[0][:, 0] for own in read]
            present, valid = (torch.cat([own[at] for own in read], dim=1) for at in (1, 2))
        weights = torch.where(present, self.widened(self.weights), 0.0)
        anyone = weights.sum(1, keepdim=True) > 0
        weights = torch.where(anyone, weights, 1.0)
        chunk = Chunk(slice(None), members, weights / weights.sum(1, keepdim=True))
        scores = self._scores(chunk).scores  # type: ignore[misc]
        scores = scores if self.order is None else scores.index_select(1, self.order)
        scores = scores.clamp(max=1.0) if self.cuts else scores
        return torch.where(anyone & valid.all(1, keepdim=True), scores, torch.nan)

    def _combine(self, members: Any, weights: torch.Tensor) -> Combined:
        if self.filled:
            members = self._fill(members, weights)
        sharing = [(held(), self.sharing[index]) for index, held in enumerate(self.kernels)]
        if self.is_barycenter:
            return Combined(self.barycenter(members, weights, sharing))  # type: ignore[misc]
        by_member = {index: kernel for kernel, own in sharing for index in own}
        kernels = [by_member.get(index) for index in range(len(self.sizes))]
        if self.is_mean:
            return Combined(_mean(self.formulas, members, weights, kernels))
        twin: Any = copy.copy(self.formulas)
        twin.kernels_ = kernels
        twin._solver = functools.partial(_Solver, self.barycenter, sharing)
        return twin._combine(members, weights)

    def _fill(self, members: Any, weights: torch.Tensor) -> list[torch.Tensor]:
        """What `fill_unknown` gives, by gathering."""
        known = self.places >= 0
        pairs = zip(self.filled, self.places.clamp(min=0), strict=True)
        values = torch.stack([members[index].index_select(1, own) for index, own in pairs], dim=1)
        shares = torch.where(known, weights[:, self.filled, None], 0.0)
        mass = shares.sum(1, keepdim=True)
        mean = (shares * values).sum(1, keepdim=True) / torch.where(mass > 0, mass, 1.0)
        filled = dict(zip(self.filled, torch.where(known, values, mean).unbind(1), strict=True))
        return [filled.get(index, member) for index, member in enumerate(members)]

    def extra_repr(self) -> str:
        """The combiner's name and layout."""
        return f"{self.name}, member_sizes={self.sizes}"


class _Solver:
    """What a subclass of `WassersteinCombiner` finds in place of its solver."""

    def __init__(self, barycenter: Any, sharing: Any) -> None:
        self.solve = lambda members, weights, *_: (barycenter(members, weights, sharing), True)


def _places(combiner: BaseCombiner) -> np.ndarray | None:
    """For each member that is filled in, its column for each target, or -1."""
    known = [own for own in combiner._known if own is not None]
    places = np.full((len(known), len(combiner.classes_)), -1)
    for row, own in zip(places, known, strict=True):
        row[own] = np.arange(len(own))
    return places if known else None


def _without_matrices(combiner: BaseCombiner) -> BaseCombiner:
    """A copy for the sake of its methods. Only a user's may read its parameters."""
    twin: Any = copy.copy(combiner)
    unused = ["kernels_", "calibration_", "_tables"]
    if _is_stock(combiner):
        unused += ["cost", "kernel", "costs_"]
    vars(twin).update(dict.fromkeys(unused))
    return copy.deepcopy(twin)


def _is_stock(combiner: BaseCombiner) -> bool:
    return type(combiner).__module__.startswith("skens.")


def _read(blocks: torch.Tensor, kind: Kind) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`Reader`'s rules: the rows as they are combined, which are present, and which are valid."""
    sums = blocks.sum(2)
    valid = (blocks >= 0).all(2) & (sums < torch.inf)
    if kind == "independent":
        valid = valid & (blocks <= _MOST_INDEPENDENT).all(2)
    elif kind == "distribution":
        valid = valid & ((sums - 1).abs() <= _MOST_OFF)
    rows = torch.where(
        (valid if kind == "independent" else valid & (sums > 0))[..., None], blocks, 0.5
    )
    rows = rows if kind == "independent" else rows / rows.sum(2, keepdim=True)
    return rows, valid, valid if kind == "scores" else valid | blocks.isnan().all(2)


def _mean(mean: Any, members: Any, weights: torch.Tensor, kernels: list[Any]) -> torch.Tensor:
    """`_Mean._combine`, for weights that differ by row, with like members in one pass."""
    lead = kernels[0]
    if isinstance(members, list) or any(kernel is not lead for kernel in kernels):
        pairs = zip(members, kernels, strict=True)
        terms = torch.stack([_term(mean, proba, kernel) for proba, kernel in pairs])
    else:
        rows = laid_out(members.transpose(0, 1)).flatten(0, 1)
        terms = _term(mean, rows, lead)
        terms = terms.reshape(-1, members.shape[0], terms.shape[1]).transpose(0, 1)
    scores = mean._finish((weights.T[..., None] * terms).sum(0))
    if not mean._exclusive:
        return scores
    scores = torch.where(scores.sum(1, keepdim=True) == 0, 1.0, scores)
    return scores / scores.sum(1, keepdim=True)


def _term(mean: Any, proba: torch.Tensor, kernel: Any) -> torch.Tensor:
    carried = proba if kernel is None else kernel.apply_transposed(proba.T).T
    return mean._term(carried, carried=kernel is not None)


def combiner_module(combiner: BaseCombiner, *, probabilities: bool) -> Combiner:
    """What `predict_proba` gives, or else `transform`. A user's subclass is tried on some rows."""
    module = Combiner(combiner, probabilities=probabilities)
    if _is_stock(combiner):
        return module
    rng, table = np.random.default_rng(0), np.empty((5, sum(module.sizes)))
    for own in combiner._columns:
        table[:, own] = rng.dirichlet(np.ones(len(own)), len(table))
    expected = (combiner._probabilities if probabilities else combiner._transform)(table)
    try:
        with torch.inference_mode(False), torch.enable_grad():  # which NumPy's functions refuse
            found = module(torch.tensor(table, requires_grad=True)).detach().numpy()
    except Exception as error:
        why = f"it fails on tensors ({first_line(error)})"
        raise refusal(combiner, why, _ON_THE_BACKEND) from error
    if not np.allclose(found, expected, rtol=0, atol=1e-6):
        raise refusal(combiner, "it gives another result on tensors", _ON_THE_BACKEND)
    return module
