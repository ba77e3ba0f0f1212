"""Members, labels and losses that users bring, beside the plain nets."""

import io
import os

import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as scikit
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import BatchScoring, Checkpoint, EpochScoring
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from torch import nn

import skens
from skens import (
    ArithmeticCombiner,
    BaggingClassifier,
    NetClassifier,
    NetRegressor,
    VotingClassifier,
    VotingRegressor,
)
from skens.ensemble import _boosting
from tests.helpers import Net, classifier, flat, regressor

NAMES = np.array(["oak", "ash", "elm"])


def test_xgboost_gets_numbers_without_gaps(blobs):
    trees = pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1)
    X, y = blobs[0], NAMES[blobs[1]]
    y[0] = "box"  # which some draws lack
    for model in (
        VotingClassifier([("trees", make_pipeline(StandardScaler(), trees)), ("nb", GaussianNB())]),
        BaggingClassifier(trees, 5, random_state=0),
        BaggingClassifier(trees, 5, random_state=0, combiner=skens.MajorityCombiner()),
        skens.StackingClassifier(
            trees,
            1,
            final_estimator=trees,
            cv=[(np.arange(60), np.arange(60, 120)), (np.arange(60, 120), np.arange(60))],
        ),
    ):
        assert model.fit(X, y).score(X, y) > 0.85


@pytest.mark.parametrize("end", [None, flat])
def test_a_skorch_net_in_a_pipeline_gets_its_types_and_shapes(plane, blobs, end):
    X, y = 100 * plane[0], plane[1]
    member = make_pipeline(StandardScaler(), regressor(module__end=end, max_epochs=15))
    assert VotingRegressor(member, 2, random_state=0).fit(X, y).score(X, y) > 0.9
    member, y = make_pipeline(StandardScaler(), classifier()), NAMES[blobs[1]]
    assert VotingClassifier(member, 2, random_state=0).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("labels", [[2, 1], ["sound", "faulty"]])
@pytest.mark.parametrize("options", [{}, {"use_caching": False}, "batches"])
@pytest.mark.parametrize("count", [1, 2])
def test_scorers_see_the_users_labels(blobs, labels, options, count):
    X, y = blobs[0], np.array(labels)[(blobs[1] == 0) * 1]
    scorer = make_scorer(f1_score, pos_label=labels[1])
    kind, options = (BatchScoring, {}) if options == "batches" else (EpochScoring, options)
    net = NetClassifier(max_epochs=1, callbacks=[kind(scorer, name="f1", **options)])
    net.set_params(train_split=predefined_split(Dataset(X[90:], y[90:])))
    member = VotingClassifier(net, count, random_state=0).fit(X[:90], y[:90]).estimators_[0]
    assert member.history[-1, "f1"] == pytest.approx(scorer(member, X[90:], y[90:]))


def test_a_draw_of_one_class_gets_a_row_of_the_other(blobs):
    X, y, weights = blobs[0], np.arange(120) < 2, np.arange(120) < 100
    bagging = BaggingClassifier(LogisticRegression(), 20, max_samples=0.2, random_state=0)
    for rows in bagging.fit(X, y, sample_weight=weights).estimators_samples_:
        assert y[rows].any()
        assert weights[rows].all()


@pytest.mark.parametrize("weights", [{"a": 5, "b": 1, "c": 3}, [5, 1, 3], [1, 3]])
def test_a_dropped_member_takes_its_weight_and_cost_along(blobs, weights):
    combiner = ArithmeticCombiner(weights=weights, cost=[1 - np.eye(3)] * 3)
    vote = VotingClassifier([(name, GaussianNB()) for name in "abc"], combiner=combiner)
    assert_allclose(vote.set_params(a="drop").fit(*blobs).combiner_.weights_, [0.25, 0.75])


def test_a_vote_counts_each_members_own_prediction(blobs):
    X, y = blobs[0], (blobs[1] == 0) * 1
    members = [
        (f"m{i}", FixedThresholdClassifier(LogisticRegression(C=C), threshold=0.1))
        for i, C in enumerate([0.01, 0.1, 1])
    ]
    ours = VotingClassifier(members, combiner=skens.MajorityCombiner()).fit(X, y).predict(X)
    assert_array_equal(ours, scikit.VotingClassifier(members).fit(X, y).predict(X))
    assert ours.sum() > y.sum()


@pytest.mark.parametrize("vectorize", ["auto", False])
@pytest.mark.parametrize(
    ("cls", "net"), [(VotingClassifier, classifier), (VotingRegressor, regressor)]
)
def test_a_member_that_gives_nan_is_named(blobs, cls, net, vectorize):
    ensemble = cls(net(max_epochs=1), 3, vectorize=vectorize).fit(*blobs)
    with torch.no_grad():
        ensemble.estimators_[1].module_.out.bias.fill_(np.nan)
    with pytest.warns(UserWarning, match=r"members \['member1'\] give NaN"):
        assert np.isfinite(ensemble.predict(blobs[0])).all()


