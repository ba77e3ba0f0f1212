"""Stacked prediction gives each member's own result, whatever has happened since the last call."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression
from torch import nn

from skens import (
    ArithmeticCombiner,
    GradientBoostingClassifier,
    NetClassifier,
    NetRegressor,
    VotingClassifier,
    VotingRegressor,
)
from skens.ensemble import _additive, _base, _boosting
from skens.nets import SoftTree
from tests.helpers import ENSEMBLES, Net, batch_norm, classifier, flat, log_softmax, regressor

CALLS = []


class Counted(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.temperature, self.shifts = 1.0, [0.0, 0.0, 0.0]
        self.gains, self.masks = np.ones(3), torch.ones(3)

    def forward(self, x):
        CALLS.append(len(x))
        output = super().forward(x) / self.temperature + x.new_tensor(self.shifts)
        return output * x.new_tensor(self.gains) * self.masks


def by_hand(ensemble, X):
    """The members' probabilities, from float64 copies of their modules as they are now."""
    modules = [copy.deepcopy(net.module_).double().eval() for net in ensemble.estimators_]
    with torch.no_grad():
        return torch.stack([module(torch.tensor(X)).softmax(1) for module in modules], 1).numpy()


def passes(action, *arguments):
    CALLS.clear()
    action(*arguments)
    return len(CALLS)


def untrained(module, X, y, count=3, **options):
    return VotingClassifier(classifier(module, max_epochs=0, **options), count).fit(X, y)


@pytest.mark.parametrize("cls", ENSEMBLES)
def test_every_strategy_predicts_in_one_pass_and_in_chunks(cls, blobs, monkeypatch):
    X, y = blobs
    classifies = is_classifier(cls())
    net = classifier(Counted) if classifies else NetRegressor(Counted)
    ensemble = cls(net.set_params(max_epochs=1, batch_size=40), 3, random_state=0)
    ensemble.fit(X, y if classifies else 100 * X[:, :3] + 7)
    methods = ["transform", "predict_members", "predict_proba" if classifies else "predict"]
    looped = copy.copy(ensemble).set_params(vectorize=False)
    expected = {method: getattr(looped, method)(X) for method in methods}
    labels = ensemble.predict(X)
    assert (passes(ensemble.predict, X), passes(looped.predict, X)) == (1, 3)
    monkeypatch.setattr(_base, "_CHUNK_VALUES", 0)
    monkeypatch.setattr(_base, "_MIN_CHUNK_ROWS", 60)
    for member in ensemble.estimators_:
        member.iterator_valid__batch_size = 50
    assert_allclose(ensemble.predict(X), labels, rtol=1e-12)
    assert CALLS[-3:] == [50, 50, 20]
    for method in methods:
        assert_allclose(getattr(ensemble, method)(X), expected[method], rtol=1e-11, atol=1e-12)


def other_layer(net):
    net.module_.out = nn.Linear(16, 3)


def other_storage(net):
    net.module_.out.weight.data = torch.randn(3, 16)


def one_step(net):
    net.module_.out.bias.grad = torch.tensor([1.0, -1, 0])
    torch.optim.Adam([net.module_.out.bias], lr=1, fused=True).step()


def moved_then_written(net):
    net.module_.share_memory().out.bias.data[0] += 1


EDITS = {
    "data": lambda net: net.module_.out.bias.data[0].add_(1),
    "numpy": lambda net: net.module_.hidden.weight.detach().numpy().fill(0.1),
    "buffer": lambda net: net.module_.middle.running_mean.add_(1),
    "state": lambda net: net.module_.load_state_dict(Counted(middle=batch_norm).state_dict()),
    "number": lambda net: setattr(net.module_, "temperature", 3.0),
    "list": lambda net: net.module_.shifts.__setitem__(0, 2.0),
    "array": lambda net: net.module_.gains.fill(2),
    "new array": lambda net: setattr(net.module_, "gains", np.arange(3.0)),
    "tensor": lambda net: net.module_.masks.mul_(2),
    "setting": lambda net: setattr(net.module_.middle, "eps", 1.0),
    "hook": lambda net: net.module_.out.register_forward_hook(lambda _, x, out: out * 2),
    "module": lambda net: setattr(net, "module_", Counted()),
    "layer": other_layer,
    "storage": other_storage,
    "fused step": one_step,
    "shared memory": moved_then_written,
}


