"""The verbs. Each takes a formula and data, and returns a result.

Their options are declared in `flexlogit.options`, and `help` on a verb lists them.
"""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from flexlogit import options
from flexlogit.analyses import smooth as _smooth
from flexlogit.analyses.change import fitting as _threshold
from flexlogit.analyses.change import testing as _change_test
from flexlogit.analyses.cluster import analysis as _cluster
from flexlogit.analyses.explore import verdict as _explore
from flexlogit.errors import OptionError, check_between, check_whole
from flexlogit.methods.change import power as _power
from flexlogit.results import pooling
from flexlogit.results.paper import comparison, tabulation

ANALYSES: dict[type[options.Options], Callable[[Any], Any]] = {}


def _verb[**P, Given: options.Options, Result](
    name: str, kind: Callable[P, Given], analyse: Callable[[Given], Result]
) -> Callable[P, Result]:
    """A function with the signature and the help of its options."""
    declared: Any = kind
    ANALYSES[declared] = analyse

    def verb(*arguments: P.args, **given: P.kwargs) -> Result:
        declared.check_names(given)
        return analyse(kind(*arguments, **given))

    signature = inspect.signature(kind).replace(return_annotation=analyse.__annotations__["return"])
    helps = {each.name: each.metadata["help"] for each in fields(declared)}
    described = (
        f"{each}\n{textwrap.indent(textwrap.fill(helps[each], 76), '    ')}"
        for each in signature.parameters
    )
    verb.__name__ = verb.__qualname__ = name
    verb.__doc__ = "\n".join([f"{inspect.getdoc(kind)}\n\nParameters\n----------", *described])
    verb.__dict__["__signature__"] = signature
    return verb


cluster = _verb("cluster", options.ClusterOptions, _cluster.analyse)
smooth = _verb("smooth", options.SmoothOptions, _smooth.analyse)
change_test = _verb("change_test", options.ChangeTestOptions, _change_test.analyse)
threshold = _verb("threshold", options.ThresholdOptions, _threshold.analyse)
explore = _verb("explore", options.ExploreOptions, _explore.analyse)

compare, pool, table = comparison.compare, pooling.pool, tabulation.table


def change_power(
    effect: float,
    n: int | None = None,
    *,
    power: float | None = None,
    sigma: float | None = None,
    rate: float | None = None,
    fraction: float = 0.5,
    trim: float = 0.1,
    alpha: float = 0.05,
) -> float | int:
    """The power of the step test with `n` rows, or the rows needed for a given `power`.

    Parameters
    ----------
    effect
        The mean above the change less the mean below it.
    sigma
        The outcome's standard deviation on either side; 1 by default.
    rate
        For a 0/1 outcome, instead of `sigma`: the probability below the change.
    fraction
        The share of rows below the change.
    alpha
        The test's level.
    """
    if (n is None) == (power is None):
        raise OptionError("Give n to get the power, or power to get n, but not both.")
    check_between("effect", effect, -float("inf"), float("inf"))
    design = (
        check_between("fraction", fraction, 0, 1),
        check_between("trim", trim, 0, 0.5),
        check_between("alpha", alpha, 1e-12, 0.5),
    )
    if rate is not None:
        if sigma is not None:
            raise OptionError("Give sigma or rate, not both.")
        check_between("rate + effect", check_between("rate", rate, 0, 1) + effect, 0, 1)
        overall = rate + (1 - fraction) * effect
        sigma = (overall * (1 - overall)) ** 0.5
    jump = effect / (1.0 if sigma is None else check_between("sigma", sigma, 0, float("inf")))
    if n is not None:
        return _power.power(check_whole("n", n, 5, 10**12), jump, *design)
    return _power.sample_size(check_between("power", power, alpha, 1), jump, *design)
