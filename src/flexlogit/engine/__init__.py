"""Compiled row arithmetic, the model matrix, the Newton solver and chunked map-reduce."""
