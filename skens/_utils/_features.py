"""scikit-learn's conventions for feature counts and names, for data that need not be a matrix."""

from __future__ import annotations

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skens._utils._typing import Labels
from skens._utils._warnings import warn


def check_features(
    estimator: BaseEstimator, count: int | None, names: Labels | None, *, reset: bool
) -> None:
    """Record `n_features_in_` and `feature_names_in_`, or check data against them.

    The messages keep the phrases that scikit-learn's checks and users' warning filters look for.
    """
    if names is not None and not all(isinstance(name, str) for name in names):
        names = None
    if reset:
        if count is not None:
            estimator.n_features_in_ = count
        if names is not None:
            estimator.feature_names_in_ = np.array(names, dtype=object)
        return
    owner = type(estimator).__name__
    fitted = getattr(estimator, "feature_names_in_", None)
    if names is not None and fitted is None:
        warn(f"X has feature names, but {owner} was fitted without feature names")
    elif names is None and fitted is not None:
        warn(f"X does not have valid feature names, but {owner} was fitted with feature names")
    elif names is not None and fitted is not None and list(names) != list(fitted):
        # This raises scikit-learn's error, which lists the differences.
        header = pd.DataFrame(columns=list(dict.fromkeys(map(str, names))))
        validate_data(estimator, header, reset=False, skip_check_array=True)
    expected = getattr(estimator, "n_features_in_", None)
    if None not in (count, expected) and count != expected:
        raise ValueError(
            f"X has {count} features, but {owner} is expecting {expected} features as input."
        )


def check_input_features(estimator: BaseEstimator, input_features: Labels | None) -> None:
    """Check the argument of `get_feature_names_out` against what `fit` saw."""
    if input_features is None:
        return
    if not hasattr(input_features, "__len__"):
        raise TypeError(
            f"input_features={input_features!r:.60} is not valid. Give a list of names."
        )
    fitted = getattr(estimator, "feature_names_in_", None)
    if fitted is not None and list(input_features) != list(fitted):
        raise ValueError("input_features is not equal to feature_names_in_. Leave it out.")
    expected = getattr(estimator, "n_features_in_", len(input_features))
    if len(input_features) != expected:
        raise ValueError(
            f"input_features should have length equal to the number of features, {expected}, but "
            f"has {len(input_features)}. Leave it out."
        )
