"""`Weight`: what a plan needs to know of one matrix. And a survey that goes by names alone.

`modules` surveys a live model, and `checkpoints` a model's files with transformers' help.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from .._common import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, KERNEL_DTYPES, Array, DType, Shape
from .._files.entries import Entry
from .._files.formats.engines import fused_groups
from .._files.templates import Template
from .norms import has_head, norms_by_key

# Only "linear", which includes experts, is quantized unless more is asked for. A "shared" weight
# is also a parameter of some module that stays in floats.
Role = Literal["linear", "embedding", "head", "router", "shared"]


class Weight(NamedTuple):
    name: str  # that patterns search: a layer's in a live model, and a tensor's in files
    role: Role
    shape: Shape  # [out, in] or [experts, out, in], however it is stored
    dtype: DType
    read: Callable[[], Any]  # float values of that shape
    keys: tuple[str, ...]  # under which its importance may be listed, its own first
    transposed: bool = False  # whether it is stored with the last two axes exchanged
    tie: Hashable = None  # equal for layers on the same values
    fused: Hashable = None  # equal for layers that engines join into one matrix
    joined: Hashable = None  # equal for tensors that become one matrix as they load
    pieces: int = 1  # the layers that its rows are split among as it loads
    expert: int | None = None  # its place in a stack whose matrices are stored apart
    # The mean square of each input column, as the norm before the layer foretells it.
    norm: Callable[[], Array | None] | None = None


ROUTER = re.compile(r"router|gate_inp|expert_gate\.|(^|\.)gate\.")  # engines keep these in floats
_EMBEDDING = re.compile(
    r"embed|embd|(^|\.)(wte|lm_head|shared|predictions\.decoder)\."
    r"|^(output|proj_out|output_projection|decoder|vocab_projector)\.weight$"
)
# Norms, convolutions, positions and state-space terms.
_NOT_LINEAR = re.compile(r"norm|conv|(^|\.)wpe\.|pos\w*_emb|token_type|bias|A_log|time_mix|lerp")
# What llama.cpp never quantizes, in GGUF's names.
_NOT_IN_LLAMA_CPP = re.compile(
    r"(?<!weight)$|norm\.weight|pos\w*_emb|token_type|ssm_conv1d|shortconv\.conv\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\."
    r"|altup|laurel|per_layer_model_proj|attn_rel_b|tid2eid|indexer\.[qk]_proj"
    r"|sam\.(neck\.|net_)|\.rel_pos|\.patch_(embd|merger)|rvq\.codebook|\.code_embd"
)
# By model type, the tensors that are stored with their inputs first.
_BLOCKS, _STACKS = r"\bh\.\d+\.", r"\.experts\.\w+_proj$"
_INPUTS_FIRST = {
    **dict.fromkeys(["gpt2", "openai-gpt", "imagegpt", "decision_transformer"], _BLOCKS),
    **dict.fromkeys(["gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe"], _STACKS),
}


# The model types whose norms store their gain less one, which GGUF files never do.
_LESS_ONE = re.compile(r"gemma(?!3n|4)|nemotron$|qwen3_(next|5)")


def block_of(name: str) -> int:
    """The number of the transformer block that a name is in, or -1."""
    return int(found[1]) if (found := re.search(r"(?:^|\.)(\d+)\.", name)) else -1


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def decoded_type(dtype: Any) -> DType:
    """What weights of this type, which may be torch's, decode to once they are quantized."""
    name = str(dtype).removeprefix("torch.")
    return next((half for half in (FLOAT16, BFLOAT16) if half.name == name), FLOAT32)


def is_float_matrix(entry: Entry) -> bool:
    real = entry.dtype is None or entry.dtype in (*KERNEL_DTYPES, FLOAT64)
    return real and len(entry.shape) in (2, 3) and 0 not in entry.shape


def values_of(entry: Entry, transposed: bool = False) -> Array:
    value = entry.read()
    value = value.dequantize() if entry.layout else value
    return value.mT if transposed else value


def of_tensor(name: str, entry: Entry, role: Role, transposed: bool) -> Weight:
    shape, read = (
        swapped(entry.shape) if transposed else entry.shape,
        partial(values_of, entry, transposed),
    )
    return Weight(name, role, shape, decoded_type(entry.dtype), read, (name,), transposed)


def with_norms(weights: Iterable[Weight], norm_of: Callable[[str], Any]) -> list[Weight]:
    """`norm_of` is from `norms_by_key`. A table takes the norm of the head that is tied to it."""
    found = ((w, next(filter(None, map(norm_of, w.keys)), None)) for w in weights)
    return [w._replace(norm=norm and partial(norm, w.shape[-1])) for w, norm in found]


def by_names(entries: Mapping[str, Entry], source: Template) -> list[Weight]:
    weights, kind = _named(entries, source), str(source.config.get("model_type", ""))
    if not source.metadata and not kind:  # nothing says how the norms store their gains
        return list(weights)
    vectors = {n: partial(values_of, e) for n, e in entries.items() if len(e.shape) == 1}
    less_one = not source.metadata and bool(_LESS_ONE.search(kind))
    return with_norms(weights, norms_by_key(vectors, lambda _: less_one, not has_head(entries)))


def _named(entries: Mapping[str, Entry], source: Template) -> Iterator[Weight]:
    inputs_first = _INPUTS_FIRST.get(str(source.config.get("model_type")))
    for name, entry in entries.items():
        if source.metadata:
            kept = bool(_NOT_IN_LLAMA_CPP.search(name)) or math.prod(entry.shape[:-1]) == 1
        else:
            kept = bool(_NOT_LINEAR.search(name))
        if is_float_matrix(entry) and not kept:
            role: Role = "embedding" if _EMBEDDING.search(name) else "linear"
            transposed = bool(inputs_first and re.search(inputs_first, name))
            yield of_tensor(name, entry, "router" if ROUTER.search(name) else role, transposed)


def with_fused_groups(weights: Iterable[Weight]) -> list[Weight]:
    weights = list(weights)
    names = [weight.keys[0].replace(".base_layer.", ".") for weight in weights]  # as peft wraps it
    groups = {name: group[0] for group in fused_groups(names) for name in group}
    return [w._replace(fused=groups.get(name)) for w, name in zip(weights, names, strict=True)]
