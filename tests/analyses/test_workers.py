import os
import pickle
import signal
import time

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import flexlogit as fl
from flexlogit import progress
from flexlogit.cli import main
from flexlogit.engine import partitions
from flexlogit.engine.chunks import Chunks
from flexlogit.families import Outcome
from tests import samples


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def table():
    table = samples.outcomes(12_000).sort_values("g", ignore_index=True)
    return table.assign(
        x=table.x.mask(table.index % 97 == 0), pair=table.index % 3000 * 2 + table.hidden
    )


@pytest.fixture(scope="module")
def frame(table):
    """Each partition has its own levels of g, and two are empty."""
    parts = [table[:0], table[:3000], table[:0], table[3000:9000], table[9000:]]
    return dd.from_delayed(
        [dask.delayed(part.astype({"g": "category"})) for part in parts],
        meta=table[:0].astype({"g": "category"}),
        verify_meta=False,
    )


def assert_close(found, expected):
    found, expected = found.coefficients, expected.coefficients
    assert list(found.index) == list(expected.index)
    assert (np.abs(found["estimate"] - expected["estimate"]) < 0.01 * expected["std_error"]).all()
    np.testing.assert_allclose(found["std_error"], expected["std_error"], rtol=0.005)


each_analysis = pytest.mark.parametrize(
    ("verb", "formula", "options"),
    [
        (fl.smooth, "y ~ x + g + site + s(u)", {}),
        (
            fl.smooth,
            "count ~ scale(x) + s(u)",
            {"family": "poisson", "groups": "pair", "freq_weights": "w"},
        ),
        (fl.smooth, "y ~ x + s(u)", {"weights": "m", "subset": "o > -0.2"}),
        (fl.smooth, "y ~ x + s(u)", {"weights": "m", "strata": "site", "psu": "w"}),
        (fl.smooth, "y ~ x + s(u, k=8) + (1 | pair)", {}),
        (fl.cluster, "split ~ x", {"trials": "m", "k": 2, "weights": "w", "psu": "site"}),
        (fl.smooth, "I(level * exp(2 * u)) ~ x + s(u)", {"family": "gaussian"}),
        (fl.smooth, "y ~ te(u, o, k=4) + s(x, shape='increasing')", {}),
        (fl.smooth, "y ~ x + s(u, k=10)", {"link": "identity"}),
        (fl.smooth, "I(y * (g != 'c')) ~ x + g", {"link": "probit"}),
        (fl.smooth, "spread ~ x + s(u)", {"family": "negative_binomial"}),
        (fl.smooth, "spread ~ x", {"family": "poisson", "offset": "I(4 * o)"}),
        (fl.smooth, "split ~ x + s(u)", {"family": "beta_binomial", "trials": "m"}),
        (fl.smooth, "amount ~ x + s(u)", {"family": "gamma"}),
        (fl.smooth, "grade ~ x + s(u)", {"family": "ordinal", "groups": "pair"}),
        (fl.cluster, "split ~ x + s(u)", {"family": "beta_binomial", "trials": "m", "k": 2}),
        (fl.cluster, "I(amount * 30^hidden) ~ x", {"family": "gamma", "k": 2}),
        (fl.cluster, "split ~ x + g", {"trials": "m", "k": [1, 2]}),
        (fl.cluster, "split ~ x", {"trials": "m", "k": 2, "groups": "pair"}),
    ],
)


# A family is the same code on any worker, so only a few of those make the slow journey.
@pytest.mark.parametrize(
    each_analysis.args[0], each_analysis.args[1][:8] + each_analysis.args[1][8::3]
)
def test_partitions_give_the_in_memory_fit(client, table, frame, verb, formula, options):
    found, expected = (
        verb(formula, frame, client=client, **options),
        verb(formula, table, **options),
    )
    assert_close(found, expected)
    assert found.n_dropped == expected.n_dropped


def test_gaps_in_partitions(client, table, frame):
    found, expected = (fl.smooth("y ~ x + g", each, missing="indicator") for each in (frame, table))
    np.testing.assert_allclose(found.predict(table), expected.predict(), atol=1e-8)


@each_analysis
def test_moving_chunks_changes_no_digit(table, monkeypatch, verb, formula, options):
    """Dask pickles a chunk to move or spill it, at times of its own. Here all are pickled."""
    expected, kept = verb(formula, table, **options), Chunks.kept

    def moved(*arguments):
        return kept(*arguments).derive(pickle.dumps).derive(pickle.loads)

    monkeypatch.setattr(Chunks, "kept", moved)
    found = verb(formula, table, **options)
    samples.assert_same_table(found.coefficients, expected.coefficients, 0)


@pytest.mark.parametrize(
    "keep", [lambda chunks: chunks.kept(), lambda chunks: chunks.joined(lambda items: items[0])]
)
def test_dask_knows_the_size_of_kept_chunks(client, keep):
    columns = partitions.Partitions([dask.delayed(np.ones)(100_000)], client)
    (kept,) = keep(columns.derive(Outcome.of)).partitions
    wait(kept)
    assert client.nbytes(summary=False)[kept.key] == pytest.approx(800_000, rel=0.01)


def test_a_folder_through_the_command_line(client, table, tmp_path, capsys):
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path / "rows")
    main(
        [
            "smooth",
            str(tmp_path / "rows"),
            "y ~ x + s(u)",
            "--scheduler",
            client.scheduler.address,
            "--save",
            str(tmp_path / "m.json"),
        ]
    )
    assert "3 partitions" in capsys.readouterr().out
    assert_close(fl.load(tmp_path / "m.json"), fl.smooth("y ~ x + s(u)", table))


