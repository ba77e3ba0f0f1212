"""`NetAdapter`: the one place where skens sets up a skorch net and speaks to its callbacks."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier
from skorch.callbacks import Callback, EarlyStopping, PrintLog

from skens._data._data import Data
from skens._data._hold_out import Fold
from skens._data._loaders import picks_rows
from skens._stack._recorder import Recorder
from skens._training._batches import Batch, Batches, loader_options, needs_loader
from skens._training._datasets import check_given_loader
from skens._training._divergence import diverged, last_loss, warn_if_grown
from skens._training._head import Head
from skens._training._jobs import Job, Status
from skens._training._plan import Schedule
from skens._training._precision import check_can_mix
from skens._training._probe import probe
from skens._training._skorch import (
    copy_history,
    fitted_copy,
    has_callback,
    input_cast,
    is_skens_net,
    make_portable,
    move,
    overridden,
    temporarily,
)
from skens._training._split import make_batches
from skens._training._stopping import Stopping
from skens._utils._checks import check_device, check_positive
from skens._utils._interrupt import stoppable_by_callbacks
from skens._utils._seeds import derive, seeded
from skens._utils._tensors import float_type, map_tensors, widest_float
from skens._utils._typing import TensorTree

_MAX_STEPS = 10**8
_VALIDATION_RECORDS = ("valid_loss", "valid_acc")
_SPLIT, _DRAW, _ORDER, _NOISE, _LOAD = range(5)  # what the seeds derived from a member's are for


class NetAdapter:
    """A net that is set up to follow its job's plan, and the state of that training.

    Members that must hold out the same rows are given one `split_seed`.
    """

    def __init__(self, job: Job, data: Data, split_seed: int | None = None) -> None:
        net, seed, resume = job.estimator, job.seed, job.resume
        self.job, self.name, self.plan, self.precision = job, job.name, job.plan, job.precision
        self.net: NeuralNet = net
        self.stacked = False
        self.fallback_reason: str | None = None
        self._is_ours = is_skens_net(net)
        self.step = self.epoch = 0
        self.status: Status | None = None
        self.time_fraction = self.seconds = 0.0  # of its time limit that is used; its time so far
        self._rates: list[Any] = []
        self.snapshots: list[NeuralNet] = []
        self._new_snapshots: list[NeuralNet] = []
        check_device(net.device)
        self.device = torch.device(net.device or "cpu")
        self._X = data.inputs.source
        check_given_loader(net, data.inputs, training=True)
        data = net._adapt_to(data, resume=resume, partial=job.partial) if self._is_ours else data
        for training in (True, False):
            size = loader_options(net, data.inputs, training=training)[1].get("batch_size", 1)
            loaded = needs_loader(net, data.inputs, training=training) and not data.inputs.is_stream
            check_positive("batch_size", size, integer=True, also=[-1, *[None] * loaded])

        rows = np.arange(len(data)) if job.rows is None else job.rows
        stops = self._is_ours and self.plan._hold_out is not None and net._can_stop_early()
        if data.inputs.is_stream or picks_rows(data.inputs.loader or {}):
            stops = stops and bool(net.train_split)
        shared = job.shared_seed is not None
        batch_seed = seed if job.shared_seed is None else job.shared_seed
        with seeded(derive(batch_seed if split_seed is None else split_seed, _SPLIT)):
            fold, rng = job.hold_out or Fold(seed), draw_generator(seed)
            self.training, self.validation = make_batches(
                net, data, rows, self.plan, rng, fold, sides=job.split, stops=stops, shared=shared
            )
        self.training.seed = derive(batch_seed, _LOAD)
        if self.validation is not None:  # members with the same validation rows load them once
            self.validation.seed, self.validation.shared = derive(fold.seed, _LOAD, 0), True
        stops &= self.validation is not None
        if self._is_ours:
            net._fold = tuple(fold)
            net._prepare_training(data, rows, self.validation if stops else None)
        self.epochs = getattr(net, "max_epochs_", net.max_epochs)
        check_positive("max_epochs", self.epochs, integer=True, also=[0])
        self.stopping = Stopping(self.epochs) if stops else None
        with seeded(seed, net.device):
            if not resume:
                self._initialize(data)
            self._X = self._X if data.inputs.is_encoded else data.inputs.for_dataset()
            self._y = data.y
            if overridden(net, ["check_data"]):
                net.check_data(self._X, self._y)
            self._all_callbacks = net.callbacks_
            self.callbacks = self._useful_callbacks()
            self.plan._check(net)
            check_can_mix(net, self.precision)
            self._check_monitors()
            self.notify("on_train_begin", X=self._X, y=self._y)
            if not hasattr(net, "head_") or not resume:
                probe(net, self.training, data)
        self.head = Head(**net.head_)
        self.noise_seed = derive(seed, _NOISE, len(net.history))
        data.inputs.check_range(float_type(net.module_))
        with seeded(seed):
            self._start_batches(np.random.default_rng(derive(seed, _ORDER, len(net.history))))
        self._start_schedule()
        self.active, self._ended = not self.finished, False

    def _initialize(self, data: Data) -> None:
        net = self.net
        if self._is_ours:
            net._size_module(data, self.training)
        net.initialize()
        make_portable(net)
        if self.job.reinitialize is not None:
            self.job.reinitialize(net.module_)
        if isinstance(net, NeuralNetClassifier) and not self._is_ours:
            net.classes_inferred_ = np.arange(data.n_outputs)

    def _check_monitors(self) -> None:
        callbacks = [callback for _, callback in self.callbacks]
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

    def _start_batches(self, rng: np.random.Generator) -> None:
        net = self.net
        self.cast = input_cast(net, net.input_kinds_)
        # NetRegressor scales its targets itself, before any digit is lost.
        wide = self._is_ours and self.head.task == "regression"
        y_type = widest_float(net.device) if wide else self.cast.float_type
        self.training.start(self.head, self.cast, y_type, rng)
        if self.validation is not None:
            self.validation.start(self.head, self.cast, y_type, rng)
        for batches in (self.training, self.validation):
            if batches is not None and not len(batches):
                raise ValueError(
                    f"{self.name} has a set of {len(batches.rows)} rows, and drop_last=True drops "
                    "them all. Lower batch_size, or set drop_last=False."
                )
        self.plan._observe(self.training.all_inputs)

    def _start_schedule(self) -> None:
        net, batches = self.net, len(self.training)
        self.optimizers = [p for p in vars(net).values() if isinstance(p, torch.optim.Optimizer)]
        self.read_rates()
        if not net.history or not hasattr(net, "initial_rates_"):
            net.initial_rates_ = [
                group.get("initial_lr", group.get("lr")) for group in self._groups
            ]
        lr = net.optimizer_.defaults.get("lr")
        if batches * self.epochs > _MAX_STEPS and not has_callback(net, EarlyStopping):
            raise ValueError(
                f"max_epochs={self.epochs:,} makes {batches * self.epochs:,} steps, but a net's "
                f"history can hold only about {_MAX_STEPS:,}. Lower it, or add skorch's "
                "EarlyStopping callback."
            )
        self.schedule = Schedule.of(self.plan.schedule(batches, self.epochs, lr))
        self.rate_factors = None
        if self.schedule is not None:
            self.rate_factors, self._rates = self.schedule.factors, net.initial_rates_
            self.set_rates(1.0)
        elif self._is_ours:
            self.rate_factors = net._rate_factors(batches * self.epochs)
        self.n_steps = (
            batches * self.epochs if self.rate_factors is None else len(self.rate_factors)
        )

    def _useful_callbacks(self) -> list[tuple[str, Callback]]:
        """The callbacks, without those that the plan pauses or that would have no effect."""
        net = self.net
        multilabel = self.training.data.task == "multilabel" and not self._is_ours
        # skorch's default score is made for one label, and can take longer than a small epoch.
        unscored = multilabel or (self.stopping and not net.train_split and not net.callbacks)
        return [
            (name, callback)
            for name, callback in self._all_callbacks
            if not isinstance(callback, self.plan._paused_callbacks)
            and not (type(callback) is PrintLog and callback.sink is print and not net.verbose)
            and not (unscored and name == "valid_acc")
        ]

    def active_callbacks(self) -> AbstractContextManager[None]:
        """A context in which the net notifies only `callbacks`."""
        return temporarily(self.net, callbacks_=self.callbacks)

    def notify(self, event: str, **details: Any) -> None:
        """Notify the net and its callbacks of an event."""
        with self.active_callbacks():
            self.net.notify(event, **details)

    @functools.cached_property
    def recorder(self) -> Recorder:
        """What records the module's operations for a stack."""
        return Recorder(self.net.module_)

    @property
    def sides(self) -> tuple[Batches, Batches | None]:
        """The training and the validation batches."""
        return self.training, self.validation

    def batches(self, *, training: bool) -> Batches:
        """The training batches, or the validation batches of a net that has some."""
        batches = self.training if training else self.validation
        assert batches is not None
        return batches

    @property
    def finished(self) -> bool:
        """Whether all epochs, or all steps of the strategy's schedule, have been run."""
        return self.epoch >= self.epochs if self.schedule is None else not self.steps_left

    @property
    def fraction_done(self) -> float:
        """The fraction of the training that is done."""
        return min(1.0, self.step / self.n_steps) if self.active else 1.0

    @property
    def steps_left(self) -> int | None:
        """The steps left in the strategy's schedule, which may end inside an epoch."""
        return None if self.schedule is None else len(self.schedule.factors) - self.step

    def rate_factor(self) -> float | None:
        """The factor on the learning rates in the next step, or None if the net sets them."""
        if self.rate_factors is None:
            return None
        step = max(self.step, int(self.time_fraction * self.n_steps))
        return float(self.rate_factors[min(step, len(self.rate_factors) - 1)])

    def _rate(self) -> float:
        """The first parameter group's learning rate in the next step."""
        factor = self.rate_factor()
        rate = self._groups[0].get("lr", math.nan) if factor is None else self._rates[0] * factor
        return math.nan if rate is None else float(rate)

    def read_rates(self) -> None:
        """Between epochs: take the optimizer's rates, which callbacks may set, as the base."""
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._rates = [group.get("lr") for group in self._groups]

    def set_rates(self, factor: float | None) -> None:
        """Set the optimizer's learning rates to `factor` times their base values."""
        if factor is not None:
            for group, rate in zip(self._groups, self._rates, strict=True):
                group["lr"] = rate * factor

    def count_step(self) -> bool:
        """Note that a step was taken, and return whether the plan wants a snapshot now."""
        self.step += 1
        self._step_rates.append(self._rate())
        return self.schedule is not None and self.step in self.schedule.keep

    def take_snapshot(self) -> None:
        """Keep a copy of the net, on the CPU."""
        self.net.optimizer_.zero_grad()
        self.set_rates(1.0)
        with temporarily(self.net, callbacks_=self._all_callbacks):
            snapshot = fitted_copy(self.net)
        move(snapshot, "cpu")
        snapshot.module_.eval()
        self._new_snapshots.append(snapshot)

    def _datasets(self) -> dict[str, Any]:
        valid = None if self.validation is None else self.validation.dataset
        return {"dataset_train": self.training.dataset, "dataset_valid": valid}

    def begin_epoch(self) -> None:
        """Start an epoch."""
        self.epoch += 1
        self.notify("on_epoch_begin", **self._datasets())
        self.read_rates()
        self._step_rates = [self._rate()]

    def begin_validation(self) -> None:
        """Load the weights that are to be validated."""
        if self.stopping is not None:
            self.stopping.begin_validation(self.net.module_)

    def end_epoch(self) -> bool:
        """End an epoch, and return whether training continues."""
        if not math.isfinite(loss := last_loss(self.net.history)):
            if self.job.search is None:
                unchecked = self.training.data.inputs.is_dataset
                raise diverged(self.name, loss, self.epoch, self._rates[-1], unchecked=unchecked)
            self.status = "diverged"
            return False
        self.set_rates(None if self.rate_factors is None else 1.0)  # a Checkpoint saves them
        with stoppable_by_callbacks() as stops:
            self.notify("on_epoch_end", **self._datasets())
        continues = not stops
        if self.stopping is not None:
            continues &= self.stopping.end_validation(self.net.module_, self.net.history)
        self.read_rates()
        # Only now, or PrintLog would make a column of them.
        self.net.history.record("step_rates", self._step_rates[:-1])
        for net in self._new_snapshots:
            net.history = copy_history(self.net.history)
        self.snapshots += self._new_snapshots
        self._new_snapshots = []
        return continues and not self.finished

    def end(self) -> None:
        """End the training, and leave the net's own learning rates in its optimizer."""
        self.set_rates(None if self.rate_factors is None else 1.0)
        if self.stopping is not None:
            # The last steps before a time limit had the lowest learning rates.
            if not (self.status == "stopped" and self.stopping.best_epoch == self.epoch - 1):
                self.stopping.restore_best(self.net.module_)
            self.net.best_epoch_ = self.stopping.best_epoch
        self.notify("on_train_end", X=self._X, y=self._y)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.net.module_.eval()
        self._ended = True
        if self.epoch and self.net.history and not self.active and self.job.search is None:
            warn_if_grown(self.name, self.net.history, self._rates[-1], self._usual_loss)

    def _usual_loss(self) -> float:
        """About an untrained net's loss, which sorted rows may hide from the first batch."""
        if self.head.task != "regression":
            return 1.0
        y = self.training.data.y - getattr(self.net, "target_mean_", 0)
        return float(np.mean((y / getattr(self.net, "target_scale_", 1)) ** 2))

    def end_interrupted(self) -> None:
        """End a training at Ctrl-C or a time limit. Its history keeps the whole epochs."""
        if self._ended or not self.epoch:
            return
        self.snapshots += self._new_snapshots
        self.end()
        for net in (self.net, *self._new_snapshots):
            if net.history and "step_rates" not in net.history[-1]:
                net.history.pop()

    def prepare(self, batch: Batch, *, training: bool) -> tuple[Batch, TensorTree]:
        """The batch, with gradients for its input if the plan's loss needs them, and that input.

        The module then gets a copy, which it may change in place.
        """
        if not (training and self.plan._input_gradients):
            return batch, batch.X
        X = map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), batch.X)
        return batch._replace(X=X), map_tensors(torch.clone, X)


def draw_generator(seed: int) -> np.random.Generator:
    """The generator from which the member with this seed draws its rows."""
    return np.random.default_rng(derive(seed, _DRAW))
