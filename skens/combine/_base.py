"""The interface of all combiners. `_fitting` fits one, and a `Pooling` computes its result."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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

from skens._export import to_torch
from skens._utils._bar import rows_bar
from skens._utils._checks import (
    check_option,
    check_positive,
    check_verbose,
    device_if_present,
    fresh_fit,
)
from skens._utils._docs import documented
from skens._utils._features import check_features, check_input_features
from skens._utils._memory import check_fits
from skens._utils._typing import Array, ArrayLike, Labels, MatrixLike
from skens.combine import _labels
from skens.combine._decoding import INPUT_TYPES, Decoding, find_decoding
from skens.combine._docs import PARTS
from skens.combine._fitting import fit_table
from skens.combine._links import Link, Relations, needs_float64
from skens.combine._params import check_classes
from skens.combine._plans import check_row, plans_for_row
from skens.combine._pooling import Combined, Pooling, fill_columns
from skens.combine._scoring import Scoring, check_scoring
from skens.combine._table import (
    Blocks,
    Chunk,
    Reader,
    Table,
    as_blocks,
    as_table,
    with_dropped_members,
)
from skens.combine._targets import in_order_of, read_targets
from skens.combine._torch import combiner_module
from skens.costs._names import is_frame
from skens.transport import Kernel
from skens.transport._arrays import as_float, as_type, empty, full_precision, to_numpy
from skens.transport._inputs import cost_or_kernel, map_distinct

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
    input_type: str = "auto"
    missing_labels: str | None = None
    tune: bool = False
    max_members: int | None = None
    scoring: Scoring = None
    learn_cost: bool = False
    verbose: int = 0

    _has_reg = False  # whether tuning differentiates through the kernels
    _wide = False  # see `Pooling.wide`
    _decoding = _covers = None  # which an older pickle lacks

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
        if self._learns:
            y, sample_weight = in_order_of(X, y), in_order_of(X, sample_weight, "sample_weight")
        decoding = find_decoding(self, X, read_targets(y, sample_weight, None, self))
        self._decoding = decoding and decoding._asdict()
        table = self._read(X)
        check_features(self, table.values.shape[1], table.flat_names, reset=True)
        y_true = read_targets(y, sample_weight, len(table.values), self)
        fit_table(self, decoding.decode(table) if decoding else table, y_true)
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
            Series or DataFrame is aligned by its labels, and the rows of DataFrames by their index.

        Returns
        -------
        array or tensor of shape (n_classes,) or (n_samples, n_classes)
        """
        check_is_fitted(self)
        if self._decoding is not None:
            raise ValueError(
                f"combine takes probabilities, but fit read X as {self._decoding['kind']!r}. Lay "
                "the members side by side, and call transform."
            )
        if isinstance(members, list | tuple) and all(map(is_frame, members)):
            members = [in_order_of(members[0], m, f"members[{i}]") for i, m in enumerate(members)]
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
        n_rows = len(self._read(X).values)
        y, sample_weight = in_order_of(X, y), in_order_of(X, sample_weight, "sample_weight")
        read_targets(y, sample_weight, n_rows, self)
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
        check_row(row, len(values))
        return plans_for_row(self, values[row], top)

    def to_torch(self) -> torch.nn.Module:
        """Export the combiner as a plain torch module.

        Returns
        -------
        torch.nn.Module
            A copy. It takes the members' table as a tensor, and gives what `predict_proba` gives.
        """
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

    @property
    def _learns(self) -> bool:
        return bool(self.tune or self.learn_cost)

    def _relation(self) -> tuple[str, Relations]:
        """The name and value of the parameter that relates labels to targets."""
        return cost_or_kernel(self.cost, self.kernel)

    def _check_params(self) -> None:
        for name in ("multilabel", "tune", "learn_cost"):
            check_option(name, getattr(self, name), [False, True])
        check_option("input_type", self.input_type, INPUT_TYPES)
        check_option("missing_labels", self.missing_labels, [None, "unknown", "impossible"])
        check_positive("max_members", self.max_members, integer=True, also=[None])
        check_scoring(self.scoring)
        for name in ("max_members", "scoring"):
            if getattr(self, name) is not None and not self.tune:
                raise ValueError(f"{name} is set, but acts only in tuning. Set tune=True too.")
        if self.learn_cost and self.missing_labels == "unknown":
            raise ValueError(
                "missing_labels='unknown' has nothing to act on, since learn_cost=True relates "
                "each member to all targets. Leave one of them out."
            )
        check_verbose(self.verbose)
        check_classes(self.classes)
        self._relation()  # which refuses both a cost and a kernel

    def _make_kernels(self, links: list[Link]) -> list[Kernel | None]:
        """Each member's kernel. Members with the same link share one."""
        kernels = map_distinct(Link.mean_kernel, links)
        self._wide = needs_float64(kernels)
        return kernels

    def _reader(self) -> Reader:
        layout = self._columns, self.member_names_, self.weights_, self._kinds, self._uniform
        device = device_if_present(getattr(self, "device", None))
        return Reader(*layout, type(self).__name__, device)

    def _pooling(self) -> Pooling:
        """The fitted attributes as a value that computes the result."""
        overridden = type(self)._combine is not BaseCombiner._combine
        return Pooling(
            kinds=self._kinds,
            exclusive=self._exclusive,
            kernels=self.kernels_,
            pool=self.pool,
            calibration=self.calibration_,
            attribute_tables=self._tables,
            fill_columns=fill_columns(self._known, len(self.classes_)),
            order=self._order,
            wide=self._wide,
            override=self._call_combine if overridden else None,
            covers=dict(enumerate(self._covers or ())),
            specialists=self._arrived if self._covers else (),
        )

    def _combine(self, members: Blocks, weights: Array) -> Combined:
        """`Pooling.combine`, for subclasses that extend this method instead of `pool`."""
        return self._active_pooling.combine(members, weights)

    def _call_combine(self, pooling: Pooling, members: Blocks, weights: Array) -> Combined:
        bound = copy.copy(self)  # threads may share the combiner
        bound._active_pooling, bound.kernels_ = pooling, list(pooling.kernels)
        return bound._combine(members, weights)

    def _torch_steps(self, method: str) -> list[torch.nn.Module]:
        """Modules that compute `transform`, or `predict_proba` if `method` is "predict"."""
        base, probabilities = BaseCombiner, method == "predict"
        reading = (base._checked, base._reader, base._collect)
        scoring = (base.transform, base._transform, base._probabilities)
        replaced: list[Callable[..., object]] = [*scoring, *reading]
        replaced += [base.predict_proba] * probabilities
        decoder = [Decoding(**self._decoding).to_module(self)] if self._decoding else []
        return [*decoder, combiner_module(self, replaced, probabilities=probabilities)]

    def _read(self, X: MatrixLike | torch.Tensor) -> Table:
        return Decoding(**self._decoding).read(X, self) if self._decoding else as_table(X, self)

    def _checked(self, X: MatrixLike | torch.Tensor) -> Array:
        """`X` as a matrix of probabilities, after checking its shape and names against `fit`."""
        return self._checked_table(X).values

    def _checked_table(self, X: MatrixLike | torch.Tensor) -> Table:
        check_is_fitted(self)
        table = with_dropped_members(self, self._read(X))
        if table.depth and set(self.member_sizes_) != {table.depth}:
            raise ValueError(
                f"X has members of {table.depth} labels, but fit saw {self.member_sizes_}. "
                "Give the axes as (samples, members, labels)."
            )
        check_features(self, table.values.shape[1], table.flat_names, reset=False)
        return Decoding(**self._decoding).decode(table) if self._decoding else table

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
