"""Launching `out = a @ b.T`, a bounded slab of activations at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._common import FLOAT32, Array, DType, ceil_div
from ..._parts import Parts
from ..._parts.spans import spans
from .dequantize import dequantize
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels.panels import SHUFFLED_GRIDS, SHUFFLED_WORDS
from .matmul_plan import ACROSS, plan
from .memory import allocator
from .preshuffle import Panels
from .sheets import in_place, stored_arrays
from .staging import staged

SLAB_VALUES = 3 << 20  # activations packed at once: 12 MiB as float32


def _is_better_as_weights(a: Array | Parts, b: Parts | Panels) -> bool:
    """Narrow codes make the faster weights, and only the integer kernel's weights may be affine."""
    if not (isinstance(a, Parts) and isinstance(b, Parts) and a.axis == 1):
        return False
    a_key, b_key = ((p.element.bits, not p.scheme.affine) for p in (a, b))
    return a_key < b_key


def _is_packable(a: Array | Parts) -> bool:
    return a.axis == 1 if isinstance(a, Parts) else in_place(a)


def _product(
    isa: Isa, a: Array | Parts, b: Parts | Panels, dtype: DType
) -> Callable[[Any, Array], Array]:
    """A function that multiplies activations like `a` by `b` into an output, and returns it."""
    if isinstance(b, Panels):
        isa, layout, b = b.isa, SHUFFLED_WORDS | SHUFFLED_GRIDS * b.grids_shuffled, b.parts
    else:
        layout, b = (0, b) if b.axis == 1 else (ACROSS, b.swapped)
    quantized = isinstance(a, Parts)
    source = (a.scheme, a.block_shape) if quantized else a.dtype
    size, pack, (kernel, units, work, arrays, integers) = plan(
        isa, source, a.shape, b.scheme, b.shape, b.block_shape, layout, dtype
    )
    multiply = Launch(kernel, units, work, (*stored_arrays(b), *arrays), *integers)

    def run(a: Any, out: Array) -> Array:
        packed = np.empty(size, np.uint8)
        if quantized:
            pack(packed, *stored_arrays(a))
        else:
            pack(packed, a)
        multiply(out, packed)
        return out

    return run


def multiplier_for(
    isa: Isa, a: Array | Parts, b: Parts | Panels, dtype: DType
) -> Callable[[Any], Array] | None:
    """See `Shortcuts`. There is one for a single slab that needs no staging."""
    if a.size > SLAB_VALUES or not _is_packable(a) or _is_better_as_weights(a, b):
        return None
    run, new_result = _product(isa, a, b, dtype), allocator((a.shape[0], b.shape[0]), dtype)
    return lambda a: run(a, new_result())


def matmul(isa: Isa, a: Any, b: Any, out: Array) -> None:
    if _is_better_as_weights(a, b):
        a, b, out = b, a, out.T
    rows, depth = a.shape
    height = ceil_div(rows, ceil_div(rows, max(SLAB_VALUES // depth, 1)))
    if height == rows:
        _multiply_slab(isa, a, b, out)
    elif isinstance(a, Parts):
        for start, stop in spans(a, 0, height):
            _multiply_slab(isa, a.window(0, start, stop), b, out[start:stop])
    else:
        for start in range(0, rows, height):
            _multiply_slab(isa, a[start : start + height], b, out[start : start + height])


def _multiply_slab(isa: Isa, a: Array | Parts, b: Parts | Panels, out: Array) -> None:
    if isinstance(a, Parts) and not _is_packable(a):
        dense = np.empty(a.shape, FLOAT32)
        dequantize(isa, a.swapped, dense.T)
        a = dense
    elif not _is_packable(a):
        a = staged(isa, a)
    _product(isa, a, b, out.dtype)(a, out)
