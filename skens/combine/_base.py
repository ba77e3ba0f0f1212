"""What all combiners share. A subclass says how to prepare its kernels and combine some rows."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from ot.backend import get_backend
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from skens._checks import fresh_fit, preview
from skens._features import check_features, check_input_features
from skens.combine._alignment import (
    Link,
    find_targets,
    link_members,
    listed_sizes,
    per_member,
    with_plain_labels,
)
from skens.combine._layout import Member, find_members, resembles_predictions
from skens.combine._table import Chunk, Reader, Table, as_table, check_range
from skens.transport import Kernel
from skens.transport._arrays import Array, as_float, to_numpy
from skens.transport._barycenter import normalize_weights

Self = TypeVar("Self", bound="BaseCombiner")

_SAMPLE_ROWS = 1000  # enough to tell the layout; every row is then checked against it


class BaseCombiner(ClassifierMixin, TransformerMixin, BaseEstimator, ABC):
    """A transformer and classifier that turns a table of members' probabilities into one."""

    def __init__(
        self,
        *,
        weights: Any = None,
        cost: Any = None,
        kernel: Any = None,
        classes: Any = None,
        member_sizes: Any = None,
    ) -> None:
        self.weights = weights
        self.cost = cost
        self.kernel = kernel
        self.classes = classes
        self.member_sizes = member_sizes

    @abstractmethod
    def _make_kernels(self, links: list[Link], *, are_costs: bool) -> list[Kernel | None]:
        """Each member's kernel. Members with the same link should share one."""

    @abstractmethod
    def _combine(self, members: list[Array], weights: Array) -> Array:
        """Probabilities of shape (rows, targets), from a `Chunk`'s members and weights."""

    @fresh_fit
    def fit(self: Self, X: Any, y: Any = None) -> Self:
        """Read the layout of `X`, and match its members to the target labels.

        Parameters
        ----------
        X : array, DataFrame or tensor of shape (n_samples, n_columns) or (n_samples, n_members, N)
            The members' probabilities, side by side.
        y : array-like of shape (n_samples,), optional
            Labels. They name the targets where `classes` and `cost` don't.

        Returns
        -------
        self
        """
        self._check_params()
        table = as_table(X, self)
        check_features(self, table.values.shape[1], _flat_names(table), reset=True)
        y = None if y is None else self._checked_y(y, table)
        picked = np.unique(np.linspace(0, len(table.values) - 1, _SAMPLE_ROWS).astype(int))
        sample = to_numpy(as_float(table.values[picked])).astype(np.float64)
        try:
            members = self._read_members(table, sample)
        except ValueError:
            settings = (self.weights, self.cost, self.kernel, self.classes, self.member_sizes)
            if y is None or table.depth or any(setting is not None for setting in settings):
                raise
            if resembles_predictions(sample, y[picked]):
                raise
            return self._fit_scores(table.values, y)
        self._fit_members(members, table.names, None if y is None else np.unique(y), self.classes)
        return self

    def _check_params(self) -> None:
        if self.cost is not None and self.kernel is not None:
            raise ValueError(
                "Both cost and kernel are given. Give one; a kernel replaces the cost."
            )

    def _relation(self) -> tuple[str, Any]:
        """The name and value of the parameter that relates labels to targets."""
        return ("cost", self.cost) if self.kernel is None else ("kernel", self.kernel)

    def _checked_y(self, y: Any, table: Table) -> np.ndarray:
        y = to_numpy(y) if isinstance(y, torch.Tensor) else y
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        if len(y) != len(table.values):
            axes = " A 3-D X has the axes (samples, members, labels)." if table.depth else ""
            raise ValueError(
                f"X has {len(table.values)} rows, but y has {len(y)}. Give a label per row.{axes}"
            )
        return y

    def _read_members(self, table: Table, sample: np.ndarray) -> list[Member]:
        """The table's members, once every row has been checked against them."""
        try:
            members = find_members(
                sample,
                table.names,
                member_sizes=self.member_sizes,
                depth=table.depth,
                cost_sizes=listed_sizes(*self._relation()),
            )
        except ValueError:
            check_range(table.values, type(self).__name__)  # logits explain an odd layout best
            raise
        self._set_layout(members)
        for _ in self._reader().chunks(table.values):
            pass
        return members

    def _set_layout(self, members: Sequence[Member], *, probabilities: bool = True) -> None:
        self.member_sizes_ = [len(member.columns) for member in members]
        self.member_names_ = [member.name for member in members]
        self.weights_ = _checked_weights(self.weights, members)
        self._columns = [member.columns for member in members]
        self._probabilities = probabilities

    def _reader(self) -> Reader:
        whom = type(self).__name__
        return Reader(self._columns, self.member_names_, self.weights_, self._probabilities, whom)

    def _fit_members(self, members: list[Member], names: Any, seen: Any, classes: Any) -> None:
        name, given = self._relation()
        matrices = per_member(name, given, members)
        known = [*(() if seen is None else seen), *(classes if np.iterable(classes) else ())]
        members = with_plain_labels(members, names, matrices, known)
        targets = find_targets(name, matrices, members, classes, seen)
        self._set_targets(targets)
        links = link_members(name, matrices, members, targets)
        self.kernels_ = self._make_kernels(links, are_costs=self.kernel is None)

    def _set_targets(self, targets: np.ndarray) -> None:
        order = np.argsort(targets)
        self.classes_ = targets[order]
        self._order = None if (order == np.arange(len(order))).all() else order

    def _fit_scores(self: Self, values: Array, y: np.ndarray) -> Self:
        """Treat X as one member's scores, and relate each column to the labels it is high for."""
        targets, codes = np.unique(y, return_inverse=True)
        self._set_layout([Member(None, None, np.arange(values.shape[1]))], probabilities=False)
        self._set_targets(targets)
        mass = np.full((len(targets), values.shape[1]), 1e-9)
        for chunk in self._reader().chunks(values):
            np.add.at(mass, codes[chunk.rows], to_numpy(chunk.members[0]))
        mass /= np.bincount(codes)[:, None]
        self.kernels_ = self._make_kernels([Link((mass / mass.sum(0)).T, None)], are_costs=False)
        warnings.warn(
            "X is not a table of members' probabilities, so it is read as one member's scores, "
            "whose cost is learned from y. To combine members, give each a block that sums to 1.",
            stacklevel=4,
        )
        return self

    @fresh_fit
    def _fit_known(self: Self, labels: dict[str, np.ndarray], classes: np.ndarray) -> Self:
        """Fit without a table, for an ensemble, which knows each member's name and labels."""
        self._check_params()
        ends = np.cumsum([len(own) for own in labels.values()])
        members = [
            Member(name, list(own), np.arange(end - len(own), end))
            for (name, own), end in zip(labels.items(), ends, strict=True)
        ]
        names = [(member.name, label) for member in members for label in member.labels or ()]
        # Only to have a member_sizes that disagrees refused.
        no_rows = np.empty((0, len(names)))
        find_members(no_rows, names, member_sizes=self.member_sizes, depth=None, cost_sizes=None)
        self._set_layout(members)
        self._fit_members(members, None, classes, classes if self.classes is None else self.classes)
        if len(self.classes_) != len(classes):
            raise ValueError(
                f"The combiner has classes={preview(self.classes_)}, but the ensemble has "
                f"{preview(classes)}. Leave the combiner's classes out."
            )
        self.n_features_in_ = len(names)
        return self

    def predict_proba(self, X: Any) -> Array:
        """The combined probabilities.

        Parameters
        ----------
        X : array, DataFrame or tensor
            The members' probabilities, laid out as in `fit`.

        Returns
        -------
        array or tensor of shape (n_samples, n_classes)
            In the order of `classes_`. A tensor gives a tensor on its device, with gradients.
        """
        check_is_fitted(self)
        table = as_table(X, self)
        if table.depth and set(self.member_sizes_) != {table.depth}:
            raise ValueError(
                f"X has members of {table.depth} labels, but fit saw {self.member_sizes_}. "
                "Give the axes as (samples, members, labels)."
            )
        check_features(self, table.values.shape[1], _flat_names(table), reset=False)
        like = as_float(table.values[:0])
        result = get_backend(like).zeros((len(table.values), len(self.classes_)), type_as=like)
        self._fill(result, self._reader().chunks(table.values, len(self.classes_)))
        return result

    def _fill(self, result: Array, chunks: Any) -> None:
        for chunk in chunks:
            self._store(result, chunk, self._combine(chunk.members, chunk.weights))

    def _store(self, result: Array, chunk: Chunk, combined: Array) -> None:
        result[chunk.rows] = combined if self._order is None else combined[:, self._order]

    def transform(self, X: Any) -> Array:
        """The combined probabilities, as `predict_proba` gives them."""
        return self.predict_proba(X)

    def predict(self, X: Any) -> Array:
        """The most probable label of each row; of several that tie, the first in `classes_`.

        A tensor gives a tensor on its device, unless the labels are text.
        """
        proba = self.predict_proba(X)
        if isinstance(proba, torch.Tensor) and self.classes_.dtype.kind in "biuf":
            return torch.tensor(self.classes_, device=proba.device)[proba.argmax(1)]
        return self.classes_[to_numpy(proba).argmax(axis=1)]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns: the labels in `classes_`, as text."""
        check_is_fitted(self)
        check_input_features(self, input_features)
        return np.array([str(label) for label in self.classes_], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.target_tags.required = False
        tags.classifier_tags.poor_score = True  # on raw features, which it is not made for
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _flat_names(table: Table) -> list[Any] | None:
    if table.names is None:
        return None
    return ["__".join(map(str, n)) if isinstance(n, tuple) else n for n in table.names]


def _checked_weights(weights: Any, members: Sequence[Member]) -> np.ndarray:
    n_members = len(members)
    if weights is None:
        return np.full(n_members, 1 / n_members)
    if hasattr(weights, "items") and list(dict(weights)) != list(range(n_members)):
        weights = per_member("weights", dict(weights), members)  # a dict or Series, by name
    elif isinstance(weights, dict):
        weights = list(weights.values())
    try:
        values = to_numpy(weights).astype(np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape != (n_members,) or np.isnan(values).any():
        raise ValueError(
            f"weights={weights!r} is not valid for {n_members} members. Give a list with one "
            "number per member."
        )
    return normalize_weights(values[None])[0]
