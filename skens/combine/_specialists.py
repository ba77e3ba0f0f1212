"""Members that know only some of the targets, and say nothing about the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components
from sklearn.base import BaseEstimator

from skens._utils._checks import preview
from skens._utils._typing import Array
from skens._utils._warnings import warn
from skens.combine._links import Link
from skens.combine._table import Blocks
from skens.transport._arrays import as_type, backend_of, finfo, normalize_rows

ITERATIONS = 20
_COVERED = 1e-3  # of a label's largest share, from which it covers a target
_MAX_ENTRIES = 2**24
_GENERALIST = 1e6  # the factor on its weight in the first estimate


def coverage(links: Sequence[Link]) -> list[np.ndarray]:
    """Each member's column for each target, or -1. With a cost, how its labels cover them."""
    found = []
    for link in links:
        n_labels, n_targets = link.relation.shape
        if link.positions is not None:
            found.append(np.full(n_targets, -1))
            found[-1][link.positions] = np.arange(n_labels)
            continue
        if n_labels * n_targets > _MAX_ENTRIES:
            raise ValueError(
                f"missing_labels='unknown' takes costs of up to {_MAX_ENTRIES:,} entries, but one "
                f"has {n_labels:,} x {n_targets:,}. Set missing_labels='impossible'."
            )
        shares = link.dense()
        shares = shares / shares.max(axis=1, keepdims=True).clip(min=1e-300)
        found.append(np.where(shares > _COVERED, shares, 0.0))
    return found


def known_targets(cover: Array) -> Array:
    """A mask of the targets that a member knows."""
    return cover >= 0 if cover.ndim == 1 else cover.sum(0) > 0


def check_connected(combiner: BaseEstimator, covers: Sequence[np.ndarray]) -> None:
    """Refuse members whose labels fall into sets that no member compares with each other."""
    used = np.flatnonzero(combiner.weights_).tolist()
    known = np.array([known_targets(covers[index]) for index in used], dtype=np.float32)
    count, parts = connected_components(known @ known.T > 0)
    if count > 1:
        sets = [preview(combiner._targets[known[parts == part].any(axis=0)]) for part in (0, 1)]
        raise ValueError(
            f"With missing_labels='unknown' the members' labels must connect, but no member knows "
            f"both one of {sets[0]} and one of {sets[1]}. Add a member that does, or set "
            "missing_labels='impossible'."
        )


def warn_of_vetoes(combiner: BaseEstimator, links: Sequence[Link]) -> None:
    """Warn if a member without a cost lacks a target that another one has."""
    pairs = zip(links, combiner.weights_, strict=True)
    own = {i: x.positions for i, (x, w) in enumerate(pairs) if w and x.positions is not None}
    named = np.unique(np.concatenate([np.empty(0, int), *own.values()]))
    for index, positions in own.items():
        if len(positions) < len(named):
            lacking = preview(combiner._targets[np.setdiff1d(named, positions)])
            warn(
                f"The labels {lacking} are missing from {combiner._reader().title(index)}, which "
                "is read as ruling them out. If it merely doesn't know them, set the combiner's "
                "missing_labels='unknown'; to keep this reading, set it to 'impossible'."
            )
            return


def complete(
    members: Blocks, weights: Array, covers: Mapping[int, Array], specialists: Sequence[int]
) -> list[Array]:
    """Give each specialist a probability for every target, from the members' consensus.

    A member keeps its proportions among its own labels. It takes their total, the split within a
    coarse label, and all other targets from the consensus, which is the weighted mean of the
    members so completed. Repeating that is the EM algorithm for the cross-entropy of each member
    to the consensus on its own labels (Vongkulbhisal et al., 2019).
    """
    members, nx = list(members), backend_of(weights)
    tiny = float(finfo(weights).tiny) ** 0.5
    known = [as_type(known_targets(covers[index]), weights) for index in range(len(members))]
    direct = {
        index: members[index][:, cover.clip(min=0)] * known[index]
        for index, cover in covers.items()
        if cover.ndim == 1
    }

    def among_known(index: int, consensus: Array) -> Array:
        """A member's probabilities on the targets that it knows."""
        if index in direct:
            return direct[index]
        cover = as_type(covers[index], weights)
        return consensus * ((members[index] / (consensus @ cover.T).clip(min=tiny)) @ cover)

    def step(consensus: Array, factors: Sequence[float]) -> Array:
        total = mass = 0
        for index, mask in enumerate(known):
            weight = weights[:, index, None] * factors[index]
            own = (consensus * mask).sum(1)[:, None] * among_known(index, consensus)
            total, mass = total + weight * own, mass + weight * mask
        return normalize_rows(total / nx.where(mass > 0, mass, 1.0)).clip(min=tiny)

    uniform = known[0][None] * 0 + 1 / known[0].shape[0]
    consensus = step(uniform, [1.0 if i in specialists else _GENERALIST for i in range(len(known))])
    for _ in range(ITERATIONS):
        consensus = step(consensus, [1.0] * len(known))
    for index in specialists:
        own = (consensus * known[index]).sum(1)[:, None] * among_known(index, consensus)
        members[index] = own + consensus * (1 - known[index])
    return members
