import numpy as np
import ot
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

from skens.transport import ConvergenceWarning, DenseKernel, SparseKernel, barycenter
from tests.transport.reference import plain_barycenter, projected_barycenter

LIBRARIES = [pytest.param(np.asarray, id="numpy"), pytest.param(torch.as_tensor, id="torch")]


def line_cost(n):
    return np.subtract.outer(np.linspace(0, 1, n), np.linspace(0, 1, n)) ** 2


def histograms(rows, members, labels, peak=1.0, seed=0):
    logits = peak * np.random.default_rng(seed).normal(size=(rows, members, labels))
    masses = np.exp(logits - logits.max(axis=2, keepdims=True))
    return masses / masses.sum(axis=2, keepdims=True)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("weights", [[0.3, 0.7], [0.1, 0.6, 0.3]])
@pytest.mark.parametrize("reg", [0.02, 0.5])
def test_balanced_agrees_with_pot(library, weights, reg):
    masses, cost = histograms(3, len(weights), 6), line_cost(6)
    found = barycenter(library(masses), cost, reg=reg, weights=weights, tol=1e-12, max_iter=10**5)
    for row, result in zip(masses, found, strict=True):
        expected = ot.bregman.barycenter(
            row.T, cost, reg, np.array(weights), "sinkhorn_log", numItermax=10**5, stopThr=1e-12
        )
        assert_allclose(np.asarray(result), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("weights", [[0.3, 0.7], [0.1, 0.6, 0.3]])
@pytest.mark.parametrize(("reg", "reg_m"), [(0.05, 1.0), (0.3, 2.0), (1.0, 0.1)])
def test_unbalanced_agrees_with_pot(library, weights, reg, reg_m):
    masses = np.random.default_rng(0).uniform(size=(3, len(weights), 6))
    cost = line_cost(6)
    found = barycenter(
        library(masses), cost, reg=reg, reg_m=reg_m, weights=weights, tol=1e-13, max_iter=10**5
    )
    for row, result in zip(masses, found, strict=True):
        expected = ot.unbalanced.barycenter_unbalanced(
            row.T, cost, reg, reg_m, weights=np.array(weights), numItermax=10**5, stopThr=1e-14
        )
        assert_allclose(np.asarray(result), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("reg_m", [None, 1.0])
def test_the_order_of_the_weights_matters(reg_m):
    one, other = (
        barycenter(histograms(1, 2, 6), line_cost(6), reg=0.05, reg_m=reg_m, weights=weights)
        for weights in ([0.3, 0.7], [0.7, 0.3])
    )
    assert np.abs(one - other).max() > 0.01


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("reg_m", [None, 0.7])
@pytest.mark.parametrize("sizes", [(3, 4), (5, 5, 5), (2, 9, 2)])
@pytest.mark.parametrize("n_iter", [1, 7])
def test_rectangular_and_asymmetric_costs(library, reg_m, sizes, n_iter):
    rng = np.random.default_rng(1)
    masses = [rng.dirichlet(np.ones(size), size=4) for size in sizes]
    costs = [rng.uniform(size=(size, 5)) for size in sizes]
    weights = rng.dirichlet(np.ones(len(sizes)), size=4)
    found = barycenter(
        [library(m) for m in masses],
        costs,
        reg=0.2,
        reg_m=reg_m,
        weights=weights,
        max_iter=n_iter,
        tol=None,
    )
    kernels = [np.exp(-cost / 0.2) for cost in costs]
    f = reg_m and reg_m / (reg_m + 0.2)
    expected = [
        plain_barycenter([m[row] for m in masses], kernels, weights[row], n_iter, f)
        for row in range(4)
    ]
    assert_allclose(np.asarray(found), expected, rtol=1e-11)


def test_rows_of_a_cost_are_the_members_labels():
    onward = 1 - np.roll(np.eye(3), 1, axis=1)  # free from each label to the next
    assert_allclose(barycenter(np.array([[[1.0, 0, 0]]]), onward, reg=0.01), [[0, 1, 0]], atol=1e-9)


@pytest.mark.parametrize("reg_m", [None, 0.5])
@pytest.mark.parametrize(("reg", "tol"), [(0.05, 1e-4), (1e-3, None)])
def test_a_row_does_not_depend_on_the_others(reg_m, reg, tol):
    masses = np.concatenate([histograms(900, 3, 8), histograms(900, 3, 8, peak=150)])
    masses = np.random.default_rng(0).permutation(masses)
    settings = {"reg": reg, "reg_m": reg_m, "tol": tol, "max_iter": 5000 if tol else 20}
    together = barycenter(masses, line_cost(8), **settings)
    for row in range(0, len(masses), 97):
        alone = barycenter(masses[row : row + 1], line_cost(8), **settings)
        assert_allclose(alone[0], together[row], atol=1e-12)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 5e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize("reg", [2e-2, 5e-3, 1e-3, 1e-5])
def test_small_reg_is_accurate(library, dtype, atol, reg):
    rng = np.random.default_rng(2)
    one_hot = np.eye(7)[rng.integers(7, size=(6, 3))]
    masses = np.concatenate([one_hot, *(histograms(6, 3, 7, peak) for peak in (1, 10, 40))])
    masses = masses.astype(dtype)
    cost, weights = line_cost(7) + 0.02 * rng.uniform(size=(7, 7)), [0.2, 0.3, 0.5]
    found = barycenter(library(masses), cost, reg=reg, weights=weights, max_iter=30, tol=None)
    assert np.asarray(found).dtype == dtype
    exact = masses.astype(float) / masses.astype(float).sum(axis=2, keepdims=True)
    expected = [projected_barycenter(row, [cost] * 3, reg, weights, 30) for row in exact]
    assert_allclose(np.asarray(found), expected, atol=atol)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unbalanced_rows_that_underflow_are_solved_again(dtype):
    """A constant added to the cost only scales the result, yet takes the kernel out of range."""
    masses, reg, reg_m, shift = histograms(5, 2, 4), 0.01, 10.0, 8.0
    settings = {"reg": reg, "reg_m": reg_m, "tol": 1e-12, "max_iter": 10**5}
    expected = barycenter(masses, line_cost(4), **settings) * np.exp(-shift / (reg_m + reg))
    assert_allclose(
        barycenter(masses.astype(dtype), line_cost(4) + shift, **settings), expected, rtol=1e-5
    )


@pytest.mark.filterwarnings("ignore::skens.transport.ConvergenceWarning")
def test_rows_that_underflow_at_different_iterations_keep_their_places():
    late, early = [[0.6, 0, 0.4], [0.4, 0, 0.6]], [[1, 0, 0], [0, 0, 1]]
    masses, cost = np.float32([late, early]), np.subtract.outer(range(3), range(3)) ** 2
    settings = {"reg": 0.02, "tol": 1e-4, "max_iter": 200}
    alone = [barycenter(row[None], cost, **settings)[0] for row in masses]
    assert_allclose(barycenter(masses, cost, **settings), alone, atol=1e-5)


def test_a_stalled_barycenter_does_not_count_as_converged():
    masses, cost = np.array([[[0.6, 0.0, 0.4], [0.4, 0.0, 0.6]]]), line_cost(3)
    early = [barycenter(masses, cost, reg=2e-3, max_iter=n, tol=None) for n in (10, 20)]
    assert_allclose(*early, atol=1e-9)
    assert_allclose(early[0], [[0.5, 0, 0.5]], atol=1e-6)
    assert_allclose(
        barycenter(masses, cost, reg=2e-3, max_iter=10**4), [[0.4, 0.2, 0.4]], atol=1e-4
    )


def test_rows_that_reach_max_iter_warn():
    masses = np.array([[[0.5, 0.5], [0.5, 0.5]], [[0.9, 0.1], [0.2, 0.8]]])
    with pytest.warns(ConvergenceWarning, match=r"1 of 2 rows \(the first is row 1\).*max_iter=3"):
        barycenter(masses, line_cost(2), reg=0.01, max_iter=3)


@pytest.mark.parametrize("reg_m", [None, 0.5])
@pytest.mark.parametrize("reg", [0.3, 2e-3])
def test_gradients_match_finite_differences(reg, reg_m):
    rng = np.random.default_rng(3)
    arguments = [histograms(2, 2, 3), rng.uniform(0, 3, size=(3, 4)), [0.3, 0.7], reg]
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arguments]

    def solve(masses, cost, weights, reg):
        return barycenter(masses, cost, reg=reg, reg_m=reg_m, weights=weights, max_iter=4, tol=None)

    assert torch.autograd.gradcheck(solve, tensors, eps=1e-8, atol=1e-5)


@pytest.mark.parametrize("reg_m", [None, 0.5])
@pytest.mark.parametrize("reg", [0.1, 1e-2, 1e-3])
def test_gradients_are_finite_for_peaked_and_disagreeing_rows(reg, reg_m):
    masses = np.concatenate([np.eye(6)[None, [0, 5]], histograms(4, 2, 6, 30), histograms(4, 2, 6)])
    masses, cost, weights = (
        torch.tensor(a, dtype=torch.float32, requires_grad=True)
        for a in (masses, line_cost(6), [0.3, 0.7])
    )
    found = barycenter(masses, cost, reg=reg, reg_m=reg_m, weights=weights, max_iter=20, tol=None)
    (found * torch.arange(6)).sum().backward()
    for tensor in (masses, cost, weights):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.abs().sum() > 0


@pytest.mark.parametrize("reg_m", [None, 0.5])
def test_a_member_without_weight_or_mass_changes_nothing(reg_m):
    masses = histograms(4, 3, 5)
    masses[:2, 2] = 0
    settings = {"reg": 0.1, "reg_m": reg_m}
    assert_allclose(
        barycenter(masses, line_cost(5), weights=[1, 2, 0], **settings),
        barycenter(masses[:, :2], line_cost(5), weights=[1, 2], **settings),
        atol=1e-12,
    )


def test_an_unbalanced_row_without_mass_stays_empty():
    assert not barycenter(np.zeros((1, 2, 3)), line_cost(3), reg=0.1, reg_m=1.0).any()


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, DenseKernel, SparseKernel])
def test_a_kernel_gives_the_same_result_as_its_cost(library, form):
    rng = np.random.default_rng(4)
    cost = np.where(rng.uniform(size=(6, 6)) < 0.4, np.inf, line_cost(6))
    np.fill_diagonal(cost, 0)
    masses = np.concatenate([histograms(3, 2, 6), np.eye(6)[None, [0, 5]]])
    found = barycenter(library(masses), kernel=form(np.exp(-cost / 0.3)), max_iter=9, tol=None)
    expected = barycenter(masses, cost, reg=0.3, max_iter=9, tol=None)
    assert_allclose(np.asarray(found), expected, atol=1e-8)
    assert_allclose(expected.sum(axis=1), 1)


