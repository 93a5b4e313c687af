"""Each check of the sweep passes a sound result, and reports one that has been doctored."""

import os
import time
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from trust import __main__ as command
from trust import combinations, features, jobs, known, placebos, problems, scoreboard, sources
from trust.calls import Call
from trust.checks import CHECKS
from trust.features import Family
from trust.jobs import Job, Outcome
from trust.known import Mark
from trust.scoreboard import Row
from trust.sweep import FULL, Sweep

GAUSSIAN = Family("gaussian", ("continuous",), ratios=False)


class Doctored:
    """A result with some attributes replaced."""

    def __init__(self, result, **changes):
        vars(self).update(changes, _result=result)

    def __getattr__(self, name):
        return getattr(self._result, name)


@cache
def sound(verb):
    rng = np.random.default_rng(0)
    x, z, g = rng.uniform(0, 10, 200), rng.normal(3, 1, 200), rng.choice(["a", "b"], 200)
    plain = 0.5 * z + (g == "b") + rng.normal(0, 0.3, 200)
    formula, y, options = {
        "smooth": ("y ~ s(x) + z + g", np.sin(x), {}),
        "threshold": ("y ~ x + z + g", np.abs(x - 4), {"at": "x", "shape": "segmented"}),
        "change_test": ("y ~ 1", 3 * (x > 4), {"at": "x", "shape": "step"}),
        "cluster": ("y ~ x + z + g", (6 + x) * (rng.random(200) < 0.4), {}),
        "explore": ("y ~ x + z + g", 8 * (rng.random(200) < 0.4), {}),
    }[verb]
    data = pd.DataFrame({"y": y + plain, "x": x, "z": z, "g": pd.Categorical(g)})
    call = Call(verb, formula, data, {"family": "gaussian"} | options, GAUSSIAN, "x")
    return call, call.run()


def setting(table, **columns):
    return lambda m: {table: getattr(m, table).assign(**columns)}


def nudged(table, column="estimate"):
    return setting(table, **{column: lambda t: t[column] * 1.02})


def nudged_curve(applies, column="estimate"):
    def changes(model):
        def curve(term, **options):
            table = model.curve(term, **options)
            return table.assign(**{column: table[column] * (1.02 if applies(options) else 1)})

        return {"curve": curve}

    return changes


def nudged_plot(model):
    def plot(kind, ax, **options):
        model.plot(kind, ax, **options)
        for line in ax.lines:
            line.set_ydata(np.multiply(line.get_ydata(), 1.02))

    return {"plot": plot}


def from_predict(model):
    def curve(term, at, scale):
        call = sound("smooth")[0]
        return model.predict(pd.DataFrame(call.typical | {"x": at}), interval=True)

    return Doctored(model, curve=curve)


def worse_bic(result):
    return {"best": Doctored(result.best, selection=result.best.selection.assign(bic=1e9))}


