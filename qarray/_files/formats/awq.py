"""AutoAWQ's GEMM layout: `[in, out]` matrices packed along the outputs, in an interleaved order."""

from __future__ import annotations

import numpy as np

from ..._common import UINT32, Array, round_up
from ..._parts import Layout
from ..._parts.packing import unpack
from ..._scheme import Scheme
from ..bits.fields import transposed
from ..entries import Entry
from .checkpoint import FLOATS, INT32, Stored, Weight, block_edge, float_type

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # which of its eight outputs each field of a word holds
_BAND = 256  # inputs repacked at a time


def weight_name(key: str, stored: Stored) -> str | None:
    """GPTQ has the same names, but a word of its `qweight` holds one output rather than eight."""
    module = key.removesuffix("qweight")
    if not key.endswith(".qweight") or f"{module}scales" not in stored:
        return None
    words, grid = stored[key].shape, stored[f"{module}scales"].shape
    return f"{module}weight" if len(words) == len(grid) == 2 and 8 * words[1] == grid[1] else None


def entry(weight: Weight) -> Entry:
    module, settings = weight.module, weight.settings
    if (version := str(settings.get("version", "gemm")).lower()) in ("gemv", "gemv_fast", "marlin"):
        raise ValueError(f"AWQ's version {version!r} is not supported; export it as gemm")
    packed, scales = weight.take(f"{module}qweight", INT32), weight.take(f"{module}scales", *FLOATS)
    columns, (count, rows) = packed.shape[0], scales.shape
    points = weight.take(f"{module}qzeros", INT32, shape=(count, rows // 8))

    def pieces() -> dict[str, Array]:
        zeros = unpack(points.read().view(UINT32), 4, rows).reshape(count, -1, 8)
        return {
            "words": _along_inputs(packed.read().view(UINT32)),
            "scale_bits": transposed(scales.read()),
            "affine": transposed(zeros[..., np.argsort(_OUTPUTS)].reshape(count, rows)),
        }

    sizes = [settings.get("group_size"), settings.get("q_group_size")]
    dtype, block = float_type(scales), block_edge(columns, count, sizes)
    scheme = Scheme("uint4", block=block, scale=dtype.name, affine="zero_point")
    return weight.entry("AWQ", Layout.in_rows(scheme, (rows, columns), dtype), pieces)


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
