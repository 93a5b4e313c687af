"""Simulations of error rates. Each asserts its bounds, and has a page in docs/studies."""
