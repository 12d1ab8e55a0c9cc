"""Asking transformers what a checkpoint's tensors are, by building its model without weights."""

from __future__ import annotations

import json
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .._text import optional_module
from .containers.folders import CONFIG
from .entries import Entry
from .renaming import converters_of, renamed

CAUSAL = "AutoModelForCausalLM"  # in place of an architecture: whichever predicts the next token
# With these, building a model would fetch code or weights.
_FETCHING = ("auto_map", "_implementation", "use_pretrained_backbone", "quantization_config")


class Architecture(NamedTuple):
    """A tensor goes by its name in the files, and a module by its name once loaded."""

    modules: dict[str, str]  # for each weight that a Linear or Embedding has to itself, unchanged
    linear: frozenset[str]  # every Linear module, tied or not
    in_float32: frozenset[str]  # tensors that a 16-bit model keeps wide, unless they are decoded
    joined: frozenset[str]  # tensors that are put together with others as they load
    experts: frozenset[str]  # those of them that are one expert's matrix
    prefix: str  # what the model without its head leaves off each module's name
    reads_weights: bool  # whether loading reads a layer's `weight`, which packing removes
    encodes_first: bool  # whether `generate` runs an encoder without calling the model
    problem: str  # why no compressed-tensors folder of this model loads


def ask_transformers(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> Architecture:
    """If transformers is absent or does not know the model, a LookupError says so."""
    with building(config) as model:
        return _survey(model, tensors)


def skeleton_of(config: Mapping[str, Any]) -> Any:
    with building(config) as model:
        return model


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' reports and progress bars."""
    logging = optional_module("transformers", "torch", "building a model").logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def building(config: Mapping[str, Any]) -> Iterator[Any]:
    """The model with no weights. Any failure to make it or to look it over is a LookupError."""
    names = config.get("architectures")
    if not isinstance(names, list) or not names:
        raise LookupError("config.json names no architecture")
    try:
        optional_module("torch", "torch", "finding its layers")
        transformers = optional_module("transformers", "torch", "finding its layers")
    except ImportError as error:
        raise LookupError(error) from error
    try:
        with quietly():
            yield _skeleton(str(names[0]), _without_fetching(config))
    except Exception as error:  # these have no common base, and run to paragraphs
        raise LookupError(
            f"transformers {transformers.__version__} cannot build {names[0]!r} "
            f"({type(error).__name__})"
        ) from error


def _without_fetching(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: _without_fetching(v) for k, v in value.items() if not k.endswith(_FETCHING)}
    return value


def _skeleton(name: str, config: dict[str, Any]) -> Any:
    import torch
    import transformers

    model_class = getattr(transformers, name)
    if name != CAUSAL and not issubclass(model_class, transformers.PreTrainedModel):
        raise TypeError(f"{name} is not a model")
    with tempfile.TemporaryDirectory() as folder:  # only from a file does it decode every value
        Path(folder, CONFIG).write_text(json.dumps(config), encoding="utf-8")
        # Some models' default attention is a kernel that would be downloaded.
        options: Any = {"trust_remote_code": False, "attn_implementation": "eager"}
        loaded = transformers.AutoConfig.from_pretrained(folder, **options)
    with torch.device("meta"):
        if name == CAUSAL:
            return model_class.from_config(loaded, trust_remote_code=False)
        return model_class(loaded)


def _survey(model: Any, tensors: Mapping[str, Entry]) -> Architecture:
    import torch

    before = model.state_dict()
    _separate_experts(model)
    state, prefix = model.state_dict(), model.base_model_prefix
    layers = dict(model.named_modules(remove_duplicate=False))
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}

    wide = [each.replace("*", ".*") for each in model._get_dtype_plan(model.config.dtype)]
    modules, joined, in_float32, problem = {}, {}, set(), ""
    for name, (key, _, pattern) in renamed(model, tensors, before | state).items():
        module = key.removesuffix(".weight")
        if any(re.search(each, key) for each in wide):
            in_float32.add(name)
        if key in before and key not in state:
            problem = f"it expects a matrix for each expert, where the model has {name!r}"
        elif pattern.endswith(".weight"):
            joined[name] = pattern
        elif not pattern and isinstance(layers.get(module), torch.nn.Linear | torch.nn.Embedding):
            weight = layers[module].weight
            if weight.shape == tensors[name].shape and uses[id(weight)] == 1 and key not in tied:
                modules[name] = module
    for step in converters_of(model):  # whether or not this model's tensors need it
        source = step.source_patterns[0]
        if source.endswith(".weight") and "*" not in source and len(step.target_patterns) > 1:
            problem = f"it has a rule to split {source!r}, which it cannot apply in this format"

    linear = {name: each for name, each in layers.items() if isinstance(each, torch.nn.Linear)}
    return Architecture(
        modules=modules,
        linear=frozenset(linear),
        in_float32=frozenset(in_float32),
        joined=frozenset(joined),
        experts=frozenset(name for name, pattern in joined.items() if "experts" in pattern),
        prefix=f"{prefix}.",
        reads_weights=_reads_weights(model, [linear[m] for m in linear.keys() & modules.values()]),
        encodes_first=bool(getattr(model.config, "is_encoder_decoder", False)),
        problem=problem,
    )


def _separate_experts(model: Any) -> None:
    """Swap stacked experts for Linear layers, as transformers does for some quantized models."""
    import torch
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as patches

    for name, module in list(model.named_modules()):
        patch: Any = patches.get(type(module).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            with torch.device("meta"):
                model.set_submodule(name, patch["module_name"](model.config.get_text_config()))


def _reads_weights(model: Any, layers: list[Any]) -> bool:
    """Rehearse the last step of loading, with the layers as a packed format leaves them."""
    for layer in layers:
        del layer.weight
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return False