FAULTS = [
    *(
        fault
        for verb in ("smooth", "threshold", "cluster")
        for fault in [
            (verb, "sensible", setting("coefficients", estimate=np.inf)),
            (verb, "sensible", setting("coefficients", std_error=np.nan)),
            (verb, "coefficients", nudged("coefficients")),
            (verb, "intervals", setting("coefficients", p_value=0.5)),
            (verb, "summary", lambda m: {"summary": lambda: m.summary().replace("0.", "1.")}),
            (verb, "plot", nudged_plot),
        ]
    ),
    ("smooth", "sensible", setting("smooths", edf=-4e7)),
    ("smooth", "curve", nudged_curve(lambda given: "reference" in given)),
    ("smooth", "curve", nudged_curve(lambda given: given.keys() == {"at"})),
    ("smooth", "curve", nudged_curve(lambda given: "derivative" in given)),
    ("smooth", "curve", nudged_curve(lambda given: given.keys() == {"at", "scale"})),
    ("smooth", "curve", nudged_curve(lambda given: "data" in given)),
    ("smooth", "curve-interval", nudged_curve(lambda given: True, "ci_low")),
    ("smooth", "verdict", setting("smooths", edf=1.0)),
    ("smooth", "seed", setting("smooths", p_nonlinear=0.5)),
    ("threshold", "sensible", lambda m: {"interval": (0.0, 1.0)}),
    ("threshold", "effects", nudged("effects")),
    ("threshold", "intervals", setting("effects", ci_low=-9.0, ci_high=9.0)),
    ("threshold", "headline", lambda m: {"to_dict": lambda: {"finding": ["-3.00, then 3.00"]}}),
    ("threshold", "verdict", lambda m: {"p_value": 0.5}),
    ("threshold", "verdict", lambda m: {"loglik": m.loglik - 1}),
    ("threshold", "seed", lambda m: {"location": m.location + 0.1}),
    ("change_test", "sensible", lambda m: {"p_value": np.nan}),
    ("change_test", "means", lambda m: {"beta": m.beta * 1.01}),
    ("change_test", "verdict", lambda m: {"statistic": 0.0}),
    ("change_test", "seed", lambda m: {"p_value": 0.2}),
    ("cluster", "verdict", lambda m: {"selection": m.selection.assign(bic=m.selection.index)}),
    ("cluster", "verdict", lambda m: {"summary": lambda: "holding 100% and 0% of them"}),
    ("cluster", "seed", lambda m: {"loglik": m.loglik - 0.2}),
    ("explore", "sensible", lambda m: {"best": Doctored(m.best, loglik=np.nan)}),
    ("explore", "verdict", lambda m: {"verdict": "plain"}),
    ("explore", "verdict", lambda m: {"verdict": "threshold"}),
    ("explore", "verdict", worse_bic),
    ("explore", "call", lambda m: {"call": "fl.smooth('y ~ x', data, family='gaussian')"}),
    ("explore", "seed", lambda m: {"verdict": "curve"}),
]


@pytest.mark.parametrize(("verb", "check", "changes"), FAULTS)
def test_a_check_tells_a_doctored_result_from_a_sound_one(verb, check, changes):
    call, result = sound(verb)
    result = from_predict(result) if check == "curve-interval" else result
    assert list(CHECKS[verb][check](call, result)) == []
    assert list(CHECKS[verb][check](call, Doctored(result, **changes(result))))


def test_every_check_is_given_a_fault():
    assert {fault[:2] for fault in FAULTS} == {(v, name) for v in CHECKS for name in CHECKS[v]}


def raising(error):
    def verb(*given, **options):
        raise error

    return verb


def spinning(*given, **options):
    while True:
        time.process_time()


def warning(category):
    def verb(*given, **options):
        warnings.warn("overflow", category, stacklevel=1)
        return sound("smooth")[1]

    return verb


def refusing_curves(formula, *given, **options):
    if "s(" in formula:
        raise fl.DataError("'s(x)' is collinear with 'z'.")


@pytest.mark.parametrize(
    ("verb", "missed"),
    [
        (warning(fl.FlexlogitWarning), set()),
        (warning(RuntimeWarning), {"warnings"}),
        (raising(IndexError("out of range")), {"ends"}),
        (raising(fl.FitError("The fit of 'y' did not converge.")), {"ends"}),
        (raising(fl.DataError("'z' is collinear with 'x'.")), set()),
        (raising(fl.DataError("Something is wrong.")), {"refusal"}),
        (raising(fl.OptionError("family cannot be used for 'y'.")), {"refusal"}),
        (refusing_curves, {"refusal"}),
        (spinning, {"time"}),
    ],
)
def test_how_a_call_ends_is_judged(monkeypatch, verb, missed):
    call, _ = sound("smooth")
    monkeypatch.setattr(fl, "smooth", verb)
    seconds = 0.05 if verb is spinning else 60
    outcome = jobs.run(Job(0, "independent", 0, "smooth"), [call], {"refusal"}, seconds)
    assert {check for check, miss in outcome.misses.items() if miss} == missed


