"""Trying each specialization of the tensor-core kernel on a small product before it is trusted."""

from __future__ import annotations

import numpy as np

from ..._common import FLOAT32, FLOAT64, Array, warn
from ..._parts import Layout, Parts
from ..._parts.packing import pack
from ..._scheme import presets
from . import codec, tensor_cores
from .geometry import TILE_K, TILE_N
from .gpu import Gpu
from .shuffled import Tiled, group_of
from .tensor_cores import INT8, Form

LINES, DEPTH = TILE_N + 9, 8 * TILE_K + 40  # ragged, around the ring, and long enough to split


def is_sound(gpu: Gpu, w: Layout, form: Form) -> bool:
    """The first call for a specialization waits, and warns if it is faulty."""
    kernel = tensor_cores.kernel_of(w, form)
    if kernel not in gpu.verdicts:
        gpu.check_can_wait("the first use of a tensor-core kernel")
        gpu.verdicts[kernel] = agrees_with_dequantize(gpu, w, form)
        if not gpu.verdicts[kernel]:
            warn(
                f"the tensor-core kernel failed its self-check on {gpu.name} (sm_{gpu.arch}), so a "
                f"slower one is used; please report this, with {kernel}"
            )
    return gpu.verdicts[kernel]


def _at_random(gpu: Gpu, layout: Layout) -> Parts:
    rng, element = np.random.default_rng(0), layout.element
    codes = rng.choice(np.flatnonzero(np.isfinite(element.table)), layout.shape).astype(np.uint8)
    arrays = {"words": pack(codes, element.bits)}
    for name, (shape, dtype) in list(layout.stored().items())[1:]:
        if name == "affine" and layout.scheme.affine == "zero_point":
            arrays[name] = rng.integers(0, 2, shape).astype(dtype)
        elif name.startswith("global"):
            arrays[name] = np.asarray(2.0 ** rng.integers(-2, 1, shape), dtype)
        else:
            arrays[name] = layout.scale_type.to_bits(2.0 ** rng.integers(0, 3, shape))
    return Parts(layout, **arrays).converted(gpu.upload)


def agrees_with_dequantize(gpu: Gpu, like: Layout, form: Form) -> bool:
    """Whether a product is right both whole and split along K."""

    def decoded(parts: Parts) -> Array:
        return gpu.download(codec.decoded(gpu, parts, FLOAT32)).astype(FLOAT64)

    block, outer = (min(like.block_shape[0], 2), group_of(like)), like.global_shape and (2, TILE_K)
    plain = _at_random(gpu, Layout(like.scheme, (LINES, DEPTH), 1, block, FLOAT32, outer))
    shape = form.height - 3, DEPTH
    if form.dtype == INT8:
        a = _at_random(gpu, Layout(presets["int8_b32"], shape, 1, (1, TILE_K), FLOAT32))
        x = decoded(a)
    else:
        x = np.random.default_rng(1).integers(-4, 5, shape).astype(FLOAT32)
        a = gpu.upload(x.astype(form.dtype))
    w, values = Tiled(None, gpu, plain), decoded(plain)
    want, size = x @ values.T, np.abs(x) @ np.abs(values).T
    for processors in 1, 2:
        out = gpu.zeros(want.shape, FLOAT32)
        tensor_cores.multiply(gpu, a, w, out, form._replace(terms=1), processors)
        # Far above the rounding of a table to 16 bits, and far below a misplaced term.
        if not (np.abs(gpu.download(out) - want) <= 2.0**-9 * size).all():
            return False
    return True
