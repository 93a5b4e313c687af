"""From the options that describe a sample to its design: weights, units, strata and replicates."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from flexlogit import limits
from flexlogit.design.expressions import evaluate
from flexlogit.design.formula import Input, column_input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import consecutive, group_codes, joint_levels
from flexlogit.design.syntax import parse_expression
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import DataError, LimitError, OptionError, quoted
from flexlogit.fitting.sample import Design, Sample
from flexlogit.options import Options
from flexlogit.tables.columns import Labels, Numbers
from flexlogit.tables.table import Table

_UNIT = Input("(unit)", "`(unit)`", "`(unit)`", "labels")


@dataclass(frozen=True)
class Plan:
    """The columns that say how the rows were sampled."""

    groups: Input | None = None
    weights: Input | None = None
    strata: Input | None = None
    psu: Input | None = None
    fpc: Input | None = None
    replicates: tuple[Input, ...] = ()
    replicate_type: str | float | None = None
    fay: float = 0.0
    subset: Input | None = None
    stratum_names: tuple[str, ...] = ()  # Once the design is learned.

    @classmethod
    def of(cls, options: Options) -> Self:
        for name in ("groups", "weights", "strata", "psu", "fpc", "subset"):
            if not isinstance(getattr(options, name), str | None):
                kind = "an expression" if name == "subset" else "the name of a column"
                raise OptionError(f"{name} must be {kind}. Add it to the table, and name it.")
        names = options.replicates
        names = [each.strip() for each in names.split(",")] if isinstance(names, str) else names
        if names is not None and not (len(names) and all(isinstance(n, str) for n in names)):
            raise OptionError("replicates must be the names of columns. Add them to the table.")
        if names is not None and (options.psu or options.fpc or not options.weights):
            raise OptionError(
                "replicates need the full sample's weights=, and stand in for psu and fpc."
            )
        columns = [column_input(name, "numbers") for name in ([] if names is None else names)]
        subset = options.subset and Input.of(parse_expression(options.subset), "numbers")
        return cls(
            groups=column_input(options.groups, "labels"),
            weights=column_input(options.weights, "numbers"),
            strata=column_input(options.strata, "labels"),
            psu=column_input(options.psu, "labels"),
            fpc=column_input(options.fpc, "numbers"),
            replicates=tuple(filter(None, columns)),
            replicate_type="brr" if options.fay else options.replicate_type,
            fay=options.fay,
            subset=subset or None,
        )

    @property
    def required(self) -> list[Input]:
        """Those for which a missing value is an error, since dropping its row would bias."""
        return [*filter(None, (self.weights, self.strata, self.psu, self.fpc)), *self.replicates]

    @property
    def is_survey(self) -> bool:
        return bool(self.strata or self.psu or self.fpc or self.replicates)

    @property
    def has_pattern(self) -> bool:
        return any("*" in each.label for each in self.replicates)

    @property
    def units(self) -> list[Input]:
        """The columns that together name a sampling unit; none if each row is one."""
        unit = self.psu or self.groups
        return [*filter(None, [self.strata]), unit] if unit else []

    def resolve(self, table: Table) -> Self:
        """With patterns written out."""
        names: list[str] = []
        for given in (each.label for each in self.replicates):
            pattern = re.compile(".*".join(map(re.escape, given.split("*", 3))), re.IGNORECASE)
            found = [n for n in table.names if pattern.fullmatch(n)] if "*" in given else [given]
            if not found:
                raise DataError(f"No column matches {given!r}, in replicates=.")
            names += [each for each in found if not self.weights or each != self.weights.label]
        if self.replicates and not 2 <= len(set(names)) <= limits.REPLICATES:
            raise LimitError(f"There can be 2 to {limits.REPLICATES:,} replicates.")
        columns = (column_input(name, "numbers") for name in dict.fromkeys(names))
        return replace(self, replicates=tuple(filter(None, columns)))

    def inside(self, table: Table) -> np.ndarray | None:
        """The rows of the subset, if there is one."""
        if self.subset is None:
            return None
        found = evaluate(parse_expression(self.subset.source), table, "numbers")
        assert isinstance(found, Numbers)
        if not np.isin(found.values[~found.missing()], (0, 1)).all():
            raise OptionError(f"subset={self.subset.label!r} must be true or false, as age >= 20.")
        return np.flatnonzero(found.values == 1)

    def attach(self, frame: Frame, table: Table) -> Frame:
        """With the required columns, and without rows of no weight."""
        columns, inputs = dict(frame.columns), [*self.required, *self.units * self.is_survey]
        whole = {
            each: evaluate(parse_expression(each.source), table, each.treatment)
            for each in dict.fromkeys(inputs)
        }
        if self.is_survey and not self.replicates:
            census, whole[_UNIT] = _census(self, whole, len(table))
            frame = replace(frame, census=census)
        for each, column in whole.items():
            columns[each] = column = column if frame.kept is None else column.take(frame.kept)
            if (gaps := column.missing()).any():
                raise DataError(
                    f"{each.label!r} is missing in {frame.where(int(np.argmax(gaps)))}, and the "
                    "design needs it. Fill it in, or leave such rows out with subset=."
                )
        frame = replace(frame, columns=columns)
        for each in filter(None, (self.weights, *self.replicates)):
            frame.require(frame.numbers(each) >= 0, each, "but a weight cannot be negative.")
        if self.weights and not (weights := frame.numbers(self.weights)).all():
            return frame.take(np.flatnonzero(weights))
        return frame

    def sample(self, frame: Frame) -> Sample:
        strata = None
        if self.strata and not self.replicates:
            known = {name: place for place, name in enumerate(self.stratum_names)}
            labels = frame.labels(self.strata)
            strata = np.array([known.get(name, 0) for name in labels.levels], int)[labels.codes]
        units = None
        if self.units and _UNIT in frame.columns:
            units = consecutive(frame.labels(_UNIT).codes)[1]
        elif self.units:
            units = group_codes(frame, *self.units)
        return Sample(units, strata, _ratios(frame, self) if self.replicates else None)


def _ratios(frame: Frame, plan: Plan) -> np.ndarray:
    assert plan.weights is not None
    return np.array([frame.numbers(each) for each in plan.replicates]) / frame.numbers(plan.weights)


class _Census(NamedTuple):
    units: Counter[str]  # By stratum.
    populations: list[tuple[str, float]]  # The distinct values of fpc in each.


def _census(plan: Plan, columns: dict[Input, Any], size: int) -> tuple[_Census, Labels]:
    """Of all rows, in the subset or not, and complete or not. With a code for each one's unit."""
    strata = columns[plan.strata] if plan.strata else Labels(np.zeros(size, np.int32), ("",))
    keys = [strata, *(columns[each] for each in plan.units[-1:])]
    gaps = np.any([each.missing() for each in keys], axis=0)
    rows = np.flatnonzero(~gaps) if gaps.any() else slice(None)
    owners = codes = strata.codes[rows]
    units = np.zeros(size, dtype=np.int64)
    if plan.units:
        units[rows], names = joint_levels([each.take(rows) for each in keys])
        owners = np.zeros(names.size, dtype=np.int64)
        owners[units[rows]] = codes
    sizes = np.bincount(owners, minlength=len(strata.levels)).tolist()
    populations = []
    if plan.fpc:
        values = columns[plan.fpc]
        pairs = np.unique((codes + 1j * values.values[rows])[~values.missing()[rows]])
        populations = [(strata.levels[int(each.real)], float(each.imag)) for each in pairs]
    return _Census(+Counter(dict(zip(strata.levels, sizes, strict=True))), populations), Labels(
        units, ()
    )


