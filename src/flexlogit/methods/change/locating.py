"""The global maximum of the likelihood over the threshold, and the profile around it.

Exact fits serve as anchors for scans (see scan.py). A location gets an exact fit of its own only
if its allowance leaves room for it to be the best, or to lie on the other side of a cut-off.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flexlogit import progress
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.rowmath import packed
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows
from flexlogit.methods.change import scan
from flexlogit.methods.change.null import Null
from flexlogit.methods.change.series import Series, Shape

_FEWEST_STOPS = 200  # A kink's profile is drawn on at least this many points.
_MOST_VISITS = 30
_MOST_REFINEMENTS = 60


@dataclass(frozen=True)
class Anchor:
    """An exact fit with the threshold held at `location`. The change's coefficients come first."""

    location: float
    value: float
    fit: Fit


class _Regimes(NamedTuple):
    """A chunk, and its rows' counted terms under the fits below and above the threshold."""

    rows: Rows
    where: slice
    lower: np.ndarray
    upper: np.ndarray

    def totals(self, anchor_end: int) -> tuple[np.ndarray, ...]:
        rows, where, lower, upper = self
        cut = min(max(anchor_end - where.start, 0), len(rows))
        weight = np.append(lower[2, :cut], upper[2, cut:])
        mismatch = np.abs(lower[2, cut:] - upper[2, cut:]).sum()
        totals = np.array([lower[0].sum(), weight.sum(), mismatch, (weight < 0.01).sum()])
        return totals, *rows.matrix.cross(weight, lower[1])


def widened(null: Null, columns: Callable[[np.ndarray], list[np.ndarray]]) -> Fit:
    """The null fit, with more columns in front that are made from z, at coefficients of zero."""
    fit, count = null.fit, len(columns(np.zeros(0)))
    terms = fit.terms.widened(["change"] * count, 0)
    likelihood = fit.likelihood.on(null.series.with_columns(columns), null.family, terms.basis)
    parameters, penalty, flat = (
        np.concatenate([np.zeros(count), each]) for each in (fit.parameters, fit.penalty, fit.flat)
    )
    return replace(
        fit, likelihood=likelihood, terms=terms, parameters=parameters, penalty=penalty, flat=flat,
        unweighted=None, passed=False,
    )  # fmt: skip


def fit_at(null: Null, shape: Shape, location: float, near: Anchor | None = None) -> Anchor:
    fit = widened(null, lambda z: shape.columns(z, location))
    likelihood, start = fit.likelihood, fit.parameters
    # Another fit is a good start only if it is not separated, and does fit better here.
    if near is not None and np.abs(near.fit.parameters - start)[fit.penalty == 0].max() < 12:
        there = near.fit.parameters
        if likelihood.at(there).loglik - 0.5 * fit.penalty @ there**2 > null.loglik:
            start = there
    ascent = likelihood.climb(start, fit.penalty)
    return Anchor(
        location, float(ascent.reached.value[0]), replace(fit, parameters=ascent.points[0])
    )


