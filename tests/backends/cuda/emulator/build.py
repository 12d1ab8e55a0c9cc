"""Compiling the kernels' own text for the host, once for all test processes."""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"qarray-emulator-{os.getuid()}"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
SANITIZERS = {
    # Misalignment is a fault on a GPU, so even the plain build looks for it.
    None: ["-O1", "-fsanitize=alignment", "-fno-sanitize-recover=all"],
    "address": ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-Og", "-fsanitize=thread"],
}


def compile_cached(files, main, flags):
    """The path of what g++ makes of `main`, among `files`, a mapping from names to text."""
    files = {path.name: path.read_text() for path in sorted(HERE.glob("*.h"))} | files
    CACHE.mkdir(mode=0o700, exist_ok=True)
    folder = CACHE / hashlib.sha256(repr((files, main, flags)).encode()).hexdigest()[:24]
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            for name, text in files.items():
                (folder / name).write_text(text)
            command = ["g++", main, *flags, "-o", "partial"]
            env = {**os.environ, "LD_PRELOAD": ""}  # a sanitizer is not for the compiler
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"g++ failed in {folder}:\n{done.stderr[:4000]}")
            (folder / "partial").rename(folder / "built")
    return str(folder / "built")


def machine(sanitizer):
    flags = [*FLAGS, "-O3", *["-DDETECT_RACES", "-fno-builtin"] * (sanitizer == "thread")]
    return compile_cached({"machine.cpp": (HERE / "machine.cpp").read_text()}, "machine.cpp", flags)


@cache
def loaded_machine(sanitizer):
    library = ctypes.CDLL(machine(sanitizer))
    library.run_grid.restype = ctypes.c_char_p
    library.run_grid.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 3, ctypes.c_size_t]
    return library


def hooks():
    files = {"hooks.cpp": (HERE / "hooks.cpp").read_text()}
    return compile_cached(files, "hooks.cpp", [*FLAGS, "-O3"])


def layout_assertions(struct):
    """C++ that compiles only if the struct of that name is laid out as the ctypes one is."""
    name = struct.__name__
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});"
    for field, kind in struct._fields_:
        offset, member = getattr(struct, field).offset, f"decltype({name}::{field})"
        yield f"static_assert(__builtin_offsetof({name}, {field}) == {offset});"
        yield f"static_assert(sizeof({member}) == {ctypes.sizeof(kind)});"
        yield f"static_assert(__is_same({member}, float) == {int(kind is ctypes.c_float)});"
        kind = kind._type_ if issubclass(kind, ctypes.Array) else kind
        if issubclass(kind, ctypes.Structure):
            yield from layout_assertions(kind)


def _with_includes(sources, name):
    """Only these, so that a fault planted in one file leaves other builds in the cache."""
    files = {name: sources[name]}
    for header in re.findall(r'#include "(.+)"', sources[name]):
        files |= _with_includes(sources, header) if header in sources else {}
    return files


def kernel_library(sources, name, tile, struct, sanitizer):
    entry = [
        f'#include "{name}.cu"',
        *layout_assertions(struct),
        f'extern "C" void entry(const void* job) {{ {name}(*(const {struct.__name__}*)job); }}',
        'extern "C" unsigned thread_limit() { return THREAD_LIMIT; }',
    ]
    files = _with_includes(sources, f"{name}.cu")
    files["ptx.cuh"] = (HERE / "ptx.cuh").read_text()
    files["traits.cuh"] = f"#pragma once\nconstexpr int TILE = {tile};\n"
    files["entry.cpp"] = "\n".join(entry)
    # Keep inline functions and their statics apart, as each library has its own TILE.
    flags = [*FLAGS, *SANITIZERS[sanitizer], "-fno-gnu-unique", "-Wl,-Bsymbolic"]
    return compile_cached(files, "entry.cpp", [*flags, machine(sanitizer)])
