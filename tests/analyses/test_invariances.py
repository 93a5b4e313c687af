"""What must not matter, in every verb."""

import numpy as np
import pytest

import flexlogit as fl
from flexlogit.engine import chunks
from tests import samples

ANALYSES = {
    "cluster": lambda d, **o: fl.cluster("split ~ x + u", d, trials="m", **o),
    "cluster by site": lambda d, **o: fl.cluster(
        "level ~ x + u", d, family="gaussian", groups="site", k=2, **o
    ),
    "lgc": lambda d, **o: fl.cluster("split ~ x + u", d, trials="m", criterion="lgc", k=2, **o),
    "smooth": lambda d, **o: fl.smooth("y ~ x + site + s(u)", d, **o),
    "smooth, over-dispersed": lambda d, **o: fl.smooth(
        "split ~ scale(x) + s(u)", d, trials="m", **o
    ),
    "smooth, robust": lambda d, **o: fl.smooth(
        "level ~ x + s(u)", d, family="gaussian", cov_type="robust", **o
    ),
    "kink": lambda d, **o: fl.threshold("y ~ x + site", d, at="u", **o),
    "step in counts": lambda d, **o: fl.threshold(
        "count ~ x", d, at="u", shape="step", family="poisson", offset="o", **o
    ),
    "step in means": lambda d, **o: fl.threshold(
        "o ~ 1", d, at="u", shape="step", family="gaussian", **o
    ),
    "step in 0/1": lambda d, **o: fl.threshold("hidden ~ 1", d, at="u", shape="step", **o),
    "step in few events": lambda d, **o: fl.threshold(
        "I(o > 0.5) ~ x", d, at="u", shape="step", **o
    ),
    "plateau": lambda d, **o: fl.threshold(
        "o ~ x", d, at="u", shape="plateau", family="gaussian", **o
    ),
}


def figures(model):
    """Those that do not depend on units."""
    table = model.coefficients.drop(index="Intercept", level=1 if hasattr(model, "k") else None)
    found = [[model.loglik]]
    if "lgc" in getattr(model, "selection", ()):  # A partition has no standard errors.
        found += [model.proportions, table["estimate"].loc[0] / table["estimate"].loc[1]]
    else:
        found += [table["p_value"], table["estimate"] / table["std_error"]]
    if hasattr(model, "smooths"):
        found.append(model.smooths.to_numpy().ravel())
    if hasattr(model, "p_value"):
        found.append([model.p_value])
    found = np.concatenate(found)
    assert np.isfinite(found).all()  # NaN would equal NaN in the comparisons.
    return found


@pytest.fixture
def tied(data):
    return data.assign(u=data.u.round(2))


@pytest.mark.parametrize("name", ANALYSES)
def test_row_order(tied, name):
    expected, found = ANALYSES[name](tied), ANALYSES[name](tied.sample(frac=1, random_state=0))
    np.testing.assert_allclose(figures(found), figures(expected), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ANALYSES)
def test_units(tied, name):
    expected, found = (
        ANALYSES[name](tied),
        ANALYSES[name](tied.assign(x=tied.x * 1e-7 + 1e-5, u=tied.u * 1e9 + 1e10)),
    )
    np.testing.assert_allclose(figures(found), figures(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ANALYSES)
def test_frequency_weights_equal_repeated_rows(tied, name):
    tied.loc[:9, "w"] = 0
    expected, found = (
        ANALYSES[name](tied.loc[tied.index.repeat(tied.w)]),
        ANALYSES[name](tied, freq_weights="w"),
    )
    np.testing.assert_allclose(figures(found), figures(expected), rtol=1e-5, atol=1e-7)
    samples.assert_same_table(found.coefficients, expected.coefficients, 1e-5)
    assert found.n_rows == expected.n_rows


@pytest.mark.parametrize("name", ["cluster", "smooth", "kink", "step in counts", "step in means"])
def test_threads_change_no_digit(name):
    large = samples.mixed(40_000 if name != "step in means" else 3_000)
    assert ANALYSES[name](large, n_jobs=1).to_json() == ANALYSES[name](large, n_jobs=3).to_json()


@pytest.mark.parametrize("name", ["kink", "step in counts", "plateau"])
def test_chunks_made_anew_in_each_pass_change_no_digit(name, monkeypatch):
    large = samples.mixed(40_000)
    held = ANALYSES[name](large)
    monkeypatch.setattr(chunks, "_FEW_CHUNKS", 0)
    assert ANALYSES[name](large).to_json() == held.to_json()


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_units_of_a_gaussian_outcome(data, scale):
    for fit in (
        lambda d: fl.smooth("level ~ x + s(u)", d, family="gaussian"),
        lambda d: fl.threshold("level ~ x", d, at="u", family="gaussian"),
        lambda d: fl.cluster("I(level * (1 + 3 * hidden)) ~ x", d, family="gaussian", k=2),
    ):
        found, expected = fit(data.assign(level=data.level * scale)), fit(data)
        np.testing.assert_allclose(figures(found)[1:], figures(expected)[1:], rtol=1e-3, atol=1e-6)
