"""`RegressionCombiner`, against closed forms and POT."""

import pickle

import numpy as np
import ot
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_pinball_loss, root_mean_squared_error
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import skens
from skens import RegressionCombiner, VotingRegressor
from skens.combine import _merging

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
METHODS = ["mean", "median", "pool"]
RNG = np.random.default_rng(0)
MEANS, STDS = RNG.normal(size=(40, 4)), RNG.uniform(0.5, 2, (40, 4))
WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4])


def frame_of(means=MEANS, stds=STDS, levels=(LEVELS,) * 4):
    members = {
        name: pd.DataFrame(norm.ppf(own, mean[:, None], std[:, None]), columns=own)
        for name, mean, std, own in zip("abcd", means.T, stds.T, levels, strict=False)
    }
    return pd.concat(members, axis=1)


TABLE = frame_of()
RAGGED = frame_of(levels=[LEVELS, [0.1, 0.9], [0.01, 0.5, 0.6], LEVELS[::-1]])
BLOCKS = TABLE.to_numpy().reshape(40, 4, 5)


@pytest.mark.parametrize("table", [TABLE, RAGGED])
def test_the_mean_of_normals_is_their_barycenter(table):
    combiner, levels = RegressionCombiner(weights=WEIGHTS).fit(table), [0.999, 0.3, 0.5]
    expected = norm.ppf(levels, (MEANS @ WEIGHTS)[:, None], (STDS @ WEIGHTS)[:, None])
    assert_allclose(combiner.predict_quantiles(table, levels), expected)
    assert_allclose(combiner.predict(table), MEANS @ WEIGHTS, atol=1e-12)


def test_the_mean_is_pots_exact_barycenter():
    samples = [np.sort(RNG.gamma(shape, size=50)) for shape in (1, 2, 5, 9)]
    support = ot.lp.free_support_barycenter(
        [each[:, None] for each in samples], [ot.unif(50)] * 4, samples[0][:, None], weights=WEIGHTS
    )
    combiner = RegressionCombiner(weights=WEIGHTS, levels=(np.arange(50) + 0.5) / 50)
    assert_allclose(combiner.fit_transform(np.stack(samples)[None])[0], np.sort(support[:, 0]))


@pytest.mark.parametrize("table", [TABLE, RAGGED])
def test_the_pool_is_the_mixture(table):
    combiner, levels = RegressionCombiner("pool", WEIGHTS).fit(table), [0.001, 0.4, 0.9]
    quantiles = combiner.predict_quantiles(table, levels)
    shares = WEIGHTS @ norm.cdf(quantiles[:, None], MEANS[..., None], STDS[..., None])
    assert_allclose(shares, np.tile(levels, (40, 1)), atol=1e-9)
    assert_allclose(combiner.predict(table), MEANS @ WEIGHTS, atol=1e-12)


def test_the_pool_of_counts_with_ties():
    combiner = RegressionCombiner("pool", levels=[0.25, 0.5, 0.75])
    table = np.array([[[0, 0, 0], [10, 10, 10]]])
    assert_allclose(
        combiner.fit(table).predict_quantiles(table, [0.01, 0.4, 0.6]), [[0, 0, 10]], atol=1e-9
    )


@pytest.mark.parametrize("counts", [[1, 1, 1, 1], [1, 2, 3, 4], [1, 0, 1, 3]])
def test_a_weight_in_the_median_is_like_copies_of_a_member(counts):
    found = RegressionCombiner("median", counts).fit_transform(TABLE)
    assert_allclose(found, np.median(BLOCKS.repeat(counts, axis=1), axis=1))


@pytest.mark.parametrize("method", METHODS)
def test_a_row_of_nan_abstains(method, monkeypatch):
    monkeypatch.setattr(_merging, "_CHUNK_VALUES", 200)
    table = TABLE.copy()
    table.loc[25:, "b"] = np.nan
    found = RegressionCombiner(method).fit_transform(table)
    assert_allclose(found[:25], RegressionCombiner(method).fit_transform(TABLE)[:25])
    assert_allclose(
        found[25:], RegressionCombiner(method).fit_transform(TABLE.drop(columns="b", level=0))[25:]
    )


def long_file():
    long = TABLE.rename_axis(index="task", columns=["model", "level"]).unstack()
    return long.rename("value").reset_index().sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "table",
    [
        long_file().pivot(index="task", columns=["model", "level"], values="value"),
        long_file().pivot(index="task", columns=["model", "level"]),
        long_file().pivot(index="task", columns=["level", "model"], values="value"),
        long_file().astype({"level": str}).pivot(index="task", columns=["model", "level"]),
        TABLE.set_axis([f"my__{name}__{level}" for name, level in TABLE], axis=1),
        TABLE.set_axis([f"{name}__{level}".replace(".", ",") for name, level in TABLE], axis=1),
        TABLE.reindex(columns=[*TABLE, ("a", 0.6)]),
    ],
)
def test_every_layout_gives_the_same(table):
    combiner = RegressionCombiner().fit(table)
    assert_allclose(combiner.transform(table), BLOCKS.mean(axis=1))
    assert list(combiner.get_feature_names_out()) == list(map(str, LEVELS))


