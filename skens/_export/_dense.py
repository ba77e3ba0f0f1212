"""Equal chains of dense layers as one module, with one batched product for each layer.

An export has no rows on which to try a stack, so only modules whose code is known are stacked.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from skens._stack._state import ModuleState, has_hooks
from skens._utils._typing import TensorTree
from skens.nets import MLP, TableEmbedding
from skens.nets._embedding import embed_stacked

_ELEMENTWISE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Dropout, nn.Identity),
)
_ALONG_OUTPUTS = (nn.Softmax, nn.LogSoftmax)


def _layers(module: Any) -> list[Any]:
    layers = list(module.layers if type(module) is MLP else module)
    flattens = layers and repr(layers[0]) == repr(nn.Flatten())
    return layers[1:] if flattens else layers


def _stacks(layer: nn.Module) -> bool:
    if type(layer) is nn.Linear:
        return layer.bias is not None
    return type(layer) in _ELEMENTWISE or (type(layer) in _ALONG_OUTPUTS and layer.dim in (1, -1))


def dense_design(module: nn.Module) -> Hashable:
    """What modules must share to be stacked, or None for one that can't be."""
    if type(module) not in (MLP, nn.Sequential):
        return None
    if any(has_hooks(layer) or "forward" in vars(layer) for layer in module.modules()):
        return None
    layers = _layers(module)
    known = layers and type(layers[0]) is nn.Linear and all(map(_stacks, layers))
    state = ModuleState(module)
    return (state.signature, state.numbers) if known else None


class DenseStack(nn.Module):
    """Modules of one `dense_design`, whose layers it takes over."""

    input_shift: torch.Tensor | None
    input_scale: torch.Tensor

    def __init__(self, modules: Sequence[Any]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        embedded = type(modules[0]) is MLP and hasattr(modules[0], "input_embedding")
        if embedded:
            self.layers.append(_Embeddings([module.input_embedding for module in modules]))
        for same in zip(*map(_layers, modules), strict=True):
            if type(same[0]) in _ALONG_OUTPUTS:
                same[0].dim = -1
            self.layers.append(_Linears(same) if type(same[0]) is nn.Linear else same[0])
        for name in ("input_shift", "input_scale"):
            values = None
            if type(modules[0]) is MLP and not embedded:
                values = torch.stack([getattr(m, name) for m in modules])[:, None]
                values = values[0].clone() if (values == values[0]).all() else values
            self.register_buffer(name, values)

    def forward(self, X: TensorTree) -> torch.Tensor:
        """The outputs, of shape (members, rows, outputs)."""
        parts = [X[key] for key in sorted(X)] if isinstance(X, Mapping) else [X]
        x = torch.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)
        if self.input_shift is not None:
            x = (x.to(self.input_shift.dtype) - self.input_shift) / self.input_scale
        return self.layers(x)


class _Embeddings(nn.Module):
    def __init__(self, layers: Sequence[TableEmbedding]) -> None:
        super().__init__()
        self.names, self.count = list(layers[0].state_dict()), len(layers)
        for name in self.names:
            values = torch.stack([getattr(layer, name).detach() for layer in layers])
            if isinstance(getattr(layers[0], name), nn.Parameter):
                self.register_parameter(name, nn.Parameter(values))
            else:
                self.register_buffer(name, values)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tensors = {name: getattr(self, name) for name in self.names}
        return embed_stacked(x.t().expand(self.count, -1, -1), 0.0, tensors).transpose(1, 2)


class _Linears(nn.Module):
    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        weight = torch.stack([layer.weight.detach().T for layer in layers]).contiguous()
        bias = torch.stack([layer.bias.detach() for layer in layers])[:, None]
        self.weight = nn.Parameter(weight, layers[0].weight.requires_grad)
        self.bias = nn.Parameter(bias, layers[0].bias.requires_grad)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(self.bias, x.expand(self.weight.shape[0], -1, -1), self.weight)

    def extra_repr(self) -> str:
        return "members={}, in_features={}, out_features={}".format(*self.weight.shape)
