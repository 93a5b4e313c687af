"""One threshold's profile likelihood, and its global maximum beside any others.

Exact fits serve as anchors for scans (see scan.py). A location gets an exact fit of its own only
if its allowance leaves room for it to be the best, or to lie on the other side of a cut-off.
"""

import numpy as np

from flexlogit import progress
from flexlogit.engine.algebra import whitening
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Rows, on_boundary
from flexlogit.methods.change import batch, scan
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.cells import Above, cell_sums
from flexlogit.methods.change.null import Anchor, Null
from flexlogit.methods.change.shapes import Change, Shape, multiplier

_MOST_VISITS = 30
_MOST_REFINEMENTS = 60
_FEW_EVENTS, _PEAKS = 8, 3
_RESTARTS = 24


class Profile:
    """Values are log-likelihoods without constants, as the engine gives them."""

    def __init__(self, grid: Candidates, values: np.ndarray, location: float, value: float) -> None:
        self.grid, self.values, self.location, self.value = grid, values, location, value

    @property
    def falls(self) -> np.ndarray:
        return np.maximum(self.value - self.values, 0.0)

    def sharpen(self, drop: float) -> None:
        """Make it accurate where it crosses `drop` below the maximum, if it is not already."""


class ScannedProfile(Profile):
    def __init__(self, null: Null, shape: Shape, grid: Candidates, start: Anchor | None) -> None:
        self.null, self.shape, self.grid, self.anchors = null, shape, grid, list[Anchor]()
        fit = null.fit
        arguments = fit.family, fit.coefficients, fit.likelihood.in_coefficients(fit.inverse)
        leverages, weight, slopes, self._ceiling = null.series.chunks.total(
            _leverage_sums, *arguments
        )
        self._roughness = np.sqrt(leverages / fit.freedom.sum()) + 1e-12
        # With a canonical link, |(log w)′| is at most 1.
        self._steepness = 1.0 if null.family.is_canonical else 3 * np.sqrt(slopes / weight)
        self._batch_cost = batch.cost(null, shape, len(grid))
        self._known = self._scan(fit.parameters, 0.0, 0.0, -np.inf)
        self._visits = np.zeros(self._known[0].shape, dtype=np.int8)
        self.values, self.value, self.location = self._known[scan.ESTIMATE, :, 0], -np.inf, np.nan
        if start is not None:
            (self.location,), self.value, self.best = start.locations, start.value, start
            stop = int(grid.places([self.location])[0])
            self._learn(start, stop, int(self.location != grid.stops[stop]))
        self._maximise()
        if null.family.is_bounded and any(map(_is_held, (fit, *(a.fit for a in self.anchors)))):
            # A scan keeps such rows on the boundary, though a threshold elsewhere may free them.
            for stop in np.unique(np.linspace(0, len(grid) - 1, _RESTARTS).astype(int)):
                self._consider(self._visit(int(stop), 0))
            self._maximise()

    def sharpen(self, drop: float) -> None:
        """To a hundredth there."""
        allowances = self._known[scan.ALLOWANCE, :, 0]
        care = 0.3 if self.null.fit.observations <= 500 else 1.0  # Allowances err on few rows.
        for _ in range(_MOST_REFINEMENTS):
            falls = self.falls
            inside = np.flatnonzero(falls < drop)
            deciding = np.abs(falls - drop) < allowances
            if inside.size:  # Only the outermost crossings decide the interval.
                deciding[inside[0] + 1 : inside[-1]] = False
            excess = allowances / np.where(deciding, 0.01 * drop, care * (0.2 * drop + 0.3 * falls))
            worst = int(np.argmax(excess))
            if excess[worst] <= 1:
                return
            if not self._batched(int(np.sum(excess > 1))):
                self._visit(worst, 0)

    def _maximise(self) -> None:
        (estimates, allowances, _), ceiling, slack = self._known, self._ceiling, self.null.slack
        while self.value < ceiling - 10 * slack:
            progress.report("Locating the threshold", len(self.anchors))
            with np.errstate(invalid="ignore"):
                still_open = estimates + allowances > self.value + slack
            places = np.flatnonzero(still_open & (self._visits < _MOST_VISITS))
            if not places.size:
                return
            if self._batched(places.size):
                continue
            hopes = np.minimum(estimates.take(places), ceiling)
            best = places[np.argmax(hopes >= hopes.max() - slack)]
            if self.null.loglik > ceiling - 1e-6 and not self.null.family.has_scale:
                best = places[places.size // 2]  # Any will do, and the ends may not be identified.
            self._consider(self._visit(*divmod(int(best), 2)))

    def _consider(self, anchor: Anchor) -> None:
        (location,) = anchor.locations
        is_beside = abs(location - self.location) < 1e-4 and self.shape.is_continuous
        if anchor.value > self.value + self.null.slack * (not is_beside):
            self.value, self.location, self.best = anchor.value, location, anchor

    def _batched(self, doubted: int) -> bool:
        """Fit all stops at once, if single fits have cost as much already and leave much in doubt.

        Afterwards only the highest peaks, and the gaps beside them, are open.
        """
        fit = self.null.fit  # A few rows or events can be separated in very many ways.
        is_few = (self.shape.jumps and fit.observations <= 40) or fit.information[
            0, 0
        ] < _FEW_EVENTS
        is_worth = len(self.anchors) >= self._batch_cost < doubted
        if not (is_worth or (is_few and self._batch_cost < np.inf)):
            return False
        self._batch_cost, (estimates, allowances, _) = np.inf, self._known
        estimates[:, 0] = values = batch.values_at(self.null, self.shape, self.grid.stops)
        padded = np.pad(values, 1, constant_values=-np.inf)
        peaks = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
        peaks = peaks[np.argsort(-values[peaks], kind="stable")[:_PEAKS]]
        self._visits[:], allowances[:] = _MOST_VISITS, 0.0
        for gaps in (peaks, np.maximum(peaks - 1, 0)):
            self._visits[gaps, 1], estimates[gaps, 1] = _MOST_VISITS - 3, -np.inf
        self._visits[peaks, 0] = 0
        allowances[peaks, 0] = 10 * batch.TOLERANCE if self.shape.jumps else 0.02
        allowances[self._visits[:, 1] < _MOST_VISITS, 1] = np.inf
        return True

    def _visit(self, stop: int, inside: int) -> Anchor:
        location = float(self._known[scan.LOCATION, stop, inside])
        anchor = min(
            self.anchors, key=lambda each: abs(each.changes[0][0] - location), default=None
        )
        if anchor is None or anchor.locations[0] != location:
            anchor = self.null.fit_at(self.shape, [Change(location, self.grid.group)], anchor)
        self._learn(anchor, stop, inside)
        return anchor

    def _learn(self, anchor: Anchor, stop: int, inside: int) -> None:
        self.anchors.append(anchor)
        (location,), shape = anchor.locations, self.shape
        change, rest = np.split(anchor.fit.parameters, [shape.changes])
        slope = change[-1] if shape.bends else 0.0
        jump = (change[0] if shape.jumps else 0.0) - location * slope
        found = self._scan(rest, jump, slope, location)
        better = found[scan.ALLOWANCE] <= self._known[scan.ALLOWANCE]
        better &= (self._visits < _MOST_VISITS) & ~np.isnan(found[scan.ESTIMATE])
        better[stop, inside] = True
        np.copyto(self._known, found, where=better)
        self._visits[stop, inside] += 1 if inside else _MOST_VISITS
        if not inside:
            self._known[:2, stop, 0] = anchor.value, 0.0

    @np.errstate(over="ignore", invalid="ignore")  # A regime may be absurd far from its own rows.
    def _scan(self, parameters: np.ndarray, jump: float, slope: float, cut: float) -> np.ndarray:
        fit, grid, likelihood = self.null.fit, self.grid, self.null.fit.likelihood
        regimes = likelihood.coefficients(parameters), jump, slope, cut
        totals, information, gradient, *cells = self.null.series.chunks.total(
            _regime_sums, fit.family, *regimes, grid.stops, grid.group
        )
        value, weight, mismatch, saturated = totals
        sums = Above.of(cells[0], cells[1], likelihood)
        information = likelihood.in_parameters(information) + np.diag(fit.penalty)
        root = whitening(information, 1e-7 * fit.family.can_separate)
        level, trend, swing = sums.across[:, 1:] @ root
        swing += (likelihood.in_parameters(gradient) - fit.penalty * parameters) @ root
        pairs = (swing, swing), (level, swing), (trend, swing), (level, level), (level, trend)
        rest, *taken = (np.einsum("ij,ij->i", *each) for each in (*pairs, (trend, trend)))
        w, _, wzz = powers = sums.powers[:, 1:]
        table = np.vstack([
            grid.stops, grid.gaps, value - 0.5 * fit.penalty @ parameters**2 + sums.more[0, 1:],
            rest, np.vstack([sums.scores[:, 1:], powers]) - taken,
            np.minimum(w, sums.powers[0, 0] - w), np.abs(sums.more[1, 1:] - mismatch),
            1e-11 * (w + wzz) + 1e-200,
        ])  # fmt: skip
        is_saturated = saturated > 0 and weight < 50 and fit.family.can_separate
        anchor = np.array([jump, slope, self._roughness, self._steepness, is_saturated])
        out = np.zeros((3, len(grid), 2))
        scan.scan(table, anchor, self.shape.jumps, self.shape.bends, out)
        return out


def _is_held(fit: Fit) -> bool:
    return fit.rows.total(on_boundary, fit.family, fit.coefficients) > 0


def _regime_sums(
    rows: Rows,
    family: Family,
    coefficients: np.ndarray,
    jump: float,
    slope: float,
    cut: float,
    stops: np.ndarray,
    group: int | None,
) -> tuple[np.ndarray, ...]:
    """Of the rows' terms under the fits below and above a threshold. Weights are the anchor's."""
    eta, z, m = rows.eta(coefficients), rows.carried[0], multiplier(rows.carried, group)
    lower = upper = rows.counted(np.asarray(family.rows(eta, rows.outcome)))
    if jump or slope:
        eta += jump + slope * z if m is None else (jump + slope * z) * m
        upper = rows.counted(np.asarray(family.rows(eta, rows.outcome)))
    is_above, swings = z > cut, upper[[1, 0, 2]] - lower[[1, 0, 2]]
    weight, mismatch = np.where(is_above, upper[2], lower[2]), np.abs(swings[2], out=swings[2])
    totals = np.array([lower[0].sum(), weight.sum(), mismatch @ is_above, (weight < 0.01).sum()])
    cells = cell_sums(rows, stops, group, weight, upper[1], swings)
    return totals, *rows.matrix.cross(weight, lower[1]), *cells


def _leverage_sums(
    rows: Rows, family: Family, coefficients: np.ndarray, inverse: np.ndarray
) -> np.ndarray:
    """Σ w (x′H⁻¹x)², Σ w and Σ w ((log w)′)², where w is a row's weight; and the ceiling."""
    eta = rows.eta(coefficients)
    weight, slope = family.rows(eta, rows.outcome).weight, np.zeros(1)
    if not family.is_canonical:
        moved = family.rows(eta + 1e-6, rows.outcome).weight
        slope = np.minimum(np.abs(moved - weight) / (1e-6 * np.maximum(weight, 1e-200)), 1e3)
    weight = rows.counted(weight)
    leverages = weight * (weight > 1e-6) @ rows.matrix.variances(inverse) ** 2
    ceiling = family.ceiling(rows.outcome)
    return np.array([leverages, weight.sum(), np.sum(weight * slope**2), ceiling])
