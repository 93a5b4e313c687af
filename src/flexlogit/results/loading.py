"""Opening a saved model."""

import os

import numpy as np

from flexlogit.errors import ModelFileError
from flexlogit.results import codec, storage
from flexlogit.results.cluster import ClusterModel
from flexlogit.results.model import Model
from flexlogit.results.smooth import SmoothModel
from flexlogit.results.threshold import ThresholdModel

_KINDS = {"cluster": ClusterModel, "smooth": SmoothModel, "threshold": ThresholdModel}


def load(path: str | os.PathLike[str]) -> Model:
    """Open a model written by `save`. Nothing in the file is ever run."""
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"load takes the path of a saved model, not a {type(path).__name__}.")
    try:
        kind, fields = storage.read(path)
        with np.errstate(all="ignore"):
            model: Model = codec.decode(_KINDS[kind], fields)
            model.rehearse()
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise storage.damaged(os.fspath(path), f"its parts do not fit together ({error})") from None
    return model
