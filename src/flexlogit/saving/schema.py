"""Format 2. The keys are the format: a class may change freely, but changing a key or its kind
needs a new version, a migration, and new fixtures beside the old ones in tests/saved.
"""

from typing import Any

from flexlogit.design.encoding import Block, Curve, Encoding, Variable
from flexlogit.design.formula import Input
from flexlogit.design.grouping import RandomColumns
from flexlogit.design.missing import Fill
from flexlogit.design.percentiles import Percentiles
from flexlogit.design.response import Response
from flexlogit.engine.splines import Spline
from flexlogit.families import Family
from flexlogit.inference.bands import Correction
from flexlogit.inference.components import Component
from flexlogit.inference.curves import CurveSummary
from flexlogit.inference.estimates import Estimates
from flexlogit.inference.hazards import Baseline
from flexlogit.methods.change.estimation import Rival
from flexlogit.methods.change.evidence import Evidence
from flexlogit.methods.cluster.layout import Spread
from flexlogit.results.base import About
from flexlogit.results.breaks import Axis, Break, Choice
from flexlogit.results.change import Calibration
from flexlogit.results.cluster import ClusterModel
from flexlogit.results.random import RandomFactor
from flexlogit.results.smooth import SmoothModel
from flexlogit.results.survival import Hazards
from flexlogit.results.threshold import ThresholdModel
from flexlogit.saving.codec import (
    FLAG,
    MATRIX,
    NUMBER,
    SYMMETRIC,
    TEXT,
    VECTOR,
    WHOLE,
    many,
    mapping,
    optional,
    record,
)

VERSION = 2

_RANGE = many(NUMBER, count=2)
_INPUT = record(
    Input,
    label=TEXT,
    source=TEXT,
    spelling=TEXT,
    treatment=TEXT,
    degree=WHOLE,
    reference=optional(TEXT),
)
_VARIABLE = record(
    Variable,
    source=_INPUT,
    levels=many(TEXT),
    typical=NUMBER,
    extent=_RANGE,
    shift=NUMBER,
    unit=NUMBER,
    is_date=FLAG,
)
_SPLINE = record(Spline, knots=VECTOR, order=WHOLE, is_cyclic=FLAG)
_ENCODING = record(
    Encoding,
    variables=many(_VARIABLE),
    blocks=many(record(Block, term=TEXT, variables=many(WHOLE), full=many(FLAG))),
    curves=many(
        record(
            Curve,
            covariate=WHOLE,
            by=optional(WHOLE),
            spline=_SPLINE,
            partner=optional(WHOLE),
            across=optional(_SPLINE),
        )
    ),
    center=VECTOR,
    scale=VECTOR,
)
_ESTIMATES = record(
    Estimates,
    values=VECTOR,
    covariance=SYMMETRIC,
    diverging=MATRIX,
    residual_df=NUMBER,
    own_df=optional(VECTOR),
)
_RANDOM = record(
    RandomFactor,
    columns=record(RandomColumns, factors=many(_INPUT), encoding=_ENCODING),
    fitted=record(
        Component,
        covariance=SYMMETRIC,
        sd_intervals=("intervals", MATRIX),
        levels=("names", many(TEXT)),
        means=MATRIX,
        covariances=("doubts", MATRIX),
    ),
)
_BREAK = record(
    Break,
    location=NUMBER,
    group=optional(WHOLE),
    regions=many(_RANGE),
    is_open=many(FLAG, count=2),
    on_edge=FLAG,
    p_value=NUMBER,
    cutoff=NUMBER,
    profile_locations=("stops", VECTOR),
    profile_logliks=("heights", VECTOR),
)
_MODEL: dict[str, Any] = {
    "about": record(
        About,
        verb=TEXT,
        formula=TEXT,
        family=TEXT,
        settings=mapping(TEXT),
        seed=WHOLE,
        level=NUMBER,
        version=TEXT,
        outcome=TEXT,
        reading=optional(TEXT),
        rows=WHOLE,
        dropped=WHOLE,
        events=optional(WHOLE),
        sample=optional(TEXT),
        serial_correlation=("correlation", optional(NUMBER)),
    ),
    "notes": many(TEXT, list),
    "response": record(
        Response,
        family=record(Family, name=TEXT, link=("link_name", TEXT), scores=("levels", many(NUMBER))),
        outcome=_INPUT,
        trials=optional(_INPUT),
        counts=optional(_INPUT),
        offsets=many(_INPUT),
        levels=many(TEXT),
        is_proportion=FLAG,
        weights=optional(_INPUT),
        mean_weight=NUMBER,
        std_errors=("errors", optional(_INPUT)),
        times=many(_INPUT),
        strata=many(_INPUT),
        horizon=optional(NUMBER),
    ),
    "encoding": _ENCODING,
    "raw_columns": ("raw", many(_VARIABLE)),
    "estimates": _ESTIMATES,
    "loglik": NUMBER,
    "curves": (
        "summaries",
        many(
            record(
                CurveSummary,
                edf=NUMBER,
                p_value=NUMBER,
                p_nonlinear=NUMBER,
                complexity=NUMBER,
                lam=NUMBER,
                design_effect=NUMBER,
            )
        ),
    ),
    "smoothing_variance": SYMMETRIC,
    "correction": record(Correction, shift=VECTOR, variance=SYMMETRIC),
    "fills": many(record(Fill, column=TEXT, number=NUMBER, level=optional(TEXT), is_date=FLAG)),
    "term_moments": mapping(_RANGE),
    "percentiles": mapping(many(NUMBER, Percentiles._make, count=6)),
}
_REGRESSION = _MODEL | {"edf": NUMBER, "dispersion": NUMBER, "cov_type": TEXT, "firth": FLAG}
_REGRESSION |= {"random_effects": ("random", many(_RANDOM)), "row_sd": many(NUMBER)}
_HAZARDS = record(
    Hazards,
    baseline=record(Baseline, table=MATRIX, places=VECTOR, slopes=MATRIX),
    factors=many(_VARIABLE),
    combinations=many(WHOLE),
    follow_up=_RANGE,
    checks=mapping(many(NUMBER, count=3)),
)
_REGRESSION["hazards"] = "known_hazards", many(_HAZARDS, list)
_REGRESSION["concordance"] = "known_concordance", many(many(NUMBER, count=4), list)

