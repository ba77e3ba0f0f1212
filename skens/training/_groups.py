"""Split like members into the groups that each make one stack."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from skens.nets._run import Run
from skens.nets._tensors import free_bytes
from skens.training._verify import design

_MOST_STACK_BYTES = 2**30  # outside a GPU
_MOST_CPU_STEP_BYTES = 2**25  # kept for a backward pass; a larger stack only misses the cache more
_GPU_SHARE = 1 / 4  # of its whole memory


def stacks(runs: Sequence[Run], bytes_per_row: int) -> Iterator[Sequence[Run]]:
    """Groups of runs with batches of the same sizes, each small enough for the memory."""
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        held_out = run.validation
        validation = None if held_out is None else (len(held_out.rows), id(held_out.data.inputs))
        groups.setdefault((len(run.training.rows), validation, progress(run)), []).append(run)
    most = _most_members(runs[0], bytes_per_row)
    for group in groups.values():
        ends = np.linspace(0, len(group), -(-len(group) // most) + 1).astype(int)
        yield from (group[start:end] for start, end in itertools.pairwise(ends))


def batch_rows(run: Run) -> int:
    """The rows of a full training batch."""
    return min(run.training.options.get("batch_size", 1), len(run.training.rows))


def progress(run: Run) -> Any:
    """What members must have in common to share an optimizer and a loss."""
    net = run.net
    steps = sorted({float(state.get("step", 0)) for state in net.optimizer_.state.values()})
    settings = [
        {key: value for key, value in group.items() if key not in ("params", "lr")}
        for group in net.optimizer_.param_groups
    ]
    criterion = design(net.criterion_), [each.tolist() for each in net.criterion_.buffers()]
    scaling = [np.asarray(getattr(net, f"target_{k}_", 0)).tobytes() for k in ("mean", "scale")]
    return (len(net.history), tuple(steps), repr(settings), repr(criterion), *scaling)


def member_bytes(run: Run, bytes_per_row: int) -> int:
    """A member's share of a stack: weights, gradients, two moments, and what a step keeps."""
    weights = sum(tensor.nbytes for tensor in run.net.module_.parameters())
    return 4 * weights + 2 * bytes_per_row * batch_rows(run)


def _most_members(run: Run, bytes_per_row: int) -> int:
    most = _room(run.device) // member_bytes(run, bytes_per_row)
    if run.device.type == "cpu":
        most = min(most, _MOST_CPU_STEP_BYTES // max(1, bytes_per_row * batch_rows(run)))
    return max(1, most)


def _room(device: torch.device) -> int:
    """The bytes that a stack may take.

    Dropout masks depend on the groups. So on a GPU this is a fixed share, and is only halved where
    half of the free memory would not hold it.
    """
    if device.type != "cuda":
        return _MOST_STACK_BYTES
    room = int(_GPU_SHARE * torch.cuda.get_device_properties(device).total_memory)
    free = free_bytes(device)
    while room > free / 2:
        room //= 2
    return room
