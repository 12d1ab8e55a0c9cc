"""Keeping subnormals, although another library may have told this thread to flush them."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
(_SUBNORMAL,) = struct.unpack("d", struct.pack("q", 1))  # a literal could be parsed as zero


def keeps_subnormals(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a function in IEEE 754's default mode, and then restore the caller's.

    The mode covers NumPy's casts and comparisons too, so it is set around a whole public call.
    """

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if _SUBNORMAL + _SUBNORMAL:
            return function(*args, **options)
        libc, callers = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        # C's FE_DFL_ENV
        default = libc._FE_DFL_ENV if sys.platform == "darwin" else ctypes.c_void_p(-1)
        libc.fegetenv(callers)
        try:
            libc.fesetenv(default)
            return function(*args, **options)
        finally:
            libc.fesetenv(callers)

    return guarded if os.name == "posix" else function
