"""Fitted estimators as plain torch modules."""

from __future__ import annotations

from sklearn.base import BaseEstimator
from torch import nn

from skens._export._estimators import predict_steps
from skens._export._parts import Exported


def to_torch(estimator: BaseEstimator) -> nn.Module:
    """A fitted estimator as one plain torch module, ready for `torch.export` and ONNX.

    Parameters
    ----------
    estimator : estimator
        An ensemble, a combiner or a net; a pipeline of those, with scikit-learn's common
        numeric transformers and linear models; or a search, a `CalibratedClassifierCV` or a
        `TransformedTargetRegressor` around one.

    Returns
    -------
    torch.nn.Module
        An independent copy, on the CPU and in evaluation mode. It takes a tensor or a dict of
        tensors, and gives what `predict_proba` gives, or a regressor's `predict`. For a table with
        categories, dates or text, the tensor is ``estimator.encoder_.transform(X)``.

    Raises
    ------
    TypeError
        If a part has no form in torch, such as a forest. The message names it.

    Examples
    --------
    >>> import torch
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from skens import VotingClassifier, WassersteinCombiner
    >>> X, y = load_wine(return_X_y=True)
    >>> members = VotingClassifier(n_estimators=2, random_state=0)
    >>> pipeline = make_pipeline(StandardScaler(), members, WassersteinCombiner()).fit(X, y)
    >>> to_torch(pipeline)(torch.tensor(X[[0, 100, 170]], dtype=torch.float32)).argmax(1)
    tensor([0, 1, 2])
    """
    return Exported(predict_steps(estimator)).eval()
