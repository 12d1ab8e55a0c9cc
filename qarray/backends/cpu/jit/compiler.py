"""Compiling an emitting function into a cached Numba `cfunc`.

A kernel is written as ``def name(g, array, ..., integer, ..., *, option, ...)``. Arrays are
annotated `Matrix` or `Pointer`, integers `Value`, and the options are fixed at compile time.
It may return flags. Every kernel has one native signature, so one pool can run them all:

    int64 kernel(int64 *arguments, int64 first_unit, int64 last_unit, void *scratch)
"""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.extending import intrinsic

from .emitter import Emitter, Matrix, data_of
from .isa import Isa
from .vectors import I64, Pointer, Value

Emit = Callable[..., Value | None]

_NATIVE = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64
)
_recipes: dict[str, tuple[Emit, Isa, dict[str, Any]]] = {}
_kernels: dict[tuple[Any, ...], Kernel] = {}
_compiling = threading.RLock()

# A child forked in the middle of another thread's compilation would inherit Numba's locks, held.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )
binding.initialize_native_asmparser()  # inline assembly aborts the process without it


def _source_hash() -> str:
    """Numba's cache sees only this file, so the key covers all that the emitters read."""
    cpu = Path(__file__).parents[1]
    sources = [*sorted(cpu.rglob("*.py")), *sorted((cpu.parents[1] / "_scheme").glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


# Taken at import: after an edit or an upgrade, the code in memory must not be cached as the new.
_SOURCE_HASH = _source_hash()


def _argument_kinds(emit: Emit) -> list[str]:
    parameters = list(inspect.signature(emit).parameters.values())[1:]
    return [p.annotation for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def emit_body(
    builder: Any, emit: Emit, isa: Isa, options: dict[str, Any], native: list[Any]
) -> Any:
    block, first, last, scratch = (Value(builder, value) for value in native)
    readers: dict[str, Callable[[Value], Any]] = {
        "Matrix": Matrix,
        "Pointer": data_of,
        "Value": lambda value: value,
    }
    slots = Pointer.at(block, I64)
    arguments = [readers[kind](slots[i]) for i, kind in enumerate(_argument_kinds(emit))]
    flags = emit(Emitter(builder, isa, first, last, Pointer.at(scratch)), *arguments, **options)
    return I64(0) if flags is None else flags.to(I64).ir


def _typed_body(typing: Any, key: Any, block: Any, first: Any, last: Any, scratch: Any) -> Any:
    if not isinstance(key, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        builder.function.attributes.add("noinline")  # or the wrapper compiles a second copy
        return emit_body(builder, *_recipes[key.literal_value], values[1:])

    return types.int64(key, block, first, last, scratch), generate


_body = intrinsic(prefer_literal=True)(_typed_body)


class Kernel:
    """One compiled specialization."""

    def __init__(self, emit: Emit, isa: Isa, options: dict[str, Any]) -> None:
        recipe = repr((emit.__module__, emit.__name__, isa.name, options, _SOURCE_HASH))
        key = f"{emit.__name__}_{hashlib.sha256(recipe.encode()).hexdigest()[:20]}"
        _recipes[key] = emit, isa, options

        # Closing over anything but a string would defeat Numba's cache.
        def entry(block: int, first: int, last: int, scratch: int) -> int:
            return _body(key, block, first, last, scratch)

        # Cached closures that share a name can load each other's code.
        entry.__name__ = entry.__qualname__ = key
        signature = types.int64(*[types.int64] * 4)
        try:
            self._compiled = numba.cfunc(signature, cache=True, error_model="numpy")(entry)
        except (RuntimeError, OSError):  # no folder to cache in, or no room in it
            self._compiled = numba.cfunc(signature, error_model="numpy")(entry)
        self.address: int = self._compiled.address
        self.call = _NATIVE(self.address)
        self.arguments = len(_argument_kinds(emit))


def compiled(emit: Emit, isa: Isa, **options: Any) -> Kernel:
    key = (emit, isa, *options.items())
    if key not in _kernels:
        with _compiling:
            if key not in _kernels:
                _kernels[key] = Kernel(emit, isa, options)
    return _kernels[key]
