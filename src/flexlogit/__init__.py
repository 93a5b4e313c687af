"""Hidden groups, curves and thresholds, for when one logistic regression is not enough."""

from importlib import import_module
from typing import Any

from flexlogit.errors import (
    DataError,
    FitError,
    FlexlogitError,
    FlexlogitWarning,
    FormulaError,
    LimitError,
    ModelFileError,
    OptionError,
)
from flexlogit.version import __version__

# The numerical libraries load on first use, which keeps `flexlogit --help` quick.
lazy from flexlogit.api import (
    change_power,
    change_test,
    cluster,
    compare,
    explore,
    pool,
    smooth,
    table,
    threshold,
)
lazy from flexlogit.saving.storage import load

__all__ = [
    "DataError",
    "FitError",
    "FlexlogitError",
    "FlexlogitWarning",
    "FormulaError",
    "LimitError",
    "ModelFileError",
    "OptionError",
    "__version__",
    "change_power",
    "change_test",
    "cluster",
    "compare",
    "datasets",
    "explore",
    "load",
    "pool",
    "smooth",
    "table",
    "threshold",
]


def __getattr__(name: str) -> Any:
    if name in ("api", "datasets", "estimators"):
        return import_module(f"flexlogit.{name}")
    raise AttributeError(f"module 'flexlogit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
