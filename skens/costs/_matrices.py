"""Matrices that relate a member's labels (rows) to the target labels (columns)."""

from __future__ import annotations

import copy
import math
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from skens._utils._checks import check_option, is_number, preview
from skens._utils._typing import Array, Labels, MatrixLike
from skens.costs._names import (
    as_dense,
    as_labels,
    check_frame,
    check_ordered,
    is_frame,
    locate,
    pick_labels,
)
from skens.transport import DenseKernel, Kernel, SparseKernel
from skens.transport._arrays import to_numpy
from skens.transport._barycenter import kernel_of_cost
from skens.transport._inputs import (
    as_cost,
    as_matrix,
    as_similarities,
    check_room,
    check_similarities,
    warn_if_swapped,
)
from skens.transport._sparse import as_csr, as_floor, as_sparse_cost

Self = TypeVar("Self", bound="Labelled")

_SMALL_SIZE = 128 * 128  # up to this size, dense products are always faster
_MAX_DENSITY = 0.25  # above this density, dense products are faster at any size
_BLOCK_ENTRIES = 2**20  # maximum size of a temporary array


class Labelled:
    """An immutable dense or sparse matrix with row and column labels."""

    _values: Array  # a NumPy array or a SciPy CSR array
    labels: Array  # an array, or None if the matrix is aligned by position
    targets: Array  # likewise
    _rest: float  # the value of the entries that a sparse matrix doesn't store
    _adds_rest = False  # whether it is added to the stored entries too
    _in_column_order = False  # whether a member's unnamed columns are known to follow the rows

    def _set_labels(self, given: MatrixLike, labels: Labels | None, targets: Labels | None) -> None:
        n_labels, n_targets = self.shape
        index, columns = (given.index, given.columns) if is_frame(given) else (None, None)
        self.labels = pick_labels(index, labels, "labels", n_labels)
        self.targets = pick_labels(columns, targets, "targets", n_targets)
        if self.labels is not None and self.targets is None:
            same = n_labels == n_targets and columns is None
            self.targets = self.labels if same else np.arange(n_targets)
        elif self.targets is not None and self.labels is None:
            self.labels = np.arange(n_labels)

    def _warn_if_swapped(self, name: str) -> None:
        if self.is_sparse and (name == "kernel" or self._values.nnz <= self.shape[0]):
            return
        self_columns = None
        if self.labels is not None:
            columns = {str(target): i for i, target in enumerate(self.targets.tolist())}
            self_columns = np.array([columns.get(str(x), -1) for x in self.labels.tolist()])
        warn_if_swapped(name, self._values, self_columns)

    @property
    def shape(self) -> tuple[int, int]:
        """``(n_labels, n_targets)``."""
        return self._values.shape

    @property
    def is_sparse(self) -> bool:
        """Whether the matrix is stored sparsely."""
        return sparse.issparse(self._values)

    def to_numpy(self) -> np.ndarray:
        """Return all entries as a new dense array."""
        check_room(self.shape, self._values.dtype.itemsize, "matrix")
        if not self.is_sparse:
            return self._values.copy()
        values, stored = np.full(self.shape, self._rest), self._values.tocoo()
        values[stored.row, stored.col] = (
            stored.data + self._rest if self._adds_rest else stored.data
        )
        return values

    def to_frame(self) -> pd.DataFrame:
        """Return all entries as a pandas DataFrame."""
        return pd.DataFrame(self.to_numpy(), index=self.labels, columns=self.targets, copy=False)

    def for_labels(self: Self, labels: Labels) -> Self:
        """Select and order the rows for a member whose columns have no names.

        Parameters
        ----------
        labels : array-like
            The member's labels in the order of its columns, such as ``model.classes_``.
        """
        check_ordered("labels", labels)
        known = range(self.shape[0]) if self.labels is None else self.labels.tolist()
        rows = locate(as_labels("labels", labels).tolist(), known, "labels", "the matrix's labels")
        chosen = self._take(rows, np.arange(self.shape[1]))
        chosen._in_column_order = True
        return chosen

    def _take(self: Self, rows: np.ndarray, columns: np.ndarray) -> Self:
        taken = copy.copy(self)
        if not all(map(np.array_equal, (rows, columns), map(np.arange, self.shape))):
            if self.is_sparse:
                taken._values = self._values[rows][:, columns]
            else:
                taken._values = part(self._values, rows, columns)
        if self.labels is not None:
            taken.labels, taken.targets = self.labels[rows], self.targets[columns]
        return taken

    def _named(self: Self, labels: np.ndarray, targets: np.ndarray) -> Self:
        named = copy.copy(self)
        named.labels, named.targets, named._in_column_order = labels, targets, True
        return named

    def _compact(self: Self) -> Self:
        """Switch to dense storage, in place, if that makes products faster."""
        size = math.prod(self.shape)
        if self.is_sparse and (size <= _SMALL_SIZE or self._values.nnz > _MAX_DENSITY * size):
            self._values = self.to_numpy()
        return self

    def __sklearn_clone__(self: Self) -> Self:
        return self

    def __repr__(self) -> str:
        form = f"{self.shape[0]} x {self.shape[1]}{', sparse' if self.is_sparse else ''}"
        if self.labels is not None:
            form += f", {preview(self.labels[:4], 3)} -> {preview(self.targets[:4], 3)}"
        return f"<{type(self).__name__} {form}>"


