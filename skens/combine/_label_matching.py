"""Match members, costs and target labels to one another, by name wherever there are names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from skens._utils._checks import preview, suggestion
from skens._utils._warnings import warn
from skens.combine import _labels
from skens.combine._layout import Member, title
from skens.combine._links import Link, Matrix, MissingCostError, Relations
from skens.costs import Cost, Similarity
from skens.costs._matrices import Labelled, part
from skens.costs._names import as_labels, check_frame, is_frame
from skens.transport import Kernel
from skens.transport._inputs import as_matrix, distinct, is_list_of_matrices, one_per_member


class TargetLabels(NamedTuple):
    """The labels that the members are linked to."""

    labels: list[Hashable]
    ordered: bool  # whether the user gave this order, so that unnamed columns follow it
    learned: bool  # whether a member may lack a cost, since it will be learned


def axes_of(matrix: Matrix) -> Any:
    """The labels of a matrix's rows and of its columns, or None if it has none."""
    if isinstance(matrix, Labelled):
        return None if matrix.labels is None else (matrix.labels.tolist(), matrix.targets.tolist())
    return (list(matrix.index), list(matrix.columns)) if is_frame(matrix) else None


def shape_of(name: str, matrix: Matrix) -> tuple[int, int]:
    """The shape of a cost or kernel."""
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


def shared_size(name: str, given: Relations) -> int | None:
    """The members' size according to a single matrix for all, or None."""
    single = not (given is None or isinstance(given, Mapping) or is_list_of_matrices(given))
    return shape_of(name, given)[0] if single else None


def listed_sizes(name: str, given: Relations) -> list[int] | None:
    """The members' sizes according to a list with a matrix for each, or None."""
    if isinstance(given, Mapping) or not is_list_of_matrices(given):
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
        if unknown := _labels.missing(list(given), known):
            raise ValueError(
                f"{name} has the keys {preview(unknown)}, but the members are "
                f"{preview(known, 20)}. Use their names.{suggestion(unknown[0], known)}"
            )
        by_name = dict(zip(_labels.keys(given), given.values(), strict=True))
        return [by_name.get(text) for text in _labels.keys(known)]
    return one_per_member(name, given, len(members))


def check_frames(name: str, matrices: list[Matrix]) -> None:
    """Refuse a cost or kernel whose labels are missing, repeated or left in a column."""
    for matrix in distinct(matrices):
        if axes := axes_of(matrix):
            _labels.check_distinct(axes[0], f"the index of {name}")
            _labels.check_distinct(axes[1], f"the columns of {name}")
        if is_frame(matrix):
            check_frame(name, matrix)


def with_plain_labels(
    members: list[Member],
    names: Sequence[Hashable] | None,
    matrices: list[Matrix],
    known: Sequence[Hashable],
) -> list[Member]:
    """Take column names such as "cat" for labels, if the costs or the targets have such labels."""
    if names is None or members[0].labels is not None or list(names) == list(range(len(names))):
        return members
    # A name that is a label but for its case is taken too, and so refused where it is matched.
    vocabulary = set(map(_labels.loose, known))
    for index, columns in filter(None, map(axes_of, matrices)):
        vocabulary.update(map(_labels.loose, [*index, *columns]))
    texts = _labels.keys(names)
    blocks = [[texts[column] for column in member.columns] for member in members]
    repeated = len(blocks) > 1 and all(set(block) == set(blocks[0]) for block in blocks)
    if stems := _labels_in(blocks, vocabulary):
        pairs = zip(members, stems, strict=True)
        by_column = {c: stem for m, row in pairs for c, stem in zip(m.columns, row, strict=True)}
        names = [by_column[column] for column in range(len(names))]
    elif not (repeated or vocabulary.intersection(map(_labels.loose, texts))):
        return members
    members = [m._replace(labels=[names[column] for column in m.columns]) for m in members]
    for index, member in enumerate(members):
        _labels.check_distinct(member.labels or [], f"the columns of member {index}")
    return members