@pytest.mark.parametrize("vectorize", ["auto", False])
def test_an_edit_to_a_member_is_seen(blobs, vectorize):
    X, y = blobs
    fitted = untrained(Counted, X, y, module__middle=batch_norm).set_params(vectorize=vectorize)
    for name, edit in EDITS.items():
        ensemble = copy.deepcopy(fitted)
        before = ensemble.predict_members(X)
        edit(ensemble.estimators_[1])
        after = ensemble.predict_members(X)
        assert not np.allclose(after[:, 1], before[:, 1]), name
        assert_allclose(after, by_hand(ensemble, X), atol=1e-12, err_msg=name)


def test_further_training_is_seen(blobs):
    X, y = blobs
    ensemble = VotingClassifier(classifier(max_epochs=1), 3, warm_start=True).fit(X, y)
    for change in (
        lambda: ensemble.partial_fit(X, y),
        lambda: ensemble.set_params(n_estimators=4).fit(X, y),
        lambda: ensemble.estimators_[2].partial_fit(X.astype(np.float32), y),
        ensemble.estimators_.reverse,
        lambda: ensemble.set_params(device="cpu"),
    ):
        ensemble.predict(X)
        change()
        assert_allclose(ensemble.predict_members(X), by_hand(ensemble, X), atol=1e-12)


def test_changes_to_a_net_itself_are_seen(plane):
    X, y = plane
    ensemble = VotingRegressor(NetRegressor(max_epochs=1), 3).fit(X, y)
    expected = ensemble.transform(X)
    ensemble.estimators_[0].target_mean_ += 5
    expected[:, 0] += 5
    assert_allclose(ensemble.transform(X), expected)
    ensemble.estimators_[2].predict_nonlinearity = torch.zeros_like
    expected[:, 2] = y.mean()
    assert_allclose(ensemble.transform(X), expected)


def test_a_module_with_state_that_cannot_be_watched_is_read_anew(blobs):
    class Box:
        value = 1.0

    class Boxed(Net):
        def __init__(self):
            super().__init__()
            self.box = Box()

        def forward(self, x):
            return super().forward(x) * self.box.value

    X, y = blobs
    ensemble = untrained(Boxed, X, y)
    ensemble.predict(X)
    ensemble.estimators_[0].module_.box.value = 4.0
    assert_allclose(ensemble.predict_members(X), by_hand(ensemble, X), atol=1e-12)


def test_predicting_leaves_no_trace(blobs):
    X, y = blobs
    ensemble = untrained(Net, X, y)
    holders = [ensemble, *ensemble.estimators_]
    states, size = [dict(vars(each)) for each in holders], len(pickle.dumps(ensemble))
    generator = torch.get_rng_state()
    ensemble.predict(X)
    copy.copy(ensemble).set_params(vectorize=False).predict(X)
    for holder, state in zip(holders, states, strict=True):
        assert vars(holder).keys() == state.keys()
        assert all(vars(holder)[name] is value for name, value in state.items())
    assert len(pickle.dumps(ensemble)) == size
    assert torch.equal(torch.get_rng_state(), generator)
    module = weakref.ref(ensemble.estimators_[0].module_)
    del ensemble, holders, holder, states, state
    gc.collect()
    assert module() is None


