"""Entropic Wasserstein barycenters, batched over rows, for NumPy arrays and torch tensors."""

from skens._utils._public import publish as _publish
from skens.transport._barycenter import ConvergenceWarning, barycenter
from skens.transport._kernels import DenseKernel, Kernel
from skens.transport._sparse import SparseKernel

__all__ = ["ConvergenceWarning", "DenseKernel", "Kernel", "SparseKernel", "barycenter"]

_publish(__name__)
