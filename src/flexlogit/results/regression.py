"""What the results of `smooth` and `threshold` share: each is one regression."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from flexlogit.design.formula import read_formula
from flexlogit.errors import require
from flexlogit.report.document import Section, number
from flexlogit.results.scoring import ScoringModel

# Each one's name in a table, and in a sentence.
_COVARIANCES = {
    "model": ("model-based", "model-based, from the Fisher information"),
    "moderated": (
        "moderated sandwich",
        "from a leverage-adjusted sandwich estimator (Bell and McCaffrey, 2002) that is shrunk "
        "toward the model-based variance where few units decide, with small-sample degrees of "
        "freedom",
    ),
    "cluster": ("cluster-robust", "cluster-robust (Liang and Zeger, 1986)"),
    "linearized": ("Taylor linearisation", "by Taylor linearisation (Binder, 1983)"),
    "robust": ("HC3", "heteroskedasticity-consistent (HC3; MacKinnon and White, 1985)"),
    **{
        name: (name, f"heteroskedasticity-consistent ({name}; MacKinnon and White, 1985)")
        for name in ("HC0", "HC1", "HC3")
    },
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Regression(ScoringModel):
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
        size = self.n_events if self.response.times else self.n_rows  # Volinsky and Raftery (2000).
        return -2 * self.loglik + float(np.log(size or 1)) * (self.edf + self.family.has_scale)

    @property
    def is_sandwich(self) -> bool:
        is_modelled = bool(self.random) or self.serial_correlation is not None
        return self.cov_type in ("moderated", "cluster") and not is_modelled

    @cached_property
    def family_parameters(self) -> pd.Series:
        """The negative binomial's `theta`, or the beta-binomial's `phi`."""
        distribution, extras = self.family.distribution, np.array(self.fitted_family(0).extras)
        names = [distribution.extra_name] if distribution.extra_name and extras.size else []
        return pd.Series(distribution.shown(extras[: len(names)]), names, dtype=float)

    @property
    def _covariance(self) -> tuple[str, str]:
        if "replicates" in self.about.settings and self.cov_type == "moderated":
            return "replicate weights", "from refitting under each set of replicate weights"
        if self.serial_correlation is not None and self.cov_type in ("model", "moderated"):
            return "serially correlated", "adjusted for first-order autoregressive errors"
        if self.random and self.cov_type == "moderated":
            return "model-based, widened", (
                "model-based, and widened where the residuals vary more among the rows or groups "
                "that decide a term"
            )
        return _COVARIANCES.get(self.cov_type, ("", ""))

    def _fit_section(self, **first: str) -> Section:
        scale = "variance" if self.family.is_least_squares else "dispersion"
        cells = {"log-likelihood": f"{self.loglik:.2f}", **first, "edf": number(self.edf)}
        cells |= {name: number(value) for name, value in self.family_parameters.items()}
        cells |= {scale: number(self.dispersion), "covariance": self._covariance[0]}
        if self.response.times or self.response.strata:
            cells |= {scale: "", "deviance": ""}
        if self.family.is_relative:
            cells["concordance"] = number(self.concordance["estimate"])
        shown = {name: cell for name, cell in cells.items() if cell}
        return Section("Fit", list(shown), [list(shown.values())], labels=0)

    def _fit_fields(self) -> dict[str, object]:
        fit = self._attributes("loglik", "aic", "bic", "edf", "dispersion", "cov_type", "firth")
        return (
            fit
            | self._attributes("family_parameters", "smooths")
            | self._model_fields()
            | self._random_fields()
            | self._survival_fields()
        )

    def _estimation(self) -> str:
        """The sentences of a method paragraph that follow the model."""
        sentences = []
        if self.is_shrunk:
            sentences.append(
                "Each term, and each penalised spline's line and its bends (Marra and Wood, "
                "2011), had a normal prior. Their variances were estimated by empirical Bayes, "
                "under a log-normal prior that terms of a kind shared."
            )
        elif self._terms:
            sentences.append(
                "Smooth terms were penalised regression splines (O'Sullivan, 1986). Unless fixed "
                "in the formula, their smoothing parameters were chosen by restricted maximum "
                "likelihood (REML; Wood, 2011), and each was tested by a restricted likelihood "
                "ratio test (Crainiceanu and Ruppert, 2004). Pointwise intervals are Bayesian "
                "(Wahba, 1983), and simultaneous bands are bias-corrected, with the "
                "volume-of-tubes formula (Sun and Loader, 1994)."
            )
        if any(each.partner for each in self._terms):
            sentences.append(
                "A surface was a curve in each covariate plus their tensor-product interaction "
                "(Wood, 2006)."
            )
        if "select" in self.about.settings and self._terms:
            sentences.append(
                "Each curve's linear part had a second penalty (Marra and Wood, 2011)."
            )
        if any(each.shape for each in read_formula(self.about.formula).smooths):
            sentences.append(
                "Monotone curves were fitted under order constraints on their B-spline "
                "coefficients, with the smoothing and covariance of the unconstrained fit and a "
                "one-sided test."
            )
        if self.fills:
            sentences.append("Missing covariates were handled by the missing-indicator method.")
        sentences += self._random_estimation()
        if self.firth:
            sentences.append("Estimates have Firth's (1993) penalty.")
        if words := self._covariance[1]:
            sentences.append(f"Standard errors are {words}.")
        return "".join(f" {each}" for each in sentences)
