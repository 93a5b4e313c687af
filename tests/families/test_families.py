"""Every distribution with every link: against SciPy's densities, and by numerical derivatives."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from flexlogit.families import DISTRIBUTIONS, LINKS, Family, Outcome

PAIRS = [
    (d.name, k.name)
    for d in DISTRIBUTIONS.values()
    for k in LINKS.values()
    if d.takes(k) and d.is_offered
]
INVERSES = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": np.positive,
}
DENSITIES = {
    "binomial": lambda y, m, mu, _: stats.binom.logpmf(y, m, mu),
    "beta_binomial": lambda y, m, mu, s: stats.betabinom.logpmf(y, m, mu / s**2, (1 - mu) / s**2),
    "poisson": lambda y, m, mu, _: stats.poisson.logpmf(y, mu),
    "negative_binomial": lambda y, m, mu, s: stats.nbinom.logpmf(y, s**-2, 1 / (1 + mu * s**2)),
    "gaussian": lambda y, m, mu, a: stats.norm.logpdf(y, mu, np.exp(a)),
    "gamma": lambda y, m, mu, a: stats.gamma.logpdf(y, np.exp(-2 * a), scale=mu * np.exp(2 * a)),
}


def drawn(name, link, n=700, extra=0.3):
    rng, family = np.random.default_rng(0), Family.of(name, link)
    if name == "ordinal":
        family = replace(family, levels=(1, 2, 3, 4, 5), extras=(0.5, 0.9, 1.8))
        eta = rng.normal(1, 0.7, n)
    else:
        family = family.with_extras(np.full(family.extra_count, extra))
        is_chance = family.distribution.means[1] == 1
        eta = family.eta(rng.uniform(0.05, 0.9, n) if is_chance else rng.uniform(0.5, 40, n))
    trials = (
        rng.integers(1, 60, n) * 1.0 if "binomial" in name and "neg" not in name else np.ones(n)
    )
    return family, eta, Outcome.of(family.draw(rng, eta, trials), trials=trials)


@pytest.mark.parametrize(("name", "link"), PAIRS)
@pytest.mark.parametrize("extra", [0.02, 0.3, 1.5])
def test_rows_with_their_constant_are_the_density(name, link, extra):
    family, eta, outcome = drawn(name, link, extra=extra)
    if name == "ordinal":
        cuts, y = np.array([-np.inf, 0, *family.extras, np.inf]), outcome.y.astype(int)
        expected = np.log(INVERSES[link](cuts[y + 1] - eta) - INVERSES[link](cuts[y] - eta))
    else:
        expected = DENSITIES[name](outcome.y, outcome.trials, INVERSES[link](eta), extra)
    found = family.rows(eta, outcome).loglik.sum() + family.distribution.constant(outcome)
    assert found == pytest.approx(expected.sum(), rel=1e-10)


@pytest.mark.parametrize(("name", "link"), PAIRS)
def test_derivatives_in_eta(name, link):
    family, eta, outcome = drawn(name, link)
    (low, low_score, _), (high, high_score, _) = (
        family.rows(eta + step, outcome) for step in (-1e-6, 1e-6)
    )
    _, score, weight = family.rows(eta, outcome)
    np.testing.assert_allclose(score, (high - low) / 2e-6, rtol=1e-5, atol=1e-5)
    curvature = (low_score - high_score) / 2e-6
    is_concave = curvature > 0.011 * score**2
    assert is_concave.mean() > 0.4
    np.testing.assert_allclose(weight[is_concave], curvature[is_concave], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "link"), PAIRS)
def test_the_score_has_mean_zero_and_the_weight_for_its_variance(name, link):
    family, eta, outcome = drawn(name, link, 200_000)
    _, score, weight = family.expected.rows(eta, outcome)
    assert abs(score.sum()) < 4 * np.sqrt(weight.sum())
    assert (score @ score) / weight.sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("name", "link"), [each for each in PAIRS if DISTRIBUTIONS[each[0]].extra_count(5)]
)
def test_derivatives_in_the_extra_parameters(name, link):
    family, eta, outcome = drawn(name, link)
    shares = np.random.default_rng(1).random(eta.size)
    found = family.extra_rows(eta, outcome, shares)
    for j, nudge in enumerate(1e-5 * np.eye(family.extra_count)):
        low, high = (family.with_extras(family.extras + each) for each in (-nudge, nudge))
        change = (np.array(high.rows(eta, outcome)) - low.rows(eta, outcome)) / 2e-5
        np.testing.assert_allclose(found.scores[j], change[0], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(found.across[j], -change[1], rtol=1e-4, atol=1e-4)
        bend = low.extra_rows(eta, outcome, shares)[0] - high.extra_rows(eta, outcome, shares)[0]
        np.testing.assert_allclose(found.information[j], bend @ shares / 2e-5, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("link", LINKS)
def test_inverse_links_keep_their_digits_in_the_tails(link):
    family = Family.of("binomial", link)
    eta = np.linspace(-20, 3 if link in ("logit", "probit", "cloglog") else 0, 4001)
    np.testing.assert_allclose(family.inverse(eta)[0], INVERSES[link](eta), rtol=1e-12)


@pytest.mark.parametrize("name", ["negative_binomial", "beta_binomial"])
def test_no_over_dispersion_is_the_plain_distribution(name):
    family, eta, outcome = drawn(name, None)
    plain = Family.of("poisson" if "neg" in name else "binomial").rows(eta, outcome)
    np.testing.assert_allclose(family.with_extras(np.zeros(1)).rows(eta, outcome), plain, atol=1e-9)
