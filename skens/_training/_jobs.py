"""The input and the output of the `Trainer`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from sklearn.base import BaseEstimator
from skorch import NeuralNet

from skens._data._hold_out import Fold
from skens._training._plan import Plan

#: Why a job of a search ended before its schedule or its early stopping ended it.
Status = Literal["diverged", "pruned", "stopped"]


class Search(NamedTuple):
    """Marks jobs as folds of settings that compete. Such jobs may be pruned, and may fail."""

    deadline: float = math.inf  # as `time.time` gives it
    needs_result: bool = False  # whether a task's first setting must train, even after the deadline
    prediction_share: float = 0.0  # rows that are predicted afterwards, for each training row


@dataclass(eq=False)
class Job:
    """One estimator to train."""

    name: str  # for messages
    estimator: BaseEstimator
    seed: int
    plan: Plan = field(default_factory=Plan)
    rows: np.ndarray | None = None  # the rows that it may see; by default all
    resume: bool = False  # whether the estimator is fitted, and continues from there
    partial: bool = False  # whether this is a `partial_fit`
    reinitialize: Callable[[torch.nn.Module], None] | None = None  # applied to a new module
    precision: str | None = None  # as `check_precision` returns it
    device: str | torch.device | None = None  # by default the net's own
    index: int = 0  # of the member in the ensemble
    fold: int | None = None  # of the ensemble's cv
    hold_out: Fold | None = None  # the validation rows, if the net uses built-in early stopping
    loader: int = 0  # jobs with the same number have nets whose loaders are set alike
    shared_seed: int | None = None  # jobs with the same one have the same batches
    split: tuple[np.ndarray, np.ndarray] | None = None  # training and validation rows, if given
    search: Search | None = None
    loss: str = ""  # jobs of a search with the same one have losses that can be compared

    @property
    def kind(self) -> str:
        """The name of a net's module, or of another estimator. Other kinds are never stacked."""
        part = getattr(self.estimator, "module", self.estimator)
        return getattr(part, "__qualname__", type(part).__qualname__)

    @property
    def file(self) -> str:
        """A name that any file system accepts."""
        return f"member{self.index}" + ("" if self.fold is None else f"-fold{self.fold}")


class Result(NamedTuple):
    """The result of a job."""

    estimator: BaseEstimator  # the job's own, or a copy that came back from a worker
    samples: np.ndarray | None = None  # the training rows, if the plan drew them
    snapshots: tuple[NeuralNet, ...] = ()  # the copies that the plan's schedule asked for
    fallback_reason: str | None = None  # why it was not stacked
    fraction_done: float = 0.0  # less than 1 only after Ctrl-C or at a time limit
    status: Status | None = None
    seconds: float = 0.0  # its share of the time that its group trained
    error: Exception | None = None  # which ended the task, in a search
