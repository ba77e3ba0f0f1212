"""The links of a `Chain`: operations whose backward pass is written out.

Activations have the shape (members, features, rows). With rows last, every pass over them runs
along contiguous memory, however few the features or classes are.

A link takes the arguments of the torch function that it stands for, with stacked tensors. It
returns its output and its backward pass. Links are optional: a program with any other operation
runs by the rules in `_rules.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skens._stack._rules import dropout_mask

# Takes the output's gradient, which it may overwrite, and adds to the weights' gradients. Returns
# the input's gradient, or anything if its second argument says that this isn't needed.
Backward = Callable[[Tensor, bool], Any]
Link = Callable[..., tuple[Tensor, Backward]]
aten = torch.ops.aten
_MANY_ROWS = 512  # for which a product and a sum are faster than baddbmm


def _add_gradient(weights: Tensor, gradient: Tensor) -> None:
    weights.grad = gradient if weights.grad is None else weights.grad + gradient


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Backward]:
    """The product with the weights, plus the bias."""

    def backward(gradient: Tensor, needs_input_grad: bool) -> Tensor | None:
        if weight.requires_grad:
            _add_gradient(weight, gradient.bmm(x.mT))
        if bias is not None and bias.requires_grad:
            _add_gradient(bias, gradient.sum(2))
        return weight.mT.bmm(gradient) if needs_input_grad else None

    if x.shape[2] == 1 and bias is not None:  # for one row, this way round is three times as fast
        return bias.unsqueeze(1).baddbmm(x.mT, weight.mT).mT, backward
    if bias is not None and x.shape[2] >= _MANY_ROWS and x.is_cpu:
        return weight.bmm(x).add_(bias.unsqueeze(2)), backward
    return weight.bmm(x) if bias is None else bias.unsqueeze(2).baddbmm(weight, x), backward


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Backward]:
    """The members' features, one after another, are those of one wide layer."""
    rows = x.shape[2]
    wide = x.reshape(1, -1, rows)
    means, variances, scale, shift = (
        None if tensor is None else tensor.view(-1)
        for tensor in (running_mean, running_var, weight, bias)
    )
    if training and x.is_cpu:  # where torch's kernel takes three times as long in this layout
        mean = wide[0].mean(1)
        y = wide[0] - mean[:, None]
        variance = torch.linalg.vector_norm(y, dim=1).square_().div_(rows)
        if means is not None and variances is not None:
            means.lerp_(mean, momentum)
            variances.lerp_(variance * (rows / (rows - 1)), momentum)
        inverse_std = variance.add_(eps).rsqrt_()
        y *= (inverse_std if scale is None else inverse_std * scale)[:, None]
        if shift is not None:
            y += shift[:, None]
    else:
        y, mean, inverse_std = torch.native_batch_norm(
            wide, scale, shift, means, variances, training, momentum, eps
        )

    def backward(gradient: Tensor, needs_input_grad: bool) -> Tensor | None:
        wanted = [
            needs_input_grad,
            *(each is not None and each.requires_grad for each in (weight, bias)),
        ]
        statistics = (means, variances, mean, inverse_std)
        by_x, *by_weights = aten.native_batch_norm_backward(
            gradient.reshape(wide.shape), wide, scale, *statistics, training, eps, wanted
        )
        for weights, by_weight in zip((weight, bias), by_weights, strict=True):
            if weights is not None and weights.requires_grad:
                _add_gradient(weights, by_weight.view(weights.shape))
        return by_x.view(x.shape) if needs_input_grad else None

    return y.view(x.shape), backward


def count(x: Tensor, counter: Tensor, step: int) -> tuple[Tensor, Backward]:
    """Add to a buffer, as a batch norm does to its `num_batches_tracked`."""
    counter += step
    return x, lambda gradient, _: gradient


def dropout(
    x: Tensor, p: float | tuple[float, ...], training: bool, inplace: bool
) -> tuple[Tensor, Backward]:
    """Dropout in training mode, with another mask for each member."""
    if (mask := dropout_mask(x, p)) is None:
        return x, lambda gradient, _: gradient
    return x * mask, lambda gradient, _: gradient.mul_(mask)


def relu(x: Tensor, inplace: bool = False) -> tuple[Tensor, Backward]:
    """The rectifier. It is for the chain to say whether `x` may be overwritten."""
    y = x.relu_() if inplace else x.relu()
    return y, lambda g, _: aten.threshold_backward.grad_input(g, y, 0, grad_input=g)


