"""Time the CUDA back end beside a device copy, cuBLAS and torch, and print Markdown tables.

python benchmarks/gpu.py [--shape N K] [--rows M ...]
"""

import argparse
import statistics
from functools import partial

import numpy as np

import qarray as qa
from qarray import backends
from qarray._common import BFLOAT16

CODEC_PRESETS = ("q4_0", "q8_0", "int4_g128", "mxfp4", "nvfp4", "nf4", "fp8_row", "fp8_block")
ROUNDS, CALLS = 5, 10


class Bench:
    def __init__(self, shape):
        backend = backends.for_device("cuda")
        self.cupy, self.gpu, self.shape = backend.xp, backend.gpu, shape
        self.weights = self.normal(*shape)
        self.scratch = self.cupy.empty(1 << 29, np.uint8)

    def normal(self, rows, columns):
        tile = np.random.default_rng(0).standard_normal((min(rows, 509), columns), np.float32)
        return self.cupy.asarray(np.resize(tile.astype(BFLOAT16), (rows, columns)))

    def microseconds(self, call):
        """The median time between CUDA events around one call, with a cold L2 cache."""
        cuda, times = self.cupy.cuda, []
        call()
        for _ in range(ROUNDS):
            events = [(cuda.Event(), cuda.Event()) for _ in range(CALLS)]
            for start, stop in events:
                # Evicts the cache, and keeps the GPU busy while Python prepares the call.
                for _ in range(2):
                    self.scratch.data.memset_async(0, self.scratch.nbytes)
                start.record()
                call()
                stop.record()
            events[-1][1].synchronize()
            times += [1000 * cuda.get_elapsed_time(start, stop) for start, stop in events]
        return statistics.median(times)

    def codec(self):
        x, out = self.weights, self.cupy.empty_like(self.weights)
        copy = partial(out.data.copy_from_device_async, x.data, x.nbytes)
        copy_rate = 2 * x.nbytes / self.microseconds(copy)
        print(
            f"\nbfloat16 {self.shape}. A copy moves {copy_rate / 1e3:.0f} GB/s; the aim is 80%.\n"
        )
        header("preset", "quantize µs", "of copy", "dequantize µs", "of copy")
        for preset in CODEC_PRESETS:
            quantize = partial(qa.quantize, x, preset, check_finite=False)
            q, cells = quantize(), []
            for call in quantize, partial(q.dequantize, out=out):
                time = self.microseconds(call)
                cells += [f"{time:.0f}", f"{(x.nbytes + q.nbytes) / time / copy_rate:.0%}"]
            row(preset, *cells)

    def matmul(self, row_counts):
        plain = qa.quantize(self.weights, "int4_g128")
        shuffled = {
            name: qa.preshuffle(qa.quantize(self.weights, name))
            for name in ("int4_g128", "nvfp4", "int4_g128_e4m3")
        }
        print(
            "\nx @ w.T in µs, and the speed over cuBLAS. The aim is 3× up to 16 rows, 0.8× above.\n"
        )
        header("M", "kernel", "µs", "over cuBLAS bf16")
        for rows in row_counts:
            x, out = (
                self.normal(rows, self.shape[1]),
                self.cupy.empty((rows, plain.shape[0]), BFLOAT16),
            )
            product = partial(qa.matmul, out=out)
            calls = {
                "cuBLAS bf16": partial(self.gpu.gemm, x, self.weights, out, False),
                "int4_g128": partial(product, x, plain.T),
                "int4_g128, preshuffled": partial(product, x, shuffled["int4_g128"].T),
                "nvfp4, preshuffled": partial(product, x, shuffled["nvfp4"].T),
                "fp8_row × int4_g128_e4m3, preshuffled": partial(
                    product, qa.quantize(x, "fp8_row"), shuffled["int4_g128_e4m3"].T
                ),
            }
            times = {name: self.microseconds(call) for name, call in calls.items()}
            for name, prepare in ("torch int4", torch_int4), ("torch fp8", torch_fp8):
                try:
                    times[name] = self.microseconds(prepare(rows, *self.shape))
                except (ImportError, RuntimeError, AssertionError, ValueError) as error:
                    row(rows, name, f"not run: {str(error).splitlines()[0]}", "")
            for name, time in times.items():
                row(rows, name, f"{time:.1f}", f"{times['cuBLAS bf16'] / time:.2f}×")


def torch_int4(m, n, k):
    import torch

    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    codes = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
    scales = torch.rand(k // 128, n, 2, device="cuda", dtype=torch.bfloat16)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return partial(torch._weight_int4pack_mm, x, packed, 128, scales)


def torch_fp8(m, n, k):
    import torch

    x, w = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    one = torch.ones((), device="cuda")
    return partial(torch._scaled_mm, x, w.T, one, one, out_dtype=torch.bfloat16)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=2, default=(8192, 28672), metavar=("N", "K"))
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 4, 16, 64, 256, 1024, 4096))
    options = parser.parse_args()
    try:
        bench = Bench(tuple(options.shape))
    except (ImportError, RuntimeError) as error:
        raise SystemExit(str(error)) from None
    print(bench.cupy.cuda.runtime.getDeviceProperties(bench.gpu.index)["name"].decode())
    bench.codec()
    bench.matmul(options.rows)


if __name__ == "__main__":
    main()
