"""The HTML view and `explain`. Each reads a few values, however large the array is."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._array import QuantizedArray
from ._common import Shape, as_integer
from ._parts import Parts
from ._scheme import Scheme, element_of, scheme_name
from ._text import byte_size, html_table

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 4, 8
_SHADES = "#4c8dd640", "#e0913a40"  # translucent, to suit any background


def short_name(scheme: Scheme) -> str:
    """`scheme_name`, without spelling out a codebook."""
    name = scheme_name(scheme)
    if isinstance(scheme.element, str):
        return name
    return name.replace(repr(scheme.element), f"<codebook of {len(scheme.element)}>")


def _dimensions(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def _word_at(parts: Parts, index: Shape, word: int, q: QuantizedArray) -> tuple[Shape, int]:
    """The place and value of one word of the line through `index`."""
    place = (*index[: parts.axis], word, *index[parts.axis + 1 :])
    return place, int(q._backend.to_host(parts.words[tuple(slice(i, i + 1) for i in place)]).item())


def _facts(q: QuantizedArray) -> list[list[str]]:
    scheme, element = q.scheme, element_of(q.scheme)
    scales = f"{scheme.scale}, grid {_dimensions(q._operand.scale_bits.shape)}"
    if scheme.affine:
        scales += f", each with its {scheme.affine.replace('_', ' ')}"
    size = byte_size(q.nbytes) + (f", {q.bits_per_value:.3g} bits per value" if q.size else "")
    facts = [
        ["shape", f"{q.shape}, packed along axis {q.axis}"],
        ["element", f"{element.name}, {element.bits} bits, {element.bottom:g} to {element.top:g}"],
        ["block", _dimensions(q.block_shape)],
        ["scales", scales],
        ["size", size],
        ["decodes to", f"{q.dtype} on {q.device}"],
    ]
    if q._operand.global_scale is not None:
        facts.insert(4, ["global scale", f"{q._backend.to_host(q._operand.global_scale):.6g}"])
    return facts


def _word_layout(q: QuantizedArray) -> str:
    """The first word, highest bit on the left, with each field's number under it."""
    parts, bits = q._operand, element_of(q.scheme).bits
    digits = f"{_word_at(parts, (0,) * q.ndim, 0, q)[1]:032b}"
    fields = []
    for number in reversed(range(math.ceil(32 / bits))):
        used = number < (q.shape or (1,))[q.axis]
        text = digits[max(32 - (number + 1) * bits, 0) : 32 - number * bits]
        label = f"{number}{'…' * (len(text) < bits)}" if used else "pad"
        fields.append(
            f'<div style="text-align:center"><div style="padding:2px 5px;font-family:monospace;'
            f'background:{_SHADES[number % 2] if used else "#8882"}">{text}</div>'
            f'<div style="font-size:11px;opacity:.75">{label}</div></div>'
        )
    return f'<div style="display:flex;flex-wrap:wrap;gap:1px">{"".join(fields)}</div>'


def _preview(q: QuantizedArray) -> str:
    corner = (slice(_PREVIEW_ROWS), slice(_PREVIEW_COLUMNS))[2 - min(q.ndim, 2) :]
    window = q[(*[0] * (q.ndim - 2), *corner, ...)].to_device("cpu")
    height, width = (1, 1, *q.shape)[-2:]
    more = ["…"] * (width > _PREVIEW_COLUMNS)
    values = np.atleast_2d(window.dequantize()).astype(np.float64)
    rows = [[str(i), *(f"{v:.4g}" for v in row), *more] for i, row in enumerate(values)]
    header = ["", *map(str, range(values.shape[1])), *more]
    if height > _PREVIEW_ROWS:
        rows.append(["⋮", *[""] * (len(header) - 1)])
    return html_table([header, *rows], header=True)


def array_html(q: QuantizedArray) -> str:
    def section(title: str, body: str) -> str:
        return f'<div style="margin:8px 0 2px;opacity:.75">{html.escape(title)}</div>{body}'

    body = f"<b>QuantizedArray</b> {html.escape(short_name(q.scheme))}"
    body += html_table(_facts(q), header=False, align="left")
    if q.size:
        body += section("first word, bit 31 to bit 0, with its field numbers", _word_layout(q))
        body += section(f"values of [{'0, ' * (q.ndim - 2)}:, :]" if q.ndim > 2 else "values",
                        _preview(q))  # fmt: skip
    return f'<div style="font-size:13px;overflow-x:auto">{body}</div>'


@dataclass(frozen=True, repr=False)
class Explanation:
    """How one value decodes. It prints as the steps, from the stored word to the result."""

    index: Shape
    word_index: Shape
    words: tuple[int, ...]  # two if the field straddles them
    first_bit: int
    field: str
    code: int
    element_value: float
    block_index: Shape
    scale: float
    global_scale: float | None
    zero_point: int | None
    offset: float | None
    result: Any

    def _steps(self) -> list[list[str]]:
        def number(value: float) -> str:
            return str(np.float32(value))

        term, scale = number(self.element_value), number(self.scale)
        words = ", then ".join(f"0x{word:08x}" for word in self.words)
        last_bit = self.first_bit + len(self.field) - 1
        steps = [
            ["index", str(list(self.index))],
            ["word", f"words{list(self.word_index)} = {words}"],
            ["field", f"bits {self.first_bit} to {last_bit} = {self.field}"],
            ["code", f"{self.code}, which stands for {term}"],
            ["scale", f"scales{list(self.block_index)} = {scale}"],
        ]
        if self.global_scale is not None:
            steps.append(["global scale", number(self.global_scale)])
            scale = f"({scale} * {number(self.global_scale)})"
        if self.zero_point is not None:
            steps.append(["zero point", str(self.zero_point)])
            term = f"({term} - {self.zero_point})"
        if self.offset is not None:
            steps.append(["offset", number(self.offset)])
            scale += f" + {number(self.offset)}"
        return [*steps, ["result", f"{term} * {scale} = {self.result!s} in {self.result.dtype}"]]

    def __repr__(self) -> str:
        return "\n".join(f"{name:<14}{text}" for name, text in self._steps())

    def _repr_html_(self) -> str:
        return html_table(self._steps(), header=False, align="left")


def explain(q: QuantizedArray, index: Any) -> Explanation:
    given = index if isinstance(index, tuple | list) else (index,)
    index = tuple(as_integer(i, "each item of index") for i in given)
    if len(index) != q.ndim:
        raise IndexError(f"index {index} must have one integer for each axis of shape {q.shape}")
    one = q[(*index, ...)].to_device("cpu")
    index = tuple(i % extent for i, extent in zip(index, q.shape, strict=True))
    parts, element = q._operand, element_of(q.scheme)
    word, shift = divmod((index or (0,))[q.axis] * element.bits, 32)
    found = [_word_at(parts, index, word + i, q) for i in range(1 + (shift + element.bits > 32))]
    field = int(one.words[0])

    def scalar(value: Any) -> Any:
        return None if value is None else value.item()

    return Explanation(
        index=index,
        word_index=found[0][0],
        words=tuple(value for _, value in found),
        first_bit=shift,
        field=f"{field:0{element.bits}b}",
        code=int(one.codes()),
        element_value=float(element.table[field]),
        block_index=tuple(i // edge for i, edge in zip(index, q.block_shape, strict=True)),
        scale=scalar(one.scales),
        global_scale=scalar(one.global_scale),
        zero_point=scalar(one.zero_points),
        offset=scalar(one.offsets),
        result=one.dequantize()[()],
    )