@pytest.mark.parametrize(
    ("module", "vectorize"), [("dense", "auto"), (SoftTree, "auto"), ("dense", False)]
)
def test_ten_threads_predict_at_once(blobs, module, vectorize):
    X, y = blobs
    net = NetClassifier(max_epochs=1) if module == "dense" else NetClassifier(module, max_epochs=1)
    ensemble = VotingClassifier(net, 4, vectorize=vectorize).fit(X, y)
    with ThreadPoolExecutor(10) as pool:
        rows = list(pool.map(lambda row: ensemble.predict_members(row[None]), X))
    assert_allclose(np.concatenate(rows), by_hand(ensemble, X), atol=1e-12)


class Branches(Net):
    def forward(self, x):
        hidden = self.hidden(x)
        return self.out(hidden / 100 if hidden.abs().max() > 20 else hidden)


class Centres(Net):
    def forward(self, x):
        hidden = self.hidden(x)
        return self.out(hidden - hidden.mean(0))


class ReadsWeights(Net):
    def forward(self, x):
        return super().forward(x) / self.out.weight.norm()


class WritesInput(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


class OwnLimit(Net):
    def __init__(self):
        super().__init__()
        self.limit = 5 + 10 * float(torch.rand(()))

    def forward(self, x):
        return super().forward(x.clamp(-self.limit, self.limit))


@pytest.mark.parametrize("module", [Branches, Centres, ReadsWeights, WritesInput, OwnLimit])
def test_modules_that_a_stack_could_get_wrong(blobs, module):
    X, y = blobs
    ensemble = untrained(module, X, y)
    ensemble.estimators_[0].module_.hidden.weight.data *= 0.01
    ensemble.predict(X[:1])  # which shows neither a branch nor a limit
    assert_allclose(ensemble.predict_members(20 * X), by_hand(ensemble, 20 * X), atol=1e-12)


@pytest.mark.parametrize(
    "net",
    [
        classifier(criterion=nn.NLLLoss, module__end=log_softmax),
        NetClassifier(Net, module__n_outputs=1, module__end=torch.squeeze),
        regressor(module__end=flat),
        classifier(iterator_valid__batch_size=7),
    ],
)
def test_any_form_of_output(blobs, net):
    X, y = blobs
    cls = VotingClassifier if is_classifier(net) else VotingRegressor
    y = y > 0 if isinstance(net, NetClassifier) else y
    ensemble = cls(net.set_params(max_epochs=1), 3).fit(X, y)
    looped = copy.copy(ensemble).set_params(vectorize=False)
    for rows in (X[:1], X):
        assert_allclose(ensemble.transform(rows), looped.transform(rows), atol=1e-12)


@pytest.mark.filterwarnings("ignore:The members .* give NaN")
@pytest.mark.parametrize("n_outputs", [3, 1])
def test_the_mean_that_a_stack_takes_is_the_combiners(blobs, n_outputs):
    X, y = blobs
    net = NetClassifier(Net, module__n_outputs=n_outputs, max_epochs=0)
    combiner = ArithmeticCombiner(weights=np.arange(11.0))
    ensemble = VotingClassifier(net, 11, combiner=combiner).fit(X, y if n_outputs == 3 else y > 0)
    ensemble.estimators_[2].module_.out.bias.data[0] = 800  # whose exponential overflows
    looped = copy.copy(ensemble).set_params(vectorize=False)
    for abstains in (False, True):
        ensemble.estimators_[4].module_.out.bias.data *= np.nan if abstains else 1
        for rows in (X[:1], np.tile(X, (10, 1))):
            proba = ensemble.predict_proba(rows)
            assert_allclose(proba, looped.predict_proba(rows), atol=1e-12, equal_nan=False)
            assert proba.flags.c_contiguous


def test_like_members_of_a_list_are_stacked_beside_the_others(blobs):
    X, y = blobs
    net = classifier(Counted, max_epochs=1)
    ensemble = VotingClassifier([("a", LogisticRegression()), ("b", net), ("c", net)]).fit(X, y)
    looped = copy.copy(ensemble).set_params(vectorize=False)
    assert_allclose(ensemble.transform(X), looped.transform(X), atol=1e-12)
    assert passes(ensemble.transform, X) == 1


class MixesRows(Net):
    def forward(self, x):
        CALLS.append(len(x))
        hidden = self.hidden(x)
        return self.out(hidden - hidden.mean(0))


class CountsRows(Net):
    def forward(self, x):
        CALLS.append(len(x))
        return super().forward(x) / (len(x) / 1000)


class NormalizesBatch(Net):
    def __init__(self):
        super().__init__(middle=lambda: nn.BatchNorm1d(16, track_running_stats=False))

    def forward(self, x):
        CALLS.append(len(x))
        return super().forward(x)


@pytest.mark.parametrize("module", [MixesRows, CountsRows, NormalizesBatch])
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [1024, 1024, 452]),
        ({"iterator_valid__batch_size": 900}, [900, 900, 700]),
        ({"batch_size": 2000}, [2000, 500]),
    ],
)
def test_a_stack_takes_the_batches_that_a_member_takes(blobs, module, options, sizes, monkeypatch):
    monkeypatch.setattr(_base, "_CHUNK_VALUES", 7 * 3 * 1500)  # a chunk would end inside a batch
    ensemble = untrained(module, *blobs, count=7, **options)
    X = np.random.default_rng(0).normal(size=(2500, 6))
    CALLS.clear()
    found = ensemble.predict_members(X)
    assert sizes == CALLS
    batches = np.split(X, np.cumsum(sizes[:-1]))
    assert_allclose(found, np.vstack([by_hand(ensemble, each) for each in batches]), atol=1e-12)
    assert_allclose(found, ensemble.set_params(vectorize=False).predict_members(X), atol=1e-12)


