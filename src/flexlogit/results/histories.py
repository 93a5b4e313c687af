"""Predicting for a person, given their earlier rows."""

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.design.frame import Frame
from flexlogit.design.grouping import joint_levels
from flexlogit.design.response import Response
from flexlogit.methods.cluster import effects, mixture
from flexlogit.results.mixture import MixtureModel
from flexlogit.results.random import Averaged


def predicted(
    model: MixtureModel,
    frame: Frame,
    history: Frame,
    response: Response,
    cluster: int | None,
    level: float | None,
) -> dict[str, np.ndarray]:
    """The person's expected outcome. It is a mixture over their cluster and their random effects,
    and the interval is between that mixture's quantiles.
    """
    layout, point, groups = model._layout, model.estimates.values, model._grouping("given")
    x, z = model._columns([each.read(frame) for each in model._variables], len(frame))
    units, _ = model._units(history, response)
    codes, names = joint_levels([frame.labels(groups)])
    known = pd.Index(joint_levels([history.labels(groups)])[1], dtype=object)
    places = known.get_indexer(names)[codes]
    seen, table = places >= 0, layout.unpack(point)
    chances = mixture.prior(z, layout, point)
    chances[:, seen] = mixture.posterior(units, layout, point)[:, places[seen]]
    if cluster is not None:
        chances[:] = np.eye(model.k)[:, cluster, None]

    offset = model.response.offset(frame)
    etas = table[:, : layout.columns] @ x + (0.0 if offset is None else offset)
    spreads, loads = np.zeros(etas.shape), np.reshape(layout.spread.effects, (-1, len(x))) @ x
    for own, eta, spread in zip(table, etas, spreads, strict=True) if len(loads) else ():
        spread[:] = np.linalg.norm(layout.root(own).T @ loads, axis=0)
        if seen.any():
            found = effects.Groups(units, layout).posterior(own)
            eta[seen] += np.einsum("ai,ia->i", loads[:, seen], found.means[places[seen]])
            roots = np.einsum("ai,iab->bi", loads[:, seen], found.roots[places[seen]])
            spread[seen] = np.linalg.norm(roots, axis=0)
    families = layout.families(point)
    means = [Averaged(f, sd).mean(eta) for f, sd, eta in zip(families, spreads, etas, strict=True)]
    mean = (chances * means).sum(axis=0)
    columns = {"estimate": model._with_spikes(mean) if cluster is None else mean}
    if level is None:
        return columns

    # Each cluster's part is drawn as equally likely points.
    normal = special.ndtri((np.arange(200) + 0.5) / 200)[:, None]
    points = []
    for slots, family, eta, spread in zip(layout.slots, families, etas, spreads, strict=True):
        own = slots[: layout.columns]
        doubt = np.einsum("ai,ai->i", model.estimates.covariance[own[:, None], own] @ x, x)
        points.append(family.mean(eta + normal * np.sqrt(spread**2 + np.maximum(doubt, 0))))
    values = np.concatenate(points)
    values = model._with_spikes(values) if cluster is None else values
    weights = np.repeat(chances, len(normal), axis=0) / len(normal)
    columns["std_error"] = np.sqrt((weights * (values - columns["estimate"]) ** 2).sum(axis=0))
    tails = [(1 - level) / 2, (1 + level) / 2]
    ends = np.quantile(values, tails, axis=0, weights=weights, method="inverted_cdf")
    return columns | {"ci_low": ends[0], "ci_high": ends[1]}
