"""Time the training of an ensemble in skens, torchensemble, skorch and a plain PyTorch loop."""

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
    BatchIndexedDataset,
    LeNet,
    SmallNet,
    Table,
    fast_loader,
    identity,
    letter_or_synthetic,
    load_fashion,
    quality,
    run_module,
    timed,
)
from benchmarks.networks import RowLSTM, WideNet

BATCH, LR = 128, 0.003
MATMULS = "matrix products only"
LIBRARIES = ("torchensemble", "skorch")


class Workload(NamedTuple):
    """The networks, data and settings that each library is timed on."""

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


# Each of these functions trains a workload, and returns a `predict_proba` function.


def with_skens(work, **options):
    ensemble = skens.VotingClassifier(work.net(), work.members, random_state=0, **options)
    return ensemble.fit(work.X, work.y).predict_proba


def with_skorch(work, n_jobs=None, tuned=False):
    loaders = {f"iterator_{side}__collate_fn": identity for side in ("train", "valid")}
    options = {"dataset": BatchIndexedDataset, "optimizer__fused": True, **loaders} if tuned else {}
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


def with_torch_loop(work, tuned=False):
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


def with_two_jobs(fit, work):
    with joblib.parallel_config("loky", initializer=silence_worker):
        return fit(work, n_jobs=2)


def silence_worker():
    """Discard a worker's output, since torchensemble's log can't be turned off."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def matmuls_only(work):
    """Return a function that runs only the matrix products of training, into existing buffers."""

    def values(*shape):
        return torch.randn(work.members, *shape, device=work.device)

    products = []
    layers = [layer for layer in work.module().modules() if isinstance(layer, nn.Linear)]
    for depth, (n_out, n_in) in enumerate(layer.weight.shape for layer in layers):
        weight, x, gradient = values(n_out, n_in), values(n_in, BATCH), values(n_out, BATCH)
        pairs = [(weight, x), (gradient, x.mT), *[(weight.mT, gradient)] * (depth > 0)]
        products += [partial(torch.bmm, a, b, out=a @ b) for a, b in pairs]

    graph = None

    def step():  # this closure keeps the operands alive; a CUDA graph holds only addresses
        if graph is not None:
            graph.replay()
            return
        for product in products:
            product()

    if work.device != "cpu":  # use a CUDA graph, so that kernel launches are not timed
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.device(work.device), torch.cuda.graph(captured):
            step()
        graph = captured
    return lambda: [step() for _ in range(work.epochs * len(work.X) // BATCH)]


def baselines_for(work, quick):
    """Return the baselines by name: with default settings, and tuned for speed."""
    baselines = {"skorch": with_skorch}
    if not work.regularized:  # the others have no per-member early stopping
        baselines |= {"torchensemble": with_torchensemble, "a PyTorch loop": with_torch_loop}
    baselines |= {
        f"{name}, hand-tuned": partial(fit, tuned=True) for name, fit in baselines.items()
    }
    if quick:
        return {name: baselines[name] for name in ("skorch", "skorch, hand-tuned")}
    if work.device == "cpu":
        pooled = {name: fit for name, fit in baselines.items() if name.startswith(LIBRARIES)}
        baselines |= {
            f"{name}, `n_jobs=2`": partial(with_two_jobs, fit) for name, fit in pooled.items()
        }
    return baselines


def seconds_of(action, device):
    def finished():
        result = action()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return result

    gc.collect()  # so that garbage from the previous run is not collected during this one
    return timed(finished)


def check_paths_agree(work, X):
    """Check that stacked training matches skorch's training loop from the same seeds."""
    stacked, looped = (with_skens(work, vectorize=option)(X) for option in ("auto", False))
    if not (gap := np.abs(stacked - looped).mean()) < 1e-3:
        raise AssertionError(f"The two paths' probabilities differ by {gap:.2g} on average.")


def check_quality_agrees(scores):
    """Check that log losses roughly agree; initial weights and batch order differ by library."""
    _, expected = scores["skens"]
    for name, (_, loss) in scores.items():
        if not abs(loss - expected) < 0.03 + 0.15 * expected:
            raise AssertionError(
                f"The log loss of {name} is {loss:.3f}, and skens's {expected:.3f}."
            )


