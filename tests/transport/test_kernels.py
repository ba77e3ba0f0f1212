import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import logsumexp

from skens.transport import DenseKernel, Kernel, SparseKernel, barycenter

ENTRIES = np.array([[1.0, 0.0, 0.5, 0.0], [0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 2.0, 0.25]])
MATRIX = ENTRIES + 0.01
KERNELS = {
    "dense": lambda: DenseKernel(MATRIX),
    "cost": lambda: DenseKernel.from_cost(-0.5 * np.log(MATRIX), 0.5),
    "sparse": lambda: SparseKernel(sparse.coo_array(ENTRIES), floor=0.01),
    "floor per row": lambda: SparseKernel(
        sparse.coo_array(ENTRIES + np.array([[0.005], [0], [0.01]])), floor=[0.005, 0.01, 0]
    ),
    "sparse cost": lambda: SparseKernel.from_cost(
        sparse.coo_array((-0.5 * np.log(MATRIX[ENTRIES > 0]), ENTRIES.nonzero()), shape=(3, 4)),
        0.5,
        fill=-0.5 * np.log(0.01),
    ),
}


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]()


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("moved", [False, True])
def test_the_four_products(kernel, library, moved):
    kernel = kernel.to("cpu") if moved else kernel
    rng = np.random.default_rng(0)
    for matrix, plain, log in [
        (MATRIX, kernel.apply, kernel.log_apply),
        (MATRIX.T, kernel.apply_transposed, kernel.log_apply_transposed),
    ]:
        x = rng.uniform(size=(matrix.shape[1], 5))
        assert type(plain(library(x))) is type(log(library(x))) is type(library(x))
        assert_allclose(np.asarray(plain(library(x))), matrix @ x)
        far = -5000 * x
        expected = logsumexp(np.log(matrix)[:, :, None] + far, axis=1)
        assert_allclose(np.asarray(log(library(far))), expected)


def test_products_stay_on_the_device_without_reading_a_value(kernel):
    moved = kernel.to("meta")
    for product, size in ((moved.apply, 4), (moved.apply_transposed, 3)):
        assert product(torch.empty(size, 5, device="meta")).is_meta


def test_the_cache_is_not_pickled(kernel):
    before = pickle.dumps(kernel)
    kernel.apply(torch.ones(4, 1))
    assert pickle.dumps(kernel) == before
    assert_allclose(pickle.loads(before).apply(np.ones((4, 1))), MATRIX.sum(1, keepdims=True))


def test_gradients_work_after_use_in_inference_mode(kernel):
    with torch.inference_mode():
        kernel.apply(torch.ones(4, 1))
    x = torch.ones(4, 1, requires_grad=True)
    kernel.apply(x).sum().backward()
    assert_allclose(x.grad.ravel().numpy(), MATRIX.sum(0), rtol=1e-6)


def test_a_kernel_tracks_updates_of_a_trainable_cost():
    cost = torch.zeros(2, 2, dtype=torch.float64, requires_grad=True)
    kernel = DenseKernel.from_cost(cost, 1.0)
    for step in range(2):
        total = kernel.apply(torch.ones(2, 1, dtype=torch.float64)).sum()
        total.backward()
        assert total.item() == pytest.approx(4 * np.exp(-step))
        cost.data += 1


@pytest.mark.parametrize("fill", [2.0, np.inf])
@pytest.mark.parametrize("reg", [0.5, 1e-3])
def test_gradients_reach_reg_through_a_sparse_kernel(fill, reg):
    stored = np.array([[0.1, 0.3, 0], [0.4, 0.1, 0.5], [0, 0.9, 0.2]])
    rows = torch.tensor(np.random.default_rng(0).dirichlet(np.ones(3), size=(2, 2)))
    gradients = []
    for make, cost in [
        (lambda c, r: SparseKernel.from_cost(c, r, fill), sparse.csr_array(stored)),
        (DenseKernel.from_cost, np.where(stored > 0, stored, fill)),
    ]:
        scale = torch.tensor(reg, dtype=torch.float64, requires_grad=True)
        barycenter(rows, kernel=make(cost, scale), tol=None, max_iter=3)[:, 0].sum().backward()
        gradients.append(scale.grad.item())
    assert gradients[0] == pytest.approx(gradients[1], abs=1e-9)


def test_the_solver_needs_only_the_public_products():
    class Identity(Kernel):
        shape = (2, 2)
        apply = apply_transposed = log_apply = log_apply_transposed = staticmethod(lambda x: x)

        def to(self, device):
            return self

    found = barycenter(np.array([[[0.2, 0.8], [0.5, 0.5]]]), kernel=Identity(), tol=None)
    assert_allclose(found, [[1 / 3, 2 / 3]])
