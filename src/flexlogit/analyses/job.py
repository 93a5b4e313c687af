"""What all verbs share: opening their data, and the record of how they were run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from flexlogit.analyses.sampling import described
from flexlogit.design.dataset import Dataset, Request, prepare
from flexlogit.design.formula import Input, read_formula
from flexlogit.design.percentiles import Percentiles, sketches
from flexlogit.design.survey import Plan
from flexlogit.engine import parallel
from flexlogit.engine.chunks import Chunks
from flexlogit.errors import FormulaError, OptionError
from flexlogit.families import Family
from flexlogit.fitting.fit import Fit
from flexlogit.options import ClusterOptions, Options
from flexlogit.results.base import About
from flexlogit.results.origin import Origin
from flexlogit.tables.files import is_partitioned, open_table
from flexlogit.tables.table import Table
from flexlogit.version import __version__


def request_of(options: Options) -> Request:
    family = Family.of(options.family, options.link)
    if getattr(options, "firth", None) and not family.can_separate:
        raise OptionError(
            f"firth is for fits that can separate, and a {family.title} one with the "
            f"{family.link_name} link cannot."
        )
    columns = options.trials, options.freq_weights, options.offset
    # A covariance or a test that is asked for by name is not changed by a series that is found.
    is_named = getattr(options, "cov_type", None) not in (None, "moderated")
    is_named |= getattr(options, "method", "auto") != "auto"
    serial = False if is_named and options.serial is None else options.serial
    plan = Plan.of(options)
    if plan.groups in read_formula(options.formula).random_factors:  # The formula says it already.
        plan = replace(plan, groups=None)
    named = tuple(filter(None, (getattr(options, name, None) for name in ("at", "effect_of"))))
    formula, is_mixture = read_formula(options.formula), isinstance(options, ClusterOptions)
    if (formula.times or formula.strata) and (is_mixture or getattr(options, "dispersion", None)):
        what = "A mixture has no form" if is_mixture else "There is no dispersion"
        raise OptionError(f"{what} for Surv() or strata().")
    if is_mixture and any(each.shape for each in formula.smooths):
        raise FormulaError("A mixture's curves cannot be held monotone. Leave out shape.")
    shrink = getattr(options, "shrink", False)
    is_free = not shrink and not any(
        getattr(options, name, None) is not None for name in ("firth", "dispersion")
    )
    return Request(
        options.formula, family, *columns, options.event, plan, serial, options.std_errors, named,
        is_free and not is_mixture, options.missing == "indicator", options.select, shrink,
    )  # fmt: skip


@contextmanager
def loaded(options: Options, extra: Sequence[Input] = ()) -> Iterator[Dataset]:
    """The checked data, with threads or workers standing by for as long as it is in use."""
    request, data = request_of(options), options.data
    wanted, client = request.wanted(extra), getattr(options, "client", None)
    with ExitStack() as stack:
        remote = None
        if client is not None or is_partitioned(data):
            workers = _workers()
            client = stack.enter_context(workers.connected(client))
            remote = workers.executor(client)
        stack.enter_context(
            parallel.using(None if options.n_jobs == -1 else options.n_jobs, remote)
        )
        tables: Chunks[Table]
        if is_partitioned(data):
            keys = request.together
            first, tables = workers.tables(data, wanted, options.reading, keys, client)
        else:
            first = open_table(data, wanted, options.reading)
            tables = Chunks([first])
        dataset = prepare(request, first, tables, extra)
        if dataset.family.levels and () not in dataset.formula.terms:
            raise FormulaError(
                "An ordinal model's cut points are its intercept. Remove the 0 or -1."
            )
        yield replace(dataset, wanted=wanted)


def refuse_partitions(options: Options, what: str) -> None:
    if is_partitioned(options.data):
        raise OptionError(
            f"{what} needs all rows in one machine's memory, so it cannot run on a Dask frame "
            "or a folder. Load the columns, or a sample of the rows, into a table and pass that."
        )


def about(verb: str, options: Options, dataset: Dataset, fit: Fit | None = None) -> About:
    given = (each.name for each in options.changed() if each.name not in ("n_jobs", "client"))
    plain = About(
        verb=verb,
        formula=options.formula,
        family=options.family,
        settings={name: repr(getattr(options, name)) for name in given},
        seed=int(options.seed),
        level=float(getattr(options, "level", 0.95)),
        version=__version__,
        outcome=dataset.response.description,
        reading=dataset.reading,
        rows=round(dataset.totals.observations),
        dropped=dataset.dropped,
        events=round(dataset.totals.events) if dataset.response.has_events else None,
    )
    return described(plain, dataset, fit)


def model_fields(
    verb: str, options: Options, dataset: Dataset, fit: Fit | None = None
) -> dict[str, Any]:
    """Those that every fitted model takes from its data."""
    is_local = dataset.frames.is_local
    return {
        "about": about(verb, options, dataset, fit),
        "response": dataset.response,
        "raw": dataset.raw,
        "fills": dataset.fills,
        "term_moments": {},
        "training": dataset.frames.items[0] if is_local else None,
        "sampling": (dataset.plan, dataset.dependence.design)
        if dataset.family.is_relative
        else None,
        "origin": Origin.of(verb, options, dataset) if is_local else None,
        "percentiles": {} if is_local else _percentiles(dataset),
    }


def _percentiles(dataset: Dataset) -> dict[str, Percentiles]:
    """A model that holds its rows finds these when it needs them."""
    variables = [each for each in (*dataset.variables.values(), *dataset.raw) if not each.levels]
    parts = zip(*dataset.frames.map(sketches, variables, dataset.response), strict=True)
    return {
        each.source.source: Percentiles.of(values, weights, dataset.totals.observations)
        for each, (values, weights) in zip(variables, map(np.hstack, parts), strict=True)
    }


def _workers() -> Any:
    try:
        from flexlogit.analyses import workers
    except ImportError:
        raise OptionError(
            'This needs the extra dask: pip install "dask[dataframe,distributed]"'
        ) from None
    return workers
