"""The studies' own judgement: it must pass the product, and fail a faulty one."""

import math
import pickle
from functools import cache
from types import SimpleNamespace

import pytest

import flexlogit as fl
from flexlogit import api
from studies import __main__ as command
from studies.bounds import COVERAGE, SIZE, Bound, Known, Status, judge
from studies.figures import Estimate, Percentage
from studies.tables import Table

STEP_TEST = ["change", "--quick", "--jobs", "1", "--only", "step test.*0/1 common"]


@pytest.fixture(autouse=True)
def pages(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "PAGES", tmp_path)
    return tmp_path


def test_the_quick_tier_passes_and_writes_no_page(pages):
    assert command.main(STEP_TEST) == 0
    assert not list(pages.iterdir())


@cache
def right_p_value(call):
    return api.change_test(**pickle.loads(call)).p_value


@pytest.mark.parametrize("factor", [1 / 3, 10, math.nan])
def test_the_quick_tier_catches_wrong_p_values(monkeypatch, capsys, factor):
    def wrong(**call):
        return SimpleNamespace(p_value=factor * right_p_value(pickle.dumps(call)))

    monkeypatch.setattr(fl, "change_test", wrong)
    assert command.main(STEP_TEST) == 1
    assert "default = " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("figure", "limits", "known", "status"),
    [
        (Percentage(84, 1000), SIZE, None, Status.PASS),
        (Percentage(85, 1000), SIZE, None, Status.MISS),
        (Percentage(22, 1000), SIZE, None, Status.PASS),
        (Percentage(21, 1000), SIZE, None, Status.MISS),
        (Percentage(1000, 1000), COVERAGE, None, Status.PASS),
        (Percentage(900, 1000), COVERAGE, None, Status.MISS),
        (Percentage(0, 0), COVERAGE, None, Status.MISS),
        (Estimate(7, 0.3), SIZE, None, Status.PASS),
        (Estimate(7, 0.2), SIZE, None, Status.MISS),
        (Percentage(120, 1000), SIZE, 12.4, Status.KNOWN),
        (Percentage(200, 1000), SIZE, 12.4, Status.WORSE),
        (Percentage(60, 1000), SIZE, 12.4, Status.MENDED),
        (Percentage(60, 1000), SIZE, 7.2, Status.KNOWN),
    ],
)
def test_judgement(figure, limits, known, status):
    assert judge(figure, limits, known) is status


def coin(rng, chance):
    if chance is None:
        raise ArithmeticError("no chance")
    return {"heads": rng.random() < chance}


@pytest.mark.parametrize(
    ("chance", "known", "status", "words"),
    [
        (0.05, [], 0, "Misses: 0. Known failures: 0."),
        (0.3, [], 1, "(miss)"),
        (0.3, [Known("heads", 30, {})], 0, "** (known failure) |"),
        (0.05, [Known("heads", 30, {})], 1, "unmark it"),
        (None, [], 1, "1000 raised"),
    ],
)
def test_a_full_run_writes_its_page(pages, monkeypatch, chance, known, status, words):
    table = Table("Coins", "", coin, [{"chance": chance}], 1000, [Bound("heads", SIZE)], known)
    monkeypatch.setattr(command, "STUDIES", {"coins": SimpleNamespace(TITLE="", TABLES=[table])})
    assert command.main(["--jobs", "1"]) == status
    text = (pages / "coins.md").read_text("utf-8")
    assert words in text
    assert "| 1,000 | 2.2 to 8.4 |" in text


def test_a_column_needs_a_bound_and_a_bound_needs_a_cell():
    with pytest.raises(ValueError, match="no bound"):
        Table("Coins", "", coin, [{"chance": 0}], 1, []).judged({}, [{"heads": True}], [])
    with pytest.raises(ValueError, match="no cell matches"):
        Table("Coins", "", coin, [{"chance": 0}], 1, [Bound("heads", SIZE, {"chance": 1})])
