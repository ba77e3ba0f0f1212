"""Compare labels across types: a column name holds the text "7" where y holds the number 7."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from skens._utils import _spelling
from skens._utils._checks import preview
from skens._utils._typing import Labels
from skens.costs._names import is_missing

_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0")
_INTEGER = re.compile(r"0|-?[1-9]\d*")


def key(label: Hashable) -> str:
    """The text by which a label is matched."""
    text = unicodedata.normalize("NFC", str(label))
    whole = _WHOLE_FLOAT.fullmatch(text)
    return whole[1] if whole else text


def keys(labels: Iterable[Hashable]) -> list[str]:
    """The key of each label."""
    return [key(label) for label in labels]


def from_text(labels: Labels) -> Sequence[Hashable]:
    """Labels as integers if they all spell one, so that "10" sorts after "9"."""
    texts = keys(labels)
    return [int(text) for text in texts] if all(map(_INTEGER.fullmatch, texts)) else list(labels)


def are_positions(labels: Labels | None) -> bool:
    """Whether `labels` are 0, 1, 2, ..., as numbers or as text."""
    return labels is not None and keys(labels) == keys(range(len(labels)))


def is_sorted(labels: Sequence[Any]) -> bool:
    """Whether `labels` are in the order of a scikit-learn classifier's ``classes_``."""
    try:
        return list(labels) == sorted(labels)
    except TypeError:
        return False


def check_distinct(labels: Labels, where: str) -> None:
    """Refuse a label that is repeated or missing."""
    if any(map(is_missing, labels)):
        raise ValueError(f"There is a missing label in {where}. Give each a label, or drop it.")
    if len(set(map(str, labels))) > len(set(keys(labels))) and (found := _spelling.alike(labels)):
        raise ValueError(f"Among the labels in {where}, {found} Spell them alike.")
    twice = [label for label, count in Counter(keys(labels)).items() if count > 1]
    if twice:
        raise ValueError(f"The labels {preview(twice)} stand twice in {where}. Give each once.")


def missing(wanted: Labels, available: Labels) -> list[Hashable]:
    """The wanted labels that are not available."""
    known = set(keys(available))
    return [label for label in wanted if key(label) not in known]


def positions(wanted: Labels, available: Labels) -> np.ndarray:
    """Where each wanted label stands among the available ones, or -1."""
    where = {text: index for index, text in enumerate(keys(available))}
    return np.array([where.get(text, -1) for text in keys(wanted)], dtype=np.intp)


def fitted_order(member: int, fitted: Iterable[Hashable], given: Iterable[Hashable]) -> np.ndarray:
    """The position among a member's `given` labels of each label that `fit` saw."""
    fitted, given = list(fitted), list(given)
    numbers = list(range(len(given)))
    if len(fitted) == len(given) and not missing(fitted, given):
        return positions(fitted, given)
    if len(fitted) == len(given) and numbers in (fitted, given):  # one side has no names
        return np.array(numbers)
    raise ValueError(
        f"Member {member} has the labels {preview(given)}, but the combiner was fitted on "
        f"{preview(fitted)}. Give it the same members, in the same order."
    )


def loose(label: Hashable) -> str:
    """A label's key without its case, spaces and Unicode form."""
    return _spelling.loose(key(label))


def check_not_alike(labels: Labels, where: str) -> None:
    """Refuse two labels that are probably one."""
    if found := _spelling.alike(labels):
        raise ValueError(f"Among the labels in {where}, {found} Spell them alike.")


def near_misses(wanted: Labels, available: Labels) -> str:
    """A sentence on a label that differs from an available one only in case or spaces."""
    alike = {loose(label): label for label in available}
    for label in wanted:
        if (found := alike.get(loose(label))) is not None:
            return f" Note that {_spelling.difference(key(label), key(found))}"
    return ""
