"""A search's time limit, Ctrl-C, checkpoints and workers."""

import itertools
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from torch import nn

from skens import NetClassifier
from skens._training import _local, _time_limit
from skens.combine import _selection
from skens.ensemble import TableBoostingClassifier, _hyper, _search, _trees
from tests.ensemble.test_interrupts import CrossEntropy, ctrl_c  # noqa: F401
from tests.helpers import Net64, classifier
from tests.search.common import results_of, search

WIDTHS = {"module__hidden_sizes": [(4,), (8,)], "lr": loguniform(0.003, 0.1)}


class Clock:
    now = 0.0


class Slow(nn.CrossEntropyLoss):
    """Each loss of a member takes a second."""

    def forward(self, output, target):
        Clock.now += 1
        return super().forward(output, target)


class SlowLinear(LogisticRegression):
    def fit(self, X, y):
        Clock.now += 10
        return super().fit(X, y)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(Clock, "now", 0.0)
    fake = types.SimpleNamespace(time=lambda: Clock.now, perf_counter=lambda: Clock.now)
    for module in (_local, _time_limit, _selection, _hyper, _search, _trees):
        monkeypatch.setattr(module, "time", fake)
    return Clock


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_time_limit_is_shared_by_the_folds_and_ends_the_schedule(blobs, clock, vectorize):
    net = NetClassifier(Net64, criterion=Slow, max_epochs=1000, batch_size=16, lr=0.03)
    fitted = search({"lr": [0.03]}, net, time_limit=300, vectorize=vectorize)
    with pytest.warns(UserWarning, match="time_limit=300 ended the search before any setting"):
        fitted.fit(*blobs)
    assert 270 < clock.now <= 303
    assert list(fitted.cv_results_["status"]) == ["stopped"]
    assert fitted.oof_score_ > 0.85
    for net in fitted.estimators_:
        assert 9 <= len(net.history) <= 13
        assert net.history[-1, "step_rates"][-1] < 0.1 * 0.03


def test_a_time_limit_ends_an_endless_search(blobs, clock):
    net = classifier(Net64, criterion=Slow, max_epochs=2)
    fitted = search({"lr": loguniform(0.01, 0.1)}, net, n_iter=10**9, time_limit=1000).fit(*blobs)
    assert 900 < clock.now <= 1010
    status = list(fitted.cv_results_["status"])
    assert len(status) > 25
    assert status.count("stopped") <= 3


def test_an_estimators_own_fit_is_not_begun_without_the_time_for_it(blobs, clock):
    fitted = search({"C": [1, 2, 3, 4]}, SlowLinear(), time_limit=75).fit(*blobs)
    assert clock.now == 60
    assert list(fitted.cv_results_["status"]) == ["complete", "complete"]


def test_trees_stop_at_the_time_limit(blobs, clock, monkeypatch):
    def slow_loss(*arguments):
        clock.now += 1
        return next(falling)

    falling = itertools.count(0, -1)
    monkeypatch.setattr(_trees, "_loss", slow_loss)
    with pytest.warns(UserWarning, match="time_limit=12"):
        fitted = search(None, TableBoostingClassifier(), time_limit=12).fit(*blobs)
    assert clock.now <= 12
    assert [8 < trees.n_iter_ < 30 for trees in fitted.estimators_] == [True] * 3


def test_a_limit_that_has_passed_still_gives_a_model(blobs):
    with pytest.warns(UserWarning, match="time_limit"):
        fitted = search(time_limit=1e-9).fit(*blobs)
    assert fitted.predict(blobs[0]).shape == (120,)


def test_a_limit_that_is_not_reached_changes_nothing(blobs):
    fits = [
        search(WIDTHS, NetClassifier(max_epochs=4), n_iter=4, time_limit=t) for t in (None, 1e6)
    ]
    assert_array_equal(*(each.fit(*blobs).predict_proba(blobs[0]) for each in fits))


def two_tasks(**options):
    settings = {"module__hidden_sizes": [(4,), (8,)], "lr": [1e-5, 0.02, 0.03, 0.05]}
    net = NetClassifier(criterion=CrossEntropy, max_epochs=8, batch_size=40, module__dropout=0.1)
    return search(settings, net, cv=2, **options)


def test_ctrl_c_keeps_the_best_ensemble_so_far(blobs, ctrl_c):  # noqa: F811
    ctrl_c(200)
    fitted = two_tasks()
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="8 of its 8 settings"):
        fitted.fit(*blobs)
    assert {"complete", "stopped"} <= set(fitted.cv_results_["status"])
    assert fitted.score(*blobs) > 0.85


def test_ctrl_c_before_any_result_leaves_the_earlier_fit(blobs, ctrl_c):  # noqa: F811
    fitted = two_tasks().fit(*blobs)
    before = fitted.predict_proba(blobs[0])
    ctrl_c(1)
    with pytest.raises(KeyboardInterrupt):
        fitted.fit(blobs[0][:60], blobs[1][:60])
    assert_array_equal(fitted.predict_proba(blobs[0]), before)


@pytest.mark.filterwarnings("ignore:The search was interrupted")
@pytest.mark.parametrize("n_losses", [100, 200])
def test_a_resumed_search_ends_as_one_that_was_never_stopped(blobs, ctrl_c, tmp_path, n_losses):  # noqa: F811
    whole = two_tasks().fit(*blobs)
    ctrl_c(n_losses)
    with pytest.raises(KeyboardInterrupt):
        two_tasks(checkpoint_dir=tmp_path).fit(*blobs)
    ctrl_c(350 - n_losses)  # which a fit from the start would reach
    resumed = two_tasks(checkpoint_dir=tmp_path, time_limit=1e6).fit(*blobs)
    assert "pruned" in whole.cv_results_["status"]
    assert_array_equal(resumed.cv_results_["status"], whole.cv_results_["status"])
    assert_allclose(resumed.predict_proba(blobs[0]), whole.predict_proba(blobs[0]), atol=1e-6)


def test_distributions_and_trees_resume_too(blobs, tmp_path, monkeypatch):
    settings = {"learning_rate": loguniform(0.1, 1)}
    first = search(settings, TableBoostingClassifier(max_iter=3), n_iter=2, checkpoint_dir=tmp_path)
    first.set_params(random_state=None).fit(*blobs)
    np.random.random()  # a distribution holds the global generator
    monkeypatch.setattr(TableBoostingClassifier, "_fit_rows", None)
    again = clone(first).fit(*blobs)
    assert_array_equal(again.predict_proba(blobs[0]), first.predict_proba(blobs[0]))


def test_workers_change_no_result(blobs):
    alone, shared = (two_tasks(n_jobs=n_jobs).fit(*blobs) for n_jobs in (None, 2))
    assert_array_equal(results_of(alone).status, results_of(shared).status)
    assert_allclose(alone.predict_proba(blobs[0]), shared.predict_proba(blobs[0]), atol=1e-6)


def test_only_verbose_prints(blobs, capsys):
    two_tasks().fit(*blobs)
    assert capsys.readouterr() == ("", "")
    two_tasks(verbose=1).fit(*blobs)
    assert "HyperEnsembleClassifier: 100%" in capsys.readouterr().err
