"""Evaluate uncertainty estimates: likelihood, coverage, mistakes and unseen classes."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.special import entr
from scipy.stats import norm, sem
from sklearn.metrics import roc_auc_score

from benchmarks.common import describe_machine, header, load_fashion, load_letter, row
from skens import NetClassifier, NetRegressor, VotingClassifier, VotingRegressor

# RMSE and negative log likelihood of five networks (Lakshminarayanan et al., 2017, Table 1).
PUBLISHED = {
    "bostonHousing": (3.28, 2.41),
    "concrete": (6.03, 3.06),
    "energy": (2.09, 1.38),
    "yacht": (1.58, 1.18),
}


def deep_ensemble(seed, **settings):
    return VotingRegressor(NetRegressor(distribution="normal", **settings), 5, random_state=seed)


def evaluate(model, X, y):
    """RMSE, negative log likelihood, and whether the 90% interval covers each row."""
    mean, std = model.predict(X, return_std=True)
    covered = np.abs(y - mean) <= norm.ppf(0.95) * std
    return np.sqrt(np.mean((y - mean) ** 2)), -norm.logpdf(y, mean, std).mean(), covered


def uci(options):
    header("Dataset", "RMSE", "Published", "NLL", "Published", "Coverage of the 90% interval")
    for name, (rmse, nll) in PUBLISHED.items():
        with np.load(options.data / "uci" / f"{name}.npz") as stored:
            X, y = stored["X"], stored["y"].ravel()
            splits = list(zip(stored["train_idx"], stored["test_idx"], strict=True))
        runs = []
        for seed, (train, test) in enumerate(splits[: 2 if options.quick else None]):
            model = deep_ensemble(seed, module__hidden_sizes=(50,)).fit(X[train], y[train])
            runs.append([np.mean(each) for each in evaluate(model, X[test], y[test])])
        means, errors = np.mean(runs, axis=0), sem(runs)
        cells = [f"{mean:.2f} ± {error:.2f}" for mean, error in zip(means, errors, strict=True)]
        row(name, cells[0], rmse, cells[1], nll, f"{means[2]:.1%}")


def uncertainties(ensemble, X):
    """Return, for each uncertainty measure, a list of (proba, uncertainty) with one per model."""
    members, proba = ensemble.predict_members(X).swapaxes(0, 1), ensemble.predict_proba(X)
    parts = ensemble.predict_uncertainty(X)
    return {
        "one network, entropy": [(p, entr(p).sum(axis=1)) for p in members],
        "one network, 1 - top probability": [(p, 1 - p.max(axis=1)) for p in members],
        "ensemble, 1 - top probability": [(proba, 1 - proba.max(axis=1))],
        **{f"ensemble, `{name}`": [(proba, uncertainty)] for name, uncertainty in parts.items()},
    }


def detection(title, net, train, test, held_out_sets, options):
    """Train without some classes, and rank the test rows by uncertainty."""
    (X, y), (X_test, y_test) = train, test
    if options.quick:
        X, y = X[:4000], y[:4000]
    mistakes, unseen_aucs = defaultdict(list), defaultdict(list)
    for seed, held_out in enumerate(held_out_sets.values()):
        known, new = ~np.isin(y, held_out), np.isin(y_test, held_out)
        ensemble = VotingClassifier(net, 5, random_state=seed).fit(X[known], y[known])
        for name, models in uncertainties(ensemble, X_test).items():
            for proba, uncertainty in models:
                wrong = (ensemble.classes_[proba.argmax(axis=1)] != y_test)[~new]
                mistakes[name].append([1 - wrong.mean(), roc_auc_score(wrong, uncertainty[~new])])
            unseen_aucs[name].append(
                np.mean([roc_auc_score(new, uncertainty) for _, uncertainty in models])
            )
    header(title, "Accuracy", "Wrong predictions", *held_out_sets)
    for name, runs in mistakes.items():
        row(name, *(f"{x:.3f}" for x in (*np.mean(runs, axis=0), *unseen_aucs[name])))


def letter(options):
    sets = {text: [ord(c) - ord("A") for c in text] for text in ("ABCDE", "KLMNO", "VWXYZ")}
    detection("Letter", NetClassifier(), *load_letter(options.data), sets, options)


def fashion(options):
    if not options.fashion.is_dir():
        print(f"\nNo Fashion-MNIST in {options.fashion}. Give its folder as --fashion.")
        return
    sets = {"Trouser": [1], "Shirt": [6], "Bag": [8], "Ankle boot": [9], "All shoes": [5, 7, 9]}
    (X, y), test = load_fashion(options.fashion)
    net = NetClassifier(max_epochs=10, batch_size=256, lr=0.003, optimizer__betas=(0.9, 0.999))
    detection("Fashion-MNIST", net, (X[:20000], y[:20000]), test, sets, options)


PARTS = {part.__name__: part for part in (uci, letter, fashion)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see doc/uncertainty.md")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--quick", action="store_true", help="faster, but less precise")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    options.seeds = range(1 if options.quick else 3)
    describe_machine()
    for name in options.only:
        PARTS[name](options)
