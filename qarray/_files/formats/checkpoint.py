"""What the safetensors formats share: each makes one weight out of several stored tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ..._common import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape, ceil_div
from ..._parts import Layout
from ..._scheme import Scheme
from ..entries import Entry, reader

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
INT8, UINT8, INT32 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int32)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)

Stored = Mapping[str, Entry]


class Weight:
    """One logical tensor while a format claims its stored tensors. A misfit is a ValueError."""

    def __init__(self, source: str, name: str, stored: Stored, config: dict[str, Any]) -> None:
        self.source, self.name, self.stored, self.config = source, name, stored, config
        self.module = name.removesuffix("weight")  # with its dot
        self.settings = table(config.get("quantization_config"))
        self.claimed: set[str] = set()

    def take(self, key: str, *dtypes: DType, shape: Shape | None = None, rank: int = 0) -> Entry:
        """The stored tensor `key`, which has one of `dtypes` and at least `rank` axes."""
        if key not in self.stored:
            raise ValueError(f"{key!r} is missing; load the model's whole folder, or get it again")
        entry = self.stored[key]
        if entry.dtype is None or (dtypes and entry.dtype not in dtypes):
            expected = " or ".join(dtype.name for dtype in dtypes) or "a known type"
            raise ValueError(f"{key!r} is {entry.stored_as}, but expected {expected}")
        if shape not in (None, entry.shape) or len(entry.shape) < rank:
            raise ValueError(f"{key!r} has shape {entry.shape}, but expected {shape or 'a matrix'}")
        self.claimed.add(key)
        return entry

    def scalar(self, key: str) -> Entry:
        entry = self.take(key, *FLOATS)
        if set(entry.shape) - {1}:
            raise ValueError(f"{key!r} has shape {entry.shape}, but expected one number")
        return entry

    def entry(
        self, stored_as: str, layout: Layout, pieces: Callable[[], dict[str, Array]]
    ) -> Entry:
        size = sum(self.stored[key].stored_bytes for key in self.claimed)
        read = reader(self.source, self.name, layout, pieces)
        return Entry(layout.shape, layout.dtype, read, layout, stored_as, size)

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.source}: tensor {self.name!r}: {message}", UserWarning, stacklevel=5)


def table(value: Any) -> dict[str, Any]:
    """A section of a config, which may be absent or null."""
    return value if isinstance(value, dict) else {}


def float_type(entry: Entry) -> DType:
    """What a weight decodes to: the type of its scales, unless they are single bytes."""
    return next((dtype for dtype in FLOATS if dtype == entry.dtype), BFLOAT16)


def block_edge(extent: int, count: int, declared: Iterable[Any]) -> int:
    """The size of `count` blocks along `extent`, or -1 for the whole of it.

    A partial last block makes the size ambiguous, so the sizes in the config come first.
    """
    fits = {n for n in declared if type(n) is int and n > 0 and ceil_div(extent, n) == count}
    even = count > 0 and extent % count == 0 and extent // count
    if count == 1 and even not in fits:
        return -1
    if even and (even in fits or not fits):
        return even
    if len(fits) == 1:
        return fits.pop()
    raise ValueError(
        f"{count} scales along {extent} values do not match a block size in config.json; "
        "keep the model's own config.json beside its weights"
    )


def _gathered(grid: Array, groups: Array) -> Array:
    from ..bits.loops import gather_columns

    bits = np.array(grid, order="C").view(f"u{grid.itemsize}")
    if bits.size and bits.min() == bits.max():  # as a symmetric model's zero points are
        return np.full((*grid.shape[:-1], len(groups)), bits.flat[0])
    rows = bits.reshape(-1, bits.shape[-1])
    gathered = np.empty((len(rows), len(groups)), bits.dtype)
    gather_columns(rows, groups.astype(np.uint32), gathered)
    return gathered


def grouped(
    weight: Weight,
    stored_as: str,
    layout: Layout,
    pieces: Callable[[], dict[str, Array]],
    groups: Array,
) -> Entry:
    """The entry of a matrix whose column k takes its scale from group `groups[k]`."""
    edge, columns = layout.block_shape[-1], layout.shape[-1]
    if np.array_equal(groups, np.arange(columns) // edge):
        return weight.entry(stored_as, layout, pieces)
    if not 0 <= groups.min() <= groups.max() < (count := ceil_div(columns, edge)):
        raise ValueError(f"g_idx names a group outside 0 to {count - 1}; the file is corrupt")
    old = layout.scheme
    scheme = Scheme(old.element, block=1, scale=old.scale, affine=old.affine)
    spread = Layout.in_rows(scheme, layout.shape, layout.dtype)

    def per_value() -> dict[str, Array]:
        weight.warn(
            "act-order scatters its groups, so each value gets its own scale and it takes "
            f"{spread.nbytes / layout.nbytes:.1f} times its size in the file; "
            "to shrink it, quantize its dequantize() again"
        )
        return {
            field: piece if field == "words" else _gathered(piece, groups)
            for field, piece in pieces().items()
        }

    return weight.entry(f"{stored_as}, act-order", spread, per_value)
