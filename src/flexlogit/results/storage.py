"""The file format of saved models: versioned JSON with a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from flexlogit import limits
from flexlogit.errors import ModelFileError
from flexlogit.report.files import replacing
from flexlogit.results import codec
from flexlogit.results.base import Result

FORMAT = "flexlogit-model"
# Saved fields are those of the records. Changing any needs a new version here, a migration in
# `read`, and a new fixture beside the old ones in tests/saved.
FORMAT_VERSION = 1


def checksum(model: Any) -> str:
    canonical = json.dumps(model, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def write(result: Result, path: str | os.PathLike[str]) -> None:
    model = codec.encode(result)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": result.about.verb}
    text = json.dumps({**header, "sha256": checksum(model), "model": model}, allow_nan=False)
    with replacing(path) as stream:
        stream.write(text + "\n")


def read(path: str | os.PathLike[str]) -> tuple[str, Any]:
    """The kind of model, and its fields."""
    name = os.fspath(path)
    try:
        file = Path(name).expanduser()
        if file.stat().st_size > limits.MODEL_FILE_BYTES:
            raise ModelFileError(f"{name!r} is larger than any saved model can be.")
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise ModelFileError(f"Cannot open {name!r}: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise damaged(name, "it is not whole JSON") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ModelFileError(
            f"{name!r} is not a saved flexlogit model. Make one with save() or --save."
        )
    version = content.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ModelFileError(
            f"{name!r} was saved by a newer flexlogit, in format {version}; this one reads "
            f"formats up to {FORMAT_VERSION}. Upgrade flexlogit."
        )
    if version != FORMAT_VERSION or content.get("sha256") != checksum(content.get("model")):
        raise damaged(name, "it has changed since it was saved")
    return str(content.get("kind")), content["model"]


def damaged(name: str, reason: str) -> ModelFileError:
    return ModelFileError(f"{name!r} is damaged: {reason}. Restore a copy, or fit the model again.")
