"""Build a cost for ordered labels, from their positions on a line."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skens._utils._checks import check_option, check_positive, is_number
from skens._utils._typing import Labels
from skens.costs._matrices import Cost
from skens.costs._names import as_labels, check_ordered
from skens.transport._inputs import check_room


class _Scale(NamedTuple):
    labels: np.ndarray
    values: np.ndarray
    is_rating: bool  # whether only the order and the number of the labels are known


def from_values(
    values: Labels | Mapping[Hashable, float],
    target_values: Labels | Mapping[Hashable, float] | None = None,
    *,
    power: float = 2,
    rescale: bool | str = "auto",
) -> Cost:
    """Build a cost for ordered labels or bins, from the distances between their values.

    Parameters
    ----------
    values : list of labels, or dict or Series from label to number
        The member's labels. In a list, a number is its own value, also as text, and a
        `pandas.Interval` has that of its middle. Other text is evenly spaced in the given order.
    target_values : the same, optional
        The targets, if they are not the member's labels.
    power : float, default=2
        The power of the distance. With 2 the barycenter is like a mean, and with 1 like a median.
    rescale : bool or "auto", default="auto"
        Whether the member's scale is stretched to span that of the targets, so that the five stars
        1 to 5 become 1.5, 3.5, ..., 9.5 of ten points. "auto" does so for text labels, and between
        two lists of consecutive integers. Other values are taken to have the same unit.

    Examples
    --------
    >>> from skens.costs import from_values
    >>> from_values(["bad", "fair", "good"], range(1, 7), power=1).to_frame()
            1    2    3    4    5    6
    bad   0.5  0.5  1.5  2.5  3.5  4.5
    fair  2.5  1.5  0.5  0.5  1.5  2.5
    good  4.5  3.5  2.5  1.5  0.5  0.5
    """
    check_positive("power", power)
    check_option("rescale", rescale, ["auto", True, False])
    own = _read("values", values)
    target = own if target_values is None else _read("target_values", target_values)
    if rescale == "auto":
        texts = any(isinstance(s.labels[0], str) and s.is_rating for s in (own, target))
        rescale = texts or (own.is_rating and target.is_rating)
    positions = own.values
    if rescale:
        (low, width), (target_low, target_width) = _span(own.values), _span(target.values)
        positions = target_low + (positions - low) * target_width / width
    check_room((len(positions), len(target.values)), 8, "cost")
    distances = np.abs(positions[:, None] - target.values)
    return Cost(distances**power, own.labels, target.labels)


def _read(name: str, given: Any) -> _Scale:
    is_mapping = isinstance(given, Mapping | pd.Series)
    if getattr(given, "ordered", False):  # a categorical's own order
        given = given.categories
    labels = as_labels(name, list(given.keys()) if is_mapping else given)
    items = [value for _, value in given.items()] if is_mapping else labels.tolist()
    if not is_mapping and all(isinstance(item, str) for item in items):
        spelt = pd.to_numeric(items, errors="coerce")  # as in the header of a file
        if not np.isfinite(spelt).all():
            check_ordered(name, given)
            return _Scale(labels, np.arange(len(items), dtype=np.float64), True)
        items = spelt.tolist()
    numbers = [item.mid if isinstance(item, pd.Interval) else item for item in items]
    if not (all(map(is_number, numbers)) and np.isfinite(numbers).all()):
        raise ValueError(
            f"{name}={given!r:.60} is not valid. Give finite numbers or bins, text labels in their "
            "order, or a dict with a number for each label, as for a bin with an open end."
        )
    found = np.array(numbers, np.float64)
    integers = not is_mapping and all(is_number(item) and item % 1 == 0 for item in items)
    return _Scale(labels, found, integers and bool((np.diff(np.sort(found)) == 1).all()))


def _span(values: np.ndarray) -> tuple[float, float]:
    """The start and the width of a scale, on which each value lies in the middle of its step."""
    distinct = np.unique(values)
    below, above = np.diff(distinct)[[0, -1]] / 2 if len(distinct) > 1 else (0.5, 0.5)
    return distinct[0] - below, np.ptp(distinct) + below + above