@pytest.mark.parametrize("test", placebos.TESTS)
def test_a_placebo_that_is_given_an_effect_raises_every_event(test):
    call, _ = sound("smooth")
    options = {"family": "gaussian"}
    problem = problems.Problem("independent", "", call.data, "y", GAUSSIAN, "x", [], [], options)
    placebo, rng = placebos.TESTS[test], np.random.default_rng(1)
    calls = [placebos.draw(problem, test, rng) for _ in range(20)]
    rates = pd.DataFrame([placebo.events(each.run()) for each in calls]).mean()
    assert set(rates.index) == set(placebo.checks) and rates.max() <= 0.25

    noise = rng.uniform(size=200)
    data = call.data.assign(placebo=noise, y=call.data["y"] + 100 * (noise + 0.2) ** 4)
    result = replace(calls[0], data=data).run()
    assert all(placebo.events(result).values())
    assert not any(placebos.tiny_p(calls[0], calls[0].run()))
    assert any(placebos.tiny_p(calls[0], Doctored(result, p_value=1e-9)))


def test_placebos_follow_the_kind_of_data():
    rng = np.random.default_rng(0)
    panel, series = problems.draw(0, "panel", 0), problems.draw(0, "series", 0)
    noise = pd.Series(placebos.noise(panel, rng, False), panel.data.index)
    assert noise.groupby(panel.data["group"]).nunique().max() == 1 < noise.nunique()
    assert pd.Series(placebos.noise(series, rng, False)).autocorr() > 0.2


def rate_row(level, rate, problems=300, draws=10, seed=0):
    misses = np.random.default_rng(seed).binomial(draws, rate, problems)
    return Row(f"panel/smooth/placebo-linear-{level}", [(each, draws) for each in misses])


@pytest.mark.parametrize(
    ("level", "rate", "result"),
    [
        ("5%", 0.05, "pass"),
        ("5%", 0.10, "fail"),
        ("5%", 0.01, "fail"),
        ("0.1%", 0.0005, "pass"),
        ("0.1%", 0.01, "fail"),
    ],
)
def test_rates_are_judged_against_their_bounds(level, rate, result):
    assert rate_row(level, rate).result == result


@pytest.mark.parametrize("rate", [0.06, 0.065, 0.07, 0.075, 0.08])
def test_no_rate_often_both_passes_and_fails(rate):
    results = [rate_row("5%", rate, seed=seed).result for seed in range(100)]
    assert min(results.count("pass"), results.count("fail")) <= 3


@pytest.mark.parametrize(
    ("misses", "mark", "seed", "standing"),
    [
        (0, None, 0, "pass"),
        (1, None, 0, "MISS"),
        (1, Mark(1, 100, 0), 0, "known"),
        (0, Mark(1, 100, 0), 0, "UNMARK"),
        (0, Mark(1, 100, 0), 1, "known"),
        (0, Mark(20, 100, 0), 1, "UNMARK"),
    ],
)
def test_marks(misses, mark, seed, standing):
    row = Row("panel/smooth/ends", [(misses, 100)])
    assert scoreboard.standing(row, mark, seed, may_clear=True) == standing


def test_a_run_fails_on_a_miss_and_on_a_stale_mark(monkeypatch, tmp_path, capsys):
    outcome = Outcome(Job(0, "panel", 3, "smooth"), misses={"ends": "IndexError"})
    monkeypatch.setattr(Sweep, "run", lambda *_: [outcome])
    monkeypatch.setattr(known, "PATH", tmp_path / "known.txt")
    known.write({})
    assert command.main([]) == 1
    assert "python -m trust --problem 0/panel/3/smooth" in capsys.readouterr().out
    assert command.main(["--mark"]) == command.main([]) == 0
    outcome.misses["ends"] = None
    assert command.main([]) == 1
    assert command.main(["--mark"]) == 0 and known.read() == {}


class Crashing(Sweep):
    def batches(self):
        return [[Job(0, "panel", index, "smooth")] for index in range(2)]

    def run_batch(self, batch):
        return [Outcome(batch[0])] if batch[0].index else os._exit(1)


def test_a_crash_is_a_miss_of_its_own_job():
    assert [list(each.misses) for each in Crashing(0, FULL).run(1)] == [["ends"], []]


def test_a_problem_is_drawn_again_from_its_name_and_changes_with_the_seed():
    def drawn(name):
        problems.draw.cache_clear()
        call = next(Job.named(name).calls())
        return str(call), call.data.to_csv()

    first = drawn("0/independent/5/placebo-curve")
    assert first == drawn("0/independent/5/placebo-curve") != drawn("1/independent/5/placebo-curve")


