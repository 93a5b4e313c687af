"""What a formula asks for: its response, its linear terms and its smooths."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import cast

from flexlogit import limits
from flexlogit.design import syntax
from flexlogit.design.expressions import check_expression
from flexlogit.design.syntax import Call, Chain, Dot, Literal, Name, Node
from flexlogit.errors import FormulaError, LimitError, check_whole, quoted
from flexlogit.tables.columns import label_of
from flexlogit.tables.dates import looks_like_date
from flexlogit.tables.table import Wanted

SHAPES = {"increasing": 1, "decreasing": -1}
_SPECIAL = "s", "te", "offset", "strata"


@dataclass(frozen=True)
class Input:
    """One expression that the model reads from the data, and how it is to be treated."""

    label: str
    source: str = field(compare=False)  # To evaluate. An input is the same once pi is filled in.
    spelling: str  # As a formula writes it.
    treatment: str = "plain"  # Or "labels", "numbers", "center", "scale", "poly".
    degree: int = 1
    reference: str | None = None

    @classmethod
    def of(cls, node: Node, treatment: str = "plain") -> Input:
        check_expression(node)
        source = syntax.rewritten(node, syntax.unchained)
        return cls(syntax.label(node), str(source), str(node), treatment)

    def with_pi(self, names: Container[str]) -> Input:
        """With the number in place of `names`, so that no later table can change their meaning."""
        if all(name in names for name in self.columns):
            return self

        def change(node: Node) -> Node:
            is_pi = isinstance(node, Name) and node.name in names
            return Literal(math.pi, repr(math.pi)) if is_pi else node

        source = syntax.rewritten(syntax.parse_expression(self.source), change)
        return replace(self, source=str(source))

    @property
    def columns(self) -> list[str]:
        return syntax.columns_in(syntax.parse_expression(self.source))

    @property
    def column(self) -> str | None:
        """The column's name, if the expression is nothing more."""
        node = syntax.parse_expression(self.source)
        return node.name if isinstance(node, Name) else None


def column_input(name: str | None, treatment: str) -> Input | None:
    return None if name is None else Input.of(Name(name), treatment)


def raw_inputs(inputs: Sequence[Input]) -> list[Input]:
    """The columns that the inputs read only through expressions."""
    known = {each.column for each in inputs}
    kinds = {name: "numbers" for each in inputs for name in each.columns if name not in known}
    for name, relation, text in (found for each in inputs for found in _compared(each)):
        if name in kinds:
            is_date = relation not in ("==", "!=") and looks_like_date(text)
            kinds[name] = "numbers" if is_date else "labels"
    return [Input.of(Name(name), kind) for name, kind in kinds.items()]


def _compared(source: Input) -> Iterator[tuple[str, str, str]]:
    """Each column that is compared with text, with the relation and the text."""
    for node in syntax.walk(syntax.parse_expression(source.source)):
        match node:
            case Chain(Name(name), ((relation, Literal(text=str(text))),)):
                yield name, relation, text
            case Chain(Literal(text=str(text)), ((relation, Name(name)),)):
                yield name, relation, text


def wanted_columns(
    inputs: Sequence[Input], factors: Container[Input] = (), everything: bool = False
) -> Wanted:
    """Factors, and columns that are compared with text, are to be read from a file as text."""
    names, labels = [], []
    for each in inputs:
        names += each.columns
        if each.treatment == "labels" or each in factors:
            labels += each.columns
        labels += [name for name, _, _ in _compared(each)]
    return Wanted(tuple(names), tuple(labels), everything)


