"""Plot one sample's members, means and barycenter, with the flow of mass between labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from torch.utils.data import Dataset, Subset

from skens._compare._members import MemberPredictions, from_estimator
from skens._compare._source import take_apart
from skens._utils._checks import check_positive
from skens._utils._docs import documented
from skens._utils._typing import InputLike
from skens.combine import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
from skens.combine._plans import check_row, plans_for_row
from skens.plot._common import PARTS, check_choices, matplotlib
from skens.plot._flow import draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_MEMBERS = 4
_MAX_PLAN_LABELS = 500  # far more than can be drawn


@documented(PARTS)
@dataclass(kw_only=True, eq=False, repr=False)
class BarycenterDisplay:
    """Show how the members' mass flows to the barycenter for one row, beside both means.

    Create one with :meth:`from_estimator`. A ribbon starts as wide as the mass that leaves a
    member's label, and ends scaled by the member's weight. Until the Sinkhorn iterations converge,
    a long bar with a thin ribbon marks a label that the other members outvote.

    Parameters
    ----------
    members : dict of Series
        Each member's probabilities, by member name and label.
    results : DataFrame
        For each target label, the "barycenter", and the "arithmetic" and "geometric" means.
    plans : dict of DataFrame
        Each member's transport plan from its labels to the targets, as from ``transport_plans``.
    weights : Series
        The weight of every member that contributes to the row, whether it is drawn or not.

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

    members: dict[str, pd.Series]
    results: pd.DataFrame
    plans: dict[str, pd.DataFrame]
    weights: pd.Series

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: InputLike,
        row: int = 0,
        *,
        members: str | Sequence[str] | None = None,
        top: int = 6,
        ax: Axes | None = None,
    ) -> BarycenterDisplay:
        """Predict one row, and plot how the members are combined.

        The barycenter comes from the estimator's `WassersteinCombiner`, or from a default one if it
        has none. The default and the means use the costs and `weights` of the estimator's combiner.

        Parameters
        ----------
        estimator : fitted estimator
            A classifying ensemble or a combiner, or a pipeline or search that contains one.
        X : array-like
            The samples. For a combiner, the members' predictions.
        row : int, default=0
            The position of the row to show.
        members : list of str, optional
            The names of the members to draw. By default all, or the four that differ most on this
            row if there are more. The results always include all members.
        top : int, default=6
            Maximum number of labels to draw for each member and each result.
        ax : matplotlib Axes, optional
            The axes to draw on; the text is scaled to fit. By default a new figure is created.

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
        predictions = from_estimator(source, _one_row(X, row))
        combiner, table, values = source.combiner, predictions.table, predictions.values
        given = None if combiner is None else combiner.weights
        if isinstance(combiner, WassersteinCombiner):
            barycenter = combiner
        else:
            barycenter = WassersteinCombiner(weights=given, **predictions.settings).fit(table)
        combiners = {
            "barycenter": barycenter,
            "arithmetic": ArithmeticCombiner(weights=given, **predictions.mean_settings).fit(table),
            "geometric": GeometricCombiner(weights=given, **predictions.mean_settings).fit(table),
        }
        results = pd.DataFrame(
            {k: pd.Series(c._probabilities(values)[0], c.classes_) for k, c in combiners.items()}
        )
        present = ~np.isnan(predictions.members[0, :, 0])
        weights = pd.Series(barycenter.weights_ * present, predictions.names)
        weights = weights[weights > 0] / weights.sum()
        is_small = max(*barycenter.member_sizes_, len(barycenter.classes_)) <= _MAX_PLAN_LABELS
        found = plans_for_row(barycenter, values[0], None if is_small else _MAX_PLAN_LABELS)
        all_plans = dict(zip(weights.index, found.values(), strict=True))
        shown, plans = {}, {}
        for name in _choose_members(members, predictions, list(weights.index)):
            shown[name], labels = _member_probabilities(predictions, name, barycenter)
            plans[name] = all_plans[name].rename(dict(zip(labels, shown[name].index, strict=True)))
        return cls(members=shown, results=results, plans=plans, weights=weights).plot(ax, top=top)

    def plot(self, ax: Axes | None = None, *, top: int = 6) -> BarycenterDisplay:
        """Draw the `top` labels of each member and result, on `ax` or in a new figure."""
        check_positive("top", top, integer=True)
        self.ax_ = draw(ax, self.members, self.results, self.plans, self.weights, top)
        self.figure_ = self.ax_.figure
        return self


def _one_row(X: Any, row: int) -> InputLike:
    if isinstance(X, Mapping):
        return {key: _one_row(part, row) for key, part in X.items()}
    count = X.shape[0] if hasattr(X, "shape") else len(X)
    check_row(row, count)
    row = int(row) % count
    if isinstance(X, Dataset):
        return Subset(X, [row])
    return (X.tocsr() if sparse.issparse(X) else getattr(X, "iloc", X))[row : row + 1]


def _member_probabilities(
    predictions: MemberPredictions, name: str, barycenter: WassersteinCombiner
) -> tuple[pd.Series, np.ndarray]:
    """Return a member's probabilities by label, and those labels as the plan names them."""
    index, mean = predictions.names.index(name), predictions.mean
    if index in barycenter._arrived:  # already mapped to the targets
        return pd.Series(predictions.members[0, index], predictions.classes), barycenter.classes_
    values = predictions.values[0, mean._columns[index]]
    return pd.Series(values, mean.member_labels_[index]), barycenter.member_labels_[index]


def _choose_members(
    members: str | Sequence[str] | None, predictions: MemberPredictions, active: list[str]
) -> list[str]:
    """Validate the requested members, or pick diverse ones by farthest-point sampling."""
    if members is not None:
        return check_choices("members", members, active, "the members that contribute to this row")
    values = predictions.members[0, [predictions.names.index(name) for name in active]]
    distances, picked = np.abs(values - values.mean(axis=0)).sum(axis=1), []
    for _ in active[:_MAX_MEMBERS]:
        picked.append(index := int(distances.argmax()))
        away = np.abs(values - values[index]).sum(axis=1)
        distances = np.minimum(distances, away) if len(picked) > 1 else away
        distances[picked] = -1
    return [active[index] for index in sorted(picked)]
