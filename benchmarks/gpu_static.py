"""What the CUDA back end costs, as far as that shows with no GPU. Exits with 1 if a mark is missed.

python -m benchmarks.gpu_static [--only instructions|occupancy|host]

It needs g++ and the dev extra. gpu_instructions.py and gpu_host.py say how each figure is found.
"""

import argparse

import qarray as qa
from tests.backends.cuda.emulator.runtime import Runtime
from tests.backends.cuda.targets import Trusting

from . import gpu_host, gpu_instructions

HOST_MARK = 3.2  # times the floor, for each launch
# By the activations' scheme if they have one, the weights', the rows and the architecture.
WEIGHT_MARKS = {
    (None, "int4_g128", 16, 90): 3.0,
    (None, "q4_0", 16, 90): 3.5,
    (None, "nvfp4", 16, 90): 5,
    (None, "int4_g128", 64, 90): 4.5,
    (None, "q4_0", 64, 90): 6,
    (None, "nvfp4", 64, 90): 10,
    (None, "int4_g128", 128, 90): 7,
    (None, "int4_g128", 16, 89): None,
    (None, "int4_g128", 128, 89): None,
    ("nvfp4", "nvfp4", 64, 120): 2,
    ("mxfp8", "mxfp4", 64, 120): None,
}
ONE_ROW_PRESETS = "int4_g128", "fp8_row"
VALUE_MARKS = {"q4_0": 20, "fp8_row": 24, "nvfp4": 28}
BLOCK_MARKS = {16: 3, 64: 2}  # by rows
OCCUPANCY_PRESETS, OCCUPANCY_ARCHS = ("int4_g128", "q4_0", "fp8_row"), (80, 86, 89, 90, 120)


def over(value, mark):
    return mark is not None and value > mark


def instruction_counts():
    """Each section yields a measure, its value as text, its mark and whether that is missed."""
    for (left, right, rows, arch), mark in WEIGHT_MARKS.items():
        loop, whole = gpu_instructions.per_weight(left, right, rows, arch)
        name = f"`{left}` × " * bool(left) + f"`{right}`, {rows} rows, sm_{arch}"
        text = f"{loop:.2f}; {whole:.2f} with set-up"
        yield f"Instructions per weight, {name}", text, mark, over(loop, mark)
    for preset in ONE_ROW_PRESETS:
        text = "{:.2f}; {:.2f} with set-up".format(*gpu_instructions.per_weight_of_one_row(preset))
        yield f"Instructions per weight, plain `{preset}`, 1 row, sm_90", text, None, False
    for preset, mark in VALUE_MARKS.items():
        count = gpu_instructions.per_value(preset)
        yield f"Instructions per quantized value, `{preset}`", f"{count:.2f}", mark, count > mark


def occupancy():
    for arch in OCCUPANCY_ARCHS:
        for rows, mark in BLOCK_MARKS.items():
            fits = [
                gpu_instructions.blocks_on_an_sm(each, rows, arch) for each in OCCUPANCY_PRESETS
            ]
            name = f"Blocks on an SM of sm_{arch}, {rows} rows: {' / '.join(OCCUPANCY_PRESETS)}"
            yield name, " / ".join(map(str, fits)), mark, min(fits) < mark


def host_times(runtime, rounds):
    floor, timings = gpu_host.timings(runtime, rounds)
    for name, seconds, launches in timings:
        ratio, mark = seconds / (launches * floor), None if "torch" in name else HOST_MARK
        detail = f"{1e6 * seconds:.1f} µs ÷ ({launches} × {1e6 * floor:.1f} µs)"
        yield f"Host time of {name}: {detail}", f"{ratio:.2f}", mark, over(ratio, mark)


def free_runtime():
    runtime = Runtime(free=True).install()
    gpu = qa.backends.for_device("cuda").gpu
    gpu.pinned, gpu.verdicts = "fixed", Trusting()  # no kernel runs, so none would pass a check
    return runtime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["instructions", "occupancy", "host"])
    parser.add_argument("--rounds", type=int, default=200, help="of host timings")
    options = parser.parse_args()
    runtime, any_missed = free_runtime(), False
    print("| Measure | Now | Mark | |\n|---|--:|--:|---|")
    sections = {
        "instructions": instruction_counts(),
        "occupancy": occupancy(),
        "host": host_times(runtime, options.rounds),
    }
    for section in [options.only] if options.only else sections:
        for name, text, mark, missed in sections[section]:
            any_missed |= missed
            print(f"| {name} | {text} | {mark or ''} | {'MISSED' * missed} |", flush=True)
    raise SystemExit(int(any_missed))


if __name__ == "__main__":
    main()
