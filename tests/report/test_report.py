import base64
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import pyplot
from playwright.sync_api import sync_playwright

import flexlogit as fl

NAMES = {"x": "$x^$", "u": "<script>alert(1)</script>"}
LEVELS = {"a": "=1+1", "b": "[bold]b\x1b[31m", "c": "<img src=x onerror=alert(1)>"}


@pytest.fixture
def hostile(data):
    table = data.assign(g=data.g.map(LEVELS)).rename(columns=NAMES)
    return fl.smooth(f"y ~ s(`{NAMES['x']}`) + s(`{NAMES['u']}`, by=g)", table)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_every_plot_draws_on_given_axes(models, data):
    results = [
        *models.values(),
        fl.change_test("y ~ 1", data, at="u"),
        fl.explore("y ~ x + u", data),
        fl.cluster("split ~ g", data, trials="m", k=2),
        fl.cluster("split ~ 1", data, trials="m", k=2),
    ]
    for result in results:
        for kind in result.plot_kinds:
            figure, ax = pyplot.subplots()
            assert result.plot(kind, ax) is ax
            assert ax.has_data() and (ax.get_ylabel() or kind == "forest")
            figure.canvas.draw()
            pyplot.close(figure)


def test_the_drawn_curve_is_the_table(data):
    model = fl.smooth("y ~ x + s(u)", data)
    ax = model.plot(reference=0.25)
    curve = model.curve(reference=0.25)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), curve[["u", "estimate"]])
    assert ax.get_xlabel() == "u"
    assert ax.get_ylabel() == "Odds ratio against u = 0.25"
    assert ax.get_yscale() == "log"


def test_names_stay_text_in_plots_and_summaries(hostile):
    ax = hostile.plot()[0]
    ax.figure.canvas.draw()  # As mathematics, $x^$ would be a syntax error.
    assert ax.get_xlabel() == r"\$x^\$"
    assert "[bold]b\\x1b[31m" in hostile.summary()
    assert "<script>" not in hostile._repr_html_()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_report_in_a_browser(hostile, tmp_path):
    path = tmp_path / "report.html"
    hostile.report(path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        text = page.inner_text("body")
        version = f"flexlogit {fl.__version__} with seed 0"
        for expected in (*NAMES.values(), LEVELS["a"], LEVELS["c"], version):
            assert expected in text
        assert page.locator("script").count() == 0
        loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert loaded == [True] * 8
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()


@pytest.mark.filterwarnings("error")
def test_names_that_matplotlib_cannot_draw_are_left_to_the_browser(data):
    name = "年齢 <b> $x$"
    page = fl.smooth(f"y ~ s(`{name}`)", data.rename(columns={"u": name})).report()
    kind, content = re.search(r'src="data:([^;]*);base64,([^"]*)', page).groups()
    assert kind == "image/svg+xml"
    assert name in ElementTree.fromstring(base64.b64decode(content)).itertext()


def test_a_ratio_for_a_small_unit_keeps_its_digits(data):
    model = fl.smooth("y ~ x", data.assign(x=data.x * 5000))
    low, high = model.ratios().loc["x", ["ci_low", "ci_high"]]
    assert f"{low:.5f} to {high:.5f}" in model.summary()


def test_a_steps_headline_says_where_other_terms_are_held(data):
    alone, adjusted = (
        " ".join(fl.threshold(formula, data, at="u", shape="step", breaks=1).summary().split())
        for formula in ("y ~ 1", "y ~ x")
    )
    assert "typical values" in adjusted
    assert "typical values" not in alone
