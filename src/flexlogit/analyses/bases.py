"""Each smooth term's basis: where its knots are, and how they grow in number."""

import itertools
import math

import numpy as np

from flexlogit import limits
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Curve, Encoding
from flexlogit.design.formula import Formula, Input, SmoothRequest
from flexlogit.design.frame import Frame
from flexlogit.engine import parallel
from flexlogit.engine.chunks import CHUNK_ROWS
from flexlogit.engine.splines import Sketch, Spline
from flexlogit.errors import DataError, LimitError
from flexlogit.fitting import knots


def _sketches(frame: Frame, sources: list[tuple[Input, float | None]]) -> list[Sketch]:
    """Each within any period, where values that differ by rounding alone are one."""
    columns = [
        period * np.mod(np.round(np.mod(frame.numbers(source) / period, 1), 11), 1)
        if period
        else frame.numbers(source)
        for source, period in sources
    ]
    if len(frame) > CHUNK_ROWS:
        return list(parallel.in_order(Sketch.of, columns))
    return [Sketch.of(column) for column in columns]


class Knots:
    """One curve's knots, and how many it is to have."""

    def __init__(
        self,
        dataset: Dataset,
        request: SmoothRequest,
        sketches: list[Sketch],
        room: int,
        curves: int,
    ) -> None:
        self.request, self.sketches, self.room = request, sketches, room
        self._curve: Curve | None = None
        self._edf = -np.inf  # With the last, fewer knots.
        self.distinct = distinct = max(each.distinct for each in sketches)
        self._check()
        if dataset.dependence and distinct <= 2 * room and not request.df:
            # A curve with a knot for each group could take the place of their variance.
            groups = max(map(dataset.groups_holding, request.covariates))
            self.room = int(min(room, max(self._beside_groups(groups), 5)))
        usual = self._usual(dataset.totals.trials / spline_count(dataset, request), curves)
        self.count = distinct if request.all_knots else request.k or usual

    def _beside_groups(self, groups: float) -> float:
        return groups / 2

    def _usual(self, trials: float, curves: int) -> int:
        return max(min(knots.starting_knots(self.request.order, trials, curves), self.room), 5)

    def _is_generous(self) -> bool:
        return self.request.k is None and 2 * self.count < self.room

    def _wanted(self, spline: Spline, edf: float, misfits: bool) -> float:
        """None more, or enough to leave a margin."""
        needed = knots.needed_knots(spline, edf, misfits)
        margin = 2.5 if edf > 0.6 * self.count else 1.3  # Too few knots hold the edf down.
        return margin * needed * (needed > spline.knots.size)

    def _check(self) -> None:
        request = self.request
        for source, sketch in zip(request.covariates, self.sketches, strict=True):
            if sketch.distinct <= (
                1 if request.shape and request.order == 1 else max(request.order, 2)
            ):
                raise DataError(
                    f"{source.label!r} has only {sketch.distinct} distinct values, too few for "
                    f"{request.label} of order {request.order}. Use it as a linear term or as a "
                    f"factor, C({source.label})."
                )
        if request.all_knots and self.distinct > limits.KNOTS:
            raise LimitError(
                f'knots="all" allows {limits.KNOTS:,} distinct values, and '
                f"{request.covariate.label!r} has {self.distinct:,}. Leave it out: the default "
                "basis grows as the data need."
            )
        most = math.prod(min(each.distinct, request.k or self.room) - 1 for each in self.sketches)
        least = 1 if request.period else (request.order - 1) ** len(self.sketches)
        if request.df and not least <= request.df <= most:
            raise DataError(
                f"{request.label} can have from {least} to {most} df, not {request.df:g}."
            )

    def _spline(self, sketch: Sketch) -> Spline:
        request = self.request
        at = sketch.knots(self.count, self._is_generous())
        at = np.append(at, at[0] + request.period) if request.period else at
        return Spline(at, request.order, bool(request.period))

    def curve(self, linear: Encoding) -> Curve:
        if self._curve is None:
            request, (spline, *across) = self.request, map(self._spline, self.sketches)
            by, partner = (
                linear.inputs.index(each) if each else None
                for each in (request.by, request.partner)
            )
            own = linear.inputs.index(request.covariate)
            self._curve = Curve(own, by, spline, partner, *across)
        return self._curve

    def grow(self, spline: Spline, edf: float, misfits: bool) -> bool:
        """Whether it needed more knots, and could have them."""
        # A misfit that more knots did nothing for is not in this curve.
        wanted = self._wanted(spline, edf, misfits and edf > 1.2 * self._edf)
        if self.request.k is None and self.count < min(self.room, self.distinct) and wanted:
            self.count = min(round(max(wanted, 1.5 * self.count)), self.room)
            self._curve, self._edf = None, edf
            return True
        return False

    def is_full(self, edf: float) -> bool:
        size = self.count ** len(self.sketches)
        return 0.7 * size < edf and self.count < self.distinct and not self.request.df


class SurfaceKnots(Knots):
    """Counts are along each margin."""

    def _beside_groups(self, groups: float) -> float:
        return math.sqrt(groups / 2)

    def _usual(self, trials: float, curves: int) -> int:
        return min(knots.SURFACE_KNOTS, max(self.room, 3))

    def _is_generous(self) -> bool:
        return False

    def _wanted(self, spline: Spline, edf: float, misfits: bool) -> float:
        needed = knots.needed_surface_knots(edf)
        return needed * (needed > self.count + 1)


def spline_count(dataset: Dataset, request: SmoothRequest) -> int:
    return dataset.variables[request.by].width(True) if request.by else 1


def starting_bases(dataset: Dataset, formula: Formula, linear: Encoding, most: int) -> list[Knots]:
    curves = sum(spline_count(dataset, each) for each in formula.smooths)
    surfaces = [(each.k or knots.SURFACE_KNOTS) + 2 for each in formula.smooths if each.partner]
    taken = len(linear.names) + sum(each**2 for each in surfaces)
    room = min((limits.COEFFICIENTS - taken) // max(curves, 1) - 4, most)
    wanted = [[(c, each.period) for c in each.covariates] for each in formula.smooths]
    sources = list(dict.fromkeys(itertools.chain(*wanted)))
    parts = zip(*(dataset.frames.map(_sketches, sources) if sources else []), strict=True)
    sketches = dict(zip(sources, map(Sketch.merged, parts), strict=True))
    found = []
    for each, own in zip(formula.smooths, wanted, strict=True):
        kind, allowed = (Knots, room)
        if each.partner:
            kind, allowed = SurfaceKnots, min(room, most // 2, limits.SURFACE_KNOTS // 2)
        found.append(kind(dataset, each, [sketches[key] for key in own], allowed, curves))
    return found
