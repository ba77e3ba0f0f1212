"""Apply a net's validation split and a strategy's draw, and give the batches of each side."""

from __future__ import annotations

import contextlib
import copy
import inspect
import numbers
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, StratifiedGroupKFold
from skorch import NeuralNet
from skorch.dataset import ValidSplit
from torch.utils.data import Dataset, Subset

from skens._data._data import Data, read_data
from skens._data._hold_out import Fold, split_off
from skens._training._batches import (
    Batches,
    LoaderBatches,
    RowBatches,
    as_dataset,
    loader_options,
    needs_loader,
    subset,
)
from skens._training._plan import Plan
from skens._training._skorch import is_splitter, overridden
from skens._utils._checks import first_line

_LEAST_TRAINING_SHARE = 0.9  # of a splitter's largest training set


def make_batches(
    net: NeuralNet,
    data: Data,
    rows: np.ndarray,
    plan: Plan,
    rng: np.random.Generator,
    fold: Fold,
    *,
    stops: bool,
) -> tuple[Batches, Batches | None]:
    """The training and validation batches of a net that is given `rows` of `data`.

    A net that `stops` by itself holds out its `fold`, unless it has a `train_split`. The split
    comes before the draw, so that no row has copies on both sides.
    """
    whole = as_dataset(net, data)
    sides = split_off(data, rows, fold) if stops and not net.train_split else None
    if sides is not None and len(sides[0]) >= plan._min_rows:
        train, valid = (subset(whole, side) for side in sides)
    else:
        train, valid = _split(net, data, whole, rows, fold.number)
    kept = _rows_in(train, whole)
    if kept is None:
        if data.weights is not None or type(plan).rows is not Plan.rows:
            raise ValueError(
                "The net's train_split makes a new training set, whose rows can't be weighted or "
                "drawn. Make it return torch.utils.data.Subset of the dataset that it is given."
            )
        training = _from_elsewhere(net, data, train, training=True)
    else:
        drawn = plan.rows(_weighted(kept, data, "training"), rng)
        training = _batches(net, data, whole, drawn, training=True)
        if isinstance(training, LoaderBatches):
            training.sampled_rows = _sampled_rows(net, data, rows, kept)
    training.resample = plan._resample_batches
    if valid is None:
        return training, None
    if (held_out := _rows_in(valid, whole)) is None:
        return training, _from_elsewhere(net, data, valid, training=False)
    held_out = _weighted(held_out, data, "validation")
    return training, _batches(net, data, whole, held_out, training=False)


def _batches(
    net: NeuralNet, data: Data, whole: Dataset, rows: np.ndarray, *, training: bool
) -> Batches:
    kind = LoaderBatches if needs_loader(net, data.inputs, training=training) else RowBatches
    return kind(net, data, whole, rows, training=training)


def _from_elsewhere(net: NeuralNet, data: Data, dataset: Any, *, training: bool) -> Batches:
    """Batches of a dataset that the split made itself, such as a predefined validation set."""

    def read(classes: Any) -> Data:
        classify = data.classes is not None
        return read_data(dataset, None, classify=classify, classes=classes, whom="train_split")

    def read_once() -> tuple[Data, Any]:
        # A predefined set holds labels. What the split cuts from our dataset holds class numbers.
        if not training:
            with contextlib.suppress(ValueError):
                return read(data.classes), dataset
        return read(np.arange(data.n_outputs)), dataset

    other, _ = data.inputs.remembered(id(dataset), read_once)
    if data.inputs.is_encoded and not other.inputs.is_numeric_array:  # so it isn't cut from ours
        other.inputs.check_features(net, reset=False)
        other = replace(other, inputs=other.inputs.for_net(net))
    elif data.inputs.is_encoded:
        other.inputs.take_as_encoded()
    batches = _batches(net, other, as_dataset(net, other), np.arange(len(other)), training=training)
    batches.is_fit_data = False
    return batches


