"""`fake_quantize` beside torchao's eager round trip on the CPU: `python -m benchmarks.faking`."""

from __future__ import annotations

import argparse
from functools import partial

import torch
import torchao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from qarray.interop.torch import fake_quantize

from .timing import THREADS, processor, race


def nvfp4(x):
    scale = per_tensor_amax_to_scale(x.abs().max())
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)


def mxfp8(x):
    return MXTensor.to_mx(x, torch.float8_e4m3fn, 32).dequantize(x.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 4096])
    sizes = parser.parse_args().sizes
    torch.set_num_threads(THREADS)
    print(f"{processor()}, {THREADS} threads, torchao {torchao.__version__}\n")
    print("| Scheme | Input | qarray, ms | torchao, ms | Ratio | Other codes |")
    print("|---|---|--:|--:|--:|--:|")
    for theirs in nvfp4, mxfp8:
        for size in sizes:
            for dtype in torch.float32, torch.bfloat16:
                x = torch.randn(size, size, generator=torch.manual_seed(0)).to(dtype)
                ours = partial(fake_quantize, x, theirs.__name__)
                differing = (~torch.isclose(ours(), theirs(x), rtol=0.02, atol=0)).double().mean()
                mine, other = race({"ours": ours, "theirs": partial(theirs, x)}, rounds=3).values()
                print(
                    f"| `{theirs.__name__}` | {size}², {str(dtype).removeprefix('torch.')} "
                    f"| {1e3 * mine:.2f} | {1e3 * other:.1f} | {other / mine:.0f}× "
                    f"| {differing:.3%} |"
                )


if __name__ == "__main__":
    main()
