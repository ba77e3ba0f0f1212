"""Predict with a fitted net on any form of X, so that a row's result is the same in any batch."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

import numpy as np
import torch
from skorch import NeuralNet
from skorch.dataset import unpack_data
from torch import Tensor, nn
from torch.utils.data import Subset

from skens._data._inputs import Inputs
from skens._stack._cache import Snapshot, cached
from skens._training._batches import Pairs, as_tensors, loader_options, make_loader, needs_loader
from skens._training._head import Head, primary
from skens._training._skorch import input_cast, overridden
from skens._utils._tensors import Cast, call, float_type, send
from skens._utils._typing import Device, TensorTree

Devices: TypeAlias = Device | Sequence[Device] | None

_MAX_FLOAT64_WEIGHTS = 2**21
_MAX_CACHED_WEIGHTS = 2**19
_MIN_DENSE_BATCH_SIZE = _MAX_SHORT_ROW = 1024
_OWN_STEPS = ("infer", "evaluation_step")
_SLOW_IN_FLOAT64 = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)


def predict_scores(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None = None, device: Devices = None
) -> Tensor:
    """Predict logits, or a regressor's values in y's units, in float64 on the CPU."""
    return in_target_units(net, Head(**net.head_).scores(_outputs(net, inputs, rows, device)))


def predict(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None = None, device: Devices = None
) -> np.ndarray:
    """Predict probabilities, or a regressor's values in y's units, as a matrix."""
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
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None = None, device: Devices = None
) -> np.ndarray:
    """Predict the means and then the variances, in y's units, side by side."""
    scale, shift = target_units(net, moments=True)
    return Head(**net.head_).moments(_outputs(net, inputs, rows, device)).numpy() * scale + shift