def _weighted(rows: np.ndarray, data: Data, side: str) -> np.ndarray:
    """The rows of weight above zero. The others must not even reach a batch norm."""
    rows = rows if data.weights is None else rows[data.weights[rows] > 0]
    if not len(rows):
        raise ValueError(
            f"A member has no {side} row whose sample_weight is above zero. Give more rows a "
            "weight, or change the net's train_split or the ensemble's cv."
        )
    return rows


def _sampled_rows(net: NeuralNet, data: Data, rows: np.ndarray, kept: np.ndarray) -> Any:
    """The rows that a sampler's indices stand for: the net's training set outside an ensemble."""
    options = loader_options(net, training=True)[1]
    if options.get("sampler") is None and options.get("batch_sampler") is None:
        return None
    if len(kept) == len(rows):
        return np.arange(len(data))
    if len(rows) < len(data):
        raise ValueError(
            "The net has both a sampler and a train_split, so the sampler's indices have no "
            "meaning in a fold. Set train_split=None, or use sample_weight in place of the sampler."
        )
    return kept


def _split(
    net: NeuralNet, data: Data, whole: Dataset, rows: np.ndarray, number: int
) -> tuple[Any, ...]:
    given, split = subset(whole, rows), net.train_split
    y = data.y[rows]
    groups = None if data.groups is None else data.groups[rows]
    if is_splitter(split):
        return tuple(Subset(given, side) for side in _one_of(split, rows, y, groups, number))
    if overridden(net, ["get_split_datasets"]) is None and type(split) is ValidSplit:
        stratified = split.stratified and data.task == "multiclass"
        if groups is not None and isinstance(split.cv, numbers.Real):
            splitter = group_splitter(split.cv, stratified, split.random_state)
            return tuple(Subset(given, side) for side in next(splitter.split(rows, y, groups)))
        if hasattr(split.cv, "split") and (groups is not None or not stratified):
            return tuple(Subset(given, side) for side in next(split.cv.split(rows, y, groups)))
        if split.stratified and not stratified:
            return ValidSplit(split.cv, random_state=split.random_state)(given)
    if groups is None or not split:
        return net.get_split_datasets(given, y)
    parameters = inspect.signature(split).parameters.values()
    if not any(p.name == "groups" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError(
            f"groups were given, but the net's train_split={split!r} takes none. Give it a "
            "groups argument, or use skorch.dataset.ValidSplit."
        )
    return net.get_split_datasets(given, y, groups=groups)


def _one_of(splitter: Any, rows: np.ndarray, y: Any, groups: Any, number: int) -> tuple[Any, ...]:
    """Members take the splits in turn, from the last, and pass over those with few training rows.

    Otherwise most members of a `TimeSeriesSplit` would know only the distant past.
    """
    try:
        splits = list(copy.deepcopy(splitter).split(rows, y, groups))[::-1]
    except ValueError as error:
        raise ValueError(
            f"train_split={splitter!r:.80} can't split these {len(rows)} rows: "
            f"{first_line(error).rstrip('.')}. Give a splitter that suits the data."
        ) from error
    most = max(len(train) for train, _ in splits)
    full = [sides for sides in splits if len(sides[0]) >= _LEAST_TRAINING_SHARE * most]
    return tuple(full[number % len(full)])


def group_splitter(size: Any, stratified: bool, random_state: Any) -> Any:
    """The splitter that keeps groups whole, for a number of folds or a share to hold out."""
    if not float(size).is_integer():
        return GroupShuffleSplit(1, test_size=size, random_state=random_state)
    return (StratifiedGroupKFold if stratified else GroupKFold)(int(size))


def _rows_in(dataset: Any, whole: Any) -> np.ndarray | None:
    """The rows of `whole` behind nested subsets, or None for another dataset."""
    if dataset is whole:
        return np.arange(len(dataset))
    if type(dataset) is not Subset or (outer := _rows_in(dataset.dataset, whole)) is None:
        return None
    return outer[np.asarray(dataset.indices, dtype=np.intp)]
