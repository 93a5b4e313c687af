"""One pass over a chunk of units: the mixture's log-likelihood and its two derivatives.

A cluster's own parameters are its coefficients, its family's extra parameters and its
membership coefficients. `slots[cluster]` gives their places in the whole parameter vector,
where shared ones coincide, and -1 marks one that is fixed at zero.
"""

import numpy as np

from flexlogit.engine.jit import allocating, helper, kernel
from flexlogit.engine.rowmath import (
    EXTRA_COUNT,
    EXTRA_ROWS,
    EXTRAS,
    add_gram,
    add_multiple,
    copy,
    dot,
    exp,
    family_rows,
    fill,
    log1p,
    multiply,
    scratch,
    tiled,
)
from flexlogit.engine.simd import call


@helper
def _own(point: np.ndarray, slots: np.ndarray, place: int) -> float:
    return point[slots[place]] if slots[place] >= 0 else 0.0


@helper
def _sum_by_unit(values: np.ndarray, repeats: np.ndarray, starts: np.ndarray, units: int) -> None:
    """In place: a unit's sum never lands on a row that is still to be read."""
    for unit in range(units):
        total = 0.0
        for row in range(starts[unit] - starts[0], starts[unit + 1] - starts[0]):
            total += values[row] * repeats[row]
        values[unit] = total


@helper
def _normalise(
    joint: np.ndarray, units: int, top: np.ndarray, total: np.ndarray, counts: np.ndarray
) -> float:
    """Turn log weights into probabilities; return the counted sum of the log normalisers."""
    copy(top, joint[0], units)
    for cluster in range(1, joint.shape[0]):
        for i in range(units):
            top[i] = joint[cluster, i] if joint[cluster, i] > top[i] else top[i]
    fill(total, 0.0, units)
    for cluster in range(joint.shape[0]):
        for i in range(units):
            # Exactly zero far out, where a floor would let an astronomic score leak through.
            behind = joint[cluster, i] - top[i]
            joint[cluster, i] = exp(behind) if behind > -200.0 else 0.0
            total[i] += joint[cluster, i]
    for i in range(units):
        top[i] += log1p(total[i] - 1.0)
        total[i] = 1.0 / total[i]
    for cluster in range(joint.shape[0]):
        for i in range(units):
            joint[cluster, i] *= total[i]
    return dot(top, counts, units)


@helper
def _scatter(
    into: np.ndarray, sign: float, gram: np.ndarray, slots: np.ndarray, count: int
) -> None:
    """Add a symmetric matrix, given by its upper triangle, at the places of its parameters."""
    for a in range(count):
        for b in range(count):
            if slots[a] >= 0 and slots[b] >= 0:
                into[slots[a], slots[b]] += sign * (gram[a, b] if a <= b else gram[b, a])


