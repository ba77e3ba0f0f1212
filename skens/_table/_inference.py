"""Infer the kind of each column. A fitted encoder stores the results, which are plain dicts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from skens._table._cells import Cells, case_matters, level_of
from skens._table._dates import ORDERS, PARTS, TIME_TYPE, parse_dates
from skens._table._words import fit_words
from skens._utils._checks import preview
from skens._utils._warnings import warn

# How to encode a column. The keys are stored; "strays" lists unparsable texts seen in `fit`.
Spec = dict[str, Any]

_MAX_LEVELS = 10_000
_FEW_LEVELS = 32  # up to this many, categories that occur once are kept
_MIN_PARSED_FRACTION = 0.9  # of the rows, for the other values to count as typing errors
_MIN_DISTINCT = 10  # parsed values; fewer may be categories, as in 0, 1, 2, 3+
_LEADING_ZERO = re.compile(r"0\d+")
_SEPARATORS = (";", "\t", "|", ",", " ")


def infer(column: pd.Series, name: Hashable) -> Spec:
    """Infer a column's kind and everything needed to encode it."""
    kind, declared = column.dtype.kind, column.dtype.name == "category"
    if kind in "biufmc":
        return numbers_spec(empty=bool(column.isna().all()))
    if kind == "M":
        return _date_spec(times_of(column), None, [])
    cells = Cells.of(column, name)
    if not cells.counts()[cells.texts != ""].any():
        return numbers_spec(empty=True)
    if not declared and (spec := _as_numbers(cells, name) or _as_dates(cells, name)):
        return spec
    return _as_levels(cells, name, declared)


def times_of(column: pd.Series) -> np.ndarray:
    """Convert a datetime column to UTC times."""
    if not isinstance(column.dtype, np.dtype):
        column = pd.to_datetime(column, utc=True).dt.tz_localize(None)
    return column.to_numpy(TIME_TYPE, na_value=np.datetime64("NaT", "ms"))


def _invalid_mask(cells: Cells, parsed: np.ndarray) -> np.ndarray | None:
    """Return a mask of texts that are neither parsed nor missing, or None if too many are."""
    invalid, counts = ~parsed & ~cells.missing(), cells.counts()
    if not invalid.any():
        return invalid if parsed.any() else None
    mostly = counts[parsed].sum() >= _MIN_PARSED_FRACTION * counts[parsed | invalid].sum()
    return invalid if mostly and parsed.sum() >= max(_MIN_DISTINCT, 2 * invalid.sum()) else None


def _warn_of_invalid(cells: Cells, invalid: np.ndarray, name: Hashable, what: str) -> list[str]:
    if invalid.any():
        row, text = cells.first_row(invalid)
        header = " If that is a header, skip the lines above it with skiprows=." * (row < 5)
        warn(
            f"The column {name!r} of X holds {what}, but also {preview(cells.texts[invalid])}, "
            f"which count as missing values; the first is {text!r} in row {row}. Correct them, or "
            f"name them in read_csv's na_values=.{header}"
        )
    return cells.texts[invalid].tolist()


def _as_numbers(cells: Cells, name: Hashable) -> Spec | None:
    if any(map(_LEADING_ZERO.fullmatch, cells.texts)):  # as in postal codes
        return None
    commas = np.array(["," in text for text in cells.texts])
    parsed = {mark: ~np.isnan(cells.numbers(mark)) for mark in (".," if commas.any() else ".")}
    decimal = max(parsed, key=lambda mark: parsed[mark].sum())
    if (invalid := _invalid_mask(cells, parsed[decimal])) is None:
        return None
    if (commas := commas & parsed[decimal]).any() and parsed["."].sum() == parsed[","].sum():
        warn(
            f"The comma in the column {name!r} of X, as in {cells.first_row(commas)[1]!r}, may "
            "mark decimals or thousands, and is read as thousands. Settle it with read_csv's "
            "decimal= or thousands=."
        )
    return numbers_spec(decimal=decimal, strays=_warn_of_invalid(cells, invalid, name, "numbers"))


def numbers_spec(**details: object) -> Spec:
    """Return the spec of a numeric column."""
    return {"kind": "number", "decimal": ".", "strays": [], "empty": False, **details}


def _as_dates(cells: Cells, name: Hashable) -> Spec | None:
    missing = cells.missing()
    unambiguous = parse_dates(cells.texts, None, missing)
    times = dict.fromkeys(ORDERS, unambiguous)
    if np.isnat(unambiguous[~missing]).any():
        times |= {order: parse_dates(cells.texts, order, missing) for order in ORDERS if order}
    n_parsed = {order: int((~np.isnat(found)).sum()) for order, found in times.items()}
    order = max(ORDERS, key=n_parsed.__getitem__)
    if (invalid := _invalid_mask(cells, ~np.isnat(times[order]))) is None:
        return None
    differs = times["day first"].view(np.int64) != times[order].view(np.int64)
    if order == "month first" and n_parsed["day first"] == n_parsed[order] and differs.any():
        warn(
            f"The dates in the column {name!r} of X, such as {cells.first_row(differs)[1]!r}, may "
            "have the day or the month first, and are read with the month first. Settle it with "
            "read_csv's parse_dates= and dayfirst=."
        )
    texts = _warn_of_invalid(cells, invalid, name, "dates")
    return _date_spec(times[order][cells.codes], order, texts)


def _date_spec(times: np.ndarray, order: str | None, invalid: list[str]) -> Spec:
    times = times[~np.isnat(times)]
    parts = [part for part, of in PARTS.items() if part == "days" or len(set(of(times))) > 1]
    # Days are counted from the median, so that their fractions survive in float32.
    origin = float(np.median(PARTS["days"](times)).round()) if len(times) else 0.0
    return {"kind": "date", "order": order, "strays": invalid, "parts": parts, "origin": origin}


def _as_levels(cells: Cells, name: Hashable, declared: bool) -> Spec:
    keep_case = case_matters(cells.texts)
    counts: Counter[str] = Counter()
    for text, count in zip(cells.texts, cells.counts().tolist(), strict=True):
        counts[level_of(text, keep_case=keep_case)] += count
    counts = +counts
    min_count = 1 if len(counts) <= _FEW_LEVELS else 2
    kept = sorted((x for x in counts if counts[x] >= min_count), key=lambda x: (-counts[x], x))
    distinct = len(counts) > max(_FEW_LEVELS, (counts.total() - counts[""]) / 2)
    is_prose = distinct and not declared and _has_words(cells.texts)
    if is_prose and (projection := fit_words(cells.texts[:-1])) is not None:
        return {"kind": "text", "projection": projection}
    levels = {level: code for code, level in enumerate(kept[:_MAX_LEVELS])}
    return {"kind": "category", "levels": levels, "keep_case": keep_case}


def _has_words(texts: np.ndarray) -> bool:
    return sum(" " in text for text in texts) > len(texts) / 2


def check_separated(column: pd.Series, name: Hashable) -> None:
    """Reject a one-column table that looks like a file read with the wrong separator."""
    lines = [line for line in column[:100] if isinstance(line, str)]
    for separator in _SEPARATORS if lines else ():
        counts = [line.count(separator) for line in lines]
        in_header = str(name).count(separator)
        if separator in ", ":  # these occur in ordinary text too
            found = in_header > 1 and np.median(counts) == in_header
        else:
            found = in_header > 0 if isinstance(name, str) else min(counts) == max(counts) > 0
        if found:
            raise ValueError(
                f"X has only the column {name!r:.60}, with values such as {lines[0]!r:.60}. The "
                f"file probably has another separator: read it with sep={separator!r}."
            )
