"""Every strategy with its default settings, against scikit-learn's MLP, on five datasets."""

import warnings

import numpy as np
from sklearn import datasets
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skens
from benchmarks.common import arguments, describe_machine, header, load_letter, quality, row, timed

STRATEGIES = [n.removesuffix("Classifier") for n in skens.ensemble.__all__ if "Classifier" in n]


def tables(folder, n_splits):
    """Return (is_classification, splits) for each dataset, by name."""
    with np.load(folder / "uci" / "concrete.npz") as concrete:
        whole = {
            "wine": (True, *datasets.load_wine(return_X_y=True)),
            "diabetes": (False, *datasets.load_diabetes(return_X_y=True)),
            "concrete": (False, concrete["X"], concrete["y"].ravel()),
            "digits": (True, *datasets.load_digits(return_X_y=True)),
        }
    found = {
        name: (classify, [train_test_split(X, y, random_state=seed) for seed in range(n_splits)])
        for name, (classify, X, y) in whole.items()
    }
    train, test = load_letter(folder)
    return {**found, "letter": (True, [(train[0], test[0], train[1], test[1])])}


def scikit_mlp(classify, **options):
    if classify:
        return MLPClassifier(**options)
    return TransformedTargetRegressor(MLPRegressor(**options), transformer=StandardScaler())


def skens_model(strategy):
    def make(classify, **options):
        return getattr(skens, strategy + ("Classifier" if classify else "Regressor"))(**options)

    return make


def cell(make, classify, splits):
    scores, losses, seconds = [], [], []
    for seed, (X, X_test, y, y_test) in enumerate(splits):
        model = make_pipeline(StandardScaler(), make(classify, random_state=seed))
        seconds.append(timed(lambda model=model, X=X, y=y: model.fit(X, y))[1])
        scores.append(model.score(X_test, y_test))
        if is_classifier(model):
            losses.append(quality(model.predict_proba(X_test), y_test)[1])
    if len(splits) == 1:
        return f"{scores[0]:.3f} / {losses[0]:.3f} / {seconds[0]:.0f} s"
    return f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"


def main():
    options = arguments(
        __doc__,
        splits={"type": int, "default": 3},
        strategies={"nargs": "+", "default": STRATEGIES, "choices": STRATEGIES},
    )
    describe_machine()
    warnings.simplefilter("ignore", ConvergenceWarning)
    found = tables(options.data, options.splits)
    models = {
        "scikit-learn's MLP": scikit_mlp,
        "the same, (128, 128), 1,000 epochs": lambda classify, **seed: scikit_mlp(
            classify, hidden_layer_sizes=(128, 128), max_iter=1000, **seed
        ),
        "one net": skens_model("Net"),
        **{strategy: skens_model(strategy) for strategy in options.strategies},
    }
    header("Accuracy, or R²", *list(found)[:-1], "letter: accuracy / log loss / time")
    for name, make in models.items():
        row(name, *(cell(make, *table) for table in found.values()))
    boosting = cell(lambda _, **seed: HistGradientBoostingClassifier(**seed), *found["letter"])
    row("scikit-learn's histogram boosting", *[""] * (len(found) - 1), boosting)


if __name__ == "__main__":
    main()
