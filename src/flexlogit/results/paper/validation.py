"""Discrimination and calibration: on new rows, or by cross-validation."""

import ast
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from flexlogit import progress
from flexlogit.design.formula import Input, column_input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import group_codes
from flexlogit.design.missing import filled
from flexlogit.design.strata import stratum_codes
from flexlogit.errors import DataError, FlexlogitError, FlexlogitWarning, OptionError, check_whole
from flexlogit.inference.concordance import concordance, in_risk_sets, with_interval
from flexlogit.options import SmoothOptions
from flexlogit.report.document import Layer, Panel, Section, estimate_cell, section
from flexlogit.results.base import Result
from flexlogit.results.origin import analysed
from flexlogit.results.panels import diagnostics
from flexlogit.tables.files import open_table
from flexlogit.tables.levels import places

_FEWEST_CURVED = 10  # Distinct predictions.


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Validation(Result):
    """`metrics` has each figure's interval, and `curve` the observed against the predicted."""

    metrics: pd.DataFrame
    curve: pd.DataFrame
    predictions: pd.Series  # For each row, from a fit that did not see it.
    binned: np.ndarray  # Predicted and observed means, in tenths of the rows.
    basis: str
    label: str

    @property
    def auc(self) -> float:
        """For an outcome of more than two values, the concordance."""
        return float(self.metrics["estimate"].iloc[0])

    @property
    def brier(self) -> float:
        """The mean squared error."""
        return self._figure("brier", "mean_squared_error")

    @property
    def calibration_slope(self) -> float:
        return self._figure("calibration_slope")

    @property
    def calibration_intercept(self) -> float:
        return self._figure("calibration_intercept")

    def _figure(self, *names: str) -> float:
        """NaN for one that a model of ratios alone does not have."""
        return float(self.metrics["estimate"].reindex(names).max())

    @property
    def title(self) -> str:
        return "Validation"

    def _finding(self) -> list[str]:
        cells = self.metrics[["estimate", "ci_low", "ci_high"]]
        first, slope = (
            estimate_cell(cells.loc[row], False) for row in (cells.index[0], "calibration_slope")
        )
        name = self.metrics.index[0].replace("auc", "AUC")
        return [
            f"{self.basis}, the {name} is {first} and the calibration slope {slope or 'unknown'}."
        ]

    def _sections(self) -> list[Section]:
        names = {"auc": "AUC", "brier": "Brier score"}
        table = self.metrics.rename(index=lambda name: names.get(name, name.replace("_", " ")))
        return [
            section(f"Validation: {self.basis[0].lower()}{self.basis[1:]}", table, self.about.level)
        ]

    def _method(self) -> str:
        return (
            f"{self.basis}, discrimination was measured by the concordance statistic (DeLong, "
            "DeLong and Clarke-Pearson, 1988), and calibration by regressing the outcome on the "
            "linear predictor (Cox, 1958)."
        )

    def _fields(self) -> dict[str, Any]:
        return self._attributes("basis", "metrics")

    def _plots(self) -> dict[str, Callable[..., list[Panel]]]:
        return {"calibration": self._calibration} if self.binned.size else {}

    def _calibration(self) -> list[Panel]:
        x, y, *band = self.curve.to_numpy().T
        ends = np.array([min(x[0], self.binned.min()), max(x[-1], self.binned.max())])
        layers = [
            Layer("line", ends, ends, "Perfect agreement", None, faint=True),
            Layer("band", x, np.array(band), f"{100 * self.about.level:g}% interval"),
            Layer("line", x, y, "Smoothed"),
            Layer("points", self.binned[0], self.binned[1], "Rows, in tenths", 1),
        ]
        return [Panel("Calibration, out of sample", *diagnostics.axis_labels(self.label), layers)]


