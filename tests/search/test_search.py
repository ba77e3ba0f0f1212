"""What a hyper-ensemble trains, records and keeps."""

import gc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform
from sklearn.exceptions import FitFailedWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, log_loss, make_scorer
from sklearn.model_selection import KFold, RandomizedSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit
from torch import nn

from skens import HyperEnsembleClassifier, HyperEnsembleRegressor, NetClassifier
from skens._training import _local
from skens.ensemble import _leaderboard, _search_space
from tests.helpers import Net, Net64, Recorder, classifier, recorder_of, regressor, softmax
from tests.search.common import RATES, results_of, search


def test_the_results_are_those_of_scikit_learns_search(blobs):
    settings = {"C": [1e-3, 0.1, 10], "fit_intercept": [True, False]}
    options = {"cv": KFold(3, shuffle=True, random_state=0), "scoring": "neg_log_loss"}
    ours = search(settings, LogisticRegression(), **options).fit(*blobs)
    theirs = RandomizedSearchCV(LogisticRegression(), settings, n_iter=6, **options).fit(*blobs)
    assert set(theirs.cv_results_) <= set(ours.cv_results_)
    frames = [results_of(each, *settings).sort_index() for each in (ours, theirs)]
    for name in (name for name in theirs.cv_results_ if name.endswith("test_score")):
        assert_allclose(frames[0][name], frames[1][name], rtol=1e-9, err_msg=name)
    assert ours.best_params_ == theirs.best_params_
    assert ours.best_score_ == pytest.approx(theirs.best_score_)


def test_settings_and_folds_share_a_stack_for_each_structure(blobs, stack_sizes):
    X, y = blobs[0][:119], blobs[1][:119]  # the folds differ in size
    settings = {
        "lr": [0.01, 0.03],
        "module__dropout": [0, 0.2],
        "module__hidden_sizes": [(8,), (8, 4)],
    }
    fitted = search(settings, NetClassifier(max_epochs=2)).fit(X, y)
    assert stack_sizes == [12, 12]
    assert fitted.vectorized_


def test_stacking_changes_no_result(blobs):
    stacked, looped = (
        search({"lr": [0.03, 0.031]}, vectorize=each).fit(*blobs) for each in (True, False)
    )
    assert_allclose(*(each.cv_results_["mean_test_score"] for each in (stacked, looped)), rtol=1e-6)
    assert_allclose(stacked.predict_proba(blobs[0]), looped.predict_proba(blobs[0]), atol=1e-7)


def test_only_the_chosen_settings_are_kept_and_weighed(blobs):
    X, y = blobs
    fitted = search({"lr": [1e-7, 0.02, 0.03, 0.05]}).fit(X, y)
    results = results_of(fitted).set_index("name")
    assert list(fitted.named_estimators_) == list(results.index[results.weight > 0])
    assert results.weight[results.param_lr == 1e-7].item() == 0
    assert len(fitted.estimators_) == 3 * len(fitted.weights_)
    assert fitted.weights_.sum() == pytest.approx(1)
    members = [
        np.mean([net.predict_proba(X) for net in folds], axis=0)
        for folds in fitted.named_estimators_.values()
    ]
    assert_allclose(fitted.predict_proba(X), np.average(members, 0, fitted.weights_), atol=1e-9)


def test_the_out_of_fold_predictions(blobs):
    X, y = blobs
    folds = list(KFold(3).split(X))
    fitted = search(cv=folds).fit(X, y)
    scores = []
    for fold, (_, test) in enumerate(folds):
        members = [nets[fold].predict_proba(X[test]) for nets in fitted.named_estimators_.values()]
        expected = np.average(members, 0, fitted.weights_)
        assert_allclose(fitted.oof_decision_function_[test], expected, atol=1e-9)
        scores.append(-log_loss(y[test], expected))
    assert fitted.validation_score_ == pytest.approx(np.mean(scores))


def seen_rows(net, X):
    batches = torch.cat([batch[0] for batch in recorder_of(net).batches_]).numpy()
    return np.flatnonzero(np.isin(X[:, 0], batches[:, 0]))


def test_no_net_trains_on_its_folds_groups_or_on_rows_without_weight(blobs):
    X, y = blobs
    groups, weights = np.arange(120) // 7, np.arange(120) % 10 > 0
    net = classifier(Net64, callbacks=[Recorder()], max_epochs=1)
    fitted = search({"lr": [0.01]}, net).fit(X, y, sample_weight=weights, groups=groups)
    seen = [seen_rows(each, X) for each in fitted.estimators_]
    assert_array_equal(np.bincount(np.concatenate(seen)), 2 * weights)
    for rows in seen:
        assert_array_equal(rows, np.flatnonzero(np.isin(groups, groups[rows]) & weights))


@pytest.mark.parametrize(("split", "n_rows"), [(ValidSplit(5, True), 80), (ValidSplit(0.5), 40)])
def test_a_train_split_of_the_users_is_kept(blobs, split, n_rows):
    net = classifier(Net64, callbacks=[Recorder()], max_epochs=1, train_split=split)
    fitted = search({"lr": [0.01]}, net).fit(*blobs)
    assert [len(seen_rows(each, blobs[0])) for each in fitted.estimators_] == [n_rows] * 3


