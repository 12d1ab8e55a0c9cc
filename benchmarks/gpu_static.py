"""What the CUDA back end costs, as far as that shows with no GPU. Exits with 1 if a mark is missed.

python -m benchmarks.gpu_static [--only instructions|host]

It needs g++ and the dev extra. Host times are the real CuPy's, over a driver that costs nothing.
"""

import argparse
import ctypes
import math
import re
import time
from collections import deque
from itertools import pairwise

import numpy as np

import qarray as qa
from qarray._common import BFLOAT16
from qarray._parts import Layout
from qarray.backends.cuda import compiler
from qarray.backends.cuda.arguments import Convert, traits_for
from qarray.backends.cuda.compiler import Kernel
from qarray.backends.cuda.geometry import RUN, TILE_K
from qarray.backends.cuda.shuffled import group_of
from qarray.backends.cuda.tensor_cores import Form, kernel_of
from tests.backends.cuda.emulator.runtime import Runtime
from tests.backends.cuda.toolkit import disassemble, instructions

ARCH, SHAPE = 90, (4096, 4096)
HOST_MARK = 2.5  # times the floor, for each launch
WEIGHT_MARKS = {
    16: {"int4_g128": 3.0, "q4_0": 3.5, "nvfp4": 5},
    64: {"int4_g128": 4.5, "q4_0": 6, "nvfp4": 10},
}
VALUE_MARKS = {"q4_0": 20, "fp8_row": 24, "nvfp4": 28}


class Code:
    """A kernel's instructions, and the shortest ways through them that do all of some work."""

    def __init__(self, kernel):
        image = compiler.compile_source(compiler.sources()[f"{kernel.name}.cu"], kernel, ARCH).image
        self.lines = instructions(disassemble(image))

    def find(self, pattern, start=0, stop=None):
        return [
            i for i in range(start, stop or len(self.lines)) if re.search(pattern, self.lines[i])
        ]

    def jump(self, i):
        return (found := re.search(r"\bBRA\b.*#(\d+)", self.lines[i])) and int(found[1])

    def after(self, i):
        line = self.lines[i]
        if "CALL" in line and "#" not in line:  # into a routine for rare cases
            return []
        always = re.match(r"(BRA|EXIT|RET|BRX)\b", line) and not re.match(r"BRA\S* !?U?P", line)
        return [i + 1] * (not always) + [self.jump(i)] * bool(self.jump(i))

    def length(self, stops):
        """Of the shortest path through these instructions, in order."""
        total = 1
        for start, stop in pairwise(stops):
            distances, queue = {start: 0}, deque([start])
            while stop not in distances:
                i = queue.popleft()
                for j in set(self.after(i)) - distances.keys():
                    distances[j] = distances[i] + 1
                    queue.append(j)
            total += distances[stop]
        return total

    def whole_copies(self, start=0, stop=None):
        return self.find(r"LDGSTS(?!\S*ZFILL)", start, stop)


def layout_of(preset):
    return Layout.in_rows(qa.presets[preset], SHAPE, BFLOAT16)


def per_weight(preset, rows):
    """One turn of the main loop, in which a thread fetches a whole tile and has 128 weights."""
    code = Code(kernel_of(layout_of(preset), Form(BFLOAT16, 1, 1, rows)))
    products = code.find("HMMA")
    ends = [
        i for i in range(products[-1], len(code.lines)) if 0 < (code.jump(i) or i) < products[0]
    ]
    turns, rest = divmod(2 * rows, len(products))  # of an inner loop, if it has only some of them
    assert not rest
    start, stop = code.jump(ends[turns > 1]), ends[turns > 1]
    again = code.length([code.jump(ends[0]), *products, ends[0]]) * (turns - 1)
    return (code.length([start, *code.whole_copies(start, stop), *products, stop]) + again) / TILE_K


