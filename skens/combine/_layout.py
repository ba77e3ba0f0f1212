"""Work out which columns of a table belong to which member, and which to none."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from skens._utils._checks import is_number, preview
from skens.combine._labels import check_distinct
from skens.combine._links import Matrix
from skens.costs._names import is_group

SUM_TOLERANCE = 0.05  # wide enough for rounded files, too narrow for a wrong layout
_MIN_SHARE = 0.9  # of the rows, that must add up once the non-prediction columns are dropped
LAYOUT_HINT = (
    "Give one member's probabilities after another's, each summing to 1, and set member_sizes if "
    "the members differ in size. For an independent score per label, set multilabel=True. For "
    "a column per member, set input_type to 'binary' or 'labels'."
)


class Member(NamedTuple):
    """One member's part of a table. Where the table has no names, `name` and `labels` are None."""

    name: Hashable
    labels: list[Hashable] | None
    columns: np.ndarray
    matrix: Matrix = None


def title(index: int, name: Hashable) -> str:
    """The member's description in messages."""
    return f"member {index}" if name is None else f"member {index} ({name!r})"


def stated_members(
    sample: np.ndarray,
    names: Sequence[Hashable] | None,
    depth: int | None,
    member_sizes: int | Sequence[int] | None,
) -> list[Member] | None:
    """The members by the column names, else a 3-D table's last axis, else `member_sizes`."""
    width = sample.shape[1]
    sizes, members = _stated_sizes(member_sizes, width), _named_members(sample, names)
    if members is None and depth is not None:
        members = consecutive([depth] * (width // depth))
    if members is None:
        return None if sizes is None else consecutive(sizes)
    check_sizes(member_sizes, [len(m.columns) for m in members], "axes" if depth else "names")
    return members


def check_sizes(member_sizes: int | Sequence[int] | None, found: list[int], source: str) -> None:
    """Refuse a `member_sizes` that disagrees with the sizes that X itself gives."""
    if _stated_sizes(member_sizes, sum(found)) not in (None, found):
        raise ValueError(
            f"member_sizes={member_sizes!r}, but the {source} of X give the sizes {found}. Leave "
            "member_sizes out."
        )


def implied_sizes(
    sample: np.ndarray, cost_sizes: list[int] | None, independent: bool, size: int | None
) -> list[int]:
    """The members' sizes by the rows of a list of costs, or else those of equal members.

    The row sums count those, unless the scores are `independent`. Then each must have this `size`.
    """
    width = sample.shape[1]
    if cost_sizes is not None and sum(cost_sizes) == width:
        return cost_sizes
    totals = _row_totals(sample)
    count = round(total := float(np.median(totals)) if len(totals) else 1.0)
    if cost_sizes is not None and (independent or count != len(cost_sizes) or width % count):
        raise ValueError(
            f"The {len(cost_sizes)} costs or kernels have {cost_sizes} rows, but X has {width} "
            "columns. Give each member a matrix with one row per label it predicts."
        )
    if independent:
        if size and not width % size:
            return [size] * (width // size)
        known = f"members of {size} labels don't fill them" if size else "nothing else does"
        raise ValueError(
            f"Independent scores don't show where one member ends among the {width} columns of X, "
            f"and {known}. Set member_sizes, or name the columns 'member__label'."
        )
    if not 1 <= count <= width or width % count:
        raise ValueError(
            f"The rows of X sum to about {total:.3g}, so its {width} columns can't be read as "
            f"equal members.{percent_hint(total)} {LAYOUT_HINT}"
        )
    return [width // count] * count


def consecutive(sizes: list[int]) -> list[Member]:
    """Unnamed members of these sizes, one after another."""
    ends = np.cumsum(sizes)
    return [Member(None, None, np.arange(e - n, e)) for n, e in zip(sizes, ends, strict=True)]


def _stated_sizes(member_sizes: int | Sequence[int] | None, width: int) -> list[int] | None:
    if member_sizes is None:
        return None
    sizes = list(member_sizes) if is_group(member_sizes) else []
    if isinstance(member_sizes, int | np.integer) and member_sizes > 0:
        sizes = [member_sizes] * (width // member_sizes)
    if not all(is_number(size, integer=True) and size > 0 for size in sizes) or sum(sizes) != width:
        raise ValueError(
            f"member_sizes={member_sizes!r} does not fit the {width} columns of X. Give each "
            f"member's number of columns, as positive integers that add up to {width}."
        )
    return [int(size) for size in sizes]


def _named_members(sample: np.ndarray, names: Sequence[Hashable] | None) -> list[Member] | None:
    if names is None:
        return None
    if len(levels := [name for name in names if isinstance(name, tuple)]) == len(names):
        pairs = [(name[0] if len(name) == 2 else name[:-1], name[-1]) for name in levels]
        return with_distinct_labels(_grouped(pairs))
    # A FeatureUnion puts its own "name__" in front, and a label may hold "__" too. So take the
    # first place to cut at which the blocks sum to 1.
    parts = [str(name).split("__") for name in names]
    readings = [
        _grouped([("__".join(part[:cut]), "__".join(part[cut:])) for part in parts])
        for cut in range(1, min(map(len, parts)))
    ]
    if not readings:
        return None
    # Independent scores never do; there, take the cut at which the members share the most labels.
    shared = min(readings, key=lambda r: len({label for m in r for label in m.labels or ()}))
    return with_distinct_labels(next((r for r in readings if _sum_to_one(sample, r)), shared))


def _grouped(pairs: list[tuple[Hashable, Hashable]]) -> list[Member]:
    columns: dict[Hashable, list[int]] = {}
    for column, (name, _) in enumerate(pairs):
        columns.setdefault(name, []).append(column)
    return [Member(name, [pairs[i][1] for i in at], np.array(at)) for name, at in columns.items()]


def with_distinct_labels(members: list[Member]) -> list[Member]:
    """Return the members, after checking that none has a label twice."""
    for index, member in enumerate(members):
        check_distinct(member.labels or [], f"the columns of {title(index, member.name)}")
    return members


def _sum_to_one(sample: np.ndarray, members: list[Member]) -> bool:
    sums = np.stack([sample[:, member.columns].sum(axis=1) for member in members])
    return bool(np.mean(np.abs(sums - 1) > SUM_TOLERANCE) < 0.5)  # NaN abstains


def _row_totals(sample: np.ndarray) -> np.ndarray:
    """What the rows would sum to if no member abstained."""
    present = np.isfinite(sample)
    rows = present.any(axis=1)
    return np.where(present, sample, 0)[rows].sum(axis=1) / present[rows].mean(axis=1)


def percent_hint(total: float) -> str:
    """A sentence for sums that look like percentages, or nothing."""
    near = total > 50 and abs(total / 100 - round(total / 100)) < SUM_TOLERANCE
    return " If these are percentages, divide them by 100." if near else ""


def resembles_predictions(sample: np.ndarray, y: np.ndarray) -> bool:
    """Whether a table that can't be read was meant as members' predictions all the same."""
    totals = _row_totals(sample)
    if not len(totals):
        return True
    sample = np.where(np.isfinite(sample), sample, 0)
    for unit in (1, 100):
        count = round(float(np.median(totals)) / unit)
        constant = np.mean(np.abs(totals / unit - count) <= SUM_TOLERANCE) > 0.5
        if count >= 1 and constant and np.median(sample.max(axis=1)) <= unit and len(sample) > 1:
            return True
    labels = np.unique(y)
    if len(labels) != 2 or sample.max() > 1 or not sample.std(axis=0).all():
        return False
    # Binary models with one column each: every column follows y.
    agreement = np.corrcoef(sample.T, y == labels[1])[-1, :-1]
    return bool((np.abs(agreement) > 0.3).all())


def check_non_prediction_columns(
    sample: np.ndarray, names: Sequence[Hashable] | None, *, independent: bool
) -> None:
    """Name the columns, such as an id or the labels, without which the table could be read."""
    if len(sample) < 2:
        return
    whole = _holds_whole_numbers(sample)
    large = whole & (np.abs(sample) > 1).any(axis=0)
    varying = whole & (sample != sample[0]).any(axis=0) & ~np.isnan(sample).all(axis=0)
    odd_names = _lacks_member(names, len(whole))
    # Labels of 0 and 1 look like hard votes, so try the first and last column before all such.
    ends = [large | (varying & (np.arange(len(whole)) == at)) for at in (0, len(whole) - 1)]
    for extra in [large] if independent else [odd_names, large, *ends, large | varying]:
        rest = sample[:, ~extra]
        if not extra.any() or rest.shape[1] < 2 or ((rest < 0) | (rest > 1 + SUM_TOLERANCE)).any():
            continue
        if independent or (adds_up(rest) and not adds_up(sample)):
            raise non_prediction_error(extra, names)


def check_named_scores(sample: np.ndarray, names: Sequence[Hashable] | None) -> None:
    """Refuse ids and labels among named independent scores, where no sum would give them away."""
    odd, whole = _lacks_member(names, sample.shape[1]), _holds_whole_numbers(sample)
    if odd.any() and whole[odd].all() and not whole.all():
        raise non_prediction_error(odd, names)


def _holds_whole_numbers(sample: np.ndarray) -> np.ndarray:
    return ((sample == sample.round()) & ~np.isinf(sample) | np.isnan(sample)).all(axis=0)


def _lacks_member(names: Sequence[Hashable] | None, width: int) -> np.ndarray:
    """Which names are not of the form member__label, if at least half are."""
    odd = np.array(
        [n[-1] == "" if isinstance(n, tuple) else "__" not in str(n) for n in names or ()]
    )
    return odd if names and odd.mean() <= 0.5 else np.zeros(width, dtype=bool)


def adds_up(sample: np.ndarray, share: float = _MIN_SHARE) -> bool:
    """Whether over this share of the rows sum to the same whole number."""
    totals = _row_totals(sample)
    count = round(float(np.median(totals))) if len(totals) else 0
    return 0 < count < sample.shape[1] and np.mean(np.abs(totals - count) <= SUM_TOLERANCE) > share


def non_prediction_error(extra: np.ndarray, names: Sequence[Hashable] | None) -> ValueError:
    """The error for the columns in the mask `extra`."""
    found = [at if names is None else names[at] for at in np.flatnonzero(extra).tolist()]
    return ValueError(
        f"The columns {preview(found)} of X look like an id or the labels, and not like a member's "
        "predictions. Drop them, or make them the index, as pd.read_csv(..., index_col=0) does."
    )
