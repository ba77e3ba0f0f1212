"""Run a new module on a few rows, to learn what it needs and what it emits."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from skorch import NeuralNet, NeuralNetClassifier
from torch import nn

from skens._data._data import Data
from skens._training._head import Head, primary
from skens._training._skorch import overridden
from skens._utils._checks import first_line
from skens._utils._tensors import Cast, float_type, is_whole, tensors_in

_MOST_CASTS = 256  # tried for an input with many parts
_EXACT_IN_FLOAT32 = 2**24
_ENDINGS = {
    "identity": "raw scores (logits)",
    "softmax": "probabilities (a softmax)",
    "log_softmax": "log-probabilities",
    "sigmoid": "probabilities (a sigmoid)",
}


def find_input_kinds(net: NeuralNet, X: Any) -> tuple[tuple[str, ...], Any]:
    """The type in which the module takes each tensor of `X`, and its output for them.

    Everything is tried as floats first, so integers stay integers only where the module needs it.
    """
    options = [_options(tensor) for tensor in tensors_in(X)]
    as_given = tuple(_kind(tensor) for tensor in tensors_in(X))
    first = tuple(kinds[0] for kinds in options)
    candidates = [first, as_given, *itertools.islice(itertools.product(*options), _MOST_CASTS)]
    errors = {}
    modules = [part for part in vars(net).values() if isinstance(part, nn.Module)]
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    try:
        for module in modules:
            module.eval()
        for kinds in dict.fromkeys(candidates):
            try:
                cast = Cast(kinds, float_type(net.module_), net.device or "cpu")
                return kinds, net.infer(cast(X))
            except (RuntimeError, TypeError, IndexError) as error:
                errors[kinds] = error
    finally:
        for layer, mode in modes:
            layer.training = mode
    # A complaint about types says least, since other types were tried.
    telling = [e for e in errors.values() if "type" not in str(e).lower()] or [errors[as_given]]
    shapes = [tuple(tensor.shape[1:]) for tensor in tensors_in(X)]
    if hasattr(net, "encoder_") and isinstance(net.module_, nn.Sequential):
        raise ValueError(
            f"The module {type(net.module_[1]).__name__} fails on the "
            f"{net.module_[0].out_features} features that encode=True gives it: "
            f"{first_line(telling[0])}. Give its class an argument n_inputs, or begin it with a "
            "torch.nn.LazyLinear."
        ) from telling[0]
    raise ValueError(
        f"The module {type(net.module_).__name__} fails on rows of X of shape "
        f"{shapes[0] if len(shapes) == 1 else shapes}: {first_line(telling[0])}. Make the module's "
        "input fit X."
    ) from telling[0]


def drops_a_lone_row(net: NeuralNet, X: Any, head: Head) -> bool:
    """Whether the module's output for the one row `X` lacks the axis of rows, after a squeeze."""
    try:
        return primary(find_input_kinds(net, X)[1]).ndim < (1 if head.flat else 2)
    except ValueError:
        return True


def _kind(tensor: torch.Tensor) -> str:
    if tensor.is_floating_point():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "int64"


def _options(tensor: torch.Tensor) -> list[str]:
    kind = _kind(tensor)
    if kind == "float":
        return ["float", "int64"] if is_whole(tensor) else ["float"]
    if kind == "bool":
        return ["bool", "float"]
    exact = not tensor.numel() or int(tensor.long().abs().max()) < _EXACT_IN_FLOAT32
    return ["float", "int64"] if exact else ["int64", "float"]


def find_head(output: Any, data: Data) -> Head:
    """The form of `output`, which must have an output for each class or target of `data`."""
    several, output = isinstance(output, tuple), primary(output)
    if not isinstance(output, torch.Tensor) or output.ndim not in (1, 2):
        found = (
            f"shape {tuple(output.shape)}" if hasattr(output, "shape") else type(output).__name__
        )
        raise ValueError(
            f"The module returns {found}. Make it return a tensor of shape (n_samples, "
            f"{data.n_outputs}), alone or first in a tuple."
        )
    flat = output.ndim == 1
    width = 1 if flat else output.shape[1]
    binary = data.task == "multiclass" and (width, data.n_outputs) == (1, 2)
    # Whether the net wants variances is left to `match_criterion`.
    normal = data.task == "regression" and width == 2 * data.n_outputs
    if width != data.n_outputs and not (binary or normal):
        noun = {"multiclass": "classes", "multilabel": "labels", "regression": "targets"}[data.task]
        rare = ", or list all labels in the net's classes=" * (data.task == "multiclass")
        twice = f", or {2 * data.n_outputs} for distribution='normal'" * (data.task == "regression")
        raise ValueError(
            f"The module has {width} outputs, but y has {data.n_outputs} {noun}. Give its last "
            f"layer {data.n_outputs} outputs{rare if width > data.n_outputs else ''}{twice}."
        )
    task = "binary" if binary else data.task
    link = "identity" if task == "regression" else _link(output)
    return Head(task, link, flat, several, normal=normal)


