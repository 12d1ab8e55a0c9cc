"""How readers and writers describe a tensor without holding it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._array import QuantizedArray
from .._blocks import grid_shape, resolve_block
from .._common import FLOAT32, UINT32, Array, DType, Shape
from .._packing import word_count
from .._parts import Parts, axis_last
from .._scale_types import ScaleType
from .._scheme import Scheme

Pieces = dict[str, tuple[Shape, DType]]  # the shape and type of each stored tensor


class Layout(NamedTuple):
    """Everything about a quantized array but its bits."""

    scheme: Scheme
    shape: Shape
    axis: int
    block_shape: Shape
    dtype: DType

    @classmethod
    def of(cls, q: QuantizedArray) -> Layout:
        return cls(q.scheme, q.shape, q.axis, q.block_shape, q.dtype)

    @classmethod
    def in_rows(cls, scheme: Scheme, shape: Shape, dtype: DType) -> Layout:
        """Packed along the last axis."""
        axis = max(len(shape) - 1, 0)
        return cls(scheme, shape, axis, resolve_block(scheme.block, shape, axis), dtype)

    def in_lines(self, sizes: Shape) -> Shape:
        return tuple(sizes[i] for i in axis_last(len(sizes), self.axis)) if sizes else (1,)

    def pieces(self) -> Pieces:
        """By their fields in `Parts`, with the packed axis last."""
        scheme, shape = self.scheme, self.in_lines(self.shape)
        grid = grid_shape(shape, self.in_lines(self.block_shape))
        pieces = {
            "words": ((*shape[:-1], word_count(shape[-1], scheme._element.bits)), UINT32),
            "scale_bits": (grid, scheme._scale_type.storage),
        }
        if scheme.affine == "zero_point":
            pieces["affine"] = grid, scheme._element.code_dtype
        elif scheme.affine:
            pieces["affine"] = pieces["scale_bits"]
        if scheme.two_level:
            pieces["global_scale"] = (), FLOAT32
        return pieces

    @property
    def nbytes(self) -> int:
        return total_bytes(self.pieces())

    def assemble(self, stored: dict[str, Array]) -> QuantizedArray:
        """The array whose `pieces` have these bytes. A flaw in them is a ValueError."""
        shape = self.in_lines(self.shape)
        lines = Parts(
            self.scheme, shape, len(shape) - 1, self.in_lines(self.block_shape), self.dtype,
            **{
                field: np.asarray(stored[field], order="C").view(dtype).reshape(sizes)
                for field, (sizes, dtype) in self.pieces().items()
            },
        )  # fmt: skip
        if problem := flaw(lines):
            raise ValueError(f"{problem}; the file is corrupt")
        return QuantizedArray(lines.from_lines(len(self.shape), self.axis))


class Entry(NamedTuple):
    """A tensor that has been found or planned, but not read."""

    shape: Shape
    dtype: DType | None  # None if it cannot be read, in which case `read` raises
    read: Callable[[], Any]
    layout: Layout | None = None  # if it is quantized
    stored_as: str = ""  # the file's name for its format
    stored_bytes: int = 0
    problem: str = ""  # why it cannot be read
    ggml_blocks: Callable[[], Array] | None = None  # lets any GGUF type be copied to a GGUF file


def unreadable(source: object, name: str, problem: str, like: Entry) -> Entry:
    """An entry that raises when it is read, so that the other tensors still load."""

    def refuse() -> NoReturn:
        raise ValueError(f"{source}: tensor {name!r}: {problem}")

    return like._replace(dtype=None, read=refuse, layout=None, problem=problem)


def reader(
    source: object, name: str, layout: Layout, pieces: Callable[[], dict[str, Array]]
) -> Callable[[], QuantizedArray]:
    """An entry's `read`, whose errors name the file and the tensor."""

    def read() -> QuantizedArray:
        stored = pieces()
        try:
            return layout.assemble(stored)
        except ValueError as error:
            raise ValueError(f"{source}: tensor {name!r}: {error}") from None

    return read


def total_bytes(pieces: Pieces) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pieces.values())


def _largest(bits: Array, stored: ScaleType) -> Array:
    """The greatest magnitude, or NaN. Floats order like their bits, so nothing is widened."""
    sign = 1 << (8 * bits.itemsize - 1) if stored.name != "e8m0" else 0
    top = int(bits.max(initial=0)) & ~sign
    if sign:
        top = max(top, int(bits.view(f"i{bits.itemsize}").max(initial=0)))
    return stored.to_float(np.array(top, stored.storage))


def flaw(lines: Parts) -> str | None:
    """What is wrong with stored values that no checked `quantize` produces, if anything."""
    scheme, element, stored = lines.scheme, lines.scheme._element, lines.scheme._scale_type
    with np.errstate(all="ignore"):
        largest = _largest(lines.scale_bits, stored)
        if not np.isfinite(largest):
            return "a scale is NaN or infinite"
        if not stored.signed and lines.scale_bits.max(initial=0) > stored.largest_bits:
            return f"a scale is negative, which {stored.name} never is"
        outer = lines.global_scale
        if outer is not None and not (0 <= outer < np.inf and np.isfinite(largest * outer)):
            return f"the global scale {outer} is negative, or does not give finite scales"
        if lines.affine is not None and scheme.affine == "offset":
            if not np.isfinite(_largest(lines.affine, stored)):
                return "an offset is NaN or infinite"
        elif lines.affine is not None:
            least, most = element.code_range
            if lines.affine.min(initial=0) < least or lines.affine.max(initial=0) > most:
                return f"a zero point is outside {least} to {most}"
    used = lines.shape[-1] * element.bits % 32
    if used and (lines.words[..., -1] >> used).any():
        return "the bits after the end of a line are not zero"
    return None


def checked_lines(name: str, q: QuantizedArray) -> Parts:
    """The host parts that a writer stores, with the packed axis last."""
    lines = q.to_device("cpu")._operand.lines()
    if problem := flaw(lines):
        raise ValueError(
            f"arrays[{name!r}] cannot be saved: {problem}; quantize it with check_finite=True "
            "to find the value at fault"
        )
    return lines
