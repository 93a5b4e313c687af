"""The data beside a fit, binned so that a million rows stay legible."""

import numpy as np

from flexlogit.families import Family, Outcome
from flexlogit.report.document import Layer, Panel
from flexlogit.results.axes import thinned


def bins(values: np.ndarray, count: int, edge: float | None = None) -> np.ndarray:
    """Each value's bin, of about equal sizes, with ties together. No bin straddles `edge`."""
    sample = np.sort(values[thinned(values.size, 50_000)])
    edges = sample[thinned(sample.size, count + 1)[1:-1]]
    if edge is not None and edges.size:
        edges[np.argmin(np.abs(edges - edge))] = edge
    found = np.searchsorted(np.unique(edges), values)
    return (np.cumsum(np.bincount(found) > 0) - 1)[found]


def _binned(
    family: Family, outcome: Outcome, eta: np.ndarray, count: int
) -> tuple[np.ndarray, ...]:
    """By fitted value: the fitted and observed means, and their difference's standard error."""
    mean, y = family.mean(eta), family.observed(outcome)
    where, errors = bins(eta, count), y - outcome.trials * mean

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


def _axis_labels(label: str) -> tuple[str, str]:
    if label.startswith("Probability of "):
        label = label.replace("Probability", "probability", 1)
    return f"Fitted {label}", f"Observed {label}"


def calibration(family: Family, outcome: Outcome, eta: np.ndarray, label: str) -> Panel:
    fitted, observed, _ = _binned(family, outcome, eta, int(np.clip(len(eta) // 40, 10, 30)))
    ends = np.array([min(fitted.min(), observed.min()), max(fitted.max(), observed.max())])
    layers = [
        Layer("line", ends, ends, "Perfect agreement", None, faint=True),
        Layer("points", fitted, observed, "Rows, binned by fit"),
    ]
    return Panel("Calibration", *_axis_labels(label), layers)


def residuals(family: Family, outcome: Outcome, eta: np.ndarray, label: str) -> Panel:
    fitted, observed, error = _binned(family, outcome, eta, int(np.clip(np.sqrt(len(eta)), 5, 80)))
    layers = [
        Layer("band", fitted, np.array([-2 * error, 2 * error]), "Within chance (2 SE)", None),
        Layer("level", fitted, np.zeros(1), color=None, faint=True),
        Layer("points", fitted, observed - fitted, "Rows, binned by fit"),
    ]
    return Panel("Binned residuals", _axis_labels(label)[0], "Observed less fitted", layers)
