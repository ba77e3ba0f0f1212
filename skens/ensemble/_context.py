"""`FitContext`: turns the templates of one call to `fit` into jobs for the `Trainer`."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Sequence

import torch
from sklearn.base import BaseEstimator, clone
from skorch import NeuralNet
from skorch.callbacks import Checkpoint, TrainEndCheckpoint

from skens._data._data import Data
from skens._data._hold_out import Fold
from skens._training._checkpoints import Folder
from skens._training._foreign import check_foreign, check_foreign_inputs, why_foreign
from skens._training._jobs import Job, Result
from skens._training._pickling import dumps
from skens._training._plan import Plan
from skens._training._precision import check_precision
from skens._training._progress import Progress
from skens._training._skorch import overridden, unfitted_copy
from skens._training._state import UNPICKLABLE
from skens._training._trainer import Trainer
from skens._utils._seeds import derive, draw_seeds
from skens.ensemble._devices import listed_devices
from skens.ensemble._members import ByFold, Rows
from skens.ensemble._reinitialize import Reinitializer
from skens.ensemble._templates import Template

_SET_PER_MEMBER = ("random_state", "verbose", "device", "callbacks")
_LOADER_PARAMS = ("batch_size", "iterator_", "dataset")


class FitContext:
    """The state of one call to `fit` or `partial_fit`.

    Attributes
    ----------
    templates : list of Template
        What each member is made from.
    earlier : ensemble or None
        With a warm start, the ensemble as it was before this call.
    partial : bool
        Whether this is a call to `partial_fit`.
    rows : dict
        The training rows of each fold. Jobs of a fold that is not listed get all rows.
    """

    def __init__(
        self,
        ensemble: BaseEstimator,
        templates: list[Template],
        data: Data,
        *,
        partial: bool,
        earlier: BaseEstimator | None = None,
        folder: Folder | None = None,
        seed: int | None = None,  # by default the ensemble's
    ) -> None:
        self.templates, self.data, self.partial, self.earlier = templates, data, partial, earlier
        self.rows: dict[int | None, Rows] = {}
        self._ensemble, self._seed = ensemble, ensemble._seed if seed is None else seed
        self._precision = check_precision(ensemble.mixed_precision)
        if self._precision is not None and seed is None:  # a search has checked all its estimators
            _check_own_steps(templates, "mixed_precision", ensemble.mixed_precision)
        self._loaders = _number_loaders(templates, must_agree=ensemble.share_batches)
        if ensemble.share_batches:
            _check_own_steps(templates, "share_batches", True)
        progress = Progress(type(ensemble).__name__) if ensemble.verbose == 1 else None
        devices = listed_devices(ensemble.device)
        self.trainer = Trainer(data, ensemble.vectorize, ensemble.n_jobs, devices, folder, progress)

    def frozen_members(self) -> dict[int, Result]:
        """The members that need no training, by index."""
        return {i: Result(each.estimator) for i, each in enumerate(self.templates) if each.frozen}

    def add_members(self, fitted: ByFold, plan: Plan) -> None:
        """Train the members that each fold of `fitted` lacks, and add them to it."""
        jobs = []
        for fold, members in fitted.items():
            members.update(self.frozen_members() | members)
            missing = [index for index in range(len(self.templates)) if index not in members]
            jobs += [self.new_job(index, plan, fold) for index in missing]
        self._run(jobs, fitted)

    def train_further(self, fitted: ByFold, plan: Plan) -> None:
        """Continue the training of all members in `fitted` that are not frozen."""
        jobs = [
            self.resume_job(result.estimator, index, plan, fold)
            for fold, members in fitted.items()
            for index, result in members.items()
            if not self.templates[index].frozen
        ]
        self._run(jobs, fitted)

    def _run(self, jobs: Sequence[Job], fitted: ByFold) -> None:
        n_left = len(jobs)
        # A stream may not bear several readers at a time.
        shares = self._ensemble.share_batches or self.data.inputs.is_stream
        for job in (job for job in jobs if shares and not job.plan.together):
            job.shared_seed, job.hold_out = derive(self._seed, 0, 0, job.loader), Fold(self._seed)
        # A joint loss joins the members of one fold only.
        for _, grouped in itertools.groupby(jobs, lambda job: job.plan.together and [job.fold]):
            group = list(grouped)
            n_left -= len(group)
            results = self.trainer.train(group, later=[None] * n_left)
            for job, result in zip(group, results, strict=True):
                fitted[job.fold][job.index] = result

    def new_job(self, index: int, plan: Plan, fold: int | None = None) -> Job:
        """The job that trains member `index` from scratch."""
        template = self.templates[index]
        if isinstance(template.estimator, NeuralNet):
            estimator = unfitted_copy(template.estimator)
            estimator.verbose = int(self._ensemble.verbose > 1)
            suffix = "" if fold is None else f"_fold{fold}"
            _separate_checkpoints(estimator, template.name + suffix)
        else:
            estimator = clone(template.estimator)
        # Listed members keep the seeds that they were given. Copies of one estimator must differ.
        unseeded = [
            key
            for key, value in estimator.get_params().items()
            if key.split("__")[-1] == "random_state" and (value is None or not template.listed)
        ]
        estimator.set_params(**dict.fromkeys(unseeded, self._random_state(index, fold)))
        job = self._job(estimator, index, plan, fold)
        job.reinitialize = Reinitializer.of(self._ensemble.reinitialize, template.estimator)
        return job

    def resume_job(
        self, member: BaseEstimator, index: int, plan: Plan, fold: int | None = None
    ) -> Job:
        """The job that continues the training of a fitted member, in place."""
        job = self._job(member, index, plan, fold)
        job.resume = True
        if isinstance(member, NeuralNet):
            template = self.templates[index].estimator
            job.device = template.device or "cpu"  # unless the ensemble names one
            if self.partial:
                _apply_changed_params(member, template)
        return job

    def _random_state(self, index: int, fold: int | None) -> int:
        given = getattr(self.templates[index].estimator, "random_state", None)
        if self.templates[index].listed and isinstance(given, int):
            return given
        return derive(self._seed, index) if fold is None else derive(self._seed, index, fold)

    def _job(self, estimator: BaseEstimator, index: int, plan: Plan, fold: int | None) -> Job:
        template = self.templates[index]
        name = template.name if fold is None else f"{template.name} of fold {fold}"
        self.check_plan(estimator, plan)
        if why_foreign(estimator):
            check_foreign_inputs(name, estimator, self.data.inputs)
            check_foreign(name, estimator, self.data)
        (seed,) = draw_seeds(self._random_state(index, fold), 1)
        job = Job(name, estimator, seed, plan, self.rows.get(fold), index=index, fold=fold)
        job.partial, job.precision = self.partial, self._precision
        job.loader = self._loaders.get(id(template.estimator), 0)
        separate = plan._hold_out == "other" and not plan.together
        job.hold_out = Fold(self._seed, index if separate else 0)
        return job

    def check_plan(self, estimator: BaseEstimator, plan: Plan) -> None:
        """Raise if the plan is invalid, or if the estimator can't be made to follow it."""
        owner = type(self._ensemble).__name__
        if not isinstance(plan, Plan):
            raise TypeError(
                f"{owner}.make_plan returned {plan!r:.60}. Return an instance of skens.base.Plan."
            )
        if (reason := why_foreign(estimator)) and not plan._suits_any_estimator:
            raise ValueError(
                f"{owner} with these settings must run each training step itself, but {reason}. "
                "Use a skorch net with skorch's own fit."
            )


