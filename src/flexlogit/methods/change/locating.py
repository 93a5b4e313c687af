"""Where the thresholds are: the search, in turns with all that it holds fixed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from flexlogit.families import Family, RowTerms
from flexlogit.fitting.estimation import refit
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Residuals, Rows
from flexlogit.methods.change.candidates import Candidates
from flexlogit.methods.change.null import Anchor, Null
from flexlogit.methods.change.profile import Profile
from flexlogit.methods.change.search import Maximum, search
from flexlogit.methods.change.shapes import Change, Shape

_MOST_ROUNDS = 8
_WILD = 5.0  # Times log n. The largest of n normal squares is about 2 log n.
_NEGLIGIBLE = 0.01  # One row's share of the squared residuals.
_IMPLAUSIBLE = 3.7  # A fall in the log-likelihood that leaves a jump's 95% interval.


@dataclass(frozen=True)
class Located:
    null: Null  # As the search held it.
    shape: Shape
    changes: tuple[Change, ...]
    maxima: tuple[Maximum, ...] = ()  # One for each group; none if the places were not sought.
    # If wild rows were kept from moving the thresholds: the search without them, and their z.
    tamed: Located | None = None
    wild: tuple[float, ...] = ()

    @cached_property
    def anchor(self) -> Anchor:
        if len(self.maxima) == 1:
            return self.maxima[0].anchor
        return self.null.fit_at(self.shape, self.changes)

    @cached_property
    def fit(self) -> Fit:
        """With nothing held but the locations."""
        return self.null.refitted(self.shape, self.anchor)

    @property
    def profiles(self) -> list[Profile]:
        return [profile for each in self.maxima for profile in each.profiles]


def locate(
    null: Null, shape: Shape, groups: list[Candidates], count: int, fewer: Located | None = None
) -> Located:
    """So many thresholds; or if there are several `groups`, one in each."""
    found = _in_turns(null, shape, groups, count, fewer)
    cut = _wild_square(found.fit) if _may_be_wild(found) else None
    if cut is None:
        return found
    fit = found.fit
    wild = np.hstack(list(fit.residuals.map(_wild_rows, fit.family.at(fit.parameters), cut)))
    series = null.unweighted.with_outcomes(partial(_tame, wild))
    own = null.source
    start = replace(own, likelihood=own.likelihood.on(series.chunks, own.family, own.terms.basis))
    tame = Null.of(series, refit(replace(start, weighting=None, unweighted=None, units=None)))
    tamed = _in_turns(tame, shape, groups, count, None)
    fall = tamed.anchor.value - tamed.null.fit_at(shape, found.changes).value
    if fall <= _IMPLAUSIBLE * tamed.fit.scale * len(found.changes):
        return found
    return Located(null, shape, tamed.changes, (), tamed, tuple(np.sort(wild[0])))


def _in_turns(
    null: Null, shape: Shape, groups: list[Candidates], count: int, fewer: Located | None
) -> Located:
    own, last = null.source, np.full(count * len(groups), np.inf)
    if fewer is not None and fewer.tamed is None:
        null = fewer.null
    for _ in range(_MOST_ROUNDS):
        if len(groups) > 1:
            maxima = _by_group(null, shape, groups)
        else:
            known = (fewer.tamed or fewer).maxima[0] if fewer else None
            maxima = (search(null, shape, count, known),)
        changes = tuple(change for each in maxima for change in each.changes)
        found = Located(null, shape, changes, maxima)
        may_be_weighted = own.dispersion is not None and own.departs
        if not (own.terms.extras or own.terms.adaptive or may_be_weighted or own.dependence.random):
            break
        best, anchor = found.fit, found.anchor
        is_weighted = best.weighting is not None or null.source.weighting is not None
        holds = best.terms.extras or best.terms.adaptive or is_weighted or own.dependence.random
        is_same_rows = (best.weighting is None) == (null.source.weighting is None)
        if not holds or (is_same_rows and np.abs(anchor.locations - last).max() < 1e-4):
            break
        if best.family.levels and best.diverging.size:  # Cut points cannot be held at infinity.
            break
        null, last = Null.of(null.unweighted, own, best), np.array(anchor.locations)
    return found


def _by_group(null: Null, shape: Shape, groups: list[Candidates]) -> tuple[Maximum, ...]:
    """Groups share only the covariates' effects, so their searches in turn soon settle."""
    maxima, value = dict[int, Maximum](), -np.inf
    for _ in range(_MOST_ROUNDS):
        for place, candidates in enumerate(groups):
            others = [each.anchor.changes[0] for key, each in maxima.items() if key != place]
            maxima[place] = search(null.beside(shape, others).searching(candidates), shape, 1)
        value, before = maxima[place].anchor.value, value
        if value < before + 1e-4 * null.fit.scale:
            break
    return tuple(maxima.values())


def _may_be_wild(found: Located) -> bool:
    """The null's residuals show, without another fit, if no row can hold much of the variation."""
    null, own = found.null, found.null.fit
    if not own.family.is_least_squares or own.dependence.random:
        return null.source.departs
    if null.has_two_means:
        largest = max(null.residual.max(), -null.residual.min()) ** 2
    else:
        largest = max(null.by_chunk.map(_largest_square))
    return bool(largest > _NEGLIGIBLE / 2 * -2 * max(each.value for each in found.profiles))


def _largest_square(part: tuple[Rows, RowTerms]) -> float:
    return float((part[1].residual ** 2 / part[1].weight).max(initial=0.0))


def _squares(at: Residuals) -> np.ndarray:
    return at.residual**2 / np.maximum(at.weight, 1e-200)


def _wild_square(fit: Fit) -> float | None:
    """The squared Pearson residual beyond which a row is wild, if one is and could matter."""
    if not fit.departs or fit.is_exact or fit.family.distribution.support == "levels":
        return None
    parts = np.array(list(fit.residuals.map(_largest_and_total)))
    largest, total = parts[:, 0].max(), parts[:, 1].sum()
    cut = _WILD * math.log(fit.observations) * (total - largest) / max(fit.residual_df - 1, 1.0)
    return float(cut) if largest > max(cut, _NEGLIGIBLE * total) and fit.residual_df > 8 else None


def _largest_and_total(at: Residuals) -> tuple[float, float]:
    squares = _squares(at)
    return float(squares.max(initial=0.0)), at.total(squares)


def _wild_rows(at: Residuals, family: Family, cut: float) -> np.ndarray:
    """Their `_marks`, and the outcomes that the others predict: at η − h r/(w (1 − h))."""
    rows, outcome = np.flatnonzero(_squares(at) > cut), at.rows.outcome
    leverage = np.minimum(at.leverage[rows], 0.9)
    eta = at.eta[rows] - leverage / (1 - leverage) * at.residual[rows] / at.weight[rows]
    mean = outcome.trials[rows] * family.mean(eta)
    usual = mean if family.has_scale else np.rint(mean)
    return np.vstack([_marks(at.rows, rows), usual])


def _marks(rows: Rows, places: np.ndarray) -> np.ndarray:
    """z first. They tell a row from those tied with it, in its own chunk and in others."""
    outcome = rows.outcome
    return np.array([rows.carried[0, places], places, outcome.y[places], outcome.trials[places]])


def _tame(wild: np.ndarray, rows: Rows) -> Rows:
    wild, y = wild[:, wild[1] < len(rows)], rows.outcome.y.copy()
    places = wild[1].astype(np.int64)
    is_here = (_marks(rows, places) == wild[:-1]).all(axis=0)
    y[places[is_here]] = wild[-1, is_here]
    return replace(rows, outcome=replace(rows.outcome, y=y))
