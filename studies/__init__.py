"""Simulation studies of error rates. Each writes its page in docs/studies."""