@pytest.mark.filterwarnings("ignore:.*drawn by every member")
@pytest.mark.parametrize("how", ["warm_start", "partial_fit"])
def test_no_out_of_bag_score_after_other_rows(blobs, how):
    X, y = blobs
    bagging = BaggingClassifier(classifier(max_epochs=1), 3, oob_score=True, warm_start=True)

    def train(rows):
        if how == "partial_fit":
            return bagging.partial_fit(rows, y)
        return bagging.set_params(n_estimators=bagging.n_estimators + 1).fit(rows, y)

    train(X)
    assert 0 <= train(X).oob_score_ <= 1
    for rows in (X[::-1], X):
        with pytest.warns(UserWarning, match="gives no oob_score_"):
            assert not hasattr(train(rows), "oob_score_")


@pytest.mark.parametrize(
    "cls", [VotingRegressor, skens.FusionRegressor, skens.GradientBoostingRegressor]
)
@pytest.mark.parametrize("criterion", [nn.PoissonNLLLoss, nn.BCEWithLogitsLoss])
def test_predictions_under_a_loss_with_a_link_are_in_the_units_of_y(blobs, cls, criterion):
    X = blobs[0]
    y = np.exp(0.3 * X[:, 0]) if criterion is nn.PoissonNLLLoss else 1 / (1 + np.exp(-X[:, 0]))
    net = NetRegressor(criterion=criterion, max_epochs=20, optimizer__weight_decay=0)
    model = cls(net, 3, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.7
    assert_allclose(model.to_torch()(torch.tensor(X)).detach(), model.predict(X), rtol=1e-4)


def test_routing_can_keep_the_weights_from_a_member(blobs):
    weights = np.where(blobs[1] == 0, 50.0, 1.0)
    with sklearn.config_context(enable_metadata_routing=True):
        members = [
            (str(asks), GaussianNB().set_fit_request(sample_weight=asks)) for asks in (False, True)
        ]
        vote = VotingClassifier(members).fit(*blobs, sample_weight=weights)
    assert [each.class_prior_[0] > 0.9 for each in vote.estimators_] == [False, True]


def test_refusals_name_a_way_that_works(blobs):
    with pytest.raises(ValueError, match="FrozenEstimator"):
        skens.StackingClassifier([("a", GaussianNB())], cv="prefit").fit(*blobs)
    with pytest.raises(ValueError, match="metadata routing"):
        VotingClassifier(make_pipeline(GaussianNB()), class_weight="balanced").fit(*blobs)
    for net in (NetClassifier(max_epochs=10**12), classifier(max_epochs=10**12)):
        with pytest.raises(ValueError, match="max_epochs=1,000,000,000,000 makes"):
            VotingClassifier(net, 2).fit(*blobs)


def test_a_members_name_stays_inside_the_checkpoints_folder(blobs, tmp_path):
    net = classifier(
        max_epochs=1, callbacks=[Checkpoint(monitor=None, dirname=str(tmp_path / "in"))]
    )
    VotingClassifier([(name, net) for name in ("../up", "..", "/root", "b")]).fit(*blobs)
    assert os.listdir(tmp_path) == ["in"]
    assert len(os.listdir(tmp_path / "in")) == 4


def test_boosting_takes_rows_as_32_bit_integers(blobs, monkeypatch):
    split = _boosting.validation_split
    monkeypatch.setattr(
        _boosting, "validation_split", lambda *a: [x.astype(np.int32) for x in split(*a)]
    )
    model = skens.GradientBoostingClassifier(classifier(), 3, n_iter_no_change=2, random_state=0)
    assert model.fit(*blobs).score(*blobs) > 0.8


class InPlace(Net):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


@pytest.mark.parametrize("vectorize", ["auto", False])
def test_adversarial_training_of_a_module_that_works_in_place(blobs, vectorize):
    class Plain(Net):
        def forward(self, x):
            return super().forward(x * 0.5)

    fits = [
        skens.AdversarialTrainingClassifier(
            classifier(each), 2, vectorize=vectorize, random_state=0
        )
        for each in (InPlace, Plain)
    ]
    assert_allclose(*(each.fit(*blobs).predict_proba(blobs[0]) for each in fits), atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_expm1_suits_the_torchscript_exporter(plane):
    pytest.importorskip("onnx")
    X, y = plane[0], 1e-9 * np.exp(plane[1])
    model = TransformedTargetRegressor(LinearRegression(), func=np.log1p, inverse_func=np.expm1)
    module = skens.to_torch(model.fit(X, y))
    assert_allclose(module(torch.tensor(X)), model.predict(X), rtol=1e-9)
    torch.onnx.export(module, (torch.tensor(X),), io.BytesIO(), dynamo=False)
