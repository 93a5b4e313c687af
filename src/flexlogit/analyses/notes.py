"""What a user must know about a fit, whichever verb made it."""

from collections.abc import Sequence

import numpy as np

from flexlogit.design.encoding import Encoding
from flexlogit.errors import quoted
from flexlogit.fitting import separation
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.mixed.marginal import Marginal
from flexlogit.fitting.rows import on_boundary
from flexlogit.inference.variance import Variance

_PERFECT = 4.0  # A deviance that a few rows on the dividing line would leave.


def separation_note(names: Sequence[str], has_firth: bool, where: str = "") -> list[str]:
    if not names:
        return []
    if has_firth:
        return [
            f"Separation{where}: some rows are predicted perfectly, so the likelihood alone gives "
            f"no finite estimate for {quoted(names)}. Firth's penalty does, and was used; "
            "firth=False leaves it out."
        ]
    return [
        f"Separation{where}: some rows are predicted perfectly, so there is no finite estimate, "
        f"standard error or p-value for {quoted(names)}."
    ]


def untested_note(labels: Sequence[str]) -> list[str]:
    return [f"Too few distinct values are left to test {quoted(labels)} in full."] * bool(labels)


def _names(fit: Fit, encoding: Encoding, directions: np.ndarray) -> list[str]:
    """Of the terms that move along any of the directions. Any change's columns come first."""
    own, linear = len(fit.terms.names) - len(encoding.names), len(fit.terms.names)
    contrasts = np.eye(linear, len(directions))
    contrasts[own:, own:linear] = encoding.to_user_units()
    moved = separation.unbounded(contrasts, directions)
    names = [name for name, is_moved in zip(fit.terms.names, moved, strict=True) if is_moved]
    for span in fit.terms.spans:
        if separation.unbounded(np.eye(len(directions))[span.whole], directions).any():
            names.append(span.smooth.label)
    return list(dict.fromkeys(names))


def fit_notes(variance: Variance, encoding: Encoding) -> list[str]:
    fit, family = variance.fit, variance.fit.family
    plain, notes = fit.without_firth or fit, _dispersion_notes(variance)
    if plain.diverging.size:
        notes += separation_note(_names(plain, encoding, plain.diverging), plain is not fit)
    elif fit.terms.spans and fit.sweep.saturated_rows and fit.loglik_and_deviance[1] < _PERFECT:
        curves = quoted(span.smooth.label for span in fit.terms.spans)
        notes.append(
            f"Separation: the rows are predicted perfectly, and only the smoothing of {curves} "
            "keeps the estimates finite."
        )
    elif saturated := fit.sweep.saturated_rows:
        mean = "probability" if family.levels else family.mean_name
        notes.append(
            f"{saturated:,} rows are fitted at a {mean} of practically 0"
            f"{' or 1' * (family.distribution.means[1] == 1)}. The data say little about the fit "
            "there."
        )
    if fit.is_exact:
        notes.append(
            "The fit is exact: the terms determine the outcome, up to rounding. Standard errors "
            "and p-values reflect only that rounding."
        )
    if family.is_bounded and not family.has_scale:
        count = fit.rows.total(on_boundary, family, fit.coefficients)
        notes += [
            f"The maximum is on the boundary: {count:,.0f} of the rows are fitted at the very end "
            f"of a {family.mean_name}'s range. Intervals are approximate, and predictions stop "
            "there."
        ] * bool(count)
    if widened := [fit.terms.names[each] for each in variance.checked.widened]:
        notes.append(
            f"Too few events decide {quoted(widened)} for the usual standard error, which claims "
            "far more than the likelihood does. It was widened; cov_type='model' leaves that out."
        )
    if variance.blind.size:
        is_grouped = variance.is_by_unit
        notes.append(
            f"Too few {'groups' if is_grouped else 'rows'} decide "
            f"{quoted(_names(fit, encoding, variance.blind))} for residuals to show their "
            "variance, so the model's own is used for that part."
            + " That is too small if a group's rows are correlated."
            * is_grouped
        )
    if variance.cov_type == "cluster" and variance.residual_df < 29:
        notes.append(
            f"There are only {variance.residual_df + 1:.0f} groups; "
            "with cov_type='cluster' intervals tend to be too narrow below 30."
        )
    return notes


def shown_dispersion(fit: Fit) -> float:
    if isinstance(fit.likelihood, Marginal):
        return fit.scale / fit.likelihood.parts.precision
    return float((fit.unweighted or fit).scale)


def _dispersion_notes(variance: Variance) -> list[str]:
    fit = variance.fit
    if fit.known and fit.departs and not variance.is_family:
        return [
            f"The {fit.family.link_name} link puts some rows far on the wrong side, so the scores "
            f"vary {fit.scale:.2f} times as much as it implies. Intervals and p-values allow for "
            "that. The logit link is less swayed by such rows."
        ]
    is_tempered = fit.dependence.random and fit.unweighted is not None
    if not is_tempered and (fit.dispersion is None or not fit.departs):
        return []
    factor = shown_dispersion(fit)
    note = (
        f"The counts are {'over' if factor > 1 else 'under'}-dispersed, varying {factor:.2f} times "
        f"as much as the {fit.family.title} family allows. Intervals and p-values allow for that."
    )
    if fit.weighting is not None:
        note += " Rows differ widely in size, so each is weighted by its fitted variance."
    return [note]
