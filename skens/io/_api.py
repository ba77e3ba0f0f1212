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
from skens._utils._version import __version__
from skens._utils._warnings import warn
from skens.io import _container
from skens.io._container import LoadError, refusal
from skens.io._decode import Decoder
from skens.io._encode import encode
from skens.io._names import find_trusted, read_trusted, stock

_LIBRARIES = ("numpy", "pandas", "scipy", "skens", "sklearn", "skorch", "torch")


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator to one file, which `load` opens on any device.

    All of it is kept: parameters, weights, histories and the optimizers' state. The file takes the
    place of an older one only once it is complete.

    Parameters
    ----------
    estimator : estimator
        An ensemble, a net or a combiner, or a pipeline or search that holds some; fitted or not.
    path : str or path-like
        The file, by custom ending in ``.skens``.

    Raises
    ------
    TypeError
        If the estimator holds something that a file can't, such as a lambda. The message says
        where it lies.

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
    path = _read_path(path, "save(estimator, 'model.skens')")
    if os.path.exists(path) and not os.path.isfile(path):
        error = IsADirectoryError if os.path.isdir(path) else OSError
        raise error(f"Can't save to {path}: it is a folder or a device. Name a file.")
    document, arrays = encode(estimator)
    try:
        with replacing(path) as file:
            _container.write(file, {"versions": _versions(), **document}, arrays)
    except OSError as error:
        error.filename = path if error.errno else error.filename  # and not the draft beside it
        raise


def load(
    path: str | os.PathLike[str], trusted: Iterable[Any] | Mapping[str, Any] | None = None
) -> Any:
    """Open a file that `save` wrote, without running code from it.

    Parameters
    ----------
    path : str or path-like
        The file.
    trusted : list of classes, functions or dotted names, or dict, optional
        Those in the file that are your own, or from libraries other than skens, torch, skorch and
        scikit-learn. The error lists what is missing. One that has moved to another module is
        still found; for one that was renamed, give a dict such as ``{"old.Name": NewName}``.

    Returns
    -------
    estimator
        On the devices that it was saved from. Where this machine lacks one it is on the CPU, with
        a warning.

    Raises
    ------
    skens.io.LoadError
        If the file is cut, altered, foreign or newer, or needs something that is not trusted.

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
    path, offered = _read_path(path, "load('model.skens')"), read_trusted(trusted)
    changes = ""
    try:
        with _container.opened(path) as (document, read), torch.inference_mode(False):
            changes = _changes(document["versions"])
            names = sorted({node["type"] for node in document["nodes"] if "type" in node})
            known = {name: thing for name in names if (thing := stock(name)) is not None}
            given = find_trusted([name for name in names if name not in known], offered)
            if missing := [name for name in names if name not in known and name not in given]:
                raise _untrusted(path, missing, changes)
            decoder = Decoder(document["nodes"], read, known, given)
            estimator = decoder.whole(document["root"])
    except (LoadError, OSError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = f"its contents can't be restored ({type(error).__name__}: {first_line(error)})"
        raise refusal(path, cause + changes) from error
    if _release(writer := document["versions"]["skens"]) > _release(__version__):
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


def _read_path(path: Any, example: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path={path!r:.60} is not valid. Name a file, as in skens.{example}.")
    return os.fsdecode(path)


def _versions() -> dict[str, str]:
    return {name: str(sys.modules[name].__version__) for name in _LIBRARIES}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _changes(saved: dict[str, str]) -> str:
    """A sentence on the libraries whose versions are not those that wrote the file."""
    now = _versions()
    odd = [f"{name} {saved[name]} (here {now[name]})" for name in now if saved[name] != now[name]]
    return f". It was saved with {', '.join(odd)}" if odd else ""


def _untrusted(path: str, names: list[str], changes: str) -> LoadError:
    error = refusal(
        path,
        f"it needs classes or functions that are not trusted: {names}. If you know and trust "
        f"each, pass them or their names as trusted=[...]{changes}",
    )
    error.untrusted = names
    return error