@dataclass(frozen=True)
class SmoothRequest:
    covariate: Input
    by: Input | None = None
    k: int | None = None
    order: int = 2
    lam: float | None = None
    all_knots: bool = False
    period: float | None = None
    shape: str | None = None
    df: float | None = None
    partner: Input | None = None  # With one, this is their interaction alone.

    @property
    def covariates(self) -> tuple[Input, ...]:
        return (self.covariate, self.partner) if self.partner else (self.covariate,)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (*self.covariates, self.by) if self.by else self.covariates

    @property
    def label(self) -> str:
        return smooth_label(self.covariates, self.period) + (f":{self.by.label}" if self.by else "")

    def with_inputs(self, change: Callable[[Input], Input]) -> SmoothRequest:
        by, partner = (each and change(each) for each in (self.by, self.partner))
        return replace(self, covariate=change(self.covariate), by=by, partner=partner)

    def __str__(self) -> str:
        given = {"by": self.by and self.by.spelling, "k": self.k, "lam": self.lam}
        given |= {"order": self.order != 2 and self.order, "knots": self.all_knots and '"all"'}
        given |= {"period": self.period, "shape": self.shape and f'"{self.shape}"', "df": self.df}
        options = "".join(f", {name}={each}" for name, each in given.items() if each)
        names = ", ".join(each.spelling for each in self.covariates)
        return f"{'te' if self.partner else 's'}({names}{options})"


def smooth_label(covariates: Sequence[Input], period: float | None = None) -> str:
    parts = [*(each.label for each in covariates), *([f"period={period:g}"] if period else [])]
    return f"{'te' if len(covariates) > 1 else 's'}({', '.join(parts)})"


Term = tuple[Input, ...]  # A product. The empty one is the intercept.


@dataclass(frozen=True)
class RandomRequest:
    """Terms whose coefficients vary with the levels of a factor, or of several together."""

    factors: tuple[Input, ...]
    terms: tuple[Term, ...]
    is_correlated: bool = True

    def __str__(self) -> str:
        factors = ":".join(each.spelling for each in self.factors)
        terms = str(Formula(None, self.terms)).removeprefix(" ~ ")
        return f"({terms} {'|' if self.is_correlated else '||'} {factors})"


