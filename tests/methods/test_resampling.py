"""The compiled resampling loops, against the same sums with every column written out."""

import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from flexlogit.analyses.change.problem import loaded_problem
from flexlogit.methods.change.bootstrap import ScoreBootstrap
from flexlogit.methods.change.contrasts import Contrasts
from flexlogit.methods.change.freedman_lane import FreedmanLane
from flexlogit.methods.change.permutations import random_orders
from flexlogit.methods.change.shapes import Change
from flexlogit.options import ChangeOptions

SHAPES = ["step", "segmented", "step_slope"]


def written_out(data, formula, family, shape):
    """The contrasts, the null's columns, and the change's columns in rows."""
    with loaded_problem(
        ChangeOptions(formula, data, "u", family=family, shape=shape, trim=0.1)
    ) as problem:
        contrasts = Contrasts(problem.null, problem.shape)
    by_stop = [
        problem.shape.columns(problem.series.carried, [Change(stop)]) for stop in contrasts.stops
    ]
    changes = np.concatenate(np.swapaxes(by_stop, 0, 1))
    return contrasts, contrasts.null_columns(np.arange(len(data))).T, changes


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("formula", ["level ~ x", "level ~ x + g + site + o + m + w"])
def test_shuffled_scores_equal_those_of_written_out_columns(data, formula, shape):
    contrasts, x, changes = written_out(data, formula, "gaussian", shape)
    shuffling = FreedmanLane(contrasts, np.random.default_rng(0), None)
    scores, variances, pairs = shuffling.scores(np.random.default_rng(1), 5)

    leftover = np.eye(len(data)) - x @ np.linalg.pinv(x)
    columns = changes @ leftover
    order = random_orders(np.random.default_rng(1), 1, len(data))[0]
    errors = (shuffling.deck[order, :5].T * shuffling.spread) @ leftover
    np.testing.assert_allclose(scores, errors @ columns.T, atol=1e-9)
    np.testing.assert_allclose(variances, errors**2 @ columns.T**2, rtol=1e-8)
    if shape == "step_slope":
        expected = errors**2 @ np.multiply(*np.split(columns, 2)).T
        np.testing.assert_allclose(pairs, expected, atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x + g", "binomial"), ("count ~ x + offset(o)", "poisson")]
)
def test_redrawn_scores_equal_those_of_exact_refits(data, formula, family, shape):
    contrasts, x, changes = written_out(data, formula, family, shape)
    bootstrap = ScoreBootstrap(contrasts)
    scores, variances, pairs = bootstrap.scores(np.random.default_rng(1), 35)
    outcomes = bootstrap.outcomes(np.random.default_rng(1), 35)

    assert (outcomes.sum(axis=0) == contrasts.series.outcome.y.sum()).all()
    theirs = sm.families.Binomial() if family == "binomial" else sm.families.Poisson()
    for draw in (0, 31, 32, 34):
        y = outcomes[:, draw]
        mean = sm.GLM(y, x, theirs, offset=bootstrap.offset).fit().mu
        weight = theirs.variance(mean)
        columns = changes - changes * weight @ x @ np.linalg.solve(x.T * weight @ x, x.T)
        sd = np.sqrt(columns**2 @ weight)
        np.testing.assert_allclose(scores[draw] / sd, changes @ (y - mean) / sd, atol=1e-4)
        np.testing.assert_allclose(variances[draw], sd**2, rtol=2e-3)
        if shape == "step_slope":
            scale = np.multiply(*np.split(sd, 2))
            expected = np.multiply(*np.split(columns, 2)) @ weight
            np.testing.assert_allclose(pairs[draw] / scale, expected / scale, atol=2e-3)


def test_every_order_is_equally_likely():
    orders = random_orders(np.random.default_rng(0), 24_000, 4)
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert distinct.tolist() == [list(each) for each in itertools.permutations(range(4))]
    assert stats.chisquare(counts).pvalue > 0.01
