"""A regression's prediction as one SQL expression. Names and levels are always quoted."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from flexlogit.design.encoding import Block, Curve, Encoding, Variable
from flexlogit.design.expressions import day_of
from flexlogit.design.formula import Input
from flexlogit.design.response import NEW_LEVEL
from flexlogit.design.syntax import COMPARISONS, Call, Chain, Literal, Name, Node, parse_expression
from flexlogit.engine.splines import Spline
from flexlogit.errors import OptionError, check_choice
from flexlogit.results.mixed import MixedModel
from flexlogit.results.random import NODES, WEIGHTS, RandomFactor
from flexlogit.tables.columns import label_of
from flexlogit.tables.levels import places

# The quote for names, and a date in days. SQLite would take an unknown "name" for text.
_DIALECTS = {
    "duckdb": ('"', "(EPOCH(CAST({} AS TIMESTAMP)) / 86400e0)"),
    "sqlite": ("`", "(UNIXEPOCH({}, 'subsec') / 86400e0)"),
}
_FUNCTIONS = {"": "{}", "I": "{}", "log": "LN({})", "log1p": "LN(1 + {})"}
_MEANS = {
    "identity": "{}",
    "log": "EXP({})",
    "logit": "1 / (1 + EXP(-{}))",
    "cloglog": "1 - EXP(-EXP({}))",
}
_TRUTHS = {"True": "1", "False": "0"}  # As SQLite stores them.


def literal(value: float) -> str:
    """With an exponent, or DuckDB would take it for a decimal of fixed precision."""
    text = repr(float(value))
    text += "e0" * ("e" not in text)
    return f"({text})" if text.startswith("-") else text


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def _total(parts: Sequence[str]) -> str:
    """In halves, since databases limit an expression's depth."""
    if len(parts) > 16:
        parts = [_total(parts[: len(parts) // 2]), _total(parts[len(parts) // 2 :])]
    return f"({'\n+ '.join(parts or ['0e0'])})"


def _horner(t: str, coefficients: Sequence[str]) -> str:
    return reduce(lambda inner, each: f"({each} + {t} * {inner})", reversed(coefficients))


def _spellings(level: str) -> list[str]:
    """Those that a column may have once it is cast to text."""
    cases = {level, level.lower(), level.upper(), level.title(), level.capitalize()}
    cases |= {f"{level}.0"} if level.lstrip("-").isdigit() else set()
    return sorted(cases)


def _piecewise(spline: Spline, x: str, pieces: Sequence[Sequence[str]]) -> str:
    """`pieces` has each cell's coefficients of the powers of the position within it."""
    knots = spline.knots
    if spline.is_cyclic:
        period = literal(np.ptp(knots))
        x = f"({x} - {period} * FLOOR(({x} - {literal(knots[0])}) / {period}))"
    origins, widths = np.append(knots[0], knots), np.pad(np.diff(knots), 1, "edge")
    cells = [
        _horner(
            f"({x} - {literal(origin)}) / {literal(width)}",
            own if 0 < cell < knots.size else own[:2],
        )
        for cell, (origin, width, own) in enumerate(zip(origins, widths, pieces, strict=True))
    ]
    cases = (
        f"WHEN {x} < {literal(knot)} THEN {own}" for knot, own in zip(knots, cells, strict=False)
    )
    return f"CASE {' '.join(cases)} ELSE {cells[-1]} END"


def _polynomials(spline: Spline, coefficients: np.ndarray) -> np.ndarray:
    """By cell and power, for the basis functions along the first axis of `coefficients`."""
    own = coefficients[spline.first[:, None] + np.arange(2 * spline.order)]
    return np.einsum("cpf,cf...->cp...", spline.polynomials, own)


def _spline(spline: Spline, x: str, coefficients: np.ndarray) -> str:
    return _piecewise(
        spline, x, [[*map(literal, each)] for each in _polynomials(spline, coefficients)]
    )


class Writer:
    def __init__(self, dialect: str, model: MixedModel) -> None:
        check_choice("dialect", dialect, _DIALECTS)
        self.dialect = dialect
        self.model, (self.quote, self.days) = model, _DIALECTS[dialect]
        self.fills = {each.column: each for each in model.fills}
        self.indicators = {each.indicator.label: each.column for each in model.fills}
        self.dates = {each.source.column for each in model._variables + model.raw if each.is_date}

    def _name(self, column: str) -> str:
        return self.quote + column.replace(self.quote, 2 * self.quote) + self.quote

    def _as_number(self, column: str) -> str:
        if column in self.indicators:
            own = self.indicators[column]
            present = self._name(own) if self.fills[own].level is None else self._trimmed(own)
            return f"CAST(({present} IS NULL) AS DOUBLE)"
        value = (self.days if column in self.dates else "CAST({} AS DOUBLE)").format(
            self._name(column)
        )
        fill = self.fills.get(column)
        if fill is None:
            return value
        return f"COALESCE({value}, {literal(float(fill.level or fill.number))})"

    def _trimmed(self, column: str) -> str:
        text = f"TRIM(CAST({self._name(column)} AS VARCHAR))"
        for spaces in ("    ", "  ", "  "):  # Any run of up to ten.
            text = f"REPLACE({text}, '{spaces}', ' ')"
        return f"NULLIF({text}, '')"

    def _as_text(self, column: str) -> str:
        if (fill := self.fills.get(column)) is None:
            return self._trimmed(column)
        return f"COALESCE({self._trimmed(column)}, {_text(fill.level or label_of(fill.number))})"

    def number(self, source: Input) -> str:
        return self._computed(parse_expression(source.source))

    def _computed(self, node: Node) -> str:
        match node:
            case Literal(value):
                return literal(day_of(value) if isinstance(value, str) else value)
            case Name(name):
                return self._as_number(name)
            case Call(_, (_, _, _) as arguments):
                x, low, high = map(self._computed, arguments)
                return (
                    f"CASE WHEN {x} < {low} THEN {low} WHEN {x} > {high} THEN {high} ELSE {x} END"
                )
            case Call(function, (argument,)):
                function = function.removeprefix("np.")
                return _FUNCTIONS.get(function, function.upper() + "({})").format(
                    self._computed(argument)
                )
            case Chain(Name(name), ((relation, Literal(text=str(level))),)) | Chain(
                Literal(text=str(level)), ((relation, Name(name)),)
            ) if name not in self.dates and relation in ("==", "!="):
                among = ", ".join(map(_text, _matching([label_of(level)])[0]))
                test = "NOT IN" if relation == "!=" else "IN"
                return f"CAST(({self._as_text(name)} {test} ({among})) AS DOUBLE)"
        assert isinstance(node, Chain)
        value = "0e0" if node.first is None else self._computed(node.first)
        for operator, other in ((mark, self._computed(each)) for mark, each in node.rest):
            if operator in COMPARISONS:
                value = f"CAST(({value} {operator.replace('==', '=')} {other}) AS DOUBLE)"
            elif operator in ("&", "|", "||"):  # Unlike AND and OR, these keep a NULL.
                mark = "*" if operator == "&" else "+"
                value = f"CAST((ABS({value}) {mark} ABS({other}) > 0) AS DOUBLE)"
            else:
                value = (
                    f"POWER({value}, {other})"
                    if operator == "^"
                    else f"({value} {operator} {other})"
                )
        return value

    def by_level(self, variable: Variable, values: Iterable[str]) -> str:
        source, cases = variable.source, dict(zip(variable.levels, values, strict=True))
        other = cases.pop(NEW_LEVEL, "NULL")
        if source.column:
            key = self._as_text(source.column)
            among = [", ".join(map(_text, each)) for each in _matching(list(cases))]
        else:
            key, among = self.number(source), [literal(float(each)) for each in cases]
        whens = (
            f"WHEN {key} IN ({own}) THEN {each}"
            for own, each in zip(among, cases.values(), strict=True)
        )
        return f"CASE {' '.join(whens)} WHEN {key} IS NOT NULL THEN {other} END"

    def _block(self, variables: Sequence[tuple[Variable, bool]], coefficients: np.ndarray) -> str:
        """The coefficients have an axis for each variable."""
        if not variables:
            return literal(float(coefficients))
        (variable, full), *rest = variables
        inner = [self._block(rest, each) for each in coefficients]
        if variable.levels:
            return self.by_level(variable, ["0e0"] * (not full) + inner)
        x = self.number(variable.source)
        if (variable.shift, variable.unit) != (0, 1):
            x = f"(({x} - {literal(variable.shift)}) / {literal(variable.unit)})"
        return f"{x} * {_horner(x, inner)}"

    def _linear(self, encoding: Encoding, values: np.ndarray) -> list[str]:
        coefficients = encoding.to_user_units() @ values[: len(encoding.names)]

        def written(block: Block) -> str:
            own = [
                (encoding.variables[v], full)
                for v, full in zip(block.variables, block.full, strict=True)
            ]
            shape = [each.width(full) for each, full in own]
            is_own = [each == block for each in encoding.column_blocks]
            return self._block(own, coefficients[is_own].reshape(shape))

        return [written(each) for each in encoding.blocks]

    def _curve(self, curve: Curve, coefficients: np.ndarray) -> str:
        variables = self.model.encoding.variables
        u, *v = (self.number(variables[each].source) for each in curve.covariates)
        if curve.across:
            along = _polynomials(curve.across, coefficients.reshape(curve.across.size, -1))
            return _piecewise(
                curve.across, v[0], [[_spline(curve.spline, u, c) for c in each] for each in along]
            )
        splines = [
            _spline(curve.spline, u, each) for each in coefficients.reshape(-1, curve.spline.size)
        ]
        if curve.by is None:
            return splines[0]
        by = variables[curve.by]
        return (
            self.by_level(by, splines) if by.levels else f"{self.number(by.source)} * {splines[0]}"
        )

    def terms(self) -> list[str]:
        model, encoding = self.model, self.model.encoding
        values, columns = model.estimates.values[model._places(0)], dict[int, list[int]]()
        for curve, _, _, own in encoding.splines():
            columns.setdefault(id(curve), []).extend(range(own.start, own.stop))
        curves = [self._curve(each, values[columns[id(each)]]) for each in encoding.curves]
        return [*self._linear(encoding, values), *curves, *map(self.number, model.response.offsets)]

    def _random(self, factor: RandomFactor) -> tuple[str, str]:
        """A known level's effect, and any other's variance."""
        encoding, fitted = factor.columns.encoding, factor.fitted
        if not all(each.column for each in factor.columns.factors):
            raise OptionError(f"In SQL, the groups {factor.columns.label} must be plain columns.")
        # A float's 7.0 is the level 7.
        names = [self._as_text(str(each.column)) for each in factor.columns.factors]
        key = " || ':' || ".join(
            f"CASE WHEN {each} LIKE '%.0' AND LTRIM({each}, '-0123456789') = '.0' THEN "
            f"REPLACE({each}, '.0', '') ELSE {each} END"
            for each in names
        )
        effects = " ".join(
            f"WHEN {_text(name)} THEN {_total(self._linear(encoding, own))}"
            for name, own in zip(fitted.names, fitted.means, strict=True)
        )
        values, vectors = np.linalg.eigh(fitted.covariance)
        roots = (vectors * np.sqrt(np.maximum(values, 0.0))).T
        variance = _total([f"POWER({_total(self._linear(encoding, each))}, 2)" for each in roots])
        known = ", ".join(map(_text, fitted.names))
        return (
            f"CASE {key} {effects} ELSE 0e0 END",
            f"CASE WHEN {key} IN ({known}) THEN 0e0 ELSE {variance} END",
        )

    def predicted(self, parts: list[str], scale: str) -> str:
        family, random = self.model.family, [self._random(each) for each in self.model.random]
        eta = _total([*parts, *(effect for effect, _ in random)])
        if scale == "link":
            return eta
        if family.levels or family.is_bounded or family.link_name not in _MEANS:
            raise OptionError(
                f"SQL has no response scale for the {family.title} family with the "
                f"{family.link_name} link. Use scale='link'."
            )
        mean = _MEANS[family.link_name]
        if not random or family.is_least_squares:
            return mean.format(eta)
        own, link, spread = (self._name(f"({each})") for each in ("row", "link", "sd"))
        sd = f"SQRT({_total([each for _, each in random])})"
        means = (mean.format(f"({own}.{link} + {literal(z)} * {own}.{spread})") for z in NODES)
        averaged = _total([f"{literal(w)} * ({m})" for w, m in zip(WEIGHTS, means, strict=True)])
        if self.dialect == "duckdb":  # A subquery would become a join, and reorder the rows.
            return (
                f"LIST_TRANSFORM([{{{link}: {eta}, {spread}: {sd}}}], LAMBDA {own}: {averaged})[1]"
            )
        return (
            f"(SELECT {averaged} FROM (SELECT {eta} AS {link}, {sd} AS {spread} LIMIT 1) AS {own})"
        )


def _matching(levels: list[str]) -> list[list[str]]:
    """For each level, the spellings that prediction takes for it."""
    found: list[list[str]] = [[] for _ in levels]
    written = sorted({each for level in levels for each in _spellings(level)})
    for text, place in zip(
        written, places([label_of(each) for each in written], levels), strict=True
    ):
        if place >= 0:
            found[place].append(text)
    for level, own in zip(levels, found, strict=True):
        own += [_TRUTHS[level]] if level in _TRUTHS and _TRUTHS[level] not in levels else []
    return found
