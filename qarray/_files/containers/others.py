"""Model files that qarray does not read, recognized so that a refusal can say what they are."""

from __future__ import annotations

import re
from pathlib import Path

_PYTORCH = (
    "a PyTorch checkpoint, a pickle that can run code when it is loaded; use the model's "
    "safetensors files, or write one with safetensors.torch.save_file"
)
_ONNX = "an ONNX model; use the safetensors or GGUF files that it was exported from"
_GGML = "a file from before GGUF, in ggml's old format; use the model's GGUF file"

_BY_CONTENT = {
    rb"\x80[\x02-\x05]|PK\x03\x04.{26,}(data\.pkl|/\.format_version)": _PYTORCH,
    rb"\x08[\x01-\x20][\x12\x28\x32\x3a\x42]": _ONNX,  # its IR version, then another field
    rb"lmgg|fmgg|tjgg": _GGML,
}
_BY_SUFFIX = {".onnx": _ONNX, **dict.fromkeys([".bin", ".pt", ".pth", ".ckpt"], _PYTORCH)}


def describe(path: Path, start: bytes = b"") -> str:
    """What a file is, as in "it is ...", or nothing if that is unknown."""
    for pattern, kind in _BY_CONTENT.items():
        if re.match(pattern, start, re.DOTALL):
            return kind
    kind = _BY_SUFFIX.get(path.suffix.lower(), "")
    return f"named like {kind}" if kind else ""