def test_a_family_and_its_link_take_one_line(monkeypatch):
    monkeypatch.setattr(features, "FAMILIES", [Family("binomial", ("binary",), link="probit")])
    options = problems.draw.__wrapped__(0, "independent", 0).options
    assert (options["family"], options["link"]) == ("binomial", "probit")


def test_only_selects_rows_and_the_jobs_that_they_need():
    sweep = Sweep(0, FULL, ["panel/curve"])
    assert sweep.selects("panel/smooth/curve") and not sweep.selects("series/smooth/curve")
    assert {(job.kind, job.task) for each in sweep.batches() for job in each} == {
        ("panel", "smooth")
    }


def test_known_failures_name_rows_that_exist():
    every = [Job(0, kind, 0, task) for kind in problems.KINDS for task in jobs.TASKS]
    assert known.read().keys() <= {job.row(check) for job in every for check in job.checks}


def test_a_large_panel_keeps_whole_groups():
    data = sources.load("lme4/VerbAgg", np.random.default_rng(0))
    assert len(data) <= sources.MOST_ROWS and set(data.groupby("group").size()) == {24}


@pytest.mark.parametrize("name", combinations.FEATURES)
def test_the_table_of_features_is_true(name):
    assert combinations.line(name) in combinations.PAGE.read_text("utf-8")


@pytest.mark.parametrize("place", range(0, len(combinations.PAIRS), 5))
def test_the_table_of_pairs_is_true(place):
    pair, verb = combinations.PAIRS[place], list(combinations.VERBS)[place // 5 % 3]
    lines = combinations.PAGE.read_text("utf-8").splitlines()
    listed = [each.split(" | ") for each in lines if each.startswith(f"| {' with '.join(pair)} |")]
    expected = next((why[:-2] for _, verbs, why in listed if verb in verbs), None)
    assert combinations.refused_pair(verb, pair) == expected


@pytest.mark.parametrize("verb", ["smooth", "threshold", "cluster"])
def test_commands_and_estimators_agree_with_the_functions(verb):
    assert combinations.refusal(verb, ("poisson", "weights"), others=True) is None


def test_an_ordinal_series_is_tested():
    assert combinations.refusal("change_test", ("ordinal", "serial")) is None


def test_a_kink_is_located_in_many_series():
    assert combinations.refusal("threshold", ("groups", "serial")) is None


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("2029/series/70/smooth", 0),  # A monotone curve, where the likelihood is not concave.
        ("2029/panel/22/threshold", 0),  # A surface whose noise is rounding error.
        ("2029/panel/8/placebo-curve", 25),  # Random effects beside a curve that starts too rough.
        ("2029/independent/301/smooth", 0),  # A varying coefficient of a column that also bends.
        ("2029/independent/279/cluster", 0),  # A curve that separates the outcome.
        ("2030/independent/225/placebo-curve", 2),  # Rows far on the wrong side of a cloglog.
        ("2030/panel/28/placebo-curve", 31),  # Random effects that separate the outcome.
        ("2030/independent/43/change_test", 0),  # A step near the edge, with a bound of its own.
        ("2030/independent/33/cluster", 0),  # A curve with too few values to test.
        ("2030/panel/43/placebo-change_test", 28),  # A row of few trials, tied with a wild one.
        ("2030/independent/164/threshold", 0),  # A covariate beside its nearly straight log.
        ("2030/independent/50/smooth", 0),  # A varying coefficient of a column with many knots.
        ("2031/independent/181/threshold", 0),  # A kink at a value of 0, up to rounding.
        ("2031/series/15/smooth", 0),  # A series whose thin tail is noisy.
        ("2031/series/21/placebo-linear", 10),  # A few counts that hold all the information.
        ("2032/independent/154/placebo-linear", 16),  # Firth's first step is all but infinite.
        ("2032/independent/6/change_test", 0),  # Cut points that a threshold sends to infinity.
    ],
)
def test_hard_problems_pass_every_check(name, draw):
    job = Job.named(name)
    outcome = jobs.run(job, [list(job.calls())[draw]], set(job.checks) - {"seed"}, 120)
    assert outcome.misses
    assert not any(outcome.misses.values())
