"""The members and the final step of an ensemble as torch modules, for `_aggregation.py`."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet
from torch import nn

from skens._export._estimators import error_context, predict_steps, side_by_side
from skens._export._nets import check_net, group_key, nets_module
from skens._export._parts import Formula
from skens._export._transformers import columns_module
from skens._training._foreign import unfrozen
from skens.ensemble._members import Members


def predictions(members: Members) -> list[nn.Module]:
    """Modules that compute `Members.predict`, with the members' columns side by side."""
    names = zip(members.names, members.positions, strict=True)
    name_of = {position: name for name, member in names for position in member}
    method = "predict" if members.task == "regression" else "predict_proba"
    parts: list[nn.Module] = []
    for key, group in itertools.groupby(enumerate(members.estimators), lambda x: _key(x[1])):
        nets = []
        for position, estimator in group:
            with error_context(f"member {name_of[position]!r}"):
                if key is None:
                    parts.append(nn.Sequential(*_on_all_classes(estimator, members)))
                else:
                    nets.append(unfrozen(estimator))
                    check_net(nets[-1], [method, "forward", "forward_iter"])
        if nets:
            parts.append(nets_module(nets, scores=False))
    steps = [side_by_side(members.ensemble, parts)]
    if members.folds:
        steps.append(Formula(_mean_of_folds, columns=_columns_by_fold(members, len(members.folds))))
    return steps


def final_step(
    members: Members, name: str, step: BaseEstimator, columns: np.ndarray | None
) -> list[nn.Module]:
    """Modules that apply a combiner or final estimator to these columns, by default to all."""
    steps: list[nn.Module] = [] if columns is None else [columns_module(None, columns)]
    with error_context(name):
        if _key(step) is None or isinstance(step, FrozenEstimator):
            steps += _on_all_classes(step, members)
        else:
            check_net(step, ["predict" if members.task == "regression" else "predict_proba"])
            steps.append(nets_module([step], scores=False))
    return [*steps, Formula(_as_matrix)]


def _key(estimator: BaseEstimator) -> object:
    """The `group_key` of a net that skens has trained, and None for any other estimator."""
    net = unfrozen(estimator)
    return group_key(net) if isinstance(net, NeuralNet) and hasattr(net, "head_") else None


def _on_all_classes(estimator: BaseEstimator, members: Members) -> list[nn.Module]:
    """An estimator's predictions, with zero for the classes that its training rows lacked."""
    steps = predict_steps(estimator, as_member=True)
    if members.task != "multiclass" or isinstance(estimator, FrozenEstimator | NeuralNet):
        return steps
    if len(estimator.classes_) == members.n_outputs:
        return steps
    return [
        *steps,
        Formula(torch.mm, mat2=estimator.classes_[:, None] == members.ensemble.classes_),
    ]


def _columns_by_fold(members: Members, n_folds: int) -> np.ndarray:
    """For each fold, the columns of its estimators. All folds share those of a frozen member."""
    blocks, start = [], 0
    for positions, labels in zip(members.positions, members.labels, strict=True):
        columns = start + np.arange(len(positions) * len(labels)).reshape(len(positions), -1)
        blocks.append(np.broadcast_to(columns, (n_folds, len(labels))))
        start += columns.size
    return np.hstack(blocks)


def _mean_of_folds(table: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return table.index_select(1, columns.flatten()).reshape(-1, *columns.shape).mean(1)


def _as_matrix(values: torch.Tensor) -> torch.Tensor:
    return values[:, None] if values.ndim == 1 else values
