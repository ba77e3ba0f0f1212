"""Each combiner's formula."""

import numpy as np
import ot
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import gmean
from sklearn.exceptions import ConvergenceWarning

from skens import ArithmeticCombiner, GeometricCombiner, MajorityCombiner, WassersteinCombiner
from skens.combine import _table
from skens.transport import SparseKernel, barycenter

WEIGHTS = np.array([0.2, 0.3, 0.5])
COST = np.subtract.outer(np.arange(4.0), np.arange(4.0)) ** 2


def test_arithmetic(proba):
    result = ArithmeticCombiner(weights=10 * WEIGHTS).fit_transform(proba)
    assert_allclose(result, np.average(proba, axis=1, weights=WEIGHTS))


def test_geometric(proba):
    expected = gmean(proba, axis=1, weights=WEIGHTS[:, None])
    result = GeometricCombiner(weights=WEIGHTS).fit_transform(proba)
    assert_allclose(result, expected / expected.sum(1, keepdims=True))


def test_majority(proba):
    expected = [np.bincount(row.argmax(1), WEIGHTS, minlength=4) for row in proba]
    assert_allclose(MajorityCombiner(weights=WEIGHTS).fit_transform(proba), expected)


def test_a_tied_vote_goes_to_the_first_class():
    X = [[0.1, 0.9, 0.0, 1.0, 0.6, 0.4]]
    combiner = MajorityCombiner(weights=[0.1, 0.2, 0.3], classes=["a", "b"]).fit(X)
    assert combiner.predict(X) == ["a"]


def test_a_coarse_member_splits_its_vote():
    combiner = MajorityCombiner(cost=[[[0, 0, 1], [1, 1, 0]], None])
    assert_allclose(combiner.fit_transform([[0.9, 0.1, 0.2, 0.5, 0.3]]), [[0.25, 0.75, 0]])


