"""A model of ratios as one of risks: with an intercept for each stratum."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flexlogit.design.encoding import Block, Variable
from flexlogit.design.response import Response
from flexlogit.results.curves import CurvedModel


def with_intercepts[M: CurvedModel](
    model: M,
    factors: Sequence[Variable],
    values: np.ndarray,
    slopes: np.ndarray,
    variances: np.ndarray,
    response: Response,
) -> M:
    """There is a value for each combination of the factors' levels. Each moves with the estimates
    by its row of `slopes`, and has an independent variance besides.
    """
    encoding, old, first = model.encoding, model.estimates.values, model._places(0)[0]
    coding, added, start = np.ones((1, 1)), 0, 0  # Takes the values to the new coefficients.
    if factors:
        is_single, known = len(factors) == 1, len(encoding.variables)
        term = ":".join(each.source.label for each in factors)
        places = tuple(range(known, known + len(factors)))
        block = Block(term, places, (not is_single,) * len(factors))
        variables, blocks = (*encoding.variables, *factors), (*encoding.blocks, block)
        wider = replace(encoding, variables=variables, blocks=blocks)
        added, coding = wider.block_width(block), np.eye(values.size)
        if is_single:
            coding[1:, 0] = -1.0
        else:
            coding = np.pad(coding, ((1, 0), (0, 0)))
        is_dense = block in wider.dense_blocks
        start = len(encoding.scale) if is_dense else len(encoding.names)
        center = np.append(encoding.center, np.zeros(added * is_dense))
        encoding = replace(
            wider, center=center, scale=np.append(encoding.scale, np.ones(added * is_dense))
        )
    new = first + start + np.arange(added)
    change = np.insert(np.eye(old.size), np.full(added, first + start), 0.0, axis=0)
    through = np.zeros((len(change), values.size))
    through[np.append(first, new)] = coding
    return model.mapped(
        change + through @ slopes,
        through @ (values - slopes @ old),
        through * variances @ through.T,
        encoding=encoding,
        response=response,
    )
