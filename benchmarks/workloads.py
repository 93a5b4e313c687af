"""Simulated data. `varied` and `tallied` are unlike the rest, on which the goals are stated."""

import numpy as np
import pandas as pd
from scipy import signal
from scipy.special import expit

from studies import designs


def _linear(rng, n):
    table = pd.DataFrame({f"x{j + 1}": rng.normal(size=n) for j in range(5)})
    return table, table.to_numpy() @ [0.5, -0.5, 0.25, 0.0, 1.0]


def smooth(rng, n):
    (table, eta), u = _linear(rng, n), rng.uniform(size=n)
    return table.assign(u1=u, y=rng.binomial(1, expit(eta + np.sin(2 * np.pi * u))))


def additive(rng, n):
    """u4 has no effect."""
    (table, eta), u = _linear(rng, n), rng.uniform(size=(4, n))
    eta += np.sin(2 * np.pi * u[0]) + np.exp(u[1]) - 2.5 + 2 * np.exp(-40 * (u[2] - 0.4) ** 2)
    return table.assign(**{f"u{j + 1}": u[j] for j in range(4)}, y=rng.binomial(1, expit(eta)))


def wide(rng, n, curves=20):
    """Skewed covariates, all but four of which do nothing."""
    u = rng.lognormal(0, 0.7, (curves, n))
    eta = -2 + np.log(u[0]) + np.sin(2 * u[1]) + 0.3 * u[2] - np.minimum(u[3], 1.5)
    table = pd.DataFrame({f"u{j + 1}": u[j] for j in range(curves)})
    return table.assign(y=rng.binomial(1, expit(eta)))


def wider(rng, n):
    return wide(rng, n, 66)


def cluster(rng, n):
    return designs.generate("three, 2 covariates", n, 20, rng).drop(columns="cluster")


def wide_clusters(rng, n):
    table = pd.DataFrame(rng.normal(size=(n, 12))).add_prefix("x")
    eta = np.where(rng.random(n) < 0.6, 1 - table.x0, table.x0 - 1) + 0.3 * table.x1
    return table.assign(m=20, y=rng.binomial(20, expit(eta)))


def step(rng, n):
    z = rng.uniform(size=n)
    return pd.DataFrame({"z": z, "y": rng.normal(size=n) + 8 / np.sqrt(n) * (z > 0.6)})


def threshold(rng, n):
    table = pd.DataFrame(
        {"x1": rng.normal(size=n), "x2": rng.normal(size=n), "z": rng.uniform(size=n)}
    )
    eta = -1 + 0.5 * table.x1 - 0.5 * table.x2 - table.z + 5 * np.maximum(table.z - 0.6, 0)
    return table.assign(y=rng.binomial(1, expit(eta)))


def kinks(rng, n):
    """Binary, with a slope in z that changes at 0.25, 0.5 and 0.75."""
    table = pd.DataFrame({"x1": rng.normal(size=n), "x2": rng.normal(size=n)})
    table["z"] = rng.uniform(size=n)
    bends = np.maximum(table.z.to_numpy()[:, None] - [0.25, 0.5, 0.75], 0) @ [-12, 12, -12]
    return table.assign(y=rng.binomial(1, expit(-1 + 0.5 * table.x1 + 6 * table.z + bends)))


def steps(rng, n):
    """An evenly spaced series whose mean jumps five times."""
    z = np.arange(n) / n
    levels = np.array([0, 1, 0, 2, 1, 0])[np.searchsorted([0.15, 0.3, 0.5, 0.7, 0.85], z)]
    return pd.DataFrame({"z": z, "y": rng.normal(levels * 20 / np.sqrt(n))})


def varied(rng, n):
    """A skewed covariate, many columns and levels, and an outcome of each kind."""
    table = pd.DataFrame(rng.normal(size=(n, 40))).add_prefix("c")
    z, person, x = rng.gamma(4, size=n), np.arange(n) // 5, table.c0
    eta = 0.5 * x + 0.5 * np.abs(z - 4) - 1
    hidden = rng.random(n) < expit(table.c1)
    crossed, of_person = (
        np.where(hidden, 1.5 - x, x - 1.5),
        np.where(hidden[person], 1.5 - x, x - 1.5),
    )
    bend = np.abs(z - 4) / np.sqrt(n)  # Weak enough that p-values must be simulated.
    return table.assign(
        z=z,
        tied=np.round(z),
        f=[f"L{each}" for each in rng.integers(200, size=n)],
        g=rng.choice(list("abcd"), n),
        person=person,
        w=rng.integers(1, 6, n),
        m=20,
        y=rng.binomial(1, expit(eta)),
        rare=rng.binomial(1, expit(eta - 4.5)),
        successes=rng.binomial(20, expit(eta)),
        count=rng.poisson(np.exp(eta / 2)),
        level=rng.normal(eta),
        split=rng.binomial(20, expit(crossed)),
        split_level=rng.normal(crossed, 0.5),
        split_count=rng.poisson(np.exp(1 + crossed / 2)),
        split_person=rng.binomial(1, expit(of_person)),
        faint=rng.binomial(1, expit(0.5 * x + 6 * bend)),
        faint_level=rng.normal(0.5 * x + 3 * bend),
    )


