"""Datasets, data loaders and streams as X; shared batches; a transform for validation rows."""

import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback, EarlyStopping
from skorch.dataset import ValidSplit
from skorch.helper import predefined_split
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import skens
from skens import BaggingClassifier, NetClassifier, TrainValidDataset, VotingClassifier
from tests.helpers import CLASSIFIERS, Net64, Recorder, classifier, recorder_of, weights_of


class Rows(Dataset):
    """Notes the rows that are read, and augments them from all three global generators."""

    def __init__(self, X, y, noise=0.0):
        self.X, self.y, self.noise, self.read = X, y, noise, []

    def __len__(self):
        return len(self.X)

    def __getitem__(self, row):
        self.read.append(row)
        noise = torch.randn(6).numpy() + np.random.randn() + random.random() if self.noise else 0
        return self.X[row] + self.noise * noise, self.y[row]


class Stream(IterableDataset):
    def __init__(self, X, y, split=True):
        self.X, self.y, self.split, self.n_read = X, y, split, 0

    def __iter__(self):
        worker = get_worker_info()
        part = slice(worker.id, None, worker.num_workers) if worker and self.split else slice(None)
        for pair in zip(self.X[part], self.y[part], strict=True):
            self.n_read += 1
            yield pair


def net(module=Net64, **options):
    """A net that leaves the batch size and the order to a loader."""
    return NetClassifier(module, **{"max_epochs": 2, "lr": 0.05, **options})


def fit(X, *arguments, cls=VotingClassifier, member=None, count=2, **options):
    return cls(member or net(), count, random_state=0, **options).fit(X, *arguments)


def assert_same_members(first, second):
    for one, other in zip(first.estimators_, second.estimators_, strict=True):
        assert_allclose(weights_of(one), weights_of(other), atol=1e-8)
        for key in one.history[-1].keys() & {"train_batch_count", "train_loss", "valid_loss"}:
            assert_allclose(one.history[:, key], other.history[:, key])


def sizes(member):
    return member.history[-1, "batches", :, "train_batch_size"]


def seen(member, side="batches_"):
    return torch.cat([x for x, _ in getattr(recorder_of(member), side)])


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_a_loader_trains_the_members_that_its_arrays_would(cls, blobs):
    X, y = blobs
    labels, split = np.array(["c", "a", "b"])[y], {"train_split": ValidSplit(4)}
    options = {"cv": 2} if cls is skens.StackingClassifier else {}
    expected = fit(X, labels, cls=cls, member=net(batch_size=50, **split), **options)
    loader = DataLoader(Rows(X, labels), 50, shuffle=True)
    ensemble = fit(loader, cls=cls, member=net(**split), **options)
    assert ensemble.vectorized_ == expected.vectorized_
    assert_same_members(ensemble, expected)
    assert ensemble.score(loader) == expected.score(X, labels)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    "cls", [VotingClassifier, BaggingClassifier, skens.AdversarialTrainingClassifier]
)
def test_a_stack_augments_as_the_loop_does(blobs, cls, share):
    member = net(train_split=ValidSplit(4), class_weight={0: 2})
    stacked, looped = (
        fit(Rows(*blobs, 0.3), cls=cls, member=member, vectorize=vectorize, share_batches=share)
        for vectorize in (True, False)
    )
    assert_same_members(stacked, looped)


def note_worker(worker_id):
    get_worker_info().dataset.noise = 0.3


def in_worker(items):
    assert get_worker_info() is not None or len(items) < 8  # a few rows are tried out at first
    return default_collate(items)


def test_workers_serve_a_whole_stack_and_change_no_result(blobs):
    expected = fit(DataLoader(Rows(*blobs, 0.3), 40, shuffle=True), count=3)
    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": note_worker}
    loader = DataLoader(Rows(*blobs), 40, shuffle=True, collate_fn=in_worker, **options)
    assert_same_members(fit(loader, count=3, vectorize=True), expected)
    member = net(batch_size=40, **{f"iterator_train__{k}": v for k, v in options.items()})
    assert_same_members(fit(Rows(*blobs), member=member, count=3, vectorize=True), expected)


