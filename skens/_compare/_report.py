"""`compare`: a table of scores for the members and the combiners."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator

from skens._compare._candidates import BASELINE, ENSEMBLE, Evaluation, read_combiners
from skens._compare._leaderboard import is_search, leaderboard
from skens._compare._members import (
    MemberPredictions,
    Params,
    from_estimator,
    from_forecasts,
    from_members,
    from_table,
    holds_forecasts,
    with_warnings,
)
from skens._compare._metrics import Samples, answered, interval, labels_of, metrics_for, read_rows
from skens._compare._scorers import Scorings, read_scorers, score_and_difference
from skens._compare._source import Prediction, take_apart
from skens._utils._checks import check_n_jobs
from skens._utils._quantiles import LEVELS, check_confidence, interval_levels
from skens._utils._seeds import draw_seeds
from skens._utils._typing import ArrayLike, InputLike, MatrixLike, RandomStateLike
from skens._utils._warnings import warn
from skens.combine import RegressionCombiner
from skens.combine._base import BaseCombiner
from skens.combine._links import MissingCostError, Relations
from skens.combine._targets import in_order_of
from skens.ensemble._folds import CVLike
from skens.ensemble._wrapped import predict_quantiles
from skens.transport._arrays import to_numpy

_SHARES = ("accuracy", "coverage")
_PARTS = ("diff", "diff_low", "diff_high")


def compare(
    estimator: BaseEstimator | MatrixLike | Mapping[Hashable, MatrixLike],
    X: InputLike | None = None,
    y: MatrixLike | None = None,
    *,
    combiners: Sequence[BaseEstimator] | Mapping[str, BaseEstimator] | None = None,
    cost: Relations = None,
    kernel: Relations = None,
    classes: ArrayLike | None = None,
    member_sizes: int | Sequence[int] | None = None,
    input_type: str | None = None,
    missing_labels: str | None = None,
    scoring: Scorings = None,
    cv: CVLike = 5,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    confidence_level: float = 0.95,
    coverage_level: float = 0.9,
    n_jobs: int | None = None,
    random_state: RandomStateLike = 0,
) -> pd.DataFrame:
    """Score the members of an ensemble, and the ways to combine them, on labelled rows.

    Call it as ``compare(ensemble, X, y)``, or for stored predictions as ``compare(table, y)``. The
    members must not have been trained on the rows. No member is trained again, and combiners that
    learn are cross-validated on the members' predictions.

    For a hyper-ensemble, ``compare(search)`` without rows gives the leaderboard of its search.

    Parameters
    ----------
    estimator : fitted estimator, or table of predictions
        An ensemble or a combiner, or a pipeline or search that holds one. Or the members'
        probabilities as a combiner takes them: side by side in an array or DataFrame, or of shape
        (n_samples, n_members, n_labels). Or a dict with each member's, by its name. Or regressors'
        forecasts, as :class:`~skens.RegressionCombiner` takes them; they are told by levels in the
        column names, or by a `y` that is continuous or has over 20 values.
    X : array-like or Dataset
        What the estimator predicts from. After a table of predictions, pass the labels here.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The labels, a multi-label indicator, or a regressor's targets. A Dataset of (x, y) pairs
        needs none.
    combiners : list or dict of estimators, optional
        What to compare with the arithmetic mean; a dict gives the names. A scikit-learn estimator
        is fitted to the table, and a `FrozenEstimator` is used as it is. By default: the geometric
        mean, the majority vote and the barycenter; both means and the barycenter, tuned; and a
        logistic stacker. For regressors, the median, the tuned mean, and the pool of quantiles
        or a linear stacker of point forecasts.
    cost, kernel, classes, member_sizes, input_type, missing_labels : optional
        How to read the table, as for :class:`~skens.ArithmeticCombiner`. They reach each combiner
        that lacks its own. By default they are those of the estimator's combiner.
    scoring : str, callable, or a list or dict of those, optional
        scikit-learn scorers, such as "roc_auc". Each adds a column, and one for its difference.
    cv : int, splitter or list of (train, test), default=5
        The folds for combiners that learn. A number gives shuffled folds, which keep each group
        together, or else are stratified. Each row must be held out once.
    sample_weight : array-like of shape (n_samples,), optional
        Each row's weight in the metrics, and in what is learned. Only their ratios matter.
    groups : array-like of shape (n_samples,), optional
        Rows of a group share a fold, and the intervals take them as dependent.
    confidence_level : float, default=0.95
        The level of each interval for a difference.
    coverage_level : float, default=0.9
        For regressors with quantiles: the level of the prediction interval whose coverage is given.
    n_jobs : int, optional
        How many folds to fit at once, as in scikit-learn; -1 uses all cores.
    random_state : int, RandomState or None, default=0
        Seeds the folds, and the estimators in `combiners` that have no seed.

    Returns
    -------
    DataFrame
        A row for each member, each combiner, and the estimator's own prediction, "ensemble". For
        boosting, a member's row is the sum up to it, and there are no combiners. The columns are:

        - "kind": "member", "stage", "combiner" or "ensemble".
        - "accuracy", "log_loss", "brier_score" and "calibration_error"; for regressors "r2",
          "mean_squared_error", "mean_absolute_error" and "root_mean_squared_error".
        - "weighted_interval_score" and "coverage", for stored quantiles and for the row "ensemble"
          of a regressor that has `predict_quantiles`.
        - For each of those, such as "log_loss": "log_loss_diff", the row's value less the
          baseline's on the same rows, and its paired interval, from "log_loss_diff_low" to
          "log_loss_diff_high". The baseline is the row "arithmetic", or for boosting "ensemble";
          ``attrs["baseline"]`` names it.
        - "n_rows": the rows that were scored, which are fewer where a member abstains.
        - For a hyper-ensemble, each member's "weight", and the "validation_score" of the search.

        The leaderboard has a row for the ensemble and then for each setting, from best to worst.
        Its columns are "kind" ("ensemble", "member", or "setting" if it was not chosen),
        "validation_score" and its standard deviation over the folds, "weight", "status",
        "fit_time" and "elapsed_time" in seconds, and the parameters. ``attrs["scoring"]`` names
        the scorer. These scores are optimistic, since the same rows chose the members.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skens import GeometricCombiner, VotingClassifier, compare
    >>> X, y = load_digits(return_X_y=True)
    >>> ensemble = VotingClassifier(n_estimators=2, random_state=0).fit(X[:200], y[:200])
    >>> report = compare(ensemble, X[200:], y[200:], combiners=[GeometricCombiner()])
    >>> list(report.index)
    ['member0', 'member1', 'arithmetic', 'geometric', 'ensemble']
    >>> print(report.loc["member0", "log_loss_diff"] > 0)
    True
    """
    check_confidence(confidence_level)
    check_confidence(coverage_level, "coverage_level")
    check_n_jobs(n_jobs)
    named = None if combiners is None else read_combiners(combiners)
    seed = draw_seeds(random_state, 1)[0]
    stated = {"cost": cost, "kernel": kernel, "classes": classes, "member_sizes": member_sizes}
    stated |= {"input_type": input_type, "missing_labels": missing_labels}
    scorers = read_scorers(scoring)
    search = take_apart(estimator).ensemble if isinstance(estimator, BaseEstimator) else None
    if is_search(search) and X is None and y is None:
        unused = stated | {"combiners": named, "sample_weight": sample_weight, "groups": groups}
        unused["scoring"] = scoring
        if name := next((name for name, value in unused.items() if value is not None), None):
            raise ValueError(f"{name} is given, but X and y are not. Give rows, or leave it out.")
        return leaderboard(search)
    read, y = _parse_call(estimator, X, y, combines=bool(named), decodes=input_type is not None)
    given = X if isinstance(estimator, BaseEstimator) else estimator
    given = next(iter(given.values()), None) if type(given) is dict else given
    y, groups = in_order_of(given, y), in_order_of(given, groups, "groups")
    sample_weight = in_order_of(given, sample_weight, "sample_weight")
    predictions = _read_table(read, stated, named or {})
    data, samples = read_rows(predictions, y, sample_weight, groups, whom="compare")
    if predictions.task == "multilabel" and predictions.ensemble is None:
        _warn_if_one_hot(predictions, samples)
    levels = _scored_levels(estimator, predictions, interval_levels(coverage_level))
    samples, rows = samples._replace(levels=levels), {}
    if predictions.table is not None:
        y = y if data.task == "multilabel" and hasattr(y, "iloc") else data.labels
        evaluation = Evaluation(predictions, data, samples, y, cv, seed, n_jobs)
        found, caught = with_warnings(evaluation.run, named)
        for warning in {str(warning): warning for warning in caught}.values():
            warn(warning)  # once, however many combiners gave it
        rows = {name: ("combiner", each) for name, each in found.items()}
    if predictions.ensemble is not None:
        own = predictions.aligned(predictions.ensemble)
        if levels is not None:
            quantiles = to_numpy(predict_quantiles(estimator, X, levels))
            own = own._replace(quantiles=quantiles.reshape(*own.values.shape, -1))
        rows[ENSEMBLE] = "ensemble", own
    kind = "stage" if predictions.table is None else "member"
    alone = [Prediction(values) for values in predictions.members.swapaxes(0, 1)]
    if levels is not None and predictions.forecasts is not None:
        each = predictions.forecasts._layout.members(predictions.values, levels).swapaxes(0, 1)
        alone = [one._replace(quantiles=q[:, None]) for one, q in zip(alone, each, strict=True)]
    members = {
        f"{name} ({kind})" if name in rows else name: (kind, prediction)
        for name, prediction in zip(predictions.names, alone, strict=True)
    }
    rows = members | rows
    baseline = list(rows)[-1] if predictions.table is None else BASELINE
    report = _tabulate(rows, baseline, samples, predictions.task, confidence_level)
    for name, scorer in scorers.items():
        pairs = [(prediction, rows[baseline][1]) for _, prediction in rows.values()]
        scores = [score_and_difference(scorer, pair, predictions, data, samples) for pair in pairs]
        report[[name, f"{name}_diff"]] = scores
    for column in ("weight", "validation_score") if is_search(search) else ():
        report[column] = leaderboard(search)[column]
    return report


def _parse_call(
    estimator: BaseEstimator,
    X: InputLike | None,
    y: MatrixLike | None,
    *,
    combines: bool,
    decodes: bool,
) -> tuple[Callable[..., MemberPredictions], MatrixLike]:
    """For either form of the call: a function that gets the predictions, and `y`."""
    if isinstance(estimator, BaseEstimator | type):
        source = take_apart(estimator)
        if X is None:
            raise TypeError("X and y are missing. Call compare(estimator, X, y).")
        if source.staged and combines:
            raise ValueError(
                "combiners is given, but the members of a boosted ensemble are the terms of a sum, "
                "which can't be combined in another way. Leave combiners out."
            )
        y = labels_of(X, y, classify=source.classifies, whom="compare")
        return partial(from_estimator, source, X, y), y
    if (X is None) == (y is None):
        raise TypeError(
            f"The first argument is a {type(estimator).__name__}, so it is read as a table of "
            "predictions. Call compare(table, y), or compare(fitted_ensemble, X, y)."
        )
    y = X if y is None else y
    by_name = isinstance(estimator, Mapping) and not sparse.issparse(estimator)
    if not decodes and holds_forecasts(
        next(iter(estimator.values()), ()) if by_name else estimator, y
    ):
        return partial(_read_forecasts, estimator, y), y
    return partial(from_members if by_name else from_table, estimator, y), y


def _read_forecasts(table: MatrixLike, y: MatrixLike, **params: object) -> MemberPredictions:
    if params:
        raise ValueError(
            f"{next(iter(params))} says how to read probabilities, but y is continuous, so the "
            "table is read as regressors' forecasts. Leave it out."
        )
    if isinstance(table, Mapping):
        parts = {name: pd.DataFrame(part) for name, part in table.items()}
        table = pd.concat(parts, axis=1)
        if all(part.shape[1] == 1 for part in parts.values()):
            table = table.droplevel(1, axis=1)
    return from_forecasts(RegressionCombiner().fit(table, y), table)


def _scored_levels(
    estimator: object, predictions: MemberPredictions, ends: np.ndarray
) -> np.ndarray | None:
    """The levels of the weighted interval score, and then `ends`; None without quantiles."""
    if predictions.forecasts is not None:
        levels = predictions.forecasts.levels_
        return None if levels is None else np.r_[levels, ends]
    source = take_apart(estimator) if predictions.task == "regression" else None
    if source is None or source.after or source.ensemble._conformal is None:
        return None
    tail = 1 / (len(source.ensemble._conformal["scores"]) + 1)
    inner = [level for level in LEVELS if min(level, 1 - level) >= tail]
    return np.r_[inner, ends] if ends[0] >= tail else None


def _warn_if_one_hot(predictions: MemberPredictions, samples: Samples) -> None:
    sums = np.nan_to_num(predictions.members.sum(axis=2), nan=1.0)
    if (samples.y.sum(axis=1) == 1).all() and np.allclose(sums, 1, atol=0.05):
        warn(
            "y is a matrix, so it is scored as independent labels, each cut at one half. But it "
            "looks one-hot, and the members' probabilities sum to 1. To score one label per row, "
            "give y.argmax(axis=1)."
        )


def _read_table(
    read: Callable[..., MemberPredictions], stated: Params, combiners: dict[str, BaseEstimator]
) -> MemberPredictions:
    """Read the table as stated; if it can't be, as the first combiner that says how."""
    given = {name: value for name, value in stated.items() if value is not None}
    try:
        return read(**given)
    except ValueError as error:
        for each in combiners.values():
            unstated = stated.keys() - given if isinstance(each, BaseCombiner) else ()
            if added := {
                k: v for k in unstated if (v := getattr(each, k)) is not getattr(BaseCombiner, k)
            }:
                return read(**added, **given)
        if isinstance(error, MissingCostError):
            raise ValueError(
                f"{error} For the report, pass the cost as compare(..., cost=cost), or give it a "
                "combiner that was fitted on other rows: compare(combiner, table, y)."
            ) from None
        raise


