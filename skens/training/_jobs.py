"""What is to be trained, how, and what came of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from skorch import NeuralNet

from skens.nets._hold_out import Fold
from skens.nets._plan import Plan
from skens.training._checkpoints import Folder


@dataclass(eq=False)
class Job:
    """One estimator to train, in place."""

    name: str
    estimator: Any
    kind: Any  # equal for copies of one net, which may then be stacked
    seed: int
    plan: Plan = field(default_factory=Plan)
    rows: np.ndarray | None = None  # those that it may see; by default all
    resume: bool = False
    partial: bool = False
    restart: Any = None  # what resets a new module's weights
    precision: str | None = None
    device: Any = None  # where a net trains; by default, on its own device
    index: int = 0  # of the member that it trains
    fold: int | None = None  # of the ensemble's cv
    hold_out: Fold | None = None  # the rows that it stops on, if it stops by itself

    @property
    def file(self) -> str:
        """A name that any file system takes."""
        return f"member{self.index}" + ("" if self.fold is None else f"-fold{self.fold}")

    def untrained(self) -> Trained:
        """The result of a job that Ctrl-C kept from beginning."""
        return Trained(self.estimator, None, [], None, share=0.0)


class Trained(NamedTuple):
    """The result of a job."""

    estimator: Any
    samples: np.ndarray | None  # the rows that it was trained on, if the strategy drew them
    kept: list[NeuralNet]  # the copies that its schedule kept
    reason: str | None  # why it was not stacked
    share: float = 1.0  # of its training that was done, which only Ctrl-C makes less


class Results(NamedTuple):
    """The results of some jobs, and the Ctrl-C that cut them short, if any did."""

    trained: list[Trained]
    interrupt: KeyboardInterrupt | None


@dataclass(frozen=True)
class Settings:
    """How jobs are to be trained."""

    vectorize: bool | str = False
    n_jobs: int | None = None
    devices: Sequence[Any] = ()
    reason: str | None = None  # the caller's, for not stacking them
    folder: Folder | None = None  # for checkpoints
    n_later: int = 0  # jobs like these that will follow, and need memory too
