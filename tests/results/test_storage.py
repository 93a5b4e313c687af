import copy
import json
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import flexlogit as fl
from flexlogit.saving import schema, storage
from tests import samples

KINDS = ["cluster", "smooth", "threshold", "mixed"]
SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_or_unpickled_model_is_the_original(models, data, tmp_path, kind):
    model = models[kind]
    model.save(tmp_path / "m.json")
    for twin in (fl.load(tmp_path / "m.json"), pickle.loads(pickle.dumps(model))):
        assert (twin.summary(), twin.to_json()) == (model.summary(), model.to_json())
        pd.testing.assert_frame_equal(
            twin.predict(data, interval=True), model.predict(data, interval=True), check_exact=True
        )
        assert "<img" in twin.report()


def test_tests_and_explorations_pickle(data):
    for result in (fl.change_test("y ~ x", data, at="u"), fl.explore("y ~ x + u", data)):
        assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()


@pytest.mark.parametrize(
    "path",
    sorted(SAVED.glob("format-*/*.model.json")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_models_saved_by_earlier_releases(path):
    """The files in tests/saved are never rewritten. A new format adds a folder."""
    model, expected = (
        fl.load(path),
        pd.read_csv(path.with_name(path.name.replace("model.json", "predicted.csv"))),
    )
    samples.assert_same_table(
        model.predict(path.with_name("rows.csv"), interval=True), expected, 1e-10
    )
    assert model.about.formula in model.summary()


def assert_within(old, new, path=""):
    """Everything in `old` is in `new`, which may have more."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_within(value, new[key], f"{path}/{key}")
    elif isinstance(old, list):
        for each, other in zip(old, new, strict=True):
            assert_within(each, other, path)
    else:
        assert new == (pytest.approx(old, rel=1e-7) if isinstance(old, float) else old), path


@pytest.mark.parametrize("kind", KINDS[:3])
def test_format_1_opens_whole(kind, tmp_path):
    """Beside each model is what 0.1.2 said of it. Saving it again loses nothing either."""
    said = json.loads((SAVED / "format-1" / f"{kind}.said.json").read_text())
    fl.load(SAVED / "format-1" / f"{kind}.model.json").save(tmp_path / "again.json")
    model = fl.load(tmp_path / "again.json")
    found = model.to_dict()
    if kind == "smooth":
        found["curve"] = model.curve("s(u):g[b]", points=5).to_dict("list")
    if kind == "threshold":
        found["profile"] = model.profile[::50].to_dict("list")
    assert_within(said, found)


def test_many_curves_make_a_small_file(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(3000, 13))).add_prefix("u")
    formula = "y ~ " + " + ".join(f"s({name})" for name in data)
    fl.smooth(formula, data.assign(y=rng.random(3000) < data.u0)).save(tmp_path / "m.json")
    assert (tmp_path / "m.json").stat().st_size < 2e6


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_every_format_has_a_fixture_of_each_kind(version):
    paths = (SAVED / f"format-{version}").glob("*.model.json")
    kinds = KINDS[:3] if version == 1 else KINDS
    assert {path.name.split(".")[0] for path in paths} == set(kinds)


def test_no_training_rows_are_saved(tmp_path):
    sizes = []
    for n in (2_000, 20_000):
        fl.cluster("split ~ x", samples.mixed(n), trials="m", k=2).save(tmp_path / "m.json")
        sizes.append((tmp_path / "m.json").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "not whole JSON"),
        (lambda text: text.replace('"rows": 400', '"rows": 401'), "changed since"),
        (
            lambda text: text.replace('"format_version": 2', '"format_version": 3'),
            "newer flexlogit",
        ),
        (lambda text: "[1]", "not a saved"),
        (lambda text: "[" * 100_000, "not whole JSON"),
    ],
)
def test_damaged_and_newer_files(models, tmp_path, damage, message):
    path = tmp_path / "m.json"
    models["smooth"].save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(fl.ModelFileError, match=message):
        fl.load(path)


def test_a_failed_save_leaves_the_old_file(models, tmp_path, monkeypatch):
    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr(
        "os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device"))
    )
    with pytest.raises(fl.FlexlogitError, match="No space left"):
        models["smooth"].save(tmp_path / "m.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def slots(node):
    keys = (
        node
        if isinstance(node, dict)
        else range(min(len(node), 3))
        if isinstance(node, list)
        else ()
    )
    for key in keys:
        yield node, key
        yield from slots(node[key])


@pytest.mark.parametrize("kind", KINDS)
def test_fuzzed_files_with_good_checksums_raise_only_our_errors(models, data, tmp_path, kind):
    path, rng, refused = tmp_path / "m.json", random.Random(0), 0
    models[kind].save(path)
    original = json.loads(path.read_text())
    code = f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"
    values = [
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        10**9,
        10**400,
        0.0,
        -2.5,
        1e308,
        "nan",
        "inf",
        "",
        "x",
        "g",
        code,
        [],
        [0],
        [3, 3],
        ["a"],
        {},
        [[]],
    ]
    for _ in range(400):
        content = copy.deepcopy(original)
        node, key = rng.choice(list(slots(content["model"])))
        node[key] = rng.choice(values)
        path.write_text(json.dumps(content | {"sha256": storage.checksum(content["model"])}))
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                model = fl.load(path)
                model.predict(data[:9], interval=True)
                if kind == "cluster":
                    model.assign(data[:9])
        except fl.FlexlogitError:
            refused += 1
    assert 200 < refused < 400
    assert not (tmp_path / "ran").exists()