def test_a_loaders_order_is_followed(blobs):
    X, y = blobs
    member, dataset = net(callbacks=[Recorder()], max_epochs=1), Rows(X, y)
    tensors = TensorDataset(torch.tensor(X), torch.tensor(y))
    for make in (
        lambda: DataLoader(dataset, 50, drop_last=True),
        lambda: DataLoader(tensors, 50, drop_last=True),
        lambda: DataLoader(list(zip(X, y, strict=True)), 7, sampler=range(100, 0, -3)),
        lambda: DataLoader(dataset, batch_sampler=[[5, 4], [9, 100, 1]]),
        lambda: DataLoader(dataset, None, sampler=BatchSampler(range(120), 70, False)),
    ):
        trained = clone(member).fit(make())
        assert sizes(trained) == [len(batch[1]) for batch in make()]
        assert_array_equal(seen(trained), torch.cat([batch[0] for batch in make()]))


def test_a_sampler_means_the_loaders_rows_beside_a_split(blobs):
    X, y = blobs
    loader = DataLoader(Rows(X, y), 16, sampler=WeightedRandomSampler(np.arange(120) % 2, 200))
    trained = net(callbacks=[Recorder()], train_split=ValidSplit(4)).fit(loader)
    assert np.isin(seen(trained)[:, 0], X[1::2, 0]).all()
    assert not np.isin(seen(trained)[:, 0], seen(trained, "valid_")[:, 0]).any()


def test_rows_outside_a_subset_sampler_are_never_read(blobs):
    dataset = Rows(*blobs)
    loader = DataLoader(dataset, 30, sampler=SubsetRandomSampler(range(30, 120)))
    fit(loader, cls=skens.StackingClassifier, cv=2)
    assert set(dataset.read) == set(range(30, 120))


class LastStep(Net64):
    def forward(self, x):
        return super().forward(x[:, 0])


def series(X, y, longer):
    """Items in a form that only `pad` understands."""
    return [
        {"steps": torch.tensor(np.tile(x, (1 + (row in longer), 1))), "label": "abc"[label]}
        for row, (x, label) in enumerate(zip(X, y, strict=True))
    ]


def pad(items):
    items = sorted(items, key=lambda item: -len(item["steps"]))
    X = nn.utils.rnn.pad_sequence([item["steps"] for item in items], batch_first=True)
    return X, torch.tensor([10 * "abc".index(item["label"]) for item in items])


def test_members_whose_batches_stop_fitting_a_stack_go_on_alone(blobs):
    loader = DataLoader(series(*blobs, longer={70}), 16, shuffle=True, collate_fn=pad)
    member = net(LastStep, train_split=ValidSplit(4))
    ensemble = fit(loader, member=member)
    assert "differ in shape" in ensemble.fallback_reason_
    assert_same_members(ensemble, fit(loader, member=member, vectorize=False))
    assert_array_equal(ensemble.classes_, [0, 10, 20])
    assert ensemble.score(loader) > 0.85
    with pytest.raises(ValueError, match=r"vectorize=True.*set share_batches=True"):
        fit(loader, member=member, vectorize=True)
    assert fit(loader, member=member, share_batches=True).vectorized_
    with pytest.raises(ValueError, match="collate_fn sorts or drops rows"):
        fit(loader, member=member, cls=BaggingClassifier, share_batches=True)


def test_members_with_different_numbers_of_batches(blobs):
    loader = DataLoader(Rows(*blobs), 4, sampler=WeightedRandomSampler(np.arange(120) ** 4.0, 60))
    ensemble, looped = (
        fit(loader, cls=BaggingClassifier, count=3, vectorize=v) for v in ("auto", False)
    )
    assert len({len(sizes(member)) for member in ensemble.estimators_}) > 1
    assert_same_members(ensemble, looped)


def mix(items):
    X, y = default_collate(items)
    y = nn.functional.one_hot(y, 3).double()
    return 0.8 * X + 0.2 * X.flip(0), 0.8 * y + 0.2 * y.flip(0)


def test_a_collate_function_may_mix_labels(blobs):
    loader = DataLoader(Rows(*blobs), 30, collate_fn=mix)
    ensemble = fit(loader, vectorize=True)
    assert_same_members(ensemble, fit(loader, vectorize=False))
    assert ensemble.score(*blobs) > 0.85


