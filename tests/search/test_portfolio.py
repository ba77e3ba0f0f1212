"""The search with no arguments, and what a fitted one can do."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import entr
from scipy.stats import loguniform
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

import skens
from skens import HyperEnsembleClassifier, HyperEnsembleRegressor, NetRegressor
from skens.ensemble import TableBoostingClassifier, TableBoostingRegressor
from skens.plot import EnsembleSizeDisplay, SearchDisplay, TrainingCurveDisplay
from tests.search.common import raw_table, results_of, search

X, TARGET = raw_table()
X_NEW, TARGET_NEW = raw_table(seed=1)
SMALL = {"n_iter": 3, "cv": 2, "random_state": 0}


def labels(target):
    return np.array(["low", "mid", "high"])[np.digitize(target, [0, 1.5])]


@pytest.fixture(scope="module")
def fitted():
    return HyperEnsembleClassifier(**SMALL).fit(X, labels(TARGET))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_a_raw_table_gets_nets_and_trees(fitted):
    assert set(results_of(fitted).param_estimator) == {"net", "trees"}
    assert fitted.score(X_NEW, labels(TARGET_NEW)) > 0.85
    assert fitted.vectorized_
    assert fitted.predict({"size": 2.0, "town": "Rome", "day": "2020-05-01"}) == ["high"]


def test_settings_beyond_the_portfolio_are_drawn():
    n_iter = len(skens.ensemble._portfolio.ENTRIES) + 3
    results = results_of(HyperEnsembleRegressor(n_iter=n_iter, cv=2).fit(X[:40], TARGET[:40]))
    assert results.params.map(repr).nunique() == n_iter
    assert set(results.status) <= {"complete", "pruned"}


def test_several_targets_and_labels():
    Y = np.column_stack([TARGET, 1e6 - 1e3 * X["town"].eq("Bern")])
    assert HyperEnsembleRegressor(**SMALL).fit(X, Y).score(X, Y) > 0.85
    Y = np.column_stack([TARGET > 1, X["town"] == "Bern"])
    found = HyperEnsembleClassifier(**SMALL, scoring="roc_auc").fit(X, Y)
    assert found.validation_score_ > 0.95
    assert found.predict(X).dtype == bool


def test_a_sparse_matrix_gets_nets_alone(blobs):
    found = HyperEnsembleClassifier(**SMALL).fit(sparse.csr_matrix(blobs[0]), blobs[1])
    assert set(results_of(found).param_estimator) == {"net"}


def test_noise_is_not_taken_for_signal():
    rng = np.random.default_rng(0)
    features, y = rng.normal(size=(5400, 8)), rng.random(5400) < 0.3
    found = HyperEnsembleClassifier(n_iter=5, random_state=0).fit(features[:400], y[:400])
    shares = log_loss(y[400:], np.full(5000, y[:400].mean()))
    assert log_loss(y[400:], found.predict_proba(features[400:])) < 1.02 * shares


def test_saving_and_pickling(fitted, tmp_path):
    skens.save(fitted, tmp_path / "search.skens")
    for loaded in (skens.load(tmp_path / "search.skens"), pickle.loads(pickle.dumps(fitted))):
        assert_array_equal(loaded.predict_proba(X_NEW), fitted.predict_proba(X_NEW))
        pd.testing.assert_frame_equal(skens.compare(loaded), skens.compare(fitted))


def test_distributions_are_saved(plane, tmp_path):
    settings = {"lr": loguniform(0.01, 0.1)}
    found = HyperEnsembleRegressor(NetRegressor(max_epochs=2), settings, **SMALL).fit(*plane)
    skens.save(found, tmp_path / "search.skens")
    again = skens.load(tmp_path / "search.skens").fit(*plane)
    assert_array_equal(again.predict(plane[0]), found.predict(plane[0]))


def test_export_takes_nets_and_names_the_option_for_trees():
    nets = HyperEnsembleRegressor(**SMALL, include_trees=False).fit(X, TARGET)
    assert len(nets.weights_) > 1
    exported = nets.to_torch()(torch.tensor(nets.encoder_.transform(X_NEW)))
    assert_allclose(exported.detach(), nets.predict(X_NEW), atol=1e-4)
    trees = HyperEnsembleRegressor(TableBoostingRegressor(max_iter=2), cv=2).fit(X, TARGET)
    with pytest.raises(TypeError, match="include_trees=False"):
        trees.to_torch()


def test_uncertainty_counts_the_members_by_their_weights(fitted):
    assert len(set(fitted.weights_)) > 1
    total = entr(fitted.predict_proba(X_NEW)).sum(axis=1)
    assert_allclose(fitted.predict_uncertainty(X_NEW).total, total, atol=1e-9)


def test_the_leaderboard(fitted):
    board = skens.compare(make_pipeline(fitted))
    assert board.index[0] == "ensemble"
    assert board.validation_score[1:].is_monotonic_decreasing
    assert board.validation_score.iloc[:2].tolist() == [
        fitted.validation_score_,
        fitted.best_score_,
    ]
    assert set(board.index[board.kind == "member"]) == set(fitted.named_estimators_)
    assert board.attrs["scoring"] == "neg_log_loss"
    assert not board.columns.str.contains("test").any()
    with pytest.raises(ValueError, match="groups is given, but X and y are not"):
        skens.compare(fitted, groups=np.arange(300))


def test_the_report_on_new_rows_has_both_scores(fitted):
    report = skens.compare(fitted, X_NEW, y := labels(TARGET_NEW), combiners=[])
    assert report.log_loss["ensemble"] == pytest.approx(log_loss(y, fitted.predict_proba(X_NEW)))
    assert report.validation_score["ensemble"] == fitted.validation_score_
    assert_array_equal(report.weight.dropna(), fitted.weights_)


def test_the_display(blobs):
    found = search({"lr": [1e-4, 0.01, 0.03], "optimizer": [torch.optim.Adam, torch.optim.SGD]})
    display = SearchDisplay.from_estimator(found.fit(*blobs), params=["lr", "optimizer"])
    time, rate, optimizer = display.ax_
    assert time.lines[0].get_ydata()[-1] == found.best_score_
    assert rate.get_xscale() == "log"
    dots = np.vstack([each.get_offsets() for each in rate.collections])
    results = results_of(found)
    assert sorted(map(tuple, dots)) == sorted(
        zip(results.param_lr, results.mean_test_score, strict=True)
    )
    assert {label.get_text() for label in optimizer.get_xticklabels()} == {"Adam", "SGD"}
    with pytest.raises(ValueError, match="Did you mean 'optimizer'"):
        display.plot(params="optimiser")
    with pytest.raises(ValueError, match=r"ax has 1 axes, but .* need 3"):
        display.plot(time)
    with pytest.raises(TypeError, match="has run no search"):
        SearchDisplay.from_estimator(skens.ArithmeticCombiner().fit(np.full((2, 4), 0.5)))


def test_the_other_displays_take_a_search(fitted):
    assert TrainingCurveDisplay.from_estimator(fitted).curves
    display = EnsembleSizeDisplay.from_estimator(fitted, X_NEW, y := labels(TARGET_NEW))
    assert display.own_score == fitted.score(X_NEW, y)


def test_trees_dont_take_a_rare_categorys_own_target_for_signal():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"c{i}" for i in rng.integers(300, size=900)]})
    y = rng.random(900) < 0.5
    trees = TableBoostingClassifier(random_state=0).fit(table[:600], y[:600])
    assert log_loss(y[600:], trees.predict_proba(table[600:])) < 0.73


def test_trees_take_an_empty_column_and_a_class_of_one_row():
    y = labels(TARGET).astype(object)
    y[0] = "once"
    trees = [("trees", TableBoostingClassifier(max_iter=8))]
    found = HyperEnsembleClassifier(trees, cv=2).fit(table := X.assign(empty=np.nan), y)
    assert_allclose(found.predict_proba(table).sum(axis=1), 1)
    assert list(found.classes_) == ["high", "low", "mid", "once"]
