"""Plot the score against the number of members."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names

from skens._compare._members import MemberPredictions, from_estimator
from skens._compare._metrics import answered, labels_of, metrics_for, read_rows
from skens._compare._scorers import score_with
from skens._compare._source import Prediction, Source, take_apart
from skens._utils._checks import check_positive, preview, suggestion
from skens._utils._docs import documented
from skens._utils._seeds import draw_seeds
from skens._utils._typing import ArrayLike, InputLike, RandomStateLike
from skens.combine import ArithmeticCombiner
from skens.combine._base import BaseCombiner
from skens.ensemble._fusion import FusionClassifier
from skens.ensemble._one_net import OneNet
from skens.plot._common import COLORS, GREY, PARTS, get_axes, matplotlib, style_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TINY = 1e-300


@documented(PARTS)
@dataclass(kw_only=True, eq=False, repr=False)
class EnsembleSizeDisplay:
    """Show the score of the first k members, to see whether fewer suffice or more would help.

    Create one with :meth:`from_estimator`.

    Parameters
    ----------
    scores : ndarray of shape (n_orders, n_members)
        For each order of the members, the score of the first one, the first two, and so on. The
        first order is the ensemble's. The line shows the mean, and the band the range.
    metric : str
        The name of the score.
    own_score : float, optional
        The score of the estimator's own prediction. It is marked if the curve ends elsewhere.

    Attributes
    ----------
    {axes}
    line_ : matplotlib Line2D
        The curve.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skens import VotingClassifier
    >>> from skens.plot import EnsembleSizeDisplay
    >>> X, y = load_wine(return_X_y=True)
    >>> ensemble = VotingClassifier(n_estimators=3).fit(X[::2], y[::2])
    >>> EnsembleSizeDisplay.from_estimator(ensemble, X[1::2], y[1::2]).scores.shape
    (10, 3)
    """

    scores: np.ndarray
    metric: str
    own_score: float | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: InputLike,
        y: ArrayLike | None = None,
        *,
        metric: str | Callable[..., float] | None = None,
        n_orders: int = 10,
        sample_weight: ArrayLike | None = None,
        random_state: RandomStateLike = 0,
        ax: Axes | None = None,
        **line_kw: Any,
    ) -> EnsembleSizeDisplay:
        """Predict once with all members, and score growing subsets of them.

        Boosting sums the members, and fusion averages their logits. Other ensembles use their
        fitted combiner, with the remaining members abstaining. If the last step is not a combiner,
        the arithmetic mean is used.

        Parameters
        ----------
        estimator : fitted estimator
            An ensemble or a combiner, or a pipeline or search that contains one.
        X, y : array-like
            Held-out samples and their targets. For a combiner, `X` holds the members' predictions.
        metric : str or callable, optional
            A metric of :func:`~skens.compare`, such as "log_loss"; by default "accuracy", or "r2".
            Or the name of one of scikit-learn's scorers, such as "roc_auc" or "f1_macro". Or a
            function of `y` and the probabilities (of the second class, if there are two), or of
            `y` and a regressor's predictions.
        n_orders : int, default=10
            Number of member orders to score: the ensemble's, and random ones. Members that are
            trained in sequence, as in boosting and snapshot ensembles, are not shuffled.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight in the score.
        random_state : int, RandomState or None, default=0
            Controls the random orders.
        ax : matplotlib Axes, optional
            The axes to draw on. By default a new figure is created.
        **line_kw
            Passed to ``Axes.plot``, such as `label`.

        Returns
        -------
        EnsembleSizeDisplay
        """
        matplotlib()
        check_positive("n_orders", n_orders, integer=True)
        source, whom = take_apart(estimator), "EnsembleSizeDisplay.from_estimator"
        metrics = metrics_for("classification" if source.classifies else "regression")
        metric = next(iter(metrics)) if metric is None else metric
        if "scoring" in line_kw:
            raise TypeError("There is no parameter scoring. Give the scorer's name as metric.")
        _check_metric(metric, list(metrics))
        is_builtin = not callable(metric) and metric in metrics
        rng = np.random.RandomState(draw_seeds(random_state, 1)[0])
        y = labels_of(X, y, classify=source.classifies, whom=whom)
        predictions = from_estimator(source, X, y)
        data, all_targets = read_rows(predictions, y, sample_weight, whom=whom)

        def score(prediction: Prediction) -> float:
            kept = answered(prediction, all_targets)
            subset, targets = prediction.take(kept), all_targets.take(kept)
            if not kept.any():
                return np.nan
            if is_builtin:
                return targets.mean(metrics[str(metric)](subset, targets))
            if not callable(metric):
                return score_with(
                    get_scorer(metric), prediction, predictions, data, all_targets, kept
                )
            values, labels = subset.values, data.labels[kept]
            weights = {} if sample_weight is None else {"sample_weight": targets.weights}
            if data.task == "regression":
                values = values.reshape(labels.shape)
            binary = data.task == "multiclass" and values.shape[1] == 2
            return metric(labels, values[:, 1] if binary else values, **weights)

        count = len(predictions.names)
        in_sequence = source.staged or isinstance(source.ensemble, OneNet)
        orders = [np.arange(count)]
        orders += [] if in_sequence else [rng.permutation(count) for _ in range(n_orders - 1)]
        scores = [list(map(score, _cumulative(source, predictions, order))) for order in orders]
        final = None if predictions.ensemble is None else predictions.aligned(predictions.ensemble)
        if final is not None and not is_builtin and np.isnan(final.values).all():
            final = None  # a last step without probabilities
        return cls(
            scores=np.array(scores),
            metric=getattr(metric, "__name__", "score") if callable(metric) else metric,
            own_score=None if final is None else score(final),
        ).plot(ax, **line_kw)

    def plot(self, ax: Axes | None = None, **line_kw: Any) -> EnsembleSizeDisplay:
        """Draw on `ax`, or in a new figure. `line_kw` is passed to ``Axes.plot``."""
        self.ax_ = ax = get_axes(ax, (6.4, 4.0))
        self.figure_ = ax.figure
        scores = np.ma.masked_invalid(self.scores)
        sizes, mean = np.arange(1, scores.shape[1] + 1), scores.mean(axis=0)
        earlier = sum(line.get_gid() == "size" for line in ax.lines)
        style = {"color": COLORS[earlier % len(COLORS)], "marker": "o", "gid": "size"}
        line_kw = matplotlib("cbook").normalize_kwargs(line_kw, matplotlib("lines").Line2D)
        (self.line_,) = ax.plot(sizes, mean, **{**style, "markersize": 4, **line_kw})
        color, label = self.line_.get_color(), line_kw.get("label")
        if len(scores) > 1:
            band = None if label else f"Range over {len(scores)} orders of the members"
            lowest, highest = scores.min(axis=0), scores.max(axis=0)
            ax.fill_between(sizes, lowest, highest, color=color, alpha=0.18, lw=0, label=band)
        own_score = np.nan if self.own_score is None else self.own_score
        if np.isfinite(own_score) and not np.isclose(own_score, mean[-1]):
            name = f"{label}, its own prediction" if label else "The estimator's own prediction"
            ax.plot(sizes[-1], own_score, "*", color=color, label=name, ms=13, mec=GREY)
        title = "R²" if self.metric == "r2" else self.metric.replace("_", " ").capitalize()
        ax.set(xlabel="Number of members", ylabel=title)
        style_axes(ax)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize="small")
        return self


def _check_metric(metric: object, builtin: list[str]) -> None:
    known = [*builtin, *get_scorer_names()]
    if hasattr(metric, "get_metadata_routing"):
        raise TypeError(
            f"metric={metric!r:.60} needs an estimator. Give the scorer's name, or a function of "
            "y and the predictions."
        )
    if not (callable(metric) or (isinstance(metric, str) and metric in known)):
        raise ValueError(
            f"metric={metric!r} is not valid. Set metric to one of {preview(builtin)}, to the name "
            f"of a scikit-learn scorer, or to a function.{suggestion(metric, known)}"
        )


def _cumulative(
    source: Source, predictions: MemberPredictions, order: Iterable[int]
) -> Iterator[Prediction]:
    """Yield the prediction of the first member in `order`, of the first two, and so on."""
    members, combiner = predictions.members, None if source.staged else source.combiner
    plain = type(combiner) is ArithmeticCombiner and not (
        combiner._learns or combiner.weights is not None or any(combiner.kernels_)
    )
    if source.staged:
        yield from (Prediction(members[:, index]) for index in order)
    elif combiner is not None and not (plain and combiner._exclusive):
        yield from _cumulative_combined(combiner, predictions, order)
    else:
        total, count = np.zeros(members[:, 0].shape), np.zeros(members[:, 0].shape)
        fused = isinstance(source.ensemble, FusionClassifier)
        exclusive = predictions.task == "multiclass"
        for index in order:
            values = members[:, index]
            if fused:
                values = values.clip(_TINY)
                values = np.log(values) if exclusive else logit(values.clip(max=1 - 1e-16))
            total, count = total + np.nan_to_num(values), count + ~np.isnan(values)
            mean = total / np.where(count > 0, count, np.nan)
            yield Prediction((softmax(mean, 1) if exclusive else expit(mean)) if fused else mean)


def _cumulative_combined(
    combiner: BaseCombiner, predictions: MemberPredictions, order: Iterable[int]
) -> Iterator[Prediction]:
    table = np.full_like(predictions.values, np.nan)
    has_member = np.zeros(len(table), dtype=bool)
    for index in order:
        columns = combiner._columns[index]
        table[:, columns] = predictions.values[:, columns]
        has_member |= ~np.isnan(table[:, columns[0]]) & (combiner.weights_[index] > 0)
        values = np.full((len(table), len(combiner.classes_)), np.nan)
        if has_member.any():
            values[has_member] = combiner._probabilities(table[has_member])
        decided = combiner._decide(values) if predictions.task == "multilabel" else None
        yield Prediction(values, decided)
