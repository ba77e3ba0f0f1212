"""The members' optimizers as one, over stacked weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import optim

from skens._stack._stack import Slot
from skens._utils._tensors import send

# Each of these treats every weight by itself, and moves it in proportion to the learning rate.
ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
)
_FUSABLE = (optim.Adam, optim.AdamW)
_MOMENTA = ("exp_avg", "momentum_buffer")
_STEPS_BETWEEN_FLUSHES = 256
_COUNTERS = ("step", "mu_product")  # state that is one number for a tensor, and for all members


class StackedOptimizer:
    """It starts from the state of the members' optimizers, and `store` writes that back.

    `weights` has each member's parameters by name, and `slots` their stacked forms. `steps` have
    been taken before.
    """

    def __init__(
        self,
        optimizers: Sequence[optim.Optimizer],
        weights: Sequence[dict[str, Any]],
        slots: dict[str, Slot],
        steps: int,
    ) -> None:
        self._optimizers, self._weights = optimizers, weights
        lead = optimizers[0]
        names = {id(tensor): name for name, tensor in weights[0].items()}
        grouped = [[names[id(tensor)] for tensor in g["params"]] for g in lead.param_groups]
        self._slots = {name: slots[name] for group in grouped for name in group}
        device = next(iter(self._slots.values())).tensor.device
        real = all(slot.tensor.is_floating_point() for slot in self._slots.values())
        self._fused = type(lead) in _FUSABLE and device.type in ("cpu", "cuda") and real
        groups = [{"params": [slots[name].tensor for name in group]} for group in grouped]
        self._stacked = type(lead)(groups, lr=1.0)  # type: ignore[call-arg]
        for name, slot in self._slots.items():
            states = [o.state.get(own[name]) for o, own in zip(optimizers, weights, strict=True)]
            if states[0]:
                self._stacked.state[slot.tensor] = {
                    key: self._joined(slot, key, [state[key] for state in states if state])
                    for key in states[0]
                }
        for optimizer in optimizers:
            # A step without gradients changes nothing, but tells a scheduler that training is on.
            optimizer.zero_grad()
            optimizer.step()
        self._steps = steps
        self.read_settings()

    def _joined(self, slot: Slot, key: str, values: list[Any]) -> Any:
        if not isinstance(values[0], torch.Tensor):
            return values[0]
        if key not in _COUNTERS:
            return slot.by_member(torch.stack(values)).contiguous()
        return values[0].to(slot.tensor.device if self._fused else "cpu", copy=True)

    def read_settings(self) -> None:
        """Take over the members' settings, which their schedulers may have changed."""
        self._rates: list[float] = []
        self._shares: list[torch.Tensor | None] = []
        for index, group in enumerate(self._stacked.param_groups):
            own = [optimizer.param_groups[index] for optimizer in self._optimizers]
            group.update({k: v for k, v in own[0].items() if k not in ("params", "param_names")})
            group.update(fused=self._fused or None, foreach=not self._fused)
            rates = [float(each["lr"]) for each in own]
            self._rates.append(max(rates))
            alike = min(rates) == max(rates)
            like, shares = group["params"][0], torch.tensor(rates, dtype=torch.float64) / max(rates)
            self._shares.append(None if alike else send(shares, like.device, like.dtype))

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for slot in self._slots.values():
            slot.tensor.grad = None

    @torch.no_grad()
    def clip(self, most: float, norm_type: float) -> None:
        """Clip each member's gradients by their own norm, as `clip_grad_norm_` does."""
        slots = self._slots.values()
        gradients = [slot.tensor.grad for slot in slots if slot.tensor.grad is not None]
        norms = [torch.linalg.vector_norm(g.reshape(len(g), -1), norm_type, 1) for g in gradients]
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type, dim=0)
        factors = (most / (total + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient *= _along_members(factors, gradient)

    @torch.no_grad()
    def step(self, factor: float | None) -> None:
        """Take a step, at each member's own rate times `factor`."""
        slower = []
        settings = zip(self._stacked.param_groups, self._rates, self._shares, strict=True)
        for group, rate, shares in settings:
            group["lr"] = rate if factor is None else rate * factor
            if shares is not None:
                slower += [(tensor, tensor.clone(), shares) for tensor in group["params"]]
        self._stacked.step()
        # All have stepped at the highest rate. Members with a lower one go part of the way back.
        for tensor, before, shares in slower:
            torch.lerp(before, tensor, _along_members(shares, tensor), out=tensor)
        self._steps += 1
        if not self._steps % _STEPS_BETWEEN_FLUSHES:
            self._flush_momenta()

    def _flush_momenta(self) -> None:
        """Zero the momenta of dead units, which decay into the subnormal numbers and stay there.

        Those are too small to move a weight, and slow for a CPU.
        """
        for state in self._stacked.state.values():
            for momentum in map(state.get, _MOMENTA):
                if momentum is not None and momentum.is_cpu and momentum.dtype == torch.float32:
                    momentum.masked_fill_(momentum.abs() < torch.finfo(torch.float32).tiny, 0)

    def store(self) -> None:
        """Give each member's optimizer the state that it would have reached by itself."""
        for name, slot in self._slots.items():
            if not (state := self._stacked.state.get(slot.tensor)):
                continue
            for index, optimizer in enumerate(self._optimizers):
                group = optimizer.param_groups[0]
                on_device = bool(group.get("fused") or group.get("capturable"))
                optimizer.state[self._weights[index][name]] = {
                    key: _own_part(slot, value, index, on_device) for key, value in state.items()
                }


def _own_part(slot: Slot, value: Any, index: int, on_device: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not value.ndim:
        return value.to(value.device if on_device else "cpu", copy=True)
    return slot.by_member(value)[index].clone(memory_format=torch.contiguous_format)


def _along_members(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.ndim - 1))