def target_units(net: NeuralNet, *, moments: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors and shifts from a NetRegressor's values or moments to y's units."""
    scale, shift = net.target_scale_, net.target_mean_
    if moments and Head(**net.head_).normal:
        variance_scale = net.variance_factor_ * scale**2
        return np.hstack([scale, variance_scale]), np.hstack([shift, np.zeros_like(shift)])
    return scale, shift


def in_target_units(net: NeuralNet, values: Tensor) -> Tensor:
    """Undo the scaling of NetRegressor's targets."""
    if not hasattr(net, "target_scale_"):
        return values
    scale, shift = (
        send(torch.tensor(each), values.device, values.dtype)
        for each in (net.target_scale_, net.target_mean_)
    )
    return values * scale + shift


def prediction_device(net: NeuralNet, device: Devices) -> torch.device:
    """Return where a net predicts. Given a list of devices, it stays put if it is on one."""
    current = torch.device(net.device or "cpu")
    if not isinstance(device, list | tuple):
        return current if device is None else torch.device(device)  # type: ignore[arg-type]
    return current if current in map(torch.device, device) else torch.device(device[0])


def prediction_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """Copy a small module to `device`, in float64 if that is the CPU.

    In float32 a product's rounding depends on the batch that a row is in.
    """
    module = copy.deepcopy(module).to(device).eval()
    return module.double() if device.type == "cpu" else module  # `to` would make complex ones real


def is_light(net: NeuralNet) -> bool:
    """Return whether a net's module is small enough to cache a copy of it between calls."""
    return _dense_weights(net) <= _MAX_CACHED_WEIGHTS


def batch_size(net: NeuralNet, inputs: Inputs) -> int | None:
    """Return the number of rows that a net's module predicts at a time, or None for all.

    A module's result may depend on its batch, so whatever predicts for a net cuts X in this way.
    """
    size = loader_options(net, training=False)[1].get("batch_size", 1)
    if size == -1:
        return None
    keeps_size = (
        "batch_size" in net.get_params_for("iterator_valid")
        or needs_loader(net, inputs, training=False)
        or overridden(net, _OWN_STEPS)
        or inputs.for_net(net).row_size > _MAX_SHORT_ROW
        or _dense_weights(net) > _MAX_FLOAT64_WEIGHTS
    )
    return size if keeps_size else max(size, _MIN_DENSE_BATCH_SIZE)


def _outputs(net: NeuralNet, inputs: Inputs, rows: np.ndarray | None, device: Devices) -> Tensor:
    rows = np.arange(len(inputs)) if rows is None else rows
    inputs = inputs.for_net(net)
    with torch.no_grad():
        if "forward_iter" in vars(net):  # skorch's scoring callbacks set it to replay outputs
            pieces = [primary(output) for output in net.forward_iter(inputs.source)]
        elif overridden(net, _OWN_STEPS):
            batches = _batches(net, inputs, rows, input_cast(net, net.input_kinds_))
            pieces = [primary(net.evaluation_step((X, None))).cpu() for X in batches]
        else:
            pieces = _module_outputs(net, inputs, rows, prediction_device(net, device))
    flat = net.head_["flat"]
    # A module that ends in squeeze() has dropped the batch axis of a single row.
    pieces = [piece.reshape(-1) if flat else torch.atleast_2d(piece) for piece in pieces]
    output = torch.cat([piece.detach().cpu().double() for piece in pieces])
    if inputs.is_dataset and len(output) == len(rows) and len(bad := output.isnan().nonzero()):
        raise ValueError(
            f"The net's output is NaN for item {rows[int(bad[0, 0])]} of X, which probably holds "
            "NaN or infinity. Drop such items, or fill them in."
        )
    return output


def _module_outputs(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray, device: torch.device
) -> list[Tensor]:
    def run(module: nn.Module) -> list[Tensor]:
        cast = Cast(net.input_kinds_, float_type(module), device)
        return [primary(call(module, X)).cpu() for X in _batches(net, inputs, rows, cast)]

    module = net.module_
    if device.type == "cpu" and (count := _dense_weights(net)) <= _MAX_FLOAT64_WEIGHTS:
        fixed_dtype = suppress(RuntimeError, TypeError)  # the module may insist on float32
        with fixed_dtype, _float64_copy(net, cache=count <= _MAX_CACHED_WEIGHTS) as copied:
            return run(copied)
    if device != torch.device(net.device or "cpu"):
        module = copy.deepcopy(module).to(device)
    return run(module.eval())


@contextmanager
def _float64_copy(net: NeuralNet, *, cache: bool) -> Iterator[nn.Module]:
    """Yield a float64 copy of the net's module that no other thread is using."""
    module, cpu = net.module_, torch.device("cpu")
    # The cached copy leaves `idle` while it is in use, so that another thread makes its own.
    idle: deque[nn.Module] = deque(maxlen=1)
    if cache:
        idle = cached(net, module, lambda: (idle, [Snapshot(module)]))
    try:
        copied = idle.pop()
    except IndexError:
        copied = prediction_copy(module, cpu)
    try:
        yield copied
    finally:
        idle.append(copied)


def _dense_weights(net: NeuralNet) -> float:
    """Return the module's number of weights, or infinity if float64 would slow it severalfold."""
    module = net.module_
    if net.compile or any(isinstance(layer, _SLOW_IN_FLOAT64) for layer in module.modules()):
        return math.inf
    return sum(weights.numel() for weights in module.parameters())


def _batches(net: NeuralNet, inputs: Inputs, rows: np.ndarray, cast: Cast) -> Iterator[TensorTree]:
    """Yield the inputs of `rows` in order."""
    size = 1 if len(rows) == 1 else batch_size(net, inputs) or len(rows)
    if not needs_loader(net, inputs, training=False):
        for start in range(0, len(rows), size):
            yield inputs.take(rows[start : start + size], cast, keep=False)
        return
    options = loader_options(net, training=False)[1]
    X = inputs.source if inputs.is_dataset else inputs.for_dataset()
    dataset = Subset(Pairs(X, None) if inputs.is_dataset else net.get_dataset(X), rows.tolist())
    reordering = ("shuffle", "drop_last", "sampler", "batch_sampler")
    options = {name: value for name, value in options.items() if name not in reordering}
    for batch in make_loader(net, dataset, {**options, "batch_size": size}, training=False):
        yield cast(as_tensors(unpack_data(batch)[0]))