def test_sorted_rows_are_shuffled_into_the_folds():
    X = np.linspace(0, 1, 200)[:, None]
    trees = [("tree", DecisionTreeClassifier())]
    assert HyperEnsembleClassifier(trees).fit(X, (X[:, 0] * 10).astype(int) % 2).oof_score_ > 0.9


def test_folds_in_time_leave_the_first_rows_without_a_prediction(blobs):
    fitted = search(cv=TimeSeriesSplit(3)).fit(*blobs)
    assert_array_equal(np.isnan(fitted.oof_decision_function_[:, 0]), np.arange(120) < 30)


@pytest.mark.parametrize("vectorize", [True, False])
def test_hopeless_settings_are_pruned(blobs, vectorize, monkeypatch):
    epochs, train = {}, _local.train_group

    def counted(members, *arguments):
        train(members, *arguments)
        for member in members:
            epochs.setdefault(member.net.lr, []).append(member.epoch)

    monkeypatch.setattr(_local, "train_group", counted)
    net = classifier(Net64, max_epochs=16)
    fitted = search({"lr": [0.03, 0.02, 0.04, 1e-6]}, net, vectorize=vectorize).fit(*blobs)
    status = results_of(fitted, "lr").status
    assert status[1e-6] == "pruned"
    assert epochs[fitted.best_params_["lr"]] == [16] * 3
    assert epochs[1e-6] == ([2, 2, 2] if vectorize else [2, 0, 0])


def test_losses_of_different_criteria_are_not_compared(blobs):
    settings = {"criterion__label_smoothing": [0.0, 0.01, 0.9]}
    fitted = search(settings, classifier(Net64, max_epochs=16)).fit(*blobs)
    assert set(fitted.cv_results_["status"]) == {"complete"}


def test_a_setting_that_diverges_leaves_the_others_as_they_were(plane):
    def fit(rate):
        net = regressor(Net, optimizer=torch.optim.SGD, max_epochs=3, batch_size=8)
        settings = {"lr": [0.01, rate]}
        return HyperEnsembleRegressor(net, settings, cv=2, random_state=0).fit(*plane)

    wild, tame = results_of(fit(1e6), "lr"), results_of(fit(0.01001), "lr")
    assert wild.loc[1e6, ["status", "weight", "rank_test_score"]].tolist() == ["diverged", 0, 2]
    assert np.isnan(wild.mean_test_score[1e6])
    assert wild.mean_test_score[0.01] == pytest.approx(tame.mean_test_score[0.01], rel=1e-5)


def test_all_settings_diverge(plane):
    net = regressor(Net, optimizer=torch.optim.SGD, batch_size=8)
    with pytest.raises(ValueError, match=r"All 2 settings diverged\. Try lower values of lr"):
        HyperEnsembleRegressor(net, {"lr": [1e6, 1e7]}).fit(*plane)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lr": [0.01, -1]}, "lr=-1"), ({"module__n_inputs": [6, 5]}, "RuntimeError|ValueError")],
)
def test_a_setting_that_fails_is_recorded(blobs, settings, message):
    with pytest.warns(FitFailedWarning, match=rf"1 of 2 settings failed.*({message})"):
        fitted = search(settings).fit(*blobs)
    assert sorted(fitted.cv_results_["status"]) == ["complete", "failed"]
    assert fitted.score(*blobs) > 0.8


def test_if_all_fail_the_first_error_is_raised(blobs):
    with pytest.raises(ValueError, match="lr=-"):
        search({"lr": [-1, -2]}).fit(*blobs)


class Untouchable(Net):
    def __init__(self, width=1):
        raise AssertionError("Nothing may be built.")


PIPELINE = make_pipeline(StandardScaler(), NetClassifier(Untouchable))


