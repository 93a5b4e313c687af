"""Every verb with every pair of features: `python -m trust.combinations` writes the page.

A call works if it fits, prints, and its model saves, loads and predicts the same. It is refused if
it raises one of the library's own errors. Anything else is a fault, and stops the run.
"""

import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import flexlogit as fl
from trust import interfaces

PAGE = Path(__file__).parents[1] / "docs" / "combinations.md"
VERBS = {
    "smooth": {},
    "threshold": {"at": "t", "breaks": 1, "draws": 99},
    "change_test": {"at": "t", "draws": 99},
    "cluster": {"k": 2, "effort": 0.1},
    "explore": {},
}


class Feature(NamedTuple):
    outcome: str = ""
    term: str = ""
    options: tuple = ()


def _given(outcome="", **options):
    return Feature(outcome, "", tuple(options.items()))


FEATURES = {
    "gaussian": _given("level", family="gaussian"),
    "poisson": _given("count", family="poisson"),
    "negative binomial": _given("count", family="negative_binomial"),
    "beta-binomial": _given("share", family="beta_binomial", trials="m"),
    "gamma": _given("amount", family="gamma"),
    "ordinal": _given("grade", family="ordinal"),
    "probit link": _given("y", link="probit"),
    "log link": _given("y", link="log"),
    "Surv()": _given("Surv(amount, y)"),
    "strata()": Feature(term="strata(set)"),
    "curve by group": Feature(term="s(a, by=g)"),
    "surface": Feature(term="te(u, v, k=4)"),
    "cyclic": Feature(term="s(hour, period=24)"),
    "monotone": Feature(term="s(b, shape='increasing')"),
    "fixed df": Feature(term="s(c, df=3)"),
    "random effect": Feature(term="(1 | clinic)"),
    "select": Feature(term="s(d)", options=(("select", True),)),
    "shrink": _given(shrink=True),
    "missing": Feature(term="gappy", options=(("missing", "indicator"),)),
    "weights": _given(weights="w"),
    "freq_weights": _given(freq_weights="f"),
    "groups": _given(groups="site"),
    "psu and strata": _given(psu="site", strata="region"),
    "serial": _given(serial="day"),
}
PAIRS = [pair for pair in combinations(FEATURES, 2) if not all(FEATURES[n].outcome for n in pair)]


@cache
def rows(n=320):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((n, 8)), columns=list("xtuvabcd")).assign(day=np.arange(n))
    data["set"], data["site"], data["clinic"] = data.day // 4, data.day // 8, data.day % 16
    data["region"], data["g"] = data.site // 10, rng.choice(["a", "b"], n)
    data["w"], data["f"] = (
        each[data["set"]] for each in (rng.uniform(1, 2, n), rng.integers(1, 3, n))
    )
    eta = data.x + data.b + np.abs(2 * data.t - 1) - 2 + rng.normal(0, 0.3, 16)[data.clinic]
    level = eta + rng.normal(size=n) + 4 * (data.site % 2)
    return data.assign(
        y=1 * (rng.logistic(size=n) < eta),
        level=level,
        amount=np.exp(level / 2),
        count=rng.poisson(np.exp(level / 2)),
        grade=np.digitize(level, [0, 2, 4]),
        share=rng.binomial(10, 1 / (1 + np.exp(1 - level / 2))),
        m=10,
        hour=rng.integers(0, 24, n),
        gappy=np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
    )


def refusal(verb, names, draws=False, others=False):
    """None if it works. With `draws`, it must give a report too; and with `others`, the command
    and any estimator must agree.
    """
    features, data = [FEATURES[name] for name in names], rows()
    outcome = max(each.outcome for each in features) or "y"
    formula = " + ".join([f"{outcome} ~ x", *(each.term for each in features if each.term)])
    options = VERBS[verb] | {k: each for feature in features for k, each in feature.options}
    with warnings.catch_warnings(action="ignore", category=fl.FlexlogitWarning):
        try:
            result = getattr(fl, verb)(formula, data, n_jobs=1, **options)
        except (fl.OptionError, fl.FormulaError, fl.DataError) as error:
            if others:
                interfaces.check_command(verb, formula, data, options, error)
            return str(error).split(". ")[0].removesuffix(".")
        assert result.to_json() and (result.report() if draws else result.summary())
        if others:
            interfaces.check_command(verb, formula, data, options, result)
            interfaces.check_estimator(verb, formula, data, options, result)
        if verb != "change_test":
            model = getattr(result, "best", result)
            with tempfile.TemporaryDirectory() as folder:
                model.save(path := Path(folder, "model.json"))
                found = fl.load(path).predict(data)
            assert np.isfinite(found).all() and np.array_equal(found, model.predict(data))
    return None


def line(name, draws=False):
    cells = (refusal(verb, [name], draws, draws) or "yes" for verb in VERBS)
    return f"| {name} | {' | '.join(cells)} |".replace("(1 | ", "(1 \\| ")


def refused_pair(verb, pair, others=False):
    """Its refusal, unless one of the two is refused alone."""
    return None if any(_alone(verb, name) for name in pair) else refusal(verb, pair, others=others)


@cache
def _alone(verb, name):
    return refusal(verb, [name])


def _reasons(pair):
    return {verb: refused_pair(verb, pair, others=True) for verb in VERBS}


def main():
    with ProcessPoolExecutor() as pool:
        singles, refused = list(pool.map(partial(line, draws=True), FEATURES)), {}
        for pair, reasons in zip(PAIRS, pool.map(_reasons, PAIRS), strict=True):
            for verb in filter(reasons.get, reasons):
                refused.setdefault((" with ".join(pair), reasons[verb]), []).append(verb)
    PAGE.write_text(page(singles, refused), "utf-8")


def page(singles, refused):
    pairs = (f"| {pair} | {', '.join(verbs)} | {why} |" for (pair, why), verbs in refused.items())
    return "\n".join(
        [
            "# What combines with what\n",
            "Written by `python -m trust.combinations`, which tries each verb with each feature, "
            "and with each pair. The command gives the function's finding or refusal, and an "
            "estimator that has the features predicts as the function's model does.\n",
            f"| Feature | {' | '.join(VERBS)} |",
            "|---" * (len(VERBS) + 1) + "|",
            *singles,
            "\nEvery pair of features that a verb takes works too, but for these.\n",
            "| Pair | Verbs | Reason |\n|---|---|---|",
            *pairs,
            "",
        ]
    )


if __name__ == "__main__":
    main()
