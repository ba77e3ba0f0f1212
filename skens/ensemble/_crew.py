"""Make and train the members of one call to `fit`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNet
from skorch.callbacks import Checkpoint, TrainEndCheckpoint

from skens._data._data import Data
from skens._data._hold_out import Fold
from skens._training._checkpoints import Folder
from skens._training._foreign import check_foreign, why_foreign
from skens._training._jobs import Job, Result
from skens._training._plan import Plan
from skens._training._precision import check_precision
from skens._training._progress import Progress
from skens._training._skorch import unfitted_copy
from skens._training._trainer import Trainer
from skens._utils._seeds import derive, draw_seeds
from skens.ensemble._devices import listed_devices
from skens.ensemble._restart import Restart
from skens.ensemble._templates import Template

_SET_PER_MEMBER = ("random_state", "verbose", "device", "callbacks")


class Crew:
    """What a strategy works with: the data, and jobs for new and for fitted members."""

    def __init__(
        self,
        ensemble: Any,
        templates: list[Template],
        data: Data,
        seed: int,
        *,
        partial: bool,
        folder: Folder | None = None,
    ) -> None:
        self.templates, self.data, self.partial = templates, data, partial
        self._ensemble, self._seed = ensemble, seed
        self._precision = check_precision(ensemble.mixed_precision)
        if self._precision is not None:
            _check_can_mix(templates, ensemble.mixed_precision)
        progress = Progress(type(ensemble).__name__) if ensemble.verbose == 1 else None
        devices = listed_devices(ensemble.device)
        self.trainer = Trainer(data, ensemble.vectorize, ensemble.n_jobs, devices, folder, progress)
        self.train = self.trainer.train

    @property
    def reasons(self) -> list[str | None]:
        """For each trained member, why it was not stacked."""
        return [result.fallback_reason for _, result in self.trainer.results]

    def new(
        self, index: int, plan: Plan, rows: np.ndarray | None = None, fold: int | None = None
    ) -> Job:
        """The job that trains member `index` from the start, on `rows`."""
        template = self.templates[index]
        name = template.name if fold is None else f"{template.name}_fold{fold}"
        state = self._random_state(index, fold)
        if isinstance(template.estimator, NeuralNet):
            estimator = self._new_net(template.estimator, name)
        else:
            estimator = clone(template.estimator)
        own_seeds = template.listed  # copies of one estimator must differ
        estimator.set_params(
            **{
                key: state
                for key, value in estimator.get_params().items()
                if key.split("__")[-1] == "random_state" and (value is None or not own_seeds)
            }
        )
        job = self._job(estimator, index, fold, plan, rows)
        job.reinitialize = Restart.of(self._ensemble.reinitialize, template.estimator)
        return job

    def resumed(
        self, member: Any, index: int, plan: Plan, rows: Any = None, fold: int | None = None
    ) -> Job:
        """The job that trains a fitted member further, in place."""
        job = self._job(member, index, fold, plan, rows)
        job.resume = True
        if isinstance(member, NeuralNet):
            template = self.templates[index].estimator
            job.device = template.device or "cpu"  # unless the ensemble names one
            if self.partial:
                _follow_changes(member, template)
        return job

    def _random_state(self, index: int, fold: int | None) -> int:
        own = getattr(self.templates[index].estimator, "random_state", None)
        if self.templates[index].listed and isinstance(own, int):
            return own
        return derive(self._seed, index) if fold is None else derive(self._seed, index, fold)

    def _job(self, estimator: Any, index: int, fold: int | None, plan: Plan, rows: Any) -> Job:
        template = self.templates[index]
        name = template.name if fold is None else f"{template.name} of fold {fold}"
        self.check_plan(estimator, plan)
        if why_foreign(estimator):
            check_foreign(name, estimator, self.data)
        (seed,) = draw_seeds(self._random_state(index, fold), 1)
        job = Job(name, estimator, seed, plan, rows, index=index, fold=fold)
        job.kind = id(template.estimator)
        job.partial, job.precision = self.partial, self._precision
        own_rows = plan.hold_out == "other" and not plan.together
        job.hold_out = Fold(self._seed, index if own_rows else 0)
        return job

    def check_plan(self, estimator: Any, plan: Plan) -> None:
        """Refuse an estimator that can't be made to follow the plan."""
        if (reason := why_foreign(estimator)) and not plan.suits_any_estimator:
            raise ValueError(
                f"{type(self._ensemble).__name__} with these settings must run each training step "
                f"itself, but {reason}. Use a skorch net with skorch's own fit."
            )

    def _new_net(self, template: NeuralNet, name: str) -> NeuralNet:
        net = unfitted_copy(template)
        net.verbose = int(self._ensemble.verbose > 1)
        _separate_checkpoints(net, name)
        return net

    def worth_keeping(self, folds: Sequence[int | None], *, warm: bool) -> list[dict[int, Result]]:
        """After Ctrl-C: for each fold, the members by number that would not spoil the others.

        Those have had at least half as much training as the furthest copy of the same estimator;
        and a whole epoch, if any member has.
        """
        so_far: dict[int | None, dict[int, Result]] = {}
        for job, result in self.trainer.results:
            team = so_far.setdefault(job.fold, {})
            done = max(team.get(job.index, result).fraction_done, result.fraction_done)
            team[job.index] = result._replace(fraction_done=done)
        teams = [dict(sorted(so_far.get(fold, {}).items())) for fold in folds]
        members = [item for team in teams for item in team.items()]
        kinds = [id(template.estimator) for template in self.templates]
        furthest = {kinds[0]: float(warm and not self.templates[0].listed)}
        for index, each in members:
            furthest[kinds[index]] = max(furthest.get(kinds[index], 0.0), each.fraction_done)
        begun = any(_had_an_epoch(each) for _, each in members)

        def counts(index: int, each: Result) -> bool:
            far = each.fraction_done >= furthest[kinds[index]] / 2 and (
                _had_an_epoch(each) or not begun
            )
            return far or bool(each.snapshots)

        return [dict(item for item in team.items() if counts(*item)) for team in teams]


