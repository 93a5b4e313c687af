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

    @property
    def label(self) -> str:
        return f"{self.name}-{self.link}" if self.link else self.name


FAMILIES = [
    Family("binomial", ("binary", "trials")),
    Family("poisson", ("count", "binary")),
    Family("gaussian", ("continuous", "positive"), ratios=False),
    Family("binomial", ("binary", "trials"), link="probit", ratios=False),
    Family("binomial", ("binary",), link="cloglog"),
    Family("binomial", ("binary",), link="log"),
    Family("binomial", ("binary",), link="identity", ratios=False),
    Family("negative_binomial", ("count",)),
    Family("beta_binomial", ("trials",)),
    Family("gamma", ("positive",)),
    Family("ordinal", ("ordered",)),
]

# The verbs that are given s() terms, at times a panel's random effect, and a series' `serial`.
CURVES_IN = {"smooth", "threshold", "change_test", "cluster"}
RANDOM_IN = {"smooth", "threshold", "change_test"}
SERIAL_IN = {"smooth", "threshold", "change_test", "explore"}

SHAPES = ["step", "segmented", "hinge", "plateau", "step_slope"]
CURVE_OPTIONS = ["df=3", "shape='increasing'", "shape='decreasing'"]
