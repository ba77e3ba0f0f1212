"""A net's batches: indexed straight from arrays where possible, and else from its data loader."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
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
from skens._utils._typing import TensorTree

_PLAIN_OPTIONS = {"batch_size", "shuffle", "drop_last"}
_GATHERED_VALUES = 2**19  # at a time on a CPU, where they should stay in the cache
_GATHERED_DEVICE_VALUES = 2**24
_PROBE_ROWS = 7  # on which a module is run before it trains


class Batch(NamedTuple):
    """One batch. In a stack, every field has a leading axis of members."""

    X: TensorTree
    y: TensorTree
    weights: torch.Tensor | None = None  # of mean 1 over the member's rows
    rows: np.ndarray | None = None  # set if X is exactly these rows of the data given to fit


def loader_options(net: NeuralNet, *, training: bool) -> tuple[Callable, dict[str, Any]]:
    """Return the class and the keyword arguments of the net's data loader."""
    name = "iterator_train" if training else "iterator_valid"
    options = dict(net.get_params_for(name))
    if "batch_sampler" not in options:
        options.setdefault("batch_size", getattr(net, "batch_size_", net.batch_size))
    return getattr(net, name), options


def needs_loader(net: NeuralNet, inputs: Inputs, *, training: bool) -> str | None:
    """Return why the batches must come from the net's data loader, or None."""
    name = "iterator_train" if training else "iterator_valid"
    if inputs.is_dataset:
        return f"X is a {type(inputs.source).__name__}, which is read through the net's loader"
    if method := overridden(net, ("get_iterator", "get_dataset")):
        return f"the net overrides {method}"
    if net.dataset is not SkorchDataset or net.get_params_for("dataset"):
        return "the net has a dataset class of its own"
    if getattr(net, name) is not DataLoader:
        return f"the net has an {name} of its own"
    if extra := net.get_params_for(name).keys() - _PLAIN_OPTIONS:
        return f"the net sets {name}__{min(extra)}"
    return None


def customizes_loader(net: NeuralNet, *options: str) -> bool:
    """Return whether the net has a custom data loader, or sets one of `options` on torch's."""
    names = ("iterator_train", "iterator_valid")
    given = [net.get_params_for(name).get(option) for name in names for option in options]
    return (
        bool(overridden(net, ["get_iterator"]))
        or any(getattr(net, name) is not DataLoader for name in names)
        or any(value is not None and value is not False for value in given)
    )


def make_loader(net: NeuralNet, dataset: Dataset, options: dict, *, training: bool) -> Iterable:
    """Create the net's data loader with `options`, or call its overridden `get_iterator`."""
    if overridden(net, ["get_iterator"]):
        return net.get_iterator(dataset, training=training)
    return (net.iterator_train if training else net.iterator_valid)(dataset, **options)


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


def as_dataset(net: NeuralNet, data: Data) -> Dataset:
    """Return all of `data` as the dataset that the net's split, loader and callbacks get."""
    inputs = data.inputs
    if not inputs.is_dataset:
        return net.get_dataset(inputs.for_dataset(), data.y)
    # Augmentation may change a regression target along with its input.
    keep_targets = data.task == "regression" and has_targets(inputs.source)
    return Pairs(inputs.source, data.y, keep_targets=keep_targets)


