"""Parse the distinct values of a non-numeric column as numbers or categories."""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from collections.abc import Container, Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

# Lower-case strings that mean "missing" in a column of numbers or dates.
_MISSING = {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"}
_BOOLEANS = {"true": "1", "false": "0"}
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.0)?")
_UNITS = "$€£¥% \xa0"
_GROUPED = {  # numbers with thousands separators, by decimal mark
    mark: re.compile(rf"([1-9]\d{{0,2}}(?:[{group}' \xa0]\d{{3}})+|\d+)(?:[{mark}](\d+))?")
    for mark, group in (".,", ",.")
}


class Cells(NamedTuple):
    """A column factorized as ``texts[codes]``. The last text is empty, and means missing."""

    codes: np.ndarray
    texts: np.ndarray

    @classmethod
    def of(cls, column: pd.Series, name: Hashable) -> Cells:
        """Factorize a column of any dtype."""
        try:
            codes, distinct = column.array.factorize()
        except (TypeError, NotImplementedError) as error:  # values that can't be hashed
            nested = (x for x in column if isinstance(x, dict | list | set | np.ndarray))
            raise TypeError(
                f"The column {name!r} of X holds a {type(next(nested, [])).__name__}, but each "
                "value in that argument must be a string, a number or a date. Drop the column, or "
                "spread it over several."
            ) from error
        return cls(codes, np.array([*map(_text, distinct.tolist()), ""], dtype=object))

    def counts(self) -> np.ndarray:
        """Count the rows that have each text."""
        return np.bincount(self.codes % len(self.texts), minlength=len(self.texts))

    def first_row(self, chosen: np.ndarray) -> tuple[int, str]:
        """Return the index and text of the first row whose text is in the mask `chosen`."""
        row = int(chosen[self.codes].argmax())
        return row, self.texts[self.codes[row]]

    def missing(self, also: Container[str] = ()) -> np.ndarray:
        """Return a mask of the texts that mean a missing number or date, or are in `also`."""
        return np.array([text.lower() in _MISSING or text in also for text in self.texts])

    def numbers(self, decimal: str) -> np.ndarray:
        """Parse the texts with the decimal mark `decimal`. NaN where a text is not a number."""
        return np.array([_number(text, decimal) for text in self.texts])


def _text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    elif isinstance(value, dt.timedelta):
        value = value.total_seconds()
    return str(value).strip()


def _number(text: str, decimal: str) -> float:
    """Parse a number in Python's or a spreadsheet's notation, such as -$1,200.50 or 3,5 %."""
    sign = -1.0 if text.startswith("-") else 1.0
    if match := _GROUPED[decimal].fullmatch(text.lstrip("+-").strip(_UNITS)):
        return sign * float(f"{''.join(filter(str.isdigit, match[1]))}.{match[2] or 0}")
    try:
        return np.nan if "_" in text else float(_BOOLEANS.get(text.lower(), text))
    except ValueError:
        return np.nan


def level_of(text: str, *, keep_case: bool) -> str:
    """Return the canonical spelling of a category, whatever its type and case."""
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    text = unicodedata.normalize("NFC", _BOOLEANS.get(text.lower(), text))
    return text if keep_case else text.casefold()


def case_matters(texts: np.ndarray) -> bool:
    """Return whether short codes differ only in case, like the genotypes AA and Aa."""
    codes = {text for text in texts if len(text) <= 2 and text.lower() != "no"}
    return len({code.casefold() for code in codes}) < len(codes)
