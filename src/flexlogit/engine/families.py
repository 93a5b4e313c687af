"""The three exponential families, with their canonical links."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from flexlogit.engine import rowmath
from flexlogit.engine.jit import kernel


@dataclass(frozen=True)
class Outcome:
    """The response of some rows, and what comes with it. Every array has one value per row."""

    y: np.ndarray
    trials: np.ndarray
    offset: np.ndarray
    counts: np.ndarray  # How many times each row occurs.

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def has_offset(self) -> bool:
        return bool(_stored(self.offset).any())

    @cached_property
    def has_counts(self) -> bool:
        return bool((_stored(self.counts) != 1).any())

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(_take(getattr(self, field.name), rows) for field in fields(self)))

    @classmethod
    def of(cls, y: np.ndarray, **given: np.ndarray | None) -> Self:
        """Fill what is not given with constants, which take no memory."""
        filled = {}
        for name, default in (("trials", 1.0), ("offset", 0.0), ("counts", 1.0)):
            value = given.get(name)
            filled[name] = np.broadcast_to(default, len(y)) if value is None else value
        return cls(y, **filled)


def _stored(values: np.ndarray) -> np.ndarray:
    """A constant's one value. Only a short cut, since pickling writes constants out in full."""
    return values[:1] if values.strides == (0,) else values


def _take(values: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    if values.strides == (0,) and isinstance(rows, np.ndarray) and rows.dtype != bool:
        return np.broadcast_to(values[:1], len(rows))
    return values[rows]


def packed(values: np.ndarray) -> np.ndarray:
    """The one array layout that kernels are compiled for."""
    flags = values.flags
    if flags.c_contiguous and flags.writeable and values.dtype == np.float64:
        return values
    return np.array(values, dtype=np.float64, order="C")


class RowTerms(NamedTuple):
    """Per row: the log-likelihood less its constant, its slope in eta, and minus its curvature."""

    loglik: np.ndarray
    residual: np.ndarray
    weight: np.ndarray

    @property
    def pull(self) -> np.ndarray:
        """Near zero only for a row that is fitted at 0 or 1, and rightly so."""
        return np.maximum(self.weight, np.abs(self.residual))


@kernel
def _row_terms(
    code: int, eta: np.ndarray, y: np.ndarray, trials: np.ndarray, precision: float, out: np.ndarray
) -> None:
    rowmath.family_rows(code, eta, y, trials, precision, out[0], out[1], out[2])


def _times_log(factor: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Zero where both are. NumPy's log is vectorised, and SciPy's xlogy is not."""
    return factor * np.log(np.maximum(value, 1e-300))


class Family:
    name: str
    code: int
    link_name: str
    ratio_name: str | None  # What exp(coefficient) is called.
    mean_name: str

    def rows(self, eta: np.ndarray, outcome: Outcome, variance: float = 1.0) -> RowTerms:
        """Terms of single rows, whatever their counts. `eta` includes the offset."""
        out = np.empty((3, len(eta)))
        y, trials = packed(outcome.y), packed(outcome.trials)
        _row_terms(self.code, packed(eta), y, trials, 1.0 / variance, out)
        return RowTerms(*out)

    def link(self, mean: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The expected response per trial."""
        raise NotImplementedError

    def unit_variance(self, mean: np.ndarray) -> np.ndarray:
        """The variance per trial, which is also the slope of the mean in eta."""
        raise NotImplementedError

    def skew(self, eta: np.ndarray) -> np.ndarray:
        """For counts, the slope of the log variance in eta: the third cumulant over the second."""
        return 1 - 2 * self.mean(eta) if self.name == "binomial" else np.ones_like(eta)

    def constant(self, outcome: Outcome) -> float:
        """What `rows` leaves out of the full log-likelihood, apart from the gaussian variance."""
        raise NotImplementedError

    def saturated(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """The largest value that each row's term of the log-likelihood can take."""
        raise NotImplementedError

    def ceiling(self, outcome: Outcome) -> float:
        """The sum of `saturated`, to which a perfectly fitted 0 or 1 adds nothing."""
        rows = np.flatnonzero(outcome.y > 0 if self.name == "poisson" else outcome.trials > 1)
        return float(outcome.counts[rows] @ self.saturated(outcome.y[rows], outcome.trials[rows]))

    def shrunk_mean(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """The observed mean, moved off any value at which the link is infinite."""
        raise NotImplementedError

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, trials: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        raise NotImplementedError


class Binomial(Family):
    name, code, link_name = "binomial", rowmath.BINOMIAL, "log odds"
    ratio_name, mean_name = "odds ratio", "probability"

    def link(self, mean: np.ndarray) -> np.ndarray:
        return special.logit(mean)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return special.expit(eta)

    def unit_variance(self, mean: np.ndarray) -> np.ndarray:
        return mean * (1 - mean)

    def constant(self, outcome: Outcome) -> float:
        several = np.flatnonzero(outcome.trials > 1)
        y, trials = outcome.y[several], outcome.trials[several]
        ways = special.gammaln(trials + 1) - special.gammaln(y + 1)
        return float(outcome.counts[several] @ (ways - special.gammaln(trials - y + 1)))

    def saturated(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return _times_log(y, y / trials) + _times_log(trials - y, 1 - y / trials)

    def shrunk_mean(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return (y + 0.5) / (trials + 1)

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, trials: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        return rng.binomial(trials.astype(np.int64, order="C"), self.mean(eta)).astype(float)


class Poisson(Family):
    name, code, link_name = "poisson", rowmath.POISSON, "log rate"
    ratio_name, mean_name = "rate ratio", "rate"

    def link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def unit_variance(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def constant(self, outcome: Outcome) -> float:
        return -float(np.sum(outcome.counts * special.gammaln(outcome.y + 1)))

    def saturated(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return _times_log(y, y / trials) - y

    def shrunk_mean(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return (y + 0.5) / trials

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, trials: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        return rng.poisson(self.mean(np.minimum(eta, 40.0))).astype(float)


class Gaussian(Family):
    name, code, link_name = "gaussian", rowmath.GAUSSIAN, "mean"
    ratio_name, mean_name = None, "mean"

    def link(self, mean: np.ndarray) -> np.ndarray:
        return mean

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def unit_variance(self, mean: np.ndarray) -> np.ndarray:
        return np.ones_like(mean)

    def constant(self, outcome: Outcome) -> float:
        return -0.5 * float(np.log(2 * np.pi) * outcome.counts.sum())

    def saturated(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.zeros_like(y)

    def shrunk_mean(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return y / trials

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, trials: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        return rng.normal(eta, sigma)


FAMILIES: dict[str, Family] = {each.name: each for each in (Binomial(), Gaussian(), Poisson())}


def gaussian_loglik(squares: np.ndarray | float, rows: float) -> np.ndarray:
    """The full log-likelihood at the best variance, from the residual sum of squares."""
    return -0.5 * rows * (np.log(2 * np.pi * np.maximum(squares, 1e-300) / rows) + 1)
