"""The peak memory of `load_model`, on Linux: `python -m benchmarks.loading [FOLDER ...]`."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

import qarray as qa
from qarray import backends
from qarray._cli import main as command
from qarray.interop.torch import load_model, quantize_model, save_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder):
    """Numba finishes importing itself, and pages LLVM in, only when it loads a first kernel."""
    getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    backends.host()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    imported = status("VmRSS")
    qa.preshuffle(qa.from_codes([[0]], 1.0, "q4_0"))
    started = status("VmRSS")
    load_model(folder)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    peaks = [status("VmHWM") - before for before in (started, imported)]
    cells = [f"{peak / 2**20:.0f} MiB, {peak / size:.2f}×" for peak in peaks]
    print(f"| {folder.name} | {size / 2**20:.0f} MiB | {' | '.join(cells)} |")


def make_folders(root):
    for scheme in "q4_0", "nvfp4", "fp8_row":
        command(["convert", MODEL, str(root / scheme), "--scheme", scheme])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    save_model(quantize_model(model, "q4_0", layers=".*"), root / "q4_0, saved whole")
    return sorted(root.iterdir())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help=f"by default, some of {MODEL}")
    parser.add_argument("--here", action="store_true", help="measure one, in this process")
    options = parser.parse_args()
    if options.here:
        return measure(*options.folders)
    with tempfile.TemporaryDirectory() as root:
        folders = options.folders or make_folders(Path(root))
        print("| Folder | Size | Peak above the imports | With Numba's first kernel |")
        print("|---|--:|--:|--:|", flush=True)
        for folder in folders:
            arguments = [sys.executable, "-m", "benchmarks.loading", "--here", folder]
            subprocess.run(arguments, check=True, capture_output=True)  # compiles its kernels
            subprocess.run(arguments, check=True)


if __name__ == "__main__":
    main()
