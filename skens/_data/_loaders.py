"""Read a `DataLoader` or an `IterableDataset` that is given as X."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from skens._data._views import view
from skens._utils._typing import InputLike, TensorTree

#: The options of a loader that choose the rows of its batches. The others say how they are read.
ORDER_OPTIONS = ("shuffle", "drop_last", "sampler", "batch_sampler", "generator", "in_order")
_READING_DEFAULTS = {
    "collate_fn": default_collate,
    "num_workers": 0,
    "pin_memory": False,
    "pin_memory_device": "",
    "timeout": 0,
    "worker_init_fn": None,
    "multiprocessing_context": None,
    "prefetch_factor": 2,
    "persistent_workers": False,
    "in_order": True,
}
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_PIECE_ROWS = 256  # of an IterableDataset, that are held in memory to be predicted


class Collated(IterableDataset):
    """The batches of a loader that is run as it is, since its rows can't or needn't be chosen."""

    n_batches = 0  # counted by `stream_targets`

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[TensorTree]:
        return iter(self.loader)


class LoadedBatch(Dataset):
    """One batch of a loader, which is predicted as a whole. `X` is the module's input."""

    def __init__(self, X: TensorTree, *, has_rows_first: bool) -> None:
        self.X, self.has_rows_first = X, has_rows_first

    def __len__(self) -> int:
        return 1


class Wrapper(Dataset):
    """Stands in for a user's dataset in a loader, whose `worker_init_fn` may use its attributes."""

    def __init__(self, wrapped: Dataset, **state: object) -> None:
        vars(self).update(state, _wrapped=wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)


def stream_error(needed_by: str, remedy: str) -> ValueError:
    """Return the error for a setting that needs to know which rows are in a batch."""
    return ValueError(
        "X can only be iterated (it is an IterableDataset, or a loader that makes its batches in a "
        f"way of its own), so its rows have no positions, which {needed_by} needs. {remedy}; or "
        "give a Dataset with __len__ and __getitem__."
    )


def open_loader(loader: DataLoader) -> tuple[Dataset, dict[str, Any]]:
    """Return a loader's dataset, and those of its options that are not torch's defaults."""
    dataset: Any = loader.dataset
    if (
        isinstance(dataset, IterableDataset)
        or not hasattr(dataset, "__len__")
        or loader.batch_sampler is None
        or type(loader).__iter__ is not DataLoader.__iter__
    ):
        if view(dataset, training=True) is not dataset:
            raise ValueError(
                f"X is a {type(loader).__name__} that makes its batches in a way of its own, so "
                "it can't read both sides of a TrainValidDataset. Give a plain DataLoader with a "
                "batch_size."
            )
        return Collated(loader), {"batch_size": loader.batch_size} if loader.batch_size else {}
    options = {
        name: value
        for name, default in _READING_DEFAULTS.items()
        if (value := getattr(loader, name, None)) is not None and value != default
    }
    if not isinstance(dataset, Dataset):  # such as a list
        dataset = Subset(dataset, range(len(dataset)))
    if loader.batch_size is None:
        return dataset, {**options, "shuffle": False, "batch_sampler": loader.batch_sampler}
    sampler: Any = loader.sampler
    options |= {"batch_size": loader.batch_size, "shuffle": False}
    if loader.drop_last:
        options["drop_last"] = True
    reads_all = type(sampler) in (RandomSampler, SequentialSampler) and (
        len(sampler) == len(sampler.data_source) == len(dataset)
    )
    if type(sampler) is SubsetRandomSampler:  # its other rows must reach no fold either
        dataset = Subset(dataset, sorted(map(int, sampler.indices)))
    elif not reads_all or getattr(sampler, "replacement", False):
        return dataset, {**options, "sampler": sampler}
    options["shuffle"] = type(sampler) is not SequentialSampler
    if getattr(sampler, "generator", None) is not None:
        options["generator"] = sampler.generator
    return dataset, options


def picks_rows(options: dict[str, Any]) -> bool:
    """Return whether a loader with these options may leave rows out, or repeat them."""
    return not options.keys().isdisjoint(("sampler", "batch_sampler", "drop_last"))


def reading_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with which a loader gives all rows, in their order."""
    return {name: value for name, value in options.items() if name not in ORDER_OPTIONS}


def fetch(dataset: Any, rows: Sequence[int]) -> TensorTree:
    """Return what a loader gives its `collate_fn` for these rows."""
    if read_all := getattr(dataset, "__getitems__", None):
        return read_all(rows)
    return [dataset[row] for row in rows]


def split_pair(item: TensorTree) -> tuple[TensorTree, TensorTree | None]:
    """Return the input of an item or a batch, and its target if it has one."""
    if not isinstance(item, list | tuple) or isinstance(item, PackedSequence):
        return item, None
    if len(item) > 2:
        raise ValueError(
            f"The items of X have {len(item)} parts. Make each an (x, y) pair; x may be a dict."
        )
    return item[0], (item[1] if len(item) == 2 else None)


def plain(target: TensorTree) -> Any:
    """Return a target as Python values, which keep no tensor or shared memory alive."""
    return target.tolist() if hasattr(target, "tolist") else target


def stream_targets(stream: IterableDataset) -> np.ndarray | None:
    """Read a stream once, and return its targets, or None if it has none."""
    targets = []
    for item in stream:
        if (y := split_pair(item)[1]) is None:
            return None
        targets.append(plain(y))
    if not targets or next(iter(stream), None) is None:
        raise ValueError(
            "X yields nothing, or can be read only once, but each epoch reads it anew. Make its "
            "__iter__ start from the beginning, or call partial_fit on one part after another."
        )
    if isinstance(stream, Collated):
        stream.n_batches = len(targets)
        targets = list(itertools.chain.from_iterable(targets))
    return np.array(targets)


def is_streamed(X: InputLike) -> bool:
    """Return whether X is predicted piece by piece, since it can only be iterated."""
    return isinstance(X, DataLoader | IterableDataset)


def pieces(X: Any) -> Iterator[tuple[Dataset, list | None]]:
    """Read a loader or a stream once. Yield each piece as an X, with its targets if it has any."""
    if isinstance(X, DataLoader):
        for inputs, y in map(split_pair, X):
            yield LoadedBatch(inputs, has_rows_first=X.collate_fn is default_collate), plain(y)
        return
    stream = iter(X)
    while items := list(itertools.islice(stream, _PIECE_ROWS)):
        targets = [plain(split_pair(item)[1]) for item in items]
        yield Subset(items, range(len(items))), None if targets[0] is None else targets  # type: ignore[arg-type]


def piece_by_piece(predict: Callable[[Any], np.ndarray], X: InputLike) -> np.ndarray:
    """Return ``predict(X)``, for which a loader or a stream is read once."""
    if not is_streamed(X):
        return predict(X)
    if isinstance(X, DataLoader):
        sampler = getattr(X.batch_sampler, "sampler", X.sampler)
        if isinstance(sampler, _RANDOM_SAMPLERS) or not getattr(X, "in_order", True):
            raise ValueError(
                "X is a DataLoader with shuffle=True, a random sampler or in_order=False, so the "
                "predictions couldn't be matched to their rows. Give one that keeps the order."
            )
    if not (results := [predict(piece) for piece, _ in pieces(X)]):
        raise ValueError("X yields nothing. Give it rows.")
    return np.concatenate(results)
