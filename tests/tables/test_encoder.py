"""What the encoder takes each column for, however it is typed or spelt."""

import datetime as dt
import decimal
import io
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

from skens.nets import TableEncoder

NAN = np.nan
DAYS = pd.date_range("2023-12-05 09:30", periods=40, freq="31h")


def encoded(values, **options):
    return TableEncoder().fit_transform(pd.DataFrame({"a": pd.Series(values, **options)}))


@parametrize_with_checks([TableEncoder()])
def test_check_estimator(estimator, check):
    check(estimator)


def test_kinds_and_names(table):
    encoder = TableEncoder().fit(table[0])
    assert dict(zip(table[0], encoder.kinds_, strict=True)) == {
        **dict.fromkeys(["id", "district", "heating"], "category"),
        **dict.fromkeys(["area", "built", "floor", "lift"], "number"),
        **{"listed": "date", "remarks": "text"},
    }
    assert encoder.categories_["id"] == []
    assert encoder.categories_["heating"][0] == "gas"
    frame = encoder.set_output(transform="pandas").transform(table[0])
    dates = pd.to_datetime(table[0].listed)
    assert_array_equal(frame.listed_weekday, dates.dt.day_of_week)
    assert_array_equal(frame.listed_day_of_year, dates.dt.day_of_year)
    assert_array_equal(frame.listed_day, dates.dt.day)
    assert_array_equal(frame.listed_days.diff()[1:], dates.diff().dt.days[1:])
    assert_array_equal(frame.built, table[0].built)


@pytest.mark.parametrize(
    "read",
    [
        pl.read_csv,
        lambda file: pl.read_csv(file, try_parse_dates=True),
        pa.csv.read_csv,
        lambda file: pd.read_csv(file, parse_dates=["listed"]),
        lambda file: pd.read_csv(file, dtype_backend="numpy_nullable"),
        lambda file: pd.read_csv(file, dtype_backend="pyarrow"),
        lambda file: pa.csv.read_csv(file).to_pandas(types_mapper=pd.ArrowDtype),
        lambda file: pd.read_csv(file, dtype=str),
        lambda file: pd.read_csv(file, dtype={"heating": "category"}),
        lambda file: pl.read_csv(file, schema_overrides={"heating": pl.Categorical}),
        lambda file: pd.read_csv(file).to_numpy(),
    ],
)
def test_every_library_and_type_gives_the_same_matrix(table, read):
    with np.errstate(invalid="ignore"):  # pandas 2.0 warns as it writes NaN
        file = io.BytesIO(table[0].to_csv(index=False).encode())
    X = read(file)
    assert_array_equal(TableEncoder().fit_transform(X), TableEncoder().fit_transform(table[0]))


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M:%S"),
        *("%m/%d/%y %I:%M %p", "%d %b %Y %H:%M", "%B %d, %Y %H:%M", "%d-%b-%y %H:%M"),
    ],
)
def test_the_spelling_of_dates_changes_nothing(spelling):
    assert_array_equal(encoded([*DAYS.strftime(spelling), None]), encoded([*DAYS, pd.NaT]))


def test_dates_in_several_spellings_and_zones():
    mixed = [day.strftime("%d.%m.%Y %H:%M" if i % 2 else "%F %T") for i, day in enumerate(DAYS)]
    in_oslo = DAYS.tz_localize("UTC").tz_convert("Europe/Oslo")
    for values in (mixed, in_oslo, in_oslo.astype(str), list(DAYS.to_pydatetime())):
        assert_array_equal(encoded(values, dtype=object), encoded(DAYS))
    assert_array_equal(encoded(in_oslo), encoded(DAYS))


def test_the_order_of_day_and_month_is_settled_in_fit():
    encoder = TableEncoder().fit(pd.DataFrame({"a": DAYS.strftime("%d/%m/%Y")}))
    assert_array_equal(*encoder.transform([{"a": "01/02/2024"}, {"a": dt.date(2024, 2, 1)}]))
    with pytest.raises(ValueError, match=r"column 'a' .* row 0 holds '02/13/2024'"):
        encoder.transform({"a": "02/13/2024"})
    with pytest.warns(UserWarning, match=r"column 'a'.*'01/02/2024'.*dayfirst"):
        encoded(["01/02/2024", "03/04/2024"])


