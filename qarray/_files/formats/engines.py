"""What the engines that run a compressed-tensors folder need of it, and where they fall short."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from ..._scheme import Scheme, scheme_name
from ..._text import option
from ..entries import Entry
from ..templates import MODULES, Template
from .activations import scheme_of
from .compressed_tensors_writer import is_w8a8

# Sibling layers that vLLM or SGLang join into one matrix, with one scheme and one global scale.
_FUSED = (
    "q_proj k_proj v_proj g_proj b_proj", "query key value", "q k v", "wq wk wv", "fc1 fc3",
    "to_q to_k to_v",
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


def _schemes(tensors: Mapping[str, Entry]) -> dict[str, Scheme]:
    return {name: entry.layout.scheme for name, entry in tensors.items() if entry.layout}


def _experts(tensors: Mapping[str, Entry], like: Template) -> set[str]:
    """The quantized matrices of experts."""
    model, named = like.architecture, _schemes(tensors)
    return {name for name in named if (name in model.experts if model else ".experts." in name)}


def _cannot_wait(tensors: Mapping[str, Entry], like: Template) -> str:
    """Why transformers cannot leave decoding until the whole model is first called."""
    model, schemes = like.architecture, set(_schemes(tensors).values())
    dtype = like.config.get("dtype") or like.config.get("torch_dtype")
    if (model and model.encodes_first) or any(file.name == MODULES for file in like.files):
        return "its parts are called on their own"
    if model and model.reads_weights and any(map(_is_packed, schemes)):
        return "it reads its weights as it loads"
    if dtype != "bfloat16" and any(scheme.scale in ("e8m0", "ue4m3") for scheme in schemes):
        return f"FP4 and MX would decode to bfloat16 in a model of {dtype}"
    return ""


def _wide(like: Template) -> list[str]:
    """Weights that a 16-bit model keeps in float32, unless it decodes as it loads."""
    names = like.architecture.in_float32 if like.architecture else ()
    return sorted(name for name in names if name.endswith("weight"))


def decodes_on_loading(tensors: Mapping[str, Entry], like: Template) -> bool:
    """That gives the model's dtype. But it knows one scheme, and quantizes no activations."""
    if like.engine or len(set(_schemes(tensors).values())) > 1:
        return False
    better_late = _wide(like) or any(entry.activations for entry in tensors.values())
    return not better_late or bool(_cannot_wait(tensors, like))


def runs_activations_in_floats(tensors: Mapping[str, Entry], like: Template) -> bool:
    """Whether transformers ignores some of the config's `input_activations`."""
    ignored = tensors if decodes_on_loading(tensors, like) else _experts(tensors, like)
    return any(tensors[name].activations for name in ignored)


def _has_kernel(weights: Scheme, inputs: Scheme) -> bool:
    """Whether vLLM's loader chooses a kernel for this pair, on some hardware."""
    if {weights.scale, inputs.scale} & {"e8m0", "ue4m3"}:
        return weights == inputs
    if weights.element == "e4m3":
        return inputs.element == "e4m3"
    if weights.affine or inputs.block != -1 or inputs.bits != 8:
        return False
    return weights.bits == 4 or (weights.bits, weights.block, inputs.element[0]) == (8, -1, "i")


def vllm_gaps(
    tensors: Mapping[str, Entry], like: Template, global_scales: Mapping[str, float]
) -> Iterator[str]:
    groups = fused_groups(name for name, entry in tensors.items() if len(entry.shape) == 2)
    schemes = _schemes(tensors)
    fp8 = {name: s for name, s in schemes.items() if not _is_packed(s) and s.scale != "e8m0"}
    if any(not tensors[name].activations for name in fp8.keys() & _experts(tensors, like)):
        yield (
            "vLLM cannot load FP8 experts unless their activations are quantized too; convert "
            f"with {option('activations', 'fp8_row')}, or to mxfp4 or int4_g128"
        )
    if grouped := [s for s in fp8.values() if isinstance(s.block, int) and s.block > 0]:
        yield f"vLLM cannot load FP8 in groups of {grouped[0].block}; use fp8_row or fp8_block"
    for name, scheme in schemes.items():
        if (inputs := scheme_of(tensors[name].activations)) and not _has_kernel(scheme, inputs):
            yield (
                f"vLLM has no kernel for {scheme_name(scheme)} weights with {scheme_name(inputs)} "
                "activations; use fp8_row, int8_row, mxfp8, mxfp4 or nvfp4 for both, or fp8_block "
                "with fp8_row@128"
            )
            break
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


def transformers_gaps(tensors: Mapping[str, Entry], like: Template) -> Iterator[str]:
    """What a plain `from_pretrained` would fail on, or get wrong."""
    schemes = _schemes(tensors)
    mixed, packed = len(set(schemes.values())) > 1, any(map(_is_packed, schemes.values()))
    if model := like.architecture:
        if model.problem:
            yield f"transformers cannot load this folder: {model.problem}"
        if unfit := sorted(schemes.keys() - model.modules.keys() - model.experts):
            yield (
                f"transformers cannot load {unfit[0]!r} quantized: it is tied, reshaped as it "
                "loads, or not the weight of a layer; leave it in floats"
            )
        for name in _wide(like):
            if name in schemes or decodes_on_loading(tensors, like):
                yield (
                    f"transformers would run {name!r} in 16 bits, where it may overflow; "
                    "start from a float32 copy of the model"
                )
        if packed and (floats := sorted(model.joined - schemes.keys())):
            yield (
                f"transformers cannot load {floats[0]!r} in floats beside packed weights; "
                "quantize it too"
            )
    if mixed and (reason := _cannot_wait(tensors, like)):
        yield f"transformers cannot run this model in several schemes, since {reason}; use one"
    if any(is_w8a8(schemes[name], tensors[name].activations) for name in _experts(tensors, like)):
        yield "transformers cannot load int8 experts with int8 activations; use fp8_row for both"
    for scheme in {schemes[name] for name in _experts(tensors, like)}:
        if mixed:
            gap = "decodes experts by the first scheme in the config, whichever they have"
        elif scheme.two_level or scheme.affine:
            dropped = "global scales" if scheme.two_level else "zero points"
            gap = f"drops the {dropped} of {scheme_name(scheme)} experts, and gets them wrong"
        elif not _is_packed(scheme) and scheme.block not in (None, -1):
            gap = f"cannot apply the block scales of {scheme_name(scheme)} experts"
        else:
            continue
        yield f"transformers {gap}; use mxfp4 or int4_g128"
