"""Parameter checks that every layer shares. Each error names the parameter, value and fix."""

from __future__ import annotations

import difflib
import functools
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch

from skens._utils._interrupt import PartlyFitted

Method = TypeVar("Method", bound=Callable[..., Any])
ID_NAME = re.compile(r"unnamed: \d+|index|level_\d+|(.*[_ ])?id", re.IGNORECASE)  # of a column


def is_number(value: Any, *, integer: bool = False) -> bool:
    """Whether `value` is a number of the wanted kind. Booleans are not."""
    kind = numbers.Integral if integer else numbers.Real
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_one_of(value: Any, options: Sequence[Any]) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    return any(type(value) is type(option) and value == option for option in options)


def check_positive(
    name: str, value: Any, *, integer: bool = False, also: Sequence[Any] = ()
) -> None:
    """Require a finite number above zero, or one of the values in `also`."""
    if _is_one_of(value, also) or (is_number(value, integer=integer) and 0 < value < math.inf):
        return
    accepted = ["a positive integer" if integer else "a positive number", *map(repr, also)]
    raise ValueError(f"{name}={value!r} is not valid. Set {name} to {' or '.join(accepted)}.")


def check_option(name: str, value: Any, options: Sequence[Any]) -> None:
    """Require one of `options`."""
    if not _is_one_of(value, options):
        raise ValueError(
            f"{name}={value!r} is not valid. Set {name} to one of "
            f"{', '.join(map(repr, options))}.{suggestion(value, options)}"
        )


def check_verbose(verbose: Any) -> None:
    """Require a level of output."""
    check_positive("verbose", verbose, integer=True, also=[0, False, True])


def check_n_jobs(n_jobs: Any) -> None:
    """Require None, or a number of workers as joblib counts them."""
    if n_jobs is not None and not (is_number(n_jobs, integer=True) and n_jobs):
        raise ValueError(
            f"n_jobs={n_jobs!r} is not valid. Set it to a number of workers, to -1 for one per "
            "core, or to None."
        )


def suggestion(value: Any, options: Sequence[Any]) -> str:
    """A sentence that offers the option spelt most like `value`, or nothing."""
    close = difflib.get_close_matches(str(value), [o for o in options if isinstance(o, str)], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_device(device: Any) -> None:
    """Require a torch device that this machine has, or None."""
    if device is None:
        return
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"device={device!r} can't be used here ({first_line(error)}). "
            "Set device='cpu', or name a device that this machine has."
        ) from error


def device_if_present(device: Any) -> Any:
    """`device`, or None on a machine that lacks it, where a stored model must still predict."""
    try:
        check_device(device)
    except ValueError as error:
        try:
            torch.device(device)
        except (RuntimeError, TypeError):
            raise error from None  # no machine has it
        return None
    return device


def first_line(error: BaseException) -> str:
    """The start of an exception's message, short enough to quote in another."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def preview(labels: Any, most: int = 6) -> str:
    """Labels as a short list for a message."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in labels]
    shown = ", ".join(map(repr, labels[:most]))
    return f"[{shown}{', ...' if len(labels) > most else ''}]"


def fresh_fit(fit: Method) -> Method:
    """Make `fit` start from an unfitted estimator, and put the old state back if it fails."""

    @functools.wraps(fit)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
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
