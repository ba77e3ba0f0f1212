"""The base of both nets: skorch's, with defaults from the data and scikit-learn's conventions."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler, ProgressBar
from skorch.dataset import Dataset as SkorchDataset
from torch import nn
from torch.utils.data import DataLoader, Dataset

from skens._data._data import Data, read_data
from skens._data._hold_out import Fold
from skens._data._inputs import Inputs
from skens._data._loaders import is_streamed, piece_by_piece
from skens._data._targets import targets_and_predictions
from skens._table._frames import is_numeric_array
from skens._training._adapter import NetAdapter
from skens._training._batches import Batches, customizes_loader
from skens._training._divergence import undone_on_error
from skens._training._head import Head
from skens._training._jobs import Job
from skens._training._loop import train_group
from skens._training._plan import cosine
from skens._training._skorch import deep_copy, has_callback, overridden, temporarily
from skens._utils._checks import check_option, check_positive, fresh_fit, suggestion
from skens._utils._docs import Class
from skens._utils._interrupt import PartlyFitted, interruptible
from skens._utils._memory import check_fits
from skens._utils._seeds import draw_seeds
from skens._utils._tensors import float_type
from skens._utils._typing import ArrayLike, Device, InputLike, RandomStateLike, TensorTree
from skens.nets import _defaults
from skens.nets._embedding import TableEmbedding
from skens.nets._modules import MLP, TabularModule, is_builtin
from skens.nets._predict import predict
from skens.nets._settings import arguments_of, check_net
from skens.nets._sizing import size_module
from skens.transport._arrays import to_tensor

Self = TypeVar("Self", bound="BaseNet")
ModuleLike: TypeAlias = nn.Module | Callable[..., nn.Module]


def _stored_as(name: str) -> property:
    """Store an attribute of skorch's `__init__` under a private name, as scikit-learn requires."""
    return property(attrgetter(name), lambda net, value: vars(net).update({name: value}))


def with_inherited_parameters(cls: Class) -> Class:
    """Add the bases' parameters to a net's signature, so that scikit-learn knows their defaults."""
    init = cls.__init__  # type: ignore[misc]
    parameters = dict(inspect.signature(init).parameters)
    for base in (BaseNet, NeuralNet):
        for name, parameter in inspect.signature(base).parameters.items():
            parameters.setdefault(name, parameter.replace(kind=parameter.KEYWORD_ONLY))
    kwargs = parameters.pop("kwargs")
    init.__signature__ = inspect.Signature([*parameters.values(), kwargs])
    return cls


