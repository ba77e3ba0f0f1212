"""`TableEncoder`, which a net applies to a table before its module."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from skens._table._cells import Cells, level_of
from skens._table._dates import PARTS, parse_dates
from skens._table._frames import (
    Table,
    check_eager,
    column_names,
    columns,
    from_records,
    is_frame,
    is_numeric_array,
)
from skens._table._inference import Spec, check_separated, infer, numbers_spec, times_of
from skens._table._words import project_words
from skens._utils._checks import fresh_fit
from skens._utils._features import check_features, check_input_features
from skens._utils._typing import Labels, MatrixLike

_CHUNK_VALUES = 2**22
_LEAST_COMPACT_VALUES = 2**24


class TableEncoder(TransformerMixin, BaseEstimator):
    """Encode a raw table as the numeric matrix that a net's module takes.

    A net fits its own and keeps it in `encoder_`; use that to feed an exported model. The encoder
    never sees `y`. Numbers pass through unchanged, with NaN where they are missing. A category
    becomes an integer code, or -1 if it is unseen or occurred once. A date becomes the days since
    the median date and its calendar parts. Free text becomes up to 16 components.

    Attributes
    ----------
    kinds_ : ndarray of shape (n_features_in_,)
        The inferred kind of each column: "number", "category", "date" or "text".
    categories_ : dict
        The categories of each categorical output column, by name, in the order of their codes. The
        empty string stands for a missing value.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they have any.

    Examples
    --------
    >>> import pandas as pd
    >>> from skens.nets import TableEncoder
    >>> table = pd.DataFrame({"size": [1.5, None, 3], "town": ["Oslo", "Rome", "Rome"]})
    >>> encoder = TableEncoder().fit(table)
    >>> encoder.categories_
    {'town': ['rome', 'oslo']}
    >>> encoder.transform([{"size": 2, "town": "Oslo"}, {"size": None, "town": "Bern"}])
    array([[ 2.,  1.],
           [nan, -1.]])
    """

    @fresh_fit
    def fit(self, X: MatrixLike, y: object = None) -> TableEncoder:
        """Learn the kind of each column of a data frame or 2-D array. `y` is not used."""
        X = self._table(X, reset=True)
        labels = column_names(X) or range(X.shape[1])
        self._labels = [x if isinstance(x, str | int) else str(x) for x in labels]
        if is_numeric_array(X):  # not read, since it may be a large memory map
            self._specs = [numbers_spec() for _ in self._labels]
        else:
            if X.shape[1] == 1:
                check_separated(next(columns(X)), self._labels[0])
            self._specs = [infer(*pair) for pair in zip(columns(X), self._labels, strict=True)]
        self.kinds_ = np.array([spec["kind"] for spec in self._specs], dtype=object)
        self._digest = _digest(self._specs)  # equal for encoders that give the same matrix
        return self

    def transform(self, X: MatrixLike | dict | list[dict]) -> np.ndarray:
        """Encode X as a float64 array of shape (n_samples, n_features_out)."""
        check_is_fitted(self)
        X = self._table(from_records(X, getattr(self, "feature_names_in_", None)), reset=False)
        return np.array(self._encode(X), dtype=np.float64, copy=True)

    def get_feature_names_out(self, input_features: Labels | None = None) -> np.ndarray:
        """Return the output's column names. Those of a date or a text end in ``_part``."""
        check_is_fitted(self)
        check_input_features(self, input_features)
        if input_features is None:
            unnamed = [f"x{index}" for index in range(self.n_features_in_)]
            input_features = getattr(self, "feature_names_in_", unnamed)
        pairs = zip(input_features, self._specs, strict=True)
        names = [f"{name}{suffix}" for name, spec in pairs for suffix in _suffixes(spec)]
        return np.array(names, dtype=object)

    @property
    def categories_(self) -> dict[str, list[str]]:
        """The categories of each categorical output column."""
        specs = [spec for spec in self._specs for _ in _suffixes(spec)]
        pairs = zip(self.get_feature_names_out(), specs, strict=True)
        return {name: list(spec["levels"]) for name, spec in pairs if "levels" in spec}

    @property
    def _is_categorical(self) -> np.ndarray:
        """Boolean mask of the output columns that hold category codes."""
        return np.array(["levels" in spec for spec in self._specs for _ in _suffixes(spec)])

    @property
    def _output_labels(self) -> list[Hashable]:
        """The name or position of the input column behind each output column."""
        pairs = zip(self._labels, self._specs, strict=True)
        return [label for label, spec in pairs for _ in _suffixes(spec)]

    @property
    def _passes_through(self) -> bool:
        """Whether all columns are numeric, so that the output equals the input."""
        return all(spec["kind"] == "number" for spec in self._specs)

    def _table(self, X: Table, *, reset: bool) -> Table:
        check_eager(X)
        if not is_frame(X):
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self, input_name="X")
        if not X.shape[1]:
            raise ValueError("X has no columns. Give at least one.")
        check_features(self, X.shape[1], column_names(X), reset=reset)
        return X

    def _encode(self, X: Table, *, compact: bool = False) -> np.ndarray:
        """Encode a table that has the fitted columns. A numeric array is not copied.

        With `compact`, a large result is float32 if that is precise enough for all its columns.
        """
        if is_numeric_array(X) and self._passes_through:
            _check_no_infinity(X, self._labels)
            return X
        widths = [len(_suffixes(spec)) for spec in self._specs]
        compact &= X.shape[0] * sum(widths) >= _LEAST_COMPACT_VALUES
        matrix, start = np.empty((X.shape[0], sum(widths)), np.float32 if compact else float), 0
        for column, name, spec, width in zip(
            columns(X), self._labels, self._specs, widths, strict=True
        ):
            values = _ENCODE[spec["kind"]](column, name, spec)
            if compact and not _suits_float32(values):
                return self._encode(X)
            matrix[:, start : start + width] = values.reshape(len(matrix), width)
            start += width
        _check_no_infinity(matrix, self._output_labels)
        return matrix

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        return tags


