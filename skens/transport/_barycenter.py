"""The public `barycenter` function, and the validation of its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse

from skens._utils._checks import check_positive
from skens._utils._typing import Array, ArrayLike, MatrixLike
from skens._utils._warnings import warn
from skens.transport._arrays import (
    amax,
    amin,
    as_type,
    normalize_rows,
    to_numpy,
    to_one_type,
    widen,
)
from skens.transport._inputs import (
    as_cost,
    as_numbers,
    as_reg,
    as_similarities,
    check_room,
    check_scale,
    cost_or_kernel,
    map_distinct,
    one_per_member,
    warn_if_swapped,
)
from skens.transport._kernels import DenseKernel, Kernel
from skens.transport._solver import Solver
from skens.transport._sparse import SparseKernel

_Matrix: TypeAlias = MatrixLike | torch.Tensor | Kernel


class ConvergenceWarning(UserWarning):
    """Some rows did not reach `tol` within `max_iter` Sinkhorn iterations."""


def barycenter(
    histograms: Array | Sequence[Array],
    cost: _Matrix | Sequence[_Matrix] | None = None,
    *,
    kernel: _Matrix | Sequence[_Matrix] | None = None,
    reg: float | torch.Tensor | None = None,
    reg_m: float | torch.Tensor | None = None,
    weights: ArrayLike | torch.Tensor | None = None,
    max_iter: int = 1000,
    tol: float | None = 1e-6,
) -> Array:
    """Compute the entropic Wasserstein barycenter of the members' histograms, row by row.

    Rows are independent problems. A row that would underflow in the input's dtype is solved again
    in float64 or in the log domain, so the result is accurate at any `reg`.

    Parameters
    ----------
    histograms : array or tensor of shape (n_rows, n_members, N), or a list of (n_rows, N_l)
        Finite, non-negative masses. In a balanced problem each is scaled to sum to 1.
    cost : matrix of shape (N, M), or a list with one of shape (N_l, M) per member
        The cost of moving mass from a member's label (row) to a target label (column).
    kernel : matrix, SciPy sparse matrix or Kernel, or a list with one per member
        In place of `cost`: the similarity ``exp(-cost / reg)`` itself.
    reg : float
        The entropic regularisation, in the cost's units. A balanced problem that is given a
        `kernel` needs none.
    reg_m : float, optional
        The penalty on creating or destroying mass. None solves the balanced problem.
    weights : array-like of shape (n_members,) or (n_rows, n_members), optional
        The members' weights, scaled to sum to 1 in each row. Equal by default.
    max_iter : int, default=1000
        Maximum number of Sinkhorn iterations per row.
    tol : float or None, default=1e-6
        A row stops once the relative change of every member's marginal in one iteration is at most
        `tol`. This is checked every five iterations. None runs exactly `max_iter` iterations.

    Returns
    -------
    array or tensor of shape (n_rows, M)
        The barycenters, with the histograms' dtype and device. Rows of a balanced problem sum to 1.
        Gradients flow to every tensor argument, except to exact zeros in a histogram.

    Warns
    -----
    ConvergenceWarning
        If a row does not reach `tol` within `max_iter` iterations.

    Examples
    --------
    Two members predict opposite ends of an ordinal scale. Their barycenter is its middle, to which
    their mean would give no mass.

    >>> import numpy as np
    >>> from skens.transport import barycenter
    >>> cost = np.subtract.outer(np.arange(3), np.arange(3)) ** 2
    >>> barycenter(np.array([[[1.0, 0, 0], [0, 0, 1.0]]]), cost, reg=0.1).round(3)
    array([[0., 1., 0.]])
    """
    check_positive("max_iter", max_iter, integer=True)
    check_positive("tol", tol, also=[None])
    for name, value in (("reg", reg), ("reg_m", reg_m)):
        check_scale(name, value, optional=True)
    members = _split_members(histograms)
    given_tensors = any(map(torch.is_tensor, members))
    kernels = _kernels(members, cost, kernel, reg, balanced=reg_m is None)

    kernel_tensors = [tensor for each in kernels for tensor in each._tensors()]
    members = to_one_type(members, others=[*kernel_tensors, weights, reg, reg_m])
    weights = _row_weights(weights, members)
    members = [
        _checked_masses(index, masses, weights[:, index], balanced=reg_m is None)
        for index, masses in enumerate(members)
    ]
    solver = Solver(reg, reg_m, max_iter, tol, normalize=reg_m is None)
    result, converged = solver.solve(kernels, members, weights, progress=None)
    solver.warn_unless(converged, ConvergenceWarning)
    return result if given_tensors or getattr(result, "requires_grad", False) else to_numpy(result)


def _split_members(histograms: Array | Sequence[Array]) -> list[Array]:
    if isinstance(histograms, list | tuple):
        members = [as_numbers("histograms", member) for member in histograms]
        found: object = [tuple(member.shape) for member in members]
    else:
        stacked = as_numbers("histograms", histograms)
        members = list(stacked.swapaxes(0, 1)) if stacked.ndim == 3 else []
        found = tuple(stacked.shape)
    if not members or any(m.ndim != 2 or len(m) != len(members[0]) for m in members):
        raise ValueError(
            f"histograms has shape {found}. Give one array of shape (n_rows, n_members, n_labels), "
            "or a list with an array of shape (n_rows, n_labels) for each member."
        )
    return members


def kernel_of_cost(cost: Array, reg: float | torch.Tensor, *, balanced: bool) -> Kernel:
    """Return the kernel of a validated cost, shifted to avoid underflow where that is allowed."""
    # A balanced problem moves all of a label's mass, so subtracting a row's minimum changes
    # nothing.
    if balanced and (row_min := amin(cost, 1)[:, None]).any():
        check_room(cost.shape, 8, "cost", getattr(cost, "device", None))
        cost = cost - widen(row_min)
    return DenseKernel._of(cost, as_reg(reg))


def _as_kernel(name: str, matrix: _Matrix, reg: Array, *, balanced: bool) -> Kernel:
    """Return a kernel for a single call. It may share memory with the caller's matrix."""
    if name == "cost":
        warn_if_swapped(name, cost := as_cost(matrix))
        return kernel_of_cost(cost, reg, balanced=balanced)
    if isinstance(matrix, Kernel):
        return matrix
    if sparse.issparse(matrix):
        return SparseKernel(matrix)
    warn_if_swapped(name, similarities := as_similarities(matrix))
    return DenseKernel._of(similarities, None)


