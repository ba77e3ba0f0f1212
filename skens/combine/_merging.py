"""Merge forecasts on the real line, where the Wasserstein barycenter needs no solver."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from skens._export._parts import Formula, check_width
from skens._utils._quantiles import to_levels, to_mean
from skens._utils._typing import Array
from skens._utils._warnings import warn
from skens.combine._forecast_table import ForecastLayout
from skens.combine._layout import title
from skens.transport._arrays import as_float, as_type, empty, full_precision, to_tensor

_CHUNK_VALUES, _DEVICE_CHUNK_VALUES = 2**17, 2**24  # the first stay in a CPU's cache
_BISECTIONS = 44
_TIE = 1e-6  # cumulative weights this close to one half count as one half


class Merging(NamedTuple):
    """One way to merge the rows of a table, as arrays. Make it with `of`."""

    layout: ForecastLayout
    method: str
    columns: np.ndarray  # (members, most levels); a member with fewer repeats its last
    weights: np.ndarray
    before: np.ndarray | None = None  # for each member, the matrix to the levels that are merged
    after: np.ndarray | None = None  # the matrix from those to the result
    known: np.ndarray | None = None  # for the pool: the normal quantiles of those levels
    wanted: np.ndarray | None = None  # and of the result's
    lowest: float | None = None  # of the result

    @classmethod
    def of(
        cls, layout: ForecastLayout, method: str, weights: np.ndarray, levels: np.ndarray | None
    ) -> Merging:
        """What gives the merged quantiles at `levels`, or else the mean or the point forecast."""
        size = max(map(len, layout.columns))
        columns = np.stack([np.pad(each, (0, size - len(each)), "edge") for each in layout.columns])
        if levels is None and method == "pool":  # a mixture's mean is the mean of the means
            method = "mean"
        plain = cls(layout, method, columns, weights)
        if layout.levels is None:
            return plain
        common = np.unique(np.concatenate(layout.levels))
        merged = levels if method == "median" and levels is not None else common
        if not all(np.array_equal(each, merged) for each in layout.levels):
            matrices = [to_levels(each, merged) for each in layout.levels]
            padded = [np.pad(each, ((0, size - len(each)), (0, 0))) for each in matrices]
            plain = plain._replace(before=np.stack(padded))
        if levels is None:
            return plain._replace(after=to_mean(common)[:, None])
        if method == "pool" and len(common) == 1:
            raise ValueError("method='pool' needs at least two levels. Give more, or use 'mean'.")
        after = None if np.array_equal(merged, levels) else to_levels(merged, levels)
        if method == "pool":
            return plain._replace(after=after, known=ndtri(common), wanted=ndtri(levels))
        return plain._replace(after=after)

    @property
    def _arrays(self) -> dict[str, np.ndarray | None]:
        names = ("before", "after", "known", "wanted")
        return {name: getattr(self, name) for name in names}

    def to_module(self, width: int) -> torch.nn.Module:
        """A module for a table of `width` columns. Rows that `apply` refuses give NaN."""
        settings = width, self.method, self.layout.levels is not None, self.lowest
        return Formula(
            _merge_table, *settings, columns=self.columns, weights=self.weights, **self._arrays
        )

    def apply(self, values: Array) -> Array:
        """Check and merge a table, a chunk of rows at a time, in its library and on its device."""
        like = as_float(values[:0])
        tensors = {
            name: each if each is None else _beside(each, to_tensor(like))
            for name, each in self._arrays.items()
        }
        columns, weights = (_beside(x, to_tensor(like)) for x in (self.columns, self.weights))
        most = _DEVICE_CHUNK_VALUES if getattr(values, "is_cuda", False) else _CHUNK_VALUES
        step, result, crossed = max(1, most // values.shape[1]), None, set[int]()
        is_plain = isinstance(values, np.ndarray) and self._is_plain(values.shape[1])
        with full_precision(like):
            for start in range(0, len(values), step):
                chunk = as_float(values[start : start + step])
                part: Array = self._plain(chunk) if is_plain else None
                if part is None:
                    blocks = self._checked(to_tensor(chunk)[:, columns], start, crossed)
                    part = merge(blocks, weights, self.method, **tensors)
                result = empty((len(values), part.shape[1]), like) if result is None else result
                result[start : start + step] = as_type(part, like)
        if crossed:
            members = ", ".join(title(each, self.layout.names[each]) for each in sorted(crossed))
            warn(f"The quantiles of {members} cross in some rows of X, and are sorted there.")
        assert result is not None
        return result if self.lowest is None else result.clip(min=self.lowest)

    def _is_plain(self, width: int) -> bool:
        """Whether `_plain` applies: the members follow one another, and have the same levels."""
        in_order = np.array_equal(self.columns.ravel(), np.arange(width)) and self.before is None
        equal = self.method == "median" and not np.ptp(self.weights)
        return in_order and (self.method == "mean" or equal)

    def _plain(self, chunk: np.ndarray) -> np.ndarray | None:
        """The result in few NumPy calls, or None if a member abstains or must be looked at."""
        count, size = self.columns.shape
        if self.layout.levels is not None:
            falls = np.append((chunk[:, 1:] < chunk[:, :-1]).any(axis=0), False)
            if falls.reshape(count, size)[:, :-1].any():
                return None
        blocks = chunk.reshape(len(chunk), count, size)
        mean = np.einsum("nml,m->nl", blocks, self.weights.astype(chunk.dtype))
        if not np.isfinite(mean).all():
            return None
        if self.method == "median":
            ordered = np.sort(blocks, axis=1)
            mean = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
        return mean if self.after is None else mean @ self.after

    def _checked(self, blocks: Tensor, start: int, crossed: set[int]) -> Tensor:
        """The blocks with sorted quantiles. Members whose quantiles cross join `crossed`."""
        present = blocks.sum(2).isfinite()
        if len(odd := (~present).nonzero()[~blocks[~present].isnan().all(1)]):
            row, member = odd[0].tolist()
            raise ValueError(
                f"Row {start + row} of {title(member, self.layout.names[member])} has an infinity, "
                "or NaN beside numbers. Give finite numbers; for a member to abstain on a row, set "
                "all of its columns to NaN."
            )
        if not (anyone := present[:, np.flatnonzero(self.weights).tolist()].any(1)).all():
            raise ValueError(
                f"On row {start + int(anyone.int().argmin())} of X, every member with a weight "
                "above zero abstains (is all NaN). Drop the row, or give it one member's forecast."
            )
        if self.layout.levels is None:
            return blocks
        falls = (blocks[..., 1:] < blocks[..., :-1]).any(2).any(0)
        crossed.update(falls.nonzero().flatten().tolist())
        return _sorted(blocks, _beside(self.columns, blocks)) if falls.any() else blocks


def _beside(values: np.ndarray, like: Tensor) -> Tensor:
    return as_type(values, like) if values.dtype.kind == "f" else to_tensor(values).to(like.device)


def _sorted(blocks: Tensor, columns: Tensor) -> Tensor:
    """Sort each member's quantiles. The copies that pad a member stay last."""
    copies = torch.cat([columns[:, :1] < 0, columns[:, 1:] == columns[:, :-1]], dim=1)
    ordered = torch.where(copies, blocks.amax(2, keepdim=True), blocks).sort(dim=2).values
    return torch.where(blocks.isnan(), blocks, ordered)


