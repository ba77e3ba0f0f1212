"""Read the members' probabilities out of a table, and refuse whatever could be misread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from sklearn.utils.validation import check_array

from skens._utils._checks import preview
from skens.combine._layout import LAYOUT_HINT, SUM_TOLERANCE, percent_hint, title
from skens.costs._names import is_frame, not_numeric
from skens.transport._arrays import (
    Array,
    as_float,
    as_type,
    backend_of,
    to_numpy,
    to_one_type,
    to_tensor,
)
from skens.transport._inputs import as_numbers

# A member gives a distribution; or a probability for each label; or raw scores, and can't abstain.
Kind = Literal["distribution", "independent", "scores"]

_CHUNK_VALUES = 2**22  # of the table at a time, which bounds the memory beyond input and output
_DEVICE_CHUNK_VALUES = 2**26
_MOST_OFF = SUM_TOLERANCE + 1e-6
_MOST_INDEPENDENT = 1 + 1e-6
_FLOATS = (np.float64, np.float32, np.float16)


class Table(NamedTuple):
    """X as a matrix, with its column names, and the last axis that it had if it was 3-D."""

    values: Array
    names: list[Any] | None
    depth: int | None

    @property
    def flat_names(self) -> list[Any] | None:
        """The column names, with several levels joined as in ``member__label``."""
        if self.names is None:
            return None
        return ["__".join(map(str, n)) if isinstance(n, tuple) else n for n in self.names]


class Chunk(NamedTuple):
    """Consecutive rows of a table."""

    rows: slice
    members: Any  # a (rows, labels) array each: in a list, or stacked in one array
    weights: Array  # (rows, members), or (1, members) when no member abstains


class Rows(NamedTuple):
    """Labelled rows to learn from, in float64 on the host."""

    members: Any  # as in a chunk
    weights: np.ndarray  # (rows, members)
    truth: Any

    def take(self, rows: Any) -> Rows:
        """Some of the rows."""
        stacked = isinstance(self.members, np.ndarray)
        members = self.members[:, rows] if stacked else [own[rows] for own in self.members]
        return Rows(members, self.weights[rows], self.truth.take(rows))


def as_blocks(members: Any, sizes: list[int]) -> tuple[list[Array], bool]:
    """A list of members' outputs as matrices of one type, and whether each was a single row."""
    blocks = (
        [as_numbers("members", own) for own in members] if isinstance(members, list | tuple) else []
    )
    shapes = [tuple(block.shape) for block in blocks]
    rows = shapes[0][:-1] if shapes else ()
    if shapes != [(*rows, size) for size in sizes] or len(rows) > 1 or 0 in rows:
        found = f"has the shapes {shapes}" if shapes else f"is a {type(members).__name__}"
        raise ValueError(
            f"members {found}, but fit saw members of {sizes} labels. Give a list with one row for "
            "each, or with the same number of rows for each."
        )
    return to_one_type([block.reshape(-1, block.shape[-1]) for block in blocks]), not rows


def as_table(X: Any, estimator: Any) -> Table:
    """`X` as a table. Tensors stay tensors, and a memory map is not loaded."""
    if isinstance(X, list | tuple) and X and all(getattr(x, "ndim", 0) == 2 for x in X):
        raise ValueError(
            f"X is a list of {len(X)} matrices, which could mean members or samples. Lay the "
            "members side by side with np.hstack(X), or pd.concat({name: frame, ...}, axis=1)."
        )
    if isinstance(X, dict) and not hasattr(X, "shape"):  # one sparse format is a dict
        raise TypeError(
            "X is a dict. Lay its members side by side, with pd.concat(X, axis=1) for DataFrames "
            "or np.hstack(list(X.values())) for arrays."
        )
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(np.ma.getmaskarray(X), np.nan, X.data)
    given = X
    names = list(X.columns) if hasattr(X, "columns") else None
    if names is not None and hasattr(X, "set_axis"):  # scikit-learn refuses names that repeat
        X = X.set_axis(range(len(names)), axis=1)
    ready = type(X) is np.ndarray and X.dtype in _FLOATS and X.ndim > 1 and X.size > 0
    if isinstance(X, torch.Tensor):
        if X.is_complex() or X.layout != torch.strided:
            as_numbers("X", X)  # which refuses it
    elif not ready:
        X = _as_array(X, given, estimator)
    if X.ndim not in (2, 3) or 0 in X.shape:
        raise ValueError(
            f"X has shape {tuple(X.shape)}. Give (n_samples, n_columns), or "
            "(n_samples, n_members, n_labels)."
        )
    return Table(X.reshape(len(X), -1), names, X.shape[2] if X.ndim == 3 else None)


def _as_array(X: Any, given: Any, estimator: Any) -> np.ndarray:
    try:
        return check_array(
            X, dtype=list(_FLOATS), ensure_all_finite=False, allow_nd=True, estimator=estimator
        )
    except (TypeError, ValueError) as error:
        if is_frame(given) and (odd := not_numeric(given)):
            raise ValueError(
                f"The columns {preview(odd)} of X don't hold numbers. Drop an id or the labels "
                "from the table, or make them its index."
            ) from error
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"X can't be read as a table of members' probabilities. {error}") from error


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
    if value > 1:
        return ValueError(
            f"There is a score of {value:.4g} in {where}. Give each label a probability from 0 to "
            "1: divide percentages by 100, and pass logits through a sigmoid."
        )
    return ValueError(
        f"There is a NaN in {where}. Give a probability for each label; for a member to abstain "
        "on a row, set all of its columns to NaN."
    )


