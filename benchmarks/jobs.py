"""What is timed, and the peers' calls that do the same job. In those, `d` is the data."""

import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from matplotlib.figure import Figure

import flexlogit as fl
from benchmarks import workloads
from flexlogit import estimators

SEED = 2027
ROUNDS = 3
LONG = 2  # Seconds in which a call averages out the machine's drift, so that one round will do.
ROUNDED = "mgcv-rust fREML"
FIVE = "x1 + x2 + x3 + x4 + x5"
EIGHT = "z + " + " + ".join(f"c{j}" for j in range(7))
FORTY = " + ".join(f"c{j}" for j in range(40))


@dataclass(frozen=True)
class Job:
    name: str
    make: Callable
    rows: int
    ours: Callable
    peers: dict[str, str] = field(default_factory=dict)
    prepare: Callable | None = None  # Untimed; what it returns is passed to `ours` too.
    setup: str = ""  # The same, for the peers.
    is_headline: bool = False
    has_test: bool = False  # Then `ours` returns a result for `test_used`.

    @property
    def label(self):
        return f"{self.name} {self.rows}"

    def call(self, table):
        return partial(self.ours, table, *([self.prepare(table)] if self.prepare else []))


def test_used(result):
    """The calibration that a threshold's or a step's test chose, and the draws that it made."""
    result = getattr(result, "result_", result)
    draws = result.calibration.draws
    return f"{result.method}, {f'{draws:,}' if draws else 'no'} draws"


def smooth(name, make, rows, formula, others=(), r_options="", is_headline=False, k=20, **options):
    """Fit and inference. The peers have `k` basis functions a curve; we have our default."""

    def ours(d, **more):
        model = fl.smooth(formula, d, **options, **more)
        return model.coefficients, model.smooths

    link = repr(options["link"]) if "link" in options else ""
    theirs = (
        formula.replace(")", f", bs='cr', k={k})")
        + f", {options.get('family', 'binomial')}({link}), d{r_options}"
    )
    peers = {
        "bam": f"summary(bam({theirs}, discrete=TRUE, nthreads=2))",
        "bam, 1 thread": f"summary(bam({theirs}, discrete=TRUE))",
    }
    if rows <= 2_000:
        peers = {"bam": peers["bam, 1 thread"], "gam": f"summary(gam({theirs}, method='REML'))"}
    rust = (
        "mgcv_rust.Gam(family='binomial', term_k_mapping={'u1': 20}, "
        "predictor_basis_map={f'x{j}': 'parametric' for j in range(1, 6)}%s)"
        ".fit(d.drop(columns='y'), d.y.to_numpy(float)).summary()"
    )
    python = {
        "mgcv-rust": rust % "",
        ROUNDED: rust % ", discrete=True, method='fREML'",
        "pyGAM": (
            "pygam.LogisticGAM(sum((pygam.l(j) for j in range(5)), "
            "pygam.s(5))).gridsearch(d.drop(columns='y').to_numpy(), d.y, progress=False)"
        ),
    }
    return Job(
        name,
        make,
        rows,
        ours,
        peers | {each: python[each] for each in others},
        is_headline=is_headline,
    )


def cluster(name, make, rows, formula, theirs, ks=3, is_headline=False, **options):
    def ours(d, **more):
        model = fl.cluster(formula, d, k=range(1, ks + 1), **{"spread": False} | options, **more)
        return model.coefficients, model.loglik

    code = (
        f"as.numeric(logLik(getModel(stepFlexmix({theirs}, data=d, "
        f"k=1:{ks}, nrep=5, verbose=FALSE), 'BIC')))"
    )
    return Job(name, make, rows, ours, {"flexmix": code}, is_headline=is_headline)


