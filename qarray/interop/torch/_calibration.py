"""Gathering each layer's Hessian from the model as it is quantized, one block at a time."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from ... import backends
from ..._common import warn
from ..._ops.hessian import Hessian, Hessians
from ..._ops.inputs import real_array
from . import _experts
from ._batches import check_batches, evaluating, mask_of, unmasked_rows
from ._calibration_stages import Stages, forward_replaced
from ._layers import Layer

Report: TypeAlias = Callable[[str, float], None]  # takes what starts, and the share that is done
# Quantizes the named layer. It gives a module to stand in for it, or changes its weights.
Quantizer: TypeAlias = Callable[[str, Hessian | Hessians | None], torch.nn.Module | None]

# Every token reads the first one's key and value, which are unlike the others'.
FIRST_TOKEN_WEIGHT = 100
_ATTENTION = re.compile(r"(^|[._])(q|k|v|qkv|kv|query|key|value|c_attn|Wqkv)(_[^.]*)?$")


class _Sum:
    """`X.T @ X` of a layer's inputs, or one for each expert."""

    def __init__(self, name: str, layer: Layer) -> None:
        self._name, self._length = name, layer.matrix.shape[-1]
        # Only this projection's inputs mean something else to each expert.
        self._experts = len(layer.matrix) if layer.attribute == "down_proj" else 0
        self._attends, self._total = bool(_ATTENTION.search(name)), None

    def add(self, x: torch.Tensor, indices: torch.Tensor | None, mask: torch.Tensor | None) -> None:
        if self._total is None:
            shape = max(self._experts, 1), self._length, self._length
            self._total = x.new_zeros(shape, dtype=torch.float32)
        assert self._total is not None
        if indices is not None and self._experts:
            parts = [x[indices == expert] for expert in range(self._experts)]
        else:
            parts = [x if indices is not None else unmasked_rows(x, mask)]
        for total, rows in zip(self._total, parts, strict=True):
            total.addmm_((rows := rows.float()).T, rows)
        if self._attends and mask is not None and mask.shape == x.shape[:-1] and x.ndim == 3:
            starts = (mask != 0).int().argmax(1).to(x.device)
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

    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}
        self.sums: dict[_Sum, list[str]] = {}
        self._own: dict[str, _Sum | None] = {}
        self._last: tuple[Any, _Sum] | None = None
        self._mask: torch.Tensor | None = None

    def start_stage(self, layers: dict[str, Layer]) -> None:
        self.layers, self.sums, self._own = layers, {}, {}

    def start_batch(self, batch: Any) -> None:
        self._last, self._mask = None, mask_of(batch)
        tokens = batch[0] if isinstance(batch, tuple | list) and batch else batch
        tokens = tokens.get("input_ids") if isinstance(tokens, Mapping) else tokens
        if (
            self._mask is None
            and isinstance(tokens, torch.Tensor)
            and not tokens.is_floating_point()
        ):
            self._mask = torch.ones_like(tokens)

    def see(self, name: str, x: torch.Tensor, indices: torch.Tensor | None = None) -> None:
        if name not in self.layers:
            return
        if name not in self._own:
            shared = self._last[1] if self._last and self._last[0] is x else None
            total = shared or _Sum(name, self.layers[name])
            self._own[name] = None if shared else total
            self.sums.setdefault(total, []).append(name)
        if own := self._own[name]:
            own.add(x, indices, self._mask)
            self._last = x, own


class _Tap(_experts.QuantizedStack):
    """Stands in for a layer's product, and shows the gatherer its input."""

    def __init__(self, see: Callable[..., None], product: Callable[..., Any]) -> None:
        torch.nn.Module.__init__(self)
        self.see, self.product = see, product

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.see(*args, *kwargs.values())
        return self.product(*args, *kwargs.values())


def _tapped(layers: Mapping[str, Layer], gatherer: _Gatherer, undo: ExitStack) -> dict[str, _Tap]:
    taps: dict[str, _Tap] = {}
    doubles: dict[torch.nn.Module, torch.nn.Module] = {}
    for name, layer in layers.items():
        module, see = layer.module, partial(gatherer.see, name)
        if layer.kind == "linear":
            taps[name] = _Tap(see, module.forward)
            undo.enter_context(forward_replaced(module, taps[name].forward))
            continue
        # Experts run our own way, on a shallow copy whose stacks are taps.
        alone = SimpleNamespace(stack=layer.parameter, is_transposed=layer.is_transposed)
        taps[name] = _Tap(see, partial(_experts._project, alone, "stack"))
        if module not in doubles:
            doubles[module], family = copy.copy(module), _experts._family(module)
            undo.enter_context(forward_replaced(module, partial(family.forward, doubles[module])))  # type: ignore[union-attr]
        vars(doubles[module])[layer.attribute] = taps[name]
    return taps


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
    gatherer, done, idle = _Gatherer(), 0, []
    with ExitStack() as undo, evaluating(model):
        # torch's encoder has a fused path that reads float weights instead of calling the layers.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        taps = _tapped(layers, gatherer, undo)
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
                        taps[name].product = replacement.forward
                    done += sizes[name]
    if idle:
        warn(
            f"{len(idle)} of {len(layers)} layers, such as {idle[0]!r}, never ran on the "
            "calibration, and so are rounded without feedback; add batches that reach them"
        )
