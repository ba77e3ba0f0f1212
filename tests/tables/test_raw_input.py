"""Nets and ensembles on raw tables."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import EpochScoring
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import predefined_split
from torch import nn

import skens
from benchmarks.flats import flats
from skens import NetClassifier, NetRegressor, VotingRegressor
from skens._table import _encoder
from skens.nets import MLP, SoftTree, TableEncoder
from tests.export.common import check_graph, check_onnx
from tests.helpers import ENSEMBLES, Net, weights_of


def quick(module=MLP, **options):
    return NetRegressor(module, **{"max_epochs": 3, "random_state": 0, **options})


@pytest.mark.parametrize("cls", [*ENSEMBLES, NetClassifier, NetRegressor])
def test_every_estimator_learns_saves_and_exports(cls, table, tmp_path, short):
    (X, y), new = table, flats(50, seed=1).drop(columns="rent")
    classify = is_classifier(cls())
    y = np.where(y > y.median(), "dear", "cheap") if classify else y
    model = cls(random_state=0)
    if cls in ENSEMBLES:
        model.set_params(n_estimators=2, **{"cv": 2} if "Stacking" in cls.__name__ else {})
    assert model.fit(X[:220], y[:220]).score(X[220:], y[220:]) > (0.7 if classify else 0.5)

    method = "predict_proba" if classify else "predict"
    expected = getattr(model, method)(new)
    skens.save(model, tmp_path / "model.skens")
    assert_array_equal(getattr(skens.load(tmp_path / "model.skens"), method)(new), expected)
    exported = skens.to_torch(model).double()(torch.tensor(model.encoder_.transform(new)))
    assert_allclose(exported.detach(), expected, rtol=1e-7, atol=1e-9)


def test_graphs_and_onnx_take_the_encoders_matrix(table):
    X, y = table
    X = X.assign(shop=pd.Categorical(X.index // 4))
    model = VotingRegressor(quick(), 2).fit(X, y)
    X = X.assign(district=["Nowhere", *X.district[1:]], area=[None, *X.area[1:]], shop=X.index)
    matrix = model.encoder_.transform(X)
    check_graph(model, matrix, 1e-4, table=X)
    check_onnx(model, matrix, 1e-4, table=X)


def test_export_refuses_parts_that_need_other_matrices(fitted, table):
    model, X = fitted
    other = quick().fit(X[:50], table[1][:50])
    members = [("a", FrozenEstimator(model)), ("b", FrozenEstimator(other))]
    both = VotingRegressor(members).fit(*table)
    with pytest.raises(TypeError, match="in different ways"):
        both.to_torch()
    with pytest.raises(TypeError, match="steps before it"):
        skens.to_torch(make_pipeline(FunctionTransformer().fit(X), model))


def test_the_members_share_one_encoder_and_are_stacked(table, monkeypatch, stack_sizes):
    fits, fit = [], TableEncoder.fit
    monkeypatch.setattr(TableEncoder, "fit", lambda self, X: (fits.append(1), fit(self, X))[1])
    model = VotingRegressor(quick(batch_size=100), 3, cv=2).fit(*table)
    assert len(fits) == 1
    assert model.vectorized_
    assert sorted(stack_sizes) == [3, 6]
    assert [sum(net.history[:, "train_batch_count"]) for net in model.estimators_] == [9] * 3
    assert all(member.encoder_ is model.encoder_ for member in model.estimators_)


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("cls", "module"),
    [
        (VotingRegressor, MLP),
        (VotingRegressor, SoftTree),
        (skens.AdversarialTrainingRegressor, MLP),
        (skens.FusionRegressor, MLP),
    ],
)
def test_the_stack_equals_the_loop(cls, module, table, in_float64, short):
    X, y = table
    net = NetRegressor(module, batch_size=150, lr=0.003)
    models = [cls(net, 2, vectorize=on, random_state=0) for on in (True, False)]
    X, y = X[:110].assign(shop=np.arange(110) // 2).astype({"shop": "category"}), y[:110]
    stacked, looped = (model.fit(X, y).estimators_ for model in models)
    for one, other in zip(stacked, looped, strict=True):
        assert (one.best_epoch_, len(one.history)) == (other.best_epoch_, len(other.history))
        assert_allclose(weights_of(one), weights_of(other), atol=1e-4)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_libraries_give_the_same_model(fitted, table, convert):
    model, X = fitted
    other = clone(model).fit(convert(X), pl.Series(table[1].to_numpy()))
    assert_array_equal(other.predict(convert(X)), model.predict(X))
    assert_array_equal(other.feature_names_in_, X.columns)
    with pytest.raises(ValueError, match="same order"):
        other.predict(convert(X[X.columns[::-1]]))
    weights = np.arange(300) % 3
    mixed = VotingRegressor([("net", quick()), ("mean", DummyRegressor())], cv=2)
    assert_allclose(*(mixed.fit_transform(own, table[1], weights) for own in (X, convert(X))))


@pytest.mark.parametrize(
    ("saved", "read"),
    [
        ({"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}),
        ({"sep": ";", "decimal": ","}, {"sep": ";"}),
        ({"encoding": "utf-8-sig"}, {"encoding": "utf-8-sig"}),
        ({"date_format": "%d/%m/%Y", "na_rep": "NA"}, {}),
    ],
)
def test_another_way_to_save_the_file_gives_the_same_model(fitted, table, saved, read):
    (model, X), file = fitted, io.BytesIO()
    with np.errstate(invalid="ignore"):  # pandas 2.0 warns as it writes NaN
        X.assign(listed=pd.to_datetime(X.listed)).to_csv(file, index=False, **saved)
    again = pd.read_csv(io.BytesIO(file.getvalue()), **read)
    assert_array_equal(clone(model).fit(again, table[1]).predict(again), model.predict(X))


def test_one_row_in_any_form(fitted):
    model, X = fitted
    position = int(X.heating.isna().argmax())
    row = X.iloc[position].to_dict()
    backwards = dict(reversed(row.items()))
    forms = [row, backwards, [backwards], pd.DataFrame([row]), X.iloc[position]]
    for form in [*forms, {name: [value] for name, value in row.items()}, row | {"heating": None}]:
        assert_allclose(model.predict(form), model.predict(X)[[position]], rtol=1e-12)
    assert_allclose(model.estimators_[0].predict(row), model.transform(row)[0, :1], rtol=1e-12)


def test_what_fit_never_saw(fitted):
    model, X = fitted
    usual = model.predict(X)
    for change in ({"district": "Nowhere"}, {"floor": None}, {"listed": None}, {"area": 1e30}):
        found = model.predict(X.assign(**change))
        assert (np.abs(found - usual.mean()) < 10 * usual.std()).all()
    heating = pd.Categorical(X.heating.str.upper(), ["WOOD", "HEAT PUMP", "GAS", "DISTRICT"])
    retyped = X.assign(heating=heating, floor=X.floor.astype(str), lift=X.lift.astype(int))
    assert_array_equal(model.predict(retyped), usual)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.drop(columns="area"), "now missing:\n- area"),
        (lambda X: X.drop(columns="area").iloc[0].to_dict(), "now missing:\n- area"),
        (lambda X: X.assign(area=np.where(X.index == 7, np.inf, 1)), "row 7, column 'area'"),
        (lambda X: X.assign(area=["big", *X.area[1:]]), "column 'area' .* row 0 holds 'big'"),
        (lambda X: X.assign(listed="soon"), "column 'listed' .* holds 'soon'"),
    ],
)
def test_errors_name_the_column(fitted, change, message):
    with pytest.raises(ValueError, match=message):
        fitted[0].predict(change(fitted[1]))


def test_nothing_but_ids_is_refused(table):
    with pytest.raises(ValueError, match=r"No value repeats in the text columns \['id'\]"):
        quick().fit(table[0][["id"]], table[1])


def test_missing_values_in_arrays_are_learned_from():
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.arange(200) % 2
    for holes in (np.where(y[:, None], [np.nan, 0], 0) + X, np.ma.array(X, mask=np.c_[y, 0 * y])):
        assert NetClassifier(max_epochs=10, random_state=0).fit(holes, y).score(holes, y) == 1


def test_an_outlier_does_not_flatten_its_column(plane):
    X, y = plane
    spoiled = X.copy()
    spoiled[0] = 1e12
    assert quick(max_epochs=30).fit(spoiled, y).score(X[1:], y[1:]) > 0.95


def test_rows_without_weight_leave_no_trace(table):
    X, y = table
    weighted = quick(batch_size=32).fit(X, y, sample_weight=X.index < 200)
    assert weighted.encoder_.categories_ == TableEncoder().fit(X[:200]).categories_
    plain = quick(batch_size=32).fit(X[:200], y[:200]).module_.input_embedding
    assert torch.equal(weighted.module_.input_embedding.bins, plain.bins)


def test_scikit_learns_tools_see_the_raw_columns(table):
    X, y = table
    model = VotingRegressor(quick(max_epochs=15), 2).set_output(transform="pandas").fit(X, y)
    found = permutation_importance(model, X, y, n_repeats=1, random_state=0).importances_mean
    assert X.columns[found.argmax()] == "area"
    assert found[0] == 0  # the id
    output = model.transform(X[5:8])
    assert (list(output.index), list(output)) == ([5, 6, 7], ["member0__0", "member1__0"])


def test_training_further_keeps_the_encoding(fitted, table):
    model, X = pickle.loads(pickle.dumps(fitted[0])), flats(100, seed=1)
    y, levels = X.pop("rent"), model.encoder_.categories_
    before = model.score(X, y)
    assert model.partial_fit(X, y).score(X, y) > before
    model.set_params(warm_start=True, n_estimators=3).fit(X, y)
    assert model.estimators_[2].encoder_.categories_ == model.encoder_.categories_ == levels


def test_a_column_that_is_constant_at_the_start_of_a_stream():
    X = np.c_[np.zeros(64), np.linspace(-1, 1, 64)]
    net = quick(max_epochs=20).partial_fit(X, X[:, 1])
    assert net.partial_fit(X[:, ::-1], X[:, 1]).score(X[:, ::-1], X[:, 1]) > 0.9


@pytest.mark.parametrize("use_caching", [True, False])
def test_validation_sets_and_scoring_callbacks(table, use_caching):
    X, y = table
    scoring = EpochScoring("r2", use_caching=use_caching)
    given = predefined_split(Dataset(X[:60], y[:60].to_numpy()))
    for split in (ValidSplit(5), given):
        net = quick(train_split=split, callbacks=[scoring]).fit(X, y)
        assert net.history[-1, "r2"] == pytest.approx(net.score(X[:60], y[:60]), abs=1e-4)


@pytest.mark.parametrize(("optimizer", "lr"), [(torch.optim.SGD, 0.1), (torch.optim.Adam, 0.05)])
def test_the_embedding_bears_a_high_rate(plane, optimizer, lr):
    assert quick(optimizer=optimizer, lr=lr, max_epochs=30).fit(*plane).score(*plane) > 0.9


def test_a_large_table_is_encoded_in_float32_where_that_loses_nothing(table, monkeypatch):
    X, y = table
    expected = quick().fit(X, y).score(X, y)
    monkeypatch.setattr(_encoder, "_LEAST_COMPACT_VALUES", 1)
    net = quick().fit(X, y)
    matrix = net.encoder_.transform(X).astype(np.float32)
    assert_array_equal(net.encoder_._encode(X, compact=True), matrix, strict=True)
    assert net.score(X, y) == pytest.approx(expected, abs=0.05)
    with pytest.warns(UserWarning, match="'area' of X varies by .* float32 can't resolve"):
        quick().fit(X.assign(area=X.area + 1e12), y)


def test_skorchs_forward_takes_the_raw_table(table):
    net = quick().fit(*table)
    scaled = (net.predict(table[0]) - net.target_mean_) / net.target_scale_
    assert_allclose(net.forward(table[0])[:, 0], scaled, atol=1e-4)


class Sized(nn.Module):
    def __init__(self, n_inputs, n_outputs):
        super().__init__()
        self.hidden, self.output = nn.Linear(n_inputs, 16), nn.Linear(16, n_outputs)

    def forward(self, X):
        return self.output(self.hidden(X).relu())


@pytest.mark.filterwarnings("ignore:Lazy modules are a new feature")
@pytest.mark.parametrize("make", [lambda: Sized, lambda: nn.Sequential(nn.LazyLinear(1))])
def test_a_users_module_asks_for_the_encoding(table, make, tmp_path, short):
    X, y = table
    net = NetRegressor(make(), encode=True, scale_target=True, lr=0.01)
    model = VotingRegressor(net, 2, random_state=0).fit(X[:220], y[:220])
    assert model.vectorized_
    assert model.score(X[220:], y[220:]) > 0.5
    assert "valid_loss" not in model.estimators_[0].history[-1]
    skens.save(model, tmp_path / "model.skens")
    assert_array_equal(skens.load(tmp_path / "model.skens", [Sized]).predict(X), model.predict(X))
    exported = model.to_torch()(torch.tensor(model.encoder_.transform(X)))
    assert_allclose(exported.detach(), model.predict(X), rtol=1e-4)


def test_where_encode_is_not_set_or_can_not_be_honoured(table, blobs):
    for net in (quick(Net), quick(encode=False)):
        with pytest.raises(ValueError, match=r"\['id', 'listed'.*encode=True"):
            net.fit(*table)
    with pytest.raises(ValueError, match=r"Net fails on the \d+ features.*n_inputs"):
        quick(Net(), encode=True).fit(*table)
    with pytest.raises(ValueError, match="encode=True can't be applied, since X is neither"):
        quick(encode=True).fit(blobs[0].reshape(-1, 2, 3), blobs[1])
    assert quick(module__n_inputs=6).fit(*blobs).module_.layers[0].in_features == 6
