import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from skens import GeometricCombiner, StackingClassifier, VotingClassifier, WassersteinCombiner
from skens.costs import from_cooccurrence, from_mapping

MEMBERS = [("near", KNeighborsClassifier(1)), ("trees", ExtraTreesClassifier(5, random_state=0))]


@pytest.fixture
def noisy(blobs):
    X, y = blobs
    return X, np.where(np.arange(120) % 4, y, y[::-1])


@pytest.mark.parametrize("option", ["tune", "learn_cost"])
def test_an_ensemble_fits_its_combiner_out_of_fold(noisy, option):
    X, y = noisy
    combiner = GeometricCombiner(**{option: True})
    expected = make_pipeline(VotingClassifier(MEMBERS, cv=5), combiner).fit(X, y).predict_proba(X)
    for ensemble in (
        VotingClassifier(MEMBERS, combiner=combiner),
        StackingClassifier(MEMBERS, final_estimator=combiner),
    ):
        assert_allclose(ensemble.fit(X, y).predict_proba(X), expected)
    with pytest.warns(UserWarning, match="training rows"):
        make_pipeline(VotingClassifier(MEMBERS), combiner).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [{"cost": {"coarse": from_mapping({"low": [0, 1], "high": [2]})}}, {"learn_cost": True}],
)
def test_frozen_members_with_labels_of_their_own(blobs, options):
    X, y = blobs
    coarse = LogisticRegression().fit(X, np.where(y == 2, "high", "low"))
    partial = LogisticRegression().fit(X[y < 2], y[y < 2])
    members = [("coarse", FrozenEstimator(coarse)), ("partial", FrozenEstimator(partial))]
    combiner = WassersteinCombiner(weights=[3, 2], **options)
    ensemble = VotingClassifier(members, combiner=combiner).fit(X, y)
    assert ensemble.score(X, y) > 0.9
    assert list(ensemble.combiner_.member_labels_[0]) == ["high", "low"]


@pytest.mark.parametrize("tune", [False, True])
def test_multilabel_ensembles_take_a_combiner_and_its_threshold(blobs, tune):
    X, _ = blobs
    Y = pd.DataFrame((X[:, :3] > 0).astype(int), columns=["sea", "hill", "town"])
    combiner = WassersteinCombiner(cost=from_cooccurrence(Y), threshold=0.2, tune=tune)
    ensemble = VotingClassifier(MEMBERS, combiner=combiner, cv=3).fit(X[:90], Y[:90])
    assert_array_equal(ensemble.predict(X[90:]), ensemble.predict_proba(X[90:]) > 0.2)
    first = VotingClassifier(MEMBERS, cv=3).set_output(transform="pandas")
    pipe = make_pipeline(first, combiner).fit(X[:90], Y[:90])
    assert_allclose(pipe.predict_proba(X[90:]), ensemble.predict_proba(X[90:]))


def test_a_frozen_combiner_is_aligned_by_name(noisy):
    X, y = noisy
    ensemble = VotingClassifier(MEMBERS).set_output(transform="pandas").fit(X[:60], y[:60])
    table = ensemble.transform(X[60:]).iloc[:, ::-1]
    combiner = GeometricCombiner(weights={"near": 1, "trees": 3}).fit(table)
    ensemble.set_params(combiner=FrozenEstimator(combiner)).fit(X[:60], y[:60])
    assert_allclose(ensemble.predict_proba(X[60:]), combiner.predict_proba(table))
    with pytest.raises(ValueError, match="fitted on 2 members"):
        ensemble.set_params(estimator=MEMBERS[:1]).fit(X, y)
