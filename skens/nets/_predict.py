"""Predict with a fitted net, on any form of X, with the same result for a row in any batch."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.dataset import unpack_data
from torch import nn
from torch.utils.data import Subset

from skens._data._inputs import Inputs
from skens._stack._cache import Snapshot, cached
from skens._training._batches import Pairs, as_tensors, loader_options, needs_loader
from skens._training._head import Head, primary
from skens._training._skorch import overridden
from skens._utils._tensors import Cast, call, float_type

_MOST_WIDENED_WEIGHTS = 2**21
_MOST_KEPT_WEIGHTS = 2**19
_WIDENED_BATCH = 1024
_SLOW_IN_FLOAT64 = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)


def predict_scores(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None = None, device: Any = None
) -> torch.Tensor:
    """The net's logits, or a regressor's values in y's units, in float64 on the CPU."""
    return in_target_units(net, Head(**net.head_).scores(_outputs(net, inputs, rows, device)))


def predict(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None = None, device: Any = None
) -> np.ndarray:
    """The net's probabilities, or a regressor's values in y's units, as a matrix."""
    head = Head(**net.head_)
    output = _outputs(net, inputs, rows, device)
    if callable(net.predict_nonlinearity):
        values = net.predict_nonlinearity(output).reshape(len(output), -1)
        one_column = head.task == "binary" and values.shape[1] == 1
        values = torch.hstack([1 - values, values]) if one_column else values
    else:
        values = head.prediction(head.scores(output))
    return in_target_units(net, values).numpy()


def predict_moments(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None = None, device: Any = None
) -> np.ndarray:
    """The means and then the variances, in y's units, of a net that predicts both."""
    scale, shift = target_units(net, moments=True)
    return Head(**net.head_).moments(_outputs(net, inputs, rows, device)).numpy() * scale + shift


def target_units(net: NeuralNet, *, moments: bool) -> tuple[np.ndarray, np.ndarray]:
    """The factors and shifts that take a NetRegressor's values, or its moments, to y's units."""
    scale, shift = net.target_scale_, net.target_mean_
    if moments and Head(**net.head_).normal:
        variance_scale = net.variance_factor_ * scale**2
        return np.hstack([scale, variance_scale]), np.hstack([shift, np.zeros_like(shift)])
    return scale, shift


def in_target_units(net: NeuralNet, values: torch.Tensor) -> torch.Tensor:
    """Undo the scaling of NetRegressor's targets."""
    if not hasattr(net, "target_scale_"):
        return values
    return values * values.new_tensor(net.target_scale_) + values.new_tensor(net.target_mean_)


def prediction_device(net: NeuralNet, device: Any) -> torch.device:
    """Where a net predicts, given None, a device, or a list of devices that it may stay on."""
    own = torch.device(net.device or "cpu")
    if not isinstance(device, list | tuple):
        return own if device is None else torch.device(device)
    return own if own in map(torch.device, device) else torch.device(device[0])


def prediction_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """A small module's copy on `device`. On a CPU it is in float64.

    In float32 a product's rounding depends on the batch that a row is in.
    """
    module = copy.deepcopy(module).to(device).eval()
    return module.double() if device.type == "cpu" else module  # `to` would make complex ones real


def is_light(net: NeuralNet) -> bool:
    """Whether a net's module is so small that a copy of it is worth keeping between calls."""
    return _dense_weights(net) <= _MOST_KEPT_WEIGHTS