def _leaky_relu(
    x: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> tuple[Tensor, Backward]:
    y = F.leaky_relu(x, negative_slope)
    return y, lambda gradient, _: aten.leaky_relu_backward(gradient, x, negative_slope, False)


def _elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> tuple[Tensor, Backward]:
    return F.elu(x, alpha), lambda gradient, _: aten.elu_backward(gradient, alpha, 1, 1, False, x)


def _gelu(x: Tensor, approximate: str = "none") -> tuple[Tensor, Backward]:
    y = F.gelu(x, approximate=approximate)
    return y, lambda gradient, _: aten.gelu_backward(gradient, x, approximate=approximate)


def _silu(x: Tensor, inplace: bool = False) -> tuple[Tensor, Backward]:
    return F.silu(x), lambda gradient, _: aten.silu_backward(gradient, x)


def _tanh(x: Tensor) -> tuple[Tensor, Backward]:
    y = x.tanh()
    return y, lambda gradient, _: aten.tanh_backward(gradient, y)


def _sigmoid(x: Tensor) -> tuple[Tensor, Backward]:
    y = x.sigmoid()
    return y, lambda gradient, _: aten.sigmoid_backward(gradient, y)


def softmax(
    x: Tensor, dim: int, _stacklevel: int = 3, dtype: Any = None
) -> tuple[Tensor, Backward]:
    """The softmax over the features."""
    y = x.softmax(1)
    return y, lambda g, _: g.sub_((g * y).sum(1, keepdim=True)).mul_(y)


def log_softmax(
    x: Tensor, dim: int, _stacklevel: int = 3, dtype: Any = None
) -> tuple[Tensor, Backward]:
    """The log-softmax over the features."""
    y = x.log_softmax(1)
    return y, lambda g, _: g.addcmul_(y.exp(), g.sum(1, keepdim=True), value=-1)


def subtract(x: Tensor, other: Tensor | float) -> tuple[Tensor, Backward]:
    """Subtract a number, or a buffer with a value for each feature."""
    return x - _by_feature(other), lambda gradient, _: gradient


def divide(x: Tensor, other: Tensor | float) -> tuple[Tensor, Backward]:
    """Divide by a number, or a buffer with a value for each feature."""
    divisor = _by_feature(other)
    return x / divisor, lambda gradient, _: gradient.div_(divisor)


def _by_feature(values: Tensor | float) -> Tensor | float:
    return values.view(len(values), -1, 1) if isinstance(values, Tensor) else values


def suits(link: Link, x: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether a link, which sees each row as flat, does what torch does to one member's `x`."""
    if link is linear:
        weight, bias = arguments["weight"], arguments.get("bias")
        return x.ndim == 2 and weight.ndim == 3 and (bias is None or bias.shape == weight.shape[:2])
    if link is batch_norm:
        return x.ndim == 2
    if link in (softmax, log_softmax):
        return x.ndim == 2 and arguments["dim"] in (1, -1)
    if isinstance(other := arguments.get("other"), Tensor):
        return other.shape[1:] == x.shape[1:] and not other.requires_grad
    return True


def cross_entropy(logits: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each member's mean loss, and its gradient by the logits: softmax(logits) - onehot(y)."""
    labels = y.unsqueeze(1)
    log_proba = logits.log_softmax(1)
    log_likelihood = log_proba.gather(1, labels)
    gradient = log_proba.exp_().scatter_(1, labels, log_likelihood.exp().sub_(1))
    if weights is None:
        return log_likelihood.mean((1, 2)).neg_(), gradient.div_(y.shape[1])
    row_weights = weights.unsqueeze(1) / y.shape[1]
    return log_likelihood.mul_(row_weights).sum((1, 2)).neg_(), gradient.mul_(row_weights)


LINKS: dict[Any, Link] = {
    F.linear: linear,
    F.batch_norm: batch_norm,
    F.dropout: dropout,
    F.leaky_relu: _leaky_relu,
    F.elu: _elu,
    F.gelu: _gelu,
    F.silu: _silu,
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], relu),
    **dict.fromkeys([torch.tanh, Tensor.tanh], _tanh),
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid], _sigmoid),
    **dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax], softmax),
    **dict.fromkeys([F.log_softmax, torch.log_softmax, Tensor.log_softmax], log_softmax),
    **dict.fromkeys([torch.sub, Tensor.sub], subtract),
    **dict.fromkeys([torch.div, Tensor.div], divide),
}
FIRST_LAYERS: set[Link] = set()  # links that give their input no gradient
