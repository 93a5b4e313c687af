"""Examining the rows for variation that no covariate explains: clusters, or a continuous spread."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from flexlogit.analyses.cluster import surveys
from flexlogit.analyses.cluster.problem import MixtureProblem
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Variable
from flexlogit.design.formula import Formula, Input, read_formula
from flexlogit.engine.chunks import Chunks
from flexlogit.methods.cluster import continuous, selection
from flexlogit.methods.cluster.selection import Mixtures
from flexlogit.methods.cluster.units import Units
from flexlogit.report.document import listed
from flexlogit.tables.columns import Numbers

_MOST_CLUSTERS = 6
_SHAPE = Input("(fitted shape)", "`(fitted shape)`", "`(fitted shape)`", "numbers")


@dataclass(frozen=True)
class Variation:
    kind: str  # "clusters", "overdispersed", or "errors" for gaussian ones that are not normal.
    description: str
    loglik: float
    p_value: float
    evidence: float  # The fall in BIC from the single regression.
    effect: float
    k: int = 0


def is_identified(dataset: Dataset) -> bool:
    """A single 0/1 or ordinal outcome varies just as much whatever lies behind it."""
    is_single = dataset.response.event is not None or dataset.family.levels
    return not dataset.random and (not is_single or dataset.groups is not None)


def examine(dataset: Dataset, seed: int, shape: np.ndarray | None = None) -> list[Variation]:
    """The best of each kind, the best first. `shape` is a fitted bend to adjust for."""
    shared = Formula(None, ())
    if shape is not None:
        dataset = _with_shape(dataset, shape)
        shared = Formula(None, ((_SHAPE,),))
    dataset = surveys.effective(dataset, read_formula("1"), shared, seed)
    mixtures = MixtureProblem(dataset, read_formula("1"), shared).mixtures(seed, 1.0, 1)
    if mixtures.is_exact:
        return [Variation("errors", "none", np.inf, 1.0, 0.0, 0.0)]
    units = Units.joined(mixtures.search.chunks.items)
    found = _continuous(mixtures, units)
    if clusters := _clusters(mixtures, units):
        found.append(clusters)
    return sorted(found, key=lambda each: -each.evidence)


def _with_shape(dataset: Dataset, shape: np.ndarray) -> Dataset:
    frame = dataset.frames.items[0]
    frame = replace(frame, columns=frame.columns | {_SHAPE: Numbers(shape)})
    variables = dataset.variables | {_SHAPE: Variable(_SHAPE, (), 0.0, (0.0, 0.0))}
    return replace(dataset, frames=Chunks([frame]), variables=variables)


def _continuous(mixtures: Mixtures, units: Units) -> list[Variation]:
    """The best; and among groups a random intercept too, which no kind of error can stand for."""
    single, price = mixtures[1].loglik, np.log(mixtures.search.units)
    spreads = continuous.spreads(units, mixtures.search.proposer)

    def variation(spread: continuous.Spread) -> Variation:
        gain, sides = max(2 * (spread.loglik - single), 0.0), 2 if spread.extra == 1 else 1
        return Variation(
            kind="overdispersed" if spread.sd else "errors",
            description=f"extra variation, like {spread.name}",
            loglik=spread.loglik,
            p_value=min(len(spreads) * special.chdtrc(spread.extra, gain) / sides, 1.0),
            evidence=gain - spread.extra * price,
            effect=spread.sd,
        )

    best = max(spreads, key=lambda each: 2 * each.loglik - each.extra * price)
    return list(map(variation, [spreads[0], best] if units.is_grouped and not best.sd else [best]))


def _clusters(mixtures: Mixtures, units: Units) -> Variation | None:
    ks, k = selection.choose(
        lambda k: mixtures.score(k, "bic"),
        lambda k: k <= _MOST_CLUSTERS and not mixtures.obstacle(k),
        None,
    )
    k = k if k > 1 else ks[-1]
    if k == 1 or not mixtures[k].identified:
        return None
    best, layout = mixtures[k], mixtures.layout
    gain = 2 * (best.loglik - mixtures[1].loglik)
    extra = best.found.layout.size - layout.size
    shares = best.appraisal.proportions
    etas = best.found.layout.unpack(best.appraisal.point)[:, : layout.columns] @ units.x
    if layout.family.link.means[1] == 1:
        # Held to the range that a probability can show, since a separated cluster's is unbounded.
        etas = np.clip(etas, -10, 10)
    variances = shares @ (etas - shares @ etas) ** 2
    return Variation(
        kind="clusters",
        description=f"{k} clusters, holding {listed([f'{share:.0%}' for share in shares])}",
        loglik=best.loglik,
        # Doubling the degrees of freedom (Wolfe, 1971) makes up for the search.
        p_value=float(special.chdtrc(2 * extra, gain)),
        evidence=gain - extra * np.log(mixtures.search.units),
        effect=float(np.sqrt(np.average(variances, weights=units.all_rows.counts))),
        k=k,
    )
