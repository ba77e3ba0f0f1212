"""Split the members' uncertainty into what each is unsure of, and what they disagree on.

Every network counts by itself, also those of the folds that make one member under `refit=False`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import entr
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch

from skens._data._inputs import Inputs
from skens._training._foreign import unfrozen
from skens._training._head import Head
from skens._training._probe import wants_variance
from skens._training._skorch import overridden
from skens._utils._checks import preview
from skens._utils._warnings import warn
from skens.combine import _labels
from skens.combine._base import BaseCombiner
from skens.ensemble._base import BaseEnsemble
from skens.ensemble._stacked import stacked_outputs
from skens.ensemble._standalone import Standalone, _spread
from skens.nets import NetRegressor
from skens.nets._predict import predict_moments


def members_stand_alone(ensemble: Any) -> bool:
    """Whether the ensemble's prediction pools its members', so that their spread speaks for it."""
    return isinstance(ensemble, Standalone) and not hasattr(ensemble, "final_estimator")


def check_distribution(ensemble: BaseEnsemble) -> None:
    """Refuse a net with variances where a member is only a term in a sum."""
    if wants_variance(ensemble.estimator) and not isinstance(ensemble, Standalone):
        raise ValueError(
            f"The net has distribution='normal', but a member of {type(ensemble).__name__} is a "
            "term in a sum, and has no variance of its own. Leave distribution out, or use an "
            "ensemble whose members stand alone, such as VotingRegressor."
        )


def _parts(aleatoric: np.ndarray, epistemic: np.ndarray) -> Bunch:
    return Bunch(total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic)


def _shares(ensemble: Any) -> np.ndarray:
    """The weight of each of `estimators_`. They sum to 1."""
    names, combiner = ensemble._names, unfrozen(getattr(ensemble, "combiner_", None))
    weights = np.ones(len(names))
    if isinstance(combiner, BaseCombiner) and hasattr(combiner, "weights_"):
        own = list(combiner.member_names_)  # a frozen one may have them in another order
        weights = combiner.weights_[
            [own.index(n) for n in names] if set(own) == set(names) else ...
        ]
    counts = list(map(len, ensemble._nets_of))
    return np.repeat(weights / weights.sum() / counts, counts)


def entropies(ensemble: Any, X: Any) -> Bunch:
    """A classifier's uncertainty."""
    return _parts(*ensemble._in_chunks(functools.partial(_entropies, ensemble), X).T.copy())


def _entropies(ensemble: Any, inputs: Inputs, rows: Any) -> np.ndarray:
    def entropy(proba: np.ndarray) -> np.ndarray:
        proba = proba.clip(0, 1)
        terms = entr(proba) + entr(1 - proba) if ensemble._task == "multilabel" else entr(proba)
        return terms.sum(axis=1)

    outputs, shares = ensemble._outputs(inputs, rows), _shares(ensemble)
    mixture: Any = 0
    aleatoric: Any = 0
    for member, nets in enumerate(ensemble._nets_of):
        for index in filter(shares.item, nets):
            proba = _on_classes(ensemble, member, outputs[index])
            mixture += shares[index] * proba
            aleatoric += shares[index] * entropy(proba)
    # Entropy is concave, so only rounding can take the difference below zero.
    return np.column_stack([aleatoric, (entropy(mixture) - aleatoric).clip(min=0)])


def _on_classes(ensemble: Any, member: int, proba: np.ndarray) -> np.ndarray:
    """A member's probabilities over `classes_`."""
    combiner, labels = unfrozen(getattr(ensemble, "combiner_", None)), ensemble._labels
    if isinstance(combiner, BaseCombiner) and (
        ensemble._unmet or combiner.learn_cost or combiner._relation()[1] is not None
    ):
        # The combiner knows the way there: it is shown this member, while the others abstain.
        blocks = [np.full((len(proba), len(own)), np.nan) for own in labels]
        blocks[member] = proba
        return ensemble._apply_last_step(ensemble.combiner_, np.hstack(blocks))
    if np.array_equal(labels[member], ensemble.classes_):
        return proba
    if foreign := _labels.missing(list(labels[member]), list(ensemble.classes_)):
        raise ValueError(
            f"Member {ensemble._names[member]!r} predicts {preview(foreign)}, which are not among "
            "classes_, so it can't be compared with the others. Set combiner to one with a cost."
        )
    return _spread(proba, labels[member], ensemble.classes_)


