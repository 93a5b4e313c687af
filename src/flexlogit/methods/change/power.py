"""Power against the source's local alternative."""

import math

import numpy as np

from flexlogit.errors import OptionError
from flexlogit.methods.change.bridge import Bridge, bridge_times

_MOST_ROWS = 10**12
_DENSEST_GRID = 200_000  # Past this, more rows no longer make the grid noticeably finer.


def power(n: int, jump: float, fraction: float, trim: float, alpha: float) -> float:
    """`jump` is in standard deviations, and `fraction` of the rows lie below it."""
    grid = min(n, _DENSEST_GRID)
    ranks = np.arange(
        max(math.ceil(trim * grid - 1e-9), 1),
        min(math.floor((1 - trim) * grid + 1e-9), grid - 1) + 1,
    )
    bridge = Bridge.on(bridge_times((ranks if ranks.size else np.array([grid // 2])) / grid))
    peak = jump * math.sqrt(n * fraction * (1 - fraction))
    drift = peak * np.exp(-np.abs(bridge.times - bridge_times(np.array(fraction))))
    return bridge.escape(bridge.critical(alpha), drift)


def sample_size(wanted: float, jump: float, fraction: float, trim: float, alpha: float) -> int:
    low, high = 5, 10
    while power(high, jump, fraction, trim, alpha) < wanted:
        low, high = high, 4 * high
        if high > _MOST_ROWS:
            raise OptionError(
                f"No sample of up to {_MOST_ROWS:,} rows has that power. Check effect."
            )
    while high - low > max(1, 1e-5 * high):
        middle = (low + high) // 2
        falls_short = power(middle, jump, fraction, trim, alpha) < wanted
        low, high = (middle, high) if falls_short else (low, middle)
    return high
