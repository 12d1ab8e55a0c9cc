"""Our K-quant quantizer beside ggml's, on equal threads: `python -m benchmarks.kquants`."""

from __future__ import annotations

from functools import partial

import numpy as np

import qarray as qa

from . import peers
from .accuracy import samples, sqnr
from .timing import THREADS, Array, processor, race, split

PRESETS = "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"


def ggml_quantize(x: Array, preset: str, importance: Array | None) -> Array:
    """The bytes of each row. ggml's quantizers are serial, so each thread takes some rows."""
    ggml, code = peers._ggml(), peers.GGML_TYPES[preset.upper()]
    traits, weights = ggml.get_type_traits(code).contents, importance
    packed = np.empty((len(x), x.shape[1] // traits.block * traits.block_bytes), np.uint8)

    def encode(rows: Array, out: Array) -> None:
        address = None if weights is None else weights.ctypes.data
        ggml.quantize_chunk(code, rows.ctypes.data, out.ctypes.data, 0, *rows.shape, address)

    split(encode, x, packed)
    return packed


def ggml_roundtrip(x: Array, preset: str, importance: Array | None) -> Array:
    packed, y = ggml_quantize(x, preset, importance), np.empty_like(x)
    traits = peers._ggml().get_type_traits(peers.GGML_TYPES[preset.upper()]).contents
    traits.to_float(packed.ctypes.data, y.ctypes.data, y.size)
    return y


def print_accuracy() -> None:
    data = samples()
    print("SQNR in dB, ours / ggml's\n")
    print(f"| Preset | {' | '.join(data)} |\n|---|{'--:|' * len(data)}")
    for preset in PRESETS:
        cells = []
        for x, importance in data.values():
            ours = qa.quantize(x, preset, importance=importance).dequantize()
            both = ours, ggml_roundtrip(x, preset, importance)
            cells.append(" / ".join(f"{sqnr(x, y, importance):.2f}" for y in both))
        print(f"| `{preset}` | {' | '.join(cells)} |", flush=True)


def print_speed() -> None:
    x, weights = samples((512, 4096))["With importance"]
    print(f"\nMillion values/s on {THREADS} threads of {processor()}, ours / ggml's\n")
    print("| Preset | Plain | Ratio | With importance | Ratio |\n|---|--:|--:|--:|--:|")
    for preset in PRESETS:
        cells = []
        for importance in None, weights:
            calls = {
                "ours": partial(qa.quantize, x, preset, importance=importance),
                "ggml": partial(ggml_quantize, x, preset, importance),
            }
            calls["ours"]()  # compiles
            ours, ggml = (x.size / seconds / 1e6 for seconds in race(calls, rounds=3).values())
            cells += [f"{ours:.0f} / {ggml:.1f}", f"{ours / ggml:.1f}×"]
        print(f"| `{preset}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print_accuracy()
    print_speed()
