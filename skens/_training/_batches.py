"""A net's batches: by indexing arrays where that equals its loader's work, else by its loader."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from skorch import NeuralNet
from skorch.dataset import Dataset as SkorchDataset
from skorch.dataset import get_len, unpack_data
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from skens._data._data import Data, has_targets
from skens._data._inputs import Inputs, to_tensor
from skens._training._head import Head
from skens._training._skorch import overridden
from skens._utils._tensors import Cast, map_tensors, send

_PLAIN_OPTIONS = {"batch_size", "shuffle", "drop_last"}
_GATHERED_VALUES = 2**19  # at a time on a CPU, where they should stay in the cache
_GATHERED_DEVICE_VALUES = 2**24
_PROBE_ROWS = 7  # on which a module is tried before it trains


class Batch(NamedTuple):
    """Some rows. On the stacked path every field has a leading axis of members."""

    X: Any
    y: Any
    weights: torch.Tensor | None = None  # of mean 1 over the member's rows
    rows: np.ndarray | None = None  # set if X is exactly these rows of the data given to fit


def loader_options(net: NeuralNet, *, training: bool) -> tuple[Any, dict[str, Any]]:
    """The class and arguments of the net's loader."""
    name = "iterator_train" if training else "iterator_valid"
    options = dict(net.get_params_for(name))
    if "batch_sampler" not in options:
        options.setdefault("batch_size", getattr(net, "batch_size_", net.batch_size))
    return getattr(net, name), options


def needs_loader(net: NeuralNet, inputs: Inputs, *, training: bool) -> str | None:
    """Why the batches must come from the net's own loader, or None."""
    name = "iterator_train" if training else "iterator_valid"
    loader, options = loader_options(net, training=training)
    if inputs.is_dataset:
        return f"X is a {type(inputs.source).__name__}, which is read through the net's loader"
    if method := overridden(net, ("get_iterator", "get_dataset")):
        return f"the net overrides {method}"
    if net.dataset is not SkorchDataset or net.get_params_for("dataset"):
        return "the net has a dataset class of its own"
    if loader is not DataLoader:
        return f"the net has an {name} of its own"
    if extra := sorted(set(options) - _PLAIN_OPTIONS):
        return f"the net sets {name}__{extra[0]}"
    return None


def _sets_loader(net: NeuralNet, *options: str) -> bool:
    """Whether the net has a loader of its own, or gives one of these options to torch's."""
    names = ("iterator_train", "iterator_valid")
    given = [net.get_params_for(name).get(option) for name in names for option in options]
    return (
        bool(overridden(net, ["get_iterator"]))
        or any(getattr(net, name) is not DataLoader for name in names)
        or any(value is not None and value is not False for value in given)
    )


def changes_rows(net: NeuralNet) -> bool:
    """Whether the user's code may change a row of X on its way to the module."""
    own_dataset = net.dataset is not SkorchDataset or overridden(net, ["get_dataset"])
    return bool(own_dataset) or _sets_loader(net, "collate_fn")


def picks_rows(net: NeuralNet) -> bool:
    """Whether the user's settings or code choose the rows that make up the batches."""
    own_split = overridden(net, ["get_split_datasets"])
    return bool(own_split) or _sets_loader(net, "sampler", "batch_sampler", "drop_last")


class Pairs(Dataset):
    """A user's dataset, with targets in the form that the net trains on."""

    def __init__(self, dataset: Any, y: np.ndarray | None, *, own_targets: bool = False) -> None:
        self.items, self.targets, self.own_targets = dataset, y, own_targets

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        item = self.items[int(row)]
        if self.own_targets:
            return item
        x = item[0] if isinstance(item, list | tuple) and len(item) <= 2 else item
        return x, 0 if self.targets is None else self.targets[row]


def subset(dataset: Dataset, rows: Any) -> Subset:
    """Some rows of a dataset. They stay an array, which is far smaller than a list."""
    return Subset(dataset, rows)


def as_dataset(net: NeuralNet, data: Data) -> Dataset:
    """All of `data`, as the dataset that the net's split, loader and callbacks are given."""
    inputs = data.inputs
    if not inputs.is_dataset:
        return net.get_dataset(inputs.for_dataset(), data.y)
    # Augmentation may move a regression target along with its input.
    own_targets = data.task == "regression" and has_targets(inputs.source)
    return Pairs(inputs.source, data.y, own_targets=own_targets)