class Batches(ABC):
    """The training or validation batches of one net, over some `rows` of `data`."""

    resample = False  # whether to draw with replacement inside each batch
    is_fit_data = True  # False for a dataset that `train_split` made, such as a predefined one

    def __init__(
        self, net: NeuralNet, data: Data, whole: Dataset, rows: np.ndarray, *, training: bool
    ) -> None:
        self.net, self.data, self.rows, self.training = net, data, rows, training
        self.whole, self.dataset = whole, Subset(whole, rows)  # type: ignore[arg-type]
        self.loader, self.options = loader_options(net, training=training)
        if self.options.get("batch_size") == -1:
            self.options["batch_size"] = len(rows)
        self._weight_scale = 1.0 if data.weights is None else 1 / data.weights[rows].mean()

    def start(self, head: Head, cast: Cast, y_type: torch.dtype, rng: np.random.Generator) -> None:
        """Set the shapes and dtypes of the batches, and the generator that shuffles them."""
        self.head, self.cast, self.y_type, self.rng = head, cast, y_type, rng

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abstractmethod
    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        """Yield the inputs of `rows`, in order, in batches of `size`."""

    @property
    def has_custom_loader(self) -> bool:
        """Whether the user's code makes the batches, so that `sample` can't choose their rows."""
        return self.loader is not DataLoader or bool(overridden(self.net, ["get_iterator"]))

    def sample(self, size: int = _PROBE_ROWS) -> TensorTree:
        """Return the inputs of ``data.spaced_rows(size)``, in their original dtypes."""
        return next(self._inputs(self.data.spaced_rows(size), size, Cast()))

    def all_inputs(self) -> Iterator[TensorTree]:
        """Yield the inputs of all rows of non-zero weight, as the module gets them."""
        return self._inputs(self.data.nonzero_rows(), self.options.get("batch_size", 1), self.cast)

    def row_weights(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the sample weights of `rows`, scaled to a mean of 1 over all the member's rows."""
        return None if self.data.weights is None else self.data.weights[rows] * self._weight_scale

    def _to_device(self, weights: np.ndarray | None) -> torch.Tensor | None:
        if weights is None:
            return None
        return send(torch.from_numpy(weights), self.cast.device, self.cast.float_type)


class RowBatches(Batches):
    """Batches indexed from arrays. Their order is the same in a stack as for a single net."""

    @cached_property
    def bounds(self) -> list[tuple[int, int]]:
        """The start and end of each batch in the result of `order`."""
        n_rows, size = len(self.rows), self.options["batch_size"]
        ends = list(range(size, n_rows + 1, size))
        if n_rows % size and not self.options.get("drop_last"):
            has_norm = any("BatchNorm" in type(m).__name__ for m in self.net.module_.modules())
            # A last row that the module can't take alone joins the batch before it.
            merge = n_rows % size == 1 and (self.head.squeezes or (self.training and has_norm))
            ends = [*(ends[:-1] if merge else ends), n_rows]
        return list(itertools.pairwise([0, *ends]))

    def __len__(self) -> int:
        return len(self.bounds)

    def order(self) -> np.ndarray:
        """Draw the rows of one epoch."""
        rows = self.rng.permutation(self.rows) if self.options.get("shuffle") else self.rows
        if self.resample:
            rows = np.concatenate([self.rng.choice(rows[a:b], b - a) for a, b in self.bounds])
        return rows

    @cached_property
    def _targets(self) -> torch.Tensor:
        """All targets on the device. Members with the same head and dtype share the tensor."""
        y, device = self.data.y, self.cast.device

        def moved() -> tuple[torch.Tensor, np.ndarray]:
            targets = self.head.target(to_tensor(y), (len(y),), self.y_type)
            return send(targets, device), y  # holding y keeps its id unique

        return self.data.inputs.remembered((id(y), self.head, self.y_type, device), moved)[0]

    def take(self, rows: np.ndarray, weights: np.ndarray | None) -> Batch:
        """Return the batch of `rows`, an array of any shape."""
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

    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        for start in range(0, len(rows), size):
            yield self.data.inputs.take(rows[start : start + size], cast, keep=bool(cast.kinds))


def stacked_batches(members: Sequence[RowBatches]) -> Iterator[Batch]:
    """Yield an epoch's batches with a member axis. Each member has its own rows and weights."""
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
    """Batches from the net's data loader, with its sampler, workers and collate function."""

    sampled_rows: np.ndarray | None = None  # the rows that a sampler's indices refer to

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
            options["sampler"] = _RepeatingSampler(options["sampler"], self.sampled_rows, counts)
            dataset = Subset(self.whole, range(len(self.data)))
        if self.data.weights is None:
            return make_loader(self.net, dataset, options, training=self.training)
        if custom or not (isinstance(self.loader, type) and issubclass(self.loader, DataLoader)):
            raise ValueError(
                "sample_weight and class_weight can't follow their rows through the net's own "
                "iterator. Use a DataLoader with iterator_train__* options, or leave them out."
            )
        options["collate_fn"] = partial(_collate_rows, options.get("collate_fn") or default_collate)
        return self.loader(_WithRows(dataset), **options)

    def __len__(self) -> int:
        try:
            return len(self._batches)
        except TypeError:
            return -(-len(self.rows) // self.options.get("batch_size", 1))

    def __iter__(self) -> Iterator[Batch]:
        batches = self._batches
        if isinstance(batches, Iterator):  # a generator lasts for one epoch
            del self._batches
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

    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        if self.has_custom_loader:
            batches = make_loader(self.net, self.dataset, self.options, training=self.training)
        else:
            dataset = Subset(self.whole, rows.tolist())
            batches = DataLoader(dataset, size, collate_fn=self.options.get("collate_fn"))
        return (cast(as_tensors(unpack_data(batch)[0])) for batch in batches)


def as_tensors(values: object) -> TensorTree:
    """Convert the arrays in a data loader's output to tensors."""
    if isinstance(values, dict):
        return {key: as_tensors(value) for key, value in values.items()}
    return torch.as_tensor(values) if isinstance(values, np.ndarray) else values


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
