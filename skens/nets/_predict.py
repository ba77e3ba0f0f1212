"""Predict with a fitted net on any form of X."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

from skens._data._inputs import Inputs
from skens._stack._cache import Snapshot, cached
from skens._training._batches import loader_options, needs_loader
from skens._training._datasets import inputs_to_predict
from skens._training._head import Head, primary
from skens._training._skorch import input_cast, is_skens_net, overridden
from skens._utils._checks import check_option, first_line
from skens._utils._tensors import Cast, call, float_type, on_host, send, widest_float
from skens._utils._typing import Device, TensorTree

Devices: TypeAlias = Device | Sequence[Device] | None

_MAX_FLOAT64_WEIGHTS = 2**21
_MAX_CACHED_WEIGHTS = 2**19
_MIN_DENSE_BATCH_SIZE = _MAX_SHORT_ROW = 1024
_OWN_STEPS = ("infer", "evaluation_step")
_SLOW_IN_FLOAT64 = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)


class Overrides(NamedTuple):
    """An ensemble's `device` and `predict_dtype`, which replace its nets' own unless None."""

    device: Devices = None
    dtype: str | None = None


_NO_OVERRIDES = Overrides()


def check_predict_dtype(name: str, devices: Iterable[Device | None] = ()) -> None:
    """Require a value of the parameter `predict_dtype` that all `devices` support."""
    check_option("predict_dtype", name, ["auto", "float32", "float64"])
    for device in devices if name == "float64" else ():
        if widest_float(device) != torch.float64:
            raise ValueError(
                f"predict_dtype='float64' can't be used on device={str(device)!r}, which has no "
                "float64. Set predict_dtype='auto', or device='cpu'."
            )


def predict_scores(
    net: NeuralNet,
    inputs: Inputs,
    rows: np.ndarray | None = None,
    overrides: Overrides = _NO_OVERRIDES,
) -> Tensor:
    """Predict logits, or a regressor's values in y's units, on the CPU."""
    return in_target_units(net, Head(**net.head_).scores(_outputs(net, inputs, rows, overrides)))


def predict(
    net: NeuralNet,
    inputs: Inputs,
    rows: np.ndarray | None = None,
    overrides: Overrides = _NO_OVERRIDES,
) -> np.ndarray:
    """Predict probabilities, or a regressor's values in y's units, as a matrix."""
    head = Head(**net.head_)
    output = _outputs(net, inputs, rows, overrides)
    if callable(net.predict_nonlinearity):
        values = net.predict_nonlinearity(output).reshape(len(output), -1)
        one_column = head.task == "binary" and values.shape[1] == 1
        values = torch.hstack([1 - values, values]) if one_column else values
    else:
        values = head.prediction(head.scores(output))
    return in_target_units(net, values).numpy()


def predict_moments(
    net: NeuralNet,
    inputs: Inputs,
    rows: np.ndarray | None = None,
    overrides: Overrides = _NO_OVERRIDES,
) -> np.ndarray:
    """Predict the means and then the variances or quantiles, in y's units, side by side."""
    scale, shift = target_units(net, moments=True)
    return Head(**net.head_).moments(_outputs(net, inputs, rows, overrides)).numpy() * scale + shift


