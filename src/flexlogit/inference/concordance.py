"""How often the row with the higher outcome has the higher score: for 0/1 outcomes, the AUC."""

import numpy as np

from flexlogit.engine.jit import kernel


def concordance(
    outcome: np.ndarray, score: np.ndarray, weight: np.ndarray, is_exact: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    """With each row's influence on it, for a unit of its weight (DeLong and others, 1988).

    An outcome that is not exact is known only to be higher, as a censored time is.
    """
    exact = np.ones(outcome.size) if is_exact is None else is_exact * 1.0
    keys = 2 * np.unique(outcome, return_inverse=True)[1] + (exact == 0)
    ranks = np.unique(score, return_inverse=True)[1].astype(np.int64)
    rising, sums = np.argsort(keys), np.zeros((2, outcome.size))
    # A pair counts if its lower outcome is exact. Each row is the higher of some, and the lower.
    for order, own, others, places in (
        (rising, 1.0, exact, ranks),
        (rising[::-1], exact, 1.0, ranks.max() - ranks),
    ):
        found = np.zeros((2, outcome.size))
        _count_earlier(keys[order], places[order], (weight * others)[order], found)
        sums[:, order] += found * np.broadcast_to(own, outcome.shape)[order]
    agreeing, pairs = sums @ weight
    if not pairs:
        return np.nan, np.full(outcome.size, np.nan)
    return float(agreeing / pairs), 2 * (sums[0] - agreeing / pairs * sums[1]) / pairs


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
