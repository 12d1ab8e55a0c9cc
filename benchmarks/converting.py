"""Convert a model to NVFP4 by each rule, load it in transformers and score it against the original.

python benchmarks/converting.py --text text.txt [--importance FILE] [--tokens 2048] [MODEL]

qarray only writes the folders here: transformers and compressed-tensors read and run them.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from qarray._cli import main as qarray

CONTEXT = 512


def load(folder):
    """In float32, so that the weights' format is the only source of error."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.compressor.decompress_model(model)  # to bfloat16, whatever the model's type
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
    return model


@torch.no_grad()
def log_probabilities(model, window):
    return model(window[None], use_cache=False).logits[0].log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to score")
    parser.add_argument("--importance", help="from qarray evaluate --save-importance")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    rules = [["--method", "peak"], ["--method", "search"]]
    if options.importance:
        rules.append(["--importance", options.importance])

    text, original, rows = options.text.read_text("utf-8-sig"), load(options.model), []
    expected = []
    for rule in rules:
        with tempfile.TemporaryDirectory() as folder:
            if status := qarray(["convert", options.model, folder, "--scheme", "nvfp4", *rule]):
                raise SystemExit(status)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            tokens = torch.tensor(tokenizer.encode(text, verbose=False)[: options.tokens])
            windows, converted = tokens.split(CONTEXT), load(folder)
            expected = expected or [log_probabilities(original, window) for window in windows]
            divergence = agreed = 0
            for window, want in zip(windows, expected, strict=True):
                got = log_probabilities(converted, window)
                divergence += float((want.exp() * (want - got)).sum())
                agreed += int((want.argmax(-1) == got.argmax(-1)).sum())
        label = " ".join(rule) if rule[0] == "--method" else rule[0]
        rows.append(f"| `{label}` | {divergence / len(tokens):.3f} | {agreed / len(tokens):.1%} |")
    print(
        f"{len(tokens)} tokens\n| Rule | KL, nats | Same top token |\n|---|--:|--:|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
