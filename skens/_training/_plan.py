"""A strategy's three choices: which rows, which loss and which schedule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from skorch import NeuralNet

from skens._training._step import Step


class Schedule(NamedTuple):
    """The learning rate of every step, and the steps after which a copy of the net is kept."""

    factors: np.ndarray  # on each parameter group's own rate; training has this many steps
    keep: Collection[int] = ()  # counted from 1


class Plan:
    """Plain training. A strategy overrides what it changes, and both training paths run it."""

    together: ClassVar[bool] = False  # whether one loss joins the members, on the same batch
    input_gradients: ClassVar[bool] = False  # whether the loss differentiates by the input
    paused_callbacks: ClassVar[tuple[type, ...]] = ()
    # For nets that stop by themselves: whether members hold out "other" rows, the "same", or none.
    hold_out: ClassVar[Literal["other", "same"] | None] = "other"
    resample_batches: bool = False  # whether each batch is drawn anew from its own rows

    @property
    def least_rows(self) -> int:
        """The number of rows that `rows` must be given, which a hold-out may not go below."""
        return 1

    @property
    def suits_any_estimator(self) -> bool:
        """Whether the plan chooses only rows, so that an estimator's own `fit` can run it."""
        plain = type(self).loss is Plan.loss and type(self).schedule is Plan.schedule
        return plain and not self.resample_batches

    def check(self, net: NeuralNet) -> None:
        """Refuse an initialised net whose settings fight this plan."""

    def observe(self, all_inputs: Callable[[], Iterator[Any]]) -> None:
        """Look at the training inputs, as the module gets them, before training begins."""

    def rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The rows that a member trains on, out of those that its validation split leaves."""
        return rows

    def loss(self, step: Step) -> torch.Tensor:
        """Each member's loss on a batch; if `together`, the one loss of them all."""
        return step.loss(step.output)

    def schedule(self, batches: int, epochs: int, lr: float) -> Schedule | None:
        """The schedule for a net with these settings, or None to leave it to the net."""
        return None


def cosine(steps: int) -> np.ndarray:
    """Half a cosine wave that starts at 1 and would reach 0 one step after its end."""
    return (np.cos(np.pi * np.arange(steps) / steps) + 1) / 2
