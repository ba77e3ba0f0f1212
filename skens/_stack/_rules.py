"""Stacked versions of torch functions. To speed up a new type of layer, add its rule here.

A rule takes the arguments of the function that it stands for, except that every tensor has a
leading member axis, and returns the stacked result. It may return `NotImplemented` for arguments
that it doesn't handle. That call, like any function without a rule, runs under `torch.vmap`, or
for each member in turn if vmap can't run it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skens._stack._program import NotStackableError, expect

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
TAKE_CONSTANTS: set[Callable[..., Any]] = set()  # their rules get constants with a member axis
# They change only the shape, so the recorded shape of their output is all that is needed.
RESHAPES = {
    *(torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze, torch.unflatten),
    *(Tensor.flatten, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze, Tensor.unflatten),
    *(Tensor.view, Tensor.view_as, Tensor.reshape_as),
}


def rule(*functions: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Register the decorated function as the stacked version of these torch functions."""

    def register(stacked: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, stacked))
        return stacked

    return register


@rule(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """The output lies in memory as (members, features, rows)."""
    if weight.ndim != 3 or (bias is not None and bias.shape != weight.shape[:2]):
        return NotImplemented
    # With the weights first in the product, their gradient comes out in their own layout.
    x = _rows_last(input)
    output = (weight.bmm(x) if bias is None else bias.unsqueeze(2).baddbmm(weight, x)).mT
    return output if input.ndim == 3 else output.reshape(*input.shape[:-1], -1)


def _rows_last(x: Tensor) -> Tensor:
    """A view of shape (members, features, rows), with all inner axes joined as rows."""
    return (x if x.ndim == 3 else x.reshape(len(x), -1, x.shape[-1])).mT


@rule(F.layer_norm)
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    transposed = input.is_cpu and input.stride(-1) != 1 and len(normalized_shape) == 1
    if transposed and weight is not None and bias is not None and input.dtype == weight.dtype:
        output = _TransposedLayerNorm.apply(_rows_last(input), weight, bias, eps)
        return output.mT.reshape(input.shape)
    output = F.layer_norm(input, normalized_shape, eps=eps)
    output = output if weight is None else output * broadcastable(weight, output.ndim)
    return output if bias is None else output + broadcastable(bias, output.ndim)


class _TransposedLayerNorm(torch.autograd.Function):
    """For the layout (members, features, rows), which torch's kernel would transpose both ways."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        normalized = x - x.mean(1, keepdim=True)
        output = normalized * normalized
        inverse_std = output.mean(1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(normalized.mul_(inverse_std), inverse_std, weight)
        return torch.mul(normalized, weight.unsqueeze(2), out=output).add_(bias.unsqueeze(2))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        normalized, inverse_std, weight = ctx.saved_tensors
        product, averaging = gradient * normalized, weight.unsqueeze(1) / weight.shape[1]
        by_weight, along_normalized = product.sum(2), averaging.bmm(product)
        by_x = torch.mul(gradient, weight.unsqueeze(2), out=product).sub_(averaging.bmm(gradient))
        by_x.addcmul_(normalized, along_normalized, value=-1).mul_(inverse_std)
        return by_x, by_weight, gradient.sum(2), None


@rule(F.group_norm)
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    # Each row is normalized by itself, so the members' rows make one batch.
    output = F.group_norm(input.flatten(0, 1), num_groups, eps=eps).unflatten(0, input.shape[:2])
    by_channel = (len(input), 1, -1, *[1] * (input.ndim - 3))
    output = output if weight is None else output * weight.reshape(by_channel)
    return output if bias is None else output + bias.reshape(by_channel)


@rule(F.batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    tensors = running_mean, running_var, weight, bias
    if input.ndim > 3 and input.is_cpu:
        # With few channels it is ten times slower in the layout that convolutions leave.
        input = input.contiguous() if input.shape[2] < 32 else input
        return _member_by_member(F.batch_norm, input, *tensors, **options)
    # Side by side, the members' channels are those of one wide layer.
    flat = (None if tensor is None else tensor.view(-1) for tensor in tensors)
    output = F.batch_norm(input.transpose(0, 1).flatten(1, 2), *flat, **options)  # type: ignore[arg-type]
    return output.unflatten(1, (len(input), -1)).transpose(0, 1)


@rule(F.embedding)
def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    n_members, size = weight.shape[:2]
    # Past the end of one member's table lies the next member's, so torch would not notice.
    offsets = broadcastable(torch.arange(n_members, device=input.device) * size, input.ndim)
    rows = torch.where((input >= 0) & (input < size), input + offsets, -1)
    return _padded(F.embedding(rows, weight.flatten(0, 1)), input, size, padding_idx, options)


def embedding_under_vmap(
    input: Tensor, weight: Tensor, padding_idx: int | None, **options: Any
) -> Tensor:
    """`F.embedding`, whose own rule in vmap gets padding and bounds right for one member only."""
    size = len(weight)
    return _padded(weight[torch.where(input >= 0, input, size)], input, size, padding_idx, options)


def _padded(
    output: Tensor, input: Tensor, size: int, padding_idx: int | None, options: dict[str, Any]
) -> Tensor:
    """Looked-up rows, without a gradient for the padding index."""
    if options["max_norm"] is not None or options["sparse"] or options["scale_grad_by_freq"]:
        raise NotStackableError(
            "the module has an Embedding with max_norm, sparse or scale_grad_by_freq"
        )
    if padding_idx is None:
        return output
    return torch.where((input == padding_idx % size).unsqueeze(-1), output.detach(), output)


@rule(F.dropout)
def dropout(input: Tensor, p: float | tuple[float, ...], **options: bool) -> Tensor:
    """Dropout in training mode, with another mask for each member."""
    # The mask lies in memory as the input does, which makes their product several times faster.
    axes = sorted(range(1, input.ndim), key=input.stride, reverse=True)
    mask = dropout_mask(input.permute(0, *axes), p)
    return input if mask is None else input * mask.movedim(list(range(1, input.ndim)), axes)


def dropout_mask(x: Tensor, p: float | tuple[float, ...]) -> Tensor | None:
    """What dropout multiplies `x` by, or None if `p` is zero. `p` may differ by member."""
    rates = p if isinstance(p, tuple) else (p,)
    if not any(rates):
        return None
    if not (x.is_cpu and all(rate == 0 or 1e-3 < rate < 0.9999 for rate in rates)):
        masks = [F.dropout(torch.ones_like(part), rate) for part, rate in _split(x, rates)]
        return masks[0] if len(masks) == 1 else torch.cat(masks)
    # On a CPU torch's own masks would take longer than all the rest of a step.
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = bits.random_raw(math.ceil(x.numel() / 4)).view(np.uint16)[: x.numel()]
    dropped = np.array([[round(rate * 2**16)] for rate in rates], np.uint16)
    scales = (1 / (1 - dropped / 2**16)).astype(np.float32)
    mask = np.multiply(draws.reshape(len(rates), -1) >= dropped, scales, dtype=np.float32)
    return torch.from_numpy(mask).view(x.shape).to(x.dtype)


def _split(x: Tensor, rates: Sequence[float]) -> zip[tuple[Tensor, float]]:
    return zip(x.chunk(len(rates)), rates, strict=True)


@rule(torch.cat)
def _cat(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Any:
    return NotImplemented if options else torch.cat(list(tensors), dim + (dim >= 0))


@rule(torch.transpose, Tensor.transpose)
def _transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return input.transpose(dim0 + (dim0 >= 0), dim1 + (dim1 >= 0))


@rule(Tensor.__getitem__)
def _index(input: Tensor, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = [(i.start, i.stop, i.step) if isinstance(i, slice) else (i,) for i in parts]
    is_view = all(i is None or i is ... or type(i) is int for each in bounds for i in each)
    return input[(slice(None), *parts)] if is_view else NotImplemented


@rule(torch.chunk, Tensor.chunk)
def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    return input.chunk(chunks, dim + (dim >= 0))


def _convolution(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """A GPU runs vmap's one grouped convolution faster, but a CPU does not."""
    if not (args and args[0].is_cpu):
        return NotImplemented
    if function is F.conv2d and args[0].ndim == 5:
        return _member_by_member(_channels_last_conv2d, *args, **kwargs)
    return _member_by_member(function, *args, **kwargs)


def _channels_last_conv2d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Convolve in the layout in which convolutions and pooling on a CPU are fastest."""
    if x.shape[1] == 1:  # it counts as contiguous in both layouts, so only its strides can tell
        x = x.squeeze(1).contiguous().unsqueeze(3).permute(0, 3, 1, 2)
    return F.conv2d(x.contiguous(memory_format=torch.channels_last), *args, **kwargs)


def _member_by_member(
    function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Call a function on each member's tensors in turn, and keep the memory layout of images."""
    n_members = len(x)
    values = [
        value.unbind() if isinstance(value, Tensor) else [value] * n_members
        for value in (*args, *kwargs.values())
    ]
    outputs = [
        function(rows, *member[: len(args)], **dict(zip(kwargs, member[len(args) :], strict=True)))
        for rows, *member in zip(x.flatten(0, 1).chunk(n_members), *values, strict=True)
    ]
    return torch.cat(outputs).unflatten(0, (n_members, -1))


def _row_by_row(n_axes: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function of a batch with `n_axes` axes, which treats each row by itself."""
    if not args or args[0].ndim != n_axes + 1:
        return NotImplemented
    output = function(args[0].flatten(0, 1), *args[1:], **kwargs)
    return output.unflatten(0, args[0].shape[:2]) if isinstance(output, Tensor) else NotImplemented


def _along_dim(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """For a function whose second argument is one axis."""
    dim = args[1] if len(args) > 1 else kwargs.pop("dim", None)
    if not args or type(dim) is not int or args[0].ndim < 2:
        return NotImplemented
    return function(args[0], dim + (dim >= 0), *args[2:], **kwargs)


def _arithmetic(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """For an elementwise function of tensors that are broadcast."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    if kwargs or tensors[0].dtype != tensors[-1].dtype:  # a scalar tensor promotes differently
        return NotImplemented
    if tensors[0].ndim == tensors[-1].ndim:
        return function(*args)
    n_axes = max(tensor.ndim for tensor in tensors)
    return function(*(broadcastable(tensor, n_axes) for tensor in args))


def broadcastable(tensor: Tensor, n_axes: int) -> Tensor:
    """`tensor` with axes of length one after its member axis."""
    return tensor[(slice(None), *[None] * (n_axes - tensor.ndim))]


def _functions(names: str) -> list[Callable[..., Any]]:
    """The functions and tensor methods of these names, with their in-place forms."""
    homes, spellings = (torch, Tensor, F), [n + end for n in names.split() for end in ("", "_")]
    return [getattr(home, name) for name in spellings for home in homes if hasattr(home, name)]


_ACTIVATIONS = "relu relu6 leaky_relu elu selu gelu silu mish softplus hardswish tanh sigmoid"
_CASTS = [Tensor.long, Tensor.int, Tensor.bool, Tensor.float, Tensor.double]
_ELEMENTWISE = [*_functions(f"{_ACTIVATIONS} abs exp log neg sqrt square sin cos"), *_CASTS]
_ARITHMETIC, _ALONG_DIM = _functions("add sub mul div"), _functions("softmax log_softmax sum mean")
RULES.update({f: f for f in _ELEMENTWISE})
RULES.update({f: functools.partial(_arithmetic, f) for f in _ARITHMETIC})
RULES.update({f: functools.partial(_along_dim, f) for f in _ALONG_DIM})
# These are as fast under vmap.
LIGHT = {*_ELEMENTWISE, *_ARITHMETIC, *_ALONG_DIM, *RESHAPES, torch.cat, Tensor.detach}
_SHARING = {Tensor.detach, vars(Tensor.__base__)["data"].__get__}
RULES.update({f: f for f in (*_SHARING, expect)})
# These return on a stacked tensor the very view that they return on each member's.
SAME_VIEWS = {*_SHARING, Tensor.__getitem__, torch.transpose, Tensor.transpose}
LIGHT |= {Tensor.__getitem__, torch.transpose, Tensor.transpose, torch.chunk, Tensor.chunk}
for _n in (1, 2, 3):
    _convolutions = _functions(f"conv{_n}d conv_transpose{_n}d")
    RULES.update({f: functools.partial(_convolution, f) for f in _convolutions})
    _pools = _functions(f"max_pool{_n}d avg_pool{_n}d adaptive_avg_pool{_n}d")
    RULES.update({f: functools.partial(_row_by_row, _n + 2, f) for f in _pools})