def learn_design(plan: Plan, frames: Chunks[Frame]) -> tuple[Plan, Design | None, list[str]]:
    """The plan with its strata's names, the design, and notes on it."""
    single = Design(np.zeros(1), np.ones(1))
    if plan.replicates:
        scales, df, notes = _replicate_scales(plan, frames)
        return plan, replace(single, scales=scales, replicate_df=df), notes
    if not plan.is_survey:
        return plan, single if plan.groups or plan.weights else None, []
    census = _Census(*frames.total(attrgetter("census")))
    names = tuple(sorted(census.units))
    sizes = np.array([census.units[name] for name in names], dtype=float)
    if sizes.max() < 2:
        where = f"Each stratum of {plan.strata.label!r}" if plan.strata else "The sample"
        raise DataError(
            f"{where} has a single PSU, and a variance needs two. Check psu= and strata=."
        )
    unsampled = np.ones(sizes.size)
    if plan.fpc:
        unsampled = 1 - _sampled_shares(plan.fpc.label, names, sizes, census.populations)
    lonely = [
        name for name, is_so in zip(names, (sizes == 1) & (unsampled > 0), strict=True) if is_so
    ]
    notes = [
        f"{len(lonely):,} of the strata ({quoted(lonely, 4)}) have one PSU. Each is compared with "
        "the whole sample's mean, which overstates its variance."
    ]
    return replace(plan, stratum_names=names), Design(sizes, unsampled), notes * bool(lonely)


