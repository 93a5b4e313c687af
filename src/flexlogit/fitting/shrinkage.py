"""A prior that the terms share, under which each borrows strength from the others.

A term adds the variance v to the linear predictor. For the terms of a kind, log v is normal about
a centre that has a wide normal prior of its own. REML's evidence for each term, with the others
held, gives the posterior of its v on a grid; the penalty then leaves the posterior mean of the
degrees of freedom. REML alone keeps a third of all useless terms, and fits many of them badly.
"""

import numpy as np
from scipy import special

from flexlogit.fitting.reml import Spectrum

_LOG_VARIANCES = np.arange(-14.0, 7.1, 0.5)
_SPREAD, _CENTRE_SPREAD = 2.0, 2.0
_CENTRES = {"line": -3.0, "bend": -5.0, "product": -4.0, "surface": -4.0}
_GIVEN_CENTRE = special.softmax(
    -0.5 * (np.subtract.outer(_LOG_VARIANCES, _LOG_VARIANCES) / _SPREAD) ** 2, axis=1
)


class SharedPrior:
    def __init__(self, kinds: list[str]) -> None:
        self.kinds = np.array(kinds)
        self.evidence = np.zeros((len(kinds), _LOG_VARIANCES.size))  # Each term's, for each centre.

    def best(self, place: int, size: float, spectrum: Spectrum, squares: np.ndarray) -> float:
        """The log penalty, for a term whose columns' variances sum to `size`."""
        log_penalties, kind = np.log(size) - _LOG_VARIANCES, self.kinds[place]
        likelihood = 0.5 * spectrum.evidence(squares, log_penalties)
        likelihood = np.exp(likelihood - likelihood.max())
        self.evidence[place] = 0.0
        centre = self.evidence[self.kinds == kind].sum(axis=0)
        centre -= 0.5 * ((_LOG_VARIANCES - _CENTRES[kind]) / _CENTRE_SPREAD) ** 2
        posterior = likelihood * (np.exp(centre - centre.max()) @ _GIVEN_CENTRE)
        self.evidence[place] = np.log(_GIVEN_CENTRE @ likelihood)
        return spectrum.leaving(posterior @ spectrum.freedom(log_penalties) / posterior.sum())


def column_variance(information: np.ndarray, part: slice) -> float:
    """Summed over the part, under the rows' weights. The first column is the intercept."""
    means = information[0, part] / information[0, 0]
    return max(float(information[part, part].trace() / information[0, 0] - means @ means), 1e-12)