def test_point_forecasts():
    table = pd.DataFrame(MEANS, columns=["a", "b", "c", "net__v2"])
    weights = dict(zip(table.columns[::-1], WEIGHTS[::-1], strict=True))
    assert_allclose(RegressionCombiner(weights=weights).fit(table).predict(table), MEANS @ WEIGHTS)
    assert_allclose(RegressionCombiner("median").fit(MEANS).predict(MEANS), np.median(MEANS, 1))
    two = RegressionCombiner().fit(MEANS, MEANS[:, :2]).predict(MEANS)
    assert_allclose(two, (MEANS[:, :2] + MEANS[:, 2:]) / 2)
    with pytest.raises(ValueError, match="fit saw point forecasts"):
        RegressionCombiner().fit(table).predict_interval(table)


@pytest.mark.parametrize("table", [TABLE, RAGGED])
def test_crossed_quantiles_are_sorted_with_a_warning(table):
    crossed = table.copy()
    crossed.loc[3, "b"] = table.loc[3, "b"].to_numpy()[::-1]
    with pytest.warns(UserWarning, match=r"member 1 \('b'\) cross"):
        found = RegressionCombiner().fit_transform(crossed)
    assert_allclose(found, RegressionCombiner().fit_transform(table))


def test_counts_get_no_negative_bound():
    table = np.array([[0.0, 1, 5]])
    combiner = RegressionCombiner(levels=[0.25, 0.5, 0.75])
    assert combiner.fit(table).predict_interval(table)[0, 0] == 0
    assert combiner.fit(table, [-1]).predict_interval(table)[0, 0] < 0


def changed(row, columns, value):
    table = TABLE.copy()
    table.loc[row, columns] = value
    return table


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        ({}, TABLE.rename(columns={0.95: 95}), r"Member 'a' of X has \[95"),
        ({}, TABLE.rename(columns={0.05: 0.0}), "strictly between 0 and 1"),
        ({}, TABLE.rename(columns={0.5: "mean"}), r"levels \['mean'\], which are not numbers"),
        ({}, TABLE.rename(columns={0.5: "0.25"}), "some repeat"),
        ({}, changed(7, ("c", 0.5), np.nan), r"Row 7 of member 2 \('c'\)"),
        ({}, changed(7, ("c", 0.95), np.inf), r"Row 7 of member 2 \('c'\) has an infinity"),
        ({}, changed(7, slice(None), np.nan), "On row 7 of X, every member"),
        ({}, pd.DataFrame({"id": [1], "a__0.5": [2]}), r"columns \['id'\]"),
        ({}, BLOCKS, "For quantiles, set levels"),
        ({"levels": [0.1, 0.9]}, BLOCKS, "last axis of 5"),
        ({"levels": [0.1, 0.5, 0.9]}, TABLE.to_numpy(), "does not fit the 20 columns"),
        ({"levels": [0.1, 0.9]}, TABLE, "differs from the columns"),
        ({"levels": [5, 95]}, TABLE.to_numpy(), r"levels has \[5"),
        ({"method": "meen"}, TABLE, "Did you mean 'mean'"),
        ({"weights": {"a": 1}}, TABLE, "weights lacks the members"),
        ({"tune": True}, TABLE, "requires y"),
    ],
)
def test_bad_input(options, table, message):
    with pytest.raises(ValueError, match=message):
        RegressionCombiner(**options).fit_transform(table)


def one_poor_member(n_rows, seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=n_rows)
    means = truth[:, None] + rng.normal(size=(n_rows, 4)) * [0.3, 0.3, 3, 4]
    means[rng.random(n_rows) < 0.3, 0] = np.nan
    return means, truth + rng.normal(size=n_rows)


@pytest.mark.parametrize("method", METHODS)
def test_tuning_lowers_the_pinball_loss_on_new_rows(method):
    (means, y), (new, y_new) = one_poor_member(400, 0), one_poor_member(1000, 1)
    table, new_table = (frame_of(each, np.ones_like(each)) for each in (means, new))
    losses = []
    for tune in (False, True):
        combiner = RegressionCombiner(method, tune=tune).fit(table, y)
        losses.append(mean_pinball_loss(y_new, combiner.transform(new_table)[:, 1], alpha=0.25))
    assert losses[1] < 0.93 * losses[0]
    assert combiner.weights_[:2].sum() > 0.75


