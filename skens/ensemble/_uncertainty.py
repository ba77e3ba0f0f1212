"""Split an ensemble's predictive uncertainty into its aleatoric and epistemic parts.

Every estimator counts by itself, including the folds that make one member with `refit=False`.
"""

from __future__ import annotations

import functools

import numpy as np
from scipy.special import entr
from sklearn.utils import Bunch

from skens._data._inputs import Inputs
from skens._utils._typing import InputLike
from skens._utils._warnings import warn
from skens.combine._base import BaseCombiner
from skens.ensemble._aggregation import Aggregation, pools_predictions
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._conformal import Conformal
from skens.ensemble._distributions import (
    Distribution,
    distribution_of,
    gives_variance,
    moments,
    predict_each,
)
from skens.ensemble._final_step import FinalStep
from skens.ensemble._members import Members, Rows
from skens.nets._predict import Overrides


def _parts(aleatoric: np.ndarray, epistemic: np.ndarray) -> Bunch:
    return Bunch(total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic)


def _weights(members: Members) -> np.ndarray:
    """The weight of each of `estimators_`. They sum to 1."""
    return members.estimator_weights(members.ensemble._aggregation().weights)


def entropies(ensemble: BaseEnsemble, X: InputLike) -> Bunch:
    """A classifier's uncertainty."""
    compute = functools.partial(_entropies, Members(ensemble))
    return _parts(*ensemble._in_chunks(compute, X).T.copy())


def _entropies(members: Members, inputs: Inputs, rows: Rows) -> np.ndarray:
    def entropy(proba: np.ndarray) -> np.ndarray:
        proba = proba.clip(0, 1)
        terms = entr(proba) + entr(1 - proba) if members.task == "multilabel" else entr(proba)
        return terms.sum(axis=1)

    outputs, weights = members.outputs(inputs, rows, members.predict_one), _weights(members)
    mixture, aleatoric = np.zeros(()), np.zeros(())
    for index, positions in enumerate(members.positions):
        for position in filter(weights.item, positions):
            proba = _on_classes(members, index, outputs[position])
            mixture = mixture + weights[position] * proba
            aleatoric = aleatoric + weights[position] * entropy(proba)
    # Entropy is concave, so only rounding can take the difference below zero.
    return np.column_stack([aleatoric, (entropy(mixture) - aleatoric).clip(min=0)])


def _on_classes(members: Members, index: int, proba: np.ndarray) -> np.ndarray:
    """A member's probabilities over `classes_`."""
    combiner = members.combiner
    if isinstance(combiner, BaseCombiner) and (
        members.ensemble._unmet or combiner.learn_cost or combiner._relation()[1] is not None
    ):
        # The combiner maps the labels by its cost: it is given this member, and the others abstain.
        blocks = [np.full((len(proba), len(labels)), np.nan) for labels in members.labels]
        blocks[index] = proba
        return FinalStep(members, "combiner").apply(np.hstack(blocks))
    advice = "it can't be compared with the others. Set combiner to one with a cost"
    return members.align(index, proba, advice)


def variances(ensemble: BaseEnsemble, X: InputLike) -> tuple[np.ndarray, Bunch]:
    """A regressor's predictions and its uncertainty, each in the shape of y."""
    owner = type(ensemble).__name__
    if ensemble._sums_scores:
        raise ValueError(
            f"return_std=True needs members that stand alone, but those of {owner} are terms in a "
            "sum. Use VotingRegressor(NetRegressor(distribution='normal')), for example."
        )
    compute = _mixture_moments if pools_predictions(ensemble) else _final_estimator_moments
    found = ensemble._in_chunks(functools.partial(compute, Members(ensemble)), X)
    knows_noise = ensemble._conformal or any(map(gives_variance, ensemble.estimators_))
    if pools_predictions(ensemble) and not knows_noise:
        warn(
            f"No member of this {owner} gives a variance, so its spread is only their disagreement "
            "and leaves out the noise in y: intervals made from it are too narrow. Use "
            "NetRegressor(distribution='normal') as the estimator, or set cv=5."
        )
    mean, aleatoric, epistemic = (ensemble._decide(part).copy() for part in np.hsplit(found, 3))
    return mean, _parts(aleatoric, epistemic)


def _mixture_moments(members: Members, inputs: Inputs, rows: Rows) -> np.ndarray:
    """The prediction, the noise variance and the variance of the means, side by side."""
    ensemble, weights = members.ensemble, _weights(members)
    each = predict_each(members, inputs, rows, offsets=False)
    means = np.stack([one.mean for one in each])
    by_member = [means[member].mean(axis=0) for member in members.positions]
    predicted = Distribution(ensemble._aggregation().combine(np.hstack(by_member)))
    epistemic = np.average((means - predicted.mean) ** 2, axis=0, weights=weights)
    if giving := [i for i, one in enumerate(each) if one.variance is not None and weights[i]]:
        variance = np.average([each[i].variance for i in giving], 0, weights[giving])
        predicted = predicted._replace(variance=variance)
    if ensemble._conformal is not None:
        conformal = Conformal(**ensemble._conformal)
        aleatoric = conformal.completed(predicted).variance * conformal.variance_factor  # type: ignore[operator]
    else:
        aleatoric = np.zeros_like(epistemic) if predicted.variance is None else predicted.variance
    return np.hstack([predicted.mean, aleatoric, epistemic])


def _final_estimator_moments(members: Members, inputs: Inputs, rows: Rows) -> np.ndarray:
    """The same three parts in stacking, of which the last is zero."""
    final = members.ensemble.final_estimator_
    name = "mean of the members" if final is None else type(final).__name__  # after Ctrl-C
    if not gives_variance(final):
        raise ValueError(
            f"return_std=True asks the final estimator, but this {name} gives no standard "
            "deviation. Set final_estimator to one that does, such as BayesianRidge()."
        )
    table = Inputs(Aggregation(members).transform(inputs, rows), name)
    output = moments(final, table, None, Overrides())
    mean, variance, _ = distribution_of(final, output, members.n_outputs, offsets=False)
    return np.hstack([mean, variance, np.zeros_like(mean)])  # type: ignore[list-item]
