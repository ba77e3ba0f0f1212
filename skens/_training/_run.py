"""One training of one skorch net: the place where any net is made to follow a plan."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier
from skorch.callbacks import LRScheduler, PrintLog

from skens._data._data import Data
from skens._data._hold_out import Fold
from skens._training._batches import Batch, Batches, loader_options, needs_loader
from skens._training._course import Overseer, unless_stopped
from skens._training._divergence import check_finite, warn_if_grown
from skens._training._head import Head
from skens._training._plan import Plan
from skens._training._precision import check_can_mix, mixing
from skens._training._probe import drops_a_lone_row, find_head, find_input_kinds, match_criterion
from skens._training._skorch import copy_history, fitted_copy, make_portable, move, overridden
from skens._training._split import make_batches
from skens._training._step import Step, split_output, takes_one_output
from skens._training._stopping import Stopping
from skens._utils._checks import check_device, check_positive
from skens._utils._seeds import derive, seeded
from skens._utils._tensors import Cast, float_type, map_tensors

_VALIDATION_RECORDS = ("valid_loss", "valid_acc")
_SPLIT, _DRAW, _ORDER, _NOISE = range(4)  # what the seeds derived from a member's are for


class Run:
    """A net that is ready to train on some rows, and the state of that training.

    Parameters
    ----------
    resume : whether the net is fitted, and goes on from there.
    partial : whether this is a `partial_fit`.
    restart : changes a new module's weights, under the member's seed.
    split_seed : in place of `seed`, for members that must hold out the same rows.
    fold : the rows that it holds out if it stops by itself; by default, a fold of its own seed.
    precision : None, or the type of mixed precision, as `check_precision` gives it.
    """

    def __init__(
        self,
        net: NeuralNet,
        data: Data,
        *,
        seed: int,
        name: str = "The net",
        plan: Plan | None = None,
        rows: np.ndarray | None = None,
        resume: bool = False,
        partial: bool = False,
        restart: Callable[[torch.nn.Module], None] | None = None,
        split_seed: int | None = None,
        fold: Fold | None = None,
        precision: str | None = None,
    ) -> None:
        self.net, self.name, self.plan = net, name, plan or Plan()
        self.precision = precision
        self.ours = hasattr(net, "_adapt_to")  # NetClassifier or NetRegressor
        self.step = self.epoch = 0
        self._rates: list[Any] = []
        self.kept: list[NeuralNet] = []
        self._kept_this_epoch: list[NeuralNet] = []
        check_device(net.device)
        self.device = torch.device(net.device or "cpu")
        self._X = data.inputs.source
        data = net._adapt_to(data, resume=resume, partial=partial) if self.ours else data
        for training in (True, False):
            size = loader_options(net, training=training)[1].get("batch_size", 1)
            loaded = size is None and needs_loader(net, data.inputs, training=training)
            check_positive("batch_size", size, integer=True, also=[-1, *[None] * bool(loaded)])

        rows = np.arange(len(data)) if rows is None else rows
        stops = self.ours and self.plan.hold_out is not None and net._stops_by_itself()
        with seeded(derive(seed if split_seed is None else split_seed, _SPLIT)):
            fold, rng = fold or Fold(seed), draw_generator(seed)
            sides = make_batches(net, data, rows, self.plan, rng, fold, stops=stops)
            self.training, self.validation = sides
        stops &= self.validation is not None
        if self.ours:
            net._fold = tuple(fold)
            net._prepare_training(data, rows, self.validation if stops else None)
        self.epochs = getattr(net, "max_epochs_", net.max_epochs)
        check_positive("max_epochs", self.epochs, integer=True, also=[0])
        self.stopping = Stopping(self.epochs) if stops else None
        with seeded(seed, net.device):
            if not resume:
                self._initialize(data, restart)
            self._X = self._X if data.inputs.is_encoded else data.inputs.for_dataset()
            self._y = data.y
            if overridden(net, ["check_data"]):
                net.check_data(self._X, self._y)
            self._callbacks = net.callbacks_
            self.listeners = self._listeners()
            self.plan.check(net)
            check_can_mix(net, precision)
            self._check_monitors()
            self.tell("on_train_begin", X=self._X, y=self._y)
            if not hasattr(net, "head_") or not resume:
                self._probe(data)
        self.head = Head(**net.head_)
        self.noise_seed = derive(seed, _NOISE, len(net.history))
        data.inputs.check_range(float_type(net.module_))
        with seeded(seed):
            self._start_batches(np.random.default_rng(derive(seed, _ORDER, len(net.history))))
        self._start_schedule()
        self.going, self._ended = not self.finished, False

    def _initialize(self, data: Data, restart: Any) -> None:
        net = self.net
        if self.ours:
            net._size_module(data, self.training)
        net.initialize()
        make_portable(net)
        if restart is not None:
            restart(net.module_)
        if isinstance(net, NeuralNetClassifier) and not self.ours:
            net.classes_inferred_ = np.arange(data.n_outputs)

    def _check_monitors(self) -> None:
        callbacks = [callback for _, callback in self.listeners]
        if self.validation is not None or not all(
            type(callback).__module__.startswith("skorch.") for callback in callbacks
        ):
            return  # the user's own callback may record a validation loss
        absent = set(_VALIDATION_RECORDS) - {
            getattr(each, "name", None) for each in callbacks if getattr(each, "on_train", False)
        }
        for callback in callbacks:
            monitor = getattr(callback, "monitor", None)
            if isinstance(monitor, str) and monitor.removesuffix("_best") in absent:
                raise ValueError(
                    f"{type(callback).__name__} has monitor={monitor!r}, but the net holds no rows "
                    "out. Set train_split=skorch.dataset.ValidSplit(5), or monitor the train_loss."
                )

    def _probe(self, data: Data) -> None:
        net = self.net
        kinds, output = find_input_kinds(net, self.training.sample())
        head = find_head(output, data)
        head = head._replace(squeezes=drops_a_lone_row(net, self.training.sample(1), head))
        if self.ours:
            net._choose_criterion(head)
        net.input_kinds_, net.head_ = kinds, match_criterion(net, head, output)._asdict()

    def _start_batches(self, rng: np.random.Generator) -> None:
        net = self.net
        self.cast = Cast(net.input_kinds_, float_type(net.module_), net.device or "cpu")
        # NetRegressor scales its targets itself, before any digit is lost.
        wide = self.ours and self.head.task == "regression" and str(net.device) != "mps"
        y_type = torch.float64 if wide else self.cast.float_type
        self.training.start(self.head, self.cast, y_type, rng)
        if self.validation is not None:
            self.validation.start(self.head, self.cast, y_type, rng)
        for batches in (self.training, self.validation):
            if batches is not None and not len(batches):
                raise ValueError(
                    f"{self.name} has a set of {len(batches.rows)} rows, and drop_last=True drops "
                    "them all. Lower batch_size, or set drop_last=False."
                )
        self.plan.observe(self.training.all_inputs)

    def _start_schedule(self) -> None:
        net, batches = self.net, len(self.training)
        self.optimizers = [p for p in vars(net).values() if isinstance(p, torch.optim.Optimizer)]
        self.read_rates()
        if not net.history or not hasattr(net, "initial_rates_"):
            net.initial_rates_ = [
                group.get("initial_lr", group.get("lr")) for group in self._groups
            ]
        self.schedule = self.plan.schedule(batches, self.epochs, net.optimizer_.defaults.get("lr"))
        self._factors = None
        if self.schedule is not None:
            self._factors, self._rates = self.schedule.factors, net.initial_rates_
            self.apply_rates(1.0)
        elif self.ours and net._anneals():
            self._factors = net._annealing(batches * self.epochs)
        self.n_steps = batches * self.epochs if self._factors is None else len(self._factors)

    def _listeners(self) -> list[tuple[str, Any]]:
        """The callbacks that have something to do."""
        net = self.net
        multilabel = self.training.data.task == "multilabel" and not self.ours
        # skorch's default score is made for one label, and can take longer than a small epoch.
        unscored = multilabel or (self.stopping and not net.train_split and not net.callbacks)
        return [
            (name, callback)
            for name, callback in self._callbacks
            if not isinstance(callback, self.plan.paused_callbacks)
            and not (type(callback) is PrintLog and callback.sink is print and not net.verbose)
            and not (unscored and name == "valid_acc")
        ]

    def _with_listeners(self, action: Callable[[], Any]) -> Any:
        state = vars(self.net)
        before, state["callbacks_"] = state["callbacks_"], self.listeners
        try:
            return action()
        finally:
            state["callbacks_"] = before

    def tell(self, event: str, **details: Any) -> None:
        """Tell the net and its callbacks of an event."""
        self._with_listeners(lambda: self.net.notify(event, **details))

    @property
    def finished(self) -> bool:
        """Whether all epochs, or all steps of the strategy's schedule, have been run."""
        return self.epoch >= self.epochs if self.schedule is None else not self.steps_left

    @property
    def share(self) -> float:
        """How much of the training is done, from 0 to 1."""
        return min(1.0, self.step / self.n_steps) if self.going else 1.0

    @property
    def steps_left(self) -> int | None:
        """The steps left in the strategy's schedule, which may end inside an epoch."""
        return None if self.schedule is None else len(self.schedule.factors) - self.step

    def factor(self) -> float | None:
        """What the next step multiplies `rates` by, or None if the rates are left to the net."""
        if self._factors is None:
            return None
        return float(self._factors[min(self.step, len(self._factors) - 1)])

    def _rate(self) -> float:
        """The first parameter group's learning rate in the next step."""
        factor = self.factor()
        rate = self._groups[0].get("lr", math.nan) if factor is None else self._rates[0] * factor
        return math.nan if rate is None else float(rate)

    def read_rates(self) -> None:
        """Between epochs: take the optimizer's rates, which callbacks may set, as the base."""
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._rates = [group.get("lr") for group in self._groups]

    def apply_rates(self, factor: float | None) -> None:
        """Set the learning rates of the net's own optimizer."""
        if factor is not None:
            for group, rate in zip(self._groups, self._rates, strict=True):
                group["lr"] = rate * factor

    def count_step(self) -> bool:
        """Note that a step was taken, and say whether the net is now to be kept as a member."""
        self.step += 1
        self._step_rates.append(self._rate())
        return self.schedule is not None and self.step in self.schedule.keep

    def keep(self) -> None:
        """Keep a copy of the net as it is, on the CPU."""
        self.net.optimizer_.zero_grad()
        self.apply_rates(1.0)
        listeners, vars(self.net)["callbacks_"] = self.net.callbacks_, self._callbacks
        self._kept_this_epoch.append(fitted_copy(self.net))
        vars(self.net)["callbacks_"] = listeners
        move(self._kept_this_epoch[-1], "cpu")
        self._kept_this_epoch[-1].module_.eval()

    def _datasets(self) -> dict[str, Any]:
        valid = None if self.validation is None else self.validation.dataset
        return {"dataset_train": self.training.dataset, "dataset_valid": valid}

    def begin_epoch(self) -> None:
        """Start an epoch."""
        self.epoch += 1
        self.tell("on_epoch_begin", **self._datasets())
        self.read_rates()
        self._step_rates = [self._rate()]

    def begin_validation(self) -> None:
        """Give the module the weights that are to be validated."""
        if self.stopping is not None:
            self.stopping.begin_validation(self.net.module_)

    def end_epoch(self) -> bool:
        """End an epoch, and say whether training goes on."""
        unchecked = self.training.data.inputs.is_dataset
        check_finite(self.name, self.net.history, self.epoch, self._rates[-1], unchecked=unchecked)
        self.apply_rates(None if self._factors is None else 1.0)  # a Checkpoint saves them
        going = unless_stopped(lambda: self.tell("on_epoch_end", **self._datasets()))
        if self.stopping is not None:
            going &= self.stopping.end_validation(self.net.module_, self.net.history)
        self.read_rates()
        # Only now, or PrintLog would make a column of them.
        self.net.history.record("step_rates", self._step_rates[:-1])
        for net in self._kept_this_epoch:
            net.history = copy_history(self.net.history)
        self.kept += self._kept_this_epoch
        self._kept_this_epoch = []
        return going and not self.finished

    def end(self) -> None:
        """End the training, and leave the net's own learning rates in its optimizer."""
        self.apply_rates(None if self._factors is None else 1.0)
        if self.stopping is not None:
            self.stopping.restore_best(self.net.module_)
            self.net.best_epoch_ = self.stopping.best_epoch
        self.tell("on_train_end", X=self._X, y=self._y)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.net.module_.eval()
        self._ended = True
        if self.epoch and self.net.history and not self.going:
            warn_if_grown(self.name, self.net.history, self._rates[-1], self._usual_loss)

    def _usual_loss(self) -> float:
        """About an untrained net's loss, which sorted rows may hide from the first batch."""
        if self.head.task != "regression":
            return 1.0
        y = self.training.data.y - getattr(self.net, "target_mean_", 0)
        return float(np.mean((y / getattr(self.net, "target_scale_", 1)) ** 2))

    def abandon(self) -> None:
        """End a training that Ctrl-C has cut short. Its history keeps the whole epochs."""
        if self._ended or not self.epoch:
            return
        self.kept += self._kept_this_epoch
        self.end()
        for net in (self.net, *self._kept_this_epoch):
            if net.history and "step_rates" not in net.history[-1]:
                net.history.pop()

    def prepared(self, batch: Batch, *, training: bool) -> tuple[Batch, Any]:
        """The batch, with gradients for its input if the plan's loss needs them, and that input.

        The module then gets a copy, which it may change in place.
        """
        if not (training and self.plan.input_gradients):
            return batch, batch.X
        X = map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), batch.X)
        return batch._replace(X=X), map_tensors(torch.clone, X)

    def train(self, overseer: Overseer | None = None) -> None:
        """Train through skorch: its epochs, its steps, and every callback."""
        overseer = overseer or Overseer()

        def passes() -> None:
            self.begin_epoch()
            self._pass(self.training, self.net.train_step, overseer, training=True)
            if self.validation is not None:
                self.begin_validation()
                self._pass(self.validation, self.net.validation_step, overseer, training=False)

        with seeded(self.noise_seed, self.net.device):
            overseer.begin()
            while self.going:
                went_on = unless_stopped(lambda: self._with_listeners(passes))
                self.going = went_on and self.end_epoch()
                overseer.epoch()
            self.end()

    def _pass(
        self, batches: Batches, step_fn: Callable[..., Any], overseer: Overseer, *, training: bool
    ) -> None:
        current: list[Any] = []  # the batch, and the input that the module gets

        def pairs() -> Iterator[tuple[Any, Any]]:
            for batch in itertools.islice(batches, self.steps_left if training else None):
                current[:] = self.prepared(batch, training=training)
                if training:
                    self.apply_rates(self.factor())
                yield current[1], current[0].y
                if training and self.count_step():
                    self.keep()
                overseer.step()

        def step(pair: tuple[Any, Any], **fit_params: Any) -> dict[str, Any]:
            plain = type(self.plan).loss is Plan.loss and current[0].weights is None
            with mixing(self.net, self.precision):
                if plain and not (self.head.several and takes_one_output(self.net)):
                    return step_fn(pair, **fit_params)
                take_step = functools.partial(step_fn, pair, **fit_params)
                return self._planned_step(take_step, current[0], current[1], training)

        prefix = "train" if training else "valid"
        self.net.run_single_epoch(pairs(), training=training, prefix=prefix, step_fn=step)

    def _planned_step(
        self, take_step: Callable[[], Any], batch: Batch, given: Any, training: bool
    ) -> Any:
        """Take the net's own step, with the plan's loss standing in for its `get_loss`."""
        net, steps = self.net, []

        def get_loss(y_pred: Any, y_true: Any, X: Any = None, *_: Any, **__: Any) -> torch.Tensor:
            seen = batch._replace(y=y_true)
            if X is not None and X is not given:  # the net's own step has changed the input
                seen = seen._replace(X=X, rows=None)
            step = Step(
                [net],
                self.head,
                seen,
                split_output(y_pred),
                lambda X: split_output(net.infer(X)),
                training=training,
            )
            steps.append(step)
            return self.plan.loss(step)

        vars(net)["get_loss"] = get_loss
        try:
            result = take_step()
        finally:
            del vars(net)["get_loss"]
        if not steps:
            raise ValueError(
                f"The step of {type(net).__name__} does not call self.get_loss, so neither the "
                "strategy's loss nor sample_weight can reach it. Compute the loss with get_loss."
            )
        changed = steps[0].prediction is not steps[0].output
        return {**result, "y_pred": steps[0].prediction} if changed else result


def has_scheduler(net: NeuralNet) -> bool:
    """Whether one of an initialised net's callbacks sets its learning rate."""
    return any(isinstance(callback, LRScheduler) for _, callback in net.callbacks_)


def draw_generator(seed: int) -> np.random.Generator:
    """The generator from which the member with this seed draws its rows."""
    return np.random.default_rng(derive(seed, _DRAW))
