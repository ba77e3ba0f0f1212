"""Check a net's parameters, where skorch would fail with an error that names none of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit
from torch import nn

from skens._training._skorch import has_callback, is_skens_net, is_splitter, overridden
from skens._utils._checks import check_option, check_positive, check_verbose, suggestion
from skens.nets._modules import is_builtin
from skens.nets._predict import check_predict_dtype

# For each part that a net builds: what to give, and how many arguments come before the user's.
_PARTS = {
    "module": ("a torch module, as a class or an instance", 0),
    "criterion": ("a loss module or its class, such as torch.nn.CrossEntropyLoss", 0),
    "optimizer": ("a class, such as torch.optim.Adam", 1),
    "iterator_train": ("a class, such as torch.utils.data.DataLoader", 1),
    "iterator_valid": ("a class, such as torch.utils.data.DataLoader", 1),
    "dataset": ("a class, such as skorch.dataset.Dataset", 1),
}
_COMMON_MISTAKES = {"learning_rate": "lr", "epochs": "max_epochs", "seed": "random_state"}


def check_net(net: NeuralNet) -> None:
    """Raise if the net can't be built from its parameters."""
    if type(net).__module__ == "skens.nets":  # a subclass may have attributes of its own
        _check_names(net)
    if is_skens_net(net):
        check_option("encode", net.encode, ["auto", True, False])
        check_positive("max_bins", net.max_bins, integer=True, also=["auto", 0])
        check_positive("scale_penalty", net.scale_penalty, also=["auto", 0, 0.0])
        _check_early_stopping(net)
        check_option("warm_start", net.warm_start, [True, False])
        check_option("use_caching", net.use_caching, ["auto", True, False])
        if not isinstance(net.torch_load_kwargs, dict | None):
            raise TypeError(
                f"torch_load_kwargs={net.torch_load_kwargs!r} is not valid. Give a dict."
            )
        check_option("compile", net.compile, [True, False])
        check_verbose(net.verbose)
        check_predict_dtype(net.predict_dtype, [net.device])
    if not isinstance(net.lr, torch.Tensor) and not hasattr(net, "optimizer__lr"):
        check_positive("lr", net.lr, also=["auto"] * is_skens_net(net) + [0, 0.0])
    if not overridden(net, ("initialize", "get_params_for", "get_iterator", "get_dataset")):
        for name in _PARTS:
            builder = f"initialize_{name}"
            if not (hasattr(NeuralNet, builder) and overridden(net, [builder])):
                _check_part(net, name)
    split = net.train_split
    if split is ValidSplit or (split and not (callable(split) or is_splitter(split))):
        raise TypeError(
            f"train_split={net.train_split!r} is not valid. Set it to None, to a split such as "
            "skorch.dataset.ValidSplit(0.2), or to a splitter such as TimeSeriesSplit()."
        )
    nonlinearity = net.predict_nonlinearity
    if not callable(nonlinearity):
        check_option("predict_nonlinearity", nonlinearity, ["auto", None])
    _check_callbacks(net.callbacks)


def _check_early_stopping(net: NeuralNet) -> None:
    check_option("early_stopping", net.early_stopping, ["auto", True, False])
    if net.early_stopping is True and (
        not is_builtin(net.module) or has_callback(net, EarlyStopping)
    ):
        raise ValueError(
            "early_stopping=True is for the modules MLP and SoftTree, without an EarlyStopping "
            "callback. Leave it out, and use skorch.callbacks.EarlyStopping with a train_split."
        )


def _check_names(net: NeuralNet) -> None:
    known = arguments_of(type(net))[:-1]  # without **kwargs
    for name in net.get_params(deep=False):
        if name.partition("__")[0] in known or name == "history":
            continue
        nested = [f"{part}__{name}" for part in _PARTS if name in arguments_of(getattr(net, part))]
        meant = _COMMON_MISTAKES.get(name) or next(iter(nested), None)
        raise ValueError(
            f"{name} is not a parameter of {type(net).__name__}, whose parameters are "
            f"{sorted(known)}."
            + (f" Did you mean {meant!r}?" if meant else suggestion(name, known))
        )


def _signature(part: Callable) -> inspect.Signature | None:
    try:
        return inspect.signature(type(part) if isinstance(part, nn.Module) else part)
    except (TypeError, ValueError):
        return None


def arguments_of(part: Callable) -> list[str]:
    """Return the names of the arguments that a part of a net is built from."""
    return list(signature.parameters) if (signature := _signature(part)) else []


def _label(net: NeuralNet, name: str) -> str:
    part = getattr(net, name)
    return f"{name}={getattr(part, '__name__', None) or repr(part):.80}"


def check_argument(net: NeuralNet, name: str, key: str) -> None:
    """Raise if ``name__key`` is an argument that this part of the net does not take."""
    signature = _signature(getattr(net, name)) if name in _PARTS else None
    if signature is None or key in (*signature.parameters, "param_groups"):
        return
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        known = list(signature.parameters)[_PARTS[name][1] :]
        raise ValueError(
            f"{name}__{key} is not valid, since {_label(net, name)} takes only {known}."
            + suggestion(key, known)
        )


def _check_part(net: NeuralNet, name: str) -> None:
    part, (wanted, n_first) = getattr(net, name), _PARTS[name]
    prefix = f"{name}__"
    given = {key[len(prefix) :]: None for key in vars(net) if key.startswith(prefix)}
    if name == "criterion" and is_skens_net(net) and isinstance(part, str) and part == "auto":
        return
    if isinstance(part, nn.Module | torch.utils.data.Dataset) and not given:
        return
    label = _label(net, name)
    if not callable(part):
        kind = ValueError if isinstance(part, str) else TypeError
        raise kind(f"{label} is not valid. Give {wanted}.")
    if (signature := _signature(part)) is None:
        return
    given.pop("param_groups", None)  # which skorch reads itself
    for key in given:
        check_argument(net, name, key)
    if n_first:
        return  # the net adds further arguments
    if name == "module" and is_skens_net(net):
        given |= dict.fromkeys(net._sized_arguments())
    try:
        signature.bind(**given)
    except TypeError as error:
        raise TypeError(
            f"{label} can't be built ({error}). Give {wanted}, and set its arguments as "
            f"{prefix}name=value."
        ) from error


def _check_callbacks(callbacks: object) -> None:
    def is_callback(item: object) -> bool:
        if isinstance(item, list | tuple) and len(item) == 2:  # with a name
            return item[1] is None or hasattr(item[1], "on_epoch_end")
        return hasattr(item, "on_epoch_end")

    if callbacks is None or (isinstance(callbacks, str) and callbacks == "disable"):
        return
    if not isinstance(callbacks, list) or not all(map(is_callback, callbacks)):
        raise TypeError(
            f"callbacks={callbacks!r:.80} is not valid. Give a list of skorch callbacks, such as "
            "[skorch.callbacks.EarlyStopping()]."
        )
