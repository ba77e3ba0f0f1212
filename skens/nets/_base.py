"""What NetClassifier and NetRegressor add to skorch: sizes from the data, and sklearn's manners."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler, ProgressBar
from torch import nn
from torch.utils.data import DataLoader, Dataset

from skens._data._data import Data, read_data
from skens._data._hold_out import Fold
from skens._data._inputs import Inputs
from skens._training._adapter import NetAdapter
from skens._training._batches import Batches, changes_rows, picks_rows
from skens._training._divergence import undone_on_error
from skens._training._head import Head
from skens._training._jobs import Job
from skens._training._loop import train_group
from skens._training._plan import cosine
from skens._training._probe import usual_criterion
from skens._training._skorch import deep_copy, has_callback, temporarily
from skens._utils._checks import check_option, check_positive, fresh_fit, suggestion
from skens._utils._docs import Class
from skens._utils._interrupt import PartlyFitted, interruptible
from skens._utils._seeds import draw_seeds
from skens._utils._tensors import float_type
from skens.nets import _defaults
from skens.nets._embedding import TableEmbedding
from skens.nets._mlp import MLP, TabularModule
from skens.nets._predict import predict
from skens.nets._settings import arguments_of, check_net
from skens.nets._sizing import size_module
from skens.nets._soft_tree import SoftTree

Self = TypeVar("Self", bound="BaseNet")


def _hidden(name: str) -> property:
    """An attribute that skorch sets in `__init__`, where scikit-learn allows only private ones."""

    def get(net: Any) -> Any:
        return getattr(net, name)

    return property(get, lambda net, value: vars(net).update({name: value}))


def _train(job: Job, data: Data) -> None:
    adapter = NetAdapter(job, data)
    try:
        train_group([adapter])
    except KeyboardInterrupt as interrupt:
        if not adapter.step:
            raise
        adapter.end_interrupted()
        raise PartlyFitted(
            f"The training was interrupted after {adapter.step} of {adapter.n_steps} steps. The "
            "net can predict, but is only partly trained."
        ) from interrupt


def with_skorchs_parameters(cls: Class) -> Class:
    """List in a net's signature the parameters that it passes on, so their defaults are known."""
    init = cls.__init__  # type: ignore[misc]
    *own, kwargs = inspect.signature(init).parameters.values()
    taken = {parameter.name for parameter in (*own, kwargs)}
    passed_on = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(NeuralNet).parameters.values()
        if parameter.name not in taken
    ]
    init.__signature__ = inspect.Signature([*own, *passed_on, kwargs])
    return cls


