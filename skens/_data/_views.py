"""`TrainValidDataset`: the same rows with one transform for training and another for the rest."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from skens._utils._typing import TensorTree


class TrainValidDataset(Dataset):
    """Two datasets of the same rows: one to train on, and one to validate and predict on.

    Give it to `fit`, alone or inside a `Subset`, `ConcatDataset` or `DataLoader`. A row comes from
    `train` while a net learns from it. It comes from `valid` wherever it is held out or predicted:
    by a `train_split`, early stopping, `cv` or `oob_score`. Indexing gives the items of `valid`.

    Parameters
    ----------
    train : torch.utils.data.Dataset
        The rows with their augmentation.
    valid : torch.utils.data.Dataset
        The same rows in the same order, as they are to be evaluated.

    Examples
    --------
    >>> import torch
    >>> from torch.utils.data import TensorDataset
    >>> from skens import NetClassifier, TrainValidDataset
    >>> X = torch.linspace(-1, 1, 200)[:, None]
    >>> y = X[:, 0] > 0
    >>> noisy = TensorDataset(X + 0.1 * torch.randn(200, 1), y)
    >>> dataset = TrainValidDataset(train=noisy, valid=TensorDataset(X, y))
    >>> NetClassifier(max_epochs=20).fit(dataset).score(dataset) > 0.9
    True
    """

    def __init__(self, train: Dataset, valid: Dataset) -> None:
        lengths = []
        for name, dataset in {"train": train, "valid": valid}.items():
            indexed = isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset)
            if not (indexed and hasattr(dataset, "__len__")):
                raise TypeError(
                    f"{name} is a {type(dataset).__name__}. Give a Dataset with __len__ and "
                    "__getitem__."
                )
            lengths.append(len(dataset))
        if lengths[0] != lengths[1]:
            raise ValueError(
                f"train has {lengths[0]} rows and valid has {lengths[1]}. Give the same rows "
                "twice; to validate on other rows, set the net's "
                "train_split=skorch.helper.predefined_split(valid)."
            )
        self.train, self.valid = train, valid

    def __len__(self) -> int:
        return len(self.valid)  # type: ignore[arg-type]

    def __getitem__(self, row: int) -> TensorTree:
        return self.valid[row]


def view(X: Any, *, training: bool) -> Any:
    """Return `X` with one side in place of each `TrainValidDataset`; `X` itself if it has none."""
    if isinstance(X, TrainValidDataset):
        return view(X.train if training else X.valid, training=training)
    if isinstance(X, Subset) and (inner := view(X.dataset, training=training)) is not X.dataset:
        X = copy.copy(X)
        X.dataset = inner
    elif isinstance(X, ConcatDataset):
        parts = [view(part, training=training) for part in X.datasets]
        if any(new is not old for new, old in zip(parts, X.datasets, strict=True)):
            X = copy.copy(X)
            X.datasets = parts
    return X
