"""scikit-learn's numeric transformers as modules."""

from __future__ import annotations

from collections import UserList
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import decomposition, preprocessing
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from torch import Tensor

from skens._export._parts import Formula, check_not_overridden, check_width, refusal, unscale
from skens._export._sklearn import affine_module
from skens._utils._typing import ArrayLike

_SCALERS = (
    *(preprocessing.StandardScaler, preprocessing.RobustScaler),
    *(preprocessing.MaxAbsScaler, preprocessing.MinMaxScaler),
)
_UFUNCS = ("abs", "exp", "expm1", "log", "log1p", "sqrt", "square")  # named alike in torch
_ADVICE = "Export the steps after it, as with pipeline[1:], and give them its output"


def transformer_module(step: BaseEstimator) -> Formula:
    """A fitted step's `transform`. Types must match exactly, since a subclass may do anything."""
    kind = type(step)
    if kind in _SCALERS:
        (shift, scale), bounds = _scaling(step), getattr(step, "feature_range", (-1, 1))
        limits = list(map(float, bounds)) if getattr(step, "clip", False) else []
        return Formula(_scale, step.n_features_in_, limits, shift=shift, scale=scale)
    if kind in (decomposition.PCA, decomposition.TruncatedSVD):
        return _projection(step)
    if kind is preprocessing.Normalizer:
        return Formula(_normalize, getattr(step, "n_features_in_", None), step.norm)
    if kind is preprocessing.FunctionTransformer:
        return _function(step, step.func, step.kw_args)
    if kind is preprocessing.OneHotEncoder:
        return _encoder(step)
    if kind is SimpleImputer:
        return _imputer(step)
    if isinstance(step, SelectorMixin):
        check_not_overridden(step, ["transform", "_transform"])
        return columns_module(step.n_features_in_, step.get_support(indices=True))
    raise refusal(step, "it is none of the transformers that have a form in torch", _ADVICE)


def inverse_module(step: BaseEstimator) -> Formula:
    """The `inverse_transform` of what transforms a regressor's targets."""
    if type(step) is preprocessing.FunctionTransformer:
        return _function(step, step.inverse_func, step.inv_kw_args)
    if type(step) not in _SCALERS:
        fix = "Export regressor_, and transform its output back yourself"
        raise refusal(step, "its inverse has no form in torch", fix)
    shift, scale = _scaling(step)
    return Formula(unscale, shift=shift, scale=scale)


def columns_module(width: int | None, columns: np.ndarray) -> Formula:
    """Some of a matrix's columns."""
    return Formula(_take, width, columns=columns)


def positions(step: ColumnTransformer, columns: Any) -> np.ndarray:
    """Where the columns lie that one of the `transformers_` gets."""
    places = pd.Series(range(step.n_features_in_), getattr(step, "feature_names_in_", None))
    columns = columns.data if isinstance(columns, UserList) else columns  # which warns if read
    keys = [columns.start, columns.stop] if isinstance(columns, slice) else np.ravel(columns)
    named = any(isinstance(key, str) for key in keys)
    return np.atleast_1d(
        (places.loc if named else places.iloc)[keys if np.ndim(columns) else columns]
    )


def _take(x: Tensor, width: int | None, columns: Tensor) -> Tensor:
    check_width(x, width)
    return x.index_select(1, columns)


def _scaling(scaler: BaseEstimator) -> tuple[ArrayLike, ArrayLike]:
    """What a scaler subtracts, and what it divides by."""
    shift, scale = getattr(scaler, "center_", None), scaler.scale_
    if type(scaler) is preprocessing.StandardScaler and scaler.with_mean:
        shift = scaler.mean_
    elif type(scaler) is preprocessing.MinMaxScaler:
        scale = 1 / scale.astype(np.float64)
        shift = -scaler.min_ * scale
    return [0.0] if shift is None else shift, [1.0] if scale is None else scale


def _scale(x: Tensor, width: int, limits: list[float], shift: Tensor, scale: Tensor) -> Tensor:
    check_width(x, width)
    x = (x - shift) / scale
    return x.clamp(limits[0], limits[1]) if limits else x


