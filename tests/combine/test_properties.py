"""What holds for any valid input, in the solver and in the combiners."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner
from skens.combine import _table
from skens.costs import Cost
from skens.transport import SparseKernel, _solver, barycenter

# Chance may make a cost that looks like a similarity.
pytestmark = pytest.mark.filterwarnings("ignore:(cost|kernel) looks like a matrix of")
quick = settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
WAYS = [barycenter, WassersteinCombiner, ArithmeticCombiner, GeometricCombiner, MajorityCombiner]
SCALES = st.sampled_from([1.0, 1e-3, 1e3, 1e-30, 1e30, 1e-100, 1e100])


class Problem(NamedTuple):
    members: list  # of (rows, labels) arrays
    costs: list  # None stands for the default
    weights: np.ndarray
    reg: float  # for the solver, and for a combiner unless `auto`
    auto: bool
    reg_m: float | None
    max_iter: int
    rng: np.random.Generator

    def pick(self, members):
        return self._replace(
            members=[self.members[at] for at in members],
            costs=[self.costs[at] for at in members],
            weights=self.weights[members],
        )


def histograms(rng, kind, shape):
    rows = {
        "even": lambda: np.ones(shape),
        "smooth": lambda: rng.random(shape),
        "peaked": lambda: np.exp(-rng.exponential(30, shape)),
        "zeros": lambda: rng.random(shape) * (rng.random(shape) < 0.5),
        "ties": lambda: rng.integers(3, size=shape).astype(float),
        "one-hot": lambda: np.zeros(shape),
    }[kind]()
    empty = np.flatnonzero(~rows.any(axis=1))
    rows[empty, rng.integers(shape[1], size=len(empty))] = 1
    return rows / rows.sum(axis=1, keepdims=True)


def cost_matrix(rng, kind, shape):
    cost = rng.integers(3, size=shape).astype(float) if kind == "steps" else rng.random(shape)
    if kind == "forbidding":
        cost[(rng.random(shape) < 0.5) & (cost > cost.min(axis=1, keepdims=True))] = np.inf
    return {"negative": cost - 3, "offset": cost + 100, "wide": 1e3**cost}.get(kind, cost)


@st.composite
def problems(draw, balanced=False):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_rows, n_members, n_targets = (draw(st.integers(*r)) for r in ((1, 6), (1, 4), (2, 6)))
    sizes = st.one_of(st.just(n_targets), st.integers(1, 7))
    masses = st.sampled_from(["smooth", "peaked", "zeros", "ties", "one-hot", "even"])
    kinds = st.sampled_from(["random", "steps", "forbidding", "negative", "offset", "wide"])
    dtype, scale = draw(st.sampled_from([np.float64, np.float32])), draw(SCALES)
    members, costs = [], []
    for index in range(n_members):
        if index and draw(st.booleans()):
            costs.append(costs[-1])
        else:
            costs.append(scale * cost_matrix(rng, draw(kinds), (draw(sizes), n_targets)))
        members.append(histograms(rng, draw(masses), (n_rows, len(costs[-1]))).astype(dtype))
    if draw(st.integers(0, 4)) == 4:
        costs, scale = [None] * n_members, 1.0
        members = [histograms(rng, draw(masses), (n_rows, n_targets)).astype(dtype) for _ in costs]
    weights = [draw(st.sampled_from([1, 1, 2.3, 0.7, 1e-3, 0])) for _ in members]
    weights[0] = weights[0] or 1
    reg = scale * draw(st.sampled_from([0.3, 0.03, 1e-3, 100.0]))
    ratio = None if balanced else draw(st.sampled_from([None, None, 7.0, 0.5, 1e3, 1e20]))
    auto, max_iter = ratio is None and draw(st.booleans()), draw(st.sampled_from([5, 1, 12]))
    weights = np.array(weights) * draw(SCALES)
    return Problem(members, costs, weights, reg, auto, ratio and ratio * reg, max_iter, rng)


def full_costs(problem):
    default = 1 - np.eye(problem.members[0].shape[1])
    return [default if cost is None else cost for cost in problem.costs]


def solve(way, problem, form=np.asarray, **relation):

    members, relation = problem.members, relation or {"cost": problem.costs}
    options = {
        "reg": problem.reg,
        "reg_m": problem.reg_m,
        "max_iter": problem.max_iter,
        "tol": None,
    }
    if problem.reg_m is None and "kernel" in relation:
        del options["reg"]
    elif problem.auto and way is not barycenter:
        options["reg"] = "auto"
    if way is barycenter:
        relation = relation if "kernel" in relation else {"cost": full_costs(problem)}
        result = barycenter(
            list(map(form, members)), weights=problem.weights, **relation, **options
        )
    else:
        options = options if way is WassersteinCombiner else {}
        sizes = [member.shape[1] for member in members]
        combiner = way(weights=problem.weights, member_sizes=sizes, **relation, **options)
        result = combiner.fit_transform(form(np.hstack(members)))
    assert type(result) is type(form(members[0]))
    assert np.asarray(result).dtype == members[0].dtype
    return np.asarray(result)


def assert_same(found, expected):
    atol = 2e-4 if found.dtype == np.float32 else 1e-7
    assert not np.isnan(expected).any()
    assert_allclose(found, expected, atol=atol, rtol=atol)


ways = pytest.mark.parametrize("way", WAYS)


@ways
@quick
@given(problems(balanced=True), SCALES, st.booleans())
def test_balanced_outputs_are_finite_and_sum_to_one(way, problem, scale, by_kernel):
    relation = {}
    if by_kernel:
        kernels = [np.exp((c.min() - c) / problem.reg) for c in full_costs(problem)]
        relation = {"kernel": [scale * kernel for kernel in kernels]}
    result = solve(way, problem, **relation)
    assert ((result >= 0) & (result <= 1 + 1e-6)).all()
    assert_allclose(result.sum(axis=1), 1, rtol=1e-5)


@ways
@quick
@given(problems())
def test_reordering_members_labels_and_rows_only_reorders_the_result(way, problem):
    expected, rng = solve(way, problem), problem.rng
    rows, targets = map(rng.permutation, expected.shape)
    members, costs = [], []
    for member, cost in zip(problem.members, problem.costs, strict=True):
        labels = targets if cost is None else rng.permutation(len(cost))
        members.append(member[np.ix_(rows, labels)])
        costs.append(cost if cost is None else cost[np.ix_(labels, targets)])
    shuffled = problem._replace(members=members, costs=costs).pick(rng.permutation(len(members)))
    assert_same(solve(way, shuffled), expected[np.ix_(rows, targets)])


@pytest.mark.parametrize("Combiner", WAYS[1:])
@quick
@given(problems())
def test_named_columns_may_come_in_any_order(Combiner, problem):
    frames = {f"m{at}": pd.DataFrame(member) for at, member in enumerate(problem.members)}
    table = pd.concat(frames, axis=1)
    costs = [None if cost is None else pd.DataFrame(cost) for cost in problem.costs]
    named = {"cost": costs, "weights": problem.weights}
    combiner = Combiner(**{k: dict(zip(frames, v, strict=True)) for k, v in named.items()})
    shuffled = table.iloc[:, problem.rng.permutation(table.shape[1])]
    assert_same(combiner.fit_transform(shuffled), combiner.fit_transform(table))


@ways
@quick
@given(problems())
def test_a_member_of_weight_zero_changes_nothing(way, problem):
    weights = problem.weights.copy()
    weights[-1] *= len(weights) == 1
    without = problem.pick(np.flatnonzero(weights))
    assert_same(solve(way, problem._replace(weights=weights)), solve(way, without))


@pytest.mark.parametrize("way", WAYS[1:])
@quick
@given(problems())
def test_a_member_that_abstains_changes_nothing(way, problem):
    # reg="auto" is set once for all rows, so there the new member brings no cost of its own.
    problem = problem._replace(auto=problem.auto and len(set(map(id, problem.costs))) == 1)
    more = problem.pick([*range(len(problem.members)), 0])
    absent = problem.rng.random(len(more.members[0])) < 0.7
    expected = np.where(absent[:, None], solve(way, problem), solve(way, more))
    more.members[-1] = np.where(absent[:, None], np.nan, more.members[-1])
    assert_same(solve(way, more), expected)


@pytest.mark.parametrize("way", WAYS[1:])
@quick
@given(problems(balanced=True), SCALES)
def test_the_scale_of_the_cost_changes_nothing_under_auto(way, problem, scale):
    problem = problem._replace(auto=True)
    scaled = [scale * cost for cost in full_costs(problem)]
    assert_same(solve(way, problem, cost=scaled), solve(way, problem, cost=full_costs(problem)))


@ways
@quick
@given(problems(), st.booleans())
def test_sparse_equals_dense(way, problem, as_kernel):
    costs, held = full_costs(problem), []
    kernels = [np.exp((cost.min() - cost) / problem.reg) for cost in costs]
    for cost, kernel in zip(costs, kernels, strict=True):
        stored = cost < cost.max()
        matrix = sparse.csr_array((cost[stored], stored.nonzero()), shape=cost.shape)
        above = SparseKernel(sparse.csr_array(kernel - kernel.min()), floor=kernel.min())
        held.append(above if as_kernel else Cost(matrix, fill=cost.max()))
    if as_kernel:
        assert_same(solve(way, problem, kernel=held), solve(way, problem, kernel=kernels))
    elif way is barycenter:
        kernels = [cost.to_kernel(problem.reg) for cost in held]
        assert_same(solve(way, problem, kernel=kernels), solve(way, problem))
    else:
        assert_same(solve(way, problem, cost=held), solve(way, problem, cost=costs))


@ways
@quick
@given(problems())
def test_numpy_equals_torch(way, problem):
    assert_same(solve(way, problem, torch.tensor), solve(way, problem))


@ways
@quick
@given(problems(), st.integers(1, 3))
def test_chunked_equals_whole(way, problem, step):
    expected = solve(way, problem)
    with (
        mock.patch.object(_table, "_CHUNK_VALUES", 20 * step),
        mock.patch.object(_solver.Solver, "_chunk_rows", return_value=step),
    ):
        assert_same(solve(way, problem), expected)