MODELS = {
    "smooth": record(SmoothModel, **_REGRESSION, deviance=NUMBER),
    "threshold": record(
        ThresholdModel,
        **_REGRESSION,
        axis=record(
            Axis,
            variable=_VARIABLE,
            by=optional(_VARIABLE),
            effect_of=optional(_VARIABLE),
            centre=NUMBER,
        ),
        shape=TEXT,
        unit=NUMBER,
        thresholds=("found", many(_BREAK)),
        moving_kinks=("moved", many(WHOLE)),
        choice=record(
            Choice,
            count=WHOLE,
            p_values=many(NUMBER),
            is_given=FLAG,
            evidence=optional(record(Evidence, threshold=NUMBER, curve=NUMBER, line=NUMBER)),
            p_differ=NUMBER,
        ),
        test=(
            "calibration",
            record(
                Calibration,
                method=TEXT,
                statistic=NUMBER,
                p_value=NUMBER,
                draws=WHOLE,
                null_model=TEXT,
            ),
        ),
        loglik_null=NUMBER,
        rivals=many(record(Rival, fall=NUMBER, estimates=_ESTIMATES)),
        single_line=("line", many(NUMBER, count=5)),
    ),
    "cluster": record(
        ClusterModel,
        **_MODEL,
        k=WHOLE,
        mixture_k=WHOLE,
        criterion=TEXT,
        shared=many(FLAG),
        membership_encoding=_ENCODING,
        groups=optional(_INPUT),
        selection=("selection_columns", mapping(many(NUMBER))),
        selection_spreads=many(TEXT),
        spread=("within", record(Spread, errors=FLAG, effects=many(many(NUMBER)))),
        random_slopes=("slopes", many(WHOLE)),
        censoring=many(NUMBER),
        spikes=many(_RANGE),
        added=many(TEXT),
        unestimated=MATRIX,
        extents=MATRIX,
        proportions=VECTOR,
        proportion_errors=VECTOR,
        entropy=NUMBER,
    ),
}