class Batches(ABC):
    """The training or validation batches of one net, over some `rows` of `data`."""

    def __init__(
        self, net: NeuralNet, data: Data, dataset: Dataset, rows: np.ndarray, *, training: bool
    ) -> None:
        self.net, self.data, self.rows, self.training = net, data, rows, training
        self.whole, self.dataset = dataset, subset(dataset, rows)
        self.loader, self.options = loader_options(net, training=training)
        if self.options.get("batch_size") == -1:
            self.options["batch_size"] = len(rows)
        self._weight_scale = 1.0 if data.weights is None else 1 / data.weights[rows].mean()
        self.resample = False  # whether to draw with replacement inside each batch
        self.is_fit_data = True  # False for a validation set from elsewhere

    def start(self, head: Head, cast: Cast, y_type: torch.dtype, rng: np.random.Generator) -> None:
        """Set the form of the batches, and the generator of their order."""
        self.head, self.cast, self.y_type, self.rng = head, cast, y_type, rng

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abstractmethod
    def sample(self, size: int = _PROBE_ROWS) -> Any:
        """The inputs of some rows as tensors in their own types, the same for every member."""

    @abstractmethod
    def all_inputs(self) -> Iterator[Any]:
        """The inputs of all rows with a weight, in batches, as the module gets them."""

    def spread(self, size: int) -> np.ndarray:
        """The rows that `sample` takes: evenly spread over those with a weight."""
        weights = self.data.weights
        rows = np.arange(len(self.data)) if weights is None else np.flatnonzero(weights)
        return rows[np.linspace(0, len(rows) - 1, min(size, len(rows))).astype(int)]

    def row_weights(self, rows: np.ndarray) -> np.ndarray | None:
        """The sample weights of some rows, scaled to a mean of 1 over all the member's rows."""
        return None if self.data.weights is None else self.data.weights[rows] * self._weight_scale

    def _to_device(self, weights: np.ndarray | None) -> torch.Tensor | None:
        if weights is None:
            return None
        return send(torch.from_numpy(weights), self.cast.device, self.cast.float_type)


class RowBatches(Batches):
    """Batches taken straight from arrays, which both training paths draw in the same order."""

    @cached_property
    def bounds(self) -> list[tuple[int, int]]:
        """Where each batch starts and ends in an epoch's order."""
        n_rows, size = len(self.rows), self.options["batch_size"]
        ends = list(range(size, n_rows + 1, size))
        if n_rows % size and not self.options.get("drop_last"):
            normalised = any("BatchNorm" in type(m).__name__ for m in self.net.module_.modules())
            # A last row that the module can't take alone joins the batch before it.
            lone = n_rows % size == 1 and (self.head.squeezes or (self.training and normalised))
            ends = [*(ends[:-1] if lone else ends), n_rows]
        return list(zip([0, *ends], ends, strict=False))

    def __len__(self) -> int:
        return len(self.bounds)

    def order(self) -> np.ndarray:
        """The rows of one epoch."""
        rows = self.rng.permutation(self.rows) if self.options.get("shuffle") else self.rows
        if self.resample:
            rows = np.concatenate([self.rng.choice(rows[a:b], b - a) for a, b in self.bounds])
        return rows

    @cached_property
    def _targets(self) -> torch.Tensor:
        """All targets on the device, in one copy for the members that want them alike."""
        y, device = self.data.y, self.cast.device

        def moved() -> tuple[torch.Tensor, np.ndarray]:
            targets = self.head.target(to_tensor(y), (len(y),), self.y_type)
            return send(targets, device), y  # which keeps its id from being used again

        return self.data.inputs.remembered((id(y), self.head, self.y_type, device), moved)[0]

    def take(self, rows: np.ndarray, weights: np.ndarray | None) -> Batch:
        """The batch of `rows`, which may have further leading axes."""
        y = self._targets.index_select(0, send(torch.from_numpy(rows.ravel()), self.cast.device))
        return Batch(
            self.data.inputs.take(rows, self.cast),
            y.view(*rows.shape, *y.shape[1:]),
            self._to_device(weights),
            rows if self.is_fit_data else None,
        )

    def __iter__(self) -> Iterator[Batch]:
        order = self.order()
        batches = (order[start:end] for start, end in self.bounds)
        return (self.take(rows, self.row_weights(rows)) for rows in batches)

    def sample(self, size: int = _PROBE_ROWS) -> Any:
        """The inputs of a few rows."""
        as_given = Cast(None, torch.float32, "cpu")
        return self.data.inputs.take(self.spread(size), as_given, keep=False)

    def all_inputs(self) -> Iterator[Any]:
        """The inputs of all rows with a weight."""
        rows, size = self.spread(len(self.data)), self.options["batch_size"]
        for start in range(0, len(rows), size):
            yield self.data.inputs.take(rows[start : start + size], self.cast)


