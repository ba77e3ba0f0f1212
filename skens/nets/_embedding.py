"""The first layer of a net on a table: from the encoder's matrix to features of unit scale."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

from skens._stack._links import FIRST_LAYERS, LINKS, Backward
from skens._stack._rules import rule
from skens.nets._layout import Layout
from skens.nets._modules import with_penalty

_BIN_FEATURES, _LEVEL_FEATURES = 2, 4
_CLIP = 3.0  # the size that a scaled number approaches
_TENSORS = (
    *("number_columns", "number_scaling", "flagged", "binned", "bins", "bin_weights"),
    *("indicators", "indicator_means", "level_columns", "level_counts", "level_weights"),
    *("scale", "gain"),
)


class TableEmbedding(nn.Module):
    """Features for a module, from the matrix of a `TableEncoder`.

    A net makes this layer from its training data. It gives, side by side:

    - each number, scaled by its median and interquartile range and clipped smoothly;
    - a flag for each column with missing values;
    - two learned piecewise-linear functions of each number (Gorishniy et al., 2022);
    - one-hot columns for the 32 most frequent levels of each category;
    - for a category with more levels, their frequency and a learned embedding.

    Each feature has a learned scale (Holzmüller et al., 2024). In training mode the backward pass
    adds the gradient of an L1 penalty on the scales, which turns useless features off.

    Parameters
    ----------
    layout : dict of arrays
        The columns' statistics, as a net computes them.
    penalty : float, default=0.0
        The strength of that penalty. The recorded loss leaves it out.
    gain : float, default=1.0
        A factor on the weights of the scales and of the piecewise-linear functions. Adam moves all
        weights alike, so it is a factor on their learning rate.

    Attributes
    ----------
    out_features : int
        The number of features.
    """

    gain: Tensor
    _static_forward = True

    def __init__(self, layout: Layout, penalty: float = 0.0, gain: float = 1.0) -> None:
        super().__init__()
        self.penalty = penalty
        self.register_buffer("gain", torch.tensor([float(gain)]))
        for name, values in layout.items():
            tensor = torch.tensor(values)
            floating = tensor.is_floating_point()
            self.register_buffer(name, tensor.to(torch.get_default_dtype()) if floating else tensor)
        if "bins" in layout:
            _, n_binned, n_bins = layout["bins"].shape
            self.bin_weights = nn.Parameter(torch.empty(n_binned, _BIN_FEATURES, n_bins))
        if "level_counts" in layout:
            n_levels = len(layout["level_counts"])
            self.level_weights = nn.Parameter(torch.empty(n_levels, _LEVEL_FEATURES))
        self.out_features = count_features(layout)
        self.scale = nn.Parameter(torch.empty(self.out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new functions of the numbers, and forget the levels and scales."""
        gain = self.gain.item()
        nn.init.constant_(self.scale, 1 / gain)
        if hasattr(self, "bin_weights"):
            spread = 0.3 / (gain * math.sqrt(self.bin_weights.shape[-1]))
            nn.init.normal_(self.bin_weights, std=spread)
        if hasattr(self, "level_weights"):
            nn.init.zeros_(self.level_weights)

    def forward(self, X: Tensor) -> Tensor:
        """Compute the features, of shape (n_samples, out_features)."""
        tensors = {name: getattr(self, name) for name in _TENSORS if hasattr(self, name)}
        return embed_table(X, self.penalty * self.training, **tensors)

    def extra_repr(self) -> str:
        """Show the number of features."""
        return f"out_features={self.out_features}"


def count_features(layout: Layout) -> int:
    """Return the number of features that a layout gives."""
    widths = {"number_columns": 1, "flagged": 1, "binned": _BIN_FEATURES, "indicators": 1}
    widths["level_columns"] = 1 + _LEVEL_FEATURES
    return sum(width * layout[name].shape[-1] for name, width in widths.items() if name in layout)


def embed_table(x: Tensor, penalty: float, **tensors: Tensor) -> Tensor:
    """Apply the layer as a function, which a stack records as one operation."""
    if has_torch_function((x,)) and not torch.compiler.is_compiling():
        return handle_torch_function(embed_table, (x,), x, penalty, **tensors)
    stacked = {name: tensor.unsqueeze(0) for name, tensor in tensors.items()}
    return embed_stacked(x.t().unsqueeze(0), penalty, stacked)[0].t()