def test_numpy_comes_back_as_numpy_from_a_kernel_on_a_device():
    masses, kernel = histograms(3, 2, 4), DenseKernel.from_cost(line_cost(4), 0.2)
    found = barycenter(masses, kernel=kernel.to("cpu"))
    assert isinstance(found, np.ndarray)
    assert_allclose(found, barycenter(masses, kernel=kernel), atol=1e-12)


def test_no_rows():
    assert barycenter(np.empty((0, 2, 3)), np.ones((3, 4)), reg=1).shape == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"histograms": np.ones((2, 3))}, r"histograms has shape \(2, 3\)"),
        ({"histograms": [np.ones((2, 3)), np.ones((1, 3))]}, "histograms has shape"),
        ({"histograms": np.array([[[1, 0, 0], [1, -1, 1]]])}, "Row 0 of member 1"),
        ({"histograms": np.array([[[1, 0, 0], [0, 0, 0]]])}, "member 1 in histograms has no mass"),
        ({"cost": None}, "Neither cost nor kernel"),
        ({"kernel": np.eye(3)}, "Both cost and kernel"),
        ({"cost": np.ones((4, 3))}, r"member 0 has shape \(4, 3\), but the member has 3 labels"),
        ({"cost": [np.ones((3, 3)), np.ones((3, 2))]}, r"member 1 has shape \(3, 2\)"),
        ({"cost": [np.ones((3, 3))] * 3}, "3 matrices, but there are 2 members"),
        ({"cost": np.full((3, 3), np.nan)}, "Row 0 of cost has nan"),
        ({"cost": None, "kernel": -np.eye(3), "reg": None}, "kernel holds -1"),
        ({"reg": None}, "reg=None"),
        ({"reg": 0}, "reg=0"),
        ({"reg_m": -1}, "reg_m=-1"),
        ({"weights": [1, 2, 3]}, r"weights has shape \(3,\)"),
        ({"weights": [0, 0]}, "not all zero"),
        ({"max_iter": 2.5}, "max_iter=2.5"),
        ({"tol": "small"}, "tol='small'"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"histograms": histograms(2, 2, 3), "cost": line_cost(3), "reg": 0.1} | change
    with pytest.raises(ValueError, match=message):
        barycenter(**arguments)


