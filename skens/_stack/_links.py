"""The operations that a chain is made of, each with its backward pass written out.

Activations have the shape (members, features, rows). With rows last, every pass over them runs
along contiguous memory, however few the features or classes are.

A link takes the arguments of the torch function that it stands for, with all members' tensors in
place of one's. It returns its output and a `Pull`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skens._stack._layers import dropout_mask
from skens.nets._embedding import embed_stacked, embed_table

# It takes the output's gradient, which it may overwrite, and adds to the weights' gradients. It
# returns the input's, which it may leave out if its second argument is False.
Pull = Callable[[Tensor, bool], Any]
Link = Callable[..., tuple[Tensor, Pull]]
aten = torch.ops.aten


def _add_gradient(weights: Tensor, gradient: Tensor) -> None:
    weights.grad = gradient if weights.grad is None else weights.grad + gradient


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Pull]:
    """The product with the weights, plus the bias."""

    def pull(gradient: Tensor, further: bool) -> Tensor | None:
        if weight.requires_grad:
            _add_gradient(weight, gradient.bmm(x.mT))
        if bias is not None and bias.requires_grad:
            _add_gradient(bias, gradient.sum(2))
        return weight.mT.bmm(gradient) if further else None

    if x.shape[2] == 1 and bias is not None:  # for one row, this way round is three times as fast
        return bias.unsqueeze(1).baddbmm(x.mT, weight.mT).mT, pull
    return weight.bmm(x) if bias is None else bias.unsqueeze(2).baddbmm(weight, x), pull


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Pull]:
    """The members' features, one after another, are those of one wide layer."""
    rows = x.shape[2]
    if training and rows == 1:
        raise ValueError(
            "A training batch has one row, which a batch norm can't take. Set "
            "iterator_train__drop_last=True, or change batch_size."
        )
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

    def pull(gradient: Tensor, further: bool) -> Tensor | None:
        wanted = [further, *(each is not None and each.requires_grad for each in (weight, bias))]
        statistics = (means, variances, mean, inverse_std)
        by_x, *by_weights = aten.native_batch_norm_backward(
            gradient.reshape(wide.shape), wide, scale, *statistics, training, eps, wanted
        )
        for weights, own in zip((weight, bias), by_weights, strict=True):
            if weights is not None and weights.requires_grad:
                _add_gradient(weights, own.view(weights.shape))
        return by_x.view(x.shape) if further else None

    return y.view(x.shape), pull


def count(x: Tensor, counter: Tensor, step: int) -> tuple[Tensor, Pull]:
    """Add to a buffer, as a batch norm does to its `num_batches_tracked`."""
    counter += step
    return x, lambda gradient, _: gradient


def dropout(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> tuple[Tensor, Pull]:
    """Dropout, with another mask for each member."""
    if not (training and p):
        return x, lambda gradient, _: gradient
    mask = dropout_mask(x, p)
    return x * mask, lambda gradient, _: gradient.mul_(mask)


def relu(x: Tensor, inplace: bool = False) -> tuple[Tensor, Pull]:
    """The rectifier. It is for the chain to say whether `x` may be overwritten."""
    y = x.relu_() if inplace else x.relu()
    return y, lambda g, _: aten.threshold_backward.grad_input(g, y, 0, grad_input=g)


def _leaky_relu(
    x: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> tuple[Tensor, Pull]:
    y = F.leaky_relu(x, negative_slope)
    return y, lambda gradient, _: aten.leaky_relu_backward(gradient, x, negative_slope, False)


def _elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> tuple[Tensor, Pull]:
    return F.elu(x, alpha), lambda gradient, _: aten.elu_backward(gradient, alpha, 1, 1, False, x)


def _gelu(x: Tensor, approximate: str = "none") -> tuple[Tensor, Pull]:
    y = F.gelu(x, approximate=approximate)
    return y, lambda gradient, _: aten.gelu_backward(gradient, x, approximate=approximate)


def _silu(x: Tensor, inplace: bool = False) -> tuple[Tensor, Pull]:
    return F.silu(x), lambda gradient, _: aten.silu_backward(gradient, x)


def _tanh(x: Tensor) -> tuple[Tensor, Pull]:
    y = x.tanh()
    return y, lambda gradient, _: aten.tanh_backward(gradient, y)


def _sigmoid(x: Tensor) -> tuple[Tensor, Pull]:
    y = x.sigmoid()
    return y, lambda gradient, _: aten.sigmoid_backward(gradient, y)


def softmax(x: Tensor, dim: int, _stacklevel: int = 3, dtype: Any = None) -> tuple[Tensor, Pull]:
    """The softmax over the features."""
    y = x.softmax(1)
    return y, lambda g, _: g.sub_((g * y).sum(1, keepdim=True)).mul_(y)


def log_softmax(
    x: Tensor, dim: int, _stacklevel: int = 3, dtype: Any = None
) -> tuple[Tensor, Pull]:
    """The log-softmax over the features."""
    y = x.log_softmax(1)
    return y, lambda g, _: g.addcmul_(y.exp(), g.sum(1, keepdim=True), value=-1)


def subtract(x: Tensor, other: Tensor | float) -> tuple[Tensor, Pull]:
    """Subtract a number, or a buffer with a value for each feature."""
    return x - _by_feature(other), lambda gradient, _: gradient


def divide(x: Tensor, other: Tensor | float) -> tuple[Tensor, Pull]:
    """Divide by a number, or a buffer with a value for each feature."""
    divisor = _by_feature(other)
    return x / divisor, lambda gradient, _: gradient.div_(divisor)


def _by_feature(values: Tensor | float) -> Tensor | float:
    return values.view(len(values), -1, 1) if isinstance(values, Tensor) else values


def table_embedding(x: Tensor, penalty: float, **tensors: Tensor) -> tuple[Tensor, Pull]:
    """A `TableEmbedding`, whose backward pass is left to autograd. It must be the first link."""
    with torch.enable_grad():
        y = embed_stacked(x, penalty, tensors)
    return y.detach(), lambda gradient, _: y.backward(gradient)


def cross_entropy(logits: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each member's mean loss, and its gradient by the logits: softmax(logits) - onehot(y)."""
    labels = y.unsqueeze(1)
    logs = logits.log_softmax(1)
    own = logs.gather(1, labels)
    gradient = logs.exp_().scatter_(1, labels, own.exp().sub_(1))
    if weights is None:
        return own.mean((1, 2)).neg_(), gradient.div_(y.shape[1])
    shares = weights.unsqueeze(1) / y.shape[1]
    return own.mul_(shares).sum((1, 2)).neg_(), gradient.mul_(shares)


LINKS: dict[Any, Link] = {
    embed_table: table_embedding,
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
