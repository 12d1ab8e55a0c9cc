"""Attention: validation and planning, for every back end."""

from __future__ import annotations

import math
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._common import FLOAT32, FLOAT64, KERNEL_DTYPES, Array, Shape
from .._parts import Layout, Parts
from ..backends.protocol import ANY_LENGTH, AttentionProblem, Backend, Dense
from .attention_by_products import attend_by_products
from .inputs import check_same_device
from .operand import backend_of
from .plans import planned

_MASK_DTYPES = {np.dtype(bool), FLOAT64, *KERNEL_DTYPES}


def attention(query: Array, keys: Any, values: Any, scale: Any, mask: Any, causal: bool) -> Array:
    """`keys` and `values` are `Parts` or dense."""
    backend = backend_of(query)
    if query.ndim < 3 or len(keys.shape) < 3 or len(values.shape) < 3:
        _check_ranks(query, keys, values)
    key: tuple[Any, ...] = "attention", backend, query.shape, query.strides[-1], query.dtype, causal
    key += _key(keys), _key(values), None if mask is None else mask.dtype
    shape, run = planned(key, _plan, backend, query, keys, values, mask, causal)
    if (length := keys.shape[-2]) != values.shape[-2] or length >= ANY_LENGTH:
        raise ValueError(
            f"keys has length {length} and values has {values.shape[-2]}, along the axis before "
            "the last; they must be equal, and below 2**31"
        )
    if mask is not None:
        mask = _checked_mask(backend, mask, (*shape[:-1], length))
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1] or 1)
    elif isinstance(scale, bool) or not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, or None for 1/√width, not {scale!r}")
    if run is None or not length:
        with backend.active():
            return backend.xp.zeros(shape, FLOAT32)
    out = backend.empty(shape, FLOAT32)
    run(query, keys, values, mask, float(scale), out)
    return out


def _of_any_length(shape: Shape) -> Shape:
    return (*shape[:-2], ANY_LENGTH, shape[-1])


def _described(stack: Any) -> Dense | Layout:
    if type(stack) is not Parts:
        return Dense(_of_any_length(stack.shape), stack.strides[-1:], stack.dtype)
    layout, length = stack.layout, stack.shape[-2]

    def edges(block: Shape) -> Shape:
        return _of_any_length(block) if 1 < block[-2] == length else block

    return layout.rearranged(_of_any_length(layout.shape), layout.axis, edges)


def _key(stack: Any) -> Any:
    """What `_described` gives, and quicker for the usual cache."""
    if type(stack) is Parts:
        scheme, shape, axis, block, _, outer = stack.layout
        if block[-2] == 1 and (outer is None or outer[-2] == 1):
            return backend_of(stack), scheme, shape[:-2], shape[-1], axis, block, outer
    return backend_of(stack), _described(stack)


def _check_ranks(*arrays: Any) -> None:
    axes = {"query": "heads, queries", "keys": "kv_heads, length", "values": "kv_heads, length"}
    for (name, spelled), array in zip(axes.items(), arrays, strict=True):
        if len(array.shape) < 3:
            raise ValueError(
                f"{name} has shape {array.shape}, but must be [..., {spelled}, width]; "
                f"for one head, pass {name}[None]"
            )


def _plan(
    backend: Backend, query: Array, keys: Any, values: Any, mask: Any, causal: bool
) -> tuple[Shape, Any]:
    """The result's shape, and what fills it, unless it is empty."""
    check_same_device(backend, backend_of(keys), "query and keys")
    check_same_device(backend, backend_of(values), "query and values")
    shapes = f"query has shape {query.shape}, keys {keys.shape} and values {values.shape}"
    (heads, _, depth), kv_heads = query.shape[-3:], keys.shape[-3]
    if keys.shape[-1] != depth:
        raise ValueError(f"keys must be as wide as query, which is {depth}: {shapes}")
    if values.shape[-3] != kv_heads:
        raise ValueError(f"values must have as many heads as keys, which has {kv_heads}: {shapes}")
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"the {kv_heads} heads of keys must divide the {heads} of query: {shapes}")
    if not depth:
        raise ValueError(f"query and keys must have a width of 1 or more: {shapes}")
    try:
        batch = np.broadcast_shapes(*(array.shape[:-3] for array in (query, keys, values)))
    except ValueError:
        raise ValueError(f"the axes before the heads do not broadcast: {shapes}") from None
    if mask is not None and mask.dtype not in _MASK_DTYPES:
        raise TypeError(
            f"mask has dtype {mask.dtype}, but must be boolean (True attends) or floats to add; "
            "for zeros and ones, pass mask.astype(bool)"
        )
    shape = (*batch, *query.shape[-3:-1], values.shape[-1])
    if 0 in shape:
        return shape, None
    asked, kind = Dense(query.shape, query.strides[-1:], query.dtype), getattr(mask, "dtype", None)
    problem = AttentionProblem(batch, asked, _described(keys), _described(values), kind, causal)
    fused = backend.plan_attention(problem)
    if fused is None and (query.dtype not in KERNEL_DTYPES or query.strides[-1] != query.itemsize):
        staged = problem._replace(query=Dense(query.shape, (FLOAT32.itemsize,), FLOAT32))
        if fused := backend.plan_attention(staged):
            return shape, partial(_with_plain_query, backend, fused)
    return shape, fused or partial(attend_by_products, backend, causal)


def _with_plain_query(backend: Backend, run: Any, query: Array, *rest: Any) -> None:
    with backend.active():
        run(query.astype(FLOAT32, order="C"), *rest)


def _checked_mask(backend: Backend, mask: Array, scores: Shape) -> Array:
    check_same_device(backend, backend_of(mask), "query and mask")
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(size not in (1, extent) for size, extent in sizes):
        raise ValueError(
            f"mask has shape {mask.shape}, which does not broadcast to the scores' {scores}, "
            "that is [..., heads, queries, length]; for padding, use [batch, 1, 1, length]"
        )
    return mask[(*[None] * (len(scores) - mask.ndim), ...)]
