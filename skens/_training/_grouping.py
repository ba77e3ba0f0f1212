"""Decide which members train as one stack, and say why the others don't."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from skorch import NeuralNet, callbacks
from torch import nn

from skens._stack._program import NotStackableError
from skens._stack._stack import Trial, find_obstacle, try_training
from skens._stack._state import ModuleState
from skens._training import _memory
from skens._training._adapter import NetAdapter
from skens._training._engine import SkorchEngine
from skens._training._graphs import has_graphs
from skens._training._loader_engine import LoaderEngine
from skens._training._loading import IteratorBatches, LoaderBatches
from skens._training._lockstep import LockstepEngine
from skens._training._loop import MakeEngine
from skens._training._optimizer import ELEMENTWISE, optimizer_signature
from skens._training._skorch import overridden
from skens._training._step import has_stock_criterion
from skens._utils._checks import first_line
from skens._utils._seeds import seeded

Item = TypeVar("Item")

_MAX_REPLAYED_BYTES = 2**31  # a larger step gains nothing from a graph, which doubles its memory
_MIN_STEPS_ALONE = 128
_MAX_WEIGHTS_ALONE = 2**22
_STEP_METHODS = (
    *("train_step", "train_step_single", "validation_step", "run_single_epoch"),
    *("_step_optimizer", "_zero_grad_optimizer", "_set_training"),
)
_HOOKS = (
    *("infer", "get_loss", "notify", "get_all_learnable_params", "on_grad_computed"),
    *("on_epoch_begin", "on_epoch_end", "on_batch_begin", "on_batch_end"),
)
_USE_CALLBACKS = "remove that, or get its effect from the criterion, the optimizer or a callback"
_OVERRIDE_REMEDIES = {
    "get_loss": "move the change into a criterion module, which gets all of the module's outputs",
    "infer": "move the change into the module's forward",
}
_STACKED_CALLBACKS = (
    *(callbacks.EarlyStopping, callbacks.EpochScoring, callbacks.EpochTimer, callbacks.PrintLog),
    *(callbacks.GradientNormClipping, callbacks.LRScheduler, callbacks.PassthroughScoring),
)
# For each entry of `_structure`: why members that differ in it aren't stacked, and the remedy.
_DIFFERENCES = {
    "modules": "the members' modules differ in more than their parameters and buffers; give them "
    "the same layers and sizes, and keep each one's own tensors in buffers",
    "inputs": "the members take X in different types, encodings or on different devices; give "
    "them the same encode, device and float type",
    "outputs": "the members' modules end in different activations or shapes; make all return "
    "logits of one shape",
    "losses": "only some members have row weights or a get_loss of their own; use one class of "
    "net, and set class_weight on the ensemble",
    "optimizers": "the members differ in their optimizers; give them the same class of optimizer "
    "and the same parameter groups",
    "batch sizes": "the members differ in their batch sizes, or only some have validation rows; "
    "give them the same batch_size and train_split",
    "loaders": "the members' data loaders differ; give them the same dataset, iterator_train and "
    "iterator_valid settings",
    "early stopping": "only some members use built-in early stopping; set max_epochs on all of "
    "them, or on none",
    "steps so far": "the members have been trained for different numbers of steps; fit them anew",
}


class Group(NamedTuple):
    """Members that go through the epoch loop together."""

    members: Sequence[NetAdapter]
    make_engine: MakeEngine


def group_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items with equal keys, in the order of their first appearance."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def make_groups(members: Sequence[NetAdapter], vectorize: bool | str) -> list[Group]:
    """Split the members into groups, and set their `stacked` and `fallback_reason`.

    A member that has a `fallback_reason` already is stacked with no other.
    """
    together = members[0].plan.together
    for member in members:
        member.fallback_reason = member.fallback_reason or _obstacle(member)
    weighted = any(member.training.weights is not None for member in members)
    structures = {m: _structure(m, weighted) for m in members if m.fallback_reason is None}
    groups: list[Group] = []
    for alike in group_by(structures, lambda member: tuple(structures[member].values())):
        # A member that is the only one of its kind here has others like it in other workers.
        peers = [m for m in members if together or m.job.kind == alike[0].job.kind]
        if len(alike) < len(peers) and (together or len(alike) == 1):
            unlike = next(member for member in peers if member not in alike)
            for member in alike:
                member.fallback_reason = _difference(structures[member], structures.get(unlike))
        else:
            groups += _stacks(alike, must_stack=vectorize is True)
    if together and not groups:
        _check_can_share_steps(members[0].net)
        return [Group(members, LockstepEngine)]
    for member in members:
        if not member.stacked:
            alone = _stack_of_one(member) if vectorize == "auto" and len(members) == 1 else []
            fuse = vectorize == "auto" and not alone and _obstacle(member) is None
            groups += alone or [Group([member], functools.partial(SkorchEngine, fuse=fuse))]
    groups.sort(key=lambda group: members.index(group.members[0]))
    return groups if together else _with_loaders(groups, must_stack=vectorize is True)


def _with_loaders(groups: list[Group], *, must_stack: bool) -> list[Group]:
    """Give a loader to each stack that needs one. Groups that share their batches are joined."""
    joined = []
    for some in group_by(groups, lambda group: _shared_batches(group.members[0]) or id(group)):
        members = [member for group in some for member in group.members]
        if len(members) > 1 and _uses_loader(members[0]):
            parts = some if len(some) == 1 else list(map(_without_graphs, some))
            engine = functools.partial(LoaderEngine, groups=parts, must_stack=must_stack)
            some = [Group(members, engine)]
        joined += some
    return joined


def _without_graphs(group: Group) -> Group:
    """For stacks that run in turn: freeing one's CUDA graphs would free the others' workspace."""
    if not group.members[0].stacked:
        return group
    return Group(group.members, functools.partial(group.make_engine, max_replayed=0))  # type: ignore[call-arg]


def _uses_loader(member: NetAdapter) -> bool:
    return any(isinstance(batches, LoaderBatches) for batches in member.sides)


def _shared_batches(member: NetAdapter) -> Hashable:
    """What is equal for members whose batches can be loaded once; None if they are its own."""
    if not (member.training.shared and _uses_loader(member)):
        return None
    if overridden(member.net, ["run_single_epoch"]):  # which must be called once for an epoch
        return None
    return tuple(batches and (batches.key,) for batches in member.sides)


def _structure(member: NetAdapter, any_weighted: bool) -> dict[str, Hashable]:
    """All that members must share to be stacked. Their other settings are values per member."""
    net, data, weights = member.net, member.training.data, member.training.weights
    # A member without row weights gets ones in a stack, which only torch's criteria surely take.
    refuses_weights = any_weighted and weights is None and not has_stock_criterion(net)
    return {
        "modules": member.recorder.state.signature,
        "inputs": (id(data.inputs), member.cast),
        "outputs": member.head,
        "losses": (type(net).get_loss, refuses_weights),
        "optimizers": optimizer_signature(member),
        "batch sizes": tuple(repr(b and b.options.get("batch_size")) for b in member.sides),
        "loaders": _uses_loader(member) and (member.job.loader, *map(type, member.sides)),
        "early stopping": member.stopping is None,
        "steps so far": member.plan.together and _progress(member),  # others get their own stacks
    }


def _difference(structure: dict[str, Hashable], other: dict[str, Hashable] | None) -> str:
    if other is None:
        return "no other member can be stacked with it; remove what keeps those from a stack"
    return next(_DIFFERENCES[name] for name in structure if structure[name] != other[name])


def _stacks(members: Sequence[NetAdapter], *, must_stack: bool) -> list[Group]:
    """The stacks that members of one structure make; none if they must run one by one."""
    trial = _try(members)
    if isinstance(trial, Trial):
        return _split(members, trial, must_stack=must_stack)
    for member in members:
        member.fallback_reason = trial
    return []


def _try(members: Sequence[NetAdapter]) -> Trial | str:
    """The result of a trial step, or the reason why it failed."""
    lead = members[0]
    try:
        with seeded(0, lead.device):
            X = lead.cast(lead.training.sample())
            return try_training([member.recorder for member in members], X)
    except NotStackableError as error:
        return str(error)
    except Exception as error:  # skorch may still be able to run the module
        return (
            f"the module fails in a stack ({first_line(error)}); write the line that raises this "
            "with torch's functions on tensors"
        )


def _stack_of_one(member: NetAdapter) -> list[Group]:
    """A lone net as a stack, if it has enough steps, and small enough ones, to gain from that."""
    n_weights = sum(weights.numel() for weights in member.net.module_.parameters())
    too_little = member.n_steps < _MIN_STEPS_ALONE or n_weights > _MAX_WEIGHTS_ALONE
    if too_little or _uses_loader(member) or _obstacle(member):
        return []
    trial = _try([member])
    gains = isinstance(trial, Trial) and trial.has_rules_only
    return _split([member], trial, must_stack=False) if gains else []  # type: ignore[arg-type]


def _split(members: Sequence[NetAdapter], trial: Trial, *, must_stack: bool) -> list[Group]:
    """Groups with batches of the same sizes and the same schedule, which each fit in memory."""
    lead, stacks = members[0], [members]
    if not lead.plan.together:
        max_size = _memory.max_stack_size(lead, trial.bytes_per_row)
        stacks = [part for each in group_by(members, _steps) for part in _cut(each, max_size)]
    _memory.check_stack_fits(members, max(map(len, stacks)), trial.bytes_per_row)
    replayable, max_replayed = has_graphs(lead.device) and lead.plan._replayable, 0
    # A criterion of the user's may count its calls, or draw on the host.
    if replayable and all(has_stock_criterion(member.net) for member in members):
        max_replayed = _MAX_REPLAYED_BYTES // _memory.member_bytes(lead, trial.bytes_per_row)
    for member in members:
        member.stacked = True
    engine = functools.partial(LockstepEngine, must_stack=must_stack, max_replayed=max_replayed)
    return [Group(stack, engine) for stack in stacks]


def _steps(member: NetAdapter) -> Hashable:
    """What members of one structure must also share to take their steps together."""
    sides = [b and (id(b.data.inputs), b.sizes) for b in member.sides]
    return *sides, _shared_batches(member), _progress(member)


def _progress(member: NetAdapter) -> Hashable:
    """A member's steps so far, the factor on its rate in each next one, and its targets' scale."""
    net, factors = member.net, member.rate_factors
    states = map(net.optimizer_.state.get, member.recorder.state.tensors)
    steps = tuple(float(state.get("step", 0)) if state else None for state in states)
    arrays = factors, getattr(net, "target_mean_", None), getattr(net, "target_scale_", None)
    return steps, id(member.plan), *(each is not None and each.tobytes() for each in arrays)


def _cut(members: list[NetAdapter], max_size: int) -> Iterator[list[NetAdapter]]:
    ends = np.linspace(0, len(members), -(-len(members) // max_size) + 1).astype(int)
    return (members[start:end] for start, end in itertools.pairwise(ends))


def _check_can_share_steps(net: NeuralNet) -> None:
    if method := overridden(net, _STEP_METHODS):
        raise ValueError(
            f"{type(net).__name__} overrides {method}, but in this ensemble one step trains all "
            "members at once. Move the change into get_loss or a callback, or use an ensemble "
            "whose members train alone, such as voting."
        )


def _obstacle(member: NetAdapter) -> str | None:
    """What the net or its module asks for that no stack can do."""
    net = member.net
    if method := overridden(net, (*_STEP_METHODS, *_HOOKS)):
        return f"the net overrides {method}; {_OVERRIDE_REMEDIES.get(method, _USE_CALLBACKS)}"
    if net.compile:
        return "the net sets compile=True; leave that out"
    for name, part in vars(net).items():
        extra = name.endswith("_") and name not in ("module_", "criterion_", "optimizer_")
        if extra and isinstance(part, nn.Module | torch.optim.Optimizer):
            return f"the net has a further module or optimizer, {name}; make it part of the first"
    return (
        find_obstacle(member.recorder)
        or _criterion_obstacle(member)
        or _optimizer_obstacle(net)
        or _callback_obstacle(member)
        or (None if member.plan.together else _loader_obstacle(member))  # which they would share
    )


def _criterion_obstacle(member: NetAdapter) -> str | None:
    criterion = member.net.criterion_
    if not isinstance(criterion, nn.Module) or list(criterion.parameters()):
        return (
            "the criterion is no torch module, or has weights of its own; make it an nn.Module, "
            "and move its weights into the net's module"
        )
    state, tensors = ModuleState(criterion), set(map(id, member.recorder.state.tensors))
    if any(id(tensor) in tensors for tensor in (*state.tensors, *state.constants)):
        return (
            "the criterion reads the module's weights; use optimizer__weight_decay, or return the "
            "penalty from forward as a further output"
        )
    return None


def _optimizer_obstacle(net: NeuralNet) -> str | None:
    optimizer = net.optimizer_
    if type(optimizer) not in ELEMENTWISE:
        return (
            f"the optimizer {type(optimizer).__name__} can't update several members at once; use "
            f"one of torch's {', '.join(kind.__name__ for kind in ELEMENTWISE)}"
        )
    if optimizer.defaults.get("differentiable"):
        return "the optimizer has differentiable=True; leave that out"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has hooks; remove them"
    trained = {weights for group in optimizer.param_groups for weights in group["params"]}
    if not trained <= set(net.module_.parameters()):
        return "the optimizer holds weights that are not the module's; make them its parameters"
    return None


def _callback_obstacle(member: NetAdapter) -> str | None:
    for _, callback in member.callbacks:
        if type(callback) not in _STACKED_CALLBACKS:
            return (
                f"the callback {type(callback).__name__} may act on a member between its steps; "
                "remove it, or use only skorch's EarlyStopping, EpochScoring, LRScheduler and "
                "GradientNormClipping"
            )
        if getattr(callback, "step_every", None) == "batch" and callable(callback.monitor):
            return (
                "the LRScheduler's monitor is a function, which may read the net after each batch; "
                "give it a name in the history, such as 'train_loss'"
            )
    return None


def _loader_obstacle(member: NetAdapter) -> str | None:
    for batches in filter(None, member.sides):
        if type(batches) is IteratorBatches and not member.training.shared:
            name = "iterator_train" if batches.training else "iterator_valid"
            return (
                f"the net makes its batches with an {name} or get_iterator of its own; set "
                f"share_batches=True, or use torch's DataLoader with {name}__* options"
            )
    if not member.training.is_fit_data:
        return (
            "the net's train_split makes a training set of its own; make it return a Subset of the "
            "dataset that it is given, and use a TrainValidDataset for two transforms"
        )
    return None
