"""The dataset and the loader through which a net reads X."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch.utils.data import DataLoader, Dataset, Subset

from skens._data._data import Data
from skens._data._inputs import Inputs
from skens._data._loaders import (
    Collated,
    LoadedBatch,
    fetch,
    reading_options,
    split_pair,
    stream_error,
)
from skens._data._targets import has_targets
from skens._training._batches import loader_options
from skens._training._skorch import is_skens_net, overridden
from skens._utils._typing import TensorTree

_SKORCH_BATCH_SIZE = 128


class Pairs(Dataset):
    """A user's dataset with the targets `y` in place of its own, unless it should keep those."""

    def __init__(self, dataset: Any, y: np.ndarray | None, *, keep_targets: bool = False) -> None:
        self.items, self.targets, self.keep_targets = dataset, y, keep_targets

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> tuple[TensorTree, TensorTree]:
        item = self.items[int(row)]
        if self.keep_targets:
            return item
        x = item[0] if isinstance(item, list | tuple) and len(item) <= 2 else item
        return x, 0 if self.targets is None else self.targets[row]


class OwnItems(Pairs):
    """The dataset of a user's loader, whose `collate_fn` gets what it would get in that loader."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset, None, keep_targets=True)

    def __getitems__(self, rows: Sequence[int]) -> TensorTree:
        return fetch(self.items, list(map(int, rows)))


class _Unindexed(Dataset):
    """Stands for a stream before a net's `train_split` and callbacks."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> TensorTree:
        raise stream_error("the net's train_split or one of its callbacks", "Remove that")


def as_dataset(net: NeuralNet, data: Data, *, training: bool) -> Dataset:
    """Return all of `data` as the dataset that the net's split, loader and callbacks get."""
    inputs = data.inputs
    if inputs.is_stream:
        return _Unindexed(len(data))
    if not inputs.is_dataset:
        return net.get_dataset(inputs.for_dataset(), data.y)
    source = inputs.training_source if training else inputs.source
    if inputs.loader is not None:
        return OwnItems(source)
    # Augmentation may change a regression target along with its input.
    return Pairs(source, data.y, keep_targets=data.task == "regression" and has_targets(source))


def make_loader(net: NeuralNet, dataset: Dataset, options: dict, *, training: bool) -> Iterable:
    """Create the net's data loader with `options`, or call its overridden `get_iterator`."""
    if overridden(net, ["get_iterator"]):
        return net.get_iterator(dataset, training=training)
    return (net.iterator_train if training else net.iterator_valid)(dataset, **options)


def inputs_to_predict(
    net: NeuralNet, inputs: Inputs, rows: np.ndarray, size: int
) -> Iterator[TensorTree]:
    """Yield the inputs of `rows` in order, from the net's loader."""
    X = inputs.source
    if isinstance(X, LoadedBatch):
        return iter([as_tensors(X.X)])
    if not inputs.is_dataset:
        dataset = net.get_dataset(inputs.for_dataset())
    else:
        dataset = Pairs(X, None) if inputs.loader is None else OwnItems(X)
    options = reading_options(loader_options(net, inputs, training=False)[1]) | {"batch_size": size}
    loader = make_loader(net, Subset(dataset, rows.tolist()), options, training=False)
    return (as_tensors(split_pair(batch)[0]) for batch in loader)


def as_tensors(values: object) -> TensorTree:
    """Convert the arrays in a data loader's output to tensors."""
    if isinstance(values, dict):
        return {key: as_tensors(value) for key, value in values.items()}
    return torch.as_tensor(values) if isinstance(values, np.ndarray) else values


def check_given_loader(net: NeuralNet, inputs: Inputs, *, training: bool) -> None:
    """Refuse a setting of the net that the DataLoader in which `inputs` came would overrule."""
    if (given := inputs.loader) is None:
        return
    name = "iterator_train" if training else "iterator_valid"
    what = "X" if training else "the validation set"
    if overridden(net, ["get_iterator"]) or getattr(net, name) is not DataLoader:
        raise ValueError(
            f"{what} is a DataLoader, but the net has an {name} or get_iterator of its own. Give "
            "the loader's dataset, or leave that out."
        )
    settings = {key: value for key, value in vars(net).items() if key.startswith(f"{name}__")}
    unset = "auto" if is_skens_net(net) else _SKORCH_BATCH_SIZE
    if training and net.batch_size != unset and f"{name}__batch_size" not in settings:
        settings["batch_size"] = net.batch_size
    ordered = "sampler" in given or "batch_sampler" in given
    for key, value in settings.items():
        option = key.removeprefix(f"{name}__")
        if option in given:
            overruled = value != given[option]
        else:  # the loader's default
            reorders = option in ("batch_size", "sampler", "batch_sampler")
            overruled = isinstance(inputs.source, Collated) or (
                reorders and (ordered or given.get("shuffle") or option != "sampler")
            )
        if overruled:
            has = f"{option}={given[option]!r:.60}" if option in given else "batches of its own"
            raise ValueError(
                f"The net sets {key}={value!r:.60}, but {what} is a DataLoader with {has}. Leave "
                f"{key} out, or give the loader's dataset."
            )
