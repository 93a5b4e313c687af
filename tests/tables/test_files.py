import io
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import flexlogit as fl
from tests import samples

FORMULA = "ill ~ größe + dose + smoker"


@pytest.fixture
def table():
    data = samples.mixed(80)
    columns = {
        "ill": data.y,
        "größe": data.x.round(2),
        "dose": (data.u * 9000).round(),
        "smoker": np.where(data.g == "a", "Yes", "None"),
    }
    return pd.DataFrame(columns).assign(remark="a, b; c")


def fitted(data, **options):
    return fl.smooth(FORMULA, data, **options).coefficients


SAVED = {
    "plain": lambda t: t.to_csv(index=False).encode(),
    "tabs in UTF-16": lambda t: t.to_csv(index=False, sep="\t").encode("utf-16"),
    "byte-order mark": lambda t: t.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "German": lambda t: t.to_csv(index=False, sep=";", decimal=",").encode("cp1252"),
    "quoted commas": lambda t: t.to_csv(index=False, decimal=",").encode(),
    "thousands": lambda t: t.assign(dose=t.dose.map("{:,.0f}".format)).to_csv(index=False).encode(),
    "decomposed accents": lambda t: unicodedata.normalize("NFD", t.to_csv(index=False)).encode(),
    "title": lambda t: ("Survey of ill, by dose\n\n" + t.to_csv(index=False)).encode(),
    "title, and CR": lambda t: ("Survey\n\n" + t.to_csv()).replace("\n", "\r").encode(),
    "empty first cells, and CR": lambda t: (
        t.set_axis([""] * 80).to_csv(lineterminator="\r").encode()
    ),
    "title of two lines": lambda t: ('"Survey\nof 2024"\n' + t.to_csv()).encode(),
    "row names from R": lambda t: t.to_csv(sep=" ", index_label=False, quoting=2).encode(),
    "cells of several lines": lambda t: (
        t.assign(remark=np.resize(["a,\nb", "\n1, 2\n", 'a "b"\n\nc', ","], 80)).to_csv().encode()
    ),
    "8,000 columns": lambda t: (
        t.join(pd.DataFrame(np.full((80, 8000), 1 / 3)).add_prefix("v")).to_csv().encode()
    ),
    "padded with NUL": lambda t: t.to_csv().replace("Yes", "Yes\0", 5).encode(),
    "blank rows": lambda t: t.to_csv(index=False).replace("\n", "\n\n,,,,\n", 9).encode(),
    "spaces and capitals": lambda t: (
        t.rename(columns=lambda name: f" {name.title()} ").to_csv(index=False).encode()
    ),
    "spellings": lambda t: (
        t.assign(smoker=t.smoker.mask(t.index % 5 == 0, t.smoker.str.lower() + " "))
        .to_csv(index=False)
        .encode()
    ),
    "missing marks": lambda t: (
        t.to_csv(index=False) + "1,NA,5,Yes,\n0,1,n/a,Yes,\n1,-,.,Yes,\n0,1,5,NULL,\n"
    ).encode(),
    "rubbish elsewhere": lambda t: (
        t.assign(remark=np.resize(["<5", "Total", "1,5", ""], 80)).to_csv(index=False).encode()
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_files_as_people_save_them(table, tmp_path, name):
    (tmp_path / "f.csv").write_bytes(SAVED[name](table))
    samples.assert_same_table(fitted(tmp_path / "f.csv"), fitted(table), 1e-9)


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(
    "cells",
    [
        {(5, "remark"): '"', (60, "remark"): '"'},
        {(5, "before"): '"', (6, "before"): '"', (79, "before"): '"'},
        {(5, "before"): '"', (5, "also"): '"'},
        {(5, "remark"): '"no closing quote', (60, "before"): '5" nail'},
    ],
)
def test_stray_quotes_swallow_no_rows_or_cells(table, tmp_path, separator, cells):
    typed = pd.DataFrame({"before": "ok", "also": "ok"}, table.index).join(
        table.assign(remark="ok")
    )
    for place, text in cells.items():
        typed.loc[place] = text
    rows = [typed.columns, *typed.astype(str).to_numpy()]
    (tmp_path / "f.txt").write_text("\n".join(map(separator.join, rows)), encoding="utf-8")
    samples.assert_same_table(fitted(tmp_path / "f.txt"), fitted(table), 1e-9)


def test_ditto_marks_in_a_table_without_numbers(tmp_path):
    (tmp_path / "f.csv").write_text('y,g,note\nno,a,"\nyes,b,ok\nyes,a,"\nno,b,ok\n')
    assert fl.smooth("y ~ g", tmp_path / "f.csv").n_rows == 4


def test_leading_zeros_cost_no_digits(table, tmp_path):
    table = table.assign(dose=table.dose * 1.2345e-19)
    table.to_csv(tmp_path / "f.csv", float_format="%.32f")
    np.testing.assert_allclose(fitted(tmp_path / "f.csv"), fitted(table), 1e-8)


def test_standard_input(table, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED["German"](table))))
    model = fl.smooth(FORMULA, "-")
    samples.assert_same_table(model.coefficients, fitted(table))
    assert "separated by semicolons" in model.summary()


