"""One interface for counting, validating and indexing X in all of its forms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array
from skorch import NeuralNet
from skorch.dataset import Dataset as SkorchDataset
from skorch.helper import SliceDataset
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from skens._data._columns import explain_invalid_input
from skens._data._loaders import LoadedBatch, reading_options
from skens._data._views import view
from skens._table._encoder import TableEncoder
from skens._table._frames import check_eager, column_names, from_records, is_frame, take_rows
from skens._utils._checks import first_line, preview
from skens._utils._features import check_features
from skens._utils._memory import free_bytes
from skens._utils._tensors import Cast, send
from skens._utils._typing import ArrayLike, InputLike, MatrixLike, TensorTree
from skens.transport._arrays import to_numpy, to_tensor

T = TypeVar("T")
# X after `_indexable`: an array, frame, sparse matrix, list, Dataset, or dict of the first three.
Indexable: TypeAlias = Any

_MAX_RESIDENT_BYTES = 2**30  # on the CPU; a larger array is converted one batch at a time


def unwrap(X: Any) -> tuple[InputLike, ArrayLike | None]:
    """Return (X, y) of a dataset that merely wraps arrays, and (X, None) for anything else."""
    if isinstance(X, SliceDataset) and X.idx == 0:
        return unwrap(Subset(X.dataset, X.indices_))
    if type(X) is TensorDataset and len(X.tensors) <= 2:
        return X.tensors[0], (X.tensors[1] if len(X.tensors) == 2 else None)
    if type(X) is SkorchDataset and (hasattr(X.X, "shape") or isinstance(X.X, Mapping)):
        return X.X, X.y
    return X, None


class Inputs:
    """An array of any rank, a DataFrame, a sparse matrix, a dict of those, or a torch Dataset.

    `loader` has the options of the DataLoader that X came in. A stream needs its `length`.
    """

    is_batch = False  # whether X is a loader's batch, which passes through no further loader

    def __init__(
        self, X: InputLike, whom: str, loader: dict[str, Any] | None = None, length: int = 0
    ) -> None:
        self.whom, self.loader, self.is_stream = whom, loader, bool(length)
        X = X if loader and "collate_fn" in loader else unwrap(X)[0]
        self.source: Indexable = X if length else _indexable(view(X, training=False))
        self.is_dataset = isinstance(self.source, Dataset)
        self.training_source: Indexable = view(X, training=True) if self.is_dataset else self.source
        parts = self._parts(self.source)
        lengths = {length or (x.shape[0] if sparse.issparse(x) else len(x)) for x in parts}
        if len(lengths) != 1:
            raise ValueError(
                f"The values of the dict X have the lengths {sorted(lengths)}. Give it at least "
                "one array, and each array one row per sample."
            )
        self._length = lengths.pop()
        if not self._length:
            raise ValueError(f"X has 0 sample(s), while {whom} needs at least 1. Give it rows.")
        self._on_disk = [isinstance(part, np.memmap) for part in parts]
        self._remembered: dict[Hashable, Any] = {}
        self.encoder: TableEncoder | None = None  # shared by the nets that train on this X
        self.is_encoded = False

    @classmethod
    def for_fitted(cls, X: InputLike, estimator: BaseEstimator) -> Inputs:
        """Wrap X for prediction, and check it against the features seen in `fit`."""
        batch = X if isinstance(X, LoadedBatch) else None
        if batch is not None and (batch.has_rows_first or hasattr(estimator, "n_features_in_")):
            parts = batch.X.values() if isinstance(batch.X, Mapping) else [batch.X]
            X = batch.X if all(map(torch.is_tensor, parts)) else batch
        if hasattr(estimator, "encoder_"):
            X = from_records(X, getattr(estimator, "feature_names_in_", None))
        inputs = cls(X, type(estimator).__name__)
        inputs.is_batch = batch is not None
        inputs.check_features(estimator, reset=False)
        return inputs

    @property
    def is_table(self) -> bool:
        """Whether X is a data frame or a dense matrix."""
        return is_frame(self.source) or (
            isinstance(self.source, np.ndarray) and self.source.ndim == 2
        )

    def for_net(self, net: NeuralNet) -> Inputs:
        """Return X for a net's module: a table passes through the net's encoder, if it has one."""
        encoder = getattr(net, "encoder_", None)
        if encoder is None or self.is_encoded or not self.is_table:
            return self

        def encode() -> Inputs:
            # Training casts to float32 anyway, so this saves a copy.
            compact = self.encoder is not None and torch.get_default_dtype() is torch.float32
            matrix = encoder._encode(self.source, compact=compact)
            encoded = Inputs(matrix, self.whom, self.loader)
            encoded.is_batch = self.is_batch
            return encoded.take_as_encoded()

        return self.remembered(encoder._digest, encode)

    def take_as_encoded(self) -> Inputs:
        """Mark X as the output of a `TableEncoder`, which may contain NaN."""
        self.values, self.is_encoded = self.source, True
        return self

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_remembered": {}}

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """Cache the result of `make` under `key`, so that all members share it."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @staticmethod
    def _parts(X: Indexable) -> list[Indexable]:
        return [X[key] for key in sorted(X, key=str)] if isinstance(X, dict) else [X]

    def _like_source(self, parts: list[Indexable]) -> Indexable:
        if not isinstance(self.source, dict):
            return parts[0]
        by_key = dict(zip(sorted(self.source, key=str), parts, strict=True))
        return {key: by_key[key] for key in self.source}

    def check_features(self, estimator: BaseEstimator, *, reset: bool, rigid: bool = False) -> None:
        """Record the features and shapes of X on `estimator`, or check X against them.

        A `rigid` estimator flattens each sample, so it needs the same inputs in the same shapes as
        in `fit`. Others may take sequences of any length, or do without an input.
        """
        shape: tuple[int, ...] = () if self.is_dataset else getattr(self.source, "shape", ())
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
        """Raise if a value of X would overflow `dtype`."""
        if self.is_dataset or self.for_dataset() is not self.values:
            return
        limit = torch.finfo(dtype).max
        for index, part in enumerate(self._parts(self.values)):
            if part.dtype.kind != "f" or float(np.finfo(part.dtype).max) <= limit:
                continue
            largest = self.remembered(("largest", index), functools.partial(_max_abs, part))
            if largest > limit:
                raise ValueError(
                    f"X holds a value of size {largest:.3g}, which is infinite in the module's "
                    f"{dtype}. Scale X, as with scikit-learn's StandardScaler."
                )

    @functools.cached_property
    def values(self) -> Indexable:
        """X validated as finite numbers, for nets. Other members get `source` and validate it."""
        if self.is_dataset:
            return self.source
        return self._like_source([self._numbers(part) for part in self._parts(self.source)])

    def _numbers(self, part: MatrixLike) -> np.ndarray | sparse.csr_matrix:
        options = {"accept_sparse": "csr", "ensure_2d": False, "allow_nd": True, "input_name": "X"}
        try:
            values = check_array(part, estimator=self.whom, **options)
        except (TypeError, ValueError) as error:
            raise explain_invalid_input(error, part) from None
        if values.dtype.kind not in "biuf":
            raise ValueError(f"X has the dtype {values.dtype}. Give a net numbers.")
        return sparse.csr_matrix(values) if sparse.issparse(values) else values

    def for_dataset(self) -> Indexable:
        """Return X for a net's `dataset`, which may turn strings, such as paths, into numbers."""
        is_text = getattr(self.source, "dtype", np.dtype("f")).kind == "U"
        return self.source if is_text or isinstance(self.source, list) else self.values

    @property
    def row_size(self) -> int:
        """The number of values in one sample. Not defined for a Dataset."""
        return sum(math.prod(part.shape[1:]) for part in self._parts(self.values))

    def take(self, rows: np.ndarray, cast: Cast, *, keep: bool = True) -> TensorTree:
        """Return the given rows as tensors, whose leading axes have the shape of `rows`.

        With `keep`, an in-memory array is cast and moved to the device once, and reused later.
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

    def _resident_part(self, index: int, part: np.ndarray, cast: Cast) -> torch.Tensor | None:
        def if_it_fits() -> torch.Tensor | None:
            on_gpu = torch.device(cast.device).type == "cuda"
            budget = free_bytes(cast.device) // 2 if on_gpu else _MAX_RESIDENT_BYTES
            is_index = cast.kinds is not None and cast.kinds[index] == "int64"
            size = part.size * (torch.int64 if is_index else cast.float_type).itemsize
            return cast.one(index, to_tensor(part)) if size <= budget else None

        streamed = self._on_disk[index] or sparse.issparse(part)
        return None if streamed else self.remembered((index, cast), if_it_fits)

    def subset(self, rows: np.ndarray | None) -> Indexable:
        """Return the given rows of `source`, in the same container type."""
        X = self.source
        if rows is not None:
            X = self._like_source([rows_of(part, rows) for part in self._parts(X)])
        if self.loader and "collate_fn" in self.loader:
            return DataLoader(X, **reading_options(self.loader))
        return X


def _max_abs(values: np.ndarray | sparse.csr_matrix) -> float:
    values = values.data if sparse.issparse(values) else values
    return float(
        max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0))
    )


def one_axis_error() -> ValueError:
    """Return the error for a 1-D X where a matrix is needed, in scikit-learn's words."""
    return ValueError(
        "X has one axis, but needs two. Reshape your data with X.reshape(-1, 1) for a single "
        "feature, or X.reshape(1, -1) for a single sample."
    )


def _indexable(X: Any) -> Indexable:
    if isinstance(X, Dataset | DataLoader):
        if isinstance(X, IterableDataset | DataLoader) or not hasattr(X, "__len__"):
            raise TypeError(
                f"X is a {type(X).__name__}, but its rows must be counted and indexed here. Give a "
                "Dataset with __len__ and __getitem__; it is read a batch at a time."
            )
        return X
    if isinstance(X, Mapping):
        return {key: _indexable(part) for key, part in X.items()}
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, torch.Tensor):
        return to_numpy(X)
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
            "arrays, or a torch Dataset or DataLoader. Make a generator an IterableDataset."
        )
    return values


def rows_of(part: Indexable, rows: np.ndarray) -> Indexable:
    """Return the given rows of an array, DataFrame, list or Dataset, in the same container type."""
    if isinstance(part, Dataset):
        return Subset(part, rows.tolist())
    if isinstance(part, list):
        return [part[row] for row in rows]
    return take_rows(part, rows)