def threshold(name, make, rows, formula, at="z", is_headline=False, **options):
    """With its test and interval. On small data the headline's peer keeps its default restarts."""
    options = {"breaks": 1} | options
    family = options.get("family", "binomial")
    fit = f"lm({formula}, d)" if family == "gaussian" else f"glm({formula}, {family}, d)"
    count = f", npsi={options['breaks']}" if options["breaks"] > 1 else ""
    code = f"m <- {fit}; confint(segmented(m, ~{at}{count}%s)); davies.test(m, ~{at})"
    peers = {"segmented": code % ", control=seg.control(n.boot=0)"}
    if is_headline and rows <= 1_000:
        peers = {"segmented": code % ""}
    elif rows <= 200:
        peers["segmented's defaults"] = code % ""

    def ours(d, **more):
        model = fl.threshold(formula, d, at, **options, **more)
        _ = model.effects  # Computed on demand.
        return model

    return Job(name, make, rows, ours, peers, is_headline=is_headline, has_test=True)


def chosen_steps(name, rows, **options):
    """The peer gives neither tests nor intervals, and takes the rows to be independent."""
    code = f"ruptures.KernelCPD('linear').fit(d.y.to_numpy()).predict(pen={3 * math.log(rows):.1f})"

    def ours(d, **more):
        model = fl.threshold("y ~ 1", d, "z", shape="step", family="gaussian", **options, **more)
        _ = model.segments, model.intervals
        return model

    return Job(name, workloads.steps, rows, ours, {"ruptures": code}, has_test=True)


def step(name, make, rows, outcome, method, is_headline=False, **options):
    code = f"maxstat.test({outcome} ~ z, d, smethod='Data', pmethod='{method}', B=9999)"

    def ours(d, **more):
        test = fl.change_test(f"{outcome} ~ 1", d, "z", **options, **more)
        _ = test.p_value
        return test

    peers = {f"maxstat {method}": code}
    return Job(name, make, rows, ours, peers, is_headline=is_headline, has_test=True)


def headlines():
    w, binomial = workloads, "cbind(y, m - y) ~ x1 + x2, model=FLXMRglm(family='binomial')"
    for rows in (1_000, 8_000, 20_000):
        for name, spread in (
            ("cluster, k = 1..5", False),
            ("cluster, k = 1..5, with spread", None),
        ):
            given = {"trials": "m", "spread": spread}
            yield cluster(name, w.cluster, rows, "y ~ x1 + x2", binomial, 5, True, **given)
    for rows, others in (
        (1_000, ["mgcv-rust", ROUNDED, "pyGAM"]),
        (100_000, ["mgcv-rust", ROUNDED, "pyGAM"]),
        (1_000_000, [ROUNDED]),
    ):
        yield smooth("smooth", w.smooth, rows, f"y ~ {FIVE} + s(u1)", others, is_headline=True)
    for rows in (100_000, 1_000_000):
        yield smooth(
            "smooth, four curves",
            w.additive,
            rows,
            f"y ~ {FIVE} + s(u1) + s(u2) + s(u3) + s(u4)",
            is_headline=True,
        )
    yield step("step test", w.step, 1_000, "y", "condMC", True, family="gaussian")
    yield step("step test", w.step, 1_000_000, "y", "Lau92", True, family="gaussian")
    for rows in (1_000, 100_000):
        yield threshold("threshold", w.threshold, rows, "y ~ x1 + x2 + z", is_headline=True)


def smooths():
    for rows in (2_000, 100_000):
        for name, formula, options in (
            ("40 columns", f"y ~ {FORTY} + s(z)", {}),
            ("200 levels", "y ~ f + s(z)", {}),
            ("a curve per group", "y ~ g + s(z, by=g)", {}),
            ("rare events", "rare ~ c0 + s(z)", {}),
            ("poisson", "count ~ c0 + s(z)", {"family": "poisson"}),
            ("gaussian", "level ~ c0 + s(z)", {"family": "gaussian"}),
            ("weights", "y ~ c0 + s(z)", {"freq_weights": "w", "r_options": ", weights=w"}),
        ):
            yield smooth(
                f"smooth, {name}",
                workloads.tallied if name == "weights" else workloads.varied,
                rows,
                formula,
                **options,
            )


