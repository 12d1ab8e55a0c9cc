"""`quantize`: validation, allocation and the reporting of bad values, for every back end."""

from __future__ import annotations

import math
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._common import BFLOAT16, FLOAT16, FLOAT32, UINT32, Array, DType, Shape, unknown_name
from .._ops.inputs import first_where, real_array
from .._ops.supplied import (
    WIDER_SCALE,
    affine_terms,
    check_levels,
    checked_global_scale,
    checked_importance,
    stored_bits,
)
from .._parts import Layout, Parts, axis_last
from .._parts.packing import word_count
from .._scheme import Scheme, as_scheme, element_of, rules, scale_type_of, scheme_name
from .._scheme.blocks import check_axis, grid_shape, resolve_block
from .._scheme.rules import Method, Rule, auto_method, make_rule
from ..backends.protocol import Backend, Shortcuts
from .quantized import QuantizedArray

METHODS = ("auto", "peak", "ceil", "search")
MOST_SHORTCUTS = 1024

_shortcuts: dict[Any, tuple[Any, Rule]] = {}  # see `Shortcuts`


class _Plan(NamedTuple):
    """The result's geometry with the packed axis last, and the rule when nothing is supplied."""

    axis: int
    shape: Shape
    block_shape: Shape
    words: Shape
    grid: Shape
    dtype: DType
    rule: Rule


@lru_cache(maxsize=1024)
def _plan(scheme: Scheme, shape: Shape, source: DType, axis: int, method: str) -> _Plan:
    axis = check_axis(axis, len(shape))
    block = resolve_block(scheme.block, shape, axis) or (1,)
    shape = shape or (1,)
    order = axis_last(len(shape), axis)
    shape, block = tuple(shape[i] for i in order), tuple(block[i] for i in order)
    words = (*shape[:-1], word_count(shape[-1], element_of(scheme).bits))
    dtype = next((half for half in (FLOAT16, BFLOAT16) if source.type is half.type), FLOAT32)
    chosen: Any = auto_method(scheme) if method == "auto" else method
    rule = make_rule(scheme, chosen, dtype, False, False, math.prod(block))
    return _Plan(axis, shape, block, words, grid_shape(shape, block), dtype, rule)


def quantize(
    x: Any,
    scheme: Scheme | str,
    *,
    axis: int = -1,
    method: str = "auto",
    importance: Any = None,
    scales: Any = None,
    global_scale: Any = None,
    zero_points: Any = None,
    offsets: Any = None,
    check_finite: bool = True,
) -> QuantizedArray:
    """Encode each value of `x` as the code nearest to it under its block's stored scale.

    Parameters
    ----------
    x
        Real numbers of any rank, layout and dtype: an array, a list or a CPU torch tensor.
    scheme
        A `Scheme` or the name of one of `presets`.
    axis
        The axis to pack along, which is also the one that an integer `block` runs along.
    method
        ``"peak"`` maps each block's peak to the end of the element's range, with the scale
        rounded to nearest. ``"ceil"`` takes the smallest stored scale that clips nothing.
        ``"search"`` tries a fixed list of scales and keeps the one of least squared error.
        ``"auto"`` is ``"search"`` for the `iq4_nl` and `cb4` elements and with `importance`,
        ``"ceil"`` for integers of 6 bits or more under e4m3, ue4m3 or bfloat16 scales, and
        ``"peak"`` otherwise.
    importance
        Weights for the search's squared errors, not negative and broadcastable to `x`: for a
        linear layer, the mean square of each input column's activations.
    scales, global_scale, zero_points, offsets
        Use these instead of choosing. Each is a scalar or has the grid's shape. Scales and
        offsets are rounded to the scale type first. `global_scale` may come alone.
    check_finite
        If false, a block that would have raised an error decodes to NaN instead, nothing
        warns, and a GPU is not waited for.

    Raises
    ------
    ValueError
        For NaN or infinity, a scale above its type's range, or negative input to an unsigned
        element that is not affine.

    Examples
    --------
    >>> q = quantize([[0.5, -1.0, 0.26, 0.0]], "q4_0")
    >>> q.codes(), q.scales
    (array([[ 4, -8,  2,  0]], dtype=int8), array([[0.125]], dtype=float32))
    """
    kind = None
    chooses = scales is None and global_scale is None and zero_points is None and offsets is None
    if chooses and importance is None and type(x) is np.ndarray and type(axis) is int:
        kind = (backends.host(), scheme, method, axis, x.shape, x.strides, x.dtype)
        try:
            shortcut = _shortcuts.get(kind)
        except TypeError:  # an unhashable argument, which gets its own error below
            shortcut = None
        if shortcut:
            parts, flags = shortcut[0](x)
            if check_finite and flags != rules.HELD:
                _report(flags, x, parts.scheme, shortcut[1])
            return QuantizedArray(parts)

    scheme, x = as_scheme(scheme), real_array(x, "x")
    if not isinstance(method, str) or method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if importance is not None:
        if method not in ("auto", "search") or scales is not None:
            fixed = "scales" if scales is not None else f"method={method!r}"
            raise ValueError(
                f"importance only guides a search, but {fixed} rules one out; drop one"
            )
        method, importance = "search", checked_importance(importance, x.shape)
    if type(axis) is not int:
        axis = check_axis(axis, x.ndim)
    axis, shape, block_shape, words, grid, dtype, rule = _plan(
        scheme, x.shape, x.dtype, axis, method
    )
    backend = backends.for_array(x)
    parts = Parts(
        Layout(scheme, shape, len(shape) - 1, block_shape, dtype),
        backend.empty(words, UINT32), backend.empty(grid, scale_type_of(scheme).storage),
    )  # fmt: skip
    if scheme.affine:
        zero_point = scheme.affine == "zero_point"
        storage = element_of(scheme).code_dtype if zero_point else scale_type_of(scheme).storage
        parts.affine = backend.empty(grid, storage)
    if scheme.two_level:
        parts.global_scale = backend.empty((), FLOAT32)
    if not chooses:
        rule = _supply(
            backend, parts, rule.method, x, axis, scales, global_scale, zero_points, offsets
        )

    if x.size:
        if importance is not None:
            importance = backend.from_host(np.ascontiguousarray(_as_lines(importance, axis)))
            importance = backend.xp.broadcast_to(importance, shape)
        flags = backend.quantize(_as_lines(x, axis), parts, rule, check_finite, importance)
        if check_finite and flags != rules.HELD:
            _report(flags, x, scheme, rule)
        if kind and (x.ndim, axis) == (2, 1) and isinstance(backend, Shortcuts):
            if len(_shortcuts) >= MOST_SHORTCUTS:
                _shortcuts.clear()
            if quantizer := backend.quantizer_for(x, parts, rule):
                _shortcuts[kind] = quantizer, rule
    elif scheme.two_level and not rule.global_given:
        parts.global_scale = backend.from_host(np.ones((), FLOAT32))
    return QuantizedArray(parts.from_lines(x.ndim, axis))


