import random

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import flexlogit as fl
from flexlogit.design.formula import read_formula, term_label


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("y ~ a*b - a", "Intercept b a:b"),
        ("y ~ (a + b + c)^2 - 1", "a b c a:b a:c b:c"),
        ("y ~ 0 + a/b", "a a:b"),
        ("y ~ a:b + b:a + -1", "a:b"),
        ("y ~ x + x^2 + np.log(z)", "Intercept x I(x^2) np.log(z)"),
        ("y ~ (a - 1)", "a"),
        ("y ~ b + ((0 + a))", "b a"),
        ("y ~ (a + b - 1)^2", "a b a:b"),
        ("y ~ (a - 1)*(b + c) - a:b - a:c", "a b c"),
        ("y ~ (a - 1) + 1", "Intercept a"),
        ("y ~ a + (b - a)", "Intercept a b"),
        ("y ~ a + b - (b - 1)", "Intercept a"),
        ("y ~ . - b", "Intercept a"),
        ("y ~ `a+b` + Q('c-d') + Sepal.Length", "Intercept a+b c-d Sepal.Length"),
    ],
)
def test_term_algebra(text, terms):
    assert [term_label(term) for term in read_formula(text, ["a", "b"]).terms] == terms.split()


@pytest.mark.parametrize(
    "terms",
    [
        "x*g",
        "g:x",
        "0 + g + x",
        "g:C(w)",
        "0 + g:C(w)",
        "site + x:site",
        "C(g, Treatment('b'))",
        "I(x**2) + np.exp(u)",
        "I(x > 0):u + u",
    ],
)
def test_codings_span_what_statsmodels_spans(data, terms):
    if "x > 0" in terms:
        theirs = smf.ols("level ~ I(1.0 * (x > 0)):u + u", data).fit()
    else:
        theirs = smf.ols(f"level ~ {terms}", data).fit()
    ours = fl.smooth(f"level ~ {terms}", data, family="gaussian")
    assert len(ours.coefficients) == len(theirs.params)
    np.testing.assert_allclose(ours.predict(data), theirs.fittedvalues, atol=1e-9)


def assert_term_is(term, values, data):
    found = fl.smooth(f"level ~ {term}", data, family="gaussian")
    expected = fl.smooth("level ~ v", data.assign(v=values), family="gaussian")
    np.testing.assert_allclose(found.coefficients, expected.coefficients)
    return found


def test_chained_comparisons(data):
    model = assert_term_is("I(0.2 < u < 0.8)", (data.u > 0.2) & (data.u < 0.8), data)
    assert model.coefficients.index[1] == "I(0.2 < u < 0.8)"
    assert_term_is("I(1 > x >= u > 0.1 | x < -1)", data.eval("1 > x >= u > 0.1 or x < -1"), data)
    with pytest.raises(fl.LimitError):
        fl.smooth("y ~ I" + "(0 < " * 25 + "x" + " < 1)" * 25, data)


def test_pi_is_settled_by_the_data_of_the_fit(data, tmp_path):
    assert_term_is("sin(2*pi*u)", np.sin(2 * np.pi * data.u), data).save(tmp_path / "number.json")
    number, named = fl.load(tmp_path / "number.json"), data.assign(pi=data.x)
    np.testing.assert_array_equal(number.predict(named), number.predict(data))
    column = assert_term_is("sin(2*pi*u)", np.sin(2 * data.x * data.u), named)
    with pytest.raises(fl.DataError, match="no column 'pi'"):
        column.predict(data)


@pytest.mark.parametrize("spelling", [None, "%Y-%m-%d", "%d.%m.%Y"])
def test_a_date_is_compared_with_a_date_in_text(data, spelling):
    days = pd.date_range("2024-01-01", periods=len(data))
    data = data.assign(day=days.strftime(spelling) if spelling else days)
    assert_term_is("I(day >= '2024-02-01')", data.index >= 31, data)
    assert_term_is("I(day != '2024-02-01')", data.index != 31, data)
    assert_term_is("I('1 Feb 2024' < day <= '2024-03-01')", data.index.isin(range(32, 61)), data)
    with pytest.raises(fl.FormulaError, match="unclear"):
        fl.smooth("y ~ I(day > '01/02/2024')", data)
    with pytest.raises(fl.FormulaError, match="column of dates"):
        fl.smooth("y ~ I(x > '2024-02-01')", data)


