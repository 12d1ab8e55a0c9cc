"""Checkpoints whose tensors look alike, and whose config or markers tell them apart."""

import json

import numpy as np
import pytest

import qarray as qa
from qarray._files.bits.swizzle import swizzle, unswizzle

from ..support import foreign_files as files
from ..support.foreign_files import E4M3, quantized_by, stream, write_folder
from ..support.helpers import assert_same_bits, normal, varied
from ..support.structure import assert_well_formed, on_reference  # noqa: F401

pytestmark = pytest.mark.usefixtures("on_reference")

GPTQMODEL = {"quantizer": ["optimum:2.0", "gptqmodel:5.6.0"]}


@pytest.fixture
def read(tmp_path):
    """Write a checkpoint, and decode one weight of it to float32."""

    def read(tensors, config=None, name="m.weight", metadata=None):
        (tmp_path / "config.json").unlink(missing_ok=True)
        with qa.load(write_folder(tmp_path, tensors, config, metadata)) as model:
            assert_well_formed(q := model[name])
        return q.dequantize(dtype=np.float32)

    return read


def wide(array):
    return array.astype(np.float32)


def gptq(zeros, stored, bits=4, columns=128, group=64, pack=stream):
    """A layer with the true zero points `zeros[group, row]` and `stored` as qzeros."""
    codes, of = files.codes(bits, zeros.shape[1], columns), np.arange(columns) // group
    scales = files.scales(np.float16, *zeros.shape)
    tensors = {"m.qweight": pack(codes, bits).T, "m.qzeros": stored, "m.scales": scales}
    return tensors, (wide(codes) - wide(zeros)[of].T) * wide(scales)[of].T


