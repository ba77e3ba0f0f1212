"""Match members, costs and target labels to one another, by name wherever there are names."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from skens._utils._checks import preview
from skens._utils._warnings import warn
from skens.combine import _labels
from skens.combine._layout import Member, title, with_distinct_labels
from skens.combine._links import Link, MissingCostError, Relation
from skens.combine._params import axes_of, shape_of
from skens.costs import Cost, Similarity
from skens.costs._matrices import Labelled, part
from skens.costs._names import as_labels
from skens.transport import Kernel
from skens.transport._inputs import as_matrix

_CLASSES = {"cost": Cost, "kernel": Similarity}  # of a plain matrix, by its parameter
_FOR_OTHERS = " If it is for other members, give {} as a dict by member name, or a list."


def with_plain_labels(
    members: list[Member], names: Sequence[Hashable] | None, known: Sequence[Hashable]
) -> list[Member]:
    """Take column names such as "cat" for labels, if the costs or the targets have such labels."""
    if names is None or list(names) == list(range(len(names))):
        return members
    # A name that is a label but for its case is taken too, and so refused where it is matched.
    vocabulary = set(map(_labels.loose, known))
    for index, columns in filter(None, (axes_of(member.matrix) for member in members)):
        vocabulary.update(map(_labels.loose, [*index, *columns]))
    if members[0].labels is not None:  # as in ("tree", "prediction_cat")
        return [_without_affix(member, vocabulary) for member in members]
    texts = _labels.keys(names)
    blocks = [[texts[column] for column in member.columns] for member in members]
    repeated = len(blocks) > 1 and all(set(block) == set(blocks[0]) for block in blocks)
    labels: Sequence[Sequence[Hashable]] | None = _labels_in(blocks, vocabulary)
    if labels is None:
        if not (repeated or vocabulary.intersection(map(_labels.loose, texts))):
            return members
        labels = [[names[column] for column in member.columns] for member in members]
    pairs = zip(members, labels, strict=True)
    return with_distinct_labels([member._replace(labels=list(found)) for member, found in pairs])


def _without_affix(member: Member, vocabulary: set[str]) -> Member:
    """A member with known labels, if its own are those with the same words before or after each."""
    texts = _labels.keys(member.labels or ())
    if len(texts) < 2 or vocabulary.intersection(map(_labels.loose, texts)):
        return member
    endings = [_label_at_end(text, vocabulary) for text in texts]
    one_prefix = len({t.removesuffix(e) for t, e in zip(texts, endings, strict=True)}) == 1
    stems = endings if one_prefix else _strip_common_affixes(texts)
    return (
        member._replace(labels=[*stems])
        if vocabulary.issuperset(map(_labels.loose, stems))
        else member
    )


def _labels_in(blocks: list[list[str]], vocabulary: set[str]) -> list[list[str]] | None:
    """Each member's column names without their affix ("cat_x", "a_cat"), if that leaves labels.

    It does if all are known, or if the members have the same ones in different orders.
    """

    def known(texts: list[str]) -> bool:
        return vocabulary.issuperset(map(_labels.loose, texts))

    def without_affix(block: list[str]) -> list[str]:
        endings = [_label_at_end(text, vocabulary) for text in block]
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
        shared = os.path.commonprefix([text[::step] for text in texts])  # noqa: RUF071 (not paths)
        cut = len(re.sub(r"[^\W_]*$", "", shared))
        if all(len(text) > cut for text in texts):
            texts = [text[::step][cut:][::step] for text in texts]
    return texts


def _label_at_end(text: str, vocabulary: set[str]) -> str:
    """The longest known label that follows a separator and ends `text`, or else ""."""
    for index, sign in enumerate(text):
        ending = text[index + 1 :]
        if not sign.isalnum() and ending == ending.lstrip() and _labels.loose(ending) in vocabulary:
            return ending
    return ""


class Matcher(NamedTuple):
    """Brings each member's cost or kernel into the order of its columns and of the targets."""

    name: str  # "cost" or "kernel"
    targets: list[Hashable]
    ordered: bool  # whether the user gave the targets' order, so that unnamed columns follow it
    learned: bool  # whether a member may lack a cost, since it will be learned
    partial: bool = False  # whether a labelled cost may lack some targets

    def link(self, members: Sequence[Member]) -> list[Link]:
        """Each member's link. Members with one matrix and the same labels share the same object."""
        made: dict[Hashable, Link] = {}
        links = []
        for index, member in enumerate(members):
            identity = (id(member.matrix), len(member.columns), tuple(member.labels or ()))
            if identity not in made:
                who = title(index, member.name)
                if member.matrix is None:
                    made[identity] = Link.direct(self._positions(who, member), len(self.targets))
                elif axes := axes_of(member.matrix):
                    made[identity] = Link(self._by_label(who, member, *axes))
                else:
                    made[identity] = Link(self._by_position(who, member))
            links.append(made[identity])
        return links

    def _positions(self, who: str, member: Member) -> np.ndarray:
        targets, count = self.targets, len(member.columns)
        fix = (
            "Give it a cost, with a row for each of its labels and a column for each target, or "
            "learn one with learn_cost=True"
        )
        if member.labels is None:
            if count != len(targets) and not self.learned:
                raise MissingCostError(
                    f"By the layout of X, {who} predicts {count} labels, but there are "
                    f"{len(targets)} targets, {preview(targets)}. {fix}; or, if y lacks some "
                    "labels, list them all in classes=."
                )
            return np.arange(count) if count == len(targets) else np.full(count, -1)
        if (unknown := _labels.missing(member.labels, targets)) and not self.learned:
            raise MissingCostError(
                f"The labels {preview(unknown)} of {who} are not among the targets "
                f"{preview(targets)}. {fix}. For example: WassersteinCombiner(cost="
                f"{{{member.name or 'name'!r}: cost}}).{_labels.near_misses(unknown, targets)}"
            )
        return _labels.positions(member.labels, targets)

    def _by_position(self, who: str, member: Member) -> Relation:
        name, targets, matrix = self.name, self.targets, member.matrix
        if (n_columns := self._checked_shape(who, member)[1]) != len(targets):
            raise ValueError(
                f"The {name} of {who} has {n_columns} columns, but there are {len(targets)} "
                f"targets, {preview(targets)}. Give it a column for each target; if y lacks some "
                "labels, list them all in classes=."
            )
        given, wanted = _labels.keys(member.labels or []), _labels.keys(targets)
        if given != wanted and sorted(given) == sorted(wanted):
            raise ValueError(
                f"The columns of {who} are in the order {preview(given)} and the targets in the "
                f"order {preview(wanted)}, so the rows of {name} could follow either. Give {name} "
                "as a DataFrame with labels."
            )
        if isinstance(matrix, Cost | Similarity) or (
            name == "kernel" and isinstance(matrix, Kernel)
        ):
            return matrix
        if name == "cost" and sparse.issparse(matrix):
            as_matrix(name, matrix)  # which refuses it: its zeros could mean two things
        return _CLASSES[name](matrix)

    def _by_label(
        self, who: str, member: Member, index: list[Hashable], columns: list[Hashable]
    ) -> Relation:
        name, targets, matrix = self.name, self.targets, member.matrix
        labels = member.labels or self._order_of_unnamed(who, member, index)
        if self.partial and (unknown := _labels.missing(targets, columns)):
            matrix, columns = _padded(name, matrix, len(unknown)), [*columns, *unknown]
        for wanted, found, axis in ((labels, index, "row"), (targets, columns, "column")):
            if absent := _labels.missing(wanted, found):
                hint = _FOR_OTHERS.format(name) if axis == "row" and absent == wanted else ""
                raise ValueError(
                    f"The {name} of {who} has no {axis} for {preview(absent)}; its {axis}s are "
                    f"{preview(found)}. Give it a row for each of the member's labels and a column "
                    f"for each target.{_labels.near_misses(absent, found)}{hint}"
                )
        rows, chosen = _labels.positions(labels, index), _labels.positions(targets, columns)
        if isinstance(matrix, Cost | Similarity):
            return matrix._take(rows, chosen)
        odd = _labels.missing(labels, targets)
        alike = sorted(map(_labels.loose, labels)) == sorted(map(_labels.loose, targets))
        if alike and 0 < len(odd) < len(labels):
            warn(
                f"The targets are not quite the labels of {who}."
                f"{_labels.near_misses(odd, targets)} Rename the columns of {name}."
            )
        axes = [index[row] for row in rows], [columns[column] for column in chosen]
        return _CLASSES[name](part(np.asarray(matrix), rows, chosen), *axes)

    def _order_of_unnamed(self, who: str, member: Member, index: list[Hashable]) -> list[Hashable]:
        """The labels of a member's unnamed columns, where they can be known."""
        name, is_built = self.name, isinstance(member.matrix, Labelled)
        if is_built and len(index) > len(member.columns):
            raise ValueError(
                f"{name} has rows for {len(index)} labels, and X has no names to tell which "
                f"{len(member.columns)} of them {who} predicts. Pass {name}.for_labels(its "
                "labels), or name the columns of X 'member__label'."
            )
        self._checked_shape(who, member)
        if isinstance(member.matrix, Labelled) and member.matrix._in_column_order:
            return index
        given, wanted = _labels.keys(index), _labels.keys(self.targets)
        in_order, are_targets = _labels.is_sorted(index), sorted(given) == sorted(wanted)
        if self.ordered and are_targets and (is_built or in_order or given == wanted):
            return self.targets
        if not in_order:
            fix = f"pass {name}.for_labels(its labels, in the order of its columns)"
            if not is_built:
                fix = f"if they are sorted, as scikit-learn's are, pass {name}.sort_index()"
            raise ValueError(
                f"The index of {name}, {preview(index)}, is not sorted, and X has no names to tell "
                f"the order of {who}'s columns. Name them 'member__label', or {fix}."
            )
        return index

    def _checked_shape(self, who: str, member: Member) -> tuple[int, int]:
        name = self.name
        if (shape := shape_of(name, member.matrix))[0] != len(member.columns):
            raise ValueError(
                f"{name} has {shape[0]} rows, but {who} predicts {len(member.columns)} labels. "
                f"Give each member a {name} with one row per label it predicts, for example "
                f"{name}=[{name}_a, {name}_b, {name}_c]."
            )
        return shape


