"""Mixtures of regressions, and the hard partitions of Criterion LG-C."""
