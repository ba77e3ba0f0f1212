"""The estimator that all combiners derive from. What it computes once fitted is a `Pooling`."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skens._utils._bar import rows_bar
from skens._utils._checks import (
    check_option,
    check_positive,
    check_verbose,
    device_if_present,
    fresh_fit,
    is_number,
    preview,
)
from skens._utils._docs import documented
from skens._utils._features import check_features, check_input_features
from skens._utils._memory import check_fits
from skens._utils._typing import Array, ArrayLike, Labels, MatrixLike
from skens._utils._warnings import warn
from skens.combine import _label_matching, _labels, _layout, _learning, _settings, _tuning
from skens.combine._classes import check_classes, find_classes
from skens.combine._docs import PARTS
from skens.combine._layout import Member
from skens.combine._links import Link, Relations, check_kernels_fit, for_each, needs_float64
from skens.combine._overfit import warn_of_one_class, warn_of_training_rows
from skens.combine._plans import plan_frame
from skens.combine._pooling import Combined, PoolFunction, Pooling, check_pool
from skens.combine._table import Blocks, Chunk, Kind, Reader, Table, as_blocks, as_table
from skens.combine._targets import LabelledRows, Targets, read_targets, warn_if_reordered
from skens.costs import AttributeTable
from skens.transport import Kernel
from skens.transport._arrays import as_float, as_type, empty, full_precision, to_numpy, widen
from skens.transport._inputs import cost_or_kernel
from skens.transport._solver import Solver

Self = TypeVar("Self", bound="BaseCombiner")


@documented(PARTS)
@dataclass(eq=False, repr=False, kw_only=True)
class BaseCombiner(ClassifierMixin, TransformerMixin, BaseEstimator, ABC):
    """Base class for combiners, which turn a table of members' probabilities into one prediction.

    A subclass implements `pool`. It inherits reading and checking the table, matching labels,
    costs, tuning, saving and export. To add a parameter, make the subclass a dataclass as below,
    or write an ``__init__`` that passes the parameters it shares on to this one.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from skens.base import BaseCombiner
    >>> @dataclass(eq=False, repr=False, kw_only=True)
    ... class PowerMean(BaseCombiner):
    ...     power: float = 2.0
    ...     def pool(self, proba, weights):
    ...         return (weights * proba**self.power).sum(1) ** (1 / self.power)
    >>> PowerMean().fit_transform([[0.9, 0.1, 0.5, 0.5]]).round(2)
    array([[0.67, 0.33]])
    """

    weights: ArrayLike | Mapping[Hashable, float] | None = None
    cost: Relations = None
    kernel: Relations = None
    classes: ArrayLike | None = None
    multilabel: bool = False
    threshold: ArrayLike | Mapping[Hashable, float] = 0.5
    member_sizes: int | Sequence[int] | None = None
    tune: bool = False
    learn_cost: bool = False
    verbose: int = 0

    _has_reg = False  # whether tuning differentiates through the kernels
    _wide = False  # see `Pooling.wide`

    @abstractmethod
    def pool(self, proba: Array, weights: Array) -> Array:
        """Reduce the members' probabilities to one score per class. Subclasses implement this.

        It is called with NumPy arrays, and with torch tensors for tensor input, `tune=True` and
        `to_torch`. So use operators and methods that both have, or POT's ``ot.backend``. Treat
        each row separately, and don't modify the arguments. They are already validated.

        Parameters
        ----------
        proba : array or tensor of shape (n_samples, n_members, n_classes)
            The members' probabilities, calibrated and mapped to the target labels.
        weights : array or tensor of shape (n_samples, n_members, 1) or (1, n_members, 1)
            The members' weights, which sum to 1 in each row. A member that abstains on a row has
            weight 0 and placeholder probabilities there.

        Returns
        -------
        array or tensor of shape (n_samples, n_classes)
            Non-negative scores. Unless the task is multi-label, rows are then scaled to sum to 1.
        """

    @fresh_fit
    def fit(
        self: Self,
        X: MatrixLike | torch.Tensor,
        y: MatrixLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Read the layout of `X`, match its members to the targets, and learn what is asked for.

        Parameters
        ----------
        X : array, DataFrame or tensor of shape (n_samples, n_columns) or (n_samples, n_members, N)
            The members' probabilities, side by side.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Class labels, or a multi-label indicator matrix. They name the targets where `classes`
            and `cost` don't. `tune` and `learn_cost` need them, for rows that no member was
            trained on.
        sample_weight : array-like of shape (n_samples,), optional
            Sample weights for `tune` and `learn_cost`. A weight of 2 counts as two rows.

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
        y_true = read_targets(y, sample_weight, table, self)
        if self._learns:
            warn_if_reordered(X, y)
        table.warn_if_members_first()
        sample_rows, sample = table.sample()
        multilabel = self._is_multilabel(y_true)
        independent = multilabel or isinstance(self._relation()[1], AttributeTable)
        if independent:
            _layout.check_named_scores(sample, table.names)
        try:
            members = self._read_members(table, sample, y_true, independent=independent)
        except ValueError:
            if not table.depth:
                _layout.check_non_prediction_columns(sample, table.names, independent=independent)
            settings = (self.weights, self.cost, self.kernel, self.classes, self.member_sizes)
            described = table.depth or any(setting is not None for setting in settings)
            if y_true is None or described or multilabel:
                raise
            if _layout.resembles_predictions(sample, y_true.values[sample_rows]):
                raise
            return self._fit_raw_scores(table.values, y_true)
        links = self._match_labels(members, table.names, y_true, self.classes)
        self._check_several_classes()
        self._learn(links, table.values, y_true, held_out=False)
        return self

    def transform(self, X: MatrixLike | torch.Tensor) -> Array:
        """Combine the members' probabilities.

        Parameters
        ----------
        X : array, DataFrame or tensor
            The members' probabilities, laid out as in `fit`.

        Returns
        -------
        array or tensor of shape (n_samples, n_classes)
            Scores in the order of `classes_`. Rows sum to 1, unless the task is multi-label. A
            tensor gives a tensor on its device, with gradients.
        """
        return self._transform(self._checked(X))

    def predict_proba(self, X: MatrixLike | torch.Tensor) -> Array:
        """The combined probabilities: what `transform` gives, with multi-label scores cut at 1."""
        return self._probabilities(self._checked(X))

    def predict(self, X: MatrixLike | torch.Tensor) -> Array:
        """The most probable label of each row; of several that tie, the first in `classes_`.

        For multi-label scores, an indicator of those above `threshold`. A tensor gives a tensor on
        its device, unless the labels are text.
        """
        return self._decide(self._transform(self._checked(X)))

    def combine(self, members: Sequence[Array]) -> Array:
        """`transform` for outputs that are not laid out in a table, such as one decoding step's.

        Parameters
        ----------
        members : list of arrays or tensors of shape (N,) or (n_samples, N)
            Each member's probabilities, with members and labels in the order that `fit` saw. A
            Series or DataFrame is aligned by its labels.

        Returns
        -------
        array or tensor of shape (n_classes,) or (n_samples, n_classes)
        """
        check_is_fitted(self)
        blocks, one_row = as_blocks(members, self.member_sizes_)
        for index, given in enumerate(members):
            if hasattr(given, "axes"):
                order = _labels.fitted_order(index, self.member_labels_[index], given.axes[-1])
                blocks[index] = blocks[index][:, order]
        result = self._collect([self._reader().read(blocks)], blocks[0])
        return result[0] if one_row else result

    def score(
        self, X: MatrixLike | torch.Tensor, y: MatrixLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """The accuracy. For multi-label `y` it is subset accuracy, with named columns aligned."""
        read_targets(y, sample_weight, as_table(X, self), self)
        warn_if_reordered(X, y)
        names, classes = list(getattr(y, "columns", ())), list(getattr(self, "classes_", ()))
        if len(names) == len(classes) > 1 and not _labels.missing(classes, names):
            y = np.asarray(y)[:, _labels.positions(classes, names)]
        return super().score(X, y, sample_weight)

    def transport_plans(
        self, X: MatrixLike | torch.Tensor, row: int = 0, *, top: int | None = None
    ) -> dict[Hashable, pd.DataFrame]:
        """Explain one row: show where each member's mass goes.

        Parameters
        ----------
        X : array, DataFrame or tensor
            The members' probabilities, laid out as in `fit`.
        row : int, default=0
            The position of the row to explain.
        top : int, optional
            Keep only this many of the labels that send most, and of the targets that get most
            from them, largest first. A large vocabulary needs it.

        Returns
        -------
        dict of DataFrame
            By member name, or else by position: the mass that moves from each of the member's
            labels (index) to each target (columns). A member that abstains, or has no weight, is
            left out. In a balanced barycenter every plan's columns sum to the result, and its rows
            approach the member as the iteration converges. For a tuned combiner, the plans lie
            between the calibration of the members and that of the result.
        """
        values = self._checked(X)
        check_positive("top", top, integer=True, also=[None])
        if not (is_number(row, integer=True) and -len(values) <= row < len(values)):
            raise ValueError(f"row={row!r} is not valid. Set row to 0 up to {len(values) - 1}.")
        reader = self._reader()._replace(device=None)
        _, members, weights = next(reader.chunks(widen(to_numpy(as_float(values[row][None])))))
        order = np.arange(len(self.classes_)) if self._order is None else self._order
        plans = {}
        for index, scalings in enumerate(self._pooling().scalings(members, weights)):
            if weights[0, index] > 0:
                name = index if self.member_names_[index] is None else self.member_names_[index]
                labels = self._targets if index in self._arrived else self.member_labels_[index]
                axes = labels, self.classes_, order
                plans[name] = plan_frame(self.kernels_[index], *scalings, *axes, top)
        return plans

    def to_torch(self) -> torch.nn.Module:
        """Export the combiner as a plain torch module.

        Returns
        -------
        torch.nn.Module
            A copy. It takes the members' table as a tensor, and gives what `predict_proba` gives.
        """
        from skens._export import to_torch

        return to_torch(self)

    def get_feature_names_out(self, input_features: Labels | None = None) -> np.ndarray:
        """The names of `transform`'s columns: the labels in `classes_`, as text."""
        check_is_fitted(self)
        check_input_features(self, input_features)
        return np.array([str(label) for label in self.classes_], dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kernels_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.target_tags.required = self._learns
        tags.classifier_tags.poor_score = True  # on raw features, which it is not made for
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    # Parameters

    @property
    def _learns(self) -> bool:
        return bool(self.tune or self.learn_cost)

    def _is_multilabel(self, y_true: Targets | None) -> bool:
        return bool(self.multilabel or (y_true is not None and y_true.is_indicator))

    def _relation(self) -> tuple[str, Relations]:
        """The name and value of the parameter that relates labels to targets."""
        return cost_or_kernel(self.cost, self.kernel)

    def _check_params(self) -> None:
        for name in ("multilabel", "tune", "learn_cost"):
            check_option(name, getattr(self, name), [False, True])
        check_verbose(self.verbose)
        check_classes(self.classes)
        self._relation()

    # Fitting

    @fresh_fit
    def _fit_known(
        self: Self,
        labels: dict[str, np.ndarray],
        classes: np.ndarray,
        y_true: Targets,
        table: np.ndarray | None = None,
    ) -> Self:
        """Fit inside an ensemble, which knows its members' names and labels.

        Without the out-of-fold `table`, the parameters are checked and nothing is learned.
        """
        self._check_params()
        sizes = list(map(len, labels.values()))
        _layout.check_sizes(self.member_sizes, sizes, "members")
        members = [
            Member(name, None if y_true.is_indicator else list(labels[name]), member.columns)
            for name, member in zip(labels, _layout.consecutive(sizes), strict=True)
        ]
        self._set_layout(members, self._kinds_of(members, y_true))
        inherits = self.classes is None and not y_true.is_indicator
        links = self._match_labels(members, None, y_true, classes if inherits else self.classes)
        if len(self.classes_) != len(classes):
            raise ValueError(
                f"The combiner has classes={preview(self.classes_)}, but the ensemble has "
                f"{preview(classes)}. Leave the combiner's classes out; or, to predict labels that "
                "y lacks, put it after the ensemble in a pipeline."
            )
        self.n_features_in_ = sum(sizes)
        self._learn(links, table, y_true, held_out=True)
        return self

    def _fit_raw_scores(self: Self, values: Array, y_true: Targets) -> Self:
        """Treat X as one member's scores, and relate each column to the labels it is high for."""
        columns = np.arange(values.shape[1])
        self._exclusive, self.member_labels_ = True, [columns]
        self._set_layout([Member(None, None, columns)], ["scores"])
        self._set_classes(np.unique(y_true.values))
        self._check_several_classes()
        rows = LabelledRows.read(self._reader(), values, y_true.encode(self.classes_))
        self._set_links([_learning.link_raw_scores(rows, len(self.classes_))])
        warn(
            "X is not a table of members' probabilities, so it is read as one member's scores, "
            "whose cost is learned from y and not tuned. To combine members, give each a block "
            "that sums to 1."
        )
        return self

    def _read_members(
        self, table: Table, sample: np.ndarray, y_true: Targets | None, *, independent: bool
    ) -> list[Member]:
        """Find the members in a sample of the table, and check every row against that layout."""
        try:
            members = _layout.find_members(
                sample,
                table.names,
                member_sizes=self.member_sizes,
                depth=table.depth,
                cost_sizes=_label_matching.listed_sizes(*self._relation()),
                independent=independent,
                usual_size=self._usual_size(table, y_true) if independent else None,
            )
        except ValueError:
            table.check_range(type(self).__name__)  # logits explain an odd layout best
            raise
        self._set_layout(members, self._kinds_of(members, y_true))
        for _ in self._reader().chunks(table.values):
            pass
        return members

    def _usual_size(self, table: Table, y_true: Targets | None) -> int | None:
        """The likely number of columns per member, where row sums don't reveal it."""
        if (size := _label_matching.shared_size(*self._relation())) is not None:
            return size
        if self.classes is not None:
            return np.size(self.classes)
        if y_true is not None:
            return y_true.values.shape[1] if y_true.is_indicator else len(y_true.labels())
        distinct = len(set(table.names or ()))
        return distinct if distinct < len(table.names or ()) else None

    def _kinds_of(self, members: Sequence[Member], y_true: Targets | None) -> list[Kind]:
        multilabel = self._is_multilabel(y_true)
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

    def _match_labels(
        self,
        members: list[Member],
        column_names: list[Hashable] | None,
        y_true: Targets | None,
        classes: Array,
    ) -> list[Link]:
        """Set the target labels, and return how each member's labels relate to them."""
        name, given = self._relation()
        matrices = _label_matching.per_member(name, given, members)
        _label_matching.check_frames(name, matrices)
        known = [*(() if classes is None else classes), *(y_true.labels() if y_true else ())]
        members = _label_matching.with_plain_labels(members, column_names, matrices, known)
        indicator = y_true is not None and y_true.is_indicator
        if indicator:  # an ensemble numbers the labels of a 2-D y
            members = [
                member._replace(labels=None) if _labels.are_positions(member.labels) else member
                for member in members
            ]
        if y_true is None:
            has_classes = any(isinstance(matrix, AttributeTable) for matrix in matrices)
            self._exclusive = has_classes or not self.multilabel
        else:
            self._exclusive = not indicator
        targets = find_classes(name, matrices, members, classes, y_true, exclusive=self._exclusive)
        self._set_classes(targets, keep_order=indicator)
        ordered = indicator or self.classes is not None
        target_labels = _label_matching.TargetLabels(list(targets), ordered, self.learn_cost)
        links = _label_matching.link_members(name, matrices, members, target_labels)
        self.member_labels_ = _label_matching.labels_of(members, links, targets)
        return links

    def _set_classes(self, targets: np.ndarray, *, keep_order: bool = False) -> None:
        """`targets` are in the order of the kernels' columns, and `classes_` are sorted."""
        order = np.arange(len(targets)) if keep_order else np.argsort(targets)
        self.classes_, self._targets = targets[order], targets
        self._order = None if (order == np.arange(len(order))).all() else order
        threshold = _settings.checked_threshold(self.threshold, targets, exclusive=self._exclusive)
        self._threshold = threshold[order]

    def _check_several_classes(self) -> None:
        if self._exclusive and len(self.classes_) == 1:
            raise ValueError(
                f"There is only one class, {preview(self.classes_)}, so every row would get it. "
                "Give each member a column for each class; if y lacks some, list all in classes=."
            )

    def _learn(
        self, links: list[Link], values: Array | None, y_true: Targets | None, *, held_out: bool
    ) -> None:
        """Make the kernels; with `tune` or `learn_cost`, from the rows of `values` if given."""
        reader = self._reader()
        itemsize = 8 if values is None else as_float(values[:0]).dtype.itemsize
        check_kernels_fit(links, itemsize, reader.device)
        if not self._learns or values is None or y_true is None:
            self._set_links(links)
            return
        if self.learn_cost:
            _learning.check_memory(links, tune=self.tune)
        differentiated = links if self._has_reg and not self.learn_cost else []
        _tuning.check_memory(values.shape, len(self.classes_), differentiated, reader.device)
        rows = LabelledRows.read(reader, values, y_true.encode(self._targets))
        warn_of_one_class(rows.y_true)
        if not held_out:
            warn_of_training_rows(rows, links, self.member_names_, self._kinds)
        folds = []
        if self.learn_cost:
            for learned, test in _learning.cross_fit(rows, links, self._kinds) if self.tune else ():
                learned = self._set_links(learned)
                folds.append(_tuning.Fold(self._pooling(), learned, test))
            links = _learning.learn_links(rows, links, self._kinds)
            pairs = zip(links, self.member_labels_, strict=True)
            self.costs_ = [link.relation._named(labels, self._targets) for link, labels in pairs]  # type: ignore[union-attr]
        links = self._set_links(links)
        if self.tune:
            folds = folds or [_tuning.Fold(self._pooling(), links, np.arange(len(values)))]
            factors, self.calibration_, reg_factor = _tuning.tune(rows, folds, reader.device)
            self.weights_ = self.weights_ * factors / (self.weights_ @ factors)
            self._scale_reg(links, reg_factor)

    def _set_links(self, links: list[Link]) -> list[Link]:
        """Make the untuned kernels. Return the links that apply after `Pooling.prepare`."""
        n_targets = len(self.classes_)
        self.calibration_ = None
        self._tables = {
            index: link.relation.to_numpy()
            for index, link in enumerate(links)
            if isinstance(link.relation, AttributeTable) and link.relation.likelihood
        }
        lacking = any(x.positions is not None and len(x.positions) < n_targets for x in links)
        self._known = [link.positions for link in links] if lacking and not self._exclusive else []
        # `Pooling.prepare` already maps these members to the targets.
        self._arrived = sorted({*self._tables, *self._fill_columns()})
        if self._arrived:
            direct = Link.direct(np.arange(n_targets), n_targets)
            links = [direct if index in self._arrived else link for index, link in enumerate(links)]
        self.kernels_ = self._make_kernels(links)
        check_pool(self._pooling(), n_targets, type(self).__name__, tune=self.tune)
        return links

    def _make_kernels(self, links: list[Link]) -> list[Kernel | None]:
        """Each member's kernel. Members with the same link share one."""
        kernels = for_each(links, Link.carrier)
        self._wide = needs_float64(kernels)
        return kernels

    def _scale_reg(self, links: list[Link], factor: float) -> None:
        """Apply the tuned factor to the regularisation, if there is one."""

    # Predicting

    def _reader(self) -> Reader:
        layout = self._columns, self.member_names_, self.weights_, self._kinds, self._uniform
        device = device_if_present(getattr(self, "device", None))
        return Reader(*layout, type(self).__name__, device)

    def _pooling(self) -> Pooling:
        """The fitted attributes as a value that computes the result."""
        overridden = type(self)._combine is not BaseCombiner._combine
        solver, pool = self._method()
        return Pooling(
            kinds=self._kinds,
            exclusive=self._exclusive,
            kernels=self.kernels_,
            pool=pool,
            calibration=self.calibration_,
            attribute_tables=self._tables,
            fill_columns=self._fill_columns(),
            order=self._order,
            wide=self._wide,
            solver=solver,
            override=self._call_combine if overridden else None,
        )

    def _method(self) -> tuple[Solver | None, PoolFunction | None]:
        """The two steps of `Pooling.combine`, of which at least one is given."""
        return None, self.pool

    def _fill_columns(self) -> dict[int, np.ndarray]:
        """For each member whose missing labels are filled in: its column for each target, or -1."""
        columns = {}
        for index, positions in enumerate(self._known):
            if positions is not None:
                columns[index] = np.full(len(self.classes_), -1)
                columns[index][positions] = np.arange(len(positions))
        return columns

    def _combine(self, members: Blocks, weights: Array) -> Combined:
        """`Pooling.combine`, for subclasses that extend this method instead of `pool`."""
        return self._active_pooling.combine(members, weights)

    def _call_combine(self, pooling: Pooling, members: Blocks, weights: Array) -> Combined:
        bound = copy.copy(self)  # threads may share the combiner
        bound._active_pooling, bound.kernels_ = pooling, list(pooling.kernels)
        return bound._combine(members, weights)

    def _torch_steps(self, method: str) -> list[torch.nn.Module]:
        """Modules that compute `transform`, or `predict_proba` if `method` is "predict"."""
        from skens.combine._torch import combiner_module

        return [combiner_module(self, probabilities=method == "predict")]

    def _columns_among(self, labels: Mapping[str, Sequence[Hashable]]) -> np.ndarray:
        """The columns that make the table `fit` saw, from a table of members with these labels."""
        names = list(labels)
        if len(names) != len(self.member_names_):
            raise ValueError(
                f"The combiner was fitted on {len(self.member_names_)} members, but there are "
                f"{len(names)}. Give it the same members."
            )
        starts = dict(zip(names, np.cumsum([0, *map(len, labels.values())]), strict=False))
        order = self.member_names_ if set(self.member_names_) == set(names) else names
        columns = np.empty(self.n_features_in_, dtype=np.intp)
        for index, name in enumerate(order):
            offsets = _labels.fitted_order(index, self.member_labels_[index], labels[name])
            columns[self._columns[index]] = starts[name] + offsets
        return columns

    def _checked(self, X: MatrixLike | torch.Tensor) -> Array:
        """`X` as a matrix, after checking its shape and column names against `fit`."""
        check_is_fitted(self)
        table = as_table(X, self)
        if table.depth and set(self.member_sizes_) != {table.depth}:
            raise ValueError(
                f"X has members of {table.depth} labels, but fit saw {self.member_sizes_}. "
                "Give the axes as (samples, members, labels)."
            )
        check_features(self, table.values.shape[1], table.flat_names, reset=False)
        return table.values

    def _transform(self, values: Array) -> Array:
        row_size = len(self.classes_) * len(self.member_sizes_)
        return self._collect(self._reader().chunks(values, row_size), values)

    def _probabilities(self, values: Array) -> Array:
        scores = self._transform(values)
        return scores if self._exclusive else scores.clip(max=1.0)

    def _collect(self, chunks: Iterable[Chunk], values: Array) -> Array:
        """The scores for all chunks of `values`, in its library and on its device."""
        shape, like = (len(values), len(self.classes_)), as_float(values[:0])
        size, device = shape[0] * shape[1] * like.dtype.itemsize, getattr(like, "device", None)
        check_fits(size, device, "The result for these rows", "Give fewer rows at a time.")
        result, converged = empty(shape, like), np.ones(len(values), dtype=bool)
        pooling = self._pooling()
        shown = self.verbose and len(values) > 1
        with full_precision(like), rows_bar(self, len(values)) if shown else nullcontext() as bar:
            progress = None if bar is None else bar.update
            for rows, members, weights in chunks:
                scores, converged[rows] = pooling.scores(members, weights, progress)
                result[rows] = as_type(scores, result)
        if pooling.solver is not None:
            pooling.solver.warn_unless(converged, ConvergenceWarning)
        return result

    def _decide(self, scores: Array) -> Array:
        """What `predict` returns for these scores."""
        if not self._exclusive:
            return (scores > as_type(self._threshold, scores)) * 1
        if isinstance(scores, torch.Tensor) and self.classes_.dtype.kind in "biuf":
            return torch.tensor(self.classes_, device=scores.device)[scores.argmax(1)]
        return self.classes_[to_numpy(scores).argmax(axis=1)]
