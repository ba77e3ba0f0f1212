"""Run a new module on a few rows, to learn its input dtypes and the form of its output."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier
from torch import nn

from skens._data._data import Data
from skens._training._batches import Batches
from skens._training._head import Head, primary
from skens._training._skorch import input_cast, is_skens_net, overridden
from skens._utils._checks import first_line
from skens._utils._quantiles import LEVELS, check_levels, default_levels
from skens._utils._tensors import is_whole, on_host, tensors_in
from skens._utils._typing import TensorTree

_MAX_CASTS = 256  # combinations of dtypes that are tried for an input of many tensors
_EXACT_IN_FLOAT32 = 2**24
_INPUT_ERRORS = (RuntimeError, TypeError, IndexError)
_LINK_NAMES = {
    "identity": "raw scores (logits)",
    "softmax": "probabilities (a softmax)",
    "log_softmax": "log-probabilities",
    "sigmoid": "probabilities (a sigmoid)",
}


def probe(net: NeuralNet, batches: Batches, data: Data) -> None:
    """Set an initialized net's `input_kinds_` and `head_`, and choose or check its criterion."""
    modules = [part for part in vars(net).values() if isinstance(part, nn.Module)]
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    try:
        for module in modules:
            module.eval()
        kinds, output = _find_input_kinds(net, batches.sample())
        head = _find_head(net, output, data)
        head = head._replace(squeezes=_squeezes(net, kinds, batches.sample(1), head))
    finally:
        for layer, mode in modes:
            layer.training = mode
    if is_skens_net(net) and isinstance(net.criterion, str):
        net.criterion_ = head.criterion(**net.get_params_for("criterion")).to(net.device)
    if head.task == "regression":
        _check_regression_criterion(net, head, data.n_outputs)
        head = head._replace(inverse_link=inverse_link(net))
    else:
        values = primary(output).detach()
        takes_sigmoid = head.link == "identity" and isinstance(net.criterion_, nn.BCELoss)
        if takes_sigmoid and values.min() >= 0 and values.max() <= 1:
            head = head._replace(link="sigmoid")
        if not overridden(net, ["get_loss"]):
            _check_classification_criterion(net, head)
    net.input_kinds_, net.head_ = kinds, head._asdict()


def inverse_link(net: NeuralNet) -> str | None:
    """Return the function that a regressor's criterion applies to the output, by its name."""
    criterion = net.criterion
    kind = criterion if isinstance(criterion, type) else type(criterion)
    if net.predict_nonlinearity != "auto" or overridden(net, ["get_loss"]):
        return None
    if issubclass(kind, nn.PoissonNLLLoss):
        takes_log = getattr(net, "criterion__log_input", getattr(criterion, "log_input", True))
        return "exp" if takes_log else None
    return "sigmoid" if issubclass(kind, nn.BCEWithLogitsLoss) else None


def distribution_of(net: object) -> str | None:
    """Return a NetRegressor's `distribution`, and None for anything else."""
    return getattr(net, "distribution", None) if is_skens_net(net) else None


def _find_input_kinds(net: NeuralNet, X: TensorTree) -> tuple[tuple[str, ...], TensorTree]:
    """Return the kind of dtype that the module accepts for each tensor of `X`, and its output.

    Floats are tried first, so integers stay integers only where the module needs them.
    """
    options = [_possible_kinds(tensor) for tensor in tensors_in(X)]
    as_given = tuple(_kind(tensor) for tensor in tensors_in(X))
    preferred, *others = itertools.islice(itertools.product(*options), _MAX_CASTS)
    errors = {}
    for kinds in dict.fromkeys([preferred, as_given, *others]):
        try:
            return kinds, net.infer(input_cast(net, kinds)(X))
        except _INPUT_ERRORS as error:
            errors[kinds] = error
    # An error about dtypes is the least informative, since other dtypes failed too.
    cause = next((e for e in errors.values() if "type" not in str(e).lower()), errors[as_given])
    if hasattr(net, "encoder_") and isinstance(net.module_, nn.Sequential):
        raise ValueError(
            f"The module {type(net.module_[1]).__name__} fails on the "
            f"{net.module_[0].out_features} features that encode=True gives it: "
            f"{first_line(cause)}. Give its class an argument n_inputs, or begin it with a "
            "torch.nn.LazyLinear."
        ) from cause
    shapes = [tuple(tensor.shape[1:]) for tensor in tensors_in(X)]
    raise ValueError(
        f"The module {type(net.module_).__name__} fails on rows of X of shape "
        f"{shapes[0] if len(shapes) == 1 else shapes}: {first_line(cause)}. Make the module's "
        "input fit X."
    ) from cause


