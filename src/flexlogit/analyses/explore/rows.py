"""Single rows that decide a result, and outcomes that want a logarithm."""

from dataclasses import replace

import numpy as np

from flexlogit.analyses.smooth import smooth_model
from flexlogit.design.dataset import Dataset
from flexlogit.design.formula import Formula
from flexlogit.engine.chunks import Chunks
from flexlogit.engine.matrix import Matrix
from flexlogit.fitting.estimation import LIKELIHOODS
from flexlogit.fitting.rows import Rows
from flexlogit.options import ExploreOptions, SmoothOptions
from flexlogit.results.model import Model
from flexlogit.tables.columns import Numbers

_SUSPECT = 0.2  # One row's share of a finding's score.
_LOG_GAIN = 0.1  # Twice the log-likelihood, for each row.


def link(model: Model, dataset: Dataset) -> np.ndarray:
    """Within the range that matters."""
    eta = model.link_at(dataset.frames.items[0])
    return np.clip(eta, -25, 25) if dataset.family.can_separate else eta


def _terms(model: Model, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    frame, eta, family = dataset.frames.items[0], link(model, dataset), dataset.family
    outcome = dataset.response.read(frame)
    if not family.is_relative:
        return model.fitted_family().expected.rows(eta, outcome)[1:]
    rows = Rows(
        Matrix.of(np.ones((1, eta.size))), replace(outcome, offset=eta), dataset.sample(frame)
    )
    likelihood = LIKELIHOODS[family.distribution.compared](Chunks([rows]), family)
    return likelihood.conditional(np.zeros(1)).items[0].terms(family, np.zeros(1))[1:]


def suspect(model: Model, base: Model, dataset: Dataset) -> int | None:
    """The row that pulls most toward `model`, if it pulls much."""
    counts = dataset.response.read(dataset.frames.items[0]).counts
    pulls = _terms(base, dataset)[0] * (link(model, dataset) - link(base, dataset))
    row = int(np.argmax(pulls))
    return row if pulls[row] > _SUSPECT * pulls @ counts and counts[row] == 1 else None


def without(dataset: Dataset, row: int) -> Dataset:
    frame, totals = dataset.frames.items[0], dataset.totals
    return replace(
        dataset,
        frames=Chunks([frame.take(np.delete(np.arange(len(frame)), row))]),
        totals=totals._replace(rows=totals.rows - 1, observations=totals.observations - 1),
    )


def named(dataset: Dataset, row: int) -> str:
    frame, outcome = dataset.frames.items[0], dataset.response.outcome
    column = frame.columns[outcome]
    value = f" ({outcome.label} = {column.values[row]:g})" if isinstance(column, Numbers) else ""
    return frame.where(row) + value


def influential(plain: Model, dataset: Dataset) -> tuple[int, float] | None:
    """Cook's (1977) distance is above 1 if a row moves the estimates out of their 50% region."""
    if dataset.family.is_relative:
        return None
    frame, (residual, weight) = dataset.frames.items[0], _terms(plain, dataset)
    matrix, counts = plain.encoding.encode(frame), dataset.response.read(frame).counts
    leverage = weight * matrix.variances(np.linalg.pinv(matrix.gram(weight * counts)))
    squares, size = residual**2 / np.maximum(weight, 1e-100), plain.encoding.width
    scale = squares @ counts / max(counts.sum() - size, 1.0)
    scale = scale if plain.family.has_scale else max(scale, 1.0)
    distance = squares * leverage / (size * scale * np.maximum(1 - leverage, 1e-3) ** 2 + 1e-300)
    row = int(np.argmax(distance * (counts == 1) * (leverage < 0.999)))
    is_far = distance[row] > 1 and counts[row] == 1 and leverage[row] < 0.999
    return (row, float(distance[row])) if is_far and not dataset.random else None


def log_jacobian(dataset: Dataset) -> float:
    """What the log-likelihood of log y has over that of y."""
    outcome = dataset.response.read(dataset.frames.items[0])
    return float(outcome.shares @ np.log(outcome.y))


def wants_log(options: ExploreOptions, dataset: Dataset, formula: Formula) -> bool:
    """Whether the errors are skewed, and far likelier as normal ones of the logarithm.

    The largest residual is left out, so that one wild value cannot decide.
    """
    frame, response = dataset.frames.items[0], dataset.response
    outcome = response.read(frame)
    if not dataset.family.is_least_squares or outcome.y.min() <= 0 or response.offsets:
        return False
    logged = replace(frame, columns=frame.columns | {response.outcome: Numbers(np.log(outcome.y))})
    errors = []
    for rows in (frame, logged):
        changed = replace(dataset, formula=formula, frames=Chunks([rows]))
        model = smooth_model(options.turned(SmoothOptions), changed, tests_curves=False)
        errors.append(response.read(rows).y - model.link_at(rows))
        worst = np.argmax(np.abs(errors[0]))
        shares = outcome.shares * (1 - (np.arange(len(frame)) == worst) / outcome.counts)
        second, third = (np.average(errors[0] ** power, weights=shares) for power in (2, 3))
        if not third > 0.5 * second**1.5:
            return False
    narrower = np.log(second / np.average(errors[1] ** 2, weights=shares))
    gain = narrower - 2 * np.average(np.log(outcome.y), weights=shares)
    return bool(gain > max(_LOG_GAIN, 10 / dataset.totals.observations))
