"""What is not known for certain is refused by name, and codes never pass for values."""

import json

import numpy as np
import pytest

import qarray as qa
from qarray._cli import main

from ..support import foreign_files as files
from ..support.foreign_files import E4M3, json_bytes, quantized_by, write_folder
from ..support.helpers import BFLOAT16, assert_same_bits, normal

GPTQ, AWQ, FP8 = files.gptq()[0], files.awq()[0], files.fp8()[0]
MXFP4, PACKED = files.mxfp4()[0], files.packed_integers()[0]
FLOATS = {"m.weight": normal(4, 8)}


def assert_refused(folder, message, name="m.weight"):
    with qa.load(folder) as model, pytest.raises(ValueError, match=f"{message}.*raw=True"):
        model[name]


def group(**weights):
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


def quark(*stages):
    return quantized_by("quark", global_quant_config={"weight": list(stages)})


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        (GPTQ, quantized_by("paroquant"), "paroquant"),
        (FLOATS, quantized_by("fp_quant"), "fp_quant"),
        ({"m.W_q": files.codes(8, 4, 8)}, quantized_by("hqq"), "hqq"),
        (FP8, {"quantization_config": "w4afp8"}, "w4afp8"),
        (FP8, quantized_by("gptq"), "gptq"),
        (GPTQ, quantized_by("gptq", rotation="hadamard"), "rotation='hadamard'"),
        (GPTQ, quantized_by("gptq", format="bitblas"), "bitblas"),
        (GPTQ, quantized_by("gptq", pack_dtype="uint4"), "pack_dtype"),
        (GPTQ, quantized_by("gptq", dynamic={"+:(": {}}), "not a regular expression"),
        (GPTQ, quantized_by("gptq", dynamic={"((a{999}){999}){999}": {}}), "100,000 repeats"),
        ({"m.B": np.ones((4, 8), np.int32)}, quantized_by("gptq", format="marlin"), "marlin"),
        (GPTQ, quantized_by("auto-round", rotation_config={"block_size": 32}), "rotation_config"),
        (GPTQ, quantized_by("auto-round", packing_format="itrex"), "itrex"),
        (GPTQ, quantized_by("auto-round", extra_config={"m": {"data_type": "mx_int"}}), "mx_int"),
        (FP8, quantized_by("auto-round", data_type="nvfp4_v2"), "nvfp4_v2"),
        (AWQ, quantized_by("awq", format="gemv_fast"), "gemv_fast"),
        (AWQ, quantized_by("awq", backend="llm-awq"), "llm-awq"),
        (AWQ, quantized_by("awq", bits=8), "bits=8"),
        (FP8, quantized_by("fp8", scale_fmt="ue5m3"), "ue5m3"),
        (FP8, quantized_by("fp8", weight_scale_semantics="log"), "'log'"),
        (MXFP4, quantized_by("modelopt", quant_algo="W4A16_AWQ"), "W4A16_AWQ"),
        (MXFP4, quark({"dtype": "uint8"}), "uint8"),
        (MXFP4, quark({"dtype": "fp4", "scale_format": "e5m3"}), "e5m3"),
        (MXFP4, quark({"dtype": "fp4"}, {"dtype": "fp8_e4m3"}), "twice"),
        (MXFP4, quark({"dtype": "int8", "qscheme": "per_group"}), "int8"),
        (MXFP4, quantized_by("quark", algo_config=[{"name": "rotation", "r4": True}]), "r4"),
        (FLOATS, quantized_by("compressed-tensors", transform_config={"u": 1}), "transform_config"),
        (PACKED, quantized_by("compressed-tensors", **group(type="codebook")), "codebook"),
        (PACKED, quantized_by("compressed-tensors", **group(type="float")), "'float'"),
        (PACKED, quantized_by("compressed-tensors", **group(strategy="attn_head")), "attn_head"),
        (
            {"m.compressed": normal(4, 8).astype(E4M3), "m.bitmask": files.codes(8, 4, 2)},
            quantized_by("compressed-tensors", sparsity_config={"format": "sparse-24-bitmask"}),
            "sparse-24-bitmask",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_method_or_option_that_is_not_implemented_raises_by_name(
    tmp_path, tensors, config, named
):
    write_folder(tmp_path, {**tensors, "norm.weight": normal(8)}, config)
    assert_refused(tmp_path, named)
    assert_same_bits(qa.load(tmp_path)["norm.weight"], normal(8))


@pytest.mark.parametrize(
    ("marker", "named"),
    [
        ({"convrot": True, "convrot_groupsize": 256}, "convrot=True"),
        ({"params": {"convrot": True}}, "convrot=True"),
        ({"format": "convrot_w4a4"}, "convrot_w4a4"),
        ({"format": None}, "no format"),
        ({"padding": " " * 70000}, "too many"),
    ],
)
def test_comfyuis_other_formats_raise_by_name(tmp_path, marker, named):
    tensors, _, _ = files.comfyui("int8_tensorwise")
    tensors["m.comfy_quant"] = json_bytes(**{"format": "int8_tensorwise", **marker})
    assert_refused(write_folder(tmp_path, tensors), named)


@pytest.mark.parametrize(
    ("name", "dtype", "sibling"),
    [
        ("m.weight", np.int8, "m.SCB"),
        ("m.weight", np.int8, "m.weight_scales"),
        ("m.weight", np.int8, "m.scale"),
        ("m.weight", np.int32, "m.weight_scale"),
        ("m.weight", np.uint8, "m.weight_scale"),
        ("m.weight", E4M3, "m.alpha"),
        ("m.weight", np.int8, "m.weight_bias"),
        ("m.weight", E4M3, "m.weight_quantizer._amax"),
        ("m.weight._data", E4M3, "m.weight._scale"),
        ("m._weight_qdata", E4M3, "m._weight_scale"),
        ("m.W_q", np.uint8, "m.zero"),
        ("e.up_proj", E4M3, "e.up_proj_weight_scale"),
        ("e.up_proj", np.int8, "e.up_proj_scale"),
        ("m.weight", BFLOAT16, "m.weight_scale_inv"),
        ("m.weight", np.float16, "m.weight_scale"),
        ("m.weight", np.float16, "m.scales"),
    ],
)
@pytest.mark.parametrize("config", [None, {}, quantized_by("bitsandbytes")])
def test_codes_beside_an_unclaimed_scale_are_refused(tmp_path, name, dtype, sibling, config):
    write_folder(tmp_path, {name: np.ones((4, 8), dtype), sibling: normal(4, 1)}, config)
    assert_refused(tmp_path, f"'{sibling}' may scale it", name)


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        ({"head.weight": normal(4, 8), "head.scale": normal(4)}, None),
        ({"hc_fn": normal(4, 8), "hc_fn_scale": normal(3)}, quantized_by("fp8")),
        ({"text_projection": np.ones((4, 8), E4M3), "logit_scale": normal(1)}, None),
        ({"b.modulation": np.ones((4, 8), E4M3), "b.scale_shift_table": normal(8)}, None),
        ({"m.weight": np.ones((4, 8), E4M3), "m.bias": np.ones(4, E4M3)}, None),
        ({"labels": files.codes(8, 4, 8), "max_length": normal(1)}, None),
        (
            {"e.position_ids": np.ones((1, 8), int), "a.bias": np.eye(4, dtype="u1")},
            quantized_by("gptq"),
        ),
        (
            {"m.weight": normal(4, 8), "m.weight_scale": normal(4, 1)},
            quantized_by("compressed-tensors", format="dense"),
        ),
    ],
)
def test_tensors_that_only_resemble_codes_and_scales_are_plain(tmp_path, tensors, config):
    with qa.load(write_folder(tmp_path, tensors, config)) as model:
        assert sorted(model) == sorted(tensors)
        for name, array in tensors.items():
            assert_same_bits(model[name], array)


