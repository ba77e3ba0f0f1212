"""Check the parameters that hold a value for each member, or for each target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from skens._utils._checks import preview
from skens.combine import _labels
from skens.combine._label_matching import per_member
from skens.combine._layout import Member
from skens.transport._arrays import to_numpy
from skens.transport._barycenter import normalize_weights
from skens.transport._inputs import as_numbers


def checked_weights(weights: Any, members: Sequence[Member]) -> np.ndarray:
    """Validate `weights`, and return one per member, scaled to sum to 1."""
    n_members = len(members)
    if weights is None:
        return np.full(n_members, 1 / n_members)
    if hasattr(weights, "items") and list(dict(weights)) != list(range(n_members)):
        weights = per_member("weights", dict(weights), members)  # a dict or Series, by name
        if unweighted := [m.name for m, w in zip(members, weights, strict=True) if w is None]:
            raise ValueError(
                f"weights lacks the members {preview(unweighted)}. Give each a weight."
            )
    elif isinstance(weights, dict):
        weights = list(weights.values())
    values = _numbers(weights)
    if values.shape != (n_members,) or np.isnan(values).any():
        raise ValueError(
            f"weights={weights!r} is not valid for {n_members} members. Give a list with one "
            "number per member."
        )
    return normalize_weights(values[None])[0]


def checked_threshold(threshold: Any, targets: np.ndarray, *, exclusive: bool) -> np.ndarray:
    """Validate `threshold`, and return one per target."""
    given = threshold
    if hasattr(threshold, "items"):
        by_label = dict(threshold)
        if unknown := _labels.missing(list(by_label), list(targets)):
            raise ValueError(
                f"threshold has the keys {preview(unknown)}, but the labels are "
                f"{preview(targets)}. Use those."
            )
        by_key = dict(zip(_labels.keys(by_label), by_label.values(), strict=True))
        threshold = [by_key.get(key, 0.5) for key in _labels.keys(targets)]
    values = _numbers(threshold)
    if values.shape not in ((), targets.shape) or not ((values >= 0) & (values < 1)).all():
        raise ValueError(
            f"threshold={given!r:.60} is not valid. Give a score from 0 to below 1, a list with "
            f"one for each of the {len(targets)} labels, or a dict by label."
        )
    if exclusive and (values != 0.5).any():
        raise ValueError(
            f"threshold={given!r:.60} is for multi-label scores, but here each row has one label, "
            "the most probable. Leave threshold out, or use FixedThresholdClassifier."
        )
    return np.broadcast_to(values, targets.shape)


def _numbers(values: Any) -> np.ndarray:
    try:
        return to_numpy(as_numbers("", values)).astype(np.float64)
    except ValueError:
        return np.empty(0)
