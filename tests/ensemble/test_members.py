"""Lists of unlike members, frozen members, combiners and folds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from skorch import NeuralNetBinaryClassifier
from torch import nn

import skens
from skens import (
    BaggingClassifier,
    GeometricCombiner,
    NetClassifier,
    VotingClassifier,
    WassersteinCombiner,
)
from tests.helpers import Net, classifier, log_softmax, regressor

NAMES = np.array(["cat", "dog", "van"])
COARSE_COST = pd.DataFrame([[0, 0, 1], [1, 1, 0]], index=["animal", "vehicle"], columns=NAMES)


@pytest.fixture
def named(blobs):
    X, y = blobs
    return X, NAMES[y]


@pytest.fixture
def coarse(named):
    X, y = named
    return FrozenEstimator(LogisticRegression().fit(X, np.where(y == "van", "vehicle", "animal")))


def test_each_listed_member_is_what_it_would_be_alone(named):
    X, y = named
    members = [
        ("net", NetClassifier(max_epochs=3, random_state=4)),
        ("tree", DecisionTreeClassifier(max_depth=2, random_state=1)),
        ("linear", LogisticRegression()),
    ]
    ensemble = VotingClassifier(members, random_state=0).fit(X, y)
    alone = np.stack([clone(member).fit(X, y).predict_proba(X) for _, member in members], axis=1)
    assert_allclose(ensemble.predict_members(X), alone)
    assert_allclose(ensemble.predict_proba(X), alone.mean(1))
    assert_array_equal(ensemble.named_estimators_.net.classes_, NAMES)
    assert list(ensemble.get_feature_names_out()[2:4]) == ["net__van", "tree__cat"]


def test_listed_members_are_reached_by_name(named):
    members = [("net", classifier(max_epochs=1)), ("linear", LogisticRegression())]
    grid = {"net__lr": [0.05], "linear": [KNeighborsClassifier()], "linear__n_neighbors": [3]}
    best = GridSearchCV(VotingClassifier(members), grid, cv=2).fit(*named).best_estimator_
    assert (best.estimators_[0].lr, best.estimators_[1].n_neighbors) == (0.05, 3)
    assert best.get_params()["net__lr"] == 0.05
    assert len(best.set_params(net="drop").fit(*named).estimators_) == 1
    assert members[0][1].lr == 0.03


def test_copies_of_a_scikit_learn_estimator_differ(named):
    X, y = named
    tree = DecisionTreeClassifier(max_features=1, max_depth=2, random_state=0)
    members = VotingClassifier(tree, 4).fit(X, y).predict_members(X)
    assert len({member.tobytes() for member in members.swapaxes(0, 1)}) == 4


def test_a_member_whose_draw_lacks_a_class_is_aligned(named):
    X, y = named
    ensemble = BaggingClassifier(KNeighborsClassifier(1), 8, max_samples=2, random_state=0).fit(
        X, y
    )
    members = ensemble.predict_members(X).swapaxes(0, 1)
    for proba, member in zip(members, ensemble.estimators_, strict=True):
        assert_array_equal(NAMES[proba.argmax(1)], member.predict(X))


def test_members_get_a_dataframe_as_it_is(named):
    _, y = named
    X = pd.DataFrame({"word": y, "gap": np.nan})
    encoder = make_column_transformer((OneHotEncoder(), ["word"]))
    members = [
        ("a", make_pipeline(encoder, LogisticRegression())),
        ("b", make_pipeline(encoder, LinearSVC())),
    ]
    assert VotingClassifier(members, cv=3).fit(X, y).score(X, y) == 1


def test_frozen_members_are_used_as_they_are(named):
    X, y = named
    some = LogisticRegression().fit(X[y != "dog"], y[y != "dog"])
    ensemble = VotingClassifier(
        [("some", FrozenEstimator(some)), ("all", LogisticRegression())], cv=3
    )
    with pytest.warns(UserWarning, match="missing_labels"):
        table = ensemble.fit_transform(X, y)
    assert ensemble.estimators_[0].estimator is some
    assert_allclose(table[:, :2], some.predict_proba(X))
    assert_allclose(
        ensemble.predict_members(X)[:, 0], np.insert(some.predict_proba(X), 1, 0, axis=1)
    )
    assert_allclose(ensemble.predict_proba(X), ensemble.predict_members(X).mean(1))


def test_a_frozen_plain_net(blobs):
    X, y = blobs
    net = classifier(verbose=0).fit(np.float32(X), y)
    ensemble = VotingClassifier([("net", FrozenEstimator(net))]).fit(X, y)
    assert_allclose(ensemble.predict_proba(X), net.predict_proba(np.float32(X)), atol=1e-6)


def test_other_labels_need_a_cost_only_to_predict(named, coarse):
    X, y = named
    ensemble = VotingClassifier([("coarse", coarse), ("fine", LogisticRegression())]).fit(X, y)
    assert ensemble.transform(X).shape == (120, 5)
    with pytest.raises(ValueError, match=r"\['animal', 'vehicle'\] of member 0 \('coarse'\).*cost"):
        ensemble.predict(X)
    with pytest.raises(ValueError, match="Use transform"):
        ensemble.predict_members(X)

    combiner = WassersteinCombiner(cost={"coarse": COARSE_COST.iloc[::-1]})
    inside = clone(ensemble).set_params(combiner=combiner).fit(X, y)
    after = make_pipeline(ensemble, combiner).set_output(transform="pandas").fit(X, y)
    assert inside.score(X, y) > 0.9
    assert_allclose(inside.predict_proba(X), after.predict_proba(X))


def test_the_combiner_merges_the_table(named):
    X, y = named
    combiner = GeometricCombiner(weights=[1, 2, 3])
    ensemble = VotingClassifier(classifier(), 3, combiner=combiner).fit(X, y)
    assert ensemble.combiner_.member_names_ == ["member0", "member1", "member2"]
    assert_allclose(ensemble.predict_proba(X), clone(combiner).fit_transform(ensemble.transform(X)))
    ensemble.set_params(combiner__weights=[1, 0, 0]).fit(X, y)
    assert_allclose(ensemble.predict_proba(X), ensemble.predict_members(X)[:, 0])


def test_folds_give_out_of_fold_predictions(named):
    X, y = named
    member, cv = KNeighborsClassifier(3), KFold(4, shuffle=True, random_state=0)
    expected = cross_val_predict(member, X, y, cv=cv, method="predict_proba")
    ensemble = VotingClassifier([("a", member)], cv=cv)
    assert_allclose(ensemble.fit_transform(X, y), expected)
    assert_allclose(ensemble.transform(X), clone(member).fit(X, y).predict_proba(X))

    assert_allclose(ensemble.set_params(refit=False).fit_transform(X, y), expected)
    folds = [clone(member).fit(X[rows], y[rows]).predict_proba(X) for rows, _ in cv.split(X)]
    assert len(ensemble.estimators_) == 4
    assert_allclose(ensemble.transform(X), np.mean(folds, axis=0))


def test_folds_leave_the_final_members_as_they_are(named):
    X, y = named
    with_folds, without = (
        VotingClassifier(classifier(), 2, cv=cv, random_state=0) for cv in (7, None)
    )
    assert_allclose(with_folds.fit(X, y).transform(X), without.fit(X, y).transform(X), atol=1e-6)
    assert with_folds.vectorized_


def test_a_combiner_that_learns_sees_out_of_fold_predictions(named):
    X, y = named
    member = KNeighborsClassifier(1)
    ensemble = VotingClassifier([("a", member)], combiner=LogisticRegression()).fit(X, y)
    table = cross_val_predict(member, X, y, cv=5, method="predict_proba")
    assert_allclose(ensemble.combiner_.coef_, LogisticRegression().fit(table, y).coef_)


@pytest.mark.parametrize(
    "final", [WassersteinCombiner(), classifier(module__n_inputs=6), LinearSVC()]
)
def test_any_final_estimator(named, final):
    ensemble = skens.StackingClassifier(classifier(), 2, final_estimator=final, random_state=0)
    assert ensemble.fit(*named).score(*named) > 0.9


def test_a_bare_module_gets_the_criterion_that_fits_it(named):
    module = nn.Sequential(nn.Linear(6, 3), nn.Softmax(dim=1))
    for bare in (Net, module, Net(end=log_softmax)):
        assert VotingClassifier(bare, 2, reinitialize=True).fit(*named).score(*named) > 0.9


def test_the_nets_own_seed_is_used(named):
    X, y = named
    ensemble = VotingClassifier(NetClassifier(max_epochs=2, random_state=3), 2)
    members = ensemble.fit(X, y).predict_members(X)
    assert_array_equal(ensemble.fit(X, y).predict_members(X), members)
    assert not np.allclose(members[:, 0], members[:, 1])


@pytest.mark.parametrize(
    ("ensemble", "message"),
    [
        (VotingClassifier([LogisticRegression()]), r"\(name, estimator\) pairs"),
        (VotingClassifier([("a", None), ("a", None)]), "a name of its own"),
        (VotingClassifier([("a__b", None)]), "without '__'"),
        (VotingClassifier([("cv", None)]), "not a parameter"),
        (VotingClassifier(Ridge()), "needs a classifier"),
        (VotingClassifier(regressor()), "needs a classifier"),
        (VotingClassifier(LogisticRegression), "can't train"),
        (BaggingClassifier([("a", None)]), "trains copies of one estimator"),
        (skens.FusionClassifier(LogisticRegression()), "can't train"),
        (BaggingClassifier(LogisticRegression(), resample="batch"), "not a skorch net"),
        (VotingClassifier(cv=ShuffleSplit()), "does not partition the rows"),
        (VotingClassifier(combiner="geometric"), "Give an instance of a combiner"),
        (VotingClassifier(combiner=GeometricCombiner(weights=[1, 2])), "not valid for 10 members"),
        (
            VotingClassifier(KNeighborsClassifier(), class_weight="balanced"),
            "takes no sample_weight",
        ),
        (VotingClassifier(class_weight={"cow": 2}), r"keys \['cow'\]"),
    ],
)
def test_mistakes_are_named(named, ensemble, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ensemble.fit(*named)


def test_partial_fit_exists_where_every_member_has_it(named, coarse):
    assert not hasattr(VotingClassifier(LogisticRegression()), "partial_fit")
    ensemble = VotingClassifier([("coarse", coarse), ("bayes", GaussianNB())])
    ensemble.partial_fit(*named, classes=NAMES).partial_fit(*named)
    assert ensemble.estimators_[1].class_count_.sum() == 240


def test_settings_that_the_members_cannot_act_on_warn(blobs):
    X, y = blobs
    fitted = classifier(max_epochs=1, verbose=0).fit(np.float32(X), y)
    with pytest.warns(UserWarning, match=r"without its weights.*module=net\.module_"):
        VotingClassifier(fitted, 2, reinitialize=False).fit(X, y)
    binary = NeuralNetBinaryClassifier(Net, module__n_outputs=1, max_epochs=1, threshold=0.9)
    with pytest.warns(UserWarning, match=r"threshold=0\.9 has no effect"):
        VotingClassifier(binary, 2).fit(X, y == 0)
    tempered = classifier(max_epochs=1, predict_nonlinearity=lambda z: (z / 9).softmax(-1))
    assert VotingClassifier(tempered, 2).fit(X, y).predict_proba(X).max() < 0.5
    with pytest.warns(UserWarning, match="predict_nonlinearity has no effect"):
        skens.FusionClassifier(tempered, 2).fit(X, y)


def test_n_estimators_with_a_list_warns(named):
    with pytest.warns(UserWarning, match="n_estimators=5 has no effect"):
        VotingClassifier([("a", LogisticRegression())], 5).fit(*named)


def test_a_parameter_of_the_default_net_needs_the_net():
    with pytest.raises(ValueError, match=r"estimator__lr can't be set.*NetClassifier"):
        VotingClassifier().set_params(estimator__lr=0.1)
