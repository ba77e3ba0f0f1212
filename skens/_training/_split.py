"""Make a net's training and validation batches, from its `train_split` and the plan's rows."""

from __future__ import annotations

import contextlib
import copy
import inspect
import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.model_selection import (
    BaseCrossValidator,
    GroupKFold,
    GroupShuffleSplit,
    StratifiedGroupKFold,
)
from skorch import NeuralNet
from skorch.dataset import ValidSplit
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from skens._data._data import Data, read_data
from skens._data._hold_out import Fold, split_off
from skens._data._loaders import Collated, open_loader, picks_rows, reading_options, stream_error
from skens._table._frames import is_numeric_array
from skens._training._batches import Batches, RowBatches, loader_options, needs_loader
from skens._training._datasets import as_dataset, check_given_loader
from skens._training._loading import DatasetBatches, IteratorBatches, LoaderBatches, StreamBatches
from skens._training._plan import Plan
from skens._training._skorch import is_splitter, overridden
from skens._utils._checks import first_line
from skens._utils._typing import RandomStateLike

_MIN_TRAINING_FRACTION = 0.9  # of a splitter's largest training set


def make_batches(
    net: NeuralNet,
    data: Data,
    rows: np.ndarray,
    plan: Plan,
    rng: np.random.Generator,
    fold: Fold,
    *,
    sides: tuple[np.ndarray, np.ndarray] | None,
    stops: bool,
    shared: bool,
) -> tuple[Batches, Batches | None]:
    """Return the training and validation batches of a net that is given `rows` of `data`.

    `sides` are its training and validation rows, where the caller has chosen them. Otherwise a net
    that `stops` early by default holds out its `fold`, unless it has a `train_split`. The split
    comes before the plan draws its rows, so that no row has copies on both sides. With `shared`
    batches, the draw becomes a weight on each row.
    """
    is_stream, whole = data.inputs.is_stream, as_dataset(net, data, training=True)
    if is_stream and len(rows) < len(data):
        raise stream_error(
            "holding rows out for cv, stacking, a combiner that learns or n_iter_no_change",
            "Use an ensemble without those",
        )
    if sides is None and stops and not net.train_split:
        sides = split_off(data, rows, fold)
    if sides is not None and len(sides[0]) >= plan._min_rows:
        train, valid = _subsets(whole, *sides)
    else:
        train, valid = _split(net, data, whole, rows, fold.number)
    if (kept := _rows_in(train, whole)) is not None:
        if is_stream and len(kept) < len(data):
            raise stream_error(
                "the net's train_split",
                "Set train_split=None, or to skorch.helper.predefined_split(validation_set)",
            )
        drawn = plan.rows(usable := _nonzero_rows(kept, data, "training"), rng)
        if is_stream and not np.array_equal(np.sort(drawn), kept):
            raise stream_error(
                "drawing each member's rows", "Use voting, or bagging with resample='batch'"
            )
        training = _batches(net, data, whole, usable if shared else drawn, training=True)
        if shared:
            training.weigh_draw(drawn)
        if isinstance(training, LoaderBatches):
            training.sampled_rows = _sampled_rows(training, rows, kept)
    elif data.weights is None and type(plan).rows is Plan.rows:
        training = _external_batches(net, data, train, training=True)
    else:
        raise ValueError(
            "The net's train_split makes a new training set, whose rows can't be weighted or "
            "drawn. Make it return torch.utils.data.Subset of the dataset that it is given."
        )
    training.resample, training.shared = plan._resample_batches, shared
    if valid is None:
        return training, None
    if (held_out := _rows_in(valid, whole)) is None:
        return training, _external_batches(net, data, valid, training=False)
    held_out = _nonzero_rows(held_out, data, "validation")
    if data.inputs.training_source is not data.inputs.source:
        whole = as_dataset(net, data, training=False)
    return training, _batches(net, data, whole, held_out, training=False)


def _batches(
    net: NeuralNet, data: Data, whole: Dataset, rows: np.ndarray, *, training: bool
) -> Batches:
    loader, options = loader_options(net, data.inputs, training=training)
    is_custom = loader is not DataLoader or overridden(net, ["get_iterator"])
    kind: type[Batches] = RowBatches
    if data.inputs.is_stream:
        kind = StreamBatches
    elif is_custom or options.get("batch_size", 1) is None:
        kind = IteratorBatches
    elif needs_loader(net, data.inputs, training=training):
        kind = DatasetBatches
    return kind(net, data, whole, rows, training=training)


