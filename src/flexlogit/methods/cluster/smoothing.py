"""Each cluster's own smoothing and tests, by REML on the mixture's information."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flexlogit.engine.algebra import each_part, invert
from flexlogit.engine.chunks import Chunks
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.reml import Spectrum
from flexlogit.fitting.smoothing import stiff_penalty
from flexlogit.fitting.terms import Penalty, Span
from flexlogit.inference.rlrt import Working, term_p_value
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.layout import Layout
from flexlogit.methods.cluster.units import Units

_ROUNDS, _STEPS = 10, 6


def search_penalty(single: Fit, columns: int) -> tuple[float, ...]:
    """For each column, while clusters are sought. It is at most the single regression's, but that
    may be too stiff, since curves that differ can average to a line.
    """
    penalty = stiff_penalty(single.terms, single.information, single.penalty)
    penalty = np.minimum(penalty, single.penalty)
    scale = single.scale if single.family.has_scale else 1.0
    return tuple((penalty[:columns] / scale).tolist())


def smoothed(
    chunks: Chunks[Units], layout: Layout, point: np.ndarray, curves: Sequence[Penalty]
) -> tuple[Layout, np.ndarray]:
    """The nearest maximum at which `curves`, spans of columns, have their best penalties."""
    starts = {int(own[each.penalised.start]): each for own in layout.slots for each in curves}
    parts = [
        slice(start, start + each.penalised.stop - each.penalised.start)
        for start, each in sorted(starts.items())
    ]
    if not parts:
        return layout, point
    reached = mixture.climb(chunks, layout, point[None], max_steps=0).reached
    for number in range(_ROUNDS):
        last, penalty = layout.penalty, layout.penalty.copy()
        information = reached.information[0]
        if np.linalg.eigvalsh(information - np.diag(last))[0] < -1e-9 * information.max():
            information = reached.metric[0]  # As if the clusters were known.
        scores = reached.gradient[0] + information @ point
        information = information - np.diag(last)
        found = each_part(information, scores[:, None], penalty, parts)
        for part, (own, adjusted) in zip(parts, found, strict=True):
            spectrum = Spectrum.of(own, information[part, part].trace())
            if spectrum.values.size:
                df, z = starts[part.start].df, adjusted[:, 0] @ spectrum.vectors
                best = spectrum.best(z**2) if df is None else spectrum.leaving(df)
                # Ever shorter moves end any cycle, and the first ones cannot lose the clusters.
                reach = 8.0 * 0.7**number
                penalty[part] *= np.exp(np.clip(best - np.log(last[part.start]), -reach, reach))
        own_penalties = penalty[layout.slots[:, : layout.columns]]
        layout = replace(layout, penalties=tuple(map(tuple, own_penalties.tolist())))
        ascent = mixture.climb(chunks, layout, point[None], tolerance=1e-3, max_steps=_STEPS)
        point, reached = ascent.points[0], ascent.reached
        # The change in each parameter's degrees of freedom, roughly.
        sizes = np.abs(np.diag(information)) + 1e-290
        if np.abs(sizes / (sizes + penalty) - sizes / (sizes + last)).sum() < 0.02:
            break
    return layout, mixture.climb(chunks, layout, point[None], max_steps=2 * _STEPS).points[0]


def p_values(appraisal: Appraisal, slots: np.ndarray, span: Span) -> tuple[float, float]:
    """For no effect and for a straight line, in the cluster that has these `slots`."""
    places = slots[span.whole]
    covariance = appraisal.covariance[np.ix_(places, places)]
    if not np.isfinite(covariance).all() or appraisal.diverging[places].any() or span.is_void:
        return np.nan, np.nan
    precision = invert(covariance)
    values, vectors = np.linalg.eigh(precision - np.diag(appraisal.layout.penalty[places]))
    information = vectors * np.maximum(values, 0.0) @ vectors.T
    working = Working(np.eye(places.size), information, precision @ appraisal.point[places])
    no_rows, is_flattened = np.zeros((places.size, 0)), span.is_flattened(appraisal.freedom[slots])
    effect, curvature = (
        term_p_value(working, information, None, no_rows, *each, span.free, np.inf, is_flattened)
        for each in span.hypotheses
    )
    return effect, curvature