def _padded(name: str, matrix: Any, count: int) -> Relation:
    """A cost or kernel with `count` more columns, to which no label leads."""
    cls = type(matrix) if isinstance(matrix, Cost | Similarity) else _CLASSES[name]
    values = np.asarray(matrix.to_numpy(), np.float64)
    fill = 2 * values[np.isfinite(values)].max() + 1 if cls is Cost else 0.0
    return cls(np.pad(values, ((0, 0), (0, count)), constant_values=fill))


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


def columns_among(combiner: BaseEstimator, labels: Mapping[str, Sequence[Hashable]]) -> np.ndarray:
    """The columns that make the table `fit` saw, from a table of members with these labels."""
    names = list(labels)
    if len(names) != len(combiner.member_names_):
        raise ValueError(
            f"The combiner was fitted on {len(combiner.member_names_)} members, but there are "
            f"{len(names)}. Give it the same members."
        )
    starts = dict(zip(names, np.cumsum([0, *map(len, labels.values())]), strict=False))
    order = combiner.member_names_ if set(combiner.member_names_) == set(names) else names
    columns = np.empty(combiner.n_features_in_, dtype=np.intp)
    for index, name in enumerate(order):
        offsets = _labels.fitted_order(index, combiner.member_labels_[index], labels[name])
        columns[combiner._columns[index]] = starts[name] + offsets
    return columns
