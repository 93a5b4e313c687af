"""What takes the intercept's place in a model of risk sets."""

from dataclasses import replace

import numpy as np
from scipy import special

from flexlogit.design.dataset import Dataset
from flexlogit.families import Family
from flexlogit.fitting.conditional.matched import intercepts
from flexlogit.results.baselines import with_intercepts
from flexlogit.results.regression import Regression


def with_baseline[M: Regression](model: M, dataset: Dataset) -> M:
    """Predictions become relative to the typical row. But a factor that the user wrote as a term
    gets its levels back, each fitted with the other coefficients held, and so they are risks again.
    """
    if not model.family.is_relative:
        return model
    places, size = model._places(0), model.estimates.values.size
    change = np.eye(size)
    change[places[0], places] -= model._design(model._typical(1), 0)[0, places]
    model = model.mapped(change, np.zeros(size), np.zeros((size, size)))
    if not dataset.formula.absorbed or model.response.times:
        return model
    frame, variable = dataset.frames.items[0], dataset.variables[dataset.formula.absorbed[0]]
    outcome, sets, eta = model.response.read(frame), variable.read(frame), model.link_at(frame)
    sizes = outcome.counts * outcome.trials
    cases, totals = np.bincount(sets, outcome.counts * outcome.y), np.bincount(sets, sizes)
    # Half a case and half a control keep a level of one kind finite, as Firth's penalty would.
    found = intercepts(eta, sizes, sets, (cases + 0.5) * totals / (totals + 1))
    chances = special.expit(eta + found[sets])
    weights = sizes * chances * (1 - chances) + 1e-12
    matrix = model._matrix([each.read(frame) for each in model._variables], len(frame))
    information = np.bincount(sets, weights)
    slopes = -matrix.sums_by(sets, cases.size, weights) / information[:, None]
    response = replace(model.response, family=Family.of("binomial"))
    return with_intercepts(model, [variable], found, slopes, 1 / information, response)
