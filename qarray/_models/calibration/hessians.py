"""Gathering each layer's Hessian from the model as it is quantized, one block at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import torch

from ... import backends
from ..._common import warn
from ..._ops.hessian import Hessian, Hessians
from ..._ops.inputs import real_array
from ..._progress import Report
from .. import experts
from ..modules import Layer
from .batches import Masks, check_batches, evaluating, first_input, unmasked_rows
from .stages import Stages, forward_replaced

# Of rows, and for a stack an expert's index for each. A linear layer's adds the bias.
Product: TypeAlias = Callable[..., torch.Tensor]
# Quantizes the named layer. It gives a product to stand in for it, or changes its weights.
Quantizer: TypeAlias = Callable[[str, Hessian | Hessians | None], Product | None]

# Every token reads the first one's key and value, which are unlike the others'.
FIRST_TOKEN_WEIGHT = 100
_ATTENTION = re.compile(r"(^|[._])(q|k|v|qkv|kv|query|key|value|c_attn|Wqkv)(_[^.]*)?$")


class _Sum:
    """`X.T @ X` of a layer's inputs, or one for each expert."""

    def __init__(self, name: str, layer: Layer) -> None:
        self._name, self._module, self._length = name, layer.module, layer.matrix.shape[-1]
        # Only this projection's inputs mean something else to each expert.
        self._experts = len(layer.matrix) if layer.attribute == "down_proj" else 0
        self._attends, self._total = bool(_ATTENTION.search(name)), None

    def add(self, x: torch.Tensor, indices: torch.Tensor | None, mask: torch.Tensor | None) -> None:
        if self._total is None:
            shape = max(self._experts, 1), self._length, self._length
            self._total = x.new_zeros(shape, dtype=torch.float32)
        assert self._total is not None
        if indices is not None and mask is not None and len(x) % mask.numel() == 0:
            real = experts.for_each_row(self._module, mask.reshape(-1), len(x))
            x, indices = x[real], indices[real]
        if indices is not None and self._experts:
            parts = [x[indices == expert] for expert in range(self._experts)]
        else:
            parts = [x if indices is not None else unmasked_rows(x, mask)]
        for total, rows in zip(self._total, parts, strict=True):
            total.addmm_((rows := rows.float()).T, rows)
        if self._attends and mask is not None and mask.shape == x.shape[:-1] and x.ndim == 3:
            starts = mask.int().argmax(1)
            first = x[torch.arange(len(x), device=x.device), starts].float()
            self._total[0].addmm_(first.T, first, alpha=FIRST_TOKEN_WEIGHT - 1)

    def hessian(self) -> Hessian | Hessians:
        """It lets go of the sums."""
        totals, self._total = self._total, None
        assert totals is not None
        if not totals.isfinite().all():
            raise ValueError(
                f"the inputs of {self._name!r} are not finite, or their squares are not; check "
                "calibration for NaN, and run the model in float32 or bfloat16"
            )
        arrays = real_array(totals, "calibration")
        found = [Hessian(each, backends.for_array(arrays), self._length) for each in arrays]
        return Hessians(found) if self._experts else found[0]


class _Gatherer:
    """The sums of one stage's layers. A layer that takes the very input of the last shares its."""

    def __init__(self, masks: Masks) -> None:
        self.layers: dict[str, Layer] = {}
        self.sums: dict[_Sum, list[str]] = {}
        self._own: dict[str, _Sum | None] = {}
        self._last: tuple[Any, _Sum] | None = None
        self._masks = masks

    def start_stage(self, layers: dict[str, Layer]) -> None:
        self.layers, self.sums, self._own = layers, {}, {}

    def start_batch(self, batch: Any) -> None:
        self._last = None
        self._masks.start(batch)

    def see(self, name: str, x: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        if name not in self.layers:
            return
        if name not in self._own:
            shared = self._last[1] if self._last and self._last[0] is x else None
            total = shared or _Sum(name, self.layers[name])
            self._own[name] = None if shared else total
            self.sums.setdefault(total, []).append(name)
        if own := self._own[name]:
            own.add(x, indices, self._masks.of(self.layers[name].module, x))
            self._last = x, own


def _tapped(
    layers: Mapping[str, Layer], gatherer: _Gatherer, undo: ExitStack
) -> dict[str, Product]:
    """Show the gatherer each layer's input. Returns the products by name, to be exchanged."""
    products: dict[str, Product] = {}
    stacks: dict[torch.nn.Module, dict[str, str]] = {}

    def linear(name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        gatherer.see(name, x := first_input(args, kwargs))
        return products[name](x)

    def stack(module: torch.nn.Module, attribute: str, *rows: torch.Tensor) -> torch.Tensor:
        if (name := stacks[module].get(attribute)) is None:
            return experts.float_product(module, attribute, *rows)
        gatherer.see(name, *rows)
        return products[name](*rows)

    for name, (kind, module, attribute, _) in layers.items():
        if kind == "linear":
            products[name] = module.forward
            undo.enter_context(forward_replaced(module, partial(linear, name)))
        else:
            products[name] = partial(experts.float_product, module, attribute)
            stacks.setdefault(module, {})[attribute] = name
    for module in stacks:
        ours = partial(experts.forward, module, partial(stack, module))
        undo.enter_context(forward_replaced(module, ours))
    return products


def quantize_in_turn(
    model: torch.nn.Module,
    layers: Mapping[str, Layer],
    calibration: Iterable[Any],
    quantize: Quantizer,
    report: Report,
) -> None:
    """Call `quantize` for each layer that multiplies, as it comes to run. The model is restored."""
    check_batches(calibration, "calibration")
    if not (batches := list(calibration)):
        raise ValueError("calibration is empty; pass at least one batch of the model's inputs")
    # A module may have several names.
    names = {layer: name for name, layer in reversed(list(layers.items()))}
    layers = {name: layer for layer, name in reversed(names.items()) if layer.kind != "embedding"}
    sizes = {name: layer.parameter.numel() for name, layer in layers.items()}
    done, idle = 0, []
    with ExitStack() as undo, evaluating(model):
        # torch's encoder has a fused path that reads float weights instead of calling the layers.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        gatherer = _Gatherer(Masks(model, undo))
        products = _tapped(layers, gatherer, undo)
        report("tracing", 0)
        stages = Stages(model, {name: layer.module for name, layer in layers.items()}, batches)
        for stage in stages:
            report(stage.label, done / max(sum(sizes.values()), 1))
            gatherer.start_stage({name: layers[name] for name in stage.names})
            stages.passes(stage, gatherer.start_batch)
            ran = {name for sharing in gatherer.sums.values() for name in sharing}
            idle += (unseen := [name for name in stage.names if name not in ran])
            for total, sharing in [*gatherer.sums.items(), (None, unseen)]:
                hessian = None if total is None else total.hessian()
                for name in sharing:
                    if (replacement := quantize(name, hessian)) is not None:
                        products[name] = replacement
                    done += sizes[name]
    if idle:
        warn(
            f"{len(idle)} of {len(layers)} layers, such as {idle[0]!r}, never ran on the "
            "calibration, and so are rounded without feedback; add batches that reach them"
        )