def test_reg_without_effect_warns():
    with pytest.warns(UserWarning, match="reg=0.1 has no effect"):
        barycenter(histograms(1, 2, 3), kernel=np.ones((3, 3)), reg=0.1)


@pytest.mark.parametrize("n_members", [5, 41])
@pytest.mark.parametrize("max_iter", [1, 6])
def test_a_product_of_members_that_underflows_loses_no_digits(n_members, max_iter):
    masses, kernel = histograms(300, n_members, 4, peak=0.1), np.eye(4) + 1e-12
    masses[:, :, 0] *= 5e-9  # five of these make a subnormal float32
    masses /= masses.sum(axis=2, keepdims=True)
    found = barycenter(masses.astype(np.float32), kernel=kernel, max_iter=max_iter, tol=None)
    weights = np.full(n_members, 1 / n_members)
    for row in (0, 299):
        expected = plain_barycenter(masses[row], [kernel] * n_members, weights, max_iter)
        assert_allclose(found[row], expected, rtol=1e-4)


def test_the_products_of_a_dense_kernels_subclass_are_used():
    class Squared(DenseKernel):
        def apply(self, v):
            return super().apply(super().apply(v))

        apply_transposed = apply

    masses, kernel = histograms(3, 2, 6), np.exp(-line_cost(6) / 0.1)
    assert_allclose(
        barycenter(masses, kernel=Squared(kernel)), barycenter(masses, kernel=kernel @ kernel)
    )
