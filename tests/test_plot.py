"""skens.plot."""

import itertools
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import get_scorer, log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skens
from skens.costs import from_mapping
from skens.plot import (
    BarycenterDisplay,
    DisagreementDisplay,
    EnsembleSizeDisplay,
    TrainingCurveDisplay,
)
from tests.helpers import classifier, regressor


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def fitted(name, data, **options):
    make = getattr(skens, f"{name}Classifier")
    ensemble = make(classifier(max_epochs=4), n_estimators=3, random_state=0, **options)
    return make_pipeline(StandardScaler(), ensemble).fit(*data)


def test_training_curves(blobs, ax):
    pipe = fitted("Voting", blobs)
    display = TrainingCurveDisplay.from_estimator(pipe, ax=ax, lw=3)
    assert display.ax_ is ax
    for line, net in zip(ax.lines, pipe[-1].estimators_, strict=True):
        assert list(line.get_ydata()) == net.history[:, "train_loss"]
    assert list(display.rates["member0"]) == [0.03] * 16
    with pytest.raises(ValueError, match="Did you mean 'train_loss'"):
        TrainingCurveDisplay.from_estimator(pipe, keys="train_los")


def test_snapshots_are_marked_where_they_were_taken(blobs, ax):
    display = TrainingCurveDisplay.from_estimator(fitted("SnapshotEnsemble", blobs), ax=ax)
    assert list(display.kept_at.values()) == pytest.approx([1.5, 3, 5])  # the last epoch is cut
    folds = fitted("FastGeometric", blobs, cv=2, refit=False, cycle=2)
    assert TrainingCurveDisplay.from_estimator(folds, ax=ax).kept_at["member1", 1] == 7


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Voting", {}),
        ("Voting", {"combiner": skens.WassersteinCombiner(weights=[0, 1, 2])}),
        ("Fusion", {}),
        ("GradientBoosting", {}),
    ],
)
def test_size_curve_ends_at_the_ensemble(name, options, blobs, ax):
    X, y = blobs
    pipe = fitted(name, blobs, **options)
    scores = EnsembleSizeDisplay.from_estimator(pipe, X, y, metric="log_loss", ax=ax).scores
    assert np.allclose(scores[:, -1], log_loss(y, pipe.predict_proba(X)))
    assert len(scores) == (1 if name == "GradientBoosting" else 10)
    if name == "Voting" and not options:
        assert scores[0, 1] == pytest.approx(
            log_loss(y, (lambda t: t[:, :3] + t[:, 3:6])(pipe.transform(X)) / 2)
        )
        called = EnsembleSizeDisplay.from_estimator(pipe, X, y, metric=log_loss, ax=ax)
        assert np.allclose(called.scores, scores)


def test_regressor(plane, ax):
    X, y = plane
    ensemble = skens.BaggingRegressor(regressor(), n_estimators=2).fit(X, y)
    size = EnsembleSizeDisplay.from_estimator(ensemble, X, y, ax=ax)
    assert size.scores[0, -1] == pytest.approx(ensemble.score(X, y))
    found = DisagreementDisplay.from_estimator(ensemble, X, ax=ax).disagreement
    assert found.iloc[0, 1] == pytest.approx(np.mean(np.diff(ensemble.transform(X)) ** 2) ** 0.5)
    with pytest.raises(ValueError, match="no barycenter"):
        BarycenterDisplay.from_estimator(ensemble, X)


def test_multilabel(blobs, ax):
    X, y = blobs[0], pd.DataFrame(blobs[0][:, :3] > 0, columns=["c", "a", "b"]).astype(int)
    net = skens.NetClassifier(max_epochs=2)
    ensemble = skens.VotingClassifier(net, 2, combiner=skens.GeometricCombiner()).fit(X, y)
    size = EnsembleSizeDisplay.from_estimator(ensemble, X, y, ax=ax)
    assert size.scores[0, -1] == pytest.approx(ensemble.score(X, y))
    results = BarycenterDisplay.from_estimator(ensemble, X, ax=ax).results
    assert np.allclose(results["geometric"], ensemble.predict_proba(X)[0])


