"""Attention as two products for each tile of scores, where a back end has no fused kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._common import FLOAT32, FLOAT64, Array
from .._parts import Parts
from .._scheme.rules import FLOAT32_MAX
from ..backends.protocol import Backend
from .indexing import getitem
from .matmul import matmul

TILE_VALUES, LONGEST_SLAB = 1 << 20, 2048  # scores at once; positions among them


def attend_by_products(
    backend: Backend,
    causal: bool,
    query: Array,
    keys: Any,
    values: Any,
    mask: Array | None,
    scale: float,
    out: Array,
) -> None:
    *lead, queries, width = out.shape
    length, lines = keys.shape[-2], math.prod(lead)
    slab = min(LONGEST_SLAB, max(TILE_VALUES // lines // 128, 1) * 128)
    step = max(TILE_VALUES // (lines * max(slab, width, query.shape[-1])), 1)
    with backend.active(), np.errstate(all="ignore"):
        for first in range(0, queries, step):
            rows = slice(first, min(first + step, queries))
            softmax = _Softmax(backend.xp, query[..., rows, :], scale, out[..., rows, :], length)
            limits = backend.xp.arange(rows.start, rows.stop)[:, None] + (length - queries + 1)
            stop = length - causal * (queries - rows.stop)
            for start in range(0, stop, slab):
                span = slice(start, min(start + slab, length))
                scores = softmax.scores(_positions(keys, span))
                if mask is not None:
                    cut = [
                        s if n > 1 else slice(None)
                        for s, n in zip((rows, span), mask.shape[-2:], strict=True)
                    ]
                    scores = softmax.masked(scores, mask[..., cut[0], cut[1]])
                if causal:
                    scores = softmax.masked(
                        scores, backend.xp.arange(span.start, span.stop) < limits
                    )
                softmax.add(scores, _positions(values, span))
            out[..., rows, :] = softmax.result()


def _positions(stack: Any, span: slice) -> Any:
    if isinstance(stack, Parts):
        return getitem(stack, (..., span, slice(None)))[0]
    return stack[..., span, :].astype(FLOAT32)


class _Softmax:
    """The running sums of some queries, which are shrunk as the fused kernels shrink them."""

    def __init__(self, xp: Any, query: Array, scale: float, out: Array, length: int) -> None:
        wide = xp.broadcast_to(query, (*out.shape[:-1], query.shape[-1])).astype(FLOAT64) * scale
        exponent = xp.maximum(xp.ceil(xp.log2(xp.abs(wide).sum(-1, keepdims=True))) + 2, 2)
        self._xp, self._query = xp, (wide * xp.exp2(-exponent)).astype(FLOAT32)
        self._stretch = xp.exp2(xp.minimum(exponent, 126).astype(FLOAT32))
        self._peak = xp.full(self._stretch.shape, -FLOAT32_MAX, FLOAT32)
        self._total, self._sums = xp.zeros_like(self._peak), xp.zeros(out.shape, FLOAT32)
        self._share = 2.0 ** -length.bit_length()

    def _product(self, left: Array, right: Any) -> Array:
        """The heads that share a matrix are its rows."""
        rows = left.reshape(*left.shape[:-3], right.shape[-3], -1, left.shape[-1])
        both_dense = not isinstance(right, Parts)
        product = rows @ right if both_dense else matmul(rows, right, FLOAT32, None, None)
        return product.reshape(*left.shape[:-1], -1)

    def scores(self, keys: Any) -> Array:
        return self._product(
            self._query, keys.swapped if isinstance(keys, Parts) else keys.swapaxes(-1, -2)
        )

    def masked(self, scores: Array, mask: Array) -> Array:
        xp = self._xp
        if mask.dtype != bool:
            added, mask = mask.astype(FLOAT64), mask != -np.inf
            added = xp.where(xp.isinf(added), added, added.clip(-FLOAT32_MAX, FLOAT32_MAX))
            scores = scores + added.astype(FLOAT32) / self._stretch
        return xp.where(mask, scores, np.float32(-np.inf))

    def add(self, scores: Array, values: Any) -> None:
        xp = self._xp
        peak = xp.maximum(self._peak, scores.max(-1, keepdims=True))
        fade = xp.exp((self._peak - peak) * self._stretch)
        weights = xp.exp((scores - peak) * self._stretch) * self._share
        self._total = self._total * fade + weights.sum(-1, keepdims=True)
        self._sums, self._peak = self._sums * fade + self._product(weights, values), peak

    def result(self) -> Array:
        return self._xp.where(self._total == 0, np.float32(0), self._sums / self._total)
