"""Training on a Dataset that augments its images, with and without shared batches."""

import math
import time
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import Table, identity, load_fashion, median_times, quality, run_module
from benchmarks.networks import LeNet
from skens import NetClassifier, VotingClassifier

N_MEMBERS, BATCH_SIZE, LR = 8, 64, 0.003


def augment(images):
    """Turn, zoom, shift, mirror, blur and brighten each image at random, and add noise."""
    angle, zoom, right, down, side, light, blur = 2 * torch.rand(7, len(images)) - 1
    cos, sin = ((1 + 0.1 * zoom) * f(angle * math.pi / 18) for f in (torch.cos, torch.sin))
    rows = [cos * side.sign(), -sin, 0.1 * right, sin * side.sign(), cos, 0.1 * down]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), images.shape, align_corners=False)
    images = F.grid_sample(images, grid, align_corners=False)
    images = images.lerp(F.avg_pool2d(images, 3, 1, 1), blur.relu().view(-1, 1, 1, 1))
    images = images * (1 + 0.2 * light.view(-1, 1, 1, 1))
    return (images + 0.02 * torch.randn_like(images)).clamp(0, 1)


class Images(Dataset):
    """Augments one image at a time, as a dataset with torchvision's transforms does."""

    def __init__(self, X, y):
        self.X, self.y = torch.as_tensor(X), torch.as_tensor(y)

    def __len__(self):
        return len(self.X)

    def __getitem__(self, row):
        return augment(self.X[row][None])[0], self.y[row]


class ImageBatches(Images):
    """The same augmentation for a batch at a time, which leaves more time for training."""

    def __getitems__(self, rows):
        return augment(self.X[rows]), self.y[rows]


def images(folder):
    """Fashion-MNIST; without a folder, ten smooth patterns under noise, in the same shapes."""
    if folder is not None:
        return load_fashion(folder)
    rng = np.random.default_rng(0)
    patterns = rng.random((10, 1, 4, 4)).repeat(7, axis=2).repeat(7, axis=3)
    y = rng.integers(10, size=8000)
    X = (0.3 * patterns[y] + 0.7 * rng.random((8000, 1, 28, 28))).astype(np.float32)
    return [(X[:4000], y[:4000]), (X[4000:], y[4000:])]


def loop(loader, epochs, device, *, shared, shares=None):
    """Train in plain PyTorch. `shares` gets the share of the time that was spent loading."""
    start, loading = time.perf_counter(), 0.0
    modules = [LeNet().to(device) for _ in range(N_MEMBERS)]
    members = [(each, torch.optim.Adam(each.parameters(), LR, fused=True)) for each in modules]
    for group in [members] if shared else [[member] for member in members]:
        for _ in range(epochs):
            asked = time.perf_counter()
            for X, y in loader:
                loading += time.perf_counter() - asked
                X, y = X.to(device), y.to(device)
                for module, optimizer in group:
                    optimizer.zero_grad()
                    F.cross_entropy(module(X), y).backward()
                    optimizer.step()
                asked = time.perf_counter()
    if shares is not None:
        shares.append(loading / (time.perf_counter() - start))


def fit(loader, epochs, device, *, seed=0, **options):
    net = NetClassifier(LeNet, optimizer=torch.optim.Adam, lr=LR, max_epochs=epochs)
    return VotingClassifier(net, N_MEMBERS, device=device, random_state=seed, **options).fit(loader)


def speed(settings, X, y):
    n_rows, epochs, n_runs = (256, 4, 1) if settings.quick else (256, 8, 3)
    loader = DataLoader(Images(X[:n_rows], y[:n_rows]), BATCH_SIZE, shuffle=True)
    arguments, shares = (loader, epochs, settings.device), []
    actions = {
        "Plain PyTorch, one member after another": partial(
            loop, *arguments, shared=False, shares=shares
        ),
        "Plain PyTorch, all members on each batch": partial(loop, *arguments, shared=True),
        "skens": partial(fit, *arguments),
        "skens with `share_batches=True`": partial(fit, *arguments, share_batches=True),
    }
    few = DataLoader(Images(X[:BATCH_SIZE], y[:BATCH_SIZE]), BATCH_SIZE)
    loop(few, 1, settings.device, shared=True)  # what the first call imports is not timed
    VotingClassifier(NetClassifier(LeNet, max_epochs=1, classes=range(10)), 2).fit(few)
    seconds = median_times(actions, n_runs, settings.device)
    plain, _, separate, shared = seconds.values()
    return Table(
        "Loading and augmenting",
        f"{N_MEMBERS} LeNets train for {epochs} epochs on {n_rows} images, in batches of "
        f"{BATCH_SIZE}. A `Dataset` augments each image, without workers, on one thread. The first "
        f"loop spends {np.median(shares):.0%} of its time loading. skens's times include the pass "
        f"that collects the labels. Medians of {n_runs} alternating runs.",
        ["Training", "Seconds", "Speed-up over the first"],
        [[name, f"{value:.2f}", f"{plain / value:.2f}"] for name, value in seconds.items()],
        {
            f"{N_MEMBERS} CNNs on augmented images, against the loop": plain / separate,
            f"{N_MEMBERS} CNNs on augmented images with shared batches, against the loop": plain
            / shared,
        },
    )


def accuracy(settings, train, test):
    n_rows, epochs, n_seeds = (512, 2, 2) if settings.quick else (1024, 6, 3)
    dataset = ImageBatches(*(part[:n_rows] for part in train))
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=identity)
    X, y = (part[:2000] for part in test)
    rows = []
    for share in (False, True):
        scores = []
        for seed in range(n_seeds):
            ensemble = fit(loader, epochs, settings.device, seed=seed, share_batches=share)
            members = ensemble.predict_members(X)
            alone = np.mean([quality(members[:, i], y)[0] for i in range(N_MEMBERS)])
            scores.append([*quality(members.mean(axis=1), y), alone])
        cells = zip(np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1), strict=True)
        rows.append([f"`{share}`", *(f"{mean:.3f} ± {spread:.3f}" for mean, spread in cells)])
    return Table(
        "What shared batches cost",
        f"The same ensemble after {epochs} epochs on {n_rows:,} augmented "
        f"{'synthetic' if settings.fashion is None else 'Fashion-MNIST'} images, scored on "
        f"{len(X):,} others. Mean and standard deviation of {n_seeds} seeds.",
        ["`share_batches`", "Accuracy", "Log loss", "Accuracy of one member"],
        rows,
        {},
    )


def measure(settings):
    train, test = images(settings.fashion)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # loading uses one, so its share would depend on the machine's cores
    try:
        timing = speed(settings, *train)
    finally:
        torch.set_num_threads(threads)
    return [timing, accuracy(settings, train, test)]


if __name__ == "__main__":
    run_module(measure, __doc__)
