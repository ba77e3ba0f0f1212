"""The settings that a hyper-ensemble tries, and how they are divided into tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy.stats import loguniform
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import ParameterGrid, ParameterSampler
from skorch import NeuralNet

from skens._training._foreign import why_foreign
from skens._training._grouping import group_by
from skens._training._skorch import unfitted_copy
from skens._utils._checks import preview, suggestion
from skens._utils._seeds import derive
from skens.ensemble._templates import Template
from skens.nets._settings import arguments_of, check_argument

Distributions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_AUTO_SETTINGS = 32
_LOOKAHEAD = 64  # settings that are drawn at a time, among which those of one structure are found
_MAX_TASK_NETS, _MIN_TASK_SETTINGS = 64, 4
_PER_MEMBER = ("optimizer__", "criterion__", "class_weight", "callbacks__", "random_state")
_OF_LOSS = ("criterion", "class_weight", "scale_target", "distribution", "train_split")


class Setting(NamedTuple):
    """An estimator, and the values to set on a copy of it."""

    number: int
    template: Template
    values: dict[str, Any]

    @property
    def name(self) -> str:
        """Its name as a member."""
        if not self.template.listed:
            return f"setting{self.number}"
        return f"{self.template.name}_{self.number}"

    @property
    def params(self) -> dict[str, Any]:
        """Its entry in `cv_results_`."""
        if not self.template.listed:
            return self.values
        name = self.template.name
        return {"estimator": name, **{f"{name}__{k}": v for k, v in self.values.items()}}

    @property
    def loss(self) -> str:
        """What is equal for settings whose validation losses can be compared."""
        values = {k: v for k, v in sorted(self.values.items()) if k.startswith(_OF_LOSS)}
        return repr((self.template.name, values))

    def estimator(self) -> BaseEstimator:
        """A new estimator with these values."""
        return _with_values(self.template.estimator, self.values)


def _with_values(estimator: BaseEstimator, values: dict[str, Any]) -> BaseEstimator:
    if isinstance(estimator, NeuralNet):
        net = unfitted_copy(estimator)
        return type(net)(**net.get_params(deep=False) | values)
    return clone(estimator).set_params(**clone(values, safe=False))


class SearchSpace:
    """`param_distributions`, checked and divided among the estimators."""

    def __init__(self, templates: list[Template], given: Distributions, n_iter: int | str) -> None:
        self._templates, grids = templates, _as_grids(given)
        if templates[0].listed:
            self._grids = _by_estimator(templates, grids)
        else:
            self._grids = [grids if given is not None else [_default_grid(templates[0].estimator)]]
        for template, each in zip(templates, self._grids, strict=True):
            prefix = f"{template.name}__" * template.listed
            for grid in each:
                first = next(iter(ParameterSampler(grid, 1, random_state=0)))
                _check_names(template.estimator, first, prefix)
        self._sizes = list(map(_size, self._grids))
        self._tries_as_given = given is None
        count = max(_AUTO_SETTINGS, len(templates)) if isinstance(n_iter, str) else n_iter
        if count < len(templates):
            raise ValueError(
                f"n_iter={n_iter} is less than the {len(templates)} estimators in the list, and "
                "each is tried at least once. Raise it, or leave it out."
            )
        self.count = int(min(count, sum(self._sizes)))

    def draw(self, seed: int) -> Iterator[tuple[Template, dict[str, Any]]]:
        """Yield `count` settings, from each estimator in turn while it has any left."""
        samplers = []
        for index, (grids, size) in enumerate(zip(self._grids, self._sizes, strict=True)):
            as_given: list[dict[str, Any]] = [{}] * (self._tries_as_given and size > 1)
            drawn = ParameterSampler(grids, min(size, self.count), random_state=derive(seed, index))
            samplers.append(itertools.chain(as_given, drawn))
        pairs = (
            (template, values)
            for each in itertools.zip_longest(*samplers)
            for template, values in zip(self._templates, each, strict=True)
            if values is not None
        )
        return itertools.islice(pairs, self.count)


def _as_grids(given: Distributions) -> list[dict[str, Any]]:
    grids: Any = [{}] if given is None else [given] if isinstance(given, Mapping) else given
    if not (
        isinstance(grids, list | tuple) and grids and all(isinstance(g, Mapping) for g in grids)
    ):
        raise TypeError(
            f"param_distributions={given!r:.80} is not valid. Give a dict from parameter names to "
            "lists or distributions, or a list of such dicts."
        )
    for name, values in (item for grid in grids for item in grid.items()):
        listed = isinstance(values, Sequence | np.ndarray) and not isinstance(values, str)
        if not (isinstance(name, str) and (hasattr(values, "rvs") or (listed and len(values)))):
            raise ValueError(
                f"param_distributions has {name!r}: {values!r:.60}. Give each parameter's name a "
                "list of at least one value, or a distribution from scipy.stats."
            )
    return [
        {name: each if hasattr(each, "rvs") else list(each) for name, each in grid.items()}
        for grid in grids
    ]


def _size(grids: list[dict[str, Any]]) -> float:
    continuous = any(hasattr(values, "rvs") for grid in grids for values in grid.values())
    return math.inf if continuous else len(ParameterGrid(grids))


def _by_estimator(templates: list[Template], grids: list[dict[str, Any]]) -> list[list[dict]]:
    """For each listed estimator, the parts of the grids that start with its name."""
    parts: dict[str, list[dict[str, Any]]] = {template.name: [] for template in templates}
    for grid in grids:
        for name, keys in itertools.groupby(sorted(grid), lambda key: key.partition("__")[0]):
            part = {key.partition("__")[2]: grid[key] for key in keys}
            if name not in parts or "" in part:
                raise ValueError(
                    f"param_distributions has a key that starts with {name!r}, but the estimators "
                    f"are {preview(parts)}. Write each key as name__parameter."
                    + suggestion(name, parts.keys() - {name})
                )
            parts[name].append(part)
    return [each or [{}] for each in parts.values()]


def _default_grid(estimator: BaseEstimator) -> dict[str, Any]:
    """Learning rates around a net's own, and weight decays unless it has one."""
    if not isinstance(estimator, NeuralNet):
        return {}
    name = "optimizer__lr" if hasattr(estimator, "optimizer__lr") else "lr"
    lr = float(estimator.get_params_for("optimizer").get("lr", estimator.lr))
    grid = {name: loguniform(lr / 5, lr * 10)} if lr > 0 else {}
    if estimator.optimizer is torch.optim.AdamW and not hasattr(
        estimator, "optimizer__weight_decay"
    ):
        grid["optimizer__weight_decay"] = loguniform(1e-3, 1)
    return grid