class BaseNet(NeuralNet):
    """The base of both nets. `NetAdapter` calls its private methods while it sets a net up."""

    encode: Any = "auto"
    _input_scaling: Any = None
    _embedding: Any = None  # the arguments of the TableEmbedding that goes before the module
    _decay_factor = 1.0  # on the automatic weight decay
    history_ = _hidden("_history")
    initialized_ = _hidden("_initialized")
    virtual_params_ = _hidden("_virtual_params")

    def get_params(self, deep: bool = True, **kwargs: Any) -> dict[str, Any]:
        """The net's parameters, without skorch's private attributes."""
        params = super().get_params(deep=deep, **kwargs)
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
        """The arguments for a part of the net, with the defaults that depend on the data."""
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
            if self._has_our_module():
                defaults["betas"] = _defaults.BETAS
            fusable = torch.device(self.device or "cpu").type in ("cpu", "cuda")
            if self._sizes_module() and fusable and "foreach" not in given:
                defaults["fused"] = True
        return defaults

    def _sizes_module(self) -> bool:
        return isinstance(self.module, type) and issubclass(self.module, TabularModule)

    def _has_our_module(self) -> bool:
        return self.module is MLP or self.module is SoftTree

    def _sized_arguments(self) -> list[str]:
        """The arguments of the module that the net takes from the data."""
        names = ["n_inputs", "n_outputs"]
        if self._sizes_module():
            return names
        asked = self.encode is True and not isinstance(self.module, nn.Module)
        return [name for name in names if asked and name in arguments_of(self.module)]

    def _encodes(self, inputs: Inputs) -> bool:
        """Whether a new fit puts an encoder and an embedding before the module."""
        if not inputs.is_table:
            obstacle = "X is neither a data frame nor a dense 2-D array"
        elif changes_rows(self):
            obstacle = "the net has a dataset, loader or collate_fn of its own"
        elif "module__n_inputs" in vars(self):
            obstacle = "module__n_inputs is set, while the encoding decides that number"
        else:
            return self._has_our_module() if self.encode == "auto" else bool(self.encode)
        if self.encode is True:
            raise ValueError(f"encode=True can't be applied, since {obstacle}. Leave it out.")
        return False

    def _stops_by_itself(self) -> bool:
        """Whether the length of this training is ours to choose, by rows that are held out."""
        if not self._has_our_module() or self.max_epochs != "auto" or self._partial:
            return False
        own_rows = bool(self.train_split) or not picks_rows(self)
        return own_rows and not has_callback(self, EarlyStopping)

    def initialize_module(self: Self) -> Self:
        """Build the module. An instance is copied, so that the user's stays as it is."""
        params = self.get_params_for("module")
        if not set(self._sized_arguments()) <= set(params):
            raise ValueError(
                f"{self.module.__name__} takes its sizes from the data. Call fit, or set "
                "module__n_inputs and module__n_outputs."
            )
        module = self.initialized_instance(self.module, params)
        module = deep_copy({"": module}, {})[""] if module is self.module else module
        if self._embedding is not None:
            embedding = TableEmbedding(**self._embedding).to(float_type(module))
            if self._has_our_module():
                module.input_embedding = embedding
            else:
                module = nn.Sequential(OrderedDict(input_embedding=embedding, module=module))
        elif self._sizes_module() and self._input_scaling is not None:
            module.input_shift.copy_(torch.tensor(self._input_scaling[0]))
            module.input_scale.copy_(torch.tensor(self._input_scaling[1]))
        self.module_ = module
        return self

    def initialize_criterion(self: Self) -> Self:
        """Build the criterion. "auto" is settled once the module's output is known."""
        if not isinstance(self.criterion, str):
            return super().initialize_criterion()
        check_option("criterion", self.criterion, ["auto"])
        if hasattr(self, "head_"):
            self.criterion_ = usual_criterion(Head(**self.head_))(
                **self.get_params_for("criterion")
            )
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

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        """The net's loader for a dataset."""
        name = "iterator_train" if training else "iterator_valid"
        size = getattr(self, "batch_size_", 128 if self.batch_size == "auto" else self.batch_size)
        params = {"batch_size": size, **self.get_params_for(name)}
        if params["batch_size"] == -1:
            params["batch_size"] = len(dataset)
        return getattr(self, name)(dataset, **params)

    def _adapt_to(self, data: Data, *, resume: bool, partial: bool) -> Data:
        """Settle what the split needs, and return the data as this net encodes and weights it."""
        check_positive("batch_size", self.batch_size, integer=True, also=["auto", -1])
        check_positive("max_epochs", self.max_epochs, integer=True, also=["auto", 0])
        check_option("lr_schedule", self.lr_schedule, ["auto", "cosine", "constant"])
        encodes = not resume and self._encodes(data.inputs)
        data.inputs.check_features(self, reset=not resume, rigid=self._sizes_module())
        if encodes:
            self.encoder_ = data.table_encoder()
        self.batch_size_ = self.batch_size
        if self.batch_size == "auto":
            self.batch_size_ = _defaults.batch_size(len(data), self._has_our_module())
        self._partial = partial
        return replace(data, inputs=data.inputs.for_net(self))

    def _prepare_training(self, data: Data, rows: np.ndarray, held_out: Batches | None) -> None:
        """Settle the length of a training on `rows`, which stops by the `held_out` ones if any."""
        self.max_epochs_ = self.max_epochs
        if self.max_epochs == "auto":
            batch_rows = len(data) if self.batch_size_ == -1 else self.batch_size_
            regression = data.task == "regression"
            steps = _defaults.steps(len(data), self._has_our_module(), regression=regression)
            self.max_epochs_ = (
                1 if self._partial else _defaults.epochs(steps, len(data), batch_rows)
            )
        self._stopping = held_out is not None
        for name in ("held_out_rows_", "best_epoch_"):
            self.__dict__.pop(name, None)
        if held_out is not None and held_out.is_fit_data:
            self.held_out_rows_ = held_out.rows

    def _size_module(self, data: Data, batches: Batches) -> None:
        size_module(self, data, batches)

    def _choose_criterion(self, head: Head) -> None:
        if isinstance(self.criterion, str):
            criterion = usual_criterion(head)(**self.get_params_for("criterion"))
            self.criterion_ = criterion.to(self.device)

    def _has_scheduler(self) -> bool:
        return any(isinstance(callback, LRScheduler) for _, callback in self.callbacks_)

    def _anneals(self) -> bool:
        """Whether the learning rate falls along a cosine over this training."""
        if self.lr_schedule == "cosine" and self._has_scheduler():
            raise ValueError(
                "lr_schedule='cosine' and the LRScheduler callback both set the learning rate. "
                "Drop the callback, or set lr_schedule='auto'."
            )
        automatic = self.lr_schedule == "auto" and not self._has_scheduler() and not self._partial
        return automatic or self.lr_schedule == "cosine"

    def _annealing(self, n_steps: int) -> np.ndarray:
        """The factor on the learning rate in each step."""
        rate_is_ours = self.lr == "auto" and not hasattr(self, "optimizer__lr")
        if self._has_our_module() and rate_is_ours and self.lr_schedule == "auto":
            return _defaults.warm_up_and_decay(n_steps)
        return cosine(n_steps)

    def fit(
        self: Self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Train a new module; with `warm_start`, train the fitted one further.

        Parameters
        ----------
        X : data frame, array of any rank, sparse matrix, dict of arrays, or torch Dataset
            The inputs.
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
        resume = bool(self.warm_start and self.initialized_)
        return self._train(X, y, sample_weight, groups, None, resume=resume, partial=False)

    def _train(
        self: Self, X: Any, y: Any, weights: Any, groups: Any, classes: Any, **mode: Any
    ) -> Self:
        check_net(self)
        classify = is_classifier(self)
        if classify and mode["resume"] and hasattr(self, "classes_inferred_"):
            classes = self.classes_
        elif classify and classes is None:
            classes = self.classes
        whom = type(self).__name__
        data = read_data(X, y, weights, groups, classify=classify, classes=classes, whom=whom)
        (seed,) = draw_seeds(self.random_state, 1)
        with interruptible():
            if mode["resume"]:
                fold = Fold(*getattr(self, "_fold", [seed]))  # the rows that it held out before
                with undone_on_error([self]):
                    _train(Job("The net", self, seed, hold_out=fold, **mode), data)
            else:
                self._train_anew(data, seed, mode["partial"])
        return self

    @fresh_fit
    def _train_anew(self, data: Data, seed: int, partial: bool) -> None:
        self.history_, self.initialized_ = None, False
        _train(Job("The net", self, seed, partial=partial), data)

    def _inputs(self, X: Any) -> Inputs:
        if not hasattr(self, "_scoring"):
            return Inputs.for_fitted(X, self)
        inputs = Inputs(X, type(self).__name__)  # a scoring callback hands back the module's input
        encoded = hasattr(self, "encoder_") and inputs.is_numeric_array
        return inputs.take_as_encoded() if encoded else inputs

    def forward_iter(self, X: Any, training: bool = False, device: Any = "cpu") -> Any:
        """The module's output for each batch of `X`, which goes through the net's encoder."""
        if hasattr(self, "encoder_") and not isinstance(X, Dataset | torch.Tensor):
            X = self._inputs(X).for_net(self).source
        return super().forward_iter(X, training=training, device=device)

    def _predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        inputs = self._inputs(X)
        if not hasattr(self, "head_"):
            raise ValueError(
                f"This {type(self).__name__} was initialised but never saw data, so it doesn't "
                "know its labels. Call fit with max_epochs=0 before you load parameters into it."
            )
        return predict(self, inputs)

    def notify(self, method_name: str, **details: Any) -> None:
        """Call a hook of the net and of each callback."""
        getattr(self, method_name)(self, **details)
        for _, callback in self.callbacks_:
            shown: dict[str, Any]
            given = details
            if hasattr(callback, "target_extractor"):
                shown = {"_scoring": True}  # it holds the batches' class numbers, not labels
                uncached = False in (self.use_caching, getattr(callback, "use_caching", True))
                if uncached and "X" in details and hasattr(self, "encoder_"):
                    # It indexes the dataset's matrix in the way that suits this X.
                    given = {**details, "X": Inputs(details["X"], "").for_net(self).source}
            elif isinstance(callback, ProgressBar):
                shown = {"batch_size": self.batch_size_}  # by which it divides the rows
            else:
                getattr(callback, method_name)(self, **details)
                continue
            with temporarily(self, **shown):
                getattr(callback, method_name)(self, **given)

    def get_metadata_routing(self) -> Any:
        """The metadata that the net asks for. It passes `groups` to its split itself."""
        return BaseEstimator.get_metadata_routing(self)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    __repr__ = BaseEstimator.__repr__  # by which scikit-learn knows how to print it inside another

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        automatic = self._has_our_module() and "module__n_inputs" not in vars(self)
        tags.input_tags.allow_nan = automatic if self.encode == "auto" else self.encode is True
        return tags
