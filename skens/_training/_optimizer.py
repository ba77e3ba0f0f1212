"""The members' optimizers as one, over stacked weights.

Members may differ in every setting of the optimizer, with no code for it: neighbours with equal
settings share a parameter group over their slice of the weights. Each group costs a call, so the
learning rate and weight decay, which differ most often, are applied as vectors within a group.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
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
_AS_VECTORS = ("lr", "weight_decay")
_NOT_SHARED = {*_AS_VECTORS, "params", "param_names", "initial_lr", "max_lr", "min_lr"}
_FUSABLE = (optim.Adam, optim.AdamW)
_MOMENTA = ("exp_avg", "momentum_buffer")
_STEPS_BETWEEN_FLUSHES = 256
_COUNTERS = ("step", "mu_product")  # state that is one number for a tensor, and for all members


def optimizer_signature(member: NetAdapter) -> Hashable:
    """What members must have in common to share an optimizer."""
    return repr((type(member.net.optimizer_), _positions(member)))


def _shared_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_SHARED}


def _positions(member: NetAdapter) -> list[list[int]]:
    """For each parameter group, where its weights stand among the module's tensors."""
    positions = {tensor: index for index, tensor in enumerate(member.recorder.state.tensors)}
    return [[positions[w] for w in group["params"]] for group in member.net.optimizer_.param_groups]


def _runs(optimizers: Sequence[optim.Optimizer], index: int) -> Iterator[slice]:
    """The runs of members whose parameter groups at `index` have the same shared settings."""
    end = 0
    for _, run in itertools.groupby(_shared_settings(o.param_groups[index]) for o in optimizers):
        yield slice(end, end := end + len(list(run)))


class _Group:
    """The parameter group at `index`, for a slice of the members.

    While they agree in `_AS_VECTORS`, torch's optimizer steps the weights themselves. Otherwise it
    steps tensors of zeros at a rate of 1, which are then scaled and added to the weights.
    """

    def __init__(
        self, optimizers: list[optim.Optimizer], index: int, tensors: list[Tensor], members: slice
    ) -> None:
        self.optimizers, self._index = optimizers[members], index
        self._tensors, self._members = tensors, members
        self._weights = [tensor.detach()[members] for tensor in tensors]
        self.targets = [each.detach() for each in self._weights]  # what torch's optimizer steps
        self.settings: dict[str, Any] = {"params": self.targets}  # its parameter group
        self._values: dict[str, list[float]] = {}  # each member's, by setting
        self._vectors: dict[str, list[Tensor]] = {}  # the same for each weight, where they differ

    def _members_groups(self) -> list[dict[str, Any]]:
        return [optimizer.param_groups[self._index] for optimizer in self.optimizers]

    def parameters(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each target, with the members' own parameters that it stands for."""
        lists = [group["params"] for group in self._members_groups()]
        return ((target, same) for target, *same in zip(self.targets, *lists, strict=True))

    def read(self) -> None:
        """Take over the members' settings."""
        groups = self._members_groups()
        shared = _shared_settings(groups[0])
        if any(_shared_settings(group) != shared for group in groups[1:]):
            raise NotStackableError(
                "the members' schedulers change the momentum in different ways; give them the "
                "same schedule, or set cycle_momentum=False"
            )
        self.settings.update(shared)
        values = {name: [float(group[name]) for group in groups] for name in _AS_VECTORS}
        if values == self._values:
            return
        differ = any(len(set(each)) > 1 for each in values.values())
        if differ != bool(self._vectors):
            for target, weights in zip(self.targets, self._weights, strict=True):
                target.data = torch.zeros_like(weights) if differ else weights
        self._values = values
        self._vectors = {name: _vectors(values[name], self._weights) for name in values if differ}

    def before_step(self, rate_factor: float) -> None:
        """Hand the gradients and settings to torch's optimizer."""
        for target, tensor in zip(self.targets, self._tensors, strict=True):
            target.grad = None if tensor.grad is None else tensor.grad[self._members]
        rates, decays = self._values["lr"], self._values["weight_decay"]
        if not self._vectors:
            self.settings.update(lr=rates[0] * rate_factor, weight_decay=decays[0])
            return
        self.settings.update(lr=rate_factor, weight_decay=0)
        is_adamw = type(self.optimizers[0]) is optim.AdamW
        decoupled = self.settings.get("decoupled_weight_decay", is_adamw)
        for target, weights, decay in self._with_gradients("weight_decay"):
            if decoupled and any(decays):
                torch.mul(weights, decay * -rate_factor, out=target)
                continue
            target.zero_()
            if any(decays):
                sign = -1 if self.settings["maximize"] else 1
                target.grad = target.grad.addcmul(weights, decay, value=sign)  # type: ignore[union-attr]

    def after_step(self) -> None:
        """Apply the updates at each member's own learning rate."""
        for target, weights, rate in self._with_gradients("lr") if self._vectors else ():
            weights.addcmul_(target, rate)

    def _with_gradients(self, setting: str) -> list[tuple[Tensor, Tensor, Tensor]]:
        rows = zip(self.targets, self._weights, self._vectors[setting], strict=True)
        return [row for row in rows if row[0].grad is not None]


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
        optimizers = [member.net.optimizer_ for member in members]
        cls, positions = type(optimizers[0]), _positions(members[0])
        self._groups = [
            _Group(optimizers, index, [tensors[i] for i in each], run)
            for index, each in enumerate(positions)
            for run in _runs(optimizers, index)
        ]
        self._weights = [tensors[i] for each in positions for i in each]
        self._targets = [target for group in self._groups for target in group.targets]
        real = all(weights.is_floating_point() for weights in self._weights)
        self._fused = cls in _FUSABLE and self._weights[0].device.type in ("cpu", "cuda") and real
        self._stacked = cls([group.settings for group in self._groups], lr=1.0)
        for group, settings in zip(self._groups, self._stacked.param_groups, strict=True):
            group.settings = settings
            for target, same in group.parameters():
                states = [o.state.get(w, {}) for o, w in zip(group.optimizers, same, strict=True)]
                if states[0]:
                    self._stacked.state[target] = {
                        key: self._joined(key, [each[key] for each in states]) for key in states[0]
                    }
        for optimizer in optimizers:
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
        for group in self._groups:
            group.read()
            group.settings.update(fused=self._fused or None, foreach=not self._fused)

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for tensor in (*self._weights, *self._targets):
            tensor.grad = None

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
        for group in self._groups:
            for target, same in group.parameters():
                state = self._stacked.state.get(target, {})
                for index, optimizer in enumerate(group.optimizers if state else ()):
                    settings = optimizer.param_groups[0]
                    on_device = bool(settings.get("fused") or settings.get("capturable"))
                    optimizer.state[same[index]] = {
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


def fusable_groups(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    """One net's parameter groups that may take the fused step. On a GPU the default is fast."""
    return [
        group
        for group in optimizer.param_groups
        if type(optimizer) in _FUSABLE
        and group["fused"] is group["foreach"] is None
        and all(w.is_cpu and w.is_floating_point() and w.is_contiguous() for w in group["params"])
    ]


@contextmanager
def fused(groups: list[dict[str, Any]]) -> Iterator[None]:
    """Take fused steps inside the block. They make up for skorch's overhead in a small net."""
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None
