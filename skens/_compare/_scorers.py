"""The columns that a report's `scoring` adds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from sklearn.metrics import get_scorer

from skens._compare._members import MemberPredictions
from skens._compare._metrics import Samples, answered
from skens._compare._source import Prediction
from skens._data._data import Data
from skens.combine._scoring import Precomputed, Scoring, check_scoring

Scorings: TypeAlias = Scoring | Sequence[Scoring] | Mapping[str, Scoring]


def read_scorers(scoring: Scorings) -> dict[str, Callable[..., float]]:
    """The scorers by the names of their columns."""
    if not isinstance(scoring, Mapping):
        listed: Any = scoring if isinstance(scoring, list | tuple) else [scoring]
        scoring = {
            getattr(each, "__name__", str(each)): each for each in listed if each is not None
        }
    for each in scoring.values():
        check_scoring(each)
    return {name: get_scorer(each) for name, each in scoring.items()}


def score_with(
    scorer: Callable[..., float],
    prediction: Prediction,
    predictions: MemberPredictions,
    data: Data,
    samples: Samples,
    rows: np.ndarray,
) -> float:
    """A scorer's value on a mask of rows, or NaN if it needs probabilities that are lacking."""
    values, decided, *_ = prediction.take(rows)
    labels = predictions.classes[samples.y[rows]] if samples.y.ndim == 1 else data.labels[rows]
    values = values.reshape(labels.shape) if data.task == "regression" else values
    weights = {} if data.weights is None else {"sample_weight": samples.weights[rows]}
    model = Precomputed(predictions.task, predictions.classes, values, decided)
    try:
        return float(scorer(model, values, labels, **weights))
    except ValueError:
        if rows.any() and not np.isnan(values).any():
            raise
        return np.nan


def score_and_difference(
    scorer: Callable[..., float],
    pair: tuple[Prediction, Prediction],
    predictions: MemberPredictions,
    data: Data,
    samples: Samples,
) -> tuple[float, float]:
    """The first prediction's score, and that less the second's on the same rows."""
    rows = answered(pair[0], samples)
    own, other = (score_with(scorer, each, predictions, data, samples, rows) for each in pair)
    return own, own - other
