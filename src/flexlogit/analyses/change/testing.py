"""`change_test`, from checked data to result."""

from flexlogit.analyses.change.options import ChangeOptions
from flexlogit.analyses.change.problem import Problem, loaded_problem
from flexlogit.analyses.job import Job
from flexlogit.errors import OptionError
from flexlogit.methods.change import two_means
from flexlogit.methods.change.locating import Profile
from flexlogit.methods.change.resampling import Verdict
from flexlogit.results.change import ChangeTest


def test(job: Job, options: ChangeOptions) -> ChangeTest:
    with loaded_problem(job, options, "change_test") as problem:
        series = problem.series
        is_two_means = problem.null.is_constant and options.shape == "step"
        if options.method == "auto":
            verdict = problem.default_test()
            location = Profile(problem.null, problem.shape).location
        elif is_two_means:
            verdict, location = _published_test(problem)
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
            about=job.about("change_test", problem.dataset, options.settings()),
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


def _published_test(problem: Problem) -> tuple[Verdict, float]:
    """The verdict, and the location of the step."""
    process, location = two_means.least_squares(problem.series)
    if problem.options.method == "multiplier":
        return two_means.multiplier(problem.series, process, problem.sampling), location
    return two_means.asymptotic(problem.series, process), location
