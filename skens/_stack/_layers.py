"""Layers that hold all members' weights, and take all members' rows as one long batch.

The batch is member after member. The user's own `forward` runs on it unchanged, and every layer
without weights treats it like any other batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from skens.nets._embedding import TableEmbedding, embed_stacked


class _Stacked(nn.Module):
    """`tensors` has the layer's parameters and buffers by name, with a first axis of members."""

    def __init__(self, layer: Any, tensors: Mapping[str, torch.Tensor], n_members: int) -> None:
        super().__init__()
        self.n_members = n_members
        self.tensors = dict(tensors)
        # A module may read a layer's settings, such as in_features. Its weights it may not.
        vars(self).update({k: v for k, v in vars(layer).items() if not k.startswith("_")})


class _Linear(_Stacked):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.tensors["weight"], self.tensors.get("bias")  # (members, in, out)
        rows = x.reshape(self.n_members, -1, x.shape[-1])
        output = rows.bmm(weight) if bias is None else bias.unsqueeze(1).baddbmm(rows, weight)
        return output.view(*x.shape[:-1], -1)


class _InTurn(_Stacked):
    """Any layer, run on each member's rows in turn. One convolution is work enough by itself."""

    def __init__(self, layer: Any, tensors: Mapping[str, torch.Tensor], n_members: int) -> None:
        super().__init__(layer, tensors, n_members)
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(self.layer, nn.Conv2d) and x.device.type == "cpu":
            x = _channels_last(x)
        own = {name: tensor.unbind() for name, tensor in self.tensors.items()}
        outputs = [
            functional_call(self.layer, {name: each[index] for name, each in own.items()}, rows)
            for index, rows in enumerate(x.chunk(self.n_members))
        ]
        return torch.cat(outputs)


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    """The layout in which convolutions and pooling on a CPU are fastest."""
    if x.shape[1] == 1:  # it counts as contiguous in both layouts, so only its strides can tell
        return x.squeeze(1).contiguous().unsqueeze(3).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


class ViewsMayCopy(TorchFunctionMode):
    """Lets a `forward` call `view` on what a convolution has left in another layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = torch.Tensor.reshape
        return func(*args, **(kwargs or {}))


class _BatchNorm(_InTurn):
    momentum: float
    eps: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim > 2:  # with few channels it is ten times slower in the convolutions' layout
            return super().forward(x.contiguous() if x.shape[1] < 32 else x)
        flat = {name: tensor.view(-1) for name, tensor in self.tensors.items()}
        if self.training and "num_batches_tracked" in flat:
            flat["num_batches_tracked"] += 1
        # The members' features side by side are those of one wide layer.
        output = F.batch_norm(
            x.unflatten(0, (self.n_members, -1)).transpose(0, 1).flatten(1),
            flat.get("running_mean"),
            flat.get("running_var"),
            flat.get("weight"),
            flat.get("bias"),
            self.training or "running_mean" not in flat,
            self.momentum,
            self.eps,
        )
        return output.unflatten(1, (self.n_members, -1)).transpose(0, 1).flatten(0, 1)


class _LayerNorm(_Stacked):
    normalized_shape: tuple[int, ...]
    eps: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = F.layer_norm(x, self.normalized_shape, eps=self.eps)
        output = output.view(self.n_members, -1, *self.normalized_shape)
        if "weight" in self.tensors:
            output = output * self.tensors["weight"][:, None]
        if "bias" in self.tensors:
            output = output + self.tensors["bias"][:, None]
        return output.view(x.shape)


class _Embedding(_Stacked):
    num_embeddings: int
    padding_idx: int | None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Past the end of one member's table lies the next member's, so torch would not notice.
        offsets = torch.arange(self.n_members, device=x.device)[:, None] * self.num_embeddings
        rows = x.reshape(self.n_members, -1)
        rows = torch.where((rows >= 0) & (rows < self.num_embeddings), rows + offsets, -1)
        output = F.embedding(rows.view(x.shape), self.tensors["weight"].flatten(0, 1))
        return _without_padding_gradient(output, x, self.padding_idx)


def _without_padding_gradient(output: torch.Tensor, x: torch.Tensor, padding: int | None) -> Any:
    if padding is None:
        return output
    return torch.where((x == padding).unsqueeze(-1), output.detach(), output)


class IndexedEmbedding(nn.Embedding):
    """An embedding for `vmap`, whose own rule gets padding and bounds right for one member only."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Look the rows up."""
        output = self.weight[torch.where(input >= 0, input, self.num_embeddings)]
        return _without_padding_gradient(output, input, self.padding_idx)


class _TableEmbedding(_Stacked):
    penalty: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        by_member = x.unflatten(0, (self.n_members, -1)).mT
        return embed_stacked(by_member, self.penalty * self.training, self.tensors).mT.flatten(0, 1)


class _Dropout(_Stacked):
    p: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training and self.p and x.is_cpu:
            return x * dropout_mask(x, self.p)
        return F.dropout(x, self.p, self.training)


def dropout_mask(x: torch.Tensor, p: float) -> torch.Tensor:
    """What dropout multiplies `x` by: zero with the probability `p`, and one on average."""
    dropped = round(p * 2**16)
    if not (x.is_cpu and 2**6 < dropped < 2**16):
        return F.dropout(torch.ones_like(x), p)
    # On a CPU torch's own masks would take longer than all the rest of a step.
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = bits.random_raw(math.ceil(x.numel() / 4)).view(np.uint16)[: x.numel()]
    mask = np.multiply(draws >= dropped, 2**16 / (2**16 - dropped), dtype=np.float32)
    return torch.from_numpy(mask).view(x.shape).to(x.dtype)


CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
STACKED: dict[type, type[_Stacked]] = {
    **dict.fromkeys((*CONVOLUTIONS, nn.GroupNorm), _InTurn),
    nn.Linear: _Linear,
    nn.BatchNorm1d: _BatchNorm,
    nn.BatchNorm2d: _BatchNorm,
    nn.BatchNorm3d: _BatchNorm,
    nn.LayerNorm: _LayerNorm,
    nn.Embedding: _Embedding,
    nn.Dropout: _Dropout,
    TableEmbedding: _TableEmbedding,
}
