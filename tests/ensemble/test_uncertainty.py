"""predict_uncertainty and return_std, against their formulas and against known noise."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import bernoulli, entropy, norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import skens
from skens import (
    ArithmeticCombiner,
    GeometricCombiner,
    NetClassifier,
    NetRegressor,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
    WassersteinCombiner,
)
from skens.costs import from_mapping
from skens.ensemble import _base, _distributions
from skens.nets import SoftTree
from tests.helpers import CLASSIFIERS, ENSEMBLES, REGRESSORS, Net64, weights_of

JOINED = ("Fusion", "GradientBoosting", "SoftGradientBoosting", "Stacking")
TRIO = [
    ("a", LogisticRegression()),
    ("b", GaussianNB()),
    ("c", DecisionTreeClassifier(max_depth=1)),
]


def alone(classes):
    return [cls for cls in classes if not cls.__name__.startswith(JOINED)]


def normal(*module, **options):
    return NetRegressor(*module, **{"distribution": "normal", "max_epochs": 4, **options})


def check_variances(ensemble, X, nets, calibrated=False):
    means, stds = np.stack([net.predict(X, return_std=True) for net in nets], axis=1)
    parts, (mean, std) = ensemble.predict_uncertainty(X), ensemble.predict(X, return_std=True)
    noise, spread = (stds**2).mean(axis=0), means.var(axis=0)
    factor = (parts.aleatoric / noise)[0] if calibrated else 1  # one for each target
    assert_allclose(parts.aleatoric, factor * noise)
    assert_allclose(parts.epistemic, spread, atol=1e-12)
    assert_array_equal(parts.total, parts.aleatoric + parts.epistemic)
    assert_allclose(mean, ensemble.predict(X), atol=1e-12)
    assert_allclose(mean, means.mean(axis=0), atol=1e-12)
    assert_allclose(std**2, parts.total)
    assert std.shape == mean.shape == means.shape[1:]


def check_entropies(ensemble, X, proba, weights=None):
    """`proba` has the shape (members, rows, classes)."""
    parts = ensemble.predict_uncertainty(X)
    assert_allclose(parts.total, entropy(np.average(proba, 0, weights), axis=1), atol=1e-6)
    assert_allclose(parts.aleatoric, np.average(entropy(proba, axis=2), 0, weights), atol=1e-6)
    assert_array_equal(parts.total, parts.aleatoric + parts.epistemic)
    assert (parts.epistemic >= 0).all()


def test_the_90_percent_interval_covers_known_varying_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (22000, 3))
    noise = 0.1 + 0.25 * (X[:, 0] + 2)
    y = rng.normal(np.sin(2 * X[:, 0]) + X[:, 1], noise)
    ensemble = VotingRegressor(NetRegressor(distribution="normal"), 5, random_state=0)
    mean, std = ensemble.fit(X[:2000], y[:2000]).predict(X[2000:], return_std=True)
    covered = np.abs(y[2000:] - mean) <= norm.ppf(0.95) * std
    assert ensemble.vectorized_
    assert 0.87 <= covered.mean() <= 0.93
    # One width for all rows would pass that, but not this.
    for third in np.array_split(np.argsort(noise[2000:]), 3):
        assert 0.86 <= covered[third].mean() <= 0.94
    inside, outside = (ensemble.predict_uncertainty(k * X[:500]).epistemic.mean() for k in (1, 4))
    assert outside > 5 * inside


@pytest.mark.parametrize("cls", ENSEMBLES)
def test_predict_uncertainty_exists_where_predictions_are_averaged(cls, plane):
    assert hasattr(cls(), "predict_uncertainty") != cls.__name__.startswith(JOINED)
    if not cls.__name__.startswith(JOINED):
        with pytest.raises(NotFittedError):
            cls().predict_uncertainty(plane[0])


@pytest.mark.parametrize("cls", alone(REGRESSORS))
def test_variances_under_each_strategy(cls, plane):
    X, y = plane
    ensemble = cls(normal(), 2, random_state=0).fit(X, np.column_stack([y, 5 - 100 * y]))
    assert ensemble.predict_members(X).shape == (120, 2, 2)
    check_variances(ensemble, X, ensemble.estimators_, calibrated=cls is skens.BaggingRegressor)


@pytest.mark.parametrize("cls", [c for c in REGRESSORS if c not in alone(REGRESSORS)])
def test_other_strategies_refuse_return_std(cls, plane):
    if cls is StackingRegressor:
        ensemble, message = cls(normal(), 2, cv=2), "LinearRegression gives no standard deviation"
    else:
        with pytest.raises(ValueError, match=f"distribution='normal'.*{cls.__name__}"):
            cls(normal()).fit(*plane)
        ensemble, message = cls(NetRegressor(max_epochs=1), 2), f"those of {cls.__name__} are terms"
    with pytest.raises(ValueError, match=message):
        ensemble.fit(*plane).predict(plane[0], return_std=True)


def test_stacking_gives_its_final_estimators_std(plane):
    X, y = plane
    ensemble = StackingRegressor([("a", Ridge())], final_estimator=BayesianRidge()).fit(X, y)
    expected = ensemble.final_estimator_.predict(ensemble.transform(X), return_std=True)
    assert_allclose(ensemble.predict(X, return_std=True), expected)


@pytest.mark.parametrize("cls", [VotingRegressor, skens.AdversarialTrainingRegressor])
def test_stacked_equals_one_by_one(cls, plane, monkeypatch):
    X, y = plane
    weights = np.random.default_rng(0).uniform(0, 2, 120)
    stacked, looped = (
        cls(normal(Net64, module__n_outputs=4), 3, vectorize=flag, random_state=0).fit(
            X, np.column_stack([y, 10 * y**2]), weights
        )
        for flag in (True, False)
    )
    for one, other in zip(stacked.estimators_, looped.estimators_, strict=True):
        assert_allclose(weights_of(one), weights_of(other), atol=1e-8)
    expected = looped.predict(X, return_std=True)
    monkeypatch.delattr(_distributions, "predict_moments")  # by which a member would run alone
    assert_allclose(stacked.predict(X, return_std=True), expected, rtol=1e-6, atol=1e-8)


def test_each_network_of_the_folds_counts(plane, blobs):
    options = {"n_estimators": 2, "cv": 2, "refit": False}
    ensemble = VotingRegressor(normal(SoftTree), **options).fit(*plane)
    check_variances(ensemble, plane[0], ensemble.estimators_, calibrated=True)
    combiner = ArithmeticCombiner(weights=[3, 1])
    ensemble = VotingClassifier(GaussianNB(), combiner=combiner, **options).fit(*blobs)
    proba = [each.predict_proba(blobs[0]) for each in ensemble.estimators_]
    check_entropies(ensemble, blobs[0], proba, [3, 3, 1, 1])


@pytest.mark.parametrize("routing", [False, True])
def test_any_member_with_return_std(plane, routing):
    X, y = pd.DataFrame(plane[0]).add_prefix("x"), plane[1]
    members = [
        ("net", normal()),
        ("process", GaussianProcessRegressor(alpha=0.1)),
        ("piped", make_pipeline(StandardScaler(), BayesianRidge())),
        ("frozen", FrozenEstimator(normal().fit(X, y))),
        ("nested", VotingRegressor(normal(), 2)),
    ]
    ensemble = VotingRegressor(members).fit(X, y)
    check_variances(ensemble, X, ensemble.estimators_)
    expected = ensemble.predict(X, return_std=True)
    with sklearn.config_context(enable_metadata_routing=routing):
        assert_allclose(ensemble.predict(X, return_std=True), expected)


def test_members_without_a_variance(plane):
    X, y = plane
    ensemble = VotingRegressor(NetRegressor(max_epochs=2), 3).fit(X, y)
    with pytest.warns(UserWarning, match="leaves out the noise") as caught:
        std, parts = ensemble.predict(X, return_std=True)[1], ensemble.predict_uncertainty(X)
    assert [each.filename for each in caught] == [__file__] * 2
    assert_allclose(std, ensemble.transform(X).std(axis=1))
    assert not parts.aleatoric.any()
    mixed = VotingRegressor([("a", Ridge()), ("b", BayesianRidge())]).fit(X, y)
    noise = mixed.estimators_[1].predict(X, return_std=True)[1] ** 2
    assert_allclose(mixed.predict_uncertainty(X).aleatoric, noise)


def test_a_pipeline_passes_return_std_on(plane):
    X, y = plane
    pipe = make_pipeline(StandardScaler(), VotingRegressor(normal(), 2)).fit(X, y)
    expected = pipe[-1].predict(pipe[0].transform(X), return_std=True)
    assert_array_equal(pipe.predict(X, return_std=True), expected)
    with sklearn.config_context(enable_metadata_routing=True):
        pipe[-1].set_predict_request(return_std=True)
        assert_array_equal(pipe.predict(X, return_std=True), expected)


def test_chunked_equals_whole(plane, blobs, monkeypatch):
    cases = [(VotingRegressor(normal(), 2), *plane), (VotingClassifier(TRIO), *blobs)]
    whole = [ensemble.fit(X, y).predict_uncertainty(X) for ensemble, X, y in cases]
    monkeypatch.setattr(_base, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(_base, "_MIN_CHUNK_ROWS", 17)
    for (ensemble, X, _), expected in zip(cases, whole, strict=True):
        for name, values in ensemble.predict_uncertainty(X).items():
            assert_allclose(values, expected[name], atol=1e-12)


@pytest.mark.parametrize("cls", alone(CLASSIFIERS))
def test_entropies_under_each_strategy(cls, blobs):
    ensemble = cls(NetClassifier(max_epochs=2), 2, random_state=0).fit(*blobs)
    check_entropies(ensemble, blobs[0], ensemble.predict_members(blobs[0]).swapaxes(0, 1))


@pytest.mark.parametrize(
    "combiner",
    [
        GeometricCombiner(weights=[5, 0, 1]),
        WassersteinCombiner(weights=[1, 2, 3]),
        ArithmeticCombiner(tune=True),
        LogisticRegression(),
    ],
)
def test_members_count_by_the_combiners_weights(blobs, combiner):
    ensemble = VotingClassifier(TRIO, combiner=combiner).fit(*blobs)
    proba = ensemble.predict_members(blobs[0]).swapaxes(0, 1)
    check_entropies(ensemble, blobs[0], proba, getattr(ensemble.combiner_, "weights_", None))


def test_a_frozen_combiners_weights_go_by_name(blobs):
    table = VotingClassifier(TRIO[::-1]).set_output(transform="pandas").fit_transform(*blobs)
    combiner = FrozenEstimator(ArithmeticCombiner(weights=[1, 2, 7]).fit(table))
    ensemble = VotingClassifier(TRIO, combiner=combiner).fit(*blobs)
    proba = ensemble.predict_members(blobs[0]).swapaxes(0, 1)
    check_entropies(ensemble, blobs[0], proba, [7, 2, 1])


def test_members_that_agree_have_no_epistemic_uncertainty(blobs):
    parts = VotingClassifier(GaussianNB(), 7).fit(*blobs).predict_uncertainty(blobs[0])
    assert ((parts.epistemic >= 0) & (parts.epistemic < 1e-12)).all()


@pytest.mark.parametrize("Combiner", [ArithmeticCombiner, GeometricCombiner, WassersteinCombiner])
def test_members_with_labels_of_their_own(blobs, Combiner):
    X, y = blobs[0], np.array(["ant", "bee", "cat"])[np.unique(blobs[1], return_inverse=True)[1]]
    coarse = LogisticRegression().fit(X, np.where(y == "cat", "mammal", "insect"))
    few = LogisticRegression().fit(X[y != "ant"], y[y != "ant"])
    members = [("coarse", FrozenEstimator(coarse)), ("few", FrozenEstimator(few))]
    cost = from_mapping({"insect": ["ant", "bee"], "mammal": ["cat"]})
    ensemble = VotingClassifier(members, combiner=Combiner(cost=[cost, None])).fit(X, y)
    shared = coarse.predict_proba(X) @ [[0.5, 0.5, 0], [0, 0, 1]]
    expected = np.array([shared, few.predict_proba(X) @ np.eye(3)[1:]])
    parts = ensemble.predict_uncertainty(X)
    assert_allclose(parts.total, entropy(expected.mean(axis=0), axis=1), atol=1e-3)
    assert_allclose(parts.aleatoric, entropy(expected, axis=2).mean(axis=0), atol=1e-3)
    check_entropies(VotingClassifier(members[1:]).fit(X, y), X, expected[1:])
    for combiner in (None, LogisticRegression()):
        with pytest.raises(ValueError, match=r"insect.*cost"):
            clone(ensemble).set_params(combiner=combiner).fit(X, y).predict_uncertainty(X)


def test_the_entropies_of_several_labels_add_up(blobs):
    X = blobs[0]
    ensemble = VotingClassifier(NetClassifier(max_epochs=2), 3).fit(X, X[:, :4] > 0)
    parts = ensemble.predict_uncertainty(X)
    assert_allclose(parts.total, bernoulli.entropy(ensemble.predict_proba(X)).sum(axis=1))
    entropies = bernoulli.entropy(ensemble.predict_members(X)).sum(axis=2)
    assert_allclose(parts.aleatoric, entropies.mean(axis=1))
