"""Read and check the parameters that hold a value for each member, or for each target."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from skens._utils._checks import preview, suggestion
from skens._utils._typing import Array, ArrayLike, Labels
from skens.combine import _labels
from skens.combine._layout import Member
from skens.combine._links import Matrix, Relations
from skens.costs._matrices import Labelled
from skens.costs._names import check_frame, is_frame, is_group
from skens.transport._arrays import to_numpy
from skens.transport._barycenter import normalize_weights
from skens.transport._inputs import as_numbers, distinct, is_list_of_matrices, one_per_member

T = TypeVar("T")


def check_classes(classes: ArrayLike | None) -> None:
    """Refuse anything but None or a list of distinct labels."""
    if classes is None:
        return
    labels = np.asarray(classes, dtype=object)
    if labels.ndim != 1 or not len(labels) or any(map(is_group, labels)):
        raise ValueError(f"classes={classes!r:.60} is not valid. Give a list of the target labels.")
    _labels.check_distinct(list(labels), "classes")
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError(f"classes={classes!r:.60} mixes text and numbers. Give one kind of label.")


def axes_of(matrix: Matrix) -> tuple[list[Hashable], list[Hashable]] | None:
    """The labels of a matrix's rows and of its columns, or None if it has none."""
    if isinstance(matrix, Labelled):
        return None if matrix.labels is None else (matrix.labels.tolist(), matrix.targets.tolist())
    return (list(matrix.index), list(matrix.columns)) if is_frame(matrix) else None


def shape_of(name: str, matrix: object) -> tuple[int, int]:
    """The shape of a cost or kernel."""
    try:
        shape = matrix.shape if hasattr(matrix, "shape") else np.asarray(matrix).shape
    except ValueError:  # rows of unequal length
        shape = ()
    if len(shape) != 2:
        raise ValueError(
            f"{name} holds {matrix!r:.60}, which is not a matrix. Give a matrix with a row for "
            "each of a member's labels and a column for each target, or a list or dict of them."
        )
    return shape[0], shape[1]


def shared_size(name: str, given: Relations) -> int | None:
    """The members' size according to a single matrix for all, or None."""
    single = not (given is None or isinstance(given, Mapping) or is_list_of_matrices(given))
    return shape_of(name, given)[0] if single else None


def listed_sizes(name: str, given: Relations) -> list[int] | None:
    """The members' sizes according to a list with a matrix for each, or None."""
    if not is_list_of_matrices(given):
        return None
    shapes = [None if matrix is None else shape_of(name, matrix) for matrix in given]
    n_targets = next((shape[1] for shape in shapes if shape), None)
    if n_targets is None:
        return None
    return [shape[0] if shape else n_targets for shape in shapes]


def per_member(name: str, given: Relations, members: Sequence[Member]) -> list[Matrix]:
    """The cost or kernel of each member, with None for the default."""
    if isinstance(given, Mapping):
        known = [member.name for member in members]
        if known[0] is None:
            raise ValueError(
                f"{name} is a dict by member name, but the columns of X name no members. Give "
                f"{name} as a list in the members' order, or name the columns 'member__label' (an "
                "ensemble does after set_output(transform='pandas'))."
            )
        by_name = _by_key(name, given, known, "members")
        return [by_name.get(text) for text in _labels.keys(known)]
    return one_per_member(name, given, len(members), "X holds")


def check_axes(name: str, members: Sequence[Member]) -> None:
    """Refuse a cost or kernel whose labels are missing, repeated or left in a column."""
    for matrix in distinct([member.matrix for member in members]):
        if is_frame(matrix):
            check_frame(name, matrix)
        if axes := axes_of(matrix):
            _labels.check_distinct(axes[0], f"the index of {name}")
            _labels.check_distinct(axes[1], f"the columns of {name}")


def _by_key(name: str, given: Mapping[Hashable, T], known: Labels, what: str) -> dict[str, T]:
    """A dict with its keys as text, after checking that they are among the `known`."""
    if unknown := _labels.missing(list(given), known):
        raise ValueError(
            f"{name} has the keys {preview(unknown)}, but the {what} are {preview(known, 20)}. "
            f"Use those.{suggestion(unknown[0], known)}"
        )
    return dict(zip(_labels.keys(given), given.values(), strict=True))


def checked_weights(
    weights: Array | Mapping[Hashable, float], members: Sequence[Member]
) -> np.ndarray:
    """Validate `weights`, and return one per member, scaled to sum to 1."""
    n_members = len(members)
    if weights is None:
        return np.full(n_members, 1 / n_members)
    if hasattr(weights, "items") and list(dict(weights)) != list(range(n_members)):
        weights = per_member("weights", dict(weights), members)  # a dict or Series, by name
        if unweighted := [m.name for m, w in zip(members, weights, strict=True) if w is None]:
            raise ValueError(
                f"weights lacks the members {preview(unweighted)}. Give each a weight."
            )
    elif isinstance(weights, dict):
        weights = list(weights.values())
    values = _numbers(weights)
    if values.shape != (n_members,) or np.isnan(values).any():
        raise ValueError(
            f"weights={weights!r} is not valid for {n_members} members. Give a list with one "
            "number per member."
        )
    return normalize_weights(values[None])[0]


def checked_threshold(
    threshold: Array | Mapping[Hashable, float], targets: np.ndarray, exclusive: bool
) -> np.ndarray:
    """Validate `threshold`, and return one per target."""
    given = threshold
    if hasattr(threshold, "items"):
        by_key = _by_key("threshold", dict(threshold), targets, "labels")
        threshold = [by_key.get(key, 0.5) for key in _labels.keys(targets)]
    values = _numbers(threshold)
    if values.shape not in ((), targets.shape) or not ((values >= 0) & (values < 1)).all():
        raise ValueError(
            f"threshold={given!r:.60} is not valid. Give a score from 0 to below 1, a list with "
            f"one for each of the {len(targets)} labels, or a dict by label."
        )
    if exclusive and (values != 0.5).any():
        raise ValueError(
            f"threshold={given!r:.60} is for multi-label scores, but here each row has one label, "
            "the most probable. Leave threshold out, or use FixedThresholdClassifier."
        )
    return np.broadcast_to(values, targets.shape)


def _numbers(values: object) -> np.ndarray:
    try:
        return to_numpy(as_numbers("", values)).astype(np.float64)
    except ValueError:
        return np.empty(0)
