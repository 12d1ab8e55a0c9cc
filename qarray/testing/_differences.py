"""`diff` and `assert_quantized`: where two quantized arrays differ, and whether it matters."""

from __future__ import annotations

import html
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._array import QuantizedArray, quantize
from .._common import FLOAT32, Array
from .._display import brief_name
from .._float_mode import keeps_subnormals
from .._ops.inputs import host_array
from .._parts import Parts
from .._scheme.blocks import spread
from .._scheme.elements import Element
from .._text import html_table, text_table
from ._exact import Decoded, decoded, on_host

_MOST_SHOWN = 4  # differences of each kind
# Multiplying by a reciprocal, or by two scales in turn, moves a quotient by a few last places.
_TIE_WIDTH = 2.0**-21


@dataclass(frozen=True, repr=False, eq=False)
class Diff:
    """What `diff` found. It prints as a summary, with the first few differences of each kind.

    Attributes
    ----------
    codes, scales, global_scales
        How many values, blocks and global blocks differ. A zero point or an offset counts with
        its scale.
    ties
        How many of those codes have `x` halfway between them, or None without `x`.
    where
        An ``[n, ndim]`` array of the differing codes' indices for each cause: ``"scale"`` in a
        block whose scaling differs, ``"same value"`` as for 0 and -0, ``"tie"`` and ``"other"``.
    """

    codes: int
    scales: int
    global_scales: int
    ties: int | None
    where: dict[str, Array]
    _summary: list[str] = field(default_factory=list)
    _tables: list[list[list[str]]] = field(default_factory=list)

    @property
    def equal(self) -> bool:
        """Whether every bit agrees."""
        return not (self.codes or self.scales or self.global_scales)

    def __bool__(self) -> bool:
        raise TypeError("a Diff is neither true nor false; use its `equal`")

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self._summary), *map(text_table, self._tables)])

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(html.escape, self._summary))
        tables = "".join(html_table(rows, header=True) for rows in self._tables)
        return f'<div style="font-size:13px;overflow-x:auto">{summary}{tables}</div>'


@keeps_subnormals
def diff(q1: QuantizedArray, q2: QuantizedArray, x: Any = None) -> Diff:
    """Compare the bits of two arrays of one shape and format, on any devices.

    Parameters
    ----------
    x
        What both were quantized from. It tells ties from mistakes, to float32's rounding.

    Examples
    --------
    >>> import qarray as qa
    >>> x = [-8.0, 0.5, 2.2]
    >>> d = diff(qa.quantize(x, "q4_0"), qa.from_codes([-8, 1, 3], 1.0, "q4_0"), x)
    >>> d.equal, d.codes, d.scales, d.ties, d.where["other"].tolist()
    (False, 2, 0, 1, [[2]])
    """
    first, second = _comparable(q1, q2)
    if x is not None:
        x = host_array(x, "x")
        if x.shape != q1.shape:
            raise ValueError(
                f"x has shape {x.shape} and q1 has {q1.shape}; pass what it was made from"
            )
        x = np.atleast_1d(x).astype(FLOAT32)
    one, two = decoded(q1), decoded(q2)
    blocks = _unequal(first, second, ("scale_bits", "affine"), first.layout.grid)
    outer = _unequal(first, second, ("global_scale", "global_offset"), first.layout.global_grid)
    rescaled = spread(blocks, first.shape, first.block_shape)
    rescaled |= spread(outer, first.shape, first.layout.levels[0]) if outer.ndim else outer

    left, where = one.fields != two.fields, {}
    table = first.element.table
    with np.errstate(all="ignore"):
        causes = {
            "scale": rescaled,
            "same value": (table[one.fields] == table[two.fields]) | (one.scaling.scale == 0),
            "tie": x is not None and _are_ties(x, one, two, first.element),
            "other": True,
        }
    for cause, applies in causes.items():
        where[cause], left = np.argwhere(left & applies), left & np.logical_not(applies)

    counts = sum(map(len, where.values())), int(blocks.sum()), int(outer.sum())
    tables = [_codes_table(where, one, two, x, first.element), *_term_tables(first, second)]
    ties = None if x is None else len(where["tie"])
    summary = _summary(first, counts, where, x is not None)
    return Diff(*counts, ties, where, summary, [rows for rows in tables if len(rows) > 1])


def assert_quantized(q: QuantizedArray, x: Any, **options: Any) -> None:
    """Raise an AssertionError unless `q` is ``qarray.quantize(x, q.scheme, **options)``.

    Every scale, zero point, offset and global scale must have the same bits, and so must every
    code but at a tie, where `x` lies halfway between two. `axis` defaults to `q`'s.

    Examples
    --------
    >>> import qarray as qa
    >>> x = [-8.0, 0.5, 2.2]
    >>> assert_quantized(qa.from_codes([-8, 1, 2], 1.0, "q4_0"), x)  # we round 0.5 to 0
    """
    __tracebackhide__ = True  # pytest then points at the caller
    _check_quantized("q", q)
    x = host_array(x, "x")
    if x.shape != q.shape:
        raise AssertionError(f"q has shape {q.shape}, but x has shape {x.shape}")
    found = diff(q, quantize(x, q.scheme, **{"axis": q.axis, **options}), x)
    if found.codes != found.ties or found.scales or found.global_scales:
        raise AssertionError(f"q, shown as q1, is not x quantized, shown as q2\n{found!r}")


