"""Time the trellis formats beside `cb4`: `python -m benchmarks.trellises`.

A ratio is cb4's time over the trellis'. To time AVX2 on a later processor, set
NUMBA_CPU_NAME=haswell and NUMBA_CPU_FEATURES=+avx2,+fma,+f16c.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import qarray as qa

from .harness import Row, check, describe_machine, normal, print_table, with_int8
from .timing import cold_copies, race, rotate

TRELLISES = "tq4", "tq3", "tq2"


def _ratios(work: str, seconds: dict[str, float]) -> Row:
    ratios = {name: seconds["cb4"] / seconds[name] for name in TRELLISES}
    return {"work": work, "cb4 ms": 1e3 * seconds["cb4"], **ratios}


def encoding() -> Iterator[Row]:
    w, x = normal(1024, 2048), normal(4096, 2048, seed=1)
    fed = partial(qa.quantize, w, hessian=x.T @ x)
    for work, call in ("plain", partial(qa.quantize, w)), ("with feedback", fed):
        calls = {name: partial(call, name) for name in TRELLISES} | {"cb4": partial(fed, "cb4")}
        yield _ratios(f"encoding, {work}; cb4 has feedback", race(calls, rounds=2))


def products() -> Iterator[Row]:
    w, one, many = normal(4096, 4096), normal(1, 4096, seed=1), normal(512, 4096, seed=1)
    cold, warm, product = {}, {}, partial(with_int8, scheme="int8_b256")
    for name in *TRELLISES, "cb4":
        q = qa.quantize(w, name)
        copies = [qa.preshuffle(q) for _ in range(cold_copies(q.nbytes))]
        exact = qa.quantize(one, "int8_b256") @ q.dequantize().T
        check(name, product(one, copies[0]), exact, 1e-5)
        cold[name] = rotate([partial(product, one, copy) for copy in copies])
        warm[name] = partial(product, many, copies[0])
    yield _ratios("int8 product, M=1 from memory", race(cold))
    yield _ratios("int8 product, M=512", race(warm))


if __name__ == "__main__":
    print(describe_machine())
    print_table([*encoding(), *products()])