def test_members_whose_batches_differ_are_not_stacked_together(blobs):
    default, small = (
        NetClassifier(MixesRows, max_epochs=0, batch_size=50, **options)
        for options in ({}, {"iterator_valid__batch_size": 50})
    )
    X, y = blobs
    ensemble = VotingClassifier([("default", default), ("small", small)]).fit(X, y)
    expected = np.hstack([net.predict_proba(X) for net in ensemble.estimators_])
    assert_allclose(ensemble.transform(X), expected, atol=1e-12)


def test_bad_input_raises_and_does_not_turn_stacking_off(blobs):
    X, y = blobs
    ensemble = untrained(Counted, {"x": X}, y)
    for _ in range(2):  # before there is a stack, and after
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            ensemble.predict({"x": X[:, :4]})
        with pytest.raises(ValueError, match="NaN"):
            ensemble.predict({"x": np.full((1, 6), np.nan)})
        ensemble.predict({"x": X})
        assert passes(ensemble.predict, {"x": X}) == 1


def test_the_members_table_is_never_held_whole(blobs, monkeypatch):
    X, y = blobs
    monkeypatch.setattr(_base, "_CHUNK_VALUES", 2**15)
    ensemble, many = untrained(Net, X, y, count=20), np.tile(X, (400, 1))
    first = ensemble.predict_proba(X)
    tracemalloc.start()
    try:
        proba = ensemble.predict_proba(many)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * proba.nbytes  # the table would take twenty times
    assert_allclose(proba[-120:], first, atol=1e-12)


def test_boosting_predicts_a_row_once_for_each_member(blobs, monkeypatch):
    def counted(net, inputs, rows, overrides):
        counts.setdefault(id(net), np.zeros(len(inputs)))[... if rows is None else rows] += 1
        return plain(net, inputs, rows, overrides)

    counts, plain = {}, _boosting.predict_scores
    for module in (_boosting, _additive):
        monkeypatch.setattr(module, "predict_scores", counted)
    GradientBoostingClassifier(classifier(max_epochs=1), 3, n_iter_no_change=3).fit(*blobs)
    assert_array_equal(list(counts.values())[:2], np.ones((2, 120)))
