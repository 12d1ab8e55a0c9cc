"""SQNR of the usual scale rule and of the search: `python -m benchmarks.accuracy`."""

from __future__ import annotations

import numpy as np

import qarray as qa


def main() -> None:
    rng, shape = np.random.default_rng(7), (1024, 1024)
    data = [x.astype(np.float32) for x in (rng.standard_normal(shape), rng.standard_t(4, shape))]
    print("| Preset | Gaussian, `peak` | `search` | Student-t(4), `peak` | `search` |")
    print("|---|---|---|---|---|")
    for preset in "mxfp4", "q4_0", "nvfp4", "nf4", "iq4_nl", "cb4":
        cells = []
        for x in data:
            for method in "peak", "search":
                error = x - qa.quantize(x, preset, method=method).dequantize()
                ratio = np.square(x).sum(dtype=float) / np.square(error).sum(dtype=float)
                cells.append(f"{10 * np.log10(ratio):.2f}")
        print(f"| `{preset}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