def test_one_weight_picks_one_member(Combiner, proba):
    combiner = Combiner(weights=[1, 0, 0]).fit(proba)
    assert_array_equal(combiner.predict(proba), proba[:, 0].argmax(1))
    if Combiner is not MajorityCombiner:
        assert_allclose(combiner.transform(proba), proba[:, 0], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_hot_members_that_disagree(Combiner, dtype):
    result = Combiner().fit_transform(np.eye(3, dtype=dtype)[None, [0, 0, 1]])
    assert result.dtype == dtype
    assert result.argmax() == 0
    assert_allclose(result.sum(), 1, rtol=1e-6)


def test_wasserstein_equals_pot(proba):
    combiner = WassersteinCombiner(cost=COST, reg=0.5, weights=WEIGHTS, max_iter=5000, tol=1e-12)
    expected = [
        ot.bregman.barycenter(row.T, COST, 0.5, WEIGHTS, method="sinkhorn_log", stopThr=1e-13)
        for row in proba[:5]
    ]
    assert_allclose(combiner.fit_transform(proba[:5]), expected, atol=1e-7)


@pytest.mark.parametrize("reg", ["auto", 0.02, 1e-3, 1.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_and_large_batches_agree(reg, dtype):
    rng = np.random.default_rng(0)
    many = rng.dirichlet(np.full(6, 0.05), size=(400, 3)).astype(dtype)
    many[0] = np.eye(6)[:3]
    combiner = WassersteinCombiner(cost=rng.random((6, 5)), reg=reg, weights=[1, 2, 4]).fit(many)
    expected = combiner.transform(many)
    for rows in (slice(1), slice(1, 9)):
        found = combiner.transform(many[rows])
        assert found.dtype == dtype
        assert_allclose(found, expected[rows], atol=1e3 * np.finfo(dtype).eps)


def test_unbalanced_with_a_kernel(proba):
    kernel = np.exp(-COST[:, :3])
    expected = barycenter(proba, kernel=kernel, reg=0.3, reg_m=2, max_iter=5, tol=None)
    result = WassersteinCombiner(kernel=kernel, reg_m=2).fit_transform(proba)
    assert_allclose(result, expected / expected.sum(1, keepdims=True))


def test_auto_reg_is_free_of_the_costs_scale_and_offset(proba):
    fitted = WassersteinCombiner(cost=3 * COST).fit(proba)
    assert fitted.reg_ == pytest.approx(3 / (np.log(4) + 12))
    for cost in (1e-6 * COST, 1e6 * COST, COST + 50):
        assert_allclose(
            WassersteinCombiner(cost=cost).fit_transform(proba), fitted.transform(proba)
        )


def test_auto_reg_does_not_blur_members_that_agree(proba):
    same = np.repeat(proba[:, :1], 3, axis=1)
    assert_allclose(WassersteinCombiner(cost=COST).fit_transform(same), proba[:, 0], atol=1e-5)


def test_the_default_cost_is_sparse_for_many_labels():
    X = np.random.default_rng(0).dirichlet(np.full(200, 0.1), size=(6, 3))
    default = WassersteinCombiner().fit(X)
    assert isinstance(default.kernels_[0], SparseKernel)
    assert_allclose(
        default.transform(X), WassersteinCombiner(cost=1 - np.eye(200)).fit_transform(X)
    )


def test_rows_that_do_not_converge_warn_once(proba):
    combiner = WassersteinCombiner(cost=COST, tol=1e-12, max_iter=5).fit(proba)
    with pytest.warns(ConvergenceWarning, match="of 40 rows") as caught:
        combiner.transform(proba)
    assert len(caught) == 1


def test_reg_without_effect_warns(proba):
    with pytest.warns(UserWarning, match="reg=0.1 has no effect"):
        WassersteinCombiner(kernel=np.exp(-COST), reg=0.1).fit(proba)


@pytest.mark.parametrize(
    "setting",
    [{"reg": 0}, {"reg": "Auto"}, {"reg_m": -1}, {"max_iter": 2.5}, {"tol": 0}, {"device": "gpu"}],
)
def test_bad_settings_are_named(proba, setting):
    ((name, value),) = setting.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        WassersteinCombiner(**setting).fit(proba)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
    ],
)
def test_the_result_is_the_same_on_any_device(proba, device):
    result = WassersteinCombiner(cost=COST, device=device).fit_transform(proba)
    assert isinstance(result, np.ndarray)
    assert_allclose(result, WassersteinCombiner(cost=COST).fit_transform(proba), atol=1e-12)


@pytest.mark.parametrize("Smooth", [ArithmeticCombiner, GeometricCombiner, WassersteinCombiner])
def test_gradients_reach_tensors(Smooth, proba):
    combiner = Smooth(cost=COST).fit(proba)
    logits = torch.tensor(np.log(proba[:2]), requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: combiner.transform(z.softmax(-1)), logits)


def test_a_fitted_combiner_predicts_where_its_device_is_missing(proba):
    combiner = WassersteinCombiner().fit(proba)
    expected = combiner.transform(proba)
    assert_allclose(combiner.set_params(device="cuda:99").transform(proba), expected)
    with pytest.raises(ValueError, match="device='gpu'"):
        combiner.set_params(device="gpu").transform(proba)


@pytest.mark.parametrize("repeats", [1, 100])
def test_verbose_shows_one_bar_if_a_call_is_long(Combiner, table, repeats, capsys, monkeypatch):
    monkeypatch.setattr(_table, "_CHUNK_VALUES", 12 * 30 * repeats)
    table = np.tile(table, (repeats, 1))
    monkeypatch.setattr("skens._utils._bar._LONG_SECONDS", 1e6)
    loud = Combiner(verbose=1).fit(table)
    loud.transform(table)
    monkeypatch.setattr("skens._utils._bar._LONG_SECONDS", 0)
    expected = Combiner().fit_transform(table)
    loud.transform(table[:1])
    assert capsys.readouterr() == ("", "")
    assert_array_equal(loud.transform(table), expected)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert f"{len(table)}/{len(table)}" in err