def _check_names(estimator: BaseEstimator, values: dict[str, Any], prefix: str) -> None:
    """Raise if a key of `values` names no parameter. `prefix` is the way to the estimator."""
    is_net = isinstance(estimator, NeuralNet)
    params = estimator.get_params(deep=not is_net)
    known = {name: values.get(name, each) for name, each in params.items() if name[0] != "_"}
    for key, value in values.items():
        name, _, rest = key.partition("__")
        where = f"param_distributions has {prefix + key!r}"
        if name not in known:
            options = [prefix + each for each in (*known, *_arguments(estimator))]
            nested = [each for each in options if each.endswith(f"__{name}")]
            raise ValueError(
                f"{where}, but {type(estimator).__name__} has no parameter {name!r}. Use the "
                "names from its get_params." + suggestion(next(iter(nested), prefix + key), options)
            )
        if rest and is_net:
            try:
                _check_net_argument(estimator, values, name, rest)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
        elif rest and hasattr(known[name], "get_params"):
            _check_names(known[name], {rest: value}, f"{prefix}{name}__")
        elif rest:
            raise ValueError(f"{where}, but {name}={known[name]!r:.60} has no parameters.")


def _arguments(estimator: BaseEstimator) -> list[str]:
    """The names of a net's nested parameters, for suggestions."""
    parts = ("module", "optimizer") if isinstance(estimator, NeuralNet) else ()
    return [f"{part}__{each}" for part in parts for each in arguments_of(getattr(estimator, part))]


def _check_net_argument(net: NeuralNet, values: dict[str, Any], part: str, key: str) -> None:
    if part not in net.prefixes_ and not (part == "criterion" or callable(getattr(net, part))):
        raise ValueError(f"{part} has no parameters of its own.")
    net = _with_values(net, {part: values[part]} if part in values else {})
    if part != "callbacks":
        return check_argument(net, part, key)
    callbacks = dict(net.initialize_callbacks().callbacks_)
    known = [*callbacks, *(f"{n}__{k}" for n, each in callbacks.items() for k in each.get_params())]
    if key not in known:
        raise ValueError(
            f"the callbacks {list(callbacks)} have no {key!r}.{suggestion(key, known)}"
        )
    return None


def into_tasks(settings: Iterable[Setting], n_folds: int) -> Iterator[list[Setting]]:
    """Yield the settings that train, and are pruned, together. No worker count enters here.

    Nets that are likely to share a stack share a task. Any other estimator is a task by itself.
    """
    remaining, most = iter(settings), max(1, _MAX_TASK_NETS // n_folds)
    while some := list(itertools.islice(remaining, _LOOKAHEAD)):
        tasks: list[list[Setting]] = []
        for alike in group_by(some, _likely_structure):
            last: list[Setting] = tasks[-1] if tasks and _are_nets(tasks[-1]) else []
            few = max(len(last), len(alike)) < _MIN_TASK_SETTINGS  # too few to prune among
            if last and few and _are_nets(alike) and len(last) + len(alike) <= most:
                last += alike
                continue
            count = math.ceil(len(alike) / most)
            ends = np.linspace(0, len(alike), count + 1).astype(int)
            tasks += [alike[start:end] for start, end in itertools.pairwise(ends)]
        yield from tasks


def _are_nets(settings: list[Setting]) -> bool:
    return not why_foreign(settings[0].template.estimator)


def _likely_structure(setting: Setting) -> Hashable:
    """A guess from the values alone. The trainer makes the stacks from the modules themselves."""
    if not _are_nets([setting]):
        return setting.number
    structural = {
        name: value
        for name, value in sorted(setting.values.items())
        if not (name.startswith(_PER_MEMBER) or isinstance(value, float) or "dropout" in name)
    }
    return setting.template.name, repr(structural)