def test_comfyui_casts_unmarked_layers_without_a_scale(tmp_path):
    cast = normal(4, 8).astype(E4M3)
    write_folder(tmp_path, {**files.comfyui("mxfp8")[0], "other.weight": cast})
    assert_same_bits(qa.load(tmp_path)["other.weight"], cast)


def test_nvfp4_that_lacks_its_marker_does_not_pass_for_modelopts(tmp_path):
    tensors, _, _ = files.comfyui("nvfp4", (128, 64))
    tensors["other.comfy_quant"] = tensors.pop("m.comfy_quant")
    assert_refused(write_folder(tmp_path, tensors), "no format")


def test_experts_whose_scales_are_in_another_shard_are_refused(tmp_path):
    write_folder(tmp_path, {**FP8, "e.up_proj": np.ones((2, 4, 8), E4M3)}, quantized_by("fp8"))
    assert_refused(tmp_path / "model.safetensors", "missing", "e.up_proj")


def test_an_unknown_type_is_refused_and_raw_gives_its_bytes(tmp_path):
    path = write_folder(tmp_path, {"m.weight": files.codes(8, 2, 4)}) / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"U8","shape":[2,4]', b'"F4","shape":[2,8]'))
    assert_refused(path, "'F4'")
    assert_same_bits(qa.load(path, raw=True)["m.weight"], files.codes(8, 2, 4).ravel())


def test_inspect_lists_what_compare_cannot_read(tmp_path, capsys):
    write_folder(tmp_path, {**FLOATS, "norm.weight": normal(8)}, quantized_by("\x1b[31mhiggs"))
    assert main(["inspect", str(tmp_path)]) == 0
    assert main(["compare", str(tmp_path)]) == 1
    for text in capsys.readouterr():
        assert "higgs' is not supported" in text
        assert "\x1b" not in text


@pytest.mark.parametrize(
    "pattern", ["((.)+)+[xy]{2}$", r"((\w|[^x])+)+\2\d{4}$", "(.*)" * 14 + r"\1\d$"]
)
def test_a_pattern_that_would_match_for_years_is_stopped_once(tmp_path, pattern):
    """Each layer's name would take seconds, at the least."""
    q = qa.quantize(np.ones((8, 128)), "int4_g128")
    names = [f"model.layers.{i}.self_attn.q_proj_of_the_vision_tower.weight" for i in range(900)]
    qa.save(tmp_path / "m", dict.fromkeys(names, q), format="compressed-tensors")
    config = json.loads((path := tmp_path / "m" / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"]
    groups["group_1"] = groups["group_0"] | {"targets": [f"re:{pattern}"]}
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="takes over 1 s to match"):
        qa.load(tmp_path / "m")[names[-1]]
