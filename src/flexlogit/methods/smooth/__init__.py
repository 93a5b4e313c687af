"""Penalised spline regression with REML smoothing."""
