"""A frame's rows as a mixture's units, for fitting and for assigning alike."""

import numpy as np

from flexlogit.design.dataset import group_codes
from flexlogit.design.formula import Input
from flexlogit.design.frame import Frame
from flexlogit.design.response import Response
from flexlogit.errors import DataError
from flexlogit.methods.cluster.units import Units


def as_units(
    frame: Frame, x: np.ndarray, z: np.ndarray, response: Response, groups: Input | None
) -> tuple[Units, np.ndarray | slice]:
    """The units, and an index that takes per-unit values to the frame's rows."""
    outcome = response.read(frame)
    if groups is None:
        return Units.of(x, z, outcome), slice(None)
    codes = group_codes(frame, groups)
    order = np.argsort(codes, kind="stable")
    units = Units.of(x[:, order], z[:, order], outcome.take(order), codes[order])
    differs = (units.z[:, codes] != z).any(axis=0)
    if differs.any():
        raise DataError(
            "A group has one cluster, so membership terms must be constant within "
            f"{groups.label!r}. They change at {frame.where(int(np.argmax(differs)))}."
        )
    return units, codes
