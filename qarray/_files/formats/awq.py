"""AutoAWQ's GEMM layout: `[in, out]` matrices packed along the outputs, in an interleaved order."""

from __future__ import annotations

import numpy as np

from ..._common import UINT32, Array, round_up
from ..._parts.packing import unpack
from ..bits.fields import transposed
from ..entries import Entry
from . import gptq
from .checkpoint import FLOATS, INT32, Checkpoint, Weight
from .settings import Settings, require, sizes

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # which of its eight outputs each field of a word holds
_BAND = 256  # inputs repacked at a time
_SUPPORTED = {
    **dict.fromkeys(["version", "format", "checkpoint_format"], r"(\w+\.)?gemm"),
    **dict.fromkeys(["bits", "w_bit"], r"4(\.0)?"),
    "backend": "(?!llm.awq).*",
}


def weight_name(key: str, checkpoint: Checkpoint) -> str:
    """GPTQ has the same names, but a word of its `qweight` holds one output rather than eight."""
    name, stored = gptq.weight_name(key, checkpoint), checkpoint.stored
    if not name or checkpoint.method:
        return name
    scales = stored.get(name.removesuffix("weight") + "scales")
    words, grid = stored[key].shape, scales.shape if scales else ()
    return name if len(words) == len(grid) == 2 and 8 * words[1] == grid[1] else ""


def entry(weight: Weight, settings: Settings | None = None) -> Entry:
    """`settings` are the layer's, if another tool has put them in AWQ's terms."""
    prefix, settings = weight.prefix, settings or weight.own_settings(gptq.dynamic)
    require(settings, _SUPPORTED)
    packed = weight.take(f"{prefix}qweight", INT32, rank=2)
    scales = weight.take(f"{prefix}scales", *FLOATS, rank=2)
    columns, count, rows = packed.shape[0], scales.shape[0], 8 * packed.shape[-1]
    weight.take(f"{prefix}qweight", shape=(columns, rows // 8))
    weight.take(f"{prefix}scales", shape=(count, rows))
    points = weight.take(f"{prefix}qzeros", INT32, shape=(count, rows // 8))

    def pieces() -> dict[str, Array]:
        zeros = unpack(points.read().view(UINT32), 4, rows).reshape(count, -1, 8)
        return {
            "words": _along_inputs(packed.read().view(UINT32)),
            "scale_bits": transposed(scales.read()),
            "affine": transposed(zeros[..., np.argsort(_OUTPUTS)].reshape(count, rows)),
        }

    declared = sizes(settings, "group_size", "q_group_size")
    return weight.entry("AWQ", gptq.group_layout(scales, 4, columns, declared, whole=True), pieces)


def _along_inputs(packed: Array) -> Array:
    """Words packed along the inputs, which is what the fast matmul kernels take."""
    columns, width = packed.shape
    words = np.empty((width, 8, round_up(columns, 8) // 8), UINT32)
    for start in range(0, columns, _BAND):
        given = packed[start : start + _BAND]
        band = np.zeros((round_up(len(given), 8), width), UINT32)
        band[: len(given)] = given
        # Transpose each 8 x 8 square of fields by exchanging ever larger corners.
        for step, mask in (1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF):
            upper, lower = band.reshape(-1, 2, step * width).swapaxes(0, 1)
            change = (upper >> 4 * step ^ lower) & mask
            lower ^= change
            upper ^= change << 4 * step
        for field, output in enumerate(_OUTPUTS):
            words[:, output, start // 8 : (start + _BAND) // 8] = band[field::8].T
    return words