def candidates(series: Series, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The locations of the profile, and the number of rows at or below each."""
    stops = series.stops
    if shape.jumps or stops.size >= _FEWEST_STOPS:
        return stops, series.ends
    even = np.linspace(stops[0], stops[-1], _FEWEST_STOPS)[1:-1]
    apart = np.abs(even[:, None] - stops).min(axis=1) > 1e-6
    stops = np.union1d(stops, even[apart])
    return stops, np.searchsorted(series.z, stops, side="right")


def _leverage_sums(rows: Rows, null: Null, inverse: np.ndarray) -> np.ndarray:
    """Σ w (x′H⁻¹x)², Σ w, and Σ w ((log w)′)², where w is a row's weight."""
    family, eta = null.family, rows.eta(null.fit.coefficients)
    weight = family.rows(eta, rows.outcome).weight
    slope = np.zeros(1)
    if not family.is_canonical:
        moved = family.rows(eta + 1e-6, rows.outcome).weight
        slope = np.minimum(np.abs(moved - weight) / (1e-6 * np.maximum(weight, 1e-200)), 1e3)
    weight = rows.counted(weight)
    leverages = weight * (weight > 1e-6) @ rows.matrix.variances(inverse) ** 2
    return np.array([leverages, weight.sum(), np.sum(weight * slope**2)])


class Profile:
    """Values are log-likelihoods without constants, as the engine gives them."""

    def __init__(self, null: Null, shape: Shape) -> None:
        self.null, self.shape, self.series = null, shape, null.series
        self.stops, self.ends = candidates(self.series, shape)
        self.anchors: list[Anchor] = []
        self.is_closed_form = null.has_two_means and not shape.bends
        if self.is_closed_form:
            self.values = null.loglik + null.two_means_gain
            self.value = float(self.values.max())
            self.location = float(self.stops[np.argmax(self.values > self.value - self._slack)])
            return
        self._is_quadratic = null.family.is_least_squares
        self._roughness = self._steepness = 0.0
        if not self._is_quadratic:
            inverse = null.fit.likelihood.in_coefficients(null.fit.inverse)
            leverages, weight, slopes = self.series.chunks.total(_leverage_sums, null, inverse)
            self._roughness = np.sqrt(leverages / null.fit.freedom.sum()) + 1e-12
            # With a canonical link, |(log w)′| is at most 1.
            self._steepness = 1.0 if null.family.is_canonical else 3 * np.sqrt(slopes / weight)
        self._scanned = np.zeros((3, self.stops.size, 2))
        self._known = self._scan(null.fit.parameters, 0.0, 0.0, 0).copy()
        self._visits = np.zeros(self._known[0].shape, dtype=np.int8)
        self.values = self._known[scan.ESTIMATE, :, 0]
        self._maximise()

    @property
    def _slack(self) -> float:
        """Differences in value that are mere rounding; among such ties the lowest location wins."""
        unconverged = 0 if self.null.family.has_scale else 1e-8
        return 1e-13 * abs(self.null.loglik) + unconverged

    def fit(self, location: float) -> Anchor:
        near = min(self.anchors, key=lambda each: abs(each.location - location), default=None)
        if near is not None and near.location == location:
            return near
        return fit_at(self.null, self.shape, location, near)

    def sharpen(self, drop: float) -> None:
        """Make the profile accurate: to a hundredth where it crosses `drop` below the maximum."""
        if self.is_closed_form or self._is_quadratic:
            return
        allowances = self._known[scan.ALLOWANCE, :, 0]
        care = 0.3 if self.series.observations <= 500 else 1.0  # Allowances err on few rows.
        for _ in range(_MOST_REFINEMENTS):
            falls = np.maximum(self.value - self.values, 0.0)
            inside = np.flatnonzero(falls < drop)
            deciding = np.abs(falls - drop) < allowances
            if inside.size:  # Only the outermost crossings decide the interval.
                deciding[inside[0] + 1 : inside[-1]] = False
            excess = allowances / np.where(deciding, 0.01 * drop, care * (0.2 * drop + 0.3 * falls))
            worst = int(np.argmax(excess))
            if excess[worst] <= 1:
                return
            self._visit(worst, 0)

    def drawn(
        self, picks: np.ndarray, interval: tuple[float, float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Locations and values: the picked stops, a close view of the interval, and the maximum."""
        low, high = np.searchsorted(self.stops, interval)
        close = np.linspace(max(low - 1, 0), min(high, self.stops.size - 1), 200)
        picks = np.union1d(picks, close.round().astype(np.int64))
        picks = picks[self.stops[picks] != self.location]
        place = np.searchsorted(self.stops[picks], self.location)
        values = np.minimum(self.values[picks], self.value)
        locations = np.insert(self.stops[picks], place, self.location)
        return locations, np.insert(values, place, self.value)

    def _maximise(self) -> None:
        ceiling = self.null.family.ceiling(self.series.outcome)
        estimates, allowances, _ = self._known
        self.value, self.location = -np.inf, np.nan
        while self.value < ceiling - 10 * self._slack:
            progress.report("Locating the threshold", len(self.anchors))
            still_open = estimates + allowances > self.value + self._slack
            # A handful of rows can be separated in so many ways that only exact fits are sure.
            still_open[:, 0] |= self.shape.jumps and self.series.observations <= 40
            places = np.flatnonzero(still_open & (self._visits < _MOST_VISITS))
            if not places.size:
                return
            hopes = np.minimum(estimates.take(places), ceiling)
            best = places[np.argmax(hopes >= hopes.max() - self._slack)]
            if self.null.loglik > ceiling - 1e-6 and not self.null.family.has_scale:
                best = places[places.size // 2]  # Any will do, and the ends may not be identified.
            anchor = self._visit(*divmod(int(best), 2))
            if anchor.value > self.value + self._slack or (
                anchor.value > self.value
                and abs(anchor.location - self.location) < 1e-4
                and self.shape.is_continuous
            ):
                self.value, self.location = anchor.value, anchor.location

    def _visit(self, stop: int, inside: int) -> Anchor:
        location = float(self._known[scan.LOCATION, stop, inside])
        anchor = self.fit(location)
        self.anchors.append(anchor)
        change, rest = np.split(anchor.fit.parameters, [self.shape.changes])
        slope = change[-1] if self.shape.bends else 0.0
        jump = (change[0] if self.shape.jumps else 0.0) - location * slope
        found = self._scan(rest, jump, slope, int(self.ends[stop]))
        better = found[scan.ALLOWANCE] <= self._known[scan.ALLOWANCE]
        better &= (self._visits < _MOST_VISITS) & ~np.isnan(found[scan.ESTIMATE])
        better[stop, inside] = True
        np.copyto(self._known, found, where=better)
        self._visits[stop, inside] += 1 if inside else _MOST_VISITS
        if not inside:
            self._known[:2, stop, 0] = anchor.value, 0.0
        return anchor

    def _scan(
        self, parameters: np.ndarray, jump: float, slope: float, anchor_end: int
    ) -> np.ndarray:
        """The result is overwritten by the next scan."""
        series, fit, out = self.series, self.null.fit, self._scanned
        coefficients, family = fit.likelihood.coefficients(parameters), fit.family

        def regimes(part: tuple[Rows, slice]) -> _Regimes:
            rows, where = part
            eta = rows.eta(coefficients)
            lower, upper = (
                packed(rows.counted(np.asarray(family.rows(each, rows.outcome))))
                for each in (eta, eta + (jump + slope * series.z[where]))
            )
            return _Regimes(rows, where, lower, upper)

        downward = Chunks(series.parts[::-1]).passing(regimes)
        totals, information, gradient = downward.total(_Regimes.totals, anchor_end)
        value, weight, mismatch, saturated = totals
        information = fit.likelihood.in_parameters(information) + np.diag(fit.penalty)
        gradient = fit.likelihood.in_parameters(gradient) - fit.penalty * parameters
        value -= 0.5 * fit.penalty @ parameters**2
        # The ridge holds separated directions still, where the information is all rounding.
        ridge = 1e-12 * np.diag(information) + 1e-7 * family.can_separate
        whitening = np.linalg.inv(np.linalg.cholesky(information + np.diag(ridge))).T
        sums, vectors = np.zeros(7), np.zeros((3, parameters.size))
        sums[scan.VALUE], vectors[scan.GRADIENT] = value, gradient @ whitening
        is_saturated = saturated > 0 and weight < 50 and family.can_separate
        accuracy = self._roughness, self._steepness, weight, mismatch, is_saturated
        anchor = np.array([jump, slope, *accuracy])
        whitening = packed(fit.likelihood.coefficients(whitening))
        # The scan itself is serial, so other threads prepare the chunks ahead of it.
        prepared = downward.map(lambda each: (each, each.rows.matrix.entries()))
        for (_, where, lower, upper), entries in prepared:
            highest = int(np.searchsorted(self.ends, where.stop)) - 1
            scan.scan_chunk(
                *entries, whitening, series.z[where], lower, upper,
                anchor_end, anchor, self.shape.jumps, self.shape.bends, self.stops, self.ends,
                where.start, highest, sums, vectors, out,
            )  # fmt: skip
        return out
