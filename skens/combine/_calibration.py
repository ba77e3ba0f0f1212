"""What happens to the members before they are combined, and to the result after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from skens.combine._table import Kind
from skens.transport._arrays import Array, as_type, backend_of, finfo, softmax

_SOFT_ONE = 1e-3  # how gently the odds of a score grow on as it passes 1
_CERTAIN = 1e-7  # an attribute's score is kept this far from 0 and 1


def calibrate_members(members: Any, calibration: Any, kinds: Sequence[Kind]) -> Any:
    """The members' rows, each with its floor mixed in, at its temperature."""
    settings = [as_type(calibration[k], members[0]) for k in ("floors", "temperatures", "offsets")]
    if not isinstance(members, list):
        return _calibrated(members, kinds[0], *(each[:, None, None] for each in settings))
    return [_calibrated(*own) for own in zip(members, kinds, *settings, strict=True)]


def _calibrated(values: Array, kind: Kind, floor: Any, temperature: Any, offset: Any) -> Array:
    nx = backend_of(values)
    if kind != "independent":
        return softmax(nx.log(values + floor / values.shape[-1]) / temperature)
    logits = nx.log(values + floor) - nx.log((1 - values).clip(min=0.0) + floor)
    return _sigmoid(logits / temperature + offset)


def calibrate_result(scores: Array, calibration: Any, *, exclusive: bool) -> Array:
    """The logits of the result: at its temperature, and with each target's bias."""
    nx = backend_of(scores)
    logits = nx.log(scores.clip(min=float(finfo(scores).tiny)))
    if not exclusive:  # an unbalanced barycenter may exceed 1, and must keep its order there
        rest = 1 - scores
        size = nx.sqrt(rest * rest + _SOFT_ONE**2) + nx.abs(rest)
        logits = logits - nx.log(nx.where(rest > 0, size, _SOFT_ONE**2 / size) / 2)
    temperature, bias = (as_type(calibration[name], scores) for name in ("temperature", "bias"))
    return logits / temperature + bias


def from_logits(logits: Array, *, exclusive: bool) -> Array:
    """Probabilities."""
    return softmax(logits) if exclusive else _sigmoid(logits)


def class_posterior(scores: Array, table: np.ndarray) -> Array:
    """The classes' probabilities, if the attributes are independent and `scores` are theirs."""
    nx, has = backend_of(scores), as_type(table, scores)
    present, absent = (nx.log(x.clip(min=_CERTAIN)) for x in (scores, 1 - scores))
    return softmax(present @ has + absent @ (1 - has))


def fill_unknown(members: Any, weights: Array, positions: list[Any], n_targets: int) -> list[Array]:
    """Give each multi-label member, for a target that it lacks, the mean of those that have it.

    A zero there would count as a vote against the label. `positions` holds the targets that each
    member's labels are, or None for a member with a cost of its own.
    """
    nx, spread = backend_of(weights), {}
    total = mass = 0
    for index, own in enumerate(positions):
        if own is not None:
            values = nx.zeros((len(members[index]), n_targets), type_as=weights)
            values[:, own] = members[index]
            known = as_type(np.isin(np.arange(n_targets), own), weights)
            weight = weights[:, index, None]
            total, mass, spread[index] = (
                total + weight * values,
                mass + weight * known,
                (values, known),
            )
    mean = total / nx.where(mass > 0, mass, 1.0)
    filled = {index: values + (1 - known) * mean for index, (values, known) in spread.items()}
    return [filled.get(index, member) for index, member in enumerate(members)]


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + backend_of(logits).exp(-logits.clip(-80.0, 80.0)))
