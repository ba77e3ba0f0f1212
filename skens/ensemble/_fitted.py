"""What every fitted ensemble offers: its members' table, in chunks of bounded memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import TransformerMixin
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skens._data._inputs import Inputs
from skens._utils._bar import rows_bar
from skens._utils._checks import device_if_present
from skens._utils._features import check_input_features
from skens.ensemble._devices import listed_devices
from skens.ensemble._params import MemberParams
from skens.ensemble._stacked import stacked_outputs
from skens.nets._predict import predict, predict_scores

_CHUNK_VALUES = 2**20  # of the members' table, which is never held whole unless it is asked for
_LEAST_CHUNK_ROWS = 1024
_BAR_STEPS = 50
_FEW_VALUES = 2**16


class FittedEnsemble(TransformerMixin, MemberParams, ABC):
    """A transformer that lays its members' predictions side by side."""

    device: Any
    vectorize: bool | str
    verbose: int
    estimators_: list[Any]
    _names: list[str]
    _n_outputs: int

    @abstractmethod
    def _predict(self, inputs: Inputs, rows: np.ndarray | None) -> np.ndarray:
        """The ensemble's probabilities or values for some rows, or for all, as a matrix."""

    @abstractmethod
    def _decide(self, values: np.ndarray) -> np.ndarray:
        """What `predict` returns, given the result of `_predict`."""

    @property
    def named_estimators_(self) -> Bunch:
        """The members by name."""
        return Bunch(**dict(zip(self._names, self.estimators_, strict=True)))

    def _inputs(self, X: Any) -> Inputs:
        if "estimators_" not in vars(self):  # scikit-learn's own check builds all the tags first
            check_is_fitted(self, "estimators_")
        inputs = Inputs.for_fitted(X, self)
        few = type(X) is np.ndarray and X.dtype.kind in "iuf" and 0 < X.size <= _FEW_VALUES
        if few and np.isfinite(X).all():
            inputs.values = X  # scikit-learn's check of them would take as long as the members
        return inputs

    @property
    def _prediction_device(self) -> Any:
        """`device`; or the members' own, if they were loaded on a machine that lacks it."""
        devices = [device_if_present(each) for each in listed_devices(self.device)]
        return self.device if devices and None not in devices else None

    def _in_chunks(self, compute: Callable[[Inputs, Any], np.ndarray], X: Any) -> np.ndarray:
        """The rows of `compute(inputs, rows)` for all of X, in bounded working memory."""
        inputs = self._inputs(X)
        size = max(_LEAST_CHUNK_ROWS, _CHUNK_VALUES // (len(self.estimators_) * self._n_outputs))
        if self.verbose:  # large members take long over few values
            size = min(size, max(_LEAST_CHUNK_ROWS, len(inputs) // _BAR_STEPS))
        if len(inputs) <= size:
            return compute(inputs, None)
        with rows_bar(self, len(inputs)) as bar:
            for start in range(0, len(inputs), size):
                chunk = compute(inputs, np.arange(start, min(start + size, len(inputs))))
                if not start:
                    result = np.empty((len(inputs), *chunk.shape[1:]), chunk.dtype)
                result[start : start + size] = chunk
                bar.update(len(chunk))
        return result

    def _outputs(self, inputs: Inputs, rows: Any, *, scores: bool = False) -> list[np.ndarray]:
        """The predictions, or the scores, of each of `estimators_`."""
        members, device = self.estimators_, self._prediction_device
        outputs: Sequence[Any] = [None] * len(members)
        if self.vectorize is not False:
            outputs = stacked_outputs(self, members, inputs, rows, device, scores=scores)

        def alone(member: Any) -> np.ndarray:
            if scores:
                return predict_scores(member, inputs, rows, device).numpy()
            return self._output(member, inputs, rows)

        pairs = zip(members, outputs, strict=True)
        return [alone(member) if output is None else output for member, output in pairs]

    def _output(self, member: Any, inputs: Inputs, rows: Any) -> np.ndarray:
        """One member's predictions, from itself alone."""
        return predict(member, inputs, rows, self._prediction_device)

    def _member_outputs(self, inputs: Inputs, rows: Any) -> list[np.ndarray]:
        """Each member's columns of the table."""
        return self._outputs(inputs, rows)

    def _member_labels(self) -> list[np.ndarray]:
        """The labels of each member's columns."""
        return [getattr(self, "classes_", np.arange(self._n_outputs))] * len(self._names)

    def _decided(self, inputs: Inputs, rows: Any) -> np.ndarray:
        return self._decide(self._predict(inputs, rows))

    def _table(self, inputs: Inputs, rows: Any) -> np.ndarray:
        return np.concatenate(self._member_outputs(inputs, rows), axis=1)

    def _aligned(self, inputs: Inputs, rows: Any) -> np.ndarray:
        return np.stack(self._member_outputs(inputs, rows), axis=1)

    def transform(self, X: Any) -> np.ndarray:
        """The members' predictions side by side, as a combiner reads them.

        Returns
        -------
        ndarray of shape (n_samples, total number of member outputs)
            Member after member. `get_feature_names_out` names the columns.
        """
        return self._in_chunks(self._table, X)

    def predict_members(self, X: Any) -> np.ndarray:
        """Each member's predictions, of shape (n_samples, n_members, n_outputs)."""
        return self._in_chunks(self._aligned, X)

    def to_torch(self) -> torch.nn.Module:
        """The members and what combines them, as one plain torch module.

        Returns
        -------
        torch.nn.Module
            A copy in evaluation mode. It takes a tensor of inputs, and gives what `predict_proba`
            gives, or a regressor's `predict`. For a table with categories, dates or text, the
            tensor is ``encoder_.transform(X)``.
        """
        from skens._export import to_torch

        return to_torch(self)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns, each of the form ``member__label``."""
        check_is_fitted(self, "estimators_")
        check_input_features(self, input_features)
        members = zip(self._names, self._member_labels(), strict=True)
        return np.array([f"{name}__{x}" for name, labels in members for x in labels], dtype=object)