def variances(ensemble: Any, X: Any) -> tuple[np.ndarray, Bunch]:
    """A regressor's predictions and its uncertainty, each in the shape of y."""
    whom = type(ensemble).__name__
    if not isinstance(ensemble, Standalone):
        raise ValueError(
            f"return_std=True needs members that stand alone, but those of {whom} are terms in a "
            "sum. Use VotingRegressor(NetRegressor(distribution='normal')), for example."
        )
    compute = _mixture if members_stand_alone(ensemble) else _of_final_estimator
    found = ensemble._in_chunks(functools.partial(compute, ensemble), X)
    if compute is _mixture and not any(map(_gives_variance, ensemble.estimators_)):
        warn(
            f"No member of this {whom} gives a variance, so its spread is only their disagreement "
            "and leaves out the noise in y: intervals made from it are too narrow. Use "
            "NetRegressor(distribution='normal') as the estimator."
        )
    mean, aleatoric, epistemic = (ensemble._decide(part).copy() for part in np.hsplit(found, 3))
    return mean, _parts(aleatoric, epistemic)


def _mixture(ensemble: Any, inputs: Inputs, rows: Any) -> np.ndarray:
    """The prediction, the noise's variance and the variance of the means, side by side."""
    members, device, width = ensemble.estimators_, ensemble._prediction_device, ensemble._n_outputs
    stacked: Sequence[Any] = [None] * len(members)
    if ensemble.vectorize is not False:
        stacked = stacked_outputs(ensemble, members, inputs, rows, device, moments=True)

    def alone(member: Any) -> np.ndarray:
        if _gives_variance(member):
            return _moments(member, inputs, rows, device)
        return ensemble._output(member, inputs, rows)

    outputs = [alone(m) if own is None else own for m, own in zip(members, stacked, strict=True)]
    shares, means = _shares(ensemble), np.stack([own[:, :width] for own in outputs])
    table = np.hstack([means[own].mean(axis=0) for own in ensemble._nets_of])
    mean = ensemble._combine(table)
    epistemic = np.average((means - mean) ** 2, axis=0, weights=shares)
    aleatoric = np.zeros_like(mean)
    if giving := [index for index, own in enumerate(outputs) if own.shape[1] > width]:
        aleatoric = np.average([outputs[i][:, width:] for i in giving], 0, shares[giving])
    return np.hstack([mean, aleatoric, epistemic])


def _of_final_estimator(ensemble: Any, inputs: Inputs, rows: Any) -> np.ndarray:
    final = ensemble.final_estimator_
    if not _gives_variance(final):
        raise ValueError(
            f"return_std=True asks the final estimator, but this {type(final).__name__} gives no "
            "standard deviation. Set final_estimator to one that does, such as BayesianRidge()."
        )
    table = Inputs(ensemble._table(inputs, rows), type(final).__name__)
    return np.pad(_moments(final, table, None, None), ((0, 0), (0, ensemble._n_outputs)))


def _gives_variance(model: Any) -> bool:
    """Whether a fitted regressor's `predict` can do what `return_std` asks."""
    model = unfrozen(model)
    if isinstance(model, Pipeline):
        return _gives_variance(model[-1])
    if isinstance(model, NetRegressor) and not Head(**model.head_).normal:
        return False
    if isinstance(model, BaseEnsemble) and not members_stand_alone(model):
        return hasattr(model, "final_estimator_") and _gives_variance(model.final_estimator_)
    return "return_std" in inspect.signature(model.predict).parameters


def _moments(model: Any, inputs: Inputs, rows: Any, device: Any) -> np.ndarray:
    """The means and then the variances of a model that gives them."""
    if isinstance(model, NetRegressor) and not overridden(model, ["predict"]):
        return predict_moments(model, inputs, rows, device)
    model, X = unfrozen(model), inputs.subset(rows)
    while isinstance(model, Pipeline):  # which under metadata routing would not pass return_std on
        model, X = unfrozen(model[-1]), model[:-1].transform(X) if len(model) > 1 else X
    mean, std = (np.asarray(part, np.float64) for part in model.predict(X, return_std=True))
    return np.column_stack([mean, std**2])