def target_units(net: NeuralNet, *, moments: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors and shifts from a NetRegressor's values or moments to y's units."""
    scale, shift = net.target_scale_, net.target_mean_
    if moments and (count := len(Head(**net.head_).levels)):
        return np.r_[scale, scale.repeat(count)], np.r_[shift, shift.repeat(count)]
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


def _dtype_name(net: NeuralNet, overrides: Overrides) -> str:
    return overrides.dtype or (net.predict_dtype if is_skens_net(net) else "auto")


def module_dtype(net: NeuralNet, overrides: Overrides) -> torch.dtype | None:
    """Return the type of the copy of a net's module that predicts, or None for the module's own.

    By default a small module is widened on a CPU, since in float32 a product's rounding depends on
    the batch that a row is in.
    """
    name, device = _dtype_name(net, overrides), prediction_device(net, overrides.device)
    check_predict_dtype(name, [device])
    if name == "auto":
        widened = device.type == "cpu" and _dense_weights(net) <= _MAX_FLOAT64_WEIGHTS
        return torch.float64 if widened else None
    return None if (dtype := getattr(torch, name)) == float_type(net.module_) else dtype


def result_dtype(net: NeuralNet, overrides: Overrides) -> torch.dtype:
    """Return the type of all that follows the module. Targets of any scale need float64."""
    narrow = _dtype_name(net, overrides) == "float32" and net.head_["task"] != "regression"
    return torch.float32 if narrow else torch.float64


def prediction_copy(
    module: nn.Module, device: torch.device, dtype: torch.dtype | None
) -> nn.Module:
    """Copy a module to `device` and `dtype`, in evaluation mode."""
    module = copy.deepcopy(module).eval()
    if dtype is None:
        return module.to(device)
    # `to(dtype)` would make complex tensors real. Either device may lack float64.
    return module.to(device).double() if dtype == torch.float64 else module.float().to(device)


def is_light(net: NeuralNet) -> bool:
    """Return whether a net's module is small enough to cache a copy of it between calls."""
    return _dense_weights(net) <= _MAX_CACHED_WEIGHTS


def batch_size(net: NeuralNet, inputs: Inputs) -> int | None:
    """Return the number of rows that a net's module predicts at a time, or None for all.

    A module's result may depend on its batch, so whatever predicts for a net cuts X in this way.
    """
    size = loader_options(net, inputs, training=False)[1].get("batch_size", 1)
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


def _outputs(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray | None, overrides: Overrides
) -> Tensor:
    """Return the module's output for `rows`, on the CPU and in the `result_dtype`."""
    rows = np.arange(len(inputs)) if rows is None else rows
    inputs, dtype = inputs.for_net(net), result_dtype(net, overrides)
    with torch.no_grad():
        if "forward_iter" in vars(net):  # skorch's scoring callbacks set it to replay outputs
            pieces = [primary(output) for output in net.forward_iter(inputs.source)]
        elif method := overridden(net, _OWN_STEPS):
            if module_dtype(net, overrides) is not None:
                _refuse_unless_auto(net, overrides, f"the net overrides {method}")
            batches = _batches(net, inputs, rows, input_cast(net, net.input_kinds_))
            pieces = [primary(net.evaluation_step((X, None))).cpu() for X in batches]
        else:
            pieces = _module_outputs(net, inputs, rows, overrides)
    flat = net.head_["flat"]
    # A module that ends in squeeze() has dropped the batch axis of a single row.
    pieces = [piece.reshape(-1) if flat else torch.atleast_2d(piece) for piece in pieces]
    output = torch.cat([on_host(piece, dtype) for piece in pieces])
    if inputs.is_dataset and len(output) == len(rows) and len(bad := output.isnan().nonzero()):
        raise ValueError(
            f"The net's output is NaN for item {rows[int(bad[0, 0])]} of X, which probably holds "
            "NaN or infinity. Drop such items, or fill them in."
        )
    return output


def _module_outputs(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray, overrides: Overrides
) -> list[Tensor]:
    def run(module: nn.Module) -> list[Tensor]:
        cast = Cast(net.input_kinds_, float_type(module), device)
        return [primary(call(module, X)).cpu() for X in _batches(net, inputs, rows, cast)]

    module, device, failure = net.module_, prediction_device(net, overrides.device), None
    if (dtype := module_dtype(net, overrides)) is not None:
        try:
            with _private_copy(net, device, dtype) as copied:
                return run(copied)
        except (RuntimeError, TypeError) as error:  # the module may insist on its own type
            failure = first_line(error)
    if device != torch.device(net.device or "cpu"):
        module = copy.deepcopy(module).to(device)
    outputs = run(module.eval())  # which raises if X is at fault
    if failure is not None:
        _refuse_unless_auto(net, overrides, f"the module fails in that type ({failure})")
    return outputs


def _refuse_unless_auto(net: NeuralNet, overrides: Overrides, cause: str) -> None:
    if (name := _dtype_name(net, overrides)) != "auto":
        raise ValueError(
            f"predict_dtype={name!r} can't be applied to a module in {float_type(net.module_)}, "
            f"since {cause}. Set predict_dtype='auto'."
        )


@contextmanager
def _private_copy(net: NeuralNet, device: torch.device, dtype: torch.dtype) -> Iterator[nn.Module]:
    """Yield a `prediction_copy` of the net's module that no other thread is using."""
    module = net.module_
    # The cached copy leaves `idle` while it is in use, so that another thread makes its own.
    idle: deque[nn.Module] = deque(maxlen=1)
    if is_light(net):
        idle = cached(net, (module, device, dtype), lambda: (idle, [Snapshot(module)]))
    try:
        copied = idle.pop()
    except IndexError:
        copied = prediction_copy(module, device, dtype)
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
    for X in inputs_to_predict(net, inputs, rows, size):
        yield cast(X)
