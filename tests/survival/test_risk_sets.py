import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from scipy.stats.contingency import odds_ratio

import flexlogit as fl
from flexlogit.cli import main
from flexlogit.fitting.conditional import cox
from tests import samples


def read(name):
    return pd.read_csv(samples.REFERENCE / "data" / f"{name}.csv")


@pytest.fixture
def lung():
    return read("lung")


def test_the_conditional_likelihood_by_enumeration():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"x": 3 * rng.normal(size=90), "set": np.repeat(range(12), [2, 13, 5, 10] * 3)}
    )
    rows["y"] = 1 * (rng.logistic(size=90) < 0.5 * rows.x)

    def loglik(beta):
        return sum(
            beta * own.x @ own.y
            - special.logsumexp([beta * sum(each) for each in combinations(own.x, own.y.sum())])
            for _, own in rows.groupby("set")
        )

    model = fl.smooth("y ~ x + strata(set)", rows)
    beta, error = model.coefficients.iloc[0, :2]
    assert beta == pytest.approx(optimize.minimize_scalar(lambda b: -loglik(b)).x, abs=1e-6)
    assert model.loglik == pytest.approx(loglik(beta), abs=1e-9)
    bend = (2 * loglik(beta) - loglik(beta - 1e-3) - loglik(beta + 1e-3)) / 1e-6
    assert error == pytest.approx(bend**-0.5, rel=1e-4)


def test_a_huge_set_is_the_noncentral_hypergeometric():
    rows = pd.DataFrame({"x": [1, 0], "y": [4000, 3000], "n": [9000, 11000], "set": 1})
    found = fl.smooth("y ~ x + strata(set)", rows, trials="n").ratios()["estimate"].item()
    assert found == pytest.approx(odds_ratio([[4000, 5000], [3000, 8000]]).statistic, rel=1e-7)


