"""Read which columns of a table of forecasts belong to which member and level."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from skens._utils._checks import preview
from skens._utils._quantiles import check_levels, to_levels, to_mean
from skens._utils._typing import ArrayLike
from skens.combine._table import Table
from skens.transport._arrays import as_float, to_numpy

_HINT = "Name the columns (member, level) as `pivot` does, or member__level, as in a__0.05"


class ForecastLayout(NamedTuple):
    """The members of a table. Point forecasts have no levels, and a column for each target."""

    names: list[Hashable]  # None for each, if the columns have no names
    columns: list[np.ndarray]  # of each member, by rising level
    levels: list[np.ndarray] | None

    def members(self, table: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        """Each member's quantiles at `levels`, or else its mean, as (rows, members, values)."""
        blocks = [table[:, columns] for columns in self.columns]
        for place, own in enumerate(self.levels or ()):
            matrix = to_mean(own)[:, None] if levels is None else to_levels(own, levels)
            blocks[place] = np.sort(blocks[place], axis=1) @ matrix
        return np.stack(blocks, axis=1)


def read_layout(table: Table, levels: ArrayLike | None, n_targets: int) -> ForecastLayout:
    """The layout, from the column names, or else from `levels` or the number of targets."""
    table.check_no_id_column()
    pairs = None if table.names is None else name_pairs(table.names)
    if pairs is None:
        return _unnamed(table, levels, n_targets)
    members: dict[Hashable, dict[int, Hashable]] = {}
    for column, (name, level) in enumerate(pairs):
        members.setdefault(name, {})[column] = level
    if _number_targets(members):
        layout = ForecastLayout(
            list(members), [np.array([*each]) for each in members.values()], None
        )
    else:
        columns, found = zip(*(_member(table, *item) for item in members.items()), strict=True)
        layout = ForecastLayout(list(members), list(columns), list(found))
    if levels is not None and not all(
        np.array_equal(each, np.sort(check_levels(levels)))
        for each in layout.levels or [np.empty(0)]
    ):
        raise ValueError(f"levels={levels!r:.60} differs from the columns of X. Leave levels out.")
    return layout


def name_pairs(names: Sequence[Hashable]) -> list[tuple[Hashable, Hashable]] | None:
    """Each column's member and level, or None if the columns name only members."""
    if all(isinstance(name, tuple) for name in names):
        # `pivot` without `values` adds a level with the name of the value column.
        parts = list(zip(*names, strict=True))
        while len(parts) > 2 and len(set(parts[0])) == 1:
            del parts[0]
        if len(parts) > 2:
            raise ValueError(f"The columns of X have {len(parts)} levels of names. {_HINT}.")
        are_numbers = [any(_as_number(each) is not None for each in part) for part in parts]
        if len(parts) < 2 or not any(are_numbers):
            if len(parts) == 2 and 1 < len(set(parts[0])) < len(names):
                raise ValueError(f"The columns {preview(names)} of X have no levels. {_HINT}.")
            return None
        return list(zip(*(parts if are_numbers[1] else parts[::-1]), strict=True))
    split = [str(name).rpartition("__") for name in names]
    has_level = [bool(name) and _as_number(level) is not None for name, _, level in split]
    if not any(has_level):
        return None
    if odd := [name for name, (member, _, _) in zip(names, split, strict=True) if not member]:
        raise ValueError(
            f"The columns {preview(odd)} of X are not of the form member__level, as the others "
            "are. Drop an id or the observed values from the table, or make them its index."
        )
    return [(name, level) for name, _, level in split]


def _as_number(level: Hashable) -> float | None:
    try:
        return float(str(level).replace(",", "."))
    except ValueError:
        return None


def _number_targets(members: dict[Hashable, dict[int, Hashable]]) -> bool:
    """Whether the names are those of a regressor's `transform`, which counts the targets from 0."""
    count = len(next(iter(members.values())))
    return all([*map(str, each.values())] == [*map(str, range(count))] for each in members.values())


def _member(table: Table, name: Hashable, given: dict[int, Hashable]) -> tuple[np.ndarray, ...]:
    """A member's columns and levels, without those that it never gives."""
    numbers = list(map(_as_number, given.values()))
    if odd := [text for text, x in zip(given.values(), numbers, strict=True) if x is None]:
        raise ValueError(
            f"Member {name!r} of X has the levels {preview(odd)}, which are not numbers. Keep "
            "only the quantiles, as with frame[frame.output_type == 'quantile']."
        )
    levels, columns = (
        check_levels(np.array(numbers), f"Member {name!r} of X"),
        np.array(list(given)),
    )
    if len(np.unique(levels)) < len(levels):
        raise ValueError(
            f"Member {name!r} of X has the levels {preview(levels)}, of which some repeat. Give "
            "each once, as after converting them with astype(float)."
        )
    empty = np.isnan(to_numpy(as_float(table.values[:1]))[0, columns])
    for place in np.flatnonzero(empty):
        empty[place] = np.isnan(to_numpy(as_float(table.values[:, columns[place]]))).all()
    kept = np.flatnonzero(~empty | empty.all())
    kept = kept[levels[kept].argsort()]
    return columns[kept], levels[kept]


def _unnamed(table: Table, levels: ArrayLike | None, n_targets: int) -> ForecastLayout:
    width = table.values.shape[1]
    if levels is None:
        size = table.depth or n_targets
        if size not in (1, n_targets) or width % size:
            raise ValueError(
                f"X has {width} columns in blocks of {size}, and y has {n_targets} target(s). For "
                "quantiles, set levels; for several targets, give y and a column for each."
            )
        parts = zip(*(n if isinstance(n, tuple) else (n,) for n in table.names or ()), strict=True)
        names = list(max(parts, key=lambda part: len(set(part)), default=()))
        if len(set(names)) < len(names):
            raise ValueError(f"Some of the columns {preview(names)} of X repeat. {_HINT}.")
        columns = list(np.arange(width).reshape(-1, size))
        return ForecastLayout(
            names if size == 1 and names else [None] * len(columns), columns, None
        )
    values = check_levels(levels)
    if len(np.unique(values)) < len(values) or width % len(values):
        raise ValueError(
            f"levels={levels!r:.60} does not fit the {width} columns of X. Give each level once, "
            "and each member a column for every level."
        )
    if table.depth not in (None, len(values)):
        raise ValueError(
            f"X has a last axis of {table.depth}, but levels has {len(values)}. Give the axes as "
            "(samples, members, levels)."
        )
    columns = list(np.arange(width).reshape(-1, len(values))[:, values.argsort()])
    return ForecastLayout([None] * len(columns), columns, [np.sort(values)] * len(columns))