def ods_cell(value):
    if isinstance(value, str):
        text = f"<text:p>{value}</text:p>"
        return f'<table:table-cell office:value-type="string">{text}</table:table-cell>'
    return f'<table:table-cell office:value-type="float" office:value="{value}"/>'


def write_ods(table, path):
    """The least that a reader needs, since pandas would want another library for this."""
    rows = [table.columns, *table.itertuples(index=False)]
    xml = "".join(f"<table:table-row>{''.join(map(ods_cell, r))}</table:table-row>" for r in rows)
    xml = f'<table:table table:name="data">{xml}</table:table>'
    for tag in ("spreadsheet", "body", "document-content"):
        xml = f"<office:{tag}>{xml}</office:{tag}>"
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", xml)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "ods", "dta", "sav", "por", "xpt"])
def test_other_formats(table, tmp_path, suffix):
    table, path = table.rename(columns={"größe": "size"}), tmp_path / f"f.{suffix}"
    labels = {"ill": {0: "well", 1: "sick"}}
    writers = {
        "parquet": table.to_parquet,
        "xlsx": lambda p: table.to_excel(p, index=False, startrow=2, startcol=1),
        "ods": lambda p: write_ods(table, p),
        "dta": lambda p: pyreadstat.write_dta(table, p, variable_value_labels=labels),
        "por": lambda p: pyreadstat.write_por(table, p),
        "sav": lambda p: pyreadstat.write_sav(table, p),
        "xpt": lambda p: pyreadstat.write_xport(table, p),
    }
    writers[suffix](path)
    formula = "ill ~ size + dose + smoker"
    expected = fl.smooth(formula, table).coefficients
    samples.assert_same_table(fl.smooth(formula, path).coefficients, expected)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(fl.DataError, match="damaged"):
        fl.smooth(formula, path)


def test_a_workbook_with_numbers_stored_as_text(table, tmp_path):
    texts = {
        "größe": table["größe"].map(lambda x: str(x).replace(".", ",")),
        "dose": table.dose.map(lambda x: f"{x:,.0f}".replace(",", ".")),
    }
    table.assign(**texts).to_excel(tmp_path / "f.xlsx")
    samples.assert_same_table(fitted(tmp_path / "f.xlsx"), fitted(table))


def test_two_fitting_sheets_need_a_choice(table, tmp_path):
    with pd.ExcelWriter(tmp_path / "f.xlsx") as book:
        table[:50].to_excel(book, sheet_name="first")
        table.to_excel(book, sheet_name="second")
    with pytest.raises(fl.DataError, match=r"'first', 'second'.*sheet="):
        fitted(tmp_path / "f.xlsx")
    for sheet in ("second", 2):
        samples.assert_same_table(fitted(tmp_path / "f.xlsx", sheet=sheet), fitted(table))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("1,<5,3,Yes,", "'größe', line 82, holds '<5'"),
        ("1,2,Total,Yes,", "'dose', line 82, holds 'Total'"),
        ("1,2,5,3,Yes,x", "line 82 has more cells"),
        ("1,2,5,3,Yes,x,y,z", "line 82 has more cells"),
        ('1,2,3,"Yes,', "unclosed quote in line 82"),
    ],
)
def test_bad_cells_are_named(table, tmp_path, last, message):
    (tmp_path / "f.csv").write_text(table.to_csv(index=False) + last + "\n", encoding="utf-8")
    with pytest.raises(fl.DataError, match=message):
        fitted(tmp_path / "f.csv")


WARDS = "ward;y;x\nA;3;2,5\nB;4;3\nC;2;4\nD;5;1,5\n"


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ . - ward"])
@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ("Total;14;11", "sum"),
        ("Total;14;2,75", "sum"),
        (";14;11", "sum"),
        ("Razem;14;11,0", "sum"),
        ("Total;14;11\n\nSource: a survey;;", "sum"),
        ("Mean;3,5;2,75", "mean"),
    ],
)
def test_rows_of_totals_are_refused(tmp_path, formula, ending, kind):
    (tmp_path / "f.csv").write_text(WARDS + ending)
    with pytest.raises(fl.DataError, match=f"line 6 holds the {kind} of column"):
        fl.smooth(formula, tmp_path / "f.csv", family="gaussian")


@pytest.mark.parametrize(
    "ending",
    ["E;14;6", "E;100;200", "E;3,5;2,75", "Mean Street;4;2,75", "Average;1;1\nAverage;15;3"],
)
def test_a_last_row_that_only_resembles_totals_is_data(tmp_path, ending):
    (tmp_path / "f.csv").write_text(WARDS + ending)
    assert fl.smooth("y ~ x", tmp_path / "f.csv", family="gaussian").n_rows > 4


