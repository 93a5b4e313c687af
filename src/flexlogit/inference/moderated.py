"""The default variance of each row's score: its squared residual, moderated toward the model's.

With r the residual, h the leverage and v the modelled variance, a row's variance is

    B r²/(1 − h) + (1 − B) v,    B = (1 − h) / (1 − h + ν h)

so a term that 1/h rows decide has its residuals averaged with ν rows' worth of the model. Residuals
alone (HC2) mislead where rows are few and errors skewed, so ν grows with the squared skewness. The
model alone misleads where the spread is larger, so B goes to 1 where nearby rows show that. As
rows accumulate, B goes to 1 everywhere.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flexlogit.engine.chunks import Chunks
from flexlogit.engine.jit import kernel
from flexlogit.engine.rowmath import packed
from flexlogit.fitting.dispersion import Modelled
from flexlogit.fitting.fit import Fit
from flexlogit.fitting.rows import Residuals
from flexlogit.fitting.spread import Spread

ONE_ROW = 6.0  # The most that a single row may add to any squared z statistic.
_PRIOR_ROWS, _PRIOR_ROWS_PER_SKEW = 2.0, 15.0
_WIDER_FROM, _WIDER_PER_SKEW, _WIDER_OVER = 0.5, 0.8, 2.0  # In z statistics.
FEW_ROWS = 200  # Variances that rest on more are as good as known.


@dataclass(frozen=True)
class Variances:
    source: Standardised
    modelled: np.ndarray
    trust: np.ndarray  # B
    values: np.ndarray

    @property
    def at(self) -> Residuals:
        return self.source.at


@dataclass(frozen=True)
class Standardised:
    at: Residuals
    modelled: np.ndarray
    distance: np.ndarray  # The size of the studentised residual.

    @classmethod
    def of(cls, at: Residuals, modelled: np.ndarray) -> Self:
        return cls(at, modelled, np.abs(at.residual) / np.sqrt(modelled * (1 - at.leverage)))


def _standardise(rows: Modelled) -> Standardised:
    return Standardised.of(*rows)


def _moments(rows: Standardised, unit: float) -> np.ndarray:
    residual, modelled = rows.at.residual / unit, rows.modelled / unit**2
    parts = residual**2 * residual, modelled * np.sqrt(modelled), rows.distance
    return np.array([rows.at.total(each) for each in parts])


def _spread(rows: Standardised, typical: float) -> np.ndarray:
    """A bounded measure, to which one wild row adds little."""
    return rows.distance / (rows.distance + typical)


def _spread_sums(rows: Standardised, typical: float) -> tuple[np.ndarray, ...]:
    at, spread = rows.at, _spread(rows, typical)
    root, sums = at.rows.counted(np.sqrt(at.weight)), at.rows.matrix.sums
    return sums(root * spread), sums(root), np.array([at.total(spread), at.total(spread**2)])


def bounded(z: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """Each z with the parts in its row of `alone` cut to √ONE_ROW, if that makes it smaller."""
    cut = z - (alone - np.clip(alone, -np.sqrt(ONE_ROW), np.sqrt(ONE_ROW))).sum(axis=1)
    return np.where(np.abs(cut) < np.abs(z), cut, z)


def prior_rows(skew: float) -> float:
    """ν"""
    return _PRIOR_ROWS + _PRIOR_ROWS_PER_SKEW * skew**2


def _moderate(
    rows: Standardised, skew: float, widening: np.ndarray, spread: Spread | None
) -> Variances:
    """`widening` are the coefficients of the spread's own regression, in its standard errors."""
    at = rows.at
    modelled = rows.modelled if spread is None else rows.modelled * spread.at(at.rows.matrix)
    leverage, rest = at.leverage, 1 - at.leverage
    trust = rest / (rest + prior_rows(skew) * leverage)
    wider = at.rows.matrix.times(widening) * np.sqrt(at.weight / leverage)
    wider = (wider - _WIDER_FROM - _WIDER_PER_SKEW * abs(skew)) / _WIDER_OVER
    # A row that decides its own fit has no residual to show.
    trust += (1 - trust) * np.clip(wider, 0.0, 1.0) * (rest > 1e-4)
    own = at.residual**2 / rest
    # Left out, the row has the residual r/(1 − h), and the others' fit the variance v(1 − h)/h.
    least = (own / (rest * ONE_ROW) - modelled * rest / leverage) * (rest > 1e-4)
    return Variances(rows, modelled, trust, np.maximum(trust * own + (1 - trust) * modelled, least))


def moderated_variances(fit: Fit) -> Chunks[Variances]:
    rows, inverse = fit.modelled.derive(_standardise), fit.likelihood.in_coefficients(fit.inverse)
    return moderated(rows, fit.observations, inverse, fit.scale, fit.spread)[0]


def moderated(
    rows: Chunks[Standardised],
    count: float,
    inverse: np.ndarray,
    scale: float,
    spread: Spread | None,
) -> tuple[Chunks[Variances], float]:
    """And the skewness. `scale` is about a squared residual, and keeps their cubes in range."""
    cubes, powers, distance = rows.total(_moments, np.sqrt(scale))
    skew = cubes / max(powers, 1e-290)
    across, level, (total, total_squares) = rows.total(_spread_sums, distance / count + 1e-300)
    sd = np.sqrt(max(total_squares / count - (total / count) ** 2, 1e-12))
    widening = inverse[:, : across.size] @ (across - total / count * level) / sd
    return rows.derive(_moderate, skew, widening, spread), float(skew)


def _noise(rows: Variances, inverse: np.ndarray) -> np.ndarray:
    at, out = rows.at, np.zeros(inverse.shape[1])
    few = np.flatnonzero(at.leverage > 1 / FEW_ROWS)
    if few.size:
        factors = at.rows.counted((rows.trust * rows.modelled) ** 2 / (1 - at.leverage))[few]
        _fourth_powers(*at.rows.matrix.take(few).entries(), inverse, factors, out)
    return out


def satterthwaite_df(fit: Fit, variances: Chunks[Variances], modelled: np.ndarray) -> np.ndarray:
    """Each linear coefficient's degrees of freedom: (Σ a² v)² / Σ (a² B v)²/(1 − h).

    a is a row's loading in the coefficient, and `modelled` the coefficient's Σ a² v.
    """
    linear, most = len(fit.terms.names), max(fit.residual_df, 1.0)
    sd = np.sqrt(np.maximum(modelled[:linear], 1e-300))
    inverse = packed(fit.likelihood.in_coefficients(fit.inverse)[:, :linear] / sd)
    df = np.full(fit.coefficients.size, most)
    df[:linear] = np.clip(1 / (variances.total(_noise, inverse) + 1e-300), 1.0, most)
    return df


@kernel
def _fourth_powers(
    columns: np.ndarray,
    values: np.ndarray,
    inverse: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
) -> None:
    loadings = np.empty(out.size)
    for i in range(factors.size):
        for j in range(out.size):
            loadings[j] = 0.0
        for entry in range(columns.shape[1]):
            value, row = values[i, entry], inverse[columns[i, entry]]
            if value != 0.0:
                for j in range(out.size):
                    loadings[j] += value * row[j]
        for j in range(out.size):
            square = loadings[j] * loadings[j]
            out[j] += factors[i] * square * square
