"""Stata, SPSS and SAS files, and times in workbooks."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

import flexlogit as fl
from flexlogit.tables.columns import read_column
from flexlogit.tables.files import open_table
from flexlogit.tables.table import Wanted
from tests.samples import assert_same_table

WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}


def column(path):
    return read_column(open_table(path, Wanted(("t",)), {}), "t")


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("labels", [("Died", "Survived"), ("Smoker", "Non-smoker")])
def test_a_labelled_outcome_keeps_the_meaning_of_its_codes(data, tmp_path, suffix, labels):
    path, data = tmp_path / f"f.{suffix}", data[["y", "x"]]
    WRITERS[suffix](data, path, variable_value_labels={"y": dict(enumerate(labels))})
    for formula, options in [
        ("y ~ x", {}),
        ("y ~ x", {"event": 1}),
        ("y ~ x", {"event": 0}),
        ("I(y == 1) ~ x", {}),
        ("y ~ x", {"family": "gaussian"}),
    ]:
        found, expected = (fl.smooth(formula, each, **options) for each in (path, data))
        assert_same_table(found.coefficients, expected.coefficients)
    assert fl.smooth("y ~ x", path).event == labels[1]
    assert fl.smooth("y ~ x", path, event=labels[0]).event == labels[0]


def test_statas_labelled_missing_values_are_missing(data, tmp_path):
    pyreadstat.write_dta(
        data[["y", "x"]].assign(smoke=[1, 2, 1, "d"] * 100),
        tmp_path / "f.dta",
        variable_value_labels={"smoke": {1: "yes", 2: "no", "d": "don't know"}},
        missing_user_values={"smoke": ["d"]},
    )
    assert fl.smooth("y ~ x", tmp_path / "f.dta").n_rows == 400
    model = fl.smooth("y ~ smoke", tmp_path / "f.dta")
    assert (model.n_rows, model.coefficients.index[1]) == (300, "smoke[T.no]")


@pytest.mark.parametrize(
    ("suffix", "form", "stored", "meant"),
    [
        ("dta", "%td", 21915, "2020-01-01"),
        ("dta", "%tdnn/dd/CCYY", 21915, "2020-01-01"),
        ("dta", "%tcDDmonCCYY_HH:MM", 21915.5 * 864e5, "2020-01-01 12:00"),
        ("dta", "%tm", 722, "2020-03-01"),
        ("dta", "%tq", 241, "2020-04-01"),
        ("dta", "%tw", 3121, "2020-01-08"),
        ("dta", "%tcHH:MM", 216e5, 0.25),
        ("dta", "%ty", 2020, 2020),
        ("sav", "TIME8", 36 * 3600, 1.5),
        ("sav", "MOYR8", 13797216000, "2020-01-01"),
        ("xpt", "DTDATE9", 21915 * 86400, "2020-01-01"),
        ("xpt", "YYMMDD10", 21915, "2020-01-01"),
        ("xpt", "TIME8", 36 * 3600, 1.5),
        ("xpt", "DATEGRP", 3, 3),
    ],
)
def test_times_are_known_by_their_formats(tmp_path, suffix, form, stored, meant):
    path = tmp_path / f"f.{suffix}"
    WRITERS[suffix](
        pd.DataFrame({"t": [np.nan, stored], "y": 1}), path, variable_format={"t": form}
    )
    found, is_date = column(path), isinstance(meant, str)
    days = pd.Timestamp(meant).timestamp() / 86400 if is_date else meant
    np.testing.assert_array_equal(found.values, [np.nan, days])
    assert found.is_date == is_date


@pytest.mark.parametrize("gap", [None, "NA"])
def test_a_workbooks_durations_pass_24_hours(tmp_path, gap):
    book = openpyxl.Workbook()
    for cell in ("t", datetime.time(6), gap, datetime.timedelta(hours=36)):
        book.active.append([cell, "y"])
    book.save(tmp_path / "f.xlsx")
    np.testing.assert_array_equal(column(tmp_path / "f.xlsx").values, [0.25, np.nan, 1.5])


def test_only_text_in_use_needs_a_transport_files_encoding(data, tmp_path):
    path, table = tmp_path / "f.xpt", data[["y", "x"]].assign(unit=["~g/L", "mg/L"] * 200)
    pyreadstat.write_xport(table, path, column_labels={"x": "Ferritin (~g/L)"})
    path.write_bytes(path.read_bytes().replace(b"~g/L", b"\xb5g/L"))
    assert_same_table(fl.smooth("y ~ x", path).coefficients, fl.smooth("y ~ x", table).coefficients)
    with pytest.raises(fl.DataError, match="encoding="):
        fl.smooth("y ~ unit", path)
    assert "unit[T.µg/L]" in fl.smooth("y ~ unit", path, encoding="cp1252").coefficients.index
