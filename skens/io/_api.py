"""`save` and `load`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from skorch.exceptions import DeviceWarning

from skens._utils._checks import first_line
from skens._utils._files import replacing
from skens._utils._typing import PathLike
from skens._utils._version import __version__
from skens._utils._warnings import warn
from skens.io import _container
from skens.io._container import LoadError, load_error
from skens.io._decode import Decoder
from skens.io._encode import encode
from skens.io._names import Trusted, find_allowed, find_trusted, read_trusted

_LIBRARIES = ("numpy", "pandas", "scipy", "skens", "sklearn", "skorch", "torch")


def save(estimator: object, path: PathLike) -> None:
    """Save an estimator to one file, which `load` can open on any device.

    Everything is saved: parameters, weights, histories and optimizer state. An existing file is
    replaced only once the new one is complete.

    Parameters
    ----------
    estimator : estimator
        An ensemble, a net or a combiner, or a pipeline or search that holds some; fitted or not.
    path : str or path-like
        The file to write. By convention it ends in ``.skens``.

    Raises
    ------
    TypeError
        If the estimator holds something that can't be saved, such as a lambda. The message gives
        its attribute path.

    Examples
    --------
    >>> import tempfile
    >>> import skens
    >>> combiner = skens.GeometricCombiner().fit([[0.9, 0.1, 0.6, 0.4]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     skens.save(combiner, f"{folder}/model.skens")
    ...     skens.load(f"{folder}/model.skens").predict([[0.2, 0.8, 0.6, 0.4]])
    array([1])
    """
    path = _check_path(path, "save(estimator, 'model.skens')")
    if os.path.exists(path) and not os.path.isfile(path):
        error = IsADirectoryError if os.path.isdir(path) else OSError
        raise error(f"Can't save to {path}: it is a folder or a device. Name a file.")
    document, arrays = encode(estimator)
    try:
        with replacing(path) as file:
            _container.write(file, {"versions": _versions(), **document}, arrays)
    except OSError as error:
        error.filename = path if error.errno else error.filename  # not the temporary file
        raise


def load(path: PathLike, trusted: Iterable[Trusted] | Mapping[str, Trusted] | None = None) -> Any:
    """Load a file that `save` wrote, without running code from it.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    trusted : list of classes, functions or dotted names, or dict, optional
        The classes and functions in the file that don't come from skens, torch, skorch or
        scikit-learn. The error lists the missing ones. One that has moved to another module is
        still found; for one that was renamed, give a dict such as ``{"old.Name": NewName}``.

    Returns
    -------
    estimator
        The estimator, on the devices that it was saved from. If this machine lacks one of them, the
        CPU is used instead, with a warning.

    Raises
    ------
    skens.io.LoadError
        If the file is truncated, corrupt, not from `save` or of a newer format, or if it needs
        something that is not trusted.

    Examples
    --------
    >>> import tempfile
    >>> from scipy.special import softmax
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import FunctionTransformer
    >>> import skens
    >>> pipe = make_pipeline(FunctionTransformer(softmax), skens.GeometricCombiner())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     skens.save(pipe, f"{folder}/model.skens")
    ...     skens.load(f"{folder}/model.skens", trusted=[softmax])[0].func is softmax
    True
    """
    path, by_name = _check_path(path, "load('model.skens')"), read_trusted(trusted)
    changes = ""
    try:
        with _container.opened(path) as (document, read), torch.inference_mode(False):
            changes = _version_changes(document["versions"])
            names = sorted({node["type"] for node in document["nodes"] if "type" in node})
            allowed = {name: obj for name in names if (obj := find_allowed(name)) is not None}
            given = find_trusted([name for name in names if name not in allowed], by_name)
            if missing := [name for name in names if name not in allowed and name not in given]:
                raise _untrusted_error(path, missing, changes)
            decoder = Decoder(document["nodes"], read, allowed, given)
            estimator = decoder.decode(document["root"])
    except (LoadError, OSError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = f"its contents can't be restored ({type(error).__name__}: {first_line(error)})"
        raise load_error(path, cause + changes) from error
    if _major_minor(writer := document["versions"]["skens"]) > _major_minor(__version__):
        warn(
            f"{path} was saved by skens {writer}, and this is {__version__}, which ignores "
            "any parameter that came later. Upgrade skens."
        )
    if decoder.missing_devices:
        warn(
            f"{path} was saved with device {', '.join(sorted(decoder.missing_devices))}, which "
            "this machine lacks. It is now on the CPU, and its device parameters say so.",
            DeviceWarning,
        )
    return estimator


def _check_path(path: object, example: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path={path!r:.60} is not valid. Name a file, as in skens.{example}.")
    return os.fsdecode(path)


def _versions() -> dict[str, str]:
    return {name: str(sys.modules[name].__version__) for name in _LIBRARIES}


def _major_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _version_changes(saved: dict[str, str]) -> str:
    """Return a sentence that lists the libraries whose version differs from the saved one."""
    now = _versions()
    changed = [f"{lib} {saved[lib]} (here {now[lib]})" for lib in now if saved[lib] != now[lib]]
    return f". It was saved with {', '.join(changed)}" if changed else ""


def _untrusted_error(path: str, names: list[str], changes: str) -> LoadError:
    error = load_error(
        path,
        f"it needs classes or functions that are not trusted: {names}. If you know and trust "
        f"each, pass them or their names as trusted=[...]{changes}",
    )
    error.untrusted = names
    return error
