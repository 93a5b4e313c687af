"""The file format of saved models: versioned JSON with a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from flexlogit import limits
from flexlogit.errors import ModelFileError
from flexlogit.report.files import replacing
from flexlogit.results.model import Model
from flexlogit.saving import schema
from flexlogit.saving.migrations import MIGRATIONS

FORMAT = "flexlogit-model"
_MISFITS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


def checksum(model: Any) -> str:
    canonical = json.dumps(model, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def write(result: Model, path: str | os.PathLike[str]) -> None:
    model = schema.MODELS[result.about.verb].encode(result)
    header = {"format": FORMAT, "format_version": schema.VERSION, "kind": result.about.verb}
    text = json.dumps({**header, "sha256": checksum(model), "model": model}, allow_nan=False)
    with replacing(path) as stream:
        stream.write(text + "\n")


def load(path: str | os.PathLike[str]) -> Model:
    """Open a model written by `save`. Nothing in the file is ever run."""
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"load takes the path of a saved model, not a {type(path).__name__}.")
    try:
        version, kind, fields = _read(path)
        with np.errstate(all="ignore"):
            for each in range(version, schema.VERSION):
                fields = MIGRATIONS[each](kind, fields)
            model: Model = schema.MODELS[kind].decode(fields)
            model.rehearse()
    except ModelFileError:
        raise
    except _MISFITS as error:
        raise _damaged(os.fspath(path), f"its parts do not fit together ({error})") from None
    return model


def _read(path: str | os.PathLike[str]) -> tuple[int, str, Any]:
    """The format's version, the kind of model, and its fields."""
    name = os.fspath(path)
    try:
        file = Path(name).expanduser()
        if file.stat().st_size > limits.MODEL_FILE_BYTES:
            raise ModelFileError(f"{name!r} is larger than any saved model can be.")
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise ModelFileError(f"Cannot open {name!r}: {error.strerror}.") from None
    except json.JSONDecodeError, UnicodeError, RecursionError:
        raise _damaged(name, "it is not whole JSON") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ModelFileError(
            f"{name!r} is not a saved flexlogit model. Make one with save() or --save."
        )
    version = content.get("format_version")
    if type(version) is int and version > schema.VERSION:
        raise ModelFileError(
            f"{name!r} was saved by a newer flexlogit, in format {version}; this one reads "
            f"formats up to {schema.VERSION}. Upgrade flexlogit."
        )
    if version not in (*MIGRATIONS, schema.VERSION) or content.get("sha256") != checksum(
        content.get("model")
    ):
        raise _damaged(name, "it has changed since it was saved")
    return int(version), str(content.get("kind")), content["model"]


def _damaged(name: str, reason: str) -> ModelFileError:
    return ModelFileError(f"{name!r} is damaged: {reason}. Restore a copy, or fit the model again.")
