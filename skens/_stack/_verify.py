"""Try a module in a stack beside a plain loop, to find the fastest form that is right for it."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from skens._stack._layers import CONVOLUTIONS
from skens._stack._stack import FoldedStack, MappedStack, Stack, named_tensors
from skens._utils._checks import first_line
from skens._utils._seeds import seeded
from skens._utils._tensors import call, map_tensors, tensors_in

_TOLERANCE = 1e-3  # of the largest value; a wrong form is off by about the values themselves
_UNSTACKABLE = (nn.RNNBase, nn.EmbeddingBag)
_MOST_WIDENED_WEIGHTS = 2**24
MODULE_STATE = frozenset(vars(nn.Module()))  # the attributes that every module has


class Verdict(NamedTuple):
    """How a module can be stacked, and what one member needs in a step; or why it can't be."""

    kind: type[Stack] | None = None
    reason: str | None = None
    bytes_per_row: int = 0


def verify(modules: Sequence[nn.Module], X: Any) -> Verdict:
    """The verdict on the members' modules, from a few rows `X`. The modules stay as they are."""
    if reason := _known_obstacle(modules):
        return Verdict(reason=reason)
    with seeded(0, next(modules[0].parameters()).device), warnings.catch_warnings():
        # vmap warns where it has no rule for an operation, and loops over the members.
        warnings.filterwarnings("error", message=".*performance drop")
        try:
            return _try_forms(modules, X)
        except Exception as error:  # whatever the module does under vmap, skorch can still run it
            missing = re.search(r"batching rule for (\S+?)\.?\s", f"{error} ", re.IGNORECASE)
            cause = f"it has no rule for {missing[1]}" if missing else first_line(error)
            return Verdict(reason=f"torch.func can't stack the module ({cause})")


def convolves(module: nn.Module) -> bool:
    """Whether the module has a convolution layer."""
    return any(isinstance(layer, CONVOLUTIONS) for layer in module.modules())


def _known_obstacle(modules: Sequence[nn.Module]) -> str | None:
    if not any(weights.requires_grad for weights in modules[0].parameters()):
        return "the module has no weights to train"
    for layer in modules[0].modules():
        name = type(layer).__name__
        if isinstance(layer, _UNSTACKABLE):
            return f"the module has an {name} layer, which torch.func can't stack"
        if isinstance(layer, nn.Embedding) and (
            layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq
        ):
            return "the module has an Embedding with max_norm, sparse or scale_grad_by_freq"
        if has_hooks(layer):
            return f"the module has hooks on its {name}"
        if getattr(layer, "track_running_stats", False) and layer.momentum is None:
            return f"the module has a {name} with momentum=None"
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks")
    if any(getattr(weights, name, None) for weights in modules[0].parameters() for name in hooks):
        return "the module has hooks on its weights"
    layers = modules[0].named_modules(remove_duplicate=False)
    owners = [layer for _, layer in layers if list(layer.parameters(recurse=False))]
    if len(set(owners)) < len(owners):
        return "the module holds one layer under two names"
    first = design(modules[0])
    if any(design(module) != first for module in modules[1:]):
        return "the members' modules differ in more than their parameters and buffers"
    return None


def has_hooks(layer: nn.Module) -> bool:
    """Whether the layer has hooks on its forward or backward pass."""
    return any(
        hooks
        for key, hooks in vars(layer).items()
        if key.startswith(("_forward", "_backward")) and key.endswith("_hooks")
    )


def design(module: nn.Module) -> list[Any]:
    """Everything about a module but the values of its parameters and buffers."""
    shapes = [
        (name, t.shape, t.dtype, t.requires_grad) for name, t in named_tensors(module).items()
    ]
    settings = [
        (type(layer), key, _summary(value))
        for layer in module.modules()
        for key, value in vars(layer).items()
        if key not in MODULE_STATE
    ]
    return [*shapes, *settings]


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    if isinstance(value, dict):
        return {key: _summary(item) for key, item in value.items()}
    return repr(value) if isinstance(value, bool | int | float | str | None) else type(value)


