"""Specializing a kernel and compiling it with NVRTC, which needs neither a GPU nor a driver."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).with_name("kernels")
# CuPy's own compile path forces -ftz=true, which would flush subnormal scales to zero.
OPTIONS = ("--std=c++17", "--ftz=false", "--prec-div=true", "--fmad=false", "--ptxas-options=-v")


class Traits(NamedTuple):
    """What a kernel is specialized for. Each field is a constant, in capitals, in its source.

    None of them sizes an array, so the tests can make them variables and compile a kernel once.
    """

    kind: int = 0  # codec.cuh's Kind
    bits: int = 8
    mantissa: int = 0  # bits, of a small float
    scale: int = 0  # numbers.cuh's Type
    affine: int = 0  # codec.cuh's Affine
    dtype: int = 0  # the Type of the dense array
    vector: int = 0  # whether 16-byte accesses are safe
    group: int = 32  # how many of a thread's neighbouring values are sure to share a scale
    grid: int = 0  # codec.cuh's Grid


class Kernel(NamedTuple):
    """One specialization of the function `name` in `kernels/<name>.cu`."""

    name: str
    traits: Traits = Traits()
    tile: int = 0  # rows of activations for each thread block, which does size arrays


class Compiled(NamedTuple):
    cubin: bytes
    log: str


@cache
def sources() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(KERNELS.glob("*.cu*"))}


def traits_header(kernel: Kernel) -> str:
    constants = {**kernel.traits._asdict(), "tile": kernel.tile}
    lines = [f"constexpr int {name.upper()} = {int(value)};" for name, value in constants.items()]
    return "\n".join(["#pragma once", *lines, ""])


def compile_source(text: str, kernel: Kernel, arch: int) -> Compiled:
    """Compile `text`, which may include the kernels' headers, for `sm_<arch>`."""
    from cupy.cuda import nvrtc

    headers = {name: source for name, source in sources().items() if name.endswith(".cuh")}
    headers["traits.cuh"] = traits_header(kernel)
    names, texts = [name.encode() for name in headers], [h.encode() for h in headers.values()]
    program = nvrtc.createProgram(text, f"{kernel.name}.cu", texts, names)
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch=sm_{arch}"])
        # CuPy takes the cubin for a C string, and drops its last byte.
        return Compiled(nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"NVRTC {nvrtc.getVersion()} cannot compile {kernel} for sm_{arch}; if it is older "
            f"than the GPU, upgrade it\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def cubin(kernel: Kernel, arch: int) -> bytes:
    """The kernel's machine code, by way of a cache beside CuPy's own."""
    from cupy.cuda import nvrtc

    key = repr((sources(), OPTIONS, nvrtc.getVersion(), kernel, arch)).encode()
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    path = folder / f"qarray-{kernel.name}-{hashlib.sha256(key).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = compile_source(sources()[f"{kernel.name}.cu"], kernel, arch).cubin
    with contextlib.suppress(OSError):  # without a writable cache, the next process compiles again
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code
