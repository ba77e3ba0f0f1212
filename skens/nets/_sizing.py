"""What one of our nets learns from the data before it builds its module."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy import sparse

from skens._data._data import Data
from skens._data._hold_out import LEAST_ROWS
from skens._data._inputs import one_axis_error
from skens._training._batches import Batches
from skens._utils._memory import check_fits
from skens._utils._tensors import tensors_in
from skens.nets import _defaults
from skens.nets._embedding import count_features
from skens.nets._layout import Layout, find_layout
from skens.nets._mlp import MLP

_SAMPLE_VALUES = 2**20  # of X, from which the features' scales are judged
_PILOT_ROWS = 4000  # from which the targets' noise is judged


def size_module(net: Any, data: Data, batches: Batches) -> None:
    """Settle the module's sizes, its first layer and its weight decay, before it is built."""
    net._input_scaling = net._embedding = None
    if hasattr(net, "encoder_"):
        n_inputs = _prepare_embedding(net, data)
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


def _prepare_embedding(net: Any, data: Data) -> int:
    """Work out the embedding's arguments, once for all members, and count its features."""

    def layout() -> Layout:
        rows = np.arange(len(data)) if data.weights is None else np.flatnonzero(data.weights)
        return find_layout(data.inputs.source, rows, net.encoder_, more_to_come=net._partial)

    found = data.inputs.remembered("layout", layout)
    regression = data.task == "regression"
    penalty = 0.0 if net._partial else _defaults.scale_penalty(len(data), regression=regression)
    gain = _defaults.embedding_gain(
        net.optimizer, net.get_params_for("optimizer").get("lr", net.lr)
    )
    net._embedding = {"layout": found, "penalty": penalty, "gain": gain}
    return count_features(found)


def _prepare_scaling(net: Any, data: Data, batches: Batches) -> int:
    """Work out how to standardise inputs that are no table, and count their values."""
    X = data.inputs.for_dataset()
    if isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind != "U":
        raise one_axis_error()
    if not sparse.issparse(X):
        scaling = data.inputs.remembered(
            "scaling", lambda: _defaults.input_scaling(batches.sample(_sample_rows(batches)))
        )
        net._input_scaling = scaling and [part.numpy() for part in scaling]
    return _row_size(batches)


def _weight_decay(net: Any, data: Data, batches: Batches) -> float:
    regression = data.task == "regression"
    if net._stopping or len(data) < LEAST_ROWS:  # too few to judge their noise by
        return _defaults.light_weight_decay(len(data), regression=regression)

    def noise() -> float:
        size = min(_sample_rows(batches), _PILOT_ROWS)
        return _defaults.noise_share(batches.sample(size), data.y[batches.spread(size)])

    share = data.inputs.remembered("noise", noise)
    return _defaults.weight_decay(len(data), share, regression=regression) * net._decay_factor


def _check_size(net: Any, params: dict[str, Any]) -> None:
    with torch.device("meta"):  # which takes no memory
        n_bytes = sum(weights.nbytes for weights in net.module(**params).parameters())
    what = f"The module {net.module.__name__} with {params}"
    check_fits(2 * n_bytes, None, what, "Make its layers smaller, or give it fewer features.")


def _row_size(batches: Batches) -> int:
    return sum(part[0].numel() for part in tensors_in(batches.sample(1)))


def _sample_rows(batches: Batches) -> int:
    return 512 if batches.data.inputs.is_dataset else max(2, _SAMPLE_VALUES // _row_size(batches))
