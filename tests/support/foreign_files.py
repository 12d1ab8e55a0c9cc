"""Other tools' checkpoints, built field by field with none of qarray's packing."""

import json

import ml_dtypes
import numpy as np
import pytest

from .helpers import BFLOAT16, varied

gguf = pytest.importorskip("gguf")
save_file = pytest.importorskip("safetensors.numpy").save_file

E4M3, E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
GGML = gguf.GGMLQuantizationType
# Where each block type keeps its float16 fields.
HALVES = {
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "IQ4_NL": [0],
    "IQ4_XS": [0], "MXFP4": [], "NVFP4": [], "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2],
    "Q5_K": [0, 2], "Q6_K": [208],
}  # fmt: skip


def write_folder(folder, tensors, config=None, metadata=None):
    folder.mkdir(exist_ok=True)
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        save_file(contiguous, folder / "model.safetensors", metadata)
    except Exception as error:
        if "float8_e8m0fnu" not in str(error):
            raise
        pytest.skip("this version of safetensors cannot write e8m0")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantized_by(method, **settings):
    """A config.json."""
    return {"quantization_config": {"quant_method": method, **settings}}


def json_bytes(**fields):
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def write_gguf(path, tensors, describe=None, architecture="llama", **options):
    """`tensors` holds arrays, or (type, blocks) pairs."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if describe:
        describe(writer)
    for name, value in tensors.items():
        kind, array = (GGML[value[0]], value[1]) if isinstance(value, tuple) else (None, value)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, *shape):
    """Any bytes at all, but for finite scales."""
    rng, (values, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[GGML[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    for at in HALVES.get(kind, []):
        blocks[..., at + 1] &= 0xBF
    if kind == "MXFP4":
        blocks[..., 0] %= 250
    elif kind == "NVFP4":
        blocks[..., :4] %= 255
    return blocks.reshape(*shape[:-1], -1)


def stream(codes, bits, dtype=np.int32):
    """Rows of unsigned codes, lowest bit first."""
    each = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, "little")
    line = each.reshape(*codes.shape[:-1], -1)
    spare = -line.shape[-1] % (8 * np.dtype(dtype).itemsize)
    padded = np.pad(line, [(0, 0)] * (line.ndim - 1) + [(0, spare)])
    return np.ascontiguousarray(np.packbits(padded, -1, "little")).view(dtype)


def codes(bits, *shape, least=0, seed=0):
    return np.random.default_rng(seed).integers(least, 2**bits, shape).astype(np.uint8)


def scales(dtype, *shape):
    return (np.abs(varied(*shape)) + 0.25).astype(dtype)


def spread(grid, shape, rows=1, columns=1):
    wide = grid.astype(np.float32).repeat(rows, -2).repeat(columns, -1)
    return wide[..., : shape[-2], : shape[-1]]


def swizzled(grid):
    """cuBLAS's order of block scales: tiles of 128 by 4, with rows 32 apart side by side."""
    rows, columns = np.indices(grid.shape)
    shape = -(-grid.shape[0] // 128) * 128, -(-grid.shape[1] // 4) * 4
    tile = rows // 128 * (shape[1] // 4) + columns // 4
    flat = np.zeros(shape[0] * shape[1], np.uint8).view(grid.dtype)
    flat[512 * tile + rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4] = grid
    return flat.reshape(shape)


def powers(*shape):
    """E8M0 bytes, and their values."""
    exponents = codes(3, *shape, seed=2) + np.uint8(120)
    return exponents, (2.0 ** (exponents - 127.0)).astype(np.float32)


# Each builder returns the tensors of a layer `m`, its config and the values of `m.weight`.


def gptq(bits=4, version="gptq", scattered=False, shape=(32, 160), group=64):
    q, count = codes(bits, *shape), -(-shape[1] // group)
    z, s = codes(bits, shape[0], count, least=1, seed=1), scales(np.float16, shape[0], count)
    groups = np.arange(shape[1], dtype=np.int32) // group
    if scattered:
        groups = np.random.default_rng(0).permutation(groups)
    tensors = {
        "m.qweight": stream(q, bits).T,
        "m.qzeros": stream(z.T - (version == "gptq"), bits),
        "m.scales": s.T,
        "m.g_idx": groups,
    }
    settings = {"quant_method": "gptq", "group_size": group, "checkpoint_format": version}
    values = (q.astype(np.float32) - z[:, groups]) * s[:, groups]
    return tensors, {"quantization_config": settings}, values.astype(np.float16)


def awq(shape=(24, 320), group=32):
    grid = shape[0], shape[1] // group
    q, z, s = codes(4, *shape), codes(4, *grid, seed=1), scales(np.float16, *grid)
    order = (np.arange(0, shape[0], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {"m.qweight": stream(q[order].T, 4), "m.qzeros": stream(z[order].T, 4)}
    values = (q - spread(z, shape, 1, group)) * spread(s, shape, 1, group)
    config = {"quantization_config": {"quant_method": "awq", "version": "GEMM"}}
    return {**tensors, "m.scales": s.T}, config, values.astype(np.float16)


def packed_integers(bits=4, symmetric=True, shape=(11, 96), group=32):
    grid = shape[0], shape[1] // group
    q, s = codes(bits, *shape), scales(BFLOAT16, *grid)
    z = np.full(grid, 2 ** (bits - 1)) if symmetric else codes(bits, *grid, seed=1)
    tensors = {"m.weight_packed": stream(q, bits), "m.weight_scale": s}
    tensors["m.weight_shape"] = np.array(shape)
    if not symmetric:
        tensors["m.weight_zero_point"] = stream(z.T, bits).T
    weights = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
    config = {"quantization_config": {"config_groups": {"group_0": {"weights": weights}}}}
    values = (q - spread(z, shape, 1, group)) * spread(s, shape, 1, group)
    return tensors, config, values.astype(BFLOAT16)


def nvfp4(divisor, shape=(5, 48), outer=40.0):
    q, s, outer = codes(4, *shape), scales(E4M3, shape[0], shape[1] // 16), np.float32(outer)
    packed, wide = stream(q, 4, np.uint8), spread(s, shape, 1, 16)
    if divisor:
        tensors = {"m.weight_packed": packed, "m.weight_global_scale": outer.reshape(1)}
        values = (E2M1[q] * (wide / outer)).astype(BFLOAT16)
    else:
        tensors = {"m.weight": packed, "m.weight_scale_2": outer}
        values = (E2M1[q] + np.float32(0)) * (wide * outer)  # ModelOpt's table has no -0
    return {**tensors, "m.weight_scale": s}, None, values


def fp8(shape=(192, 130), tile=128):
    q, s = varied(*shape).astype(E4M3), scales(np.float32, *(-(-n // tile) for n in shape))
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [tile, tile]}}
    values = q.astype(np.float32) * spread(s, shape, tile, tile)
    return {"m.weight": q, "m.weight_scale_inv": s}, config, values


def mxfp4(method="quark", shape=(5, 96)):
    q, (e, s) = codes(4, *shape), powers(*shape[:-1], shape[-1] // 32)
    tensors = {"m.weight": stream(q, 4, np.uint8), "m.weight_scale": e}
    return tensors, quantized_by(method), (E2M1[q] * spread(s, shape, 1, 32)).astype(BFLOAT16)


def deepseek_fp4():
    tensors, config, values = mxfp4("fp8")
    packed, exponents = tensors.values()
    return {"m.weight": packed.view(np.int8), "m.scale": exponents.view(E8M0)}, config, values


def deepseek_fp8(shape=(130, 384)):
    q, (e, s) = varied(*shape).astype(E4M3), powers(*(-(-n // 128) for n in shape))
    config = quantized_by("fp8", scale_fmt="ue8m0", weight_block_size=[128, 128])
    values = (q.astype(np.float32) * spread(s, shape, 128, 128)).astype(BFLOAT16)
    return {"m.weight": q, "m.scale": e.view(E8M0)}, config, values


def comfyui(kind, shape=(144, 96)):
    if kind == "nvfp4":
        q, s, g = codes(4, *shape), scales(E4M3, shape[0], shape[1] // 16), np.float32(0.3)
        tensors = {"m.weight": q[:, ::2] << 4 | q[:, 1::2], "m.weight_scale": swizzled(s)}
        tensors["m.weight_scale_2"] = g
        values = (E2M1[q] * (spread(s, shape, 1, 16) * g)).astype(BFLOAT16)
    elif kind == "mxfp8":
        q, (e, s) = varied(*shape).astype(E4M3), powers(shape[0], shape[1] // 32)
        tensors = {"m.weight": q, "m.weight_scale": swizzled(e)}
        values = (q.astype(np.float32) * spread(s, shape, 1, 32)).astype(BFLOAT16)
    else:
        q = varied(*shape).astype(np.int8 if "int8" in kind else np.dtype(kind))
        tensors = {"m.weight": q, "m.weight_scale": scales(np.float32, shape[0], 1)}
        values = q.astype(np.float32) * tensors["m.weight_scale"]
    return {**tensors, "m.comfy_quant": json_bytes(format=kind)}, None, values


def gpt_oss(joint="_", shape=(2, 3, 64)):
    q, e = codes(4, *shape), codes(3, *shape[:-1], shape[-1] // 32) + np.uint8(120)
    blocks = stream(q, 4, np.uint8).reshape(*e.shape, 16)
    values = (E2M1[q] * spread(2.0 ** (e - 127.0), shape, 1, 32)).astype(BFLOAT16)
    tensors = {f"m.weight{joint}blocks": blocks, f"m.weight{joint}scales": e}
    return tensors, None, values.mT if joint == "_" else values


def mlx(bits=4, shape=(3, 128)):
    grid = shape[0], shape[1] // 64
    q, s, b = codes(bits, *shape), scales(np.float32, *grid), varied(*grid, seed=1)
    config = {"quantization": {"bits": 2, "group_size": 32, "m": {"bits": bits, "group_size": 64}}}
    tensors = {"m.weight": stream(q, bits, np.uint32), "m.scales": s, "m.biases": b}
    return tensors, config, q * spread(s, shape, 1, 64) + spread(b, shape, 1, 64)


def bitsandbytes_state(kind, shape, **nested):
    text = json_bytes(quant_type=kind, blocksize=64, dtype="float32", shape=shape, **nested)
    return {f"m.weight.quant_state.bitsandbytes__{kind}": text}


def bitsandbytes(shape=(9, 128), nested=False):
    size, table = shape[0] * shape[1], np.linspace(-1, 1, 16, dtype=np.float32)
    q, count = codes(4, size + size % 2), -(-size // 64)
    absmax, state = scales(np.float32, count), {}
    tensors = {"m.weight": (q[::2] << 4 | q[1::2])[:, None], "m.weight.absmax": absmax}
    if nested:
        small, levels, factors = codes(8, count), varied(256), scales(np.float32, -(-count // 4))
        tensors["m.weight.absmax"], tensors["m.weight.nested_absmax"] = small, factors
        tensors["m.weight.nested_quant_map"] = levels
        absmax = levels[small] * factors.repeat(4)[:count] + np.float32(0.1)
        state = {"nested_blocksize": 4, "nested_offset": 0.1}
    tensors |= {"m.weight.quant_map": table, **bitsandbytes_state("nf4", shape, **state)}
    return tensors, None, (table[q[:size]] * absmax.repeat(64)[:size]).reshape(shape)
