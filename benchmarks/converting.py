"""Load compressed-tensors folders in transformers, and score them against the original model.

python benchmarks/converting.py FOLDER [FOLDER ...] --texts FILE [FILE ...] [--model MODEL]

qarray takes no part here: transformers and compressed-tensors read and run every folder.
"""

import argparse
from pathlib import Path

import torch
import transformers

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
def log_probabilities(model, windows):
    return torch.cat([model(w[None], use_cache=False).logits[0].log_softmax(-1) for w in windows])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="UTF-8 texts to score")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    tokenizer, original = (
        transformers.AutoTokenizer.from_pretrained(options.model),
        load(options.model),
    )
    texts = [tokenizer.encode(path.read_text("utf-8-sig"), verbose=False) for path in options.texts]
    texts = [torch.tensor(tokens[: options.tokens]).split(CONTEXT) for tokens in texts]
    expected = [log_probabilities(original, windows) for windows in texts]
    print(f"KL (same top token) on {' and '.join(map(str, options.texts))}")
    for folder in options.folders:
        converted, cells = load(folder), []
        for windows, want in zip(texts, expected, strict=True):
            got = log_probabilities(converted, windows)
            divergence = (want.exp() * (want - got)).sum(-1).mean()
            agreed = (want.argmax(-1) == got.argmax(-1)).float().mean()
            cells.append(f"{divergence:.4f} ({agreed:.1%})")
        print(f"| {folder} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
