"""Write a model's folder with llm-compressor's GPTQ, for `converting.py` to score.

python benchmarks/llm_compressor.py TARGET --calibration FILE [--scheme NVFP4A16] [MODEL]

llm-compressor pins its own dependencies, so run this in an environment of its own. It takes the
tokens that `qarray convert --calibration-tokens 8192` does, and its own defaults otherwise.
"""

import argparse
from pathlib import Path

import datasets
import llmcompressor
import torch
import transformers
from llmcompressor.modifiers.quantization import GPTQModifier

WINDOWS, CONTEXT = 16, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--scheme", default="NVFP4A16")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.calibration.read_text("utf-8-sig")
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    rows = [tokens[at : at + CONTEXT] for at in range(0, WINDOWS * CONTEXT, CONTEXT)]
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=datasets.Dataset.from_dict(
            {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        ),
        recipe=GPTQModifier(targets="Linear", scheme=options.scheme, ignore=["lm_head"]),
        max_seq_length=CONTEXT,
        num_calibration_samples=WINDOWS,
    )
    model.save_pretrained(options.target, save_compressed=True)
    tokenizer.save_pretrained(options.target)


if __name__ == "__main__":
    main()
