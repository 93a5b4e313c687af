"""Groups, weights and survey designs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import flexlogit as fl
from flexlogit.cli import main
from flexlogit.estimators import SmoothClassifier, ThresholdClassifier
from tests import samples

DESIGN = {"weights": "weight", "strata": "stratum", "psu": "psu"}
VERBS = {
    "smooth": lambda data, **more: fl.smooth("y ~ x + s(u)", data, **more),
    "threshold": lambda data, **more: fl.threshold("y ~ x + u", data, "u", **more),
    "cluster": lambda data, **more: fl.cluster("split ~ x", data, trials="m", **more),
    "explore": lambda data, **more: fl.explore("y ~ x + u", data, **more).best,
}


@pytest.fixture
def survey():
    rng, rows = np.random.default_rng(1), np.arange(600)
    weight = rng.lognormal(5, 0.5, 600)
    return samples.outcomes(600).assign(weight=weight, stratum=rows % 12, psu=rows // 12 % 2)


def people(seed, count=100, visits=10):
    """Age is straight, and belongs to the person."""
    rng, person = np.random.default_rng(seed), np.repeat(np.arange(count), visits)
    age, level = rng.uniform(20, 80, count)[person], rng.normal(size=count)[person]
    return pd.DataFrame({"id": person, "age": age, "y": rng.normal(0.01 * age + level)})


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("names", [["weights"], list(DESIGN)], ids=len)
def test_neither_the_weights_scale_nor_the_rows_order_matters(survey, verb, names):
    design = {name: DESIGN[name] for name in names}
    other = survey.assign(weight=survey.weight * 1e-7).sample(frac=1, random_state=0)
    first, second = (VERBS[verb](each, **design) for each in (survey, other))
    samples.assert_same_table(first.coefficients, second.coefficients, 1e-4)
    assert "weights='weight'" in first.about.call


@pytest.mark.parametrize("family", samples.FAMILIES)
def test_whole_weights_give_the_estimates_of_repeats_and_wider_intervals(survey, family):
    outcome, options = samples.FAMILIES[family]
    survey = survey.assign(w=10 * survey.w)
    weighted, repeated = (
        fl.smooth(f"{outcome} ~ x + g", survey, **options, **{name: "w"})
        for name in ("weights", "freq_weights")
    )
    samples.assert_same_table(weighted.typical, repeated.typical)
    np.testing.assert_allclose(
        weighted.coefficients.estimate, repeated.coefficients.estimate, atol=1e-4
    )
    assert (weighted.coefficients.std_error > 3 * repeated.coefficients.std_error).all()


@pytest.mark.parametrize("family", samples.FAMILIES)
def test_copies_within_a_group_add_no_evidence(survey, family):
    outcome, options = samples.FAMILIES[family]
    once = survey.assign(id=survey.index // 3)
    first, second = (
        fl.threshold(f"{outcome} ~ x + u", each, "u", groups="id", **options)
        for each in (once, pd.concat([once] * 4))
    )
    np.testing.assert_allclose(second.coefficients.std_error, first.coefficients.std_error, 0.1)
    assert 0.65 < second.statistic / first.statistic < 1.1
    assert np.ptp(second.interval) == pytest.approx(np.ptp(first.interval), rel=0.3)


def test_a_curve_in_a_persons_own_covariate_is_that_of_their_means():
    for seed in range(6):
        data = people(seed).assign(y=lambda d: d.y + np.sin(d.age / 10))
        grouped = fl.smooth("y ~ s(age, k=15)", data, family="gaussian", groups="id")
        means = fl.smooth("y ~ s(age, k=15)", data.groupby("id").mean(), family="gaussian")
        assert grouped.edf == pytest.approx(means.edf, abs=0.7)
        np.testing.assert_allclose(grouped.predict(data), means.predict(data), atol=0.08)


def test_explore_finds_no_shape_in_a_random_intercept_and_keeps_the_groups():
    found = [
        fl.explore("y ~ age", people(seed), family="gaussian", groups="id") for seed in range(8)
    ]
    assert sum((each.findings.term == "age").any() for each in found) <= 1
    assert all(each.verdict != "plain" and "groups='id'" in each.call for each in found)


@pytest.mark.parametrize("design", [{"weights": "weight"}, {"groups": "site"}, DESIGN], ids=len)
def test_the_small_residuals_of_a_separated_fit_are_no_evidence(survey, design):
    plain, allowed = (
        fl.smooth("I(x > 0) ~ x + u + o", survey, **each).coefficients for each in ({}, design)
    )
    assert (allowed.std_error > 0.8 * plain.std_error).all()


def test_one_treated_group_has_a_groups_error():
    data = people(0, 30).assign(alone=lambda d: 1 * (d.id == 0))
    grouped = fl.smooth("y ~ alone", data, family="gaussian", groups="id")
    means = fl.smooth("y ~ alone", data.groupby("id").mean(), family="gaussian", cov_type="model")
    samples.assert_same_table(grouped.coefficients[1:], means.coefficients[1:], 0.05)


def test_more_columns_than_the_design_has_degrees_of_freedom():
    data = fl.datasets.load("nhanes").query("stratum < 79")
    model = fl.smooth("diabetes ~ s(age) + s(bmi) + sex + race + poverty", data, **DESIGN)
    assert model.estimates.residual_df < 6 < model.edf
    assert model.smooths.p_value["s(age)"] < 0.05
    assert np.isfinite(model.coefficients.to_numpy()).all()


def test_rows_outside_a_subset_are_not_read_and_stay_in_place(survey):
    survey = survey.assign(dose=np.where(survey.stratum + survey.psu == 0, 0, survey.m))
    model = fl.smooth("y ~ log(dose)", survey, subset="dose > 0", **DESIGN)
    assert model.predict().isna().equals(survey.dose == 0)
    assert (model.n_rows, model.n_dropped) == (575, 0)
    assert "24 PSUs" in model.summary()
    zeroed = survey.assign(weight=survey.weight * (survey.dose > 0), dose=survey.m)
    samples.assert_same_table(
        model.coefficients, fl.smooth("y ~ log(dose)", zeroed, **DESIGN).coefficients
    )


def test_weights_undo_an_unequal_sampling_of_clusters():
    data = samples.mixed(3_000)
    kept = data[(data.hidden == 1) | (data.index % 4 == 0)].assign(
        weight=lambda d: 4 - 3 * d.hidden
    )
    model = fl.cluster("split ~ x", kept, trials="m", weights="weight")
    assert model.k == 2
    assert np.abs(model.proportions - 0.5).max() < 3 * model.proportion_errors.max() < 0.06


def test_a_few_heavy_rows_make_no_cluster():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=800), "m": 20, "weight": rng.lognormal(0, 1.5, 800)})
    data["y"] = rng.binomial(20, expit(data.x))
    assert fl.cluster("y ~ x", data, trials="m", weights="weight").k == 1


@pytest.mark.parametrize("verb", VERBS)
def test_a_jackknife_agrees_with_the_design_that_it_came_from(survey, verb):
    for stratum, psu in np.ndindex(12, 2):
        ratio = np.where(survey.stratum == stratum, 2 * (survey.psu != psu), 1)
        survey[f"rep{stratum}_{psu}"] = survey.weight * ratio
    replicated = VERBS[verb](survey, weights="weight", replicates="rep*")
    designed = VERBS[verb](survey, **DESIGN)
    assert replicated.estimates.residual_df == designed.estimates.residual_df == 12
    np.testing.assert_allclose(
        replicated.coefficients.std_error, designed.coefficients.std_error, 0.3
    )


def test_the_command_line_and_the_estimators(survey, tmp_path, capsys):
    survey.to_csv(path := tmp_path / "survey.csv", index=False)
    flags = [each for name, value in DESIGN.items() for each in (f"--{name}", value)]
    main(["smooth", str(path), "y ~ x", *flags, "--subset", "u < 0.8", "--serial", "false"])
    assert "24 PSUs in 12 strata" in capsys.readouterr().out
    x = survey[["x", "u"]]
    weighted = SmoothClassifier(["u"], shrink=False).fit(x, survey.y, survey.weight).result_
    samples.assert_same_table(weighted.smooths, VERBS["smooth"](survey, weights="weight").smooths)
    grouped = ThresholdClassifier("u").fit(x, survey.y, groups=survey.site).result_
    assert grouped.p_value == VERBS["threshold"](survey, groups="site").p_value


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"weight": lambda d: d.weight - 100}, DESIGN, "'weight' is -.* cannot be negative"),
        ({"weight": 0.0}, DESIGN, "weights in 'weight' are 0 in every"),
        ({"weight": lambda d: d.weight.mask(d.index == 7)}, DESIGN, "'weight' is missing in row 7"),
        ({"psu": lambda d: d.psu.mask(d.index == 9)}, DESIGN, "'psu' is missing in row 9"),
        ({"psu": 1}, DESIGN, "Each stratum of 'stratum' has a single PSU"),
        ({"psu": 1}, {"psu": "psu"}, "single PSU"),
        ({"psu": 1}, {"groups": "psu"}, "all in one group"),
        ({}, DESIGN | {"fpc": "m"}, "'m' has several values in the stratum"),
        ({"n": 1.5}, DESIGN | {"fpc": "n"}, "at least as many as were sampled"),
        ({}, DESIGN | {"subset": "u > 2"}, "No row is in the subset"),
        ({}, {"subset": "u"}, "true or false"),
        ({}, {"weights": "weight", "replicates": "rep*"}, "No column matches"),
        ({}, {"weights": "weight", "replicates": "w, m"}, "whole weights"),
        ({}, {"freq_weights": "weight"}, "name them in weights="),
        ({}, DESIGN | {"cov_type": "robust"}, "takes the rows to be independent"),
    ],
)
def test_bad_designs(survey, change, options, cause):
    with pytest.raises(fl.FlexlogitError, match=cause):
        fl.smooth("y ~ x", survey.assign(**change), **options)
