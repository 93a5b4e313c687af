"""The grammar of formulas. Text becomes a tree here, and is never handed to Python."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from flexlogit import limits
from flexlogit.errors import FormulaError, LimitError

_NAME = r"[^\W\d][\w.]*"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)|(?P<name>{_NAME})
    |`(?P<quoted>(?:[^`]|``)+)`|(?P<text>"[^"]*"|'[^']*')
    |(?P<mark>\*\*|\|\||[<>=!]=|[-+*/:^~(),=<>.&|]))""",
    re.VERBOSE,
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# From the loosest binding to the tightest. Signs and powers bind tighter still.
_OPERATORS = (("|", "||"), ("&",), COMPARISONS, ("+", "-"), ("*", "/"), (":",))


def quote(column: str) -> str:
    """A column's name as a formula must spell it."""
    return column if re.fullmatch(_NAME, column) else "`" + column.replace("`", "``") + "`"


@dataclass(frozen=True)
class Name:
    name: str

    def __str__(self) -> str:
        return quote(self.name)


@dataclass(frozen=True)
class Literal:
    value: float | str
    spelling: str

    @property
    def text(self) -> str | None:
        """Text, or the digits of a whole number that a float would round."""
        if isinstance(self.value, str):
            return self.value
        return self.spelling if self.value >= 2**53 and self.spelling.isdigit() else None

    def __str__(self) -> str:
        return self.spelling


@dataclass(frozen=True)
class Dot:
    def __str__(self) -> str:
        return "."


@dataclass(frozen=True)
class Call:
    function: str  # Empty for plain parentheses.
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()

    def __str__(self) -> str:
        parts = [*map(str, self.arguments), *(f"{key}={value}" for key, value in self.keywords)]
        return f"{self.function}({', '.join(parts)})"


@dataclass(frozen=True)
class Chain:
    """Operators of equal rank, applied from the left. A sign is a chain with no first operand."""

    first: Node | None
    rest: tuple[tuple[str, Node], ...]

    def __str__(self) -> str:
        if self.first is None:
            return "".join(f"{operator}{operand}" for operator, operand in self.rest)
        return str(self.first) + "".join(
            f"{operator}{operand}" if operator in "^:" else f" {operator} {operand}"
            for operator, operand in self.rest
        )


Node = Name | Literal | Dot | Call | Chain


def walk(node: Node | None) -> Iterator[Node]:
    if node is not None:
        yield node
    if isinstance(node, Call):
        for child in (*node.arguments, *(value for key, value in node.keywords if key == "by")):
            yield from walk(child)
    elif isinstance(node, Chain):
        yield from walk(node.first)
        for _, child in node.rest:
            yield from walk(child)


def rewritten(node: Node, change: Callable[[Node], Node]) -> Node:
    """With `change` applied to every part, from the leaves up."""
    if isinstance(node, Call):
        arguments = tuple(rewritten(each, change) for each in node.arguments)
        node = Call(node.function, arguments, node.keywords)
    elif isinstance(node, Chain):
        rest = tuple((operator, rewritten(each, change)) for operator, each in node.rest)
        node = Chain(node.first and rewritten(node.first, change), rest)
    return change(node)


def unchained(node: Node) -> Node:
    """a < b < c as a < b & b < c."""
    if not isinstance(node, Chain) or len(node.rest) < 2 or node.rest[0][0] not in COMPARISONS:
        return node
    lefts = [node.first, *(operand for _, operand in node.rest)]
    first, *rest = (Chain(left, (link,)) for left, link in zip(lefts, node.rest, strict=False))
    joined = Chain(first, tuple(("&", each) for each in rest))
    parse_sides(str(joined))  # Each nesting doubles the length, so check the limits as it grows.
    return joined


def columns_in(node: Node | None) -> list[str]:
    return [each.name for each in walk(node) if isinstance(each, Name)]


def label(node: Node) -> str:
    """How results name an expression."""
    return node.name if isinstance(node, Name) else str(node)


