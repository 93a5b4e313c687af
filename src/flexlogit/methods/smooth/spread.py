"""Whether a gaussian outcome's variance changes along the model's terms."""

import numpy as np
from scipy import special

from flexlogit.engine.glm import Rows, invert
from flexlogit.methods.smooth.fitting import Fit, Fitter
from flexlogit.methods.smooth.reml import Spectrum, profile_out

_LEVEL = 0.05
_BENDS = 2  # Enough for a variance that is largest at either end, or in the middle.


def _excess_sums(rows: Rows, coefficients: np.ndarray, mean: float) -> tuple[np.ndarray, float]:
    excess = (rows.outcome.y - rows.eta(coefficients)) ** 2 / mean - 1
    counted = rows.counted(excess)
    return rows.matrix.cross(counted, counted)[1], float(counted @ excess)


def is_uneven(fitter: Fitter, fit: Fit) -> bool:
    """By Koenker's test of the squared residuals, on the linear terms and on each curve."""
    likelihood, observations = fitter.likelihood, fitter.observations
    if likelihood.is_exact(fit.parameters, observations):
        return False
    assert likelihood.basis is not None
    mean = -2 * likelihood.at(fit.parameters).loglik / observations
    coefficients = likelihood.coefficients(fit.parameters)
    sums, squares = likelihood.chunks.total(_excess_sums, coefficients, mean)
    scores = sums @ likelihood.basis.matrix / np.sqrt(squares / observations + 1e-12)

    def explained(part: slice) -> float:
        return float(scores[part] @ invert(fit.information[part, part]) @ scores[part])

    linear = fitter.spans[0].start
    tests = [(linear - 1, explained(slice(linear)))] if linear > 1 else []
    for span in fitter.spans:
        own, rough = fit.information[span.whole, span.whole], slice(span.free, len(span.line))
        adjust = profile_out(own, rough)
        spectrum = Spectrum.of(adjust @ own[:, rough], own[rough, rough].trace())
        bends = adjust @ scores[span.whole] @ spectrum.vectors[:, :_BENDS]
        straight = explained(slice(span.start, span.penalised.start)) if span.free else 0.0
        tests.append((span.free + bends.size, straight + bends @ bends))
    return any(special.chdtrc(*each) < _LEVEL / len(tests) for each in tests)
