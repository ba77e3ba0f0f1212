"""Errors and warnings that locate a problem in X or y."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skens._utils._checks import ID_NAME, first_line, is_pandas_frame, preview
from skens._utils._spelling import alike
from skens._utils._typing import InputLike
from skens._utils._warnings import warn

_MIN_ROWS = 20  # with fewer rows, unique integers don't suggest an id column
_ENCODE = "wrap the module in a NetClassifier or NetRegressor with encode=True"


def explain_invalid_input(error: Exception, X: pd.DataFrame | np.ndarray) -> Exception:
    """Return a more helpful error for an X that `check_array` rejected, or else `error`."""
    if is_pandas_frame(X):
        if names := [name for name, column in X.items() if not _is_numeric(column)]:
            return ValueError(
                f"The columns {preview(names)} of X are not numbers ({first_line(error)}). Drop "
                f"them, encode them in a pipeline, or {_ENCODE}."
            )
        values = X.astype(object).where(X.notna(), np.nan).to_numpy(float)
    else:
        values = X
    if sparse.issparse(values) or getattr(values, "dtype", np.dtype(int)).kind != "f":
        return error
    rows = (row for row in range(len(values)) if not np.isfinite(values[row]).all())
    if (row := next(rows, None)) is None:
        return error
    flat = np.ravel(values[row])
    index = int(np.argmin(np.isfinite(flat)))
    name = list(X.columns)[index] if hasattr(X, "columns") else index
    column = f", column {name!r}" * (values.ndim == 2)
    return ValueError(
        f"Input X contains {'NaN' if np.isnan(flat[index]) else 'infinity'}, first in row "
        f"{row}{column}, and a net needs finite numbers. Drop such rows, or fill them in, as with "
        "scikit-learn's SimpleImputer" + f"; or {_ENCODE}" * (values.ndim == 2) + "."
    )


def _is_numeric(column: pd.Series) -> bool:
    try:
        column.dropna().astype(float)
    except (TypeError, ValueError):
        return False
    return getattr(column.dtype, "kind", "O") not in "mM"


def warn_of_similar_labels(labels: np.ndarray) -> None:
    """Warn of labels in y that are probably one."""
    if found := alike(labels.tolist()):
        warn(f"y has two classes where {found} If they are one, spell them alike.")


def warn_of_id_or_target_columns(X: InputLike, y: Any) -> None:
    """Warn of DataFrame columns that look like a row id or equal the target."""
    if not is_pandas_frame(X) or len(X) < _MIN_ROWS:
        return
    for name in X.columns:
        is_id = isinstance(name, str) and ID_NAME.fullmatch(name)
        is_target = name is not None and name == getattr(y, "name", None) and np.ndim(y) == 1
        if not (is_id or is_target) or (column := X[name]).ndim != 1:
            continue
        if is_id and column.dtype.kind in "iu" and column.is_unique:
            cause = "looks like an id, since it has another whole number in each row"
        elif is_target and np.array_equal(column, y):
            cause = "is the target y"
        else:
            continue
        warn(
            f"The column {name!r} of X {cause}. The model will use it as a feature; drop it with "
            f"X.drop(columns={name!r})."
        )