@dataclass(frozen=True)
class Formula:
    response: Input | None
    terms: tuple[Term, ...]
    smooths: tuple[SmoothRequest, ...] = ()
    offsets: tuple[Input, ...] = ()
    random: tuple[RandomRequest, ...] = ()
    times: tuple[Input, ...] = ()  # Any start, and the stop. The response is then the event.
    strata: tuple[Input, ...] = ()
    absorbed: tuple[Input, ...] = ()  # A factor that was written as a term, and is conditioned on.

    @property
    def random_factors(self) -> list[Input]:
        return list(dict.fromkeys(factor for each in self.random for factor in each.factors))

    @property
    def inputs(self) -> list[Input]:
        """Those of the terms, random slopes and smooths, each once."""
        terms = [*self.terms, *(term for each in self.random for term in each.terms)]
        linear = [each for term in terms for each in term]
        curved = [each for s in self.smooths for each in s.inputs]
        return list(dict.fromkeys(linear + curved))

    def __str__(self) -> str:
        parts = [":".join(each.spelling for each in term) for term in self.terms if term]
        parts += map(str, self.smooths)
        parts += [f"offset({each.spelling})" for each in self.offsets]
        parts += [*map(str, self.random), *(each.spelling for each in self.absorbed)]
        parts += [f"strata({each.spelling})" for each in self.strata]
        right = " + ".join(parts if () in self.terms else ["0", *parts]) or "1"
        left = ", ".join(each.spelling for each in (*self.times, self.response) if each)
        return f"Surv({left}) ~ {right}" if self.times else f"{left} ~ {right}"

    def with_pi(self, names: Container[str]) -> Formula:
        smooths = (s.with_inputs(lambda each: each.with_pi(names)) for s in self.smooths)

        def filled(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(tuple(each.with_pi(names) for each in term) for term in terms)

        return replace(
            self,
            response=self.response and self.response.with_pi(names),
            terms=filled(self.terms),
            smooths=tuple(smooths),
            offsets=tuple(each.with_pi(names) for each in self.offsets),
            random=tuple(replace(each, terms=filled(each.terms)) for each in self.random),
        )

    def with_term(self, term: Term) -> Formula:
        return replace(self, terms=_ordered([*self.terms, term]))

    def without_term(self, term: Term) -> Formula:
        return replace(self, terms=tuple(each for each in self.terms if each != term))


def term_label(term: Term) -> str:
    return ":".join(each.label for each in term) or "Intercept"


def has_dot(text: str) -> bool:
    return any(isinstance(node, Dot) for node in syntax.walk(syntax.parse_sides(text)[1]))


def read_formula(text: str, others: Sequence[str] = ()) -> Formula:
    """`others` are the columns for which a dot stands."""
    syntax.parse_sides(text)  # Its checks come before the cache, which needs text.
    return _read(text, tuple(others))


@lru_cache(maxsize=256)
def _read(text: str, others: tuple[str, ...]) -> Formula:
    left, right = syntax.parse_sides(text)
    products = _Algebra(others).summed(right, [()])
    terms, smooths, offsets, random, strata = [], [], [], [], list[Input]()
    for product in products:
        special = [n for n in product if isinstance(n, Call) and n.function in _SPECIAL]
        if bars := [n for n in product if _is_bar(n)]:
            if len(product) > 1:
                raise FormulaError(f"({bars[0]}) cannot be part of an interaction.")
            random += _random(bars[0])
        elif not special:
            terms.append(tuple(map(_input, product)))
        elif special[0].function == "strata":
            if len(product) > 1 or special[0].keywords or not special[0].arguments:
                raise FormulaError(
                    "Write strata(g) as a term, and x:g for an effect in each stratum."
                )
            strata += map(_grouping, special[0].arguments)
        elif len(product) > 1:
            raise FormulaError(
                f"{special[0]} cannot be part of an interaction. For a curve per group, or one "
                "that multiplies another column, write s(u, by=other)."
            )
        elif special[0].function in ("s", "te"):
            smooths.append(_smooth(special[0]))
        else:
            offsets.append(Input.of(_arguments(special[0], ())[0], "numbers"))
    labels = [smooth.label for smooth in smooths]
    for repeated in {each for each in labels if labels.count(each) > 1}:
        raise FormulaError(f"{repeated} appears twice. Keep one of them.")
    smooths, (times, response) = _with_margins(smooths), _outcome(left)
    return Formula(
        response, _ordered(terms), tuple(smooths), tuple(offsets), tuple(random), times,
        tuple(dict.fromkeys(strata)),
    )  # fmt: skip


def _with_margins(smooths: list[SmoothRequest]) -> list[SmoothRequest]:
    """A surface is a curve in each covariate, and their interaction. The curves come first."""
    curves = [each for each in smooths if not each.partner]
    surfaces = {frozenset(each.covariates): each for each in smooths if each.partner}
    for surface in surfaces.values():
        known = [each.covariate for each in curves if each.by is None]
        curves += [SmoothRequest(each) for each in surface.covariates if each not in known]
    return curves + list(surfaces.values())


def _outcome(left: Node | None) -> tuple[tuple[Input, ...], Input | None]:
    if not (isinstance(left, Call) and left.function == "Surv"):
        return (), None if left is None else Input.of(left)
    named = dict(left.keywords)
    given = [*left.arguments, *(named.pop(k) for k in ("time", "time2", "event") if k in named)]
    if named or len(given) not in (2, 3):
        raise FormulaError(
            f"Cannot read {left}. Write Surv(time, event) or Surv(start, stop, event)."
        )
    return tuple(Input.of(each, "numbers") for each in given[:-1]), Input.of(given[-1])


def _is_bar(node: Node) -> bool:
    return isinstance(node, Chain) and len(node.rest) == 1 and node.rest[0][0] in ("|", "||")


def _random(node: Node) -> list[RandomRequest]:
    """(1 | a/b) stands for (1 | a) + (1 | a:b)."""
    assert isinstance(node, Chain) and node.first is not None
    ((bar, grouping),) = node.rest
    products, groupings = _Algebra(()).summed(node.first, [()]), _Algebra(()).summed(grouping, [])
    is_plain = not any(_is_bar(n) for product in products for n in product)
    if not (is_plain and products and groupings and all(groupings)):
        raise FormulaError(f"Cannot read ({node}). Write a random effect as (1 + t | site).")
    terms = _ordered([tuple(map(_input, product)) for product in products])
    return [
        RandomRequest(tuple(map(_grouping, factors)), terms, bar == "|") for factors in groupings
    ]


def _grouping(node: Node) -> Input:
    is_wrapped = isinstance(node, Call) and node.function in ("C", "factor")
    return Input.of(_arguments(cast(Call, node), ())[0] if is_wrapped else node, "labels")


def _ordered(terms: list[Term]) -> tuple[Term, ...]:
    distinct = {frozenset(term): term for term in reversed(terms)}
    return tuple(sorted(dict.fromkeys(distinct[frozenset(term)] for term in terms), key=len))


_Products = list[tuple[Node, ...]]


class _Algebra:
    """Expands +, -, *, /, : and ^ into a list of products."""

    def __init__(self, others: Sequence[str]) -> None:
        self.others = others
        self.work = 0
        self.drops_intercept = False  # As in R, a 0 or -1 reaches out of its parentheses.

    def summed(self, node: Node, start: _Products) -> _Products:
        """`start` holds the intercept at the top level."""
        parts: list[tuple[str, Node | None]] = [("+", node)]
        if isinstance(node, Chain) and node.rest[0][0] in ("+", "-"):
            parts = [("+", node.first), *node.rest]
        products = {frozenset(product): product for product in start}
        earlier, dropped = self.drops_intercept, False
        for sign, part in parts:
            while isinstance(part, Chain) and part.first is None:
                sign, part = "+" if sign == part.rest[0][0] else "-", part.rest[0][1]
            if part is None:
                continue
            if isinstance(part, Literal) and part.value == 0:
                sign, part = "-" if sign == "+" else "+", Literal(1.0, "1")
            self.drops_intercept = False
            for product in self._expanded(part):
                dropped = dropped if product else sign == "-"
                if sign == "+":
                    products.setdefault(frozenset(product), product)
                else:
                    products.pop(frozenset(product), None)
            if sign == "+" and self.drops_intercept:
                products.pop(frozenset(), None)
                dropped = True
            self._charge(len(products), 0)
        self.drops_intercept = earlier or dropped
        return list(products.values())

    def _expanded(self, node: Node) -> _Products:
        match node:
            case Dot():
                self._charge(len(self.others), len(self.others))
                return [(Name(name),) for name in self.others]
            case Literal(1.0):
                return [()]
            case Call("", (inner,)) if _is_bar(inner):
                return [(inner,)]
            case Call("", (inner,)):
                return self.summed(inner, [])
            case Chain(None, _):
                raise FormulaError(f"The sign in {node} is out of place. For arithmetic, use I().")
            case Chain(base, (("^", power),)) if base is not None:
                return self._power(node, base, power)
            case Chain(first, rest) if first is not None and rest[0][0] in ("*", "/", ":"):
                products = self._expanded(first)
                for operator, operand in rest:
                    products = self._combined(products, operator, self._expanded(operand))
                return products
            case Chain():
                raise FormulaError(
                    f"{node} is not a term. Put a comparison inside I(), and a random effect "
                    "inside parentheses, as in (1 | site)."
                )
        return [(node,)]

    def _power(self, node: Node, base: Node, power: Node) -> _Products:
        """x^2 is the square of x; (a + b)^2 is all terms of up to two of them."""
        products = self._expanded(base)
        if len(products) == 1 and not isinstance(base, Dot):
            return [(Call("I", (node,)),)]
        if not isinstance(power, Literal) or power.value not in range(1, 11):
            raise FormulaError(f"The power in {node} must be a whole number from 1 to 10.")
        result = products
        for _ in range(int(power.value) - 1):
            result = self._combined(result, "*", products)
        return result

    def _combined(self, left: _Products, operator: str, right: _Products) -> _Products:
        self._charge(0, len(left) * len(right))
        outer = [tuple(n for each in left for n in each)] if operator == "/" else left
        crossed = [tuple(dict.fromkeys(a + b)) for a in outer for b in right]
        self._charge(0, sum(map(len, crossed)))
        products = {"*": left + right, "/": left, ":": []}[operator] + crossed
        distinct = {frozenset(product): product for product in reversed(products)}
        self._charge(len(distinct), 0)
        return list(dict.fromkeys(distinct[frozenset(product)] for product in products))

    def _charge(self, terms: int, work: int) -> None:
        self.work += work
        if terms > limits.TERMS or self.work > 50 * limits.TERMS:
            raise LimitError(f"A formula can expand to at most {limits.TERMS:,} terms.")


def _arguments(call: Call, allowed: Sequence[str]) -> tuple[Node, dict[str, Node]]:
    """The first argument, and the rest by name. Only the first of `allowed` may go unnamed."""
    given = dict(call.keywords)
    unnamed = call.arguments[1:]
    if call.function == "s" and unnamed:
        raise FormulaError(
            f"{call} must have one covariate, and name its options: s(u, k=10). For two, write "
            "te(u, v)."
        )
    if not call.arguments or len(unnamed) > min(len(allowed), 1) or given.keys() - set(allowed):
        options = f" and the options {quoted(allowed)}" if allowed else ""
        raise FormulaError(f"Cannot read {call}: {call.function}() takes one column{options}.")
    return call.arguments[0], dict(zip(allowed, unnamed, strict=False)) | given


def _constant(node: Node) -> float | int | str:
    if isinstance(node, Literal):
        is_whole = isinstance(node.value, float) and node.value.is_integer()
        return int(node.text or node.value) if is_whole else node.value
    return syntax.label(node)


def _input(node: Node) -> Input:
    if not isinstance(node, Call):
        return Input.of(node)
    name = str(node)
    match node.function:
        case "C" | "factor":
            inner, given = _arguments(node, ("ref",))
            factor = replace(
                Input.of(inner, "labels"), label=f"{node.function}({inner})", spelling=name
            )
            return replace(factor, reference=_reference(given["ref"])) if given else factor
        case "center" | "scale":
            return replace(
                Input.of(_arguments(node, ())[0], node.function), label=name, spelling=name
            )
        case "poly":
            inner, given = _arguments(node, ("degree",))
            degree = _constant(given["degree"]) if given else 1
            degree = check_whole(f"The degree of {name}", degree, 1, 10)
            return replace(Input.of(inner, "poly"), label=name, spelling=name, degree=degree)
    return Input.of(node)


def _reference(node: Node) -> str:
    if isinstance(node, Call) and node.function == "Treatment":  # As statsmodels users write it.
        for level in (*node.arguments, *dict(node.keywords).values()):
            return _reference(level)
    return label_of(_constant(node))


def _smooth(call: Call) -> SmoothRequest:
    partner = None
    options: Sequence[str] = "k", "order", "lam", "df", "by", "knots", "period", "shape"
    if call.function == "te":
        if len(set(call.arguments)) != 2 or len(call.arguments) > 2:
            raise FormulaError(
                f"{call} must have two covariates, and name its options: te(u, v, k=8)."
            )
        partner, options = Input.of(call.arguments[1], "numbers"), options[:4]
    own = replace(call, arguments=call.arguments[:1]) if partner else call
    inner, given = _arguments(own, options)
    lam, period, df = (_positive(call, name) for name in ("lam", "period", "df"))
    shape = str(_constant(given["shape"])) if "shape" in given else None
    if shape not in (None, *SHAPES):
        raise FormulaError(f'shape in {call} must be "increasing" or "decreasing".')
    if shape and period:
        raise FormulaError(f"{call} cannot be both cyclic and monotone.")
    if df and (lam or df < 1):
        raise FormulaError(f"df in {call} must be at least 1, and cannot go with lam.")
    order = (
        check_whole(f"order in {call}", _constant(given["order"]), 1, 3) if "order" in given else 2
    )
    k = _constant(given["k"]) if "k" in given else None
    most = limits.SURFACE_KNOTS if partner else limits.KNOTS
    if isinstance(k, int) and k > most:
        raise LimitError(f"k in {call} can be at most {most:,}.")
    if "knots" in given and (_constant(given["knots"]) != "all" or k is not None):
        raise FormulaError(f'In {call}, write either knots="all" or a number of knots, as k=30.')
    return SmoothRequest(
        covariate=Input.of(inner, "numbers"),
        by=_input(given["by"]) if "by" in given else None,
        k=None if k is None else check_whole(f"k in {call}", k, 3, limits.KNOTS),
        order=order,
        lam=lam,
        all_knots="knots" in given,
        period=period,
        shape=shape,
        df=df,
        partner=partner,
    )


def _positive(call: Call, name: str) -> float | None:
    node = dict(call.keywords).get(name)
    value = None if node is None else _constant(node)
    if isinstance(value, str) or not (value is None or 0 < value < 1e100):
        raise FormulaError(f"{name} in {call} must be a positive number.")
    return value and float(value)