def _check_quantized(argument: str, q: Any) -> None:
    if not isinstance(q, QuantizedArray):
        raise TypeError(
            f"{argument} must be a QuantizedArray, not {type(q).__name__}; wrap a kernel's "
            "output with from_codes(), from_words() or qarray.interop.torch.from_torch()"
        )


def _comparable(q1: QuantizedArray, q2: QuantizedArray) -> tuple[Parts, Parts]:
    def form(parts: Parts) -> tuple[Any, ...]:
        blocks = [tuple(map(min, block, parts.shape)) for block in parts.layout.levels]
        scheme = parts.scheme
        outer = scheme.two_level, scheme.global_type
        return parts.element, scheme.scale, scheme.affine, outer, blocks

    _check_quantized("q1", q1)
    _check_quantized("q2", q2)
    first, second = on_host(q1)._operand, on_host(q2)._operand
    if q1.shape != q2.shape or form(first) != form(second):
        one, two = (
            f"{brief_name(q.scheme)} of shape {q.shape} in blocks of {q.block_shape}"
            for q in (q1, q2)
        )
        raise ValueError(
            f"q1 is {one}, but q2 is {two}, so their bits mean different things; "
            "compare their dequantize() instead"
        )
    return first, second


def _differing(first: Parts, second: Parts, name: str) -> Array:
    one, two = getattr(first, name), getattr(second, name)
    return np.asarray(one.view(f"u{one.itemsize}") != two.view(f"u{two.itemsize}"))


def _unequal(first: Parts, second: Parts, names: tuple[str, ...], grid: tuple[int, ...]) -> Array:
    found = np.zeros(grid, bool)
    for name in first.arrays().keys() & names:
        found |= _differing(first, second, name)
    return found


def _are_ties(x: Array, one: Decoded, two: Decoded, element: Element) -> Array:
    scale, zero_point, offset = one.scaling
    levels = [element.table[each.fields].astype(np.float64) for each in (one, two)]
    neighbours = np.abs(np.subtract(*map(element.levels.searchsorted, levels))) == 1
    middle = (levels[0] + levels[1]) / 2 - (0 if zero_point is None else zero_point)
    wanted = x.astype(np.float64) - (0 if offset is None else offset)
    return neighbours & (np.abs(wanted - middle * scale) <= _TIE_WIDTH * np.abs(wanted))


def _summary(
    parts: Parts, counts: tuple[int, int, int], where: dict[str, Array], has_x: bool
) -> list[str]:
    codes, scales, outer = counts
    what = f"{brief_name(parts.layout.with_true_block().scheme)}, shape {parts.shape}"
    if not any(counts):
        return [f"equal in every bit: {what}"]
    line = f"{codes:,} of {parts.size:,} codes and {scales:,} of {parts.scale_bits.size:,} scales"
    if parts.global_scale is not None and outer:
        line += f", and {outer:,} of {parts.global_scale.size:,} global scales,"
    wording = {
        "scale": "under another scale",
        "same value": "for the same value, as 0 and -0 are",
        "tie": "at a tie, where either is as near to x",
        "other": "for no such reason" if has_x else "otherwise; pass x to find the ties among them",
    }
    causes = [f"  {len(at):,} {wording[cause]}" for cause, at in where.items() if len(at)]
    return [f"{line} differ: {what}", *causes]


def _codes_table(
    where: dict[str, Array], one: Decoded, two: Decoded, x: Array | None, element: Element
) -> list[list[str]]:
    given = {"q1": one.values, "q2": two.values} | ({} if x is None else {"x": x})
    rows = [["index", "q1's code", "q2's code", *given, "cause"]]
    for cause in reversed(where):  # the gravest first
        for index in where[cause][:_MOST_SHOWN].tolist():
            codes = [f"{each.fields[*index]:0{element.bits}b}" for each in (one, two)]
            rows.append([str(index), *codes, *(str(v[*index]) for v in given.values()), cause])
    return rows


def _term_tables(first: Parts, second: Parts) -> list[list[list[str]]]:
    affine, tables = first.scheme.affine, []
    titles = {"scale_bits": "scales", "affine": f"{affine}s"}
    for name in [*first.arrays()][1:]:
        terms = [getattr(parts, name) for parts in (first, second)]
        if name == "scale_bits" or (name, affine) == ("affine", "offset"):
            terms = [first.scale_type.to_float(bits) for bits in terms]
        places = np.argwhere(_differing(first, second, name))[:_MOST_SHOWN].tolist()
        rows = [[str(at), *(str(term[tuple(at)]) for term in terms)] for at in places]
        tables.append([[titles.get(name, name), "q1", "q2"], *rows])
    return tables
