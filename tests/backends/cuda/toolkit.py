"""The parts of NVIDIA's wheels that the tests use, and reading machine code with them."""

import re
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from typing import NamedTuple

import pytest


@cache
def installed_file(distribution, ending):
    try:
        files = metadata.files(distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {distribution}, which is not installed; the dev extra has it on Linux")
    return next(file.locate() for file in files if str(file).endswith(ending))


def include_options():
    folders = [
        installed_file("nvidia-cutlass", "include/cute/tensor.hpp").parents[1],
        installed_file("nvidia-cuda-runtime", "include/cuda_fp8.h").parent,
        installed_file("nvidia-cuda-crt", "crt/host_defines.h").parents[1],
        installed_file("nvidia-cuda-cccl", "cuda/std/utility").parents[2],
    ]
    return [f"-I{folder}" for folder in folders]


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [installed_file("nvidia-cuda-nvdisasm", "bin/nvdisasm"), "-c", file.name]
        return subprocess.check_output(command, text=True)


def instructions(listing):
    """Each instruction, with the position of any that it jumps to in place of its label."""
    found, labels = [], {}
    for label, text in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(.*?) *;", listing, re.MULTILINE):
        if label:
            labels[label] = len(found)
        else:
            found.append(text)
    return [re.sub(r"`\((\.L_x_\d+)\)", lambda m: f"#{labels[m[1]]}", text) for text in found]


class Resources(NamedTuple):
    registers: int
    shared_bytes: int  # static
    stack_bytes: int  # which any spill takes


def resources(log):
    """What ptxas says that a kernel uses."""
    patterns = r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes stack frame"
    assert re.search(patterns[0], log) and re.search(patterns[2], log)
    return Resources(*(max(map(int, re.findall(each, log)), default=0) for each in patterns))
