import numpy as np
import pytest
from scipy import special, stats

from flexlogit.engine import newton, parallel
from flexlogit.engine.matrix import Matrix, Pieces
from flexlogit.families import Family, Outcome


def test_binomial_rows_keep_their_digits_at_the_extremes():
    eta = np.concatenate([np.linspace(-250, 250, 2001), [-1e-12, 1e-12]])
    y, trials = np.resize([0.0, 3.0, 7.0], eta.size), np.full(eta.size, 7.0)
    loglik, residual, weight = Family.of("binomial").rows(eta, Outcome.of(y, trials=trials))
    p, q = special.expit(eta), special.expit(-eta)
    np.testing.assert_allclose(
        loglik, y * special.log_expit(eta) + (7 - y) * special.log_expit(-eta), rtol=2e-15
    )
    np.testing.assert_allclose(residual, y * q - (7 - y) * p, rtol=1e-13)
    np.testing.assert_allclose(weight, 7 * p * q, rtol=3e-15)


def test_poisson_rows_with_their_constant_are_the_density():
    eta, outcome = np.linspace(-5, 5, 50), Outcome.of(np.arange(50.0))
    family = Family.of("poisson")
    found = family.rows(eta, outcome).loglik.sum() + family.distribution.constant(outcome)
    assert found == pytest.approx(stats.poisson.logpmf(outcome.y, np.exp(eta)).sum(), rel=1e-13)


@pytest.mark.parametrize(("dense", "lanes", "rows"), [(0, 4, 5), (3, 4, 700), (9, 8, 1025)])
def test_banded_products_equal_the_written_out_ones(dense, lanes, rows):
    rng, cells = np.random.default_rng(0), 6
    width = dense + 2 * (cells + lanes - 1)
    first = dense + np.concatenate([np.arange(cells), cells + lanes - 1 + np.arange(cells)])
    pieces = Pieces(first, rng.normal(size=(2 * cells, 3, lanes)), width)
    where = (rng.integers(cells, size=(2, rows)) + np.array([[0], [cells]])).astype(np.int32)
    matrix = Matrix(
        rng.normal(size=(dense, rows)),
        where,
        rng.random((2, rows)),
        rng.normal(size=(2, rows)),
        pieces,
    )
    full = np.zeros((rows, width))
    full[:, :dense] = matrix.dense.T
    for band, row in np.ndindex(2, rows):
        cell = where[band, row]
        values = matrix.positions[band, row] ** np.arange(3) @ pieces.polynomials[cell]
        full[row, first[cell] : first[cell] + lanes] = values * matrix.factors[band, row]
    weights, coefficients = rng.random(rows), rng.normal(size=width)
    gram, sums = matrix.cross(weights, weights**2)
    np.testing.assert_allclose(gram, full.T * weights @ full, atol=1e-9)
    np.testing.assert_allclose(sums, weights**2 @ full, atol=1e-9)
    np.testing.assert_allclose(matrix.times(coefficients), full @ coefficients, atol=1e-11)
    np.testing.assert_allclose(matrix.variances(gram), np.diag(full @ gram @ full.T), rtol=1e-9)
    np.testing.assert_allclose(matrix.to_dense(), full.T, atol=1e-12)


def test_solver_climbs_from_where_the_hessian_is_indefinite():
    def rosenbrock(points, _starts):
        x, y = points.T
        gradient = np.column_stack([2 * (1 - x) + 400 * x * (y - x**2), -200 * (y - x**2)])
        information = np.array(
            [[2 - 400 * y + 1200 * x**2, -400 * x], [-400 * x, 200 + 0 * x]]
        ).T.copy()
        metric = np.tile(np.eye(2), (len(x), 1, 1))
        return newton.Evaluation(
            -((1 - x) ** 2) - 100 * (y - x**2) ** 2, gradient, information, metric
        )

    ascent = newton.maximize(rosenbrock, np.array([[-1.2, 1], [0, 3], [5, -5]]), tolerance=1e-16)
    assert ascent.converged.all()
    np.testing.assert_allclose(ascent.points, 1, atol=1e-6)


def test_nested_parallel_work_keeps_its_order_and_does_not_deadlock():
    with parallel.using(2):
        found = list(
            parallel.in_order(lambda i: list(parallel.in_order(abs, [-i, i + 1])), range(20))
        )
    assert found == [[i, i + 1] for i in range(20)]