def _sampled_shares(
    label: str, names: Sequence[str], sizes: np.ndarray, populations: list[tuple[str, float]]
) -> np.ndarray:
    given = dict(populations)
    for name, value in populations:
        if value != given[name]:
            where = f"the stratum {name!r}" if name else "the sample"
            raise DataError(f"{label!r} has several values in {where}, and fpc can have one.")
    values = np.array([given.get(name, np.nan) for name in names])
    shares = values if np.nanmax(values) <= 1 else sizes / np.maximum(values, 1e-100)
    if ((shares < 0) | (shares > 1)).any():
        raise DataError(
            f"{label!r} must be the number of PSUs in a stratum's population, at least as many as "
            "were sampled, or else the share sampled."
        )
    return np.nan_to_num(shares)  # A stratum without a value has no row in use.


def _replicate_sums(frame: Frame, plan: Plan) -> tuple[np.ndarray, np.ndarray, int]:
    ratios = _ratios(frame, plan)
    return ratios @ ratios.T, ((ratios - 1) ** 2).sum(axis=1), len(frame)


def _highest_ratios(frame: Frame, plan: Plan) -> np.ndarray:
    return _ratios(frame, plan).max(axis=1, initial=1.0)


def _replicate_scales(plan: Plan, frames: Chunks[Frame]) -> tuple[np.ndarray, float, list[str]]:
    """An unbiased scheme has Σ scale × (replicate weight / weight − 1)² = 1 in every row."""
    gram, squares, rows = frames.total(_replicate_sums, plan)
    count, kind, notes = len(gram), plan.replicate_type, []
    if not squares.any():
        raise DataError("Every replicate's weights equal the full sample's. Check replicates=.")
    implied = rows / squares.sum()
    scales = np.full(count, implied)
    if not 0.5 < np.sqrt(gram.mean() / rows) < 2:
        raise DataError("replicates must be whole weights, in the units of those in weights=.")
    # A jackknife drops one of n PSUs, and weights the others up by n/(n − 1).
    highest = np.max(list(frames.map(_highest_ratios, plan)), axis=0)
    dropping = 1 - 1 / np.clip(np.rint(1 + 1 / np.maximum(highest - 1, 1e-9)), 2, count)
    if kind in (None, "jackknife") and abs(dropping @ squares / rows - 1) < 0.01:
        scales = dropping
    elif kind == "jackknife" and implied > 0.8 * (1 - 1 / count):  # Calibration blurs the ratios.
        scales[:] = 1.0 if implied > 1 - 0.5 / count else 1 - 1 / count
    elif kind not in (None, "jackknife"):
        named = {"brr": 1 / (count * (1 - plan.fay) ** 2), "bootstrap": 1 / (count - 1)}
        scales[:] = named[kind] if isinstance(kind, str) else kind
    else:
        notes.append(
            f"The {count} replicates' squared deviations are multiplied by {implied:.4g}, as "
            "their weights imply. If the survey's manual gives another number, name it in "
            "replicate_type=."
        )
    if not 0.5 < (balance := scales @ squares / rows) < 2:
        raise DataError(
            f"The replicate weights imply a multiplier of {implied:.3g}, and replicate_type and "
            f"fay give {balance:.3g} times that. Check them against the survey's manual."
        )
    return scales, max(np.linalg.matrix_rank(gram, rtol=1e-10, hermitian=True) - 1.0, 1.0), notes
