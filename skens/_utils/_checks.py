"""Parameter validation. Each error names the parameter, its value and the fix."""

from __future__ import annotations

import difflib
import functools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator

from skens._utils._interrupt import PartlyFitted
from skens._utils._typing import Device

Method = TypeVar("Method", bound=Callable[..., Any])
ID_NAME = re.compile(r"unnamed: \d+|index|level_\d+|(.*[_ ])?id", re.IGNORECASE)  # column names


def is_number(value: object, *, integer: bool = False) -> bool:
    """Return whether `value` is a real number, or an integer if so asked. Booleans are not."""
    kind = numbers.Integral if integer else numbers.Real
    return isinstance(value, kind) and not isinstance(value, bool)


def is_pandas_frame(value: object) -> TypeGuard[pd.DataFrame]:
    """Return whether `value` is a pandas DataFrame, or one of a library with the same interface."""
    return hasattr(value, "columns") and hasattr(value, "iloc") and hasattr(value, "to_numpy")


def _is_one_of(value: object, options: Sequence[object]) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    return any(type(value) is type(option) and value == option for option in options)


def check_positive(
    name: str, value: Any, *, integer: bool = False, also: Sequence[object] = ()
) -> None:
    """Require a finite number above zero, or one of the values in `also`."""
    if _is_one_of(value, also) or (is_number(value, integer=integer) and 0 < value < math.inf):
        return
    accepted = ["a positive integer" if integer else "a positive number", *map(repr, also)]
    raise ValueError(f"{name}={value!r} is not valid. Set {name} to {' or '.join(accepted)}.")


def check_option(name: str, value: object, options: Sequence[object]) -> None:
    """Require one of `options`."""
    if not _is_one_of(value, options):
        raise ValueError(
            f"{name}={value!r} is not valid. Set {name} to one of "
            f"{', '.join(map(repr, options))}.{suggestion(value, options)}"
        )


def check_verbose(verbose: object) -> None:
    """Require a verbosity level: a boolean or a non-negative integer."""
    check_positive("verbose", verbose, integer=True, also=[0, False, True])


def check_n_jobs(n_jobs: object) -> None:
    """Require None, or a number of workers as joblib counts them."""
    if n_jobs is not None and not (is_number(n_jobs, integer=True) and n_jobs):
        raise ValueError(
            f"n_jobs={n_jobs!r} is not valid. Set it to a number of workers, to -1 for one per "
            "core, or to None."
        )


def suggestion(value: object, options: Iterable[object]) -> str:
    """Return " Did you mean ...?" with the closest option, or "" if none is close."""
    close = difflib.get_close_matches(str(value), [o for o in options if isinstance(o, str)], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_device(device: Device | int | None) -> None:
    """Require None or a torch device that is available on this machine."""
    if device is None:
        return
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"device={device!r} can't be used here ({first_line(error)}). "
            "Set device='cpu', or name a device that this machine has."
        ) from error


def device_if_present(device: Device | None) -> Device | None:
    """Return `device`, or None if it is a valid device that this machine doesn't have."""
    try:
        check_device(device)
    except ValueError as error:
        try:
            torch.device(cast(Device, device))
        except (RuntimeError, TypeError):
            raise error from None  # not a valid device at all
        return None
    return device


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, shortened for quoting."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def preview(labels: Iterable[object], most: int = 6) -> str:
    """Format the first `most` labels as a list, for an error message."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in labels]
    shown = ", ".join(map(repr, labels[:most]))
    return f"[{shown}{', ...' if len(labels) > most else ''}]"


def check_row_weights(name: str, weights: np.ndarray, n_rows: int) -> np.ndarray:
    """Return `weights` in float64. Require one per row, finite, not negative and not all zero."""
    if weights.shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {weights.shape}, but X has {n_rows} rows. Give one weight per row."
        )
    try:
        weights = weights.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} gives the weights {preview(weights)}. Give numbers.") from error
    if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
        raise ValueError(
            f"{name} gives weights from {weights.min()} to {weights.max()}. Give finite weights "
            "that are not negative and not all zero."
        )
    return weights


def fresh_fit(fit: Method) -> Method:
    """Decorate `fit` to drop the fitted attributes first, and to restore them if it fails."""

    @functools.wraps(fit)
    def wrapper(self: BaseEstimator, *args: object, **kwargs: object) -> object:
        state = vars(self)
        before = dict(state)
        for name in before:
            if name.endswith("_") and not name.startswith("_"):
                del state[name]
        try:
            return fit(self, *args, **kwargs)
        except PartlyFitted:
            raise
        except BaseException:
            state.clear()
            state.update(before)
            raise

    return cast(Method, wrapper)
