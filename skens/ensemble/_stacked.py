"""Predict with members of one structure as a `Stack`, wherever that gives each one's own result."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet
from torch import Tensor

from skens._data._inputs import Inputs
from skens._stack._cache import Snapshot, cached
from skens._stack._kernels import Kernel
from skens._stack._recorder import Recorder
from skens._stack._stack import Stack, find_obstacle
from skens._stack._state import has_global_hooks, has_hooks
from skens._training._batches import loader_options, needs_loader
from skens._training._head import Head
from skens._training._skorch import overridden
from skens._utils._tensors import Cast, float_type, map_tensors, on_host
from skens._utils._typing import TensorTree
from skens.nets._predict import (
    Overrides,
    batch_size,
    is_light,
    module_dtype,
    prediction_copy,
    prediction_device,
    result_dtype,
    target_units,
)

_OWN_METHODS = ("predict", "predict_proba", "forward", "forward_iter", "infer", "evaluation_step")
_CPU_BYTES = 2**20  # of a layer's output for a block of members, which then stays in the cache
_DEVICE_BYTES = 2**26
_MANY_ROWS = 256  # for which a softmax is faster in separate steps than in torch's kernel


class Form(NamedTuple):
    """What a stack returns in place of each member's `predict`."""

    scores: bool = False  # its `predict_scores`
    moments: bool = False  # its means and then any variances or quantiles
    weights: np.ndarray | None = None  # their weighted sum alone, if one stack has all members


def stacked_outputs(
    owner: object,
    members: Sequence[BaseEstimator],
    inputs: Inputs,
    rows: np.ndarray | None,
    overrides: Overrides,
    form: Form,
) -> np.ndarray | list[np.ndarray | None]:
    """Each member's output, or None for those that must be run alone.

    If one stack has all members, the result is one array. The stacks are kept for `owner` until a
    member changes.
    """
    outputs: list[np.ndarray | None] = [None] * len(members)
    if inputs.is_dataset or has_global_hooks():
        return outputs
    rows = np.arange(len(inputs)) if rows is None else rows
    key = (str(overrides.device), overrides.dtype, *members)
    for places, stack in cached(owner, key, lambda: _stacks(members, inputs, overrides)):
        encoded = inputs.for_net(members[places.start])
        row_size = encoded.row_size  # which checks X
        if row_size in stack.failed:
            continue
        try:
            if len(stack) == len(members):
                return stack.outputs(encoded, row_size, rows, form)
            outputs[places] = stack.outputs(encoded, row_size, rows, form._replace(weights=None))
        except Exception:  # if X is at fault, each member's own error says it best
            stack.failed.add(row_size)
    return outputs


