"""`RegressionCombiner`, which merges point or quantile forecasts."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skens._data._data import Data, read_data
from skens._export._parts import Exported, Formula, check_not_overridden, first_column
from skens._utils._checks import check_option, fresh_fit
from skens._utils._features import check_features, check_input_features
from skens._utils._quantiles import check_levels, interval_levels
from skens._utils._typing import Array, ArrayLike, Labels, MatrixLike
from skens.combine._forecast_table import ForecastLayout, read_layout
from skens.combine._forecast_weights import fit_weights
from skens.combine._layout import Member
from skens.combine._merging import Merging
from skens.combine._params import checked_weights
from skens.combine._table import as_table
from skens.combine._targets import in_order_of
from skens.transport._arrays import as_float, to_numpy


@dataclass(eq=False, repr=False)
class RegressionCombiner(RegressorMixin, TransformerMixin, BaseEstimator):
    """Merge regressors' point forecasts, or their quantiles by the Wasserstein barycenter.

    `X` has a column for each member's point forecast. For quantiles, its columns are
    ``(member, level)``, as `DataFrame.pivot` gives them, or ``member__level``. Members may give
    different levels. A member abstains on a row in which all its columns are NaN.

    Parameters
    ----------
    method : {"mean", "median", "pool"}, default="mean"
        "mean" averages the quantile functions, which is the W₂ barycenter. "median" takes their
        median, the W₁ barycenter, which one poor member can't spoil. "pool" is the mixture of the
        distributions, which is wider where the members disagree.
    weights : array-like of shape (n_members,), or dict or Series by member name, optional
        The members' weights, scaled to sum to 1. Equal by default.
    tune : bool, default=False
        Fit the weights to `y`, by the squared error or the pinball loss. With few rows they stay
        near `weights`. `X` must come from rows that the members were not trained on.
    levels : array-like of shape (n_levels,), optional
        For an array or tensor of quantiles: the levels of each member's columns.

    Attributes
    ----------
    member_names_ : list
        The members' names in the columns of `X`, or None for each.
    levels_ : ndarray of shape (n_levels,) or None
        The levels that any member gives, sorted. None for point forecasts.
    weights_ : ndarray of shape (n_members,)
        The members' weights, which sum to 1.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they had any.

    Examples
    --------
    >>> import pandas as pd
    >>> from skens import RegressionCombiner
    >>> columns = pd.MultiIndex.from_product([["a", "b", "c"], [0.1, 0.5, 0.9]])
    >>> table = pd.DataFrame([[8, 10, 12, 9, 12, 18, 40, 50, 60]], columns=columns)
    >>> RegressionCombiner("mean").fit_transform(table)
    array([[19., 24., 30.]])
    >>> RegressionCombiner("median").fit(table).predict_interval(table, confidence_level=0.8)
    array([[ 9., 18.]])
    """

    method: str = "mean"
    weights: ArrayLike | Mapping[Hashable, float] | None = None
    tune: bool = False
    _: KW_ONLY
    levels: ArrayLike | None = None

    @fresh_fit
    def fit(
        self,
        X: MatrixLike | torch.Tensor,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> RegressionCombiner:
        """Read the layout of `X`, and with `tune` fit the weights.

        Parameters
        ----------
        X : array, DataFrame or tensor of shape (n_samples, n_columns) or (n_samples, n_members, N)
            The members' forecasts, side by side.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), optional
            The observed values, which `tune` needs. For several targets, each member has a point
            forecast for each.
        sample_weight : array-like of shape (n_samples,), optional
            Sample weights for `tune`. A weight of 2 counts as two rows.

        Returns
        -------
        self
        """
        self._check_params()
        if y is None and self.tune:
            raise ValueError(
                f"With tune=True, {type(self).__name__} requires y to be passed, but the target y "
                "is None. Give the observed values."
            )
        if y is None and sample_weight is not None:
            raise ValueError("sample_weight is given, but y is not. Give both, or neither.")
        if self.tune:
            y, sample_weight = in_order_of(X, y), in_order_of(X, sample_weight, "sample_weight")
        table, data = as_table(X, self), None
        check_features(self, table.values.shape[1], table.flat_names, reset=True)
        if y is not None:
            rows, name = np.zeros((len(table.values), 1)), type(self).__name__
            weights = None if sample_weight is None else to_numpy(sample_weight)
            data = read_data(rows, y, weights, classify=False, whom=name)
        layout = read_layout(table, self.levels, 1 if data is None else data.n_outputs)
        self._fit_layout(layout, data, table.values)
        if data is None:
            self._lowest = None if (table.sample()[1] < 0).any() else 0.0
        return self

    def _check_params(self) -> None:
        check_option("method", self.method, ["mean", "median", "pool"])
        check_option("tune", self.tune, [False, True])

    def _fit_layout(self, layout: ForecastLayout, data: Data | None, values: Array) -> None:
        """Fit to a table of a known layout. Without its `values`, the weights stay untuned."""
        n_targets = len(layout.columns[0]) if layout.levels is None else 1
        if data is not None and data.n_outputs != n_targets:
            raise ValueError(
                f"y has {data.n_outputs} targets, but the members forecast {n_targets}. Quantiles "
                "are for one target; give each target a row of its own, or a combiner."
            )
        self.member_names_, self._columns, self._levels = layout
        self.levels_ = np.unique(np.concatenate(layout.levels)) if layout.levels else None
        members = [Member(n, None, c) for n, c in zip(layout.names, layout.columns, strict=True)]
        self.weights_ = checked_weights(self.weights, members)
        self._flat = n_targets == 1 and (data is None or data.labels.ndim == 1)
        self._lowest = 0.0 if data is not None and data.y.min() >= 0 else None
        if self.tune and data is not None and values is not None:
            counts = np.ones(len(data)) if data.weights is None else data.weights
            table, merging = to_numpy(as_float(values)), self._merging(self.levels_)
            with warnings.catch_warnings():  # `transform` warns of crossed quantiles
                warnings.simplefilter("ignore")
                self.weights_ = fit_weights(merging, self.levels_, table, data.y, counts)

    def transform(self, X: MatrixLike | torch.Tensor) -> Array:
        """Merge the forecasts.

        Returns
        -------
        array or tensor of shape (n_samples, n_levels) or (n_samples, n_targets)
            The quantiles at `levels_`, or else the point forecasts. A tensor gives a tensor on its
            device, with gradients.
        """
        values = self._checked(X)
        return self._merging(self.levels_).apply(values)

    def predict(self, X: MatrixLike | torch.Tensor) -> Array:
        """The merged point forecast or the merged distribution's mean, in the shape of `y`."""
        values = self._checked(X)
        result = self._merging(None).apply(values)
        return result[:, 0] if self._flat else result

    def predict_quantiles(self, X: MatrixLike | torch.Tensor, levels: ArrayLike) -> Array:
        """The merged quantiles at any `levels`, of shape (n_samples, n_levels).

        Between and beyond a member's own levels, its quantiles follow a normal distribution's.
        """
        values = self._checked(X)
        return self._merging(check_levels(levels)).apply(values)

    def predict_interval(
        self, X: MatrixLike | torch.Tensor, confidence_level: float = 0.9
    ) -> Array:
        """The merged distribution's central interval, of shape (n_samples, 2).

        It is not calibrated, so it covers no better than the members' forecasts allow.
        """
        return self.predict_quantiles(X, interval_levels(confidence_level))

    def score(
        self, X: MatrixLike | torch.Tensor, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """The R² of `predict`."""
        y, sample_weight = in_order_of(X, y), in_order_of(X, sample_weight, "sample_weight")
        return r2_score(to_numpy(y), to_numpy(self.predict(X)), sample_weight=sample_weight)

    def to_torch(self, levels: ArrayLike | None = None) -> torch.nn.Module:
        """Export the combiner as a plain torch module, which takes the table as a tensor.

        It gives what `predict` gives, or with `levels` what `predict_quantiles` gives.
        """
        check_is_fitted(self)
        if levels is None:
            return Exported(self._torch_steps("predict")).eval()
        check_not_overridden(self, ["predict_quantiles"])
        return Exported([self._merging(check_levels(levels)).to_module(self._width)]).eval()

    def get_feature_names_out(self, input_features: Labels | None = None) -> np.ndarray:
        """The names of `transform`'s columns: the levels or the targets' numbers, as text."""
        check_is_fitted(self)
        check_input_features(self, input_features)
        names = range(len(self._columns[0])) if self.levels_ is None else self.levels_.tolist()
        return np.array(list(map(str, names)), dtype=object)

    @property
    def _learns(self) -> bool:
        return bool(self.tune)

    @property
    def _layout(self) -> ForecastLayout:
        return ForecastLayout(self.member_names_, self._columns, self._levels)

    @property
    def _width(self) -> int:
        return getattr(self, "n_features_in_", sum(map(len, self._columns)))

    def _merging(self, levels: np.ndarray | None) -> Merging:
        if levels is not None and self.levels_ is None:
            raise ValueError(
                "Quantiles need a table of quantiles, but fit saw point forecasts. Name the "
                "columns (member, level), or set levels. To merge an ensemble's members, give it "
                "this as combiner=, and call its own predict_interval."
            )
        merging = Merging.of(self._layout, self.method, self.weights_, levels)
        # Only what is extrapolated can fall below the members' own quantiles.
        extrapolates = levels is not None and any(
            levels.min() < each[0] for each in self._levels or ()
        )
        return merging._replace(lowest=self._lowest if extrapolates else None)

    def _checked(self, X: MatrixLike | torch.Tensor) -> Array:
        check_is_fitted(self)
        table = as_table(X, self)
        if table.depth not in (None, len(self._columns[0])):
            raise ValueError(
                f"X has a last axis of {table.depth}, but fit saw {len(self._columns[0])} columns "
                "for each member. Give the axes as (samples, members, levels)."
            )
        check_features(self, table.values.shape[1], table.flat_names, reset=False)
        return table.values

    def _torch_steps(self, method: str) -> list[torch.nn.Module]:
        check_not_overridden(self, [method])
        module = self._merging(self.levels_ if method == "transform" else None)
        flat = method == "predict" and self._flat
        return [module.to_module(self._width), *[Formula(first_column)] * flat]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = bool(self.tune)
        tags.target_tags.multi_output = True
        tags.regressor_tags.poor_score = True  # on raw features, which it is not made for
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
