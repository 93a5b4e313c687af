"""The options of `cluster`, checked."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from flexlogit import limits
from flexlogit.analyses.job import changed_options
from flexlogit.design.formula import Formula, Term, has_dot, read_formula, term_label
from flexlogit.errors import FormulaError, OptionError, check_between, check_choice, check_whole
from flexlogit.methods.cluster.selection import CRITERIA


@dataclass(frozen=True)
class ClusterOptions:
    k: int | Iterable[int] | None = None
    criterion: str = "bic"
    membership: str | None = None
    shared: str | Sequence[str] | None = None
    effort: float = 1.0
    draws: int = 199
    lam: float = 2.0
    penalty: float | Callable[[int, float, int], float] | None = None
    min_size: int | None = None

    def checked(self) -> "ClusterOptions":
        """With k as a sorted list."""
        check_choice("criterion", self.criterion, CRITERIA)
        check_between("effort", self.effort, 0, 1000)
        check_between("lam", self.lam, 0, 100)
        check_whole("draws", self.draws, 19, limits.DRAWS)
        if self.criterion != "lgc" and (self.lam != 2 or self.penalty is not None or self.min_size):
            raise OptionError("lam, penalty and min_size belong to criterion='lgc'.")
        if self.criterion == "lgc" and self.membership:
            raise OptionError(
                "LG-C has no model of membership. Leave it out, or use another criterion."
            )
        if self.min_size is not None:
            check_whole("min_size", self.min_size, 1, 10**12)
        if self.penalty is not None and not callable(self.penalty):
            check_between("penalty", self.penalty, 0, float("inf"), or_low=True)
        if self.k is None:
            return self
        given = list(islice(self.k, 1000)) if isinstance(self.k, Iterable) else [self.k]
        counts = {check_whole("k", each, 1, limits.CLUSTERS) for each in given or [0]}
        if self.criterion == "bootstrap" and len(counts) <= max(counts) - min(counts):
            raise OptionError(
                "The bootstrap tests each k against the next, so k can have no gaps. "
                f"Give all of {min(counts)} to {max(counts)}."
            )
        return replace(self, k=sorted(counts))

    @property
    def ks(self) -> list[int] | None:
        """The numbers of clusters to choose from, once checked; None to search upward."""
        assert self.k is None or isinstance(self.k, list)
        return self.k

    def settings(self) -> dict[str, Any]:
        given = changed_options(self)
        if self.ks and len(self.ks) == 1:
            given["k"] = self.ks[0]
        return given


def read_terms(text: str | Sequence[str] | None, option: str) -> Formula:
    """A formula with no outcome, or a list of terms."""
    if isinstance(text, list | tuple):
        text = " + ".join(map(str, text))
    formula = read_formula(text or "1")  # type: ignore[arg-type]
    if text and has_dot(str(text)):
        raise FormulaError(f"{option} cannot use the dot. Name its terms.")
    if formula.response or formula.smooths or formula.offsets:
        raise FormulaError(f"{option} takes only linear terms, as in '~ age + sex'.")
    return formula


def shared_terms(given: str | Sequence[str] | None) -> list[Term]:
    """The intercept is shared only if it is named, as Intercept."""
    terms = [term for term in read_terms(given, "shared").terms if term]
    return [() if term_label(term) == "Intercept" else term for term in terms]
