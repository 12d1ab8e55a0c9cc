"""`Weights`: a layer's quantized matrix or stack, ready for its device's kernels."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ... import __version__, backends
from ..._array import PreshuffledMatrix, QuantizedArray, preshuffle
from ..._common import Array, DType
from ..._ops.inputs import OUTPUT_DTYPES, real_array
from ..._ops.operand import Oriented
from ..._parts import Layout, Parts
from ..._scheme import Scheme
from ..._scheme.scheme import stored_fields
from ...backends.protocol import Shuffled, Unshuffled

NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, n): d for n, d in OUTPUT_DTYPES.items()}


class LayerWeight(PreshuffledMatrix):
    """A layer's `weight`. Models cast to ``layer.weight.dtype``, so this one is torch's."""

    __slots__ = ("dtype",)
    dtype: Any


class Weights:
    """Like a Parameter, it is shared by tied layers, and changed in place by moving and loading.

    A graph takes only tensors and constants. There it is `stored`, the bytes of the back end's
    arrays on their own memory, and `format`, which describes them. `find` is the way back.
    """

    def __init__(
        self, array: QuantizedArray, dtype: torch.dtype | None = None, looked_up: bool = False
    ) -> None:
        self.dtype = dtype or getattr(torch, array.dtype.name)
        self.looked_up = looked_up  # whether an embedding reads its rows
        self.hold(array)

    def hold(self, array: QuantizedArray) -> None:
        self.scheme, self.shape, self.device = array.scheme, array.shape, array.device
        self.on_host = array.device == "cpu"
        self.transposed: PreshuffledMatrix | QuantizedArray
        if self.looked_up and not self.on_host:  # a GPU's tiles cannot be read by rows
            self.shuffled: Shuffled = Unshuffled(array._backend, array._operand)
            self.transposed = array.mT
        else:
            self.transposed = preshuffle(array).mT
            self.shuffled = self.transposed._operand.weights
        self.plans: dict[Any, Any] = {}
        self._show()
        _held.pop(getattr(self, "_key", None), None)
        self.format = _described(array._operand.layout, self.shuffled, self.looked_up)
        with torch.inference_mode(False), self.shuffled.backend.active():
            self.stored = [_as_bytes(each) for each in _arrays_of(self.shuffled)]
        self._key = _key(self.stored, self.format)
        _held[self._key] = self

    def _show(self) -> None:
        self.matrix = LayerWeight(Oriented(self.shuffled, False))
        self.matrix.dtype = self.dtype

    def array(self) -> QuantizedArray:
        return QuantizedArray(self.shuffled.plain())

    def rows(self, indices: Array) -> QuantizedArray:
        """The rows of a matrix at a host vector of positions, which are in range."""
        if hasattr(self.shuffled, "lines_at"):
            return QuantizedArray(self.shuffled.lines_at(indices))
        return self.array()[indices]

    def become(self, like: torch.Tensor) -> None:
        """Move to a tensor's device and take its dtype. The bits stay as they are."""
        if like.device.type not in ("cpu", "cuda"):
            raise ValueError(f"quantized layers run on 'cpu' or 'cuda', not on '{like.device}'")
        if str(like.device) != self.device:
            self.hold(self.array().to_device(str(like.device)))
        if like.dtype in NUMPY_DTYPES:
            self.dtype = like.dtype
            self._show()

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.array(), self.dtype, self.looked_up)


_held: weakref.WeakValueDictionary[Any, Weights] = weakref.WeakValueDictionary()
_rebuilt: dict[Any, Weights] = {}  # for graphs that came from a file, while their tensors live


def _key(stored: Sequence[torch.Tensor], format: str) -> tuple[Any, ...]:
    return format, *map(torch.Tensor.data_ptr, stored)


def find(stored: Sequence[torch.Tensor], format: str) -> Weights:
    """The weights that a graph's arguments stand for."""
    key = _key(stored, format)
    weights = _held.get(key) or _rebuilt.get(key)
    if weights is None:
        weights = _rebuilt[key] = _rebuild(stored, format)
        for tensor in stored:
            weakref.finalize(tensor.untyped_storage(), _rebuilt.pop, key, None)
    return weights


def _rebuild(stored: Sequence[torch.Tensor], format: str) -> Weights:
    """Have the back end arrange zeros, and then fill its arrays."""
    layout, record = layout_of(format), json.loads(format)
    backend = backends.for_device(str(stored[0].device))
    with backend.active():
        zeros = Parts.allocated(layout.lines(), backend.xp.zeros)
        blank = QuantizedArray(zeros.from_lines(layout.ndim, layout.axis))
        weights = Weights(blank, looked_up=record["looked_up"])
        if (ours := _arrangement(weights.shuffled)) != record["arrangement"]:
            raise ValueError(
                f"the graph's weights are arranged as {record['arrangement']}, but here they must "
                f"be {ours}; export the model again on this machine and device"
            )
        for array, tensor in zip(_arrays_of(weights.shuffled), stored, strict=True):
            array[...] = real_array(tensor, "stored").view(array.dtype).reshape(array.shape)
    return weights


def _arrays_of(shuffled: Shuffled) -> list[Array]:
    arrays: list[Array] = []
    for value in vars(shuffled).values():
        if isinstance(value, Parts):
            arrays += value.arrays().values()
        elif isinstance(value, shuffled.backend.xp.ndarray):
            arrays.append(value)
    return arrays


def _as_bytes(array: Array) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(
            np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
        )
    return torch.from_dlpack(array.ravel().view(np.uint8))


def _arrangement(shuffled: Shuffled) -> str:
    width = f" of {shuffled.isa.panel_width}" if hasattr(shuffled, "isa") else ""
    return f"qarray {__version__}'s {type(shuffled).__name__}{width}"


def scheme_record(scheme: Scheme) -> dict[str, Any]:
    return {field: getattr(scheme, field) for field in stored_fields(2)}


def _described(layout: Layout, shuffled: Shuffled, looked_up: bool) -> str:
    fields = layout._asdict() | {"scheme": scheme_record(layout.scheme), "dtype": layout.dtype.name}
    arrangement = _arrangement(shuffled)
    return json.dumps({"layout": fields, "looked_up": looked_up, "arrangement": arrangement})


@lru_cache(maxsize=256)
def layout_of(format: str) -> Layout:
    fields = json.loads(format)["layout"]
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    scheme, dtype = Scheme(**fields.pop("scheme")), OUTPUT_DTYPES[fields.pop("dtype")]
    return Layout(scheme=scheme, dtype=dtype, **fields)
