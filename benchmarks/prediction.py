"""Time the prediction of 16 small networks in skens, skorch, torchensemble and plain PyTorch."""

from functools import partial

import numpy as np
import sklearn.ensemble
import torch
import torchensemble
from skorch import NeuralNetClassifier

import skens
from benchmarks.common import (
    BatchIndexedDataset,
    Table,
    identity,
    letter_or_synthetic,
    median_times,
    run_module,
)
from benchmarks.networks import SmallNet

MEMBERS = 16
FLOAT32, LOOP = 'skens, `predict_dtype="float32"`', "the loop"
VOTE, TUNED = "skorch in scikit-learn", "skorch in scikit-learn, hand-tuned"
HAND_TUNED = {
    "dataset": BatchIndexedDataset,
    "iterator_valid__collate_fn": identity,
    "iterator_valid__batch_size": 2048,
}


def net(device, **options):
    settings = {"optimizer": torch.optim.Adam, "lr": 0.003, "max_epochs": 1, "verbose": 0}
    criterion = torch.nn.CrossEntropyLoss
    return NeuralNetClassifier(
        SmallNet, criterion=criterion, train_split=None, device=device, **{**settings, **options}
    )


def with_skens(X, y, device, **options):
    return skens.VotingClassifier(net(device), MEMBERS, random_state=0, **options).fit(X, y)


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
def with_torch_loop(modules, device, X):
    chunks = torch.from_numpy(X).to(device).split(2048 if device == "cpu" else len(X))
    sums = [sum(module(chunk).softmax(1) for module in modules) for chunk in chunks]
    return (torch.cat(sums) / len(modules)).cpu().numpy()


def repeated(predict, X, calls):
    for _ in range(calls):
        predict(X)


def measure(settings):
    device, n_runs = settings.device, 3 if settings.quick else 9
    (X, y), (X_test, _) = letter_or_synthetic(settings.data)
    ensemble = with_skens(X, y, device)
    modules = [member.module_ for member in ensemble.estimators_]
    means = {
        "skens": ensemble.predict_proba,
        FLOAT32: with_skens(X, y, device, predict_dtype="float32").predict_proba,
        "skens, `vectorize=False`": with_skens(X, y, device)
        .set_params(vectorize=False)
        .predict_proba,
        VOTE: with_sklearn(modules, X, y, device),
        TUNED: with_sklearn(modules, X, y, device, **HAND_TUNED),
        "torchensemble": with_torchensemble(modules, device),
        LOOP: partial(with_torch_loop, modules, device),
    }
    expected = ensemble.predict_proba(X_test)
    errors = {name: np.abs(predict(X_test) - expected).max() for name, predict in means.items()}
    if max(errors.values()) > 1e-4:
        raise AssertionError(f"The predictions disagree: {errors}")
    barycenter = with_skens(X, y, device, combiner=skens.WassersteinCombiner()).predict_proba
    barycenter(X_test)
    candidates = {"skens": means["skens"], "skens, `WassersteinCombiner`": barycenter, **means}

    def seconds(rows, calls, n_runs):
        actions = {name: partial(repeated, each, rows, calls) for name, each in candidates.items()}
        return {
            name: total / calls for name, total in median_times(actions, n_runs, device).items()
        }

    one, many = seconds(X_test[:1], 30, n_runs), seconds(X_test, 1, n_runs)
    rows = [
        [
            name,
            f"{one[name] * 1e3:.2f}",
            f"{one[name] / one['skens']:.1f}",
            f"{many[name] * 1e3:,.1f}",
            f"{many[name] / many['skens']:.1f}",
            f"{errors[name]:.0e}" if name in errors and name != "skens" else "",
        ]
        for name in candidates
    ]
    note = (
        f"`predict_proba` of {MEMBERS} networks (16 → 64 → 64 → 26) with the same weights in every "
        "package, averaged unless a combiner is named. Times are medians of several runs. A "
        "hand-tuned net indexes 2,048 rows at once. The last column is the largest difference from "
        "skens's probabilities. The baselines compute in float32, and the last two don't validate "
        "their input" + ("; by default skens computes in float64." if device == "cpu" else ".")
    )
    count = f"{len(X_test):,} rows"
    relative = "Time relative to skens"
    columns = ["", "One row, ms", relative, f"{count}, ms", relative, "Difference"]
    work = f"with {MEMBERS} small nets"
    ratios = {
        f"Predicting one row {work}, against {LOOP}": one[LOOP] / one["skens"],
        f"Predicting {count} {work}, against {LOOP}": many[LOOP] / many["skens"],
        f"Predicting {count} {work} in float32, against {LOOP}": many[LOOP] / many[FLOAT32],
    }
    return [Table(f"{MEMBERS} small networks", note, columns, rows, ratios)]


if __name__ == "__main__":
    run_module(measure, __doc__)
