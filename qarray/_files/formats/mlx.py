"""MLX's affine quantization, whose words are already ours."""

from __future__ import annotations

from ..._common import UINT32, Array
from ..._parts import Layout
from ..._scheme import Scheme
from ..entries import Entry
from .checkpoint import FLOATS, Stored, Weight, float_type, table


def weight_name(key: str, stored: Stored) -> str | None:
    module = key.removesuffix("weight")
    paired = f"{module}scales" in stored or f"{module}biases" in stored
    return key if module != key and stored[key].dtype == UINT32 and paired else None


def entry(weight: Weight) -> Entry:
    module = weight.module
    model = table(weight.config.get("quantization")) or weight.settings
    settings = table(model.get(module.removesuffix("."))) or model  # a layer may have its own
    if (mode := settings.get("mode", "affine")) != "affine":
        raise ValueError(f"MLX's mode {mode!r} is not supported, only 'affine'")
    packed = weight.take(weight.name, rank=2)
    scales = weight.take(f"{module}scales", *FLOATS, rank=2)
    bits, block, count = settings.get("bits"), settings.get("group_size"), scales.shape[-1]
    # The shapes give only the product of the two.
    if type(bits) is not int or type(block) is not int:
        raise ValueError(
            "MLX records bits and group_size only in config.json, under 'quantization'; "
            "keep the model's own config.json beside its weights"
        )
    if count * block * bits != 32 * packed.shape[-1] or scales.shape[:-1] != packed.shape[:-1]:
        raise ValueError(
            f"words of shape {packed.shape} and scales of shape {scales.shape} do not match "
            f"bits={bits} and group_size={block} in config.json"
        )
    dtype = float_type(scales)
    offsets = weight.take(f"{module}biases", dtype, shape=scales.shape)
    scheme = Scheme(f"uint{bits}", block=block, scale=dtype.name, affine="offset")

    def pieces() -> dict[str, Array]:
        return {"words": packed.read(), "scale_bits": scales.read(), "affine": offsets.read()}

    layout = Layout.in_rows(scheme, (*packed.shape[:-1], count * block), dtype)
    return weight.entry("MLX", layout, pieces)
