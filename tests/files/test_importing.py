"""Reading the safetensors checkpoints of other tools."""

import json
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pytest

import qarray as qa
from qarray._files.bits.fields import joined
from qarray._parts.packing import pack

from ..support import foreign_files as files
from ..support.foreign_files import E4M3, write_folder
from ..support.helpers import BFLOAT16, GOLDEN, assert_same_bits, needs_golden, needs_links, normal
from ..support.structure import assert_well_formed, on_reference  # noqa: F401

pytestmark = pytest.mark.usefixtures("on_reference")

COMFYUI_FORMATS = ("nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
LAYERS = {
    **{f"gptq{bits}": partial(files.gptq, bits) for bits in (2, 3, 4, 8)},
    "gptq_v2": partial(files.gptq, version="gptq_v2"),
    "awq": files.awq,
    "awq_ragged": partial(files.awq, (8, 12), 4),
    **{f"packed{bits}": partial(files.packed_integers, bits) for bits in (2, 3, 4, 8)},
    **{f"asymmetric{bits}": partial(files.packed_integers, bits, False) for bits in (4, 5, 8)},
    "nvfp4_divisor": partial(files.nvfp4, True),
    "nvfp4_multiplier": partial(files.nvfp4, False),
    "fp8": files.fp8,  # two tiles over 192 rows are not 96 each
    "fp8_64": partial(files.fp8, tile=64),
    "deepseek_fp8": files.deepseek_fp8,
    "deepseek_fp4": files.deepseek_fp4,
    **{f"{method}_mxfp4": partial(files.mxfp4, method) for method in ("quark", "modelopt")},
    **{f"comfyui_{kind}": partial(files.comfyui, kind) for kind in COMFYUI_FORMATS},
    "gpt_oss": files.gpt_oss,
    "gpt_oss_original": partial(files.gpt_oss, "."),
    **{f"mlx{bits}": partial(files.mlx, bits) for bits in (3, 4, 6)},
    "bitsandbytes": files.bitsandbytes,
    "bitsandbytes_across_rows": partial(files.bitsandbytes, (9, 130), True),
    "bitsandbytes_odd": partial(files.bitsandbytes, (7, 101)),
}
every_layer = pytest.mark.parametrize("layer", LAYERS)


@every_layer
@pytest.mark.parametrize("mmap", [False, True])
def test_a_layer_loads_under_its_logical_name(tmp_path, layer, mmap):
    tensors, config, values = LAYERS[layer]()
    write_folder(tmp_path, {**tensors, "m.bias": normal(3)}, config)
    with qa.load(tmp_path / "model.safetensors" if mmap else tmp_path, mmap=mmap) as model:
        assert sorted(model) == ["m.bias", "m.weight"]
        q, entry = model["m.weight"], model._entries["m.weight"]
        assert_same_bits(model["m.bias"], normal(3))
    assert_well_formed(q)
    assert_same_bits(q.dequantize(), values)
    assert entry.layout.nbytes == q.nbytes
    assert entry.stored_bytes == sum(array.nbytes for array in tensors.values())


@every_layer
def test_raw_gives_the_tensors_as_they_are_stored(tmp_path, layer):
    tensors, _, _ = LAYERS[layer]()
    write_folder(tmp_path, tensors, files.quantized_by("unheard-of"))
    with qa.load(tmp_path, raw=True) as model:
        assert sorted(model) == sorted(tensors)
        for name, array in tensors.items():
            assert_same_bits(model[name], array)


@every_layer
@pytest.mark.parametrize("sibling", ["m.pre_quant_scale", "m.weight_offset", "m.weight.zeros"])
def test_a_sibling_that_no_reader_claims_is_refused(tmp_path, layer, sibling):
    tensors, config, _ = LAYERS[layer]()
    with qa.load(write_folder(tmp_path, {**tensors, sibling: normal(3)}, config)) as model:
        with pytest.raises(ValueError, match=f"'{sibling}' may scale it.*raw=True"):
            model["m.weight"]


@every_layer
def test_scales_of_activations_are_no_obstacle(tmp_path, layer):
    tensors, config, values = LAYERS[layer]()
    others = ["input_scale", "input_global_scale", "input_zero_point", "scale_input", "k_scale"]
    tensors |= {f"m.{leaf}": normal(1) for leaf in others}
    with qa.load(write_folder(tmp_path, tensors, config)) as model:
        assert len(model) == 1 + len(others)
        assert_same_bits(model["m.weight"].dequantize(), values)


@every_layer
def test_a_missing_or_misshapen_piece_is_an_error_for_that_weight_only(tmp_path, layer):
    tensors, config, _ = LAYERS[layer]()
    for key in list(tensors)[1:]:
        rest = {name: array for name, array in tensors.items() if name != key}
        longer = {**rest, key: np.concatenate([np.atleast_1d(tensors[key])] * 3)}
        optional = key in ("m.g_idx", "m.comfy_quant")
        for damaged in [longer] if optional else [rest, longer]:
            with qa.load(write_folder(tmp_path, {**damaged, "b": normal(3)}, config)) as model:
                assert_same_bits(model["b"], normal(3))
                with pytest.raises(ValueError, match=r"tensor 'm\.weight'") as caught:
                    model["m.weight"]
            assert damaged is longer or "missing" in str(caught.value)


@pytest.mark.parametrize(
    ("layer", "key", "value"),
    [
        ("awq", "m.scales", np.inf),
        ("mlx4", "m.biases", -np.inf),
        ("gpt_oss", "m.weight_scales", 255),
        ("nvfp4_divisor", "m.weight_global_scale", 0),
        ("nvfp4_multiplier", "m.weight_scale", -1),
    ],
)
def test_a_bad_scale_names_its_tensor(tmp_path, layer, key, value):
    tensors, config, _ = LAYERS[layer]()
    tensors[key].flat[0] = value
    with pytest.raises(ValueError, match=r"tensor 'm\.weight'.*corrupt"):
        qa.load(write_folder(tmp_path, tensors, config))["m.weight"]


@pytest.mark.parametrize(
    ("layer", "config", "message"),
    [
        ("mlx4", {}, "config.json"),
        ("mlx4", {"quantization": {"bits": 8, "group_size": 64}}, "do not match"),
        ("mlx4", {"quantization": {"mode": "mxfp6"}}, "'mxfp6' is not supported"),
        ("gptq4", {"quantization_config": {"checkpoint_format": "marlin"}}, "not supported"),
        ("fp8_64", {}, "not tiles of"),
        ("awq", {"quantization_config": {"version": "gemv"}}, "'gemv' is not supported"),
        ("packed4", {"quantization_config": {"format": "marlin-24"}}, "not supported"),
    ],
)
def test_what_the_config_leaves_open_is_not_guessed(tmp_path, layer, config, message):
    with qa.load(write_folder(tmp_path, LAYERS[layer]()[0], config)) as model:
        with pytest.raises(ValueError, match=message):
            model["m.weight"]


def test_act_order_is_exact_and_warns_of_its_size(tmp_path):
    tensors, config, values = files.gptq(scattered=True)
    model = qa.load(write_folder(tmp_path, tensors, config))
    with pytest.warns(UserWarning, match=r"act-order.* 6\.3 times"):
        assert_same_bits(model["m.weight"].dequantize(), values)


def test_gptq_without_g_idx_takes_a_ragged_group_size_from_the_config(tmp_path):
    tensors, config, values = files.gptq()
    del tensors["m.g_idx"]
    with pytest.raises(ValueError, match="block size in config"):
        qa.load(write_folder(tmp_path, tensors))["m.weight"]
    assert_same_bits(
        np.asarray(qa.load(write_folder(tmp_path, tensors, config))["m.weight"]), values
    )


def test_a_group_that_does_not_exist_is_refused(tmp_path):
    tensors, config, _ = files.gptq()
    tensors["m.g_idx"][-1] = 3
    with pytest.raises(ValueError, match="outside 0 to 2"):
        qa.load(write_folder(tmp_path, tensors, config))["m.weight"]


def test_a_gptq_zero_point_that_wraps_is_reported(tmp_path):
    tensors, config, _ = files.gptq()
    tensors["m.qzeros"][0, 0] |= 15
    with pytest.warns(UserWarning, match="either 0 or 16"):
        assert qa.load(write_folder(tmp_path, tensors, config))["m.weight"].zero_points[0, 0] == 0


@pytest.mark.parametrize("grid", [(), (4,), (4, 1), (4, 2)])
def test_int8_under_each_kind_of_grid(tmp_path, grid):
    codes, scales = files.codes(8, 4, 6).view(np.int8), files.scales(np.float32, *grid)
    others = {"ids": codes, "ids_scale": scales}  # not a weight, so not ours to join
    model = qa.load(write_folder(tmp_path, {"m.weight": codes, "m.weight_scale": scales, **others}))
    wide = np.reshape(scales, (4 if grid else 1, -1))
    assert_same_bits(model["m.weight"].dequantize(), codes * wide.repeat(6 // wide.shape[1], 1))
    assert_same_bits(model["ids"], codes)


def test_float8_with_no_sign_of_quantization_stays_plain(tmp_path):
    plain = normal(2, 4).astype(E4M3)
    assert_same_bits(qa.load(write_folder(tmp_path, {"m.weight": plain}))["m.weight"], plain)


@needs_links
@pytest.mark.parametrize("settings_file", ["config.json", "quantize_config.json"])
def test_a_cache_of_links_with_windows_json_and_scales_in_another_shard(tmp_path, settings_file):
    tensors, config, values = files.gptq(version="gptq_v2")
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), folder.mkdir()
    places = {key: f"model-{n:05}-of-00004.safetensors" for n, key in enumerate(tensors, 1)}
    for key, shard in places.items():
        files.save_file({key: np.ascontiguousarray(tensors[key])}, blobs / key)
        (folder / shard).symlink_to(f"../blobs/{key}")
    index = folder / "model.safetensors.index.json"
    settings = config if settings_file == "config.json" else config["quantization_config"]
    for path, value in (index, {"weight_map": places}), (folder / settings_file, settings):
        text = json.dumps({**value, "unknown": ["é"]}, indent=1, ensure_ascii=False)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_bits(qa.load(folder)["m.weight"].dequantize(), values)

    index.unlink()
    assert list(qa.load(folder)) == ["m.weight"]
    (folder / settings_file).write_text('{"quantization_config": {')
    with pytest.raises(ValueError, match=f"{settings_file}.*not valid JSON"):
        qa.load(folder)
    (blobs / "m.scales").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"00003-of-00004.*Git LFS"):
        qa.load(folder)
    (blobs / "m.scales").unlink()
    with pytest.raises(ValueError, match=r"00003-of-00004\.safetensors' is missing"):
        qa.load(folder)


def test_one_tensor_costs_its_own_memory(tmp_path):
    tensors, config, _ = files.awq((1024, 2048), 128)
    layers = {f"{n}{key}": array for n in range(8) for key, array in tensors.items()}
    write_folder(tmp_path, layers, config)
    tracemalloc.start()
    try:
        q = qa.load(tmp_path)["3m.weight"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert q.nbytes < peak < 3 * q.nbytes


@pytest.mark.parametrize("bits", range(2, 9))
def test_joining_fields_agrees_with_packing(bits):
    codes = files.codes(bits, 96)
    assert joined(codes, bits).tobytes() == pack(codes, bits).tobytes()


@needs_golden
@pytest.mark.parametrize(
    "name", ["ct_w4a16", "ct_w4a16_asym", "ct_fp8", "ct_nvfp4", "bnb_nf4", "gguf"]
)
def test_checkpoints_that_the_tools_wrote(name):
    folder = GOLDEN / "checkpoints" / name
    with qa.load(folder) as model, np.load(folder / "expected.npz") as expected:
        assert not [key for key in model if not key.endswith("weight")]
        for key in set(expected) - {"meta"}:
            assert_same_bits(np.asarray(model[key]).astype(np.float32), expected[key])


def _named(case, **names):
    return {f"m.{name}": case[field] for field, name in names.items() if field in case}


def _bitsandbytes(kind, case):
    nested = {}
    if "nested_offset" in case:
        nested = {"nested_blocksize": 256, "nested_offset": float(case["nested_offset"])}
    return files.bitsandbytes_state(kind, case["x"].shape, **nested) | _named(
        case, codes="weight", scales="weight.absmax", codebook="weight.quant_map",
        nested_scales="weight.nested_absmax", nested_codebook="weight.nested_quant_map",
    )  # fmt: skip


_GPTQ = partial(_named, codes="qweight", scales="scales", zero_points="qzeros", g_idx="g_idx")
_PACKED = partial(
    _named, codes="weight_packed", scales="weight_scale", global_divisor="weight_global_scale"
)
_MLX = partial(_named, codes="weight", scales="scales", offsets="biases")
GOLDEN_LAYERS = {
    "gptq_int4": _GPTQ,
    "gptq_int4_actorder": _GPTQ,
    "awq_int4": _GPTQ,
    "ct_mxfp4": _PACKED,
    "ct_nvfp4": _PACKED,
    "fp8_block128": partial(_named, codes="weight", scales="weight_scale_inv"),
    **{f"mlx_affine{bits}": _MLX for bits in (3, 4, 8)},
    **{n: partial(_bitsandbytes, "nf4") for n in ("nf4", "nf4_ragged", "nf4_double_quant")},
    "bnb_fp4": partial(_bitsandbytes, "fp4"),
}


@needs_golden
@pytest.mark.parametrize("name", GOLDEN_LAYERS)
def test_tensors_that_the_tools_packed(tmp_path, name):
    with np.load(GOLDEN / f"{name}.npz") as archive:
        case = dict(archive)
    meta, types = json.loads(str(case["meta"])), {"float8_e4m3fn": E4M3, "bfloat16": BFLOAT16}
    for field, stored in meta["stored_dtypes"].items():
        dtype = np.dtype(types.get(stored, stored))
        case[field] = (case[field].view if dtype == E4M3 else case[field].astype)(dtype)
    config = {"quantization": {"bits": int(name[-1]), "group_size": 64}} if "mlx" in name else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*act-order scatters")
        q = qa.load(write_folder(tmp_path, GOLDEN_LAYERS[name](case), config))["m.weight"]
    got, want = q.dequantize().astype(np.float32), case["dequantized"]
    assert q.dtype.name == meta["output_dtype"]
    if "gptq" in name:  # read out through a product, which loses the sign of zeros
        got, want = got + 0, want + 0
    assert_same_bits(got, want)


def test_a_divisor_moves_a_float32_value_by_at_most_two_ulp(tmp_path):
    tensors, _, _ = files.nvfp4(True, (126, 16))
    inner = tensors["m.weight_scale"] = np.arange(1, 127, dtype=np.uint8).view(E4M3)[:, None]
    tensors["m.weight_packed"] = files.stream(np.tile(np.arange(16), (126, 1)), 4, np.uint8)
    for divisor in np.random.default_rng(0).uniform(1e3, 1e5, (50, 1)).astype(np.float32):
        q = qa.load(write_folder(tmp_path, {**tensors, "m.weight_global_scale": divisor}))[
            "m.weight"
        ]
        want = files.E2M1 * (inner.astype(np.float32) / divisor)
        np.testing.assert_array_max_ulp(q.dequantize(dtype=np.float32), want, 2)
