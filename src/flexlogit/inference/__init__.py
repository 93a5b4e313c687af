"""From a fit's scores: one covariance, and the tests of its curves."""
