"""The targets that a torch Dataset holds in its items."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from skorch.dataset import Dataset as SkorchDataset
from torch.utils.data import DataLoader, Dataset, Subset

from skens._data._inputs import Inputs, unwrap
from skens._data._loaders import (
    Wrapper,
    fetch,
    is_streamed,
    pieces,
    plain,
    reading_options,
    split_pair,
)
from skens._utils._seeds import seeded
from skens._utils._typing import ArrayLike, InputLike

_COMPARED_ROWS = 16
_TARGETS_AT_A_TIME = 256


def no_targets_error(whom: str) -> ValueError:
    """Return the error for an X that holds no targets, given without `y`."""
    return ValueError(
        f"{whom} requires y to be passed, but the target y is None. Give y, or a Dataset of "
        "(x, y) pairs."
    )


def has_targets(dataset: Dataset) -> bool:
    """Return whether a dataset's items are (x, y) pairs."""
    if _has_placeholders(dataset):
        return False
    with seeded(0):  # reading an item may draw from the global generators
        return split_pair(dataset[0])[1] is not None


def _has_placeholders(dataset: Dataset) -> bool:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return isinstance(dataset, SkorchDataset) and getattr(dataset, "y", ()) is None


class _Targets(Wrapper):
    """The target of each row of a dataset, as `collate` leaves it, or None."""

    def __init__(self, dataset: Dataset, collate: Callable | None) -> None:
        super().__init__(dataset, _collate=collate)

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getitem__(self, row: int) -> Any:
        if self._collate is None:
            return plain(split_pair(self._wrapped[row])[1])
        items = fetch(self._wrapped, [row])
        if (batch := plain(split_pair(self._collate(items))[1])) is None:
            return None
        item = items[0] if isinstance(items, list) else None
        label = plain(item[1]) if isinstance(item, list | tuple) and len(item) == 2 else None
        mixed = isinstance(label, int) and np.ndim(batch[0]) > 0  # into a row of probabilities
        return label if mixed else batch[0]


def dataset_targets(inputs: Inputs) -> np.ndarray | None:
    """Read the whole dataset once, in its loader's workers, and return its targets."""
    options = reading_options(inputs.loader or {})
    targets = _Targets(inputs.source, options.get("collate_fn"))
    options |= {"batch_size": _TARGETS_AT_A_TIME, "collate_fn": list}
    with seeded(0):
        if _has_placeholders(inputs.source) or targets[0] is None:
            return None
        return np.array(list(itertools.chain.from_iterable(DataLoader(targets, **options))))


def check_same_targets(inputs: Inputs, y: ArrayLike) -> None:
    """Refuse a `y` other than the targets of a loader's batches, which are trained on."""
    targets = _Targets(inputs.source, (inputs.loader or {}).get("collate_fn"))
    given = np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if given.dtype.kind == "f" or given.shape[:1] != (len(inputs),):
        return  # augmentation may change numbers, and a wrong length has its own error
    with seeded(0):
        for row in _some_rows(inputs):
            own = None if _has_placeholders(inputs.source) else targets[row]
            if own is not None and np.ravel(own).tolist() != np.ravel(given[row]).tolist():
                raise ValueError(
                    f"y[{row}] is {plain(given[row])!r}, but the DataLoader X gives that row the "
                    f"target {own!r:.60}. Leave y out, or give X.dataset with y."
                )


def check_same_rows(inputs: Inputs) -> None:
    """Refuse a `TrainValidDataset` whose sides give a row different labels."""
    collate = (inputs.loader or {}).get("collate_fn")
    train, valid = _Targets(inputs.training_source, collate), _Targets(inputs.source, collate)
    with seeded(0):
        for row in _some_rows(inputs):
            if (first := train[row]) != (second := valid[row]):
                raise ValueError(
                    f"Row {row} of the TrainValidDataset has the label {first!r:.60} in train and "
                    f"{second!r:.60} in valid. Give the same rows, in the same order."
                )


def _some_rows(inputs: Inputs) -> list[int]:
    return np.linspace(0, len(inputs) - 1, _COMPARED_ROWS).astype(int).tolist()


def targets_and_predictions(
    predict: Callable[[Any], Any], X: InputLike, y: ArrayLike | None
) -> tuple[ArrayLike, np.ndarray]:
    """Return `y`, or else the targets that X holds, and ``predict(X)`` in the same order."""
    if y is None and is_streamed(X):
        y, predictions = [], []
        for piece, targets in pieces(X):
            if targets is None:
                raise no_targets_error("score")
            y += targets
            predictions.append(predict(piece))
        if not predictions:
            raise ValueError("X yields nothing. Give it rows.")
        return y, np.concatenate(predictions)
    if y is None and (y := unwrap(X)[1]) is None:
        inputs = Inputs(X, "score")
        if not inputs.is_dataset or (y := dataset_targets(inputs)) is None:
            raise no_targets_error("score")
    return y, predict(X)