@pytest.mark.parametrize(
    "values",
    [
        ["1200.5", " -3 ", "?"],
        ["1,200.50", "-3", "N/A"],
        ["1.200,5", "-3,0", ""],
        ["$1,200.50", "-$3", "-"],
        ["1 200,5 €", "-3 €", None],
        ["1200.5%", "-3%", "null"],
        [decimal.Decimal("1200.5"), -3, pd.NA],
        [dt.timedelta(seconds=1200.5), dt.timedelta(seconds=-3), None],
    ],
)
@pytest.mark.parametrize("dtype", [object, None])
def test_the_spelling_of_numbers_changes_nothing(values, dtype):
    assert_array_equal(encoded(values, dtype=dtype)[:, 0], [1200.5, -3, NAN])


def test_an_ambiguous_comma_is_named():
    with pytest.warns(UserWarning, match=r"column 'a'.*'1,234'.*decimal="):
        assert_array_equal(encoded(["1,234", "7"])[:, 0], [1234, 7])


def test_a_few_words_among_numbers_are_missing_values():
    X = pd.DataFrame({"age": ["age", *map(str, range(40)), "unknown"]})
    with pytest.warns(UserWarning, match=r"'age'.*\['age', 'unknown'\].*row 0.*skiprows"):
        encoder = TableEncoder().fit(X)
    assert_array_equal(encoder.transform(X)[:, 0], [NAN, *range(40), NAN])


@pytest.mark.parametrize(
    "values", [["0", "1", "2", "3+"] * 9, ["02139", "10001"], pd.Categorical([1, 2])]
)
def test_digits_that_are_labels(values):
    assert TableEncoder().fit(pd.DataFrame({"a": values})).kinds_ == ["category"]


def test_case_and_spaces_part_only_short_codes():
    assert_array_equal(encoded(["Yes", " yes", "NO", "no", "YES"])[:, 0], [0, 0, 1, 1, 0])
    assert_array_equal(encoded(["AA", "Aa", "aa", "AA"])[:, 0], [0, 1, 2, 0])


def test_a_level_is_known_in_any_type():
    encoder = TableEncoder().fit(pd.DataFrame({"a": pd.Categorical([10, 10, 2, None])}))
    for values in ([2, 10], [2.0, 10.0], ["2", "10"], pd.Categorical([2, 10], [10, 7, 2])):
        assert_array_equal(encoder.transform(pd.DataFrame({"a": values}))[:, 0], [2, 0])


def test_a_column_that_was_empty_may_hold_anything():
    encoder = TableEncoder().fit(pd.DataFrame({"a": [NAN, NAN], "b": [1, 2]}))
    assert_array_equal(encoder.transform({"a": "word", "b": 3}), [[NAN, 3]])


def test_like_texts_get_like_components(table):
    encoder = TableEncoder().fit(table[0][["remarks"]])
    texts = ["quiet street; no pets", "No pets, quiet street!", "needs work", "zzz"]
    first, same, other, unknown = encoder.transform(pd.DataFrame({"remarks": texts}))
    assert_allclose(first, same)
    assert np.abs(first - other).max() > 0.1
    assert not unknown.any()


def test_ids_and_free_text_take_bounded_room():
    rng, n_rows = np.random.default_rng(0), 24_000
    words = rng.zipf(1.2, (n_rows, 6)).astype(str)
    X = pd.DataFrame(
        {
            "id": [f"x{row}" for row in range(n_rows)],
            "pairs": [f"p{row // 2}" for row in range(n_rows)],
            "prose": ["w" + " w".join(row) for row in words],
        }
    )
    encoder = TableEncoder().fit(X[:100])  # for what it imports
    tracemalloc.start()
    matrix = encoder.fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert matrix.shape == (n_rows, 18)
    assert [len(levels) for levels in encoder.categories_.values()] == [0, 10_000]
    assert peak < 50e6


@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
def test_a_file_that_was_read_as_one_column(table, separator):
    text = table[0][["district", "area", "floor"]].to_csv(index=False, sep=separator)
    with pytest.raises(ValueError, match="another separator") as caught:
        TableEncoder().fit(pd.read_csv(io.StringIO(text)))
    assert f"sep={separator!r}" in str(caught.value)


def test_what_no_table_holds():
    with pytest.raises(TypeError, match="column 'a' of X holds a list"):
        encoded([[1], [2]])
    with pytest.raises(TypeError, match=r"X.collect\(\)"):
        TableEncoder().fit(pl.LazyFrame({"a": [1]}))
