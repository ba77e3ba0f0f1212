"""The members' optimizers as one, over stacked weights.

Members may differ in the settings in `PER_MEMBER`, and in gradient clipping. To add another
setting, list it there, and apply it in `_Group`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from skorch.callbacks import GradientNormClipping
from torch import Tensor, optim

from skens._stack._program import NotStackableError
from skens._training._adapter import NetAdapter
from skens._utils._tensors import send

# Each of these treats every weight by itself, and moves it in proportion to the learning rate.
# Except for weight decay, the size of its step does not depend on the weight.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta),
)
PER_MEMBER = ("lr", "weight_decay")
_NOT_SHARED = {*PER_MEMBER, "params", "param_names", "initial_lr", "max_lr", "min_lr"}
_FUSABLE = (optim.Adam, optim.AdamW)
_MOMENTA = ("exp_avg", "momentum_buffer")
_STEPS_BETWEEN_FLUSHES = 256
_COUNTERS = ("step", "mu_product")  # state that is one number for a tensor, and for all members


def optimizer_signature(member: NetAdapter) -> Hashable:
    """What members must have in common to share an optimizer."""
    optimizer = member.net.optimizer_
    groups = [_shared_settings(group) for group in optimizer.param_groups]
    return repr((type(optimizer), groups, _positions(member)))


def _shared_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_SHARED}


def _positions(member: NetAdapter) -> list[list[int]]:
    """For each parameter group, where its weights stand among the module's tensors."""
    positions = {tensor: index for index, tensor in enumerate(member.recorder.state.tensors)}
    return [[positions[w] for w in group["params"]] for group in member.net.optimizer_.param_groups]


class _Group:
    """One parameter group of all members.

    While they agree in `PER_MEMBER`, torch's optimizer steps the weights themselves. Otherwise it
    steps tensors of zeros at a rate of 1, which are then scaled and added to the weights.
    """

    def __init__(self, weights: list[Tensor], decoupled: bool) -> None:
        self.weights, self._decoupled = weights, decoupled
        self.targets = [tensor.detach() for tensor in weights]  # what torch's optimizer steps
        self.settings: dict[str, Any] = {"params": self.targets}  # its parameter group
        self._values: dict[str, list[float]] = {}  # each member's, by setting
        self._vectors: dict[str, list[Tensor]] = {}  # the same for each weight, where they differ

    def read(self, groups: list[dict[str, Any]]) -> None:
        """Take over the members' settings."""
        shared = _shared_settings(groups[0])
        if any(_shared_settings(group) != shared for group in groups[1:]):
            raise NotStackableError("the members' schedulers set other optimizer settings")
        self.settings.update(shared)
        values = {name: [float(group[name]) for group in groups] for name in PER_MEMBER}
        if values == self._values:
            return
        differ = any(len(set(each)) > 1 for each in values.values())
        if differ != bool(self._vectors):
            for target, weights in zip(self.targets, self.weights, strict=True):
                target.data = torch.zeros_like(weights) if differ else weights.detach()
        self._values = values
        self._vectors = {name: _vectors(values[name], self.weights) for name in values if differ}

    def before_step(self, rate_factor: float) -> None:
        """Hand the gradients and settings to torch's optimizer."""
        for target, weights in zip(self.targets, self.weights, strict=True):
            target.grad = weights.grad
        rates, decays = self._values["lr"], self._values["weight_decay"]
        if not self._vectors:
            self.settings.update(lr=rates[0] * rate_factor, weight_decay=decays[0])
            return
        self.settings.update(lr=rate_factor, weight_decay=0)
        decoupled = self._decoupled or self.settings.get("decoupled_weight_decay")
        for target, weights, decay in self._with_gradients("weight_decay"):
            if decoupled and any(decays):
                torch.mul(weights, decay * -rate_factor, out=target)
                continue
            target.zero_()
            if any(decays):
                sign = -1 if self.settings["maximize"] else 1
                target.grad = weights.grad.addcmul(weights, decay, value=sign)  # type: ignore[union-attr]

    def after_step(self) -> None:
        """Apply the updates at each member's own learning rate."""
        for target, weights, rate in self._with_gradients("lr") if self._vectors else ():
            weights.addcmul_(target, rate)

    def _with_gradients(self, setting: str) -> list[tuple[Tensor, Tensor, Tensor]]:
        rows = zip(self.targets, self.weights, self._vectors[setting], strict=True)
        return [row for row in rows if row[1].grad is not None]


