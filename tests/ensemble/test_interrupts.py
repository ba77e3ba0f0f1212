"""Ctrl-C leaves a usable model, and `verbose=1` shows how far a fit has come."""

import functools
import itertools
import math
import os
import pickle
import re
import signal
import time
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import Callback, EpochScoring
from torch import nn
from tqdm import tqdm

import skens
from skens import NetClassifier, VotingClassifier
from tests import helpers, processes
from tests.helpers import CLASSIFIERS, ENSEMBLES, Net, weights_of


class Interrupting:
    """Mixin for a criterion that sends Ctrl-C when `calls_left` reaches zero."""

    calls_left = math.inf

    def forward(self, output, target):
        Interrupting.calls_left -= 1
        if not Interrupting.calls_left:
            signal.raise_signal(signal.SIGINT)
        return super().forward(output, target)


class CrossEntropy(Interrupting, nn.CrossEntropyLoss):
    pass


class SquaredError(Interrupting, nn.MSELoss):
    pass


classifier = functools.partial(helpers.classifier, criterion=CrossEntropy)
regressor = functools.partial(helpers.regressor, criterion=SquaredError)


@pytest.fixture
def ctrl_c(monkeypatch):
    """`ctrl_c(n)` sends the signal during the n-th loss from now on, counted over all members."""
    return functools.partial(monkeypatch.setattr, Interrupting, "calls_left")


def interrupted(call, *data, match="only partly trained"):
    with pytest.warns(UserWarning, match=match), pytest.raises(KeyboardInterrupt):
        call(*data)


@pytest.mark.parametrize("vectorize", ["auto", False])
@pytest.mark.parametrize("cls", ENSEMBLES)
def test_every_strategy_is_left_usable(cls, vectorize, blobs, plane, ctrl_c):
    classify = is_classifier(cls())
    X, y = blobs if classify else plane
    net = (classifier if classify else regressor)(max_epochs=20)
    ensemble = cls(net, 3, vectorize=vectorize, random_state=0)
    ctrl_c(66)
    interrupted(ensemble.fit, X, y)
    assert ensemble.score(X, y) > 0.7
    assert len(ensemble.get_feature_names_out()) == ensemble.transform(X).shape[1]
    for member in ensemble.estimators_:
        assert 0 < len(member.history[:, "train_loss"]) < 20
        assert not member.module_.training
    assert_allclose(pickle.loads(pickle.dumps(ensemble)).transform(X), ensemble.transform(X))
    before = weights_of(ensemble.estimators_[0])
    ensemble.set_params(estimator__max_epochs=1)
    assert (weights_of(ensemble.partial_fit(X, y).estimators_[0]) != before).any()


@pytest.mark.parametrize(("steps", "members"), [(3, 1), (24 + 3, 1), (24 + 20, 2)])
def test_a_member_that_has_hardly_begun_is_left_out(blobs, ctrl_c, steps, members):
    ensemble = VotingClassifier(classifier(), 4, vectorize=False, random_state=0)
    ctrl_c(steps)
    interrupted(ensemble.fit, *blobs, match=f"has {members} of its 4 members")
    assert len(ensemble.set_params(warm_start=True).fit(*blobs).estimators_) == 4


@pytest.mark.parametrize(
    ("options", "note", "n_nets"),
    [
        ({"combiner": skens.GeometricCombiner()}, r"members\.$", 2),
        ({"combiner": skens.GeometricCombiner(weights=[1, 2, 3])}, "mean stands in", 2),
        ({"combiner": skens.WassersteinCombiner(tune=True)}, "learned nothing", 2),
        ({"combiner": LogisticRegression()}, "mean stands in", 2),
        ({"cv": 2, "refit": False}, r"members\.$", 3),
    ],
)
def test_the_warning_says_what_became_of_the_combiner(blobs, ctrl_c, options, note, n_nets):
    ensemble = VotingClassifier(classifier(), 3, vectorize=False, random_state=0, **options)
    ctrl_c(49)
    interrupted(ensemble.fit, *blobs, match=note)
    assert len(ensemble.estimators_) == n_nets
    assert ensemble.score(*blobs) > 0.9


