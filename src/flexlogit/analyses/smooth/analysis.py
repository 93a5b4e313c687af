"""`smooth`, from checked data to result."""

import numpy as np

from flexlogit.analyses.job import (
    Job,
    dispersion_note,
    known_dispersion,
    separation_note,
    training_rows,
)
from flexlogit.analyses.smooth.growing import fit_growing
from flexlogit.design.dataset import Dataset
from flexlogit.design.encoding import Encoding
from flexlogit.engine import separation
from flexlogit.engine.estimates import Estimates
from flexlogit.engine.families import gaussian_loglik
from flexlogit.errors import OptionError, check_choice, quoted
from flexlogit.methods.smooth.inference import infer
from flexlogit.methods.smooth.spread import is_uneven
from flexlogit.methods.smooth.variance import COV_TYPES
from flexlogit.results.base import About
from flexlogit.results.smooth import SmoothModel, SmoothSummary

_UNEVEN = (
    "The variance is not constant, so standard errors and tests are robust. "
    "cov_type='model' turns that off."
)


def analyse(
    job: Job, firth: bool = False, cov_type: str | None = None, dispersion: float | None = None
) -> SmoothModel:
    settings = {"firth": firth or None, "cov_type": cov_type, "dispersion": dispersion}
    groups = job.request.groups
    if cov_type:
        check_choice("cov_type", cov_type, COV_TYPES)
    elif groups is not None:
        cov_type = "cluster"
    if (cov_type == "cluster") != (groups is not None):
        raise OptionError(
            "cov_type='cluster' and groups=, the column that names the clusters, go together."
        )
    if firth and job.request.family == "gaussian":
        raise OptionError(
            "firth is for the binomial and poisson families; gaussian fits cannot separate."
        )
    with job.loaded() as dataset:
        return smooth_model(
            job.about("smooth", dataset, settings), dataset, firth, cov_type, dispersion
        )


def smooth_model(
    about: About,
    dataset: Dataset,
    firth: bool = False,
    cov_type: str | None = None,
    dispersion: float | None = None,
) -> SmoothModel:
    known = known_dispersion(dataset, dispersion)
    encoding, fitter, fit, notes = fit_growing(dataset, known, firth)
    likelihood, totals = fitter.likelihood, dataset.totals
    loglik, deviance = likelihood.full(fit.parameters)
    saturated = likelihood.at(fit.parameters).saturated_rows
    may_be_uneven = dataset.family.name == "gaussian" and known is None and bool(fitter.terms)
    if not cov_type and may_be_uneven and is_uneven(fitter, fit):
        cov_type = "robust"
        notes.append(_UNEVEN)
    cov_type = cov_type or "model"
    found = infer(fitter, fit, cov_type)
    if dataset.family.name == "gaussian":
        loglik = float(gaussian_loglik(deviance, totals.observations))
    summaries = [
        SmoothSummary(
            t.edf,
            t.p_value,
            t.p_nonlinear,
            t.charge,
            float(np.sqrt(fit.penalty[span.stop - 1] / (2 * totals.trials))),
        )
        for t, span in zip(found.tests, fitter.spans, strict=True)
    ]
    estimates = Estimates(
        likelihood.coefficients(fit.parameters),
        likelihood.in_coefficients(found.covariance),
        likelihood.coefficients(found.diverging),
        found.residual_df,
    )
    notes += _blind_note(encoding, found.blind, cov_type)
    model = SmoothModel(
        about=about,
        notes=[*dataset.notes, *notes, *dispersion_note(dataset, fit.scale, known)],
        response=dataset.response,
        encoding=encoding,
        estimates=estimates,
        loglik=loglik,
        training=training_rows(dataset),
        summaries=tuple(summaries),
        band_covariance=likelihood.in_coefficients(found.band_covariance),
        deviance=deviance,
        edf=float(fit.freedom.sum()),
        dispersion=float(fit.scale),
        cov_type=cov_type,
        firth=bool(firth),
    )
    model.notes.extend(_cautions(model, saturated))
    return model


def _blind_note(encoding: Encoding, blind: np.ndarray, cov_type: str) -> list[str]:
    if not blind.size:
        return []
    linear = blind[: len(encoding.names)]
    moved = separation.unbounded(encoding.to_user_units(), linear[:, linear.any(axis=0)])
    names = [name for name, is_moved in zip(encoding.names, moved, strict=True) if is_moved]
    units = "groups" if cov_type == "cluster" else "rows"
    caveat = " That is too small if a group's rows are correlated." * (cov_type == "cluster")
    return [
        f"Too few {units} decide {quoted(names) or 'the curves'} for residuals to show their "
        f"variance, so the model's own is used for that part.{caveat}"
    ]


def _cautions(model: SmoothModel, saturated: int) -> list[str]:
    notes = []
    if model.estimates.diverging.size:
        linear = model.coefficients.index[np.isinf(model.coefficients["estimate"])]
        curves = model.smooths.index[model.smooths["p_value"].isna()]
        notes += separation_note([*linear, *curves], " firth=True gives finite estimates.")
    elif (
        model.event is not None
        and saturated > 0.25 * model.n_rows
        and model.deviance < 12
        and not model.firth
    ):
        notes.append(
            f"Separation: with {quoted(model.smooths.index)} the rows are predicted all but "
            "perfectly, so the sizes of the effects mean little. firth=True restrains them."
        )
    elif saturated:
        notes.append(
            f"{saturated:,} rows are fitted at a {model.family.mean_name} of practically 0"
            f"{' or 1' * (model.family.name == 'binomial')}. The "
            "data say little about the fit there."
        )
    if model.cov_type == "cluster" and model.estimates.residual_df < 29:
        notes.append(
            f"There are only {model.estimates.residual_df + 1:.0f} groups; "
            "cluster-robust intervals tend to be too narrow below 30."
        )
    return notes
