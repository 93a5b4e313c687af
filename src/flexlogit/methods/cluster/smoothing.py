"""Each cluster's own smoothing and tests, by REML on the mixture's information."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flexlogit.engine.algebra import each_part, invert
from flexlogit.engine.chunks import Chunks
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.reml import Spectrum
from flexlogit.fitting.smoothing import stiff_penalty
from flexlogit.fitting.terms import Span
from flexlogit.inference.rlrt import Working, term_p_value
from flexlogit.methods.cluster import mixture
from flexlogit.methods.cluster.inference import Appraisal
from flexlogit.methods.cluster.mixture import Layout
from flexlogit.methods.cluster.units import Units

_ROUNDS = 12


def search_penalty(single: Fit, is_shared: Sequence[bool]) -> tuple[float, ...]:
    """For each column, while clusters are sought. The single regression's own smoothing will not
    do, since curves that differ can average to a line.
    """
    penalty = stiff_penalty(single.terms, single.information, single.penalty)
    for span in single.terms.spans:
        if is_shared[span.start]:
            penalty[span.whole] = np.minimum(penalty, single.penalty)[span.whole]
    scale = single.scale if single.family.has_scale else 1.0
    return tuple((penalty[: len(is_shared)] / scale).tolist())


def smoothed(
    chunks: Chunks[Units], layout: Layout, point: np.ndarray, curves: Sequence[slice]
) -> tuple[Layout, np.ndarray]:
    """The nearest maximum at which `curves`, spans of columns, have their best penalties."""
    starts = {
        int(own[curve.start]): curve.stop - curve.start for own in layout.slots for curve in curves
    }
    parts = [slice(start, start + size) for start, size in sorted(starts.items())]
    for number in range(_ROUNDS if parts else 0):
        reached = mixture.climb(chunks, layout, point[None], max_steps=0).reached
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
                best = spectrum.best((adjusted[:, 0] @ spectrum.vectors) ** 2)
                # Ever shorter moves end any cycle, and the first ones cannot lose the clusters.
                reach = 8.0 * 0.7**number
                penalty[part] *= np.exp(np.clip(best - np.log(last[part.start]), -reach, reach))
        own_penalties = penalty[layout.slots[:, : layout.columns]]
        layout = replace(layout, penalties=tuple(map(tuple, own_penalties.tolist())))
        point = mixture.climb(chunks, layout, point[None], tolerance=1e-9).points[0]
        if (np.abs(penalty - last) <= 0.02 * penalty).all():
            break
    return layout, point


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