class BaseNet(NeuralNet):
    """The base of NetClassifier and NetRegressor.

    To set a net up, `NetAdapter` calls `_adapt_to`, `_can_stop_early`, `_prepare_training`,
    `_size_module` and `_rate_factors`, in that order.
    """

    encode: bool | str = "auto"
    max_bins: int | str = "auto"
    scale_penalty: float | str = "auto"
    early_stopping: bool | str = "auto"
    predict_dtype: str = "auto"
    _input_scaling: list[np.ndarray] | None = None  # the module's input_shift and input_scale
    _embedding: dict[str, Any] | None = None  # the arguments of the module's TableEmbedding
    _decay_factor = 1.0  # on the automatic weight decay
    _scoring = False  # True inside a scoring callback, which has encoded X
    history_ = _stored_as("_history")
    initialized_ = _stored_as("_initialized")
    virtual_params_ = _stored_as("_virtual_params")

    def __init__(
        self,
        module: ModuleLike,
        *,
        encode: bool | str = "auto",
        max_bins: int | str = "auto",
        scale_penalty: float | str = "auto",
        criterion: ModuleLike | str = "auto",
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        lr: float | str = "auto",
        lr_schedule: str = "auto",
        max_epochs: int | str = "auto",
        early_stopping: bool | str = "auto",
        batch_size: int | str = "auto",
        train_split: Callable | BaseCrossValidator | None = None,
        predict_dtype: str = "auto",
        random_state: RandomStateLike = None,
        verbose: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            module,
            criterion=criterion,
            optimizer=optimizer,
            lr=lr,
            max_epochs=max_epochs,
            batch_size=batch_size,
            train_split=train_split,
            verbose=verbose,
            **kwargs,
        )
        self.encode = encode
        self.max_bins = max_bins
        self.scale_penalty = scale_penalty
        self.early_stopping = early_stopping
        self.lr_schedule = lr_schedule
        self.predict_dtype = predict_dtype
        self.random_state = random_state

    def get_params(self, deep: bool = True, **kwargs: Any) -> dict[str, Any]:
        """Return the net's parameters, without skorch's private attributes."""
        params = super().get_params(deep=deep, **kwargs)
        for name in ("levels", "max_bins", "scale_penalty", "early_stopping", "predict_dtype"):
            if hasattr(type(self), name):  # an older pickle has only the class's default
                params.setdefault(name, getattr(self, name))
        return {name: value for name, value in params.items() if not name.startswith("_")}

    def set_params(self: Self, **params: Any) -> Self:
        """Set parameters. As in skorch, a fitted net rebuilds the parts that they change."""
        known = self.get_params(deep=False)
        for name in params:
            if name.split("__")[0] not in known:
                raise ValueError(
                    f"Invalid parameter {name!r} for {type(self).__name__}. Valid parameters are "
                    f"{sorted(known)}.{suggestion(name, list(known))}"
                )
        if self.initialized_:
            live = ("module", "criterion", "callbacks", "compile", "optimizer__", "lr")
            changed = {n: v for n, v in params.items() if n.startswith(live) and n != "lr_schedule"}
            if changed.get("lr") == "auto":
                self.lr = "auto"
                changed["lr"] = self.get_params_for("optimizer")["lr"]
            super().set_params(**changed)
        # As in skorch, a setting for one parameter group goes to the optimizer alone.
        in_place = "optimizer__param_groups__" if self.initialized_ else ()
        self.__dict__.update({n: v for n, v in params.items() if not n.startswith(in_place)})
        if self.initialized_ and "optimizer" in params:  # which skorch's set_params fails on
            self.initialize_optimizer()
        return self

    def get_params_for(self, prefix: str) -> dict[str, Any]:
        """Return the arguments for a part of the net, with the defaults that depend on the data."""
        params = super().get_params_for(prefix)
        if prefix == "module":
            sizes, names = getattr(self, "module_sizes_", {}), self._sized_arguments()
            defaults = {name: sizes[name] for name in sizes if name in names}
            if self.module is MLP and self._embedding is not None:
                defaults["hidden_sizes"] = _defaults.HIDDEN_SIZES_ON_TABLES
            return {**defaults, **params}
        if prefix == "iterator_train" and self.iterator_train is DataLoader:
            sampled = params.get("sampler") is not None or "batch_sampler" in params
            return params if sampled else {"shuffle": True, **params}
        if prefix == "optimizer":
            return {**self._optimizer_defaults(params), **params}
        return params

    def _optimizer_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        if self.lr == "auto":
            defaults["lr"] = _defaults.learning_rate(self.module, self.get_params_for("module"))
        if self.optimizer is torch.optim.AdamW:
            defaults["weight_decay"] = getattr(self, "weight_decay_", 0.0)
            if is_builtin(self.module):
                defaults["betas"] = _defaults.BETAS
            fusable = torch.device(self.device or "cpu").type in ("cpu", "cuda")
            if self._sizes_module() and fusable and "foreach" not in given:
                defaults["fused"] = True
        return defaults

    def _sizes_module(self) -> bool:
        return isinstance(self.module, type) and issubclass(self.module, TabularModule)

    def _sized_arguments(self) -> list[str]:
        """Return the names of the module's arguments that are set from the data."""
        names = ["n_inputs", "n_outputs"]
        if self._sizes_module():
            return names
        asked = self.encode is True and not isinstance(self.module, nn.Module)
        return [name for name in names if asked and name in arguments_of(self.module)]

    def _accepts_raw_tables(self) -> bool:
        if self.encode == "auto":
            return is_builtin(self.module) and "module__n_inputs" not in vars(self)
        return self.encode is True

    def _encodes(self, inputs: Inputs) -> bool:
        """Return whether a new fit puts an encoder and an embedding before the module."""
        custom_dataset = self.dataset is not SkorchDataset or overridden(self, ["get_dataset"])
        if not inputs.is_table:
            obstacle = "X is neither a data frame nor a dense 2-D array"
        elif custom_dataset or customizes_loader(self, "collate_fn"):
            obstacle = "the net has a dataset, loader or collate_fn of its own"
        elif "module__n_inputs" in vars(self):
            obstacle = "module__n_inputs is set, while the encoding decides that number"
        else:
            return self._accepts_raw_tables()
        if self.encode is True:
            raise ValueError(f"encode=True can't be applied, since {obstacle}. Leave it out.")
        return False

    def _can_stop_early(self) -> bool:
        """Return whether built-in early stopping applies to this training."""
        wanted = self.max_epochs == "auto" if self.early_stopping == "auto" else self.early_stopping
        if not (wanted and is_builtin(self.module)) or self._partial:
            return False
        sampled = customizes_loader(self, "sampler", "batch_sampler", "drop_last")
        can_hold_out = self.train_split or not (sampled or overridden(self, ["get_split_datasets"]))
        return can_hold_out and not has_callback(self, EarlyStopping)

    def initialize_module(self: Self) -> Self:
        """Build the module. An instance is copied, so that the user's stays as it is."""
        params = self.get_params_for("module")
        if not set(self._sized_arguments()) <= set(params):
            raise ValueError(
                f"{self.module.__name__} takes its sizes from the data. Call fit, or set "
                "module__n_inputs and module__n_outputs."
            )
        module = self.initialized_instance(self.module, params)
        module = deep_copy(module) if module is self.module else module
        if self._embedding is not None:
            embedding = TableEmbedding(**self._embedding).to(float_type(module))
            if is_builtin(self.module):
                module.input_embedding = embedding
            else:
                module = nn.Sequential(OrderedDict(input_embedding=embedding, module=module))
        elif self._sizes_module() and self._input_scaling is not None:
            module.input_shift.copy_(torch.tensor(self._input_scaling[0]))
            module.input_scale.copy_(torch.tensor(self._input_scaling[1]))
        self.module_ = module
        return self

    def initialize_criterion(self: Self) -> Self:
        """Build the criterion. "auto" is resolved once the module's output is known."""
        if not isinstance(self.criterion, str):
            return super().initialize_criterion()
        check_option("criterion", self.criterion, ["auto"])
        if hasattr(self, "head_"):
            self.criterion_ = Head(**self.head_).criterion(**self.get_params_for("criterion"))
        else:
            self.criterion_ = nn.CrossEntropyLoss()
        return self

    def initialize_callbacks(self: Self) -> Self:
        """Build the callbacks, and refuse a setting for one that the net lacks."""
        super().initialize_callbacks()
        names = [name for name, _ in self.callbacks_]
        for key in self.get_params_for("callbacks"):
            name, nested, _ = key.partition("__")
            if nested and name not in names:
                raise ValueError(
                    f"callbacks__{key} is not valid, since the net's callbacks are {names}."
                    f"{suggestion(name, names)}"
                )
        return self

    def get_iterator(self, dataset: Dataset, training: bool = False) -> Iterable[TensorTree]:
        """Return the net's data loader for a dataset."""
        name = "iterator_train" if training else "iterator_valid"
        size = getattr(self, "batch_size_", 128 if self.batch_size == "auto" else self.batch_size)
        params = {"batch_size": size, **self.get_params_for(name)}
        if params["batch_size"] == -1:
            params["batch_size"] = len(dataset)  # type: ignore[arg-type]
        return getattr(self, name)(dataset, **params)

    def _adapt_to(self, data: Data, *, resume: bool, partial: bool) -> Data:
        """Set the encoder and the batch size, and return the data encoded and weighted."""
        check_positive("batch_size", self.batch_size, integer=True, also=["auto", -1])
        check_positive("max_epochs", self.max_epochs, integer=True, also=["auto", 0])
        check_option("lr_schedule", self.lr_schedule, ["auto", "cosine", "linear", "constant"])
        encodes = not resume and self._encodes(data.inputs)
        data.inputs.check_features(self, reset=not resume, rigid=self._sizes_module())
        if encodes:
            self.encoder_ = data.table_encoder()
        self.batch_size_ = self.batch_size
        if self.batch_size == "auto":
            self.batch_size_ = _defaults.batch_size(len(data), is_builtin(self.module))
        self.batch_size_ = (data.inputs.loader or {}).get("batch_size", self.batch_size_)
        self._partial = partial
        return replace(data, inputs=data.inputs.for_net(self))

    def _prepare_training(self, data: Data, rows: np.ndarray, held_out: Batches | None) -> None:
        """Set the number of epochs. `held_out` has the rows for built-in early stopping, if any."""
        self.max_epochs_ = self.max_epochs
        if self.max_epochs == "auto":
            size = len(data) if self.batch_size_ == -1 else self.batch_size_
            regression = data.task == "regression"
            steps = _defaults.steps(len(data), is_builtin(self.module), regression=regression)
            self.max_epochs_ = 1 if self._partial else _defaults.epochs(steps, len(data), size)
        self._stopping = held_out is not None
        for name in ("held_out_rows_", "best_epoch_"):
            self.__dict__.pop(name, None)
        if held_out is not None and held_out.is_fit_data:
            self.held_out_rows_ = held_out.rows

    _size_module = size_module

    def _rate_factors(self, n_steps: int) -> np.ndarray | None:
        """Return the factor on the learning rate in each step, or None for no schedule."""
        has_scheduler = any(isinstance(callback, LRScheduler) for _, callback in self.callbacks_)
        schedules = {"cosine": cosine, "linear": _defaults.warm_up_and_decay}
        if self.lr_schedule in schedules and has_scheduler:
            raise ValueError(
                f"lr_schedule={self.lr_schedule!r} and the LRScheduler callback both set the "
                "learning rate. Drop the callback, or set lr_schedule='auto'."
            )
        if not (self.lr_schedule == "constant" or has_scheduler):
            advice = "Lower max_epochs, or set lr_schedule='constant'."
            check_fits(32 * n_steps, None, f"A learning rate schedule of {n_steps:,} steps", advice)
        if self.lr_schedule in schedules:
            return schedules[self.lr_schedule](n_steps)
        if self.lr_schedule == "constant" or has_scheduler or self._partial:
            return None
        if is_builtin(self.module) and self.lr == "auto" and not hasattr(self, "optimizer__lr"):
            return _defaults.warm_up_and_decay(n_steps)
        return cosine(n_steps)

    def fit(
        self: Self,
        X: InputLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train a new module; with `warm_start`, train the fitted one further.

        Parameters
        ----------
        X : data frame, array of any rank, sparse matrix, dict of arrays, Dataset or DataLoader
            The inputs. A DataLoader's options take the place of `batch_size` and
            `iterator_train__*`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
            The targets. A Dataset of (x, y) pairs needs none.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row in the loss.
        groups : array-like of shape (n_samples,), optional
            Rows of a group are all trained on, or all held out.

        Returns
        -------
        self
        """
        return self._fit((X, y, sample_weight, groups), None, partial=False)

    def _fit(self: Self, arguments: tuple, classes: ArrayLike | None, *, partial: bool) -> Self:
        check_net(self)
        resume = bool(self.initialized_ and (partial or self.warm_start))
        classify = is_classifier(self)
        if classify and resume and hasattr(self, "classes_inferred_"):
            classes = self.classes_
        elif classify and classes is None:
            classes = self.classes
        data = read_data(*arguments, classify=classify, classes=classes, whom=type(self).__name__)
        (seed,) = draw_seeds(self.random_state, 1)
        job = Job("The net", self, seed, resume=resume, partial=partial)
        with interruptible():
            if resume:
                job.hold_out = Fold(*getattr(self, "_fold", [seed]))  # the same rows as before
                with undone_on_error([self]):
                    self._train(job, data)
            else:
                fresh_fit(BaseNet._train)(self, job, data)
        return self

    def _train(self, job: Job, data: Data) -> None:
        if not job.resume:
            self.history_, self.initialized_ = None, False
        adapter = NetAdapter(job, data)
        try:
            train_group([adapter])
        except KeyboardInterrupt as interrupt:
            if not adapter.step:
                raise
            adapter.end_interrupted()
            raise PartlyFitted(
                f"The training was interrupted after {adapter.step} of {adapter.n_steps} steps. "
                "The net can predict, but is only partly trained."
            ) from interrupt

    def _inputs(self, X: InputLike) -> Inputs:
        if not self._scoring:
            return Inputs.for_fitted(X, self)
        inputs = Inputs(X, type(self).__name__)
        encoded = hasattr(self, "encoder_") and is_numeric_array(inputs.source)
        return inputs.take_as_encoded() if encoded else inputs

    def forward_iter(
        self, X: InputLike, training: bool = False, device: Device = "cpu"
    ) -> Iterator[TensorTree]:
        """Yield the module's output for each batch of `X`, which passes through the encoder."""
        if hasattr(self, "encoder_") and not isinstance(X, Dataset | torch.Tensor):
            # skorch would move the encoder's float64 to the device, which may lack that type.
            X = to_tensor(self._inputs(X).for_net(self).source).to(float_type(self.module_))
        return super().forward_iter(X, training=training, device=device)

    def _predict(self, X: InputLike) -> np.ndarray:
        check_is_fitted(self)
        if is_streamed(X):
            return piece_by_piece(self._predict, X)
        inputs = self._inputs(X)
        if not hasattr(self, "head_"):
            raise ValueError(
                f"This {type(self).__name__} was initialised but never saw data, so it doesn't "
                "know its labels. Call fit with max_epochs=0 before you load parameters into it."
            )
        return predict(self, inputs)

    def score(
        self, X: InputLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy, or a regressor's R². A Dataset or DataLoader of pairs needs no y."""
        metric = accuracy_score if is_classifier(self) else r2_score
        return metric(*targets_and_predictions(self.predict, X, y), sample_weight=sample_weight)

    def notify(self, method_name: str, **details: Any) -> None:
        """Call a hook of the net and of each callback."""
        getattr(self, method_name)(self, **details)
        for _, callback in self.callbacks_:
            hook = getattr(callback, method_name)
            if hasattr(callback, "target_extractor"):  # one of skorch's scoring callbacks
                callback.X_indexing_ = None  # it is set for the raw X; None suits the encoded one
                extractor = partial(self._scored_targets, callback.target_extractor)
                with (
                    temporarily(self, _scoring=True),
                    temporarily(callback, target_extractor=extractor),
                ):
                    hook(self, **details)
            elif isinstance(callback, ProgressBar):  # which can't count batches of size "auto"
                with temporarily(self, batch_size=self.batch_size_):
                    hook(self, **details)
            else:
                hook(self, **details)

    def _scored_targets(self, extract: Callable[[Any], Any], y: Any) -> Any:
        """Return what a scoring callback compares the predictions with."""
        return extract(y)

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata that the net requests. It passes `groups` to its split itself."""
        return BaseEstimator.get_metadata_routing(self)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    __repr__ = BaseEstimator.__repr__  # scikit-learn's printer for nested estimators looks for it

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self._accepts_raw_tables()
        return tags