class _StackedNets:
    """Fitted nets as one function. Threads take turns with it, a batch at a time.

    The batches are those of each net alone. To stay in the cache, a large one goes through a few
    members at a time.
    """

    def __init__(
        self, nets: Sequence[NeuralNet], recorders: Sequence[Recorder], dtype: torch.dtype
    ) -> None:
        self._lead = lead = nets[0]
        module = recorders[0].module
        self._stack, self._lock = Stack(recorders), threading.Lock()
        self._head, self._dtype = Head(**lead.head_), dtype
        self.failed: set[int] = set()  # the sizes of rows on which the stack has failed
        self._batch_sizes: dict[int, int | None] = {}  # by the size of a row
        self._cast = Cast(lead.input_kinds_, float_type(module), self._stack.tensors[0].device)
        self._width = max(max(w.shape, default=1) for w in module.parameters())
        n_bytes = _CPU_BYTES if self._stack.tensors[0].is_cpu else _DEVICE_BYTES
        self._max_values = n_bytes // self._cast.float_type.itemsize
        self._units = {  # each of shape (2, members, 1, outputs)
            moments: np.stack([target_units(net, moments=moments) for net in nets], 1)[:, :, None]
            for moments in (False, True)
            if hasattr(lead, "target_scale_")
        }

    def __len__(self) -> int:
        return len(self._stack)

    def outputs(self, inputs: Inputs, row_size: int, rows: np.ndarray, form: Form) -> np.ndarray:
        """An array of shape (members, rows, outputs), with the rows last in memory."""
        if form.weights is not None and len(rows) < _MANY_ROWS:  # NumPy's calls cost less
            found = self.outputs(inputs, row_size, rows, Form()).swapaxes(1, 2)
            total = form.weights.astype(found.dtype).dot(found.reshape(len(found), -1))
            return total.reshape(1, -1, len(rows)).swapaxes(1, 2)
        if row_size not in self._batch_sizes:
            self._batch_sizes[row_size] = batch_size(self._lead, inputs)
        size = min(self._batch_sizes[row_size] or len(rows), len(rows))
        block_size, pieces = self._block_size(inputs, row_size, size), []
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            with self._lock, torch.inference_mode(False), torch.no_grad():
                X = inputs.take(batch, self._cast, keep=False)
                step = functools.partial(self._batch_outputs, X, len(batch), block_size, form)
                pieces.append(self._stack.attempt(step))
        found = _joined(pieces, dim=2).cpu().numpy().swapaxes(1, 2)
        units = self._units.get(form.moments)
        return found if units is None else found * units[0] + units[1]

    def _batch_outputs(self, X: TensorTree, n_rows: int, block_size: int, form: Form) -> Tensor:
        """The result for one batch, as (members, outputs, rows)."""
        n_members, pieces = len(self._stack), list[Tensor]()
        X = map_tensors(lambda x: x.expand(n_members, *x.shape), X)
        blocks = self._stack.record_blocks(X, block_size)
        with torch.inference_mode():  # in which nothing can be recorded
            for members, kernel in blocks:
                part = X if len(blocks) == 1 else map_tensors(operator.itemgetter(members), X)
                values, sums = self._values(kernel, part, n_rows, form)
                if form.weights is None:
                    pieces.append(values if sums is None else values.div_(sums))
                    continue
                factors = values.new_tensor(form.weights[members, None, None])
                factors = factors if sums is None else factors / sums
                if pieces:
                    pieces[0][: len(values)].addcmul_(values, factors)
                else:
                    pieces.append(values.mul_(factors))
            return _joined(pieces, 0) if form.weights is None else pieces[0].sum(0, keepdim=True)

    def _values(
        self, kernel: Kernel, X: TensorTree, n_rows: int, form: Form
    ) -> tuple[Tensor, Tensor | None]:
        """A block's result, and the sums of a softmax if it must still be divided by them.

        The rows come last, so that each step runs along contiguous memory.
        """
        if kernel.chain is not None:
            values = kernel.forward(X)[0]
        else:  # the module may have squeezed either axis away
            values = (values := kernel(X)).reshape(len(values), n_rows, -1).mT
        if values.dtype != self._dtype:
            values = on_host(values, self._dtype)
        if (head := self._head).link != "identity" or head.has_spread:
            read = head.moments if form.moments else head.scores
            values = read(values[:, 0] if head.flat else values.mT).mT
        if form.scores:
            return values, None
        if head.task != "multiclass" or n_rows < _MANY_ROWS:
            return head.prediction(values, dim=1), None
        values = (values - values.amax(1, keepdim=True)).exp_()
        return values, values.sum(1, keepdim=True)

    def _block_size(self, inputs: Inputs, row_size: int, n_rows: int) -> int:
        """The number of members that take a batch at once."""
        if self._cast.kinds == ("float",) and getattr(inputs.values, "ndim", 0) == 2:
            row_values = max(self._width, row_size)
        else:  # a layer may be applied at each position of a sequence, or to each index
            row_values = self._width * row_size
        return min(max(self._max_values // (n_rows * row_values), 1), len(self._stack))


def _joined(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def _stacks(
    members: Sequence[BaseEstimator], inputs: Inputs, overrides: Overrides
) -> tuple[list[tuple[slice, _StackedNets]], list[Snapshot]]:
    """The stacks that the members make, with their places, and all that these were made from."""
    stacks, snapshots = [], []
    for places in _runs([_net_signature(member, inputs, overrides) for member in members]):
        nets = members[places]
        parts = ("module_", "head_", "target_mean_", "target_scale_")
        snapshot = Snapshot(*(getattr(net, p, None) for net in nets for p in parts), shallow=nets)
        if not snapshot.is_complete:
            continue
        snapshots.append(snapshot)
        with torch.inference_mode(False):
            device, dtype, result = _types(nets[0], overrides)
            recorders = [Recorder(prediction_copy(net.module_, device, dtype)) for net in nets]
            for part in _runs([recorder.state.signature for recorder in recorders]):
                if not any(map(find_obstacle, recorders[part])):
                    place = slice(places.start + part.start, places.start + part.stop)
                    stacks.append((place, _StackedNets(nets[part], recorders[part], result)))
    return stacks, snapshots


def _runs(signatures: Sequence[object]) -> Iterator[slice]:
    """The runs of two or more equal signatures that aren't None."""
    start = 0
    for signature, run in itertools.groupby(signatures):
        count = len(list(run))
        if signature is not None and count > 1:
            yield slice(start, start + count)
        start += count


def _net_signature(net: BaseEstimator, inputs: Inputs, overrides: Overrides) -> object:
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
    return reading, net.head_, hasattr(net, "target_scale_"), _types(net, overrides)


def _types(
    net: NeuralNet, overrides: Overrides
) -> tuple[torch.device, torch.dtype | None, torch.dtype]:
    """Where a net predicts, and the types of its module and of its result."""
    device = prediction_device(net, overrides.device)
    return device, module_dtype(net, overrides), result_dtype(net, overrides)
