import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from ot.backend import get_backend
from scipy import sparse
from scipy.special import softmax

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner
from skens.base import BaseCombiner
from skens.costs import AttributeTable, Cost
from skens.transport import DenseKernel, SparseKernel
from tests.export.common import assert_close, check_eager, check_graph, check_onnx, tensors

COMBINERS = [ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner]


def table(sizes, n_rows=24, y=None, awkward=True):
    """Members in float32's values; with one-hot rows that disagree, and members that abstain."""
    rng, blocks = np.random.default_rng(0), []
    for index, size in enumerate(sizes):
        logits = 2 * rng.normal(size=(n_rows, size))
        if y is not None:
            logits[np.arange(n_rows), (y + index) % size] += 2
        block = softmax(logits, axis=1)
        if awkward:
            block[:4] = np.eye(size)[(np.arange(4) + 2 * index) % size]
            block[4 + index] = np.nan
        blocks.append(block)
    return np.hstack(blocks).astype(np.float32).astype(np.float64)


def distances(n_labels, n_targets):
    return np.abs(np.subtract.outer(np.linspace(0, 1, n_labels), np.linspace(0, 1, n_targets) ** 2))


def neighbours(size):
    """A sparse matrix with short rows, an empty column and a full one."""
    rng = np.random.default_rng(0)
    values = rng.random((size, size)) * (rng.random((size, size)) < 0.03) + np.eye(size)
    values[:, 0], values[:, 5] = 0.1, 0
    return sparse.csr_array(values)


class Doubled(DenseKernel):
    def log_apply_transposed(self, log_u):
        return super().log_apply_transposed(log_u) + np.log(2)

    def apply_transposed(self, u):
        return 2 * super().apply_transposed(u)

    def log_apply(self, log_v):
        return super().log_apply(log_v) + np.log(2)

    def apply(self, v):
        return 2 * super().apply(v)


