"""skens.compare."""

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skens
from skens import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner, compare
from skens._compare._metrics import Samples, interval
from skens.costs import from_mapping
from tests.helpers import classifier, regressor

SCORES = ["accuracy", "log_loss", "brier_score"]


def stored(n=150, labels=3, members=3, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(labels, size=n)
    noise = rng.normal(size=(n, members, labels))
    return softmax(1.2 * np.eye(labels)[y][:, None] + noise, axis=2), y


def reference(y, proba, weights=None):
    count = proba.shape[1]
    squares = ((proba - np.eye(count)[y]) ** 2).sum(axis=1)
    return [
        metrics.accuracy_score(y, proba.argmax(axis=1), sample_weight=weights),
        metrics.log_loss(y, proba, sample_weight=weights, labels=range(count)),
        metrics.brier_score_loss(y, proba[:, 1], sample_weight=weights)
        if count == 2
        else np.average(squares, weights=weights),
    ]


def scores(report, name):
    return pytest.approx(report.loc[name, SCORES].tolist())


@pytest.mark.parametrize("labels", [2, 4])
def test_metrics_agree_with_scikit_learn(labels):
    table, y = stored(labels=labels)
    table[0, 0] = np.eye(labels)[y[0] - 1]
    weights = np.random.default_rng(0).integers(3, size=len(y)) + np.eye(len(y))[0]
    report = compare(table, y, combiners=[], sample_weight=weights)
    assert reference(y, table[:, 0], weights) == scores(report, "member0")
    assert reference(y, table.mean(axis=1), weights) == scores(report, "arithmetic")
    confidence, right = table[:, 1].max(axis=1), table[:, 1].argmax(axis=1) == y
    gaps = pd.Series(weights * (right - confidence)).groupby(np.ceil(confidence * 15)).sum()
    assert report.calibration_error["member1"] == pytest.approx(gaps.abs().sum() / weights.sum())
    assert np.allclose(report.log_loss_diff, report.log_loss - report.log_loss["arithmetic"])


def test_default_report_is_repeatable_and_handles_rare_labels():
    table, y = stored(60, labels=5)
    y = y.clip(max=2)
    y[0] = 3
    before = joblib.hash((table, y))
    report = compare(table, y, classes=range(5), cv=2)
    assert report.notna().all(axis=None)
    assert {"majority", "tuned wasserstein", "logistic stacker"} < set(report.index)
    pd.testing.assert_frame_equal(report, compare(table, y=y, classes=range(5), cv=2))
    assert joblib.hash((table, y)) == before


def test_learners_never_see_the_row_or_its_group():
    table, y = stored()
    flat, tuned = table.reshape(len(y), -1), GeometricCombiner(tune=True)
    report = compare(flat, y, combiners={"mine": tuned}, cv=KFold(3))
    expected = cross_val_predict(tuned, flat, y, cv=KFold(3), method="predict_proba")
    assert reference(y, expected) == scores(report, "mine")
    assert not hasattr(tuned, "weights_")
    copies, noise = np.repeat(np.arange(len(y)), 4), np.roll(y, 1)
    arguments = flat[copies], noise[copies]
    memory = {"memory": KNeighborsClassifier(1)}
    assert compare(*arguments, combiners=memory).accuracy["memory"] > 0.9
    assert compare(*arguments, combiners=memory, groups=copies).accuracy["memory"] < 0.5


def test_intervals_cover():
    rng, n = np.random.default_rng(0), 200
    samples = Samples(np.zeros(n), np.ones(n), np.arange(n))
    grouped = samples._replace(groups=np.arange(n) // 5)
    for rows, draw, mean, counts in [
        (samples, lambda: rng.lognormal(size=n), np.exp(0.5), False),
        (samples, lambda: rng.choice([-1, 0, 1], n, p=[0.005, 0.98, 0.015]), 0.01, True),
        (grouped, lambda: np.repeat(rng.normal(size=n // 5), 5), 0, False),
    ]:
        low, high = np.transpose([interval(draw(), rows, 0.95, counts=counts) for _ in range(600)])
        assert 0.93 < np.mean((low <= mean) & (mean <= high)) < 0.999


def test_other_labels_and_abstaining():
    table, y = stored(members=2)
    labels = np.array(["cat", "dog", "van"])
    coarse = pd.DataFrame({"vehicle": table[:, 1, 2], "animal": 1 - table[:, 1, 2]})
    coarse[:50] = np.nan
    fine = pd.DataFrame(table[:, 0], columns=labels).iloc[:, ::-1]
    frame = pd.concat({"coarse": coarse, "fine": fine}, axis=1)
    cost = {"coarse": from_mapping({"animal": ["cat", "dog"], "vehicle": ["van"]})}
    report = compare(frame, labels[y], cost=cost, cv=2)
    shared = np.stack([coarse.animal / 2, coarse.animal / 2, coarse.vehicle], axis=1)
    assert report.n_rows["coarse"] == 100
    assert report.log_loss["coarse"] == pytest.approx(reference(y[50:], shared[50:])[1], rel=1e-3)
    assert reference(y, table[:, 0]) == scores(report, "fine")
    combiner = WassersteinCombiner(cost=cost)
    listed = compare(frame, labels[y], combiners=[combiner])
    fitted = compare(combiner.fit(frame), frame, labels[y], combiners=[])
    assert report.loc["wasserstein", SCORES].tolist() == scores(listed, "wasserstein")
    assert report.loc["wasserstein", SCORES].tolist() == scores(fitted, "ensemble")
    with pytest.raises(ValueError, match=r"compare\(\.\.\., cost=cost\)"):
        compare(frame, labels[y])


def test_a_similarity_does_not_blur_the_members():
    table, y = stored()
    report = compare(table, y, kernel=np.eye(3) + 0.5, combiners=[])
    assert reference(y, table[:, 0]) == scores(report, "member0")


def test_search_over_a_pipeline(blobs):
    X, y = blobs
    y = np.where(np.arange(len(y)) % 7, y, 0)
    ensemble = skens.VotingClassifier(LogisticRegression(), n_estimators=2)
    pipe = make_pipeline(StandardScaler(), ensemble, GeometricCombiner())
    search = GridSearchCV(pipe, {}, cv=2).fit(5 * X + 3, y)
    frozen = FrozenEstimator(search.best_estimator_[-1])
    report = compare(search, 5 * X + 3, y, combiners=[GeometricCombiner(), frozen])
    for name in ("ensemble", "geometric", "frozen geometric"):
        assert reference(y, search.predict_proba(5 * X + 3)) == scores(report, name)


def test_cost_learned_in_a_pipeline(blobs):
    X, y = blobs
    y = np.where(np.arange(len(y)) % 7, y, 0)
    coarse = FrozenEstimator(LogisticRegression().fit(X, np.where(y, "high", "low")))
    ensemble = skens.VotingClassifier([("coarse", coarse), ("fine", LogisticRegression())], cv=2)
    pipe = make_pipeline(ensemble, WassersteinCombiner(learn_cost=True, member_sizes=[2, 3]))
    report = compare(pipe.fit(X, y), X, y, combiners=[])
    assert reference(y, pipe.predict_proba(X)) == scores(report, "ensemble")
    assert reference(y, ensemble.transform(X)[:, 2:]) == scores(report, "fine")


@pytest.mark.parametrize("name", ["Fusion", "GradientBoosting", "Stacking"])
def test_the_ensemble_row_is_the_estimators_prediction(name, blobs):
    X, y = blobs
    make = getattr(skens, f"{name}Classifier")
    ensemble = make(classifier(max_epochs=1), n_estimators=2, random_state=0).fit(X, y)
    report = compare(ensemble, X, y, combiners=[])
    assert reference(y, ensemble.predict_proba(X)) == scores(report, "ensemble")
    if name == "GradientBoosting":
        assert list(report.kind) == ["stage", "stage", "ensemble"]
        assert reference(y, next(ensemble.staged_predict_proba(X))) == scores(report, "member0")
        with pytest.raises(ValueError, match="terms of a sum"):
            compare(ensemble, X, y, combiners=[GeometricCombiner()])


def test_regressor(plane):
    X, y = plane
    ensemble = skens.VotingRegressor(regressor(), n_estimators=3, random_state=0).fit(X, y)
    report = compare(ensemble, X, y)
    merged = ["arithmetic", "median", "tuned mean", "linear stacker", "ensemble"]
    assert list(report.index[3:]) == merged
    assert report.r2["ensemble"] == pytest.approx(ensemble.score(X, y))
    error = metrics.mean_absolute_error(y, ensemble.predict_members(X)[:, 1])
    assert report.mean_absolute_error["member1"] == pytest.approx(error)


def test_multilabel():
    rng = np.random.default_rng(0)
    y = pd.DataFrame(rng.integers(2, size=(60, 2)), columns=["sea", "hill"])
    table = expit(2 * y.to_numpy()[:, None] - 1 + rng.normal(size=(60, 3, 2)))
    report = compare(table, y, cv=2)
    assert report.notna().all(axis=None)
    assert report.accuracy["member0"] == pytest.approx(metrics.accuracy_score(y, table[:, 0] > 0.5))
    loss = metrics.log_loss(y.to_numpy().ravel(), table[:, 0].ravel())
    assert report.log_loss["member0"] == pytest.approx(loss)


def test_training_rows_are_noticed_once():
    table, y = stored()
    with pytest.warns(UserWarning, match="training rows") as caught:
        compare((table + 3 * np.eye(3)[y][:, None]) / 4, y, combiners=ArithmeticCombiner(tune=True))
    assert len(caught) == 1


def test_refusals():
    table, y = stored()
    features = np.random.default_rng(0).uniform(0, 9, size=(len(y), 4))
    for arguments, options, message in [
        ((table,), {}, r"compare\(table, y\)"),
        ((table, y[1:]), {}, "rows"),
        ((table, y + 0.5), {}, "y has 1 target"),
        ((features, y), {}, "probabilities"),
        ((table, y), {"cv": 1}, "cv=1"),
        ((table, y), {"groups": y}, "3 groups"),
        ((table, y), {"confidence_level": 95}, "confidence_level=95"),
        ((table, y), {"combiners": [GeometricCombiner]}, "not an estimator"),
        ((skens.VotingClassifier(), features, y), {}, "not fitted"),
        ((LogisticRegression().fit(features, y), features, y), {}, "no skens ensemble"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compare(*arguments, **options)


def test_a_dict_of_members():
    table, y = stored()
    members, labels = {"a": table[:, 0], "b": table[:, 1].tolist()}, np.array(["u", "v", "w"])
    for targets in (y, y + 1, labels[y]):
        report = compare(members, targets, combiners=[])
        assert reference(y, table[:, 1]) == scores(report, "b")
    frames = {name: pd.DataFrame(block, columns=labels) for name, block in members.items()}
    frames["b"] = frames["b"].iloc[:, ::-1]
    assert reference(y, table[:, 1]) == scores(compare(frames, labels[y], combiners=[]), "b")
    frames = {name: frame.rename(lambda row: row + 1000) for name, frame in frames.items()}
    report = compare({**frames, "b": frames["b"][::-1]}, labels[y], combiners=[])
    assert reference(y, table[:, 1]) == scores(report, "b")
    coarse = {"b": table[:, 1], "c": table[:, 0] @ [[1, 0], [1, 0], [0, 1]]}
    cost = {"c": [[0, 0, 1], [1, 1, 0]], "b": None}
    for each in (cost, [None, cost["c"]]):
        assert reference(y, table[:, 1]) == scores(compare(coarse, y, combiners=[], cost=each), "b")
    for odd in (table[1:, 1], table[:, 1, 0]):
        with pytest.raises(ValueError, match=r"shapes \{'a': \(150, 3\)"):
            compare({**members, "b": odd}, y)


def test_one_hot_labels_give_a_warning():
    table, y = stored()
    with pytest.warns(UserWarning, match="y.argmax"):
        compare(table, np.eye(3)[y], combiners=[])


def test_a_calibrated_ensemble(blobs):
    X, y = blobs
    pipe = make_pipeline(StandardScaler(), skens.VotingClassifier(classifier(), 2)).fit(X, y)
    model = CalibratedClassifierCV(FrozenEstimator(pipe)).fit(X, y)
    report = compare(model, X, y, combiners=[])
    assert reference(y, model.predict_proba(X)) == scores(report, "ensemble")
    assert reference(y, pipe.predict_proba(X)) == scores(report, "arithmetic")
    with pytest.raises(ValueError, match=r"holds 2 models.*ensemble=False"):
        compare(CalibratedClassifierCV(pipe, cv=2).fit(X, y), X, y)


@pytest.mark.parametrize("cls", [skens.VotingRegressor, skens.GradientBoostingRegressor])
def test_transformed_targets(cls, plane):
    X, y = plane[0], 100 + 30 * plane[1]
    wrapper = TransformedTargetRegressor(cls(regressor(), 2), transformer=StandardScaler())
    model = make_pipeline(StandardScaler(), wrapper).fit(X, y)
    report = compare(model, X, y)
    merged = "arithmetic" if cls is skens.VotingRegressor else "member1"
    assert report.r2[[merged, "ensemble"]].tolist() == pytest.approx([model.score(X, y)] * 2)


def test_workers_give_the_same_report_and_warnings():
    table, y = stored()
    combiners = [GeometricCombiner(tune=True), LogisticRegression(max_iter=1)]
    with pytest.warns(ConvergenceWarning):
        expected = compare(table, y, combiners=combiners, cv=2)
    with pytest.warns(ConvergenceWarning):
        found = compare(table, y, combiners=combiners, cv=2, n_jobs=2)
    pd.testing.assert_frame_equal(found, expected)
    with pytest.raises(ValueError, match="n_jobs=0"):
        compare(table, y, n_jobs=0)