@rule(embed_table)
def _stacked_rule(x: Tensor, penalty: float, **tensors: Tensor) -> Tensor:
    return embed_stacked(x.mT, penalty, tensors).mT


def _chain_link(x: Tensor, penalty: float, **tensors: Tensor) -> tuple[Tensor, Backward]:
    with torch.enable_grad():
        y = embed_stacked(x, penalty, tensors)
    return y.detach(), lambda gradient, _: y.backward(gradient)


LINKS[embed_table] = _chain_link
FIRST_LAYERS.add(_chain_link)


def embed_stacked(x: Tensor, penalty: float, tensors: Mapping[str, Tensor]) -> Tensor:
    """Embed `x` of shape (members, columns, rows), to the shape (members, features, rows).

    Each of the layer's `tensors` has a first axis of members.
    """
    x, parts = _packed(x), []
    if "number_columns" in tensors:
        parts += _numbers(_select(x, tensors["number_columns"]), tensors)
    if "indicators" in tensors:
        columns, levels = tensors["indicators"].unbind(1)
        is_level = _select(x, columns) == levels.unsqueeze(2).to(x.dtype)
        parts.append(is_level.to(x.dtype) - tensors["indicator_means"].unsqueeze(2))
    if "level_columns" in tensors:
        parts += _levels(x, tensors)
    scale = tensors["scale"] * tensors["gain"]
    if penalty and torch.is_grad_enabled():
        scale = with_penalty(scale, penalty * scale.abs().sum())
    return torch.cat(parts, 1) * scale.unsqueeze(2)


def _numbers(values: Tensor, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    center, factor = tensors["number_scaling"].unsqueeze(3).unbind(1)
    scaled = ((values - center) * factor).nan_to_num(0.0).clamp(-1e9, 1e9)
    parts = [scaled * (1 + (scaled / _CLIP).square()).rsqrt()]
    if "flagged" in tensors:
        parts.append(_select(values, tensors["flagged"]).isnan().to(values.dtype))
    if "binned" in tensors:
        # How much of each bin lies below the value, from 0 to 1, as (members, numbers, bins, rows).
        slope, offset, mean = tensors["bins"].unsqueeze(4).unbind(1)
        filled = (_select(scaled, tensors["binned"]).unsqueeze(2) * slope).add_(offset)
        filled = F.hardtanh(filled, 0.0, 1.0, inplace=True)
        weights = tensors["bin_weights"] * tensors["gain"][:, :, None, None]
        parts.append((weights @ filled - weights @ mean).flatten(1, 2))
    return parts


def _levels(x: Tensor, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """All categories share one table, in which each has a first row for its unknown levels."""
    columns, first_rows, sizes = tensors["level_columns"].unbind(1)
    codes = _select(x, columns)
    known = (codes >= 0) & (codes < sizes.unsqueeze(2))
    rows = (torch.where(known, codes, -1.0) + 1).long() + first_rows.unsqueeze(2)
    rows = _across_members(rows, tensors["level_counts"])
    frequency, shrinkage = F.embedding(rows, tensors["level_counts"].flatten(0, 1)).unbind(3)
    learned = F.embedding(rows, tensors["level_weights"].flatten(0, 1))
    return [frequency, _packed((learned * shrinkage.unsqueeze(3)).transpose(2, 3)).flatten(1, 2)]


def _packed(x: Tensor) -> Tensor:
    """Copy contiguously. `contiguous` would fix the batch size of a graph traced on one row."""
    return x.clone(memory_format=torch.contiguous_format)


def _select(x: Tensor, features: Tensor) -> Tensor:
    """Select each member's `features` from the second axis of `x`."""
    selected = x.flatten(0, 1).index_select(0, _across_members(features, x).flatten())
    return selected.reshape(*features.shape, x.shape[2])


def _across_members(positions: Tensor, values: Tensor) -> Tensor:
    """Convert each member's positions on axis 1 to positions in ``values.flatten(0, 1)``."""
    n_members, size = values.shape[:2]
    starts = torch.arange(n_members, device=positions.device) * size
    return positions + starts.reshape(n_members, *[1] * (positions.ndim - 1))
