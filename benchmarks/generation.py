"""Generation speed, and where a token's time goes: `python -m benchmarks.generation [MODEL]`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch

from qarray.interop.torch import QuantizedLinear, _linear, quantize_model
from qarray.interop.torch._evaluation import (
    load_language_model,
    sharing_weights,
    token_times,
    torch_threads,
)
from qarray.interop.torch._layers import linear_layers

from .timing import THREADS, processor, settle

PROMPT = "The quickest way to make a language model smaller is to"
STEPS, ROUNDS = 16, 2
INT8 = {"activations": "int8_b32"}
VARIANTS = {
    "`q4_0`": {"scheme": "q4_0"},
    "`q4_0`, int8 activations": {"scheme": "q4_0", **INT8},
    "`q4_0`, int8 activations, head too": {"scheme": "q4_0", "layers": ".*", **INT8},
    "`cb4`, int8 activations, head too": {"scheme": "cb4", "layers": ".*", **INT8},
}
PARTS = ("Products", "Quantizing inputs", "Rest of the layers", "Output head", "All else", "Total")


def speeds(models, prompt, thread_counts):
    """Tokens per second at the median step of the best round, by model and torch's threads."""
    best = Counter()
    for _ in range(ROUNDS):
        for name, model in models.items():
            for threads in thread_counts:
                settle()
                with torch_threads(threads):
                    speed = 1 / statistics.median(token_times(model, prompt, STEPS))
                best[name, threads] = max(best[name, threads], speed)
    return best


def breakdown(model, prompt):
    """The median milliseconds of each of `PARTS` in a step."""
    spent, head = Counter(), model.get_output_embeddings()

    def timed(function, part):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            spent[part] += time.perf_counter() - start
            return result

        return call

    def head_alone(x, forward=head.forward):
        before = spent.copy()
        result = forward(x)
        spent["matmul"], spent["quantize"] = before["matmul"], before["quantize"]
        return result

    quantized = [each for each in model.modules() if isinstance(each, QuantizedLinear)]
    layers = [each for each in quantized or linear_layers(model).values() if each is not head]
    patches = [(layer, "forward", timed(layer.forward, "layers")) for layer in layers]
    patches += [(head, "forward", timed(head_alone, "head"))]
    patches += [(_linear, f, timed(getattr(_linear, f), f)) for f in ("matmul", "quantize")]
    steps = []
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        for total in token_times(model, prompt, STEPS + 1):
            products = spent["matmul" if quantized else "layers"]
            rest = spent["layers"] - products - spent["quantize"]
            other = total - spent["layers"] - spent["head"]
            steps.append((products, spent["quantize"], rest, spent["head"], other, total))
            spent.clear()
    # The first step's counters also hold the prompt.
    return [1e3 * statistics.median(part) for part in zip(*steps[1:], strict=True)]


def print_table(header, rows):
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    model, tokenizer = load_language_model(source)
    prompt = torch.tensor(tokenizer.encode(PROMPT))
    models = {"float32": model}
    for name, options in VARIANTS.items():
        models[name] = quantize_model(sharing_weights(model), **options)

    counts = sorted({THREADS, 1}, reverse=True)
    speed = speeds(models, prompt, counts)
    best = {name: max(counts, key=lambda threads: speed[name, threads]) for name in models}
    baseline = speed["float32", best["float32"]]
    print(
        f"{source} on {processor()}, with torch {torch.__version__} and qarray's threads at "
        f"{THREADS}.\nTokens per second, greedy, one sequence:\n"
    )
    print_table(
        ["Linear layers", *(f"torch's threads: {n}" for n in counts), "Best over float32's best"],
        [
            [
                name,
                *(f"{speed[name, threads]:.1f}" for threads in counts),
                f"{speed[name, best[name]] / baseline:.2f}×",
            ]
            for name in models
        ],
    )

    rows = []
    for name, each in models.items():
        settle()
        with torch_threads(best[name]):
            rows.append([name, *(f"{part:.1f}" for part in breakdown(each, prompt))])
    print(
        "\nMilliseconds per token, at each row's better setting. The first three columns are the\n"
        "linear layers other than the head. *All else* is attention, norms, activation functions\n"
        "and the model's own Python, which quantizing leaves as they are.\n"
    )
    print_table(["Linear layers", *PARTS], rows)


if __name__ == "__main__":
    main()
