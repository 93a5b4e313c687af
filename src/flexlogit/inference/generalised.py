"""Generalised least squares for a series, by one step from the fit of independent rows.

A jump at a known time is seen best in the rows right beside it, and the more so the stronger the
correlation. The ordinary estimate compares whole stretches, and so takes in all their drift.
"""

import numpy as np

from flexlogit.engine.algebra import invert, symmetric
from flexlogit.fitting.correlation import Correlation
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.serial import Linearised
from flexlogit.inference.estimates import Estimates


def is_possible(fit: Fit) -> bool:
    is_plain = not (fit.family.levels or fit.terms.spans or fit.without_firth or fit.diverging.size)
    return fit.serial is not None and is_plain and not fit.family.is_bounded


def generalised(fit: Fit) -> Estimates:
    """At REML's correlation, with Satterthwaite's degrees of freedom for the doubt about it."""
    serial, size = fit.serial, len(fit.terms.names)
    assert serial is not None
    model, most = Linearised.of(fit, serial.times, serial.variances), max(fit.residual_df, 1.0)
    table = np.column_stack([model.columns[:, :size], model.residual])

    def solved(correlation: Correlation) -> tuple[np.ndarray, np.ndarray]:
        gram = correlation.whitened(serial.times, table).gram
        inverse = invert(gram[:-1, :-1])
        step = inverse @ gram[-1, :-1]
        return step, inverse * max(gram[-1, -1] - step @ gram[-1, :-1], 1e-290) / most

    (step, own), noise = solved(serial.centre[0]), np.full(size, 1 / most)
    for ends in serial.doubts:
        (first, low), (second, high) = (solved(correlation) for correlation, _ in ends)
        noise += np.log(np.diag(high) / np.diag(low)) ** 2 / 8
        own = own + np.outer(second - first, second - first) / 4  # The estimate moves with ρ too.
    values, covariance = fit.parameters.copy(), np.diag(np.diag(fit.inverse))
    values[:size] += step
    covariance[:size, :size] = own
    df = np.minimum(1 / noise + 1, most)
    own_df = np.append(df, np.full(values.size - size, most))
    return Estimates(values, symmetric(covariance), fit.diverging, float(df.min()), own_df)