def test_bootstrap_on_workers_gives_the_same_p_value(client, data):
    local, remote = (
        fl.cluster("hidden ~ x", data, groups="site", criterion="bootstrap", draws=59, client=each)
        for each in (None, client)
    )
    samples.assert_same_table(remote.selection, local.selection)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + g", {}),
        ("level ~ x", {"family": "gaussian", "shape": "step", "breaks": 2}),
        ("count ~ x", {"family": "poisson", "shape": "step", "by": "hidden", "breaks": 1}),
        ("y ~ x", {"shape": "plateau", "groups": "pair", "breaks": 1}),
    ],
)
def test_thresholds_on_partitions_are_those_in_memory(table, frame, formula, options, monkeypatch):
    sent, compute = [], partitions.Partitions._compute

    def measured(self, *arguments):
        found = list(compute(self, *arguments))
        sent.extend(found)
        return iter(found)

    monkeypatch.setattr(partitions.Partitions, "_compute", measured)
    remote, local = (fl.threshold(formula, each, "u", **options) for each in (frame, table))
    assert remote.locations == pytest.approx(local.locations, abs=1e-6) and remote.locations
    assert remote.loglik == pytest.approx(local.loglik, abs=1e-4)
    np.testing.assert_allclose(remote.intervals, local.intervals, atol=0.003)
    assert_close(remote, local)
    assert not any(b"Rows" in pickle.dumps(each) for each in sent)


@pytest.mark.parametrize("options", [{}, {"groups": "pair"}, {"weights": "w"}])
def test_a_test_on_partitions_is_that_in_memory(table, frame, options):
    remote, local = (fl.change_test("hidden ~ x", each, "u", **options) for each in (frame, table))
    assert remote.location == local.location
    assert remote.p_value == pytest.approx(local.p_value, abs=0.08)
    assert remote.statistic == pytest.approx(local.statistic, abs=0.1)


def test_what_cannot_run_on_partitions_says_so(client, table, frame):
    model = fl.cluster("split ~ x", table, trials="m", k=2)
    for attempt in (
        lambda: fl.change_test("y ~ 1", frame, at="u", method="multiplier"),
        lambda: fl.explore("y ~ x", frame),
        lambda: fl.cluster("split ~ x", frame, trials="m", criterion="lgc"),
        lambda: model.predict(frame),
    ):
        with pytest.raises(fl.FlexlogitError, match="Dask"):
            attempt()
    np.testing.assert_allclose(
        frame.map_partitions(model.predict, meta=("estimate", float)).compute(),
        model.predict(table),
    )


def test_losing_a_worker_changes_nothing(client, frame):
    expected, killed = fl.smooth("y ~ x + s(u)", frame), []

    def kill_one(_stage, done, _total):
        if done == 1 and not killed:
            pids = client.run(os.getpid)
            killed.append(max(pids, key=lambda worker: len(client.has_what()[worker])))
            os.kill(pids[killed[0]], signal.SIGKILL)

    with progress.listening(kill_one):
        found = fl.smooth("y ~ x + s(u)", frame)
    assert killed
    samples.assert_same_table(found.coefficients, expected.coefficients, 1e-9)


def test_groups_are_the_same_in_partitions_as_in_memory(client, table):
    names = "Pair" + table.pair.astype(str)
    table = table.assign(pair=names.mask(table.index > 6000, names.str.lower() + " "))
    found, expected = (
        fl.smooth("y ~ x", each, groups="pair") for each in (dd.from_pandas(table, 3), table)
    )
    samples.assert_same_table(found.coefficients, expected.coefficients, 1e-7)


def test_a_partition_assumes_no_decimal_mark(client, table):
    text = np.where(table.index < 6000, np.where(table.hidden, "1,234", "2,345"), "1,5")
    frame = dd.from_pandas(table.assign(x=text), 2)
    with pytest.raises(fl.DataError, match="decimal mark"):
        fl.smooth("y ~ x", frame)
    assert_close(fl.smooth("y ~ x", frame, decimal=","), fl.smooth("y ~ x", table.assign(x=text)))


def test_clusters_in_rows_too_many_to_keep(client, monkeypatch):
    monkeypatch.setattr(partitions, "_KEPT_SHARE", 0)
    table = samples.mixed(40_000)
    found, expected = (
        fl.cluster("split ~ x", each, trials="m", k=2) for each in (dd.from_pandas(table, 3), table)
    )
    assert_close(found, expected)


def test_a_worker_paused_for_good_is_an_error(table, monkeypatch):
    monkeypatch.setattr(partitions, "_STALLED_SECONDS", 2)
    options = {"n_workers": 1, "processes": False, "protocol": "tcp://", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(**options, memory_limit="10MB", host="127.0.0.1") as cluster,
        Client(cluster, set_as_default=False) as starved,
    ):
        while starved.scheduler_info()["workers"].popitem()[1]["status"] != "paused":
            time.sleep(0.05)
        with pytest.raises(fl.LimitError, match="lack of memory"):
            fl.smooth("y ~ x", dd.from_pandas(table, 2), client=starved)


def test_groups_give_the_same_clusters_whatever_the_order_of_their_rows(client):
    table = samples.mixed(900).assign(id=lambda d: d.index // 6 * 2 + d.hidden)
    frames = (
        dd.from_pandas(table.sample(frac=1, random_state=s, ignore_index=True), 3) for s in (0, 1)
    )
    first, second = (fl.cluster("split ~ x", each, trials="m", groups="id", k=3) for each in frames)
    assert first.loglik == pytest.approx(second.loglik, abs=1e-3)
