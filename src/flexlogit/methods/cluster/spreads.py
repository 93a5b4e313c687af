"""The kinds of continuous variation that a mixture's clusters could have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flexlogit.methods.cluster.layout import Spread
from flexlogit.methods.cluster.starts import Proposer


class Kind(NamedTuple):
    spread: Spread
    start: np.ndarray  # Of its parameters.
    # Those that it adds a variance to. It is tried only while it improves on them.
    simpler: tuple[Spread, ...]


def kinds(proposer: Proposer, slopes: Sequence[int]) -> list[Kind]:
    """Each after its simpler ones. `slopes` are the columns of x that may have a random slope."""
    units, layout, found = proposer.units, proposer.layout, []
    family, distribution = layout.family, layout.family.distribution
    is_single = distribution.means[1] == 1 and units.outcome.trials.max() == 1
    has_errors = family.is_least_squares or bool(
        distribution.overdispersed and not is_single and not family.has_scale
    )
    if has_errors:
        start, simpler = ([0.0, 0.3], ()) if family.has_scale else ([0.3], (Spread(),))
        found.append(Kind(Spread(errors=True), np.array(start), simpler))
    if not units.is_grouped or family.is_bounded:
        return found
    columns = [0] * bool(np.ptp(units.x[0]) == 0) + _by_variation(proposer, slopes)
    last = Spread()
    # Quadrature takes time exponential in the number of effects.
    most = 3 if family.is_least_squares else 1 if family.extra_count else 2
    for count in range(1, min(len(columns), most) + 1):
        spread = Spread(False, tuple(map(tuple, np.eye(layout.columns)[columns[:count]].tolist())))
        sizes = 0.5 * proposer.spread / np.sqrt((units.x[columns[:count]] ** 2).mean(axis=1))
        start = np.diag(sizes)[np.tril_indices(count)].tolist()
        found.append(Kind(spread, np.array(start), (last,)))
        if count == 1 and has_errors and not family.has_scale:
            both = Spread(True, spread.effects)
            found.append(Kind(both, np.array([0.3, *start]), (spread, Spread(errors=True))))
        last = spread
    return found


def _by_variation(proposer: Proposer, slopes: Sequence[int]) -> list[int]:
    """Those that vary within groups, in falling order of their scores' variance there."""
    units, weights = proposer.units, proposer.weights * proposer.units.outcome.counts

    def summed(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * weights, units.starts[:-1], axis=-1)

    x = units.x[list(slopes)]
    centred = x - units.per_row(summed(x) / (summed(np.ones(1)) + 1e-300))
    within, total = summed(centred**2) @ units.counts, summed(x**2) @ units.counts
    excess = summed(centred * proposer.errors) ** 2 @ units.counts / (within + 1e-300)
    order = np.argsort(-excess, kind="stable")
    return [slopes[each] for each in order if within[each] > 1e-6 * total[each]]
