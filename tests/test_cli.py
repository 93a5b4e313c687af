import inspect
import io
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from flexlogit.cli import main


@pytest.fixture
def file(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.assign(x=data.x.mask(data.index == 2), id="007", note="=1+1").rename(
        columns={"o": "@o"}
    ).to_csv("in.csv", index=False)
    return "in.csv"


def refused(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    output = capsys.readouterr()
    assert (stop.value.code, output.out) == (2, "")
    return output.err


def test_json_is_the_functions_result(capsys):
    main(
        [
            "cluster",
            "example:betablocker",
            "deaths ~ treated",
            "--trials",
            "total",
            "--groups",
            "center",
            "--k",
            "1-3",
            "--json",
        ]
    )
    expected = fl.cluster(
        "deaths ~ treated", "example:betablocker", trials="total", groups="center", k=[1, 2, 3]
    )
    assert json.loads(capsys.readouterr().out) == expected.to_dict()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (("--breaks", "2-3"), {"breaks": [2, 3]}),
        (("--location", "1898,1940"), {"location": [1898, 1940]}),
    ],
)
def test_several_thresholds(capsys, flags, options):
    given = "example:nile", "flow ~ 1", "--at", "year", "--family", "gaussian", "--json"
    main(["threshold", *given, *flags])
    expected = fl.threshold("flow ~ 1", "example:nile", "year", family="gaussian", **options)
    assert json.loads(capsys.readouterr().out)["segments"] == expected.to_dict()["segments"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("cluster", "split ~ x", "--trials", "m"),
        ("smooth", "y ~ x + s(u)", "--curves", "curves.csv"),
        ("threshold", "y ~ x", "--at", "u"),
    ],
)
def test_fit_save_and_predict(file, capsys, arguments):
    main(
        [
            arguments[0],
            file,
            *arguments[1:],
            "--save",
            "m.json",
            "--output",
            "fit.csv",
            "--report",
            "r.html",
        ]
    )
    assert "1 of 400 rows was dropped" in capsys.readouterr().out
    main(["predict", "m.json", file])
    scored = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"id": str})
    pd.testing.assert_frame_equal(scored, pd.read_csv("fit.csv", dtype={"id": str}))
    np.testing.assert_allclose(scored["estimate"], fl.load("m.json").predict(file))
    assert list(scored.loc[0, ["id", "note"]]) == ["007", "'=1+1"]
    assert scored["'@o"].dtype == float


def test_predict_counts_the_rows_left_unscored(file, capsys):
    fl.smooth("y ~ x", file).save("m.json")
    main(["predict", "m.json", file])
    assert "1 of 400 rows was left unscored" in capsys.readouterr().err


def test_redirected_output_is_utf8_in_any_code_page(data, tmp_path, monkeypatch):
    data.assign(town="Łódź", note="=1+1").to_parquet(tmp_path / "in.parquet")
    fl.smooth("y ~ x", data).save(tmp_path / "m.json")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["predict", str(tmp_path / "m.json"), str(tmp_path / "in.parquet")])
    scored = pd.read_csv(io.BytesIO(sys.stdout.buffer.getvalue()))
    assert list(scored.loc[0, ["town", "note"]]) == ["Łódź", "'=1+1"]


def test_the_other_commands(file, capsys):
    main(["change-test", file, "y ~ 1", "--at", "u", "--output", "process.csv"])
    assert list(pd.read_csv("process.csv").columns) == ["location", "statistic"]
    main(["explore", file, "successes ~ x + g + u", "--trials", "m", "--save", "m.json"])
    assert fl.load("m.json").about.call in " ".join(capsys.readouterr().out.split())
    main(["examples"])
    assert "Cobb (1978)" in capsys.readouterr().out
    main(["change-power", "--effect", "0.3", "--power", "0.8"])
    assert int(capsys.readouterr().out) == fl.change_power(0.3, power=0.8)


def test_standard_input_can_be_fitted_and_written_back(file, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / file).read_bytes())))
    main(["smooth", "-", "y ~ x", "--output", "out.csv"])
    assert len(pd.read_csv("out.csv")) == 400


@pytest.mark.parametrize("option", ["--output", "--save", "--report"])
def test_no_command_overwrites_its_input(file, capsys, tmp_path, option):
    before = (tmp_path / file).read_bytes()
    (tmp_path / "link.csv").symlink_to(file)
    for target in (file, "link.csv"):
        assert "is an input" in refused(capsys, "smooth", file, "y ~ x", option, target)
    assert "is an input" in refused(capsys, "predict", "m.json", file, "--output", "m.json")
    assert (tmp_path / file).read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("smooth", "in.csv", "y ~ `[bold]x`"), "no column '[bold]x'"),
        (("smooth", "absent.csv", "y ~ x"), "No such file"),
        (("smooth", "y ~ x", "in.csv"), "data come first"),
        (("smooth", "in.csv", "y ~ x", "--famly", "poisson"), "--famly"),
        (("cluster", "in.csv", "y ~ x", "--k", "many"), "--k cannot be"),
        (("threshold", "in.csv", "y ~ x"), "--at"),
        (("smooth", "in.csv", "y ~ x", "--save", "absent/m.json"), "Cannot write"),
        (("predict", "in.csv", "in.csv"), "damaged"),
    ],
)
def test_bad_input_exits_with_two(file, capsys, arguments, message):
    assert message in refused(capsys, *arguments)


@pytest.mark.parametrize(
    ("rest", "message"),
    [(["y", "~", "x"], "quotes around"), (["y ~ x", "--report", "r.pdf"], "'r.html'")],
)
def test_slips_of_the_shell_are_named(file, capsys, rest, message):
    assert message in refused(capsys, "smooth", file, *rest)


@pytest.mark.parametrize(
    "verb", ["cluster", "smooth", "change_test", "threshold", "explore", "change_power"]
)
def test_commands_offer_every_option_of_their_verb(verb, capsys):
    main([verb.replace("_", "-"), "--help"])
    shown = capsys.readouterr().out
    for name in inspect.signature(getattr(fl, verb)).parameters.keys() - {"formula", "data"}:
        assert "--" + name.replace("client", "scheduler").replace("_", "-") in shown


def test_help_loads_nothing_numerical():
    code = (
        "import sys; from flexlogit.cli import main; main(['cluster', "
        "'--help']); print('numpy' in sys.modules)"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert "--membership" in output
    assert output.endswith("False\n")


def test_interrupt_leaves_no_file_and_no_traceback(file, tmp_path):
    arguments = [
        "cluster",
        file,
        "split ~ x",
        "--trials",
        "m",
        "--criterion",
        "bootstrap",
        "--draws",
        "999999",
        "--output",
        "out.csv",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "flexlogit", *arguments],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        time.sleep(2)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode in (130, -signal.SIGINT)
    assert b"Traceback" not in errors
    assert [path.name for path in tmp_path.iterdir()] == [file]