def _link(output: torch.Tensor) -> str:
    values = output.detach().double()
    tolerance = max(1e-5, 4 * torch.finfo(output.dtype).eps)
    if output.ndim == 2 and output.shape[1] > 1:
        if values.min() >= 0 and (values.sum(1) - 1).abs().max() < tolerance:
            return "softmax"
        if values.logsumexp(1).abs().max() < tolerance:
            return "log_softmax"
    # Logits can lie between 0 and 1 by chance, so only the last operation tells a sigmoid.
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(("View", "Squeeze", "Select", "Reshape")):
        node = node.next_functions[0][0]
    return "sigmoid" if node is not None and node.name().startswith("Sigmoid") else "identity"


def usual_criterion(head: Head) -> type[nn.Module]:
    """The criterion that fits a module's output."""
    if head.task == "regression":
        return nn.GaussianNLLLoss if head.normal else nn.MSELoss
    if head.task == "multiclass":
        return nn.NLLLoss if head.link == "softmax" else nn.CrossEntropyLoss
    return nn.BCELoss if head.link == "sigmoid" else nn.BCEWithLogitsLoss


def match_criterion(net: NeuralNet, head: Head, output: Any) -> Head:
    """Refuse a criterion that does not fit the module's output, before it gives NaN or nonsense."""
    criterion, values = net.criterion_, primary(output).detach()
    if isinstance(criterion, nn.BCELoss) and values.min() >= 0 and values.max() <= 1:
        head = head._replace(link="sigmoid") if head.link == "identity" else head
    if head.task == "regression":
        _check_distribution(net, head, 1 if head.flat else values.shape[1])
        if values.numel() == len(values) and type(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss):
            raise ValueError(
                f"criterion={type(criterion).__name__} is for classes, and teaches a regressor "
                "nothing. Set criterion=torch.nn.MSELoss, or use a classifier."
            )
    if head.task == "regression" or overridden(net, ["get_loss"]):
        return head
    if head.task != "multiclass" and head.link.endswith("softmax"):
        raise ValueError(
            "The module ends in a softmax, but the labels of a multi-label y are independent. "
            "Remove the softmax, and set criterion=torch.nn.BCEWithLogitsLoss."
        )
    if head.link == "log_softmax" and type(criterion) is nn.NLLLoss:
        _use_cross_entropy(net)
        return head
    known = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.MSELoss)
    fits = isinstance(criterion, usual_criterion(head))
    if head.task == "multiclass":
        # Of skorch's nets, only NeuralNetClassifier takes the logarithm that NLLLoss needs.
        fits &= head.link != "softmax" or isinstance(net, NeuralNetClassifier)
        fits &= head.link != "sigmoid"
    if fits or not isinstance(criterion, known):
        return head
    fix = f"Set criterion=torch.nn.{usual_criterion(head).__name__}"
    if isinstance(criterion, usual_criterion(head)):
        fix = "Make the module return logits, and set criterion=torch.nn.CrossEntropyLoss"
    raise ValueError(
        f"criterion={type(criterion).__name__} does not fit a module that returns "
        f"{_ENDINGS[head.link]} for a {head.task} task. {fix}."
    )


def wants_variance(net: Any) -> bool:
    """Whether a net is a NetRegressor that is set to predict a mean and a variance."""
    return hasattr(net, "_adapt_to") and getattr(net, "distribution", None) == "normal"


def _check_distribution(net: NeuralNet, head: Head, width: int) -> None:
    """Refuse a regressor whose module, criterion and `distribution` disagree."""
    if head.normal and not wants_variance(net):
        raise ValueError(
            f"The module has {width} outputs, but y has {width // 2} targets. Give its last layer "
            f"{width // 2} outputs; or, for means and variances, use "
            "NetRegressor(distribution='normal')."
        )
    if wants_variance(net) and not head.normal:
        raise ValueError(
            f"The module has {width} outputs, but distribution='normal' needs {2 * width} for "
            f"{width} targets. Make it return one tensor of shape (n_samples, {2 * width}): the "
            "means, and then raw outputs from which the net makes the standard deviations."
        )
    kind = type(net.criterion_)
    stock = kind.__module__.startswith("torch.nn.") and not overridden(net, ["get_loss"])
    if stock and head.normal != (kind is nn.GaussianNLLLoss):
        raise ValueError(
            f"criterion={kind.__name__} takes no variance, which distribution='normal' predicts. "
            "Leave criterion out."
            if head.normal
            else "criterion=GaussianNLLLoss needs a variance. Use "
            "NetRegressor(distribution='normal')."
        )


def _use_cross_entropy(net: NeuralNet) -> None:
    """Swap NLLLoss for the same loss on log-probabilities, which skorch doesn't log again."""
    old = net.criterion_
    new = nn.CrossEntropyLoss(old.weight, ignore_index=old.ignore_index, reduction=old.reduction)
    net.criterion_ = new
    if not hasattr(net, "_adapt_to"):  # a member, which is our own copy of the user's net
        net.criterion = new if isinstance(net.criterion, nn.Module) else nn.CrossEntropyLoss
