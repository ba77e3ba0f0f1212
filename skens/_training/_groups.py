"""Split like members into the groups that each make one stack."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from skens._stack._verify import design
from skens._training._run import Run
from skens._utils._memory import check_fits, free_bytes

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


def check_members_fit(run: Run, count: int) -> None:
    """Refuse `count` nets like this one, which is set up, if the memory can't hold them."""
    weights, moments = _stored_bytes(run)
    copies = count * len(run.schedule.keep) if run.schedule else 0
    gradients = weights * (count if run.plan.together else 1)
    own = (count - 1) * weights + count * moments + gradients
    kept = copies * (weights + moments)
    on_host = run.device.type == "cpu"
    what = f"Training {copies or count} members of {weights / 1e6:,.0f} MB each, with optimizers,"
    way_out = "Lower n_estimators or the number of folds, or use a smaller module."
    check_fits(own + kept * on_host, run.device, what, way_out)
    check_fits(kept * (not on_host), None, what, way_out)


def check_stack_fits(runs: Sequence[Run], n_stacked: int, bytes_per_row: int) -> None:
    """Refuse a stack of `n_stacked` of the runs, if the memory can't hold it beside them."""
    lead = runs[0]
    way_out = "Lower batch_size, or set vectorize=False, which needs no second copy of the weights."
    if lead.plan.together:
        way_out += " Or lower n_estimators, or use voting, whose members need not share a step."
    weights, moments = _stored_bytes(lead)
    n_bytes = n_stacked * (2 * weights + moments + bytes_per_row * batch_rows(lead))
    what = (
        f"A stack of {n_stacked} member{'s' * (n_stacked > 1)}, at {batch_rows(lead)} rows a batch,"
    )
    check_fits(n_bytes + len(runs) * moments, lead.device, what, way_out)


def _stored_bytes(run: Run) -> tuple[int, int]:
    """The bytes of a net's weights, and the least that its optimizer is still to add to them."""
    optimizer = run.net.optimizer_
    n_moments = (
        2 if "betas" in optimizer.defaults else int(bool(optimizer.defaults.get("momentum")))
    )
    weights = list(run.net.module_.parameters())
    trained = sum(w.nbytes for w in weights if w.requires_grad and w not in optimizer.state)
    return sum(w.nbytes for w in weights), n_moments * trained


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
