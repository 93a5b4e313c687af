"""The checks of each verb. A check takes a call and its result, and yields what is wrong."""

from trust.checks import conclusions, figures, soundness, summaries

_OF_MODELS = {
    "sensible": soundness.sensible,
    "coefficients": figures.coefficients,
    "intervals": conclusions.intervals,
    "summary": summaries.tables,
}
CHECKS = {
    "smooth": _OF_MODELS
    | {
        "curve": figures.curves,
        "curve-interval": figures.curve_intervals,
        "plot": figures.curve_plot,
        "verdict": conclusions.smooth_verdict,
        "seed": conclusions.smooth_seed,
    },
    "threshold": _OF_MODELS
    | {
        "effects": figures.effects,
        "headline": summaries.threshold_headline,
        "plot": figures.threshold_plot,
        "verdict": conclusions.threshold_verdict,
        "seed": conclusions.search_seed,
    },
    "change_test": {
        "sensible": soundness.sensible,
        "means": figures.means,
        "verdict": conclusions.change_verdict,
        "seed": conclusions.search_seed,
    },
    "cluster": _OF_MODELS
    | {
        "plot": figures.cluster_plot,
        "verdict": conclusions.cluster_verdict,
        "seed": conclusions.cluster_seed,
    },
    "explore": {
        "sensible": soundness.sensible,
        "verdict": conclusions.explore_verdict,
        "call": conclusions.explore_call,
        "seed": conclusions.explore_seed,
    },
}
