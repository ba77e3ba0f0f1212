"""Train like networks in skens, in torchensemble, in skorch and in a plain PyTorch loop."""

import gc
import itertools
import os
import sys
import warnings
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import sklearn.ensemble
import torch
import torchensemble
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, GradientNormClipping, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skens
from benchmarks.common import (
    LeNet,
    SmallNet,
    Table,
    WholeBatches,
    as_it_is,
    fast_loader,
    letter_or_like,
    load_fashion,
    quality,
    run_alone,
    timed,
)
from benchmarks.networks import RowReader, WideNet

BATCH, LR = 128, 0.003
LIMIT = "the bare matrix products"
USUAL_PEERS = ("torchensemble", "skorch")


class Work(NamedTuple):
    """What every contender trains."""

    module: type
    members: int
    X: np.ndarray
    y: np.ndarray
    epochs: int
    device: str
    regularized: bool = False  # with batch norm, dropout, a split and callbacks

    def net(self, **options):
        if self.regularized:
            options |= {
                "module__regularized": True,
                "train_split": ValidSplit(5, stratified=True),
                "callbacks": [
                    EarlyStopping(patience=3, load_best=True),
                    LRScheduler("ReduceLROnPlateau", patience=1),
                    GradientNormClipping(1.0),
                ],
            }
        return NeuralNetClassifier(
            self.module,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            lr=LR,
            max_epochs=self.epochs,
            batch_size=BATCH,
            iterator_train__shuffle=True,
            device=self.device,
            verbose=0,
            **{"train_split": None, **options},
        )


# Each contender does the work, and returns its function from rows to probabilities.


def with_skens(work, **options):
    ensemble = skens.VotingClassifier(work.net(), work.members, random_state=0, **options)
    return ensemble.fit(work.X, work.y).predict_proba


def with_skorch(work, n_jobs=None, tuned=False):
    loaders = {f"iterator_{side}__collate_fn": as_it_is for side in ("train", "valid")}
    options = {"dataset": WholeBatches, "optimizer__fused": True, **loaders} if tuned else {}
    members = [(f"net{index}", work.net(**options)) for index in range(work.members)]
    ensemble = sklearn.ensemble.VotingClassifier(members, voting="soft", n_jobs=n_jobs)
    return ensemble.fit(work.X, work.y).predict_proba


def with_torchensemble(work, n_jobs=None, tuned=False):
    ensemble = torchensemble.VotingClassifier(
        estimator=work.module, n_estimators=work.members, n_jobs=n_jobs
    )
    ensemble.device = torch.device(work.device)
    ensemble.set_optimizer("Adam", lr=LR, fused=tuned or None)
    X, y = torch.from_numpy(work.X), torch.from_numpy(work.y)
    if tuned:
        loader = fast_loader(X.to(work.device), y.to(work.device), BATCH)
    else:
        loader = DataLoader(TensorDataset(X, y), BATCH, shuffle=True)
    ensemble.fit(loader, epochs=work.epochs, save_model=False)
    return ensemble.predict


def with_a_loop(work, tuned=False):
    X, y = torch.from_numpy(work.X), torch.from_numpy(work.y)
    X, y = (X.to(work.device), y.to(work.device)) if tuned else (X, y)

    def batches():
        if not tuned:
            return DataLoader(TensorDataset(X, y), BATCH, shuffle=True)
        return ((X[rows], y[rows]) for rows in torch.randperm(len(X), device=X.device).split(BATCH))

    modules = [work.module().to(work.device) for _ in range(work.members)]
    for module in modules:
        if tuned:
            module.to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(module.parameters(), lr=LR, fused=tuned or None)
        for rows, labels in (batch for _ in range(work.epochs) for batch in batches()):
            optimizer.zero_grad()
            output = module(rows.to(work.device))
            nn.functional.cross_entropy(output, labels.to(work.device)).backward()
            optimizer.step()

    @torch.no_grad()
    def predict_proba(rows):
        rows = torch.from_numpy(rows).to(work.device)
        return torch.stack([module.eval()(rows).softmax(1) for module in modules]).mean(0).cpu()

    return predict_proba


