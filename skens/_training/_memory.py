"""The memory that training needs: the size of a stack, and the refusal of what can't fit."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from skens._training._adapter import NetAdapter
from skens._utils._memory import check_fits, free_bytes

_MAX_STACK_BYTES = 2**30  # outside a GPU
_MAX_CPU_STEP_BYTES = (
    2**25
)  # snapshots for a backward pass; a larger stack only misses the cache more
_GPU_FRACTION = 1 / 4  # of its whole memory


def _batch_rows(member: NetAdapter) -> int:
    """The rows of a full training batch."""
    return min(member.training.options.get("batch_size") or 1, len(member.training.rows))


def member_bytes(member: NetAdapter, bytes_per_row: int) -> int:
    """A member's part of a stack: weights, gradients, two moments and saved activations."""
    weights = sum(tensor.nbytes for tensor in member.net.module_.parameters())
    return 4 * weights + 2 * bytes_per_row * _batch_rows(member)


def check_members_fit(member: NetAdapter, count: int) -> None:
    """Refuse `count` nets like this one, which is set up, if the memory can't hold them."""
    weights, moments = _stored_bytes(member)
    copies = count * len(member.schedule.keep) if member.schedule else 0
    gradients = weights * (count if member.plan.together else 1)
    n_bytes = (count - 1) * weights + count * moments + gradients
    snapshots = copies * (weights + moments)
    on_host = member.device.type == "cpu"
    what = f"Training {copies or count} members of {weights / 1e6:,.0f} MB each, with optimizers,"
    advice = "Lower n_estimators or the number of folds, or use a smaller module."
    check_fits(n_bytes + snapshots * on_host, member.device, what, advice)
    check_fits(snapshots * (not on_host), None, what, advice)


def check_stack_fits(members: Sequence[NetAdapter], n_stacked: int, bytes_per_row: int) -> None:
    """Refuse a stack of `n_stacked` of the members, if the memory can't hold it beside them."""
    lead = members[0]
    advice = "Lower batch_size, or set vectorize=False, which needs no second copy of the weights."
    if lead.plan.together:
        advice += " Or lower n_estimators, or use voting, whose members need not share a step."
    weights, moments = _stored_bytes(lead)
    n_bytes = n_stacked * (2 * weights + moments + bytes_per_row * _batch_rows(lead))
    plural = "s" * (n_stacked > 1)
    what = f"A stack of {n_stacked} member{plural}, at {_batch_rows(lead)} rows a batch,"
    check_fits(n_bytes + len(members) * moments, lead.device, what, advice)


def _stored_bytes(member: NetAdapter) -> tuple[int, int]:
    """The bytes of a net's weights, and the least that its optimizer is still to add to them."""
    optimizer = member.net.optimizer_
    n_moments = (
        2 if "betas" in optimizer.defaults else int(bool(optimizer.defaults.get("momentum")))
    )
    weights = list(member.net.module_.parameters())
    trained = sum(w.nbytes for w in weights if w.requires_grad and w not in optimizer.state)
    return sum(w.nbytes for w in weights), n_moments * trained


def max_stack_size(member: NetAdapter, bytes_per_row: int) -> int:
    """The number of such members that one stack may hold."""
    size = _stack_bytes(member.device) // member_bytes(member, bytes_per_row)
    if member.device.type == "cpu":
        size = min(size, _MAX_CPU_STEP_BYTES // max(1, bytes_per_row * _batch_rows(member)))
    return max(1, size)


def _stack_bytes(device: torch.device) -> int:
    """The bytes that a stack may take.

    Dropout masks depend on the groups. So on a GPU this is a fixed fraction, and is only halved
    where half of the free memory would not hold it.
    """
    if device.type != "cuda":
        return _MAX_STACK_BYTES
    limit = int(_GPU_FRACTION * torch.cuda.get_device_properties(device).total_memory)
    free = free_bytes(device)
    while limit > free / 2:
        limit //= 2
    return limit
