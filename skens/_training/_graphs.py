"""Replay a stack's forward and backward pass from a CUDA graph.

A GPU runs a small kernel in less time than Python takes to launch it. A graph launches all of a
step's kernels at once.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from skens._training._batches import Batch
from skens._utils._interrupt import wrapping_sigint
from skens._utils._tensors import map_tensors, tensors_in

Result = TypeVar("Result")

_MAX_FORMS = 8  # of batches; a loader that pads each batch by itself may give any number


def has_graphs(device: torch.device) -> bool:
    """Whether passes on this device can be captured."""
    return device.type == "cuda"


class _Graph(NamedTuple):
    """A captured pass, and the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    result: Any
    gradients: list[torch.Tensor | None]


class GraphRunner:
    """Runs passes that leave gradients on `weights`, with one graph for each form of batch.

    The first batch of a form runs as usual, and is watched. If it waited for the device, then it
    passed values to or from the host, which a replay would not, and nothing is captured any more.
    Otherwise the second is captured. Call `close` when training ends, however it ends.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights, self._device = weights, weights[0].device
        self._graphs: dict[Any, _Graph | None] = {}
        self._begun: list[torch.cuda.CUDAGraph] = []  # also those whose capture was cut short
        self._capturable = True
        # Only this frees the memory of earlier graphs, and a capture that ran short could not.
        torch.cuda.empty_cache()
        # The graphs can share memory, since each one's results are used up before another runs.
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, passes: Callable[[Batch], Result], batch: Batch, key: Hashable) -> Result:
        """The result of `passes(batch)`. Equal keys and forms must mean equal operations."""
        tensors = tensors_in(batch[:3])
        form = (key, *((tensor.shape, tensor.dtype) for tensor in tensors))
        if form not in self._graphs:
            if not (self._capturable and len(self._graphs) < _MAX_FORMS and _is_plain(batch[:3])):
                return passes(batch)
            with self._side_stream(), _noting_waits() as waits:
                result = passes(batch._replace(rows=None))
            if waits:
                self._capturable = False
            else:
                self._graphs[form] = None
            return result
        graph = self._graphs[form] = self._graphs[form] or self._capture(passes, batch)
        for fixed, tensor in zip(graph.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        graph.graph.replay()
        for weights, gradient in zip(self._weights, graph.gradients, strict=True):
            weights.grad = gradient
        return map_tensors(torch.clone, graph.result)

    def close(self) -> None:
        """Release the graphs now, although a traceback may refer to them.

        Releasing a graph frees the cuBLAS workspace of all graphs on its stream
        (https://github.com/pytorch/pytorch/issues/193402). Left to the garbage collector, that
        could happen in the middle of a later fit, whose replays would then write to freed memory.
        """
        self._graphs.clear()
        while self._begun:
            self._begun.pop().reset()

    def _capture(self, passes: Callable[[Batch], Any], batch: Batch) -> _Graph:
        """Record the passes, which does not run them."""
        graph, fixed = torch.cuda.CUDAGraph(), map_tensors(torch.clone, batch[:3])
        self._begun.append(graph)
        # A capture that has begun must end, or the process can't use the GPU again.
        with _postponed_ctrl_c(), self._side_stream():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = passes(Batch(*fixed))
            finally:
                graph.capture_end()
        return _Graph(graph, tensors_in(fixed), result, [w.grad for w in self._weights])

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Work on a stream that can be captured, in order with the work before and after."""
        main, side = torch.cuda.current_stream(self._device), _stream_of(self._device)
        side.wait_stream(main)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)


@contextlib.contextmanager
def _postponed_ctrl_c() -> Iterator[None]:
    """Handle a Ctrl-C that arrives inside the context at its end."""
    pending: list[Callable[[], object]] = []
    try:
        with wrapping_sigint(pending.append):
            yield
    finally:
        for handle in pending[:1]:
            handle()


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures, since cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(device)


def _is_plain(values: Any) -> bool:
    """Whether all that varies in a batch lies in dense tensors on the GPU."""
    if isinstance(values, torch.Tensor):
        return values.is_cuda and values.layout == torch.strided
    if type(values) in (dict, list, tuple):
        return all(map(_is_plain, values.values() if isinstance(values, dict) else values))
    return values is None


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Fill a list with torch's notes on operations that made the host wait for a GPU."""
    waits: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for note in caught:
        if "synchronizing CUDA operation" in str(note.message):
            waits.append(str(note.message))
        else:
            warnings.showwarning(note.message, note.category, note.filename, note.lineno)