def test_prediction_reads_a_loader_or_a_stream_once(blobs):
    X, y = blobs
    ensemble = fit(X, y, member=NetClassifier(max_epochs=2))
    for estimator in (ensemble, ensemble.estimators_[0]):
        dataset, expected = Rows(X, y), estimator.predict_proba(X)
        assert_allclose(estimator.predict_proba(DataLoader(dataset, 50)), expected)
        assert dataset.read == list(range(120))
        assert_allclose(estimator.predict_proba(DataLoader(X, 50, drop_last=True)), expected[:100])
        with pytest.raises(ValueError, match="shuffle=True"):
            estimator.predict(DataLoader(dataset, 50, shuffle=True))
        with pytest.raises(ValueError, match="requires y"):
            estimator.score(DataLoader(X, 50))
    ensemble, stream = fit(Rows(X, y)), Stream(np.tile(X, (3, 1)), np.tile(y, 3))
    assert_allclose(ensemble.predict_proba(stream)[240:], ensemble.predict_proba(X))
    assert stream.n_read == 360
    assert ensemble.score(stream) == ensemble.score(Rows(X, y)) == ensemble.score(X, y)


def test_regression_from_loaders_and_streams(plane):
    X, y = plane
    member = skens.NetRegressor(max_epochs=8, distribution="normal")
    for data in (DataLoader(Rows(X, 1e3 * y), 16), Stream(X, 1e3 * y)):
        ensemble = fit(data, cls=skens.VotingRegressor, member=member, vectorize=True)
        assert ensemble.score(data) > 0.8
        for estimator in (ensemble, ensemble.estimators_[0]):
            expected = estimator.predict(X, return_std=True)
            assert_allclose(estimator.predict(data, return_std=True), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 16}, "batch_size=16, but X is a DataLoader with batch_size=32"),
        ({"iterator_train__shuffle": True}, "iterator_train__shuffle=True, but"),
        ({"iterator_train__collate_fn": pad}, "iterator_train__collate_fn=.*, but"),
        ({"iterator_train": lambda dataset, **_: dataset}, "an iterator_train or get_iterator"),
    ],
)
def test_a_setting_that_the_loader_would_overrule_is_refused(blobs, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(DataLoader(Rows(*blobs), 32, collate_fn=mix), member=net(**settings))


def test_other_things_that_a_loader_cannot_do(blobs):
    X, y = blobs
    with pytest.raises(ValueError, match="the DataLoader X gives that row the target"):
        fit(DataLoader(Rows(X, y), 32), 2 - y)
    assert_same_members(fit(DataLoader(X, 32), y), fit(DataLoader(Rows(X, y), 32), y))
    with pytest.raises(ValueError, match="batch_sampler"):
        fit(DataLoader(Rows(X, y), batch_sampler=[[0, 1], [2, 3]]), cls=BaggingClassifier)
    with pytest.raises(ValueError, match="can't follow a DataLoader"):
        fit(DataLoader(Rows(X, y), 32), member=LogisticRegression())


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_a_stream_trains_every_strategy_that_needs_no_rows(cls, blobs):
    if cls in (BaggingClassifier, skens.StackingClassifier):
        with pytest.raises(ValueError, match=r"only be iterated.*(drawing|stacking).*__getitem__"):
            fit(Stream(*blobs), cls=cls)
        return
    member = net(batch_size=50, iterator_train__shuffle=False)
    expected = fit(*blobs, cls=cls, member=member)
    for stream in (Stream(*blobs), DataLoader(Stream(*blobs), 50)):
        ensemble = fit(stream, cls=cls, member=net(batch_size=50))
        assert ensemble.vectorized_ == expected.vectorized_
        assert_same_members(ensemble, expected)


def test_a_stream_with_workers_and_a_validation_loader(blobs):
    X, y = blobs
    valid = DataLoader(Stream(X[:30], y[:30]), 20)
    member = net(batch_size=25, iterator_train__num_workers=2, train_split=predefined_split(valid))
    ensemble = fit(Stream(X, y), member=member.set_params(max_epochs=1), vectorize=True)
    for trained in ensemble.estimators_:
        assert sizes(trained) == [25, 25, 25, 25, 10, 10]
        assert trained.history[-1, "valid_acc"] == trained.score(X[:30], y[:30])
    with pytest.warns(UserWarning, match="workers repeat each other"):
        member.fit(Stream(X, y, split=False))


def test_what_a_stream_cannot_do_is_refused_by_name(blobs):
    X, y = blobs

    class Once(IterableDataset):
        rows = zip(X, y, strict=True)

        def __iter__(self):
            return self.rows

    attempts = {
        "sample_weight needs": lambda: fit(Stream(X, y), None, np.ones(120)),
        "class_weight needs": lambda: fit(Stream(X, y), class_weight="balanced"),
        "which y needs": lambda: fit(Stream(X, y), y),
        "train_split needs": lambda: fit(Stream(X, y), member=net(train_split=ValidSplit(3))),
        "iterator_train__shuffle=True": lambda: fit(Stream(X, y), member=classifier()),
        "read only once": lambda: fit(Once()),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    assert fit(Stream(X, y), cls=BaggingClassifier, resample="batch").vectorized_


class OwnStep(NeuralNetClassifier):
    def train_step(self, batch, **fit_params):
        batch[0].mul_(2)  # in place, which the other members must not see
        return super().train_step(batch, **fit_params)


class InPlace(Net64):
    def forward(self, x):
        return super().forward(x.sub_(1))


def test_a_shared_batch_is_loaded_once_for_members_of_any_kind(blobs):
    X, y = blobs
    nets = {
        "own": classifier(Net64, cls=OwnStep, max_epochs=1),
        "first": classifier(InPlace, max_epochs=3),
        "second": classifier(InPlace, max_epochs=3, lr=0.01),
        "lbfgs": classifier(optimizer=torch.optim.LBFGS, optimizer__max_iter=2, max_epochs=2),
        "noted": classifier(Net64, callbacks=[Recorder()], max_epochs=3),
    }
    nets = {name: each.set_params(train_split=ValidSplit(4)) for name, each in nets.items()}
    dataset, options = Rows(X, y, 0.3), {"share_batches": True, "random_state": 0}
    ensemble = VotingClassifier(list(nets.items()), **options).fit(dataset, y)
    assert np.median(np.bincount(dataset.read)) == 3
    assert ensemble.estimators_[1].history[:, "train_batch_count"] == [3, 3, 3]
    # Each is the member that it would be beside no other.
    for index, name in enumerate(nets):
        others = [(f"frozen{i}", FrozenEstimator(ensemble.estimators_[4])) for i in range(index)]
        alone = VotingClassifier([*others, (name, nets[name])], **options).fit(dataset, y)
        expected = weights_of(alone.estimators_[-1])
        assert_allclose(weights_of(ensemble.estimators_[index]), expected, atol=1e-8)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("form", [lambda X, y: (X, y), lambda X, y: (Rows(X, y, 0.3),)])
def test_members_get_the_same_batches_only_if_they_share_them(blobs, form, share):
    member = NetClassifier(callbacks=[Recorder()], encode=False, batch_size=108, lr=1.0)
    first, second = fit(*form(*blobs), member=member, share_batches=share).estimators_
    assert np.array_equal(first.held_out_rows_, second.held_out_rows_) == share
    assert torch.equal(seen(first)[:216], seen(second)[:216]) == share
    assert not torch.equal(seen(first)[:108], seen(first)[108:216])


def test_with_shared_batches_a_members_draw_is_its_sample_weight(blobs):
    X, y = blobs
    member = net(batch_size=-1, optimizer=torch.optim.SGD)
    drawn, weighted = (
        fit(Rows(X, y), cls=BaggingClassifier, member=member, count=8, oob_score=True, **options)
        for options in ({}, {"share_batches": True})
    )
    assert_array_equal(weighted.estimators_samples_, drawn.estimators_samples_)
    assert_same_members(weighted, drawn)
    assert weighted.oob_score_ == drawn.oob_score_


def test_the_members_of_each_fold_share_its_batches(blobs):
    dataset = Rows(*blobs)
    fit(dataset, blobs[1], count=3, cv=2, refit=False, share_batches=True, vectorize=True)
    # Two epochs, and each member's predictions for the table and for the calibration.
    assert np.median(np.bincount(dataset.read)) == 2 + 3 + 3


class Stop(Callback):
    def on_batch_end(self, net, **kwargs):
        raise KeyboardInterrupt


def test_a_callback_stops_only_its_own_member(blobs):
    nets = [("stopped", net(callbacks=[Stop()])), ("other", net())]
    ensemble = VotingClassifier(nets, share_batches=True).fit(Rows(*blobs))
    assert [len(member.history) for member in ensemble.estimators_] == [1, 2]


class OwnLoader(DataLoader):
    pass


def test_what_cannot_share_batches_is_refused(blobs):
    attempts = {
        "train one after another": skens.GradientBoostingClassifier(net()),
        "'a' and 'b' differ in batch_size": VotingClassifier(
            [("a", net(batch_size=8)), ("b", net())]
        ),
        "no member is a net": VotingClassifier(LogisticRegression()),
    }
    for message, ensemble in attempts.items():
        with pytest.raises(ValueError, match=f"share_batches=True.*{message}"):
            ensemble.set_params(share_batches=True).fit(*blobs)
    member = net(iterator_train=OwnLoader, iterator_train__shuffle=True)
    assert "set share_batches=True" in fit(*blobs, member=member).fallback_reason_
    stacked, looped = (
        fit(*blobs, member=member, share_batches=True, vectorize=v) for v in (True, False)
    )
    assert_same_members(stacked, looped)


class Failing(Rows):
    reads_left = np.inf

    def __getitem__(self, row):
        Failing.reads_left -= 1
        if Failing.reads_left < 0:
            raise OSError("the disk is gone")
        return super().__getitem__(row)


@pytest.mark.parametrize(("share", "reads"), [(False, 950), (True, 560)])
def test_a_fit_from_a_loader_resumes(blobs, tmp_path, monkeypatch, share, reads):
    options = {"member": net(max_epochs=4), "share_batches": share}
    loader = DataLoader(Failing(*blobs, 0.3), 40, shuffle=True)
    expected = fit(loader, **options)
    monkeypatch.setattr(Failing, "reads_left", reads)
    with pytest.raises(OSError, match="gone"):
        fit(loader, checkpoint_dir=tmp_path, **options)
    Failing.reads_left = reads  # which is too few to start anew
    assert_same_members(fit(loader, checkpoint_dir=tmp_path, **options), expected)
    with pytest.raises(ValueError, match="the batch_size of X was 40 and is 20"):
        fit(DataLoader(loader.dataset, 20, shuffle=True), checkpoint_dir=tmp_path, **options)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: DataLoader(Subset(ConcatDataset([dataset]), range(120)), 32),
    ],
)
def test_held_out_rows_come_from_the_validation_side(blobs, wrap):
    X, y = blobs
    both = wrap(TrainValidDataset(Rows(X + 100, y), Rows(X, y)))
    member = net(callbacks=[Recorder()], train_split=ValidSplit(4))
    ensemble = VotingClassifier(member, 2, cv=2, refit=False, random_state=0)
    table = ensemble.fit_transform(both)
    for trained in ensemble.estimators_:
        assert seen(trained).min() > 50 > seen(trained, "valid_").max()
    out_of_fold = np.vstack([each.predict_proba(X) for each in ensemble.estimators_[:2]])
    assert np.isin(table[:, 0].round(9), out_of_fold[:, 0].round(9)).all()
    assert_allclose(ensemble.predict_proba(both), ensemble.predict_proba(X))


