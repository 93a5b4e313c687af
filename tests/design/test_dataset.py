import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import flexlogit as fl
from tests.samples import assert_same_table


def changed(data, row, **values):
    data = data.astype(dict.fromkeys(values, object))
    for name, value in values.items():
        data.loc[row, name] = value
    return data.infer_objects()


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("y ~ sitte", {}, {}, "no column 'sitte'. Did you mean 'site'"),
        (
            "successes ~ x",
            {"successes": 99},
            {"trials": "m"},
            "'successes' is 99 in row 7, more than the trials in 'm'",
        ),
        ("successes ~ x", {}, {}, "in row 0, but a binary outcome is 0 or 1.*trials="),
        ("y ~ x", {"x": np.inf}, {}, "'x' is infinite .* in row 7"),
        ("y ~ log(x)", {}, {}, r"'log\(x\)' is undefined .* in row 1"),
        ("y ~ x + I(2*x - u) + u", {}, {}, "'u' is collinear with 'x', 'I"),
        ("I(0*y) ~ x", {}, {}, "never varies"),
        ("y ~ x + I(0*u)", {}, {}, "constant"),
        ("g ~ x", {}, {}, "3 levels"),
        ("y ~ x", {"x": "<5"}, {}, "'x', row 7, holds '<5', which is not a number"),
        ("count ~ x", {"count": -1}, {"family": "poisson"}, "-1 in row 7"),
        ("y ~ x", {"w": 1.5}, {"freq_weights": "w"}, "1.5 in row 7, but must be a whole number"),
        ("y ~ x + y", {}, {}, "both sides"),
        ("~ x", {}, {}, "no outcome"),
        ("y ~ x", {}, {"family": "weibull"}, "family cannot be 'weibull'"),
        ("y ~ x", {}, {"sample_weight": "w"}, "Did you mean 'weights'"),
    ],
)
@pytest.mark.parametrize("verb", [fl.cluster, fl.smooth, fl.explore])
def test_bad_input_names_its_cause(data, verb, formula, change, options, message):
    with pytest.raises(fl.FlexlogitError, match=message):
        verb(formula, changed(data, 7, **change), **options)


@pytest.mark.parametrize(
    ("coding", "options", "event"),
    [
        ((False, True), {}, "1"),
        (("no", "Yes"), {}, "Yes"),
        (("control", "case"), {}, "case"),
        (("b", "a"), {"event": "a"}, "a"),
        ((2, 1), {"event": 1}, "1"),
    ],
)
def test_two_level_outcomes(data, coding, options, event):
    model = fl.smooth("y ~ x", data.assign(y=np.array(coding)[data.y]), **options)
    assert_same_table(model.coefficients, fl.smooth("y ~ x", data).coefficients)
    assert f"the event is y = {event}" in model.summary()


def test_proportions_equal_counts(data):
    model = fl.smooth("p ~ x", data.assign(p=(data.successes / data.m).round(3)), trials="m")
    assert_same_table(model.coefficients, fl.smooth("successes ~ x", data, trials="m").coefficients)


def test_incomplete_rows_are_counted_and_output_lines_up(data):
    holed = changed(changed(data, 3, x=np.nan), 9, split=np.nan).set_axis(data.index + 100)
    model = fl.cluster("split ~ x", holed, trials="m", k=2)
    complete = fl.cluster("split ~ x", holed.dropna(), trials="m", k=2)
    assert "2 of 400 rows were dropped" in model.notes[0]
    assert list(model.labels.index[model.labels.isna()]) == [103, 109]
    assert (model.labels.dropna() == complete.labels).all()
    assert list(np.flatnonzero(model.predict(holed).isna())) == [3]


def test_unseen_level_at_prediction(data):
    with pytest.raises(
        fl.DataError, match=r"'g' is 'd' in row 7, a level that the model has not seen"
    ):
        fl.smooth("y ~ g", data).predict(changed(data, 7, g="d"))


def test_genotypes_stay_apart_but_spellings_join(data):
    genes = data.assign(g=data.g.map({"a": "AA", "b": "Aa", "c": "aa"}))
    assert len(fl.smooth("y ~ g", genes).coefficients) == 3
    typed = data.assign(g=data.g.map({"a": "Yes", "b": "yes. ", "c": "None"}))
    assert len(fl.smooth("y ~ g", typed).coefficients) == 2


