"""Turn tables of binary probabilities, logits or labels into the members' probabilities."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator

from skens._export._parts import Formula, check_width, refusal
from skens._utils._checks import preview
from skens._utils._memory import check_fits
from skens._utils._typing import Array
from skens.combine import _labels, _layout, _params
from skens.combine._table import Table, as_table
from skens.combine._targets import Targets
from skens.costs._names import as_labels, in_sorted_order, is_frame, not_numeric
from skens.transport._arrays import as_float, as_type, backend_of, softmax, to_numpy

INPUT_TYPES = ["auto", "proba", "binary", "logits", "binary_logits", "labels"]


class Decoding(NamedTuple):
    """How a table that doesn't hold probabilities is read. It is stored as a dict."""

    kind: str  # one of `INPUT_TYPES`, or "sigmoid" for the logits of independent labels
    labels: np.ndarray | None = None  # that each column stands for, with "binary" and "labels"
    columns: list[np.ndarray] | None = None  # of each member, with "logits"

    def read(self, X: Any, estimator: BaseEstimator) -> Table:
        """X as a table of numbers, in which labels are their positions."""
        if self.kind != "labels":
            return as_table(X, estimator)
        names, known = list(getattr(X, "columns", ())) or None, self.labels
        assert known is not None
        codes, found = pd.factorize((cells := _cells(X)).ravel())
        if unknown := _labels.missing(found, known):
            raise ValueError(
                f"X holds the labels {preview(unknown)}, which are not among the classes "
                f"{preview(known)}. List all in classes=, and drop any id column."
                + _labels.near_misses(unknown, known)
            )
        places = np.append(_labels.positions(found, known), np.nan)[codes].reshape(cells.shape)
        is_tensor = isinstance(X, torch.Tensor)
        return Table(as_type(places, as_float(X[:0])) if is_tensor else places, names, None)

    def decode(self, table: Table) -> Table:
        """The table of probabilities, with columns named (member, label) if there are names."""
        values = as_float(table.values)
        if self.kind == "binary" and ((values < 0) | (values > 1)).any():
            row, column = np.argwhere(to_numpy((values < 0) | (values > 1)))[0]
            raise ValueError(
                f"Column {table.names[column] if table.names else column!r} of X holds "
                f"{float(values[row, column]):.4g} in row {row}, which is no probability. Drop an "
                "id column, divide percentages by 100, or set input_type='binary_logits'."
            )
        if self.labels is None:
            return table._replace(values=_decoded(values, self.kind, 0, self.columns))
        count = len(self.labels)
        check_fits(8 * count * int(np.prod(values.shape)), None, "The votes", "Give fewer rows.")
        members = _member_names(table.names)
        names = members and [(name, label) for name in members for label in self.labels.tolist()]
        return Table(_decoded(values, self.kind, count, None), names or None, count)

    def to_module(self, combiner: BaseEstimator) -> torch.nn.Module:
        """`decode` for a tensor."""
        if self.kind == "labels" and np.asarray(self.labels).dtype.kind not in "biuf":
            raise refusal(combiner, "it reads labels that are text", "Number the labels")
        columns = self.columns and [each.tolist() for each in self.columns]
        settings = combiner.n_features_in_, self.kind, columns
        return Formula(
            _decode_tensor, *settings, labels=self.labels if self.kind == "labels" else None
        )


def _decode_tensor(
    table: torch.Tensor, width: int, kind: str, columns: list | None, labels: torch.Tensor | None
) -> torch.Tensor:
    check_width(table := table.flatten(1), width)
    if labels is None:
        return _decoded(table, kind, 2, columns)
    votes = (table[..., None] == labels).to(table.dtype)
    return torch.where(table[..., None].isnan(), torch.nan, votes).flatten(1)


def _decoded(values: Array, kind: str, count: int, columns: Sequence | None) -> Array:
    nx = backend_of(values)
    if kind == "labels":
        votes = as_type(values[..., None] == as_type(np.arange(count), values), values)
        return (votes + 0 * values[..., None]).reshape(len(values), -1)  # NaN abstains
    if kind == "logits":
        assert columns is not None
        with np.errstate(invalid="ignore"):
            proba = nx.concatenate([softmax(values[:, each]) for each in columns], axis=1)
        return proba[:, np.argsort(np.concatenate(columns)).tolist()]
    if kind == "binary":
        return nx.stack([1 - values, values], axis=2).reshape(values.shape[0], -1)
    values = values.clip(-80.0, 80.0)
    if kind == "sigmoid":
        return 1 / (1 + nx.exp(-values))
    return (1 / (1 + nx.exp(nx.stack([values, -values], axis=2)))).reshape(values.shape[0], -1)


def _cells(X: Any) -> np.ndarray:
    cells = to_numpy(X) if isinstance(X, torch.Tensor) else np.asarray(X, dtype=object)
    if cells.ndim != 2 or not cells.size:
        raise ValueError(f"X has shape {cells.shape}. Give a column of labels for each member.")
    return cells


def _member_names(names: list[Hashable] | None) -> list[Hashable] | None:
    """The names of members that have one column each, if they are distinct."""
    if not is_named(names):
        return None
    found = [name[0] if isinstance(name, tuple) else name for name in names or ()]
    return next((each for each in (found, names or []) if len(set(each)) == len(each)), None)


def is_named(names: Sequence[Hashable] | None) -> bool:
    """Whether a table's columns have other names than their positions."""
    return names is not None and list(names) != list(range(len(names)))