def test_other_labels(ax):
    fine = pd.DataFrame([[0.1, 0.6, 0.3], [0.2, 0.1, 0.7], [0.8, 0.1, 0.1]])
    fine.columns = ["van", "dog", "cat"]
    coarse = pd.DataFrame([[0.9, 0.1], [0.2, 0.8], [np.nan] * 2], columns=["animal", "$vehicle$"])
    table = pd.concat({"coarse": coarse, "fine": fine}, axis=1)
    cost = {"coarse": from_mapping({"animal": ["cat", "dog"], "$vehicle$": ["van"]})}
    combiner = skens.WassersteinCombiner(cost=cost).fit(table)
    assert DisagreementDisplay.from_estimator(combiner, table, ax=ax).disagreement.iloc[0, 1] == 0.5
    display = BarycenterDisplay.from_estimator(combiner, table, row=1, ax=ax)
    assert np.allclose(display.results["barycenter"], combiner.transform(table)[1])
    assert display.members["fine"].to_dict() == fine.iloc[1].to_dict()
    assert np.allclose(display.plans["coarse"], combiner.transport_plans(table, 1)["coarse"])
    assert list(BarycenterDisplay.from_estimator(combiner, table, -1, ax=ax).members) == ["fine"]
    with pytest.raises(ValueError, match="row=3"):
        BarycenterDisplay.from_estimator(combiner, table, row=3)


def test_vocabulary_is_cut_and_no_text_overlaps(ax):
    table = np.random.default_rng(0).dirichlet(np.full(3000, 0.002), size=(1, 8))
    words = [f"a rather long name for the label {at:04}" for at in range(3000)]
    combiner = skens.GeometricCombiner(classes=words).fit(table)
    assert len(BarycenterDisplay.from_estimator(combiner, table, ax=ax).members) == 4
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts if text.get_text()]
    assert len(boxes) < 150
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"skens\[plot\]"):
        TrainingCurveDisplay.from_estimator(skens.VotingClassifier())


@pytest.mark.parametrize("metric", ["roc_auc", "f1_macro", "neg_log_loss", roc_auc_score])
def test_size_curve_with_scikit_learn_scorers(metric, blobs, ax):
    X, y = blobs[0], np.where(blobs[0][:, 0] + np.sin(9 * blobs[0][:, 1]) > 0, "no", "yes")
    pipe = skens.VotingClassifier(skens.NetClassifier(max_epochs=2), 2).fit(X, y)
    display = EnsembleSizeDisplay.from_estimator(pipe, X, y, metric=metric, n_orders=1, ax=ax)
    expected = get_scorer("roc_auc" if callable(metric) else metric)(pipe, X, y)
    assert [display.scores[0, -1], display.own_score] == pytest.approx([expected] * 2)


def test_scorers_for_multilabel_and_regression(blobs, plane, ax):
    X, labels = blobs[0], (blobs[0][:, :2] > 0).astype(int)
    model = skens.VotingClassifier(skens.NetClassifier(max_epochs=2), 2).fit(X, labels)
    line = skens.VotingRegressor(regressor(), 2).fit(*plane)
    for estimator, data, metric in [
        (model, (X, labels), "f1_micro"),
        (line, plane, "neg_root_mean_squared_error"),
    ]:
        display = EnsembleSizeDisplay.from_estimator(estimator, *data, metric=metric, ax=ax)
        assert display.scores[0, -1] == pytest.approx(get_scorer(metric)(estimator, *data))
    display = EnsembleSizeDisplay.from_estimator(model, X, labels, metric="roc_auc", ax=ax)
    assert display.own_score == pytest.approx(roc_auc_score(labels, model.predict_proba(X)))
    with pytest.raises(TypeError, match="name as metric"):
        EnsembleSizeDisplay.from_estimator(line, *plane, scoring="r2")
    with pytest.raises(TypeError, match="needs an estimator"):
        EnsembleSizeDisplay.from_estimator(line, *plane, metric=get_scorer("r2"))


def test_error_for_a_table_in_place_of_an_estimator():
    with pytest.raises(TypeError, match=r"ArithmeticCombiner\(\).fit\(table\)"):
        DisagreementDisplay.from_estimator(np.full((2, 4), 0.5), None)
