"""NVIDIA ModelOpt's NVFP4, whose global scale multiplies where compressed-tensors' divides."""

from __future__ import annotations

from ..._common import FLOAT32, Array
from ..._parts import Layout
from ..._scheme import presets
from ..._scheme.blocks import grid_shape
from ..bits.fields import as_words, mapped, without_negative_zero
from ..entries import Entry
from .checkpoint import E4M3, FLOATS, UINT8, Stored, Weight


def weight_name(key: str, stored: Stored) -> str | None:
    scales = stored.get(f"{key}_scale")
    two_level = f"{key}_scale_2" in stored or (scales is not None and scales.dtype == E4M3)
    return key if stored[key].dtype == UINT8 and two_level else None


def entry(weight: Weight) -> Entry:
    packed = weight.take(weight.name, rank=2)
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    wanted = weight.config.get("dtype") or weight.config.get("torch_dtype")
    dtype = next((dtype for dtype in FLOATS if dtype.name == wanted), FLOAT32)
    layout = Layout.in_rows(presets["nvfp4"], shape, dtype)
    scales = weight.take(f"{weight.name}_scale", E4M3, shape=grid_shape(shape, layout.block_shape))
    factor = weight.scalar(f"{weight.name}_scale_2")

    def pieces() -> dict[str, Array]:
        return {
            "words": mapped(as_words(packed.read()), without_negative_zero),
            "scale_bits": scales.read(),
            "global_scale": factor.read().astype(FLOAT32),
        }

    return weight.entry("ModelOpt NVFP4", layout, pieces)
