"""Validation of the dense costs, kernels and scalars that a user passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeGuard, TypeVar

import numpy as np
import torch
from scipy import sparse

from skens._utils._checks import check_positive, first_line
from skens._utils._memory import check_fits
from skens._utils._typing import Array, Device, MatrixLike
from skens._utils._warnings import warn
from skens.transport._arrays import as_float, to_numpy

T = TypeVar("T")
Result = TypeVar("Result")

GO_SPARSE = (
    "Keep only each label's nearest targets, as in skens.costs.from_embeddings(..., "
    "n_neighbors=64) or skens.costs.Cost(sparse_matrix, fill=...), or give a sparse kernel."
)
_MIN_LABELS = 5  # from this size on, a diagonal that tops every row is not a coincidence


def check_room(
    shape: Sequence[int], entry_bytes: float, what: str, device: Device | None = None
) -> None:
    """Raise a MemoryError if a dense matrix of this shape doesn't fit in memory."""
    size = int(int(shape[0]) * int(shape[1]) * entry_bytes)
    check_fits(size, device, f"A dense {what} of {shape[0]:,} x {shape[1]:,} entries", GO_SPARSE)


def cost_or_kernel(cost: T, kernel: T) -> tuple[str, T]:
    """Return the name and the value of whichever is given; of `cost` if neither is."""
    if cost is not None and kernel is not None:
        raise ValueError("Both cost and kernel are given. Give one; a kernel replaces the cost.")
    return ("cost", cost) if kernel is None else ("kernel", kernel)


def is_list_of_matrices(value: object) -> TypeGuard[Sequence[Array]]:
    """Return whether `value` holds one matrix per member, rather than being a nested list."""

    def is_row(item: object) -> bool:
        if isinstance(item, list | tuple):
            return not item or not np.iterable(item[0]) or isinstance(item[0], str)
        return item is not None and len(getattr(item, "shape", ())) < 2

    if isinstance(value, list | tuple):
        return not all(map(is_row, value))
    return len(getattr(value, "shape", ())) == 3


def one_per_member(name: str, given: object, n_members: int, holder: str) -> list[Array]:
    """Return each member's matrix, from one for all or a list. `holder` is for the error."""
    matrices = list(given) if is_list_of_matrices(given) else [given] * n_members
    if len(matrices) != n_members:
        raise ValueError(
            f"{name} has {len(matrices)} matrices, but {holder} {n_members} members. Give one "
            "matrix for all members, or one each."
        )
    return matrices


def distinct(items: Sequence[T]) -> list[T]:
    """Return each object once, by identity."""
    return list({id(item): item for item in items}.values())


def map_distinct(function: Callable[[T], Result], items: Sequence[T]) -> list[Result]:
    """Apply `function` to each item. Items that are the same object share the result."""
    results = {id(item): function(item) for item in distinct(items)}
    return [results[id(item)] for item in items]


def as_numbers(name: str, values: Array) -> Array:
    """Convert `values` to a dense float array or tensor. Errors call it `name`."""
    try:
        if isinstance(values, torch.Tensor):
            real = values.layout == torch.strided and not values.is_complex()
        else:
            values = np.asarray(values)
            real = values.dtype.kind in "biufO"
        if real:
            return as_float(values)
        cause = f"its type is {values.dtype}, {getattr(values, 'layout', 'in NumPy')}"
    except (TypeError, ValueError, RuntimeError) as error:
        cause = first_line(error).rstrip(".")
    raise ValueError(f"{name} can't be read as numbers: {cause}. Give a dense array of real ones.")


def as_matrix(name: str, matrix: Array, *, copy: bool = False) -> Array:
    """Convert `matrix` to a dense 2-D float array or tensor. Errors call it `name`."""
    if hasattr(matrix, "to_kernel"):
        raise TypeError(
            f"{name} is a {type(matrix).__name__} from skens.costs, whose labels only a combiner "
            "can align. Pass what its to_kernel method returns as kernel=."
        )
    if sparse.issparse(matrix) or hasattr(matrix, "log_apply"):
        raise TypeError(
            f"{name} is a {type(matrix).__name__}, but it must be a dense matrix. Pass sparse "
            "similarities or a prepared kernel as kernel=, and sparse costs as "
            "skens.costs.Cost(matrix, fill=...)."
        )
    if isinstance(matrix, np.ndarray | torch.Tensor) and matrix.ndim == 2:
        dense = getattr(matrix, "layout", torch.strided) == torch.strided
        dtype = as_numbers(name, matrix[:0] if dense else matrix).dtype
        contiguous = matrix.is_contiguous() if torch.is_tensor(matrix) else matrix.flags.forc
        if copy or dtype != matrix.dtype or not contiguous:
            check_room(matrix.shape, dtype.itemsize, name, getattr(matrix, "device", None))
        copy = copy and dtype == matrix.dtype
    values = as_numbers(name, matrix)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Give a matrix with a row for each of a "
            "member's labels and a column for each target label."
        )
    return _defensive_copy(values) if copy else values


