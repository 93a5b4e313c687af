import json
import pickle
from dataclasses import replace

import docx
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.special import expit

import flexlogit as fl
from flexlogit.cli import main
from flexlogit.inference.concordance import concordance
from tests import samples

pytestmark = pytest.mark.filterwarnings("ignore::flexlogit.FlexlogitWarning")
CALLS = {
    "ordinal": (fl.smooth, "grade ~ x * g + s(u)", {"family": "ordinal"}),
    "offset": (fl.smooth, "count ~ x + g + log(u)", {"family": "poisson", "offset": "o"}),
    "weights": (fl.smooth, "y ~ x + g + s(u)", {"weights": "w", "groups": "site"}),
    "mixed": (fl.smooth, "y ~ x + g + u + (1 | site)", {}),
    "threshold": (fl.threshold, "level ~ x + g", {"at": "u", "family": "gaussian"}),
    "mixture": (fl.cluster, "split ~ x + g + u", {"trials": "m", "k": 2}),
}


@pytest.fixture
def data():
    return samples.outcomes()


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_model_reaches_the_paper(name, data):
    verb, formula, options = CALLS[name]
    model, shares = (
        verb(formula, data, **options),
        data.get(options.get("weights") or options.get("trials")),
    )
    population = {"population": True} if name == "mixed" else {}
    low, high = (
        np.average(model.predict(data.assign(x=data.x + step), **population), weights=shares)
        for step in (0, 1)
    )
    assert model.effect("x")["estimate"].item() == pytest.approx(high - low, abs=1e-9)
    if low > 0:
        assert model.effect("x", "ratio")["estimate"].item() == pytest.approx(high / low)
    study = model.study(exposure="u", quantiles=3, subgroups="g, x", validate=name != "mixture")
    assert study.parts["subgroups"].index.unique(0).size == 3
    assert np.isfinite(study.parts["subgroups"]["p_interaction"].iloc[1:]).all()
    assert "p for trend" in study.summary() and "study" in json.loads(study.to_json())


def test_an_effects_error_is_the_delta_methods(data):
    for name in ("ordinal", "mixture"):
        verb, formula, options = CALLS[name]
        model = verb(formula, data, **options)
        values, found = model.estimates.values, model.effect("g").iloc[0]
        moved = (
            replace(model, estimates=replace(model.estimates, values=values + step))
            for step in 1e-6 * np.eye(values.size)
        )
        slopes = [
            (each.effect("g")["estimate"].iloc[0] - found["estimate"]) / 1e-6 for each in moved
        ]
        error = np.sqrt(slopes @ model.estimates.covariance @ slopes)
        assert found["std_error"] == pytest.approx(error, rel=1e-3)


def test_aggregated_and_expanded_rows_agree(data):
    expanded = data.loc[data.index.repeat(data.w)]
    first, second = fl.smooth("y ~ u + g", data, freq_weights="w"), fl.smooth("y ~ u + g", expanded)
    for figure in (
        lambda model: model.effect("u", per="iqr"),
        lambda model: fl.table(model, quantiles=4, formatted=False),
        lambda model: model.subgroups("hidden"),
        lambda model: model.validate(data if model is first else expanded).metrics,
    ):
        samples.assert_same_table(figure(first), figure(second))


def test_tests_do_not_depend_on_baselines_or_origins(data):
    first = fl.smooth("y ~ x * g", data).tests
    second = fl.smooth('y ~ x * C(g, ref="c")', data.assign(x=data.x + 50)).tests
    np.testing.assert_allclose(first, second, 1e-6)


