"""Random effects: the likelihood with them integrated out, and its maximum."""
