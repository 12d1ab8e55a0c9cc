"""What NVRTC makes of the kernels, which needs no driver.

By default the architectures take turns, and only every other tensor-core specialization is
compiled. `-m slow` tries the remaining pairs.
"""

import itertools
import re
import subprocess

import pytest

import qarray as qa
from qarray._common import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from qarray.backends.cuda import compiler, geometry
from qarray.backends.cuda.arguments import traits_of
from qarray.backends.cuda.compiler import Kernel

from .toolkit import installed_file

pytest.importorskip("cupy")

ARCHS = (80, 89, 90, 100, 120)
AFFINE = qa.Scheme("uint4", block=32, scale="float16", affine="zero_point")
ODD = qa.Scheme("int3", block=8, scale="bfloat16", affine="offset")


def specializations():
    """The kernels that the presets take on 16-bit input, and one of each other path."""
    for name in "convert", "shuffle", "sum_splits", "choose_scales", "choose_global_scale":
        yield Kernel(name)
    for name in "block_ranges", "encode_runs", "quantize_blocks", "dequantize":
        yield Kernel(name, traits_of(ODD, FLOAT64, False, 1 if name == "encode_runs" else 8))
        yield Kernel(name, traits_of(qa.presets["fp8_tensor"], FLOAT32, True))
    for name in "choose_global_scale", "choose_scales", "encode_runs", "spoil_globals":
        yield Kernel(name, traits_of(qa.presets["q4_k"], FLOAT32))
    for scheme in *map(qa.presets.get, ("cb4", "q4_0", "q4_k", "iq4_xs")), AFFINE:
        yield Kernel("search_scales", traits_of(scheme, BFLOAT16))
    yield Kernel("matvec", traits_of(AFFINE, FLOAT32), 2)
    yield Kernel("matvec", traits_of(qa.presets["q4_k"], FLOAT16, True), 2)
    yield Kernel("sort_choices")
    for name, tile in ("q8_0", 2), ("q4_0", 8), ("q4_k", 8), ("nvfp4", 2):
        yield Kernel("stack_matmul", traits_of(qa.presets[name], BFLOAT16), tile)
    for i, scheme in enumerate(qa.presets.values()):
        edge = scheme.block if scheme.block in (16, 32, 64) else 128
        traits = traits_of(scheme, (BFLOAT16, FLOAT16)[i % 2], True, min(edge, 32))
        yield Kernel("quantize_blocks", traits)
        yield Kernel("dequantize", traits._replace(group=32))
        if traits.bits in (4, 8):
            yield Kernel("matvec", traits, 4 if i % 8 == 0 and not traits.grid else 1)
        if traits.bits == 4 and not (traits.grid or traits.affine):
            for rows in 16, 32, 64:
                tile = geometry.tensor_tiles(rows, 128, 128, edge, 1, 1).rows
                yield Kernel("tensor_matmul", traits._replace(group=edge), tile)


def cases():
    tensor_turns = itertools.cycle([True, False])  # the slowest to compile
    for i, kernel in enumerate(dict.fromkeys(specializations())):
        takes_turn = kernel.name != "tensor_matmul" or next(tensor_turns)
        for j, arch in enumerate(ARCHS):
            label = f"{kernel.name}-{'.'.join(map(str, kernel.traits))}-{kernel.tile}-sm_{arch}"
            marks = [] if takes_turn and i % len(ARCHS) == j else [pytest.mark.slow]
            yield pytest.param(kernel, arch, id=label, marks=marks)


def disassemble(cubin, folder):
    (folder / "kernel.cubin").write_bytes(cubin)
    command = [
        installed_file("nvidia-cuda-nvdisasm", "bin/nvdisasm"),
        "-c",
        folder / "kernel.cubin",
    ]
    return subprocess.check_output(command, text=True)


def expected_instructions(kernel):
    if kernel.name == "tensor_matmul":
        return [r"HMMA\.16816\.F32", r"LDGSTS\S*\.128", "LDSM", r"LDS\.128"]
    if kernel.name == "stack_matmul":
        return [r"LDS\.128"]
    if not kernel.traits.vector:
        return []
    by_name = {"dequantize": [r"STG\S*\.128"], "matvec": [r"LDG\S*\.128", r"LDS\.128"]}
    return by_name.get(kernel.name, [r"LDGSTS\S*\.128", r"LDS\.128"])


def register_budget(kernel):
    """The most registers that leave room for the threads that each kernel counts on for an SM."""
    threads = {"dequantize": 1024}
    threads["matvec"] = 256 if kernel.tile > 1 else 384 if kernel.traits.grid else 512
    threads["tensor_matmul"] = 384 if kernel.tile == 16 else 256
    threads["stack_matmul"] = 256 if kernel.tile > 2 else 384
    return 65536 // threads.get(kernel.name, 512)


@pytest.mark.parametrize(("kernel", "arch"), list(cases()))
def test_machine_code(kernel, arch, tmp_path):
    cubin, log = compiler.compile_source(compiler.sources()[f"{kernel.name}.cu"], kernel, arch)
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= register_budget(kernel)
    code = disassemble(cubin, tmp_path)
    for instruction in expected_instructions(kernel):
        assert re.search(instruction, code), instruction
    assert not flushes_subnormals(code)


def flushes_subnormals(code):
    # The routines that follow the kernel's body, for division, handle subnormals by other means.
    body = re.split(r"^\$__internal", code, flags=re.MULTILINE)[0]
    return re.search(r"(FMUL|FFMA|FMNMX|F2F)\S*\.FTZ", body)


def test_a_flush_to_zero_would_be_noticed(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "OPTIONS", ("--std=c++17", "--ftz=true"))
    compiled = compiler.compile_source(
        compiler.sources()["dequantize.cu"], Kernel("dequantize"), 80
    )
    assert flushes_subnormals(disassemble(compiled.cubin, tmp_path))


def test_all_inline_ptx_is_in_one_header():
    assert [name for name, text in compiler.sources().items() if "asm" in text] == ["ptx.cuh"]


def test_cubins_are_cached_and_a_damaged_one_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    code = compiler.cubin(Kernel("convert"), 80)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert compiler.cubin(Kernel("convert"), 80) == code
    monkeypatch.delattr(compiler, "compile_source")
    assert compiler.cubin(Kernel("convert"), 80) == code


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)sm_80.*nonsense"):
        compiler.compile_source("nonsense", Kernel("convert"), 80)
