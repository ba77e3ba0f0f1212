"""Choose the path for like members, and say why where it is not the stacked one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, callbacks
from torch import nn

from skens.nets._batches import needs_loader
from skens.nets._run import Run
from skens.nets._skorch import overridden
from skens.training._engines import LoopedEngine, StackedEngine
from skens.training._layers import CONVOLUTIONS
from skens.training._lockstep import train_in_lockstep
from skens.training._optimizer import ELEMENTWISE
from skens.training._stack import MappedStack
from skens.training._verify import Verdict, verify

_MOST_STACK_BYTES = 2**30
_MOST_CPU_STEP_BYTES = 2**26  # kept for a backward pass; a larger stack only misses the cache more
_STEP_METHODS = ("train_step", "train_step_single", "validation_step", "run_single_epoch")
_HOOKS = (
    "infer",
    "get_loss",
    "notify",
    "on_epoch_begin",
    "on_epoch_end",
    "on_batch_begin",
    "on_batch_end",
    "on_grad_computed",
    "get_all_learnable_params",
)
_STACKED_CALLBACKS = (
    callbacks.EarlyStopping,
    callbacks.EpochScoring,
    callbacks.EpochTimer,
    callbacks.GradientNormClipping,
    callbacks.LRScheduler,
    callbacks.PassthroughScoring,
    callbacks.PrintLog,
)
Task = tuple[Sequence[Run], Callable[[], None]]


def choose_path(
    runs: Sequence[Run], reason: str | None, *, insist: bool
) -> tuple[list[Task], str | None]:
    """The trainings that get `runs` done, and why they are not stacked.

    The runs are of copies of one net. A `reason` from the caller rules stacking out. With
    `insist`, they are stacked wherever that is right, even if it is slower.
    """
    lead = runs[0]
    verdict = Verdict(reason=reason or _obstacle(lead))
    if verdict.reason is None:
        X = lead.cast(lead.training.sample())
        verdict = verify([run.net.module_ for run in runs], X)
    if verdict.kind is not None and lead.plan.together and len(set(map(_progress, runs))) > 1:
        verdict = Verdict(reason="the members have been trained for different numbers of steps")
    if verdict.kind is MappedStack and not insist and _convolves_on_cpu(lead):
        verdict = Verdict(reason="the module needs vmap, whose convolutions are slow on a CPU")
    if verdict.kind is None:
        return _one_by_one(runs), verdict.reason
    engine = functools.partial(StackedEngine, kind=verdict.kind)
    stacks = [runs] if lead.plan.together else _stacks(runs, verdict.bytes_per_row)
    return [(stack, functools.partial(train_in_lockstep, stack, engine)) for stack in stacks], None


def _convolves_on_cpu(run: Run) -> bool:
    layers = run.net.module_.modules()
    return _on_cpu(run) and any(isinstance(layer, CONVOLUTIONS) for layer in layers)


def _on_cpu(run: Run) -> bool:
    return torch.device(run.cast.device).type == "cpu"


def _one_by_one(runs: Sequence[Run]) -> list[Task]:
    if not runs[0].plan.together:
        return [([run], run.train) for run in runs]
    if method := overridden(runs[0].net, _STEP_METHODS):
        raise ValueError(
            f"{type(runs[0].net).__name__} overrides {method}, but in this ensemble one step "
            "trains all members at once. Move the change into get_loss or a callback, or use an "
            "ensemble whose members train alone, such as voting."
        )
    return [(runs, functools.partial(train_in_lockstep, runs, LoopedEngine))]


def _obstacle(run: Run) -> str | None:
    """What the net asks for that the stacked trainer can't honour."""
    net = run.net
    if method := overridden(net, (*_STEP_METHODS, *_HOOKS)):
        return f"the net overrides {method}"
    if net.compile:
        return "the net sets compile=True"
    if extra := _extra_parts(net):
        return f"the net has a further part, {extra[0]}"
    if not isinstance(net.criterion_, nn.Module) or list(net.criterion_.parameters()):
        return "the criterion is no torch module, or has weights of its own"
    if type(net.optimizer_) not in ELEMENTWISE or net.optimizer_.defaults.get("differentiable"):
        return f"the optimizer {type(net.optimizer_).__name__} can't be run on stacked weights"
    for _, callback in run.listeners:
        if type(callback) not in _STACKED_CALLBACKS:
            return f"the callback {type(callback).__name__} needs skorch's own loop"
    if run.plan.together:  # they share one batch, from whatever loader
        return None
    for batches in (run.training, run.validation):
        if batches is not None and (
            reason := needs_loader(net, batches.data.inputs, training=batches.training)
        ):
            return reason
    if not run.training.is_fit_data:
        return "the net's train_split makes a training set of its own"
    return None


def _extra_parts(net: NeuralNet) -> list[str]:
    return [
        name
        for name, part in vars(net).items()
        if isinstance(part, nn.Module | torch.optim.Optimizer)
        and name.endswith("_")
        and name not in ("module_", "criterion_", "optimizer_")
    ]


def _progress(run: Run) -> Any:
    """What members must have in common to share an optimizer and a loss."""
    net = run.net
    steps = sorted({float(state.get("step", 0)) for state in net.optimizer_.state.values()})
    settings = [
        {key: value for key, value in group.items() if key not in ("params", "lr")}
        for group in net.optimizer_.param_groups
    ]
    scaling = [np.asarray(getattr(net, f"target_{k}_", 0)).tobytes() for k in ("mean", "scale")]
    return (len(net.history), tuple(steps), repr(settings), *scaling)


def _stacks(runs: Sequence[Run], bytes_per_row: int) -> Iterator[Sequence[Run]]:
    """Groups of runs with batches of the same sizes, each small enough for the memory."""
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        held_out = run.validation
        validation = None if held_out is None else (len(held_out.rows), id(held_out.data.inputs))
        groups.setdefault((len(run.training.rows), validation, _progress(run)), []).append(run)
    lead = runs[0]
    # A member's share: its weights, gradients and two moments, and what the backward pass keeps.
    weights = sum(w.numel() * w.element_size() for w in lead.net.module_.parameters())
    rows = min(lead.training.options["batch_size"], len(lead.training.rows))
    most = max(1, _MOST_STACK_BYTES // (4 * weights + 2 * bytes_per_row * rows))
    if _on_cpu(lead):
        most = max(1, min(most, _MOST_CPU_STEP_BYTES // max(1, bytes_per_row * rows)))
    for group in groups.values():
        ends = np.linspace(0, len(group), -(-len(group) // most) + 1).astype(int)
        yield from (group[start:end] for start, end in itertools.pairwise(ends))