def links_and_many_curves():
    def curves(count):
        return "y ~ " + " + ".join(f"s(u{j + 1})" for j in range(count))

    yield smooth("smooth, probit", workloads.smooth, 100_000, f"y ~ {FIVE} + s(u1)", link="probit")
    for rows in (10_000, 100_000):
        yield smooth("smooth, 20 curves", workloads.wide, rows, curves(20), k=10)
    yield replace(smooth("smooth, 66 curves", workloads.wider, 1_000_000, curves(66)), peers={})


def dependent():
    """Estimates with their standard errors. GPBoost uses Laplace's approximation."""

    def fitted(formula, **options):
        return lambda d, **more: fl.smooth(formula, d, **options, **more).coefficients

    for name, factors, sizes in (("mixed", "g", (2_000, 100_000)), ("crossed", "gh", (100_000,))):
        formula = "y ~ x1 + x2 + x3" + "".join(f" + (1 | {each})" for each in factors)
        theirs = (
            f"m = gpboost.GPModel(group_data=d[{list(factors)}].to_numpy(), "
            "likelihood='bernoulli_logit'); m.fit(d.y.to_numpy(), d[['x1', 'x2', "
            "'x3']].assign(one=1.0).to_numpy()); m.get_coef(std_err=True)"
        )
        for rows in sizes:
            yield Job(name, getattr(workloads, name), rows, fitted(formula), {"GPBoost": theirs})
    columns = [f"{letter}{j}" for letter in "xb" for j in range(1, 6)]
    design = {"weights": "w", "strata": "stratum", "psu": "psu"}
    theirs = (
        "svy.Sample(frame, svy.Design(stratum='stratum', psu='psu', wgt='w'))"
        f".glm.fit(y='y', x={columns}, family='binomial')"
    )
    for name, terms in (("survey", " + ".join(columns)), ("survey, our s(u1)", f"{FIVE} + s(u1)")):
        for rows in (10_000, 100_000):
            ours, setup = fitted(f"y ~ {terms}", **design), "frame = pl.from_pandas(d)"
            yield Job(name, workloads.survey, rows, ours, {"svy": theirs}, setup=setup)


def clusters():
    binomial, varied = "cbind(split, m - split) ~ c0", workloads.varied
    model = "model=FLXMRglm(family='binomial')"
    yield cluster(
        "cluster, groups",
        varied,
        5_000,
        "split_person ~ c0",
        f"cbind(split_person, 1 - split_person) ~ c0 | person, {model}",
        groups="person",
    )
    yield cluster(
        "cluster, membership",
        varied,
        2_000,
        "split ~ c0",
        f"{binomial}, {model}, concomitant=FLXPmultinom(~c1)",
        trials="m",
        membership="c1",
    )
    yield cluster(
        "cluster, weights",
        varied,
        2_000,
        "split ~ c0",
        f"{binomial}, {model}, weights=d$w",
        trials="m",
        freq_weights="w",
    )
    yield cluster(
        "cluster, gaussian",
        varied,
        5_000,
        "split_level ~ c0",
        "split_level ~ c0",
        family="gaussian",
    )
    yield cluster(
        "cluster, poisson",
        varied,
        2_000,
        "split_count ~ c0",
        "split_count ~ c0, model=FLXMRglm(family='poisson')",
        family="poisson",
    )
    yield cluster(
        "cluster, 40 columns",
        varied,
        2_000,
        f"split ~ {FORTY}",
        f"cbind(split, m - split) ~ {FORTY}, {model}",
        trials="m",
    )
    yield cluster(
        "cluster, 200 shared levels",
        varied,
        2_000,
        "split ~ c0",
        f"{binomial}, model=FLXMRglmfix(family='binomial', fixed=~f)",
        2,
        trials="m",
        shared="f",
    )
    yield cluster(
        "cluster, LG-C",
        varied,
        5_000,
        "split ~ c0",
        f"{binomial}, {model}, control=list(classify='hard')",
        trials="m",
        criterion="lgc",
    )
    code = f"LR_test(flexmix({binomial}, data=d, k=1, {model}), R=39, verbose=FALSE)"
    yield Job(
        "cluster, bootstrap",
        varied,
        300,
        lambda d: fl.cluster(
            "split ~ c0", d, trials="m", k=[1, 2], criterion="bootstrap", draws=39
        ),
        {"flexmix": code},
    )


