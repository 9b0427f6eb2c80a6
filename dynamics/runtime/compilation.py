"""Numba kernels whose on-disk cache is keyed by everything that is compiled into them.

Numba validates a cached kernel against its own source file only, although the machine code also contains the kernels
and constants that the file imports. Numba names the cache files after a function's `__qualname__`, so a digest there
separates the versions, and the files of another version are never opened.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

_DIGEST_LENGTH = 12


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `njit(cache=True, **options)`. Import a kernel's dependencies by name, not by module."""

    def compile_function(function: Callable[..., Any]) -> Any:
        function.__qualname__ = f"{function.__name__}_{_compute_digest(function, options)}"
        return njit(cache=True, error_model="numpy", **options)(function)

    return compile_function


def _compute_digest(function: Callable[..., Any], options: dict[str, Any]) -> str:
    digest = hashlib.sha256(_read_source(function))
    for name, option in sorted(options.items()):
        digest.update(repr((name, sorted(option) if isinstance(option, set) else option)).encode())
    for name, value in sorted(function.__globals__.items()):
        if not name.startswith("__"):
            digest.update(_serialize_global(value))
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _serialize_global(value: Any) -> bytes:
    """Return what Numba would compile into a kernel that refers to `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, int | float | str):
        return repr(value).encode()
    if isinstance(value, tuple):
        return b",".join(map(_serialize_global, value))
    if isinstance(value, type):
        return repr(getattr(value, "_fields", "")).encode()
    if type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):  # a kernel or an intrinsic
        return str(value.__wrapped__.__qualname__).encode() + _read_source(value.__wrapped__)
    return b""


def _read_source(function: Callable[..., Any]) -> bytes:
    return Path(inspect.getfile(function)).read_bytes()
