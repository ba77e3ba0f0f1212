"""Read the members' probabilities out of a table, and refuse whatever could be misread."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array

from skens._utils._checks import preview
from skens._utils._typing import Array, Device
from skens._utils._warnings import warn
from skens.combine._layout import (
    LAYOUT_HINT,
    SUM_TOLERANCE,
    non_prediction_error,
    percent_hint,
    title,
)
from skens.costs._names import check_no_empty_column, file_hint, is_frame, not_numeric
from skens.transport._arrays import as_float, as_type, backend_of, to_numpy, to_one_type, to_tensor
from skens.transport._inputs import as_numbers

#: What a member gives: a distribution, a probability per label, or raw scores (it can't abstain).
Kind = Literal["distribution", "independent", "scores"]
#: An (n_samples, n_labels) array per member: in a list, or stacked along the first axis.
Blocks: TypeAlias = Array

_CHUNK_VALUES = 2**22  # of the table at a time, which bounds the memory beyond input and output
_DEVICE_CHUNK_VALUES = 2**26
_MAX_SUM_ERROR = SUM_TOLERANCE + 1e-6
_MAX_SCORE = 1 + 1e-6
_SAMPLE_ROWS = 1000  # enough to tell the layout; every row is then checked against it
_SAMPLE_VALUES = 2**20
_USUAL_MEMBERS = 20
# "member__target" is left out, since a member's own file may name its predictions so.
_NOT_A_MEMBER = re.compile(r"(.*__)?((row_?)?id|index|unnamed: \d+|k?fold)|target", re.IGNORECASE)
_FLOATS = (np.float64, np.float32, np.float16)


class Table(NamedTuple):
    """X as a matrix, with its column names, and the last axis that it had if it was 3-D."""

    values: Array
    names: list[Hashable] | None
    depth: int | None

    @property
    def flat_names(self) -> list[Hashable] | None:
        """The column names, with several levels joined as in ``member__label``."""
        if self.names is None:
            return None
        return ["__".join(map(str, n)) if isinstance(n, tuple) else n for n in self.names]

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of some evenly spaced rows, and those rows in float64."""
        count = np.clip(_SAMPLE_VALUES // self.values.shape[1], 5, _SAMPLE_ROWS)
        rows = np.unique(np.linspace(0, len(self.values) - 1, count).astype(int))
        return rows, to_numpy(as_float(self.values[rows])).astype(np.float64)

    def check_range(self, whom: str) -> None:
        """Refuse negative and infinite values, whatever the layout."""
        step = max(1, _CHUNK_VALUES // self.values.shape[1])
        for start in range(0, len(self.values), step):
            chunk = to_numpy(as_float(self.values[start : start + step]))
            if (invalid := (chunk < 0) | (chunk == np.inf)).any():
                row, column = np.argwhere(invalid)[0]
                where = f"row {start + row}, column {column} of X"
                raise _range_error(float(chunk[row, column]), where, whom)

    def check_no_id_column(self) -> None:
        """Refuse the usual names of ids and labels, where each column would be read as a member."""
        names = [str(name).strip("_ ") for name in self.flat_names or ()]
        odd = np.array([bool(_NOT_A_MEMBER.fullmatch(name)) for name in names])
        if odd.any() and not odd.all():
            raise non_prediction_error(odd, self.names)

    def warn_if_members_first(self) -> None:
        """Warn if a 3-D table has few rows and many members, as if those axes were swapped."""
        n_rows, n_members = len(self.values), self.values.shape[1] // (self.depth or 1)
        if self.depth and 1 < n_rows <= _USUAL_MEMBERS < n_members:
            warn(
                f"X is read as {n_rows} rows of {n_members} members. If it holds {n_rows} members, "
                "stack them with np.stack(..., axis=1)."
            )


class Chunk(NamedTuple):
    """Consecutive rows of a table."""

    rows: slice
    members: Blocks
    weights: Array  # (rows, members), or (1, members) when no member abstains


def as_blocks(members: Sequence[Array], sizes: list[int]) -> tuple[list[Array], bool]:
    """A list of members' outputs as matrices of one type, and whether each was a single row."""
    blocks = (
        [as_numbers("members", x) for x in members] if isinstance(members, list | tuple) else []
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


def as_table(X: Any, estimator: BaseEstimator) -> Table:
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
    if is_frame(X) and not X.shape[1]:
        raise ValueError(f"X has no columns. Give the members' predictions.{file_hint(X)}")
    if is_frame(X):
        check_no_empty_column("X", X)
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


def with_dropped_members(combiner: BaseEstimator, table: Table) -> Table:
    """A named table with NaN for the members of weight 0 that it omits."""
    fitted, names = list(getattr(combiner, "feature_names_in_", ())), table.flat_names
    if names is None or len(names) >= len(fitted):
        return table
    one_each = len(fitted) == len(combiner.weights_)
    given, kept = set(names), np.ones(len(fitted), bool)
    for index in np.flatnonzero(combiner.weights_ == 0):
        columns = [index] if one_each else combiner._columns[index]
        kept[columns] = any(fitted[column] in given for column in columns)
    wanted = [name for name, is_kept in zip(fitted, kept, strict=True) if is_kept]
    if names != wanted and not (given == set(wanted) and len(given) == len(names) == len(wanted)):
        return table
    values = np.full((len(table.values), len(fitted)), np.nan, as_float(table.values[:0]).dtype)
    place = {name: column for column, name in enumerate(fitted)}
    values[:, kept if names == wanted else [place[name] for name in names]] = table.values
    return Table(values, fitted, None)


def _as_array(X: Any, given: Any, estimator: BaseEstimator) -> np.ndarray:
    try:
        return check_array(
            X, dtype=list(_FLOATS), ensure_all_finite=False, allow_nd=True, estimator=estimator
        )
    except (TypeError, ValueError) as error:
        if is_frame(given) and (odd := not_numeric(given)):
            raise ValueError(
                f"The columns {preview(odd)} of X don't hold numbers. Drop an id or the labels "
                "from the table, or make them its index; for votes, set input_type='labels'."
                + file_hint(given)
            ) from error
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"X can't be read as a table of members' probabilities. {error}") from error


def _range_error(value: float, where: str, whom: str) -> ValueError:
    if value < 0:
        return ValueError(
            f"Negative values in data passed to {whom}: {where} holds {value:.4g}. Give "
            "probabilities, or set input_type='logits' for a softmax per member."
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
    """Splits a table into the members' validated blocks."""

    columns: Sequence[np.ndarray]
    names: Sequence[Hashable]
    weights: np.ndarray
    kinds: Sequence[Kind]
    uniform: bool  # whether the members are of one size and kind, and follow one another
    whom: str  # the estimator's name, for errors
    device: Device | None = None  # where to move each chunk before it is read

    def chunks(self, values: Array, row_size: int = 1) -> Iterator[Chunk]:
        """Yield a bounded number of rows at a time. A row expands to `row_size` values later."""
        on_host = self.device is None and not getattr(values, "is_cuda", False)
        most = _CHUNK_VALUES if on_host else _DEVICE_CHUNK_VALUES
        step = max(1, most // max(values.shape[1], row_size))
        for start in range(0, len(values), step):
            chunk = self._to_device(values[start : start + step])
            if self.uniform:
                stack = chunk.reshape(len(chunk), len(self.columns), -1).swapaxes(0, 1)
                if (members := _if_valid(stack, self.kinds[0])) is not None:
                    weights = as_type(self.weights[None], chunk)
                    yield Chunk(slice(start, start + len(chunk)), members, weights)
                    continue
            yield self.read([_block(chunk, columns) for columns in self.columns], start)

    def read(self, blocks: Sequence[Array], start: int = 0) -> Chunk:
        """The chunk with these (rows, labels) blocks, one for each member."""
        read = [self._member(self._to_device(b), index, start) for index, b in enumerate(blocks)]
        weights = as_type(self._weights([absent for _, absent in read], start), read[0][0])
        return Chunk(slice(start, start + len(blocks[0])), [block for block, _ in read], weights)

    def _to_device(self, values: Array) -> Array:
        return as_float(values if self.device is None else to_tensor(values).to(self.device))

    def title(self, index: int) -> str:
        """A member's description in messages."""
        return title(index, self.names[index])

    def _member(self, block: Array, index: int, start: int) -> tuple[Array, np.ndarray]:
        """A member's checked rows, and for each row whether it abstains."""
        kind = self.kinds[index]
        if (checked := _if_valid(block, kind)) is not None:
            return checked, np.zeros(len(block), dtype=bool)
        proba, present, valid = read_masked(block, kind)
        if valid.all():
            return proba, ~to_numpy(present)
        found, rows = to_numpy(block), np.flatnonzero(~to_numpy(valid))
        most = _MAX_SCORE if kind == "independent" else np.finfo(found.dtype).max
        if (invalid := ~((found[rows] >= 0) & (found[rows] <= most))).any():
            at, column = np.argwhere(invalid)[0]
            where = f"row {start + rows[at]} of {self.title(index)}"
            raise _range_error(float(found[rows[at], column]), where, self.whom)
        total = found[rows[0]].sum()
        binary = " A binary model needs both of its columns, 1 - p and p."
        raise ValueError(
            f"Row {start + rows[0]} of {self.title(index)} sums to {total:.4g}, not 1, with the "
            f"layout of X read as member_sizes={list(map(len, self.columns))}."
            f"{percent_hint(total)} {LAYOUT_HINT}{binary if found.shape[1] <= 2 else ''}"
        )

    def _weights(self, absences: list[np.ndarray], start: int) -> np.ndarray:
        if not any(absent.any() for absent in absences):
            return self.weights[None]
        weights = self.weights * ~np.stack(absences, axis=1)
        totals = weights.sum(axis=1, keepdims=True)
        if not totals.all():
            raise ValueError(
                f"On row {start + np.argmin(totals)} of X, every member with a weight above zero "
                "abstains (is all NaN). Drop the row, or give it one member's probabilities. A "
                "join leaves such rows for a file's empty lines, or if it was read with the wrong "
                "separator."
            )
        return weights / totals


def _block(chunk: Array, columns: np.ndarray) -> Array:
    adjacent = columns[-1] - columns[0] == len(columns) - 1
    return chunk[:, columns[0] : columns[-1] + 1] if adjacent else chunk[:, columns]


def read_masked(values: Array, kind: Kind) -> tuple[Array, Array, Array]:
    """Check the last axis without branching on values, as an exported graph must.

    Returns the normalised rows, with a placeholder for those that are not present; a mask of the
    present rows; and a mask of the valid ones, which are present or abstain.
    """
    nx = backend_of(values)
    if kind == "independent":
        present = ((values >= 0) & (values <= _MAX_SCORE)).all(-1)
        proba = nx.where(present[..., None], values, 0.5)
    else:
        sums = _row_sums(values)
        present = (values >= 0).all(-1) & (sums < np.inf)
        if kind == "distribution":
            present = present & (abs(sums - 1) <= _MAX_SUM_ERROR)
        proba = nx.where((present & (sums > 0))[..., None], values, 0.5)
        proba = proba / _row_sums(proba)[..., None]
    return proba, present, present if kind == "scores" else present | nx.isnan(values).all(-1)


def _if_valid(values: Array, kind: Kind) -> Array | None:
    """The normalised rows, or None if any is invalid or abstains. NaN fails every comparison."""
    if kind == "independent":
        return values if (values.min() >= 0) & (values.max() <= _MAX_SCORE) else None
    sums = _row_sums(values)
    least, most = sums.min(), sums.max()
    if kind == "distribution":
        regular = (least >= 1 - _MAX_SUM_ERROR) & (most <= 1 + _MAX_SUM_ERROR)
    else:
        regular = (least > 0) & (most < np.inf)
    return values / sums[..., None] if regular & (values.min() >= 0) else None


def _row_sums(block: Array) -> Array:
    # NumPy's sum is slow along short rows.
    return np.einsum("...j->...", block) if isinstance(block, np.ndarray) else block.sum(-1)
