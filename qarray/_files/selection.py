"""Which of a model's tensors are worth quantizing, and safe to."""

from __future__ import annotations

import math
import re

from .._common import FLOAT64, KERNEL_DTYPES
from .entries import Entry
from .templates import Template

_EMBEDDING = re.compile(
    r"embed|embd|(^|\.)(wte|lm_head|shared|predictions\.decoder)\."
    r"|^(output|proj_out|output_projection|decoder|vocab_projector)\.weight$"
)
# Engines keep these in floats, even where they are linear layers.
_ROUTER = re.compile(r"router|gate_inp|expert_gate\.|(^|\.)gate\.")
# Norms, convolutions, positions and state-space terms.
_NOT_LINEAR = re.compile(r"norm|conv|(^|\.)wpe\.|pos\w*_emb|token_type|bias|A_log|time_mix|lerp")
# What else llama.cpp never quantizes, in GGUF's names.
_NOT_IN_LLAMA_CPP = re.compile(
    r"(?<!weight)$|altup|laurel|per_layer_model_proj|attn_rel_b|tid2eid|indexer\.[qk]_proj"
    r"|sam\.(neck\.|net_)|\.rel_pos|\.patch_(embd|merger)|rvq\.codebook|\.code_embd"
)


def is_quantizable(name: str, entry: Entry, source: Template, *, embeddings: bool) -> bool:
    real = entry.dtype is None or entry.dtype in (*KERNEL_DTYPES, FLOAT64)
    if not real or len(entry.shape) not in (2, 3) or 0 in entry.shape or _ROUTER.search(name):
        return False
    if (model := source.architecture) and len(entry.shape) == 2:
        module = model.modules.get(name, "")
        head = module == model.head or module.endswith("lm_head")
        return name in model.experts or (module in model.linear and not head)
    if source.metadata and (_NOT_IN_LLAMA_CPP.search(name) or math.prod(entry.shape[:-1]) == 1):
        return False
    return not _NOT_LINEAR.search(name) and (embeddings or not _EMBEDDING.search(name))