def _tabulate(
    rows: dict[str, tuple[str, Prediction]],
    baseline: str,
    samples: Samples,
    task: str,
    level: float,
) -> pd.DataFrame:
    metrics, records = metrics_for(task, quantiles=samples.levels is not None), []
    for kind, prediction in rows.values():
        kept = answered(prediction, samples)
        record: dict[str, object] = {"kind": kind, "n_rows": kept.sum()}
        model, base = prediction.take(kept), rows[baseline][1].take(kept)
        subset = samples.take(kept)
        same = np.allclose(model.values, base.values, rtol=1e-5, atol=1e-30)
        for name, metric in metrics.items() if kept.any() else ():
            terms = metric(model, subset)
            differences = terms - metric(base, subset)
            if same and np.abs(differences).max() <= 1e-5 * np.abs(terms).max():
                found = [0.0] * 3
            else:
                ends = interval(differences, subset, level, counts=name in _SHARES)
                found = [subset.mean(differences), *ends]
            record[name] = subset.mean(terms)
            record.update(zip([f"{name}_{part}" for part in _PARTS], found, strict=True))
        records.append(record)
    columns = ["kind", *metrics, *(f"{name}_{part}" for name in metrics for part in _PARTS)]
    report = pd.DataFrame(records, index=list(rows), columns=[*columns, "n_rows"])
    report.attrs["baseline"] = baseline
    return report