def _units(model: Any) -> list[Input]:
    """The columns that name rows which must stay together: of random factors, the coarsest."""
    if getattr(model, "random", ()):
        return list(min(model.random, key=lambda each: len(each.fitted.names)).columns.factors)
    settings = model.about.settings
    if model.family.distribution.compared == "sets" and not settings.keys() & {"psu", "groups"}:
        return list(model.response.strata)
    names = ["strata", "psu"] if "psu" in settings else ["groups"]
    found = [ast.literal_eval(settings[name]) for name in names if name in settings]
    return list(filter(None, (column_input(str(each), "labels") for each in found)))


def validate(model: Any, data: Any, folds: int, level: float) -> Validation:
    response, units, notes = model.response, _units(model), []
    if data is None:
        frame = model._frame(None, (), {})
        eta, basis = _cross_validated(model, frame, units, check_whole("folds", folds, 2, 1000))
        if unscored := int(np.isnan(eta).sum()):
            notes.append(f"{unscored:,} rows have a level that no other fold has, and no score.")
    else:
        optional = [*filter(None, [response.counts, response.weights]), *units]
        table = open_table(data, model.wanted([*response.inputs, *optional]), {})
        absent = [each for each in optional if not table.has(each.columns[0])]
        notes += [
            f"The new rows lack {each.label!r}, so it was not allowed for." for each in absent
        ]
        units = [] if set(absent) & set(units) else units
        response = replace(
            response, **{k: None for k in ("counts", "weights") if getattr(response, k) in absent}
        )
        more = [*response.inputs, *filter(None, [response.weights])]
        inputs = [*(each.source for each in model._variables), *more, *units]
        frame = Frame.of(
            filled(table, model.fills), inputs, model._factors | set(units), response.exposures
        )
        frame = response.informative(frame)
        notes += [f"{frame.incomplete:,} incomplete rows were left out."] * bool(frame.incomplete)
        eta, basis = _links(model, table, frame), "On new rows"
    scores = pd.Series(frame.spread(model.fitted_family().mean(eta)), frame.index, name="estimate")
    frame, eta = frame.take(kept := np.flatnonzero(~np.isnan(eta))), eta[kept]
    outcome, codes = response.read(frame), group_codes(frame, *units) if units else None
    if model.family.is_relative:
        about = replace(model.about, rows=round(outcome.counts.sum()), level=level, sample=None)
        return Validation(
            about=replace(about, events=round(outcome.counts @ outcome.y)),
            notes=notes,
            metrics=_in_risk_sets(model, frame, outcome, eta, codes, level),
            curve=pd.DataFrame(), predictions=scores, binned=np.zeros(0), basis=basis, label="",
        )  # fmt: skip
    if response.horizon is not None:
        known, weights = _uncensored(response, frame)
        outcome = replace(outcome, weights=outcome.weights * weights).take(known)
        eta, codes = eta[known], None if codes is None else codes[known]
        # A stratum with no event in the other folds is predicted at 0, which is infinitely far out.
        eta = np.maximum(eta, np.log(0.5 / len(frame)))
        notes += [
            f"{len(frame) - known.size:,} rows were censored before the horizon. The others are "
            f"weighted to stand for them, and only events by then are counted."
        ] * (known.size < len(frame))
    if not len(frame) or np.ptp(outcome.y / outcome.trials) == 0:
        raise DataError("The outcome never varies in these rows, so there is nothing to validate.")
    metrics, curve = _calibration(model, outcome, eta, codes, level)
    family = model.fitted_family()
    tenths = diagnostics.binned(family, outcome, eta, diagnostics.bins(eta, 10))[:2]
    events = round(outcome.counts @ outcome.y) if response.has_events else None
    return Validation(
        about=replace(
            model.about, rows=round(outcome.counts.sum()), events=events, level=level, sample=None
        ),
        notes=notes,
        metrics=pd.concat([_scores(family, outcome, eta, codes, level), metrics]).rename_axis(
            "metric"
        ),
        curve=curve,
        predictions=scores,
        binned=np.array(tenths),
        basis=basis,
        label=response.label,
    )