def _kind(tensor: torch.Tensor) -> str:
    if tensor.is_floating_point():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "int64"


def _possible_kinds(tensor: torch.Tensor) -> list[str]:
    kind = _kind(tensor)
    if kind == "float":
        return ["float", "int64"] if is_whole(tensor) else ["float"]
    if kind == "bool":
        return ["bool", "float"]
    exact = not tensor.numel() or int(tensor.long().abs().max()) < _EXACT_IN_FLOAT32
    return ["float", "int64"] if exact else ["int64", "float"]


def _squeezes(net: NeuralNet, kinds: tuple[str, ...], one_row: TensorTree, head: Head) -> bool:
    """Return whether the module drops the batch axis of a single row, or fails on one."""
    try:
        return primary(net.infer(input_cast(net, kinds)(one_row))).ndim < (1 if head.flat else 2)
    except (*_INPUT_ERRORS, ValueError):
        return True


def _find_head(net: NeuralNet, output: TensorTree, data: Data) -> Head:
    """Describe the module's output, which must have a column for each class or target."""
    several, output, count = isinstance(output, tuple), primary(output), data.n_outputs
    if not isinstance(output, torch.Tensor) or output.ndim not in (1, 2):
        found = (
            f"shape {tuple(output.shape)}" if hasattr(output, "shape") else type(output).__name__
        )
        raise ValueError(
            f"The module returns {found}. Make it return a tensor of shape (n_samples, {count}), "
            "alone or first in a tuple."
        )
    flat = output.ndim == 1
    width = 1 if flat else output.shape[1]
    task = "binary" if (data.task, width, count) == ("multiclass", 1, 2) else data.task
    if task == "regression" and distribution_of(net) == "quantile":
        return Head(task, "identity", flat, several, levels=_levels(net, width, count))
    normal = task == "regression" and distribution_of(net) == "normal"
    if normal and width != 2 * count:
        raise ValueError(
            f"The module has {width} outputs, but distribution='normal' needs {2 * count} for "
            f"{count} targets. Make it return one tensor of shape (n_samples, {2 * count}): the "
            "means, and then raw outputs from which the net makes the standard deviations."
        )
    if width != count and task != "binary" and not normal:
        noun, alternative = {
            "multiclass": ("classes", ", or list all labels in the net's classes="),
            "multilabel": ("labels", ""),
            "regression": ("targets", "; for variances, use NetRegressor(distribution='normal')"),
        }[task]
        raise ValueError(
            f"The module has {width} outputs, but y has {count} {noun}. Give its last layer "
            f"{count} outputs{alternative if width > count else ''}."
        )
    link = "identity" if task == "regression" else _find_link(output)
    return Head(task, link, flat, several, normal=normal)


def _levels(net: NeuralNet, width: int, n_targets: int) -> tuple[float, ...]:
    """The levels of a quantile net. If it was given none, the module's width decides how many."""
    count = width // n_targets - 1 if net.levels is None else len(net.levels)
    if count < 2 or width != n_targets * (1 + count):
        needed = len(LEVELS if net.levels is None else net.levels)
        raise ValueError(
            f"The module has {width} outputs, but distribution='quantile' with {needed} levels "
            f"needs {n_targets * (1 + needed)} for {n_targets} targets. Make it return one tensor "
            "of that width: the means, and then raw outputs from which the net makes the quantiles."
        )
    levels = default_levels(count) if net.levels is None else check_levels(net.levels)
    return tuple(np.sort(levels).tolist())