def _external_batches(
    net: NeuralNet, data: Data, dataset: Dataset | DataLoader, *, training: bool
) -> Batches:
    """Return batches of a dataset that the split made, such as a predefined validation set."""

    def read() -> tuple[Data, object]:  # holding the dataset keeps its id unique
        classify, X, inherited = data.classes is not None, dataset, None
        if isinstance(X, DataLoader):
            X = Collated(X) if picks_rows(open_loader(X)[1]) else X
        elif data.inputs.loader is not None and not isinstance(X, IterableDataset):
            inherited = reading_options(data.inputs.loader)
        read_as = partial(
            read_data, X, None, classify=classify, whom="train_split", loader=inherited
        )
        # A predefined set holds labels, and a copy of a part of our dataset holds class indices.
        if not training:
            with contextlib.suppress(ValueError):
                return read_as(classes=data.classes), dataset
        return read_as(classes=np.arange(data.n_outputs)), dataset

    other, _ = data.inputs.remembered(id(dataset), read)
    if data.inputs.is_encoded and is_numeric_array(other.inputs.source):  # a part of our matrix
        other.inputs.take_as_encoded()
    elif data.inputs.is_encoded:
        other.inputs.check_features(net, reset=False)
        other = replace(other, inputs=other.inputs.for_net(net))
    if isinstance(dataset, DataLoader):
        check_given_loader(net, other.inputs, training=training)
    whole = as_dataset(net, other, training=training)
    batches = _batches(net, other, whole, np.arange(len(other)), training=training)
    batches.is_fit_data = False
    return batches


def _nonzero_rows(rows: np.ndarray, data: Data, side: str) -> np.ndarray:
    """Drop the rows of weight zero, which would still affect a batch norm."""
    if not len(rows := data.nonzero_rows(rows)):
        raise ValueError(
            f"A member has no {side} row whose sample_weight is above zero. Give more rows a "
            "weight, or change the net's train_split or the ensemble's cv."
        )
    return rows


def _sampled_rows(batches: Batches, rows: np.ndarray, train: np.ndarray) -> np.ndarray | None:
    """Return the rows that a sampler indexes: all for a loader's, else the net's training set."""
    if batches.options.get("sampler") is None and batches.options.get("batch_sampler") is None:
        return None
    given = batches.data.inputs.loader or {}
    if len(train) == len(rows) or "sampler" in given or "batch_sampler" in given:
        return np.arange(len(batches.data))
    if len(rows) < len(batches.data):
        raise ValueError(
            "The net has both a sampler and a train_split, so the sampler's indices have no "
            "meaning in a fold. Set train_split=None, or use sample_weight in place of the sampler."
        )
    return train


def _split(net: NeuralNet, data: Data, whole: Dataset, rows: np.ndarray, number: int) -> Sequence:
    """Apply the net's `train_split`. Returns the training set, and the validation set or None."""
    (dataset,), split, y = _subsets(whole, rows), net.train_split, data.y[rows]
    groups = None if data.groups is None else data.groups[rows]
    if is_splitter(split):
        return _subsets(dataset, *_choose_split(split, rows, y, groups, number))
    if type(split) is ValidSplit and not overridden(net, ["get_split_datasets"]):
        # ValidSplit splits groups, hides y from most splitters, and stratifies only classes.
        cv, stratified = split.cv, split.stratified and data.task == "multiclass"
        if groups is not None and isinstance(cv, numbers.Real):
            cv = group_splitter(float(cv), stratified, split.random_state)
        if hasattr(cv, "split") and (groups is not None or not stratified):
            return _subsets(dataset, *next(cv.split(rows, y, groups)))
        if split.stratified and not stratified:
            return ValidSplit(cv, random_state=split.random_state)(dataset)
    if groups is None or not split:
        return net.get_split_datasets(dataset, y)
    parameters = inspect.signature(split).parameters.values()
    if not any(p.name == "groups" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError(
            f"groups were given, but the net's train_split={split!r} takes none. Give it a "
            "groups argument, or use skorch.dataset.ValidSplit."
        )
    return net.get_split_datasets(dataset, y, groups=groups)


def _choose_split(
    cv: BaseCrossValidator, rows: np.ndarray, y: np.ndarray, groups: np.ndarray | None, number: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return split `number`, counted from the last and skipping those with few training rows.

    Otherwise most members of a `TimeSeriesSplit` would know only the distant past.
    """
    try:
        splits = list(copy.deepcopy(cv).split(rows, y, groups))[::-1]
    except ValueError as error:
        raise ValueError(
            f"train_split={cv!r:.80} can't split these {len(rows)} rows: "
            f"{first_line(error).rstrip('.')}. Give a splitter that suits the data."
        ) from error
    largest = max(len(train) for train, _ in splits)
    large = [sides for sides in splits if len(sides[0]) >= _MIN_TRAINING_FRACTION * largest]
    return large[number % len(large)]


def group_splitter(size: float, stratified: bool, seed: RandomStateLike) -> BaseCrossValidator:
    """Return a splitter that keeps groups whole, for a number of folds or a test fraction."""
    if not float(size).is_integer():
        return GroupShuffleSplit(1, test_size=size, random_state=seed)
    return (StratifiedGroupKFold if stratified else GroupKFold)(int(size))


def _subsets(dataset: Dataset, *rows: np.ndarray) -> list[Subset]:
    return [Subset(dataset, each) for each in rows]  # type: ignore[arg-type]


def _rows_in(dataset: Dataset, whole: Dataset) -> np.ndarray | None:
    """Return the rows of `whole` that nested subsets select, or None for another dataset."""
    if dataset is whole:
        return np.arange(len(whole))  # type: ignore[arg-type]
    if type(dataset) is not Subset or (outer := _rows_in(dataset.dataset, whole)) is None:
        return None
    return outer[np.asarray(dataset.indices, dtype=np.intp)]