def _labels_in(blocks: list[list[str]], vocabulary: set[str]) -> list[list[str]] | None:
    """Each member's column names without their affix ("cat_x", "a_cat"), if that leaves labels.

    It does if all are known, or if the members have the same ones in different orders.
    """

    def known(texts: list[str]) -> bool:
        return vocabulary.issuperset(map(_labels.loose, texts))

    def without_affix(block: list[str]) -> list[str]:
        endings = [_label_at_end(text, vocabulary) or "" for text in block]
        return endings if len(set(endings) - {""}) == len(block) else _strip_common_affixes(block)

    stems = [block if known(block) else without_affix(block) for block in blocks]
    if all(map(known, stems)):
        return None if stems == blocks else stems
    alike = all(set(row) == set(stems[0]) for row in stems)
    affixed = any(set(block) != set(blocks[0]) for block in blocks)
    return stems if alike and affixed and any(row != stems[0] for row in stems) else None


def _strip_common_affixes(texts: list[str]) -> list[str]:
    """Names without the words that all of them start or end with."""
    for step in (1, -1):
        columns = zip(*(text[::step] for text in texts), strict=False)
        shared = "".join(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, columns))
        cut = len(re.sub(r"[^\W_]*$", "", shared))
        if all(len(text) > cut for text in texts):
            texts = [text[::step][cut:][::step] for text in texts]
    return texts


def _label_at_end(text: str, vocabulary: set[str]) -> str | None:
    endings = (text[index + 1 :] for index, sign in enumerate(text) if not sign.isalnum())
    return next(
        (
            ending
            for ending in endings
            if _labels.loose(ending) in vocabulary and ending == ending.lstrip()
        ),
        None,
    )


def link_members(
    name: str, matrices: list[Matrix], members: Sequence[Member], targets: TargetLabels
) -> list[Link]:
    """Each member's link. Members with one matrix and the same labels share the same object."""
    made: dict[Hashable, Link] = {}
    links = []
    for index, (matrix, member) in enumerate(zip(matrices, members, strict=True)):
        identity = (id(matrix), len(member.columns), tuple(member.labels or ()))
        if identity not in made:
            who = title(index, member.name)
            if matrix is None:
                made[identity] = Link.direct(_positions(who, member, targets), len(targets.labels))
            elif axes_of(matrix):
                made[identity] = Link(_by_label(name, matrix, who, member, targets))
            else:
                made[identity] = Link(_by_position(name, matrix, who, member, targets.labels))
        links.append(made[identity])
    return links


def labels_of(
    members: Sequence[Member], links: Sequence[Link], targets: np.ndarray
) -> list[np.ndarray]:
    """The labels of each member's columns, or else their positions."""
    found = []
    for member, link in zip(members, links, strict=True):
        labels = getattr(link.relation, "labels", None)
        if link.positions is not None:
            labels = targets[link.positions]
        elif labels is None and member.labels is not None:
            labels = as_labels("X", member.labels)
        found.append(np.arange(len(member.columns)) if labels is None else labels)
    return found


def _positions(who: str, member: Member, targets: TargetLabels) -> np.ndarray:
    labels, count = targets.labels, len(member.columns)
    fix = (
        "Give it a cost, with a row for each of its labels and a column for each target, or learn "
        "one with learn_cost=True"
    )
    if member.labels is None:
        if count != len(labels) and not targets.learned:
            raise MissingCostError(
                f"By the layout of X, {who} predicts {count} labels, but there are {len(labels)} "
                f"targets, {preview(labels)}. {fix}; or, if y lacks some labels, list them all in "
                "classes=."
            )
        return np.arange(count) if count == len(labels) else np.full(count, -1)
    if (unknown := _labels.missing(member.labels, labels)) and not targets.learned:
        raise MissingCostError(
            f"The labels {preview(unknown)} of {who} are not among the targets {preview(labels)}. "
            f"{fix}. For example: WassersteinCombiner(cost={{{member.name or 'name'!r}: cost}})."
            f"{_labels.near_misses(unknown, labels)}"
        )
    positions = _labels.positions(member.labels, [*labels, *unknown])
    return np.where(positions < len(labels), positions, -1)


def _as_relation(name: str, matrix: Matrix, *labels: list[Hashable]) -> Matrix:
    """A matrix as a cost or a kernel: by its class if it has one, else by the parameter."""
    if isinstance(matrix, Labelled) or (name == "kernel" and isinstance(matrix, Kernel)):
        return matrix
    if name == "kernel":
        return Similarity(matrix, *labels)
    if sparse.issparse(matrix):
        as_matrix(name, matrix)  # which refuses it: its zeros could mean two things
    return Cost(matrix, *labels)


