"""Type aliases that several packages share."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd
import torch
from scipy import sparse
from torch.utils.data import DataLoader, Dataset

#: Anything that `numpy.asarray` accepts, as in scikit-learn's "array-like".
ArrayLike: TypeAlias = npt.ArrayLike

#: A dense or sparse matrix.
MatrixLike: TypeAlias = ArrayLike | pd.DataFrame | sparse.sparray | sparse.spmatrix

#: The `X` of an estimator's methods.
InputLike: TypeAlias = (
    MatrixLike | torch.Tensor | Mapping[str, Any] | Sequence[Any] | Dataset | DataLoader
)

#: Class labels or column names, in order.
Labels: TypeAlias = Sequence[Hashable] | np.ndarray

Device: TypeAlias = str | torch.device
PathLike: TypeAlias = str | os.PathLike[str]
RandomStateLike: TypeAlias = int | np.random.RandomState | None

# A type checker can't follow the next two: a union would need a cast at nearly every use.

#: A NumPy array or a torch tensor, in code that is written once for both.
Array: TypeAlias = Any

#: A module's input or output: a tensor, or nested dicts, lists and tuples of tensors.
TensorTree: TypeAlias = Any
