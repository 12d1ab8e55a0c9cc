"""Error feedback, stochastic rounding and `hadamard`: `python -m benchmarks.rounding [TABLE]`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import qarray as qa

from .harness import Row, describe_machine, measured, normal, print_table
from .timing import Array, race, split

SIZE = 4096


def layer(rows: int, length: int, tokens: int) -> tuple[Array, Array]:
    """Weights, and two sets of inputs whose variances fall as 1/k, with 1 large column in 64."""
    rng = np.random.default_rng(0)
    w = rng.standard_normal((rows, length), np.float32)
    mixing = rng.standard_normal((length, length)) / np.sqrt(np.arange(1, length + 1))[:, None]
    mixing[:, rng.choice(length, length // 64, replace=False)] *= 10
    return w, (rng.standard_normal((2, tokens, length)) @ mixing).astype(np.float32)


def gains() -> Iterator[Row]:
    w, (x, fresh) = layer(256, 512, 2048)
    for preset in qa.presets:
        pair = ({"importance": np.square(x).sum(axis=0)}, {"hessian": x.T @ x})
        errors = [fresh @ (w - qa.quantize(w, preset, **each).dequantize()).T for each in pair]
        ratio = np.square(errors[0]).sum() / np.square(errors[1]).sum()
        yield {"Preset": preset, "dB below importance": float(10 * np.log10(ratio))}


def feedback() -> Iterator[Row]:
    w, (x, _) = layer(SIZE, SIZE, SIZE)
    hessian = x.T @ x + np.eye(SIZE, dtype="f4")
    for preset in "q4_0", "nvfp4", "cb4", "q4_k", "int4_g128", "fp8_row":
        ours = partial(qa.quantize, w, preset, hessian=hessian)
        seconds, extra = measured(ours)
        floor = sum(
            measured(each)[0] for each in (lambda: np.linalg.cholesky(hessian), lambda: w @ x)
        )
        yield {
            "Preset": preset,
            "Seconds": seconds,
            "Over Cholesky and a product": seconds / floor,
            "Float32 copies": extra * 2**20 / w.nbytes,
        }


def stochastic() -> Iterator[Row]:
    x = normal(SIZE, SIZE)
    for preset in "nvfp4", "mxfp4", "mxfp8", "fp8_row", "q4_0", "nf4":
        nearest = partial(qa.quantize, x, preset)
        ours = partial(nearest, rounding="stochastic", seed=0)
        nearest(), ours()  # which compiles them
        times = race({"nearest": nearest, "ours": ours})
        yield {"Preset": preset, "Speed over nearest": times["nearest"] / times["ours"]}


def rotation() -> Iterator[Row]:
    x = normal(SIZE, SIZE)
    for block in 16, 32, 128, 4096:
        calls = {
            f"Axis {axis}": partial(qa.hadamard, x, block, axis=axis, seed=0) for axis in (1, 0)
        }
        for call in calls.values():
            call()
        times = race({"copy": lambda: split(np.copyto, np.empty_like(x), x), **calls})
        yield {"Block": block} | {
            f"{name}, over a new copy": times["copy"] / times[name] for name in calls
        }


if __name__ == "__main__":
    print(describe_machine())
    tables = {each.__name__: each for each in (stochastic, rotation, feedback, gains)}
    for name in sys.argv[1:] or tables:
        print()
        print_table(tables[name]())
