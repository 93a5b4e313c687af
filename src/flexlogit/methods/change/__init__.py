"""Change-point tests and threshold models."""
