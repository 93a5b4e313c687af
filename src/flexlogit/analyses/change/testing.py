"""`change_test`, from checked data to result."""

from flexlogit.analyses.change.problem import ChangeProblem, loaded_problem
from flexlogit.analyses.job import about
from flexlogit.errors import OptionError
from flexlogit.methods.change import estimation, two_means
from flexlogit.methods.change.resampling import Verdict
from flexlogit.options import ChangeTestOptions
from flexlogit.results.change import ChangeTest


def analyse(options: ChangeTestOptions) -> ChangeTest:
    with loaded_problem(options, "change_test") as problem:
        series, fit = problem.series, None
        is_two_means = problem.null.is_constant and options.shape == "step"
        if options.method == "auto":
            verdict = problem.default_test()
            location, fit = estimation.best_location(problem.null, problem.shape)
        elif problem.dataset.dependence:
            raise OptionError(
                f"method={options.method!r} is the published test, for independent rows of equal "
                "weight. Use method='auto'."
            )
        elif is_two_means:
            verdict, location = _published_test(problem, options.method)
            problem.notes.append(
                "The published test assumes equal variances and a large sample. "
                "method='auto' does not."
            )
        else:
            raise OptionError(
                f"method={options.method!r} is the published test, for a step with no covariates "
                "or offset. Use method='auto', which adjusts for them and takes every shape."
            )
        alpha, beta = series.means_around(location) if is_two_means else (None, None)
        return ChangeTest(
            about=about("change_test", options, problem.dataset, fit),
            notes=problem.notes + problem.cautions(verdict, location),
            variable=problem.variable,
            shape=options.shape,
            calibration=problem.calibration(verdict),
            best=float(series.in_units(location)),
            critical=verdict.critical_values,
            stops=series.values[verdict.ends - 1][problem.rising],
            heights=verdict.process[problem.rising],
            alpha=alpha,
            beta=beta,
        )


def _published_test(problem: ChangeProblem, method: str) -> tuple[Verdict, float]:
    """The verdict, and the location of the step."""
    process, location = two_means.least_squares(problem.series)
    if method == "multiplier":
        return two_means.multiplier(problem.series, process, problem.sampling), location
    return two_means.asymptotic(problem.series, process), location
