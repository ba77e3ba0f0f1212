"""Predict with members of one structure as a `Stack`, wherever that gives each one's own result."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet

from skens._data._inputs import Inputs
from skens._stack._cache import Snapshot, cached
from skens._stack._recorder import Recorder
from skens._stack._stack import Stack, find_obstacle
from skens._stack._state import has_global_hooks, has_hooks
from skens._training._batches import loader_options, needs_loader
from skens._training._head import Head
from skens._training._skorch import overridden
from skens._utils._tensors import Cast, float_type, map_tensors
from skens._utils._typing import Device, TensorTree
from skens.nets._predict import (
    batch_size,
    is_light,
    prediction_copy,
    prediction_device,
    target_units,
)

_OWN_METHODS = ("predict", "predict_proba", "forward", "forward_iter", "infer", "evaluation_step")
_CPU_BYTES = 2**19  # of a layer's output for a block of members, which then stays in the cache
_DEVICE_BYTES = 2**26

Devices = Device | Sequence[Device] | None


def stacked_outputs(
    owner: object,
    members: Sequence[BaseEstimator],
    inputs: Inputs,
    rows: np.ndarray | None,
    device: Devices,
    *,
    scores: bool = False,
    moments: bool = False,
) -> list[np.ndarray | None]:
    """Each member's `predict`, or its `predict_scores`; None for those that must be run alone.

    With `moments`, a member's variances follow its means, if it has any. The stacks are kept for
    `owner` until a member changes.
    """
    outputs: list[Any] = [None] * len(members)
    if inputs.is_dataset or has_global_hooks():
        return outputs
    rows = np.arange(len(inputs)) if rows is None else rows
    key = (str(device), *members)
    for places, stack in cached(owner, key, lambda: _stacks(members, inputs, device)):
        encoded = inputs.for_net(members[places.start])
        row_size = encoded.row_size  # which checks X
        if row_size not in stack.failed:
            try:
                outputs[places] = stack.outputs(encoded, rows, scores, moments)
            except Exception:  # if X is at fault, each member's own error says it best
                stack.failed.add(row_size)
    return outputs


class _StackedNets:
    """Fitted nets as one function. Threads take turns with it, a batch at a time.

    The batches are those of each net alone. To stay in the cache, a large one goes through a few
    members at a time.
    """

    def __init__(self, nets: Sequence[NeuralNet], recorders: Sequence[Recorder]) -> None:
        self._lead = lead = nets[0]
        module = recorders[0].module
        self._stack, self._lock = Stack(recorders), threading.Lock()
        self._device, self._head = self._stack.tensors[0].device, Head(**lead.head_)
        self.failed: set[int] = set()  # the sizes of rows on which the stack has failed
        self._batch_sizes: dict[int, int | None] = {}  # by the size of a row
        self._cast = Cast(lead.input_kinds_, float_type(module), self._device)
        self._width = max(max(w.shape, default=1) for w in module.parameters())
        self._units = {  # each of shape (2, members, 1, outputs)
            moments: np.stack([target_units(net, moments=moments) for net in nets], 1)[:, :, None]
            for moments in (False, True)
            if hasattr(lead, "target_scale_")
        }

    def outputs(self, inputs: Inputs, rows: np.ndarray, scores: bool, moments: bool) -> np.ndarray:
        """An array of shape (members, rows, outputs)."""
        if (row_size := inputs.row_size) not in self._batch_sizes:
            self._batch_sizes[row_size] = batch_size(self._lead, inputs)
        size = min(self._batch_sizes[row_size] or len(rows), len(rows))
        n_members, pieces = self._block_size(inputs, size), []
        read = self._head.moments if moments else self._head.scores
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            with self._lock, torch.inference_mode(False), torch.no_grad():
                X = inputs.take(batch, self._cast, keep=False)
                output = self._stack.attempt(functools.partial(self._output, X, n_members))
                shape = (len(output), len(batch)) + (-1,) * (not self._head.flat)
                values = read(output.double().reshape(shape))
                pieces.append((values if scores else self._head.prediction(values)).cpu().numpy())
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        units = self._units.get(moments)
        return joined if units is None else joined * units[0] + units[1]

    def _output(self, X: TensorTree, n_members: int) -> torch.Tensor:
        X = map_tensors(lambda x: x.expand(len(self._stack), *x.shape), X)
        blocks = self._stack.record_blocks(X, n_members)
        return torch.cat([run(map_tensors(operator.itemgetter(part), X)) for part, run in blocks])

    def _block_size(self, inputs: Inputs, n_rows: int) -> int:
        """The number of members that take a batch at once."""
        if self._cast.kinds == ("float",) and getattr(inputs.values, "ndim", 0) == 2:
            row_values = max(self._width, inputs.row_size)
        else:  # a layer may be applied at each position of a sequence, or to each index
            row_values = self._width * inputs.row_size
        budget = _CPU_BYTES if self._device.type == "cpu" else _DEVICE_BYTES
        fitting = budget // (n_rows * row_values * self._cast.float_type.itemsize)
        return min(max(fitting, 1), len(self._stack))


def _stacks(
    members: Sequence[BaseEstimator], inputs: Inputs, device: Devices
) -> tuple[list[tuple[slice, _StackedNets]], list[Snapshot]]:
    """The stacks that the members make, with their places, and all that these were made from."""
    stacks, snapshots = [], []
    for places in _runs([_net_signature(member, inputs, device) for member in members]):
        nets = members[places]
        parts = ("module_", "head_", "target_mean_", "target_scale_")
        snapshot = Snapshot(*(getattr(net, p, None) for net in nets for p in parts), shallow=nets)
        if not snapshot.is_complete:
            continue
        snapshots.append(snapshot)
        with torch.inference_mode(False):
            where = prediction_device(nets[0], device)
            recorders = [Recorder(prediction_copy(net.module_, where)) for net in nets]
            for part in _runs([recorder.state.signature for recorder in recorders]):
                if not any(map(find_obstacle, recorders[part])):
                    place = slice(places.start + part.start, places.start + part.stop)
                    stacks.append((place, _StackedNets(nets[part], recorders[part])))
    return stacks, snapshots


def _runs(signatures: list[Hashable]) -> Iterator[slice]:
    """The runs of two or more equal signatures that aren't None."""
    start = 0
    for signature, run in itertools.groupby(signatures):
        count = len(list(run))
        if signature is not None and count > 1:
            yield slice(start, start + count)
        start += count


def _net_signature(net: BaseEstimator, inputs: Inputs, device: Devices) -> Any:
    """What nets must share besides their modules to be stacked, or None for one that can't be."""
    if (
        not (isinstance(net, NeuralNet) and hasattr(net, "head_") and is_light(net))
        or overridden(net, _OWN_METHODS)
        or callable(net.predict_nonlinearity)
        or needs_loader(net, inputs, training=False)
        or any(map(has_hooks, net.module_.modules()))
    ):
        return None
    encoding = net.encoder_._digest if hasattr(net, "encoder_") else None
    batching = loader_options(net, training=False), net.get_params_for("iterator_valid")
    reading = encoding, net.input_kinds_, batching
    return reading, net.head_, hasattr(net, "target_scale_"), prediction_device(net, device)
