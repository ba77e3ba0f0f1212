"""Quantiles, intervals and sets of the ensembles, and the quantile net."""

import pickle

import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import skens
from skens import NetRegressor, RegressionCombiner, VotingClassifier, VotingRegressor
from skens.plot import CoverageDisplay, FanChartDisplay
from tests.helpers import Net64


def skewed(n_rows, seed):
    """A positive target whose mean is the first feature, with exponential noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(1, 5, (n_rows, 2))
    return X, X[:, 0] * rng.exponential(size=n_rows)


(X, Y), (X_NEW, Y_NEW) = skewed(1500, 0), skewed(5000, 1)


def net(distribution=None, **options):
    settings = {"max_epochs": 15, "early_stopping": True, "module__hidden_sizes": (16,)}
    return NetRegressor(distribution=distribution, **settings | options)


def coverage(bounds, y=Y_NEW):
    return np.mean((bounds[..., 0] <= y) & (y <= bounds[..., 1]), axis=0)


@pytest.fixture(scope="module")
def quantile_nets():
    return VotingRegressor(net("quantile"), vectorize=True, random_state=0).fit(X, Y)


@pytest.fixture(scope="module")
def linear():
    return VotingRegressor(LinearRegression(), 1, cv=5).fit(X, Y)


MIXED = [("quantile", net("quantile")), ("normal", net("normal")), ("line", LinearRegression())]


@pytest.mark.parametrize(
    "ensemble",
    [
        VotingRegressor(net()),
        VotingRegressor(net("normal")),
        VotingRegressor(BayesianRidge(), 1, cv=3, refit=False),
        VotingRegressor(MIXED, cv=2, combiner=RegressionCombiner("pool", tune=True)),
        VotingRegressor(MIXED, cv=2, combiner=RegressionCombiner("median")),
        skens.BaggingRegressor(DecisionTreeRegressor(min_samples_leaf=10)),
        skens.SnapshotEnsembleRegressor(net(early_stopping="auto"), 2, cv=2),
        skens.HyperEnsembleRegressor(net("quantile"), {"lr": [0.01, 0.03]}, cv=3),
    ],
)
def test_the_interval_covers_and_misses_evenly(ensemble):
    low, high = ensemble.set_params(random_state=0).fit(X, Y).predict_interval(X_NEW).T
    assert np.mean(low > Y_NEW) == pytest.approx(0.05, abs=0.025)
    assert np.mean(high < Y_NEW) == pytest.approx(0.05, abs=0.025)
    assert low.min() >= 0
    mean, std = ensemble.predict(X_NEW, return_std=True)
    assert np.mean((Y_NEW - mean) ** 2 / std**2) == pytest.approx(1, abs=0.3)
    assert_allclose(std**2, ensemble.predict_uncertainty(X_NEW).total)


def test_the_quantile_net_learns_the_shape_and_predicts_the_mean(quantile_nets):
    levels = np.array([0.1, 0.5, 0.9])
    ratios = quantile_nets.predict_quantiles(X_NEW, levels) / X_NEW[:, :1]
    assert_allclose(ratios.mean(axis=0), -np.log(1 - levels), rtol=0.12, atol=0.02)
    assert np.mean(quantile_nets.predict(X_NEW) / X_NEW[:, 0]) == pytest.approx(1, abs=0.07)


def test_quantiles_never_cross(quantile_nets):
    far, levels = np.random.default_rng(0).normal(0, 100, (200, 2)), np.linspace(0.001, 0.999, 99)
    untrained = net("quantile", max_epochs=0).fit(X, Y - 5)
    for model in (quantile_nets, quantile_nets.estimators_[0], untrained):
        assert np.diff(model.predict_quantiles(far, levels)).min() >= 0
    some = quantile_nets.predict_quantiles(far, levels[[70, 3]])
    assert_allclose(some, quantile_nets.predict_quantiles(far, levels)[:, [70, 3]])


@pytest.mark.parametrize(("n_outputs", "levels"), [(8, None), (6, [0.8, 0.2])])
def test_an_own_module_stacks_and_agrees_with_the_loop(plane, n_outputs, levels):
    X, y = plane[0], np.column_stack([plane[1], 1e3 * plane[1]])
    options = {"module__n_outputs": n_outputs, "levels": levels, "max_epochs": 3}
    member, weights = NetRegressor(Net64, distribution="quantile", **options), np.arange(120) % 3
    stacked, looped = (
        VotingRegressor(member, 2, cv=2, vectorize=each, random_state=0).fit(X, y, weights)
        for each in (True, False)
    )
    assert stacked.predict_interval(X).shape == (120, 2, 2)
    assert_allclose(stacked.predict_interval(X), looped.predict_interval(X), rtol=1e-6)
    assert_allclose(stacked.to_torch()(torch.tensor(X)).detach(), stacked.predict(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": Net64, "module__n_outputs": 1}, "has 1 outputs, but .* 13 levels needs 14"),
        ({"levels": [0.5]}, "at least two"),
        ({"levels": [10, 90]}, r"levels has \[10"),
        ({"criterion": torch.nn.HuberLoss}, "Leave criterion"),
        ({"variance_factor": 2}, "no variance to act on"),
        ({"distribution": "normal", "levels": [0.1, 0.9]}, "distribution='quantile', or leave"),
    ],
)
def test_bad_settings_of_the_quantile_net(plane, options, message):
    with pytest.raises(ValueError, match=message):
        NetRegressor(**{"distribution": "quantile", **options}).fit(*plane)


def test_the_bounds_are_the_conformal_ranks_of_the_out_of_fold_errors():
    x, y = X[:59], Y[:59] - 9
    errors = np.sort(y - cross_val_predict(LinearRegression(), x, y, cv=5))
    ensemble = VotingRegressor(LinearRegression(), 1, cv=5).fit(x, y)
    offsets = ensemble.predict_interval(x[:1])[0] - ensemble.predict(x[:1])
    assert_allclose(offsets, errors[[2, 56]])  # the ranks 3 and 57 of 60
    with pytest.raises(ValueError, match=r"confidence_level=0\.98 needs at least 99 rows.*are 59"):
        ensemble.predict_interval(x, 0.98)


class Noisy(DummyRegressor):
    """Predicts a random function of its own, so an ensemble has less error than a member."""

    def fit(self, X, y):
        self.direction_ = np.random.normal(size=2) * 1e4
        return super().fit(X, y)

    def predict(self, X):
        return 0.9 * np.sin(X @ self.direction_)


def test_a_members_errors_are_narrowed_to_the_ensembles():
    y, y_new = (np.random.default_rng(seed).normal(size=n) for seed, n in ((0, 1500), (1, 5000)))
    bagging = skens.BaggingRegressor(Noisy(), 20, bootstrap=False, max_samples=0.95, random_state=0)
    assert coverage(bagging.fit(X, y).predict_interval(X_NEW), y_new) == pytest.approx(
        0.9, abs=0.025
    )


def test_the_width_follows_the_prediction(linear):
    bounds, is_small = linear.predict_interval(X_NEW), X_NEW[:, 0] < 2
    for rows in (is_small, X_NEW[:, 0] > 4):
        assert np.mean(Y_NEW[rows] > bounds[rows, 1]) == pytest.approx(0.05, abs=0.025)


def test_rows_count_by_their_weights():
    y = np.random.default_rng(0).normal(size=1500) * np.tile([1, 10], 750)
    ensemble = VotingRegressor(DummyRegressor(), 1, cv=3).fit(X, y, np.tile([1, 1e-6], 750))
    assert_allclose(ensemble.predict_interval(X[:1])[0], [-1.645, 1.645], atol=0.3)


def test_a_variance_factor_of_the_users_is_kept():
    ensemble = VotingRegressor(net("normal", variance_factor=9.0), 2, random_state=0).fit(X, Y)
    variances = [each.predict(X, return_std=True)[1] ** 2 for each in ensemble.estimators_]
    assert_allclose(ensemble.predict_uncertainty(X).aleatoric, np.mean(variances, axis=0))


def test_without_held_out_rows_the_error_says_what_to_set():
    plain = VotingRegressor(LinearRegression(), 2).fit(X, Y)
    grouped = skens.BaggingRegressor(LinearRegression()).fit(X, Y, groups=np.arange(1500) // 5)
    further = VotingRegressor(net(max_epochs=1), 2).fit(X, Y).partial_fit(X, Y)
    for ensemble in (plain, grouped, further):
        with pytest.raises(ValueError, match=r"predict_interval needs rows .* Set cv=5"):
            ensemble.predict_interval(X)
    flexible = VotingRegressor(LinearRegression(), 2, combiner=DecisionTreeRegressor()).fit(X, Y)
    with pytest.raises(ValueError, match="combiner DecisionTreeRegressor has learned from all"):
        flexible.predict_quantiles(X, 0.5)
    assert not hasattr(skens.FusionRegressor(), "predict_interval")


@pytest.mark.parametrize("level", [0, 1, 90, "0.9", [0.9], np.nan])
def test_a_bad_level_is_refused_by_name(linear, level):
    with pytest.raises(ValueError, match="confidence_level="):
        linear.predict_interval(X, level)
    with pytest.raises(ValueError, match="levels"):
        linear.predict_quantiles(X, [level])


def test_the_calibration_is_saved(quantile_nets, tmp_path):
    skens.save(quantile_nets, tmp_path / "nets.skens")
    for loaded in (skens.load(tmp_path / "nets.skens"), pickle.loads(pickle.dumps(quantile_nets))):
        assert_array_equal(loaded.predict_interval(X), quantile_nets.predict_interval(X))


@pytest.mark.parametrize(
    "transform",
    [
        {"func": np.log, "inverse_func": np.exp},
        {"func": np.negative, "inverse_func": np.negative},
        {"transformer": StandardScaler()},
    ],
)
def test_intervals_through_wrappers(linear, transform):
    inner = TransformedTargetRegressor(make_pipeline(StandardScaler(), linear), **transform)
    model = GridSearchCV(make_pipeline(StandardScaler(), inner), {}, cv=2).fit(X, Y)
    assert coverage(skens.predict_interval(model, X_NEW)) == pytest.approx(0.9, abs=0.025)
    assert np.mean(skens.predict_quantiles(model, X_NEW, 0.2)[:, 0] > Y_NEW) == pytest.approx(
        0.2, abs=0.04
    )
    if "transformer" in transform:
        assert skens.predict_interval(model, [[-9.0, 1]]).min() == 0


def test_a_model_without_intervals_is_named():
    with pytest.raises(
        TypeError, match="ends in a LinearRegression, which has no predict_quantiles"
    ):
        skens.predict_interval(make_pipeline(LinearRegression()).fit(X, Y), X)


LABELS, LABELS_NEW = (np.digitize(y, [0.3, 2, 5]) for y in (Y, Y_NEW))


@pytest.mark.parametrize(
    "ensemble",
    [
        VotingClassifier(skens.NetClassifier(max_epochs=5, early_stopping=True)),
        VotingClassifier(LogisticRegression(), 1, cv=3, class_weight="balanced"),
        skens.BaggingClassifier(LogisticRegression(), combiner=skens.GeometricCombiner()),
        skens.HyperEnsembleClassifier(LogisticRegression(), {"C": [0.01, 1]}),
    ],
)
def test_sets_cover(ensemble):
    names = np.array(["d", "c", "b", "a"])
    model = make_pipeline(StandardScaler(), ensemble.set_params(random_state=0))
    sets = skens.predict_set(model.fit(X, names[LABELS]), X_NEW, 0.8)
    assert sets.dtype == bool
    assert sets[np.arange(5000), 3 - LABELS_NEW].mean() == pytest.approx(0.8, abs=0.03)


def test_a_multilabel_set_holds_all_true_labels():
    Ys = [np.column_stack([y > 2, y < 1, x[:, 1] > 3]) for x, y in ((X, Y), (X_NEW, Y_NEW))]
    ensemble = VotingClassifier(OneVsRestClassifier(LogisticRegression()), 1, cv=3).fit(X, Ys[0])
    assert (ensemble.predict_set(X_NEW) >= Ys[1]).all(axis=1).mean() == pytest.approx(
        0.9, abs=0.025
    )


def test_the_report_scores_an_ensembles_intervals(linear):
    report = skens.compare(linear, X_NEW, Y_NEW, combiners=[])
    assert report.coverage["ensemble"] == pytest.approx(coverage(linear.predict_interval(X_NEW)))
    assert np.isnan(report.coverage["member0"])


def test_the_displays(linear):
    curve = CoverageDisplay.from_estimator(linear, X_NEW, Y_NEW)
    assert_allclose(*curve.line_.get_data(), atol=0.04)
    fan = FanChartDisplay.from_estimator(linear, X[:50], Y[:50], x=X[:50, 0])
    order = X[:50, 0].argsort()
    assert_allclose(fan.bounds[:, 1], linear.predict_interval(X[order], 0.8))
    assert_array_equal(fan.ax_.lines[1].get_xydata(), np.column_stack([X[order, 0], Y[order]]))
    assert len(fan.ax_.collections) == 3
    with pytest.raises(ValueError, match=r"x has shape \(3,\)"):
        FanChartDisplay.from_estimator(linear, X, x=[1, 2, 3])
    plt.close("all")
