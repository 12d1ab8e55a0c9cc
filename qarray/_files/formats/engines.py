"""What the engines that run a compressed-tensors folder need of it, and where they fall short."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from ..._scheme import Scheme, scheme_name
from ..architectures import Architecture
from ..entries import Entry

# Sibling layers that vLLM or SGLang join into one matrix, with one scheme and one global scale.
_FUSED = (
    "q_proj k_proj v_proj", "query key value", "q k v", "wq wk wv", "to_q to_k to_v",
    "add_q_proj add_k_proj add_v_proj", "key_proj value_proj", "gate_proj up_proj", "w1 w3",
    "wi_0 wi_1", "q_a_proj kv_a_proj_with_mqa", "wq_a wkv_a_with_mqa wkv wgate",
    "in_proj_qkv in_proj_z", "in_proj_b in_proj_a",
)  # fmt: skip
_GROUP_OF = {f"{part}.weight": group for group in _FUSED for part in group.split()}
_LAYER = re.compile(r"(.*?)([^.]+\.weight)", re.DOTALL)
# Tensors that quantize a layer's input or output, or the attention cache.
ACTIVATION_SCALE = re.compile(
    r"[._](input|output|activation)_(global_)?(scale(_ub)?|zero_point)$"
    r"|\.(scale_input|(k|v|q|kv|prob)_(scale|zero_point))$"
)


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        if (match := _LAYER.fullmatch(name)) and match[2] in _GROUP_OF:
            groups.setdefault((match[1], _GROUP_OF[match[2]]), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _is_packed(scheme: Scheme) -> bool:
    """Whether a layer's codes replace its `weight`, as all but FP8's do."""
    return scheme.element != "e4m3"


def decodes_on_loading(model: Architecture, schemes: Iterable[Scheme]) -> bool:
    """Whether transformers must, since its default of waiting for the first call is too late."""
    return model.encodes_first or (model.reads_weights and any(map(_is_packed, schemes)))


def vllm_gaps(tensors: Mapping[str, Entry], global_scales: Mapping[str, float]) -> Iterator[str]:
    groups = fused_groups(name for name, entry in tensors.items() if len(entry.shape) == 2)
    schemes = {name: entry.layout.scheme for name, entry in tensors.items() if entry.layout}
    if mixed := [group for group in groups if len(set(map(schemes.get, group))) > 1]:
        yield (
            f"vLLM joins {', '.join(mixed[0])} into one layer, and refuses it unless they have "
            "one scheme; quantize all of them or none"
        )
    # A global scale of zero belongs to a layer of zeros, which any other suits.
    if unequal := [g for g in groups if len({global_scales.get(name, 0) for name in g} - {0}) > 1]:
        yield (
            f"vLLM joins {', '.join(unequal[0])} into one layer, and keeps only one of their "
            "global scales; quantize them with the same global_scale="
        )
    if schemes and (stray := next(filter(ACTIVATION_SCALE.search, tensors), None)):
        yield f"the config quantizes weights only, so engines may refuse {stray!r}; leave it out"


def transformers_gaps(tensors: Mapping[str, Entry], model: Architecture) -> Iterator[str]:
    schemes = {name: entry.layout.scheme for name, entry in tensors.items() if entry.layout}
    mixed, packed = len(set(schemes.values())) > 1, any(map(_is_packed, schemes.values()))
    if model.problem:
        yield f"transformers cannot load this folder: {model.problem}"
    if unfit := sorted(schemes.keys() - model.modules.keys() - model.experts):
        yield (
            f"transformers cannot load {unfit[0]!r} quantized: it is tied, reshaped as it loads, "
            "or not the weight of a layer; leave it in floats"
        )
    if mixed and decodes_on_loading(model, schemes.values()):
        yield "transformers must decode this model as it loads, which it does for one scheme only"
    if packed and (floats := sorted(model.joined - schemes.keys())):
        yield (
            f"transformers cannot load {floats[0]!r} in floats beside packed weights; "
            "if it must run the model, use fp8_row"
        )
    for scheme in {schemes[name] for name in model.experts & schemes.keys()}:
        if mixed:
            gap = "decodes experts by the first scheme in the config, whichever they have"
        elif scheme.two_level or scheme.affine:
            dropped = "global scales" if scheme.two_level else "zero points"
            gap = f"drops the {dropped} of {scheme_name(scheme)} experts, and gets them wrong"
        elif not _is_packed(scheme) and scheme.block not in (None, -1):
            gap = f"cannot apply the block scales of {scheme_name(scheme)} experts"
        else:
            continue
        yield f"transformers {gap}; if it must run the model, use mxfp4, int4_g128 or fp8_row"