def _check_own_steps(templates: list[Template], name: str, value: bool | str) -> None:
    """Refuse a setting where a net, or the whole ensemble, would train without it."""
    nets = [each.estimator for each in templates if isinstance(each.estimator, NeuralNet)]
    reasons = [why_foreign(net) for net in nets] if nets else ["no member is a net that trains"]
    if reason := next(filter(None, reasons), None):
        raise ValueError(
            f"{name}={value!r} applies to the training steps that the ensemble runs for its nets, "
            f"but {reason}. Set {name}=False."
        )


def _number_loaders(templates: list[Template], *, must_agree: bool) -> dict[int, int]:
    """For each net, by its id, the number of the first whose batches are loaded in the same way."""
    nets = {id(each.estimator): each for each in templates if isinstance(each.estimator, NeuralNet)}
    kinds: list[Template] = []
    numbers = {}
    for key, template in nets.items():
        differences = [_loader_difference(kind.estimator, template.estimator) for kind in kinds]
        if must_agree and any(differences):
            raise ValueError(
                f"share_batches=True, but the members {kinds[0].name!r} and {template.name!r} "
                f"differ in {differences[0]}. Give them the same, or set share_batches=False."
            )
        numbers[key] = [*differences, None].index(None)
        kinds += [template] * all(differences)
    return numbers


def _loader_difference(first: NeuralNet, second: NeuralNet) -> str | None:
    """A setting or a method in which the loaders of two nets differ, or None."""
    parts = [
        {name: value for name, value in vars(net).items() if name.startswith(_LOADER_PARAMS)}
        | {"iterator_train__shuffle": bool(net.get_params_for("iterator_train").get("shuffle"))}
        | {name: overridden(net, [name]) and type(net) for name in ("get_iterator", "get_dataset")}
        for net in (first, second)
    ]
    for name in sorted({*parts[0], *parts[1]} - {"batch_size_"}):
        values = parts[0].get(name), parts[1].get(name)
        with contextlib.suppress(*UNPICKLABLE):  # `clone` makes copies of a sampler or collate_fn
            if values[0] is values[1] or dumps(values[0]) == dumps(values[1]):
                continue
        return name
    return None


def _apply_changed_params(member: NeuralNet, template: NeuralNet) -> None:
    """Give a fitted member the settings that were changed on the ensemble's net since."""
    for name, value in template.get_params(deep=False).items():
        plain = value is None or isinstance(value, int | float | str | type)
        swapped = name == "criterion" and value is torch.nn.NLLLoss  # for log-probabilities
        same = getattr(member, name, ...) == value if plain else True
        if same or swapped or name.startswith(_SET_PER_MEMBER):
            continue
        if (
            name.startswith(("module", "criterion", "encode", "max_bins", "scale_penalty"))
            or name == "optimizer"
            or (value == "auto" and name != "predict_dtype")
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
        name = re.sub(r'^\.|[\x00-\x1f\\/:*?"<>|%]', lambda c: f"%{ord(c[0]):02X}", member)
        key = f"callbacks__{item[0] if callback is not item else cls.__name__}__dirname"
        folder = os.path.join(vars(net).get(key, getattr(callback, "dirname", "")), name)
        if callback is cls or key in vars(net):
            vars(net)[key] = folder
        else:
            callback.dirname = folder
