"""Set a net's module sizes, input layer and weight decay from the data."""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNet

from skens._data._data import Data
from skens._data._hold_out import MIN_ROWS
from skens._data._inputs import one_axis_error
from skens._training._batches import Batches
from skens._utils._memory import check_fits
from skens._utils._tensors import tensors_in
from skens.nets import _defaults
from skens.nets._embedding import count_features
from skens.nets._layout import find_layout
from skens.nets._modules import MLP

_SAMPLE_VALUES = 2**20  # of X, for estimating the features' scales
_NOISE_ROWS = 4000  # for estimating the targets' noise


def size_module(net: NeuralNet, data: Data, batches: Batches) -> None:
    """Set the attributes from which the net builds its module and optimizer."""
    net._input_scaling = net._embedding = None
    if hasattr(net, "encoder_"):
        n_inputs = _prepare_embedding(net, data)
    elif given := [name for name in ("max_bins", "scale_penalty") if getattr(net, name) != "auto"]:
        raise ValueError(
            f"{given[0]}={getattr(net, given[0])!r} is a setting of the table embedding, which "
            "this net doesn't use on this X. Leave it out, or give a table and set encode=True."
        )
    elif net._sizes_module():
        n_inputs = _prepare_scaling(net, data, batches)
    else:
        return
    net.module_sizes_ = {"n_inputs": n_inputs, "n_outputs": data.n_outputs}
    if net._sizes_module():
        params = net.get_params_for("module")
        data.inputs.remembered(repr((net.module, params)), lambda: _check_size(net, params))
    # A first partial_fit says nothing of how many rows are to come.
    unset = net.optimizer is torch.optim.AdamW and not hasattr(net, "optimizer__weight_decay")
    if net.module is MLP and unset and not net._partial:
        net.weight_decay_ = _weight_decay(net, data, batches)


def _prepare_embedding(net: NeuralNet, data: Data) -> int:
    """Set the embedding's arguments, and return its number of features."""
    X, encoder = data.inputs.source, net.encoder_
    rows = data.nonzero_rows()
    n_bins = _defaults.max_bins(len(rows)) if net.max_bins == "auto" else net.max_bins
    layout = data.inputs.remembered(
        ("layout", n_bins), lambda: find_layout(X, rows, encoder, n_bins, partial=net._partial)
    )
    regression = data.task == "regression"
    penalty = 0.0 if net._partial else _defaults.scale_penalty(len(data), regression=regression)
    penalty = penalty if net.scale_penalty == "auto" else float(net.scale_penalty)
    lr = net.get_params_for("optimizer").get("lr", net.lr)
    gain = _defaults.embedding_gain(net.optimizer, lr)
    net._embedding = {"layout": layout, "penalty": penalty, "gain": gain}
    return count_features(layout)


def _prepare_scaling(net: NeuralNet, data: Data, batches: Batches) -> int:
    """Set the standardization of inputs that aren't encoded, and return their size per row."""
    X = data.inputs.for_dataset()
    if isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind != "U":
        raise one_axis_error()
    if not sparse.issparse(X):
        net._input_scaling = data.inputs.remembered(
            "scaling", lambda: _defaults.input_scaling(batches.sample(_sample_rows(batches)))
        )
    return _row_size(batches)


def _weight_decay(net: NeuralNet, data: Data, batches: Batches) -> float:
    regression = data.task == "regression"
    # The noise estimate needs enough rows, and must know which ones it has read.
    if net._stopping or len(data) < MIN_ROWS or batches.has_custom_loader:
        return _defaults.light_weight_decay(len(data), regression=regression)

    def noise() -> float:
        size = min(_sample_rows(batches), _NOISE_ROWS)
        return _defaults.noise_share(batches.sample(size), data.y[data.spaced_rows(size)])

    share = data.inputs.remembered("noise", noise)
    return _defaults.weight_decay(len(data), share, regression=regression) * net._decay_factor


def _check_size(net: NeuralNet, params: dict[str, object]) -> None:
    with torch.device("meta"):  # which takes no memory
        n_bytes = sum(weights.nbytes for weights in net.module(**params).parameters())
    what = f"The module {net.module.__name__} with {params}"
    check_fits(2 * n_bytes, None, what, "Make its layers smaller, or give it fewer features.")


def _row_size(batches: Batches) -> int:
    return sum(part[0].numel() for part in tensors_in(batches.sample(1)))


def _sample_rows(batches: Batches) -> int:
    return 512 if batches.data.inputs.is_dataset else max(2, _SAMPLE_VALUES // _row_size(batches))
