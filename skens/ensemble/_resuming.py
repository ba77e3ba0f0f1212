"""The `checkpoint_dir` parameter: make sure that a folder's checkpoints are those of this fit."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

from skens._data._data import Data
from skens._table._frames import column_names, columns, is_frame
from skens._training._checkpoints import START_ANEW, SUFFIX, Folder
from skens._training._skorch import deep_copy
from skens._utils._files import PARTIAL, replacing
from skens._utils._seeds import seeded
from skens._utils._typing import PathLike
from skens._utils._version import __version__
from skens.ensemble._fingerprint import IGNORED, fingerprint
from skens.ensemble._reinitialize import Reinitializer
from skens.ensemble._templates import is_member_list

_MANIFEST = "skens-fit.json"
_FREE_TO_CHANGE = (*IGNORED, "checkpoint_dir", "warm_start", "time_limit", "max_members")
_ALWAYS_REFITTED = ("combiner", "final_estimator", "scoring")
_MAX_LISTED, _DRAWS = 5, 32
Described = dict[str, list[str | None]]  # by name: a digest, and the value as text if that is short


def check_checkpoint_dir(path: PathLike | None) -> None:
    """Require None, or a path at which a folder is or can be."""
    if path is None:
        return
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or os.path.isfile(path):
        raise ValueError(
            f"checkpoint_dir={path!r} is not valid. Set it to the path of a folder, or to None."
        )


def open_checkpoints(
    ensemble: BaseEstimator, data: Data, seed: int, earlier: BaseEstimator | None
) -> tuple[Folder, int]:
    """The folder for this fit, and its seed: that of the fit that it resumes, if there is one."""
    path = Path(ensemble.checkpoint_dir).expanduser().absolute()
    # A warm start is a fit of its own, so that a script of several fits can be run again.
    prefix = "" if earlier is None else f"after{len(earlier._names)}-"
    manifest = path / f"{prefix}{_MANIFEST}"
    described = {name: _describe(value) for name, value in _fit_inputs(ensemble, data)}
    if earlier is not None:
        modules = [getattr(member, "module_", None) for member in earlier.estimators_]
        states = [module and module.state_dict() for module in modules]
        described["the members that warm_start keeps"] = [fingerprint(states), None]
    try:
        path.mkdir(parents=True, exist_ok=True)
        for unfinished in path.glob(f".*{SUFFIX}.*{PARTIAL}"):  # left by a killed process
            unfinished.unlink(missing_ok=True)
        if any(path.glob(f"{prefix}[0-9]*-member*{SUFFIX}")):
            seed = _resumed_seed(manifest, described)
        else:  # no checkpoint was written, so any fit may take the folder over
            for stale in path.glob(f"{prefix}[0-9]*-shares{SUFFIX}"):
                stale.unlink()
            with replacing(manifest) as file:
                file.write(json.dumps({"seed": seed, "fit": described}, indent=1).encode())
    except OSError as error:
        raise ValueError(
            f"checkpoint_dir={ensemble.checkpoint_dir!r} can't be used ({error}). Set it to a "
            "folder that can be written."
        ) from error
    return Folder(path, fingerprint([seed, described]), prefix), seed


def _resumed_seed(manifest: Path, now: Described) -> int:
    folder = f"checkpoint_dir={str(manifest.parent)!r}"
    try:
        stored = json.loads(manifest.read_bytes())
        seed, then = int(stored["seed"]), dict(stored["fit"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} holds checkpoints, but its {manifest.name} is missing or damaged. "
            + START_ANEW
        ) from error
    unset = [None, "unset"]
    pairs = {name: (then.get(name, unset), now.get(name, unset)) for name in {**now, **then}}
    changes = [
        f"{name} was {old[1]} and is {new[1]}" if old[1] and new[1] else f"{name} differs"
        for name, (old, new) in pairs.items()
        if old[0] != new[0]
    ]
    if changes:
        more = f", and {len(changes) - _MAX_LISTED} more" * (len(changes) > _MAX_LISTED)
        instance = any(name.endswith(("estimator differs", "module differs")) for name in changes)
        hint = " A module instance counts with the weights that reinitialize leaves." * instance
        raise ValueError(
            f"{folder} holds another fit: {'; '.join(changes[:_MAX_LISTED])}{more}.{hint} To "
            f"resume, give the same data and settings. {START_ANEW} Each fit of a search or a "
            "cross-validation would need its own."
        )
    return seed


def _describe(value: object) -> list[str | None]:
    plain = value is None or isinstance(value, int | float | str | np.generic)
    text = value.__name__ if isinstance(value, type) else repr(value) if plain else None
    return [fingerprint(value), text]


def _fit_inputs(ensemble: BaseEstimator, data: Data) -> Iterator[tuple[str, object]]:
    """Everything that the trained members depend on, by name."""
    yield "the ensemble", type(ensemble)
    X = data.inputs.source
    yield "X", (column_names(X), _column_digests(X)) if is_frame(X) else X
    if data.inputs.training_source is not X:
        yield "the training side of X", data.inputs.training_source
    for name, value in (data.inputs.loader or {}).items():
        yield f"the {name} of X", type(value) if name == "generator" else value
    yield "y", data.labels
    yield "sample_weight (with class_weight)", data.weights
    yield "groups", data.groups
    reinitialize = Reinitializer.of(ensemble.reinitialize)
    for name, value in _parameters(ensemble, ""):
        if name.endswith("random_state") and isinstance(value, np.random.RandomState):
            value = type(value)  # its state has advanced, and the folder stores the drawn seed
        elif name == "param_distributions":
            value = _with_draws(value)
        elif isinstance(value, FrozenEstimator):
            value = type(value)  # a member that is not trained
        elif isinstance(value, torch.nn.Module) and reinitialize and "criterion" not in name:
            value = deep_copy(value)
            with seeded(0), contextlib.suppress(ValueError):  # what is drawn anew doesn't count
                reinitialize(value)
        yield name, value
    yield "torch's default dtype", str(torch.get_default_dtype())
    yield "the version of skens", __version__
    for package in ("torch", "skorch", "scikit-learn"):
        yield f"the version of {package}", version(package)


def _with_draws(value: object) -> object:
    """Each distribution as a few seeded draws, since it holds a generator whose state changes."""
    if isinstance(value, Mapping):
        return {name: _with_draws(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_draws, value))
    if hasattr(value, "rvs"):
        generator = np.random.RandomState(0)
        return [value.rvs(random_state=generator) for _ in range(_DRAWS)]
    return value


def _column_digests(frame: pd.DataFrame) -> list[str]:
    hashes = (pd.util.hash_pandas_object(column, index=False) for column in columns(frame))
    return [fingerprint(each.to_numpy()) for each in hashes]


def _parameters(estimator: BaseEstimator, prefix: str) -> Iterator[tuple[str, object]]:
    params = estimator.get_params(deep=False)
    if is_member_list(listed := params.get("estimator")):
        params |= {"estimator": " ".join(name for name, _ in listed), **dict(listed)}
    for name, value in params.items():
        if name in _FREE_TO_CHANGE or name.startswith("_") or name.endswith("_"):
            continue
        if name in _ALWAYS_REFITTED and not prefix:
            continue
        if hasattr(value, "fit") and not isinstance(value, type | FrozenEstimator):
            yield f"{prefix}{name}", type(value)
            yield from _parameters(value, f"{prefix}{name}__")
        else:
            yield f"{prefix}{name}", value
