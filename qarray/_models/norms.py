"""The norm that feeds a layer, whose weights foretell the size of each of the layer's inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._common import FLOAT32, FLOAT64, Array
from .._ops.inputs import host_array

_IN_BLOCK = re.compile(r"((?:.*?\.)?\d+\.)(.*)", re.DOTALL)
_BEFORE_ATTENTION = ("input_layernorm", "ln_1", "ln_attn", "attention_norm", "attn_norm")
_BEFORE_MLP = (
    "pre_feedforward_layernorm",
    "ln_2",
    "ln_mlp",
    "ffn_norm",
    "post_attention_layernorm",
)
_ATTENTION = re.compile(
    r"(self_attn|attn|attention|self_attention)\.([qkv]_proj|qkv_proj|q_a_proj|kv_a_proj_with_mqa"
    r"|query_key_value|c_attn|w[qkv])\.|attn_(q|k|v|qkv|q_a|kv_a_mqa)\."
)
_MLP = re.compile(
    r"(mlp|feed_forward|block_sparse_moe)\.(.*\.)?"
    r"((gate|up|gate_up)_proj|c_fc|dense_h_to_4h|w[13])(\.|$)|ffn_(gate|up|gate_up)(_exps|_shexp)?\."
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$|^output\.weight$")
_TOKENS = re.compile(r"(^|\.)(embed_tokens|wte|token_embd)\.weight$")
_LAST = re.compile(r"(^|\.)(norm|ln_f|norm_f|final_layer_?norm|output_norm)\.weight$")


def _norm_before(key: str, vectors: Mapping[str, Any]) -> str | None:
    if not (found := _IN_BLOCK.fullmatch(key)):
        return None
    block, own = found.groups()
    first, second = (
        [name for norm in norms if (name := f"{block}{norm}.weight") in vectors]
        for norms in (_BEFORE_ATTENTION, _BEFORE_MLP)
    )
    # With none before its attention, a block's norms follow its layers, as OLMo 2's do.
    if first and _ATTENTION.match(own):
        return first[0]
    return second[0] if first and second and _MLP.match(own) else None


def norms_by_key(
    vectors: Mapping[str, Callable[[], Any]], less_one: Callable[[str], bool], tied: bool = False
) -> Callable[[str], Callable[[int], Array | None] | None]:
    """For a weight's key, a function of its number of columns that gives gain² + bias².

    `vectors` reads a model's vectors by key, and `less_one` says if a gain is stored less one. If
    `tied`, the table of tokens serves as the head, which has no name of its own.
    """
    last = [key for key in vectors if _LAST.search(key) and not _IN_BLOCK.fullmatch(key)]

    def squares(norm: str, columns: int) -> Array | None:
        values = (host_array(vectors[norm](), norm).astype(FLOAT64) + less_one(norm)) ** 2
        if bias := vectors.get(norm.removesuffix("weight") + "bias"):
            values = values + host_array(bias(), norm).astype(FLOAT64) ** 2
        usable = values.shape == (columns,) and np.isfinite(values).all() and values.any()
        # A column that the norm silences still matters a little, to a table that is looked up.
        return np.maximum(values / values.max(), 1e-12).astype(FLOAT32) if usable else None

    def norm_of(key: str) -> Callable[[int], Array | None] | None:
        if _HEAD.search(key) or (tied and _TOKENS.search(key)):
            norm = last[0] if len(last) == 1 else None
        else:
            norm = _norm_before(key, vectors)
        return partial(squares, norm) if norm else None

    return norm_of


def has_head(names: Iterable[str]) -> bool:
    return any(map(_HEAD.search, names))
