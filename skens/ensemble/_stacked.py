"""Predict with like members in one stacked pass, wherever that gives each member's own result."""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import nn

from skens._data._inputs import Inputs
from skens._stack._cache import Snapshot, cached
from skens._stack._chain import ChainStack, find_evaluation_chain
from skens._stack._sizes import branches_on_rows
from skens._stack._stack import FoldedStack, MappedStack, Stack, named_tensors
from skens._stack._steady import is_steady
from skens._stack._verify import MODULE_STATE
from skens._training._batches import loader_options, needs_loader
from skens._training._head import Head, primary
from skens._training._skorch import overridden
from skens._utils._tensors import Cast, call, float_type, map_tensors
from skens.nets._predict import (
    is_light,
    predict_scores,
    prediction_copy,
    prediction_device,
    target_units,
)

_OWN_METHODS = ("predict", "predict_proba", "forward", "forward_iter", "infer", "evaluation_step")
_TRIAL_ROWS = 3
_MOST_MEMBERS = 16  # in a stack; with more, each would get too few rows for a fast product
_CPU_VALUES = 2**18  # in a layer's output for one chunk, which then stays in the cache
_DEVICE_VALUES = 2**24
_LEAST_CHUNK = 256  # rows; a loop over the members is faster than many smaller chunks


def stacked_outputs(
    owner: Any,
    members: Sequence[Any],
    inputs: Inputs,
    rows: Any,
    device: Any,
    *,
    scores: bool = False,
    moments: bool = False,
) -> list[np.ndarray | None]:
    """Each member's `predict`, or its `predict_scores`; None for those that must be run alone.

    With `moments`, a member's variances follow its means, if it has any. The stacks are kept for
    `owner` until a member changes.
    """
    outputs: list[Any] = [None] * len(members)
    if inputs.is_dataset:
        return outputs
    rows = np.arange(len(inputs)) if rows is None else rows
    key = (str(device), *members)
    for places, stack in cached(owner, key, lambda: _stacks(members, inputs, rows, device)):
        encoded = inputs.for_net(members[places.start])
        size = 1 if len(rows) == 1 else stack.chunk_size(encoded)
        if size >= min(len(rows), _LEAST_CHUNK):
            # If X does not suit the module, each member's own error says it best.
            with contextlib.suppress(RuntimeError, IndexError):
                outputs[places] = stack.outputs(encoded, rows, size, scores, moments)
    return outputs


class _StackedNets:
    """Like nets as one function. Threads take turns with it, a chunk at a time."""

    def __init__(self, nets: Sequence[NeuralNet], stack: Stack, cast: Cast) -> None:
        lead = nets[0]
        self._stack, self._cast, self._lock = stack, cast, threading.Lock()
        self._count, self._head = len(nets), Head(**lead.head_)
        self._width = max(max(w.shape, default=1) for w in lead.module_.parameters())
        self._most_rows = lead.get_params_for("iterator_valid").get("batch_size", -1)
        self._units = {  # each of shape (2, members, 1, outputs)
            moments: np.stack([target_units(net, moments=moments) for net in nets], 1)[:, :, None]
            for moments in (False, True)
            if hasattr(lead, "target_scale_")
        }

    def outputs(
        self, inputs: Inputs, rows: np.ndarray, size: int, scores: bool, moments: bool
    ) -> np.ndarray:
        """An array of shape (members, rows, outputs), from `size` rows at a time."""
        pieces = []
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            X = inputs.take(chunk, self._cast, keep=False)
            with self._lock, torch.inference_mode():
                output = _through(self._stack, X, self._count).double()
                shape = (self._count, len(chunk)) + (-1,) * (not self._head.flat)
                read = self._head.moments if moments else self._head.scores
                values = read(output.reshape(shape))
                pieces.append((values if scores else self._head.prediction(values)).cpu().numpy())
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        units = self._units.get(moments)
        return joined if units is None else joined * units[0] + units[1]

    def chunk_size(self, inputs: Inputs) -> int:
        """The number of rows that all members can take at once. It may be zero."""
        if self._cast.kinds == ("float",) and getattr(inputs.values, "ndim", 0) == 2:
            row_values = max(self._width, inputs.row_size)
        else:  # a layer may be applied at each position of a sequence, or to each index
            row_values = self._width * inputs.row_size
        budget = _CPU_VALUES if self._cast.device.type == "cpu" else _DEVICE_VALUES
        rows = budget // row_values
        return (rows if self._most_rows == -1 else min(rows, self._most_rows)) // self._count


def _through(stack: Stack, X: Any, count: int) -> torch.Tensor:
    # Each member gets a copy, since a module may change its input in place.
    return primary(stack(map_tensors(lambda x: x.expand(count, *x.shape).contiguous(), X)))


