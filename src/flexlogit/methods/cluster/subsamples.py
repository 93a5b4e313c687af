"""Ever larger samples of the units, on which a search is cheap before it meets all the data."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.methods.cluster.units import Units

_GROWTH = 8
MOST_SAMPLED_ROWS = 100_000
_GOLDEN = (5**0.5 - 1) / 2


class Subsample(NamedTuple):
    chunks: Chunks[Units]
    rows: float  # About how many it has.


def nested_subsamples(
    chunks: Chunks[Units], rows: float, first_rows: float
) -> tuple[list[Subsample], Units]:
    """Each up to all the data, and the smallest one's units. Only those leave the workers."""
    is_whole = 1.5 * first_rows >= rows
    sizes = [rows if is_whole else first_rows]
    while sizes[-1] * _GROWTH < min(rows / 2, MOST_SAMPLED_ROWS):
        sizes.append(sizes[-1] * _GROWTH)
    nested = [] if is_whole else [Subsample(chunks, rows)]
    for size in reversed(sizes):  # Each is drawn from the one above, so the data are read once.
        chunks, rows = chunks.derive(_systematic, size / rows).joined(Units.joined), size
        if size > sizes[0]:
            nested.append(
                Subsample(chunks.split(Units.chunked) if chunks.is_local else chunks, size)
            )
    (first,) = chunks.map(copy)  # Fetches it from the workers.
    first = first.collapsed()  # A shuffle leaves each group's rows in any order.
    return [Subsample(Chunks([first]), rows), *reversed(nested)], first


def fetched(chunks: Chunks[Units], fraction: float) -> Units:
    """A sample in memory, in which no unit stands for others."""
    (sample,) = chunks.derive(_systematic, fraction).joined(Units.joined).map(copy)
    return replace(sample, counts=sample.counts * min(fraction, 1.0))


def _systematic(units: Units, fraction: float) -> Units:
    """A unit from each of equal stretches, standing for its neighbours too."""
    count = min(len(units), max(1, round(fraction * len(units))))
    if count == len(units):
        return units
    cumulative, places = np.cumsum(units.counts), np.arange(count)
    # Equal steps could fall in with a design that alternates its arms.
    marks = (places + (0.5 + places * _GOLDEN) % 1) * cumulative[-1] / count
    chosen, times = np.unique(np.searchsorted(cumulative, marks), return_counts=True)
    return units.take(chosen, times * cumulative[-1] / count)
