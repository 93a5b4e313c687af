"""The joint maximum of the likelihood over a given number of thresholds.

A quadratic model proposes sets of thresholds on a grid, and exact fits judge them. The grid is
then refined wherever the maximum could hide between two stops, and the model taken anew.
"""

from dataclasses import dataclass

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
_WRITTEN_STOPS = 36  # With random effects each stop is a column, so they are few.
_LITTLE_WEIGHT = 40  # For each threshold. With less, the likelihood is far from a quadratic.
_FEW_CANDIDATES = 300  # Then a step from one to the next may pass a local maximum by.
_MOST_ROUNDS = 12
_MARGIN = 3.0  # A Brownian bridge passes this many of its increment's SDs once in 10⁷ times.


@dataclass(frozen=True)
class Maximum:
    null: Null
    anchor: Anchor
    profiles: list[Profile]  # Of each threshold, between its neighbours.
    subsets: Subsets | None = None  # The last quadratic model.


def first_grid(null: Null, shape: Shape) -> Candidates:
    candidates = null.series.candidates
    if null.fit.dependence.random:
        return candidates.thinned(_WRITTEN_STOPS, 4)
    if len(candidates) > _ALL_STOPS:
        return candidates.thinned(_FIRST_STOPS, 48)
    return candidates.filled() if shape.is_continuous and candidates.is_whole.all() else candidates


def quadratic(null: Null, shape: Shape, grid: Candidates, anchor: Anchor | None) -> Subsets:
    return Subsets(Quadratic.at(null, shape, grid.stops, anchor), grid, shape, null.slack)


def search(null: Null, shape: Shape, count: int, fewer: Maximum | None = None) -> Maximum:
    """`fewer` is the maximum for one threshold less."""
    if count == 1 and null.has_two_means and not shape.bends:
        grid, values = null.series.candidates, null.loglik + null.two_means_gain
        best = float(grid.stops[np.argmax(values > values.max() - null.slack)])
        anchor = null.fit_at(shape, [Change(best)])
        return Maximum(null, anchor, [Profile(grid, values, best, float(values.max()))])
    return _Search(null, shape, count, fewer).run()


class _Search:
    def __init__(self, null: Null, shape: Shape, count: int, fewer: Maximum | None) -> None:
        self.null, self.shape, self.count, self.grid = null, shape, count, first_grid(null, shape)
        self.fewer = fewer.anchor.locations if fewer else ()
        for each in fewer.profiles if fewer else ():
            place = each.grid.places([each.location])[0]
            self.grid = self.grid.joined(each.grid.take(slice(place, place + 2)))
        fit = null.fit
        self.is_mixed, self.is_quadratic = bool(fit.dependence.random), fit.family.is_least_squares
        self.is_rough = fit.family.can_separate and fit.information[0, 0] < _LITTLE_WEIGHT * count
        self.is_small = len(null.series.candidates) <= _FEW_CANDIDATES
        self.fits: dict[tuple[float, ...], Anchor] = {}

    def run(self) -> Maximum:
        null, shape = self.null, self.shape
        is_scanned = not (self.is_quadratic or self.is_mixed)
        is_scanned &= self.count == 1 or shape.jumps or self.is_rough
        if is_scanned and self.count == 1 and self.grid.is_whole.all():
            profile = ScannedProfile(null, shape, self.grid, None)
            return Maximum(null, profile.best, [profile])
        anchor, subsets = self._refined(*self._proposed())
        if is_scanned:
            anchor, profiles = self._scanned(anchor)
            if shape.jumps or self.count == 1:
                return Maximum(null, anchor, profiles)
            for each in sorted(self.fits.values(), key=lambda each: -each.value)[1:4]:
                anchor = max(anchor, self._scanned(each)[0], key=lambda each: each.value)
            subsets = quadratic(null, shape, self.grid, anchor)
        profiles = [self._profile(subsets, anchor, place) for place in range(self.count)]
        return Maximum(null, anchor, profiles, subsets)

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
            subsets = quadratic(self.null, self.shape, self.grid, best)
            found = subsets.best(
                self.count, 32 if self.is_rough or self.is_small else 3, self.fewer
            )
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
            if is_finer or anchor:
                subsets = quadratic(self.null, self.shape, self.grid, anchor)
            found = subsets.polished(best.locations)
            if anchor is None:
                best = found
                if not is_finer:
                    break
                continue
            # A fit is converged to about 1e-9, and a kink's last digits are worth no more.
            is_better = found.value > anchor.value + 100 * self.null.slack
            if is_better and (other := self._fit(found.locations, anchor)).value > anchor.value:
                is_close = other.value - anchor.value < 1e-2 * self.null.fit.scale
                best = anchor = other
                if is_close and not self._open_cells(subsets, other.locations).size:
                    break
            elif not is_finer or (self.is_mixed and number > 5):
                break
        return anchor or self._fit(best.locations, None), subsets

    def _open_cells(self, subsets: Subsets, locations: tuple[float, ...]) -> np.ndarray:
        """Those with rows in them where a threshold could do better; the likeliest first.

        Across a cell, the standardised score moves with the variance ΔF (1/F₁ + 1/F₂), where F₁
        and F₂ are the shares of the segments on either side. A kink's is smoother than that.
        """
        grid = subsets.grid
        if grid.is_whole.all():
            return np.zeros(0, dtype=np.int64)
        hopes, middles = np.full(len(grid) - 1, -np.inf), (grid.shares[1:] + grid.shares[:-1]) / 2
        for place in range(len(locations)):
            others = locations[:place] + locations[place + 1 :]
            z = np.sqrt(np.maximum(subsets.beside(others)[1][1], 0) * (2 / self.null.fit.scale))
            edges = np.concatenate([[0.0], grid.shares[grid.places(list(others))], [1.0]])
            upper = np.clip(edges.searchsorted(middles), 1, edges.size - 1)
            sides = np.maximum([middles - edges[upper - 1], edges[upper] - middles], 1e-15)
            variances, ends = (
                np.diff(grid.shares) * (1 / sides).sum(axis=0),
                np.maximum(z[1:], z[:-1]),
            )
            margins = _MARGIN * np.sqrt(variances) if self.shape.jumps else variances**1.5 * _MARGIN
            margins += ends * variances ** (2 - self.shape.jumps) / 2
            hopes = np.maximum(hopes, (ends - z.max()) / (margins + 1e-200) + 1)
        cells = np.flatnonzero((hopes > 0) & ~grid.is_whole[:-1])
        return cells[np.argsort(-hopes[cells], kind="stable")]

    def _refine(self, subsets: Subsets, locations: tuple[float, ...]) -> bool:
        grid, budget = (
            self.grid,
            _WRITTEN_STOPS // 2 * self.count if self.is_mixed else _ADDED_STOPS,
        )
        budget = budget if self.shape.jumps or self.is_mixed else budget // 4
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
