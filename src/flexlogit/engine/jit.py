"""Compiling kernels: the one place that knows Numba's options and its disk cache."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback, event
from numba.core.runtime import rtsys

# Numba renews a cached kernel only when the kernel's own file changes. Kernels in other files
# call these helpers, so the helpers' text goes into the name under which each kernel is cached.
_SHARED_HELPERS = ("jit.py", "simd.py", "rowmath.py")
_STAMP = hashlib.sha256(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED_HELPERS)
).hexdigest()[:8]


class _OptionalCache(caching.FunctionCache):
    """Numba's own lets a full disk stop the call, although the kernel is compiled by then."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first imports all that it can compile, which takes a fifth of a second.
        Compiled code needs only its run time.
        """
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            with suppress(OSError):
                self.flush()  # The index is written first, and could now name an older kernel.


def _compiler(flags: set[str], entry: bool, allocates: bool) -> Callable[[Callable[..., Any]], Any]:
    options: dict[str, Any] = {
        "nogil": True,
        "fastmath": flags,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "no_cpython_wrapper": not entry,
        # Numba counts references to every view of an array, which can cost more than a short loop.
        "_nrt": allocates,
    }

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_STAMP}"
        dispatcher = numba.njit(function, **options)
        if entry:
            with suppress(RuntimeError):  # No folder for a cache is writable.
                dispatcher._cache = _OptionalCache(function)  # All that cache=True does.
        return dispatcher

    return decorate


# No flag lets the compiler assume finite numbers. `summing` may reorder additions, which
# vectorises sums but would undo the range reductions of exp and log.
kernel = _compiler({"contract"}, entry=True, allocates=True)
allocating = _compiler({"contract"}, entry=False, allocates=True)
helper = _compiler({"contract"}, entry=False, allocates=False)
summing = _compiler({"contract", "reassoc", "nsz"}, entry=False, allocates=False)


class Routine:
    """A compiled function of counts and pointers, which kernels reach by its address.

    So a kernel is compiled once for all families, and a family only when it is first used.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        function.__qualname__ += f"_{_STAMP}"
        self._function = function

    @cached_property
    def _compiled(self) -> Any:
        *kinds, _ = self._function.__annotations__.values()
        pointer = numba.types.CPointer(numba.float64)
        arguments = tuple(numba.int64 if kind is int else pointer for kind in kinds)
        options = {"fastmath": {"contract"}, "error_model": "numpy"}
        compiled = ccallback.CFunc(self._function, (arguments, numba.void), {}, options)
        with suppress(RuntimeError):
            compiled._cache = _OptionalCache(self._function)
        compiled.compile()
        _KEPT_ALIVE.append(compiled)  # Two threads may both get here, and each use its own.
        return compiled

    @property
    def address(self) -> int:
        return int(self._compiled.address)


Pointer = Any  # To doubles, in a routine's signature.
_KEPT_ALIVE: list[Any] = []


class _CompileNotice(event.Listener):
    said = False

    def on_start(self, happening: Any) -> None:
        # It hears the user's code too, and the functions that Numba generates have no module.
        function = getattr(happening.data["dispatcher"], "py_func", None)
        ours = str(getattr(function, "__module__", None)).startswith("flexlogit.")
        if ours and not self.said:
            self.said = True
            print("flexlogit: compiling for this machine (first run only)...", file=sys.stderr)

    def on_end(self, happening: Any) -> None:
        """The notice needs no closing line."""


event.register("numba:compile", _CompileNotice())
