"""How readers and writers describe a tensor without holding it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._array import QuantizedArray
from .._common import Array, DType, Shape
from .._parts import Layout, Parts
from .._parts.validation import flaw


def layout_of(q: QuantizedArray) -> Layout:
    return q._operand.layout.with_true_block()


def assembled(layout: Layout, stored: dict[str, Array]) -> QuantizedArray:
    """The array whose `Layout.pieces` have these bytes. A flaw in them is a ValueError."""
    pieces = {
        field: np.asarray(stored[field], order="C").view(dtype).reshape(shape)
        for field, (shape, dtype) in layout.pieces().items()
    }
    lines = Parts(layout.lines(), **pieces)
    if problem := flaw(lines):
        raise ValueError(f"{problem}; the file is corrupt")
    return QuantizedArray(lines.from_lines(layout.ndim, layout.axis))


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
            return assembled(layout, stored)
        except ValueError as error:
            raise ValueError(f"{source}: tensor {name!r}: {error}") from None

    return read


def checked_lines(name: str, q: QuantizedArray) -> Parts:
    """The host parts that a writer stores, with the packed axis last."""
    lines = q.to_device("cpu")._operand.lines()
    if problem := flaw(lines):
        raise ValueError(
            f"arrays[{name!r}] cannot be saved: {problem}; quantize it with check_finite=True "
            "to find the value at fault"
        )
    return lines
