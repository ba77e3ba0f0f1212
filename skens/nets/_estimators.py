"""skorch nets with good defaults."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNetClassifier, NeuralNetRegressor
from torch import nn

from skens._data._data import Data
from skens._data._loaders import piece_by_piece
from skens._training._batches import Batches
from skens._training._head import Head, primary
from skens._training._skorch import scale_targets
from skens._utils._checks import check_option
from skens._utils._docs import documented
from skens._utils._quantiles import LEVELS, check_levels, interval_levels, to_levels, variance_of
from skens._utils._typing import ArrayLike, InputLike, TensorTree
from skens.nets import _defaults
from skens.nets._base import BaseNet, ModuleLike, with_inherited_parameters
from skens.nets._distributions import check_distribution, normal_loss, quantile_loss
from skens.nets._modules import MLP
from skens.nets._predict import predict_moments

_PARTS = {
    "module": """
module : torch module (class or instance), default=skens.nets.MLP
    `MLP` and `SoftTree` are sized from the data. An instance is copied, with its weights.
""",
    "encode": """
encode : bool or "auto", default="auto"
    Whether a data frame or 2-D array goes through a `TableEncoder` and a `TableEmbedding`, so that
    it may hold categories, dates, text and missing values. "auto" does so for `MLP` and `SoftTree`.
    With True, a module class that takes `n_inputs` or `n_outputs` is given them.
max_bins : int or "auto", default="auto"
    The most bins in the embedding's piecewise-linear functions of a number. More bins follow
    sharper changes; 0 leaves those functions out. "auto" is 16 to 64, by the number of rows.
scale_penalty : float or "auto", default="auto"
    The L1 penalty on the embedding's scale for each feature. A higher one suits a table in which
    few columns matter. "auto" falls with the number of rows.
""",
    "training": """
optimizer : torch optimizer class, default=torch.optim.AdamW
    Unless `optimizer__weight_decay` is given, the weight decay of an `MLP` is set from the data and
    stored in `weight_decay_`. Other modules get none, which makes AdamW plain Adam.
lr : float or "auto", default="auto"
    The highest learning rate. "auto" is 0.01 for `MLP` (less for layers wider than 128), 0.03 for
    `SoftTree` and 0.003 for other modules.
lr_schedule : {"auto", "cosine", "linear", "constant"}, default="auto"
    "cosine" lowers the rate to zero over the training, step by step, and "linear" does so after a
    short warm-up. In `fit`, and unless there is an `LRScheduler` callback, "auto" is "linear" for
    `MLP` and `SoftTree` with ``lr="auto"``, and otherwise "cosine".
max_epochs : int or "auto", default="auto"
    "auto" depends on the number of rows, and is stored in `max_epochs_`; in `partial_fit` it is one
    epoch.
early_stopping : bool or "auto", default="auto"
    Whether `fit` uses built-in early stopping, which is for `MLP` and `SoftTree`: they hold rows
    out, stop when their loss on those no longer falls, and keep the weights of their best epoch.
    "auto" does so if `max_epochs` is "auto".
batch_size : int or "auto", default="auto"
    "auto" depends on the number of rows, and is stored in `batch_size_`.
train_split : callable or scikit-learn splitter, optional
    The validation rows, such as ``skorch.dataset.ValidSplit(5)`` or ``TimeSeriesSplit()``. By
    default only built-in early stopping holds rows out: a tenth, if there are at least 100.
""",
    "attributes": """
encoder_ : TableEncoder
    The fitted encoder, if the input is encoded.
best_epoch_ : int
    The epoch whose weights were kept, counted from 1. Only with built-in early stopping.
held_out_rows_ : ndarray
    The positions in `X` of the validation rows of built-in early stopping.
""",
    "rest": """
predict_dtype : {"auto", "float32", "float64"}, default="auto"
    The type in which the module predicts. "auto" is float64 for a small dense module on a CPU, so
    that a row's result is the same in any batch, and otherwise the module's own. "float32" is
    faster, and gives probabilities in float32. It can be set after `fit`.
random_state : int or RandomState, optional
    Seeds the weights, the split, the order of the rows and dropout.
