"""What importance and error feedback do to a model, in and out of the calibration's domain.

python -m benchmarks.feedback MODEL --calibration FILE --texts FILE [FILE ...]

The figures are those of `qarray evaluate --calibration-tokens 8192`, with each model quantized
once for all the texts.
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from qarray.interop.torch import _evaluation, gather_importance, quantize_model


def windows(tokenizer: Any, path: Path, count: int) -> list[Any]:
    text = path.read_text("utf-8-sig")
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: count + 1]
    return _evaluation.windows(
        tokens, _evaluation.USUAL_CONTEXT, _evaluation.start_token(tokenizer)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--schemes", nargs="+", default=["cb4", "nvfp4", "q4_0"])
    parser.add_argument("--rules", nargs="+", default=["auto", "importance", "feedback"])
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    model, tokenizer = _evaluation.load_language_model(options.model)
    batches = _evaluation.batches_of(windows(tokenizer, options.calibration, 8192))
    rules: dict[str, Any] = {"feedback": {"calibration": batches}}
    if "importance" in options.rules:
        rules["importance"] = {"importance": gather_importance(model, batches)}

    def show(label: str, candidate: Any) -> None:
        scores = [scorer.score(candidate, lambda: None) for scorer in scorers]
        cells = [f"{kl:.4f} ({agreed:.1%}, {perplexity:.2f})" for perplexity, kl, agreed in scores]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    print(f"KL (same top token, perplexity) on {' and '.join(map(str, options.texts))}")
    with ExitStack() as stack:
        texts = (windows(tokenizer, path, options.tokens) for path in options.texts)
        scorers = [stack.enter_context(_evaluation.Scorer(text)) for text in texts]
        show("float32", model)
        for scheme in options.schemes:
            for rule in options.rules:
                copy, how = _evaluation.sharing_weights(model), rules.get(rule, {"method": rule})
                show(f"{scheme}:{rule}", quantize_model(copy, scheme, **how))


if __name__ == "__main__":
    main()
