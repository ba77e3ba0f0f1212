"""Train 16 small networks in skens, in torchensemble, and as skorch nets in scikit-learn."""

import numpy as np
import sklearn.ensemble
import torch
import torchensemble
from common import (
    SmallNet,
    WholeBatches,
    arguments,
    as_it_is,
    describe_machine,
    fast_loader,
    header,
    load_letter,
    quality,
    row,
    timed,
)
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, GradientNormClipping, LRScheduler
from skorch.dataset import ValidSplit
from torch.utils.data import DataLoader, TensorDataset

import skens

MEMBERS, BATCH, LR = 16, 128, 0.003
HAND_TUNED = {
    "dataset": WholeBatches,
    "iterator_train__collate_fn": as_it_is,
    "iterator_valid__collate_fn": as_it_is,
    "optimizer__fused": True,
}


def net(epochs, **options):
    settings = {
        "criterion": torch.nn.CrossEntropyLoss,
        "optimizer": torch.optim.Adam,
        "lr": LR,
        "max_epochs": epochs,
        "batch_size": BATCH,
        "iterator_train__shuffle": True,
        "train_split": None,
        "verbose": 0,
    }
    return NeuralNetClassifier(SmallNet, **{**settings, **options})


def real_settings():
    callbacks = [
        EarlyStopping(patience=3, load_best=True),
        LRScheduler("ReduceLROnPlateau", patience=1),
        GradientNormClipping(1.0),
    ]
    split = ValidSplit(5, stratified=True)
    return {"module__regularized": True, "train_split": split, "callbacks": callbacks}


def with_skens(X, y, epochs, vectorize=True, **options):
    ensemble = skens.VotingClassifier(net(epochs, **options), MEMBERS, vectorize=vectorize)
    return ensemble.fit(X, y).predict_proba


def with_sklearn(X, y, epochs, n_jobs=None, **options):
    members = [(f"net{index}", net(epochs, **options)) for index in range(MEMBERS)]
    ensemble = sklearn.ensemble.VotingClassifier(members, voting="soft", n_jobs=n_jobs)
    return ensemble.fit(X, y).predict_proba


def with_torchensemble(X, y, epochs, hand_tuned=False):
    ensemble = torchensemble.VotingClassifier(estimator=SmallNet, n_estimators=MEMBERS, cuda=False)
    ensemble.set_optimizer("Adam", lr=LR, fused=hand_tuned or None)
    plain = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), BATCH, shuffle=True)
    ensemble.fit(fast_loader(X, y, BATCH) if hand_tuned else plain, epochs=epochs, save_model=False)
    return ensemble.predict


def compare(title, contenders, train, test, epochs, repeats):
    seconds = {name: [] for name in contenders}
    scores = {name: [] for name in contenders}
    for fit in contenders.values():  # imports, and the start of workers, are not timed
        timed(lambda fit=fit: fit(train[0][:1000], train[1][:1000], 1))
    for _ in range(repeats):  # in turn, so that a busy spell of the machine hits all alike
        for name, fit in contenders.items():
            predict, elapsed = timed(lambda fit=fit: fit(*train, epochs))
            seconds[name].append(elapsed)
            scores[name].append(quality(predict(test[0]), test[1]))
    header(title, "Seconds", "Times skens's", "Accuracy", "Log loss")
    for name in contenders:
        median, (accuracy, loss) = np.median(seconds[name]), np.mean(scores[name], axis=0)
        ratio = median / np.median(seconds["skens"])
        row(name, f"{median:.2f}", f"{ratio:.1f}", f"{accuracy:.3f}", f"{loss:.3f}")


def main():
    options = arguments(
        __doc__, epochs={"type": int, "default": 3}, repeats={"type": int, "default": 3}
    )
    describe_machine("torchensemble")
    train, test = load_letter(options.data)
    mean, scale = train[0].mean(axis=0), train[0].std(axis=0)
    train, test = (((X - mean) / scale, y) for X, y in (train, test))
    plain = {
        "skens": with_skens,
        "skens, `vectorize=False`": lambda *data: with_skens(*data, vectorize=False),
        "torchensemble": with_torchensemble,
        "torchensemble, hand-tuned": lambda *data: with_torchensemble(*data, hand_tuned=True),
        "skorch in scikit-learn": with_sklearn,
        "skorch, `n_jobs=2`": lambda *data: with_sklearn(*data, n_jobs=2),
        "skorch, `n_jobs=2`, hand-tuned": lambda *data: with_sklearn(*data, 2, **HAND_TUNED),
    }
    compare("Plain nets", plain, train, test, options.epochs, options.repeats)
    real = {
        "skens": lambda *data: with_skens(*data, **real_settings()),
        "skorch in scikit-learn": lambda *data: with_sklearn(*data, **real_settings()),
        "skorch, `n_jobs=2`, hand-tuned": lambda *data: with_sklearn(
            *data, 2, **real_settings(), **HAND_TUNED
        ),
    }
    compare("With layers and callbacks", real, train, test, options.epochs, options.repeats)


if __name__ == "__main__":
    main()
