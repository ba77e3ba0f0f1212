"""Training on a real Dask cluster, on the loopback interface."""

import logging
import os
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from torch import nn

from skens import BaggingClassifier, StackingClassifier, VotingClassifier
from tests.helpers import Net64, Placed, classifier, places_of
from tests.processes import START_METHOD, call

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    """Two worker processes of two threads each."""
    call(os.getpid)  # starts the fork server, before Dask replaces its list of imports
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": START_METHOD}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def on_cluster(client):
    client.wait_for_workers(2, timeout=60)

    def fit(ensemble, *data):
        with joblib.parallel_config(backend="dask"):
            return clone(ensemble).fit(*data)

    return fit


def processes(client):
    return set(client.run(os.getpid).values())


@pytest.mark.parametrize(
    "ensemble",
    [
        BaggingClassifier(classifier(Net64), 5),
        StackingClassifier([("a", LogisticRegression()), ("b", classifier(Net64))], cv=2),
    ],
)
def test_the_members_are_the_same_alone_with_two_jobs_and_on_the_cluster(
    on_cluster, blobs, ensemble
):
    X, y = blobs
    alone = clone(ensemble.set_params(random_state=0)).fit(X, y)
    for other in (clone(ensemble).set_params(n_jobs=2).fit(X, y), on_cluster(ensemble, X, y)):
        assert other.vectorized_ == alone.vectorized_
        assert_allclose(other.transform(X), alone.transform(X), atol=1e-9)
        assert_allclose(other.predict_proba(X), alone.predict_proba(X), atol=1e-6)


def test_members_that_come_back_train_further(on_cluster, blobs):
    class Local(Net64):
        pass

    ensemble = VotingClassifier(classifier(Local), 4, random_state=0)
    returned = on_cluster(ensemble, *blobs).partial_fit(*blobs)
    alone = ensemble.fit(*blobs).partial_fit(*blobs)
    assert type(returned.estimators_[0].module_) is Local
    assert_allclose(returned.transform(blobs[0]), alone.transform(blobs[0]), atol=1e-9)


def test_each_worker_trains_one_stack_on_its_own_cores(client, on_cluster, blobs):
    ensemble = on_cluster(VotingClassifier(classifier(cls=Placed), 6), *blobs)
    assert ensemble.vectorized_
    places = places_of(ensemble)
    assert {places[0]["process"], places[3]["process"]} == processes(client)
    assert places == [places[0]] * 3 + [places[3]] * 3
    assert {place["threads"] for place in places} == {min(2, joblib.cpu_count())}
    here = on_cluster(VotingClassifier(classifier(cls=Placed), 2, n_jobs=1), *blobs)
    assert {place["process"] for place in places_of(here)} == {os.getpid()}


def test_the_data_travels_once_to_each_worker(client, on_cluster, blobs):
    def received():
        def by_worker(dask_worker):
            return dask_worker.state.transfer_incoming_count_total

        return sum(client.run(by_worker).values())

    X, y = np.tile(blobs[0], (2000, 1)), np.tile(blobs[1], 2000)  # past Dask's warning of 10 MB
    plugin, before = _TaskSizes(), received()
    client.cluster.scheduler.add_plugin(plugin)
    try:
        net = classifier(max_epochs=1, batch_size=-1)
        on_cluster(VotingClassifier(net, 4, device=["cpu"] * 4), X, y)  # in four shares
    finally:
        client.cluster.scheduler.remove_plugin(plugin.name)
    assert len(plugin.sizes) == 5
    assert X.nbytes < sum(plugin.sizes) < 1.5 * X.nbytes  # to the scheduler, and a first worker
    assert received() - before == 1  # and from there to the second


class _TaskSizes(distributed.SchedulerPlugin):
    name = "task-sizes"

    def __init__(self):
        self.sizes = []

    def update_graph(self, scheduler, *, keys, **_):
        self.sizes += [len(pickle.dumps(scheduler.tasks[key].run_spec)) for key in keys]


def test_a_search_on_the_cluster_keeps_its_seeds_and_its_stacks_whole(client, blobs):
    X, y = blobs
    net = classifier(Net64, cls=Placed, module__middle=nn.Dropout)
    ensemble = VotingClassifier(net, 4, random_state=0)
    alone = cross_validate(ensemble, X, y, cv=4, return_estimator=True)
    with joblib.parallel_config(backend="dask"):  # two fits at once in each process
        shared = cross_validate(ensemble, X, y, cv=4, return_estimator=True, n_jobs=-1)
    for one, other in zip(alone["estimator"], shared["estimator"], strict=True):
        assert {place["process"] for place in places_of(other)} < processes(client)
        assert_allclose(other.transform(X), one.transform(X), atol=1e-9)


def test_a_members_error_is_raised_here(on_cluster, blobs):
    with pytest.raises(ValueError, match="4 outputs"):
        on_cluster(VotingClassifier(classifier(module__n_outputs=4), 4), *blobs)


class Fatal(Placed):
    """Ends its worker before the result is sent: every time, or with a `marker`, once."""

    def __init__(self, *args, marker=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.marker = marker

    def on_train_end(self, net, **kwargs):
        super().on_train_end(net, **kwargs)
        try:
            distributed.get_worker()
        except ValueError:
            return
        if self.marker is None:
            os._exit(1)
        if not self.marker.exists():
            self.marker.touch()
            os._exit(1)


def test_a_worker_dies_in_the_middle_of_a_fit(client, on_cluster, blobs, tmp_path):
    X, y = blobs
    net = classifier(Net64, cls=Fatal, marker=tmp_path / "died")
    # Both shares go to one worker, so the only copy of the data dies with it.
    ensemble = VotingClassifier(net, 4, n_jobs=-2, device=["cpu", "cpu"], random_state=0)
    before = processes(client)
    survivor = on_cluster(ensemble, X, y)
    assert len(before & processes(client)) == 1
    alone = ensemble.set_params(n_jobs=1).fit(X, y)
    assert_allclose(survivor.transform(X), alone.transform(X), atol=1e-9)


def test_a_fit_that_the_scheduler_gives_up_raises(client, on_cluster, blobs, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    with pytest.raises(distributed.KilledWorker):
        on_cluster(VotingClassifier(classifier(cls=Fatal), 2, n_jobs=-2), *blobs)


def test_the_bar_and_the_checkpoints_follow_the_workers(on_cluster, blobs, tmp_path, capsys):
    ensemble = VotingClassifier(classifier(), 4, verbose=1, checkpoint_dir=tmp_path)
    expected = on_cluster(ensemble, *blobs).predict_proba(blobs[0])
    assert "left, loss" in capsys.readouterr().err
    assert len(list(tmp_path.glob("*member*"))) == 2
    assert (ensemble.fit(*blobs).predict_proba(blobs[0]) == expected).all()