def in_two_workers(fit, work):
    with joblib.parallel_config("loky", initializer=hush):
        return fit(work, n_jobs=2)


def hush():
    """Drop what a worker prints: torchensemble's log can't be turned off."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def bare_products(work):
    """What runs the products of all steps of a dense network, into outputs made beforehand."""

    def values(*shape):
        return torch.randn(work.members, *shape, device=work.device)

    products = []
    layers = [layer for layer in work.module().modules() if isinstance(layer, nn.Linear)]
    for depth, (n_out, n_in) in enumerate(layer.weight.shape for layer in layers):
        weight, x, gradient = values(n_out, n_in), values(n_in, BATCH), values(n_out, BATCH)
        pairs = [(weight, x), (gradient, x.mT), *[(weight.mT, gradient)] * (depth > 0)]
        products += [partial(torch.bmm, a, b, out=a @ b) for a, b in pairs]

    graph = None

    def step():  # it keeps the operands alive, of which a graph holds only the addresses
        if graph is not None:
            graph.replay()
            return
        for product in products:
            product()

    if work.device != "cpu":  # or else it would time their launches
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.device(work.device), torch.cuda.graph(captured):
            step()
        graph = captured
    return lambda: [step() for _ in range(work.epochs * len(work.X) // BATCH)]


def peers_of(work, quick):
    """The peers as users write them, and then with all that can be set to speed them up."""
    peers = {"skorch": with_skorch}
    if not work.regularized:  # the others have no early stopping for each member
        peers |= {"torchensemble": with_torchensemble, "a PyTorch loop": with_a_loop}
    peers |= {f"{name}, hand-tuned": partial(fit, tuned=True) for name, fit in peers.items()}
    if quick:
        return {name: peers[name] for name in ("skorch", "skorch, hand-tuned")}
    if work.device == "cpu":
        pooled = {name: fit for name, fit in peers.items() if name.startswith(USUAL_PEERS)}
        peers |= {
            f"{name}, `n_jobs=2`": partial(in_two_workers, fit) for name, fit in pooled.items()
        }
    return peers


def seconds_of(action, device):
    def finished():
        result = action()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return result

    gc.collect()  # so that nobody pays for another's garbage
    return timed(finished)


def check_paths_agree(work, X):
    """From the same seeds, the stacked path must reach what skorch's own loop does."""
    stacked, looped = (with_skens(work, vectorize=option)(X) for option in ("auto", False))
    if not (gap := np.abs(stacked - looped).mean()) < 1e-3:
        raise AssertionError(f"The two paths' probabilities differ by {gap:.2g} on average.")


def check_quality_agrees(scores):
    """The peers draw other weights and orders, so their results agree only roughly."""
    _, expected = scores["skens"]
    for name, (_, loss) in scores.items():
        if not abs(loss - expected) < 0.03 + 0.15 * expected:
            raise AssertionError(
                f"The log loss of {name} is {loss:.3f}, and skens's {expected:.3f}."
            )


