"""A strategy's three choices: which rows, which loss and which schedule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from skorch import NeuralNet

from skens._training._step import Step
from skens._utils._typing import ArrayLike, TensorTree


class Schedule(NamedTuple):
    """The learning rate of every step, and the steps after which a copy of the net is kept."""

    factors: np.ndarray  # on each parameter group's own rate; training has this many steps
    keep: Collection[int] = ()  # counted from 1

    @classmethod
    def of(cls, schedule: ArrayLike | Schedule | None) -> Schedule | None:
        """Check what `Plan.schedule` returned, and wrap a plain array of factors."""
        if schedule is None or isinstance(schedule, Schedule):
            return schedule
        factors = np.asarray(schedule, dtype=np.float64)
        if (
            factors.ndim != 1
            or not len(factors)
            or not (np.isfinite(factors) & (factors >= 0)).all()
        ):
            raise ValueError(
                f"The plan's schedule returned {schedule!r:.60}. Return None, or a 1-D array with "
                "one non-negative factor on the learning rate for each training step."
            )
        return cls(factors)


class Plan:
    """How the members of an ensemble are trained: on which rows, by which loss and schedule.

    This class is ordinary training. A strategy overrides what it changes, and returns an instance
    from :meth:`BaseEnsemble.make_plan`. The same plan runs stacked and one member at a time. It is
    pickled to reach workers.

    Attributes
    ----------
    together : bool, default=False
        Set this to True on the class if one loss joins the members. They then get the same batches,
        and `loss` always sees them all on a leading axis.
    """

    together: ClassVar[bool] = False
    # The private attributes and methods are further hooks, for skens's own strategies.
    _input_gradients: ClassVar[bool] = False  # whether the loss differentiates by the input
    _paused_callbacks: ClassVar[tuple[type, ...]] = ()
    # With built-in early stopping: whether members hold out "other" rows, the "same", or none.
    _hold_out: ClassVar[Literal["other", "same"] | None] = "other"
    _resample_batches: bool = False  # whether each batch is drawn anew from its own rows

    @property
    def _min_rows(self) -> int:
        """The number of rows that `rows` must be given, which a hold-out may not go below."""
        return 1

    @property
    def _suits_any_estimator(self) -> bool:
        """Whether the plan chooses only rows, so that an estimator's own `fit` can run it."""
        plain = type(self).loss is Plan.loss and type(self).schedule is Plan.schedule
        return plain and not self._resample_batches

    @property
    def _replayable(self) -> bool:
        """Whether a CUDA graph can stand in for `loss`. A user's may count, or draw on the host."""
        return type(self).__module__.startswith("skens.")

    def _check(self, net: NeuralNet) -> None:
        """Raise if the settings of an initialized net conflict with this plan."""

    def _observe(self, all_inputs: Callable[[], Iterator[TensorTree]]) -> None:
        """Look at the training inputs, as the module gets them, before training begins."""

    def rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Choose the rows that a member trains on.

        Parameters
        ----------
        rows : ndarray of shape (n_rows,)
            Indices of the rows of `X` that are left after the member's validation split.
        rng : numpy.random.Generator
            A generator seeded for this member.

        Returns
        -------
        ndarray of shape (n_chosen,)
            Some of `rows`, which may repeat. By default all.
        """
        return rows

    def loss(self, step: Step) -> torch.Tensor:
        """Compute the loss on a training or validation batch.

        Parameters
        ----------
        step : Step
            The batch and the members' output.

        Returns
        -------
        torch.Tensor
            A scalar if `together`. Otherwise one loss for each member, in the shape of
            ``step.loss(step.output)``, which is the default.
        """
        return step.loss(step.output)

    def schedule(self, batches: int, epochs: int, lr: float) -> ArrayLike | Schedule | None:
        """Set the learning rate of every training step.

        Parameters
        ----------
        batches : int
            The number of batches in an epoch.
        epochs : int
            The net's number of epochs.
        lr : float
            The net's learning rate.

        Returns
        -------
        ndarray of shape (n_steps,) or None
            The factor on the learning rate at each step; training runs for that many steps. None,
            the default, leaves the schedule to the net.
        """
        return None


def cosine(steps: int) -> np.ndarray:
    """Half a cosine wave that starts at 1 and would reach 0 one step after its end."""
    return (np.cos(np.pi * np.arange(steps) / steps) + 1) / 2