def find_decoding(combiner: BaseEstimator, X: Any, y_true: Targets | None) -> Decoding | None:
    """The decoding that `input_type` or named columns call for. None for probabilities."""
    kind, classes = combiner.input_type, combiner.classes
    multilabel = combiner.multilabel or (y_true is not None and y_true.is_indicator)
    known = [] if y_true is None or multilabel else y_true.labels()
    known = known if classes is None else list(classes)
    if kind == "auto" and not multilabel:
        kind = _guess(combiner, X, known)
    if kind in ("auto", "proba"):
        return None
    if kind == "logits":
        return Decoding("sigmoid") if multilabel else _of_logits(combiner, X, len(known))
    if multilabel:
        raise ValueError(
            f"input_type={kind!r} gives each row one label, but the task is multi-label. Leave "
            "input_type out, or set it to 'logits'."
        )
    if kind == "labels":
        voted = [] if classes is not None else pd.unique(pd.Series(_cells(X).ravel()).dropna())
        extra = _labels.from_text(_labels.missing(list(voted), known))
        _labels.check_not_alike([*known, *extra], "X and y")
        return Decoding(kind, as_labels("X", in_sorted_order([*known, *extra])))
    if len(known) > 2 or (len(known) == 1 and _labels.missing(known, [0, 1])):
        raise ValueError(
            f"input_type={kind!r} needs two classes, but there are {preview(known)}. List the "
            "negative and the positive one in classes=, or leave input_type out."
        )
    table = as_table(X, combiner)
    table.check_no_id_column()
    if classes is None and len(known) == 2:
        _check_named_class(table.names or [], *known)
    if y_true is not None and len(y_true.values) == len(table.values):
        _check_no_target_column(table, y_true.values == known[-1])
    return Decoding(kind, as_labels("classes", known if len(known) == 2 else [0, 1]))


def _guess(combiner: BaseEstimator, X: Any, known: list[Hashable]) -> str:
    """The input type that named columns show, if each must be a member by itself."""
    if isinstance(combiner.member_sizes, int) and combiner.member_sizes == 1:
        return "binary"
    stated = combiner.member_sizes is not None or combiner._relation()[1] is not None
    if stated or not (known and is_frame(X) and is_named(list(X.columns)) and len(X)):
        return "proba"
    head = X.iloc[np.unique(np.linspace(0, len(X) - 1, 1000).astype(int))]
    voted = set(map(_labels.loose, pd.Series(head.to_numpy(object).ravel()).dropna().unique()))
    are_labels = bool(voted) and voted <= set(map(_labels.loose, known))
    if not_numeric(head):
        return "labels" if are_labels else "proba"
    sample, names = as_table(head, combiner).values.astype(np.float64), list(X.columns)
    members = _layout.stated_members(sample, names, None, None)
    if (members and any(len(m.columns) > 1 for m in members)) or _layout.adds_up(sample, 0.5):
        return "proba"
    if are_labels and (len(known) > 2 or np.nanmax(sample) > 1 or np.nanmin(sample) < 0):
        return "labels"
    names_labels = not _labels.missing(known, names)  # as `pd.concat` of a list gives them
    return "binary" if len(known) == 2 and not names_labels else "proba"


def _of_logits(combiner: BaseEstimator, X: Any, n_classes: int) -> Decoding:
    table = as_table(X, combiner)
    width, sample = table.values.shape[1], table.sample()[1]
    members = _layout.stated_members(sample, table.names, table.depth, combiner.member_sizes)
    if members is None:
        size = _params.shared_size(*combiner._relation()) or n_classes
        sizes = _params.listed_sizes(*combiner._relation()) or [size] * (size and width // size)
        if sum(sizes) != width:
            raise ValueError(
                f"Logits don't show where one member ends among the {width} columns of X. Set "
                "member_sizes, or name the columns 'member__label'."
            )
        members = _layout.consecutive(sizes)
    if any(len(member.columns) == 1 for member in members):
        raise ValueError("A member has one column of logits. Set input_type='binary_logits'.")
    return Decoding("logits", columns=[member.columns for member in members])


def _check_named_class(names: list[Hashable], first: Hashable, second: Hashable) -> None:
    """Refuse columns that are named after the first class, since they are read as the second."""

    def words(text: Hashable) -> set[str]:
        return set(re.findall(r"[^\W_]+", str(text).casefold()))

    def names_first(name: Hashable) -> bool:
        own = name[-1] if isinstance(name, tuple) else name
        if not isinstance(first, str):  # a number in a flat name more likely counts the members
            return isinstance(name, tuple) and isinstance(own, str) and str(first) in words(own)
        named = [label for label in (first, second) if words(label) <= words(own)]
        return bool(named) and max(named[::-1], key=lambda label: len(words(label))) == first

    if odd := list(filter(names_first, names)):
        order = np.array([second, first]).tolist()
        raise ValueError(
            f"The columns {preview(odd)} of X are named after {order[1]!r}, but a single column is "
            f"read as the probability of the second class. Set classes={order} if all columns are "
            f"for {order[1]!r}, or classes={order[::-1]} if they are for {order[0]!r}."
        )


def _check_no_target_column(table: Table, positive: np.ndarray) -> None:
    rows, sample = table.sample()
    is_target = (sample == positive[rows, None]).all(axis=0)
    if is_target.any() and (sample % 1 > 0).any():
        raise _layout.non_prediction_error(is_target, table.names)