verbose : int, default=0
    1 prints a line for each epoch.
**kwargs
    Any other parameter of `skorch.NeuralNet`, such as `callbacks`, `device` or
    `module__hidden_sizes`. Rows are shuffled unless `iterator_train__shuffle` is False.
""",
}


@documented(_PARTS)
@with_inherited_parameters
class NetClassifier(BaseNet, NeuralNetClassifier):
    """A skorch classifier that needs no tuning, and takes any labels, types and weights.

    Parameters
    ----------
    {module}
    {encode}
    criterion : torch criterion or "auto", default="auto"
        "auto" is the cross-entropy that fits what the module returns: logits, probabilities or
        log-probabilities, for classes, for one binary output or for independent labels.
    {training}
    class_weight : dict or "balanced", optional
        The weight of each class in the loss.
    classes : array-like, optional
        All labels, where `y` may lack some.
    {rest}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skens import NetClassifier
    >>> iris = load_iris()
    >>> net = NetClassifier(random_state=0).fit(iris.data, iris.target_names[iris.target])
    >>> net.predict(iris.data[:1])
    array(['setosa'], dtype='<U10')
    """

    def __init__(
        self,
        module: ModuleLike = MLP,
        *,
        class_weight: dict | list[dict] | str | None = None,
        classes: ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, classes=classes, **kwargs)
        self.class_weight = class_weight

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted. For multi-label `y`, the numbers of its columns."""
        return self.classes_inferred_

    def _scored_targets(self, extract: Callable[[Any], Any], y: Any) -> Any:
        y = extract(y)
        if self._label_type is not None or y is None or np.size(y) != len(y):
            return y
        numbers = np.ravel(y)  # mixed labels have no class
        return self.classes_[numbers.astype(np.intp)] if not (numbers % 1).any() else y

    def _adapt_to(self, data: Data, *, resume: bool, partial: bool) -> Data:
        self.classes_inferred_: Any = data.classes
        self._label_type = data.labels.dtype if data.task == "multilabel" else None
        data = super()._adapt_to(data, resume=resume, partial=partial)
        return data.weighted_by_class(self.class_weight)

    def partial_fit(
        self,
        X: InputLike,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> NetClassifier:
        """Train further, as `fit` does. The first call takes all labels in `classes`."""
        return self._fit((X, y, sample_weight, groups), classes, partial=True)

    def predict_proba(self, X: InputLike) -> np.ndarray:
        """Predict probabilities, of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._predict(X)

    def predict(self, X: InputLike) -> np.ndarray:
        """Predict the most probable label, or for multi-label `y` the labels above 0.5."""
        proba = self.predict_proba(X)
        if self._label_type is not None:
            return (proba > 0.5).astype(self._label_type)
        return self.classes_[proba.argmax(axis=1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@documented(_PARTS)
@with_inherited_parameters
class NetRegressor(BaseNet, NeuralNetRegressor):
    """A skorch regressor that needs no tuning, for scalar or vector targets of any scale.

    Parameters
    ----------
    {module}
    distribution : {"normal", "quantile"}, optional
        What the net predicts beside each mean, for `predict_quantiles`, `predict_interval` and
        ``predict(X, return_std=True)``. For k targets the module returns the k means, and then raw
        outputs r. With "normal" there are k, for the standard deviations ``softplus(r) + 0.001``.
        With "quantile" there is one for each target and level, from which the net makes quantiles
        that can't cross. All are those of the scaled targets.
    levels : array-like, optional
        With "quantile": the levels that are learned, at least two. By default 13 from 0.01 to
        0.99, or as many as a module of your own has outputs for.
    variance_factor : float or "auto", default="auto"
        With "normal": the factor on the predicted variances. A net learns them from its
        errors on the training rows, which are smaller than those on new rows. "auto" allows for
        that with `MLP` and `SoftTree`, by up to 3 where there are few rows for each feature. It is
        1 with built-in early stopping, and for other modules. It is stored in `variance_factor_`.
    {encode}
    criterion : torch criterion or "auto", default="auto"
        The loss, on the scaled targets. "auto" is `MSELoss`. With "normal" it is
        `GaussianNLLLoss`, whose arguments a criterion of your own must then take. "quantile" has
        the pinball loss and a squared error for the mean, and takes no other.
    {training}
    scale_target : bool or "auto", default="auto"
        Whether the module learns standardised targets. Predictions are in `y`'s units either way.
        "auto" scales them unless the module is an instance, which may be pretrained, or the
        criterion may depend on the units, as all but `MSELoss`, `L1Loss` and `GaussianNLLLoss` may.
    {rest}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from skens import NetRegressor
    >>> X = np.linspace(-2, 2, 200)[:, None]
    >>> y = 1e9 + 1e3 * X[:, 0] ** 2
    >>> NetRegressor(random_state=0).fit(X, y).score(X, y) > 0.99
    True
    """

    levels: ArrayLike | None = None
    _lowest: ArrayLike = -np.inf  # of each target's quantiles: 0 if it was never negative

    def __init__(
        self,
        module: ModuleLike = MLP,
        *,
        distribution: str | None = None,
        levels: ArrayLike | None = None,
        variance_factor: float | str = "auto",
        scale_target: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(module, **kwargs)
        self.distribution = distribution
        self.levels = levels
        self.variance_factor = variance_factor
        self.scale_target = scale_target

    def _adapt_to(self, data: Data, *, resume: bool, partial: bool) -> Data:
        check_option("scale_target", self.scale_target, ["auto", True, False])
        check_distribution(self)
        if self.distribution == "normal":
            earlier = getattr(self, "variance_factor_", 1.0)
            automatic = self.variance_factor == "auto"
            self.variance_factor_: float = earlier if automatic else float(self.variance_factor)
        return super()._adapt_to(data, resume=resume, partial=partial)

    def _prepare_training(self, data: Data, rows: np.ndarray, held_out: Batches | None) -> None:
        super()._prepare_training(data, rows, held_out)
        lowest = np.where(data.y[data.nonzero_rows()].min(axis=0) >= 0, 0, -np.inf)
        self._lowest = np.minimum(lowest, self._lowest) if hasattr(self, "target_mean_") else lowest
        if not hasattr(self, "target_mean_"):
            # Without early stopping, folds share the scaling so that they can share a stack.
            y = data.y[data.nonzero_rows(None if held_out is None else rows)]
            self._flat_target = data.labels.ndim == 1
            self.target_mean_, self.target_scale_ = self._target_scaling(y)

    def _size_module(self, data: Data, batches: Batches) -> None:
        super()._size_module(data, batches)
        if not (self.distribution and self._sized_arguments()):
            return
        if self.distribution == "quantile":
            self.module_sizes_["n_outputs"] *= 1 + np.size(
                LEVELS if self.levels is None else self.levels
            )
            return
        self.module_sizes_["n_outputs"] *= 2
        if not self._sizes_module():
            return
        units = _defaults.hidden_units(self.module, self.get_params_for("module"))
        encoded = hasattr(self, "encoder_")
        size = data.inputs.row_size if encoded else self.module_sizes_["n_inputs"], units
        if hasattr(self, "weight_decay_"):
            self.weight_decay_ *= _defaults.decay_factor_for_variances(*size)
        # A net that stops early has not yet shrunk its variance to its training errors.
        if self.variance_factor == "auto" and not (self._partial or self._stopping):
            n_rows = len(data.nonzero_rows())
            decay = self.get_params_for("optimizer").get("weight_decay", 0.0)
            self.variance_factor_ = _defaults.variance_factor(n_rows, *size, decay)

    def _optimizer_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super()._optimizer_defaults(given)
        if self.distribution and defaults.get("weight_decay") and "weight_decay" not in given:
            # Decay on the biases would pull every variance toward that of y.
            defaults["param_groups"] = [("*.bias", {"weight_decay": 0.0})]
        return defaults

    def _target_scaling(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled, criterion = self.scale_target, self.criterion
        if scaled == "auto":
            kind = criterion if isinstance(criterion, type | str) else type(criterion)
            unitless = kind in ("auto", nn.MSELoss, nn.L1Loss, nn.GaussianNLLLoss)
            scaled = unitless and not isinstance(self.module, nn.Module)
        if not scaled:
            return np.zeros(y.shape[1]), np.ones(y.shape[1])
        mean = y.mean(axis=0)
        constant = np.ptp(y, axis=0) <= 1e-14 * np.abs(mean)
        scale = np.where(constant, 1e-3 * np.where(mean == 0, 1.0, np.abs(mean)), y.std(axis=0))
        # A boosted member predicts a term of a sum, which includes the mean already.
        return np.zeros_like(mean) if hasattr(self, "_uncentered") else mean, scale

    def get_loss(
        self, y_pred: TensorTree, y_true: TensorTree, X: TensorTree = None, training: bool = False
    ) -> torch.Tensor:
        """Compute the criterion on the scaled targets."""
        y = scale_targets(self, torch.as_tensor(y_true, device=self.device))
        y = y.to(primary(y_pred).dtype)
        if not self.distribution:
            return self.criterion_(y_pred, y)
        if self.distribution == "quantile":
            return quantile_loss(self.criterion_, primary(y_pred), y, self.head_["levels"])
        return normal_loss(self.criterion_, primary(y_pred), y)

    def partial_fit(
        self,
        X: InputLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        classes: None = None,  # metadata routing fails without it, since skorch 1.4 names it
    ) -> NetRegressor:
        """Train further, as `fit` does. The first call sets the targets' scale."""
        check_option("classes", classes, [None])
        return self._fit((X, y, sample_weight, groups), None, partial=True)

    @property
    def predict_proba(self) -> NoReturn:
        """Not available. skorch defines it for all nets, which would mislead scikit-learn."""
        raise AttributeError("NetRegressor has no predict_proba. Use predict.")

    def predict(self, X: InputLike, return_std: bool = False) -> np.ndarray | tuple:
        """Predict targets, in the shape and units of the `y` given to `fit`.

        With `return_std`, which needs a `distribution`, return the predictions and the
        standard deviations of the noise.
        """
        check_option("return_std", return_std, [False, True])
        if not return_std:
            return self._shaped(self._predict(X))
        mean, spread, levels = self._spread(X, "return_std=True needs a variance")
        variance = variance_of(spread, levels) if levels else spread[..., 0]
        return self._shaped(mean), self._shaped(np.sqrt(variance))

    def predict_quantiles(self, X: InputLike, levels: ArrayLike) -> np.ndarray:
        """Predict quantiles, of shape (n_samples, n_levels) or (n_samples, n_targets, n_levels).

        They need a `distribution`, and are the net's own. Those of an ensemble are calibrated.
        """
        wanted = check_levels(levels)
        mean, spread, own = self._spread(X, "Quantiles need a distribution")
        if own:
            quantiles = spread @ to_levels(own, wanted)
        else:
            quantiles = mean[..., None] + np.sqrt(spread) * ndtri(wanted)
        quantiles = np.maximum(quantiles, np.reshape(self._lowest, (-1, 1)))
        return quantiles[:, 0] if quantiles.shape[1] == 1 else quantiles

    def predict_interval(self, X: InputLike, confidence_level: float = 0.9) -> np.ndarray:
        """Predict the two quantiles that bound a central interval. They are not calibrated."""
        return self.predict_quantiles(X, interval_levels(confidence_level))

    def _spread(self, X: InputLike, need: str) -> tuple[np.ndarray, np.ndarray, tuple[float, ...]]:
        """The means, each target's variance or quantiles on a third axis, and their levels."""
        check_is_fitted(self, "head_")
        if not (head := Head(**self.head_)).has_spread:
            raise ValueError(
                f"{need}, but the net was fitted without one. Fit it with distribution='normal' "
                "or 'quantile', or in a VotingRegressor."
            )
        moments = piece_by_piece(lambda piece: predict_moments(self, self._inputs(piece)), X)
        mean, rest = np.hsplit(moments, [len(self.target_mean_)])
        return mean, rest.reshape(*mean.shape, -1), head.levels

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._flat_target else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
