"""The rules for attention. The members' sequences, one after another, are one large batch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skens._stack._rules import TAKE_CONSTANTS, broadcastable, dropout, linear, rule


@rule(F.scaled_dot_product_attention)
def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa or query.ndim < 4 or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return NotImplemented
    mask = None if attn_mask is None else _additive(broadcastable(attn_mask, query.ndim), query)
    if query.is_cpu and dropout_p:  # torch has no fused kernel for that, and slow masks
        if is_causal:
            mask = query.new_full((query.shape[-2], key.shape[-2]), -math.inf).triu(1)
        if attn_mask is None or mask is None:
            return _weights(query, key, mask, dropout_p, scale) @ value
        # As in torch, a position that may attend to nothing gives zeros.
        blind = mask.isneginf().all(-1, keepdim=True)
        output = _weights(query, key, mask.masked_fill(blind, 0), dropout_p, scale) @ value
        return output.masked_fill(blind, 0)
    if mask is not None:
        mask = mask.expand(*query.shape[:2], *mask.shape[2:]).flatten(0, 1)
    output = F.scaled_dot_product_attention(
        query.flatten(0, 1),
        key.flatten(0, 1),
        value.flatten(0, 1),
        mask,
        dropout_p,
        is_causal,
        scale=scale,
    )
    return output.unflatten(0, query.shape[:2])


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, p: float, scale: float | None
) -> Tensor:
    """The attention weights, after dropout."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    return dropout((scores if mask is None else scores.add_(mask)).softmax(-1), p)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """A mask to add to the scores, from one that may instead be True where attention is allowed."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill_(~mask, -math.inf)


@rule(F.multi_head_attention_forward)
def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    is_causal: bool,
    average_attn_weights: bool,
    use_separate_proj_weight: bool,
    **options: Any,
) -> Any:
    static = options["static_k"] is not None or options["static_v"] is not None
    if query.ndim != 4 or bias_k is not None or add_zero_attn or static:
        return NotImplemented
    weights = [options[f"{name}_proj_weight"] for name in "qkv"]
    weights = weights if use_separate_proj_weight else list(in_proj_weight.chunk(3, 1))
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3, 1)
    # From (members, positions, rows, features) to (members, rows, heads, positions, features).
    query, key, value = (
        linear(x.transpose(1, 2), weight, bias)
        .unflatten(3, (num_heads, -1))
        .transpose(2, 3)
        .contiguous()
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    # The hint that the mask is causal replaces the mask, but only where torch lets it.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    masks = []
    if attn_mask is not None and not is_causal:
        by_head = attn_mask.ndim == 4
        masks.append(
            attn_mask.unflatten(1, (-1, num_heads)) if by_head else attn_mask[:, None, None]
        )
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, :, None, None])
    masks = [each if each.is_floating_point() else _additive(~each, query) for each in masks]
    mask, p = sum(masks[1:], masks[0]) if masks else None, dropout_p * training
    if need_weights:
        attention = _weights(query, key, mask, p, None)
        output, attention = (
            attention @ value,
            attention.mean(2) if average_attn_weights else attention,
        )
    else:
        output, attention = _scaled_dot_product(query, key, value, mask, p, is_causal), None
    return linear(output.transpose(2, 3).flatten(3), out_proj_weight, out_proj_bias).transpose(
        1, 2
    ), attention


TAKE_CONSTANTS.update([F.scaled_dot_product_attention, F.multi_head_attention_forward])
