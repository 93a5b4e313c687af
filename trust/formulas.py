"""Random calls of each verb on a problem."""

import re

import numpy as np

from trust import features
from trust.calls import Call
from trust.problems import Problem, pick


def call_on(problem: Problem, verb: str, terms: list[str], **options) -> Call:
    options = problem.options | options
    if problem.is_mixed and verb in features.RANDOM_IN:
        terms = [*terms, "(1 | group)"]
    elif problem.kind == "panel":
        options["groups"] = "group"
    if problem.kind == "series" and verb in features.SERIAL_IN:
        options["serial"] = "time"
    formula = f"{problem.outcome} ~ {' + '.join(terms) or 1}"
    return Call(verb, formula, problem.data, options, problem.family, problem.focus)


def draw(problem: Problem, verb: str, rng: np.random.Generator) -> Call:
    options = {}
    has_curves = verb in features.CURVES_IN
    if verb in ("threshold", "change_test"):
        options = {"at": problem.focus, "shape": pick(rng, features.SHAPES)}
    if verb != "change_test" and rng.random() < 0.2:
        options["level"] = pick(rng, [0.9, 0.99])

    terms = _focus_terms(problem, has_curves and "at" not in options, rng)
    if options.get("shape") in ("step", "hinge", "plateau") and rng.random() < 0.7:
        terms = []  # These shapes are mostly used with no trend beside them.
    terms += [_number_term(problem, name, has_curves, rng) for name in problem.numbers]
    terms += problem.factors
    covariates = problem.numbers + problem.factors
    if len(covariates) > 1 and rng.random() < 0.2:
        terms.append(":".join(rng.choice(covariates, 2, replace=False)))
    if verb == "threshold" and rng.random() < 0.4:
        options["breaks"] = pick(rng, [1, 1, 2])
    curves = [place for place, term in enumerate(terms) if re.fullmatch(r"s\([^,]+\)", term)]
    if curves and verb != "cluster" and rng.random() < 0.3:
        name = terms[curves[0]][2:-1]
        others = [x for x in problem.numbers if x != name and problem.data[x].nunique() >= 10]
        more = [f"s({name}, {each})" for each in features.CURVE_OPTIONS]
        terms[curves[0]] = pick(rng, more + [f"te({name}, {x})" for x in others[:1] * 4])
        options |= {"select": True} if rng.random() < 0.25 else {}
    return call_on(problem, verb, terms, **options)


def _focus_terms(problem: Problem, has_curves: bool, rng) -> list[str]:
    x = problem.focus
    if has_curves and problem.data[x].nunique() >= 10 and rng.random() < 0.8:
        choices = [[f"s({x})"]] * 3
        for g in problem.factors[:1]:
            choices += [[f"s({x}, by={g})"]] * 2 + [[f"s({x})", f"s({x}, by={g})"]]
        for z in problem.numbers[:1]:
            choices += [[f"s({x})", f"s({x}, by={z})"], [f"s({x})", f"{x}:{z}"]]
        return list(pick(rng, choices))
    choices = [[x]] * 4 + [[x, f"I({x}^2)"]]
    choices += [[x, f"{x}:{other}"] for other in problem.factors[:1] + problem.numbers[:1]]
    if problem.data[x].min() > 0:
        choices.append([x, f"log({x})"])
    return list(pick(rng, choices))


def _number_term(problem: Problem, x: str, has_curves: bool, rng) -> str:
    column, choices = problem.data[x], [x] * 4
    if column.min() > 0:
        choices += [f"log({x})"] * 2
    if column.nunique() >= 10:
        choices += [f"{x} + {x}^2", f"poly({x}, 2)"] + [f"s({x})"] * 4 * has_curves
    return pick(rng, choices)
