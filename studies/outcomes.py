"""Outcomes of each kind, drawn around a given signal."""

import numpy as np
from scipy.special import expit

GAUSSIAN = ("normal", "heavy tails", "skewed", "unequal variance", "skewed and unequal")
LEVELS = {
    "0/1 common": -0.3,
    "0/1 rare": -3.0,
    "poisson": 1.0,
    "negative binomial": 1.0,
    "sparse poisson": -2.0,
    "binomial": -0.5,
    "beta-binomial": -0.5,
}


def draw(rng, kind, signal, z=None):
    """The outcome's columns, and the options that describe them.

    `signal` is on the link scale. Unequal variances triple in the top fifth of `z`, in [0, 1].
    """
    n, signal = len(signal), signal + LEVELS.get(kind, 0.0)
    if kind in GAUSSIAN:
        errors = rng.normal(size=n)
        if kind == "heavy tails":
            errors = rng.standard_t(3, n) / np.sqrt(3)
        if "skewed" in kind:
            errors = (np.exp(errors) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))
        if "unequal" in kind:
            errors = errors * np.where(z > 0.8, 3, 1)
        return {"y": signal + errors}, {"family": "gaussian"}
    if kind in ("0/1 common", "0/1 rare"):
        return {"y": rng.binomial(1, expit(signal))}, {}
    if kind in ("poisson", "negative binomial", "sparse poisson"):
        mean = np.exp(signal)
        if kind == "negative binomial":
            mean = mean * rng.gamma(2, 1 / 2, n)
        return {"y": rng.poisson(mean)}, {"family": "poisson"}
    trials, chance = rng.integers(5, 41, n), expit(signal)
    if kind == "beta-binomial":
        chance = rng.beta(9 * chance, 9 * (1 - chance))
    elif kind != "binomial":
        raise ValueError(kind)
    return {"y": rng.binomial(trials, chance), "m": trials}, {"trials": "m"}
