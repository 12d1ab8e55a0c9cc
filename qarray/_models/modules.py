"""Surveying a torch model, or its skeleton: the layers that can be quantized, and their roles."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from . import experts
from .norms import norms_by_key
from .survey import ROUTER, Role, Weight, decoded_type, with_fused_groups, with_norms

_TASK_MODEL = re.compile(r"For[A-Z]|Heads?Model")  # as transformers names its classes
_USUAL_HEADS = ("classifier", "head", "heads", "lm_head")


class Layer(NamedTuple):
    """Float weights that can be quantized. A stack of experts goes by its parameter's name."""

    kind: Literal["linear", "embedding", "stack"]
    module: torch.nn.Module
    attribute: str = "weight"
    is_transposed: bool = False  # whether the parameter is `[..., in, out]`

    @property
    def parameter(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def key(self, name: str) -> str:
        """The parameter's key in a state dict, if the layer is called `name`."""
        return name if self.kind == "stack" else weight_name(name)

    @property
    def matrix(self) -> torch.Tensor:
        """The weights as `[out, in]`, or `[experts, out, in]`."""
        weight = self.parameter.detach()
        return weight.mT if self.is_transposed else weight


def weight_name(layer_name: str) -> str:
    return f"{layer_name}.weight".removeprefix(".")


def is_plain(parameter: Any) -> bool:
    """Neither quantized already, by any tool, nor waiting for its shape."""
    wraps = hasattr(parameter, "__tensor_flatten__") or torch.nn.parameter.is_lazy(parameter)
    return isinstance(parameter, torch.nn.Parameter) and parameter.is_floating_point() and not wraps


def _layer_of(module: torch.nn.Module) -> Layer | None:
    # Under weight_norm, pruning or a parametrization, `weight` is computed, and may be stale.
    if not is_plain(module._parameters.get("weight")):
        return None
    # A subclass with a `forward` of its own may compute anything. These few are known.
    forward, name = type(module).forward, type(module).__name__
    if forward is torch.nn.Linear.forward or name == "FalconLinear":
        return Layer("linear", module)
    # No model can hold GPT-2's Conv1D unless transformers is loaded, so it is not imported here.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if conv1d is not None and forward is conv1d.forward:
        return Layer("linear", module, is_transposed=True)
    looks_up = forward is torch.nn.Embedding.forward or name.endswith("ScaledWordEmbedding")
    if isinstance(module, torch.nn.Embedding) and looks_up and module.max_norm is None:
        return Layer("embedding", module)
    return None


def adapters(model: torch.nn.Module) -> set[torch.nn.Module]:
    """What peft added, to be trained."""
    found = set()
    for module in model.modules():
        names = *getattr(type(module), "adapter_layer_names", ()), "prompt_encoder"
        for name, child in module.named_children():
            if name in names or name == "lora_magnitude_vector":
                found.update(child.modules())
    return found


def float_layers(model: torch.nn.Module) -> dict[str, Layer]:
    """The layers that a quantized one can stand in for, under every name that they have."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules, added = dict(model.named_modules(remove_duplicate=False)), adapters(model)
    found = {}
    for name, module in modules.items():
        # This parent reads its child's weights and never calls it.
        unused = isinstance(modules[name.rpartition(".")[0]], torch.nn.MultiheadAttention)
        if module not in added and not unused and (layer := _layer_of(module)):
            found[name] = layer
        for stack in experts.STACKS:
            parameter = module._parameters.get(stack)
            if is_plain(parameter) and parameter.ndim == 3 and experts.is_known(module):
                layer = Layer("stack", module, stack, experts.is_transposed(module))
                found[f"{name}.{stack}".removeprefix(".")] = layer
    return found


def distinct(layers: Mapping[str, Layer], preferred: Container[str] = ()) -> dict[str, Layer]:
    """Each layer under one name, since a module may have several."""
    names: dict[Layer, str] = {}
    for name in sorted(layers, key=lambda name: name not in preferred):
        names.setdefault(layers[name], name)
    return {name: layer for name, layer in layers.items() if names[layer] == name}


def _tie(layer: Layer) -> Hashable:
    weight = layer.parameter
    place = id(weight) if weight.is_meta else weight.data_ptr()
    return weight.device, place, weight.shape, weight.stride(), layer.is_transposed


def _values(layer: Layer) -> torch.Tensor:
    if (device := layer.parameter.device).type not in ("cpu", "cuda"):
        raise ValueError(f"it is on {device}; load the model on the CPU or a CUDA GPU")
    return layer.matrix


def _stores_less_one(model: torch.nn.Module, key: str) -> bool:
    """Whether a norm passes its input on when its parameters are all zero, as Gemma's do."""
    norm = model.get_submodule(key.removesuffix(".weight"))
    zeros = {name: torch.zeros(each.shape) for name, each in norm.named_parameters()}
    try:
        probe = torch.arange(float(norm.weight.numel()))[None]
        return bool(torch.func.functional_call(norm, zeros, probe).any())
    except (RuntimeError, TypeError):  # it takes more than its input
        return False


def survey(
    model: torch.nn.Module,
    layers: Mapping[str, Layer],
    vectors: Mapping[str, Callable[[], Any]] | None = None,
) -> list[Weight]:
    """`layers` is the model's `float_layers`. A skeleton needs the `vectors` of its files."""
    if vectors is None:
        vectors = {key: each.detach for key, each in model.named_parameters() if each.ndim == 1}
    norm_of = norms_by_key(vectors, partial(_stores_less_one, model))
    return with_norms(_weights(model, layers), norm_of)


def _weights(model: torch.nn.Module, layers: Mapping[str, Layer]) -> list[Weight]:
    products = {layer.module for layer in layers.values() if layer.kind != "embedding"}
    heads, known = heads_of(model, products), any(map(is_pretrained, model.modules()))
    others = [module for module in model.modules() if module not in products]
    kept = {id(parameter) for each in others for parameter in each.parameters(recurse=False)}
    # transformers reads tables of positions and the like directly, so only tokens' will do.
    tables = [
        getattr(each, "num_embeddings", 0) for each in _answers(model, "get_input_embeddings")
    ]
    keys: dict[Hashable, list[str]] = {}
    for name, layer in layers.items():
        keys.setdefault(_tie(layer), []).append(weight_name(name))

    def role(name: str, layer: Layer) -> Role:
        if layer.kind == "embedding":
            return "embedding"
        if layer.module in heads:
            return "head"
        if known and ROUTER.search(weight_name(name)):
            return "router"
        return "shared" if id(layer.parameter) in kept else "linear"

    return with_fused_groups(
        Weight(
            name,
            role(name, layer),
            tuple(layer.matrix.shape),
            decoded_type(layer.parameter.dtype),
            partial(_values, layer),
            tuple(dict.fromkeys([weight_name(name), *keys[_tie(layer)]])),
            layer.is_transposed,
            _tie(layer),
        )
        for name, layer in layers.items()
        if layer.kind != "embedding"
        or not (known or tables)
        or layer.module.num_embeddings in tables
    )


def _answers(model: torch.nn.Module, method: str) -> Iterator[Any]:
    """What the model and the models inside it give for one of transformers' or timm's questions."""
    for module in model.modules():
        try:
            yield getattr(module, method)()
        except (AttributeError, NotImplementedError):
            continue


def is_pretrained(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def heads_of(model: torch.nn.Module, layers: set[torch.nn.Module]) -> set[torch.nn.Module]:
    """The modules that turn a model's features into the answers for its task."""
    named = [*_answers(model, "get_output_embeddings"), *_answers(model, "get_classifier")]
    heads = {each for head in named if isinstance(head, torch.nn.Module) for each in head.modules()}
    for task in filter(is_pretrained, model.modules()):
        if any(_TASK_MODEL.search(kind.__name__) for kind in type(task).__mro__):
            bodies = [each for each in task.modules() if each is not task and is_pretrained(each)]
            if inside := {each for body in bodies for each in body.modules()}:
                heads |= set(task.modules()) - inside
    children = dict(model.named_children())
    usual = {each for name in _USUAL_HEADS if name in children for each in children[name].modules()}
    return heads | usual if layers - heads - usual else heads
