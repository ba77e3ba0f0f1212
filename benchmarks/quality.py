"""How well the combiners predict, compared with the best member and with stacking."""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.special import logit, softmax
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import members
from benchmarks.common import describe_machine, header, load_fashion, row
from skens import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner, costs

COMBINERS = {
    "arithmetic mean": ArithmeticCombiner,
    "geometric mean": GeometricCombiner,
    "barycenter": WassersteinCombiner,
}
TEST = slice(2000, None)  # of the Letter rows that no member saw; those before are for tuning


def scores(proba, y):
    """Accuracy and log loss, for labels from 0 to n_labels - 1."""
    proba = proba / proba.sum(axis=1, keepdims=True)
    return np.mean(proba.argmax(axis=1) == y), -np.log(proba[range(len(y)), y].clip(1e-15)).mean()


def codes(y):
    return np.unique(y, return_inverse=True)[1]


def report(title, columns, results):
    """A row for each method, with the mean and standard deviation over the seeds."""
    header(title, *columns)
    for name, runs in results.items():
        cells = zip(np.mean(runs, axis=0), np.std(runs, axis=0), strict=True)
        row(name, *(f"{mean:.3f} ± {spread:.3f}" for mean, spread in cells))


def proba_for_all_labels(model, X, n_labels):
    proba = np.full((len(X), n_labels), 1e-4)  # for a label that the model never saw
    proba[:, model.classes_] = model.predict_proba(X)
    return proba


