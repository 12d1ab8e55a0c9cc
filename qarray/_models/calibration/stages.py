"""Running a model only as far as one of its blocks, and no block twice.

The whole model is always called, so that it makes each block's masks and positions itself. Blocks
that are finished return the output that was kept for this batch, and an exception ends the call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from .batches import run


class Stage(NamedTuple):
    """Layers that are calibrated in one pass."""

    label: str
    names: list[str]
    last: Module | None  # nothing after this module matters; None if that is not known


class _Reached(BaseException):
    """Ends a call early. No model's `except Exception` may swallow it."""


def _stop(*_: Any) -> None:
    raise _Reached


@contextmanager
def forward_replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    try:
        module.forward = forward
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            module.forward = own


def _copied(output: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, output)


class _Chain:
    """A list of blocks, each of which feeds only the next."""

    def __init__(self, blocks: list[Module]) -> None:
        self.blocks, self.finished = blocks, 0  # how many will not change any more
        self._kept: dict[int, tuple[int, Any]] = {}  # by batch: a block's place, and its output

    @contextmanager
    def skipping(self, batch: int) -> Iterator[None]:
        done, kept = self._kept.get(batch, (-1, None))
        kept = _copied(kept)  # the next block may work in place

        def keeping(place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            self._kept[batch] = place, _copied(output)
            return output

        with ExitStack() as stack:
            for block in self.blocks[: done + 1]:
                stack.enter_context(forward_replaced(block, lambda *_, **__: kept))
            if done < (place := self.finished - 1):
                block = self.blocks[place]
                stack.enter_context(forward_replaced(block, partial(keeping, place, block.forward)))
            yield

    def holds(self, model: Module, batch: Any, expected: Any) -> bool:
        """Whether skipping all blocks but the last leaves the model's output as it is."""
        self.finished = len(self.blocks) - 1
        try:
            with (
                self.skipping(0),
                self.blocks[-1].register_forward_pre_hook(_stop),
                suppress(_Reached),
            ):
                run(model, batch)
            with self.skipping(0):
                pairs = zip(_tensors(run(model, batch)), _tensors(expected), strict=True)
            alike = [(a - b).norm() <= 1e-3 * b.norm() for a, b in pairs]
            return bool(alike) and all(alike)
        except Exception:  # a block missed what an earlier one leaves beside its output
            return False
        finally:
            self.finished, self._kept = 0, {}


def _tensors(output: Any) -> list[torch.Tensor]:
    return [each.float() for each in tree_leaves(output) if isinstance(each, torch.Tensor)]


class Stages:
    """The blocks that hold `layers`, and the layers outside any, in the order in which they run."""

    def __init__(self, model: Module, layers: Mapping[str, Module], batches: Sequence[Any]) -> None:
        self._model, self._batches = model, batches
        lists = list(_block_lists(model, set(layers.values())))
        blocks = {block for each in lists for block in each}
        homes = {module: block for block in blocks for module in block.modules()}
        members: dict[Module, list[str]] = {}
        for name, layer in layers.items():
            members.setdefault(homes.get(layer, layer), []).append(name)

        calls: Counter[Module] = Counter()
        with ExitStack() as hooks:
            for module in {*members, *blocks}:
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, _: calls.update([m]))
                )
            expected = run(model, batches[0])
        labels = {module: name for name, module in model.named_modules()}
        self._stages = [
            Stage(labels[module], members[module], module if count == 1 else None)
            for module, count in calls.items()
            if module in members
        ]
        if idle := [name for module in members if module not in calls for name in members[module]]:
            self._stages.append(Stage(idle[0], idle, None))  # other batches may reach them
        self._order = list(calls)
        in_order = (
            _Chain(each)
            for each in lists
            if [(m, count) for m, count in calls.items() if m in each] == [(m, 1) for m in each]
        )
        self._chains = [chain for chain in in_order if chain.holds(model, batches[0], expected)]

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._stages)

    def passes(self, stage: Stage, starting: Callable[[Any], None]) -> None:
        """Run each batch through `stage`. Those before it must not change any more."""
        if stage.last is not None:
            before = set(self._order[: self._order.index(stage.last)])
            for chain in self._chains:
                chain.finished = len(before.intersection(chain.blocks))
        for index, batch in enumerate(self._batches):
            starting(batch)
            with ExitStack() as stack, suppress(_Reached):
                for chain in self._chains:
                    stack.enter_context(chain.skipping(index))
                if stage.last is not None:
                    stack.enter_context(stage.last.register_forward_hook(_stop))
                run(self._model, batch)


def _block_lists(module: Module, layers: set[Module]) -> Iterator[list[Module]]:
    """The outermost lists of modules that are called, unless a sequence only wraps one."""
    holders = sum(not layers.isdisjoint(child.modules()) for child in module.children())
    listed = isinstance(module, torch.nn.ModuleList) and holders > 0
    if (listed or (isinstance(module, torch.nn.Sequential) and holders > 1)) and not any(
        isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict) for child in module
    ):
        yield list(module)
    else:
        for child in module.children():
            yield from _block_lists(child, layers)
