import random

import numpy as np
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