def tallied(rng, n):
    """A row for the events and one for the non-events of each setting, with their number in w."""
    table = varied(rng, n // 2)[["c0", "z", "m", "successes"]]
    return pd.concat(
        [table.assign(y=1, w=table.successes), table.assign(y=0, w=table.m - table.successes)],
        ignore_index=True,
    )


def mixed(rng, n):
    """Binary, with a random intercept for groups g of about 20 rows."""
    table = pd.DataFrame({f"x{j + 1}": rng.normal(size=n) for j in range(3)})
    table["g"] = rng.integers(n // 20, size=n)
    eta = 0.5 * (table.x1 - table.x2) - 1 + rng.normal(size=n // 20)[table.g]
    return table.assign(y=rng.binomial(1, expit(eta)))


def crossed(rng, n):
    """The same, crossed with a factor h of about 200 rows a level."""
    table = pd.DataFrame({f"x{j + 1}": rng.normal(size=n) for j in range(3)})
    table["g"], table["h"] = rng.integers(n // 20, size=n), rng.integers(n // 200, size=n)
    eta = rng.normal(size=n // 20)[table.g] + rng.normal(0, 0.5, n // 200)[table.h]
    return table.assign(y=rng.binomial(1, expit(eta + 0.5 * (table.x1 - table.x2) - 1)))


def survey(rng, n):
    """Binary, with weights and two PSUs in each of 50 strata. b1 to b5 are a fixed spline in u1."""
    table = pd.DataFrame({f"x{j + 1}": rng.normal(size=n) for j in range(5)})
    table["u1"], table["psu"] = rng.uniform(size=n), rng.integers(100, size=n)
    table["stratum"], table["w"] = table.psu // 2, rng.lognormal(9, 0.8, n)
    eta = 0.5 * table.x1 + np.sin(2 * np.pi * table.u1) + rng.normal(0, 0.3, 100)[table.psu]
    powers = [table.u1**j for j in (1, 2, 3)] + [
        np.maximum(table.u1 - k / 3, 0) ** 3 for k in (1, 2)
    ]
    columns = {f"b{j + 1}": each for j, each in enumerate(powers)}
    return table.assign(**columns, y=rng.binomial(1, expit(eta - 1)))


def surface(rng, n):
    table = pd.DataFrame(rng.normal(size=(n, 2)), columns=["x1", "x2"])
    table["u1"], table["u2"] = rng.uniform(size=(2, n))
    eta = 0.5 * table.x1 + np.sin(5 * table.u1) * np.cos(4 * table.u2) + table.u2
    return table.assign(y=1 * (rng.logistic(size=n) < eta))


def survival(rng, n):
    """Times are in whole days, and about a third of the rows have an event."""
    table = pd.DataFrame(rng.normal(size=(n, 5)), columns=[f"x{j}" for j in range(1, 6)])
    table["u1"] = rng.uniform(size=n)
    hazard = np.exp(0.5 * table.x1 - 0.5 * table.x2 + np.sin(2 * np.pi * table.u1)) / 5000
    death, leaving = rng.exponential(1 / hazard), rng.uniform(0, 3650, n)
    return table.assign(time=np.ceil(np.minimum(death, leaving)), event=1 * (death <= leaving))


def matched(rng, n):
    """Sets of five, with two cases each."""
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x1", "x2", "x3"])
    table["set"] = np.arange(n) // 5
    ranks = (0.5 * table.x1 + rng.logistic(size=n)).groupby(table["set"]).rank()
    return table.assign(y=1 * (ranks > 3))


def series(rng, rows):
    """A curve, with errors that follow an autoregression."""
    x, errors = rng.random(rows), signal.lfilter([1.0], [1.0, -0.6], rng.normal(size=rows))
    return pd.DataFrame({"time": np.arange(rows), "x": x, "y": np.sin(6 * x) + errors})