@pytest.mark.parametrize(
    "text",
    ["y\tx\n1\t1.200\n4\t950\n2\t3.671\n", "y\tx\tz\n1\t1.200\t1,5\n4\t2.950\t2,25\n2\t3.671\t3\n"],
)
def test_thousands_marks_between_tabs_are_not_taken_for_points(tmp_path, text):
    (tmp_path / "f.tsv").write_text(text)
    with pytest.raises(fl.DataError, match=r"1.2 or 1200"):
        fl.smooth("y ~ x", tmp_path / "f.tsv", family="gaussian")


def test_prediction_doubts_a_point_after_a_fit_with_decimal_commas(tmp_path):
    (tmp_path / "f.csv").write_text(WARDS)
    (tmp_path / "new.tsv").write_text("x\tz\n1.100\t1\n")
    fl.smooth("y ~ x", tmp_path / "f.csv", family="gaussian").save(tmp_path / "model.json")
    model = fl.load(tmp_path / "model.json")
    for new in (tmp_path / "new.tsv", {"x": ["1.100"]}):
        with pytest.raises(fl.DataError, match=r"1.1 or 1100"):
            model.predict(new)
        assert model.predict(new, decimal=",")[0] == model.predict({"x": [1100]})[0]
    assert model.predict({"x": ["1.25"]})[0] == model.predict({"x": [1.25]})[0]


def test_ambiguous_numbers_need_an_option(tmp_path):
    (tmp_path / "f.csv").write_text("y;x\n1;1.200\n4;2.100\n2;950\n5;3.500\n")
    with pytest.raises(fl.DataError, match=r"1.2 or 1200.*decimal="):
        fl.smooth("y ~ x", tmp_path / "f.csv", family="gaussian")
    model = fl.smooth("y ~ x", tmp_path / "f.csv", family="gaussian", decimal=",")
    slope = model.coefficients.loc["x", "estimate"]
    assert slope == pytest.approx(np.polyfit([1200, 2100, 950, 3500], [1, 4, 2, 5], 1)[0])


def dated(tmp_path, days, spelling):
    steps = np.arange(len(days))
    table = pd.DataFrame({"day": days.strftime(spelling), "y": 5.0 * (steps > 6) + np.sin(steps)})
    table.to_csv(tmp_path / "f.csv", index=False)
    return tmp_path / "f.csv"


def day_of_change(data, **options):
    return fl.change_test("y ~ 1", data, at="day", family="gaussian", **options).location


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%S"],
)
def test_date_spellings(tmp_path, spelling):
    path = dated(tmp_path, pd.date_range("2021-03-01", periods=20), spelling)
    assert day_of_change(path) == pd.Timestamp("2021-03-07")


def test_ambiguous_dates_need_an_option(tmp_path):
    path = dated(tmp_path, pd.date_range("2021-01-01", periods=20, freq="MS"), "%d/%m/%Y")
    with pytest.raises(fl.DataError, match=r"line 3.*dayfirst"):
        day_of_change(path)
    assert day_of_change(path, dayfirst=True) == pd.Timestamp("2021-07-01")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"y,x\n", "no rows"),
        (bytes(range(256)) * 9, "not a text file"),
        (b"y,x,x\n1,2,3\n", "2 columns are named"),
    ],
)
def test_unusable_files(tmp_path, content, message):
    (tmp_path / "f.csv").write_bytes(content)
    with pytest.raises(fl.DataError, match=message):
        fl.smooth("y ~ x", tmp_path / "f.csv")


def test_codes_compared_with_text_or_named_as_factors_stay_text(table, tmp_path):
    table = table.assign(code=np.resize(["01", "02", "1,3"], 80), dose=(table.dose + 1001) / 1000)
    table.assign(dose=table.dose.map("{:.3f}".format)).to_csv(tmp_path / "f.csv")
    for formula in ("ill ~ dose + I(code == '01')", "ill ~ dose + C(code)"):
        model = fl.smooth(formula, table)
        np.testing.assert_allclose(model.predict(tmp_path / "f.csv"), model.predict(table))
        from_file = fl.smooth(formula, tmp_path / "f.csv")
        samples.assert_same_table(from_file.coefficients, model.coefficients)


def test_time_zones_keep_the_local_clock(tmp_path):
    hours = pd.date_range("2021-03-01", periods=20, freq="h", tz="Asia/Tokyo")
    path = dated(tmp_path, hours, "%Y-%m-%d %H:%M:%S%z")
    for data in (path, pd.read_csv(path).assign(day=hours)):
        assert day_of_change(data) == pd.Timestamp("2021-03-01 06:00")
