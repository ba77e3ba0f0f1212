"""Work out the target labels, and their order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from skens._utils._checks import preview
from skens._utils._spelling import alike
from skens._utils._typing import Array
from skens._utils._warnings import warn
from skens.combine import _labels
from skens.combine._layout import Member
from skens.combine._links import MissingCostError
from skens.combine._params import axes_of, shape_of
from skens.combine._targets import Targets

_VOCABULARY = 2000  # with this many targets, integer labels are token ids


def find_classes(
    name: str,
    members: Sequence[Member],
    classes: Array | None,
    y_true: Targets | None,
    *,
    exclusive: bool,
    joined: bool = False,
) -> np.ndarray:
    """The target labels, in the order of unlabelled columns. `joined` takes all members'."""
    columns = next((axes[1] for member in members if (axes := axes_of(member.matrix))), None)
    if y_true is not None and y_true.is_indicator:
        return _indicated_targets(name, columns, members, classes, y_true)
    seen = None if y_true is None else np.unique(y_true.values)
    if classes is not None:
        targets, source = np.array(classes), "classes"
    elif joined and (union := _all_targets(members)):
        targets, source = np.sort(np.array(_labels.from_text(union))), "the members' labels"
    elif columns is not None:
        targets, source = np.sort(np.array(columns)), f"the columns of {name}"
    else:
        targets, source = _implied_targets(name, members, seen), "the members' labels"
        source += " and y" * (seen is not None)
        if seen is None:
            _check_related([member for member in members if member.matrix is None], exclusive)
    _labels.check_distinct(targets, source)
    if classes is None and (found := alike(targets.tolist())):
        warn(f"There are two classes in {source} where {found} If they are one, spell them alike.")
    if seen is None:
        return targets
    if unknown := _labels.missing(seen, targets):
        fix = f"Add them there, or drop those rows.{_labels.near_misses(unknown, targets)}"
        if len(unknown) == len(seen) and _are_codes(seen, len(targets)):
            fix = (
                "Give y the labels themselves. cross_val_predict turns them into numbers; there, "
                "number the sorted targets from 0 in X and in the cost too."
            )
        raise ValueError(
            f"y holds the labels {preview(unknown)}, which are not among {source}, "
            f"{preview(targets)}. {fix}"
        )
    return _typed_like(targets, seen, reorder=classes is None)


def _all_targets(members: Sequence[Member]) -> list[Hashable]:
    """The labels of the members without a cost, and the columns of the labelled costs."""
    lists = [m.labels if m.matrix is None else (axes_of(m.matrix) or [[], []])[1] for m in members]
    return list({_labels.key(label): label for each in lists for label in each or ()}.values())


def _are_codes(seen: np.ndarray, count: int) -> bool:
    return seen.dtype.kind in "iu" and seen[0] >= 0 and seen[-1] < count


def _check_related(members: Sequence[Member], exclusive: bool) -> None:
    """Refuse a member that has no cost, if its labels are misspelt or shared with no other."""
    distinct = list({tuple(m.labels): m for m in members if m.labels is not None}.items())
    for labels, member in distinct if len(distinct) > 1 else ():
        others = [label for other, _ in distinct if other != labels for label in other]
        alone = _labels.missing(labels, others)
        hint = _labels.near_misses(alone, _labels.missing(others, labels))
        if hint or (exclusive and len(alone) == len(labels)):
            raise MissingCostError(
                f"Only member {member.name!r} has the labels {preview(alone)}.{hint} Give it a "
                "cost to the others' labels, or list all targets in classes=."
            )


def _indicated_targets(
    name: str,
    columns: list[Hashable] | None,
    members: Sequence[Member],
    classes: Array | None,
    y_true: Targets,
) -> np.ndarray:
    """The labels of the columns of a 2-D y. Its order stays, since metrics compare by position."""
    count = y_true.values.shape[1]
    orders = [labels for labels in (y_true.names, classes) if labels is not None]
    if not orders:
        found = [columns, *(member.labels for member in members)]
        orders = [order for order in found if order is not None and len(order) == count]
        orders = [order for order in orders if not _labels.missing(order, orders[0])]
        if not orders and columns is not None:
            orders = [columns]
    targets = list(orders[0]) if orders else list(range(count))
    _labels.check_distinct(targets, "the labels of y")
    if len(targets) != count:
        source = f"the columns of {name}" if classes is None else "classes"
        raise ValueError(
            f"y has {count} columns, but there are {len(targets)} labels in {source}, "
            f"{preview(targets)}. Give y a column for each, or list y's labels in classes=."
        )
    for other in orders[1:]:
        if _labels.keys(other) != _labels.keys(targets):
            raise ValueError(
                f"The columns of y could be {preview(targets)} or {preview(other)}. Either name "
                "them, in a DataFrame, or list them in classes=."
            )
    stated = y_true.names is not None or classes is not None
    return np.array(targets if stated else _labels.from_text(targets))


def _typed_like(targets: np.ndarray, seen: np.ndarray, *, reorder: bool) -> np.ndarray:
    """The targets in y's type, so that predictions can be compared with y."""
    if len(targets) == len(seen):
        typed = seen[_labels.positions(targets, seen)]
    elif seen.dtype.kind in "OU":
        typed = targets.astype(str).astype(seen.dtype if seen.dtype == object else str)
    elif targets.dtype.kind in "OU":
        typed = np.array(_labels.from_text(targets))
    else:
        typed = targets
    return np.sort(typed) if reorder else typed


def _implied_targets(name: str, members: Sequence[Member], seen: np.ndarray | None) -> np.ndarray:
    # The members without a cost predict the targets themselves.
    named = [m.labels for m in members if m.matrix is None and m.labels is not None]
    if named and (seen is None or not any(_labels.missing(seen, labels) for labels in named)):
        union = {_labels.key(label): label for labels in named for label in labels}
        return np.sort(np.array(_labels.from_text(list(union.values()))))
    given = next((member.matrix for member in members if member.matrix is not None), None)
    n_targets = len(members[0].columns) if given is None else shape_of(name, given)[1]
    if seen is not None:
        # Numbers say which of a matrix's columns they are, unless they may count from 1.
        codes = _are_codes(seen, n_targets) and (seen[0] == 0 or n_targets >= _VOCABULARY)
        return np.arange(n_targets) if given is not None and codes else seen
    shared = members[0].labels
    if shared and len(shared) == n_targets and all(member.labels == shared for member in members):
        return np.sort(np.array(_labels.from_text(shared)))
    return np.arange(n_targets)
