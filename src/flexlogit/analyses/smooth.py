"""`smooth`, from checked data to result."""

from flexlogit.analyses.baseline import with_baseline
from flexlogit.analyses.job import loaded, model_fields
from flexlogit.analyses.regression import fit_regression, regression_fields
from flexlogit.design.dataset import Dataset
from flexlogit.inference.variance import Variance
from flexlogit.options import SmoothOptions
from flexlogit.results.smooth import SmoothModel


def analyse(options: SmoothOptions) -> SmoothModel:
    with loaded(options) as dataset:
        return smooth_model(options, dataset)


def smooth_model(
    options: SmoothOptions, dataset: Dataset, tests_curves: bool = True
) -> SmoothModel:
    dates = [source for source, each in dataset.variables.items() if each.is_date]
    dataset = dataset.along([*(each.covariate for each in dataset.formula.smooths), *dates])
    encoding, fit, notes = fit_regression(dataset, dataset.formula, options.dispersion)
    variance = Variance.of(fit.finite(options.firth), options.cov_type)
    notes = [*dataset.notes, *notes]
    model = SmoothModel(
        **model_fields("smooth", options, dataset, variance.fit),
        **regression_fields(
            variance, encoding, dataset, notes, options.level, tests_curves=tests_curves
        ),
    )
    return with_baseline(model, dataset)