def _vectors(values: list[float], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The members' values, in a shape that broadcasts against each of the stacked tensors."""
    dtype = torch.float64 if tensors[0].dtype == torch.float64 else torch.float32
    vector = send(torch.tensor(values, dtype=dtype), tensors[0].device)
    return [_along_members(vector, tensor) for tensor in tensors]


def _along_members(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


class StackedOptimizer:
    """Starts from the state of the members' optimizers, which `store` writes back."""

    def __init__(self, members: Sequence[NetAdapter], tensors: Sequence[Tensor]) -> None:
        self._optimizers = [member.net.optimizer_ for member in members]
        cls, positions = type(self._optimizers[0]), _positions(members[0])
        self._groups = [
            _Group([tensors[i] for i in each], cls is optim.AdamW) for each in positions
        ]
        self._weights = [weights for group in self._groups for weights in group.weights]
        self._targets = [target for group in self._groups for target in group.targets]
        real = all(weights.is_floating_point() for weights in self._weights)
        self._fused = cls in _FUSABLE and self._weights[0].device.type in ("cpu", "cuda") and real
        self._stacked = cls([group.settings for group in self._groups], lr=1.0)
        for group, settings in zip(self._groups, self._stacked.param_groups, strict=True):
            group.settings = settings
        self._members_weights = [
            [weights for group in optimizer.param_groups for weights in group["params"]]
            for optimizer in self._optimizers
        ]
        for target, *weights in zip(self._targets, *self._members_weights, strict=True):
            states = [o.state.get(w) for o, w in zip(self._optimizers, weights, strict=True)]
            if states[0]:
                self._stacked.state[target] = {
                    key: self._joined(key, [state[key] for state in states]) for key in states[0]
                }
        for optimizer in self._optimizers:
            # A step without gradients changes nothing, but tells a scheduler that training is on.
            optimizer.zero_grad()
            optimizer.step()
        self._n_steps = members[0].step
        self._max_norms = {
            norm_type: _vectors(values, self._weights)[0].view(-1)
            for norm_type, values in _max_norms(members).items()
        }

    def _joined(self, key: str, values: list[Any]) -> Any:
        if not isinstance(values[0], Tensor):
            return values[0]
        if key not in _COUNTERS:
            return torch.stack(values)
        return values[0].to(self._weights[0].device if self._fused else "cpu", copy=True)

    def read_settings(self) -> None:
        """Take over the members' settings, which their schedulers may have changed."""
        for index, group in enumerate(self._groups):
            group.read([optimizer.param_groups[index] for optimizer in self._optimizers])
            group.settings.update(fused=self._fused or None, foreach=not self._fused)

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for weights, target in zip(self._weights, self._targets, strict=True):
            weights.grad = target.grad = None

    def clip_gradients(self) -> None:
        """Clip each member's gradients by their own norm, as `GradientNormClipping` does."""
        for (_, norm_type), max_norms in self._max_norms.items():
            gradients = [weights.grad for weights in self._weights if weights.grad is not None]
            norms = [
                torch.linalg.vector_norm(g.reshape(len(g), -1), norm_type, 1) for g in gradients
            ]
            total = torch.linalg.vector_norm(torch.stack(norms), norm_type, dim=0)
            factors = (max_norms / (total + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                gradient *= _along_members(factors, gradient)

    @torch.no_grad()
    def step(self, rate_factor: float | None) -> None:
        """Take a step, at each member's own learning rate times `rate_factor`."""
        for group in self._groups:
            group.before_step(1.0 if rate_factor is None else rate_factor)
        self._stacked.step()
        for group in self._groups:
            group.after_step()
        self._n_steps += 1
        if not self._n_steps % _STEPS_BETWEEN_FLUSHES:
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
        for index, optimizer in enumerate(self._optimizers):
            group = optimizer.param_groups[0]
            on_device = bool(group.get("fused") or group.get("capturable"))
            for target, weights in zip(self._targets, self._members_weights[index], strict=True):
                if state := self._stacked.state.get(target):
                    optimizer.state[weights] = {
                        key: _member_state(value, index, on_device) for key, value in state.items()
                    }


def _member_state(value: Any, index: int, on_device: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    if not value.ndim:
        return value.to(value.device if on_device else "cpu", copy=True)
    return value[index].clone(memory_format=torch.contiguous_format)


def _max_norms(members: Sequence[NetAdapter]) -> dict[tuple[int, float], list[float]]:
    """Each member's limit on its gradient's norm, by the clipping's position and type of norm."""
    limits: dict[tuple[int, float], list[float]] = {}
    for index, member in enumerate(members):
        clippings = [each for _, each in member.callbacks if isinstance(each, GradientNormClipping)]
        for position, clipping in enumerate(clippings):
            if clipping.gradient_clip_value is not None:
                key = position, float(clipping.gradient_clip_norm_type)
                limits.setdefault(key, [math.inf] * len(members))[index] = float(
                    clipping.gradient_clip_value
                )
    return dict(sorted(limits.items()))
