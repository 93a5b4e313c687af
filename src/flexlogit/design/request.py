"""What a call asks to have read: a formula, and the options that name columns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from flexlogit.design.formula import (
    Formula,
    Input,
    column_input,
    has_dot,
    read_formula,
    wanted_columns,
)
from flexlogit.design.response import Response
from flexlogit.design.survey import Plan
from flexlogit.design.syntax import Name, parse_expression
from flexlogit.errors import FormulaError, OptionError
from flexlogit.families import Family
from flexlogit.tables.table import Table, Wanted


@dataclass(frozen=True)
class Request:
    """A formula, and the options that say how to read the outcome."""

    formula: str
    family: Family
    trials: str | None = None
    freq_weights: str | None = None
    offset: str | None = None
    event: Any = None
    plan: Plan = Plan()  # noqa: RUF009
    serial: str | bool | None = None
    std_errors: str | None = None
    named: tuple[str, ...] = ()  # Further columns or expressions that a verb reads.
    may_condition: bool = False  # On a factor with many small levels.
    keeps_missing: bool = False
    select: bool = False
    shrink: bool = False

    def __post_init__(self) -> None:
        distribution = self.family.distribution
        for option in ("trials", "freq_weights", "offset", "std_errors"):
            if not isinstance(getattr(self, option), str | None):
                raise OptionError(f"{option} must be the name of a column. Add it to the table.")
        if distribution.support != "successes" and (self.trials or self.event is not None):
            raise OptionError(
                "trials and event are for the binomial family. For exposure, use offset."
            )
        if distribution.needs_trials and not self.trials:
            raise OptionError(
                f"The {self.family.title} family needs the totals. Name them in trials=."
            )
        if self.trials and self.event is not None:
            raise OptionError("With trials the outcome is a count, so leave out event.")
        if not isinstance(self.serial, str | None) and self.serial is not False:
            raise OptionError("serial must be the name of the column of time, or False.")
        plan, formula = self.plan, read_formula(self.formula)
        if formula.random and (plan.groups or plan.required or self.time):
            raise OptionError(
                "Random effects cannot be combined with groups, weights, a survey design or "
                "serial. Those describe the same dependence without a model: keep one of the two."
            )
        if self.std_errors and (self.family.name != "gaussian" or plan.weights or formula.random):
            raise OptionError(
                "std_errors is for the gaussian family, with no weights or random effects."
            )
        if formula.random and self.family.is_bounded:
            raise OptionError(
                f"With the {self.family.link_name} link, a normal random effect would take a "
                f"{self.family.mean_name} out of its range. Use groups=, or another link."
            )
        if self.time and plan.is_survey:
            raise OptionError("A survey's design allows for any correlation. Leave out serial.")
        if self.freq_weights and plan.is_survey and not plan.units:
            raise OptionError(
                "Without psu=, each row is a sampling unit, so freq_weights cannot repeat it."
            )
        if formula.times or formula.strata:
            self._check_risk_sets(formula)
        if self.shrink and () not in formula.terms:
            raise FormulaError("shrink pulls terms toward the intercept. Remove the 0 or -1.")
        if formula.response is None:
            raise FormulaError(
                f"{self.formula[:60]!r} has no outcome. Write it as 'outcome ~ terms'."
            )

    def _check_risk_sets(self, formula: Formula) -> None:
        what = "Surv()" if formula.times else "strata()"
        if self.family != Family.of("binomial"):
            raise OptionError(
                f"{what} has a likelihood of its own, for a 0/1 event. Leave out family and link"
                + ("." if formula.times else "; or for another outcome, use C() or (1 | set).")
            )
        if formula.random:
            raise FormulaError(f"{what} cannot have random effects. Use groups= or strata().")
        if () not in formula.terms:
            raise FormulaError(f"With {what} the baseline is the intercept. Remove the 0 or -1.")
        if self.time or (formula.times and self.trials):
            raise OptionError(
                f"{what} cannot be combined with {'serial' if self.time else 'trials'}."
            )

    @property
    def time(self) -> Input | None:
        return column_input(self.serial, "numbers") if isinstance(self.serial, str) else None

    @property
    def together(self) -> list[Input]:
        """The columns that name the sets of rows which must stay in one partition."""
        random = read_formula(self.formula).random
        if len({frozenset(each.factors) for each in random}) > 1:
            raise OptionError(
                "Random effects of several factors need the rows in one machine's memory."
            )
        return list(random[0].factors) if random else self.plan.units

    @property
    def _sampling(self) -> list[Input]:
        plan, factors = self.plan, read_formula(self.formula).random_factors
        return [*factors, *plan.required, *filter(None, [plan.groups])]

    @property
    def _outcome_treatment(self) -> str:
        support = self.family.distribution.support
        if support == "levels" or self.event is not None:
            return "labels"
        return "plain" if support == "successes" and not self.trials else "numbers"

    def wanted(self, extra: Sequence[Input] = ()) -> Wanted:
        formula = read_formula(self.formula)
        outcome = formula.response
        if outcome is not None and self._outcome_treatment == "labels":
            outcome = replace(outcome, treatment="labels")
        roles = [column_input(name, "numbers") for name in (self.trials, self.freq_weights)]
        for text in filter(None, (self.offset, self.std_errors, *self.named)):
            roles.append(column_input(text, "numbers"))
            if _may_be_expression(text):
                with suppress(FormulaError):  # Then it can only be a column's name.
                    roles.append(Input.of(parse_expression(text)))
        inputs = [
            outcome,
            *formula.inputs,
            *formula.offsets,
            *formula.times,
            *formula.strata,
            *extra,
            *roles,
            *(each for each in self._sampling if "*" not in each.label),
            self.plan.subset,
            self.time,
        ]
        everything = has_dot(self.formula) or self.plan.has_pattern
        return wanted_columns(list(filter(None, inputs)), everything=everything)

    def resolve(self, table: Table) -> tuple[Formula, Response]:
        """The formula with its dot written out, and the outcome's columns."""
        pi = names_of_pi(table) if "pi" in self.formula else []
        formula = read_formula(self.formula)
        formula = formula.with_pi(pi) if pi else formula
        assert formula.response is not None
        offsets = formula.offsets
        if self.offset:
            offset = named_input(self.offset, table, "numbers")
            if any(each.source == offset.source for each in offsets):
                raise OptionError(
                    f"The offset {offset.label!r} is in the formula too, and would count twice. "
                    "Give it once."
                )
            offsets += (offset,)
        outcome = replace(formula.response, treatment=self._outcome_treatment)
        trials, counts = (
            column_input(name, "numbers") for name in (self.trials, self.freq_weights)
        )
        errors = named_input(self.std_errors, table, "numbers") if self.std_errors else None
        response = Response(
            self.family, outcome, trials, counts, offsets, weights=self.plan.weights, errors=errors
        )
        if formula.times or formula.strata:
            family = Family("cox" if formula.times else "conditional_logistic", "log")
            response = replace(response, family=family, times=formula.times, strata=formula.strata)
        if has_dot(self.formula):
            taken = [column for each in response.inputs for column in each.columns]
            taken += [
                c for smooth in formula.smooths for each in smooth.covariates for c in each.columns
            ]
            sampling = replace(self, plan=self.plan.resolve(table))._sampling
            taken += [column for each in sampling for column in each.columns]
            places = {table.position(name) for name in taken}
            others = [name for i, name in enumerate(table.names) if name and i not in places]
            formula = read_formula(self.formula, others).with_pi(pi)
        if any(each.source == outcome.source for each in formula.inputs):
            raise FormulaError(f"{outcome.label!r} is on both sides of the formula. Remove one.")
        return formula, response


def _may_be_expression(text: str) -> bool:
    return any(mark in text for mark in "(/*^")


def named_input(text: str, table: Table, treatment: str = "plain") -> Input:
    """A column, or else an expression such as log(exposure)."""
    if not _may_be_expression(text) or table.has(text):
        return Input.of(Name(text), treatment)
    return Input.of(parse_expression(text), treatment).with_pi(names_of_pi(table))


def names_of_pi(table: Table) -> list[str]:
    return [name for name in ("pi", "np.pi") if not table.has(name)]
