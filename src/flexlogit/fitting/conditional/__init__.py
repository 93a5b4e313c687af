"""Likelihoods that compare rows within risk sets, and so leave their baseline unspecified."""
