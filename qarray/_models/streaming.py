"""A transformers model in float32 whose matrices stay on disk until their block runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module

from .._files.entries import Activations
from .._files.formats.activations import widest
from .calibration.stages import homes_of
from .calibration.taps import lookup
from .checkpoints import Route, as_transformers_stores, routes, with_inputs_in_order
from .modules import Layer, float_layers
from .skeletons import Stored, dense, filled, stand_in


class Stream:
    """Calling a block loads its matrices, and lets go of those of the block before.

    Everything small is held throughout. So is the table of tokens, as it is stored.
    """

    def __init__(self, stored: Stored, device: str) -> None:
        self._stored, self._device, skeleton = stored, device, stored.skeleton
        entries = with_inputs_in_order(stored.record.applied_to(stored.entries))
        for entry in entries.values():
            if entry.problem:
                entry.read()  # which raises the reason
        self._entries, self._origins = as_transformers_stores(skeleton, entries), stored.origins
        self._routes = self._routes_by_key(skeleton)
        self.model, self.lacking, self.unused = self._with_stand_ins()

        everything = float_layers(self.model)
        self.layers = {n: layer for n, layer in everything.items() if layer.key(n) in self._routes}
        self._blanks = {name: layer.parameter for name, layer in self.layers.items()}
        self._blocks: dict[Module, list[str]] = {}
        self._loaded: list[Module] = []
        self._room = 0.0
        homes = homes_of(self.model, [layer.module for layer in everything.values()])
        for name, layer in self.layers.items():
            if layer.kind == "embedding":
                layer.module.forward = partial(
                    self._lookup, layer, cache(partial(self._table, name))
                )
            else:
                self._blocks.setdefault(homes[layer.module], []).append(name)
        for block in self._blocks:
            block.register_forward_pre_hook(lambda block, _: self.load(block))

    def _routes_by_key(self, skeleton: Any) -> dict[str, tuple[Route, int]]:
        keys = {layer.key(name) for name, layer in float_layers(skeleton).items()}
        found = {
            key: (route, place)
            for route in routes(skeleton, self._entries)
            if keys.issuperset(route.targets)
            for place, key in enumerate(route.targets)
        }
        given = {route.targets[0] for route in routes(skeleton, self._entries)}
        for pair in skeleton.all_tied_weights_keys.items():
            for one, other in pair, pair[::-1]:
                if other in found and one in keys - given:
                    found[one] = found[other]
        return found

    def _with_stand_ins(self) -> tuple[Any, set[str], set[str]]:
        taken = {name for route, _ in self._routes.values() for name in route.sources}
        rest = {name: dense(e.read()) for name, e in self._entries.items() if name not in taken}
        shapes = {key: self._stored.skeleton.get_parameter(key).shape for key in self._routes}
        stand_ins = {key: stand_in(shape, torch.float32, "cpu") for key, shape in shapes.items()}
        model, lacking, unused = filled(self._stored, rest, stand_ins, torch.float32)
        return model.eval().requires_grad_(False)._apply(self._moved), lacking, unused

    def whole_copy(self) -> Any:
        model = self._with_stand_ins()[0]
        for name, layer in float_layers(model).items():
            if name in self.layers and not any(layer.parameter.stride()):  # unless it is tied
                layer.parameter.data = self._parameter(name)
        return model

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim > 1 and not any(tensor.stride()):  # moving a stand-in would fill it
            return stand_in(tensor.shape, tensor.dtype, self._device)
        return tensor.to(self._device)

    def _route(self, name: str) -> tuple[Route, int]:
        return self._routes[self.layers[name].key(name)]

    def sources(self, name: str) -> list[str]:
        """The tensors that a layer is made of, under the files' own names."""
        names = self._route(name)[0].sources
        return [own for each in names for own in self._origins.get(each, [each])]

    def activations(self, name: str) -> Activations | None:
        return widest(self._entries[each].activations for each in self._route(name)[0].sources)

    def is_quantized(self, name: str) -> bool:
        return any(self._entries[each].layout for each in self._route(name)[0].sources)

    def is_rotated(self, name: str) -> bool:
        return any(self._entries[each].rotated for each in self._route(name)[0].sources)

    def _read(self, name: str, decoded: bool = True) -> Any:
        route, place = self._route(name)
        values = route.read(self._entries, decoded)[place]
        if values.shape != (shape := tuple(self._blanks[name].shape)):
            raise ValueError(
                f"tensor {self.sources(name)[0]!r} gives weights of shape {values.shape}, but "
                f"{name!r} needs {shape}; use the model's own config.json"
            )
        return values

    def _table(self, name: str) -> Any:
        return self._read(name, decoded=False)

    def _lookup(self, layer: Layer, table: Any, input: torch.Tensor) -> torch.Tensor:
        return lookup(layer, lambda rows: dense(table()[rows]), input)

    def _parameter(self, name: str) -> torch.Tensor:
        return dense(self._read(name)).to(self._device).float().contiguous()

    def matrix(self, name: str) -> torch.Tensor:
        """A layer's weights as `[..., out, in]`, whether or not they are loaded."""
        if (layer := self.layers[name]).parameter is not self._blanks[name]:
            return layer.matrix
        return self._parameter(name).mT if layer.is_transposed else self._parameter(name)

    def _bytes(self, block: Module) -> int:
        return sum(4 * self._blanks[name].numel() for name in self._blocks[block])

    def _set(self, name: str, parameter: torch.Tensor) -> None:
        layer = self.layers[name]
        layer.module._parameters[layer.attribute] = parameter

    def load(self, block: Module) -> None:
        if block in self._loaded or block not in self._blocks:
            return
        # Blocks come round in a circle, so the first ones are those worth keeping.
        while sum(map(self._bytes, self._loaded)) > self._room:
            self._unload()
        for name in self._blocks[block]:
            self._set(name, torch.nn.Parameter(self._parameter(name), requires_grad=False))
        self._loaded.append(block)

    def _unload(self) -> None:
        for name in self._blocks[self._loaded.pop()]:
            self._set(name, self._blanks[name])

    def let_go(self) -> None:
        while self._loaded:
            self._unload()

    @contextmanager
    def keeping(self, nbytes: float) -> Iterator[None]:
        """Hold up to this much besides the running block."""
        before, self._room = self._room, max(self._room, nbytes)
        try:
            yield
        finally:
            self._room = before
            if not before:
                self.let_go()

    def hold_everything(self) -> None:
        self._room = float("inf")
        for block in self._blocks:
            self.load(block)