def compare(label, note, work, test, peers, *, turns=1, dense=False):
    """Time each peer `turns` times, with skens and the limit in between."""
    brief = work._replace(X=work.X[: 6 * BATCH], y=work.y[: 6 * BATCH], epochs=1, members=2)
    if not work.regularized:  # dropout masks differ between the paths
        check_paths_agree(brief, test[0])
    contenders = {"skens": with_skens}
    if work.device != "cpu" and work.module in (WideNet, LeNet):
        contenders["skens, `mixed_precision=True`"] = partial(with_skens, mixed_precision=True)
    contenders |= peers
    for fit in contenders.values():  # imports, and the start of workers, are not timed
        timed(partial(fit, brief))
    actions = {name: partial(fit, work) for name, fit in contenders.items()}
    actions |= {LIMIT: bare_products(work)} if dense else {}
    ours = [name for name in actions if name not in peers]
    theirs = [*peers] * turns
    shares = np.array_split(theirs, min(len(theirs), max(3, turns)))
    seconds, scores = {name: [] for name in actions}, {}
    for name in itertools.chain.from_iterable([*ours, *share] for share in shares):
        predict_proba, elapsed = seconds_of(actions[name], work.device)
        seconds[name].append(elapsed)
        if name in contenders and name not in scores:
            scores[name] = quality(predict_proba(test[0]), test[1])
    check_quality_agrees(scores)

    median = {name: np.median(times) for name, times in seconds.items()}
    ratio = {name: float(value / median["skens"]) for name, value in median.items()}
    rows = [
        [name, f"{median[name]:.3g}", f"{ratio[name]:.2f}"]
        + ([f"{score:.3f}" for score in scores[name]] if name in scores else ["", ""])
        for name in actions
    ]
    ratios = {label: min(ratio[name] for name in USUAL_PEERS if name in peers)}
    if len(peers) > 1:
        ratios[f"{label}, against the best-tuned peer"] = min(ratio[name] for name in peers)
    note = f"{note} {len(work.X):,} rows, {work.epochs} epoch{'s' * (work.epochs > 1)}."
    return Table(
        label, note, ["", "Seconds", "Times skens's", "Accuracy", "Log loss"], rows, ratios
    )


def fashion_or_like(folder, n_rows):
    """Fashion-MNIST; without a folder, noisy patterns of blocks in its shape."""
    if folder is not None:
        (X, y), (X_test, y_test) = load_fashion(folder)
        return (X[:n_rows], y[:n_rows]), (X_test[:2000], y_test[:2000])
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=n_rows + 2000)
    blocks = rng.normal(size=(10, 1, 4, 4))[y] + rng.normal(size=(len(y), 1, 4, 4))
    X = np.kron(blocks / 4, np.ones((7, 7))).astype(np.float32)
    return (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])


def measure(settings):
    quick, device = settings.quick, settings.device
    epochs, n_pictures = (1, 2560) if quick else (4, 12800) if device == "cpu" else (2, 12800)
    letters, letter_test = letter_or_like(settings.data)
    pictures, picture_test = fashion_or_like(settings.fashion, n_pictures)
    table_name = "Letter" if settings.data else "synthetic rows"
    picture_name = "Fashion-MNIST" if settings.fashion else "synthetic pictures"

    small = Work(SmallNet, 16, *letters, epochs, device)
    real = small._replace(regularized=True)
    wide = Work(WideNet, 10, *pictures, max(1, epochs // 2), device)
    lenets = Work(LeNet, 10, *pictures, 1, device)
    recurrent = Work(RowReader, 4, *pictures, 1, device)
    method = (
        f"16 → 64 → 64 → 26 on {table_name}, with Adam and batches of {BATCH}. Times are of the "
        "whole `fit`: one run of each peer, and the median of skens's runs between them. skorch's "
        "nets vote in scikit-learn's `VotingClassifier`. A hand-tuned peer has fused Adam and "
        "indexes whole batches at once; torchensemble and the loop then keep the data on the "
        "device, and the loop's module is `channels_last`."
    )
    return [
        compare("16 small nets", method, small, letter_test, peers_of(small, quick), dense=True),
        compare(
            "16 small nets with callbacks",
            "The same with batch norm, dropout, a validation split, early stopping, a plateau "
            "schedule and gradient clipping.",
            real,
            letter_test,
            peers_of(real, quick),
        ),
        compare(
            "10 wide nets",
            f"784 → 256 → 256 → 10 on {picture_name}.",
            wide,
            picture_test,
            peers_of(wide, quick),
            dense=True,
        ),
        compare("10 LeNets", f"On {picture_name}.", lenets, picture_test, peers_of(lenets, quick)),
        compare(
            "4 LSTMs",
            f"They can't be stacked, so skens runs skorch's own steps. On {picture_name}.",
            recurrent,
            picture_test,
            {"skorch": with_skorch},
            turns=1 if quick else 3,
        ),
    ]


if __name__ == "__main__":
    run_alone(measure, __doc__)