def _as_lines(array: Array, axis: int) -> Array:
    if axis == array.ndim - 1:
        return array
    return array.transpose(axis_last(array.ndim, axis)) if array.ndim else array.reshape(1)


def _supply(
    backend: Backend,
    parts: Parts,
    method: Method,
    x: Array,
    axis: int,
    scales: Any,
    global_scale: Any,
    zero_points: Any,
    offsets: Any,
) -> Rule:
    """Put what the caller supplied into `parts`, and return the rule that keeps it there."""
    scheme, grid = parts.scheme, parts.from_lines(x.ndim, axis).scale_bits.shape
    check_levels(scheme, scales, global_scale, zero_points, offsets)

    def lines(array: Array) -> Array:
        return backend.from_host(_as_lines(array, axis).copy(order="C"))

    if global_scale is not None:
        checked = checked_global_scale(global_scale, may_be_zero=scales is not None)
        parts.global_scale = backend.from_host(checked)
    if scales is not None:
        method = "given"
        parts.scale_bits = lines(stored_bits(scales, grid, scheme, "scales", exact=False))
    affine = affine_terms(zero_points, offsets, grid, scheme, exact=False)
    if affine is not None:
        parts.affine = lines(affine)
    given = (global_scale is not None, affine is not None)
    return make_rule(scheme, method, parts.dtype, *given, math.prod(parts.block_shape))


def _report(flags: int, x: Array, scheme: Scheme, rule: Rule) -> None:
    name, stored = scheme_name(scheme), scale_type_of(scheme)
    if flags & rules.NON_FINITE:
        index, value = first_where(x, lambda values: ~np.isfinite(values))
        raise ValueError(
            f"x holds {value} at index {index}, which is not a finite float32; replace it, "
            "or pass check_finite=False to have its block decode to NaN"
        )
    if flags & rules.NEGATIVE:
        index, value = first_where(x, lambda values: values < 0)
        raise ValueError(
            f"x holds {value} at index {index}, but {scheme.element} has no negative values; "
            "use a signed element, affine='zero_point' or affine='offset'"
        )
    if flags & rules.OVERFLOW:
        if rule.method == "given":
            raise ValueError(
                f"under the given scales, x does not decode to finite values in {name}; "
                "pass smaller scales, or leave them out"
            )
        if rule.global_given:
            advice = "pass a larger global_scale, or leave it out"
        elif scheme.two_level or scheme.affine == "offset":
            advice = "use a wider scale type, such as scale='float32'"
        else:
            advice = WIDER_SCALE
        term = "a scale or an offset" if scheme.affine == "offset" else "a scale"
        raise ValueError(
            f"x is too large for {name}: it needs {term} above {stored.largest:g}, "
            f"the largest {stored.name}; {advice}"
        )
    if flags & rules.UNDERFLOW and not flags & rules.HELD:
        warnings.warn(
            f"even the largest scale underflows {stored.name} in {name}, so most or all of x "
            f"is lost; {WIDER_SCALE}",
            RuntimeWarning,
            stacklevel=3,
        )
