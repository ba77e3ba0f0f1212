import itertools
import math

import pytest
import torch
from numpy.testing import assert_allclose

from skens import NetClassifier, NetRegressor, VotingClassifier, VotingRegressor
from skens.nets import SoftTree


@pytest.fixture
def tree():
    return SoftTree(4, 3, depth=3, penalty=0.7).double()


@pytest.fixture
def X():
    return torch.randn(9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1


def walk(tree, X, turns):
    """The node after some turns, each row's chance of reaching it, and of going right there."""
    right = torch.sigmoid(X @ tree.weight + tree.bias)
    node, reach = 0, torch.ones(len(X), dtype=X.dtype)
    for turn in turns:
        reach = reach * (right[:, node] if turn else 1 - right[:, node])
        node = 2 * node + 1 + turn
    return node, reach, right[:, node] if node < right.shape[1] else None


def test_the_output_is_the_mean_of_the_leaves(tree, X):
    paths = [walk(tree, X, turns) for turns in itertools.product((0, 1), repeat=3)]
    expected = sum(reach[:, None] * tree.leaves[node - 7] for node, reach, _ in paths)
    torch.testing.assert_close(tree(X), expected)


def test_the_balance_penalty(tree, X):
    expected = 0
    for level in range(3):
        for turns in itertools.product((0, 1), repeat=level):
            _, reach, right = walk(tree, X, turns)
            share = float(((reach * right).sum() / reach.sum()).detach())
            expected -= 0.7 * 2**-level * (math.log(share) + math.log(1 - share)) / 2
    assert tree.balance_penalty(X).item() == pytest.approx(expected, rel=1e-5)


def test_training_adds_the_gradient_of_the_penalty(tree, X):
    def gradients(loss):
        return torch.autograd.grad(loss, list(tree.parameters()))

    expected = gradients(tree.eval()(X).square().mean() + tree.balance_penalty(X))
    torch.testing.assert_close(gradients(tree.train()(X).square().mean()), expected)


def test_a_forest_is_stacked_and_equals_the_loop(blobs):
    X, y = blobs
    net = NetClassifier(SoftTree, module__penalty=0.1, max_epochs=10, lr=0.05)
    stacked, looped = (
        VotingClassifier(net, 3, vectorize=vectorize, random_state=0).fit(X, y)
        for vectorize in (True, False)
    )
    assert stacked.score(X, y) > 0.9
    assert_allclose(stacked.transform(X), looped.transform(X), atol=1e-4)


def test_a_forest_of_regressors(plane):
    forest = VotingRegressor(NetRegressor(SoftTree, max_epochs=30), 3, random_state=0)
    assert forest.fit(*plane).score(*plane) > 0.9