def _projection(step: BaseEstimator) -> Formula:
    axes = step.components_.astype(np.float64)
    if getattr(step, "whiten", False):
        spreads = np.sqrt(step.explained_variance_)
        axes = axes / spreads.clip(min=np.finfo(spreads.dtype).eps)[:, None]
    return affine_module("identity", axes, -axes @ getattr(step, "mean_", np.zeros(axes.shape[1])))


def _normalize(x: Tensor, width: int | None, norm: str) -> Tensor:
    check_width(x, width)
    if norm == "l2":
        size = (x * x).sum(1, keepdim=True).sqrt()
    else:
        size = x.abs().sum(1, keepdim=True) if norm == "l1" else x.abs().amax(1, keepdim=True)
    return x / torch.where(size > 0, size, 1.0)


def _function(step: BaseEstimator, function: object, options: dict | None) -> Formula:
    if function is None:
        return Formula(_elementwise, "clone")
    names = [name for name in _UFUNCS if function is getattr(np, name)]
    if options or not names:
        raise refusal(step, f"its function is none of NumPy's {', '.join(_UFUNCS)}", _ADVICE)
    return Formula(_elementwise, names[0])


def _elementwise(x: Tensor, name: str) -> Tensor:
    if name == "expm1":  # which the TorchScript exporter lacks; this is as exact near 0
        return torch.tanh(x / 2) * (x.exp() + 1)
    return getattr(torch, name)(x)


def _fits_float32(values: Iterable[object]) -> bool:
    """Whether these are numbers that a float32 tensor holds exactly."""
    numbers = pd.Series(list(values), dtype=object).infer_objects().to_numpy()
    return numbers.dtype.kind in "biuf" and bool((numbers.astype(np.float32) == numbers).all())


def _encoder(step: BaseEstimator) -> Formula:
    if not all(map(_fits_float32, step.categories_)):
        raise refusal(step, "its categories are no numbers that a float32 tensor holds", _ADVICE)
    if any(group is not None for group in getattr(step, "infrequent_categories_", ())):
        raise refusal(step, "it groups infrequent categories", _ADVICE)
    sizes = list(map(len, step.categories_))
    columns, kept = np.repeat(np.arange(len(sizes)), sizes), np.ones(sum(sizes), dtype=bool)
    for column, dropped in enumerate(() if step.drop_idx_ is None else step.drop_idx_):
        if dropped is not None:
            kept[sum(sizes[:column]) + dropped] = False
    values = np.concatenate([column.astype(np.float64) for column in step.categories_])
    strict = step.handle_unknown == "error"
    arrays = {"columns": columns, "categories": values, "kept": np.flatnonzero(kept)}
    return Formula(_one_hot, len(sizes), strict, **arrays)


def _one_hot(
    x: Tensor, width: int, strict: bool, columns: Tensor, categories: Tensor, kept: Tensor
) -> Tensor:
    hits = (_take(x, width, columns) == categories).to(x.dtype)
    if strict:  # a graph can't raise
        hits = torch.where(hits.sum(1, keepdim=True) < width, torch.nan, hits)
    return hits.index_select(1, kept)


def _imputer(step: SimpleImputer) -> Formula:
    marker = None if pd.isna(step.missing_values) else step.missing_values
    values = pd.Series(step.statistics_).infer_objects().to_numpy()
    if values.dtype.kind not in "biuf" or not (marker is None or _fits_float32([marker])):
        raise refusal(step, "it reads or fills in what a float32 tensor does not hold", _ADVICE)
    values = values.astype(np.float64)
    # The names say which columns without any value were dropped, which depends on the release.
    flagged = np.zeros(0, int) if step.indicator_ is None else step.indicator_.features_
    drops = len(step.get_feature_names_out()) - len(flagged) < len(values)
    kept = np.flatnonzero(~np.isnan(values) | (not drops))
    columns = np.concatenate([kept, len(values) + flagged])
    marker = None if marker is None else [float(marker)]
    return Formula(_impute, marker=marker, values=values, columns=columns)


def _impute(x: Tensor, marker: Tensor | None, values: Tensor, columns: Tensor) -> Tensor:
    check_width(x, values.shape[0])
    missing = x.isnan() if marker is None else x == marker
    both = torch.cat([torch.where(missing, values, x), missing.to(x.dtype)], dim=1)
    return both.index_select(1, columns)
