"""Split an ensemble's predictive uncertainty into its aleatoric and epistemic parts.

Every estimator counts by itself, including the folds that make one member with `refit=False`.
"""

from __future__ import annotations

import functools
import inspect

import numpy as np
from scipy.special import entr
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch

from skens._data._inputs import Inputs
from skens._training._foreign import unfrozen
from skens._training._head import Head
from skens._training._skorch import overridden
from skens._utils._typing import InputLike
from skens._utils._warnings import warn
from skens.combine._base import BaseCombiner
from skens.ensemble._aggregation import Aggregation
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._final_step import FinalStep
from skens.ensemble._members import Members, Rows
from skens.ensemble._stacked import Form
from skens.nets import NetRegressor
from skens.nets._predict import Overrides, predict_moments


def pools_predictions(ensemble: BaseEnsemble) -> bool:
    """Whether the ensemble averages its members' predictions, so that their spread is its own."""
    return not ensemble._sums_scores and not hasattr(ensemble, "final_estimator")


def _parts(aleatoric: np.ndarray, epistemic: np.ndarray) -> Bunch:
    return Bunch(total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic)


def _weights(members: Members) -> np.ndarray:
    """The weight of each of `estimators_`. They sum to 1."""
    weights, counts = members.ensemble._aggregation().weights, list(map(len, members.positions))
    return np.repeat(weights / weights.sum() / counts, counts)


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
    combiner = unfrozen(getattr(members.ensemble, "combiner_", None))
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
    moments = ensemble._in_chunks(functools.partial(compute, Members(ensemble)), X)
    if pools_predictions(ensemble) and not any(map(_gives_variance, ensemble.estimators_)):
        warn(
            f"No member of this {owner} gives a variance, so its spread is only their disagreement "
            "and leaves out the noise in y: intervals made from it are too narrow. Use "
            "NetRegressor(distribution='normal') as the estimator."
        )
    mean, aleatoric, epistemic = (ensemble._decide(part).copy() for part in np.hsplit(moments, 3))
    return mean, _parts(aleatoric, epistemic)


def _mixture_moments(members: Members, inputs: Inputs, rows: Rows) -> np.ndarray:
    """The prediction, the noise variance and the variance of the means, side by side."""
    aggregation, width = members.ensemble._aggregation(), members.n_outputs

    def alone(estimator: BaseEstimator, inputs: Inputs, rows: Rows) -> np.ndarray:
        if _gives_variance(estimator):
            return _moments(estimator, inputs, rows, members.overrides)
        return members.predict_one(estimator, inputs, rows)

    outputs = members.outputs(inputs, rows, alone, Form(moments=True))
    weights, means = _weights(members), np.stack([output[:, :width] for output in outputs])
    mean = aggregation.combine(np.hstack([means[each].mean(axis=0) for each in members.positions]))
    epistemic = np.average((means - mean) ** 2, axis=0, weights=weights)
    aleatoric = np.zeros_like(mean)
    if giving := [index for index, output in enumerate(outputs) if output.shape[1] > width]:
        aleatoric = np.average([outputs[i][:, width:] for i in giving], 0, weights[giving])
    return np.hstack([mean, aleatoric, epistemic])


def _final_estimator_moments(members: Members, inputs: Inputs, rows: Rows) -> np.ndarray:
    """The same three parts in stacking, of which the last is zero."""
    final = members.ensemble.final_estimator_
    name = "mean of the members" if final is None else type(final).__name__  # after Ctrl-C
    if not _gives_variance(final):
        raise ValueError(
            f"return_std=True asks the final estimator, but this {name} gives no standard "
            "deviation. Set final_estimator to one that does, such as BayesianRidge()."
        )
    table = Inputs(Aggregation(members).transform(inputs, rows), name)
    return np.pad(_moments(final, table, None, Overrides()), ((0, 0), (0, members.n_outputs)))


def _gives_variance(model: BaseEstimator) -> bool:
    """Whether a fitted regressor's `predict` can do what `return_std` asks."""
    model = unfrozen(model)
    if isinstance(model, Pipeline):
        return _gives_variance(model[-1])
    if isinstance(model, NetRegressor) and not Head(**model.head_).normal:
        return False
    if isinstance(model, BaseEnsemble) and not pools_predictions(model):
        return hasattr(model, "final_estimator_") and _gives_variance(model.final_estimator_)
    return model is not None and "return_std" in inspect.signature(model.predict).parameters


def _moments(model: BaseEstimator, inputs: Inputs, rows: Rows, overrides: Overrides) -> np.ndarray:
    """The means and then the variances of a model that gives them."""
    if isinstance(model, NetRegressor) and not overridden(model, ["predict"]):
        return predict_moments(model, inputs, rows, overrides)
    model, X = unfrozen(model), inputs.subset(rows)
    while isinstance(model, Pipeline):  # with metadata routing, it would not pass return_std on
        model, X = unfrozen(model[-1]), model[:-1].transform(X) if len(model) > 1 else X
    mean, std = (np.asarray(part, np.float64) for part in model.predict(X, return_std=True))
    return np.column_stack([mean, std**2])