def test_order_units_repeats_and_split_follow_up_change_nothing(lung, monkeypatch):
    formula, lung["n"] = (
        "Surv(start, month, died) ~ s(age, lam=0.01) + ph.ecog + strata(sex)",
        1 + lung.inst % 3,
    )
    expanded = lung.loc[lung.index.repeat(lung.n)].assign(start=0)
    expected = fl.smooth(formula, expanded).coefficients
    late = expanded[expanded.month > 6]
    split = pd.concat(
        [expanded[expanded.month <= 6], late.assign(month=6, died=0), late.assign(start=6)]
    )
    tenths = expanded.assign(month=expanded.month * 0.1 + np.arange(len(expanded)) % 2 * 1e-14)
    samples.assert_same_table(
        fl.smooth(formula, lung.assign(start=0), freq_weights="n").coefficients, expected
    )
    samples.assert_same_table(fl.smooth(formula, tenths.iloc[::-1]).coefficients, expected)
    monkeypatch.setattr(cox, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(cox, "_FEWEST_CELLS", 7)
    monkeypatch.setattr("flexlogit.design.dataset._ROWS_IN_SETS", 200)
    found = fl.smooth(
        formula.replace("0.01", str(0.01 * (len(expanded) / len(split)) ** 0.5)), split
    )
    samples.assert_same_table(found.coefficients, expected)


@pytest.mark.parametrize("shape", ["step", "segmented"])
def test_a_threshold_is_the_best_of_all_places(shape):
    livers = read("pbc")
    model = fl.threshold(
        "Surv(time, died) ~ age", livers, at="bili", shape=shape, breaks=1, trim=0.1
    )
    term = "I(bili > {0})" if shape == "step" else "bili + I((bili - {0}) * (bili > {0}))"
    places = livers.bili[livers.bili.rank(method="max", pct=True).between(0.1, 0.9)].unique()
    best = max(
        fl.smooth(f"Surv(time, died) ~ age + {term.format(c)}", livers).loglik for c in places
    )
    assert best - 1e-6 < model.loglik < best + (1e-6 if shape == "step" else 0.05)


def test_explore_finds_the_bend_in_bilirubin():
    design = {"weights": "w", "strata": "region", "psu": "site"}
    found = fl.explore("Surv(time, died) ~ age + bili", read("pbc"), **design)
    assert list(found.findings["term"]) == ["bili"] and "Surv(time, died)" in found.call


def test_sets_written_as_a_factor_are_conditioned_on():
    rows = read("infert")
    model = fl.smooth("case ~ spontaneous + induced + C(stratum)", rows)
    exact = fl.smooth("case ~ spontaneous + induced + strata(stratum)", rows)
    samples.assert_same_table(model.coefficients.iloc[1:3], exact.coefficients)
    assert model.predict().groupby(rows.stratum).sum().between(0.9, 1.2).all()
    plain = fl.smooth("case ~ spontaneous + induced + C(stratum)", rows, firth=False)
    assert plain.ratios().loc["spontaneous", "estimate"] == pytest.approx(25.3, abs=0.05)
    with pytest.raises(fl.FormulaError, match="bias"):
        fl.smooth("case ~ spontaneous + C(stratum)", rows, link="probit")
    rows.loc[rows.stratum < 4, "case"] = 0
    notes = fl.smooth("case ~ induced + education + strata(stratum)", rows).notes
    assert "3 of the 83 sets (9 rows)" in notes[0] and "'education'" in notes[1]


def test_separation_gets_firths_estimate(lung):
    lung["z"] = 1 * ((lung.died == 0) & (lung.age > 70))
    assert fl.smooth("Surv(time, died) ~ z", lung, firth=False).coefficients.iloc[0, 0] == -np.inf
    events = lung[lung.died == 1]
    exposed, others = (
        (lung.time[lung.z == z].to_numpy()[:, None] >= events.time.to_numpy()).sum(0)
        for z in (1, 0)
    )
    others = others - events.groupby("time").cumcount().to_numpy()  # Efron's rule.

    def penalised(beta):
        whole = others + exposed * np.exp(beta)
        return np.log(whole).sum() - 0.5 * np.log((others / whole) @ (1 - others / whole))

    found = fl.smooth("Surv(time, died) ~ z", lung).coefficients.iloc[0, 0]
    assert found == pytest.approx(optimize.minimize_scalar(penalised, (-5, 0)).x, abs=1e-3)


@pytest.mark.parametrize(
    ("formula", "changes", "options", "words"),
    [
        ("Surv(time, died) ~ age", {"time": lambda d: d.time - 10}, {}, "cannot be negative"),
        ("Surv(age, time, died) ~ sex", {}, {}, "not after its start"),
        ("Surv(time, died) ~ age", {"died": 0}, {}, "no events"),
        ("Surv(time, died) ~ age", {"died": lambda d: d.died + 1}, {}, "two ways"),
        ("Surv(time, sex) ~ age", {}, {}, "either could be"),
        ("Surv(time) ~ age", {}, {}, "Write Surv"),
        ("Surv(time, died) ~ age + (1 | inst)", {}, {}, "random effects"),
        ("Surv(time, died) ~ age", {}, {"family": "poisson"}, "Leave out family"),
        ("Surv(time, died) ~ age", {}, {"serial": "age"}, "serial"),
        ("died ~ age + strata(inst)", {}, {"weights": "age"}, "differs within"),
        ("died ~ s(inst) + strata(inst)", {}, {}, "same within all sets"),
    ],
)
def test_bad_input(lung, formula, changes, options, words):
    with pytest.raises(fl.FlexlogitError, match=words):
        fl.smooth(formula, lung.assign(**changes), **options)


def test_other_codes_and_refusals(lung):
    expected = fl.smooth("Surv(time, died) ~ age", lung).coefficients
    for codes, options in (
        ((1, 2), {"event": 2}),
        (("alive", "Dead"), {}),
        (("censored", "relapse"), {}),
    ):
        rows = lung.assign(died=np.take(codes, lung.died))
        samples.assert_same_table(
            fl.smooth("Surv(time, died) ~ age", rows, **options).coefficients, expected
        )
    with pytest.raises(fl.OptionError, match="mixture"):
        fl.cluster("Surv(time, died) ~ age", lung)
    with pytest.raises(fl.OptionError, match="within the follow-up"):
        fl.smooth("Surv(time, died) ~ age", lung).at_horizon(5000)


def test_from_the_file_to_the_report_and_a_saved_model(lung, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lung.to_csv("rows.csv", index=False)
    formula = "Surv(time, died) ~ s(age) + sex + strata(ph.ecog > 0)"
    flags = "--horizon 365 --subgroups sex --quantiles 3 --validate --report r.html --save m.json"
    main(["smooth", "rows.csv", formula, *flags.split()])
    assert "risk by 365" in capsys.readouterr().out and "Adjusted survival" in (
        tmp_path / "r.html"
    ).read_text("utf-8")
    model = fl.smooth(formula, "rows.csv")
    for twin in (fl.load("m.json"), pickle.loads(pickle.dumps(model))):
        assert twin.summary() == model.summary()
        samples.assert_same_table(
            twin.survival("sex", times=[100, 365], data=lung),
            model.survival("sex", times=[100, 365]),
        )
    main(["predict", "m.json", "rows.csv", "--horizon", "365", "--output", "p.csv"])
    np.testing.assert_allclose(pd.read_csv("p.csv")["estimate"], model.at_horizon(365).predict())


def test_centres_with_no_event_yet():
    rows = read("lung")
    model = fl.smooth("Surv(time, died) ~ sex + age + strata(inst)", rows)
    quiet = rows[rows.groupby("inst").time.transform("min") > 30]
    found = model.at_horizon(30).predict(quiet, interval=True)
    assert found["estimate"].max() < 1e-5 and found["ci_high"].min() > 0.03
    assert abs(model.at_horizon(180).validate(folds=5).calibration_slope) < 1
    common = rows[rows.inst.isin(rows.inst.value_counts().index[:11])]
    by_centre = fl.smooth("Surv(time, died) ~ age + strata(inst)", common).subgroups("inst")
    assert len(by_centre) == 12
    with pytest.raises(fl.OptionError, match="for a sample"):
        fl.smooth("died ~ sex", rows, groups="inst").subgroups("inst")
