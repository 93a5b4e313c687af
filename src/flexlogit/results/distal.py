"""Clusters compared on a variable that is not in the model.

Sorting units by their likeliest cluster would blur the differences. But a unit's expected value is
Σ w μ, with w its posterior probabilities, so regressing on those gives each cluster's mean μ. That
is the method of Bolck, Croon and Hagenaars (2004), with proportional assignment.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.design.expressions import evaluate
from flexlogit.design.formula import Input
from flexlogit.design.scenario import as_series
from flexlogit.design.syntax import Name
from flexlogit.errors import DataError
from flexlogit.results.estimates import COLUMNS
from flexlogit.results.mixture import MixtureModel
from flexlogit.tables.columns import Labels
from flexlogit.tables.files import open_table
from flexlogit.tables.table import ReadOptions


def by_cluster(model: MixtureModel, column: str, data: Any, reading: ReadOptions) -> pd.DataFrame:
    source = Input.of(Name(column))
    table = open_table(data, model.wanted([*model._observed(model.response), source]), reading)
    response = model._response_in(table)
    frame = response.informative(model._frame(table, model._observed(response), {}))
    found = evaluate(Name(column), table, "any")
    found = found if frame.kept is None else found.take(frame.kept)
    cells = pd.Series(as_series(found) if isinstance(found, Labels) else found.values)
    (units, owners), chances = model._units(frame, response), model._posterior(frame, response)
    by_unit = cells.groupby(np.arange(len(units))[owners], observed=True)
    if (by_unit.nunique() > 1).any():
        raise DataError(f"A group has one cluster, so {column!r} must be constant within each.")
    cells, rows = by_unit.first(), np.zeros(len(units), dtype=np.int64)
    rows[owners] = np.arange(len(frame))
    outcome, kept = (
        response.read(frame).take(rows),
        cells.notna().to_numpy() & (units.sizes > 0),
    )
    repeats = np.ones(len(units)) if model.groups else outcome.counts
    arguments = repeats[kept], outcome.weights[kept], model.about.level
    if not isinstance(found, Labels):
        return compared(chances[rows[kept]], cells[kept].to_numpy(), *arguments)
    tables = {
        level: compared(chances[rows[kept]], (cells[kept] == level).to_numpy(float), *arguments)
        for level in cells[kept].cat.remove_unused_categories().cat.categories
    }
    return pd.concat(tables, names=[column])


def compared(
    chances: np.ndarray, values: np.ndarray, repeats: np.ndarray, weights: np.ndarray, level: float
) -> pd.DataFrame:
    """With HC3 errors. `p_value` is that of the same mean in all clusters."""
    weighted, k = chances.T * weights, chances.shape[1]
    gram, df = weighted * repeats @ chances, repeats.sum() - k
    if df < 1 or np.linalg.cond(gram) > 1e10:
        raise DataError("Some cluster has too few units with a value to compare.")
    loadings = np.linalg.solve(gram, weighted)
    means = loadings @ (repeats * values)
    rest = np.maximum(1 - np.einsum("ij,ji->j", loadings, chances), 1e-3)
    influence = loadings * (values - chances @ means) / rest
    covariance = influence * repeats @ influence.T
    # A cluster that few units decide has few degrees of freedom.
    own_df = np.clip(((loadings**2) @ repeats) ** 2 / ((loadings**4) @ repeats), 1.0, df)
    differences = np.diff(np.eye(k), axis=0)
    gaps = differences @ means
    wald = gaps @ np.linalg.pinv(differences @ covariance @ differences.T) @ gaps
    p_value = special.fdtrc(k - 1, k / np.mean(1 / own_df), wald / (k - 1))
    error = np.sqrt(np.diag(covariance))
    margin = special.stdtrit(own_df, (1 + level) / 2) * error
    cells = np.column_stack([means, error, means - margin, means + margin, np.full(k, p_value)])
    return pd.DataFrame(cells, pd.RangeIndex(k, name="cluster"), COLUMNS)
