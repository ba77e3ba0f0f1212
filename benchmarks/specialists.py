"""Members that know only some classes, and the selection of a few among many binary models."""

import warnings

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import header, load_letter, row, run_parts
from benchmarks.table_data import error, split
from skens import ArithmeticCombiner, GeometricCombiner, NetClassifier, WassersteinCombiner
from skens.nets import TableEncoder

KINDS = (ArithmeticCombiner, GeometricCombiner, WassersteinCombiner)
DRAWS, LABELLED = 3, 300


def datasets(folder):
    (X, y), (X_test, y_test) = load_letter(folder)
    yield "Letter", pd.DataFrame(X[:6000]), y[:6000], pd.DataFrame(X_test), y_test
    X, y = load_digits(return_X_y=True, as_frame=True)
    X, X_test, y, y_test = train_test_split(X, y.to_numpy(), test_size=0.5, random_state=0)
    yield "digits", X, y, X_test, y_test
    for name in ("segment", "chem97"):
        (X, y, X_test, _), y_test = split(folder, name, 0)
        yield name, X, y, X_test[:4000], y_test[:4000]


def member(X, y, X_test, classes, seed):
    known = np.isin(y, classes)
    net = NetClassifier(random_state=seed).fit(X[known], y[known])
    return pd.DataFrame(net.predict_proba(X_test), columns=net.classes_)


def label_sets(count, rng):
    """Four sets of 60% of the classes, which together have them all."""
    while True:
        sets = [np.sort(rng.permutation(count)[: round(0.6 * count)]) for _ in range(4)]
        if len(np.unique(sets)) == count:
            return sets


def by_hand(table, count):
    """Each specialist's proportions, scaled to the mass that the mean gives its labels."""
    blocks = [table[name].reindex(columns=range(count)) for name in table.columns.levels[0]]
    mean = np.nanmean(blocks, axis=0)
    mean = blocks[0].to_numpy() if blocks[0].notna().all(axis=None) else mean / mean.sum(1)[:, None]
    totals = [(mean * block.notna()).sum(axis=1).to_numpy()[:, None] for block in blocks]
    return np.mean(
        [np.where(b.isna(), mean, b * t) for b, t in zip(blocks, totals, strict=True)], 0
    )


def merged(table, y, seed):
    """Each method's accuracy and log loss. Only the stacker gets labels."""
    held, table, y_held, y = train_test_split(
        table, y, train_size=LABELLED, stratify=y, random_state=seed
    )
    found = {
        f"{kind.__name__.removesuffix('Combiner')}, {reading}": kind(
            missing_labels=reading
        ).fit_transform(table)
        for reading in ("impossible", "unknown")
        for kind in KINDS
    }
    found["Conditioned by hand"] = by_hand(table, y.max() + 1)
    stacker = LogisticRegression(C=10, max_iter=1000).fit(np.sqrt(held.to_numpy()), y_held)
    found[f"Stacker on {LABELLED} labels"] = stacker.predict_proba(np.sqrt(table.to_numpy()))
    if "all" in table:
        found = {"The generalist": table["all"].to_numpy(), **found}
    return pd.DataFrame({n: [np.mean(p.argmax(1) == y), error(p, y)] for n, p in found.items()})


def specialists(options):
    results = {"Four specialists": {}, "With a generalist on a fifth of the rows": {}}
    for name, X, y, X_test, y_test in datasets(options.data):
        classes, scores = np.unique(y), [[], []]
        for seed in range(DRAWS):
            sets = label_sets(len(classes), np.random.default_rng(seed))
            blocks = {f"m{i}": member(X, y, X_test, own, i) for i, own in enumerate(sets)}
            general = {"all": member(X[seed::5], y[seed::5], X_test, classes, seed)}
            for place, members in enumerate((blocks, general | blocks)):
                scores[place].append(merged(pd.concat(members, axis=1), y_test, seed))
        for title, each in zip(results, scores, strict=True):
            results[title][name] = sum(each) / DRAWS
    for title, tables in results.items():
        header(title, *tables)
        for method in next(iter(tables.values())):
            row(method, *(f"{t[method][0]:.3f} / {t[method][1]:.3f}" for t in tables.values()))


def greedy(table, y, score, most=5, rounds=25):
    """Plain greedy selection with replacement, as weights."""
    counts, best = np.zeros(table.shape[1]), (-np.inf, None)
    for _ in range(rounds):
        options = counts + np.eye(len(counts))[counts > 0 if (counts > 0).sum() == most else ...]
        scores = [score(y, table @ each / each.sum()) for each in options]
        counts = options[np.argmax(scores)]
        best = max(best, (max(scores), counts / counts.sum()), key=lambda pair: pair[0])
    return best[1]


def binary_models(X, y, X_test):
    """The predictions of 30 unlike models, each trained on a third of the rows."""
    encoder = TableEncoder().fit(X)
    X, X_test = (np.nan_to_num(encoder.transform(each)) for each in (X, X_test))
    models = [
        *(HistGradientBoostingClassifier(max_leaf_nodes=2 * n, max_iter=40) for n in range(1, 11)),
        *(ExtraTreesClassifier(30, min_samples_leaf=n) for n in range(1, 11)),
        *(make_pipeline(StandardScaler(), LogisticRegression(C=10.0**n)) for n in range(-3, 2)),
        *(make_pipeline(StandardScaler(), KNeighborsClassifier(10 * n)) for n in range(1, 6)),
    ]
    np.random.seed(0)
    fitted = [model.fit(X[i % 3 :: 3], y[i % 3 :: 3]) for i, model in enumerate(models)]
    return pd.DataFrame({f"m{i}": m.predict_proba(X_test)[:, 1] for i, m in enumerate(fitted)})


def selection(options):
    metrics = {"neg_log_loss": lambda y, p: -log_loss(y, p), "roc_auc": roc_auc_score}
    header("Dataset", "Log loss: skens", "Greedy", "AUC: skens", "Greedy")
    for name in ("adult", "bank_marketing", "churn", "credit_data", "spambase"):
        (X, y, X_test, _), y_test = split(options.data, name, 0)
        table, y_test, cells = binary_models(X, y, X_test[:4000]), y_test[:4000], []
        for scoring, metric in metrics.items():
            scores = []
            for seen, new in (
                (slice(0, None, 2), slice(1, None, 2)),
                (slice(1, None, 2), slice(0, None, 2)),
            ):
                combiner = ArithmeticCombiner(tune=True, max_members=5, scoring=scoring)
                ours = combiner.fit(table[seen], y_test[seen]).predict_proba(table[new])[:, 1]
                theirs = table[new] @ greedy(table[seen].to_numpy(), y_test[seen], metric)
                scores.append([metric(y_test[new], each) for each in (ours, theirs)])
            cells += [f"{abs(value):.4f}" for value in np.mean(scores, axis=0)]
        row(name, *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run_parts(__doc__, specialists, selection)