def _check_rows(name: str, n_rows: int, who: str, member: Member) -> None:
    if n_rows != len(member.columns):
        raise ValueError(
            f"{name} has {n_rows} rows, but {who} predicts {len(member.columns)} labels. Give each "
            f"member a {name} with one row per label it predicts, for example "
            f"{name}=[{name}_a, {name}_b, {name}_c]."
        )


def _by_position(
    name: str, matrix: Matrix, who: str, member: Member, targets: list[Hashable]
) -> Matrix:
    n_rows, n_columns = shape_of(name, matrix)
    _check_rows(name, n_rows, who, member)
    if n_columns != len(targets):
        raise ValueError(
            f"The {name} of {who} has {n_columns} columns, but there are {len(targets)} targets, "
            f"{preview(targets)}. Give it a column for each target; if y lacks some labels, list "
            "them all in classes=."
        )
    given, wanted = _labels.keys(member.labels or []), _labels.keys(targets)
    if given != wanted and sorted(given) == sorted(wanted):
        raise ValueError(
            f"The columns of {who} are in the order {preview(given)} and the targets in the order "
            f"{preview(wanted)}, so the rows of {name} could follow either. Give {name} as a "
            "DataFrame with labels."
        )
    return _as_relation(name, matrix)


def _by_label(name: str, matrix: Matrix, who: str, member: Member, targets: TargetLabels) -> Matrix:
    index, columns = axes_of(matrix)
    labels = member.labels or _order_of_unnamed(name, matrix, who, member, targets)
    for wanted, found, axis in ((labels, index, "row"), (targets.labels, columns, "column")):
        if absent := _labels.missing(wanted, found):
            raise ValueError(
                f"The {name} of {who} has no {axis} for {preview(absent)}; its {axis}s are "
                f"{preview(found)}. Give it a row for each of the member's labels and a column for "
                f"each target.{_labels.near_misses(absent, found)}"
                + f" If it is for other members, give {name} as a dict by member name, or a list."
                * (axis == "row" and len(absent) == len(wanted))
            )
    odd = _labels.missing(labels, targets.labels)
    if 0 < len(odd) < len(labels) and not isinstance(matrix, Labelled):
        alike = sorted(map(_labels.loose, labels)) == sorted(map(_labels.loose, targets.labels))
        if alike:
            warn(
                f"The targets are not quite the labels of {who}."
                f"{_labels.near_misses(odd, targets.labels)} Rename the columns of {name}."
            )
    rows, chosen = _labels.positions(labels, index), _labels.positions(targets.labels, columns)
    if isinstance(matrix, Labelled):
        return matrix._take(rows, chosen)
    axes = [index[row] for row in rows], [columns[column] for column in chosen]
    return _as_relation(name, part(matrix.to_numpy(), rows, chosen), *axes)


def _order_of_unnamed(
    name: str, matrix: Matrix, who: str, member: Member, targets: TargetLabels
) -> list[Hashable]:
    """The labels of a member's unnamed columns, where they can be known."""
    index, _ = axes_of(matrix)
    is_built = isinstance(matrix, Labelled)
    if is_built and len(index) > len(member.columns):
        raise ValueError(
            f"{name} has rows for {len(index)} labels, and X has no names to tell which "
            f"{len(member.columns)} of them {who} predicts. Pass {name}.for_labels(its labels), or "
            "name the columns of X 'member__label'."
        )
    _check_rows(name, len(index), who, member)
    if is_built and matrix._in_column_order:
        return index
    given, wanted = _labels.keys(index), _labels.keys(targets.labels)
    in_order = _labels.is_sorted(index)
    if (
        targets.ordered
        and sorted(given) == sorted(wanted)
        and (is_built or in_order or given == wanted)
    ):
        return targets.labels
    if not in_order:
        fix = f"pass {name}.for_labels(its labels, in the order of its columns)"
        if not is_built:
            fix = f"if they are sorted, as scikit-learn's are, pass {name}.sort_index()"
        raise ValueError(
            f"The index of {name}, {preview(index)}, is not sorted, and X has no names to tell the "
            f"order of {who}'s columns. Name them 'member__label', or {fix}."
        )
    return index
