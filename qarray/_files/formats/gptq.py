"""GPTQ: `[in, out]` matrices packed along the inputs, as AutoGPTQ and GPTQModel write them."""

from __future__ import annotations

import numpy as np

from ..._common import UINT32, Array
from ..._parts import Layout
from ..._parts.packing import clear_padding, unpack, word_count
from ..._scheme import Scheme
from ..bits.fields import transposed
from ..entries import Entry
from .checkpoint import FLOATS, INT32, Stored, Weight, block_edge, float_type, grouped


def weight_name(key: str, stored: Stored) -> str | None:
    return key.removesuffix("qweight") + "weight" if key.endswith(".qweight") else None


def entry(weight: Weight) -> Entry:
    module, settings = weight.module, weight.settings
    method = str(settings.get("quant_method") or "gptq").lower()
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    packed = weight.take(f"{module}qweight", INT32, rank=2)
    scales = weight.take(f"{module}scales", *FLOATS, rank=2)
    points = weight.take(f"{module}qzeros", INT32, rank=2)
    if version not in ("gptq", "gptq_v2") or method == "awq" or settings.get("is_marlin_format"):
        raise ValueError(
            f"this packing of {method} is not supported; export it as gptq, gptq_v2 or AWQ's gemm"
        )
    count, rows = scales.shape[0], scales.shape[-1]
    bits = 32 * points.shape[1] // max(rows, 1)  # layers of one model may differ
    if bits not in (2, 3, 4, 8):
        raise ValueError(
            f"qzeros of shape {points.shape} are not 2, 3, 4 or 8 bits for {rows} rows"
        )
    columns, groups = 32 * packed.shape[0] // bits, None
    if f"{module}g_idx" in weight.stored:
        groups = weight.take(f"{module}g_idx", INT32, np.dtype(np.int64)).read().reshape(-1)
        columns = len(groups)
    weight.take(f"{module}qweight", shape=(word_count(columns, bits), rows))
    weight.take(f"{module}qzeros", shape=(count, word_count(rows, bits)))
    weight.take(f"{module}scales", shape=(count, rows))

    def pieces() -> dict[str, Array]:
        words = transposed(packed.read().view(UINT32))
        clear_padding(words, bits, columns)
        zeros, top = transposed(unpack(points.read().view(UINT32), bits, rows)), 2**bits - 1
        if version == "gptq":  # which stores each zero point less one
            if (zeros == top).any():
                weight.warn(
                    f"a zero point is stored as {top}, which GPTQ's kernels read as either 0 or "
                    f"{top + 1}; it is read as 0. Export the model as gptq_v2 to be sure"
                )
            zeros = zeros + 1 & top
        return {"words": words, "scale_bits": transposed(scales.read()), "affine": zeros}

    # g_idx is the better witness, since a layer may have a group size of its own.
    size = settings.get("group_size") if groups is None else int((groups == 0).sum())
    dtype, block = float_type(scales), block_edge(columns, count, [size])
    scheme = Scheme(f"uint{bits}", block=block, scale=dtype.name, affine="zero_point")
    layout = Layout.in_rows(scheme, (rows, columns), dtype)
    if groups is None:
        return weight.entry("GPTQ", layout, pieces)
    return grouped(weight, "GPTQ", layout, pieces, groups)
