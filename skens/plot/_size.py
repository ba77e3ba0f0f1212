"""The score against the number of members."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names

from skens._compare._members import MemberPredictions, from_estimator
from skens._compare._metrics import answered, metrics_for, take
from skens._compare._rows import labels_of, read_rows
from skens._compare._source import Prediction, Source, take_apart
from skens._utils._checks import check_positive, preview, suggestion
from skens._utils._docs import documented
from skens._utils._seeds import draw_seeds
from skens.combine import ArithmeticCombiner
from skens.ensemble._fusion import FusionClassifier
from skens.ensemble._one_net import OneNet
from skens.plot._common import COLORS, GREY, PARTS, axes, matplotlib, tidy, whole_ticks

_TINY = 1e-300


@documented(PARTS)
class EnsembleSizeDisplay:
    """The score of the first k members, which shows whether fewer would do, or more would help.

    Make one with :meth:`from_estimator`.

    Parameters
    ----------
    scores : ndarray of shape (n_orders, n_members)
        For each order of the members, the score of the first one, the first two, and so on. The
        first order is their own. The line is the mean over the orders, and the band their range.
    metric : str
        The score's name.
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

    def __init__(self, *, scores: np.ndarray, metric: str, own_score: float | None = None) -> None:
        self.scores = scores
        self.metric = metric
        self.own_score = own_score

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        metric: Any = None,
        n_orders: int = 10,
        sample_weight: Any = None,
        random_state: Any = 0,
        ax: Any = None,
        **line_kw: Any,
    ) -> EnsembleSizeDisplay:
        """Predict once with all members, and score ever more of them.

        Boosting adds them up, and fusion averages their logits. Others go through the estimator's
        combiner as it was fitted, with the later members abstaining; or through the arithmetic
        mean, where the last step is not a combiner.

        Parameters
        ----------
        estimator : fitted estimator
            An ensemble or a combiner, or a pipeline or search that holds one.
        X, y : array-like
            Rows that the members were not trained on. For a combiner, `X` is the table.
        metric : str or callable, optional
            A metric of :func:`~skens.compare`, such as "log_loss"; by default "accuracy", or "r2".
            Or the name of one of scikit-learn's scorers, such as "roc_auc" or "f1_macro". Or a
            function of `y` and the probabilities (of the second class, if there are two), or of
            `y` and a regressor's predictions.
        n_orders : int, default=10
            How many orders of the members to try: their own, and random ones. Members that follow
            from one another, as in boosting and snapshots, have only their own.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight in the score.
        random_state : int, RandomState or None, default=0
            Seeds the orders.
        ax : matplotlib Axes, optional
            Where to draw. By default in a new figure.
        **line_kw
            For ``Axes.plot``, such as `label`.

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
        ours = not callable(metric) and metric in metrics
        rng = np.random.RandomState(draw_seeds(random_state, 1)[0])
        y = labels_of(X, y, classify=source.classifies, whom=whom)
        panel = from_estimator(source, X, y)
        data, truth = read_rows(panel, y, sample_weight, whom=whom)

        def score(prediction: Prediction) -> float:
            kept = answered(prediction, truth)
            own, some = take(prediction, kept), truth.take(kept)
            if not kept.any():
                return np.nan
            if ours:
                return some.mean(metrics[metric](own, some))
            values, labels = own.values, data.labels[kept]
            weights = {} if sample_weight is None else {"sample_weight": some.weights}
            if data.task == "regression":
                values = values.reshape(labels.shape)
            if not callable(metric):
                return get_scorer(metric)(_Answers(panel, own.decided), values, labels, **weights)
            binary = data.task == "multiclass" and values.shape[1] == 2
            return metric(labels, values[:, 1] if binary else values, **weights)

        count = len(panel.names)
        in_sequence = source.staged or isinstance(source.ensemble, OneNet)
        others = [] if in_sequence else [rng.permutation(count) for _ in range(n_orders - 1)]
        scores = [list(map(score, _growing(source, panel, o))) for o in [range(count), *others]]
        own = None if panel.ensemble is None else panel.aligned(panel.ensemble)
        if own is not None and not ours and np.isnan(own.values).all():
            own = None  # a last step without probabilities
        return cls(
            scores=np.array(scores),
            metric=getattr(metric, "__name__", "score") if callable(metric) else metric,
            own_score=None if own is None else score(own),
        ).plot(ax, **line_kw)

    def plot(self, ax: Any = None, **line_kw: Any) -> EnsembleSizeDisplay:
        """Draw on `ax`, or in a new figure. `line_kw` is for ``Axes.plot``."""
        self.ax_ = ax = axes(ax, (6.4, 4.0))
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
        own = np.nan if self.own_score is None else self.own_score
        if np.isfinite(own) and not np.isclose(own, mean[-1]):
            name = f"{label}, its own prediction" if label else "The estimator's own prediction"
            mark = {"marker": "*", "markersize": 13, "markeredgecolor": GREY, "linestyle": ""}
            ax.plot(sizes[-1], own, color=color, label=name, **mark)
        title = "R²" if self.metric == "r2" else self.metric.replace("_", " ").capitalize()
        ax.set(xlabel="Number of members", ylabel=title)
        whole_ticks(ax.xaxis)
        tidy(ax)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize="small")
        return self


def _check_metric(metric: Any, ours: list[str]) -> None:
    known = [*ours, *get_scorer_names()]
    if hasattr(metric, "get_metadata_routing"):
        raise TypeError(
            f"metric={metric!r:.60} needs an estimator. Give the scorer's name, or a function of "
            "y and the predictions."
        )
    if not (callable(metric) or (isinstance(metric, str) and metric in known)):
        raise ValueError(
            f"metric={metric!r} is not valid. Set metric to one of {preview(ours)}, to the name "
            f"of a scikit-learn scorer, or to a function.{suggestion(metric, known)}"
        )


class _Answers(BaseEstimator):
    """What a scorer takes for the estimator. Its input is the prediction itself."""

    def __init__(self, panel: MemberPredictions, decided: np.ndarray | None) -> None:
        self.panel, self.decided = panel, decided
        self.classes_ = panel.classes
        if panel.task == "multilabel":  # else two labels would be taken for two classes
            self.classes_ = np.eye(2, dtype=int)

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return X

    def predict(self, X: np.ndarray) -> np.ndarray:
        if self.panel.task == "multiclass":
            return self.classes_[X.argmax(axis=1) if self.decided is None else self.decided]
        if self.panel.task == "multilabel":
            return (X > 0.5 if self.decided is None else self.decided).astype(int)
        return X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.panel.task == "regression" else "classifier"
        return tags


def _growing(source: Source, panel: MemberPredictions, order: Any) -> Iterator[Prediction]:
    """The prediction of the first member in `order`, of the first two, and so on."""
    members, combiner = panel.members, None if source.staged else source.combiner
    plain = type(combiner) is ArithmeticCombiner and not (
        combiner._learns or combiner.weights is not None or any(combiner.kernels_)
    )
    if source.staged:
        yield from (Prediction(members[:, at]) for at in order)
    elif combiner is not None and not (plain and combiner._exclusive):
        yield from _combined(combiner, panel, order)
    else:
        total, count = np.zeros(members[:, 0].shape), np.zeros(members[:, 0].shape)
        fused, exclusive = isinstance(source.ensemble, FusionClassifier), panel.task == "multiclass"
        for at in order:
            own = members[:, at]
            if fused:
                own = np.log(own.clip(_TINY)) if exclusive else logit(own.clip(_TINY, 1 - 1e-16))
            total, count = total + np.nan_to_num(own), count + ~np.isnan(own)
            mean = total / np.where(count > 0, count, np.nan)
            yield Prediction((softmax(mean, 1) if exclusive else expit(mean)) if fused else mean)


def _combined(combiner: Any, panel: MemberPredictions, order: Any) -> Iterator[Prediction]:
    table, heard = np.full_like(panel.values, np.nan), np.zeros(len(panel.values), dtype=bool)
    for at in order:
        columns = combiner._columns[at]
        table[:, columns] = panel.values[:, columns]
        heard |= ~np.isnan(table[:, columns[0]]) & (combiner.weights_[at] > 0)
        values = np.full((len(table), len(combiner.classes_)), np.nan)
        if heard.any():
            values[heard] = combiner._probabilities(table[heard])
        yield Prediction(values, combiner._decide(values) if panel.task == "multilabel" else None)
