"""How one member's labels relate to the targets, and the kernels that follow from it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import sparse

from skens._utils._memory import check_fits
from skens._utils._typing import Array, Device, MatrixLike
from skens.costs import Cost, Similarity
from skens.transport import Kernel, SparseKernel
from skens.transport._inputs import GO_SPARSE, distinct, map_distinct

Relation: TypeAlias = Cost | Similarity | Kernel
#: A member's cost or kernel as given; None for the default cost.
Matrix: TypeAlias = MatrixLike | torch.Tensor | Relation | None
#: The `cost` or `kernel` parameter: one for all members, or one for each by position or by name.
Relations: TypeAlias = Matrix | Sequence[Matrix] | Mapping[Any, Matrix]

_MAX_ROW_SUM = 1e20  # float32 is enough for a kernel whose row sums lie between 1 / this and this


class MissingCostError(ValueError):
    """A member predicts labels that are not targets, and nothing says how they relate."""


class Link(NamedTuple):
    """A member's cost or kernel, in the order of its columns and of the targets."""

    relation: Relation
    positions: np.ndarray | None = None  # under the default cost, the target that each label is

    @classmethod
    def direct(cls, positions: np.ndarray, n_targets: int) -> Link:
        """The default cost. A label at position -1 is no target, and costs 1 against each."""
        rows = np.flatnonzero(positions >= 0)
        entries = (np.zeros(len(rows)), (rows, positions[rows]))
        cost = Cost(sparse.csr_array(entries, shape=(len(positions), n_targets)), fill=1.0)
        return cls(cost._compact(), positions if len(rows) == len(positions) else None)

    @staticmethod
    def selection(positions: np.ndarray, n_targets: int) -> Kernel:
        """The kernel with a 1 from each of a member's labels to the same target."""
        entries = (np.ones(len(positions)), (np.arange(len(positions)), positions))
        return SparseKernel(sparse.csr_array(entries, shape=(len(positions), n_targets)))

    def kernel(self, reg: Array, *, balanced: bool) -> Kernel:
        """The kernel for a barycenter."""
        if isinstance(self.relation, Cost):
            return self.relation._kernel(reg, balanced=balanced)
        return self.relation if isinstance(self.relation, Kernel) else self.relation.to_kernel()

    def mean_kernel(self) -> Kernel | None:
        """The kernel K of a mean, which pools ``K.T @ p``; None if that is the identity."""
        n_targets = self.relation.shape[1]
        if self.positions is not None:
            same = np.array_equal(self.positions, np.arange(n_targets))
            return None if same else self.selection(self.positions, n_targets)
        if isinstance(self.relation, Cost):
            return self.relation._shares(auto_reg([self]))
        return self.kernel(None, balanced=True)

    def dense(self) -> np.ndarray:
        """`mean_kernel` as a matrix."""
        kernel, (n_labels, n_targets) = self.mean_kernel(), self.relation.shape
        identity = np.eye(min(n_labels, n_targets))
        if kernel is None:
            return identity
        if n_targets < n_labels:
            return kernel.apply(identity)
        return kernel.apply_transposed(identity).T


def dense_costs(links: Sequence[Link]) -> list[tuple[int, int]]:
    """The shape of each distinct cost whose kernel is a full matrix."""
    relations = (link.relation for link in distinct(links))
    return [cost.shape for cost in relations if isinstance(cost, Cost) and not cost.is_sparse]


def check_kernels_fit(links: Sequence[Link], itemsize: int, device: Device | None) -> None:
    """Refuse costs whose kernels, which the first prediction makes, could not be held."""
    if shapes := dense_costs(links):
        sizes = " and ".join(f"{rows:,} x {columns:,}" for rows, columns in shapes[:3])
        what = f"A dense kernel for each of the costs ({sizes}{', ...' * (len(shapes) > 3)})"
        check_fits(itemsize * sum(map(math.prod, shapes)), device, what, GO_SPARSE)


def needs_float64(kernels: Sequence[Kernel | None]) -> bool:
    """Whether products with any of the kernels could leave the range of float32."""
    row_sums = (k.apply(np.ones((k.shape[1], 1))) for k in distinct(kernels) if k is not None)
    return any(((x > _MAX_ROW_SUM) | ((x > 0) & (x < 1 / _MAX_ROW_SUM))).any() for x in row_sums)


def have_costs(links: Sequence[Link]) -> bool:
    """Whether there is a cost for `reg` to act on."""
    return any(isinstance(link.relation, Cost) for link in links)


def auto_reg(links: Sequence[Link]) -> float:
    """A `reg` that is free of the costs' scale and doesn't blur: g / (ln M + 12).

    g is the median, over all rows, of the gap between a row's smallest cost and its next. All other
    targets together then get at most exp(-12) of the similarity of the nearest.
    """
    gaps = np.concatenate(
        map_distinct(lambda x: x.relation._gaps() if isinstance(x.relation, Cost) else [], links)
    )
    n_targets = links[0].relation.shape[1]
    return (float(np.median(gaps)) if len(gaps) else 1.0) / (math.log(n_targets) + 12)