def test_too_many_levels():
    table = pd.DataFrame({"y": np.arange(5000) % 2, "id": [f"p{i}" for i in range(5000)]})
    with pytest.raises(fl.LimitError, match="5,000 levels"):
        fl.smooth("y ~ id", table)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype({"g": "category", "y": "boolean"}),
        lambda d: pl.from_pandas(d).with_columns(
            pl.col("g").cast(pl.Categorical),
            pl.col("y").cast(pl.Boolean),
            pl.col("w").cast(pl.Int32),
        ),
        lambda d: pl.from_pandas(d).with_columns(
            pl.col("g").cast(pl.Enum(["a", "b", "c", "unused"]))
        ),
        lambda d: pa.Table.from_pandas(d).set_column(2, "g", pa.array(d.g).dictionary_encode()),
    ],
)
def test_every_kind_of_frame_gives_the_same_result(data, convert):
    for row, name in enumerate(("x", "g", "y", "w")):
        data[name] = data[name].mask(data.index == 20 + row)
    formula = "y ~ x + g + w + s(u)"
    found, expected = fl.smooth(formula, convert(data)), fl.smooth(formula, data)
    assert_same_table(found.coefficients, expected.coefficients, 1e-10)
    np.testing.assert_allclose(found.predict(convert(data)), expected.predict(data))


def test_identifiers_are_compared_exactly(data):
    names = np.array(["abc", "ABC", "Abc", "abc.", "xyz", "XYZ"])
    numbers = data.index % 6
    found, expected = (
        fl.smooth("y ~ x", data.assign(id=each), groups="id") for each in (names[numbers], numbers)
    )
    assert_same_table(found.coefficients, expected.coefficients)


def test_identifiers_that_floats_have_rounded_are_refused(data):
    with pytest.raises(fl.DataError, match="'id' holds identifiers too long"):
        fl.smooth("y ~ x", data.assign(id=2.0**60 + np.arange(400)), groups="id")


def test_counts_with_an_open_class_are_a_factor(data):
    model = fl.smooth("y ~ kids", data.assign(kids=np.resize(["0", "1", "2", "3+"], len(data))))
    assert list(model.coefficients.index[1:]) == ["kids[T.1]", "kids[T.2]", "kids[T.3+]"]
    with pytest.raises(fl.DataError, match="not a number"):
        fl.smooth("y ~ age", data.assign(age=np.resize([*map(str, range(60, 90)), "90+"], 400)))


@pytest.mark.filterwarnings("error", "ignore:Cluster 1 has rows only")
@pytest.mark.parametrize(
    ("verb", "options"), [(fl.smooth, {}), (fl.cluster, {"k": 2}), (fl.threshold, {"at": "u"})]
)
def test_rows_with_no_exposure_and_no_events_say_nothing(data, verb, options):
    options = options | {"family": "poisson", "offset": "log(m)"}
    idle = changed(data, 7, m=0, count=0)
    model = verb("count ~ x", idle, **options)
    assert_same_table(model.coefficients, verb("count ~ x", data.drop(7), **options).coefficients)
    assert model.n_dropped == 1
    assert list(model.predict(idle, interval=True).loc[7]) == [0, 0, 0, 0]
    with pytest.raises(fl.DataError, match=r"'count' is 2 in row 7, where the exposure"):
        verb("count ~ x", changed(data, 7, m=0, count=2), **options)


def test_an_offset_given_twice_is_refused(data):
    with pytest.raises(fl.OptionError, match="count twice"):
        fl.smooth("count ~ x + offset(log(m))", data, family="poisson", offset="log(m)")


def test_a_dict_is_one_row(data):
    model = fl.smooth("y ~ x + g", data)
    row = data.iloc[3]
    assert list(model.predict(row.to_dict())) == pytest.approx([model.predict(data)[3]])
    assert list(model.predict({"x": None, "g": "a"}).isna()) == [True]
    with pytest.raises(fl.DataError, match="single row"):
        model.predict(row)