def test_the_two_sides_must_be_the_same_rows(blobs):
    X, y = blobs
    with pytest.raises(ValueError, match="train has 120 rows and valid has 20"):
        TrainValidDataset(Rows(X, y), Rows(X[:20], y[:20]))
    with pytest.raises(ValueError, match="Give the same rows, in the same order"):
        fit(TrainValidDataset(Rows(X[::-1], y[::-1]), Rows(X, y)))
    with pytest.raises(TypeError, match="valid is a Stream"):
        TrainValidDataset(Rows(X, y), Stream(X, y))


def test_a_predefined_validation_set_is_read_once_and_as_the_training_set(blobs):
    items = series(*blobs, longer=())
    held_out = Rows(*blobs)
    for train, valid in [
        (DataLoader(items, 40, collate_fn=pad), Subset(items, range(50))),
        (Rows(*blobs), DataLoader(held_out, 40, sampler=range(50))),
    ]:
        module = Net64 if isinstance(train, Rows) else LastStep
        member = net(module, train_split=predefined_split(valid), callbacks=[EarlyStopping()])
        trained = fit(train, member=member, count=3, vectorize=True).estimators_[2]
        assert trained.history[-1, "batches", :, "valid_batch_size"] == [40, 10]
    assert held_out.read.count(45) == 1 + 2  # for its label, and in each epoch
