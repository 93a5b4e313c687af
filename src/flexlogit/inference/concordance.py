"""How often the row with the higher outcome has the higher score: for 0/1 outcomes, the AUC."""

import numpy as np
from scipy import special

from flexlogit.engine.jit import kernel
from flexlogit.families import Outcome


def concordance(
    outcome: np.ndarray,
    score: np.ndarray,
    weight: np.ndarray,
    is_exact: np.ndarray | None = None,
    strata: np.ndarray | None = None,
) -> tuple[float, np.ndarray]:
    """With each row's influence on it, for a unit of its weight (DeLong and others, 1988).

    An outcome that is not exact is known only to be higher, as a censored time is. Rows are
    compared only within their `strata`.
    """
    exact = np.ones(outcome.size) if is_exact is None else is_exact * 1.0
    strata = np.zeros(outcome.size, dtype=np.int64) if strata is None else strata
    keys, ranks = (np.unique(each, return_inverse=True)[1] for each in (outcome, score))
    keys = 2 * (keys + outcome.size * strata) + (exact == 0)
    ranks = (
        np.unique(ranks + outcome.size * strata, return_inverse=True)[1] if strata.any() else ranks
    )
    rising, sums = np.argsort(keys), np.zeros((2, outcome.size))
    # A pair counts if its lower outcome is exact. Each row is the higher of some, and the lower.
    for order, own, others, places, sets in (
        (rising, 1.0, exact, ranks, strata),
        (rising[::-1], exact, 1.0, ranks.max() - ranks, strata.max() - strata),
    ):
        found, totals = np.zeros((2, outcome.size)), np.bincount(sets, weight * others)
        _count_earlier(keys[order], places[order], (weight * others)[order], found)
        found -= (np.cumsum(totals) - totals)[sets[order]]  # Earlier strata have lower ranks too.
        sums[:, order] += found * np.broadcast_to(own, outcome.shape)[order]
    agreeing, pairs = sums @ weight
    if not pairs > 0:
        return np.nan, np.full(outcome.size, np.nan)
    return float(agreeing / pairs), 2 * (sums[0] - agreeing / pairs * sums[1]) / pairs


def in_risk_sets(
    outcome: Outcome, eta: np.ndarray, times: list[np.ndarray], strata: np.ndarray
) -> tuple[float, np.ndarray]:
    """Harrell's, with each row's whole influence. Matched sets have no `times`.

    A row that enters late is taken out of earlier comparisons by a copy of negative weight, which
    is censored at its entry.
    """
    shares, copies = outcome.shares, 1 if len(times) == 1 else 2
    if times:
        when, is_exact = (
            np.concatenate(times[::-1]),
            np.append(outcome.y, np.zeros(eta.size * (copies - 1))),
        )
        weights = np.concatenate([shares, -shares][:copies])
    else:
        when, is_exact = np.repeat([0.0, 1.0], eta.size), np.ones(2 * eta.size)
        weights = np.append(shares * outcome.y, shares * (outcome.trials - outcome.y))
    value, pulls = concordance(
        when, np.tile(-eta, copies), weights, is_exact, np.tile(strata, copies)
    )
    return value, (pulls * weights).reshape(copies, -1).sum(axis=0)


def with_interval(
    value: float,
    influence: np.ndarray,
    repeats: np.ndarray,
    units: np.ndarray | None,
    level: float,
    is_share: bool = True,
) -> list[float]:
    """The value, its standard error and its ends: on the logit scale for a share, or else the log.

    Repeats of a row are independent, unless they share a unit.
    """
    totals, counts = influence / repeats, repeats
    if units is not None:
        totals = np.bincount(units, influence)
        counts = np.ones(totals.size)
    df = max(counts.sum() - 1, 1)
    sd = float(np.sqrt(counts @ totals**2 * (df + 1) / df))
    margin = special.stdtrit(df, (1 + level) / 2) * sd * np.array([-1, 1])
    if is_share:
        share = np.clip(value, 1e-12, 1 - 1e-12)
        return [value, sd, *special.expit(special.logit(share) + margin / (share * (1 - share)))]
    return [value, sd, *value * np.exp(margin / (value + 1e-300))]


@kernel
def _count_earlier(
    keys: np.ndarray, ranks: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """The weight of rows with an earlier key and a lower rank, ties counting half; and of all rows
    with an earlier key. Running sums by rank are kept in a Fenwick tree.
    """
    tree, tied = np.zeros(ranks.size + 1), np.zeros(ranks.size)
    entered, total = 0, 0.0
    for i in range(keys.size):
        while keys[entered] != keys[i]:
            node = ranks[entered] + 1
            while node < tree.size:
                tree[node] += weights[entered]
                node += node & -node
            tied[ranks[entered]] += weights[entered]
            total, entered = total + weights[entered], entered + 1
        node, lower = ranks[i], 0.5 * tied[ranks[i]]
        while node > 0:
            lower += tree[node]
            node -= node & -node
        out[0, i], out[1, i] = lower, total
