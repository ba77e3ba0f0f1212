"""A hyper-ensemble's settings as a table."""

from __future__ import annotations

import pandas as pd
from sklearn.base import BaseEstimator


def is_search(ensemble: BaseEstimator) -> bool:
    """Whether a fitted ensemble was chosen from a search."""
    return hasattr(ensemble, "validation_score_")


def settings_table(search: BaseEstimator) -> pd.DataFrame:
    """A row for each setting, in the order in which they were drawn."""
    results = search.cv_results_
    columns = {
        "kind": ["member" if weight else "setting" for weight in results["weight"]],
        "validation_score": results["mean_test_score"],
        "validation_score_std": results["std_test_score"],
        "weight": results["weight"],
        "status": results["status"],
        "fit_time": results["mean_fit_time"] * search.n_splits_,
        "elapsed_time": results["elapsed_time"],
    }
    for name in dict.fromkeys(name for params in results["params"] for name in params):
        columns[f"param_{name}"] = [params.get(name) for params in results["params"]]
    return pd.DataFrame(columns, index=list(results["name"]))


def leaderboard(search: BaseEstimator) -> pd.DataFrame:
    """The ensemble, and then the settings from best to worst."""
    table = settings_table(search).sort_values("validation_score", ascending=False, kind="stable")
    table = table.reindex(["ensemble", *table.index])
    table.loc["ensemble", ["kind", "validation_score"]] = "ensemble", search.validation_score_
    table.attrs["scoring"] = search._scoring_name
    return table