def thresholds():
    for rows in (200, 2_000, 50_000):
        for name, formula, options in (
            ("rare events", "rare ~ c0 + z", {}),
            ("heavy ties", "y ~ c0 + tied", {"at": "tied"}),
            ("poisson", "count ~ c0 + z", {"family": "poisson"}),
            ("gaussian", "level ~ c0 + z", {"family": "gaussian"}),
            ("gaussian, weak", "faint_level ~ c0 + z", {"family": "gaussian"}),
            ("0/1, weak", "faint ~ c0 + z", {}),
        ):
            yield threshold(f"threshold, {name}", workloads.varied, rows, formula, **options)
    yield threshold(  # The most rows that are ever permuted.
        "threshold, gaussian, weak",
        workloads.varied,
        5_000,
        "faint_level ~ c0 + z",
        family="gaussian",
    )
    for rows in (2_000, 20_000):
        yield threshold("three kinks", workloads.kinks, rows, "y ~ x1 + x2 + z", breaks=3)
        yield chosen_steps("steps, their number chosen", rows, serial=False)
        yield chosen_steps("steps, allowing for correlation", rows)
    yield threshold("threshold, 40 columns", workloads.varied, 20_000, f"y ~ {FORTY} + z")
    yield threshold("threshold, 200 levels", workloads.varied, 5_000, "y ~ f + z")
    yield step("step test, 0/1", workloads.varied, 2_000, "y", "condMC")
    yield step("step test, 0/1", workloads.varied, 100_000, "y", "Lau92")


def afterwards():
    """Estimators, and what is done with a fitted model."""
    varied, setup = (
        workloads.varied,
        "m <- bam(y ~ c0 + s(z, bs='cr', k=20), binomial, d, discrete=TRUE)",
    )
    band = (
        "x <- predict(m, data.frame(c0=0, z=seq(min(d$z), max(d$z), length=200)), "
        "type='lpmatrix'); apply(abs(x %*% t(rmvn(10000, 0 * coef(m), m$Vp))) / sqrt(rowSums(x "
        "%*% m$Vp * x)), 2, max)"
    )
    figure = "png(tempfile(), 864, 592, type='cairo'); plot(m, shade=TRUE, rug=TRUE); dev.off()"

    def fitted(d):
        return fl.smooth("y ~ c0 + s(z)", d)

    def drawn(_, model):
        canvas = Figure(figsize=(5.4, 3.7), dpi=160)
        model.plot("curve", ax=canvas.add_subplot())
        canvas.savefig(io.BytesIO(), format="png")

    for name, ours, theirs in (
        (
            "predict, with intervals",
            lambda d, model: model.predict(d, interval=True),
            "predict(m, d, se.fit=TRUE)",
        ),
        ("curve, with its band", lambda _, model: model.curve(), band),
        ("plot to PNG", drawn, figure),
        ("HTML report", lambda _, model: model.report(), None),
    ):
        yield Job(name, varied, 100_000, ours, {"mgcv": theirs} if theirs else {}, fitted, setup)
    for like, name, estimator, outcome in (
        (
            smooth("", varied, 100_000, "y ~ c0 + s(z)"),
            "SmoothClassifier",
            estimators.SmoothClassifier(["z"]),
            "y",
        ),
        (
            threshold("", varied, 50_000, "y ~ c0 + z"),
            "ThresholdClassifier",
            estimators.ThresholdClassifier("z"),
            "y",
        ),
        (
            cluster("", varied, 5_000, "", "split_level ~ c0 + z"),
            "ClusterRegressor",
            estimators.ClusterRegressor([1, 2, 3]),
            "split_level",
        ),
    ):
        yield Job(
            name,
            varied,
            like.rows,
            lambda d, e=estimator, y=outcome: e.fit(d[["c0", "z"]], d[y]),
            like.peers,
            has_test=like.has_test,
        )


