"""Estimating a series' correlation by REML, in the linear model that approximates a fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
lazy from scipy import optimize

from flexlogit.engine.algebra import each_part, explained, invert
from flexlogit.fitting.correlation import Correlation, Serial, Times
from flexlogit.fitting.dispersion import modelled_variances
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.reml import Spectrum
from flexlogit.fitting.rows import Residuals, over_levels
from flexlogit.fitting.units import unit_model

LOWEST, HIGHEST = -1.0, 3.0  # Of atanh ρ: from −0.76 to 0.995.
ENOUGH_ROWS = 20_000  # They fix ρ to within 0.007.
_MOST_NOISE = 1.5  # Times the family's variance.
_LEAST_SHARE = 0.5
_NODES = 9
_NEGLIGIBLE = 0.02  # A correlation that changes a standard error by 2%.


@dataclass(frozen=True)
class Linearised:
    """Rows in order of time, each over its standard deviation."""

    times: Times
    columns: np.ndarray  # Of the parameters.
    residual: np.ndarray
    slope: np.ndarray  # What turns a column of the model into one of these.
    rest: np.ndarray  # The information on extra parameters that the columns leave.
    is_evened: bool = False  # Whether that deviation follows a covariate.

    @classmethod
    def of(cls, fit: Fit, times: Times, variances: np.ndarray) -> Self:
        """With expected weights, since observed ones would let the columns explain the errors."""
        rows, family = fit.likelihood.chunks.items[0].take(times.order), fit.family
        eta, here = rows.eta(fit.coefficients), replace(family.at(fit.parameters), is_expected=True)
        _, residual, weight = here.rows(eta, rows.outcome)
        own = slice(fit.parameters.size - family.estimated, None)
        across, rest = np.zeros((family.estimated, len(rows))), fit.information[own, own]
        if family.levels:
            weight, across, rest = over_levels(here, eta, rows.outcome)
        sd, basis = np.sqrt(variances[times.order]), fit.likelihood.basis
        columns = rows.matrix.scaled_rows(weight / sd)
        if across.size:
            columns = np.hstack([columns, (across / sd).T])
        columns = columns if basis is None else columns @ basis.matrix
        return cls(times, columns, residual / sd, np.maximum(weight, 1e-100) / sd, rest)


def minimum(deviance: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """Its place and standard error, from a parabola on a grid that is refined around the lowest."""
    places = np.linspace(low, high, _NODES).tolist()
    heights = list(map(deviance, places))
    for _ in range(16):
        best = int(np.argmin(heights))
        sides = [each for each in (best - 1, best + 1) if 0 <= each < len(places)]
        side = max(sides, key=heights.__getitem__)
        if heights[side] < heights[best] + 1.5:
            break
        middle = (places[best] + places[side]) / 2
        places.insert(max(best, side), middle)
        heights.insert(max(best, side), deviance(middle))
    at = min(max(int(np.argmin(heights)), 1), len(places) - 2)
    x, y = np.array(places[at - 1 : at + 2]), np.array(heights[at - 1 : at + 2])
    for is_first in (True, False):
        slopes = np.diff(y) / np.diff(x)
        bend = max((slopes[1] - slopes[0]) / (x[2] - x[0]), (_NODES / (high - low)) ** 2)
        vertex = float(np.clip((x[0] + x[1] - slopes[0] / bend) / 2, x[0], x[2]))
        if is_first:  # A wide parabola misses the lowest point of a skewed curve.
            step = 0.5 * bend**-0.5
            x = np.clip(vertex, low + step, high - step) + step * np.arange(-1, 2)
            y = np.array(list(map(deviance, x.tolist())))
    return vertex, float(bend**-0.5)


class _Restricted:
    """Minus twice the restricted log-likelihood, with each curve at its best smoothing."""

    def __init__(self, fit: Fit, model: Linearised) -> None:
        self.times, self.parameters, self.given = model.times, fit.parameters, fit.penalty
        self.table = np.column_stack([model.columns, model.residual])
        self.penalty, self.parts = fit.penalty.copy(), [s.penalised for s in fit.terms.adaptive]
        is_fixed = (fit.penalty == 0) & model.columns.any(axis=0)
        self.df = max(len(model.times) - int(is_fixed.sum()), 1)
        self.ridge = 1e-10 * (model.columns**2).sum(axis=0) + 1e-200

    def __call__(self, correlation: Correlation) -> tuple[float, float]:
        """And the scale."""
        (gram, _, log_det), penalty = correlation.whitened(self.times, self.table), self.penalty
        information, beta = gram[:-1, :-1] + np.diag(self.ridge), self.parameters

        def squares() -> tuple[float, float]:
            """The least penalised sum, and the log determinant of the penalised information."""
            gradient = gram[-1, :-1] - penalty * beta
            gain, volume = explained(information + np.diag(penalty), gradient)
            left = gram[-1, -1] + penalty @ beta**2 - gain
            return max(left, 1e-10 * gram[-1, -1], 1e-290), volume

        def curves() -> Iterator[tuple[slice, Spectrum, np.ndarray]]:
            found = each_part(information, sides, penalty, self.parts)
            for part, (own, adjusted) in zip(self.parts, found, strict=True):
                spectrum = Spectrum.of(own, information[part, part].trace())
                if spectrum.values.size:
                    yield part, spectrum, adjusted[:, 0] @ spectrum.vectors

        sides, (total, volume) = (gram[-1, :-1] + information @ beta)[:, None], squares()
        lone = list(curves()) if len(self.parts) == 1 else []  # No other penalty can change it.
        for _ in range(2 if self.parts else 0):
            for part, spectrum, z in lone or curves():
                penalty[part] = np.exp(spectrum.best(z**2 * (self.df / total)))
            total, volume = squares()
        log_det += volume - np.log(penalty[penalty > 0]).sum()
        return log_det + self.df * np.log(total), total / self.df

    def capped(self, correlation: Correlation, most: float) -> Correlation:
        """With the share at which the variance that has no memory is at `most` so much.

        Under a fixed share that would grow with the scale, far past the family's own, and any
        series of large counts could pass for a random walk beside noise.
        """

        @cache  # Each call moves the smoothing a little, and the bracket must keep its signs.
        def excess(log_rest: float) -> float:
            scale = self(replace(correlation, share=-np.expm1(log_rest)))[1]
            return log_rest + np.log(scale / most)

        start = np.log1p(-correlation.share)
        if excess(start) <= 0 or excess(start - 20) >= 0:
            return correlation
        return replace(
            correlation, share=-np.expm1(optimize.brentq(excess, start - 20, start, xtol=0.01))
        )

    def matched(self, correlation: Correlation) -> tuple[Correlation, float]:
        """With the scale at which the residuals' sum of squares is as expected.

        Estimates that take no account of the correlation depend on that, and not on the size of
        the surprises from row to row, on which REML's scale rests.
        """
        columns, residual = self.table[:, :-1], self.table[:, -1]
        information = columns.T @ columns
        inverse = invert(information + np.diag(self.given + self.ridge))
        fitted = (2 * inverse - inverse @ information @ inverse) * correlation.gram(
            self.times, columns
        )
        if residual.size - np.vdot(inverse, information) < self.df / 2:  # Curves hide too much.
            return correlation, self(correlation)[1]
        expected = residual.size * (1 + correlation.between) - fitted.sum()
        return correlation, float(residual @ residual / max(expected, 1e-6)) + 1e-290


def _lasting_share(fit: Fit, at: Residuals) -> float:
    """Of a count's variance, the part beyond Poisson's or the binomial's, which has no memory."""
    family, outcome = fit.family.at(fit.parameters), at.rows.outcome
    if family.has_scale or family.levels:
        return 1.0 if family.has_scale else _LEAST_SHARE
    mean = family.mean(at.eta)
    own = outcome.trials * mean * (1 - mean / family.distribution.means[1])
    excess = np.mean((outcome.y - outcome.trials * mean) ** 2 / np.maximum(own, 1e-3))
    return max(1 - 1 / max(float(excess), 1.0), _LEAST_SHARE)


