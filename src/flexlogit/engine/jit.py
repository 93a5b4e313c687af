"""Compiling kernels: the one place that knows Numba's options and its disk cache."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

# Numba renews a cached kernel only when the kernel's own file changes. Kernels in other files
# call these helpers, so the helpers' text goes into the name under which each kernel is cached.
_SHARED_HELPERS = ("jit.py", "simd.py", "rowmath.py")
_STAMP = hashlib.sha256(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED_HELPERS)
).hexdigest()[:8]


def _compiler(flags: set[str], entry: bool) -> Callable[[Callable[..., Any]], Any]:
    options: dict[str, Any] = {
        "nogil": True,
        "fastmath": flags,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "no_cpython_wrapper": not entry,
    }

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_STAMP}"
        try:
            return numba.njit(function, cache=entry, **options)
        except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
            return numba.njit(function, **options)

    return decorate


# No flag lets the compiler assume finite numbers. `summing` may reorder additions, which
# vectorises sums but would undo the range reductions of exp and log.
kernel = _compiler({"contract"}, entry=True)
helper = _compiler({"contract"}, entry=False)
summing = _compiler({"contract", "reassoc", "nsz"}, entry=False)


class _CompileNotice(event.Listener):
    said = False

    def on_start(self, happening: Any) -> None:
        ours = happening.data["dispatcher"].py_func.__module__.startswith("flexlogit.")
        if ours and not self.said:
            self.said = True
            print("flexlogit: compiling for this machine (first run only)...", file=sys.stderr)

    def on_end(self, happening: Any) -> None:
        """The notice needs no closing line."""


event.register("numba:compile", _CompileNotice())