def compare(label, note, work, test, baselines, *, n_runs=1, dense=False):
    """Time each baseline `n_runs` times, with runs of skens and the matrix products in between."""
    warm_up = work._replace(X=work.X[: 6 * BATCH], y=work.y[: 6 * BATCH], epochs=1, members=2)
    if not work.regularized:  # dropout masks differ between the paths
        check_paths_agree(warm_up, test[0])
    candidates = {"skens": with_skens}
    if work.device != "cpu" and work.module in (WideNet, LeNet):
        candidates["skens, `mixed_precision=True`"] = partial(with_skens, mixed_precision=True)
    candidates |= baselines
    for fit in candidates.values():  # imports, and the start of workers, are not timed
        timed(partial(fit, warm_up))
    actions = {name: partial(fit, work) for name, fit in candidates.items()}
    actions |= {MATMULS: matmuls_only(work)} if dense else {}
    ours = [name for name in actions if name not in baselines]
    theirs = [*baselines] * n_runs
    groups = np.array_split(theirs, min(len(theirs), max(3, n_runs)))
    seconds, scores = {name: [] for name in actions}, {}
    for name in itertools.chain.from_iterable([*ours, *group] for group in groups):
        predict_proba, elapsed = seconds_of(actions[name], work.device)
        seconds[name].append(elapsed)
        if name in candidates and name not in scores:
            scores[name] = quality(predict_proba(test[0]), test[1])
    check_quality_agrees(scores)

    median = {name: np.median(times) for name, times in seconds.items()}
    ratio = {name: float(value / median["skens"]) for name, value in median.items()}
    rows = [
        [name, f"{median[name]:.3g}", f"{ratio[name]:.2f}"]
        + ([f"{score:.3f}" for score in scores[name]] if name in scores else ["", ""])
        for name in actions
    ]
    ratios = {label: min(ratio[name] for name in LIBRARIES if name in baselines)}
    if len(baselines) > 1:
        ratios[f"{label}, against the fastest baseline"] = min(ratio[name] for name in baselines)
    note = f"{note} {len(work.X):,} rows, {work.epochs} epoch{'s' * (work.epochs > 1)}."
    return Table(
        label, note, ["", "Seconds", "Time relative to skens", "Accuracy", "Log loss"], rows, ratios
    )


def fashion_or_synthetic(folder, n_rows):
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
    epochs, n_images = (1, 2560) if quick else (4, 12800) if device == "cpu" else (2, 12800)
    letters, letter_test = letter_or_synthetic(settings.data)
    images, image_test = fashion_or_synthetic(settings.fashion, n_images)
    table_name = "Letter" if settings.data else "synthetic rows"
    image_name = "Fashion-MNIST" if settings.fashion else "synthetic images"

    small = Workload(SmallNet, 16, *letters, epochs, device)
    with_callbacks = small._replace(regularized=True)
    wide = Workload(WideNet, 10, *images, max(1, epochs // 2), device)
    lenets = Workload(LeNet, 10, *images, 1, device)
    recurrent = Workload(RowLSTM, 4, *images, 1, device)
    method = (
        f"MLPs of 16 → 64 → 64 → 26 units on {table_name}, with Adam and a batch size of {BATCH}. "
        "Times are for the whole `fit`: one run of each baseline, and the median of the skens runs "
        "in between. The skorch nets are combined by scikit-learn's `VotingClassifier`. Hand-tuned "
        "baselines use fused Adam and index whole batches at once; hand-tuned torchensemble and "
        "PyTorch also keep the data on the device, and the latter uses `channels_last`."
    )
    return [
        compare(
            "16 small nets", method, small, letter_test, baselines_for(small, quick), dense=True
        ),
        compare(
            "16 small nets with callbacks",
            "The same with batch norm, dropout, a validation split, early stopping, "
            "`ReduceLROnPlateau` and gradient clipping.",
            with_callbacks,
            letter_test,
            baselines_for(with_callbacks, quick),
        ),
        compare(
            "10 wide nets",
            f"784 → 256 → 256 → 10 on {image_name}.",
            wide,
            image_test,
            baselines_for(wide, quick),
            dense=True,
        ),
        compare("10 LeNets", f"On {image_name}.", lenets, image_test, baselines_for(lenets, quick)),
        compare(
            "4 LSTMs",
            f"They can't be stacked, so skens uses skorch's training step. On {image_name}.",
            recurrent,
            image_test,
            {"skorch": with_skorch},
            n_runs=1 if quick else 3,
        ),
    ]


if __name__ == "__main__":
    run_module(measure, __doc__)