class Cost(Labelled):
    """The cost of moving mass from each label to each target. `reg` sets how far it spreads.

    Parameters
    ----------
    values : array-like, DataFrame or SciPy sparse matrix of shape (N, M)
        The costs; ``inf`` forbids a move. An explicit zero in a sparse matrix is a free move.
    labels : array-like of shape (N,), optional
        The row labels. A matrix without labels is aligned by position.
    targets : array-like of shape (M,), optional
        The column labels. For a square matrix the default is `labels`.
    fill : float, default=inf
        The cost of the moves that a sparse matrix doesn't store.

    Attributes
    ----------
    labels, targets : ndarray or None

    Examples
    --------
    >>> from skens.costs import Cost
    >>> Cost([[0, 1], [2, 0]], labels=["low", "high"]).to_frame()
          low  high
    low   0.0   1.0
    high  2.0   0.0
    """

    def __init__(
        self,
        values: MatrixLike,
        labels: Labels | None = None,
        targets: Labels | None = None,
        *,
        fill: float = math.inf,
    ) -> None:
        if sparse.issparse(values):
            self._values = as_sparse_cost(values, fill)
        elif not (is_number(fill) and fill == math.inf):
            raise ValueError(f"fill={fill!r}, but values is dense. Leave fill out.")
        else:
            self._values = to_numpy(as_cost(_plain_values("cost", values), copy=True))
        self._rest = float(fill)
        self._set_labels(values, labels, targets)
        self._warn_if_swapped("cost")

    @classmethod
    def _of(cls, values: np.ndarray, labels: Labels | None, targets: Labels | None) -> Cost:
        """Wrap a dense matrix without copying it. The caller must not keep a reference."""
        cost = cls.__new__(cls)
        cost._values, cost._rest = as_cost(values), math.inf
        cost._set_labels(values, labels, targets)
        return cost

    def to_kernel(self, reg: float | torch.Tensor) -> Kernel:
        """Return the kernel ``exp(-cost / reg)``, for `skens.transport.barycenter`."""
        return self._kernel(reg, balanced=False)

    def _kernel(self, reg: float | torch.Tensor, *, balanced: bool) -> Kernel:
        if self.is_sparse:
            return SparseKernel.from_cost(self._values, reg, self._rest)
        return kernel_of_cost(self._values, reg, balanced=balanced)

    def _least(self) -> np.ndarray:
        """Return the smallest cost in each row."""
        return self._row_minima(self._values.data) if self.is_sparse else self._values.min(axis=1)

    def _row_minima(self, stored: np.ndarray) -> np.ndarray:
        counts = np.diff(self._values.indptr)
        minima = np.where(counts < self.shape[1], self._rest, np.inf)
        np.minimum.at(minima, np.repeat(np.arange(len(counts)), counts), stored)
        return minima

    def _gaps(self) -> np.ndarray:
        """Return the gap between the two smallest distinct costs, for each row that has one."""
        least = self._least().astype(np.float64)
        # Costs that differ only by rounding, as computed distances may, count as ties.
        ties = least + 4 * np.finfo(np.float32).eps * np.abs(least)
        if self.is_sparse:
            stored = self._values.data
            above = stored > np.repeat(ties, np.diff(self._values.indptr))
            second = self._row_minima(np.where(above, stored, np.inf))
        else:
            count = min(len(ties), math.ceil(self._values.size / _BLOCK_ENTRIES))
            blocks = zip(*(np.array_split(a, count) for a in (self._values, ties)), strict=True)
            second = np.concatenate(
                [np.where(rows > tie[:, None], rows, np.inf).min(axis=1) for rows, tie in blocks]
            )
        gaps = second - least
        return gaps[(gaps > 0) & (gaps < np.inf)]

    def _shares(self, reg: float) -> Kernel:
        """Return the kernel ``exp(-cost / reg)`` with its rows normalized to sum to 1."""
        least = self._least().astype(np.float64)
        with np.errstate(under="ignore", over="ignore"):
            if not self.is_sparse:
                check_room(self.shape, 8, "kernel")
                values = least[:, None] - self._values
                np.exp(np.divide(values, reg, out=values), out=values)
                values /= values.sum(axis=1, keepdims=True)
                return DenseKernel._of(values, None)
            values, counts = self._values.copy(), np.diff(self._values.indptr)
            floors = np.exp((least - self._rest) / reg)
            values.data = np.exp((np.repeat(least, counts) - values.data) / reg)
        values.data = np.maximum(values.data - np.repeat(floors, counts), 0)
        totals = values.sum(axis=1) + floors * self.shape[1]
        values.data /= np.repeat(totals, counts)
        return SparseKernel(values, floors / totals)