def _uncensored(response: Any, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose state at the horizon is known, and every row's weight: one over its
    Kaplan–Meier chance of staying uncensored so long (Graf and others, 1999).
    """
    if len(response.times) > 1:
        raise OptionError("With late entry, validate the model itself and not its risks.")
    time, whole = frame.numbers(response.times[0]), replace(response, horizon=None).read(frame)
    times, ranks = np.unique(time, return_inverse=True)
    leaving, lost = (np.bincount(ranks, whole.shares * each) for each in (1.0, 1 - whole.y))
    staying = np.cumsum(leaving[::-1])[::-1] - leaving + lost  # An event comes before a tied loss.
    chances = np.append(1.0, np.cumprod(1 - lost / np.maximum(staying, 1e-300)))
    places = times.searchsorted(np.minimum(time, response.horizon))
    return np.flatnonzero((whole.y > 0) | (time >= response.horizon)), 1 / np.maximum(
        chances[places], 1e-6
    )


def _in_risk_sets(
    model: Any, frame: Frame, outcome: Any, eta: np.ndarray, units: Any, level: float
) -> pd.DataFrame:
    """With no baseline there are no risks to score, so only two figures remain."""
    times, codes = (
        [frame.numbers(each) for each in model.response.times],
        stratum_codes(frame, model.response),
    )
    agreement = with_interval(
        *in_risk_sets(outcome, eta, times, codes), outcome.counts, units, level
    )
    data, given = _as_data(model, outcome, eta, units)
    names = ["start", "stop"][-len(times) :] if times else []
    data = data.assign(sets=codes, **dict(zip(names, times, strict=True)))
    left = f"Surv({', '.join(names)}, y)" if times else "y"
    options = SmoothOptions(
        f"{left} ~ eta + offset(rest) + strata(sets)", data, level=level, **given
    )
    slope = analysed(options).coefficients.reindex(["eta"]).iloc[0, :4]
    return pd.DataFrame(
        [agreement, slope.to_numpy()],
        pd.Index(["concordance", "calibration_slope"], name="metric"),
        slope.index,
    )


def _as_data(
    model: Any, outcome: Any, eta: np.ndarray, units: Any
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The rows for a regression on their predictions, and its options."""
    # A row's exposure is no part of what was predicted for it.
    data = pd.DataFrame(
        {"y": model.family.observed(outcome), "eta": eta - outcome.offset, "all": eta}
    )
    data["rest"], given = outcome.offset, dict[str, Any](serial=False)
    columns = {"trials": outcome.trials if model.response.trials else None, "groups": units}
    columns |= {"freq_weights": outcome.counts if outcome.has_counts else None}
    columns |= {"weights": outcome.weights if outcome.has_weights else None}
    for name, values in columns.items():
        if values is not None:
            data[name], given[name] = values, name
    return data, given


def _links(model: Any, table: Any, frame: Frame) -> np.ndarray:
    """Of the predicted means, which for new levels average over any random effects."""
    rows = np.arange(len(frame)) if frame.kept is None else frame.kept
    is_direct = not getattr(model, "random", ()) and model.about.verb != "cluster"
    with warnings.catch_warnings(action="ignore", category=FlexlogitWarning):
        found = model.predict(table.take(rows), "link" if is_direct else "response").to_numpy()
    return found if is_direct else model.fitted_family().eta(found)


def _cross_validated(
    model: Any, frame: Frame, units: list[Input], folds: int
) -> tuple[np.ndarray, str]:
    origin, outcome = model.refittable("Cross-validation"), model.response.read(frame)
    rng, table = np.random.default_rng(model.about.seed), origin.table()
    codes = group_codes(frame, *units) if units else np.arange(len(frame))
    count, where = int(codes.max()) + 1, f", by {units[-1].label}" if units else ""
    folds = min(folds, count)
    # Units are dealt out in the order of their outcomes, so that every fold gets its share.
    means = np.bincount(codes, outcome.y / outcome.trials) / np.bincount(codes)
    ranks = np.argsort(np.lexsort([rng.random(count), means]))
    turns = rng.permuted(np.tile(np.arange(folds), (count // folds + 1, 1)), axis=1).ravel()
    owners = turns[ranks][codes]
    if model.serial_correlation is not None and not units:
        owners = np.argsort(np.argsort(frame.numbers(origin.time))) * folds // count
        where = ", in blocks of time"
    eta = np.full(len(frame), np.nan)
    for fold in range(folds):
        progress.report("Cross-validating", fold, folds)
        try:
            refit = origin.refit(table=table, rows=model.positions[owners != fold])
        except FlexlogitError as error:
            raise type(error)(f"In a fold of the cross-validation: {error}") from None
        is_scored = owners == fold
        for each in (each for each in refit._variables if each.levels):
            labels = frame.labels(each.source)
            is_scored &= places(labels.levels, each.levels)[labels.codes] >= 0
        rows = np.flatnonzero(is_scored)
        found = _links(refit, table, frame.take(rows))
        if refit.family.levels:  # Each fit has its own cut points.
            found = model.fitted_family().eta(refit.fitted_family().mean(found))
        eta[rows] = found
    return eta, f"In {folds}-fold cross-validation{where}"


def _scores(family: Any, outcome: Any, eta: np.ndarray, units: Any, level: float) -> pd.DataFrame:
    y, mean, repeats = family.observed(outcome), family.mean(eta), outcome.counts
    rows, is_binary = np.arange(eta.size), family.distribution.support == "successes"
    if is_binary:  # Each row stands for its successes and its failures.
        rows, sizes = np.tile(rows, 2), np.append(y, outcome.trials - y)
        y = np.repeat([1.0, 0.0], eta.size)
    else:
        sizes = np.ones(eta.size)
    weights = sizes * outcome.shares[rows]
    agreement, pulls = concordance(y, eta[rows], weights)
    squares = (y - mean[rows]) ** 2
    error = np.average(squares, weights=weights)
    pulls, errors = (
        np.bincount(rows, e * weights) for e in (pulls, (squares - error) / weights.sum())
    )
    cells = [
        with_interval(agreement, pulls, repeats, units, level),
        with_interval(error, errors, repeats, units, level, is_share=False),
    ]
    names = ["auc", "brier"] if is_binary else ["concordance", "mean_squared_error"]
    return pd.DataFrame(cells, names, ["estimate", "std_error", "ci_low", "ci_high"])


def _calibration(
    model: Any, outcome: Any, eta: np.ndarray, units: Any, level: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The slope is eta's coefficient, and the intercept is that with the slope held at 1."""
    family, fitted = model.family, model.fitted_family()
    data, given = _as_data(model, outcome, eta, units)
    given |= {"family": family.name, "link": family.link_name}

    def fit(terms: str) -> Any:
        return analysed(SmoothOptions(f"y ~ {terms}", data, level=level, **given))

    distinct = data["eta"].nunique()
    shift, line = fit("1 + offset(all)"), fit("eta + offset(rest)") if distinct > 1 else None
    if family.levels:  # The cut points are its intercept.
        intercept = -shift.cut_points.iloc[0, [0, 1, 3, 2]] * [1, -1, 1, 1]
    else:
        intercept = shift.coefficients.iloc[0, :4]
    slope = np.full(4, np.nan) if line is None else line.coefficients.loc["eta"].iloc[:4]
    names = ["calibration_slope", "calibration_intercept"]
    metrics = pd.DataFrame(
        [np.array(slope), np.array(intercept)], names, shift.coefficients.columns[:4]
    )
    curved = fit("s(eta) + offset(rest)") if distinct >= _FEWEST_CURVED else line or shift
    grid = np.linspace(data["eta"].quantile(0.01), data["eta"].quantile(0.99), 100)
    middle = float(np.median(outcome.offset))
    rows = pd.DataFrame({"eta": grid, "rest": middle, "all": grid + middle})
    curve = curved.predict(rows, interval=True).drop(columns="std_error")
    curve.insert(0, "predicted", fitted.mean(grid + middle))
    return metrics, curve.rename(columns={"estimate": "observed"})
