"""Inspect, copy and move any skorch net."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from skorch import NeuralNet
from skorch.callbacks import EpochScoring
from skorch.history import History

from skens._utils._tensors import Cast, float_type, send
from skens._utils._typing import Device

T = TypeVar("T")

# Methods that are defined in these modules don't count as overridden.
_STOCK_MODULES = {
    "skorch.net",
    "skorch.classifier",
    "skorch.regressor",
    "skens.nets",
    "skens.nets._base",
    "skens.nets._estimators",
}
_scalings: weakref.WeakKeyDictionary[NeuralNet, dict] = weakref.WeakKeyDictionary()


def is_skens_net(estimator: object) -> bool:
    """Return whether `estimator` is a NetClassifier or NetRegressor."""
    return hasattr(estimator, "_adapt_to")


def overridden(net: NeuralNet, names: Iterable[str]) -> str | None:
    """Return the first of the named methods that the user has overridden, or None."""
    for name in names:
        method = getattr(type(net), name, None)
        if method is None or isinstance(method, property):
            continue
        # functools.wraps gives a method the module of the one that it replaces.
        owner = next(cls for cls in type(net).__mro__ if name in vars(cls))
        if owner.__module__ not in _STOCK_MODULES or method.__module__ not in _STOCK_MODULES:
            return name
    return None


@contextmanager
def temporarily(target: object, **attributes: object) -> Iterator[None]:
    """Set attributes on an object inside a `with` block, for what skorch has no hook to change."""
    state = vars(target)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del state[name]
        state.update(before)


def has_callback(net: NeuralNet, kind: type) -> bool:
    """Return whether the net's `callbacks` parameter has an instance or subclass of `kind`."""
    items = net.callbacks if isinstance(net.callbacks, list | tuple) else ()
    given = [item[1] if isinstance(item, list | tuple) else item for item in items]
    return any(issubclass(each if isinstance(each, type) else type(each), kind) for each in given)


def is_splitter(train_split: object) -> bool:
    """Return whether a net's `train_split` is a scikit-learn splitter rather than a callable."""
    return hasattr(train_split, "get_n_splits") and not callable(train_split)


def input_cast(net: NeuralNet, kinds: tuple[str, ...]) -> Cast:
    """Return the cast of inputs to `kinds`, for the dtype and device of the net's module."""
    return Cast(kinds, float_type(net.module_), net.device or "cpu")


def fitted_parts(net: NeuralNet, kind: type[T]) -> list[T]:
    """Return the net's fitted attributes of one type, such as its modules or optimizers."""
    return [x for name, x in vars(net).items() if name.endswith("_") and isinstance(x, kind)]


def scale_targets(net: NeuralNet, y: torch.Tensor) -> torch.Tensor:
    """Standardize targets for a NetRegressor's module.

    The mean and scale are copied to a device once, and cached outside the net and its pickles.
    """
    mean, scale = net.target_mean_, net.target_scale_
    known, key = _scalings.setdefault(net, {}), (y.device, y.dtype, mean.tobytes(), scale.tobytes())
    if key not in known:
        known[key] = [send(torch.tensor(values), y.device, y.dtype) for values in (mean, scale)]
    return (y - known[key][0]) / known[key][1]


def unfitted_copy(net: NeuralNet) -> NeuralNet:
    """Clone a net quickly. The clone shares the parameters that may hold data."""
    params = net.get_params(deep=False)
    holds_data = ("train_split", "dataset")  # a predefined split holds the validation set
    memo = {id(params[name]): params[name] for name in holds_data if name in params}
    return type(net)(**deep_copy(params, memo))


def deep_copy(value: T, memo: dict[int, Any] | None = None) -> T:
    """Copy a module or a dict of a net's parts, including tensors that `deepcopy` fails on."""
    memo = {} if memo is None else memo
    parts = value.values() if isinstance(value, dict) else [value]
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(
                "The module is scripted, and torch's copies of such a module can't be trained. "
                "Give the module as it was before torch.jit.script."
            )
        for held in (*vars(layer).values(), *layer.buffers(recurse=False)):
            if isinstance(held, torch.nn.UninitializedBuffer):  # of a lazy layer
                where: dict[str, Any] = {"device": held.device, "dtype": held.dtype}
                memo[id(held)] = type(held)(**where)
            elif isinstance(held, torch.Tensor) and not held.is_leaf:  # left by weight_norm
                memo[id(held)] = held.detach().clone()
    return copy.deepcopy(value, memo)


def fitted_copy(net: NeuralNet) -> NeuralNet:
    """Copy a net, even during its training. skorch's own copying fails on local classes."""
    memo: dict[int, Any] = {id(net.history): copy_history(net.history)}
    memo[id(net.train_split)] = net.train_split
    for _, callback in net.callbacks_:
        if isinstance(callback, EpochScoring):  # its cache holds tensors inside a graph
            memo.update({id(callback.y_preds_): [], id(callback.y_trues_): []})
    copied: NeuralNet = object.__new__(type(net))
    vars(copied).update(deep_copy(vars(net), memo))
    return copied


def copy_history(history: History) -> History:
    """Copy a history. The records of finished batches never change, so they are shared."""
    return History({**epoch, "batches": list(epoch["batches"])} for epoch in history)


def move(net: NeuralNet, device: Device) -> None:
    """Move a fitted net, with its optimizer's state, to another device."""
    if torch.device(net.device or "cpu") == torch.device(device):
        return
    net.device = device
    for module in fitted_parts(net, torch.nn.Module):
        module.to(device)
    for optimizer in fitted_parts(net, torch.optim.Optimizer):
        optimizer.load_state_dict(optimizer.state_dict())  # moves the state to the weights' device


def make_portable(net: NeuralNet) -> None:
    """Extend `cuda_dependent_attributes_`, so that the net's pickle loads without its device.

    A module instance and a scheduler hold the net's tensors too. The history is listed for speed:
    skorch pickles these attributes itself, which bypasses joblib's pure-Python pickler.
    """
    prefixes = ["history_", "_history", "module"]
    if torch.device(net.device or "cpu").type != "cpu":
        prefixes += ["callbacks", "criterion"]
    net.cuda_dependent_attributes_ = sorted({*net.cuda_dependent_attributes_, *prefixes})
