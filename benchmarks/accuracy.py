"""SQNR of the usual scale rule and of the search: `python -m benchmarks.accuracy`."""

from __future__ import annotations

import numpy as np

import qarray as qa

from .timing import Array

PRESETS = "mxfp4", "q4_0", "nvfp4", "nf4", "iq4_nl", "q4_k", "cb4", "cb4_row", "q4_1"


def samples(shape: tuple[int, int] = (1024, 1024)) -> dict[str, tuple[Array, Array | None]]:
    """Values by name, each with its columns' importance or None."""
    rng = np.random.default_rng(7)
    gaussian, student = rng.standard_normal(shape), rng.standard_t(4, shape)
    importance = rng.lognormal(0, 1.5, shape[1]).astype(np.float32)
    return {
        "Gaussian": (gaussian.astype(np.float32), None),
        "Student-t(4)": (student.astype(np.float32), None),
        "With importance": (gaussian.astype(np.float32), importance),
    }


def sqnr(x: Array, y: Array, importance: Array | None = None) -> float:
    weights = 1 if importance is None else importance
    signal, noise = ((weights * np.square(each)).sum(dtype=float) for each in (x, x - y))
    return float(10 * np.log10(signal / noise))


def main() -> None:
    data = [x for x, importance in samples().values() if importance is None]
    print("| Preset | Gaussian, `peak` | `search` | Student-t(4), `peak` | `search` |")
    print("|---|---|---|---|---|")
    for preset in PRESETS:
        cells = [
            f"{sqnr(x, qa.quantize(x, preset, method=method).dequantize()):.2f}"
            for x in data
            for method in ("peak", "search")
        ]
        print(f"| `{preset}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
