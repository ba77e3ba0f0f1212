"""Ctrl-C leaves a usable model, and `verbose=1` shows how far a fit has come."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import Callback

import skens
from skens import NetClassifier, VotingClassifier, _bar
from skens._training import _progress
from skens._training._run import Run
from tests.helpers import CLASSIFIERS, ENSEMBLES, Net, classifier, regressor, weights_of


@pytest.fixture
def ctrl_c(monkeypatch):
    """`ctrl_c(n)` has the signal arrive once members have taken n more steps in all."""
    left, count_step = [np.inf], Run.count_step

    def counted(run):
        left[0] -= 1
        if not left[0]:
            signal.raise_signal(signal.SIGINT)
        return count_step(run)

    monkeypatch.setattr(Run, "count_step", counted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda steps: left.__setitem__(0, steps)
    signal.signal(signal.SIGINT, previous)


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
    ensemble = VotingClassifier(members)
    ctrl_c(24 + 3)
    interrupted(ensemble.fit, *blobs)
    assert list(ensemble.named_estimators_) == ["a", "c"]
    assert ensemble.score(*blobs) > 0.9


def test_ctrl_c_after_the_training_keeps_the_members(blobs):
    class Slow(LogisticRegression):
        def fit(self, X, y):
            raise KeyboardInterrupt

    ensemble = skens.StackingClassifier(classifier(), 2, final_estimator=Slow(), cv=2)
    interrupted(ensemble.fit, *blobs, match="2 of its 2 members.*stands in for its final_estimator")
    assert_allclose(ensemble.predict_proba(blobs[0]), ensemble.predict_members(blobs[0]).mean(1))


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
    net = NetClassifier(max_epochs=20, random_state=0)
    ctrl_c(31)
    interrupted(net.fit, *blobs, match="after 30 of 80 steps")
    assert net.score(*blobs) > 0.9
    ensemble = VotingClassifier(classifier(), 2).fit(*blobs)
    ctrl_c(19)
    interrupted(ensemble.partial_fit, *blobs, match="partial_fit was interrupted")
    assert [len(member.history) for member in ensemble.estimators_] == [8, 8]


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


IN_A_TERMINAL = """
import os, pathlib, signal, sys, time, numpy as np, skens
from skorch.callbacks import Callback

class CtrlC(Callback):
    def on_train_end(self, net, **kwargs):
        done.touch()

    def on_epoch_end(self, net, **kwargs):
        if net.max_epochs > 1 and done.exists() and not hasattr(self, "sent_"):
            self.sent_ = time.sleep(2)  # for the other worker to hand in its share
            os.killpg(0, signal.SIGINT)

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
    command = [sys.executable, "-c", IN_A_TERMINAL, tmp_path / "done"]
    run = subprocess.run(
        command, capture_output=True, text=True, start_new_session=True, timeout=300
    )
    assert run.stdout == "n100000 n1\n", run.stderr


@pytest.fixture
def shown(monkeypatch):
    """For each bar, the shares that it has stood at."""
    bars = []

    def make_bar(*arguments, **options):
        bar, shares = _bar.make_bar(*arguments, **options), []
        update = bar.update
        bar.update = lambda n: (update(n), shares.append(bar.n))
        bars.append(shares)
        return bar

    monkeypatch.setattr(_progress, "make_bar", make_bar)
    monkeypatch.setattr("skens._training._oversight._REPORT_SECONDS", -1)
    return bars


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_one_bar_moves_evenly_through_the_whole_fit(cls, blobs, shown, capsys):
    cls(classifier(), 3, verbose=1).fit(*blobs)
    (shares,) = shown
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


def test_a_long_transform_has_a_bar(blobs, capsys, monkeypatch):
    ensemble, X = VotingClassifier(classifier(), 3).fit(*blobs), np.tile(blobs[0], (30, 1))
    expected = ensemble.transform(X)
    monkeypatch.setattr(_bar, "_LONG_SECONDS", 0)
    assert_allclose(ensemble.set_params(verbose=1).transform(X), expected)
    assert "3600/3600" in capsys.readouterr().err
