"""Time stacks of matrices, a growing cache and NumPy's defaults, checking every product.

    python -m benchmarks.stacks [SECTION ...]

Each ratio is the yardstick's time over ours in the same run, so above 1 is a win.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import qarray as qa

from . import peers
from .harness import Row, available, check, describe_machine, measured, normal, print_table
from .timing import Call, race


def beside(work: str, ours: Call, yardsticks: dict[str, Call]) -> Row:
    seconds = race({"ours": ours, **yardsticks})
    best = min(yardsticks, key=seconds.__getitem__)
    return {
        "work": work,
        "ours ms": 1e3 * seconds["ours"],
        "beside": best,
        "ratio": seconds[best] / seconds["ours"],
        "extra MiB": measured(ours)[1],
    }


def products() -> Iterator[Row]:
    cache, small = (
        qa.quantize(normal(32, 4096, 128), "q8_0"),
        qa.quantize(normal(4096, 16, 64), "q8_0"),
    )
    for work, x, w in [
        ("a query by 32×4096×128 keys", normal(32, 1, 128, seed=1), cache.mT),
        ("weights by such values", normal(32, 1, 4096, seed=1), cache),
        ("4096 matrices of 16×64 by 4 rows", normal(4096, 4, 64, seed=1), small.mT),
        (
            "a float64 row by 4096×4096",
            normal(1, 4096).astype(float),
            qa.quantize(normal(4096, 4096), "q4_0").T,
        ),
    ]:
        dense = w.astype(x.dtype)
        check(work, x @ w, x @ dense, 1e-5)
        yield beside(work, partial(qa.matmul, x, w), {"dense NumPy": partial(np.matmul, x, dense)})


def experts() -> Iterator[Row]:
    w, rng = normal(64, 768, 2048), np.random.default_rng(0)
    q = qa.quantize(w, "q4_0")
    p = qa.preshuffle(q)
    for tokens, int8 in itertools.product((1, 256), (False, True)):
        x, chosen = normal(tokens, 2048, seed=1), rng.random((tokens, 64)).argsort()[:, :8].copy()

        def rows(x: np.ndarray, int8: bool = int8) -> np.ndarray | qa.QuantizedArray:
            return qa.quantize(x, "int8_b32") if int8 else x

        def ours(x: np.ndarray = x, chosen: np.ndarray = chosen) -> np.ndarray:
            return qa.matmul(rows(x[:, None, None]), p.mT, indices=chosen)

        work = f"top 8 of 64 experts, {tokens} × {'int8' if int8 else 'float32'}"
        check(work, ours()[0, :, 0], q[chosen[0]].dequantize() @ x[0], 2e-2 if int8 else 1e-5)
        # The same weights, each by as many rows as its expert gets on average.
        used = np.unique(chosen)
        flat, height = qa.preshuffle(q[used].reshape(-1, 2048)), chosen.size // len(used)
        yield beside(work, ours, {"one flat matrix": lambda x=x[:height], w=flat: rows(x) @ w.T})
        ggml = partial(peers.ggml_experts, w, "Q4_0", x, chosen)
        makers = {"ggml": partial(ggml, False), "ggml repacked": partial(ggml, True)}
        if int8 and (rivals := available(makers)):
            for name, rival in rivals.items():
                check(name, rival(), ours()[:, :, 0], 2e-2)
            yield beside(work, ours, rivals)


def others() -> Iterator[Row]:
    w = normal(4096, 4096)
    quantize = partial(qa.quantize, w, "q4_0")
    yield beside("quantize along axis 0", partial(quantize, axis=0), {"along rows": quantize})

    cache, token, query = (
        qa.GrowingArray("q8_0", (8, 0, 128), along=1),
        normal(8, 1, 128),
        normal(8, 4, 128),
    )
    cache.append(normal(8, 4096, 128))
    # More lengths than there are plans kept.
    whole, lengths = cache.array, np.random.default_rng(0).permutation(range(1000, 3097)).tolist()
    views = itertools.cycle([whole[:, :length].mT for length in lengths])
    yield beside(
        "attending to about 2048 keys, a new length each time",
        lambda: query @ next(views),
        {"one length": partial(qa.matmul, query, whole[:, :2048].mT)},
    )
    q = quantize()
    seconds = race(
        {"append a token of 8×128": partial(cache.append, token), "q[3, 5]": lambda: q[3, 5]}
    )
    yield from ({"work": work, "ours µs": 1e6 * time} for work, time in seconds.items())


SECTIONS = {"products": products, "experts": experts, "others": others}

if __name__ == "__main__":
    print(describe_machine())
    print_table(
        itertools.chain.from_iterable(SECTIONS[name]() for name in sys.argv[1:] or SECTIONS)
    )