class Reader(NamedTuple):
    """How a fitted combiner reads a table."""

    columns: Sequence[np.ndarray]
    names: Sequence[Any]
    weights: np.ndarray
    kinds: Sequence[Kind]
    uniform: bool  # whether the members are of one size and kind, and follow one another
    whom: str
    device: Any = None  # where to move each chunk before it is read

    def chunks(self, values: Array, row_size: int = 1) -> Iterator[Chunk]:
        """The table, a bounded number of rows at a time. A row makes `row_size` values later."""
        on_host = self.device is None and not getattr(values, "is_cuda", False)
        most = _CHUNK_VALUES if on_host else _DEVICE_CHUNK_VALUES
        step = max(1, most // max(values.shape[1], row_size))
        for start in range(0, len(values), step):
            chunk = self._placed(values[start : start + step])
            if self.uniform:
                stack = chunk.reshape(len(chunk), len(self.columns), -1).swapaxes(0, 1)
                if (members := _if_regular(stack, self.kinds[0])) is not None:
                    weights = as_type(self.weights[None], chunk)
                    yield Chunk(slice(start, start + len(chunk)), members, weights)
                    continue
            yield self.read([_block(chunk, own) for own in self.columns], start)

    def read(self, blocks: Sequence[Array], start: int = 0) -> Chunk:
        """The chunk with these (rows, labels) blocks, one for each member."""
        read = [self._member(self._placed(b), index, start) for index, b in enumerate(blocks)]
        weights = as_type(self._weights([absent for _, absent in read], start), read[0][0])
        return Chunk(slice(start, start + len(blocks[0])), [block for block, _ in read], weights)

    def labelled(self, values: Array, truth: Any) -> Rows:
        """The whole table."""
        chunks = list(self._replace(device=None).chunks(to_numpy(as_float(values))))
        members = [
            np.concatenate([chunk.members[index] for chunk in chunks], dtype=np.float64)
            for index in range(len(self.columns))
        ]
        weights = [np.broadcast_to(c.weights, (len(c.members[0]), len(members))) for c in chunks]
        stacked = np.stack(members) if self.uniform else members
        return Rows(stacked, np.concatenate(weights, dtype=np.float64), truth)

    def _placed(self, values: Array) -> Array:
        return as_float(values if self.device is None else to_tensor(values).to(self.device))

    def _member(self, block: Array, index: int, start: int) -> tuple[Array, np.ndarray]:
        """A member's checked rows, and for each row whether it abstains."""
        kind = self.kinds[index]
        if (checked := _if_regular(block, kind)) is not None:
            return checked, np.zeros(len(block), dtype=bool)
        found = to_numpy(block)
        absent = np.isnan(found).all(axis=1) & (kind != "scores")
        most = _MOST_INDEPENDENT if kind == "independent" else np.finfo(found.dtype).max
        invalid = ~((found >= 0) & (found <= most) | absent[:, None])
        who = title(index, self.names[index])
        if invalid.any():
            row, column = np.argwhere(invalid)[0]
            raise _range_error(float(found[row, column]), f"row {start + row} of {who}", self.whom)
        sums = found.sum(axis=1)
        if kind == "distribution" and (odd := np.abs(sums - 1) > _MOST_OFF).any():
            row = np.argmax(odd)
            binary = " A binary model needs both of its columns, 1 - p and p."
            raise ValueError(
                f"Row {start + row} of {who} sums to {sums[row]:.4g}, not 1, with the layout of X "
                f"read as member_sizes={[len(own) for own in self.columns]}."
                f"{percent_hint(sums[row])} {LAYOUT_HINT}{binary if found.shape[1] <= 2 else ''}"
            )
        blank = absent if kind == "independent" else ~(sums > 0)
        block = backend_of(block).where(as_type(blank[:, None], block) > 0, 0.5, block)
        return block if kind == "independent" else block / _row_sums(block)[:, None], absent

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


def _block(chunk: Array, columns: np.ndarray) -> Array:
    adjacent = columns[-1] - columns[0] == len(columns) - 1
    return chunk[:, columns[0] : columns[-1] + 1] if adjacent else chunk[:, columns]


def _if_regular(values: Array, kind: Kind) -> Array | None:
    """The rows as they are combined, unless one is wrong or abstains. NaN fails every test."""
    if kind == "independent":
        return values if (values.min() >= 0) & (values.max() <= _MOST_INDEPENDENT) else None
    sums = _row_sums(values)
    least, most = sums.min(), sums.max()
    if kind == "distribution":
        regular = (least >= 1 - _MOST_OFF) & (most <= 1 + _MOST_OFF)
    else:
        regular = (least > 0) & (most < np.inf)
    return values / sums[..., None] if regular & (values.min() >= 0) else None


def _row_sums(block: Array) -> Array:
    # NumPy's sum is slow along short rows.
    return np.einsum("...j->...", block) if isinstance(block, np.ndarray) else block.sum(-1)
