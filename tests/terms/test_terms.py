"""Surfaces, and cyclic, monotone, fixed and selected curves; and missing values."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import flexlogit as fl
from flexlogit.engine.splines import Spline

pytestmark = pytest.mark.filterwarnings("ignore::flexlogit.FlexlogitWarning")
TERMS = "te(u, v) + s(hour, period=24) + s(z, df=3) + s(gappy, shape='increasing')"


@pytest.mark.parametrize(
    ("verb", "left", "options"),
    [
        (fl.smooth, "y ~", {"select": True}),
        (fl.smooth, "y ~", {"shrink": True, "weights": "w"}),
        (fl.smooth, "y ~ (1 | site) +", {}),
        (fl.smooth, "Surv(time, y) ~", {"groups": "site"}),
        (fl.smooth, "y ~ strata(site) +", {}),
        (fl.threshold, "y ~", {"at": "w", "breaks": 1, "draws": 99, "select": True}),
        (fl.cluster, "level ~", {"family": "gaussian", "k": 1, "select": True}),
    ],
)
def test_every_term_reaches_every_verb(rows, tmp_path, verb, left, options):
    terms = TERMS.replace(", shape='increasing'", "") if verb is fl.cluster else TERMS
    model = verb(f"{left} {terms}", rows, missing="indicator", **options)
    edf = model.smooths["edf"].droplevel(0) if verb is fl.cluster else model.smooths["edf"]
    assert model.n_rows == len(rows) and edf["te(u, v)"] > 3
    assert model.is_shrunk or edf["s(z)"] == pytest.approx(3, abs=0.05)
    model.save(tmp_path / "model.json")
    expected = model.predict(scale="link")
    np.testing.assert_allclose(fl.load(tmp_path / "model.json").predict(rows, "link"), expected)
    np.testing.assert_allclose(model.predict(rows.assign(hour=rows.hour - 48), "link"), expected)
    if verb is not fl.cluster:
        assert np.diff(model.curve("gappy", at=np.linspace(-30, 30, 999))["estimate"]).min() > -1e-9
        np.testing.assert_allclose(model.predict(scale="terms").sum(axis=1), expected, atol=1e-10)
    assert "surface" in model.plot_kinds and "te(u, v)" in model.summary()


def test_a_surface_is_the_same_either_way_round_and_in_any_units(rows):
    model = fl.smooth("y ~ te(u, v)", rows)
    other = fl.smooth("y ~ te(v, u)", rows.assign(u=1e4 * rows.u + 7))
    np.testing.assert_allclose(other.predict(), model.predict(), atol=2e-3)
    assert model.tests.loc["te(u, v)", "p_value"] < 1e-6
    table = model.surface(points=5)
    np.testing.assert_allclose(table["estimate"], model.predict(table[["u", "v"]]))
    assert "interaction" in model.report() and len(model.curves()["term"].unique()) == 2
    assert fl.compare([fl.smooth("y ~ s(u) + s(v)", rows), model])["p_value"].iloc[1] < 1e-6


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_cycle_closes_smoothly(order):
    spline = Spline(np.array([0, 0.1, 0.5, 2, 2.2, 3, 5]), order, True)
    costly, steps = spline.directions[1], 1e-3 * np.arange(-3, 4)
    assert costly.shape[1] == spline.knots.size - 2
    values = spline.basis(steps) @ costly
    at_knot = np.abs(np.diff(spline.basis(0.1 + steps) @ costly, 2 * order - 1, axis=0)).max()
    assert np.abs(np.diff(values, 2 * order - 1, axis=0)).max() < 30 * at_knot + 1e-15


def test_a_monotone_fit_is_the_constrained_maximum():
    """With next to no penalty, a broken line through every value is isotonic regression."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"dose": np.repeat(np.arange(12.0), 40)})
    data["y"] = rng.binomial(1, 0.2 + 0.04 * data.dose)
    model = fl.smooth("y ~ s(dose, order=1, lam=1e-5, shape='increasing')", data)
    means = data.groupby("dose").y.mean()
    assert not means.is_monotonic_increasing
    expected = optimize.isotonic_regression(means).x
    np.testing.assert_allclose(model.predict(means.reset_index()), expected, atol=1e-4)
    assert model.edf == pytest.approx(np.unique(expected).size, abs=0.01)


