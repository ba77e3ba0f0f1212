"""Apply a tuned calibration: to the members before they are combined, and to the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skens._utils._typing import Array
from skens.combine._table import Blocks, Kind
from skens.transport._arrays import as_type, backend_of, finfo, softmax

_SOFT_ONE = 1e-3  # width of the smooth step by which a score's odds keep growing past 1


def calibrate_members(
    members: Blocks, calibration: Mapping[str, Array], kinds: Sequence[Kind]
) -> Blocks:
    """Add each member's floor to its probabilities, and apply its temperature."""
    settings = [as_type(calibration[k], members[0]) for k in ("floors", "temperatures", "offsets")]
    if not isinstance(members, list):
        return _calibrated(members, kinds[0], *(each[:, None, None] for each in settings))
    return [_calibrated(*member) for member in zip(members, kinds, *settings, strict=True)]


def _calibrated(
    values: Array, kind: Kind, floor: Array, temperature: Array, offset: Array
) -> Array:
    nx = backend_of(values)
    if kind != "independent":
        return softmax(nx.log(values + floor / values.shape[-1]) / temperature)
    logits = nx.log(values + floor) - nx.log((1 - values).clip(min=0.0) + floor)
    return _sigmoid(logits / temperature + offset)


def calibrate_result(scores: Array, calibration: Mapping[str, Array], *, exclusive: bool) -> Array:
    """The logits of the combined scores, divided by the temperature, plus each target's bias."""
    nx = backend_of(scores)
    logits = nx.log(scores.clip(min=float(finfo(scores).tiny)))
    if not exclusive:  # an unbalanced barycenter may exceed 1, and must keep its order there
        rest = 1 - scores
        size = nx.sqrt(rest * rest + _SOFT_ONE**2) + nx.abs(rest)
        logits = logits - nx.log(nx.where(rest > 0, size, _SOFT_ONE**2 / size) / 2)
    temperature, bias = (as_type(calibration[name], scores) for name in ("temperature", "bias"))
    return logits / temperature + bias


def from_logits(logits: Array, *, exclusive: bool) -> Array:
    """The softmax of the logits, or their sigmoid for a multi-label task."""
    return softmax(logits) if exclusive else _sigmoid(logits)


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + backend_of(logits).exp(-logits.clip(-80.0, 80.0)))