def _try_forms(modules: Sequence[nn.Module], X: Any) -> Verdict:
    # Noise shows mistakes that equal weights, or a layer of zeros, would hide.
    pair = [copy.deepcopy(modules[0]), copy.deepcopy(modules[-1])]
    with torch.no_grad():
        for weights in (w for module in pair for w in module.parameters() if w.is_floating_point()):
            weights.add_(torch.randn_like(weights) * (0.1 * weights.square().mean().sqrt() + 1e-2))
    # The second member gets other rows, so that anything computed across a batch differs.
    rows = len(tensors_in(X)[0])
    X = map_tensors(lambda x: torch.stack([x, x[torch.arange(rows).flip(0) // 2]]), X)

    mapped = MappedStack(pair)
    before = design(mapped.template)
    mapped.train(True)
    if not isinstance(output := mapped(X), torch.Tensor):
        return Verdict(reason="the module returns several outputs")
    if output.requires_grad:
        output.sum().backward()
    try:
        changed = design(mapped.template) != before
    except RuntimeError:  # an attribute holds a tensor that lived only inside vmap
        changed = True
    if changed:
        return Verdict(reason="the module's forward changes attributes that are not buffers")

    size = _saved_bytes(pair[0], _member(X, 0)) // rows
    pair, X = _widened(pair, X)
    expected = {training: _looped(pair, X, training) for training in (True, False)}
    random = not _close(expected[True], _looped(pair, X, training=True))
    if random:
        del expected[True]
    # vmap makes one grouped convolution of the members', which only a GPU runs faster.
    if output.is_cuda and convolves(pair[0]) and _agrees(MappedStack, pair, X, expected):
        return Verdict(MappedStack, bytes_per_row=size)
    if FoldedStack.can_hold(modules):
        try:
            if _agrees(FoldedStack, pair, X, expected) and (not random or _keeps_apart(pair, X)):
                return Verdict(FoldedStack, bytes_per_row=size)
        except (RuntimeError, AttributeError, ValueError, IndexError, TypeError, AssertionError):
            pass  # forward reads a layer's weights, or counts on the number of rows
    if _agrees(MappedStack, pair, X, expected):
        return Verdict(MappedStack, bytes_per_row=size)
    return Verdict(reason="the module gives other results in a stack than alone")


def _saved_bytes(module: nn.Module, X: Any) -> int:
    """What a forward pass keeps for the backward pass, besides the weights."""
    module, saved = copy.deepcopy(module).train(), {}
    weights = {each.untyped_storage().data_ptr() for each in module.parameters()}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        call(module, map_tensors(torch.clone, X))
    return sum(saved.values())


def _widened(modules: list[nn.Module], X: Any) -> tuple[list[nn.Module], Any]:
    """The modules and their input in float64, if they can run in it.

    In less, rounding may turn a ReLU or a pooling the other way, which looks like a wrong gradient.
    """
    if sum(weights.numel() for weights in modules[0].parameters()) > _MOST_WIDENED_WEIGHTS:
        return modules, X
    try:
        wide = [copy.deepcopy(module).double() for module in modules]
        wide_X = map_tensors(lambda x: x.double() if x.is_floating_point() else x, X)
        call(wide[0].train(), map_tensors(torch.clone, _member(wide_X, 0)))
    except (RuntimeError, TypeError):  # the module insists on its type, or the device lacks this
        return modules, X
    return wide, wide_X


class _Results(NamedTuple):
    output: torch.Tensor
    gradients: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


def _set_mode(module: nn.Module, training: bool) -> None:
    """Switch mode, with dropout layers off so that results can be compared."""
    module.train(training)
    for layer in module.modules():
        if "Dropout" in type(layer).__name__:
            layer.eval()


def _backward(output: torch.Tensor) -> None:
    mixture = torch.arange(output.numel(), device=output.device).reshape(output.shape).cos()
    (output * mixture).sum().backward()


def _looped(modules: Sequence[nn.Module], X: Any, training: bool) -> _Results:
    copies, outputs = copy.deepcopy(list(modules)), []
    for index, module in enumerate(copies):
        _set_mode(module, training)
        outputs.append(call(module, map_tensors(torch.clone, _member(X, index))))
    _backward(output := torch.stack(outputs))
    own = [named_tensors(module) for module in copies]
    gradients = {
        name: torch.stack([tensors[name].grad for tensors in own])  # type: ignore[misc]
        for name, weights in copies[0].named_parameters()
        if weights.grad is not None
    }
    buffers = {name: torch.stack([t[name] for t in own]) for name, _ in copies[0].named_buffers()}
    return _Results(output, gradients, buffers)


def _member(X: Any, index: int) -> Any:
    return map_tensors(lambda x: x[index], X)


def _agrees(
    kind: type[Stack], modules: Sequence[nn.Module], X: Any, expected: dict[bool, _Results]
) -> bool:
    for training, looped in expected.items():
        stack = kind(modules)
        _set_mode(stack.template, training)
        _backward(output := stack(map_tensors(torch.clone, X)))
        gradients = {
            name: slot.by_member(slot.tensor.grad)
            for name, slot in stack.slots.items()
            if slot.tensor.grad is not None
        }
        buffers = {name: stack.slots[name].tensor for name in looped.buffers}
        if not _close(looped, _Results(output, gradients, buffers)):
            return False
    return True


def _close(expected: _Results, found: _Results) -> bool:
    if expected.gradients.keys() != found.gradients.keys():
        return False
    # Gradients are judged together: that of a bias before a batch norm is rounding error alone.
    gradients = [
        torch.cat([results.gradients[name].flatten() for name in expected.gradients])
        for results in (expected, found)
    ]
    buffers = [(values, found.buffers[name]) for name, values in expected.buffers.items()]
    return all(
        one.shape == other.shape and _is_near(one.detach().double(), other.detach().double())
        for one, other in [(expected.output, found.output), gradients, *buffers]
    )


def _is_near(one: torch.Tensor, other: torch.Tensor) -> bool:
    largest = float(one.nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0.0
    return torch.allclose(one, other, rtol=0, atol=_TOLERANCE * largest)


def _keeps_apart(modules: Sequence[nn.Module], X: Any) -> bool:
    """For a module that draws random numbers: whether one member's NaN stays with that member."""
    stack, X = FoldedStack(modules), map_tensors(torch.clone, X)
    with torch.no_grad():
        for tensor in [*tensors_in(X), *(slot.tensor for slot in stack.slots.values())]:
            if tensor.is_floating_point():
                tensor[0] = torch.nan
        stack.train(True)
        return bool(stack(X)[1].isfinite().all())
