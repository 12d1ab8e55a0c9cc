"""Time `qa.attention` beside two products and NumPy's softmax: `python -m benchmarks.attention`.

It is 32 heads over 8 × length × 128 keys and values in `q8_0`. A ratio above 1 is a win.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

import qarray as qa

from .harness import Row, check, describe_machine, measured, normal, print_table
from .timing import Array, race

HEADS, KV_HEADS, WIDTH = 32, 8, 128


def by_two_products(query: Array, keys: qa.QuantizedArray, values: qa.QuantizedArray) -> Array:
    scores = (query.reshape(KV_HEADS, -1, WIDTH) * np.float32(WIDTH**-0.5)) @ keys.mT
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    return ((scores @ values) / scores.sum(-1, keepdims=True)).reshape(query.shape)


def cache(length: int) -> list[qa.QuantizedArray]:
    return [qa.quantize(normal(KV_HEADS, length, WIDTH, seed=seed), "q8_0") for seed in (1, 2)]


def rows() -> Iterator[Row]:
    for queries, length in (1, 512), (1, 8192), (1, 32768), (512, 4096), (4096, 4096):
        operands, causal = (normal(HEADS, queries, WIDTH), *cache(length)), queries == length
        ours = partial(qa.attention, *operands, causal=causal)
        other = partial(qa.attention if causal else by_two_products, *operands)
        check("attention", ours()[:, -1], other()[:, -1], 1e-5)
        seconds = race({"ours": ours, "other": other}, rounds=3)
        longer = [np.tile(stack, (1, 10, 1)) for stack in operands[1:]]
        yield {
            "queries × length": (queries, length),
            "ours ms": 1e3 * seconds["ours"],
            "beside": "not causal" if causal else "two products",
            "ratio": seconds["other"] / seconds["ours"],
            "extra MiB at 10× the length": measured(
                partial(qa.attention, operands[0][:, :512], *longer, causal=causal)
            )[1],
        }


if __name__ == "__main__":
    print(describe_machine())
    print_table(rows())
