"""Derive the `cb4` codebook, and compare it with the frozen one on fresh data.

    python -m benchmarks.derive_cb4

Lloyd's iteration with the scale search in the loop finds real-valued levels. They are stretched
and rounded to integers, and then each run of them is moved by one for as long as that helps.
Gaussian data counts five times as much as Student-t(4) data, in decibels. The frozen table is
part of the file format.

The levels stay from -31 to 32. Then a block's products with int8 activations fit the 16-bit sums
of x86 without VNNI, where a table that fills int8 takes twice the multiplications. One level is
0, so that a pruned weight stays zero.
"""

from __future__ import annotations

import itertools

import numpy as np

import qarray as qa

from .timing import Array

SHARES = np.array([5, 1]) / 6
LEAST, MOST = -31, 32


def samples(seed: int) -> list[Array]:
    rng, shape = np.random.default_rng(seed), (1024, 1024)
    return [rng.standard_normal(shape, np.float32), rng.standard_t(4, shape).astype(np.float32)]


def searched(x: Array, levels: Array) -> qa.QuantizedArray:
    scheme = qa.Scheme(tuple(levels), block=16, scale="e4m3", two_level=True)
    return qa.quantize(x, scheme, method="search")


def sqnr(data: list[Array], levels: Array) -> Array:
    errors = [np.square(x - searched(x, levels).dequantize()).sum(dtype=float) for x in data]
    return 10 * np.log10(
        [np.square(x).sum(dtype=float) / e for x, e in zip(data, errors, strict=True)]
    )


def lloyd_step(data: list[Array], levels: Array) -> Array:
    """Move each level to the least-squares fit of the values that it encodes."""
    products, squares = np.zeros((2, len(levels)))
    for x, share in zip(data, SHARES, strict=True):
        q = searched(x, levels)
        codes, scales = q.codes().ravel(), (q.scales * q.global_scale).repeat(16, 1).ravel()
        weight = share / np.square(x - q.dequantize()).sum(dtype=float)
        products += weight * np.bincount(codes, scales * x.ravel(), len(levels))
        squares += weight * np.bincount(codes, scales * scales, len(levels))
    fitted = products / squares
    return fitted * (1 / fitted[-1])


def allowed(levels: Array) -> bool:
    return LEAST <= levels[0] < levels[-1] <= MOST and 0 in levels


def polish(data: list[Array], levels: Array) -> Array:
    best, improved = sqnr(data, levels) @ SHARES, True
    while improved:
        improved = False
        for (start, stop), move in itertools.product(itertools.combinations(range(17), 2), (1, -1)):
            trial = levels.copy()
            trial[start:stop] += move
            if allowed(trial) and (score := sqnr(data, trial) @ SHARES) > best + 1e-4:
                best, levels, improved = score, trial, True
    return levels


def derive(data: list[Array]) -> Array:
    even = np.linspace(-1, 1, 16)
    levels = 0.7 * even + 0.3 * even**3 + 0.03 * (even < -0.9) - 0.02 * (np.abs(even) < 1)
    for _ in range(60):
        levels = lloyd_step(data, levels)

    def score(table: Array) -> float:
        return float(sqnr(data, table) @ SHARES)

    stretches = np.linspace(0.8 * MOST, MOST + 0.49, 30)
    rounded = {
        tuple(np.rint(levels * s + shift).clip(LEAST, MOST))
        for s in stretches
        for shift in (-0.25, 0, 0.25)
    }
    best = sorted(filter(allowed, map(np.array, sorted(rounded))), key=score)[-6:]
    return max((polish(data, table) for table in best), key=score)


def main() -> None:
    derived = derive(samples(seed=0))
    frozen = qa.from_codes(range(16), 1, qa.Scheme("cb4", block=16)).dequantize()
    for name, levels in ("derived", derived), ("frozen", frozen):
        gaussian, student = sqnr(samples(seed=1), levels)
        print(f"{name}: {levels.astype(int).tolist()}, {gaussian:.3f} and {student:.3f} dB")


if __name__ == "__main__":
    main()