def symmetric_gptq(stored=7, columns=128, group=64):
    zeros = np.full((-(-columns // group), 8), 8)
    return gptq(zeros, stream(zeros * 0 + stored, 4), 4, columns, group)


def fp8(shape, grid, key="m.weight_scale"):
    codes, scales = varied(*shape).astype(E4M3), files.scales(np.float32, *grid)
    return {"m.weight": codes, key: scales}, wide(codes), scales


# Zero points


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
@pytest.mark.parametrize(
    ("settings", "less"),
    [
        ({"packing_format": "auto_round"}, 0),
        ({"packing_format": "auto_round:gptqmodel"}, 0),
        ({"packing_format": "auto_round:auto_gptq"}, 1),
        ({"backend": "auto_round:gptq:exllamav2"}, 1),
        ({}, 1),
    ],
)
def test_auto_rounds_packing_says_whether_zero_points_are_stored_less_one(
    read, bits, settings, less
):
    zeros = files.codes(bits, 2, 32, least=1)
    tensors, values = gptq(zeros, stream(zeros - less, bits), bits)
    config = quantized_by("auto-round", bits=bits, group_size=64, sym=False, **settings)
    assert_same_bits(read(tensors, config), values)


def test_auto_round_also_writes_awq_and_floats(read):
    tensors, _, values = files.awq()
    config = quantized_by("auto-round", packing_format="auto_round:auto_awq", group_size=32)
    assert_same_bits(read(tensors, config).astype(values.dtype), values)
    tensors, _, values = files.nvfp4(True)
    config = quantized_by("auto-round", data_type="nv_fp", group_size=16)
    assert_same_bits(read(tensors, config).astype(values.dtype), values)
    tensors, codes, scales = fp8((4, 200), (4, 2))
    config = quantized_by("auto-round", data_type="fp8", group_size=128)
    assert_same_bits(read(tensors, config), codes * files.spread(scales, (4, 200), 1, 128))


@pytest.mark.parametrize("word", ["int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptqmodel_subtracts_from_whole_words_so_a_zero_borrows(read, bits, word):
    def pack(codes, bits):
        return stream(codes, bits, np.dtype(word))

    zeros = files.codes(bits, 2, 32) * (np.arange(32) % 3 > 0)
    tensors, values = gptq(zeros, pack(zeros, bits) - pack(zeros * 0 + 1, bits), bits, pack=pack)
    config = quantized_by("gptq", group_size=64, sym=False, meta=GPTQMODEL, pack_dtype=word)
    assert_same_bits(read(tensors, config), values)


def test_gptqmodels_three_bit_zero_points_are_read_from_version_seven(read):
    zeros = files.codes(3, 2, 32)
    tensors, values = gptq(zeros, stream((zeros + 7) % 8, 3), 3)
    config = quantized_by("gptq", group_size=64, sym=False, meta={"quantizer": ["gptqmodel:7.1"]})
    assert_same_bits(read(tensors, config), values)
    with pytest.raises(ValueError, match="before version 7"):
        read(tensors, quantized_by("gptq", group_size=64, sym=False, meta=GPTQMODEL))


@pytest.mark.parametrize("widths", [(2, 1), (4,), (4, 1), (4, 2), (4, 2, 1)])
def test_gptq_p_keeps_the_bits_of_32_codes_in_planes(read, widths):
    def pack(codes, bits):
        runs, lowest = codes.reshape(len(codes), -1, 32), np.cumsum([0, *widths]).tolist()
        planes = [stream(runs >> low, width) for low, width in zip(lowest, widths, strict=False)]
        return np.concatenate(planes, -1).reshape(len(codes), -1)

    zeros = files.codes(bits := sum(widths), 2, 32)
    tensors, values = gptq(zeros, pack(zeros, bits), bits, pack=pack)
    assert_same_bits(read(tensors, quantized_by("gptq", format="gptq_p", group_size=64)), values)


@pytest.mark.parametrize(("version", "right", "wrong"), [("gptq", 7, 8), ("gptq_v2", 8, 7)])
def test_symmetric_gptq_whose_zero_points_are_not_the_middle_is_refused(
    read, version, right, wrong
):
    config = quantized_by("gptq", checkpoint_format=version, sym=True, group_size=64)
    tensors, values = symmetric_gptq(right)
    assert_same_bits(read(tensors, config), values)
    with pytest.raises(ValueError, match=r"sym=true fixes.*raw=True"):
        read(symmetric_gptq(wrong)[0], config)


def test_gptq_v2_that_has_lost_its_config_is_not_read_as_the_first_format(read):
    with pytest.raises(ValueError, match="suggests gptq_v2"):
        read(symmetric_gptq(8, group=128)[0])


@pytest.mark.parametrize("g_idx", [[0] * 128, [-1] * 128, []])
def test_a_g_idx_that_was_never_filled_in_counts_only_without_act_order(read, g_idx):
    tensors, values = symmetric_gptq()
    tensors["m.g_idx"] = np.array(g_idx, np.int32)
    assert_same_bits(read(tensors, quantized_by("gptq", desc_act=False, group_size=64)), values)
    with pytest.raises(ValueError, match="never filled"):
        read(tensors, quantized_by("gptq", desc_act=True, group_size=64))


def test_zero_points_of_floats_must_be_zero(read):
    tensors, codes, scales = fp8((4, 8), (4, 1))
    tensors["m.weight_zero_point"] = np.zeros((4, 1), E4M3)
    assert_same_bits(read(tensors), codes * scales)
    tensors["m.weight_zero_point"][2] = 1
    with pytest.raises(ValueError, match="zero point that e4m3 cannot have"):
        read(tensors)


# Block sizes


@pytest.mark.parametrize(
    "config",
    [
        quantized_by("gptq", group_size=128.0),
        quantized_by("gptq", group_size="128"),
        quantized_by("gptq", group_size=120, dynamic={"+:x": {}, "+:m": {"group_size": 128}}),
        quantized_by("gptq", group_size=120, dynamic={"^m$": {"group_size": 128}, ".*": {}}),
        quantized_by("auto-round", group_size=120, extra_config={"model.m": {"group_size": 128}}),
        quantized_by("auto-round", group_size=120, extra_config={"[lm]$": {"group_size": 128}}),
    ],
)
def test_a_ragged_group_size_comes_from_the_config(read, config):
    tensors, values = symmetric_gptq(columns=960, group=128)
    assert_same_bits(read(tensors, config), values)


def test_a_tools_own_config_file_adds_to_config_json(read, tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"dynamic": {"m": {"group_size": 128}}}')
    tensors, values = symmetric_gptq(columns=960, group=128)
    assert_same_bits(read(tensors, quantized_by("gptq", group_size=120)), values)


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (symmetric_gptq(columns=960, group=128)[0], None),
        (symmetric_gptq(columns=128, group=96)[0], None),
        (symmetric_gptq(columns=960, group=128)[0], quantized_by("gptq", group_size=32)),
        (symmetric_gptq()[0], quantized_by("gptq", group_size=64.5)),
        (symmetric_gptq()[0], quantized_by("gptq", group_size=True)),
        (files.awq((8, 960), 120)[0], None),
        (files.packed_integers(shape=(8, 192), group=96)[0], None),
        (fp8((4, 192), (4, 2))[0], None),
        (fp8((192, 192), (2, 2))[0], None),
    ],
)
def test_a_block_size_is_not_inferred_where_another_fits(read, tensors, config):
    with pytest.raises(ValueError, match=r"config.*raw=True"):
        read(tensors, config)


@pytest.mark.parametrize("tile", [[128, 128], [128.0, "128"], None])
def test_one_row_of_fp8_tiles_is_not_cut_evenly(read, tile):
    tensors, codes, scales = fp8((1, 960), (1, 8), "m.weight_scale_inv")
    values = codes * files.spread(scales, (1, 960), 1, 128)
    assert_same_bits(read(tensors, quantized_by("fp8", weight_block_size=tile)), values)


@pytest.mark.parametrize(
    ("ours", "others"),
    [
        (["m"], ["Linear"]),
        (["model.m"], ["re:.*"]),
        (["re:[lm]"], ["Linear"]),
        (["Linear"], ["other", "re:n"]),
    ],
)
def test_compressed_tensors_takes_its_block_from_the_group_that_targets_it(read, ours, others):
    groups = {
        f"group_{edge}": {"targets": targets, "weights": {"block_structure": [edge, edge]}}
        for edge, targets in [(128, others), (96, ours)]
    }
    tensors, codes, scales = fp8((192, 192), (2, 2))
    config = quantized_by("compressed-tensors", config_groups=groups)
    assert_same_bits(read(tensors, config), codes * files.spread(scales, (192, 192), 96, 96))
    groups["group_96"]["targets"], groups["group_128"]["targets"] = ["Linear"], ["Embedding"]
    with pytest.raises(ValueError, match="could be tiles of"):
        read(tensors, config)


@pytest.mark.parametrize(
    ("in_config", "in_file"),
    [
        ("model.layers.0.q", "language_model.model.layers.0.q"),
        ("model.language_model.layers.0.q", "language_model.model.layers.0.q"),
        ("language_model.model.layers.0.q", "model.layers.0.q"),
        ("layers.0.q", "thinker.layers.0.q"),
    ],
)
def test_an_mlx_override_is_found_under_another_prefix(read, in_config, in_file):
    tensors, _, values = files.mlx(4)
    tensors = {in_file + key[1:]: array for key, array in tensors.items()}
    settings = {"bits": 8, "group_size": 32, in_config: {"bits": "4", "group_size": 64.0}}
    assert_same_bits(read(tensors, {"quantization": settings}, f"{in_file}.weight"), values)


# Scales


@pytest.mark.parametrize(("method", "grid"), [("row", (4,)), ("tensor", ()), ("block", (2, 2))])
def test_gptqmodels_fp8_scales_divide(read, method, grid):
    tensors, codes, divisors = fp8((4, 32), grid, "m.weight_scale_inv")
    config = quantized_by("fp8", weight_scale_method=method, weight_scale_semantics="inverse")
    config["quantization_config"]["weight_block_size"] = [2, 16] if method == "block" else None
    columns = divisors.reshape(grid[0] if grid else 1, -1)
    divisors = files.spread(columns, (4, 32), 4 // len(columns), 32 // columns.shape[1])
    np.testing.assert_array_max_ulp(read(tensors, config), codes / divisors, 2)


def test_rows_of_scale_inv_with_no_config_may_divide(read):
    with pytest.raises(ValueError, match="multiplies or divides"):
        read(fp8((4, 32), (4,), "m.weight_scale_inv")[0])


@pytest.mark.parametrize("key", ["m.scale_weight", "m.scale", "m.qscale_weight"])
def test_an_fp8_scale_under_another_name_needs_no_config(read, key):
    tensors, codes, scale = fp8((4, 32), (), key)
    assert_same_bits(read(tensors), codes * scale)


@pytest.mark.parametrize("size", [{}, {"group_size": 96}])
def test_modelopts_fp8_tiles_have_axes_for_broadcasting(read, size):
    tensors, codes, scales = fp8((192, 192), (2, 1, 2, 1))
    layers = {"m": {"quant_algo": "FP8_PB_WO", **size}}
    config = quantized_by("modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)
    edge = size.get("group_size", 128)
    values = codes * files.spread(scales.squeeze(), (192, 192), edge, edge)
    assert_same_bits(read(tensors, config), values)


@pytest.mark.parametrize(
    ("method", "suffix", "stored", "meant"),
    [
        ("modelopt", "_weight_scale", (), ()),
        ("modelopt", "_weight_scale", (3, 8), (3, 1, 8)),
        ("quark", "_scale", (3,), (3, 1, 1)),
        ("quark", "_scale", (3, 4), (3, 4, 1)),
        ("fbgemm_fp8", "_scale", (3, 1, 1), (3, 1, 1)),
        ("fbgemm_fp8", "_scale", (3, 1, 8), (3, 1, 8)),
        ("fbgemm_fp8", "_scale", (3, 8, 1), (3, 1, 8)),
        ("fp8", "_scale_inv", (3, 1, 1), (3, 1, 1)),
    ],
)
def test_fused_fp8_experts_take_scales_that_broadcast(read, method, suffix, stored, meant):
    name, (_, codes, scales) = "experts.down_proj", fp8((3, 4, 8), stored)
    tensors = {name: codes.astype(E4M3), name + suffix: scales}
    assert_same_bits(read(tensors, quantized_by(method), name), codes * scales.reshape(meant))


def test_square_experts_do_not_say_which_axis_their_scales_follow(read):
    tensors = {"e.up_proj": normal(3, 8, 8).astype(E4M3), "e.up_proj_weight_scale": normal(3, 8)}
    with pytest.raises(ValueError, match="both rows and columns"):
        read(tensors, quantized_by("modelopt"), "e.up_proj")


@pytest.mark.parametrize("axis", [0, 1])
def test_quarks_channels_may_be_columns(read, axis):
    tensors, codes, scales = fp8((8, 8), (8,))
    own = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": axis}}
    model = {"weight": {"dtype": "int4"}}
    config = quantized_by("quark", global_quant_config=model, layer_quant_config={"*m": own})
    assert_same_bits(read(tensors, config), codes * np.expand_dims(scales, 1 - axis))


@pytest.mark.parametrize("grid", [(), (3,)])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_modelopts_fused_nvfp4_experts_in_either_order(read, grid, inputs_first):
    codes, inner = files.codes(4, 3, 6, 32), files.scales(E4M3, 3, 6, 2)
    outer, turn = files.scales(np.float32, *grid), np.matrix_transpose if inputs_first else np.copy
    tensors = {"e.up": turn(stream(codes, 4, np.uint8)), "e.up_weight_scale": turn(inner)}
    tensors["e.up_weight_scale_2"] = outer
    scales = files.spread(inner, codes.shape, 1, 16) * outer.reshape(-1, 1, 1)
    got = read(tensors, quantized_by("modelopt", quant_algo="NVFP4", group_size=16), "e.up")
    assert_same_bits(got, turn((files.E2M1[codes] + np.float32(0)) * scales))


@pytest.mark.parametrize("layer", ["m", "model.diffusion_model.m"])
def test_comfyuis_markers_may_be_in_the_header(read, layer):
    tensors, _, values = files.comfyui("nvfp4", (128, 64))
    del tensors["m.comfy_quant"]
    header = {"_quantization_metadata": json.dumps({"layers": {layer: {"format": "nvfp4"}}})}
    assert_same_bits(read(tensors, metadata=header).astype(values.dtype), values)
    with pytest.raises(ValueError, match="no format"):
        read(tensors, metadata={"_quantization_metadata": '{"layers": {}}'})


@pytest.mark.parametrize("shape", [(128, 4), (1, 1), (130, 9), (0, 4)])
def test_swizzling_follows_cublas_and_is_undone(shape):
    grid = files.codes(8, *shape)
    assert_same_bits(swizzle(grid), files.swizzled(grid).ravel())
    assert_same_bits(unswizzle(swizzle(grid), shape), grid)
    with pytest.raises(ValueError, match="has 3 scales"):
        unswizzle(np.zeros(3), shape)
