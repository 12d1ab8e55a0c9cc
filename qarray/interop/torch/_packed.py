"""`Packed`: a quantized matrix or stack, ready for its device's kernels and for torch's graphs."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ... import __version__, backends
from ..._array import PreshuffledMatrix, QuantizedArray, preshuffle
from ..._array.rotated import LayerWeights, is_rotated, rotation_record, unwrapped, wrapped
from ..._common import Array, DType
from ..._ops.inputs import OUTPUT_DTYPES, real_array
from ..._parts import Layout, Parts
from ..._parts.records import layout_from, layout_record
from ...backends.protocol import Shuffled, Unshuffled

NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, n): d for n, d in OUTPUT_DTYPES.items()}


class Packed:
    """Immutable weights of shape `[..., out, in]`.

    A graph takes only tensors and constants. There they are `stored`, the bytes of the back end's
    arrays on their own memory, and `format`, which describes them. `find` is the way back.
    """

    def __init__(self, weights: LayerWeights, looked_up: bool, device: str | None = None) -> None:
        """On a GPU the weights are in torch's memory, so that torch can use it again after them."""
        array, self.rotated = unwrapped(weights)
        if self.rotated and array.axis != array.ndim - 1:
            raise ValueError("the weights are rotated along their outputs, but not their inputs")
        device = device or array.device
        if device == "cpu":
            self._arrange(array.to_device(device), looked_up)
            return
        like = torch.empty(0, device=device)
        with torch.inference_mode(False), backends.torch_bridge().on_stream_of(like, True):
            parts = array.to_device(str(like.device))._operand.converted(_in_torchs_memory)
            self._arrange(QuantizedArray(parts), looked_up)

    def _arrange(self, array: QuantizedArray, looked_up: bool) -> None:
        self.shape, self.device, self.on_host = array.shape, array.device, array.device == "cpu"
        self.looked_up = looked_up  # whether an embedding reads its rows
        self.transposed: PreshuffledMatrix | QuantizedArray
        if looked_up and not self.on_host:  # a GPU's tiles cannot be read by rows
            self.shuffled: Shuffled = Unshuffled(array._backend, array._operand)
            self.transposed = array.mT
        else:
            self.transposed = preshuffle(array).mT
            self.shuffled = self.transposed._operand.weights
        self.arrangement = f"qarray {__version__}'s {self.shuffled.arrangement}"
        more = {"looked_up": looked_up, "arrangement": self.arrangement}
        more |= rotation_record(self.rotated)
        self.format = json.dumps(layout_record(array._operand.layout) | more)
        with torch.inference_mode(False), self.shuffled.backend.active():
            self.stored = [_as_bytes(each) for each in self.shuffled.buffers()]
        _held[_key(self.stored, self.format)] = self

    def array(self) -> LayerWeights:
        return wrapped(QuantizedArray(self.shuffled.plain()), self.rotated)

    def rows(self, indices: Array) -> LayerWeights:
        """The rows of a matrix at a host vector of positions, which are in range."""
        lines = self.shuffled.lines_at(indices)
        rows = (
            QuantizedArray(self.shuffled.plain())[indices]
            if lines is None
            else QuantizedArray(lines)
        )
        return wrapped(rows, self.rotated)


_held: weakref.WeakValueDictionary[Any, Packed] = weakref.WeakValueDictionary()
_rebuilt: dict[Any, Packed] = {}  # for graphs that came from a file, while their tensors live


def _key(stored: Sequence[torch.Tensor], format: str) -> tuple[Any, ...]:
    return format, *map(torch.Tensor.data_ptr, stored)


def find(stored: Sequence[torch.Tensor], format: str) -> Packed:
    """The weights that a graph's arguments stand for."""
    key = _key(stored, format)
    packed = _held.get(key) or _rebuilt.get(key)
    if packed is None:
        packed = _rebuilt[key] = _rebuild(stored, format)
        for tensor in stored:
            weakref.finalize(tensor.untyped_storage(), _rebuilt.pop, key, None)
    return packed


def _rebuild(stored: Sequence[torch.Tensor], format: str) -> Packed:
    """Have the back end arrange zeros, and then fill its arrays."""
    layout, record = layout_of(format), json.loads(format)
    backend = backends.for_device(str(stored[0].device))
    # This runs inside an operator, where torch may be lending from a graph's pool.
    on_host = backend.device == "cpu"
    with backend.active(), nullcontext() if on_host else backends.torch_bridge().outside_pools():
        zeros = Parts.allocated(layout.lines(), backend.xp.zeros)
        blank = QuantizedArray(zeros.from_lines(layout.ndim, layout.axis))
        packed = Packed.__new__(Packed)
        packed.rotated = is_rotated(record)
        packed._arrange(blank, record["looked_up"])
        if packed.arrangement != record["arrangement"]:
            raise ValueError(
                f"the graph's weights are arranged as {record['arrangement']}, but here they must "
                f"be {packed.arrangement}; export the model again on this machine and device"
            )
        for array, tensor in zip(packed.shuffled.buffers(), stored, strict=True):
            array[...] = real_array(tensor, "stored").view(array.dtype).reshape(array.shape)
    return packed


def _in_torchs_memory(array: Array) -> Array:
    return array.copy(order="K") if backends.tensor_under(array) is None else array


def _as_bytes(array: Array) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(
            np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
        )
    return torch.from_dlpack(array.ravel().view(np.uint8))


@lru_cache(maxsize=256)
def layout_of(format: str) -> Layout:
    return layout_from(json.loads(format))
