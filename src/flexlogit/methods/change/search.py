"""The joint maximum of the likelihood over a given number of thresholds.

A quadratic model proposes sets of thresholds on a grid, and exact fits judge them. The grid is
then refined wherever the maximum could hide between two stops, and the model taken anew.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flexlogit import progress
from flexlogit.errors import DataError
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.null import Anchor, Null
from flexlogit.methods.change.profile import Profile, ScannedProfile
from flexlogit.methods.change.quadratic import Quadratic
from flexlogit.methods.change.shapes import Change, Shape
from flexlogit.methods.change.subsets import Subset, Subsets

_ALL_STOPS, _FIRST_STOPS, _ADDED_STOPS = 1_024, 400, 4_096
_WRITTEN_STOPS = 36  # Where rows are tied each stop is a column, so they are few.
_LITTLE_WEIGHT = 40  # For each threshold. With less, the likelihood is far from a quadratic.
_FEW_CANDIDATES = 300  # Then a step from one to the next may pass a local maximum by.
_MOST_ROUNDS = 12
_NEAR_TOP = 0.5  # In log-likelihood.
_MARGIN = 2.2  # A Brownian bridge passes so many of its increment's SDs once in 16,000 times.


@dataclass(frozen=True)
class Maximum:
    null: Null
    shape: Shape
    profiles: list[Profile]  # Of each threshold, beside the others.
    fitted: Anchor | None = None
    subsets: Subsets | None = None  # The last quadratic model.

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(Change(each.location, each.grid.group) for each in self.profiles)

    @cached_property
    def anchor(self) -> Anchor:
        return self.fitted or self.null.fit_at(self.shape, self.changes)


def first_grid(null: Null, shape: Shape) -> Candidates:
    candidates = null.series.candidates
    if null.is_tied:
        return candidates.thinned(_WRITTEN_STOPS, 4)
    if len(candidates) > _ALL_STOPS:
        return candidates.thinned(_FIRST_STOPS, 48)
    return candidates.filled() if shape.is_continuous and candidates.is_whole.all() else candidates


def quadratic(null: Null, shape: Shape, grid: Candidates, anchor: Anchor | None) -> Subsets:
    return Subsets(Quadratic.at(null, shape, grid.stops, anchor), grid, shape, null.slack)


def likeliest(null: Null, shape: Shape) -> tuple[float, float]:
    """About where one change gains most, and about how much."""
    if null.has_two_means and not shape.bends:
        best = int(np.argmax(null.two_means_gain))
        return float(null.series.candidates.stops[best]), float(null.two_means_gain[best])
    subsets = quadratic(null, shape, first_grid(null, shape), None)
    value, (location,) = subsets.with_one(())
    return location, value - subsets.model.value


def search(null: Null, shape: Shape, count: int, fewer: Maximum | None = None) -> Maximum:
    """`fewer` is the maximum for one threshold less."""
    if count == 1 and null.has_two_means and not shape.bends:
        grid, values = null.series.candidates, null.loglik + null.two_means_gain
        best = float(grid.stops[np.argmax(values > values.max() - null.slack)])
        return Maximum(null, shape, [Profile(grid, values, best, float(values.max()))])
    return _Search(null, shape, count, fewer).run()


class _Search:
    def __init__(self, null: Null, shape: Shape, count: int, fewer: Maximum | None) -> None:
        self.null, self.shape, self.count, fit = null, shape, count, null.fit
        self.is_tied, self.is_quadratic = null.is_tied, fit.family.is_least_squares
        self.fewer = tuple(each.location for each in fewer.profiles) if fewer else ()
        # A least-squares model is exact wherever it was taken, and is already fine around those.
        is_kept = fewer and fewer.null is null and self.is_quadratic and not self.is_tied
        self.start = fewer.subsets if fewer and is_kept else None
        self.grid = self.start.grid if self.start else first_grid(null, shape)
        for each in fewer.profiles if fewer and not self.start else ():
            place = each.grid.places([each.location])[0]
            self.grid = self.grid.joined(each.grid.take(slice(place, place + 2)))
        self.is_rough = fit.family.can_separate and fit.information[0, 0] < _LITTLE_WEIGHT * count
        self.is_small = len(null.series.candidates) <= _FEW_CANDIDATES
        self.fits: dict[tuple[float, ...], Anchor] = {}

    def run(self) -> Maximum:
        null, shape = self.null, self.shape
        is_scanned = not (self.is_quadratic or self.is_tied)
        is_scanned &= self.count == 1 or shape.jumps or self.is_rough
        if is_scanned and self.count == 1 and self.grid.is_whole.all():
            profile = ScannedProfile(null, shape, self.grid, None)
            return Maximum(null, shape, [profile], profile.best)
        if self.count > 1 and null.fit.family.can_separate and null.fit.information[0, 0] < 1:
            is_scanned = self.is_rough = self.is_small = False  # Any set fits about perfectly.
        anchor, subsets = self._refined(*self._proposed())
        if self.is_tied and shape.jumps and not self.is_quadratic:
            anchor, subsets = self._judged(anchor, subsets)
        if is_scanned:
            anchor, profiles = self._scanned(anchor)
            if shape.jumps or self.count == 1:
                return Maximum(null, shape, profiles, anchor)
            for each in sorted(self.fits.values(), key=lambda each: -each.value)[1:4]:
                anchor = max(anchor, self._scanned(each)[0], key=lambda each: each.value)
            subsets = quadratic(null, shape, self.grid, anchor)
        profiles = [self._profile(subsets, anchor, place) for place in range(self.count)]
        return Maximum(null, shape, profiles, anchor, subsets)

    def _fit(self, locations: tuple[float, ...], near: Anchor | None) -> Anchor:
        if locations not in self.fits:
            progress.report("Locating the thresholds", len(self.fits))
            changes = [Change(each, self.grid.group) for each in locations]
            self.fits[locations] = self.null.fit_at(self.shape, changes, near)
        return self.fits[locations]

    def _proposed(self) -> tuple[Anchor | Subset, Subsets]:
        """Sets are fitted in turn, for as long as the model's errors could hide a better one."""
        best: Anchor | None = None
        for _ in range(2):
            subsets = self.start or quadratic(self.null, self.shape, self.grid, best)
            are_means = self.is_quadratic and self.null.has_two_means and not self.shape.bends
            most = 32 if self.is_rough or self.is_small else 3
            found = subsets.best(self.count, most, self.fewer, are_means)
            if found[0].value == -np.inf:
                raise DataError(
                    f"The rows leave no room for {self.count} thresholds. Ask for fewer, or "
                    "lower trim."
                )
            if self.is_quadratic:
                return found[0], subsets
            error = (
                np.inf
                if self.is_rough
                else 0.1 * (found[0].value - subsets.model.value) * self.is_small
            )
            for each in found:
                if best is None or each.value + 3 * error > best.value or each is found[0]:
                    anchor = self._fit(each.locations, best)
                    error = max(error, abs(anchor.value - each.value))
                    best = anchor if best is None or anchor.value > best.value else best
            assert best is not None
            if error < 0.05 * (best.value - subsets.model.value) or self.count == 1:
                break
        assert best is not None
        return best, subsets

    def _refined(self, best: Anchor | Subset, subsets: Subsets) -> tuple[Anchor, Subsets]:
        """A least-squares model is exact, and needs no fit until the end."""
        anchor = best if isinstance(best, Anchor) else None
        for number in range(_MOST_ROUNDS):
            is_finer = self._refine(subsets, best.locations)
            if not is_finer and anchor is None:
                break
            subsets = quadratic(self.null, self.shape, self.grid, anchor)
            found = subsets.polished(best.locations)
            if anchor is None:
                best = found
                continue
            # A fit is converged to about 1e-9, and a kink's last digits are worth no more.
            is_better = found.value > anchor.value + 100 * self.null.slack
            if is_better and (other := self._fit(found.locations, anchor)).value > anchor.value:
                is_close = other.value - anchor.value < 1e-2 * self.null.fit.scale
                best = anchor = other
                if is_close and not self._open_cells(subsets, other.locations).size:
                    break
            elif not is_finer or (self.is_tied and number > 5):
                break
        return anchor or self._fit(best.locations, None), subsets

    def _judged(self, anchor: Anchor, subsets: Subsets) -> tuple[Anchor, Subsets]:
        """A jump moves whole rows far, where the model errs. So every stop that it puts near the
        top gets an exact fit.
        """
        best, stops = anchor, subsets.grid.stops.tolist()
        for place in range(self.count):
            others = best.locations[:place] + best.locations[place + 1 :]
            values = subsets.profile(others)
            for stop in np.argsort(-values)[:_MOST_ROUNDS].tolist():
                if values[stop] > best.value - _NEAR_TOP:
                    other = self._fit(tuple(sorted((*others, stops[stop]))), best)
                    best = other if other.value > best.value + self.null.slack else best
        if best is anchor:
            return anchor, subsets
        return best, quadratic(self.null, self.shape, self.grid, best)

    def _open_cells(self, subsets: Subsets, locations: tuple[float, ...]) -> np.ndarray:
        """Those with rows in them where a threshold could do better; the likeliest first.

        Across a cell, the standardised score moves with the variance ΔF (1/F₁ + 1/F₂), where F₁
        and F₂ are the shares of the segments on either side. A kink's is smoother than that.
        """
        grid = subsets.grid
        if grid.is_whole.all():
            return np.zeros(0, dtype=np.int64)
        cells = np.flatnonzero(~grid.is_whole)
        lows, highs = grid.shares[cells], grid.shares[cells + 1]
        hopes, middles = np.full(cells.size, -np.inf), (lows + highs) / 2
        for place in range(len(locations)):
            others = locations[:place] + locations[place + 1 :]
            ratios = np.maximum(subsets.beside(others)[1][1], 0) * (2 / self.null.fit.scale)
            ends = np.sqrt(np.maximum(ratios[cells], ratios[cells + 1]))
            edges = np.concatenate([[0.0], grid.shares[grid.places(list(others))], [1.0]])
            upper = edges[1:-1].searchsorted(middles)
            sides = np.maximum([middles - edges[upper], edges[upper + 1] - middles], 1e-15)
            variances = (highs - lows) * (1 / sides).sum(axis=0)
            if self.shape.jumps:
                margins = _MARGIN * np.sqrt(variances) + ends * variances / 2
            else:
                margins = _MARGIN * variances**1.5 + ends * variances**2 / 2
            hopes = np.maximum(hopes, (ends - np.sqrt(ratios.max())) / (margins + 1e-200) + 1)
        return cells[np.argsort(-hopes, kind="stable")[: np.count_nonzero(hopes > 0)]]

    def _refine(self, subsets: Subsets, locations: tuple[float, ...]) -> bool:
        grid, budget = (
            self.grid,
            _WRITTEN_STOPS // 2 * self.count if self.is_tied else _ADDED_STOPS,
        )
        budget = budget if self.shape.jumps or self.is_tied else budget // 4
        cells = np.sort(self._open_cells(subsets, locations)[: budget // 6])
        if cells.size:
            ranges = grid.values[cells], grid.values[cells + 1]
            self.grid = grid.joined(
                self.null.series.candidates.between(*ranges, budget // cells.size)
            )
        return bool(cells.size)

    def _scanned(self, anchor: Anchor) -> tuple[Anchor, list[Profile]]:
        """Each in turn goes to its own global maximum, until none moves."""
        null, shape, count, grid = self.null, self.shape, self.count, self.grid
        changes, profiles = list(anchor.changes), dict[int, Profile]()
        for turn in range(_MOST_ROUNDS * count):
            place = turn % count
            others = changes[:place] + changes[place + 1 :]
            beside = null.beside(shape, others)
            start = beside.fit_at(shape, [changes[place]]) if others else anchor
            is_allowed = grid.apart(shape, [each.location for each in others])
            is_allowed[grid.places([changes[place].location])] = True
            profile = ScannedProfile(beside, shape, grid.take(is_allowed), start)
            changes[place] = Change(profile.location, grid.group)
            if profile.value > start.value + 1e-5 * null.fit.scale and others:
                profiles.clear()
            profiles[place] = profile
            if len(profiles) == count:
                break
        if count == 1:
            return profile.best, [profile]
        order = sorted(range(count), key=changes.__getitem__)
        anchor = self._fit(tuple(changes[place].location for place in order), anchor)
        if len(profiles) < count:  # Kinks that still creep take their profiles from the quadratic.
            subsets = quadratic(null, shape, grid, anchor)
            return anchor, [self._profile(subsets, anchor, place) for place in range(count)]
        return anchor, [profiles[place] for place in order]

    def _profile(self, subsets: Subsets, anchor: Anchor, place: int) -> Profile:
        """Other kinks are free to move with this one, to first order."""
        locations, grid = anchor.locations, subsets.grid
        values = subsets.profile(locations[:place] + locations[place + 1 :], loose=True)
        own, top = locations[place], anchor.value
        if self.count > 1 and self.shape.is_continuous:
            top = max(top, float(values[grid.places([own])[0]]))
        is_allowed = values > -np.inf
        is_allowed[grid.places([own])] = True
        values = np.where(values > -np.inf, values, top)[is_allowed] + (anchor.value - top)
        return Profile(grid.take(is_allowed), values, own, anchor.value)
