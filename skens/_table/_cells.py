"""A column that is not of a numeric type: its distinct values, read as numbers or as levels."""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# What stands for a missing value among numbers or dates, in lower case.
_MISSING = {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"}
_BOOLEANS = {"true": "1", "false": "0"}
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.0)?")
_UNITS = "$€£¥% \xa0"
_GROUPED = {  # a number with separators of thousands, by its decimal mark
    mark: re.compile(rf"([1-9]\d{{0,2}}(?:[{group}' \xa0]\d{{3}})+|\d+)(?:[{mark}](\d+))?")
    for mark, group in (".,", ",.")
}


class Cells(NamedTuple):
    """A column as ``texts[codes]``. The last text is empty, and stands for a missing value."""

    codes: np.ndarray
    texts: np.ndarray

    @classmethod
    def of(cls, column: pd.Series, name: Any) -> Cells:
        """Read a column of any type."""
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
        """The number of rows with each text."""
        return np.bincount(self.codes % len(self.texts), minlength=len(self.texts))

    def first_row(self, chosen: np.ndarray) -> tuple[int, str]:
        """The position and text of the first row whose text is `chosen`, a mask over `texts`."""
        row = int(chosen[self.codes].argmax())
        return row, self.texts[self.codes[row]]

    def missing(self, also: Any = ()) -> np.ndarray:
        """Which texts stand for a missing number or date."""
        return np.array([text.lower() in _MISSING or text in also for text in self.texts])

    def numbers(self, decimal: str) -> np.ndarray:
        """The texts as numbers with this decimal mark, and NaN for those that are none."""
        return np.array([_number(text, decimal) for text in self.texts])


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    elif isinstance(value, dt.timedelta):
        value = value.total_seconds()
    return str(value).strip()


def _number(text: str, decimal: str) -> float:
    """A number as Python writes it, or else as a spreadsheet does, such as -$1,200.50 or 3,5 %."""
    sign = -1.0 if text.startswith("-") else 1.0
    if match := _GROUPED[decimal].fullmatch(text.lstrip("+-").strip(_UNITS)):
        return sign * float(f"{''.join(filter(str.isdigit, match[1]))}.{match[2] or 0}")
    try:
        return np.nan if "_" in text else float(_BOOLEANS.get(text.lower(), text))
    except ValueError:
        return np.nan


def level_of(text: str, *, keep_case: bool) -> str:
    """One spelling for a category, whichever type or letter case it comes in."""
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    text = unicodedata.normalize("NFC", _BOOLEANS.get(text.lower(), text))
    return text if keep_case else text.casefold()


def case_matters(texts: np.ndarray) -> bool:
    """Whether short codes differ in their case alone, as the genotypes AA and Aa do."""
    codes = {text for text in texts if len(text) <= 2 and text.lower() != "no"}
    return len({code.casefold() for code in codes}) < len(codes)
