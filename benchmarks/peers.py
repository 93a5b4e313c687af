"""Installing the peers in benchmarks/.peers, and timing them in their own processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).with_name(".peers")
_R_PACKAGES = ["mgcv", "flexmix", "segmented", "maxstat", "data.table"]
_PYTHON_PACKAGES = ["pygam", "mgcv-rust", "pandas"]
PATIENCE = 60  # Seconds after which a peer is stopped, unless it is a headline's.

# Both programs repeat a quick call for half a second, and print the shortest time and its value.
_R = """
suppressMessages({{ {libraries} }}); set.seed(1)
d <- as.data.frame(fread("{file}", stringsAsFactors = TRUE)); {setup}
times <- c()
while (sum(times) < 0.5 && length(times) < 50) {{
  started <- Sys.time(); value <- suppressWarnings({{ {code} }})
  times <- c(times, as.numeric(Sys.time() - started, units = "secs"))
}}
value <- if (is.numeric(value) && length(value) == 1) sprintf("%.4f", value) else "null"
cat("\\n[", min(times), ",", value, "]\\n")
"""
_PYTHON = """
import json, time, pandas as pd, mgcv_rust, pygam
d, times = pd.read_csv("{file}"), []
while sum(times) < 0.5 and len(times) < 50:
    started = time.perf_counter(); {code}
    times.append(time.perf_counter() - started)
print(json.dumps([min(times), None]))
"""


def rscript() -> str:
    return str(HOME / "r" / "bin" / "Rscript")


def install() -> None:
    if not Path(rscript()).exists():
        installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if installer is None:
            sys.exit("The R peers come from conda-forge. Install micromamba, and run this again.")
        packages = [f"r-{name}" for name in _R_PACKAGES]
        subprocess.run(
            [installer, "create", "-qy", "-p", HOME / "r", "-c", "conda-forge", *packages],
            check=True,
        )
    if not (HOME / "python" / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", HOME / "python"], check=True)
        subprocess.run(
            [HOME / "python" / "bin" / "pip", "install", "-q", *_PYTHON_PACKAGES], check=True
        )
        (HOME / "python" / "ready").touch()


def versions() -> str:
    names = ", ".join(f'"{name}"' for name in _R_PACKAGES)
    code = (
        f'cat("R ", format(getRversion()), sapply(c({names}), function(p) '
        'paste0(", ", p, " ", packageVersion(p))), sep = "")'
    )
    r = subprocess.run([rscript(), "-e", code], capture_output=True, text=True, check=True).stdout
    code = (
        'from importlib.metadata import version as v; print(f"pyGAM '
        "{v('pygam')}, mgcv-rust {v('mgcv-rust')}\", end='')"
    )
    return (
        f"{r}, "
        + subprocess.run(
            [HOME / "python" / "bin" / "python", "-c", code],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    )


def time_peer(
    name: str, code: str, file: Path, setup: str = "", patience: int = PATIENCE
) -> tuple[float, float | None]:
    """Seconds with the data in memory, infinite if it was stopped; and the value returned."""
    if name.startswith(("pyGAM", "mgcv-rust")):
        command, program = (
            [HOME / "python" / "bin" / "python", "-"],
            _PYTHON.format(file=file, code=code),
        )
    else:
        libraries = "; ".join(f"library({each})" for each in _R_PACKAGES)
        command, program = (
            [rscript(), "-"],
            _R.format(libraries=libraries, file=file, code=code, setup=setup),
        )
    try:
        done = subprocess.run(
            command, input=program, capture_output=True, text=True, timeout=patience
        )
    except subprocess.TimeoutExpired:
        return float("inf"), None
    if done.returncode:
        print(f"{name} failed: {done.stderr[-300:]}", file=sys.stderr)
        return float("nan"), None
    return tuple(json.loads(done.stdout.splitlines()[-1]))
