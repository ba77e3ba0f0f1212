"""X in any of its forms, behind one way to count and take rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.validation import check_array
from skorch.dataset import Dataset as SkorchDataset
from skorch.helper import SliceDataset
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from skens._data._columns import explained
from skens._table._encoder import TableEncoder
from skens._table._frames import check_eager, column_names, from_records, is_frame, take_rows
from skens._utils._checks import first_line, preview
from skens._utils._features import check_features
from skens._utils._memory import free_bytes
from skens._utils._tensors import Cast, send

_MOST_RESIDENT_BYTES = 2**30  # outside a GPU; a larger array is cast and moved a batch at a time


def unwrap(X: Any) -> tuple[Any, Any]:
    """The arrays behind a dataset that only indexes them, as (X, y); else (X, None)."""
    if isinstance(X, SliceDataset) and X.idx == 0:
        return unwrap(Subset(X.dataset, X.indices_))
    if type(X) is TensorDataset and len(X.tensors) <= 2:
        return X.tensors[0], (X.tensors[1] if len(X.tensors) == 2 else None)
    if type(X) is SkorchDataset and (hasattr(X.X, "shape") or isinstance(X.X, Mapping)):
        return X.X, X.y
    return X, None


class Inputs:
    """An array of any rank, a DataFrame, a sparse matrix, a dict of those, or a torch Dataset."""

    def __init__(self, X: Any, whom: str) -> None:
        self.whom = whom
        self.source = _indexable(unwrap(X)[0])
        self.is_dataset = isinstance(self.source, Dataset)
        parts = self._parts(self.source)
        lengths = {part.shape[0] if sparse.issparse(part) else len(part) for part in parts}
        if len(lengths) != 1:
            raise ValueError(
                f"The values of the dict X have the lengths {sorted(lengths)}. Give it at least "
                "one array, and each array one row per sample."
            )
        self._length = lengths.pop()
        if not self._length:
            raise ValueError(f"X has 0 sample(s), while {whom} needs at least 1. Give it rows.")
        self._on_disk = [isinstance(part, np.memmap) for part in parts]
        self._remembered: dict[Any, Any] = {}
        self.encoder: TableEncoder | None = None  # for the nets that this X is to train
        self.is_encoded = False

    @classmethod
    def for_fitted(cls, X: Any, estimator: Any) -> Inputs:
        """X, checked against what an estimator was fitted on. A table's rows may come as dicts."""
        if hasattr(estimator, "encoder_"):
            X = from_records(X, getattr(estimator, "feature_names_in_", None))
        inputs = cls(X, type(estimator).__name__)
        inputs.check_features(estimator, reset=False)
        return inputs

    @property
    def is_table(self) -> bool:
        """Whether X is a data frame or a dense matrix."""
        return is_frame(self.source) or (
            isinstance(self.source, np.ndarray) and self.source.ndim == 2
        )

    @property
    def is_numeric_array(self) -> bool:
        """Whether X is a dense array of numbers."""
        return isinstance(self.source, np.ndarray) and self.source.dtype.kind in "biuf"

    def for_net(self, net: Any) -> Inputs:
        """X as a net's module takes it: a table goes through the net's encoder, if it has one."""
        encoder = getattr(net, "encoder_", None)
        if encoder is None or self.is_encoded or not self.is_table:
            return self

        def encode() -> Inputs:
            # Training casts it to that type anyway, and then needs no second copy.
            compact = self.encoder is not None and torch.get_default_dtype() is torch.float32
            matrix = encoder._encode(self.source, compact=compact)
            return Inputs(matrix, self.whom).take_as_encoded()

        return self.remembered(encoder._digest, encode)

    def take_as_encoded(self) -> Inputs:
        """Note that X is a matrix that an encoder has made, and so may hold NaN."""
        self.values, self.is_encoded = self.source, True
        return self

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_remembered": {}}

    def remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` returns, made once for all members."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @staticmethod
    def _parts(X: Any) -> list[Any]:
        return [X[key] for key in sorted(X, key=str)] if isinstance(X, dict) else [X]

    def _like_source(self, parts: list[Any]) -> Any:
        if not isinstance(self.source, dict):
            return parts[0]
        by_key = dict(zip(sorted(self.source, key=str), parts, strict=True))
        return {key: by_key[key] for key in self.source}

    def check_features(self, estimator: Any, *, reset: bool, rigid: bool = False) -> None:
        """Record the form of X on `estimator`, or check X against it.

        A `rigid` one flattens its rows, so it needs the same parts in the same shapes. Others may
        take sequences of any length, or do without a part.
        """
        shape: Any = () if self.is_dataset else getattr(self.source, "shape", ())
        if len(shape) == 1 and not reset and hasattr(estimator, "n_features_in_"):
            raise one_axis_error()
        if len(shape) > 1:
            check_features(estimator, shape[1], column_names(self.source), reset=reset)
        parts = self.source if isinstance(self.source, dict) else {}
        columns = {key: names for key, part in parts.items() if (names := column_names(part))}
        shapes = {key: np.shape(part)[1:] for key, part in parts.items()} if parts else shape[1:]
        if reset:
            estimator._row_shapes = shapes if rigid and not self.is_dataset else None
            estimator._part_columns = columns
            return
        fitted = getattr(estimator, "_row_shapes", None)
        if fitted is not None and not self.is_dataset and shapes != fitted:
            raise ValueError(
                f"The rows of X have the shape {shapes}, but {self.whom} was fitted on {fitted}. "
                "Give X in the same form."
            )
        for key, names in columns.items():
            if names != (known := getattr(estimator, "_part_columns", {}).get(key, names)):
                raise ValueError(
                    f"X[{key!r}] has the columns {preview(names)}, but {self.whom} was fitted on "
                    f"{preview(known)}. Give the same columns, in the same order."
                )

    def check_range(self, dtype: torch.dtype) -> None:
        """Refuse values that would be infinite in a module's type."""
        if self.is_dataset or self.for_dataset() is not self.values:
            return
        most = torch.finfo(dtype).max
        for index, part in enumerate(self._parts(self.values)):
            if part.dtype.kind != "f" or float(np.finfo(part.dtype).max) <= most:
                continue
            largest = self.remembered(("largest", index), functools.partial(_largest, part))
            if largest > most:
                raise ValueError(
                    f"X holds a value of size {largest:.3g}, which is infinite in the module's "
                    f"{dtype}. Scale X, as with scikit-learn's StandardScaler."
                )

    @functools.cached_property
    def values(self) -> Any:
        """X as finite numbers. Members that are not nets get `source`, and check it themselves."""
        if self.is_dataset:
            return self.source
        return self._like_source([self._numbers(part) for part in self._parts(self.source)])

    def _numbers(self, part: Any) -> Any:
        options = {"accept_sparse": "csr", "ensure_2d": False, "allow_nd": True, "input_name": "X"}
        try:
            values = check_array(part, estimator=self.whom, **options)
        except (TypeError, ValueError) as error:
            raise explained(error, part) from None
        if values.dtype.kind not in "biuf":
            raise ValueError(f"X has the dtype {values.dtype}. Give a net numbers.")
        return sparse.csr_matrix(values) if sparse.issparse(values) else values

    def for_dataset(self) -> Any:
        """X for a net's `dataset`, which may turn text, such as file names, into numbers."""
        if (
            isinstance(self.source, list)
            or getattr(self.source, "dtype", np.dtype("f")).kind == "U"
        ):
            return self.source
        return self.values

    @property
    def row_size(self) -> int:
        """The number of values in a row of an X that is no Dataset."""
        return sum(math.prod(part.shape[1:]) for part in self._parts(self.values))

    def take(self, rows: np.ndarray, cast: Cast, *, keep: bool = True) -> Any:
        """The given rows as tensors, whose leading axes are those of `rows`.

        With `keep`, an array in memory is cast and moved once for all later calls.
        """
        flat = rows.ravel()
        taken = []
        for index, part in enumerate(self._parts(self.values)):
            if keep and (resident := self._resident_part(index, part, cast)) is not None:
                tensor = resident.index_select(0, send(torch.from_numpy(flat), resident.device))
            else:
                found = part[flat].toarray() if sparse.issparse(part) else part[flat]
                tensor = cast.one(index, to_tensor(found))
            taken.append(tensor.view(*rows.shape, *tensor.shape[1:]))
        return self._like_source(taken)

    def _resident_part(self, index: int, part: Any, cast: Cast) -> torch.Tensor | None:
        def if_it_fits() -> torch.Tensor | None:
            on_gpu = torch.device(cast.device).type == "cuda"
            room = free_bytes(cast.device) // 2 if on_gpu else _MOST_RESIDENT_BYTES
            is_index = cast.kinds is not None and cast.kinds[index] == "int64"
            size = part.size * (torch.int64 if is_index else cast.float_type).itemsize
            return cast.one(index, to_tensor(part)) if size <= room else None

        streamed = self._on_disk[index] or sparse.issparse(part)
        return None if streamed else self.remembered((index, cast), if_it_fits)

    def subset(self, rows: np.ndarray | None) -> Any:
        """The given rows of `source`, in its own form."""
        if rows is None:
            return self.source
        return self._like_source([rows_of(part, rows) for part in self._parts(self.source)])


def _largest(values: Any) -> float:
    values = values.data if sparse.issparse(values) else values
    return float(
        max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0))
    )


def one_axis_error() -> ValueError:
    """The error for a 1-D X where a matrix is needed, in scikit-learn's words."""
    return ValueError(
        "X has one axis, but needs two. Reshape your data with X.reshape(-1, 1) for a single "
        "feature, or X.reshape(1, -1) for a single sample."
    )


def _indexable(X: Any) -> Any:
    if isinstance(X, Dataset):
        if isinstance(X, IterableDataset) or not hasattr(X, "__len__"):
            raise TypeError(
                f"X is a {type(X).__name__}, whose rows can't be counted, drawn or split. Give a "
                "Dataset with __len__ and __getitem__; it is read a batch at a time."
            )
        return X
    if isinstance(X, Mapping):
        return {key: _indexable(part) for key, part in X.items()}
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, torch.Tensor):
        return (X.float() if X.dtype == torch.bfloat16 else X).detach().cpu().numpy()
    check_eager(X)
    if is_frame(X) or (isinstance(X, list) and X and isinstance(X[0], str | dict)):
        return X
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        return np.where(X.mask, np.nan, X.data if X.dtype.kind in "biuf" else X.data.astype(object))
    try:
        values = X if isinstance(X, np.memmap) else np.asarray(X)
    except ValueError as error:
        raise ValueError(
            f"The rows of X differ in shape ({first_line(error)}) Pad them; or give a torch "
            "Dataset, and the net an iterator_train__collate_fn."
        ) from error
    if not values.ndim:
        raise TypeError(
            f"X is a {type(X).__name__}. Give an array, a DataFrame, a sparse matrix, a dict of "
            "arrays or a torch Dataset; set a loader's options on the net, as iterator_train__*."
        )
    return values


def rows_of(part: Any, rows: np.ndarray) -> Any:
    """Some rows of an array, a DataFrame, a list or a Dataset, in its own form."""
    if isinstance(part, Dataset):
        return Subset(part, rows.tolist())
    if isinstance(part, list):
        return [part[row] for row in rows]
    return take_rows(part, rows) if is_frame(part) or hasattr(part, "iloc") else part[rows]


def to_tensor(values: np.ndarray) -> torch.Tensor:
    """Any array of numbers as a tensor, which shares its memory where it can."""
    if values.dtype.kind == "u" and values.itemsize > 1:  # torch barely supports these
        values = values.astype(np.int64)
    native = values.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(values, native, requirements=["C", "W"]))
