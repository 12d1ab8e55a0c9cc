"""What a `QuantizedCache` costs a model: `python -m benchmarks.caches MODEL TEXT [TEXT ...]`.

Each window is one forward pass, in which every token attends to quantized keys and values.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qarray.interop.torch import QuantizedCache

from .harness import Row, print_table

TOKENS, WINDOW = 2048, 512
SCHEMES = ("q8_0", "q8_0"), ("q8_0", "q4_0"), ("q4_0", "q4_0")


@torch.inference_mode()
def rows(name: str, texts: list[str]) -> Iterator[Row]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for text in texts:
        tokens = tokenizer(Path(text).read_text("utf-8"), return_tensors="pt").input_ids[:, :TOKENS]
        totals, sizes = dict.fromkeys(SCHEMES, 0.0), {}
        for window in tokens.split(WINDOW, 1):
            want = model(window).logits.log_softmax(-1)
            for keys, values in SCHEMES:
                cache = QuantizedCache(keys, model.config, values=values)
                got = model(window, cache=cache).logits.log_softmax(-1)
                totals[keys, values] += float((want.exp() * (want - got)).sum())
                sizes[keys, values] = cache.nbytes // window.shape[1]
        for (keys, values), total in totals.items():
            kl, size = f"{total / tokens.shape[1]:.4f}", sizes[keys, values]
            yield {"text": text, "keys": keys, "values": values, "KL": kl, "bytes a token": size}


if __name__ == "__main__":
    print_table(rows(sys.argv[1], sys.argv[2:]))