def _had_an_epoch(trained: Result) -> bool:
    return bool(getattr(trained.estimator, "history", True))


def _check_can_mix(templates: list[Template], value: Any) -> None:
    """Refuse mixed precision where a net, or the whole ensemble, would train without it."""
    nets = [each.estimator for each in templates if isinstance(each.estimator, NeuralNet)]
    reasons = [why_foreign(net) for net in nets] if nets else ["no member is a net that trains"]
    if reason := next(filter(None, reasons), None):
        raise ValueError(
            f"mixed_precision={value!r} applies to the training steps that the ensemble runs for "
            f"its nets, but {reason}. Set mixed_precision=False."
        )


def _follow_changes(member: NeuralNet, template: NeuralNet) -> None:
    """Give a fitted member the settings that were changed on the ensemble's net since."""
    for name, value in template.get_params(deep=False).items():
        plain = value is None or isinstance(value, int | float | str | type)
        swapped = name == "criterion" and value is torch.nn.NLLLoss  # for log-probabilities
        same = getattr(member, name, ...) == value if plain else True
        if same or swapped or name.startswith(_SET_PER_MEMBER):
            continue
        if (
            name.startswith(("module", "criterion", "encode"))
            or name == "optimizer"
            or value == "auto"
        ):
            raise ValueError(
                f"The net's {name}={value!r} has changed since fit, but partial_fit can't apply "
                "that to fitted members. Set it back, or call fit."
            )
        if name == "lr" or name.startswith("optimizer__"):
            member.set_params(**{name: value})  # which reaches the optimizer
        vars(member)[name] = value


def _separate_checkpoints(net: NeuralNet, member: str) -> None:
    """Give the member's checkpoints a folder of their own."""
    for item in net.callbacks if isinstance(net.callbacks, list | tuple) else ():
        callback = item[1] if isinstance(item, list | tuple) else item
        cls = callback if isinstance(callback, type) else type(callback)
        if not issubclass(cls, Checkpoint | TrainEndCheckpoint):
            continue
        for name, target in {} if callback is cls else vars(callback).items():
            if (
                name.startswith("f_")
                and target
                and (not isinstance(target, str) or os.path.isabs(target))
            ):
                raise ValueError(
                    f"{cls.__name__} has {name}={target!r}, which all members would overwrite. "
                    "Give a file name and a dirname; each member gets a folder in it."
                )
        key = f"callbacks__{item[0] if callback is not item else cls.__name__}__dirname"
        folder = os.path.join(vars(net).get(key, getattr(callback, "dirname", "")), member)
        if callback is cls or key in vars(net):
            vars(net)[key] = folder
        else:
            callback.dirname = folder
