"""Finding a model's float layers, and choosing which to quantize and in which scheme."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from ..._common import warn
from ..._scheme import Scheme, as_scheme
from ._embedding import is_embedding
from ._experts import float_stacks, is_transposed

Wanted: TypeAlias = Callable[[str, torch.nn.Module], bool]
LayerFilter: TypeAlias = str | Wanted | None
Schemes: TypeAlias = Scheme | str | Mapping[str, Scheme | str | None]

_TASK_MODEL = re.compile(r"For[A-Z]|Heads?Model")  # as transformers names its classes
_USUAL_HEADS = ("classifier", "head", "heads", "lm_head")


class Layer(NamedTuple):
    """Float weights that can be quantized. A stack of experts goes by its parameter's name."""

    kind: Literal["linear", "embedding", "stack"]
    module: torch.nn.Module
    attribute: str = "weight"

    @property
    def parameter(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def key(self, name: str) -> str:
        """The parameter's key in a state dict, if the layer is called `name`."""
        return name if self.kind == "stack" else weight_name(name)

    @property
    def is_transposed(self) -> bool:
        """Whether the parameter is `[..., in, out]`, as in GPT-2's Conv1D."""
        return is_transposed(self.module) if self.kind == "stack" else _is_conv1d(self.module)

    @property
    def matrix(self) -> torch.Tensor:
        """The weights as `[out, in]`, or `[experts, out, in]`."""
        weight = self.parameter.detach()
        return weight.mT if self.is_transposed else weight


def _is_conv1d(module: torch.nn.Module) -> bool:
    # No model can hold a Conv1D unless transformers is loaded, so it is never imported here.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return conv1d is not None and type(module).forward is conv1d.forward


def float_layers(model: torch.nn.Module) -> dict[str, Layer]:
    """The layers that a quantized one can stand in for, under every name that they have."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules, found = dict(model.named_modules(remove_duplicate=False)), {}
    for name, module in modules.items():
        # A subclass with a `forward` of its own may compute anything. Falcon's is known.
        linear = type(module).forward is torch.nn.Linear.forward or _is_conv1d(module)
        linear |= type(module).__name__ == "FalconLinear"
        # This parent reads its child's weights and never calls it.
        if linear and not isinstance(modules[name.rpartition(".")[0]], torch.nn.MultiheadAttention):
            found[name] = Layer("linear", module)
        elif is_embedding(module):
            found[name] = Layer("embedding", module)
        for stack in float_stacks(module):
            found[f"{name}.{stack}".removeprefix(".")] = Layer("stack", module, stack)
    return found


def linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: each.module for name, each in float_layers(model).items() if each.kind == "linear"
    }


def weight_name(layer_name: str) -> str:
    return f"{layer_name}.weight".removeprefix(".")


class Choice:
    """The `layers` that are selected, and the scheme of each, by name."""

    def __init__(self, model: torch.nn.Module, scheme: Schemes, layers: LayerFilter) -> None:
        self._rules = _rules(scheme)
        self._model, found = model, _candidates(model)
        if not found:
            raise ValueError(
                "model has no float Linear or Conv1D layer; if it is quantized already, "
                "load it afresh"
            )
        self._wanted = self._default_filter(found) if layers is None else _as_filter(layers)
        wanted = {name: each for name, each in found.items() if self._wants(name, each.module)}
        if not wanted:
            raise ValueError(
                f"layers={layers!r} selects none of the float layers, whose names are like "
                f"{next(reversed(found))!r}; '.*' selects all"
            )
        self._check_patterns(wanted)
        self.schemes = {name: its for name in wanted if (its := self._scheme(name))}
        # Unless its head comes along, the float table would stay beside the quantized one.
        for table in [name for name in self.schemes if found[name].kind == "embedding"]:
            for name, layer in found.items():
                if layer.parameter is found[table].parameter and name not in wanted:
                    self.schemes[name] = self.schemes[table]
        self.layers = {name: layer for name, layer in found.items() if name in self.schemes}

    def _pattern(self, name: str) -> re.Pattern[str] | None:
        return next((pattern for pattern in self._rules if pattern.search(name)), None)

    def _scheme(self, name: str) -> Scheme | None:
        return self._rules[pattern] if (pattern := self._pattern(name)) else None

    def _wants(self, name: str, module: torch.nn.Module) -> bool:
        try:
            return self._pattern(name) is not None and bool(self._wanted(name, module))
        except AttributeError:  # a function that asks for `in_features` is about linear layers
            if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
                raise
            return False

    def _check_patterns(self, wanted: dict[str, Layer]) -> None:
        used = set(map(self._pattern, wanted))
        for pattern in self._rules:
            if pattern not in used and not pattern.search(""):
                raise ValueError(
                    f"scheme's pattern {pattern.pattern!r} is the first match for none of the "
                    f"selected layers, whose names are like {next(reversed(wanted))!r}; "
                    "correct it, or put it before the wider ones"
                )

    def _default_filter(self, found: Mapping[str, Layer]) -> Wanted:
        """Leave out heads, embeddings, and layers whose float weights another module would keep."""
        products = {layer.module for layer in found.values() if layer.kind != "embedding"}
        heads = _heads(self._model, products)
        others = [module for module in self._model.modules() if module not in products]
        kept = {id(parameter) for each in others for parameter in each.parameters(recurse=False)}

        def wanted(name: str, module: torch.nn.Module) -> bool:
            if (pattern := self._pattern(name)) and not pattern.search(""):
                return True  # `scheme` asks for it by name
            if module in heads or isinstance(module, torch.nn.Embedding):
                return False
            return name not in found or id(found[name].parameter) not in kept

        return wanted

    def warn_if_mostly_left(self) -> None:
        taken = {id(layer.parameter): layer.parameter.numel() for layer in self.layers.values()}
        left = {}
        for prefix, module in self._model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                layer = name.removesuffix(".weight")
                matrix = parameter.ndim > 1 and id(parameter) not in taken
                if matrix and self._wants(layer, module) and self._scheme(layer):
                    left[id(parameter)] = parameter.numel(), name, type(module).__name__
        count = sum(size for size, _, _ in left.values())
        if count > sum(taken.values()):
            _, name, kind = max(left.values())
            warn(
                f"{count / (count + sum(taken.values())):.0%} of the selected weights stay in "
                f"float, as no quantized layer stands in for their modules; the largest is "
                f"{name!r}, of a {kind}; pass layers= to select only the others"
            )


def choose_layers(model: torch.nn.Module, layers: LayerFilter) -> dict[str, Layer]:
    """The layers that `layers` selects, which are the same for any one scheme."""
    return Choice(model, "q8_0", layers).layers


def _compiled(pattern: str, argument: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{argument}{pattern!r} is not a regular expression ({error}); write '.*' for any text"
        ) from None


def _rules(scheme: Schemes) -> dict[re.Pattern[str], Scheme | None]:
    if not isinstance(scheme, Mapping):
        return {re.compile(""): as_scheme(scheme)}
    if not all(isinstance(key, str) for key in scheme) or not any(scheme.values()):
        raise ValueError(
            f"scheme={scheme!r} must map regular expressions to schemes, "
            "as {'down_proj': 'q6_k', '.*': 'q4_k'} does"
        )
    return {
        _compiled(key, "scheme's pattern "): None if value is None else as_scheme(value)
        for key, value in scheme.items()
    }


def _as_filter(layers: LayerFilter) -> Wanted:
    if callable(layers):
        return layers
    if not isinstance(layers, str):
        raise TypeError(
            f"layers must be a regular expression or a function of (name, layer), not {layers!r}"
        )
    pattern = _compiled(layers, "layers=")
    return lambda name, _: pattern.search(name) is not None


def _answers(model: torch.nn.Module, method: str) -> Iterator[Any]:
    """What the model and the models inside it give for one of transformers' or timm's questions."""
    for module in model.modules():
        try:
            yield getattr(module, method)()
        except (AttributeError, NotImplementedError):
            continue


def _candidates(model: torch.nn.Module) -> dict[str, Layer]:
    """transformers reads tables of positions and the like directly, so only tokens' will do."""
    found = float_layers(model)
    if not any(hasattr(module, "get_input_embeddings") for module in model.modules()):
        return found
    sizes = {getattr(each, "num_embeddings", 0) for each in _answers(model, "get_input_embeddings")}
    return {
        name: layer
        for name, layer in found.items()
        if layer.kind != "embedding" or layer.module.num_embeddings in sizes
    }


def is_pretrained(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _heads(model: torch.nn.Module, layers: set[torch.nn.Module]) -> set[torch.nn.Module]:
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