def test_compare_uses_common_rows_and_says_when_no_test_holds(data):
    data.loc[:49, "u"] = np.nan
    small, large = fl.smooth("y ~ x", data), fl.smooth("y ~ x + u", data)
    table = fl.compare([small, large, fl.smooth("y ~ x + s(u)", data), fl.smooth("y ~ g", data)])
    assert list(table["n"]) == [350] * 4
    assert table["loglik"].iloc[0] == pytest.approx(fl.smooth("y ~ x", data[50:]).loglik)
    assert list(table["test"].str[:10]) == ["", "likelihood", "restricted", "none: neit"]
    kink = fl.threshold("y ~ x", data, at="u")
    assert fl.compare([large, kink])["p_value"].iloc[1] == kink.p_value
    with pytest.raises(fl.DataError, match="same outcome"):
        fl.compare([small, fl.smooth("hidden ~ x", data)])


def test_landmarks_of_a_parabola():
    x = np.linspace(1, 9, 2000)
    rows = pd.DataFrame({"x": x, "y": np.random.default_rng(0).normal((x - 4) ** 2)})
    model = fl.smooth("y ~ x + x^2", rows, family="gaussian")
    c, b, a = model.coefficients["estimate"]
    nadir = model.nadir()
    assert nadir["estimate"] == pytest.approx(-b / 2 / a, abs=1e-3)
    assert nadir["ci_low"] < 4 < nadir["ci_high"] < 4.1 and model.peak()["inside"] == 0
    np.testing.assert_allclose(
        model.value_at(4)["estimate"], np.sort(np.roots([a, b, c - 4])), 1e-6
    )
    assert model.curve(reference="nadir")["estimate"].min() == pytest.approx(0, abs=1e-6)
    with pytest.raises(fl.OptionError, match="never reaches"):
        model.value_at(-5)


def test_references_are_in_the_columns_own_units(data):
    model = fl.smooth("y ~ s(log(u)) + s(x)", data)
    assert model.curve("u", 0.5, at=[0.5])["estimate"].item() == 1
    ones = model.curves({"u": 0.25}).query("estimate == 1")
    np.testing.assert_allclose(ones["at"], [0.25, data.x.median()])
    slope = model.curve("u", scale="response", derivative=True, at=[0.6])["estimate"].item()
    ends = model.predict(model.typical.loc[[0, 0]].assign(u=[0.5999, 0.6001]))
    assert slope == pytest.approx(np.diff(ends).item() / 0.0002, rel=1e-4)
    with pytest.raises(fl.OptionError, match="undefined"):
        model.effect("u", values=[-1, 0.5])


def test_a_far_value_moves_neither_the_reference_nor_the_axes():
    rng = np.random.default_rng(31)
    x = rng.uniform(size=400)
    rows = pd.DataFrame({"x": np.append(1e6, x[1:]), "y": rng.normal(np.cos(7 * x), 0.3)})
    model = fl.smooth("y ~ s(x)", rows, family="gaussian")
    assert model.curve(at=[0.1, 0.45])["estimate"].abs().max() < 2.5
    assert (model.curve()["x"] <= 1).mean() > 0.6
    ax = model.plot()
    assert ax.get_xlim()[1] <= 1 and np.ptp(ax.get_ylim()) < 5
    pyplot.close("all")


def test_many_curves_are_all_drawn_under_one_legend():
    rows = pd.DataFrame(np.random.default_rng(1).normal(size=(300, 14))).add_prefix("x")
    model = fl.smooth("x13 ~ " + " + ".join(f"s(x{i})" for i in range(13)), rows, family="gaussian")
    axes = model.plot(labels={"x12": "The last"})
    assert axes[12].get_xlabel() == "The last" and "x12" in model.to_dict()["finding"][12]
    assert len(axes[0].figure.legends) == 1 and not any(each.get_legend() for each in axes)
    pyplot.close("all")


