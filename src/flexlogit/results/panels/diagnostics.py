"""The data beside a fit, binned so that a million rows stay legible."""

from collections.abc import Sequence

import numpy as np

from flexlogit.design.encoding import Variable
from flexlogit.families import Family, Outcome
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import on_axis, thinned

Along = tuple[Variable, np.ndarray] | None


def bins(values: np.ndarray, count: int, cuts: Sequence[float] = ()) -> np.ndarray:
    """Each value's bin, of about equal sizes, with ties together. No bin straddles a cut."""
    sample = np.sort(values[thinned(values.size, 50_000)])
    edges = sample[thinned(sample.size, count + 1)[1:-1]]
    nearest = [np.argmin(np.abs(edges - each)) for each in cuts if edges.size]
    found = np.searchsorted(np.union1d(np.delete(edges, nearest), cuts), values)
    return (np.cumsum(np.bincount(found) > 0) - 1)[found]


def binned(
    family: Family, outcome: Outcome, eta: np.ndarray, where: np.ndarray
) -> tuple[np.ndarray, ...]:
    """In each bin: the fitted and observed means, and their difference's standard error."""
    mean, y = family.mean(eta), family.observed(outcome)
    errors = y - outcome.trials * mean

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(where, values * outcome.shares)

    size = total(outcome.trials)
    variance = np.ones(eta.size)
    if not family.levels:  # A row's weight is (∂ mean/∂ eta)² over its variance.
        weight = np.maximum(family.expected.rows(eta, outcome.as_repeats).weight, 1e-200)
        variance = (outcome.trials * family.mean_slopes(eta)[0]) ** 2 / weight
    if (
        family.distribution.support != "successes" or outcome.trials.max() > 1
    ):  # Pearson's dispersion.
        variance *= np.average(
            errors**2 / np.maximum(variance, 1e-12 * variance.max() + 1e-300),
            weights=outcome.shares,
        )
    fitted = total(outcome.trials * mean) / size
    observed = total(y) / size
    return fitted, observed, np.sqrt(total(variance * outcome.weights)) / size


def axis_labels(label: str) -> tuple[str, str]:
    if label.startswith("Probability of "):
        label = label.replace("Probability", "probability", 1)
    return f"Fitted {label}", f"Observed {label}"


def calibration(
    family: Family, outcome: Outcome, eta: np.ndarray, label: str, along: Along
) -> Panel:
    key = eta
    if along:  # Rows with the same fit are told apart by the variable.
        key = eta + 1e-9 * np.ptp(eta) * (along[1] - along[1].min()) / np.ptp(along[1])
    where = bins(key, int(np.clip(len(eta) // 40, 10, 30)))
    fitted, observed, _ = binned(family, outcome, eta, where)
    ends = np.array([min(fitted.min(), observed.min()), max(fitted.max(), observed.max())])
    layers = [
        Layer("line", ends, ends, "Perfect agreement", None, faint=True),
        Layer("points", fitted, observed, "Rows, binned by fit"),
    ]
    return Panel("Calibration", *axis_labels(label), layers)


def residuals(family: Family, outcome: Outcome, eta: np.ndarray, label: str, along: Along) -> Panel:
    where = bins(along[1] if along else eta, int(np.clip(np.sqrt(len(eta)), 5, 80)))
    fitted, observed, error = binned(family, outcome, eta, where)
    x, name, x_label = fitted, "fit", axis_labels(label)[0]
    if along:
        x = on_axis(np.bincount(where, along[1]) / np.bincount(where), along[0].is_date)
        name = x_label = along[0].source.label
    layers = [
        Layer("band", x, np.array([-2 * error, 2 * error]), "Within chance (2 SE)", None),
        Layer("level", x, np.zeros(1), color=None, faint=True),
        Layer("points", x, observed - fitted, f"Rows, binned by {name}"),
    ]
    return Panel("Binned residuals", x_label, "Observed less fitted", layers)
