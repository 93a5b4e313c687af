"""Distributions and links, apart. Other layers ask a family for its traits, never for its name."""

from flexlogit.families import continuous, counts, ordinal, relative  # noqa: F401  (they register)
from flexlogit.families.distribution import DISTRIBUTIONS, Distribution
from flexlogit.families.family import Family, RowTerms
from flexlogit.families.links import LINKS, Link
from flexlogit.families.outcome import Outcome

__all__ = ["DISTRIBUTIONS", "LINKS", "Distribution", "Family", "Link", "Outcome", "RowTerms"]