def per_value(preset):
    """A thread's whole life, on finite values and a run that is whole."""
    layout = layout_of(preset)
    traits = traits_for(layout, BFLOAT16, True, min(group_of(layout), RUN))
    code = Code(Kernel("quantize_blocks", traits))
    edges = {0, *filter(None, map(code.jump, range(len(code.lines))))}
    edges |= {i + 1 for i in code.find("BRA|EXIT")}
    # Dividing by a reciprocal takes three FFMAs a value, and no branch.
    encoders = [a for a, b in pairwise(sorted(edges)) if len(code.find("FFMA", a, b)) >= 48]
    assert len(encoders) == RUN // traits.group
    store = code.find(r"STG\S*\.128", encoders[-1])[traits.bits // 4 - 1]
    return code.length([0, *code.find(r"LDG\S*\.128"), *encoders, store]) / RUN


def instruction_counts():
    for rows, marks in WEIGHT_MARKS.items():
        for preset, mark in marks.items():
            yield (
                f"Instructions per weight, {rows} rows, `{preset}`",
                per_weight(preset, rows),
                mark,
            )
    for preset, mark in VALUE_MARKS.items():
        yield f"Instructions per quantized value, `{preset}`", per_value(preset), mark


def host_calls(cupy):
    """The floor, which allocates a result, patches two pointers and launches; and the others."""
    dense, x = cupy.empty(SHAPE, BFLOAT16), cupy.empty((1, SHAPE[1]), BFLOAT16)
    gpu = qa.backends.for_device("cuda").gpu
    function, job = gpu._load(Kernel("convert")), Convert()
    argument = (np.frombuffer(job, f"V{ctypes.sizeof(job)}"),)
    gpu.pinned = "fixed"

    def floor():
        out = cupy.empty((1, SHAPE[0]), BFLOAT16)
        job.source.data, job.target.data = x.data.ptr, out.data.ptr
        function((256, 1, 1), (128, 1, 1), argument, 0)
        return out

    def quantize(values, preset):
        return qa.quantize(values, preset, check_finite=False)

    w, rows = quantize(dense, "int4_g128"), cupy.empty((16, SHAPE[1]), BFLOAT16)
    p = qa.preshuffle(w)
    return floor, {
        "`x @ p.T`, 1 row": lambda: x @ p.T,
        "`x @ p.T`, 16 rows": lambda: rows @ p.T,
        "`x @ w.T`, 1 row": lambda: x @ w.T,
        '`quantize(x, "fp8_row") @ p.T`': lambda: quantize(rows, "fp8_row") @ p.T,
        "`quantize`, `q4_0`": lambda: quantize(dense, "q4_0"),
        "`quantize`, `nvfp4`": lambda: quantize(dense, "nvfp4"),
        "`dequantize`": w.dequantize,
    }


def least_seconds(calls, rounds, repeats=40):
    """For each call, taking turns, so that the machine's moods reach them all alike."""
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = time.thread_time()
            for _ in range(repeats):
                call()
            best[i] = min(best[i], (time.thread_time() - start) / repeats)
    return best


def host_times(runtime, rounds):
    floor, calls = host_calls(runtime.cupy)
    counter, launches = ctypes.c_long.in_dll(runtime.hooks, "free_launches"), []
    for call in calls.values():
        call()
        counter.value = 0
        call()
        launches.append(counter.value)
    least, *times = least_seconds([floor, *calls.values()], rounds)
    for name, seconds, count in zip(calls, times, launches, strict=True):
        detail = f"{1e6 * seconds:.1f} µs ÷ ({count} × {1e6 * least:.1f} µs)"
        yield f"Host time of {name}: {detail}", seconds / (count * least), HOST_MARK


def free_runtime():
    from tests.backends.cuda.targets import Trusting

    runtime = Runtime(free=True).install()
    qa.backends.for_device("cuda").gpu.verdicts = Trusting()  # no kernel runs, so none would pass
    return runtime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["instructions", "host"])
    parser.add_argument("--rounds", type=int, default=200, help="of host timings")
    options = parser.parse_args()
    runtime, missed = free_runtime(), False
    print("| Measure | Now | Mark | |\n|---|--:|--:|---|")
    sections = {"instructions": instruction_counts(), "host": host_times(runtime, options.rounds)}
    for section in [options.only] if options.only else sections:
        for name, value, mark in sections[section]:
            missed |= value > mark
            print(
                f"| {name} | {value:.2f} | {mark} | {'MISSED' if value > mark else ''} |",
                flush=True,
            )
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
