"""Parse dates from text, and extract their calendar features."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from datetime import datetime

import numpy as np
import pandas as pd

TIME_TYPE = "datetime64[ms]"
_MS_PER_DAY = 86_400_000
_MAX_FAILURES = 32  # give up after this many texts that match no format

_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d.*)?)?")
_MAY_BE_DATE = re.compile(r"(?=.*\d)(?=.*[-/.: ])[\w\-/.:,+ ]{4,40}")
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%H:%M:%S%z")
_UNAMBIGUOUS = (
    *(f"%Y{s}%m{s}%d" for s in "-/."),
    "%d.%m.%Y",
    *("%Y/%m", "%m/%Y"),
    *(
        pattern.replace("%b", month)
        for pattern in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y", "%b %Y")
        for month in ("%b", "%B")
    ),
    *("%a, %d %b %Y", "%A, %B %d, %Y"),
)
_BY_ORDER = {
    None: (),
    "month first": ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y"),
    "day first": ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y", "%d.%m.%y"),
}
ORDERS = tuple(_BY_ORDER)


def parse_dates(texts: np.ndarray, order: str | None, skipped: np.ndarray) -> np.ndarray:
    """Parse texts as UTC times, with NaT where a text is not a date or is in the mask `skipped`.

    `order` says how to read an ambiguous date such as 01/02/2024. With None it gives NaT.
    """
    times = np.full(len(texts), np.datetime64("NaT", "ms"))
    unparsed, failures = np.flatnonzero(~skipped), 0
    while len(unparsed) and failures < _MAX_FAILURES:
        if (fmt := _format_of(texts[unparsed[0]], order)) is not None:
            tried = unparsed
            if fmt == "ISO8601":  # pandas would also accept a bare year
                tried = unparsed[[bool(_ISO.fullmatch(text)) for text in texts[unparsed]]]
            found = pd.to_datetime(texts[tried], format=fmt, errors="coerce", utc=True)
            times[tried] = found.tz_localize(None).to_numpy(TIME_TYPE)
        failures += np.isnat(times[unparsed[0]])
        unparsed = unparsed[1:][np.isnat(times[unparsed[1:]])]
    return times


def _format_of(text: str, order: str | None) -> str | None:
    if _ISO.fullmatch(text):
        return "ISO8601"
    for fmt in _formats(order, has_time=":" in text) if _MAY_BE_DATE.fullmatch(text) else ():
        try:
            datetime.strptime(text, fmt)
        except ValueError:
            continue
        return fmt
    return None


def _formats(order: str | None, *, has_time: bool) -> Iterator[str]:
    dates = (*_BY_ORDER[order], *_UNAMBIGUOUS)
    if has_time:
        yield from _TIMES
        yield from map(" ".join, itertools.product(dates, _TIMES))
    else:
        yield from dates


def _days_since(unit: str) -> Callable[[np.ndarray], np.ndarray]:
    return lambda times: (times.astype("M8[D]") - times.astype(f"M8[{unit}]")).astype(np.int64) + 1


PARTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "days": lambda times: times.astype(np.int64) / _MS_PER_DAY,
    "day_of_year": _days_since("Y"),
    "day": _days_since("M"),
    "weekday": lambda times: (times.astype("M8[D]").astype(np.int64) + 3) % 7,  # Monday is 0
    "hour": lambda times: times.astype(np.int64) % _MS_PER_DAY / 3_600_000,
}
