"""Installing the peers in benchmarks/.peers."""

import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).with_name(".peers")
R_PACKAGES = [
    "mgcv",
    "flexmix",
    "segmented",
    "maxstat",
    "data.table",
    "marginaleffects",
    "survival",
]
_PYTHON_PACKAGES = ["pygam", "mgcv-rust", "gpboost", "svy", "ruptures", "pandas", "pyarrow"]
IN_PYTHON = "pyGAM", "mgcv-rust", "GPBoost", "svy", "ruptures"


def rscript() -> str:
    return str(HOME / "r" / "bin" / "Rscript")


def python() -> str:
    return str(HOME / "python" / "bin" / "python")


def _create(name: str, packages: list[str]) -> None:
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        sys.exit("The peers come from conda-forge. Install micromamba, and run this again.")
    command = [installer, "create", "-qy", "-p", HOME / name, "-c", "conda-forge", *packages]
    subprocess.run(command, check=True)


def install() -> None:
    if not Path(rscript()).exists():
        _create("r", [f"r-{name}" for name in R_PACKAGES])
    if not (HOME / "python" / "ready").exists():
        _create("python", ["python=3.14", "pip"])  # mgcv-rust has no build for 3.15.
        subprocess.run(
            [HOME / "python" / "bin" / "pip", "install", "-q", *_PYTHON_PACKAGES], check=True
        )
        (HOME / "python" / "ready").touch()


def versions() -> str:
    names = ", ".join(f'"{name}"' for name in R_PACKAGES)
    code = (
        f'cat("R ", format(getRversion()), sapply(c({names}), function(p) '
        'paste0(", ", p, " ", packageVersion(p))), sep = "")'
    )
    r = subprocess.run([rscript(), "-e", code], capture_output=True, text=True, check=True).stdout
    code = (
        "from importlib.metadata import version; "
        f"print(', '.join(name + ' ' + version(name) for name in {IN_PYTHON}), end='')"
    )
    return (
        f"{r}, "
        + subprocess.run(
            [python(), "-c", code],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    )
