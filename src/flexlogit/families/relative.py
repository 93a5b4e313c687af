"""Outcomes whose rows are compared in risk sets. Given its baseline, each row is like a count."""

from typing import Any, ClassVar

from flexlogit.families.counts import Poisson


class Cox(Poisson):
    support: ClassVar[Any]
    compared: ClassVar[Any]
    name, mean_name, compared = "cox", "hazard", "times"
    support, variance, overdispersed, is_offered = "successes", "exact", None, False


class Conditional(Cox):
    name, mean_name, compared = "conditional_logistic", "odds", "sets"
