"""What a fitted combiner offers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skens._utils._bar import rows_bar
from skens._utils._checks import check_positive, is_number, preview
from skens._utils._features import check_features, check_input_features
from skens._utils._memory import check_fits
from skens.combine import _labels
from skens.combine._fitting import Fitting
from skens.combine._plans import plan_frame
from skens.combine._pooling import Combined
from skens.combine._table import Chunk, as_blocks, as_table
from skens.combine._targets import read_targets, warn_if_reordered
from skens.transport._arrays import Array, as_float, as_type, empty, full_precision, to_numpy, widen


class BaseCombiner(ClassifierMixin, TransformerMixin, Fitting):
    """A transformer and classifier that turns a table of members' probabilities into one."""

    def transform(self, X: Any) -> Array:
        """The combined scores.

        Parameters
        ----------
        X : array, DataFrame or tensor
            The members' probabilities, laid out as in `fit`.

        Returns
        -------
        array or tensor of shape (n_samples, n_classes)
            In the order of `classes_`. Rows sum to 1, unless they may have several labels. A
            tensor gives a tensor on its device, with gradients.
        """
        return self._transform(self._checked(X))

    def predict_proba(self, X: Any) -> Array:
        """The combined probabilities: what `transform` gives, with multi-label scores cut at 1."""
        return self._probabilities(self._checked(X))

    def predict(self, X: Any) -> Array:
        """The most probable label of each row; of several that tie, the first in `classes_`.

        For multi-label scores, an indicator of those above `threshold`. A tensor gives a tensor on
        its device, unless the labels are text.
        """
        return self._decide(self._transform(self._checked(X)))

    def combine(self, members: Sequence[Any]) -> Array:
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
                blocks[index] = blocks[index][:, self._places(index, list(given.axes[-1]))]
        result = self._collect([self._reader().read(blocks)], blocks[0])
        return result[0] if one_row else result

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy; for multi-label `y`, whose named columns are aligned, of whole rows."""
        read_targets(y, sample_weight, as_table(X, self), self)
        warn_if_reordered(X, y)
        names, classes = list(getattr(y, "columns", ())), list(getattr(self, "classes_", ()))
        if len(names) == len(classes) > 1 and not _labels.missing(classes, names):
            y = np.asarray(y)[:, _labels.positions(classes, names)]
        return super().score(X, y, sample_weight)

    def transport_plans(self, X: Any, row: int = 0, *, top: int | None = None) -> dict[Any, Any]:
        """Show why: where each member's mass goes, on one row.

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
            approach the member as the sweeps converge. For a tuned combiner, the plans lie between
            the calibration of the members and that of the result.
        """
        values = self._checked(X)
        check_positive("top", top, integer=True, also=[None])
        if not (is_number(row, integer=True) and -len(values) <= row < len(values)):
            raise ValueError(f"row={row!r} is not valid. Set row to 0 up to {len(values) - 1}.")
        reader = self._reader()._replace(device=None)
        chunk = next(reader.chunks(widen(to_numpy(as_float(values[row][None])))))
        order = np.arange(len(self.classes_)) if self._order is None else self._order
        plans = {}
        for index, scalings in enumerate(self._scalings(self._prepared(chunk), chunk.weights)):
            if chunk.weights[0, index] > 0:
                name = index if self.member_names_[index] is None else self.member_names_[index]
                labels = self._targets if index in self._arrived else self.member_labels_[index]
                axes = labels, self.classes_, order
                plans[name] = plan_frame(self.kernels_[index], *scalings, *axes, top)
        return plans

    def to_torch(self) -> torch.nn.Module:
        """The combiner as a plain torch module.

        Returns
        -------
        torch.nn.Module
            A copy. It takes the members' table as a tensor, and gives what `predict_proba` gives.
        """
        from skens._export import to_torch

        return to_torch(self)

    def _torch_steps(self, method: str) -> list[torch.nn.Module]:
        """Modules that compute `transform`, or `predict_proba` if `method` is "predict"."""
        from skens.combine._torch import combiner_module

        return [combiner_module(self, probabilities=method == "predict")]

    def _places(self, index: int, labels: list[Any]) -> np.ndarray:
        """Where each label that `fit` saw for a member stands among its `labels` now."""
        own, numbers = list(self.member_labels_[index]), list(range(len(labels)))
        if len(own) == len(labels) and not _labels.missing(own, labels):
            return _labels.positions(own, labels)
        if len(own) == len(labels) and numbers in (own, labels):  # one side has no names
            return np.array(numbers)
        raise ValueError(
            f"Member {index} has the labels {preview(labels)}, but the combiner was fitted on "
            f"{preview(own)}. Give it the same members, in the same order."
        )

    def _columns_among(self, labels: dict[str, list[Any]]) -> np.ndarray:
        """Which columns of a table of these members make the table that `fit` saw."""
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
            columns[self._columns[index]] = starts[name] + self._places(index, labels[name])
        return columns

    def _checked(self, X: Any) -> Array:
        """The values of `X`, once its shape and names are known to be those that `fit` saw."""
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
        """The result for all chunks of `values`, in its library and on its device."""
        shape, like = (len(values), len(self.classes_)), as_float(values[:0])
        size, device = shape[0] * shape[1] * like.dtype.itemsize, getattr(like, "device", None)
        check_fits(size, device, "The result for these rows", "Give fewer rows at a time.")
        result = empty(shape, like)
        converged = np.ones(len(values), dtype=bool)
        with full_precision(like):
            for chunk, scored in self._scored(chunks, len(values)):
                scores, converged[chunk.rows] = scored
                scores = scores if self._order is None else scores[:, self._order]
                result[chunk.rows] = as_type(scores, result)
        if not converged.all():
            self._warn_unconverged(converged)
        return result

    def _scored(self, chunks: Iterable[Chunk], n_rows: int) -> Iterator[tuple[Chunk, Combined]]:
        if not self.verbose or n_rows == 1:
            yield from ((chunk, self._scores(chunk)) for chunk in chunks)
            return
        with rows_bar(self, n_rows) as bar:
            yield from ((chunk, self._reported_scores(chunk, bar.update)) for chunk in chunks)

    def _reported_scores(self, chunk: Chunk, advance: Callable[[int], Any]) -> Combined:
        """`_scores`, which also tells `advance` each number of rows that is done."""
        scored = self._scores(chunk)
        advance(len(scored.scores))
        return scored

    def _warn_unconverged(self, converged: np.ndarray) -> None:
        """Tell of the rows that an iteration did not finish."""

    def _decide(self, scores: Array) -> Array:
        if not self._exclusive:
            return (scores > as_type(self._threshold, scores)) * 1
        if isinstance(scores, torch.Tensor) and self.classes_.dtype.kind in "biuf":
            return torch.tensor(self.classes_, device=scores.device)[scores.argmax(1)]
        return self.classes_[to_numpy(scores).argmax(axis=1)]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns: the labels in `classes_`, as text."""
        check_is_fitted(self)
        check_input_features(self, input_features)
        return np.array([str(label) for label in self.classes_], dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "kernels_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.target_tags.required = self._learns
        tags.classifier_tags.poor_score = True  # on raw features, which it is not made for
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
