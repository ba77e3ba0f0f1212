"""What a regressor's members predict beyond the mean: variances and quantiles."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from skens._data._inputs import Inputs
from skens._training._foreign import unfrozen
from skens._training._head import Head
from skens._training._skorch import overridden
from skens._utils._quantiles import LEVELS, to_levels, variance_of
from skens.combine import RegressionCombiner
from skens.combine._merging import merge
from skens.ensemble._aggregation import pools_predictions
from skens.ensemble._members import Members, Rows
from skens.ensemble._stacked import Form
from skens.nets import NetRegressor
from skens.nets._predict import Overrides, predict_moments

NORMAL_QUANTILES = ndtri(LEVELS)


class Distribution(NamedTuple):
    """A prediction for some rows. A model that gives only a mean has None for the rest."""

    mean: np.ndarray  # of shape (rows, targets)
    variance: np.ndarray | None = None  # of the noise
    offsets: np.ndarray | None = None  # the quantiles at `LEVELS` less the mean, on a third axis


def gives_variance(model: BaseEstimator) -> bool:
    """Whether a fitted regressor's `predict` can do what `return_std` asks."""
    model = unfrozen(model)
    if isinstance(model, Pipeline):
        return gives_variance(model[-1])
    if isinstance(model, NetRegressor) and not Head(**model.head_).has_spread:
        return False
    if hasattr(model, "_sums_scores") and not pools_predictions(model):
        return gives_variance(getattr(model, "final_estimator_", None))
    return model is not None and "return_std" in inspect.signature(model.predict).parameters


def moments(model: BaseEstimator, inputs: Inputs, rows: Rows, overrides: Overrides) -> np.ndarray:
    """The means of a model that gives a variance, and then the variances or a net's quantiles."""
    if _is_stock_net(model):
        return predict_moments(model, inputs, rows, overrides)
    model, X = unfrozen(model), inputs.subset(rows)
    while isinstance(model, Pipeline):  # with metadata routing, it would not pass return_std on
        model, X = unfrozen(model[-1]), model[:-1].transform(X) if len(model) > 1 else X
    mean, std = (np.asarray(part, np.float64) for part in model.predict(X, return_std=True))
    return np.column_stack([mean, std**2])


def _is_stock_net(model: BaseEstimator) -> bool:
    return isinstance(model, NetRegressor) and not overridden(model, ["predict"])


def distribution_of(
    model: BaseEstimator, output: np.ndarray, n_targets: int, *, offsets: bool = True
) -> Distribution:
    """Read what `moments` or `predict` gave. The `offsets` may be left out, to save memory."""
    mean, rest = output[:, :n_targets], output[:, n_targets:]
    if not rest.size:
        return Distribution(mean)
    if not (_is_stock_net(model) and (levels := Head(**model.head_).levels)):
        normal = np.sqrt(rest)[..., None] * NORMAL_QUANTILES if offsets else None
        return Distribution(mean, rest, normal)
    own = rest.reshape(*mean.shape, -1) - mean[..., None]
    common = own @ to_levels(levels, LEVELS) if offsets else None
    return Distribution(mean, variance_of(own, levels), common)


def predict_alone(members: Members, model: BaseEstimator, inputs: Inputs, rows: Rows) -> np.ndarray:
    """One estimator's `moments`, or its predictions if it has no more."""
    if members.task == "regression" and gives_variance(model):
        return moments(model, inputs, rows, members.overrides)
    return members.predict_one(model, inputs, rows)


def predict_each(
    members: Members, inputs: Inputs, rows: Rows, *, offsets: bool = True
) -> list[Distribution]:
    """The distribution of each of `estimators_`."""
    alone = functools.partial(predict_alone, members)
    pairs = zip(
        members.estimators, members.outputs(inputs, rows, alone, Form(moments=True)), strict=True
    )
    return [distribution_of(*pair, members.n_outputs, offsets=offsets) for pair in pairs]


def mean_of_folds(folds: Iterable[Distribution]) -> Distribution:
    """One member's distribution, from those of its folds."""
    parts = zip(*folds, strict=True)
    return Distribution(*(None if part[0] is None else np.mean(part, axis=0) for part in parts))  # type: ignore[arg-type]


def merged(members: Members, each: list[Distribution]) -> Distribution:
    """The ensemble's distribution, from each member's. A member abstains where it is NaN.

    The quantiles are merged by the combiner's method. A member that has none takes the shape of the
    others around its own mean.
    """
    aggregation = members.ensemble._aggregation()
    mean, weights = aggregation.combine(np.hstack([one.mean for one in each])), aggregation.weights
    giving = [i for i, one in enumerate(each) if one.offsets is not None and weights[i]]
    if not giving:
        return Distribution(mean)
    variance = _merge([each[i].variance for i in giving], weights[giving], "mean")
    shared = _merge([each[i].offsets for i in giving], weights[giving], "mean")
    combiner = members.combiner
    if not isinstance(combiner, RegressionCombiner) or combiner.method == "mean":
        return Distribution(mean, variance, shared)
    quantiles = [
        one.mean[..., None] + (shared if one.offsets is None else one.offsets) for one in each
    ]
    return Distribution(
        mean, variance, _merge(quantiles, weights, combiner.method) - mean[..., None]
    )


def _merge(parts: list, weights: np.ndarray, method: str) -> np.ndarray:
    """Merge arrays of shape (rows, targets) or (rows, targets, levels)."""
    blocks = torch.from_numpy(np.stack(parts, axis=2, dtype=np.float64)).flatten(0, 1)
    normal = torch.from_numpy(NORMAL_QUANTILES) if method == "pool" else None
    blocks = blocks.reshape(len(blocks), len(parts), -1)
    found = merge(blocks, torch.tensor(weights), method, known=normal, wanted=normal)
    return found.numpy().reshape(parts[0].shape)
