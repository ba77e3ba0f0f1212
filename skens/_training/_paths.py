"""Choose the path for like members, and say why where it is not the stacked one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from skorch import NeuralNet, callbacks
from torch import nn

from skens._stack._chain import ChainStack, find_chain
from skens._stack._sizes import branches_on_rows
from skens._stack._stack import MappedStack, Stack
from skens._stack._steady import is_steady
from skens._stack._verify import Verdict, convolves, has_hooks, verify
from skens._training._batches import needs_loader
from skens._training._course import Overseer
from skens._training._engines import Engine, LoopedEngine, StackedEngine
from skens._training._groups import batch_rows, check_stack_fits, member_bytes, progress, stacks
from skens._training._lockstep import train_in_lockstep
from skens._training._optimizer import ELEMENTWISE
from skens._training._run import Run
from skens._training._skorch import overridden
from skens._utils._seeds import seeded

_MOST_REPLAYED_BYTES = 2**31  # a larger step gains nothing from a graph, which doubles its memory
_LEAST_STEPS_ALONE = 128
_MOST_WEIGHTS_ALONE = 2**22
_STEP_METHODS = (
    *("train_step", "train_step_single", "validation_step", "run_single_epoch"),
    *("_step_optimizer", "_zero_grad_optimizer", "_set_training"),
)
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
Task = tuple[Sequence[Run], Callable[[Overseer], None]]


def choose_path(
    runs: Sequence[Run], reason: str | None, *, insist: bool, stack_alone: bool = False
) -> tuple[list[Task], str | None]:
    """The trainings that get `runs` done, and why the members are not stacked together.

    The runs are of copies of one net. A `reason` from the caller rules stacking out, except that
    with `stack_alone` a single net makes a stack by itself where that is faster. With `insist`,
    they are stacked wherever that is right, even if it is slower.
    """
    lead = runs[0]
    if reason and not (stack_alone and len(runs) == 1 and _gains_alone(lead)):
        return _one_by_one(runs), reason
    if obstacle := _obstacle(lead) or _foreign_weights(runs):
        return _one_by_one(runs), reason or obstacle
    X = lead.cast(lead.training.sample())
    verdict = verify([run.net.module_ for run in runs], X)
    if verdict.kind is not None and lead.plan.together and len(set(map(progress, runs))) > 1:
        verdict = Verdict(reason="the members differ in their steps so far, or in their settings")
    branches = verdict.kind is not None and _branches_on_rows(lead, X, len(runs))
    if branches:
        verdict = verdict._replace(kind=MappedStack)
    if verdict.kind is MappedStack and lead.device.type == "cpu" and not insist:
        if reason:
            verdict = Verdict(reason=reason)
        elif convolves(lead.net.module_):
            verdict = Verdict(reason="the module needs vmap, whose convolutions are slow on a CPU")
    if verdict.kind is None:
        return _one_by_one(runs), reason or verdict.reason
    engine = _fastest_engine(lead, verdict.kind, verdict.bytes_per_row, X, branches)
    groups = [runs] if lead.plan.together else list(stacks(runs, verdict.bytes_per_row))
    check_stack_fits(runs, max(map(len, groups)), verdict.bytes_per_row)
    return [(own, functools.partial(train_in_lockstep, own, engine)) for own in groups], reason


def _branches_on_rows(run: Run, X: Any, n_members: int) -> bool:
    module, counts = copy.deepcopy(run.net.module_), (1, 2, n_members * batch_rows(run))
    with seeded(0, run.device):
        return any(branches_on_rows(module.train(on), X, counts) for on in (True, False))


def _gains_alone(run: Run) -> bool:
    """Whether a net has enough steps, and small enough ones, to repay the trial of its module."""
    n_steps = run.steps_left or run.epochs * len(run.training)
    n_weights = sum(weights.numel() for weights in run.net.module_.parameters())
    return n_steps >= _LEAST_STEPS_ALONE and n_weights <= _MOST_WEIGHTS_ALONE


def _fastest_engine(
    run: Run, kind: type[Stack], bytes_per_row: int, X: Any, branches: bool
) -> Callable[[Sequence[Run]], Engine]:
    """What makes the engine for copies of a run's net, whose module `kind` is known to stack."""
    module, criterion = run.net.module_, run.net.criterion_
    steady = is_steady(module, X)
    make_stack: Callable[[list[nn.Module]], Stack] = kind
    chainable = steady and not branches and run.precision is None and not run.plan.input_gradients
    if chainable and (chain := find_chain(module, X, batch_rows(run))):
        make_stack = functools.partial(ChainStack, chain=chain)
    # A criterion of the user's may count its calls, or draw on the host.
    stock = type(criterion).__module__.startswith("torch.nn.") and not has_hooks(criterion)
    replayable = steady and stock and run.device.type == "cuda"
    most = _MOST_REPLAYED_BYTES // member_bytes(run, bytes_per_row) if replayable else 0
    return lambda runs: StackedEngine(runs, make_stack, replay=len(runs) <= most)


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
    hooks = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    if any(getattr(net.optimizer_, name, None) for name in hooks):
        return "the optimizer has hooks"
    for _, callback in run.listeners:
        if type(callback) not in _STACKED_CALLBACKS:
            return f"the callback {type(callback).__name__} needs skorch's own loop"
        if getattr(callback, "step_every", None) == "batch" and callable(callback.monitor):
            return "the LRScheduler's monitor may read the net after each batch"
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


def _foreign_weights(runs: Sequence[Run]) -> str | None:
    for run in runs:
        trained = {w for group in run.net.optimizer_.param_groups for w in group["params"]}
        if not trained <= set(run.net.module_.parameters()):
            return "the optimizer holds weights that are not the module's"
    return None


def _extra_parts(net: NeuralNet) -> list[str]:
    return [
        name
        for name, part in vars(net).items()
        if isinstance(part, nn.Module | torch.optim.Optimizer)
        and name.endswith("_")
        and name not in ("module_", "criterion_", "optimizer_")
    ]