def _stacks(
    members: Sequence[Any], inputs: Inputs, rows: np.ndarray, device: Any
) -> tuple[list[tuple[slice, _StackedNets]], list[Snapshot]]:
    """The stacks that the members make, with their places, and all that these were made from."""
    stacks, snapshots = [], []
    for places in _like_members(members, lambda member: _design(member, inputs, device)):
        nets = members[places]
        parts = ("module_", "head_", "target_mean_", "target_scale_")
        classes = {cls for layer in nets[0].module_.modules() for cls in type(layer).__mro__}
        outsides = [
            *nets,
            *(c for c in classes - {object} if not c.__module__.startswith("torch.")),
        ]
        snapshot = Snapshot([getattr(net, part, None) for net in nets for part in parts], outsides)
        if not snapshot.complete:
            continue
        snapshots.append(snapshot)
        trial_rows = np.resize(rows[:_TRIAL_ROWS], _TRIAL_ROWS)
        if stack := _stack(nets, inputs.for_net(nets[0]), trial_rows, device):
            stacks.append((places, stack))
    return stacks, snapshots


def _like_members(members: Sequence[Any], design: Callable[[Any], Any]) -> Iterator[slice]:
    """The runs of two or more members of one design, cut to at most `_MOST_MEMBERS`."""
    start = 0
    for kind, run in itertools.groupby(members, design):
        count = len(list(run))
        if kind is not None and count > 1:
            ends = np.linspace(start, start + count, -(-count // _MOST_MEMBERS) + 1).astype(int)
            yield from itertools.starmap(slice, itertools.pairwise(ends.tolist()))
        start += count


def _design(net: Any, inputs: Inputs, device: Any) -> Any:
    """All that nets must share to be stacked, or None for a member that can't be."""
    if (
        not (isinstance(net, NeuralNet) and hasattr(net, "head_") and is_light(net))
        or overridden(net, _OWN_METHODS)
        or callable(net.predict_nonlinearity)
        or needs_loader(net, inputs, training=False)
    ):
        return None
    layers = []
    for name, layer in net.module_.named_modules(remove_duplicate=False):
        state = vars(layer)
        if any(state[key] for key in state if key.startswith("_forward") and "hooks" in key):
            return None
        settings = {key: _comparable(state[key]) for key in state.keys() - MODULE_STATE}
        layers.append((name, type(layer), settings))
    shapes = [(name, t.shape, t.dtype) for name, t in named_tensors(net.module_).items()]
    encoding = net.encoder_._digest if hasattr(net, "encoder_") else None
    reading = encoding, net.input_kinds_, loader_options(net, training=False)
    scaled = hasattr(net, "target_scale_")
    return layers, shapes, reading, net.head_, scaled, prediction_device(net, device)


def _comparable(value: Any) -> Any:
    """`value` in a form whose `==` gives one answer."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return [_comparable(item) for item in value] if isinstance(value, list | tuple) else value


def _stack(
    nets: Sequence[NeuralNet], inputs: Inputs, rows: np.ndarray, device: Any
) -> _StackedNets | None:
    """The nets in the fastest stack that gives their own outputs on `rows`, if any does."""
    where = prediction_device(nets[0], device)
    try:
        modules = [prediction_copy(net.module_, where) for net in nets]
        cast = Cast(nets[0].input_kinds_, float_type(modules[0]), where)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*performance drop")  # vmap would loop
            stack = _tried(modules, inputs.take(rows, cast, keep=False))
    except Exception:  # whatever a module does in a stack, it can still be run alone
        predict_scores(nets[0], inputs, rows, device)  # raises if X is at fault, not the module
        return None
    return None if stack is None else _StackedNets(nets, stack, cast)


def _tried(modules: Sequence[nn.Module], X: Any) -> Stack | None:
    untouched = Snapshot(modules[:1])
    expected = torch.stack([primary(call(m, map_tensors(torch.clone, X))) for m in modules])
    if not untouched.holds():  # its forward keeps state, which each member needs its own of
        return None
    # The stack is shown one row less, so that a result that depends on the batch differs.
    X, expected = map_tensors(lambda x: x[:-1], X), expected[:, :-1]
    tolerance = 1e3 * torch.finfo(expected.dtype).eps * float(expected.abs().max())

    def verified(stack: Stack) -> Stack | None:
        stack.train(False)
        found = _through(stack, X, len(modules))
        same = found.shape == expected.shape and torch.allclose(found, expected, 0, tolerance)
        return stack if same else None

    # vmap goes first, since it refuses a forward that branches on values. No trial could show that.
    mapped = verified(MappedStack(modules))
    if mapped is None or branches_on_rows(modules[0], X, (1, _CPU_VALUES)):
        return mapped
    chain = is_steady(modules[0], X, lasting=True) and find_evaluation_chain(modules[0], X)
    if chain and (chained := verified(ChainStack(modules, chain))):
        return chained
    if not FoldedStack.can_hold(modules):
        return mapped
    try:
        return verified(FoldedStack(modules)) or mapped
    except (RuntimeError, AttributeError, ValueError, IndexError, TypeError, AssertionError):
        return mapped  # forward reads a layer's weights, or counts on the number of rows
