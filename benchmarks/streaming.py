"""The peak memory of calibrating and of evaluating a random Llama of some shape and depth.

python -m benchmarks.streaming --text FILE [--shape 8b] [--blocks 3 30] [--tokens 16384]

Each command runs in a process of its own, whose peak resident size Linux reports.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers

import qarray as qa

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {"135m": (576, 1536, 9, 3, 49152), "8b": (4096, 14336, 32, 8, 128256)}
MEASURED = """
import re, sys
from qarray._cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_model(folder: Path, shape: str, blocks: int) -> None:
    sizes = dict(zip(FIELDS.split(), SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=blocks, dtype="bfloat16")
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    values = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(ml_dtypes.bfloat16)
    arrays = {name: np.resize(values, each.shape) for name, each in state.items()}
    arrays |= {name: np.ones_like(each) for name, each in arrays.items() if each.ndim == 1}
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    qa.save(folder / "model.safetensors", arrays)


def peak(*arguments: object) -> str:
    said = subprocess.check_output([sys.executable, "-c", MEASURED, *map(str, arguments)])
    return f"{int(said.split()[-1]) / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", required=True)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--blocks", type=int, nargs="+", default=[3, 30])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--commands", nargs="+", default=["convert", "evaluate"])
    options = parser.parse_args()
    tokens = options.tokens
    for blocks in options.blocks:
        with tempfile.TemporaryDirectory() as temporary:
            write_model(model := Path(temporary, "model"), options.shape, blocks)
            arguments = {
                "convert": [
                    Path(temporary, "out"), "--scheme", "int4_g128@64",
                    "--calibration", options.text, "--calibration-tokens", tokens,
                ],
                "evaluate": ["--text", options.text, "--schemes", "q4_0", "--tokens", tokens],
            }  # fmt: skip
            for command in options.commands:
                print(
                    f"{command}, {blocks} blocks: {peak(command, model, *arguments[command])}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
