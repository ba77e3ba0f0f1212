"""A net's batches, and those among them that are indexed straight from arrays."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from skorch import NeuralNet
from skorch.dataset import Dataset as SkorchDataset
from torch.utils.data import DataLoader, Dataset, Subset

from skens._data._data import Data
from skens._data._inputs import Inputs, to_tensor
from skens._data._loaders import reading_options
from skens._training._head import Head
from skens._training._skorch import overridden
from skens._utils._seeds import derive
from skens._utils._tensors import Cast, map_tensors, send
from skens._utils._typing import TensorTree

_PLAIN_OPTIONS = {"batch_size", "shuffle", "drop_last"}
_GATHERED_VALUES = 2**19  # at a time on a CPU, where they should stay in the cache
_GATHERED_DEVICE_VALUES = 2**24
PROBE_ROWS = 7  # on which a module is run before it trains


class Batch(NamedTuple):
    """One batch. In a stack, every field has a leading axis of members."""

    X: TensorTree
    y: TensorTree
    weights: torch.Tensor | None = None  # of mean 1 over the member's rows
    rows: np.ndarray | None = None  # set if X is exactly these rows of the data given to fit


def loader_options(
    net: NeuralNet, inputs: Inputs | None = None, *, training: bool
) -> tuple[Callable, dict[str, Any]]:
    """Return the class and the keyword arguments of the net's data loader for `inputs`.

    If they came in a DataLoader, its options hold in training, and are the defaults elsewhere.
    """
    name = "iterator_train" if training else "iterator_valid"
    options = dict(net.get_params_for(name))
    if inputs is not None and (given := inputs.loader) is not None:
        options = {**options, **given} if training else {**reading_options(given), **options}
    if "batch_sampler" not in options:
        options.setdefault("batch_size", getattr(net, "batch_size_", net.batch_size))
    return getattr(net, name), options


def needs_loader(net: NeuralNet, inputs: Inputs, *, training: bool) -> bool:
    """Return whether the batches must come from a data loader."""
    if inputs.is_dataset or inputs.is_batch:
        return inputs.is_dataset
    loader, options = loader_options(net, inputs, training=training)
    return bool(
        overridden(net, ("get_iterator", "get_dataset"))
        or net.dataset is not SkorchDataset
        or net.get_params_for("dataset")
        or loader is not DataLoader
        or options.keys() - _PLAIN_OPTIONS
    )


def customizes_loader(net: NeuralNet, *options: str) -> bool:
    """Return whether the net has a custom data loader, or sets one of `options` on torch's."""
    names = ("iterator_train", "iterator_valid")
    given = [net.get_params_for(name).get(option) for name in names for option in options]
    return (
        bool(overridden(net, ["get_iterator"]))
        or any(getattr(net, name) is not DataLoader for name in names)
        or any(value is not None and value is not False for value in given)
    )


class Batches(ABC):
    """The training or validation batches of one net, over some `rows` of `data`.

    Members whose batches are `shared` draw the same ones, from the same `seed`.
    """

    resample = False  # whether to draw with replacement inside each batch
    is_fit_data = True  # False for a dataset that `train_split` made, such as a predefined one
    has_custom_loader = False  # whether the user's code chooses the rows, even those of `sample`
    seed, shared = 0, False

    def __init__(
        self, net: NeuralNet, data: Data, whole: Dataset, rows: np.ndarray, *, training: bool
    ) -> None:
        self.net, self.data, self.rows, self.training = net, data, rows, training
        self.whole, self.dataset = whole, Subset(whole, rows)  # type: ignore[arg-type]
        self.loader, self.options = loader_options(net, data.inputs, training=training)
        if self.options.get("batch_size") == -1:
            self.options["batch_size"] = len(rows)
        self.drawn, self.weights = rows, data.weights

    def weigh_draw(self, drawn: np.ndarray) -> None:
        """Count each of `rows` as often as it is in `drawn`, by its weight in the loss."""
        self.drawn, counts = drawn, np.bincount(drawn, minlength=len(self.data))
        if (counts[self.rows] != 1).any():
            self.weights = counts * (1.0 if self.weights is None else self.weights)

    def start(self, head: Head, cast: Cast, y_type: torch.dtype, rng: np.random.Generator) -> None:
        """Set the shapes and dtypes of the batches, and the member's own generator."""
        self.head, self.cast, self.y_type, self.rng = head, cast, y_type, rng
        self._weight_scale = 1.0 if self.weights is None else 1 / self.weights[self.rows].mean()

    @property
    def key(self) -> Hashable:
        """What is equal for members that load the same batches, if their nets' loaders agree."""
        return None

    @property
    def sizes(self) -> Hashable:
        """What is equal for members whose batches have the same numbers of rows."""
        return tuple(self.bounds)

    @property
    def epoch_seed(self) -> int:
        """The seed of the current epoch's batches. It needs no place in a checkpoint."""
        return derive(self.seed, len(self.net.history))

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

    def order(self) -> np.ndarray:
        """Draw the rows of one epoch."""
        if not self.options.get("shuffle"):
            return self.rows
        rng = np.random.default_rng(self.epoch_seed) if self.shared else self.rng
        return rng.permutation(self.rows)

    def __len__(self) -> int:
        return len(self.bounds)

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abstractmethod
    def _inputs(self, rows: np.ndarray, size: int, cast: Cast) -> Iterator[TensorTree]:
        """Yield the inputs of `rows`, in order, in batches of `size`."""

    def sample(self, size: int = PROBE_ROWS) -> TensorTree:
        """Return the inputs of ``data.spaced_rows(size)``, in their original dtypes."""
        return next(self._inputs(self.data.spaced_rows(size), size, Cast()))

    def all_inputs(self) -> Iterator[TensorTree]:
        """Yield the inputs of all rows of non-zero weight, as the module gets them."""
        return self._inputs(self.data.nonzero_rows(), self.options.get("batch_size", 1), self.cast)

    def row_weights(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the sample weights of `rows`, scaled to a mean of 1 over all the member's rows."""
        return None if self.weights is None else self.weights[rows] * self._weight_scale

    def _to_device(self, weights: np.ndarray | None) -> torch.Tensor | None:
        if weights is None:
            return None
        return send(torch.from_numpy(weights), self.cast.device, self.cast.float_type)


class RowBatches(Batches):
    """Batches indexed from arrays. Their order is the same in a stack as for a single net."""

    def order(self) -> np.ndarray:
        """Draw the rows of one epoch."""
        rows = super().order()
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
    if any(member.weights is not None for member in members):
        weights = np.ones(orders.shape)
        for index, member in enumerate(members):
            if member.weights is not None:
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