def test_listed_members_keep_their_names(blobs, ctrl_c):
    frozen = FrozenEstimator(LogisticRegression().fit(*blobs))
    members = [("a", classifier()), ("b", classifier()), ("c", frozen)]
    ensemble = VotingClassifier(members, vectorize=False)
    ctrl_c(24 + 3)
    interrupted(ensemble.fit, *blobs)
    assert list(ensemble.named_estimators_) == ["a", "c"]
    assert ensemble.score(*blobs) > 0.9


def test_ctrl_c_after_the_training_keeps_the_members(blobs, ctrl_c):
    class Slow(LogisticRegression):
        def fit(self, X, y):
            signal.raise_signal(signal.SIGINT)

    ensemble = skens.StackingClassifier(classifier(), 2, final_estimator=Slow(), cv=2)
    interrupted(ensemble.fit, *blobs, match="2 of its 2 members.*stands in for its final_estimator")
    assert_allclose(ensemble.predict_proba(blobs[0]), ensemble.predict_members(blobs[0]).mean(1))


def test_a_stacking_regressor_falls_back_to_the_mean(plane, ctrl_c):
    X, y = plane
    ensemble = skens.StackingRegressor(regressor(), 2, cv=2, vectorize=False)
    ctrl_c(49)
    interrupted(ensemble.fit, X, y, match="mean stands in for its final_estimator")
    assert_allclose(ensemble.predict(X), ensemble.transform(X).mean(1))
    with pytest.raises(ValueError, match="gives no standard deviation"):
        ensemble.predict(X, return_std=True)


@pytest.mark.parametrize("cls", [VotingClassifier, skens.GradientBoostingClassifier])
def test_ctrl_c_before_any_step_keeps_the_earlier_fit(blobs, ctrl_c, cls):
    ensemble = cls(classifier(), 2).fit(*blobs)
    expected = ensemble.predict_proba(blobs[0])
    ctrl_c(1)
    with pytest.raises(KeyboardInterrupt):
        ensemble.fit(blobs[0], (blobs[1] + 1) % 3)
    assert_allclose(ensemble.predict_proba(blobs[0]), expected)


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_ctrl_c_stops_a_search(blobs, ctrl_c, action):
    search = GridSearchCV(VotingClassifier(classifier(), 2), {"n_estimators": [2, 3]}, cv=2)
    ctrl_c(9)
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        with pytest.raises(KeyboardInterrupt):
            search.fit(*blobs)


def test_a_net_alone_and_partial_fit(blobs, ctrl_c):
    net = NetClassifier(criterion=CrossEntropy, max_epochs=20, random_state=0)
    ctrl_c(31)
    interrupted(net.fit, *blobs, match="after 30 of 80 steps")
    assert net.score(*blobs) > 0.9
    ensemble = VotingClassifier(classifier(), 2).fit(*blobs)
    ctrl_c(19)
    interrupted(ensemble.partial_fit, *blobs, match="partial_fit was interrupted")
    assert [len(member.history) for member in ensemble.estimators_] == [8, 8]


@pytest.mark.parametrize("vectorize", [True, False])
def test_ctrl_c_inside_a_callback_is_not_early_stopping(blobs, ctrl_c, vectorize):
    def scoring(net, X, y):
        if len(net.history) == 4:
            signal.raise_signal(signal.SIGINT)
        return 0.0

    net = NetClassifier(max_epochs=20, callbacks=[EpochScoring(scoring, on_train=True)])
    ensemble = VotingClassifier(net, 3, vectorize=vectorize, random_state=0)
    interrupted(ensemble.fit, *blobs)
    assert ensemble.score(*blobs) > 0.7


def test_an_interrupted_fit_is_resumed_from_its_checkpoint(blobs, ctrl_c, tmp_path):
    ensemble = VotingClassifier(classifier(), 2, random_state=0)
    expected = clone(ensemble).fit(*blobs).predict_proba(blobs[0])
    ctrl_c(21)
    interrupted(ensemble.set_params(checkpoint_dir=tmp_path).fit, *blobs)
    assert (ensemble.fit(*blobs).predict_proba(blobs[0]) == expected).all()


