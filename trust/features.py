"""What the problems draw from. A new family, link or option joins the sweep here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    # Of "binary", "trials", "count", "ordered", "positive" and "continuous".
    outcomes: tuple[str, ...]
    link: str | None = None  # None leaves the option out.
    ratios: bool = True  # Whether effects are shown as exp(link), rather than as differences.
    has_mean: bool = True  # Whether `predict` gives one number a row on the response scale.


FAMILIES = [
    Family("binomial", ("binary", "trials")),
    Family("poisson", ("count", "binary")),
    Family("gaussian", ("continuous", "positive"), ratios=False),
]

# The verbs that are given s() terms, a panel's `groups`, and a series' `serial`.
CURVES_IN = {"smooth"}
GROUPS_IN = {"smooth", "cluster", "explore"}
SERIAL_IN: set[str] = set()

SHAPES = ["step", "segmented", "hinge", "plateau", "step_slope"]
