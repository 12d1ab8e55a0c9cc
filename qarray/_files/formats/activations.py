"""Other tools' settings for quantizing a layer's inputs as it runs, as schemes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..._scheme import Scheme, element_of, presets, scheme_name
from .settings import Settings, size, sizes, table

_WHOLE = {"token": -1, "tensor": None}
_MX = {8: presets["mxfp8"], 4: presets["mxfp4"]}


def from_arguments(given: Any) -> Scheme | None:
    """Of compressed-tensors' `input_activations`. None if they are not dynamic, or unknown."""
    arguments = table(given)
    if arguments.get("dynamic") is not True:
        return None
    with suppress(KeyError, TypeError, ValueError):
        bits, strategy = size(arguments["num_bits"], "num_bits"), arguments["strategy"]
        block = size(arguments["group_size"], "group_size") if strategy == "group" else None
        block = block or _WHOLE[strategy]
        if arguments["type"] == "int":
            if arguments.get("symmetric", True):
                return Scheme(f"int{bits}s", block=block)
            return Scheme(f"int{bits}", block=block, affine="zero_point")
        if block == 32 and "uint8" in str(arguments.get("scale_dtype")):
            return _MX[bits]
        return Scheme({8: "e4m3"}[bits], block=block)
    return None


def as_arguments(scheme: Scheme) -> dict[str, Any]:
    """The inverse of `from_arguments`. If there is none, a ValueError says so."""
    element, whole = element_of(scheme), {block: name for name, block in _WHOLE.items()}
    arguments: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "int" if element.is_integer else "float",
        "symmetric": scheme.affine is None,
        "dynamic": True,
        "strategy": whole.get(scheme.block, "group"),  # type: ignore[arg-type]
    }
    if scheme.block not in whole:
        arguments["group_size"] = scheme.block
    if scheme.scale == "e8m0":
        arguments["scale_dtype"] = "torch.uint8"
    if from_arguments(arguments) != scheme:
        raise ValueError(
            f"compressed-tensors cannot quantize activations to {scheme_name(scheme)}; use "
            "fp8_row, int8_row, fp8_row@128, mxfp8 or mxfp4"
        )
    return arguments


def of_fp8_model(settings: Settings, method: str) -> Scheme | None:
    """Each token gets a scale, or one for each tile's width."""
    if settings.get("activation_scheme") != "dynamic" and method != "fbgemm-fp8":
        return None
    tiles = [tile[-1] for tile in sizes(settings, "weight_block_size") if isinstance(tile, tuple)]
    return _MX[8] if method == "mxfp8" else Scheme("e4m3", block=tiles[0] if tiles else -1)


def unapplied(all_settings: list[Any]) -> Iterator[str]:
    """Settings for activations that no scheme stands for, and that no tensor gives away."""
    for settings in map(table, all_settings):
        for name, group in table(settings.get("config_groups")).items():
            for key in "input_activations", "output_activations":
                arguments = table(table(group).get(key))
                applied = (
                    key[0] == "i" and table(group).get("weights") and from_arguments(arguments)
                )
                if arguments.get("dynamic") is True and not applied:
                    yield f"{name}'s {key}"