@pytest.mark.parametrize(
    ("estimator", "settings", "message"),
    [
        (classifier(Untouchable), {"max_epoch": [1]}, "Did you mean 'max_epochs'"),
        (classifier(Untouchable), {"width": [1]}, "Did you mean 'module__width'"),
        (classifier(Untouchable), [RATES, {"module__widht": [1]}], "Did you mean 'width'"),
        (Untouchable, {"optimizer__weightdecay": [1]}, "Did you mean 'weight_decay'"),
        (Untouchable, {"lr__x": [1]}, "lr has no parameters"),
        (
            classifier(Untouchable, callbacks=[("stop", EarlyStopping())]),
            {"callbacks__stop__patiense": [1]},
            "Did you mean 'stop__patience'",
        ),
        (PIPELINE, {"netclassifier__module__widht": [1]}, "Did you mean 'width'"),
        (LogisticRegression(), {"max_itre": [1]}, "Did you mean 'max_iter'"),
        ([("net", Untouchable)], {"nett__lr": [1]}, "name__parameter. Did you mean 'net'"),
        ([("net", Untouchable)], {"net__max_epoch": [1]}, "Did you mean 'net__max_epochs'"),
        (Untouchable, {"lr": 0.1}, "'lr': 0.1. Give each parameter's name a list"),
        (Untouchable, {"lr": []}, "at least one value"),
        (Untouchable, "lr", "param_distributions='lr' is not valid"),
    ],
)
def test_a_wrong_name_is_refused_before_any_training(blobs, estimator, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        search(settings, estimator).fit(*blobs)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n_iter", 0, "n_iter=0"),
        ("max_members", 1.5, "max_members=1.5"),
        ("time_limit", "1 min", "time_limit='1 min'"),
        ("include_trees", "no", "include_trees='no'"),
        ("cv", 1, "cv=1"),
        ("cv", 121, "cv=121 folds can't be made of n_samples=120"),
        ("cv", [([0, 1], [1, 2])], "overlap"),
        ("scoring", "acuracy", "Did you mean 'accuracy'"),
        ("scoring", ["accuracy", "f1"], "Give one name"),
        ("scoring", log_loss, "make_scorer"),
        ("scoring", "f1", "scoring='f1' can't score this multiclass target"),
    ],
)
def test_a_bad_value_is_refused_before_any_training(blobs, name, value, message):
    with pytest.raises(ValueError, match=message):
        search(net=Untouchable, **{name: value}).fit(*blobs)


def test_a_frozen_member_is_refused(blobs):
    frozen = FrozenEstimator(LogisticRegression().fit(*blobs))
    with pytest.raises(ValueError, match=r"\['old'\] are frozen"):
        search(None, [("old", frozen)]).fit(*blobs)


def test_listed_estimators_take_turns(blobs):
    listed = [
        ("net", classifier(Net64)),
        ("linear", LogisticRegression()),
        ("tree", DecisionTreeClassifier()),
    ]
    settings = {"net__lr": loguniform(0.01, 0.1), "linear__C": [0.1, 1]}
    results = results_of(search(settings, listed, n_iter=7).fit(*blobs))
    assert list(results.param_estimator) == ["net", "linear", "tree", "net", "linear", "net", "net"]
    assert results.params[2] == {"estimator": "tree"}
    assert set(results.params[1]) == {"estimator", "linear__C"}
    with pytest.raises(ValueError, match="n_iter=2 is less than the 3 estimators"):
        search(settings, listed, n_iter=2).fit(*blobs)


def test_a_net_without_distributions_is_tried_as_it_is_and_at_other_rates(blobs):
    net = NeuralNetClassifier(Net, module__end=softmax, lr=0.5, max_epochs=2, verbose=0)
    params = search(None, net, n_iter=4).fit(*blobs).cv_results_["params"]
    assert params[0] == {}
    assert len({each["lr"] for each in params[1:]}) == 3


def own_scorer(estimator, X, y):
    return -np.mean(np.abs(X[:, 0]) * (estimator.predict(X) != y))


@pytest.mark.parametrize(
    "scoring",
    ["accuracy", "roc_auc_ovr", make_scorer(log_loss, response_method="predict_proba"), own_scorer],
)
def test_any_scorer_ranks_the_settings(blobs, scoring):
    X, y = blobs[0], np.array(["b", "a", "c"])[blobs[1]]
    train, test = np.arange(80), np.arange(80, 120)
    fitted = search({"C": [1e-4, 1]}, LogisticRegression(), cv=[(train, test)], scoring=scoring)
    scores = results_of(fitted.fit(X, y), "C").mean_test_score
    for C, score in scores.items():
        model = LogisticRegression(C=C).fit(X[train], y[train])
        assert score == pytest.approx(get_scorer(scoring)(model, X[test], y[test]))
    assert fitted.validation_score_ == pytest.approx(get_scorer(scoring)(fitted, X[test], y[test]))


def test_max_members(blobs):
    trees = DecisionTreeClassifier(max_features=1, min_samples_leaf=3)
    counts = [
        len(search({"random_state": range(12)}, trees, max_members=most).fit(*blobs).weights_)
        for most in (1, 3, None)
    ]
    assert counts[:2] == [1, 3]
    assert counts[2] > 3


def test_the_nets_in_memory_dont_grow_with_n_iter(blobs, monkeypatch):
    class Counted(nn.Linear):
        pass

    def counting(members, *arguments):
        train(members, *arguments)
        gc.collect()
        alive.append(sum(type(each) is Counted for each in gc.get_objects()))

    alive, train = [], _local.train_group
    monkeypatch.setattr(_local, "train_group", counting)
    monkeypatch.setattr(_leaderboard, "_MAX_CANDIDATES", 4)
    monkeypatch.setattr(_search_space, "_MAX_TASK_NETS", 8)
    net = classifier(Counted, module__in_features=6, module__out_features=3, max_epochs=1)
    fitted = search({"lr": loguniform(0.01, 1)}, net, cv=2, n_iter=24).fit(*blobs)
    assert len(fitted.cv_results_["params"]) == 24
    assert max(alive[2:]) <= alive[1] + 8 < 48
    assert fitted.cv_results_["weight"][fitted.best_index_] > 0