def test_the_difference_between_two_groups_curves(data):
    rng = np.random.default_rng(2)
    data["level"] = rng.normal(
        np.sin(5 * data.u) + (data.g == "b") + (data.g == "c") * 2 * data.u, 0.3
    )
    model = fl.smooth("level ~ g + s(u, by=g)", data, family="gaussian")
    raised, tilted = (model.curve_difference(levels=("a", each), at=[0.2, 0.8]) for each in "bc")
    rows = pd.DataFrame({"u": [0.2, 0.8]})
    gap = model.predict(rows.assign(g="c")) - model.predict(rows.assign(g="a"))
    np.testing.assert_allclose(tilted["estimate"], gap)
    assert raised["p_value"][0] < 1e-6 < 0.01 < raised["p_interaction"][0]
    assert tilted["p_interaction"][0] < 1e-6


def test_concordance_by_brute_force():
    rng = np.random.default_rng(3)
    y, score, w = rng.integers(5, size=60), rng.integers(8, size=60), rng.uniform(1, 2, 60)
    exact = rng.random(60) < 0.7
    is_lower = (y[:, None] < y) | ((y[:, None] == y) & ~exact)
    pairs = np.outer(w * exact, w) * is_lower
    expected = (pairs * (1 + np.sign(score - score[:, None])) / 2).sum() / pairs.sum()
    found, influence = concordance(y, score, w, exact)
    assert found == pytest.approx(expected)
    moved = concordance(y, score, w + 1e-6 * (np.arange(60) == 7), exact)[0]
    assert influence[7] == pytest.approx((moved - found) / 1e-6, rel=1e-3)


def test_cross_validation_keeps_groups_whole():
    """Each person's rows are copies, so a fold that split them would see its own answers."""
    rng = np.random.default_rng(4)
    people = (
        pd.DataFrame(rng.normal(size=(80, 15))).add_prefix("x").assign(y=rng.integers(2, size=80))
    )
    rows = people.loc[people.index.repeat(8)].reset_index(names="person")
    leaky, whole = (
        fl.smooth("y ~ . - person", rows, **given).validate().auc
        for given in ({}, {"groups": "person"})
    )
    assert whole < 0.6 < 0.68 < leaky


def test_users_text_stays_text_in_every_kind_of_table(data, tmp_path):
    data["g"] = data.g.map({"a": "=1+1", "b": r"\input{x}_50%", "c": "<b>|[x](y)"})
    model = fl.smooth("y ~ g + x", data)
    for suffix in ("docx", "tex", "md", "csv"):
        table = fl.table(model, path=tmp_path / f"t.{suffix}")
    cells = [
        [c.text for c in row.cells] for row in docx.Document(tmp_path / "t.docx").tables[0].rows
    ]
    assert [row[2:] for row in cells[1:]] == table.to_numpy().tolist()
    assert r"\textbackslash input\{x\}\_50\%" in (tmp_path / "t.tex").read_text("utf-8")
    assert r"\<b\>\|\[x\](y)" in (tmp_path / "t.md").read_text("utf-8")
    assert "'=1+1" in (tmp_path / "t.csv").read_text("utf-8")


def test_small_effects_and_dates_are_readable():
    rng = np.random.default_rng(5)
    days, income = rng.integers(3650, size=3000), rng.normal(5e4, 1e4, 3000)
    rows = pd.DataFrame(
        {"day": pd.Timestamp("2010") + pd.to_timedelta(days, "D"), "income": income}
    )
    model = fl.smooth(
        "y ~ day + income", rows.assign(y=rng.random(3000) < expit(days / 2000 - income / 4e4))
    )
    assert "day, per year" in model.summary() and f"{model.n_events:,} events" in model.summary()
    cells = fl.table(model, crude=False).iloc[:, 1]
    assert cells["day", "per year"].startswith("1.") and cells["income", "per 1"].startswith(
        "0.9999"
    )


def test_the_data_stay_as_they_were_and_out_of_a_pickle(data, tmp_path):
    model = fl.smooth("y ~ x", data.assign(name="Private"))
    assert b"Private" not in pickle.dumps(model)
    with pytest.raises(fl.DataError, match="own data"):
        pickle.loads(pickle.dumps(model)).subgroups("g")
    model = fl.smooth("y ~ x", data)
    before = model.subgroups("g")
    data["x"] = 0.0
    samples.assert_same_table(model.subgroups("g"), before)
    samples.mixed().to_csv(path := tmp_path / "rows.csv")
    model = fl.smooth("y ~ x", path)
    samples.mixed(seed=1).to_csv(path)
    with pytest.raises(fl.DataError, match="has changed"):
        model.subgroups("g")