def warn_idle_reg(reg: object) -> None:
    """Warn that `reg` has no effect without a cost."""
    warn(
        f"reg={reg} has no effect on a balanced problem with a kernel. Leave reg out, or give a "
        "cost."
    )


def _kernels(
    members: list[Array], cost: Array, kernel: Array, reg: Array, *, balanced: bool
) -> list[Kernel]:
    if cost is None and kernel is None:
        raise ValueError("Neither cost nor kernel is given. Give a cost with reg, or a kernel.")
    name, given = cost_or_kernel(cost, kernel)
    if reg is None and not (balanced and cost is None):
        raise ValueError(
            "reg=None, but a cost or reg_m needs it. Set reg to a positive number, in the cost's "
            "units; the smaller it is, the less the barycenter is blurred."
        )
    if reg is not None and balanced and cost is None:
        warn_idle_reg(reg)
    kernels = map_distinct(
        lambda matrix: _as_kernel(name, matrix, reg, balanced=balanced),
        one_per_member(name, given, len(members), "there are"),
    )
    for index, (each, masses) in enumerate(zip(kernels, members, strict=True)):
        if each.shape != (masses.shape[1], kernels[0].shape[1]):
            raise ValueError(
                f"The {name} of member {index} has shape {each.shape}, but the member has "
                f"{masses.shape[1]} labels and member 0 has {kernels[0].shape[1]} targets. Give "
                f"each member a {name} with a row per label and a column per target."
            )
    return kernels


def _row_weights(weights: ArrayLike | torch.Tensor | None, members: list[Array]) -> Array:
    n_rows, n_members = len(members[0]), len(members)
    values = as_numbers("weights", np.ones(n_members) if weights is None else weights)
    if tuple(values.shape) not in ((n_members,), (n_rows, n_members)):
        raise ValueError(
            f"weights has shape {tuple(values.shape)}. Give one weight per member: the shape "
            f"({n_members},), or ({n_rows}, {n_members}) for weights that differ by row."
        )
    return as_type(normalize_weights(values.reshape(-1, n_members)), members[0])


def normalize_weights(weights: Array) -> Array:
    """Validate rows of weights, and scale each to sum to 1."""
    values = to_numpy(weights)
    valid = ((values >= 0) & (values < np.inf)).all(axis=1) & (values > 0).any(axis=1)
    if not valid.all():
        raise ValueError(
            f"weights holds {values[np.argmin(valid)].tolist()}. Give finite weights that are not "
            "negative and not all zero."
        )
    return normalize_rows(weights / amax(weights, 1)[:, None])  # or the sum could overflow


def _checked_masses(index: int, masses: Array, weights: Array, *, balanced: bool) -> Array:
    valid = to_numpy(((masses >= 0) & (masses < np.inf)).all(1))
    if not valid.all():
        raise ValueError(
            f"Row {np.argmin(valid)} of member {index} in histograms has a negative, NaN or "
            "infinite value. Give masses such as probabilities, not logits."
        )
    if not balanced:
        return masses
    top = amax(masses, 1)
    if (needed := to_numpy((top == 0) & (weights > 0))).any():
        raise ValueError(
            f"Row {np.argmax(needed)} of member {index} in histograms has no mass, so it can't be "
            "balanced. Give the member a weight of 0 on that row, or set reg_m."
        )
    return normalize_rows(masses / (top + (top == 0))[:, None])  # or the sum could overflow