def risk_sets():
    """coxph has a fixed spline, and also works out its concordance."""
    left = f"Surv(time, event) ~ {FIVE}"

    def fitted(formula):
        def ours(d, **more):
            model = fl.smooth(formula, d, **more)
            return model.coefficients, model.smooths

        return ours

    for rows in (1_000, 100_000, 1_000_000):
        theirs = {"coxph": f"coxph({left} + splines::ns(u1, 5), d)"}
        yield Job("survival", workloads.survival, rows, fitted(f"{left} + s(u1)"), theirs)
    formula = "y ~ x1 + x2 + x3 + strata(set)"
    for rows in (1_000, 100_000):
        yield Job(
            "matched sets",
            workloads.matched,
            rows,
            fitted(formula),
            {"clogit": f"clogit({formula}, d)"},
        )


def surfaces():
    formula = "y ~ x1 + x2 + te(u1, u2, k=8)"

    def ours(d, **more):
        model = fl.smooth(formula, d, **more)
        return model.coefficients, model.smooths

    theirs = {
        name: f"summary(bam({formula}, binomial, d, discrete=TRUE, nthreads={threads}))"
        for name, threads in (("bam", 2), ("bam, 1 thread", 1))
    }
    for rows in (2_000, 100_000, 1_000_000):
        yield Job("surface", workloads.surface, rows, ours, theirs)


def papers():
    formula = f"y ~ {FIVE} + s(u1)"
    yield Job(
        "averaged effect",
        workloads.smooth,
        100_000,
        lambda _, model: model.effect("u1", per=0.1),
        {"marginaleffects": "avg_comparisons(m, variables=list(u1=0.1))"},
        lambda d: fl.smooth(formula, d),
        f"m <- bam({formula[:-1]}, bs='cr', k=20), binomial, d, discrete=TRUE)",
    )

    def study(_):
        design = {"weights": "weight", "strata": "stratum", "psu": "psu"}
        terms = "s(sleep) + age + sex + race + poverty + bmi"
        return fl.smooth(f"depressed ~ {terms}", "example:nhanes", **design).report(
            exposure="sleep", quantiles=4, reference="nadir", threshold=True,
            subgroups="sex, race, age >= 60",
        )  # fmt: skip

    yield Job("the NHANES study, from file to report", workloads.smooth, 11_378, study)


def explorations():
    for rows in (2_000, 100_000):
        yield Job(
            "explore, 8 covariates, 0/1",
            workloads.varied,
            rows,
            lambda d: fl.explore(f"y ~ {EIGHT}", d),
        )
        yield Job(
            "explore, 8 covariates, counts",
            workloads.varied,
            rows,
            lambda d: fl.explore(f"successes ~ {EIGHT}", d, trials="m"),
        )
        yield Job(
            "explore, 8 covariates, clusters",
            workloads.varied,
            rows,
            lambda d: fl.explore(f"split ~ {EIGHT}", d, trials="m"),
        )


def all_jobs():
    return [
        *headlines(),
        *smooths(),
        *links_and_many_curves(),
        *dependent(),
        *clusters(),
        *thresholds(),
        *afterwards(),
        *papers(),
        *risk_sets(),
        *surfaces(),
        *explorations(),
    ]


def matching(pattern):
    return [job for job in all_jobs() if re.search(pattern, job.label)]