def _with_latent_errors(weights: np.ndarray, scale: float) -> np.ndarray:
    """w + σ² w², for errors on the link scale (Zeger, 1988).

    The intercept then takes up their level. Otherwise, as ρ nears 1, that level would be one more
    covariate, and any misfit would pass for a high ρ.
    """
    return weights * (1 + (scale - 1) * weights / weights.mean())


def estimate_serial(fit: Fit, earlier: Serial | None = None) -> Serial | None:
    """None for an exact fit, or a long series with no correlation to speak of.

    `earlier` is that of the same model at another smoothing. In least squares, REML does not depend
    on the fit, and would only find the same correlations.
    """
    if fit.is_exact:
        return None
    (at,) = fit.residuals.items
    if fit.family.levels:
        variances = over_levels(fit.family.at(fit.parameters), at.eta, at.rows.outcome)[0]
    elif fit.dependence.design is None:
        family, dispersion = fit.family.at(fit.parameters), fit.dispersion if fit.departs else None
        if dispersion is not None and fit.weighting is None and fit.scale > 1:
            variances = _with_latent_errors(modelled_variances(at, family, None), fit.scale)
        else:
            variances = modelled_variances(at, family, dispersion)
    else:
        model = unit_model(fit)
        variances = model.working.variances(model.chunks.items[0]) / model.working.own
    times = fit.serial.times if fit.serial else Times.of(at.rows.sample)
    if len(times) >= ENOUGH_ROWS / 2 and times.starts.size == 1:
        errors, is_next = (at.residual / np.sqrt(variances))[times.order], times.lags[1:] < 1.5
        together = np.mean((errors[1:] * errors[:-1])[is_next]) if is_next.mean() > 0.4 else np.inf
        if abs(together) < _NEGLIGIBLE * np.mean(errors**2):
            return None
    restricted = _Restricted(fit, Linearised.of(fit, times.first(ENOUGH_ROWS), variances))
    is_several = restricted.times.starts.size > 1
    share = _lasting_share(fit, at)
    base = Correlation(0.0, share, 100.0 * is_several)
    usual = max(at.total(at.residual**2 / variances) / max(fit.residual_df, 1.0), 1e-290)

    def varied(name: str, value: float) -> Correlation:
        found = replace(base, **{name: float((np.tanh if name == "rho" else np.exp)(value))})
        if name == "rho" and _LEAST_SHARE < share < 1:
            return restricted.capped(replace(found, share=share), _MOST_NOISE * (1 - share) * usual)
        return found

    def estimated(name: str, low: float, high: float) -> None:
        nonlocal base
        place, sd = minimum(lambda x: restricted(varied(name, x))[0], low, high)
        base, spreads[name] = varied(name, place), (max(place - sd, low), place + sd)

    spreads: dict[str, tuple[float, float]] = {}
    if earlier and fit.family.is_least_squares and fit.dependence.design is None:
        base, sides = earlier.centre[0], [[each for each, _ in ends] for ends in earlier.doubts]
    else:
        estimated("rho", LOWEST * times.is_whole, HIGHEST)
        if is_several:
            estimated("between", -7.0, 9.0)
        sides = [[varied(name, x) for x in ends] for name, ends in spreads.items()]
    scaled = restricted.matched
    doubts = tuple(tuple(map(scaled, ends)) for ends in sides)
    return Serial(times, variances, restricted(base)[1], scaled(base), usual, doubts)


class SerialModel:
    """The variance of a fit's score under given correlations."""

    def __init__(self, fit: Fit, serial: Serial) -> None:
        self.serial, model = serial, Linearised.of(fit, serial.times, serial.variances)
        self.scores = model.columns
        self.scores *= (np.sqrt(serial.variances[serial.times.order]) / model.slope)[:, None]
        self.rest = np.pad(model.rest, (fit.parameters.size - len(model.rest), 0))  # No memory.

    def variance(self, correlation: Correlation, scale: float) -> np.ndarray:
        return scale * correlation.gram(self.serial.times, self.scores) + self.rest
