"""A distribution with a link, at some value of its extra parameters."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from flexlogit.engine import rowmath
from flexlogit.engine.jit import Routine, kernel
from flexlogit.engine.rowmath import BLOCK, packed
from flexlogit.engine.simd import call
from flexlogit.errors import OptionError, check_choice, quoted
from flexlogit.families.distribution import DISTRIBUTIONS, Distribution
from flexlogit.families.errors import censored_mean
from flexlogit.families.links import LINKS, Link
from flexlogit.families.outcome import Outcome

_MARGIN = 1e-9  # How near the mean may come to a bound that its link could cross.


class RowTerms(NamedTuple):
    """Per row: the log-likelihood less its constant, its slope in eta, and minus its curvature."""

    loglik: np.ndarray
    residual: np.ndarray
    weight: np.ndarray

    @property
    def pull(self) -> np.ndarray:
        """Near zero only for a row that is fitted at 0 or 1, and rightly so."""
        return np.maximum(self.weight, np.abs(self.residual))


class ExtraTerms(NamedTuple):
    """For extra parameters α: per row ∂l/∂α and −∂²l/∂α∂η, and in sum −∂²l/∂α∂α′."""

    scores: np.ndarray
    across: np.ndarray
    information: np.ndarray


@dataclass(frozen=True)
class Family:
    name: str
    link_name: str
    levels: tuple[float, ...] = ()  # What each level of an ordinal outcome counts for in its mean.
    extras: tuple[float, ...] = ()  # Zeros, if there are none here.
    is_held: bool = False  # Whether a single fit leaves the extra parameters as they are.
    is_expected: bool = False  # Whether weights are expected ones, for a covariance.
    limits: tuple[float, ...] = ()  # The floor and ceiling of a censored measurement.
    wall: float = 1e9  # The curvature, per trial, that keeps a mean within its bounds.
    is_null: bool = False  # Whether expected weights are variances even near a bound, up to `wall`.

    @classmethod
    def of(cls, name: str, link: str | None = None) -> Self:
        check_choice(
            "family", name, [key for key, each in DISTRIBUTIONS.items() if each.is_offered]
        )
        distribution = DISTRIBUTIONS[name]
        link = distribution.default_link if link is None else link
        check_choice("link", link, LINKS)
        if not distribution.takes(LINKS[link]):
            fitting = [each.name for each in LINKS.values() if distribution.takes(each)]
            raise OptionError(f"The {name} family has no {link} link. It has {quoted(fitting)}.")
        return cls(name, link)

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in another process."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def distribution(self) -> Distribution:
        return DISTRIBUTIONS[self.name]

    @cached_property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def title(self) -> str:
        return self.name.replace("beta_", "beta-").replace("_", " ").replace("cox", "Cox")

    @property
    def is_relative(self) -> bool:
        """Whether a baseline takes the intercept's place, so that the mean is only a ratio."""
        return self.distribution.compared is not None

    @cached_property
    def has_scale(self) -> bool:
        return self.distribution.has_scale

    @cached_property
    def is_canonical(self) -> bool:
        """Then the observed information is the expected one."""
        distribution = self.distribution
        return bool(distribution.canonical_rows) and self.link_name == distribution.default_link

    @cached_property
    def is_least_squares(self) -> bool:
        """Then the log-likelihood is a parabola, and one Newton step is exact."""
        return self.has_scale and self.is_canonical

    @cached_property
    def is_bounded(self) -> bool:
        """Whether the link could take the mean out of its range."""
        return bool(_range(self.name, self.link_name)[2:] != (0, 0))

    @cached_property
    def can_separate(self) -> bool:
        """Whether some rows may be fitted best as eta goes to infinity."""
        return not self.has_scale and self.link.means[0] == 0

    @property
    def mean_name(self) -> str:
        return self.distribution.mean_name

    @property
    def scale_name(self) -> str:
        return self.link.scale_name.format(self.mean_name)

    @property
    def ratio_name(self) -> str | None:
        name = self.link.ratio_name
        return name and name.format(self.mean_name.replace("probability", "risk"))

    @cached_property
    def extra_count(self) -> int:
        return self.distribution.extra_count(len(self.levels))

    @cached_property
    def estimated(self) -> int:
        """How many extra parameters follow the coefficients of a single fit."""
        return 0 if self.is_held or self.has_scale else self.extra_count

    def with_extras(self, extras: np.ndarray) -> Self:
        return replace(self, extras=tuple(extras.tolist()))

    def at(self, coefficients: np.ndarray) -> Self:
        """With the extra parameters that end a single fit's coefficients."""
        return self.with_extras(coefficients[-self.estimated :]) if self.estimated else self

    def held(self, coefficients: np.ndarray) -> Self:
        return replace(self.at(coefficients), is_held=True) if self.estimated else self

    @cached_property
    def expected(self) -> Self:
        is_same = self.is_canonical or not self.distribution.has_expected_weights
        return self if is_same else replace(self, is_expected=True)

    @cached_property
    def compiled(self) -> np.ndarray:
        """As kernels take it: see `rowmath.ROWS`."""
        extras = self.extras or (0.0,) * self.extra_count
        limits = self.limits or (-math.inf, math.inf)
        low, high, *walls = _range(self.name, self.link_name)
        ends = low, high, *(self.wall * each for each in walls)
        settings = *ends, self.is_expected * (1 + self.is_null), *limits, len(extras), *extras
        return np.array(_addresses(self.name, self.link_name, self.is_canonical) + settings)

    def rows(self, eta: np.ndarray, outcome: Outcome) -> RowTerms:
        """Terms of single rows, whatever their counts. `eta` includes the offset."""
        out = np.empty((3, len(eta)))
        _row_terms(self.compiled, packed(eta), *outcome.for_kernels, out)
        if outcome.has_weights:
            out *= outcome.weights
        return RowTerms(out[0], out[1], out[2])

    def extra_rows(self, eta: np.ndarray, outcome: Outcome, shares: np.ndarray) -> ExtraTerms:
        """`shares` are the rows' multipliers in the information."""
        count = self.extra_count
        out, information = np.empty((2, count, len(eta))), np.zeros((count, count))
        shares = shares * outcome.weights if outcome.has_weights else shares
        arrays = map(packed, (eta, outcome.y, outcome.trials, shares))
        _extra_terms(self.compiled.copy(), *arrays, out, information)
        if outcome.has_weights:
            out *= outcome.weights
        return ExtraTerms(out[0], out[1], information)

    def inverse(self, eta: np.ndarray) -> np.ndarray:
        """The link's μ, 1 − μ, μ′ and μ″, along a new first axis."""
        eta = np.asarray(eta, dtype=float)
        out = np.empty((4, eta.size))
        _inverse(float(self.link.inverse.address), np.clip(eta.ravel(), *self.link.limits), out)
        if not np.isfinite(eta).all():  # Clipping hides these. A mean of 0 has eta at −∞.
            out[:, np.isnan(eta.ravel())], out[::2, np.isneginf(eta.ravel())] = np.nan, 0.0
        return out.reshape(4, *eta.shape)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The expected outcome per trial."""
        if self.levels:
            return np.tensordot(self.levels, self.chances(eta), 1)
        mean = np.clip(self.inverse(eta)[0], *self.distribution.means)
        return (
            censored_mean(mean, math.exp(self.extras[0]), self.limits)[0] if self.limits else mean
        )

    def mean_slopes(self, eta: np.ndarray) -> np.ndarray:
        """Of the mean: in eta, and then in each extra parameter that it depends on."""
        if self.limits:
            mean, _, slope, _ = self.inverse(eta)
            return (slope * censored_mean(mean, math.exp(self.extras[0]), self.limits)[1])[None]
        if not self.levels:
            return self.inverse(eta)[2:3]
        by_cut = (self.inverse(self.to_cuts(eta))[2].T * np.diff(self.levels)).T
        return np.concatenate([by_cut.sum(axis=0, keepdims=True), -by_cut[1:]])

    def chances(self, eta: np.ndarray) -> np.ndarray:
        """Of each level of an ordinal outcome, along a new first axis."""
        return np.diff(self.inverse(self.to_cuts(eta))[0], axis=0, prepend=0.0, append=1.0)

    def to_cuts(self, eta: np.ndarray) -> np.ndarray:
        return np.subtract.outer([0.0, *self.extras], eta)

    def eta(self, mean: np.ndarray) -> np.ndarray:
        """At which the outcome has this mean."""
        if not self.levels:
            with np.errstate(divide="ignore"):
                return np.clip(self.link.function(mean), *self.link.limits)
        return _bisect(self.mean, mean, -40.0, 40.0 + max(self.extras, default=0.0))

    def observed(self, outcome: Outcome) -> np.ndarray:
        """Each row's outcome, in the units of `mean` times its trials."""
        return np.take(self.levels, outcome.y.astype(np.int64)) if self.levels else outcome.y

    def sizes(self, outcome: Outcome) -> np.ndarray:
        """Each row's trials, or the exposure that a log link's offset stands for."""
        if self.link.means == (0, math.inf) and outcome.has_offset:
            return outcome.trials * np.exp(np.clip(outcome.offset, -300, 300))
        return outcome.trials

    def skew(self, eta: np.ndarray) -> np.ndarray:
        """For a "tested" variance: the score's third cumulant over its second."""
        if self.is_canonical:  # Then it is μ″/μ′, which keeps its digits near 0 and 1.
            _, _, slope, bend = self.inverse(eta)
            return bend / slope
        low, high, *_ = _range(self.name, self.link_name)
        eta = np.clip(eta, low, high)  # As in `rows`.
        return self.distribution.skewness(self.mean(eta)) * self.inverse(eta)[2]

    def saturated(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """Each row's term of the log-likelihood where its mean is its outcome."""
        if self.has_scale or self.levels:
            return np.zeros(np.shape(y))
        mean, out = np.maximum(y / trials, 1e-100), np.empty((4, len(y)))
        rest, density = np.maximum(1 - mean, 1e-100), float(self.distribution.density.address)
        _density(density, self.compiled, packed(y), packed(trials), mean, rest, out)
        return out[0]

    def ceiling(self, outcome: Outcome) -> float:
        """The sum of `saturated`, to which a perfectly fitted 0 or 1 adds nothing."""
        is_counted = self.distribution.support == "counts"
        some = outcome.take(np.flatnonzero(outcome.y > 0 if is_counted else outcome.trials > 1))
        if not len(some):
            return 0.0
        return float(some.shares @ self.saturated(some.y, some.trials))

    def draw(self, rng: np.random.Generator, eta: np.ndarray, trials: np.ndarray) -> np.ndarray:
        if self.levels:
            return (rng.random(eta.shape) > self.inverse(self.to_cuts(eta))[0]).sum(axis=0) * 1.0
        return self.distribution.draw(rng, self.mean(eta), trials, np.array(self.extras))


@cache
def _addresses(name: str, link_name: str, is_canonical: bool) -> tuple[float, ...]:
    """Only what the family uses is compiled."""
    distribution, link = DISTRIBUTIONS[name], LINKS[link_name]
    extra = distribution.extra_rows if distribution.extra_count(3) else None
    used: tuple[Routine | None, ...]
    if is_canonical:
        used = distribution.canonical_rows, extra, None, None
    else:
        used = distribution.rows, extra, link.inverse, getattr(distribution, "density", None)
    return tuple(float(each.address if each else 0) for each in used)


@cache
def _range(name: str, link_name: str) -> tuple[float, ...]:
    """Of eta, and 1 for a wall at each end where the link would take the mean out of range."""
    distribution, link = DISTRIBUTIONS[name], LINKS[link_name]
    ends, walls = list(link.limits), [0.0, 0.0]
    margin = 1e-80 if distribution.has_scale else _MARGIN  # A measurement may be in any units.
    for side, inward in enumerate((1, -1)):
        bound = distribution.means[side]
        if inward * (bound - link.means[side]) > 0:
            ends[side] = float(link.function(np.array(bound + inward * margin)))
            walls[side] = 0.0 if distribution.has_scale else 1.0
    return (*ends, *walls)


def _bisect(function: Any, targets: np.ndarray, low: float, high: float) -> np.ndarray:
    """Where a rising function reaches each target."""
    places, step = np.full(np.shape(targets), (low + high) / 2), (high - low) / 4
    for _ in range(52):
        places, step = places + np.where(function(places) < targets, step, -step), step / 2
    return places


@kernel
def _row_terms(
    family: np.ndarray, eta: np.ndarray, y: np.ndarray, trials: np.ndarray, out: np.ndarray
) -> None:
    loglik, score, weight = out[0], out[1], out[2]
    for i in range(0, y.size, BLOCK):
        sizes = trials[i:] if trials.size == y.size else trials
        rowmath.family_rows(
            family, eta[i:], y[i : i + BLOCK], sizes, loglik[i:], score[i:], weight[i:]
        )


@kernel
def _extra_terms(
    family: np.ndarray,
    eta: np.ndarray,
    y: np.ndarray,
    trials: np.ndarray,
    shares: np.ndarray,
    out: np.ndarray,
    information: np.ndarray,
) -> None:
    scores, across = out[0].reshape(-1), out[1].reshape(-1)
    for i in range(0, y.size, BLOCK):
        rows = (min(BLOCK, y.size - i), family, eta[i:], y[i:], trials[i:], y.size)
        call(family[rowmath.EXTRA_ROWS], (*rows, scores[i:], across[i:], shares[i:], information))


@kernel
def _inverse(address: float, eta: np.ndarray, out: np.ndarray) -> None:
    call(address, (eta.size, eta, out[0], out[1], out[2], out[3]))


@kernel
def _density(
    address: float,
    family: np.ndarray,
    y: np.ndarray,
    trials: np.ndarray,
    mean: np.ndarray,
    rest: np.ndarray,
    out: np.ndarray,
) -> None:
    call(address, (y.size, family, y, trials, mean, rest, out[0], out[1], out[2], out[3]))
