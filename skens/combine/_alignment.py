"""Match members, costs and target labels to one another, by name wherever there are names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from skens._checks import preview, suggestion
from skens.combine import _labels
from skens.combine._layout import Member, title
from skens.transport._barycenter import is_list_of_matrices


class MissingCostError(ValueError):
    """A member predicts labels that are not targets, and nothing says how they relate."""


class Link(NamedTuple):
    """How one member's labels relate to the targets. Exactly one field is set."""

    matrix: Any  # the cost or kernel, in the order of the member's columns and of the targets
    positions: np.ndarray | None  # for each of the member's labels, the target that it is


def _is_labelled(matrix: Any) -> bool:
    return hasattr(matrix, "index") and hasattr(matrix, "columns")


def _shape(name: str, matrix: Any) -> tuple[int, int]:
    try:
        shape = tuple(matrix.shape if hasattr(matrix, "shape") else np.shape(matrix))
    except ValueError:  # rows of unequal length
        shape = ()
    if len(shape) != 2:
        raise ValueError(
            f"{name} holds {matrix!r:.60}, which is not a matrix. Give a matrix with a row for "
            "each of a member's labels and a column for each target, or a list or dict of them."
        )
    return shape[0], shape[1]


def listed_sizes(name: str, given: Any) -> list[int] | None:
    """The members' sizes according to a list with a matrix for each, or None."""
    if isinstance(given, Mapping) or not is_list_of_matrices(given):
        return None
    shapes = [None if matrix is None else _shape(name, matrix) for matrix in given]
    n_targets = next((shape[1] for shape in shapes if shape), None)
    if n_targets is None:
        return None
    return [shape[0] if shape else n_targets for shape in shapes]


def per_member(name: str, given: Any, members: Sequence[Member]) -> list[Any]:
    """The cost or kernel of each member, with None for the default."""
    if isinstance(given, Mapping):
        known = [member.name for member in members]
        if known[0] is None:
            raise ValueError(
                f"{name} is a dict by member name, but the columns of X name no members. Give "
                f"{name} as a list in the members' order, or name the columns 'member__label' (an "
                "ensemble does after set_output(transform='pandas'))."
            )
        if unknown := _labels.missing(list(given), known):
            raise ValueError(
                f"{name} has the keys {preview(unknown)}, but the members are "
                f"{preview(known, 20)}. Use their names.{suggestion(unknown[0], known)}"
            )
        by_name = dict(zip(_labels.keys(given), given.values(), strict=True))
        return [by_name.get(text) for text in _labels.keys(known)]
    if not is_list_of_matrices(given):
        return [given] * len(members)
    if len(given) != len(members):
        raise ValueError(
            f"{name} has {len(given)} matrices, but X holds {len(members)} members. Give one "
            "matrix for all members, or one each."
        )
    return list(given)


def with_plain_labels(
    members: list[Member], names: Sequence[Any] | None, matrices: list[Any], known: Sequence[Any]
) -> list[Member]:
    """Take column names such as "cat" for labels, if the costs or the targets have such labels."""
    if names is None or members[0].labels is not None or list(names) == list(range(len(names))):
        return members
    vocabulary = set(_labels.keys(known))
    for matrix in filter(_is_labelled, matrices):
        vocabulary.update(_labels.keys(matrix.index), _labels.keys(matrix.columns))
    texts = _labels.keys(names)
    blocks = [[texts[column] for column in member.columns] for member in members]
    repeated = len(blocks) > 1 and all(set(block) == set(blocks[0]) for block in blocks)
    if not (repeated or vocabulary.intersection(texts)):
        # Names such as "model1_cat" count only if every member's end in labels, each once.
        endings = [_label_at_end(text, vocabulary) for text in texts]
        if any(len({endings[c] for c in m.columns} - {None}) < len(m.columns) for m in members):
            return members
        names = endings
    members = [m._replace(labels=[names[column] for column in m.columns]) for m in members]
    for index, member in enumerate(members):
        _labels.check_distinct(member.labels or [], f"the columns of member {index}")
    return members


def _label_at_end(text: str, vocabulary: set[str]) -> str | None:
    endings = (text[index + 1 :] for index, sign in enumerate(text) if not sign.isalnum())
    return next((ending for ending in endings if ending in vocabulary), None)


def find_targets(
    name: str, matrices: list[Any], members: Sequence[Member], classes: Any, seen: Any
) -> np.ndarray:
    """The target labels, in the order of unlabelled columns. `seen` holds y's labels, or None."""
    labelled = next(filter(_is_labelled, matrices), None)
    if classes is not None:
        if np.ndim(classes) != 1 or not len(classes):
            raise ValueError(f"classes={classes!r} is not valid. Give a list of the target labels.")
        targets, source = np.asarray(classes), "classes"
    elif labelled is not None:
        targets, source = np.sort(np.array(list(labelled.columns))), f"the columns of {name}"
    else:
        targets, source = _implied_targets(name, matrices, members, seen), "the members' labels"
    _labels.check_distinct(list(targets), source)
    if seen is None:
        return targets
    if unknown := _labels.missing(seen, list(targets)):
        raise ValueError(
            f"y holds the labels {preview(unknown)}, which are not among {source}, "
            f"{preview(targets)}. Add them there, or drop those rows."
            f"{_labels.near_misses(unknown, list(targets))}"
        )
    return _typed_like(targets, seen, reorder=classes is None)


