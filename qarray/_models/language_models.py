"""Loading a causal language model in floats, and cutting a text into its windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._text import optional_module

USUAL_CONTEXT = 512


def load_language_model(source: str, **where: str) -> tuple[torch.nn.Module, Any]:
    """The model in float32, and its tokenizer. No code from `source` is run."""
    transformers = optional_module("transformers", "torch", "evaluating a model")
    transformers.logging.disable_progress_bar()
    path = Path(source, *where.values())
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **where)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already; pass the float model that it came from")
        with torch.device("meta"):
            _check_size(
                transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False), path
            )
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **where
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False, **where
        )
    except Exception as error:  # these have no common base, and run to paragraphs
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"{path}: transformers cannot load it as a causal language model: {reason}"
        ) from error
    if missing := sorted(loading["missing_keys"]):  # transformers makes up random ones
        raise ValueError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]!r}; "
            "pass the float checkpoint of a causal language model"
        )
    return model.eval(), tokenizer


def _check_size(skeleton: Any, path: Path) -> None:
    """transformers would fill the memory with made-up weights before it reports them missing."""
    count = skeleton.num_parameters()
    files = path.parent.glob("*.gguf") if path.is_file() else path.glob("*")
    stored = sum(file.stat().st_size for file in files if file.is_file())  # 0 for a hub's name
    if stored and count > 8 * stored:
        raise ValueError(f"its settings describe {count:,} weights, far more than its files hold")


def windows(tokens: Sequence[int], context: int, start: int | None) -> list[torch.Tensor]:
    """Windows that between them predict each of `tokens` but the first, once.

    Each opens with a token that is only read: `start` if the model has one, else the one before.
    """
    return [
        torch.tensor([tokens[at - 1] if start is None else start, *tokens[at : at + context]])
        for at in range(1, len(tokens), context)
    ]


def batches_of(windows: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
    return [{"input_ids": window[None, :-1], "use_cache": False} for window in windows]


def longest_context(model: Any) -> float:
    return getattr(model.config, "max_position_embeddings", None) or math.inf


def start_token(tokenizer: Any) -> int | None:
    """The token that this tokenizer puts before every text, if any."""
    first = tokenizer("a")["input_ids"][:1]
    return tokenizer.bos_token_id if first == [tokenizer.bos_token_id] else None