class SignalsCaller(Callback):
    """The first worker to end its eighth epoch sends Ctrl-C to the test's process."""

    def __init__(self, pid, folder):
        self.pid, self.folder = pid, folder

    def on_epoch_end(self, net, **kwargs):
        time.sleep(0.01)
        if len(net.history) == 8:
            try:
                (self.folder / "sent").mkdir()
            except FileExistsError:
                return
            os.kill(self.pid, signal.SIGINT)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_workers_hand_in_what_they_have(blobs, ctrl_c, tmp_path, capsys):
    net = classifier(max_epochs=5000, callbacks=[SignalsCaller(os.getpid(), tmp_path)])
    ensemble = VotingClassifier(net, 4, n_jobs=2, verbose=1)
    interrupted(ensemble.fit, *blobs)
    assert all(len(member.history) < 5000 for member in ensemble.estimators_)
    assert ensemble.score(*blobs) > 0.9
    assert "loss" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


# Here joblib starts its workers in its default way, as children of the script.
IN_A_TERMINAL = """
import os, pathlib, signal, sys, time, numpy as np, skens
from skorch.callbacks import Callback

class CtrlC(Callback):
    def on_train_end(self, net, **kwargs):
        done.touch()

    def on_epoch_end(self, net, **kwargs):
        time.sleep(0.05)
        if net.max_epochs > 1 and done.exists() and not hasattr(self, "sent_"):
            self.sent_ = time.sleep(2)  # for the other worker to hand in its share
            os.killpg(0, signal.SIGINT)

os.setsid()
done = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)
nets = [(f"n{n}", skens.NetClassifier(max_epochs=n, callbacks=[CtrlC()])) for n in (10**5, 1)]
ensemble = skens.VotingClassifier(nets, n_jobs=2)
try:
    ensemble.fit(np.eye(8), np.arange(8) % 2)
except KeyboardInterrupt:
    print(*ensemble.named_estimators_)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_to_the_whole_process_group_with_a_worker_idle(tmp_path):
    assert processes.run_script(IN_A_TERMINAL, tmp_path / "done") == "n100000 n1\n"


@pytest.fixture
def fast_clock(monkeypatch):
    """Each reading of the clock is a second later, so that every step is reported."""
    clock = itertools.count(time.monotonic()).__next__
    monkeypatch.setattr("time.monotonic", clock)
    monkeypatch.setattr("tqdm.std.time", clock)


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_one_bar_moves_evenly_through_the_whole_fit(cls, blobs, fast_clock, monkeypatch, capsys):
    positions, update = {}, tqdm.update

    def recorded(bar, n):
        update(bar, n)
        positions.setdefault(bar, []).append(bar.n)

    monkeypatch.setattr(tqdm, "update", recorded)
    cls(helpers.classifier(), 3, verbose=1).fit(*blobs)
    (shares,) = positions.values()
    assert 0 <= np.diff([0, *shares, 1]).min() <= np.diff([0, *shares, 1]).max() < 0.06
    printed = capsys.readouterr()
    assert not printed.out
    assert re.search(rf"{cls.__name__}: 100%.* left, loss \d[^\r]*\n$", printed.err)
    assert printed.err.count("\n") == 1


def test_verbose_prints_only_what_is_asked(blobs, capsys):
    VotingClassifier(classifier(Net, verbose=1), 3).fit(*blobs).predict(np.zeros((3000, 6)))
    assert tuple(capsys.readouterr()) == ("", "")
    VotingClassifier(classifier(), 3, verbose=2).fit(*blobs)
    printed = capsys.readouterr()
    assert (printed.out.count("train_loss"), printed.err) == (3, "")
    assert "step_rates" not in printed.out


def test_a_long_transform_has_a_bar(blobs, capsys, fast_clock):
    ensemble, X = VotingClassifier(classifier(), 3).fit(*blobs), np.tile(blobs[0], (30, 1))
    expected = ensemble.transform(X)
    assert_allclose(ensemble.set_params(verbose=1).transform(X), expected)
    assert "3600/3600" in capsys.readouterr().err
