"""The models of the benchmark on raw tables. Each takes a frame as `read_csv` gives it.

A model is a function of (X, y, X_test, classify, seed) that returns probabilities for the classes
0 to k - 1, or predicted values. Its encoding of the columns counts toward its time.
"""

import copy

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    OneHotEncoder,
    OrdinalEncoder,
    QuantileTransformer,
    StandardScaler,
    TargetEncoder,
)


def text_columns(X):
    return [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]


def as_categories(X, X_test, names):
    types = {name: pd.CategoricalDtype(sorted(X[name].dropna().unique())) for name in names}
    known = {name: X_test[name].where(X_test[name].isin(types[name].categories)) for name in names}
    return X.astype(types), X_test.assign(**known).astype(types)


def predicted(model, X, classify):
    return model.predict_proba(X) if classify else model.predict(X)


def with_skens(X, y, X_test, classify, seed):
    import skens

    model = (skens.VotingClassifier if classify else skens.VotingRegressor)(random_state=seed)
    return predicted(model.fit(X, y), X_test, classify)


def boosting(X, y, X_test, classify, seed):
    """Early stopping, and native categories; target encoding above 255 categories."""
    many = [name for name in text_columns(X) if X[name].nunique() > 255]
    X, X_test = as_categories(X, X_test, [name for name in text_columns(X) if name not in many])
    encoder = TargetEncoder(target_type="auto" if classify else "continuous")
    columns = make_column_transformer((encoder, many), remainder="passthrough")
    cls = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    trees = cls(early_stopping=True, max_iter=500, learning_rate=0.05, random_state=seed)
    np.random.seed(seed)  # the encoder's folds
    model = make_pipeline(columns.set_output(transform="pandas"), trees) if many else trees
    return predicted(model.fit(X, y), X_test, classify)


def linear(X, y, X_test, classify, seed):
    """One-hot categories, standardised numbers, and a cross-validated penalty."""
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), text_columns(X)),
        remainder=numbers,
        sparse_threshold=0.05 * classify,
    )
    if classify:
        last = LogisticRegressionCV(
            Cs=np.logspace(-2.5, 2, 10), scoring="neg_log_loss", max_iter=300
        )
    else:
        last = RidgeCV(np.logspace(-2, 4, 13))
    return predicted(make_pipeline(columns, last).fit(X, y), X_test, classify)


def lightgbm(X, y, X_test, classify, seed):
    """The mean of five models that each stop early on their own fold."""
    import lightgbm

    X, X_test = (
        frame.set_axis(range(X.shape[1]), axis=1)  # LightGBM rejects some characters in names
        for frame in as_categories(X, X_test, text_columns(X))
    )
    settings = {"objective": "l2", "learning_rate": 0.05, "feature_fraction": 0.8}
    if classify:
        settings |= {"objective": "multiclass", "num_class": int(y.max()) + 1}
    settings |= {"num_threads": 1, "verbose": -1, "seed": seed}
    folds = lightgbm.cv(
        settings,
        lightgbm.Dataset(X, y),
        2000,
        folds=KFold(5, shuffle=True, random_state=seed),
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
        return_cvbooster=True,
    )["cvbooster"]
    return np.mean(folds.predict(X_test, num_iteration=folds.best_iteration), axis=0)


def catboost(X, y, X_test, classify, seed):
    """CatBoost with its defaults."""
    import catboost

    names = text_columns(X)
    X, X_test = (frame.fillna(dict.fromkeys(names, "missing")) for frame in (X, X_test))
    cls = catboost.CatBoostClassifier if classify else catboost.CatBoostRegressor
    model = cls(thread_count=1, random_seed=seed, verbose=False, allow_writing_files=False)
    return predicted(model.fit(X, y, cat_features=names), X_test, classify)


def realmlp(X, y, X_test, classify, seed, n_folds=1):
    """A net for each fold, with the tuned defaults, stopped on log loss and without smoothing."""
    import pytabkit

    names = text_columns(X)
    medians = X.drop(columns=names).median()
    X, X_test = (frame.fillna(medians) for frame in as_categories(X, X_test, names))
    options = {"device": "cpu", "n_threads": 1, "random_state": seed, "verbosity": 0}
    options["n_cv"] = n_folds
    if classify:
        model = pytabkit.RealMLP_TD_Classifier(
            val_metric_name="cross_entropy", use_ls=False, **options
        )
    else:
        model = pytabkit.RealMLP_TD_Regressor(**options)
    return predicted(model.fit(X, y), X_test, classify)


def tabm(X, y, X_test, classify, seed):
    """The package's default model with piecewise-linear embeddings, and a patience of 16 epochs."""
    import rtdl_num_embeddings
    import tabm

    torch.manual_seed(seed)
    texts = text_columns(X)
    numbers = [name for name in X if name not in texts and X[name].nunique() > 1]
    scaler = make_pipeline(
        SimpleImputer(strategy="median"),
        QuantileTransformer(n_quantiles=100, output_distribution="normal"),
    ).fit(X[numbers])
    coder = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1
    )
    levels = [len(values) + 1 for values in coder.fit(X[texts]).categories_] if texts else []

    def tensors(frame):
        codes = torch.tensor(coder.transform(frame[texts]) + 1).long() if texts else None
        return torch.tensor(scaler.transform(frame[numbers])).float(), codes

    def outputs(parts, rows):
        return model(*(None if part is None else part[rows] for part in parts))

    @torch.no_grad()
    def predict(parts, rows):
        model.eval()
        output = torch.cat([outputs(parts, chunk) for chunk in rows.split(512)])
        return output.softmax(-1).mean(1) if classify else output.mean(1)[:, 0]

    mean, scale = (0, 1) if classify else (y.mean(), y.std())
    target = torch.tensor(y) if classify else torch.tensor((y - mean) / scale).float()
    train, valid = map(torch.tensor, train_test_split(np.arange(len(y)), test_size=0.2))
    parts, n_outputs = tensors(X), int(y.max()) + 1 if classify else 1
    bins = rtdl_num_embeddings.compute_bins(parts[0], 48)
    model = tabm.TabM.make(
        n_num_features=len(numbers),
        cat_cardinalities=levels,
        d_out=n_outputs,
        num_embeddings=rtdl_num_embeddings.PiecewiseLinearEmbeddings(
            bins, 16, activation=False, version="B"
        ),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=3e-4)
    F = torch.nn.functional
    best, waited = (np.inf, None), 0
    while waited <= 16:
        model.train()
        for rows in train[torch.randperm(len(train))].split(256):
            output, repeated = outputs(parts, rows).flatten(0, 1), target[rows]
            repeated = repeated.repeat_interleave(model.k)
            loss = (
                F.cross_entropy(output, repeated)
                if classify
                else F.mse_loss(output[:, 0], repeated)
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        found = predict(parts, valid)
        loss = (
            F.nll_loss(found.log(), target[valid]) if classify else F.mse_loss(found, target[valid])
        )
        waited += 1
        if loss < best[0]:
            best, waited = (loss, copy.deepcopy(model.state_dict())), 0
    model.load_state_dict(best[1])
    return predict(tensors(X_test), torch.arange(len(X_test))).double().numpy() * scale + mean


BASELINE = "HistGradientBoosting"
MODELS = {
    "skens": with_skens,
    BASELINE: boosting,
    "Linear": linear,
    "LightGBM": lightgbm,
    "CatBoost": catboost,
    "RealMLP": realmlp,
    "TabM": tabm,
}