def test_tuned_weights_are_shrunk_toward_equal_and_ignore_the_unit():
    means, y = one_poor_member(2000, 0)
    few, many = (RegressionCombiner(tune=True).fit(means[:n], y[:n]).weights_ for n in (4, 2000))
    assert many[3] < 0.03 < few[3] < 0.25
    assert_allclose(
        RegressionCombiner(tune=True).fit(1e6 * means, 1e6 * y).weights_, many, atol=1e-5
    )


@pytest.mark.parametrize("method", METHODS)
def test_tensors_keep_their_type_and_have_gradients(method):
    combiner = RegressionCombiner(method, WEIGHTS, levels=LEVELS).fit(torch.tensor(BLOCKS))
    found = combiner.predict_interval(torch.tensor(BLOCKS, dtype=torch.float32))
    assert found.dtype == torch.float32
    assert_allclose(found, combiner.predict_interval(BLOCKS), atol=1e-4)
    assert torch.autograd.gradcheck(
        combiner.transform, torch.tensor(BLOCKS[:1], requires_grad=True)
    )


@pytest.mark.parametrize("method", METHODS)
def test_saving_and_export(method, tmp_path):
    table = RAGGED.copy()
    table.loc[5, "a"] = np.nan
    combiner = RegressionCombiner(method, WEIGHTS).fit(table)
    skens.save(combiner, tmp_path / "combiner.skens")
    for loaded in (skens.load(tmp_path / "combiner.skens"), pickle.loads(pickle.dumps(combiner))):
        assert_array_equal(loaded.transform(table), combiner.transform(table))
    tensor = torch.tensor(table.to_numpy())
    assert_allclose(skens.to_torch(combiner)(tensor), combiner.predict(table))
    module = torch.export.export(combiner.to_torch([0.05, 0.95]), (tensor,)).module()
    assert_allclose(module(tensor), combiner.predict_interval(table))
    tensor[0, 0] = tensor[1] = torch.nan
    assert module(tensor).isnan().all(1).tolist() == [True, True] + [False] * 38


MEMBERS = [("linear", LinearRegression()), ("stump", DecisionTreeRegressor(max_depth=1))]


def test_as_an_ensembles_combiner(plane):
    X, y = plane
    combiner = RegressionCombiner(weights={"stump": 1, "linear": 3})
    ensemble = VotingRegressor(MEMBERS, combiner=combiner).fit(X, y)
    assert_allclose(ensemble.predict(X), ensemble.transform(X) @ [0.75, 0.25])
    search = GridSearchCV(ensemble, {"combiner__tune": [False, True]}, cv=2).fit(X, y)
    assert search.best_estimator_.combiner_.weights_[0] > 0.85
    linear = VotingRegressor(LinearRegression(), 3, combiner=RegressionCombiner("median")).fit(X, y)
    assert_allclose(linear.to_torch()(torch.tensor(X)), linear.predict(X))


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize("n_targets", [1, 2])
def test_in_a_pipeline(plane, output, n_targets):
    X, y = plane[0], np.column_stack([plane[1], -plane[1]])[:, :n_targets].squeeze()
    pipeline = make_pipeline(VotingRegressor(MEMBERS), RegressionCombiner())
    pipeline.set_output(transform=output).fit(X, y)
    assert_allclose(pipeline.predict(X), pipeline[0].predict(X))


def test_the_report_on_stored_quantiles():
    means, y = one_poor_member(200, 0)
    table = frame_of(means, np.ones_like(means))
    report = skens.compare(table, y.round(), coverage_level=0.5)
    assert list(report.index) == [*"abcd", "arithmetic", "median", "pool", "tuned mean"]
    quantiles, y = RegressionCombiner("median").fit_transform(table), y.round()
    losses = [mean_pinball_loss(y, q, alpha=a) for q, a in zip(quantiles.T, LEVELS, strict=True)]
    assert report.weighted_interval_score["median"] == pytest.approx(2 * np.mean(losses))
    inside = (quantiles[:, 1] <= y) & (y <= quantiles[:, 3])
    assert report.coverage["median"] == pytest.approx(inside.mean())
    assert report.root_mean_squared_error["b"] == pytest.approx(
        root_mean_squared_error(y, means[:, 1])
    )
    assert report.n_rows["a"] == np.isfinite(means[:, 0]).sum()
    assert report.weighted_interval_score_diff_high["tuned mean"] < 0
    fitted = skens.compare(RegressionCombiner("median").fit(table), table, y, combiners=[])
    assert fitted.weighted_interval_score["ensemble"] == report.weighted_interval_score["median"]


def test_the_report_on_stored_point_forecasts():
    y = MEANS[:, 0] + 0.1
    for table in (
        pd.DataFrame(MEANS, columns=list("abcd")),
        dict(zip("abcd", MEANS.T, strict=True)),
    ):
        report = skens.compare(table, y)
        assert report.root_mean_squared_error["a"] == pytest.approx(0.1)
        assert report.index[-1] == "linear stacker"
        assert "coverage" not in report
