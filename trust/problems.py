"""A problem: a real table, with an outcome, a family, covariates and options drawn for it."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from trust import features, sources
from trust.features import Family

# A panel or a series gives several problems, since there are few of them.
COUNTS = {"independent": 310, "panel": 3 * len(sources.PANELS), "series": 4 * len(sources.SERIES)}
COUNTS["risk"] = len(sources.RISK_SETS)
KINDS = list(COUNTS)


@dataclass(frozen=True)
class Problem:
    kind: str
    source: str
    data: pd.DataFrame
    outcome: str
    family: Family
    focus: str  # A covariate with enough values for a curve or a threshold.
    numbers: list[str]  # The other covariates.
    factors: list[str]
    options: dict[str, str]
    is_mixed: bool = False  # Whether a panel's groups get a random effect.


def pick(rng: np.random.Generator, items):
    return items[rng.integers(len(items))]


@lru_cache(maxsize=4)
def draw(seed: int, kind: str, index: int) -> Problem:
    """It depends on these three alone, so that any problem can be drawn again by itself."""
    rng = np.random.default_rng([seed, KINDS.index(kind), index])
    if kind == "risk":
        return _in_risk_sets(list(sources.RISK_SETS)[index], rng)
    names = {"panel": list(sources.PANELS), "series": list(sources.SERIES)}.get(kind)
    names = names or sources.tables(seed)
    # An unusable table gives way to one that no other problem takes.
    stride = COUNTS[kind] if kind == "independent" else 1
    for place in range(index, index + stride * len(names), stride):
        source = names[place % len(names)]
        data = _usable(sources.load(source, rng))
        for _ in range(20):
            if problem := _attempt(kind, source, data, rng):
                return _with_design(problem, index, rng)
    raise LookupError(f"No {kind} data suit any of the families.")


def _in_risk_sets(source: str, rng: np.random.Generator) -> Problem:
    outcome, strata, covariates = sources.RISK_SETS[source]
    focus, *numbers = covariates.split()
    factors = [f"strata({strata})"] * bool(strata)
    data = sources.load(source, rng)
    return Problem("risk", source, data, outcome, features.FAMILIES[0], focus, numbers, factors, {})


def _with_design(problem: Problem, index: int, rng: np.random.Generator) -> Problem:
    """Every fourth panel is a mixed model, and every seventh table has weights or is a survey."""
    if problem.kind != "independent" or index % 7 != 6:
        is_mixed = problem.kind == "panel" and index % 4 == index // 32
        return replace(
            problem, is_mixed=is_mixed and problem.family.link not in ("log", "identity")
        )
    size, options = len(problem.data), {"weights": "sampling_weight"}
    data = problem.data.assign(sampling_weight=rng.lognormal(8, 0.5, size))
    if index % 2:
        units = rng.permutation(size) % 30
        data = data.assign(sampling_stratum=units // 2, sampling_unit=units % 2)
        options |= {"strata": "sampling_stratum", "psu": "sampling_unit"}
    return replace(problem, data=data, options=problem.options | options)


def _usable(data: pd.DataFrame) -> pd.DataFrame:
    """Numbers as floats, and text with a few levels as factors. Missing values stay."""
    columns = {}
    for name, column in list(data.items())[:60] + list(data.filter(["group", "time"]).items()):
        if column.count() < max(sources.FEWEST_ROWS, len(column) / 2):
            continue
        if column.dtype.kind in "iuf":
            if column.nunique() > 1 and not np.isinf(column).any():
                columns[name] = column.astype(float)
        elif 2 <= column.nunique() <= min(12, len(column) // 8):
            columns[name] = column.map(_label, na_action="ignore").astype("category")
    return pd.DataFrame(columns)


def _label(value: object) -> str:
    """Without stray spaces, so that a coefficient's name can be foreseen."""
    return " ".join(str(value).split()) or "blank"


def _outcome_kinds(column: pd.Series) -> list[str]:
    values = column.dropna()
    if values.nunique() == 2:
        return ["binary"] if values.value_counts().min() >= 5 else []
    if column.dtype == "category":
        return []
    is_count = (values % 1 == 0).all() and 0 <= values.min() <= 500 and values.max() < 1e5
    kinds = ["count", "trials"] if is_count else []
    if values.nunique() <= 7:
        return [*kinds, "ordered"]
    return [*kinds, "positive" if values.min() > 0 else "continuous"]


def _attempt(kind: str, source: str, data: pd.DataFrame, rng) -> Problem | None:
    names = [name for name in data if name != "group"]
    times = sources.PANELS.get(source, ())[1:]
    outcomes = [name for name in sources.SERIES.get(source, names) if name not in times]
    if not outcomes:
        return None
    outcome = pick(rng, outcomes)
    uses = [
        (family, use)
        for use in _outcome_kinds(data[outcome])
        for family in features.FAMILIES
        if use in family.outcomes
    ]
    others = [str(name) for name in rng.permutation(names) if name != outcome]
    numeric = [name for name in others if data[name].dtype != "category"]
    rich = [name for name in numeric if data[name].nunique() >= 10 or name in times]
    if not uses or not rich:
        return None
    family, use = pick(rng, uses)
    focus = "time" if kind == "series" else rich[0]
    others.remove(focus)
    table, options = data.filter([outcome, focus, "group"]).copy(), {"family": family.name}
    if family.link:
        options["link"] = family.link

    y, spare = table[outcome], [name for name in numeric if name != focus]
    sizes = [name for name in spare if data[name].min() > 0]
    if use == "binary" and (y.dtype != "category" or family.name != "binomial"):
        table[outcome] = y.astype("category").cat.codes.where(y.notna())
    elif use == "binary":
        options["event"] = str(pick(rng, y.cat.categories))
    elif use == "trials":
        totals = [name for name in spare if "count" in _outcome_kinds(data[name])]
        if not totals:
            return None
        total = data[totals[0]]  # The trials if it can be, and otherwise the failures.
        total = y + total if (total < y).any() else total
        table["trials"], options["trials"] = total.where(total > 0), "trials"
        others.remove(totals[0])
    elif use == "count" and rng.random() < 0.4 and sizes:
        table["exposure"], options["offset"] = data[sizes[0]], "log(exposure)"
        others.remove(sizes[0])
    if kind == "independent" and rng.random() < 0.15:
        table["repeats"], options["freq_weights"] = rng.geometric(0.5, len(table)), "repeats"

    covariates = others[: min(rng.integers(5), len(table) // 15)]
    for name in covariates:
        is_code = data[name].dtype != "category" and data[name].nunique() <= 6
        table[name] = data[name]
        if is_code and rng.random() < 0.6:
            table[name] = data[name].map("{:g}".format, na_action="ignore").astype("category")
    complete = table.dropna()
    if len(complete) < sources.FEWEST_ROWS or (complete.nunique() < 2).any():
        return None
    factors = [name for name in covariates if table[name].dtype == "category"]
    numbers = [name for name in covariates if name not in factors]
    return Problem(kind, source, table, outcome, family, focus, numbers, factors, options)
