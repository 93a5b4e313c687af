"""Timing the peers in one R process and one Python process, which stay warm as ours does."""

import json
import math
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers, timing

_MARK = "timed:"
_R_START = f"""
suppressMessages({{ {"; ".join(f"library({each})" for each in peers.R_PACKAGES)} }})
timed <- function(file, setup, code, warm_up) {{
  set.seed(1)
  scope <- list2env(list(d = as.data.frame(fread(file, stringsAsFactors = TRUE))), parent = globalenv())
  eval(parse(text = setup), scope)
  code <- parse(text = code)
  seconds <- function() {{
    started <- Sys.time()
    value <<- suppressWarnings(eval(code, scope))
    as.numeric(Sys.time() - started, units = "secs")
  }}
  times <- if (warm_up) seconds()
  times <- times[times > {timing.SLOW}]
  while (sum(times) < {timing.ENOUGH} && length(times) < {timing.MOST_CALLS}) times <- c(times, seconds())
  value <- if (is.numeric(value) && length(value) == 1) sprintf("%.4f", value) else "null"
  cat("\\n{_MARK}[", min(times), ",", value, "]\\n")
  flush(stdout())
}}
"""  # noqa: E501
_PYTHON_LOOP = f"""
import json, sys, pandas as pd, polars as pl, gpboost, mgcv_rust, pygam, ruptures, svy
from benchmarks.timing import best_seconds
for line in sys.stdin:
    file, setup, code, warm_up = json.loads(line)
    d, code = pd.read_csv(file), compile(code, "peer", "exec")
    exec(setup)
    print("\\n{_MARK}", json.dumps([best_seconds(lambda: exec(code), warm_up), None]), flush=True)
"""


class Timing(NamedTuple):
    seconds: float  # Infinite if the peer was stopped, and NaN if it failed.
    value: float | None = None


class Sessions:
    def __init__(self) -> None:
        self._running: dict[str, subprocess.Popen] = {}

    def close(self) -> None:
        for language in list(self._running):
            self._stop(language)

    def time(
        self, name: str, code: str, file: Path, setup: str, warm_up: bool, patience: float
    ) -> Timing:
        """With the data in memory. `patience` is the most seconds to wait for the answer."""
        if name.startswith(peers.IN_PYTHON):
            language, request = "Python", json.dumps([str(file), setup, code, warm_up])
        else:
            texts = ", ".join(map(json.dumps, (str(file), setup, code)))
            language, request = "R", f"timed({texts}, {str(warm_up).upper()})"
        process = self._running.get(language) or self._start(language)
        process.stdin.write(f"{request}\n".encode())
        deadline, output = time.monotonic() + patience, b""
        while not (_MARK.encode() in output and output.endswith(b"]\n")):
            if not select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                self._stop(language)
                return Timing(math.inf)
            if not (more := os.read(process.stdout.fileno(), 65536)):
                print(f"{name} failed: {output[-300:].decode(errors='replace')}", file=sys.stderr)
                self._stop(language)
                return Timing(math.nan)
            output += more
        return Timing(*json.loads(output.rpartition(_MARK.encode())[2]))

    def _start(self, language: str) -> subprocess.Popen:
        is_r = language == "R"
        process = self._running[language] = subprocess.Popen(
            [peers.rscript(), "-"] if is_r else [peers.python(), "-c", _PYTHON_LOOP],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=Path(__file__).parents[1],
        )
        if is_r:
            process.stdin.write(_R_START.encode())
        return process

    def _stop(self, language: str) -> None:
        with self._running.pop(language) as process:
            process.kill()
