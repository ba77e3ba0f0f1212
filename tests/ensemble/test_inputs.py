"""Every strategy, on every form of X, y and module output."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from skorch import NeuralNet, NeuralNetBinaryClassifier
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils.data import Dataset, TensorDataset, WeightedRandomSampler

import skens
from tests.helpers import (
    CLASSIFIERS,
    REGRESSORS,
    Net,
    Recorder,
    classifier,
    flat,
    log_softmax,
    recorder_of,
    regressor,
    softmax,
)

each_classifier = pytest.mark.parametrize("cls", CLASSIFIERS)


def fit(cls, net, X, y=None, **options):
    return cls(net, 2, random_state=0, **options).fit(X, y)


class Rows(Dataset):
    def __init__(self, X, y=None):
        self.rows, self.labels = X, y

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        assert isinstance(index, int)
        return self.rows[index] if self.labels is None else (self.rows[index], self.labels[index])


class AnyForm(Net):
    def forward(self, x=None, left=None, right=None):
        return super().forward(torch.cat([left, right], 1) if x is None else x.flatten(1))


def memory_map(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


@each_classifier
def test_every_form_of_x_trains_the_same_members(cls, blobs, tmp_path):
    X, y = blobs
    net = classifier(
        AnyForm, max_epochs=2, iterator_train__shuffle=False, train_split=ValidSplit(5)
    )
    expected = fit(cls, net, X, y).transform(X)
    forms = [
        (X.reshape(-1, 1, 2, 3), y),
        ({"right": X[:, 2:], "left": pd.DataFrame(X[:, :2])}, y),
        (sparse.coo_matrix(X), y),
        (memory_map(X, tmp_path), y),
        (torch.tensor(X), torch.tensor(y)),
        (pd.DataFrame(X, columns=list("abcdef"), index=range(120, 0, -1)), pd.Series(y)),
        (TensorDataset(torch.tensor(X), torch.tensor(y)), None),
        (Rows(X, y), None),
        (Rows(X), y),
    ]
    for form, labels in forms:
        assert_allclose(fit(cls, net, form, labels).transform(form), expected, atol=1e-4)


@each_classifier
def test_labels_of_any_kind(cls, blobs):
    X, y = blobs
    net = classifier(module__n_outputs=2, train_split=ValidSplit(5, stratified=True))
    words = np.where(y == 1, "a", "b")
    for labels in (words, np.where(y == 1, 7, 5), y == 1, pd.Series(words, dtype="category")):
        ensemble = fit(cls, net, X, labels)
        assert_array_equal(ensemble.classes_, np.unique(labels))
        assert np.mean(ensemble.predict(X) == labels) > 0.85


@each_classifier
def test_logits_softmax_and_log_softmax_give_the_same_ensemble(cls, blobs):
    X, y = blobs
    expected = fit(cls, classifier(), X, y).predict_proba(X)
    for end in (softmax, log_softmax):
        ensemble = fit(cls, classifier(criterion=nn.NLLLoss, module__end=end), X, y)
        assert_allclose(ensemble.estimators_[0].predict_proba(np.float32(X)).sum(1), 1, atol=1e-5)
        if "Boosting" in cls.__name__:  # the logits' mean is lost, which boosting's loss sees
            assert ensemble.score(X, y) > 0.9
        else:
            assert_allclose(ensemble.predict_proba(X), expected, atol=1e-3)


@each_classifier
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"criterion": nn.NLLLoss}, r"logits.*Set criterion=torch\.nn\.CrossEntropyLoss"),
        ({"module__end": softmax}, r"a softmax.*Set criterion=torch\.nn\.NLLLoss"),
        ({"module__end": softmax, "criterion": nn.NLLLoss, "cls": NeuralNet}, "return logits"),
        ({"module__end": torch.sigmoid}, "a sigmoid"),
        ({"module__n_outputs": 4}, "4 outputs, but y has 3 classes"),
        (
            {"module__n_inputs": 5},
            r"fails on rows of X of shape \(6,\).*shapes cannot be multiplied",
        ),
    ],
)
def test_a_net_that_does_not_fit_is_refused(cls, blobs, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(cls, classifier(**settings), *blobs)


@each_classifier
def test_a_net_may_list_a_class_that_y_lacks(cls, blobs):
    X, y = blobs
    ensemble = fit(cls, classifier(module__n_outputs=4, classes=[0, 1, 2, 3]), X, y + (y == 2))
    assert ensemble.predict_proba(X).shape == (120, 4)
    assert ensemble.score(X, y + (y == 2)) > 0.85


@each_classifier
@pytest.mark.parametrize(
    "net",
    [
        classifier(cls=NeuralNetBinaryClassifier, criterion=nn.BCEWithLogitsLoss),
        classifier(criterion=nn.BCEWithLogitsLoss, module__end=flat),
        classifier(cls=NeuralNet, criterion=nn.BCELoss, module__end=torch.sigmoid),
        skens.NetClassifier(Net, max_epochs=6, lr=0.05),
    ],
)
def test_one_logit_gives_two_probabilities(cls, blobs, net):
    X, y = blobs
    ensemble = fit(cls, net.set_params(module__n_outputs=1), X, y == 1)
    assert_allclose(ensemble.predict_proba(X).sum(1), 1)
    assert ensemble.predict_members(X).shape == (120, 2, 2)
    assert ensemble.score(X, y == 1) > 0.85


@each_classifier
def test_multi_label(cls, blobs):
    X, _ = blobs
    Y = (X[:, :3] > 0).astype(np.int8)
    plain = classifier(criterion=nn.BCEWithLogitsLoss, train_split=ValidSplit(5, stratified=True))
    for net in (plain, skens.NetClassifier(max_epochs=10)):
        ensemble = fit(cls, net, X, Y)
        assert ensemble.predict_proba(X).shape == Y.shape
        assert ensemble.predict(X).dtype == Y.dtype
        assert np.mean(ensemble.predict(X) == Y) > 0.85


@each_classifier
def test_class_weight_is_a_weight_on_each_row(cls, blobs):
    X, y = blobs
    by_row = cls(classifier(), 2, random_state=0).fit(X, y, np.where(y == 2, 9.0, 1.0))
    by_class = fit(cls, classifier(), X, y, class_weight={2: 9})
    assert_allclose(by_class.predict_proba(X), by_row.predict_proba(X))
    assert (
        by_class.predict_proba(X)[:, 2].mean()
        > fit(cls, classifier(), X, y).predict_proba(X)[:, 2].mean()
    )


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(3, 3), nn.Linear(6, 3)

    def forward(self, ids, counts):
        assert ids.dtype == torch.int64 or not self.training
        return self.embedding(ids) + self.linear(counts)


@each_classifier
def test_only_the_integers_that_a_module_needs_stay_integers(cls, blobs):
    X, y = blobs
    parts = {"ids": y.astype(np.uint8), "counts": (X > 0).astype(np.int32)}
    assert fit(cls, classifier(Mixed, lr=0.1), parts, y).score(parts, y) > 0.9


@pytest.mark.parametrize("cls", REGRESSORS)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("end", [None, flat])
def test_predictions_take_the_shape_of_y(cls, plane, shape, end):
    X, y = plane
    ensemble = fit(cls, regressor(module__end=end), X, y.reshape(shape))
    assert ensemble.predict(X[:1]).shape == (1, *shape[1:])
    assert ensemble.score(X, y) > 0.8


@pytest.mark.parametrize("cls", REGRESSORS)
def test_vector_targets_of_any_scale(cls, plane):
    X, y = plane
    Y = np.column_stack([1e-8 * y, 1e12 + 1e3 * X[:, 0]])
    for data in ((X, Y), (Rows(X, Y), None)):
        ensemble = fit(cls, skens.NetRegressor(max_epochs=12), *data)
        assert (np.mean((ensemble.predict(X) - Y) ** 2, axis=0) < 0.2 * Y.var(axis=0)).all()


class Noisy(Rows):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return np.r_[x[:4], index / 1000, np.random.rand()], y


@each_classifier
def test_a_dataset_keeps_its_sampler_and_augmentation(cls, blobs):
    sampler = WeightedRandomSampler(np.arange(120) % 2, num_samples=64)
    settings = {"iterator_train__sampler": sampler, "iterator_train__shuffle": False}
    net = classifier(callbacks=[Recorder()], **settings)
    folds = {"cv": 2, "refit": False} if hasattr(cls, "cv") else {}
    member = fit(cls, net, Noisy(*blobs), **folds).estimators_[-1]
    seen = torch.cat([x.detach() for x, _ in recorder_of(member).batches_])
    rows = (seen[:, 4] * 1000).round().long()
    assert (rows % 2 == 1).all()
    assert len(seen[:, 5].unique()) > 1.5 * len(rows.unique())


class Lazy(Rows):
    """It counts the items that are alive, which is what it would hold in memory."""

    alive = most = 0

    class Item(np.ndarray):
        def __del__(self):
            Lazy.alive -= 1

    def __getitem__(self, index):
        Lazy.alive += 1
        Lazy.most = max(Lazy.most, Lazy.alive)
        return torch.from_numpy(self.rows[index].view(self.Item)), self.labels[index]


@each_classifier
def test_a_dataset_is_never_loaded_whole(cls, blobs):
    Lazy.alive = Lazy.most = 0
    fit(cls, classifier(batch_size=10, max_epochs=2), Lazy(*blobs)).predict(Lazy(*blobs))
    assert 10 <= Lazy.most <= 30


@each_classifier
def test_a_memory_map_is_never_loaded_whole(cls, blobs, tmp_path, monkeypatch):
    X, y = blobs
    taken = []
    from_numpy = torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda a: taken.append(a.shape) or from_numpy(a))
    net = classifier(batch_size=10, max_epochs=1, iterator_valid__batch_size=10)
    cls(net, 2, vectorize=False).fit(memory_map(X, tmp_path), y).predict(memory_map(X, tmp_path))
    assert max(shape[0] for shape in taken if shape[1:] == (6,)) == 10


def test_batches_of_unequal_length_through_a_collate_function(blobs):
    X, y = blobs
    series = [torch.tensor(np.tile(row, (1 + index // 40, 1))) for index, row in enumerate(X)]
    settings = {"iterator_train__collate_fn": pad, "iterator_valid__collate_fn": pad}
    net = classifier(FirstStep, **settings)
    for cls in CLASSIFIERS:
        ensemble = cls(net, 2, random_state=0).fit(Rows(series, y), sample_weight=1.0 + y)
        assert ensemble.score(Rows(series, y), y) > 0.85


def pad(items):
    series, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(series, batch_first=True), torch.tensor(labels)


class FirstStep(Net):
    def forward(self, x):
        return super().forward(x[:, 0])


def test_a_last_batch_of_one_row_does_not_break_batch_norm(blobs):
    X, y = blobs
    net = classifier(module__middle=lambda: nn.BatchNorm1d(16))
    member = fit(skens.VotingClassifier, net, X[:97], y[:97]).estimators_[0]
    assert member.history[-1, "batches", :, "train_batch_size"] == [32, 32, 33]
