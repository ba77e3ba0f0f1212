"""Batches that a data loader reads, for one member or for several at once."""

from __future__ import annotations

import itertools
import operator
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from skorch.dataset import get_len
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from skens._data._loaders import Collated, Wrapper, fetch, split_pair
from skens._training._batches import PROBE_ROWS, Batch, Batches
from skens._training._datasets import OwnItems, Pairs, as_tensors, make_loader
from skens._training._skorch import overridden
from skens._utils._checks import preview
from skens._utils._seeds import derive, seeded
from skens._utils._tensors import Cast, map_tensors, send
from skens._utils._typing import TensorTree
from skens._utils._warnings import warn

_SAMPLING_OPTIONS = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "generator")


class Loaded(NamedTuple):
    """A batch as the loader's `collate_fn` returns it, and its rows if those are known."""

    collated: TensorTree
    rows: Sequence[int] | None = None


class LoaderBatches(Batches):
    """Batches from a data loader. What it draws depends on `seed`, and not on other members."""

    sampled_rows: np.ndarray | None = None  # the rows that a sampler's indices refer to

    @property
    def key(self) -> Hashable:
        """What is equal for members that load the same batches, if their nets' loaders agree."""
        rows = zlib.crc32(self.rows.tobytes())
        return type(self), self.seed, id(self.data.inputs), rows, self.sizes

    @property
    def sizes(self) -> Hashable:
        """What is equal for members whose batches have the same numbers of rows, as a rule."""
        return len(self.rows), self.options.get("batch_size"), len(self)

    @abstractmethod
    def load(self) -> Iterator[Loaded]:
        """Read an epoch."""

    def __iter__(self) -> Iterator[Batch]:
        return (self.for_member(self.convert(loaded), loaded.rows) for loaded in self.load())

    def convert(self, loaded: Loaded) -> tuple[TensorTree, TensorTree]:
        """Return the batch's input and target as the module and the criterion take them."""
        X, y = split_pair(loaded.collated)
        own_targets = self.data.inputs.is_stream or isinstance(self.whole, OwnItems)
        if y is None and not (own_targets and loaded.rows is not None):
            raise ValueError("A batch has no targets. Make the loader's collate_fn return (X, y).")
        if y is None:
            y = self.data.y[loaded.rows]
        elif own_targets and self.data.task == "multiclass":
            y = _class_indices(y, np.asarray(self.data.classes))
        if isinstance(y := as_tensors(y), torch.Tensor):
            if self.weights is not None and self.data.task == "multiclass" and y.ndim == 1:
                _check_order(y, self.data.y[loaded.rows])
            y = send(self.head.target(y, (len(y),), self.y_type), self.cast.device)
        return self.cast(as_tensors(X)), y

    def for_member(self, pair: tuple[TensorTree, TensorTree], rows: Sequence[int] | None) -> Batch:
        """Return a converted batch with this member's weights, and its draw from the rows."""
        weights = None if self.weights is None else self.row_weights(np.asarray(rows))
        batch = *pair, self._to_device(weights)
        if self.resample:
            size = get_len(pair[1])
            picks = send(torch.from_numpy(self.rng.integers(size, size=size)), self.cast.device)
            batch = map_tensors(operator.itemgetter(picks), batch)
        return Batch(*batch)

    def _sampling(self) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the rows that the loader indexes, and its options with a sampler fit to those."""
        options = dict(self.options)
        if self.sampled_rows is None or np.array_equal(self.sampled_rows, self.rows):
            return self.rows, options
        if overridden(self.net, ["get_iterator"]) or "batch_sampler" in options:
            raise ValueError(
                "A batch_sampler, or the net's get_iterator, picks from all rows, but this member "
                "trains on some of them. Use a sampler instead."
            )
        counts = np.bincount(self.rows, minlength=len(self.data))
        options["sampler"] = _RepeatingSampler(options["sampler"], self.sampled_rows, counts)
        return np.arange(len(self.data)), options


class DatasetBatches(LoaderBatches):
    """Batches from torch's DataLoader. One loader and its workers can serve several members."""

    @cached_property
    def _sampler(self) -> tuple[np.ndarray, Any] | None:
        """The rows and the batch sampler that indexes them, if the user's objects choose rows."""
        if all(self.options.get(name) is None for name in _SAMPLING_OPTIONS[3:]):
            return None
        rows, options = self._sampling()
        sampling = {name: options[name] for name in _SAMPLING_OPTIONS if name in options}
        return rows, DataLoader(Subset(self.whole, rows), **sampling).batch_sampler  # type: ignore[arg-type]

    def __len__(self) -> int:
        if self._sampler is None:
            return len(self.bounds)
        try:
            return len(self._sampler[1])
        except TypeError:
            return -(-len(self.rows) // self.options.get("batch_size", 1))

    def _requests(self) -> list[tuple[int, np.ndarray]]:
        """Draw an epoch's batches: for each, the seed of its augmentation and its rows."""
        seed = self.epoch_seed
        if self._sampler is None:
            order = self.order()
            batches = [order[start:end] for start, end in self.bounds]
        else:
            rows, sampler = self._sampler
            with seeded(seed):
                batches = [rows[list(map(int, positions))] for positions in sampler]
        seeds = np.random.default_rng(derive(seed)).integers(2**31, size=len(batches))
        return list(zip(seeds.tolist(), batches, strict=True))

    @cached_property
    def _reader(self) -> tuple[DataLoader, list]:
        """A loader, and the list of its next epoch's steps. It is kept for `persistent_workers`."""
        options = {k: v for k, v in self.options.items() if k not in _SAMPLING_OPTIONS}
        dataset = _Steps(self.whole, options.pop("collate_fn", None) or default_collate)
        steps: list = []
        options |= {"sampler": steps, "collate_fn": list, "generator": torch.Generator()}
        return DataLoader(dataset, batch_size=None, **options), steps

    def load_for(self, members: Sequence[DatasetBatches]) -> Iterator[list[Loaded | None]]:
        """Read an epoch of each member. A step has None for those that have no batch left."""
        loader, steps = self._reader
        steps[:] = itertools.zip_longest(*(member._requests() for member in members))
        loader.generator.manual_seed(self.epoch_seed)
        return iter(loader)

    def load(self) -> Iterator[Loaded]:
        """Read an epoch."""
        return (step[0] for step in self.load_for([self]))  # type: ignore[misc]

    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        dataset = Subset(self.whole, rows.tolist())
        loader = DataLoader(dataset, size, collate_fn=self.options.get("collate_fn"))
        return _inputs_of(loader, cast)


class _Steps(Wrapper):
    """Reads and collates the batches of one step, each under its own seed."""

    def __init__(self, whole: Dataset, collate: Callable) -> None:
        super().__init__(
            whole.items if isinstance(whole, Pairs) else whole, _whole=whole, _collate=collate
        )

    def __getitem__(self, step: Sequence[tuple[int, np.ndarray] | None]) -> list[Loaded | None]:
        return [request and self._read(request[0], request[1].tolist()) for request in step]

    def _read(self, seed: int, rows: list[int]) -> Loaded:
        with seeded(seed):
            return Loaded(self._collate(fetch(self._whole, rows)), rows)


class IteratorBatches(LoaderBatches):
    """Batches from an iterator of the user's, which chooses their rows."""

    has_custom_loader = True

    @cached_property
    def _loader(self) -> Iterable:
        rows, options = self._sampling()
        dataset = Subset(self.whole, rows)  # type: ignore[arg-type]
        if self.weights is None:
            return make_loader(self.net, dataset, options, training=self.training)
        is_torchs = isinstance(self.loader, type) and issubclass(self.loader, DataLoader)
        if overridden(self.net, ["get_iterator"]) or not is_torchs:
            raise ValueError(
                "Row weights, from sample_weight, class_weight or bagging with share_batches, "
                "can't follow their rows through the net's own iterator. Use a DataLoader with "
                "iterator_train__* options, or leave them out."
            )
        options["collate_fn"] = partial(_collate_rows, options.get("collate_fn") or default_collate)
        return self.loader(_WithRows(dataset), **options)

    def __len__(self) -> int:
        try:
            return len(self._loader)  # type: ignore[arg-type]
        except TypeError:
            return -(-len(self.rows) // (self.options.get("batch_size") or 1))

    def load(self) -> Iterator[Loaded]:
        """Read an epoch."""
        seed = self.epoch_seed
        with seeded(seed):
            batches = iter(self._loader)
        if batches is self._loader:  # a generator lasts for one epoch
            del self._loader
        for number in itertools.count():
            with seeded(derive(seed, number)):
                batch = next(batches, None)
            if batch is None:
                return
            yield Loaded(batch) if self.weights is None else Loaded(*batch)

    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        loader = make_loader(self.net, self.dataset, self.options, training=self.training)
        return _inputs_of(loader, cast)


class StreamBatches(IteratorBatches):
    """Batches from an IterableDataset, or from a user's loader that is run as it is."""

    def _new_loader(self, **changes: object) -> Iterable:
        if isinstance(stream := self.data.inputs.source, Collated):
            return stream
        name = "iterator_train" if self.training else "iterator_valid"
        options = {**self.options, **changes}
        if options.pop("shuffle", False) and hasattr(self.net, f"{name}__shuffle"):
            raise ValueError(
                f"The net sets {name}__shuffle=True, but X is an IterableDataset, which decides "
                "its own order. Leave that out, and shuffle in the dataset's __iter__."
            )
        return make_loader(self.net, stream, options, training=self.training)

    @cached_property
    def _loader(self) -> Iterable:
        return self._new_loader()

    def __len__(self) -> int:
        if isinstance(stream := self.data.inputs.source, Collated):
            return stream.n_batches
        full, rest = divmod(len(self.rows), self.options["batch_size"])
        return full + bool(rest and not self.options.get("drop_last"))

    def load(self) -> Iterator[Loaded]:
        """Read an epoch."""
        count = 0
        for loaded in super().load():
            count += 1
            yield loaded
        if not count:
            raise ValueError("X yields nothing in a later epoch. Make its __iter__ start anew.")
        # Where the workers split the rows, each adds at most one short batch.
        if (workers := self.options.get("num_workers", 0)) > 1 and count >= len(self) + workers:
            warn(
                f"With num_workers={workers}, X gives {count} batches in place of {len(self)}, so "
                "the workers repeat each other. Split the rows in its __iter__, by "
                "torch.utils.data.get_worker_info()."
            )

    def sample(self, size: int = PROBE_ROWS) -> TensorTree:
        """Return the inputs of a first batch, in their original dtypes."""
        if not isinstance(self.data.inputs.source, Collated):
            return super().sample(size)
        # Each reading may start workers. A module may change its input in place.
        first = self.data.inputs.remembered("first", super().sample)
        return map_tensors(torch.clone, first)

    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        here = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}
        here |= {"multiprocessing_context": None, "timeout": 0, "drop_last": False}
        changes = {name: value for name, value in here.items() if name in self.options}
        return _inputs_of(self._new_loader(**changes, batch_size=size), cast)


def load_steps(members: Sequence[Any]) -> Iterator[list[Batch | None]]:
    """Yield each step's batch for each member. Those that all members have are loaded once."""
    lead = members[0]
    if len({member.key for member in members}) > 1:
        for step in lead.load_for(members):
            yield [
                loaded and member.for_member(member.convert(loaded), loaded.rows)
                for member, loaded in zip(members, step, strict=True)
            ]
        return
    forms = [(each.cast, each.head, each.y_type, each.weights is None) for each in members]
    converters = dict(zip(forms, members, strict=True))
    for loaded in lead.load():
        converted = {form: member.convert(loaded) for form, member in converters.items()}
        pairs = zip(members, forms, strict=True)
        yield [member.for_member(converted[form], loaded.rows) for member, form in pairs]


def _inputs_of(loader: Iterable, cast: Cast) -> Iterator[TensorTree]:
    return (cast(as_tensors(split_pair(batch)[0])) for batch in loader)


def _class_indices(y: TensorTree, classes: np.ndarray) -> TensorTree:
    """Convert a batch's labels to indices into `classes`. Mixed labels stay as they are."""
    if isinstance(y, torch.Tensor) and y.numel() > len(y):
        return y
    labels = np.ravel(y.cpu() if isinstance(y, torch.Tensor) else y)
    indices = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    if len(unknown := np.unique(labels[classes[indices] != labels])):
        raise ValueError(
            f"A batch of X has the labels {preview(unknown)}, which are not among the classes "
            f"{preview(classes)} that fit found at first. List all labels in the net's classes=."
        )
    return indices


def _check_order(y: torch.Tensor, expected: np.ndarray) -> None:
    if not np.array_equal(y.cpu(), expected):
        raise ValueError(
            "The collate_fn sorts or drops rows, so their weights (from sample_weight, "
            "class_weight or bagging with share_batches) would reach other rows. Make it keep "
            "their order."
        )


class _RepeatingSampler:
    """Yields each row that `sampler` picks as often as the member has that row, if at all."""

    def __init__(self, sampler: Collection[int], rows: np.ndarray, counts: np.ndarray) -> None:
        self.sampler, self.rows, self.counts = sampler, rows, counts

    def __len__(self) -> int:
        return max(1, round(len(self.sampler) * self.counts[self.rows].mean()))

    def __iter__(self) -> Iterator[int]:
        for position in self.sampler:
            row = int(self.rows[position])
            yield from [row] * self.counts[row]


class _WithRows(Dataset):
    """Pairs each item of a subset with its row number, by which its weight is looked up."""

    def __init__(self, subset: Subset) -> None:
        self.subset = subset

    def __len__(self) -> int:
        return len(self.subset)

    def __getitem__(self, position: int) -> tuple[TensorTree, int]:
        return self.subset[position], self.subset.indices[position]


def _collate_rows(collate: Callable, items: list[tuple[TensorTree, int]]) -> tuple:
    return collate([item for item, _ in items]), [row for _, row in items]
