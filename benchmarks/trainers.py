"""Ways to train one workload: in skens, and in its peers. Each returns a `predict_proba`."""

from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import sklearn.ensemble
import torch
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, GradientNormClipping, LRScheduler
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skens
from benchmarks.common import BatchIndexedDataset, identity

LR = 0.003


class Job(NamedTuple):
    """The networks, data and settings that every trainer is given."""

    module: type
    arguments: dict  # of the module
    members: int
    X: np.ndarray
    y: np.ndarray
    epochs: int
    batch_size: int
    device: str

    @property
    def has_callbacks(self):
        return self.arguments.get("regularized", False)

    def net(self, lr=LR, **options):
        callbacks = [
            EarlyStopping(patience=3, load_best=True),
            LRScheduler("ReduceLROnPlateau", patience=1),
            GradientNormClipping(1.0),
        ]
        return NeuralNetClassifier(
            self.module,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            lr=lr,
            max_epochs=self.epochs,
            batch_size=self.batch_size,
            iterator_train__shuffle=True,
            train_split=ValidSplit(5, stratified=True) if self.has_callbacks else None,
            callbacks=callbacks if self.has_callbacks else None,
            device=self.device,
            verbose=0,
            **{f"module__{name}": value for name, value in self.arguments.items()},
            **options,
        )

    @property
    def n_processes(self):
        """For a hand-tuned peer: one for each thread that torch may use."""
        return torch.get_num_threads() if self.device == "cpu" else 1


def with_skens(job, **options):
    ensemble = skens.VotingClassifier(job.net(), job.members, random_state=0, **options)
    return ensemble.fit(job.X, job.y).predict_proba


def with_different_rates(job, **options):
    rates = np.geomspace(LR / 1.5, LR * 1.5, job.members).tolist()
    nets = [(f"net{index}", job.net(lr)) for index, lr in enumerate(rates)]
    return skens.VotingClassifier(nets, random_state=0, **options).fit(job.X, job.y).predict_proba


def with_one_member(job):
    return with_skens(job._replace(members=1))


def with_skorch(job, tuned=False):
    loaders = {f"iterator_{side}__collate_fn": identity for side in ("train", "valid")}
    options = {"dataset": BatchIndexedDataset, "optimizer__fused": True, **loaders} if tuned else {}
    members = [(f"net{index}", job.net(**options)) for index in range(job.members)]
    n_jobs = job.n_processes if tuned else None
    ensemble = sklearn.ensemble.VotingClassifier(members, voting="soft", n_jobs=n_jobs)
    return ensemble.fit(job.X, job.y).predict_proba


def with_torchensemble(job):
    import torchensemble

    ensemble = torchensemble.VotingClassifier(
        estimator=job.module, n_estimators=job.members, estimator_args=job.arguments, cuda=False
    )
    ensemble.set_optimizer("Adam", lr=LR)
    dataset = TensorDataset(torch.from_numpy(job.X), torch.from_numpy(job.y))
    loader = DataLoader(dataset, job.batch_size, shuffle=True)
    ensemble.fit(loader, epochs=job.epochs, save_model=False)
    return ensemble.predict


def with_loop(job, tuned=False):
    """Plain PyTorch with its data in tensors."""
    n_jobs = min(job.n_processes if tuned else 1, job.members)
    tasks = (
        joblib.delayed(_train_modules)(job, len(seeds), seeds[0], tuned)
        for seeds in np.array_split(range(job.members), n_jobs)
    )
    modules = [module for some in joblib.Parallel(n_jobs, mmap_mode="c")(tasks) for module in some]

    @torch.no_grad()
    def predict_proba(rows):
        rows = torch.from_numpy(rows).to(job.device)
        return torch.stack([module.eval()(rows).softmax(1) for module in modules]).mean(0).cpu()

    return predict_proba


def _train_modules(job, n_modules, seed, tuned):
    torch.manual_seed(seed)
    X, y = torch.from_numpy(job.X).to(job.device), torch.from_numpy(job.y).to(job.device)
    modules = [job.module(**job.arguments).to(job.device) for _ in range(n_modules)]
    for module in modules:
        if tuned and any(weights.ndim == 4 for weights in module.parameters()):
            module.to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(module.parameters(), lr=LR, fused=tuned or None)
        for _ in range(job.epochs):
            for rows in torch.randperm(len(X), device=X.device).split(job.batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(X[rows]), y[rows]).backward()
                optimizer.step()
    return modules


def bare_products(job):
    """Return a function that runs only the matrix products of an MLP's training, into buffers."""

    def values(*shape):
        return torch.randn(job.members, *shape, device=job.device)

    products, n_rows = [], job.batch_size
    module = job.module(**job.arguments)
    shapes = [layer.weight.shape for layer in module.modules() if isinstance(layer, nn.Linear)]
    for depth, (n_out, n_in) in enumerate(shapes):
        weight, x, gradient = values(n_out, n_in), values(n_in, n_rows), values(n_out, n_rows)
        pairs = [(weight, x), (gradient, x.mT), *[(weight.mT, gradient)] * (depth > 0)]
        products += [partial(torch.bmm, a, b, out=a @ b) for a, b in pairs]

    graph = None

    def step():  # this closure keeps the operands alive; a CUDA graph holds only addresses
        if graph is not None:
            graph.replay()
            return
        for product in products:
            product()

    if job.device != "cpu":  # use a CUDA graph, so that kernel launches are not timed
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.device(job.device), torch.cuda.graph(captured):
            step()
        graph = captured
    return lambda: [step() for _ in range(job.epochs * len(job.X) // n_rows)]
