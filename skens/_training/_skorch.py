"""What we need to know about, and do to, any skorch net."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet
from skorch.callbacks import EpochScoring
from skorch.history import History

from skens._utils._tensors import send

_STOCK_MODULES = {
    "skorch.net",
    "skorch.classifier",
    "skorch.regressor",
    "skens.nets",
    "skens.nets._base",
    "skens.nets._estimators",
}
_scalings: weakref.WeakKeyDictionary[NeuralNet, dict[Any, Any]] = weakref.WeakKeyDictionary()


def overridden(net: NeuralNet, names: Iterable[str]) -> str | None:
    """The first of the named methods that the user has replaced, or None."""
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
    """Set attributes on an object for the length of a `with` block.

    skorch has no hooks for what the callers change so, such as the loss inside `train_step`.
    """
    state = vars(target)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del state[name]
        state.update(before)


def own_fit(net: NeuralNet) -> str | None:
    """The method by which a net takes over its whole training, so that only it can run it."""
    return overridden(net, ("fit", "partial_fit", "fit_loop"))


def has_callback(net: NeuralNet, kind: type) -> bool:
    """Whether a net, initialised or not, is given a callback of this kind."""
    items = net.callbacks if isinstance(net.callbacks, list | tuple) else ()
    given = [item[1] if isinstance(item, list | tuple) else item for item in items]
    return any(issubclass(each if isinstance(each, type) else type(each), kind) for each in given)


def is_splitter(train_split: Any) -> bool:
    """Whether a net's `train_split` is one of scikit-learn's splitters, and not a function."""
    return hasattr(train_split, "get_n_splits") and not callable(train_split)


def scale_targets(net: NeuralNet, y: torch.Tensor) -> torch.Tensor:
    """Values in the units of y, in those that the module of a NetRegressor learns.

    The mean and scale are moved to a device once, and kept where no pickle of the net sees them.
    """
    mean, scale = net.target_mean_, net.target_scale_
    known, key = _scalings.setdefault(net, {}), (y.device, y.dtype, mean.tobytes(), scale.tobytes())
    if key not in known:
        known[key] = [send(torch.tensor(values), y.device, y.dtype) for values in (mean, scale)]
    return (y - known[key][0]) / known[key][1]


def unfitted_copy(net: NeuralNet) -> NeuralNet:
    """A clone that is quick to make, and shares the things that are too large to copy."""
    params = net.get_params(deep=False)
    holds_data = ("train_split", "dataset")  # a predefined split holds the validation set
    memo = {id(params[name]): params[name] for name in holds_data if name in params}
    return type(net)(**deep_copy(params, memo))


def deep_copy(parts: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    """A deep copy of a net's parts, also of the modules that torch can't copy unaided."""
    modules = [part for part in parts.values() if isinstance(part, torch.nn.Module)]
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
            elif isinstance(held, torch.Tensor) and not held.is_leaf:  # as weight_norm leaves
                memo[id(held)] = held.detach().clone()
    return copy.deepcopy(parts, memo)


def from_state(cls: type, state: dict[str, Any]) -> NeuralNet:
    """The net with these attributes. skorch's own copying fails on classes that are local."""
    net: NeuralNet = object.__new__(cls)
    vars(net).update(state)
    return net


def fitted_copy(net: NeuralNet) -> NeuralNet:
    """An independent copy of a net, also in the middle of its training."""
    memo: dict[int, Any] = {id(net.history): copy_history(net.history)}
    memo[id(net.train_split)] = net.train_split
    for _, callback in net.callbacks_:
        if isinstance(callback, EpochScoring):  # its cache holds tensors inside a graph
            memo.update({id(callback.y_preds_): [], id(callback.y_trues_): []})
    return from_state(type(net), deep_copy(vars(net), memo))


def copy_history(history: History) -> History:
    """A copy that shares the finished batches' records, which nothing changes."""
    return History({**epoch, "batches": list(epoch["batches"])} for epoch in history)


def move(net: NeuralNet, device: Any) -> None:
    """Move a fitted net, with its optimizer's state, to another device."""
    if torch.device(net.device or "cpu") == torch.device(device):
        return
    net.device = device
    parts = [part for name, part in vars(net).items() if name.endswith("_")]
    for part in parts:
        if isinstance(part, torch.nn.Module):
            part.to(device)
    for part in parts:
        if isinstance(part, torch.optim.Optimizer):
            part.load_state_dict(part.state_dict())  # which puts the state where the weights are


def make_portable(net: NeuralNet) -> None:
    """Have skorch pickle more of a net in the way that opens on a machine without its device.

    A module instance and a scheduler hold the net's tensors too. The history joins them for speed:
    this way skips joblib's slow, pure-Python pickler.
    """
    prefixes = ["history_", "_history", "module"]
    if torch.device(net.device or "cpu").type != "cpu":
        prefixes += ["callbacks", "criterion"]
    net.cuda_dependent_attributes_ = sorted({*net.cuda_dependent_attributes_, *prefixes})