SETTINGS = {
    "default": ([5] * 3, {}),
    "weights": ([5] * 3, {"weights": [3, 0, 1]}),
    "order": ([4] * 3, {"classes": ["d", "b", "a", "c"]}),
    "cost": ([5] * 3, {"cost": distances(5, 5)}),
    "rectangular": ([2, 5, 3], {"cost": [distances(2, 5), None, distances(3, 5)]}),
    "forbidden": ([4] * 2, {"cost": np.where(distances(4, 4) < 0.3, distances(4, 4), np.inf)}),
    "many labels": ([200] * 3, {}),
    "sparse": ([90] * 3, {"kernel": neighbours(90)}),
    "floors": ([90] * 2, {"kernel": SparseKernel(neighbours(90), np.linspace(1e-3, 0.1, 90))}),
    "sparse cost": ([90] * 2, {"cost": Cost(neighbours(90), fill=3.0)}),
    "own kernel": ([5] * 2, {"kernel": [Doubled(np.eye(5) + 0.1), DenseKernel(np.eye(5))]}),
    "multilabel": ([5] * 3, {"multilabel": True, "member_sizes": [5] * 3}),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("cls", COMBINERS)
def test_settings(cls, name):
    sizes, settings = SETTINGS[name]
    X = table(sizes)
    combiner = cls(**settings).fit(X)
    module = check_eager(combiner, X)
    assert_close(module(torch.tensor(X)), combiner.predict_proba(X), 1e-8)
    assert_close(module.float()(tensors(X)), combiner.predict_proba(X), 1e-4)


SOLVERS = {
    "small reg": ([6] * 3, {"cost": distances(6, 6), "reg": 1e-4, "weights": [1, 2, 4]}),
    "small reg, default cost": ([200] * 3, {"reg": 1e-3}),
    "small reg, many labels": ([70] * 3, {"cost": distances(70, 70), "reg": 2e-4}),
    "the edge of plain products": ([6] * 3, {"reg": 0.0201, "weights": [1, 0, 9], "max_iter": 300}),
    "unbalanced": ([6] * 3, {"cost": distances(6, 6), "reg": 0.05, "reg_m": 0.5}),
    "nearly balanced": ([6] * 3, {"cost": distances(6, 6), "reg": 1e-3, "reg_m": 1e5}),
    "many iterations": ([6] * 3, {"cost": distances(6, 6), "reg": 0.05, "max_iter": 23}),
    "tol": ([6] * 3, {"cost": distances(6, 6), "reg": 0.1, "tol": 1e-2, "max_iter": 1000}),
    "tol, few iterations": (
        [6] * 3,
        {"cost": distances(6, 6), "reg": 2, "tol": 1e-2, "max_iter": 7},
    ),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_settings(name):
    sizes, settings = SOLVERS[name]
    X = table(sizes)
    combiner = WassersteinCombiner(**settings).fit(X)
    module, expected = check_eager(combiner, X), combiner.predict_proba(X)
    # Rounding grows by reg_m / reg, which is 1e8 for the nearly balanced problem.
    assert_close(module(torch.tensor(X)), expected, 1e-7 if name == "nearly balanced" else 1e-8)
    given = tensors(X).requires_grad_()
    found = module.float()(given)
    assert_close(found, expected, 1e-3)
    found[:, 0].sum().backward()
    assert given.grad.isfinite().all()
    assert given.grad.any()


def tuned(cls=WassersteinCombiner, sizes=(4, 4, 4), **settings):
    y = np.arange(200) % 4
    X = table(sizes, len(y), y)
    return cls(tune=True, **settings).fit(X, y), X


@pytest.mark.parametrize("cls", [ArithmeticCombiner, GeometricCombiner, WassersteinCombiner])
def test_tuned(cls):
    combiner, X = tuned(cls)
    assert np.abs(combiner.calibration_["confusions"]).max() > 0.1
    check_eager(combiner, X)


def multilabel_frame():
    """Named members, with their columns mixed, of which each lacks a label."""
    rng = np.random.default_rng(0)
    y = pd.DataFrame(rng.random((60, 3)) < 0.4, columns=list("zxy")).astype(int)
    columns = ["a__x", "b__y", "a__z", "b__x", "c__z", "c__y"]
    X = pd.DataFrame({name: 0.3 * y[name[-1]] + 0.7 * rng.random(60) for name in columns})
    X.iloc[0, [0, 2]], X.iloc[1], X.iloc[2] = np.nan, 0.0, 1.0
    return X, y


@pytest.mark.parametrize("cls", COMBINERS)
def test_members_that_lack_labels(cls):
    X, y = multilabel_frame()
    check_eager(cls(tune=cls is GeometricCombiner).fit(X, y), X)


@pytest.mark.parametrize("likelihood", [False, True])
def test_attributes(likelihood):
    rng = np.random.default_rng(0)
    has = AttributeTable(np.vstack([np.eye(3), [1, 1, 0]]), likelihood=likelihood)
    X = np.hstack([rng.random((24, 4)), table([3], awkward=False)])
    combiner = WassersteinCombiner(kernel=[has, None], max_iter=2).fit(X)
    (check_graph if likelihood else check_eager)(combiner, X)


def test_gradients():
    X = table([4] * 2, 3, awkward=False)
    module = WassersteinCombiner(cost=distances(4, 4), reg=0.1).fit(X).to_torch()
    assert torch.autograd.gradcheck(module, torch.tensor(X, requires_grad=True))


def test_rows_that_the_combiner_refuses_give_nan():
    X = table([3, 3], 6, awkward=False)
    combiner = WassersteinCombiner().fit(X)
    module, expected = combiner.to_torch(), combiner.predict_proba(X)
    assert_close(module(tensors(X.reshape(6, 2, 3))), expected, 1e-6)
    X[0], X[1, 0], X[2, :3], X[3, :3] = np.nan, np.nan, [2, -1, 0], 100 * X[3, :3]
    found = module(tensors(X))
    assert found[:4].isnan().all()
    assert_close(found[4:], expected[4:], 1e-6)
    for wrong in (X[:, :3], X[0], X.reshape(6, 3, 2)):
        with pytest.raises(ValueError, match="fit saw 6 features"):
            module(tensors(wrong))
    with pytest.raises(TypeError, match="such as torch"):
        module(X)


def test_the_module_is_independent():
    combiner, X = tuned(GeometricCombiner, cost=distances(4, 4))
    module, expected = combiner.to_torch(), combiner.predict_proba(X)
    for held in (combiner.weights_, combiner.calibration_["bias"], combiner.kernels_[0]._values):
        held[0] = 9
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(tensors(X)), expected, 1e-5)
    assert module.to("meta")(tensors(X).to("meta")).is_meta


def test_a_large_sparse_kernel_stays_sparse():
    size = 20_000
    X = table([size] * 2, 2, awkward=False)
    kernel = sparse.identity(size) + 0.5 * sparse.eye(size, k=1)
    module = check_eager(WassersteinCombiner(kernel=kernel).fit(X), X)
    assert sum(held.numel() for held in module.buffers()) < 10 * size


class Root(BaseCombiner):
    def pool(self, proba, weights):
        return (weights * get_backend(proba).sqrt(proba)).sum(1)


class Sharpened(WassersteinCombiner):
    def _combine(self, members, weights):
        combined = super()._combine(members, weights)
        squares = combined.scores**2
        return combined._replace(scores=squares / squares.sum(1)[:, None])


class OnNumpy(BaseCombiner):
    def pool(self, proba, weights):
        return (weights * np.sqrt(proba)).sum(1)


class Rounded(ArithmeticCombiner):
    def predict_proba(self, X):
        return super().predict_proba(X).round(1)


@pytest.mark.parametrize("cls", [Root, Sharpened])
def test_a_subclass_on_the_backend(cls):
    X = table([4] * 3)
    check_graph(cls(cost=distances(4, 4)).fit(X), X)


@pytest.mark.parametrize(
    ("cls", "why"), [(OnNumpy, "fails on tensors"), (Rounded, "overrides predict_proba")]
)
def test_other_subclasses_are_refused(cls, why):
    with pytest.raises(TypeError, match=f"{cls.__name__}: it {why}.*POT's backend"):
        cls().fit(table([4] * 3)).to_torch()


@pytest.mark.parametrize("cls", [ArithmeticCombiner, MajorityCombiner])
def test_graph_of_a_mean(cls):
    X = table([90] * 2)
    check_graph(cls(kernel=neighbours(90)).fit(X), X)
    X, y = multilabel_frame()
    check_graph(cls().fit(X, y), X)


def test_onnx_of_a_mean_from_one_example_row():
    sizes, settings = SETTINGS["rectangular"]
    X = table(sizes)
    check_onnx(ArithmeticCombiner(**settings).fit(X), X, example_rows=1)


def test_onnx_of_a_tuned_barycenter_with_learned_costs():
    check_onnx(*tuned(sizes=(4, 2, 4), learn_cost=True, member_sizes=[4, 2, 4], max_iter=1))


def test_onnx_of_a_loop_at_small_reg():
    X = table([70, 90])
    kernels = [DenseKernel.from_cost(distances(70, 90), 2e-4), SparseKernel(neighbours(90))]
    combiner = WassersteinCombiner(kernel=kernels, reg=0.3, reg_m=2, tol=1e-2, max_iter=1000)
    model = check_onnx(combiner.fit(X), X)
    assert "Loop" in {node.op_type for node in model.graph.node}
