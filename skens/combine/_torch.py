"""A fitted combiner as a torch module: its `Pooling`, with buffers in place of the arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import nn

from skens._export._barycenter import BarycenterModule
from skens._export._kernels import kernel_module
from skens._export._parts import Part, check_not_overridden, check_width, refusal
from skens._utils._checks import first_line
from skens._utils._typing import Array
from skens.combine._pooling import Pooling
from skens.combine._table import Blocks, read_masked
from skens.transport._inputs import distinct

_FIX = "Make the change in pool, with operators and POT's backend (ot.backend) only"


def combiner_module(
    combiner: BaseEstimator, replaced: Iterable[Callable[..., object]], *, probabilities: bool
) -> CombinerModule:
    """A module for `predict_proba`, or else for `transform`. A subclass is tried on random rows.

    The module stands in for the `replaced` methods, so a subclass must not override them.
    """
    check_not_overridden(combiner, [method.__name__ for method in replaced], _FIX)
    module = CombinerModule(combiner, probabilities=probabilities)
    if _is_builtin(combiner):
        return module
    rng, table = np.random.default_rng(0), np.empty((5, sum(module.sizes)))
    for columns in combiner._columns:
        table[:, columns] = rng.dirichlet(np.ones(len(columns)), len(table))
    expected = (combiner._probabilities if probabilities else combiner._transform)(table)
    try:
        with torch.inference_mode(False), torch.enable_grad():  # so that NumPy's functions fail
            found = module(torch.tensor(table, requires_grad=True)).detach().numpy()
    except Exception as error:
        raise refusal(combiner, f"it fails on tensors ({first_line(error)})", _FIX) from error
    if not np.allclose(found, expected, rtol=0, atol=1e-6):
        raise refusal(combiner, "it gives another result on tensors", _FIX)
    return module


class CombinerModule(Part):
    """Maps the members' table to a combiner's scores. Rows that the combiner refuses give NaN."""

    def __init__(self, combiner: BaseEstimator, *, probabilities: bool) -> None:
        pooling, columns = combiner._pooling(), np.concatenate(combiner._columns)
        in_order = (columns == np.arange(len(columns))).all()
        super().__init__(
            weights=combiner.weights_, columns=None if in_order else columns, order=pooling.order
        )
        self.name, self.sizes = type(combiner).__name__, list(map(int, combiner.member_sizes_))
        self.kinds, self.exclusive = list(pooling.kinds), pooling.exclusive
        self.uniform = len(set(self.sizes)) == len(set(self.kinds)) == 1
        self.clips = probabilities and not self.exclusive
        self.attribute_tables = _BufferDict(pooling.attribute_tables)
        self.fill_columns = _BufferDict(pooling.fill_columns)
        self.covers, self.specialists = _BufferDict(pooling.covers), list(pooling.specialists)
        self.calibration = _BufferDict(pooling.calibration or {})

        solver = pooling.solver
        self.barycenter: Any = solver and BarycenterModule(solver, pooling.kernels)
        kernels = distinct([kernel for kernel in pooling.kernels if kernel is not None])
        self.kernels = nn.ModuleList(kernel_module(k, logs=bool(solver)) for k in kernels)
        self.kernel_index = [k and list(map(id, kernels)).index(id(k)) for k in pooling.kernels]

        # A copy of the estimator, for the sake of its methods. Only a subclass may need the costs.
        light = copy.copy(combiner)
        unused = [
            "calibration_",
            "_tables",
            "_covers",
            "scoring",
            *["cost", "kernel", "costs_"] * _is_builtin(combiner),
        ]
        vars(light).update(dict.fromkeys(unused), kernels_=self.kernel_index)
        methods = copy.deepcopy(light)._pooling()
        self.pool, self.override = methods.pool, methods.override

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        """The scores, for a table of shape (rows, columns) or (rows, members, labels)."""
        members, present, valid = self._read(table)
        weights = torch.where(present, self.widened(self.weights), 0.0)
        anyone = weights.sum(1, keepdim=True) > 0
        weights = torch.where(anyone, weights, 1.0)
        scores = self._pooling().scores(members, weights / weights.sum(1, keepdim=True)).scores
        scores = scores.clamp(max=1.0) if self.clips else scores
        return torch.where(anyone & valid.all(1, keepdim=True), scores, torch.nan)

    def _read(self, table: torch.Tensor) -> tuple[Blocks, torch.Tensor, torch.Tensor]:
        if table.ndim == 3 and set(self.sizes) == {table.shape[2]}:
            table = table.flatten(1)
        check_width(table, sum(self.sizes))
        table = self.widened(table if self.columns is None else table.index_select(1, self.columns))
        if self.uniform:
            blocks = table.reshape(-1, len(self.sizes), self.sizes[0])
            proba, present, valid = read_masked(blocks, self.kinds[0])
            return proba.transpose(0, 1), present, valid
        read = list(map(read_masked, table[:, None].split(self.sizes, dim=2), self.kinds))
        present, valid = (torch.cat([member[at] for member in read], dim=1) for at in (1, 2))
        return [member[0][:, 0] for member in read], present, valid

    def _pooling(self) -> Pooling:
        kernels = [module() for module in self.kernels]
        return Pooling(
            kinds=self.kinds,
            exclusive=self.exclusive,
            kernels=[None if index is None else kernels[index] for index in self.kernel_index],
            pool=self.pool,
            calibration=self.calibration() or None,
            attribute_tables=self.attribute_tables(),
            fill_columns=self.fill_columns(),
            order=self.order,
            solver=self.barycenter,
            override=self.override,
            covers=self.covers(),
            specialists=self.specialists,
        )

    def extra_repr(self) -> str:
        """The combiner's name and layout."""
        return f"{self.name}, member_sizes={self.sizes}"


class _BufferDict(Part):
    """Stores a dict of arrays as buffers. Calling it returns them as a dict."""

    def __init__(self, arrays: Mapping[Any, Array]) -> None:
        super().__init__(**{str(key): values for key, values in arrays.items()})
        self.keys = tuple(arrays)

    def forward(self) -> dict[Any, torch.Tensor]:
        return {key: getattr(self, str(key)) for key in self.keys}


def _is_builtin(combiner: BaseEstimator) -> bool:
    return type(combiner).__module__.startswith("skens.")
