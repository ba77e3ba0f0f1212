"""One row: the members, the means and the barycenter, with the flow of mass between labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone
from torch.utils.data import Dataset, Subset

from skens._compare._members import MemberPredictions, from_estimator
from skens._compare._source import take_apart
from skens._utils._checks import check_positive, is_number, preview, suggestion
from skens._utils._docs import documented
from skens.combine import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
from skens.plot._common import PARTS, matplotlib
from skens.plot._flow import draw

_MOST_MEMBERS = 4
_PLAN_LABELS = 500  # of a vocabulary, which is far more than can be drawn


@documented(PARTS)
class BarycenterDisplay:
    """For one row, how the members' mass flows to the barycenter, beside both means.

    Make one with :meth:`from_estimator`. A ribbon leaves a member's label as wide as the mass that
    moves, and arrives scaled by the member's weight. Before the sweeps have converged, a long bar
    with a thin ribbon is a label that the other members have overruled.

    Parameters
    ----------
    members : dict of Series
        By member name, its probability for each of its labels.
    results : DataFrame
        For each target label, the "barycenter", and the "arithmetic" and "geometric" means.
    plans : dict of DataFrame
        By member name, the mass from its labels to the targets, as from ``transport_plans``.
    weights : Series
        By name, the weight of every member that has a say on the row, drawn or not.

    Attributes
    ----------
    {axes}

    Examples
    --------
    >>> from skens import WassersteinCombiner
    >>> from skens.plot import BarycenterDisplay
    >>> table = [[0.95, 0.05, 0.3, 0.1, 0.4, 0.2]]
    >>> cost = [[[0, 0, 1, 1], [1, 1, 0, 0]], None]
    >>> combiner = WassersteinCombiner(cost=cost, classes=["cat", "dog", "truck", "van"]).fit(table)
    >>> BarycenterDisplay.from_estimator(combiner, table).results["barycenter"].idxmax()
    'cat'
    """

    def __init__(
        self,
        *,
        members: dict[str, pd.Series],
        results: pd.DataFrame,
        plans: dict[str, pd.DataFrame],
        weights: pd.Series,
    ) -> None:
        self.members = members
        self.results = results
        self.plans = plans
        self.weights = weights

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        row: int = 0,
        *,
        members: Any = None,
        top: int = 6,
        ax: Any = None,
    ) -> BarycenterDisplay:
        """Predict for one row, and draw how it is combined.

        The barycenter is that of the estimator's `WassersteinCombiner`; if it has none, a default
        one. That and the means take the costs and the given weights of the estimator's combiner.

        Parameters
        ----------
        estimator : fitted estimator
            A classifying ensemble or a combiner, or a pipeline or search that holds one.
        X : array-like
            Rows. For a combiner, the table.
        row : int, default=0
            The position of the row to show.
        members : list of str, optional
            The names of the members to draw. By default all, or of more than four the four that
            differ most on this row. All members count in the results.
        top : int, default=6
            The most labels to draw of each member, and of each result.
        ax : matplotlib Axes, optional
            Where to draw; the text is scaled to fit. By default in a new figure of the right size.

        Returns
        -------
        BarycenterDisplay
        """
        matplotlib()
        check_positive("top", top, integer=True)
        source = take_apart(estimator)
        if source.staged or not source.classifies:
            raise ValueError(
                f"The members of a {type(source.ensemble).__name__} give no probabilities, so they "
                "have no barycenter. Give a classifier whose members stand alone, such as a "
                "VotingClassifier."
            )
        panel = from_estimator(source, _one_row(X, row))
        own, values = source.combiner, panel.values
        weights = None if own is None else own.weights
        barycenter = own
        if not isinstance(own, WassersteinCombiner):
            barycenter = WassersteinCombiner(weights=weights, **panel.settings).fit(panel.table)
        mean = ArithmeticCombiner(weights=weights, **panel.mean_settings)
        combiners = {
            "barycenter": barycenter,
            "arithmetic": clone(mean).fit(panel.table),
            "geometric": GeometricCombiner(**mean.get_params()).fit(panel.table),
        }
        results = pd.DataFrame(
            {
                name: pd.Series(each._probabilities(values)[0], each.classes_)
                for name, each in combiners.items()
            }
        )
        shares = pd.Series(barycenter.weights_, panel.names) * ~np.isnan(panel.members[0, :, 0])
        shares = shares[shares > 0] / shares.sum()
        plans = dict(zip(shares.index, _plans(barycenter, values), strict=True))
        chosen = _chosen(members, panel, list(shares.index))
        found = {name: _member(panel, panel.names.index(name), barycenter) for name in chosen}
        for name, (probabilities, labels) in found.items():
            plans[name] = plans[name].rename(dict(zip(labels, probabilities.index, strict=True)))
        return cls(
            members={name: probabilities for name, (probabilities, _) in found.items()},
            results=results,
            plans={name: plans[name] for name in chosen},
            weights=shares,
        ).plot(ax, top=top)

    def plot(self, ax: Any = None, *, top: int = 6) -> BarycenterDisplay:
        """Draw on `ax`, or in a new figure, the `top` labels of each member and result."""
        check_positive("top", top, integer=True)
        self.ax_ = draw(ax, self.members, self.results, self.plans, self.weights, top)
        self.figure_ = self.ax_.figure
        return self


def _one_row(X: Any, row: Any) -> Any:
    if isinstance(X, Mapping):
        return {key: _one_row(part, row) for key, part in X.items()}
    count = X.shape[0] if hasattr(X, "shape") else len(X)
    if not (is_number(row, integer=True) and -count <= row < count):
        raise ValueError(
            f"row={row!r:.30} is not valid. Set row to a position from 0 to {count - 1}."
        )
    row = int(row) % count
    if isinstance(X, Dataset):
        return Subset(X, [row])
    return (X.tocsr() if sparse.issparse(X) else getattr(X, "iloc", X))[row : row + 1]


def _plans(barycenter: Any, values: np.ndarray) -> list[pd.DataFrame]:
    whole = max(*barycenter.member_sizes_, len(barycenter.classes_)) <= _PLAN_LABELS
    if (names := getattr(barycenter, "feature_names_in_", None)) is not None:
        values = pd.DataFrame(values, columns=names)
    return list(barycenter.transport_plans(values, top=None if whole else _PLAN_LABELS).values())


def _member(panel: MemberPredictions, at: int, barycenter: Any) -> tuple[pd.Series, np.ndarray]:
    """A member's probabilities by label, and what the barycenter's plan calls those labels."""
    if at in barycenter._arrived:  # it enters the barycenter already on the targets
        return pd.Series(panel.members[0, at], panel.classes), barycenter.classes_
    own = panel.values[0, panel.mean._columns[at]]
    return pd.Series(own, panel.mean.member_labels_[at]), barycenter.member_labels_[at]


def _chosen(members: Any, panel: MemberPredictions, heard: list[str]) -> list[str]:
    """The members to draw: those asked for, or ones that lie far from one another."""
    if members is not None:
        listed = list(map(str, members)) if isinstance(members, list | tuple) else [str(members)]
        if unknown := [name for name in listed or [""] if name not in heard]:
            raise ValueError(
                f"members={members!r} is not valid. List some of the members that have a say on "
                f"this row, {preview(heard, 12)}.{suggestion(unknown[0], heard)}"
            )
        return listed
    values = panel.members[0, [panel.names.index(name) for name in heard]]
    distances, picked = np.abs(values - values.mean(axis=0)).sum(axis=1), []
    for _ in heard[:_MOST_MEMBERS]:
        picked.append(at := int(distances.argmax()))
        away = np.abs(values - values[at]).sum(axis=1)
        distances = np.minimum(distances, away) if len(picked) > 1 else away
        distances[picked] = -1
    return [heard[at] for at in sorted(picked)]
