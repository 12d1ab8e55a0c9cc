"""A layer's weights, quantized after a rotation of their inputs. Stored data depends on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._common import FLOAT32, FLOAT64, Array, DType, Shape
from .._ops.inputs import is_torch_tensor
from .._scheme import Scheme
from .quantized import QuantizedArray
from .rotating import factors_of, hadamard, transformed

BLOCK = 64
# Bit i is set if value i of each block is negated. Without signs, a block's mean would pile up.
_NEGATED = 0x9E3779B97F4A7C15
_SIGNS = np.array([1.0 - 2 * (_NEGATED >> i & 1) for i in range(BLOCK)])
_FACTORS = {inverse: factors_of(_SIGNS, inverse) for inverse in (False, True)}


def rotate(x: Any, inverse: bool = False) -> Any:
    """Floats in an array or a tensor, along the last axis. A short last block stays as it is."""
    whole = x.shape[-1] - x.shape[-1] % BLOCK
    if whole < x.shape[-1]:
        result = x.clone() if is_torch_tensor(x) else x.copy()
        result[..., :whole] = rotate(x[..., :whole], inverse)
        return result
    if is_torch_tensor(x):
        return hadamard(x, BLOCK, signs=_SIGNS, inverse=inverse)
    return transformed(x, x.ndim - 1, *_FACTORS[inverse])


def rotated_importance(importance: Array) -> Array:
    """The diagonal of the rotated Hessian, if `importance` was all of it: each block's mean."""
    result = np.array(importance, FLOAT64)
    for start in range(0, result.shape[-1] - BLOCK + 1, BLOCK):
        block = result[..., start : start + BLOCK]
        block[...] = block.mean(-1, keepdims=True)
    return result


@dataclass(frozen=True, eq=False)
class Rotated:
    """`array` holds the weights rotated along its packed axis. Decoding undoes that."""

    array: QuantizedArray

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def scheme(self) -> Scheme:
        return self.array.scheme

    @property
    def device(self) -> str:
        return self.array.device

    @property
    def mT(self) -> Rotated:
        return Rotated(self.array.mT)

    def to_device(self, device: str) -> Rotated:
        return Rotated(self.array.to_device(device))

    def __getitem__(self, rows: Array) -> Array:
        """Rows of a matrix that is packed along them, decoded."""
        return Rotated(self.array[rows]).dequantize(dtype=FLOAT32)

    def dequantize(self, *, dtype: Any = None) -> Array:
        axis, values = self.array.axis, self.array.dequantize(dtype=FLOAT32)
        with self.array._backend.active():
            values = rotate(values.swapaxes(axis, -1), inverse=True).swapaxes(axis, -1)
            return values.astype(self.dtype if dtype is None else dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.to_device("cpu").dequantize(dtype=dtype)


LayerWeights = QuantizedArray | Rotated


def unwrapped(weights: Any) -> tuple[Any, bool]:
    """What is stored, and whether that is rotated."""
    return (weights.array, True) if isinstance(weights, Rotated) else (weights, False)


def wrapped(array: QuantizedArray, rotated: bool) -> LayerWeights:
    return Rotated(array) if rotated else array


def rotation_record(rotated: bool) -> dict[str, int]:
    """What files and state dicts add to the record of a layout."""
    return {"rotation": BLOCK} if rotated else {}


def is_rotated(record: dict[str, Any]) -> bool:
    if record.get("rotation", BLOCK) != BLOCK:
        raise ValueError(f"rotation is {record['rotation']!r}, but only {BLOCK} is defined")
    return "rotation" in record