def test_a_curve_that_runs_the_other_way_is_flat(rows):
    model = fl.smooth("y ~ s(x, shape='decreasing')", rows)
    assert np.ptp(model.predict()) < 1e-3 and model.smooths["p_value"].item() > 0.99
    assert "run against the shape" in model.notes[0]
    with pytest.raises(fl.DataError, match="run against the shape"):
        fl.threshold("y ~ s(x, shape='decreasing')", rows, at="u")


def test_useless_curves_are_selected_away(rows):
    noise = pd.DataFrame(np.random.default_rng(0).random((len(rows), 7))).add_prefix("n")
    formula = "y ~ s(x) + " + " + ".join(f"s({each})" for each in noise)
    edf = fl.smooth(formula, rows.join(noise), select=True).smooths["edf"]
    assert edf.iloc[0] > 0.9 and edf.iloc[1:].median() < 0.5 and edf.min() < 0.01


def test_indicators_are_what_one_would_write_by_hand(rows):
    data = rows.assign(twin=rows.z.where(rows.gappy.notna()))
    model = fl.smooth("y ~ gappy + twin + kind", data, missing="indicator")
    by_hand = data.assign(gap=data.gappy.isna(), kind=data.kind.fillna("unknown")).fillna(0)
    expected = fl.smooth("y ~ gappy + twin + kind + gap", by_hand)
    np.testing.assert_allclose(model.predict(data), expected.predict(), atol=1e-8)
    assert 0.5 < model.validate(folds=3).auc < 0.7
    assert model.effect("gappy")["estimate"].item() > 0
    assert fl.change_test("y ~ gappy", data, at="u", missing="indicator").n_rows == len(data)
    assert fl.explore("y ~ gappy", data, missing="indicator").best.n_rows == len(data)


def test_shrinkage_has_no_baseline_and_allows_collinear_terms(rows):
    data = rows.assign(again=rows.x)
    model = fl.smooth("y ~ g + x + again", data, shrink=True)
    other = fl.smooth("y ~ C(g, 'c') + x + again", data, shrink=True)
    np.testing.assert_allclose(model.predict(), other.predict(), atol=1e-6)
    assert model.coefficients["p_value"].isna().all()
    assert model.predict(data.assign(g="new")).notna().all()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("te(u)", "two covariates"),
        ("te(u, u)", "two covariates"),
        ("te(u, v, k=99)", "at most 30"),
        ("te(u, g)", "not a number"),
        ("s(u, period=-1)", "positive"),
        ("s(u, shape='up')", "increasing"),
        ("s(u, period=1, shape='increasing')", "both"),
        ("s(hour, df=40)", "from 1 to 23"),
        ("clip(u, 1)", "lowest"),
    ],
)
def test_refusals(rows, terms, message):
    with pytest.raises(fl.FlexlogitError, match=message):
        fl.smooth(f"y ~ {terms}", rows)


@pytest.fixture(scope="module")
def deaths():
    rng, date = np.random.default_rng(0), pd.date_range("2000", periods=180, freq="MS")
    years = np.arange(180) / 12
    mean = 7 + 0.3 * np.sin(2 * np.pi * years) - 0.05 * years + 0.1 * np.maximum(years - 8, 0)
    return pd.DataFrame({"date": date, "count": rng.poisson(np.exp(mean))})


def test_a_season_is_no_part_of_a_trend(deaths):
    season, options = "s(date, period=365.25)", {"family": "poisson"}
    model = fl.threshold(f"count ~ {season}", deaths, at="date", breaks=1, **options)
    np.testing.assert_allclose(model.segments["percent_change"], [-4.9, 5.1], atol=0.4)
    both = fl.smooth(f"count ~ s(date) + {season}", deaths, **options)
    spans = [np.ptp(both.curve(each, scale="link")["estimate"]) for each in ("date", season)]
    np.testing.assert_allclose(spans, [0.4, 0.6], atol=0.04)
    assert season in both.report()
    late = both.curve(season, scale="link", range=["2010-01-01", "2011-01-01"])
    assert ((late["band_high"] - late["band_low"]) / late["std_error"]).median() > 5