class Similarity(Labelled):
    """The similarity of each label to each target: a fixed kernel, independent of `reg`.

    Parameters
    ----------
    values : array-like, DataFrame or SciPy sparse matrix of shape (N, M)
        Finite, non-negative similarities.
    labels : array-like of shape (N,), optional
        The row labels. A matrix without labels is aligned by position.
    targets : array-like of shape (M,), optional
        The column labels. For a square matrix the default is `labels`.
    floor : float, default=0.0
        A constant that is added to every entry of a sparse matrix.

    Attributes
    ----------
    labels, targets : ndarray or None
    """

    _adds_rest = True

    def __init__(
        self,
        values: MatrixLike,
        labels: Labels | None = None,
        targets: Labels | None = None,
        *,
        floor: float = 0.0,
    ) -> None:
        if sparse.issparse(values):
            self._values = as_csr("kernel", values)
            self._values.eliminate_zeros()
            check_similarities(self._values.data, as_floor(floor, n_rows=None)[0])
        elif not (is_number(floor) and floor == 0):
            raise ValueError(f"floor={floor!r}, but values is dense. Add it to the values.")
        else:
            self._values = to_numpy(as_similarities(_plain_values("kernel", values), copy=True))
        self._rest = float(floor)
        self._set_labels(values, labels, targets)
        self._warn_if_swapped("kernel")

    def to_kernel(self) -> Kernel:
        """Return the kernel, for `skens.transport.barycenter`."""
        if self.is_sparse:
            return SparseKernel(self._values, self._rest)
        return DenseKernel._of(self._values, None)


class AttributeTable(Similarity):
    """Which attributes (rows) each class (column) has; see `from_attributes`.

    A combiner reads the corresponding member's output as one score in [0, 1] per attribute.

    Parameters
    ----------
    values : array-like or DataFrame of shape (n_attributes, n_classes)
        From 0, for an attribute that a class lacks, to 1.
    labels, targets : array-like, optional
        The names of the attributes, and of the classes.
    likelihood : bool, default=False
        Whether to map the scores to classes with a Bernoulli likelihood instead of a kernel.
    """

    _in_column_order = True

    def __init__(
        self,
        values: MatrixLike,
        labels: Labels | None = None,
        targets: Labels | None = None,
        *,
        likelihood: bool = False,
    ) -> None:
        check_option("likelihood", likelihood, [False, True])
        values = as_dense("table", values) if sparse.issparse(values) else values
        given = to_numpy(as_matrix("table", _plain_values("table", values)))
        if len(invalid := given[~((given >= 0) & (given <= 1))]):
            raise ValueError(
                f"The table of attributes holds {invalid[0]:.4g}. Give values from 0, for an "
                "attribute that a class lacks, to 1; divide percentages by 100."
            )
        super().__init__(values, labels, targets)
        self.likelihood = bool(likelihood)

    def _warn_if_swapped(self, name: str) -> None:
        """Skip the check: attributes are not classes, so the diagonal has no meaning."""

    def to_kernel(self) -> Kernel:
        """Return the table as a kernel, with each class's column scaled to sum to 1."""
        totals = self._values.sum(axis=0)
        if not totals.all():
            empty = np.flatnonzero(totals == 0)
            raise ValueError(
                f"The classes {preview(empty if self.targets is None else self.targets[empty])} "
                "have no attribute, so no mass could reach them. Give each class one, or set "
                "likelihood=True, which also counts the attributes that are absent."
            )
        return DenseKernel._of(self._values / totals, None)


def part(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Select rows and columns of a dense matrix, after checking that the result fits in memory."""
    check_room((len(rows), len(columns)), values.dtype.itemsize, "matrix")
    return values[np.ix_(rows, columns)]


def _plain_values(name: str, values: MatrixLike) -> MatrixLike:
    """Strip the labels from a DataFrame, or the gradients from a tensor."""
    if is_frame(values):
        check_frame(name, values)
        return values.to_numpy()
    return values.detach() if hasattr(values, "detach") else values
