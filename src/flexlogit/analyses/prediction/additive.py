"""An additive model of all the columns, and then one with the interactions that help."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from flexlogit import limits
from flexlogit.analyses.prediction.features import Feature
from flexlogit.analyses.prediction.pairs import Pair, helpful_pairs
from flexlogit.design.syntax import quote
from flexlogit.results.smooth import SmoothModel


@dataclass(frozen=True)
class Additive:
    features: Sequence[Feature]
    curved: Sequence[str]
    settings: str  # Of every curve.
    shapes: Mapping[str, str] = field(default_factory=dict)
    allows_random: bool = True

    def _term(self, each: Feature) -> str:
        if each.is_random and self.allows_random:
            return f"(1 | {quote(each.name)})"
        shape = f', shape="{self.shapes[each.name]}"' if each.name in self.shapes else ""
        if shape and not each.is_curved:
            return f"s({each.expression}, order=1{shape})"
        if each.name in self.curved:
            return f"s({each.expression}{self.settings}{shape})"
        return each.expression

    def _interaction(self, pair: Pair) -> str:
        first, second = sorted(pair, key=lambda each: each.name not in self.curved)
        if second.name in self.curved:
            return f"te({first.expression}, {second.expression}, order=1, k=8)"
        # Only a few values are levels. A column with many, if it is to be straight, stays a number.
        one, other = (
            each.expression if each.is_factor or each.is_curved else f"C({each.expression})"
            for each in (first, second)
        )
        if first.name in self.curved:
            return f"s({first.expression}, by={other}, order=1, k=12)"
        return f"{one}:{other}"

    def fitted(self, fit: Callable[[list[str]], SmoothModel], interactions: int) -> SmoothModel:
        terms = [self._term(each) for each in self.features]
        model = fit(terms)
        if not interactions or model.training is None or len(self.features) < 2:
            return model
        frame, family = model.training, model.fitted_family().expected
        outcome = model.response.read(frame)
        _, residual, weight = family.rows(model.link_at(frame), outcome)
        # The score's variance, as dispersion and unequal weights make it.
        scale = max(outcome.counts @ residual**2 / (outcome.counts @ weight), 1e-290)
        scale = scale if family.has_scale or outcome.has_weights else max(model.dispersion, 1.0)
        scores, weights = (outcome.counts * each / scale for each in (residual, weight))
        unit = np.sqrt(scale) if family.is_least_squares else 1.0  # Of the linear predictor.
        most = min(interactions, (limits.COEFFICIENTS - model.encoding.width) // 150)
        pairs = helpful_pairs(self._ranked(model), scores * unit, weights * unit**2, most)
        return fit([*terms, *map(self._interaction, pairs)]) if pairs else model

    def _ranked(self, model: SmoothModel) -> list[Feature]:
        """A monotone column has no interaction, which could undo that."""
        encoding, spreads = model.encoding, dict[str, float]()
        owners = {block.term: block.variables for block in encoding.blocks}
        owners |= {label: curve.covariates for curve, _, label, _ in encoding.splines()}
        for term, sd in model.importance.items():
            for place in owners.get(term, ()):
                spreads.setdefault(encoding.variables[place].source.columns[0], round(sd, 8))
        free = [each for each in self.features if each.name not in self.shapes]
        return sorted(free, key=lambda each: -spreads.get(each.name, 0.0))
