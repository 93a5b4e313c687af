"""Scoring outside Python: in SQL, and on files of any size."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from flexlogit.cli import main
from flexlogit.tables import blocks

pytestmark = pytest.mark.filterwarnings("ignore::flexlogit.FlexlogitWarning")
ODD = 'a "b`; DROP TABLE t --'


def queried(model, dialect, data):
    query = f"SELECT {model.to_sql(dialect)} FROM t"
    with closing(duckdb.connect() if dialect == "duckdb" else sqlite3.connect(":memory:")) as base:
        if dialect == "duckdb":
            base.register("t", data)
        else:
            data.to_sql("t", base, index=False)
        return np.array(base.execute(query).fetchall(), dtype=float).ravel()


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
@pytest.mark.parametrize(
    ("verb", "formula", "options"),
    [
        (fl.smooth, "y ~ te(u, v, k=4) + s(hour, period=24) + s(day) + gappy + kind", {}),
        (
            fl.smooth,
            "y ~ s(log(clip(w, 1.1, 1.9)), by=g) + s(gappy) + kind + C(site)",
            {"shrink": True, "missing": "indicator"},
        ),
        (
            fl.smooth,
            "level ~ poly(x, 2) * g + I(u > 0.5 & g == 'a') + s(z, by=v, order=1) + offset(-w^2)",
            {"family": "gaussian"},
        ),
        (
            fl.smooth,
            'y ~ `a "b``; DROP TABLE t --` + C(flag) + (1 + x | site)',
            {"link": "cloglog"},
        ),
        (fl.threshold, "y ~ u", {"at": "x", "breaks": 1, "draws": 99, "by": "g"}),
        (
            fl.threshold,
            "y ~ u",
            {"at": "x", "shape": "step_slope", "location": 0, "effect_of": "v"},
        ),
    ],
)
def test_sql_equals_predict(rows, dialect, verb, formula, options):
    data = rows.assign(**{ODD: rows.z, "flag": rows.z > 0.3})
    model = verb(formula, data, **options)
    new = data.head(60).assign(u=3 * data.u - 1, hour=data.hour * 7.5 - 40, site=data.site + 5)
    if model.is_shrunk:
        new = new.assign(g=new.g.replace("c", "d").str.upper(), w=new.w.where(new.x > 0))
    expected = model.predict(new)
    assert expected.nunique() > 20
    np.testing.assert_allclose(queried(model, dialect, new), expected, rtol=1e-9, atol=1e-12)


def test_terms_are_centred_and_ranked(rows, tmp_path):
    model = fl.smooth("y ~ z + g + s(x)", rows)
    terms = model.predict(scale="terms")
    np.testing.assert_allclose(terms.iloc[:, 1:].mean(), 0, atol=1e-12)
    np.testing.assert_allclose(model.importance, terms.std(ddof=0)[model.importance.index])
    assert model.importance.index[0] == "s(x)"
    model.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(fl.load(tmp_path / "model.json").predict(rows, "terms"), terms)


@pytest.mark.parametrize("source", ["rows.csv", "rows.parquet"])
@pytest.mark.parametrize("target", ["out.csv", "out.parquet"])
def test_a_file_in_blocks_is_scored_as_a_whole(rows, tmp_path, monkeypatch, source, target):
    monkeypatch.chdir(tmp_path)
    data = rows[["gappy", "g", "y"]].assign(remark='two\nlines, "é"')
    data.to_csv("rows.csv", sep=";", decimal=",", index=False, encoding="cp1252")
    data.to_parquet("rows.parquet")
    main(
        [
            "smooth",
            source,
            "y ~ g + s(gappy)",
            "--missing",
            "indicator",
            "--save",
            "m.json",
            "--sql",
            "m.sql",
        ]
    )
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3_000)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 170)
    main(["predict", "m.json", source, "--output", target])
    found = pd.read_csv(target) if target.endswith("csv") else pd.read_parquet(target)
    np.testing.assert_allclose(found["estimate"], fl.load("m.json").predict(data))
    assert found["remark"].eq(data["remark"]).all()
    assert (tmp_path / "m.sql").read_text().strip() == fl.load("m.json").to_sql()


def test_a_late_fault_names_its_line_and_leaves_no_file(rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fl.smooth("y ~ x + g", rows).save("m.json")
    rows[["x", "g"]].assign(g=rows.g.mask(rows.index == 500, "new")).to_csv("rows.csv", index=False)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3_000)
    with pytest.raises(SystemExit):
        main(["predict", "m.json", "rows.csv", "--output", "out.csv"])
    assert "line 502" in capsys.readouterr().err and not list(tmp_path.glob("*out.csv*"))
