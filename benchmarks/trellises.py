"""Time the trellis formats beside `cb4`: `python -m benchmarks.trellises`.

A ratio is cb4's time over the trellis'. To time AVX2 on a later processor, set
NUMBA_CPU_NAME=haswell and NUMBA_CPU_FEATURES=+avx2,+fma,+f16c.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import qarray as qa

from .harness import Row, check, describe_machine, normal, print_table
from .timing import Array, cold_copies, race, rotate

TRELLISES = "tq4", "tq3", "tq2"


def _ratios(work: str, seconds: dict[str, float], beside: str = "cb4") -> Row:
    ratios = {name: seconds[beside] / seconds[name] for name in TRELLISES}
    return {"work": work, "cb4 ms": 1e3 * seconds[beside], **ratios}


def encoding() -> Iterator[Row]:
    w, x = normal(1024, 2048), normal(4096, 2048, seed=1)
    fed = partial(qa.quantize, w, hessian=x.T @ x)
    for work, call in ("plain", partial(qa.quantize, w)), ("with feedback", fed):
        calls = {name: partial(call, name) for name in TRELLISES} | {"cb4": partial(fed, "cb4")}
        yield _ratios(f"encoding, {work}; cb4 has feedback", race(calls, rounds=2))


def _with_int8(x: Array, weights: qa.PreshuffledMatrix) -> Array:
    return qa.quantize(x, "int8_b256") @ weights.T


def products() -> Iterator[Row]:
    w, one, many = normal(4096, 4096), normal(1, 4096, seed=1), normal(512, 4096, seed=1)
    cold, warm = {}, {}
    for name in *TRELLISES, "cb4":
        q = qa.quantize(w, name)
        copies = [qa.preshuffle(q) for _ in range(cold_copies(q.nbytes))]
        exact = qa.quantize(one, "int8_b256") @ q.dequantize().T
        check(name, _with_int8(one, copies[0]), exact, 1e-5)
        cold[name] = rotate([partial(_with_int8, one, copy) for copy in copies])
        warm[name] = partial(_with_int8, many, copies[0])
    yield _ratios("int8 product, M=1 from memory", race(cold))
    yield _ratios("int8 product, M=512", race(warm))


if __name__ == "__main__":
    print(describe_machine())
    print_table([*encoding(), *products()])
