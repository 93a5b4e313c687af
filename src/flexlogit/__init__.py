"""Hidden groups, curves and thresholds, for when one logistic regression is not enough."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from flexlogit import datasets
    from flexlogit.api import change_power, change_test, cluster, explore, smooth, threshold
    from flexlogit.saving.storage import load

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
    "datasets",
    "explore",
    "load",
    "smooth",
    "threshold",
]


def __getattr__(name: str) -> Any:
    """The numerical libraries load on first use, which keeps `flexlogit --help` quick."""
    if name in ("api", "datasets", "estimators"):
        return import_module(f"flexlogit.{name}")
    if name in __all__:
        return getattr(
            import_module("flexlogit.saving.storage" if name == "load" else "flexlogit.api"), name
        )
    raise AttributeError(f"module 'flexlogit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
