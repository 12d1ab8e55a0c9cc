"""Other tools' settings for quantizing a layer's inputs as it runs, as schemes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..._scheme import Scheme, as_scheme, element_of, presets, scheme_name
from ..entries import Activations, Calibrated, Entry
from .settings import Settings, size, sizes, table

_WHOLE = {"token": -1, "tensor": None}
_MX = {8: presets["mxfp8"], 4: presets["mxfp4"]}
NVFP4 = presets["nvfp4"]
_NVFP4_RANGE = np.float32(6 * 448)  # the largest code times the largest scale
# Each group's scale is found as the layer runs, under a global scale that is stored.
_NVFP4_ARGUMENTS = {
    "num_bits": 4, "type": "float", "symmetric": True, "dynamic": "local",
    "strategy": "tensor_group", "group_size": 16,
}  # fmt: skip


def as_activations(given: Activations | str | None) -> Activations | None:
    return given if given is None or isinstance(given, Calibrated) else as_scheme(given)


def scheme_of(inputs: Activations | None) -> Scheme | None:
    return inputs.scheme if isinstance(inputs, Calibrated) else inputs


def keywords_of(inputs: Activations) -> dict[str, Any]:
    """For `quantize`. An input beyond any that calibration saw is clipped, as engines do."""
    if isinstance(inputs, Calibrated):
        return inputs._asdict() | {"overflow": "saturate"}
    return {"scheme": inputs}


def calibrated(scheme: Scheme | None, peak: float) -> Activations | None:
    """NVFP4 gets the global scale that just holds the largest input. Others need none."""
    with np.errstate(all="ignore"):  # through the divisor, so that compressed-tensors keeps it
        scale = float(1 / (_NVFP4_RANGE / np.float32(peak)))
    return Calibrated(NVFP4, scale) if scheme == NVFP4 and scale > 0 else scheme


def widest(choices: Iterable[Activations | None]) -> Activations | None:
    """For tensors that are multiplied as one, the choice that clips none of their inputs."""
    return max(choices, key=lambda each: getattr(each, "global_scale", 0))


def divisor_name(weight: str) -> str:
    return weight.removesuffix("weight") + "input_global_scale"


def without_applied_scales(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the tensors that a weight's `activations` stand for."""
    applied = {divisor_name(n) for n, e in entries.items() if isinstance(e.activations, Calibrated)}
    return {name: entry for name, entry in entries.items() if name not in applied}


def from_arguments(given: Any) -> Scheme | None:
    """Of compressed-tensors' `input_activations`. None if they are static, or unknown."""
    arguments = table(given)
    if all(arguments.get(key) == value for key, value in _NVFP4_ARGUMENTS.items()):
        return NVFP4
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
    if scheme == NVFP4:
        return _NVFP4_ARGUMENTS | {
            "observer": "static_minmax",
            "scale_dtype": "torch.float8_e4m3fn",
        }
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
            "fp8_row, int8_row, fp8_row@128, mxfp8, mxfp4 or nvfp4"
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