def _defensive_copy(values: Array) -> Array:
    """Copy `values`, unless it is a tensor that requires gradients and so must be tracked."""
    if isinstance(values, np.ndarray):
        return values.copy()
    with torch.inference_mode(False):
        return values if values.requires_grad else values.clone()


def as_cost(cost: MatrixLike | torch.Tensor, *, copy: bool = False) -> Array:
    """Convert `cost` to a matrix, and check that every row has a finite entry."""
    values = as_matrix("cost", cost, copy=copy)
    best = to_numpy(values).min(axis=1)
    if not np.isfinite(best).all():
        row = int(np.argmin(np.isfinite(best)))
        raise ValueError(
            f"Row {row} of cost has {best[row]} as its smallest value. Give each row at least one "
            "finite cost, and no NaN; inf forbids a single move."
        )
    return values


def as_similarities(matrix: MatrixLike | torch.Tensor, *, copy: bool = False) -> Array:
    """Convert a dense kernel to a matrix, and check its entries."""
    values = as_matrix("kernel", matrix, copy=copy)
    check_similarities(to_numpy(values))
    return values


def check_scale(name: str, value: object, *, optional: bool = False) -> None:
    """Require a positive number or scalar tensor."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    check_positive(name, value, also=[None] * optional)


def as_reg(reg: float | torch.Tensor) -> float | torch.Tensor:
    """Validate `reg`, and return it as a float or a scalar tensor."""
    check_scale("reg", reg)
    return _defensive_copy(reg) if isinstance(reg, torch.Tensor) else float(reg)


def check_similarities(values: np.ndarray, floor: float = 0.0) -> None:
    """Require finite, non-negative kernel entries that are not all zero."""
    low, high = values.min(initial=0.0), values.max(initial=0.0)
    if not (low >= 0 and high < math.inf):
        raise ValueError(
            f"kernel holds {high if low >= 0 else low}, but similarities are finite and not "
            "negative. If the matrix holds costs, pass it as cost=."
        )
    if not (high or floor):
        raise ValueError(
            "kernel holds only zeros, so no mass could move. Give each label a similarity above "
            "zero to a target."
        )


def _rows_sum_to_one(values: Array) -> bool:
    """Return whether the rows are distributions, other than pairs or rows of only 0 and 1."""
    if sparse.issparse(values) or values.shape[0] < 2 or values.shape[1] < 3:
        return False
    if not (values[0].min() >= 0 and abs(values[0].sum() - 1) < 1e-4):  # the usual case
        return False
    return bool(np.allclose(values.sum(axis=1), 1, atol=1e-4) and (values % 1).any())


def warn_if_swapped(name: str, values: Array, self_columns: np.ndarray | None = None) -> None:
    """Warn if a "cost" looks like similarities, or a "kernel" like costs.

    `self_columns` gives the column of each row's own label, or -1. The default is the diagonal.
    """
    values, rows = values if sparse.issparse(values) else to_numpy(values), range(values.shape[0])
    if name == "cost" and _rows_sum_to_one(values):
        warn("cost looks like a matrix of similarities: each row sums to 1. Pass it as kernel=.")
        return
    if self_columns is None and values.shape[0] == values.shape[1]:
        self_columns = np.array(rows)
    if self_columns is None or self_columns.min() < 0 or min(values.shape) < 2:
        return
    diagonal = values[np.array(rows), self_columns]

    def row(index: int) -> np.ndarray:
        return values[[index]].toarray()[0] if sparse.issparse(values) else values[index]

    if name == "kernel":
        if not diagonal.any() and all(
            np.count_nonzero(row(i)) == values.shape[1] - 1 for i in rows
        ):
            warn(
                "kernel looks like a matrix of costs: each label has a similarity of 0 to itself, "
                "and more to all others. Pass it as cost=."
            )
        return

    def peaks_at_itself(index: int) -> bool:
        # A row in which most entries tie for the maximum has no peak.
        entries, self_cost = row(index), diagonal[index]
        at_top = np.isclose(entries, entries.max(), rtol=1e-6, atol=0)
        return self_cost < math.inf and at_top[self_columns[index]] and at_top.mean() <= 0.5

    if all(map(peaks_at_itself, rows)) and (
        len(rows) >= _MIN_LABELS
        or np.allclose(diagonal, diagonal[0], atol=0)
        or np.allclose(values.sum(axis=1), 1)
        or np.allclose(square := np.array([row(i)[self_columns] for i in rows]), square.T, atol=0)
    ):
        warn(
            "cost looks like a matrix of similarities: each label costs most against itself, so "
            "its mass would move to the labels least like it. Pass it as kernel=, or turn it into "
            "a cost, such as 1 - similarity."
        )