def stacked_batches(members: Sequence[RowBatches]) -> Iterator[Batch]:
    """An epoch's batches with a member axis. Each member has its own rows and weights."""
    lead, orders = members[0], np.stack([member.order() for member in members])
    weights = None
    if any(member.data.weights is not None for member in members):
        weights = np.ones(orders.shape)
        for index, member in enumerate(members):
            if member.data.weights is not None:
                weights[index] = member.row_weights(orders[index])
    # Small batches of one size are gathered several at a time, as (batch, member, row).
    row_size = len(members) * lead.data.inputs.row_size
    on_cpu = torch.device(lead.cast.device).type == "cpu"
    max_values = _GATHERED_VALUES if on_cpu else _GATHERED_DEVICE_VALUES
    for size, equal in itertools.groupby(lead.bounds, key=lambda ends: ends[1] - ends[0]):
        spans = list(itertools.starmap(slice, equal))
        count = max(1, max_values // (size * row_size))
        for some in (spans[first : first + count] for first in range(0, len(spans), count)):
            rows = np.stack([orders[:, span] for span in some])
            picked = None if weights is None else np.stack([weights[:, span] for span in some])
            gathered = lead.take(rows, picked)
            for index in range(len(rows)):
                tensors = map_tensors(operator.itemgetter(index), gathered[:3])
                yield Batch(*tensors, None if gathered.rows is None else rows[index])  # type: ignore[call-arg]


class LoaderBatches(Batches):
    """Batches from the net's own loader, with its sampler, workers and collate function."""

    sampled_rows: np.ndarray | None = None  # the rows that a sampler's indices stand for

    @cached_property
    def _batches(self) -> Any:
        dataset, options = self.dataset, dict(self.options)
        custom = overridden(self.net, ["get_iterator"])
        if self.sampled_rows is not None and not np.array_equal(self.sampled_rows, self.rows):
            if custom or "batch_sampler" in options:
                raise ValueError(
                    "The net's batch_sampler or get_iterator picks from all rows, but this member "
                    "trains on some of them. Set iterator_train__sampler instead."
                )
            counts = np.bincount(self.rows, minlength=len(self.data))
            options["sampler"] = _Restricted(options["sampler"], self.sampled_rows, counts)
            dataset = Subset(self.whole, range(len(self.data)))
        if self.data.weights is None:
            return self._load(dataset, options)
        if custom or not (isinstance(self.loader, type) and issubclass(self.loader, DataLoader)):
            raise ValueError(
                "sample_weight and class_weight can't follow their rows through the net's own "
                "iterator. Use a DataLoader with iterator_train__* options, or leave them out."
            )
        options["collate_fn"] = _CollateWithRows(options.get("collate_fn") or default_collate)
        return self.loader(_WithRows(dataset), **options)

    def _load(self, dataset: Dataset, options: dict[str, Any]) -> Any:
        if overridden(self.net, ["get_iterator"]):
            return self.net.get_iterator(dataset, training=self.training)
        return self.loader(dataset, **options)

    def __len__(self) -> int:
        try:
            return len(self._batches)
        except TypeError:
            return -(-len(self.rows) // self.options.get("batch_size", 1))

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self._batches, Iterator):  # a generator lasts for one epoch
            batches = vars(self).pop("_batches")
        else:
            batches = self._batches
        for loaded in batches:
            weights = None
            if self.data.weights is not None:
                loaded, rows = loaded
                weights = self._to_device(self.row_weights(np.asarray(rows)))
            X, y = unpack_data(loaded)
            X, y = self.cast(as_tensors(X)), as_tensors(y)
            if isinstance(y, torch.Tensor):
                y = send(self.head.target(y, (len(y),), self.y_type), self.cast.device)
            if self.resample:
                picks = torch.from_numpy(self.rng.integers(get_len(y), size=get_len(y)))
                picks = send(picks, self.cast.device)
                X, y, weights = map_tensors(operator.itemgetter(picks), (X, y, weights))
            yield Batch(X, y, weights)

    def sample(self, size: int = _PROBE_ROWS) -> Any:
        """The inputs of a few rows, through the net's collate function."""
        return next(self._inputs(self.spread(size), size))

    def all_inputs(self) -> Iterator[Any]:
        """The inputs of all rows with a weight."""
        rows = self.spread(len(self.data))
        return (self.cast(X) for X in self._inputs(rows, self.options.get("batch_size", 1)))

    def _inputs(self, rows: np.ndarray, size: int) -> Iterator[Any]:
        if self.loader is DataLoader and not overridden(self.net, ["get_iterator"]):
            dataset = Subset(self.whole, rows.tolist())
            batches = DataLoader(dataset, size, collate_fn=self.options.get("collate_fn"))
        else:
            batches = self._load(self.dataset, self.options)
        return (as_tensors(unpack_data(batch)[0]) for batch in batches)


def as_tensors(values: Any) -> Any:
    """What a loader gives, with arrays turned into tensors."""
    if isinstance(values, dict):
        return {key: as_tensors(value) for key, value in values.items()}
    return torch.as_tensor(values) if isinstance(values, np.ndarray) else values


class _Restricted:
    """A sampler that gives each row it picks as many times as the member holds that row."""

    def __init__(self, sampler: Any, rows: np.ndarray, counts: np.ndarray) -> None:
        self.sampler, self.rows, self.counts = sampler, rows, counts

    def __len__(self) -> int:
        return max(1, round(len(self.sampler) * self.counts[self.rows].mean()))

    def __iter__(self) -> Iterator[int]:
        for position in self.sampler:
            row = int(self.rows[position])
            yield from [row] * self.counts[row]


class _WithRows(Dataset):
    def __init__(self, subset: Subset) -> None:
        self.subset = subset

    def __len__(self) -> int:
        return len(self.subset)

    def __getitem__(self, position: int) -> tuple[Any, int]:
        return self.subset[position], self.subset.indices[position]


class _CollateWithRows(NamedTuple):
    collate: Callable[[list[Any]], Any]

    def __call__(self, items: Sequence[tuple[Any, int]]) -> tuple[Any, list[int]]:
        return self.collate([item for item, _ in items]), [row for _, row in items]
