"""A frame's rows as a mixture's units, for fitting and for assigning alike."""

from dataclasses import replace

import numpy as np

from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.grouping import group_codes
from flexlogit.design.response import Response
from flexlogit.errors import DataError
from flexlogit.methods.cluster.units import Units


def as_units(
    frame: Frame, x: np.ndarray, z: np.ndarray, response: Response, groups: Input | None
) -> tuple[Units, np.ndarray | slice]:
    """The units, and an index that takes per-unit values to the frame's rows."""
    outcome = response.read(frame)
    if groups is None:
        return Units.of(x, z, outcome.as_repeats), slice(None)
    codes = group_codes(frame, groups)
    order = np.argsort(codes, kind="stable")
    plain = replace(outcome, weights=np.broadcast_to(1.0, len(outcome)))
    units = Units.of(x[:, order], z[:, order], plain.take(order), codes[order])
    if outcome.has_weights and response.weights:
        units = replace(units, counts=outcome.weights[order[units.starts[:-1]]])
        problem = (
            f"but a group has one cluster, so its weight must be constant within {groups.label!r}."
        )
        frame.require(units.counts[codes] == outcome.weights, response.weights, problem)
    differs = (units.z[:, codes] != z).any(axis=0)
    if differs.any():
        raise DataError(
            "A group has one cluster, so membership terms must be constant within "
            f"{groups.label!r}. They change at {frame.where(int(np.argmax(differs)))}."
        )
    return units, codes