def test_one_command_gives_the_same_report(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data.to_csv("rows.csv", index=False)
    flags = "--quantiles 3 --threshold --subgroups g --reference nadir --exposure u --labels u=Dose"
    outputs = "--report r.html --table t.md --figure f.svg"
    main(
        [
            "smooth",
            "rows.csv",
            "y ~ s(u) + x",
            *flags.split(),
            *outputs.split(),
            "--compare",
            "y ~ u",
        ]
    )
    options = {"quantiles": 3, "threshold": True, "subgroups": "g", "reference": "nadir"}
    page = fl.smooth("y ~ s(u) + x", "rows.csv").report(
        exposure="u", labels={"u": "Dose"}, compare="y ~ u", **options
    )
    assert page == (tmp_path / "r.html").read_text("utf-8")
    assert (tmp_path / "f-subgroups.svg").exists() and "Dose" in (tmp_path / "t.md").read_text(
        "utf-8"
    )
    imputed = str(samples.REFERENCE / "data" / "imputed.csv")
    main(
        [
            "smooth",
            imputed,
            "depressed ~ s(bmi) + sex",
            "--imputation",
            ".imp",
            "--subgroups",
            "sex",
        ]
    )
    assert "5 imputations were pooled" in capsys.readouterr().out


def test_pooling_copies_changes_nothing(data):
    model = fl.threshold("y ~ s(x)", data, at="u", breaks=1)
    pooled = fl.pool([model] * 3)
    samples.assert_same_table(pooled.curve("x"), model.curve("x"), 1e-3)
    assert pooled.thresholds["location"].item() == pytest.approx(model.location)
    assert pooled.tests["p_value"].iloc[-1] == pytest.approx(model.p_value)


def test_filled_values_are_not_counted_as_seen():
    loans = fl.datasets.load("credit")
    model = fl.smooth("status ~ s(income) + home + age", loans, missing="indicator")
    found = fl.table(model, ["income", "home"], quantiles=3, formatted=False).loc["Crude"]
    thirds = pd.qcut(loans.income, 3).value_counts(sort=False)
    assert list(found.loc["income", "n"][:4]) == [*thirds, loans.income.isna().sum()]
    assert found.loc[("home", "owner"), "n"] == loans.home.eq("owner").sum()
    quartiles = loans.income.quantile([0.25, 0.75])
    assert model.effect("income", per="iqr").index[0] == "{1:g} vs {0:g}".format(*quartiles)
    assert model.subgroups("assets > 0", "age")["n"].iloc[1:].sum() == loans.assets.count()


def test_a_study_speaks_in_its_labels_and_names_only_the_adjusters():
    eyes, words = fl.datasets.load("wesdr"), {"dur": "the dur of diabetes"}
    study = fl.smooth("ret ~ gly + s(dur)", eyes).study(exposure="dur", labels=words)
    assert "association with the dur of diabetes is" in " ".join(study.summary().split())
    assert "the the" not in study.summary() and "Adjusted: adjusted for gly." in study.notes


def test_a_summary_along_dates_gives_its_slopes_per_year():
    years = np.arange(120) / 12
    rise = np.maximum(years - 5, 0) * 3 + np.random.default_rng(0).normal(0, 0.01, 120)
    data = pd.DataFrame({"day": pd.date_range("2010", periods=120, freq="MS"), "y": rise})
    text = " ".join(fl.threshold("y ~ day", data, "day", family="gaussian").summary().split())
    assert "The slope per year is" in text and "and 3.00 above" in text and "per day" not in text
