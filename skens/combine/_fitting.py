"""How a combiner is fitted: read the layout, link the members to the targets, and learn."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator

from skens._utils._checks import (
    check_option,
    check_verbose,
    device_if_present,
    fresh_fit,
    preview,
)
from skens._utils._features import check_features
from skens._utils._warnings import warn
from skens.combine import _label_matching, _labels, _settings, _strays
from skens.combine._classes import check_classes, find_targets
from skens.combine._layout import Member, check_sizes, find_members, resembles_predictions
from skens.combine._learning import check_learning_fits, cross_fitted, learn_links
from skens.combine._links import Link, check_kernels_fit
from skens.combine._overfit import warn_of_training_rows
from skens.combine._pooling import Pooling
from skens.combine._table import Kind, Reader, Table, as_table, check_range
from skens.combine._targets import Targets, read_targets, warn_if_reordered, warn_of_one_class
from skens.combine._tuning import check_tuning_fits, tune
from skens.costs import AttributeTable, Similarity
from skens.transport._arrays import Array, as_float, to_numpy
from skens.transport._barycenter import is_list_of_matrices

Self = TypeVar("Self", bound="Fitting")

_SAMPLE_ROWS = 1000  # enough to tell the layout; every row is then checked against it
_SAMPLE_VALUES = 2**20


class Fitting(Pooling, BaseEstimator):
    """The parameters that all combiners have, and `fit`."""

    def __init__(
        self,
        *,
        weights: Any = None,
        cost: Any = None,
        kernel: Any = None,
        classes: Any = None,
        multilabel: bool = False,
        threshold: Any = 0.5,
        member_sizes: Any = None,
        tune: bool = False,
        learn_cost: bool = False,
        verbose: int = 0,
    ) -> None:
        self.weights = weights
        self.cost = cost
        self.kernel = kernel
        self.classes = classes
        self.multilabel = multilabel
        self.threshold = threshold
        self.member_sizes = member_sizes
        self.tune = tune
        self.learn_cost = learn_cost
        self.verbose = verbose

    @fresh_fit
    def fit(self: Self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Read the layout of `X`, match its members to the targets, and learn what is asked for.

        Parameters
        ----------
        X : array, DataFrame or tensor of shape (n_samples, n_columns) or (n_samples, n_members, N)
            The members' probabilities, side by side.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Labels, or an indicator of several per row. They name the targets where `classes` and
            `cost` don't. `tune` and `learn_cost` need them, for rows that no member was trained on.
        sample_weight : array-like of shape (n_samples,), optional
            How many rows each counts for in `tune` and `learn_cost`.

        Returns
        -------
        self
        """
        self._check_params()
        if y is None and self._learns:
            raise ValueError(
                f"With {'tune' if self.tune else 'learn_cost'}=True, {type(self).__name__} "
                "requires y to be passed, but the target y is None. Give the rows' labels."
            )
        table = as_table(X, self)
        check_features(self, table.values.shape[1], table.flat_names, reset=True)
        truth = read_targets(y, sample_weight, table, self)
        if self._learns:
            warn_if_reordered(X, y)
        _strays.warn_of_members_first(table)
        count = np.clip(_SAMPLE_VALUES // table.values.shape[1], 5, _SAMPLE_ROWS)
        picked = np.unique(np.linspace(0, len(table.values) - 1, count).astype(int))
        sample = to_numpy(as_float(table.values[picked])).astype(np.float64)
        independent = self._is_multilabel(truth) or isinstance(self._relation()[1], AttributeTable)
        if independent:
            _strays.check_named_scores(sample, table.names)
        try:
            members = self._read_members(table, sample, truth, independent=independent)
        except ValueError:
            if not table.depth:
                _strays.check_strays(sample, table.names, independent=independent)
            settings = (self.weights, self.cost, self.kernel, self.classes, self.member_sizes)
            described = table.depth or any(setting is not None for setting in settings)
            if truth is None or described or self._is_multilabel(truth):
                raise
            if resembles_predictions(sample, truth.y[picked]):
                raise
            return self._fit_scores(table.values, truth)
        links = self._link(members, table.names, truth, self.classes)
        self._check_several_classes()
        self._learn(links, table.values, truth, held_out=False)
        return self

    @fresh_fit
    def _fit_known(
        self: Self,
        labels: dict[str, np.ndarray],
        classes: np.ndarray,
        truth: Targets,
        table: np.ndarray | None = None,
    ) -> Self:
        """Fit for an ensemble, which knows its members' names and labels.

        Without the out-of-fold `table`, the settings are checked and nothing is learned.
        """
        self._check_params()
        sizes = [len(own) for own in labels.values()]
        check_sizes(self.member_sizes, sizes, "members")
        members = [
            Member(name, None if truth.is_indicator else list(own), np.arange(end - len(own), end))
            for (name, own), end in zip(labels.items(), np.cumsum(sizes), strict=True)
        ]
        self._set_layout(members, self._kinds_of(members, truth))
        own_classes = self.classes is not None or truth.is_indicator
        links = self._link(members, None, truth, self.classes if own_classes else classes)
        if len(self.classes_) != len(classes):
            raise ValueError(
                f"The combiner has classes={preview(self.classes_)}, but the ensemble has "
                f"{preview(classes)}. Leave the combiner's classes out; or, to predict labels that "
                "y lacks, put it after the ensemble in a pipeline."
            )
        self.n_features_in_ = sum(sizes)
        self._learn(links, table, truth, held_out=True)
        return self

    @property
    def _learns(self) -> bool:
        return bool(self.tune or self.learn_cost)

    def _is_multilabel(self, truth: Targets | None) -> bool:
        return bool(self.multilabel or (truth is not None and truth.is_indicator))

    def _check_params(self) -> None:
        for name in ("multilabel", "tune", "learn_cost"):
            check_option(name, getattr(self, name), [False, True])
        check_verbose(self.verbose)
        check_classes(self.classes)
        if self.cost is not None and self.kernel is not None:
            raise ValueError(
                "Both cost and kernel are given. Give one; a kernel replaces the cost."
            )

    def _check_several_classes(self) -> None:
        if self._exclusive and len(self.classes_) == 1:
            raise ValueError(
                f"There is only one class, {preview(self.classes_)}, so every row would get it. "
                "Give each member a column for each class; if y lacks some, list all in classes=."
            )

    def _relation(self) -> tuple[str, Any]:
        """The name and value of the parameter that relates labels to targets."""
        return ("cost", self.cost) if self.kernel is None else ("kernel", self.kernel)

    def _read_members(
        self, table: Table, sample: np.ndarray, truth: Targets | None, *, independent: bool
    ) -> list[Member]:
        """The table's members, once every row has been checked against them."""
        try:
            members = find_members(
                sample,
                table.names,
                member_sizes=self.member_sizes,
                depth=table.depth,
                cost_sizes=_label_matching.listed_sizes(*self._relation()),
                independent=independent,
                usual_size=self._usual_size(table, truth) if independent else None,
            )
        except ValueError:
            check_range(table.values, type(self).__name__)  # logits explain an odd layout best
            raise
        self._set_layout(members, self._kinds_of(members, truth))
        for _ in self._reader().chunks(table.values):
            pass
        return members

    def _usual_size(self, table: Table, truth: Targets | None) -> int | None:
        """The best evidence for the size of members that don't sum to 1."""
        name, given = self._relation()
        if not (given is None or isinstance(given, Mapping) or is_list_of_matrices(given)):
            return _label_matching.shape_of(name, given)[0]
        if self.classes is not None:
            return len(self.classes)
        if truth is not None:
            return truth.y.shape[1] if truth.is_indicator else len(np.unique(truth.y))
        distinct = len(set(table.names or ()))
        return distinct if distinct < len(table.names or ()) else None

    def _kinds_of(self, members: Sequence[Member], truth: Targets | None) -> list[Kind]:
        multilabel = self._is_multilabel(truth)
        return [
            "independent" if multilabel or isinstance(matrix, AttributeTable) else "distribution"
            for matrix in _label_matching.per_member(*self._relation(), members)
        ]

    def _set_layout(self, members: Sequence[Member], kinds: list[Kind]) -> None:
        self.member_sizes_ = [len(member.columns) for member in members]
        self.member_names_ = [member.name for member in members]
        self.weights_ = _settings.checked_weights(self.weights, members)
        self._columns, self._kinds = [member.columns for member in members], kinds
        in_order = (np.diff(np.concatenate(self._columns)) == 1).all()
        self._uniform = bool(in_order) and len(set(self.member_sizes_)) == len(set(kinds)) == 1

    def _reader(self) -> Reader:
        layout = self._columns, self.member_names_, self.weights_, self._kinds, self._uniform
        return Reader(
            *layout, type(self).__name__, device_if_present(getattr(self, "device", None))
        )

    def _link(
        self, members: list[Member], names: Any, truth: Targets | None, classes: Any
    ) -> list[Link]:
        name, given = self._relation()
        matrices = _label_matching.per_member(name, given, members)
        _label_matching.check_frames(name, matrices)
        known = [*(() if classes is None else classes), *(truth.labels() if truth else ())]
        members = _label_matching.with_plain_labels(members, names, matrices, known)
        indicator = truth is not None and truth.is_indicator
        if indicator:  # an ensemble numbers the labels of a 2-D y
            members = [m._replace(labels=None) if _are_positions(m.labels) else m for m in members]
        if truth is None:
            has_classes = any(isinstance(matrix, AttributeTable) for matrix in matrices)
            self._exclusive = has_classes or not self.multilabel
        else:
            self._exclusive = not indicator
        targets = find_targets(name, matrices, members, classes, truth, exclusive=self._exclusive)
        self._set_targets(targets, keep_order=indicator)
        ordered = indicator or self.classes is not None
        goal = _label_matching.TargetLabels(list(targets), ordered, self.learn_cost)
        links = _label_matching.link_members(name, matrices, members, goal)
        self.member_labels_ = _label_matching.labels_of(members, links, targets)
        return links

    def _set_targets(self, targets: np.ndarray, *, keep_order: bool = False) -> None:
        order = np.arange(len(targets)) if keep_order else np.argsort(targets)
        self.classes_, self._targets = targets[order], targets
        self._order = None if (order == np.arange(len(order))).all() else order
        threshold = _settings.checked_threshold(self.threshold, targets, exclusive=self._exclusive)
        self._threshold = threshold[order]

    def _learn(
        self, links: list[Link], values: Array | None, truth: Targets | None, *, held_out: bool
    ) -> None:
        """Make the kernels, from the rows of `values` if that is asked for and they are given."""
        self.calibration_, reader = None, self._reader()
        itemsize = 8 if values is None else as_float(values[:0]).dtype.itemsize
        check_kernels_fit(links, itemsize, reader.device)
        if not self._learns or values is None or truth is None:
            self._set_links(links)
            return
        truth = truth.coded(self._targets)
        if self.learn_cost:
            check_learning_fits(links, tune=self.tune)
        check_tuning_fits(len(values), [] if self.learn_cost else links, self, reader.device)
        warn_of_one_class(truth)
        rows = reader.labelled(values, truth)
        if not held_out:
            warn_of_training_rows(rows, links, self.member_names_, self._kinds)
        parts = []
        if self.learn_cost:
            for own, fold in cross_fitted(rows, links, self._kinds) if self.tune else ():
                twin = copy.copy(self)
                parts.append((twin, twin._set_links(own), fold))
            links = learn_links(rows, links, self._kinds)
            pairs = zip(links, self.member_labels_, strict=True)
            self.costs_ = [link.relation._named(own, self._targets) for link, own in pairs]  # type: ignore[union-attr]
        pooled = self._set_links(links)
        if self.tune:
            parts = parts or [(self, pooled, np.arange(len(truth.y)))]
            factors, self.calibration_, reg_factor = tune(self, rows, parts, reader.device)
            self.weights_ = self.weights_ * factors / (self.weights_ @ factors)
            self._scale_reg(pooled, reg_factor)

    def _fit_scores(self: Self, values: Array, truth: Targets) -> Self:
        """Treat X as one member's scores, and relate each column to the labels it is high for."""
        columns = np.arange(values.shape[1])
        self._exclusive, self.member_labels_ = True, [columns]
        self._set_layout([Member(None, None, columns)], ["scores"])
        self._set_targets(np.unique(truth.y))
        self._check_several_classes()
        rows = self._reader().labelled(values, truth.coded(self.classes_))
        weights = np.eye(len(self.classes_))[rows.truth.y] * rows.truth.weights[:, None]
        mass = (rows.members[0].T @ weights) / weights.sum(axis=0).clip(min=1e-300) + 1e-9
        self.calibration_ = None
        self._set_links([Link(Similarity(mass / mass.sum(axis=1, keepdims=True)))])
        warn(
            "X is not a table of members' probabilities, so it is read as one member's scores, "
            "whose cost is learned from y and not tuned. To combine members, give each a block "
            "that sums to 1."
        )
        return self


def _are_positions(labels: list[Any] | None) -> bool:
    return labels is not None and _labels.keys(labels) == _labels.keys(range(len(labels)))