def stacker(X, y, n_labels, *, binary=False):
    """Logistic regression, with its penalty and input transform chosen by cross-validation."""
    scale = (lambda p: logit(p.clip(1e-4, 1 - 1e-4))) if binary else (lambda p: np.log(p + 1e-4))
    search = GridSearchCV(
        Pipeline([("scale", None), ("model", LogisticRegression(max_iter=300))]),
        {"scale": ["passthrough", FunctionTransformer(scale)], "model__C": np.logspace(-3, 3, 7)},
        scoring=lambda model, X, y: -scores(proba_for_all_labels(model, X, n_labels), y)[1],
        cv=KFold(5, shuffle=True, random_state=0),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        search.fit(X, y)
    return lambda X: proba_for_all_labels(search, X, n_labels)


def label_sets(options):
    results = defaultdict(list)
    for seed in options.seeds:
        mappings, proba, letters = options.cached(members.coarse_and_fine)(options.data, seed)
        X, y = np.hstack(proba), codes(letters)
        cost = [*map(costs.from_mapping, mappings), None]
        pool = np.random.default_rng(seed).permutation(TEST.start)
        preds = {"the fine member": proba[-1][TEST]}
        for name, Combiner in COMBINERS.items():
            preds[f"{name}, untuned"] = Combiner(cost=cost).fit(X).transform(X[TEST])
        for name, Combiner in COMBINERS.items():
            tuned = Combiner(cost=cost, tune=True).fit(X[pool[:100]], letters[pool[:100]])
            preds[f"{name}, tuned on 100 samples"] = tuned.transform(X[TEST])
        preds["logistic stacker on 300 samples"] = stacker(X[pool[:300]], y[pool[:300]], 26)(
            X[TEST]
        )
        learned = WassersteinCombiner(member_sizes=[6] * 4 + [26], learn_cost=True, tune=True)
        learned.fit(X[pool[:300]], letters[pool[:300]])
        preds["barycenter, costs learned and tuned on 300 samples"] = learned.transform(X[TEST])
        for name, predicted in preds.items():
            results[name].append(scores(predicted, y[TEST]))
    report("Four coarse members and a weak fine one", ["Accuracy", "Log loss"], results)


def attributes(options):
    table = pd.read_csv(members.ATTRIBUTES, index_col=0)
    kernel, likelihood = (costs.from_attributes(table, likelihood=flag) for flag in (False, True))
    results = defaultdict(list)
    for seed in options.seeds:
        proba, letters = options.cached(members.attribute_scores)(options.data, seed)
        X, y, has = np.hstack(proba), codes(letters)[TEST], table.to_numpy().T

        def bernoulli(p, has=has):
            p = p[TEST].astype(np.float64).clip(1e-7, 1 - 1e-7)
            return softmax(np.log(p) @ has + np.log1p(-p) @ (1 - has), axis=1)

        preds = {
            "the better member, Kᵀμ": max(
                (p[TEST] @ (has / has.sum(axis=0)) for p in proba), key=lambda p: scores(p, y)[0]
            )
        }
        for name, Combiner in COMBINERS.items():
            preds[f"{name}, kernel"] = Combiner(kernel=kernel).fit(X).transform(X[TEST])
        preds["Bernoulli likelihood on the mean scores"] = bernoulli(np.mean(proba, axis=0))
        combiner = WassersteinCombiner(kernel=likelihood).fit(X)
        preds["barycenter, `likelihood=True`"] = combiner.transform(X[TEST])
        combiner.set_params(tune=True).fit(X[:300], letters[:300])
        preds["the same, tuned on 300 samples"] = combiner.transform(X[TEST])
        for name, predicted in preds.items():
            results[name].append(scores(predicted, y))
    report("Two attribute networks", ["Accuracy", "Log loss"], results)


def animals(options):
    """The Animals with Attributes table, with made-up scores since it comes without images."""

    def names(file):
        return (options.data / "awa" / file).read_text("utf-8").split()[1::2]

    has = np.loadtxt(options.data / "awa" / "predicate-matrix-binary.txt")
    table = pd.DataFrame(has, index=names("classes.txt"), columns=names("predicates.txt"))
    X = pd.concat({"a": 0.8 * table + 0.1, "b": 0.6 * table.iloc[:, ::-1] + 0.2}, axis=1)
    for flag in (False, True):
        combiner = WassersteinCombiner(kernel=costs.from_attributes(table, likelihood=flag))
        right = np.sum(combiner.fit(X).predict(X) == table.index)
        print(f"\nlikelihood={flag}: {right} of {len(table)} animals named from their attributes.")


def embed(names):
    import torch
    from transformers import AutoModel, AutoTokenizer

    model = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    with torch.inference_mode():
        states = (encoder(**tokenizer(name, return_tensors="pt"))[0] for name in names)
        return np.stack([state[0].mean(0).numpy() for state in states])


def multilabel(options):
    results = defaultdict(lambda: [[] for _ in options.seeds])
    for name in ("scene", "emotions"):
        for run, seed in enumerate(options.seeds):
            made = options.cached(members.multilabel_scores)(options.data, name, seed)
            labels, (X, Y), (X_test, Y_test) = made
            relations = {
                "co-occurrence": costs.from_cooccurrence(Y, labels),
                "label names": costs.from_embeddings(options.cached(embed)(labels), labels),
            }
            combiners = {name: Combiner() for name, Combiner in list(COMBINERS.items())[:2]}
            combiners |= {
                f"barycenter, {k}": WassersteinCombiner(cost=c) for k, c in relations.items()
            }
            best = max(range(8), key=lambda i: average_precision_score(Y_test, X_test[:, i]))
            preds = {"the best member": X_test[:, best]}
            for tune, suffix in ((False, ""), (True, ", tuned")):
                for kind, combiner in combiners.items():
                    preds[kind + suffix] = (
                        combiner.set_params(tune=tune).fit(X, Y).transform(X_test)
                    )
            flat, flat_test = X.reshape(len(X), -1), X_test.reshape(len(X_test), -1)
            stacked = [stacker(flat, column, 2, binary=True)(flat_test)[:, 1] for column in Y.T]
            preds["a logistic stacker per label"] = np.column_stack(stacked)
            for kind, predicted in preds.items():
                results[kind][run].append(100 * average_precision_score(Y_test, predicted))
    report("Mean average precision, %", ["scene", "emotions"], results)


def stored_tables(options):
    for name in ("cifar10", "mnist"):
        with np.load(options.data / "predictions" / f"{name}.npz") as stored:
            yield name, stored["probs"].swapaxes(0, 1).astype(np.float64), stored["labels"]
    X, y = members.letter(options.data)
    tables = {
        "digits": load_digits(return_X_y=True),
        "breast cancer": load_breast_cancer(return_X_y=True),
        "Letter": (X[:6000], codes(y)[:6000]),
    }
    if options.fashion.is_dir():
        images, y = load_fashion(options.fashion)[1]
        tables["Fashion-MNIST"] = images[:5000].reshape(5000, -1), y[:5000]
    for name, (X, y) in tables.items():
        yield name, options.cached(members.diverse_classifiers)(X, y, 0), y


def stored(options):
    baselines = ["Best member", "Arithmetic", "Geometric", "Stacker"]
    header("Log loss", "Tuning samples", *baselines, *(f"Tuned {name}" for name in COMBINERS))
    ratios = []
    for name, proba, y in stored_tables(options):
        n_labels, X = proba.shape[2], proba.reshape(len(y), -1)
        for size in sorted({min(300, len(y) // 2), len(y) // 2}):
            runs = []
            for seed in options.seeds:
                given, test = np.split(np.random.default_rng(seed).permutation(len(y)), [size])
                preds = [
                    min(proba[test].swapaxes(0, 1), key=lambda p, y=y[test]: scores(p, y)[1]),
                    ArithmeticCombiner().fit_transform(proba[test]),
                    GeometricCombiner().fit_transform(proba[test]),
                    stacker(X[given], y[given], n_labels)(X[test]),
                ]
                for Combiner in COMBINERS.values():
                    tuned = Combiner(classes=range(n_labels), tune=True).fit(X[given], y[given])
                    preds.append(tuned.transform(X[test]))
                runs.append([scores(predicted, y[test])[1] for predicted in preds])
            losses = np.mean(runs, axis=0)
            ratios.append(losses[4:] / losses[1:4].min())
            tuned = (f"{x:.3f} ({r - 1:+.0%})" for x, r in zip(losses[4:], ratios[-1], strict=True))
            row(name, size, *(f"{loss:.3f}" for loss in losses[:4]), *tuned)
    for title, summary in (("mean", np.mean), ("worst", np.max)):
        row(title, *[""] * 5, *(f"{ratio - 1:+.1%}" for ratio in summary(ratios, axis=0)))


def bad_member(options):
    results = defaultdict(lambda: [[] for _ in options.seeds])
    for run, seed in enumerate(options.seeds):
        proba, y = options.cached(members.network_ensemble)(options.data, seed)
        proba, y, rng = proba[TEST].copy(), codes(y)[TEST], np.random.default_rng(seed)
        original = proba[:, 0].copy()
        faults = {
            "None": original,
            "Labels shuffled": original[:, rng.permutation(26)],
            "Samples shuffled": rng.permutation(original),
            "Confident noise": rng.dirichlet(np.full(26, 0.1), len(y)),
            "Flat noise": rng.dirichlet(np.ones(26), len(y)),
        }
        for faulty in faults.values():
            proba[:, 0] = faulty
            preds = {"the best member": min(proba.swapaxes(0, 1), key=lambda p: scores(p, y)[1])}
            preds |= {name: Combiner().fit_transform(proba) for name, Combiner in COMBINERS.items()}
            preds["barycenter, `max_iter=50`"] = WassersteinCombiner(max_iter=50).fit_transform(
                proba
            )
            preds["median of each label"] = np.median(proba, axis=1)
            for name, predicted in preds.items():
                results[name][run].append(scores(predicted, y)[1])
    report("Log loss, by the fault of one member", list(faults), results)


PARTS = {
    part.__name__: part
    for part in (label_sets, attributes, animals, multilabel, stored, bad_member)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see doc/quality.md")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12, 13, 14])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cache", help="a folder in which to cache the members' predictions")
    options = parser.parse_args()
    options.cached = Memory(options.cache, verbose=0).cache
    describe_machine()
    for name in options.only:
        PARTS[name](options)