def _typed_like(targets: np.ndarray, seen: np.ndarray, *, reorder: bool) -> np.ndarray:
    """The targets in y's type, so that predictions can be compared with y."""
    if len(targets) == len(seen):
        typed = seen[_labels.positions(list(targets), list(seen))]
    elif seen.dtype.kind in "OU":
        typed = targets.astype(str).astype(seen.dtype if seen.dtype == object else str)
    elif targets.dtype.kind in "OU":
        typed = np.array(_labels.from_text(list(targets)))
    else:
        typed = targets
    return np.sort(typed) if reorder else typed


def _implied_targets(
    name: str, matrices: list[Any], members: Sequence[Member], seen: Any
) -> np.ndarray:
    # The members without a cost predict the targets themselves.
    direct = [m.labels for m, matrix in zip(members, matrices, strict=True) if matrix is None]
    named = [labels for labels in direct if labels is not None]
    if named and (seen is None or not any(_labels.missing(seen, labels) for labels in named)):
        union = {_labels.key(label): label for labels in named for label in labels}
        return np.sort(np.array(_labels.from_text(list(union.values()))))
    if seen is not None:
        return seen
    given = next((matrix for matrix in matrices if matrix is not None), None)
    n_targets = len(members[0].columns) if given is None else _shape(name, given)[1]
    shared = members[0].labels
    if shared and len(shared) == n_targets and all(member.labels == shared for member in members):
        return np.sort(np.array(_labels.from_text(shared)))
    return np.arange(n_targets)


def link_members(
    name: str, matrices: list[Any], members: Sequence[Member], targets: np.ndarray
) -> list[Link]:
    """Each member's link. Members with one matrix and the same labels share the same object."""
    made: dict[Any, Link] = {}
    links = []
    for index, (matrix, member) in enumerate(zip(matrices, members, strict=True)):
        identity = (id(matrix), len(member.columns), tuple(member.labels or ()))
        if identity not in made:
            who = title(index, member.name)
            if matrix is None:
                made[identity] = Link(None, _positions(who, member, list(targets)))
            else:
                align = _by_label if _is_labelled(matrix) else _by_position
                made[identity] = Link(align(name, matrix, who, member, list(targets)), None)
        links.append(made[identity])
    return links


def _positions(who: str, member: Member, targets: list[Any]) -> np.ndarray:
    fix = "Give it a cost, with a row for each of its labels and a column for each target"
    if member.labels is None:
        if len(member.columns) != len(targets):
            raise MissingCostError(
                f"By the layout of X, {who} predicts {len(member.columns)} labels, but there are "
                f"{len(targets)} targets, {preview(targets)}. {fix}; or, if y lacks some labels, "
                "list them all in classes=."
            )
        return np.arange(len(targets))
    if unknown := _labels.missing(member.labels, targets):
        raise MissingCostError(
            f"The labels {preview(unknown)} of {who} are not among the targets {preview(targets)}. "
            f"{fix}, as in WassersteinCombiner(cost={{{member.name or 'name'!r}: cost}})."
            f"{_labels.near_misses(unknown, targets)}"
        )
    return _labels.positions(member.labels, targets)


def _check_rows(name: str, n_rows: int, who: str, member: Member) -> None:
    if n_rows != len(member.columns):
        raise ValueError(
            f"{name} has {n_rows} rows, but {who} predicts {len(member.columns)} labels. Give each "
            f"member a {name} with one row per label it predicts, for example "
            f"{name}=[{name}_a, {name}_b, {name}_c]."
        )


def _by_position(name: str, matrix: Any, who: str, member: Member, targets: list[Any]) -> Any:
    n_rows, n_columns = _shape(name, matrix)
    _check_rows(name, n_rows, who, member)
    if n_columns != len(targets):
        raise ValueError(
            f"The {name} of {who} has {n_columns} columns, but there are {len(targets)} targets, "
            f"{preview(targets)}. Give it a column for each target; if y lacks some labels, list "
            "them all in classes=."
        )
    own, wanted = _labels.keys(member.labels or []), _labels.keys(targets)
    if own != wanted and sorted(own) == sorted(wanted):
        raise ValueError(
            f"The columns of {who} are in the order {preview(own)} and the targets in the order "
            f"{preview(wanted)}, so the rows of {name} could follow either. Give {name} as a "
            "DataFrame with labels."
        )
    return matrix


def _by_label(name: str, frame: Any, who: str, member: Member, targets: list[Any]) -> Any:
    index, columns = list(frame.index), list(frame.columns)
    _labels.check_distinct(index, f"the index of {name}")
    _labels.check_distinct(columns, f"the columns of {name}")
    if member.labels is None:
        _check_rows(name, len(index), who, member)
        if not _labels.is_sorted(index):
            raise ValueError(
                f"The index of {name}, {preview(index)}, is not sorted, and X has no names to tell "
                f"the order of {who}'s columns. If they are sorted, as scikit-learn's are, pass "
                f"{name}.sort_index(); or else name the columns of X 'member__label'."
            )
    labels = index if member.labels is None else member.labels
    for wanted, found, part in ((labels, index, "row"), (targets, columns, "column")):
        if absent := _labels.missing(wanted, found):
            raise ValueError(
                f"The {name} of {who} has no {part} for {preview(absent)}; its {part}s are "
                f"{preview(found)}. Give it a row for each of the member's labels and a column for "
                f"each target.{_labels.near_misses(absent, found)}"
            )
    rows, wanted_columns = _labels.positions(labels, index), _labels.positions(targets, columns)
    return frame.to_numpy()[np.ix_(rows, wanted_columns)]


def selection(positions: np.ndarray, n_targets: int) -> Any:
    """The sparse matrix with a 1 from each of a member's labels to the same target."""
    n_labels = len(positions)
    entries = (np.ones(n_labels), (np.arange(n_labels), positions))
    return sparse.csr_array(entries, shape=(n_labels, n_targets))
