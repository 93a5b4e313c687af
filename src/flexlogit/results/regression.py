"""What the results of `smooth` and `threshold` share: each is one regression."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from flexlogit.errors import require
from flexlogit.report.document import Section, number
from flexlogit.results.mixed import MixedModel

_COVARIANCES = {
    "moderated": "Standard errors are from a sandwich estimator moderated toward the model's "
    "variance, with Satterthwaite's degrees of freedom.",
    "cluster": "Standard errors are cluster-robust.",
    "linearized": "Standard errors are by Taylor linearisation.",
    "robust": "Standard errors are robust (HC3).",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Regression(MixedModel):
    edf: float  # Of the whole model.
    dispersion: float  # The variance if gaussian; 1 for counts that vary as their family says.
    cov_type: str
    firth: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self._matrix_places(0).size + self.family.estimated
        require(self.estimates.values.size == size, "arrays differ in size")

    @property
    def aic(self) -> float:
        return -2 * self.loglik + 2 * (self.edf + self.family.has_scale)

    @property
    def bic(self) -> float:
        return -2 * self.loglik + float(np.log(self.n_rows)) * (self.edf + self.family.has_scale)

    @cached_property
    def family_parameters(self) -> pd.Series:
        """The negative binomial's `theta`, or the beta-binomial's `phi`."""
        distribution, extras = self.family.distribution, np.array(self.fitted_family(0).extras)
        names = [distribution.extra_name] if distribution.extra_name and extras.size else []
        return pd.Series(distribution.shown(extras[: len(names)]), names, dtype=float)

    def _fit_section(self, **first: str) -> Section:
        scale = "variance" if self.family.is_least_squares else "dispersion"
        cells = {"log-likelihood": f"{self.loglik:.2f}", **first, "edf": number(self.edf)}
        cells |= {name: number(value) for name, value in self.family_parameters.items()}
        cells |= {scale: number(self.dispersion), "covariance": self.cov_type}
        shown = {name: cell for name, cell in cells.items() if cell}
        return Section("Fit", list(shown), [list(shown.values())], labels=0)

    def _fit_fields(self) -> dict[str, object]:
        fit = self._attributes("loglik", "aic", "bic", "edf", "dispersion", "cov_type", "firth")
        return (
            fit
            | self._attributes("family_parameters", "smooths")
            | self._model_fields()
            | self._random_fields()
        )

    def _estimation(self) -> str:
        """The sentences of a method paragraph that follow the model."""
        sentences = []
        if self._terms:
            sentences.append(
                "Smooth terms were penalised B-splines. Unless fixed in the formula, their "
                "smoothing was chosen by restricted maximum likelihood (REML), and each was tested "
                "by a restricted likelihood ratio test (Crainiceanu and Ruppert, 2004)."
            )
        sentences += self._random_estimation()
        if self.firth:
            sentences.append("Estimates have Firth's (1993) penalty.")
        if self.cov_type not in ("model", ""):
            sentences.append(
                _COVARIANCES.get(self.cov_type, f"Standard errors are {self.cov_type}.")
            )
        return "".join(f" {each}" for each in sentences)
