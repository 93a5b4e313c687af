"""The command line and the estimators give what the functions give, feature by feature."""

import contextlib
import io
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest

from flexlogit import cli, estimators

# What an estimator's `fit` takes in place of a verb's option.
_PER_ROW = {"weights": "sample_weight", "freq_weights": "sample_weight", "groups": "groups"}
_KINDS = {"smooth": "Smooth", "threshold": "Threshold", "cluster": "Cluster"}


def check_command(verb, formula, data, options, result):
    """`result` is the function's, or the error with which it refused."""
    flags = [
        f"--{name.replace('_', '-')}" + (f"={value}" if value is not True else "")
        for name, value in options.items()
    ]
    printed, is_refused = io.StringIO(), isinstance(result, Exception)
    with tempfile.TemporaryDirectory() as folder:
        data.to_parquet(source := Path(folder, "rows.parquet"))
        arguments = [verb.replace("_", "-"), str(source), formula, *flags, "--json"]
        with (
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(io.StringIO()),
            pytest.raises(SystemExit, match="2") if is_refused else contextlib.nullcontext(),
        ):
            cli.main(arguments)
    if not is_refused:
        assert json.loads(printed.getvalue())["finding"] == result.to_dict()["finding"]


def check_estimator(verb, formula, data, options, result):
    """Any estimator of this model must predict as the model does."""
    outcome, terms = formula.split(" ~ ")
    columns, options = terms.split(" + "), {k: v for k, v in options.items() if k != "missing"}
    if verb not in _KINDS or "serial" in options or not {outcome, *columns} <= set(data):
        return
    given = [name for name in options if name in _PER_ROW]
    per_row = {_PER_ROW[name]: data[options.pop(name)] for name in given}
    is_binary = "family" not in options
    estimator = getattr(estimators, _KINDS[verb] + ("Classifier" if is_binary else "Regressor"))()
    if verb == "smooth":
        options = {"smooth": [], "interactions": 0, "shrink": False} | options
    if len(per_row) < len(given) or not options.keys() <= estimator.get_params().keys():
        return
    x = data[[*columns, *["t"] * (verb == "threshold")]]
    estimator = pickle.loads(
        pickle.dumps(estimator.set_params(**options).fit(x, data[outcome], **per_row))
    )
    found = estimator.predict_proba(x)[:, 1] if is_binary else estimator.predict(x)
    np.testing.assert_allclose(found, result.predict(data), rtol=1e-4, atol=1e-6)
