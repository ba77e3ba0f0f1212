"""Predict with 16 small networks: in skens, in scikit-learn's vote, in torchensemble, in a loop."""

from functools import partial

import numpy as np
import sklearn.ensemble
import torch
import torchensemble
from skorch import NeuralNetClassifier

import skens
from benchmarks.common import (
    SmallNet,
    Table,
    WholeBatches,
    as_it_is,
    in_turns,
    letter_or_like,
    run_alone,
)

MEMBERS = 16
VOTE, TUNED = "skorch in scikit-learn", "skorch in scikit-learn, hand-tuned"
HAND_TUNED = {
    "dataset": WholeBatches,
    "iterator_valid__collate_fn": as_it_is,
    "iterator_valid__batch_size": 2048,
}


def net(device, **options):
    settings = {"optimizer": torch.optim.Adam, "lr": 0.003, "max_epochs": 1, "verbose": 0}
    criterion = torch.nn.CrossEntropyLoss
    return NeuralNetClassifier(
        SmallNet, criterion=criterion, train_split=None, device=device, **{**settings, **options}
    )


def with_skens(X, y, device, combiner=None):
    ensemble = skens.VotingClassifier(net(device), MEMBERS, combiner=combiner, random_state=0)
    return ensemble.fit(X, y)


def with_sklearn(modules, X, y, device, **options):
    members = [(f"net{index}", net(device, max_epochs=0, **options)) for index in range(MEMBERS)]
    vote = sklearn.ensemble.VotingClassifier(members, voting="soft").fit(X, y)
    for member, module in zip(vote.estimators_, modules, strict=True):
        member.module_.load_state_dict(module.state_dict())
    return vote.predict_proba


def with_torchensemble(modules, device):
    vote = torchensemble.VotingClassifier(
        estimator=SmallNet, n_estimators=MEMBERS, cuda=device != "cpu"
    )
    vote.estimators_.extend(modules)
    return lambda X: vote.predict(X).numpy()


@torch.inference_mode()
def in_a_loop(modules, device, X):
    chunks = torch.from_numpy(X).to(device).split(2048 if device == "cpu" else len(X))
    sums = [sum(module(chunk).softmax(1) for module in modules) for chunk in chunks]
    return (torch.cat(sums) / len(modules)).cpu().numpy()


def repeated(predict, X, calls):
    for _ in range(calls):
        predict(X)


def measure(settings):
    device, turns = settings.device, 3 if settings.quick else 9
    (X, y), (X_test, _) = letter_or_like(settings.data)
    ensemble = with_skens(X, y, device)
    modules = [member.module_ for member in ensemble.estimators_]
    means = {
        "skens": ensemble.predict_proba,
        "skens, `vectorize=False`": with_skens(X, y, device)
        .set_params(vectorize=False)
        .predict_proba,
        VOTE: with_sklearn(modules, X, y, device),
        TUNED: with_sklearn(modules, X, y, device, **HAND_TUNED),
        "torchensemble": with_torchensemble(modules, device),
        "a plain PyTorch loop": partial(in_a_loop, modules, device),
    }
    expected = ensemble.predict_proba(X_test)
    errors = {name: np.abs(predict(X_test) - expected).max() for name, predict in means.items()}
    if max(errors.values()) > 1e-4:
        raise AssertionError(f"The predictions disagree: {errors}")
    barycenter = with_skens(X, y, device, skens.WassersteinCombiner()).predict_proba
    barycenter(X_test)
    contenders = {"skens": means["skens"], "skens, `WassersteinCombiner`": barycenter, **means}

    def seconds(rows, calls, turns):
        actions = {name: partial(repeated, each, rows, calls) for name, each in contenders.items()}
        return {name: total / calls for name, total in in_turns(actions, turns, device).items()}

    one, many = seconds(X_test[:1], 30, turns), seconds(X_test, 1, turns // 3 + 1)
    rows = [
        [
            name,
            f"{one[name] * 1e3:.2f}",
            f"{one[name] / one['skens']:.1f}",
            f"{many[name] * 1e3:,.0f}",
            f"{many[name] / many['skens']:.1f}",
            f"{errors[name]:.0e}" if name in errors and name != "skens" else "",
        ]
        for name in contenders
    ]
    note = (
        f"`predict_proba` of {MEMBERS} networks (16 → 64 → 64 → 26) with the same weights in every "
        "package, averaged unless a combiner is named; medians over turns. A hand-tuned net "
        "indexes 2,048 rows at once. The peers compute in float32, and the last two check nothing "
        "of their input" + ("; skens computes in float64." if device == "cpu" else ".")
    )
    count = f"{len(X_test):,} rows"
    columns = ["", "One row, ms", "Times skens's", f"{count}, ms", "Times skens's", "Difference"]
    ratios = {
        f"Predict {label}, against skorch at its best": min(own[VOTE], own[TUNED]) / own["skens"]
        for label, own in (("one row", one), (count, many))
    }
    return [Table(f"{MEMBERS} small networks", note, columns, rows, ratios)]


if __name__ == "__main__":
    run_alone(measure, __doc__)
