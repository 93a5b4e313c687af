"""Families, compiled row kernels, the Newton solver and chunked map-reduce."""