@allocating
def _ranks(slots: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The parameters that `slots` names, each one's place among them, and their number."""
    used, rank, count = np.arange(size), np.arange(size), 0
    for slot in range(size):
        rank[slot] = -1
    for slot in slots.reshape(-1):
        if slot >= 0 and rank[slot] < 0:
            used[count], rank[slot] = slot, count
            count += 1
    return used, rank, count


@helper
def _add_extras(
    complete: np.ndarray,
    missing: np.ndarray,
    place: np.ndarray,
    columns: int,
    extras: int,
    plain: np.ndarray,
    across: np.ndarray,
    corner: np.ndarray,
    shares: np.ndarray,
    rows: int,
) -> None:
    """The information that involves extra parameters, which need not be positive.

    So `complete` gets 2 a row on the diagonal, as for a gaussian log σ, and `missing` the rest.
    """
    fill(across[extras], 1.0, rows)
    size = dot(shares, across[extras], rows)
    for j in range(extras):
        own = place[columns + j]
        complete[own, own] += 2.0 * size
        missing[own, own] += 2.0 * size
        for other in range(extras):
            missing[own, place[columns + other]] -= corner[j * extras + other]
        multiply(across[extras], across[j], shares, rows)
        for column in range(columns):
            between = dot(across[extras], plain[column], rows)
            missing[own, place[column]] -= between
            missing[place[column], own] -= between


@kernel
def mixture_pass(
    family: np.ndarray,
    x: np.ndarray,
    present: np.ndarray,
    y: np.ndarray,
    trials: np.ndarray,
    offset: np.ndarray,
    repeats: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    z: np.ndarray,
    blocks: np.ndarray,
    grouped: bool,
    slots: np.ndarray,
    points: np.ndarray,
    labels: np.ndarray,
    value: np.ndarray,
    gradient: np.ndarray,
    complete: np.ndarray,
    missing: np.ndarray,
    joints: np.ndarray,
) -> None:
    """Add this chunk's part at each point. The normaliser of the membership model is left out.

    `present` lists the columns of `x` that these blocks use; `slots` leaves out the others.

    The observed information is `complete` less `missing` (Louis, 1982). If `labels` has rows,
    they fix each unit's cluster. If `joints` has rows, it gets each unit's log weight in each
    cluster, and nothing else is computed.
    """
    clusters, own = slots.shape
    columns = present.size
    used, rank, size = _ranks(slots, points.shape[1])
    lead = own - z.shape[0]  # Coefficients and extra parameters.
    extras, family = int(family[EXTRA_COUNT]), family.copy()
    room = 0
    for block in range(blocks.size - 1):
        room = max(room, starts[blocks[block + 1]] - starts[blocks[block]])
    # Off a power of two, or the working arrays would evict each other from the cache.
    room = (room + 15) // 16 * 16 + 8
    joint = scratch(clusters, room)
    residual = scratch(clusters, room)
    weight = scratch(clusters, room)
    etas = scratch(clusters, room)
    across, corner = scratch(extras + 1, room), np.zeros((extras + 1, extras + 1)).reshape(-1)
    work = scratch(1, room)[0]
    share = scratch(1, room)[0]
    row_share = scratch(1, room)[0]
    plain = scratch(tiled(own), room)
    scores = scratch(tiled(own), room)
    mean_scores = scratch(tiled(size), room)
    curvature = np.zeros((tiled(own), tiled(own)))
    outer = np.zeros((tiled(own), tiled(own)))
    whole = np.zeros((tiled(size), tiled(size)))
    for block in range(blocks.size - 1):
        first, units = blocks[block], blocks[block + 1] - blocks[block]
        low, high = starts[first], starts[first + units]
        rows, bounds, times, copies = high - low, starts[first:], repeats[low:], counts[first:]
        for column in range(columns):
            copy(plain[column], x[present[column]][low:], rows)
        for run in range(points.shape[0]):
            point = points[run]
            for cluster in range(clusters):
                here, place, eta = joint[cluster], slots[cluster], etas[cluster if extras else 0]
                copy(eta, offset[low:], rows)
                for column in range(columns):
                    add_multiple(eta, _own(point, place, column), plain[column], rows)
                for j in range(extras):
                    family[EXTRAS + j] = _own(point, place, columns + j)
                family_rows(
                    family, eta, y[low:high], trials[low:high],
                    here, residual[cluster], weight[cluster],
                )  # fmt: skip
                if grouped:
                    _sum_by_unit(here, times, bounds, units)
                for column in range(lead, own):
                    add_multiple(here, _own(point, place, column), z[column - lead][first:], units)
                if joints.shape[0]:
                    copy(joints[run, cluster][first:], here, units)
            if joints.shape[0]:
                continue

            if labels.shape[0]:
                for i in range(units):
                    label = labels[run, first + i]
                    value[run] += copies[i] * joint[label, i]
                    for cluster in range(clusters):
                        joint[cluster, i] = 1.0 if cluster == label else 0.0
            else:
                value[run] += _normalise(joint, units, work, share, copies)
                for slot in range(size):
                    fill(mean_scores[slot], 0.0, units)

            for cluster in range(clusters):
                place, slope, bend = slots[cluster], residual[cluster], weight[cluster]
                multiply(share, joint[cluster], copies, units)
                if grouped:
                    for unit in range(units):
                        for row in range(bounds[unit] - low, bounds[unit + 1] - low):
                            row_share[row] = share[unit] * times[row]
                else:
                    copy(row_share, share, units)
                fill(curvature.reshape(-1), 0.0, curvature.size)
                multiply(work, row_share, bend, rows)
                for column in range(columns):
                    multiply(scores[column], plain[column], slope, rows)
                is_concave = True
                for i in range(rows if extras > 1 else 0):
                    is_concave, work[i] = is_concave & (work[i] >= 0.0), abs(work[i])
                add_gram(curvature, plain, work, columns, rows)
                _scatter(complete[run], 1.0, curvature, place, columns)
                if not is_concave:  # `complete` must be positive, so `missing` makes up for that.
                    fill(curvature.reshape(-1), 0.0, curvature.size)
                    for i in range(rows):
                        work[i] -= row_share[i] * bend[i]
                    add_gram(curvature, plain, work, columns, rows)
                    _scatter(missing[run], 1.0, curvature, place, columns)
                if extras:
                    for j in range(extras):
                        family[EXTRAS + j] = _own(point, place, columns + j)
                    fill(corner, 0.0, corner.size)
                    given = (rows, family, etas[cluster], y[low:], trials[low:], room)
                    call(family[EXTRA_ROWS], (*given, scores[columns], across, row_share, corner))
                    _add_extras(
                        complete[run], missing[run], place, columns, extras,
                        plain, across, corner, row_share, rows,
                    )  # fmt: skip
                for column in range(own):
                    if column >= lead:
                        copy(scores[column], z[column - lead][first:], units)
                    elif grouped:
                        _sum_by_unit(scores[column], times, bounds, units)
                    if place[column] < 0:
                        continue
                    gradient[run, place[column]] += dot(scores[column], share, units)
                if labels.shape[0]:
                    continue
                for column in range(own):
                    if place[column] >= 0:
                        mean = mean_scores[rank[place[column]]]
                        for i in range(units):
                            mean[i] += joint[cluster, i] * scores[column, i]
                fill(outer.reshape(-1), 0.0, outer.size)
                add_gram(outer, scores, share, own, units)
                _scatter(missing[run], 1.0, outer, place, own)
            if not labels.shape[0]:
                fill(whole.reshape(-1), 0.0, whole.size)
                add_gram(whole, mean_scores, copies, size, units)
                _scatter(missing[run], -1.0, whole, used, size)


@kernel
def membership_pass(
    z: np.ndarray,
    counts: np.ndarray,
    slots: np.ndarray,
    points: np.ndarray,
    value: np.ndarray,
    gradient: np.ndarray,
    complete: np.ndarray,
) -> None:
    """Add the part of the multinomial normaliser. `slots` are the membership coefficients'."""
    clusters, columns = slots.shape
    size, room = clusters * columns, min(counts.size, 504)
    chances = np.empty((clusters, room))
    top = np.zeros(room)
    total = np.zeros(room)
    plain = np.zeros((tiled(size), room))
    gram = np.zeros((tiled(size), tiled(size)))
    for run in range(points.shape[0]):
        fill(gram.reshape(-1), 0.0, gram.size)
        for first in range(0, counts.size, room):
            units, copies = min(room, counts.size - first), counts[first:]
            for cluster in range(clusters):
                fill(chances[cluster], 0.0, units)
                for a in range(columns):
                    coefficient = _own(points[run], slots[cluster], a)
                    add_multiple(chances[cluster], coefficient, z[a][first:], units)
            value[run] -= _normalise(chances, units, top, total, copies)
            for cluster in range(1, clusters):
                for a in range(columns):
                    at, slot = cluster * columns + a, slots[cluster, a]
                    multiply(plain[at], chances[cluster], z[a][first:], units)
                    multiply(total, plain[at], copies, units)
                    gradient[run, slot] -= dot(plain[at], copies, units)
                    for b in range(columns):
                        complete[run, slot, slots[cluster, b]] += dot(total, z[b][first:], units)
            add_gram(gram, plain, copies, size, units)
        _scatter(complete[run], -1.0, gram, slots.reshape(-1), size)