def test_pi_in_the_terms_of_an_option(data):
    found, expected = (
        fl.cluster(f"split ~ x + {term}", data, trials="m", k=2, shared=term).loglik
        for term in ("sin(pi*u)", f"sin({np.pi}*u)")
    )
    assert found == expected


def test_a_long_identifier_in_a_formula_keeps_its_digits(data):
    data = data.assign(id=202401010000000000 + data.index % 3)
    assert_term_is("I(id == 202401010000000001)", data.index % 3 == 1, data)
    model = fl.smooth("y ~ C(id, ref=202401010000000001)", data)
    assert [name[-2] for name in model.coefficients.index[1:]] == ["0", "2"]


def test_learned_transforms_are_replayed_not_learned_again(data):
    model = fl.smooth("level ~ scale(x) + poly(u, 3) + C(w, ref=2)", data, family="gaussian")
    np.testing.assert_allclose(model.predict(data[:3]), model.predict(data)[:3])
    plain = fl.smooth("level ~ x + u + u^2 + u^3 + C(w)", data, family="gaussian").coefficients
    assert model.coefficients.loc["scale(x)", "estimate"] == pytest.approx(
        plain.loc["x", "estimate"] * data.x.std()
    )
    assert "C(w)[T.1]" in model.coefficients.index


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').system('touch {}')",
        "open('{}', 'w')",
        "x.__class__()",
        "I([x for x in u])",
        "{{x}}",
        "I((lambda: 1)())",
    ],
)
def test_code_is_refused_and_never_run(data, tmp_path, code):
    with pytest.raises(fl.FormulaError, match="code"):
        fl.smooth("y ~ " + code.format(tmp_path / "ran"), data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "y ~ " + "(" * 500 + "x" + ")" * 500,
        "y ~ " + "x + " * 10_000 + "x",
        "y ~ " + "*".join(f"x{i}" for i in range(40)),
        "y ~ (" + "+".join(f"x{i}" for i in range(300)) + ")^9",
        "y ~ s(u, k=1000000000)",
        "y ~ " + "-" * 5000 + "x",
    ],
    ids=range(6),
)
def test_oversized_formulas_are_refused(data, text):
    with pytest.raises(fl.LimitError):
        fl.smooth(text, data)


PIECES = [
    "x",
    "u",
    "g",
    "w",
    "y",
    "site",
    "x",
    "u",
    "+",
    "+",
    "+",
    "-",
    "*",
    "/",
    ":",
    "^",
    "**",
    "(",
    ")",
    "(",
    ")",
    ",",
    "=",
    "~",
    ".",
    "0",
    "1",
    "2",
    "1e999",
    "0.5",
    "I(",
    "log(",
    "C(",
    "s(",
    "poly(",
    "scale(",
    "offset(",
    "exp(",
    "Q(",
    "k=",
    "by=",
    "lam=",
    "order=",
    "knots=",
    "ref=",
    "'all'",
    "'a'",
    "`",
    "`x`",
    '"',
    "==",
    ">",
    "&",
    "|",
    "eval(",
    "__import__(",
    "[",
    "\\",
    "\x00",
    "é",
]


def test_fuzzed_formulas_raise_only_our_errors(data):
    rng, small, fitted = random.Random(0), data[:60], 0
    templates = [
        "{}",
        "x + {}",
        "I({})",
        "s({})",
        "s(u, {})",
        "C({})",
        "poly({})",
        "g:({})",
        "offset({})",
    ]
    for _ in range(6000):
        text = "y ~ " + rng.choice(templates).format(
            " ".join(rng.choices(PIECES, k=rng.randint(1, 5)))
        )
        try:
            fl.smooth(text, small).summary()
            fitted += 1
        except fl.FlexlogitError:
            pass
    assert fitted > 100
