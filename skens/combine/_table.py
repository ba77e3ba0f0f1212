"""Read the members' probabilities out of a table, and refuse whatever could be misread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ot.backend import get_backend
from sklearn.utils.validation import check_array

from skens.combine._layout import LAYOUT_HINT, SUM_TOLERANCE, percent_hint, title
from skens.transport._arrays import Array, as_float, as_type, to_numpy

_CHUNK_VALUES = 2**22  # of the table at a time, which bounds the memory beyond input and output


class Table(NamedTuple):
    """X as a matrix, with its column names, and the last axis that it had if it was 3-D."""

    values: Array
    names: list[Any] | None
    depth: int | None


class Chunk(NamedTuple):
    """Consecutive rows of a table."""

    rows: slice
    members: list[Array]  # one (rows, labels) array each, whose rows sum to 1
    weights: Array  # (rows, members), or (1, members) when no member abstains


def as_table(X: Any, estimator: Any) -> Table:
    """`X` as a table. Tensors stay tensors, and a memory map is not loaded."""
    if isinstance(X, list | tuple) and X and all(getattr(x, "ndim", 0) == 2 for x in X):
        raise ValueError(
            f"X is a list of {len(X)} matrices, which could mean members or samples. Lay the "
            "members side by side with np.hstack(X), or pd.concat({name: frame, ...}, axis=1)."
        )
    names = list(X.columns) if hasattr(X, "columns") else None
    if names is not None and hasattr(X, "set_axis"):  # scikit-learn refuses names that repeat
        X = X.set_axis(range(len(names)), axis=1)
    if not isinstance(X, torch.Tensor):
        X = check_array(
            X,
            dtype=[np.float64, np.float32, np.float16],
            ensure_all_finite=False,
            allow_nd=True,
            estimator=estimator,
        )
    if X.ndim not in (2, 3) or 0 in X.shape:
        raise ValueError(
            f"X has shape {tuple(X.shape)}. Give (n_samples, n_columns), or "
            "(n_samples, n_members, n_labels)."
        )
    return Table(X.reshape(len(X), -1), names, X.shape[2] if X.ndim == 3 else None)


def check_range(values: Array, whom: str) -> None:
    """Refuse negative and infinite values in a table whose layout is not known."""
    step = max(1, _CHUNK_VALUES // values.shape[1])
    for start in range(0, len(values), step):
        chunk = to_numpy(as_float(values[start : start + step]))
        if (invalid := (chunk < 0) | (chunk == np.inf)).any():
            row, column = np.argwhere(invalid)[0]
            where = f"row {start + row}, column {column} of X"
            raise _range_error(float(chunk[row, column]), where, whom)


def _range_error(value: float, where: str, whom: str) -> ValueError:
    if value < 0:
        return ValueError(
            f"Negative values in data passed to {whom}: {where} holds {value:.4g}. Give "
            "probabilities; turn logits or log-probabilities into them with a softmax per member."
        )
    if value == np.inf:
        return ValueError(f"There is an infinity in {where}. Give probabilities.")
    return ValueError(
        f"There is a NaN in {where}. Give a probability for each label; for a member to abstain "
        "on a row, set all of its columns to NaN."
    )


class Reader(NamedTuple):
    """How a fitted combiner reads a table."""

    columns: Sequence[np.ndarray]
    names: Sequence[Any]
    weights: np.ndarray
    probabilities: bool  # False for raw scores, which need not sum to 1 and can't abstain
    whom: str

    def chunks(self, values: Array, n_targets: int = 1) -> Iterator[Chunk]:
        """The table, a bounded number of rows at a time."""
        step = max(1, _CHUNK_VALUES // max(values.shape[1], n_targets * len(self.columns)))
        for start in range(0, len(values), step):
            rows = slice(start, start + step)
            chunk = as_float(values[rows])
            read = [self._member(chunk, index, start) for index in range(len(self.columns))]
            weights = self._weights([absent for _, absent in read], start)
            yield Chunk(rows, [block for block, _ in read], as_type(weights, chunk))

    def _member(self, chunk: Array, index: int, start: int) -> tuple[Array, np.ndarray]:
        """A member's normalised rows, and for each row whether it abstains."""
        columns = self.columns[index]
        adjacent = columns[-1] - columns[0] == len(columns) - 1
        block = chunk[:, columns[0] : columns[-1] + 1] if adjacent else chunk[:, columns]
        totals = _row_sums(block)
        sums = to_numpy(totals)
        if self.probabilities:
            regular = np.abs(sums - 1) <= SUM_TOLERANCE + 1e-6
        else:
            regular = (sums > 0) & (sums < np.inf)
        if regular.all() and block.min() >= 0:
            return block / totals[:, None], ~regular

        found = to_numpy(block)
        absent = np.isnan(found).all(axis=1) & self.probabilities
        invalid = ~((found >= 0) & (found < np.inf) | absent[:, None])
        who = title(index, self.names[index])
        if invalid.any():
            row, column = np.argwhere(invalid)[0]
            raise _range_error(float(found[row, column]), f"row {start + row} of {who}", self.whom)
        if self.probabilities and not (regular | absent).all():
            row = np.argmin(regular | absent)
            binary = " A binary model needs both of its columns, 1 - p and p."
            raise ValueError(
                f"Row {start + row} of {who} sums to {sums[row]:.4g}, not 1, with the layout of X "
                f"read as member_sizes={[len(own) for own in self.columns]}."
                f"{percent_hint(sums[row])} {LAYOUT_HINT}{binary if len(columns) <= 2 else ''}"
            )
        blank = as_type(~regular[:, None], block) > 0
        block = get_backend(block).where(blank, 1.0, block)
        return block / _row_sums(block)[:, None], absent

    def _weights(self, absences: list[np.ndarray], start: int) -> np.ndarray:
        if not any(absent.any() for absent in absences):
            return self.weights[None]
        weights = self.weights * ~np.stack(absences, axis=1)
        totals = weights.sum(axis=1, keepdims=True)
        if not totals.all():
            raise ValueError(
                f"On row {start + np.argmin(totals)} of X, every member with a weight above zero "
                "abstains (is all NaN). Drop the row, or give it one member's probabilities."
            )
        return weights / totals


def _row_sums(block: Array) -> Array:
    # NumPy's sum is slow along short rows.
    return np.einsum("ij->i", block) if isinstance(block, np.ndarray) else block.sum(1)
