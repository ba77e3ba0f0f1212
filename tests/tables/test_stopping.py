"""Our modules hold rows out and stop by themselves."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import KFold, TimeSeriesSplit
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit
from skorch.history import History
from torch.utils.data import WeightedRandomSampler

import skens
from skens import BaggingRegressor, NetClassifier, NetRegressor, VotingClassifier, VotingRegressor
from tests.helpers import Net, Recorder, recorder_of, weights_of


def small(cls=NetRegressor, **options):
    return cls(**{"module__hidden_sizes": (16,), "batch_size": 256, **options})


@pytest.fixture
def noisy():
    """205 rows whose first column is their number, with a target that is mostly noise."""
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(205), rng.normal(size=(205, 5))]
    return X, X[:, 1] + 2 * rng.normal(size=205)


def rows_trained_on(net):
    return np.unique(np.concatenate([X[:, 0] for X, _ in recorder_of(net).batches_])).astype(int)


def test_a_net_keeps_its_best_epoch_and_gives_up(noisy):
    X, y = noisy
    net = NetRegressor(random_state=0, callbacks=[Recorder()]).fit(X, y)
    losses, rows = net.history[:, "valid_loss"], net.held_out_rows_
    assert net.best_epoch_ < len(losses) < net.max_epochs_
    assert losses[net.best_epoch_ - 1] <= 1.01 * min(losses) < min(losses[net.best_epoch_ :])
    error = np.mean(((net.predict(X[rows]) - y[rows]) / net.target_scale_) ** 2)
    assert error == pytest.approx(losses[net.best_epoch_ - 1], rel=1e-4)
    assert len(rows) == 21
    assert_array_equal(np.sort([*rows, *rows_trained_on(net)]), np.arange(205))


def test_ten_members_predict_every_row_out_of_fold(noisy, stack_sizes):
    X, y = noisy
    model = VotingRegressor(small(), random_state=0).fit(X, y)
    assert stack_sizes == [10]
    counts = np.bincount(np.concatenate([net.held_out_rows_ for net in model.estimators_]))
    assert np.bincount(counts).tolist() == [0, 200, 5]
    for net in model.estimators_:
        rows = net.held_out_rows_[counts[net.held_out_rows_] == 1]
        assert_allclose(model.oof_prediction_[rows], net.predict(X[rows]))
    assert model.oof_score_ == r2_score(y, model.oof_prediction_)


@pytest.mark.parametrize("n_rows", range(100, 110))
def test_the_folds_have_one_size_and_cover_all_rows(noisy, n_rows, short):
    model = VotingRegressor(small(encode=False), random_state=n_rows)
    model.fit(noisy[0][:n_rows], noisy[1][:n_rows])
    folds = np.array([net.held_out_rows_ for net in model.estimators_])
    assert set(np.bincount(folds.ravel(), minlength=n_rows)) <= {1, 2}


def test_noise_labels_and_many_levels_teach_nothing():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"user": rng.integers(500, size=3000), "shop": rng.integers(90, size=3000)})
    X, y = "k" + X.astype(str), rng.integers(2, size=3000)
    model = VotingClassifier(random_state=0).fit(X[:1500], y[:1500])
    assert abs(model.oof_score_ - 0.5) < 0.05
    assert log_loss(y[:1500], model.oof_decision_function_) == pytest.approx(np.log(2), abs=0.02)
    assert log_loss(y[1500:], model.predict_proba(X[1500:])) == pytest.approx(np.log(2), abs=0.01)


def test_many_levels_that_matter_are_learned():
    rng = np.random.default_rng(0)
    user = rng.integers(300, size=5000)
    X, y = pd.DataFrame({"user": pd.Categorical(user)}), rng.normal(rng.normal(size=300)[user])
    assert NetRegressor(random_state=0).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:]) > 0.38


def test_the_targets_of_a_fold_have_no_part_in_its_predictions(noisy, short):
    X, y = noisy
    model = VotingRegressor(small(), 2, cv=KFold(2), refit=False, random_state=0)
    changed = np.where(y > 0, y, -5 * y)
    tables = [model.fit_transform(np.r_[X, X], np.r_[y, own])[205:] for own in (y, changed)]
    assert_allclose(*tables, atol=1e-5)


def test_out_of_bag_rows_are_neither_drawn_nor_held_out(noisy, short):
    X, y = noisy
    model = BaggingRegressor(small(), 12, oob_score=True, random_state=0).fit(X, y)
    unused = np.ones((205, 12))
    for index, net in enumerate(model.estimators_):
        drawn = model.estimators_samples_[index]
        assert not np.isin(drawn, net.held_out_rows_).any()
        unused[[*drawn, *net.held_out_rows_], index] = 0
    rows = unused.any(axis=1)
    expected = np.average(model.transform(X)[rows], axis=1, weights=unused[rows])
    assert_allclose(model.oob_prediction_[rows], expected)


def test_a_draw_of_all_rows_without_replacement_still_gets_them(noisy, short):
    model = BaggingRegressor(small(), 2, bootstrap=False, max_samples=205).fit(*noisy)
    assert_array_equal(np.sort(model.estimators_samples_[0]), np.arange(205))


@pytest.mark.parametrize(
    ("strategy", "n_folds"),
    [
        *(("Voting", 2), ("AdversarialTraining", 2), ("Fusion", 1), ("GradientBoosting", 1)),
        *(("SoftGradientBoosting", 1), ("SnapshotEnsemble", 0), ("FastGeometric", 0)),
    ],
)
def test_each_strategys_rule(noisy, strategy, n_folds, short):
    model = getattr(skens, f"{strategy}Regressor")(small(), 2, random_state=0).fit(*noisy)
    folds = {tuple(getattr(net, "held_out_rows_", ())) for net in model.estimators_} - {()}
    assert len(folds) == n_folds
    assert np.isfinite(getattr(model, "oof_prediction_", [])).sum() == 21 * n_folds
    if n_folds == 1:
        rows = list(folds.pop())
        assert_allclose(model.oof_prediction_[rows], model.predict(noisy[0][rows]))


@pytest.mark.parametrize("n_groups", [2, 3, 40])
def test_groups_stay_whole(noisy, n_groups, short):
    groups = np.arange(205) % n_groups
    model = VotingRegressor(small(), 3, random_state=0).fit(*noisy, groups=groups)
    for net in model.estimators_:
        assert not set(groups[net.held_out_rows_]) & set(np.delete(groups, net.held_out_rows_))


def test_weights_count_in_the_choice_of_the_epoch(noisy):
    X, y = noisy
    weights = np.arange(205) % 4
    net = small(random_state=0).fit(X, y, sample_weight=weights)
    rows = net.held_out_rows_
    assert weights[rows].all()
    errors = ((net.predict(X[rows]) - y[rows]) / net.target_scale_) ** 2
    best = net.history[net.best_epoch_ - 1, "valid_loss"]
    assert np.average(errors, weights=weights[rows]) == pytest.approx(best, rel=1e-4)


def test_a_time_ordered_splitter_stops_on_the_latest_rows(noisy, short):
    net = small(train_split=TimeSeriesSplit(4), callbacks=[Recorder()])
    for member in VotingRegressor(net, 2).fit(*noisy).estimators_:
        assert_array_equal(member.held_out_rows_, np.arange(164, 205))
        assert_array_equal(rows_trained_on(member), np.arange(164))


def test_members_take_a_splitters_folds_in_turn(noisy, short):
    model = VotingRegressor(small(train_split=KFold(3)), 3).fit(*noisy)
    assert [net.held_out_rows_[0] for net in model.estimators_] == [137, 69, 0]
    assert np.isfinite(model.oof_prediction_).all()
    with pytest.raises(ValueError, match=r"train_split=KFold.* can't split these 205 rows"):
        small(train_split=KFold(300)).fit(*noisy)


def test_a_class_of_one_row_is_trained_on(noisy, short):
    y = np.r_[7, np.arange(204) % 2]
    model = VotingClassifier(small(NetClassifier), random_state=0).fit(noisy[0], y)
    assert np.flatnonzero(np.isnan(model.oof_decision_function_[:, 0])).tolist() == [0]


@pytest.mark.parametrize("n_rows", [2, 9, 99])
def test_a_tiny_table_holds_nothing_out(blobs, n_rows):
    X, y = blobs[0][:n_rows], np.r_[0, 1, blobs[1][2:n_rows]]
    model = VotingClassifier(n_estimators=2, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.9
    assert not hasattr(model, "oof_score_")


@pytest.mark.parametrize(
    "net",
    [
        small(max_epochs=3),
        NetRegressor(Net, module__n_outputs=1, batch_size=256),
        small(iterator_train__sampler=WeightedRandomSampler(np.ones(205), 205, replacement=False)),
        small(callbacks=[EarlyStopping("train_loss")]),
    ],
)
def test_the_users_settings_keep_their_meaning(noisy, net, short):
    net = clone(net).set_params(callbacks=[*(net.callbacks or []), Recorder()]).fit(*noisy)
    assert_array_equal(rows_trained_on(net), np.arange(205))
    assert not hasattr(net, "best_epoch_")


def test_the_users_split_takes_the_place_of_ours(noisy):
    net = small(train_split=ValidSplit(5), random_state=0).fit(*noisy)
    assert_array_equal(net.held_out_rows_, np.arange(41))


def test_a_warm_start_goes_on_with_the_folds(noisy, short):
    X, y = noisy
    cold = VotingRegressor(small(), 4, random_state=0).fit(X, y)
    warm = clone(cold).set_params(n_estimators=2, warm_start=True).fit(X, y)
    warm.set_params(n_estimators=4).fit(X, y)
    assert_allclose(warm.oof_prediction_, cold.oof_prediction_, atol=1e-2)
    assert not hasattr(warm.set_params(n_estimators=5).fit(X[:150], y[:150]), "oof_score_")

    net = small(warm_start=True).fit(X, y)
    rows, n_epochs = net.held_out_rows_, len(net.history)
    assert_array_equal(net.fit(X, y).held_out_rows_, rows)
    assert net.best_epoch_ > n_epochs


def test_partial_fit_trains_on_all_rows(noisy, short):
    model = VotingRegressor(small(callbacks=[Recorder()]), 2).fit(*noisy).partial_fit(*noisy)
    assert_array_equal(rows_trained_on(model.estimators_[0]), np.arange(205))
    assert not hasattr(model, "oof_score_")
    assert not hasattr(model.estimators_[0], "held_out_rows_")


@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.usefixtures("short")
def test_a_resumed_fit_ends_as_an_undisturbed_one(table, tmp_path, monkeypatch, vectorize):
    model = VotingRegressor(small(batch_size=64), 2, vectorize=vectorize, random_state=0)
    expected = clone(model).fit(*table)
    finished = (expected.estimators_[0].best_epoch_ - 1) * (2 if vectorize else 1)
    begun, new_epoch = itertools.count(), History.new_epoch

    def fail_in_the_best_epoch(history):
        if next(begun) == finished:
            raise OSError("killed")
        new_epoch(history)

    assert finished
    monkeypatch.setattr(History, "new_epoch", fail_in_the_best_epoch)
    with pytest.raises(OSError, match="killed"):
        model.set_params(checkpoint_dir=tmp_path).fit(*table)
    for one, other in zip(model.fit(*table).estimators_, expected.estimators_, strict=True):
        assert_array_equal(weights_of(one), weights_of(other))


def test_a_constant_target_among_others(plane):
    X, y = plane
    for net in (small(max_epochs=5), small()):
        found = net.fit(X, np.c_[y, np.full(120, 0.1), np.zeros(120)]).predict(X)
        assert_allclose(found[:, 1:], [[0.1, 0]] * 120, atol=0.01)
