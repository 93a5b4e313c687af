"""One table gives one model, wherever it is kept."""

import datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flexlogit as fl
from tests import samples

ROWS = 400
TERMS = "when + day + stay + clock + price + tiny + year + town + country"
GRADES = ["low", "mid", "high"]


@pytest.fixture(scope="module")
def tables():
    """The table in rich types, and the same values as plain numbers and text."""
    rng = np.random.default_rng(0)
    hours, days, stay, minutes, cents, tiny = rng.integers(1, 1400, (6, ROWS))
    ids = np.arange(ROWS) % 50
    common = {
        "town": rng.choice(["Oslo", "bergen", "Alta"], ROWS),
        "country": rng.choice(["NA", "ZA"], ROWS),
        "year": np.repeat([2019, 2020, 2021, 2022], ROWS // 4),
        "tiny": tiny * 1.234567e-18,
    }
    sick, grade = rng.integers(0, 2, ROWS), rng.integers(0, 3, ROWS)
    rich = pd.DataFrame(
        common
        | {
            "y": pd.Categorical.from_codes(sick, ["well", "sick"]),
            "grade": pd.Categorical.from_codes(grade, GRADES),
            "id": pd.array([None, *(202401010000000000 + ids[1:])], "Int64"),
            "when": pd.to_datetime(19723 * 24 + hours, unit="h").tz_localize("Asia/Tokyo"),
            "day": [datetime.date(1970, 1, 1) + datetime.timedelta(int(d)) for d in days],
            "stay": pd.to_timedelta(stay, unit="h"),
            "clock": [datetime.time(*divmod(int(m), 60)) for m in minutes],
            "price": [Decimal(1000 + int(c)).scaleb(-3) for c in cents],
        }
    )
    numbers = {"y": sick, "id": np.where(np.arange(ROWS), ids, np.nan), "when": 19723 + hours / 24}
    numbers |= {"day": days, "stay": stay / 24, "clock": minutes / 1440, "price": 1 + cents / 1000}
    return rich, pd.DataFrame(common | numbers | {"grade": np.array(GRADES)[grade]})


def as_polars(table):
    enums = {"y": pl.Enum(["well", "sick"]), "grade": pl.Enum(GRADES)}
    return pl.from_pandas(table).cast(enums | {"country": pl.Categorical})


def in_two_files(table, path):
    path.mkdir()
    table[:150].to_parquet(path / "a.parquet")
    table[150:].to_parquet(path / "b.parquet")


FRAMES = {
    "pandas": lambda t: t,
    "pandas on Arrow": lambda t: as_polars(t).to_arrow().to_pandas(types_mapper=pd.ArrowDtype),
    "dict": lambda t: dict(t.items()),
    "Arrow": pa.Table.from_pandas,
    "Arrow from polars": lambda t: as_polars(t).to_arrow(),
    "polars": as_polars,
    "Dask": lambda t: dd.from_pandas(t.astype({"price": float}), 3),
}
FILES = {
    "pandas.parquet": lambda t, p: t.set_index("tiny").to_parquet(p),
    "polars.parquet": lambda t, p: as_polars(t).write_parquet(p),
    "folder": in_two_files,
    "hive": lambda t, p: t.to_parquet(p, partition_cols=["year", "town"]),
}


def assert_same_model(source, tables, terms, expected_terms):
    for groups in ("id", None):
        found = fl.smooth(f"y ~ {terms}", source, groups=groups)
        expected = fl.smooth(f"y ~ {expected_terms}", tables[1], groups=groups)
        assert (found.event, found.n_rows) == ("sick", expected.n_rows)
        table = expected.coefficients.rename(lambda name: name.replace("C(grade)", "grade"))
        np.testing.assert_allclose(found.coefficients.loc[table.index], table, rtol=1e-6)


@pytest.mark.parametrize("name", [*FRAMES, *FILES])
def test_one_table_through_every_source(tables, tmp_path, name):
    source = FRAMES[name](tables[0]) if name in FRAMES else tmp_path / name
    if name in FILES:
        FILES[name](tables[0], source)
    assert_same_model(source, tables, f"{TERMS} + grade", f"{TERMS} + C(grade, ref='low')")


def test_the_same_table_as_text(tables, tmp_path):
    """Text has no order of levels, and no way to tell Namibia from a missing value."""
    rich = tables[0].assign(y=tables[0].y.astype(str))
    rich.to_csv(tmp_path / "f.csv")
    terms = TERMS.removesuffix(" + country")
    found, expected = (
        fl.smooth(f"y ~ {terms}", source, groups="id", event=event).coefficients
        for source, event in ((tmp_path / "f.csv", "sick"), (tables[1], 1))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("groups", [None, "site"])
def test_levels_in_order_of_appearance_do_not_set_the_baseline(data, tmp_path, groups):
    backwards = data.sort_values("g", ascending=False)
    for name, part in (("a.parquet", backwards[:200]), ("b.parquet", backwards[200:])):
        pl.from_pandas(part).cast({"g": pl.Categorical}).write_parquet(tmp_path / name)
    for source, rows in ((tmp_path, data), (tmp_path / "a.parquet", backwards[:200])):
        found, expected = (fl.smooth("y ~ g", each, groups=groups) for each in (source, rows))
        samples.assert_same_table(found.coefficients, expected.coefficients, 1e-7)


def test_an_index_of_years_is_a_column(data, tmp_path):
    indexed = data.set_axis(pd.RangeIndex(1600, 2000, name="year"))
    indexed[:150].to_parquet(tmp_path / "a.parquet")
    indexed[150:].to_parquet(tmp_path / "b.parquet")
    for source, rows in ((tmp_path, indexed), (tmp_path / "b.parquet", indexed[150:])):
        found, expected = (fl.smooth("y ~ year", each) for each in (source, rows.reset_index()))
        samples.assert_same_table(found.coefficients, expected.coefficients, 1e-7)


def test_pandas_own_types_come_back_from_arrow(data):
    data = data.assign(
        band=pd.cut(data.x, 3), month=pd.period_range("1990-01", periods=400, freq="M")
    )
    found, expected = (
        fl.smooth("y ~ band + month", each) for each in (pa.Table.from_pandas(data), data)
    )
    samples.assert_same_table(found.coefficients, expected.coefficients)


def test_a_folder_has_each_row_once(data, tmp_path):
    parts = ["a.parquet", "B.PARQUET", "000000_0", "more/c.parquet.gzip"]
    litter = ["_temporary/a.parquet", ".copies/a.parquet", ".a.parquet", "a.parquet.tmp", "a.pq~"]
    for place, name in enumerate(parts + litter):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        data[place % 4 :: 4].to_parquet(tmp_path / name)
    for name in ("README", "notes.txt", "_SUCCESS"):
        (tmp_path / name).write_text("Not data.")
    found, expected = (fl.smooth("y ~ x + g", each) for each in (tmp_path, data))
    samples.assert_same_table(found.coefficients, expected.coefficients, 1e-7)


def test_keys_in_a_folders_paths_are_columns(data, tmp_path):
    data = data.assign(
        dose=np.resize([1.125, 2.5, 10.0, None], 400).astype(float),
        ward=np.resize(["12", "a/b", "Z", "x=y", None], 400),
    )
    pq.write_to_dataset(pa.Table.from_pandas(data), tmp_path, ["dose", "ward"])
    found, expected = (fl.smooth("y ~ dose + ward", each) for each in (tmp_path, data))
    samples.assert_same_table(found.coefficients, expected.coefficients, 1e-7)
    assert found.n_dropped == 160


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.parquet", lambda t: t.drop(columns="x").to_parquet(), "has no column 'x'"),
        ("b.parquet", lambda t: t.assign(x="text").to_parquet(), "differs from the files"),
        ("b.parquet", lambda t: t.to_parquet()[:500], "is damaged"),
        ("a.parquet.old", lambda t: t.to_parquet(), "may be data or a leftover"),
    ],
)
def test_a_folders_odd_file_is_named(data, tmp_path, name, content, message):
    data.to_parquet(tmp_path / "a.parquet")
    (tmp_path / name).write_bytes(content(data))
    with pytest.raises(fl.DataError, match=f"{name}' {message}"):
        fl.smooth("y ~ x", tmp_path)