def _find_link(output: torch.Tensor) -> str:
    values = on_host(output)
    tolerance = max(1e-5, 4 * torch.finfo(output.dtype).eps)
    if output.ndim == 2 and output.shape[1] > 1:
        if values.min() >= 0 and (values.sum(1) - 1).abs().max() < tolerance:
            return "softmax"
        if values.logsumexp(1).abs().max() < tolerance:
            return "log_softmax"
    # Logits can lie between 0 and 1 by chance, so only the last operation shows a sigmoid.
    node = output.grad_fn
    while node is not None and node.name().startswith(("View", "Squeeze", "Select", "Reshape")):
        node = node.next_functions[0][0]
    return "sigmoid" if node is not None and node.name().startswith("Sigmoid") else "identity"


def _check_regression_criterion(net: NeuralNet, head: Head, n_targets: int) -> None:
    kind = type(net.criterion_)
    if n_targets == 1 and not head.has_spread and kind in (nn.CrossEntropyLoss, nn.NLLLoss):
        raise ValueError(
            f"criterion={kind.__name__} is for classes, and teaches a regressor nothing. Set "
            "criterion=torch.nn.MSELoss, or use a classifier."
        )
    from_torch = kind.__module__.startswith("torch.nn.") and not overridden(net, ["get_loss"])
    if from_torch and head.normal != (kind is nn.GaussianNLLLoss):
        raise ValueError(
            f"criterion={kind.__name__} takes no variance, which distribution='normal' predicts. "
            "Leave criterion out."
            if head.normal
            else "criterion=GaussianNLLLoss needs a variance. Use "
            "NetRegressor(distribution='normal')."
        )


def _check_classification_criterion(net: NeuralNet, head: Head) -> None:
    """Reject a criterion that doesn't match the module's output, before it gives NaN."""
    criterion = net.criterion_
    if head.task != "multiclass" and head.link.endswith("softmax"):
        raise ValueError(
            "The module ends in a softmax, but the labels of a multi-label y are independent. "
            "Remove the softmax, and set criterion=torch.nn.BCEWithLogitsLoss."
        )
    if head.link == "log_softmax" and type(criterion) is nn.NLLLoss:
        _use_cross_entropy(net)
        return
    known = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.MSELoss)
    if not isinstance(criterion, known):
        return
    # Of skorch's nets, only NeuralNetClassifier takes the logarithm that NLLLoss needs.
    lacks_log = head.link == "softmax" and not isinstance(net, NeuralNetClassifier)
    if not isinstance(criterion, head.criterion):
        fix = f"Set criterion=torch.nn.{head.criterion.__name__}"
    elif lacks_log or (head.task, head.link) == ("multiclass", "sigmoid"):
        fix = "Make the module return logits, and set criterion=torch.nn.CrossEntropyLoss"
    else:
        return
    raise ValueError(
        f"criterion={type(criterion).__name__} does not fit a module that returns "
        f"{_LINK_NAMES[head.link]} for a {head.task} task. {fix}."
    )


def _use_cross_entropy(net: NeuralNet) -> None:
    """Replace NLLLoss on log-probabilities, of which skorch would take the logarithm again."""
    old = net.criterion_
    new = nn.CrossEntropyLoss(old.weight, ignore_index=old.ignore_index, reduction=old.reduction)
    net.criterion_ = new
    if not is_skens_net(net):  # then it is an ensemble's copy, whose parameters may change
        net.criterion = new if isinstance(net.criterion, nn.Module) else nn.CrossEntropyLoss
