"""Our calibrated GGUF beside llama-quantize's with an imatrix, as llama-perplexity scores them.

python -m benchmarks.llama_cpp F16.gguf --calibration FILE --texts FILE [FILE ...]

llama.cpp's programs must be on PATH. Both quantizers read the same 8192 tokens, and give each
tensor the same type.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import qarray as qa
from qarray._cli import main as qarray
from qarray._scheme import scheme_name

WINDOWS = "-c", 512, "-b", 512


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.check_output(command, text=True, errors="replace", stderr=subprocess.STDOUT)


def types(path: Path) -> dict[str, str]:
    with qa.load(path) as tensors:
        return {n: scheme_name(e.layout.scheme) for n, e in tensors._entries.items() if e.layout}


def divergence(model: Path, base: Path) -> float:
    report = llama(
        "perplexity", "-m", model, *WINDOWS, "--kl-divergence-base", base, "--kl-divergence"
    )
    return float(re.search(r"Mean +KLD: +([\d.]+)", report)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--texts", nargs="+", required=True)
    parser.add_argument("--schemes", nargs="+", default=["q4_0", "q4_k_m"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, source = Path(temporary), options.model
        imatrix, ours, theirs = (folder / f"{name}.gguf" for name in ("imatrix", "ours", "theirs"))
        llama(
            "imatrix",
            "-m",
            source,
            "-f",
            options.calibration,
            *WINDOWS,
            "--chunks",
            16,
            "-o",
            imatrix,
        )
        bases = [folder / f"{index}.kld" for index in range(len(options.texts))]
        for text, base in zip(options.texts, bases, strict=True):
            llama(
                "perplexity",
                "-m",
                source,
                "-f",
                text,
                *WINDOWS,
                "--chunks",
                8,
                "--kl-divergence-base",
                base,
            )
        for scheme in options.schemes:
            llama("quantize", "--imatrix", imatrix, source, theirs, scheme.upper())
            # With an imatrix its Q4_0 is a mix too.
            overrides = [f"--override=^{re.escape(n)}$={s}" for n, s in types(theirs).items()]
            if status := qarray([
                "convert", str(source), str(ours), "--scheme", scheme, "--embeddings", *overrides,
                "--calibration", options.calibration, "--calibration-tokens", "8192", "--overwrite",
            ]):  # fmt: skip
                raise SystemExit(status)
            assert types(ours) == types(theirs)
            for text, base in zip(options.texts, bases, strict=True):
                mine, its = divergence(ours, base), divergence(theirs, base)
                print(
                    f"{scheme} on {text}: KL {mine:.4f} / {its:.4f} = {mine / its:.2f}", flush=True
                )


if __name__ == "__main__":
    main()
