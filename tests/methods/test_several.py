"""Several thresholds: the joint maximum against brute force and R, and their number."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import flexlogit as fl
from tests import samples
from tests.methods.test_change import SHAPES, plain_fit

TRIM = 0.12


def small_problem(seed, shape, family, values=14, n=70):
    rng = np.random.default_rng([seed, SHAPES.index(shape)])
    z, x = rng.choice(np.cumsum(rng.uniform(0.5, 1.5, values)), n), rng.normal(size=n)
    eta = 0.5 * x + rng.choice([0, 1.2]) * np.sin(rng.uniform(2, 4) * z / z.std())
    y = {
        "binomial": rng.binomial(1, special.expit(eta)),
        "poisson": rng.poisson(np.exp(eta + 1)),
        "gaussian": rng.normal(eta),
    }
    return pd.DataFrame({"z": z, "x": x, "y": y[family]})


def brute_force(data, shape, family, count, trim=TRIM):
    """The best log-likelihood over every allowed set, and the function that gives any set's.

    A kink may lie at a value, or at either end of the gap above it, or inside that (Hudson, 1966).
    """
    sign = -1 if shape == "plateau" else 1
    z, bends, jumps = sign * data.z.to_numpy(), shape != "step", shape.startswith("step")
    values, fixed = (
        np.unique(z),
        [np.ones(z.size), data.x, *[z] * (shape in ("segmented", "step_slope"))],
    )

    def design(places, free=()):
        steps = [z > each for each in (places if jumps else free)]
        return np.column_stack([*fixed, *[np.maximum(z - c, 0) for c in places if bends], *steps])

    def at(places):
        return plain_fit(design(places), data.y.to_numpy(), family, 0.0)

    below = np.array([np.mean(data.z <= sign * each) for each in values])
    allowed = np.flatnonzero((below > trim - 1e-9) & (below < 1 - trim + 1e-9) & (values < z.max()))
    best = -np.inf
    for picks in itertools.combinations(allowed, count):
        shares = [np.mean((z > values[a]) & (z <= values[b])) for a, b in itertools.pairwise(picks)]
        if min(shares) < trim - 1e-9 or (bends and np.diff(picks).min() < 2):
            continue
        low = values[list(picks)]
        high = values[np.minimum(np.add(picks, 1), allowed[-1])]
        if jumps:
            best = max(best, at(low))
        elif plain_fit(design(low, low), data.y.to_numpy(), family, 0.0) > best:  # A bound.
            start, bounds = (low + high) / 2, list(zip(low, high, strict=True))
            found = optimize.minimize(lambda places: -at(places), start, bounds=bounds)
            best = max(best, -found.fun, *map(at, itertools.product(*bounds)))
    return best, lambda places: at(sign * np.array(places))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_the_joint_maximum_equals_brute_force(family, shape, count):
    data = small_problem(count, shape, family)
    options = {"shape": shape, "family": family, "trim": TRIM, "draws": 99}
    model = fl.threshold("y ~ x", data, "z", breaks=count, **options)
    best, at = brute_force(data, shape, family, count)
    assert model.loglik == pytest.approx(best, abs=1e-3)
    assert at(model.locations) == pytest.approx(model.loglik, abs=1e-4)


def real(case):
    arguments = samples.case_arguments(case)
    arguments["data"]["row"] = arguments["data"].index + 1
    return arguments | {"serial": False, "draws": 99}


@pytest.mark.parametrize(
    "case", samples.cases("steps", "breaks.json"), ids=lambda case: case["data"]
)
def test_steps_are_those_of_strucchange(case):
    arguments, expected = real(case), case["locations"]
    options = {"shape": case["shape"], "trim": case["least"] / len(arguments["data"])}
    model = fl.threshold(**arguments, at="row", family="gaussian", breaks=len(expected), **options)
    assert model.locations == expected


@pytest.mark.parametrize(
    "case", samples.cases("kinks", "breaks.json"), ids=lambda case: case["data"]
)
def test_kinks_fit_no_worse_than_those_of_segmented(case):
    model = fl.threshold(**real(case), at=case["at"], breaks=case["breaks"])
    assert model.loglik >= case["loglik"] - 1e-4


def test_a_fine_search_finds_the_maximum_of_all_rows():
    """There are more values than the first grid holds."""
    rng = np.random.default_rng(0)
    for jump in (0.0, 0.1, 1.0):
        z, x = rng.random(6000), rng.normal(size=6000)
        y = x + jump * (z > 0.3) + rng.normal(size=6000)
        model = fl.threshold(
            "y ~ x",
            pd.DataFrame({"z": z, "x": x, "y": y}),
            "z",
            shape="step",
            family="gaussian",
            breaks=1,
        )
        order = np.argsort(z)
        basis = np.linalg.qr(np.column_stack([np.ones(6000), x]))[0][order]
        scores = np.cumsum(y[order] - basis @ (basis.T @ y[order]))[2:-3]
        sizes = (np.arange(1, 6001) - (np.cumsum(basis, axis=0) ** 2).sum(axis=1))[2:-3]
        assert model.location == z[order][2:-3][np.argmax(scores**2 / sizes)]


def series(signal, sd=1.0, seed=0):
    t = np.arange(float(len(signal)))
    return pd.DataFrame({"t": t, "y": np.random.default_rng(seed).normal(signal, sd)})


def test_two_kinks_are_two():
    t = np.arange(300.0)
    data = series(0.1 * t + 0.4 * np.maximum(t - 90, 0) + 0.4 * np.maximum(t - 210, 0), 2.0)
    model = fl.threshold("y ~ t", data, "t", family="gaussian")
    assert (model.verdict, model.breaks) == ("threshold", 2)
    for truth, (low, high) in zip((90, 210), model.intervals, strict=True):
        assert truth - 10 < low <= truth <= high < truth + 10
    np.testing.assert_allclose(model.segments["estimate"], [0.1, 0.5, 0.9], atol=0.03)
    assert model.location in model.locations
    assert list(model.selection["p_value"] <= 0.05) == [True, True, False]
    for breaks, count in ((1, 1), ([0, 1], 1), (range(3, 6), 3)):
        assert (
            fl.threshold("y ~ t", data, "t", family="gaussian", breaks=breaks).choice.count == count
        )


@pytest.mark.parametrize("serial", [None, False])
def test_steps_that_undo_each_other_are_found(serial):
    """They pass for serial correlation, and one step alone explains next to nothing."""
    options = {"shape": "step", "family": "gaussian", "serial": serial}
    bump = fl.threshold("y ~ 1", series(np.repeat([0, 5, 0], [200, 8, 192])), "t", **options)
    assert bump.locations == [199, 207]
    waves = fl.threshold("y ~ 1", series(np.repeat([0, 5] * 4, 30)), "t", **options)
    assert waves.locations == list(range(29, 239, 30))


def test_a_recent_drop_is_found_however_the_rows_are_given():
    days = pd.DataFrame({"day": pd.date_range("2025-01-01", periods=365), "visits": 300})
    chances = np.where(days.day <= "2025-12-17", 0.3, 0.2)
    days["y"] = np.random.default_rng(0).binomial(300, chances)
    model = fl.threshold("y ~ 1", days, "day", trials="visits", shape="step")
    assert model.locations == [pd.Timestamp("2025-12-17")]
    assert fl.change_test("y ~ 1", days, "day", trials="visits").p_value < 1e-6
    rows = days.loc[days.index.repeat(300)]
    rows = rows.assign(y=1 * (rows.groupby("day").cumcount() < rows.y))
    expanded = fl.threshold("y ~ 1", rows, "day", shape="step")
    assert expanded.locations == model.locations
    assert set(expanded.profile["location"]) == set(model.profile["location"])
    trimmed = fl.threshold(
        "y ~ 1", days, "day", trials="visits", shape="step", trim=0.1, breaks=1, serial=False
    )
    assert trimmed.thresholds["open_high"].all() and trimmed.interval[1] == days.day.max()
    assert "from 2025-11" in trimmed.to_dict()["finding"][0]


def test_a_wild_value_does_not_move_the_step():
    data = series(np.repeat([0, 1], 150), 0.5)
    data.loc[260, "y"] += 100
    for verb in (fl.change_test, fl.threshold):
        found = verb("y ~ 1", data, "t", shape="step", family="gaussian")
        assert abs(found.location - 149) <= 2
        assert any("t = 260" in note for note in found.notes)


def test_a_short_segment_makes_no_finding_of_one_row_or_one_group():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"z": rng.random(300), "y": rng.normal(size=300)}).sort_values("z")
    rows.iloc[0, 1] = 40
    assert fl.threshold("y ~ 1", rows, "z", shape="step_slope", family="gaussian").p_value > 0.01
    group = np.repeat(np.arange(40), 20)
    panel = pd.DataFrame({"g": group, "z": rng.random(40)[group], "y": rng.normal(size=800)})
    panel.loc[group == 7, "y"] += 30
    for shape in ("step", "step_slope"):
        model = fl.threshold("y ~ 1", panel, "z", shape=shape, family="gaussian", groups="g")
        assert model.p_value > 0.01


def test_steps_to_no_events_are_thresholds():
    t, chances = np.arange(600), np.random.default_rng(0).random(600)
    for y, locations in (
        (t > 300, [300]),
        ((t > 150) & (t <= 400), [150, 400]),
        ((t > 300) & (chances < 0.5), [300]),
    ):
        model = fl.threshold("y ~ 1", pd.DataFrame({"t": t, "y": y}), "t", shape="step")
        assert model.locations == pytest.approx(locations, abs=3)


def test_separate_plausible_regions_are_separate():
    signal = np.repeat([0.0, 1.0, 2.0], 100)
    noise = np.random.default_rng(3).normal(0, 0.3, 150)
    data = pd.DataFrame({"t": range(300), "y": signal + np.append(noise, -noise[::-1])})
    model = fl.threshold(
        "y ~ 1", data, "t", shape="step", family="gaussian", breaks=1, serial=False
    )
    (first, second), (low, high) = model.regions[0], model.interval
    assert low == first[0] <= 99 <= first[1] < 150 < second[0] <= 199 <= second[1] == high


@pytest.mark.parametrize(
    ("signal", "shape", "verdict", "words"),
    [
        (lambda z: 0 * z, "segmented", "plain", "no clear evidence"),
        (lambda z: 12 * z**2, "segmented", "curve", "as a smooth curve"),
        (lambda z: 12 * np.abs(z - 0.4), "segmented", "threshold", "There is a change of slope"),
        (lambda z: 3 * z, "step", "plain", "as a steady trend"),
        (lambda z: 2 * (z > 0.4), "step", "threshold", "Neither a steady trend"),
    ],
)
def test_the_headline_follows_the_verdict(signal, shape, verdict, words):
    rng = np.random.default_rng(1)
    z = rng.random(2000)
    data = pd.DataFrame({"z": z, "y": rng.normal(signal(z))})
    model = fl.threshold("y ~ 1", data, "z", shape=shape, family="gaussian")
    headline = model.to_dict()["finding"][0]
    assert model.verdict == verdict and words in headline
    assert bool(model.locations) == ("z = " in headline) == (verdict == "threshold")