def _outputs(net: NeuralNet, inputs: Inputs, rows: Any, device: Any) -> torch.Tensor:
    rows = np.arange(len(inputs)) if rows is None else rows
    inputs, device = inputs.for_net(net), prediction_device(net, device)
    with torch.no_grad():
        if "forward_iter" in vars(net):  # a scoring callback hands back what it has seen
            pieces = [primary(output) for output in net.forward_iter(inputs.source)]
        elif overridden(net, ("infer", "evaluation_step")):
            cast = Cast(net.input_kinds_, float_type(net.module_), net.device or "cpu")
            batches = _batches(net, inputs, rows, cast, least_rows=1)
            pieces = [primary(net.evaluation_step((X, None))).cpu() for X in batches]
        else:
            pieces = _module_outputs(net, inputs, rows, device)
    flat = net.head_["flat"]
    # A module that ends in squeeze() has dropped the axis of rows from a batch of one.
    pieces = [piece.reshape(-1) if flat else torch.atleast_2d(piece) for piece in pieces]
    output = torch.cat([piece.detach().cpu().double() for piece in pieces])
    if inputs.is_dataset and len(output) == len(rows) and len(bad := output.isnan().nonzero()):
        raise ValueError(
            f"The net's output is NaN for item {rows[int(bad[0, 0])]} of X, which probably holds "
            "NaN or infinity. Drop such items, or fill them in."
        )
    return output


def _module_outputs(net: NeuralNet, inputs: Inputs, rows: Any, device: torch.device) -> list[Any]:
    def through(module: nn.Module, least_rows: int) -> list[Any]:
        cast = Cast(net.input_kinds_, float_type(module), device)
        batches = _batches(net, inputs, rows, cast, least_rows)
        return [primary(call(module, X)).cpu() for X in batches]

    module = net.module_
    if device.type == "cpu" and (count := _dense_weights(net)) <= _MOST_WIDENED_WEIGHTS:
        try:
            with _widened(net, keep=count <= _MOST_KEPT_WEIGHTS) as wide:
                return through(wide, _WIDENED_BATCH)
        except (RuntimeError, TypeError):
            pass  # the module insists on its own type somewhere
    if device != torch.device(net.device or "cpu"):
        module = copy.deepcopy(module).to(device)
    return through(module.eval(), 1)


@contextmanager
def _widened(net: NeuralNet, *, keep: bool) -> Iterator[nn.Module]:
    """A float64 copy of the net's module, which no other thread is using."""
    module, cpu = net.module_, torch.device("cpu")

    def make() -> tuple[Any, list[Snapshot]]:
        snapshot = Snapshot(module)
        return (prediction_copy(module, cpu), threading.Lock()), [snapshot]

    if keep:
        kept, in_use = cached(net, module, make)
        if in_use.acquire(blocking=False):
            try:
                yield kept
            finally:
                in_use.release()
            return
    yield prediction_copy(module, cpu)


def _dense_weights(net: NeuralNet) -> float:
    """The number of the module's weights, or infinity if float64 would slow it severalfold."""
    module = net.module_
    if net.compile or any(isinstance(layer, _SLOW_IN_FLOAT64) for layer in module.modules()):
        return math.inf
    return sum(weights.numel() for weights in module.parameters())


def _batches(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray, cast: Cast, least_rows: int
) -> Iterator[Any]:
    loader, options = loader_options(net, training=False)
    size = len(rows) if options.get("batch_size") == -1 else options.get("batch_size", 1)
    if not needs_loader(net, inputs, training=False):
        if inputs.row_size <= _WIDENED_BATCH and "batch_size" not in net.get_params_for(
            "iterator_valid"
        ):
            size = max(size, least_rows)
        for start in range(0, len(rows), size):
            yield inputs.take(rows[start : start + size], cast, keep=False)
        return
    whole = (
        Pairs(inputs.source, None) if inputs.is_dataset else net.get_dataset(inputs.for_dataset())
    )
    dataset = Subset(whole, rows.tolist())
    if overridden(net, ["get_iterator"]):
        batches = net.get_iterator(dataset, training=False)
    else:  # every row, in its place
        ordering = ("shuffle", "drop_last", "sampler", "batch_sampler")
        options = {name: value for name, value in options.items() if name not in ordering}
        batches = loader(dataset, **{**options, "batch_size": size})
    for batch in batches:
        yield cast(as_tensors(unpack_data(batch)[0]))
