"""Mixed precision: a module's forward pass in bfloat16, and all else in float32."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from skorch import NeuralNet

from skens._training._skorch import temporarily
from skens._utils._checks import check_option
from skens._utils._tensors import float_type, map_tensors
from skens._utils._typing import Device

Output = TypeVar("Output")


def check_precision(value: Any) -> str | None:
    """The `precision` of a `Job`, for a value of the parameter `mixed_precision`."""
    if str(value) in ("float16", "torch.float16"):
        raise ValueError(
            f"mixed_precision={value!r} is not offered: float16 must skip the steps on which a "
            "member's gradients overflow, and members that share a step can't skip it alone. Set "
            "mixed_precision='bfloat16', which has the range of float32."
        )
    check_option("mixed_precision", value, [False, True, "bfloat16"])
    return "bfloat16" if value else None


def check_can_mix(net: NeuralNet, precision: str | None) -> None:
    """Refuse an initialised net on which autocast would do nothing."""
    if precision is None:
        return
    if (dtype := float_type(net.module_)) != torch.float32:
        raise ValueError(
            f"mixed_precision={precision!r} needs a module in float32, but its weights are "
            f"{dtype}. Call .float() on the module, or set mixed_precision=False."
        )
    if not torch.amp.is_autocast_available(torch.device(net.device or "cpu").type):
        raise ValueError(
            f"mixed_precision={precision!r} needs autocast, which torch lacks for "
            f"device={net.device!r}. Set mixed_precision=False."
        )


def autocast(precision: str | None, device: Device | None) -> AbstractContextManager[object]:
    """The context in which a module runs at this precision."""
    if precision is None:
        return nullcontext()
    kind = torch.device(device or "cpu").type
    return torch.autocast(kind, getattr(torch, precision), cache_enabled=False)


def mixed(
    forward: Callable[..., Output], precision: str | None, device: Device | None
) -> Callable[..., Output]:
    """`forward` under autocast. Its outputs are in float32, so that any loss can take them."""
    if precision is None:
        return forward

    def under_autocast(*args: Any, **kwargs: Any) -> Output:
        with autocast(precision, device):
            output = forward(*args, **kwargs)
        dtype = getattr(torch, precision)
        return map_tensors(lambda x: x.float() if x.dtype == dtype else x, output)

    return under_autocast


def mixing(net: NeuralNet, precision: str | None) -> AbstractContextManager[None]:
    """A context in which the module runs under autocast, however the net's own step calls it."""
    if precision is None:
        return nullcontext()
    return temporarily(net.module_, forward=mixed(net.module_.forward, precision, net.device))