def _merge_table(
    table: Tensor,
    width: int,
    method: str,
    has_levels: bool,
    lowest: float | None,
    *,
    columns: Tensor,
    weights: Tensor,
    **arrays: Tensor | None,
) -> Tensor:
    check_width(table := table.flatten(1), width)
    blocks = table.index_select(1, columns.flatten()).reshape(-1, *columns.shape)
    valid = (blocks.isfinite().all(2) | blocks.isnan().all(2)).all(1, keepdim=True)
    result = merge(_sorted(blocks, columns) if has_levels else blocks, weights, method, **arrays)
    return torch.where(valid, result if lowest is None else result.clamp(min=lowest), torch.nan)


def merge(
    blocks: Tensor,
    weights: Tensor,
    method: str,
    *,
    before: Tensor | None = None,
    after: Tensor | None = None,
    known: Tensor | None = None,
    wanted: Tensor | None = None,
) -> Tensor:
    """Merge blocks of shape (rows, members, levels), in which a member that is NaN abstains."""
    absent = blocks[..., :1].isnan()
    weights = torch.where(absent, 0.0, weights[:, None])
    weights, blocks = weights / weights.sum(1, keepdim=True), torch.where(absent, 0.0, blocks)
    blocks = blocks if before is None else torch.einsum("nmk,mkl->nml", blocks, before)
    if known is not None and wanted is not None:
        return _pool(blocks, blocks if after is None else blocks @ after, weights, known, wanted)
    merged = (weights * blocks).sum(1) if method == "mean" else _median(blocks, weights)
    return merged if after is None else merged @ after


def _median(blocks: Tensor, weights: Tensor) -> Tensor:
    """The weighted median of the members. Where it is a range, this is its middle."""
    ordered, order = blocks.sort(dim=1)
    below = weights.expand_as(blocks).gather(1, order).cumsum(1)
    ends = [(below < 0.5 + sign * _TIE).sum(1, keepdim=True) for sign in (-1, 1)]
    middle = (ordered.gather(1, ends[0]) + ordered.gather(1, ends[1]))[:, 0] / 2
    return torch.where(weights[:, 0].isnan(), torch.nan, middle)  # where all abstain


def _pool(blocks: Tensor, own: Tensor, weights: Tensor, known: Tensor, wanted: Tensor) -> Tensor:
    """The mixture's quantiles. They lie between the members' `own`, and are found by bisection."""
    blocks, steps = blocks.contiguous(), known[1:] - known[:-1]
    widths = blocks[..., 1:] - blocks[..., :-1]
    slopes = steps / widths.clamp(min=torch.finfo(blocks.dtype).tiny ** 0.4)

    def members_at(values: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's normal score of the values, and its derivative."""
        values = values[:, None].expand_as(own).contiguous()
        left = (torch.searchsorted(blocks, values, right=True) - 1).clamp(0, len(steps) - 1)
        slope = slopes.gather(2, left)
        return known[left] + (values - blocks.gather(2, left)) * slope, slope

    def excess(scores: Tensor) -> Tensor:
        return (weights * torch.special.ndtr(scores)).sum(1) - torch.special.ndtr(wanted)

    with torch.no_grad():
        low = torch.where(weights > 0, own, math.inf).amin(1)
        high = torch.where(weights > 0, own, -math.inf).amax(1)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            reached = excess(members_at(middle)[0]) >= 0
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        found = (low + high) / 2
    if not blocks.requires_grad:
        return found
    # The gradient follows from the implicit function theorem.
    scores, slope = members_at(found)
    density = (weights * slope * (-scores.square() / 2).exp()).sum(1) / math.sqrt(2 * math.pi)
    change = excess(scores)
    return found - (change - change.detach()) / density.detach().clamp(min=1e-30)