def _suits_float32(values: np.ndarray) -> bool:
    low, high = (float(extreme.reduce(values, None)) for extreme in (np.fmin, np.fmax))
    size = max(-low, high)
    return not (size > 1e38 or size > 1e4 * (high - low) > 0)


def _suffixes(spec: Spec) -> list[str]:
    """Return the suffix that each output of a column adds to the column's name."""
    if spec["kind"] == "text":
        return [f"_{index}" for index in range(spec["projection"].shape[1])]
    return [f"_{part}" for part in spec["parts"]] if spec["kind"] == "date" else [""]


def _digest(specs: list[Spec]) -> str:
    parts = (s["projection"].tobytes() if "projection" in s else ascii(s).encode() for s in specs)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _check_no_infinity(matrix: np.ndarray, names: Sequence[Hashable]) -> None:
    size = max(1, _CHUNK_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), size) if matrix.dtype.kind == "f" else ():
        if (infinite := np.isinf(matrix[start : start + size])).any():
            row, column = np.argwhere(infinite)[0]
            raise ValueError(
                f"Input X contains infinity, first in row {start + row}, column "
                f"{names[column]!r}. Replace it with NaN, which stands for a missing value."
            )


def _encode_numbers(column: pd.Series, name: Hashable, spec: Spec) -> np.ndarray:
    kind = column.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported, but the column {name!r} of X holds some.")
    if kind == "m":
        column = column.dt.total_seconds()
    if kind in "biufm":
        if isinstance(column.dtype, np.dtype):
            return column.to_numpy()
        return column.to_numpy(np.float64, na_value=np.nan)
    if spec["empty"]:  # all missing in `fit`, so its kind is unknown
        return np.full(len(column), np.nan)
    cells = Cells.of(column, name)
    numbers = cells.numbers(spec["decimal"])
    _check_all_parsed(cells, np.isnan(numbers), name, spec, "a number")
    return numbers[cells.codes]


def _check_all_parsed(
    cells: Cells, unparsed: np.ndarray, name: Hashable, spec: Spec, wanted: str
) -> None:
    if (unparsed := unparsed & ~cells.missing(set(spec["strays"]))).any():
        row, text = cells.first_row(unparsed)
        raise ValueError(
            f"The column {name!r} of X held {spec['kind']}s in fit, but row {row} holds "
            f"{text!r:.60}. Give {wanted}, or a missing value. If the column holds labels, convert "
            "it with astype('category') before fit."
        )


def _encode_categories(column: pd.Series, name: Hashable, spec: Spec) -> np.ndarray:
    cells, levels, keep_case = Cells.of(column, name), spec["levels"], spec["keep_case"]
    codes = [levels.get(level_of(text, keep_case=keep_case), -1) for text in cells.texts]
    return np.array(codes)[cells.codes]


def _encode_dates(column: pd.Series, name: Hashable, spec: Spec) -> np.ndarray:
    if column.dtype.kind == "M":
        times = times_of(column)
    else:
        cells = Cells.of(column, name)
        times = parse_dates(cells.texts, spec["order"], cells.missing(set(spec["strays"])))
        _check_all_parsed(cells, np.isnat(times), name, spec, "a date such as 2024-01-31")
        times = times[cells.codes]
    parts = np.column_stack([PARTS[part](times) for part in spec["parts"]])
    parts[:, 0] -= spec["origin"]
    parts[np.isnat(times)] = np.nan
    return parts


def _encode_text(column: pd.Series, name: Hashable, spec: Spec) -> np.ndarray:
    cells = Cells.of(column, name)
    return project_words(cells.texts, spec["projection"])[cells.codes]


_ENCODE = {
    "number": _encode_numbers,
    "category": _encode_categories,
    "date": _encode_dates,
    "text": _encode_text,
}