def parse_sides(text: object) -> tuple[Node | None, Node]:
    """The response, if there is one, and the terms."""
    if not isinstance(text, str):
        raise FormulaError(f"A formula is text such as 'y ~ x', not a {type(text).__name__}.")
    if len(text) > limits.FORMULA_CHARACTERS:
        raise LimitError(f"A formula can have at most {limits.FORMULA_CHARACTERS:,} characters.")
    return _parse(text)


def parse_expression(text: str) -> Node:
    left, right = parse_sides(text)
    if left is not None:
        raise FormulaError(f"{text!r} must not have a ~.")
    return right


@lru_cache(maxsize=2048)
def _parse(text: str) -> tuple[Node | None, Node]:
    parser = _Parser(text)
    left = None if parser.peek() == "~" else parser.expression()
    right = parser.expression() if parser.take("~") else None
    if parser.peek() is not None:
        raise parser.unexpected()
    if right is None:
        assert left is not None
        return None, left
    return left, right


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.tokens, self.at, self.depth = text.rstrip(), [], 0, 0
        position = 0
        while position < len(self.text):
            token = _TOKEN.match(self.text, position)
            if token is None:
                raise self._refusal(self.text[position:].lstrip())
            self.tokens.append(token)
            position = token.end()

    def peek(self, ahead: int = 0) -> str | None:
        """The next mark; an empty string for any other token; None at the end."""
        if self.at + ahead >= len(self.tokens):
            return None
        return self.tokens[self.at + ahead]["mark"] or ""

    def take(self, *marks: str) -> str | None:
        mark = self.peek()
        if mark not in marks:
            return None
        self.at += 1
        return mark

    def unexpected(self) -> FormulaError:
        if self.peek() is None:
            return FormulaError(f"The formula {self.text[-60:]!r} ends too early.")
        return self._refusal(self.text[self.tokens[self.at].start() :].lstrip())

    def _refusal(self, rest: str) -> FormulaError:
        return FormulaError(
            f"Cannot read the formula at {rest[:30]!r}. A formula holds columns, operators and "
            "a few functions, never code. Put `backticks` around a name with spaces or symbols."
        )

    def expression(self, rank: int = 0) -> Node:
        if rank == len(_OPERATORS):
            return self._signed()
        first, rest = self.expression(rank + 1), []
        while operator := self.take(*_OPERATORS[rank]):
            rest.append((operator, self.expression(rank + 1)))
        return Chain(first, tuple(rest)) if rest else first

    def _signed(self) -> Node:
        self.depth += 1
        if self.depth > limits.FORMULA_DEPTH:
            raise LimitError(f"A formula can be nested at most {limits.FORMULA_DEPTH} deep.")
        node: Node
        if sign := self.take("-", "+"):
            node = Chain(None, ((sign, self._signed()),))
        else:
            node = self._atom()
            if self.take("^", "**"):
                node = Chain(node, (("^", self._signed()),))
        self.depth -= 1
        return node

    def _atom(self) -> Node:
        if self.take("."):
            return Dot()
        if self.take("("):
            inner = self.expression()
            if not self.take(")"):
                raise self.unexpected()
            return Call("", (inner,))
        if self.peek() != "":
            raise self.unexpected()
        token = self.tokens[self.at]
        self.at += 1
        if token["number"]:
            return Literal(float(token["number"]), token["number"])
        if token["text"]:
            return Literal(token["text"][1:-1], token["text"])
        if token["quoted"]:
            return Name(token["quoted"].replace("``", "`"))
        return self._call(token["name"]) if self.take("(") else Name(token["name"])

    def _call(self, function: str) -> Node:
        arguments: list[Node] = []
        keywords: list[tuple[str, Node]] = []
        while not self.take(")"):
            if (arguments or keywords) and not self.take(","):
                raise self.unexpected()
            if self.peek(1) == "=" and self.tokens[self.at]["name"]:
                key = self.tokens[self.at]["name"]
                self.at += 2
                keywords.append((key, self.expression()))
            else:
                arguments.append(self.expression())
        match function, arguments, keywords:
            case "Q", [Literal(str(name))], [] if name:
                return Name(name)
        return Call(function, tuple(arguments), tuple(keywords))
