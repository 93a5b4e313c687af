"""A seeded sweep over real data that needs no known truth. See docs/trust.md."""
