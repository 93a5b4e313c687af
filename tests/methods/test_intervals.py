"""Standard errors, bands and a threshold's interval, against answers found in other ways."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import flexlogit as fl
from flexlogit.results.paper.traces import Trace
from tests import samples

SANDWICHES = json.loads((samples.REFERENCE / "sandwich.json").read_text())


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC3"])
@pytest.mark.parametrize("case", SANDWICHES, ids=lambda case: case["name"])
def test_robust_errors_equal_those_of_r(case, cov_type):
    model = fl.smooth(**samples.case_arguments(case), cov_type=cov_type)
    found = model.coefficients["std_error"].to_dict()
    assert found == pytest.approx(case["se"][cov_type], rel=1e-6)


@pytest.mark.parametrize(
    ("formula", "family", "rows"),
    [
        ("y ~ x + s(u)", "binomial", 400),
        ("y ~ x + s(u, lam=0.0001)", "binomial", 400),
        ("level ~ x + s(u)", "gaussian", 25),
    ],
)
def test_the_bands_multiplier_against_simulation(formula, family, rows):
    data, rng, draws = samples.mixed(rows), np.random.default_rng(0), 40_000
    model = fl.smooth(formula, data, family=family, cov_type="model")
    grid = np.linspace(data.u.min(), data.u.max(), 150)
    kind = model.band_kind(model.variable_named("u"), 0)
    (path,) = Trace([model], None, "link").derived(grid, kind)
    values, vectors = np.linalg.eigh(path.covariance / np.outer(path.std_errors, path.std_errors))
    errors = rng.normal(size=(draws, grid.size)) * np.sqrt(np.maximum(values, 0)) @ vectors.T
    maxima = np.abs(errors).max(axis=1)
    if family == "gaussian":
        maxima /= np.sqrt(rng.chisquare(rows - model.edf, draws) / (rows - model.edf))
    for level in (0.9, 0.95, 0.99):
        curve = model.curve(scale="link", at=grid, level=level)
        ends = curve[["band_low", "band_high"]].to_numpy().T
        ratios = np.abs(ends - path.values) / path.std_errors / np.quantile(maxima, level)
        # The volume of a tube is an upper bound, so the band may be a little wide but not narrow.
        # It is also stretched, here and there, to hold the pointwise interval.
        assert 0.99 < ratios.min() <= np.median(ratios) < 1.06


FAMILIES = {
    "binomial": ("y", sm.families.Binomial(), None),
    "poisson": ("count", sm.families.Poisson(), 1.0),
    "gaussian": ("level", sm.families.Gaussian(), 0.25),
}


def changing(change):
    rng = np.random.default_rng(1)
    u, x = rng.uniform(size=500).round(2), rng.normal(size=500)
    eta = 0.5 * x + change(u)
    chance, mean = stats.logistic.cdf(2 * eta - 1), np.exp(eta / 1.5)
    outcomes = {"y": rng.binomial(1, chance), "count": rng.poisson(mean)}
    return pd.DataFrame({"u": u, "x": x, "level": rng.normal(eta / 2, 0.5), **outcomes})


def fitted_and_deviance(data, family, shape, level):
    """The model, and the scaled deviance of a plain GLM with the threshold held at a place."""
    outcome, theirs, dispersion = FAMILIES[family]

    def deviance(place):
        own = [data.u > place] if shape == "step" else [data.u, np.maximum(data.u - place, 0)]
        columns = np.column_stack([np.ones(len(data)), data.x, *own])
        return sm.GLM(data[outcome].to_numpy(), columns, theirs).fit().deviance / (dispersion or 1)

    options = {"shape": shape, "family": family, "dispersion": dispersion, "level": level}
    return fl.threshold(f"{outcome} ~ x", data, at="u", draws=99, **options), deviance


def candidates(data):
    return np.array([u for u in np.unique(data.u) if 0.1 <= np.mean(data.u <= u) <= 0.9])


@pytest.mark.parametrize(("level", "cutoff"), [(0.9, 5.94), (0.95, 7.35)])  # Hansen's (2000).
@pytest.mark.parametrize("family", FAMILIES)
def test_a_steps_interval_against_the_profile_likelihood(family, level, cutoff):
    data = changing(lambda u: 0.7 * (u > 0.5))
    model, deviance = fitted_and_deviance(data, family, "step", level)
    places = candidates(data)
    deviances = np.array([deviance(place) for place in places])
    inside = places[deviances - deviances.min() <= cutoff]
    assert places[0] < inside[0] < inside[-1] < places[-1]
    assert model.interval == pytest.approx((inside[0], data.u[data.u > inside[-1]].min()))


@pytest.mark.parametrize("level", [0.9, 0.95])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_kinks_interval_against_the_profile_likelihood(family, level):
    data = changing(lambda u: 4 * np.abs(u - 0.5) - 0.5)
    model, deviance = fitted_and_deviance(data, family, "segmented", level)
    places = candidates(data)
    deviances = np.array([deviance(place) for place in places])
    best = deviances.argmin()
    least = optimize.minimize_scalar(deviance, bounds=places[[best - 1, best + 1]]).fun
    limit = min(least, deviances[best]) + 1.2 * stats.chi2.ppf(level, 1)  # As the method page says.
    first, last = np.flatnonzero(deviances <= limit)[[0, -1]]
    low, high = (
        optimize.brentq(lambda place: deviance(place) - limit, *places[[before, before + 1]])
        for before in (first - 1, last)
    )
    assert model.interval == pytest.approx((low, high), abs=0.01 * (high - low))


def noisy_beside_the_change(shape, rows=4_000):
    rng = np.random.default_rng(0)
    z, g = rng.uniform(size=rows), rng.integers(50, size=rows)
    mean = 2.0 * (z > 0.5) if shape == "step" else -8 * np.abs(z - 0.5)
    errors = rng.normal(size=rows) * np.where(np.abs(z - 0.5) < 0.1, 2.0, 0.5)
    return pd.DataFrame({"y": mean + errors, "z": z, "g": g})


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ 1", {}), ("y ~ 1", {"groups": "g"}), ("y ~ (1 | g)", {})]
)
def test_a_steps_cutoff_follows_the_variance_beside_it(formula, options):
    """That is 4, and the average over all rows is 1."""
    data = noisy_beside_the_change("step")
    model = fl.threshold(formula, data, "z", shape="step", family="gaussian", breaks=1, **options)
    assert 3 < 2 * model.strongest.cutoff / 7.35 < 6.5


def test_a_kinks_cutoff_follows_the_sandwich_of_its_location():
    data = noisy_beside_the_change("segmented")
    model = fl.threshold("y ~ z", data, "z", family="gaussian", breaks=1)
    beyond = data.z - model.location
    columns = np.column_stack([beyond > 0, beyond.clip(0), data.z, np.ones(len(data))])
    fit = sm.OLS(data.y, columns).fit()
    effect = (fit.HC2_se.iloc[0] / fit.bse.iloc[0]) ** 2
    assert effect > 2
    assert 2 * model.strongest.cutoff == pytest.approx(1.2 * 3.84 * effect, rel=0.03)


def test_a_kink_before_the_last_row_has_positive_variances():
    """Its move adds nothing there, however near that row lies."""
    rng = np.random.default_rng(81)
    z = rng.uniform(size=60)
    y = rng.poisson(np.exp(1 + 2 * np.abs(z - 0.55)) * rng.gamma(2, 0.5, 60))
    model = fl.threshold("y ~ z", pd.DataFrame({"y": y, "z": z}), "z", family="poisson", breaks=1)
    assert model.location == pytest.approx(np.sort(z)[-2])
    assert 0 < model.covariance.loc["change", "change"] < 1e7
